"""What the gate adds to a 50-step rollout of 256 tracks.  python benchmarks/gate_cost.py

The last columns need stlcgpp, from benchmarks/requirements.txt.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np
import torch
import tyro
from gate_models import CONFIG, STRIDE
from gate_report import markdown
from gate_tracks import DT, HORIZON, RULES, record
from torch import Tensor

from stlgym.agents.mover_config import MoverConfig
from stlgym.agents.mover_motion import to_pose, travel
from stlgym.agents.mover_network import MoverNetwork
from stlgym.agents.mover_rules import robustness
from stlgym.nn import GRUMixture, STLGate

TRACKS, HISTORY = 256, 10
Rollout = Callable[[], Tensor]


class PeerRules:
    """Crossing's mover rules on stlcgpp, with their geometry computed for the whole batch beforehand."""

    def __init__(self, recurrent: bool) -> None:
        import stlcgpp.formula as library

        inside, clear = (library.Predicate(str(k), lambda state, k=k: state[:, k]) > 0.0 for k in (0, 1))
        self.formula = (library.AlwaysRecurrent if recurrent else library.Always)(library.And(inside, clear))
        self.recurrent, self.dt = recurrent, DT

    def robustness(self, signals: Mapping[str, Tensor], tau: float) -> Tensor:
        x, y = signals["self.x"], signals["self.y"]
        dx, dy = x.abs() - signals["arena.w"] / 2, y.abs() - signals["arena.h"] / 2
        inside = -torch.hypot(dx.relu(), dy.relu()) - torch.maximum(dx, dy).clamp(max=0)
        hazards = ([signals[f"hazards.{k}.{field}"] for field in "xyr"] for k in range(3))
        clear = torch.stack([torch.hypot(x - cx, y - cy) - radius for cx, cy, radius in hazards]).amin(0)

        def one(states: Tensor) -> Tensor:  # the recurrent class ends, and the other starts, with the whole window
            return self.formula(states, approx_method="logsumexp", temperature=1 / tau)[-1 if self.recurrent else 0]

        return torch.vmap(one)(torch.stack([inside, clear], -1).flatten(0, -3)).view(x.shape[:-1])


def manoeuvres(config: MoverConfig, samples: int, device: str, rules: object) -> Rollout:
    data, network = record("follow", "validation", 0), MoverNetwork(DT, config).to(device)
    static = {name: value[:TRACKS] for name, value in data.static.items()}
    network.set_rules(None if rules is None else RULES)
    network.gate.set_specs(rules)
    positions = network.tensor(data.positions[:HISTORY, :TRACKS].swapaxes(1, 2))
    tracks, scene = network.begin(positions[0]), network.scene(static)
    for position, seen in zip(positions[1:], network.tensor(data.seen[1:HISTORY, :TRACKS]), strict=True):
        tracks = network.observe(tracks, position, seen, scene)[0]
    draws = network.draw(np.zeros(1, np.uint64), TRACKS, HORIZON, samples)
    return lambda: network.imagine(tracks, scene, draws).paths


def recurrent(look_every: int, device: str, rules: object) -> Rollout:
    data, network = record("follow", "validation", 0), GRUMixture(STLGate(rules), DT).to(device)
    static = {name: torch.tensor(value[:TRACKS], device=device) for name, value in data.static.items()}
    positions, seen = (torch.tensor(each[:HISTORY, :TRACKS], device=device) for each in (data.positions, data.seen))
    state = network.begin(positions[0])
    for t in range(1, HISTORY):
        state = network(state, positions[t], seen[t], static).state
    return lambda: network.imagine(state, static, HORIZON, look_every=look_every).positions


def scoring(device: str, rules: object) -> Rollout:
    """The robustness of one look-ahead of every expert, with the agent's settings, and nothing else."""
    data, network = record("follow", "validation", 0), MoverNetwork(DT, MoverConfig()).to(device)
    network.set_rules(RULES)
    network.gate.set_specs(rules)
    scene = network.scene({name: value[:TRACKS] for name, value in data.static.items()})
    start = to_pose(network.tensor([*data.truth[1, :TRACKS].T, *np.diff(data.truth[:2, :TRACKS].T / DT)[..., 0]]))
    position, _, speed = travel(start, network.manoeuvres.view(2, -1, 1), network.look_ahead.legs)
    return lambda: torch.stack([robustness(network.gate, scene, position, speed) for _ in range(HORIZON)])


def captured(rollout: Rollout) -> Rollout:
    """The rollout as one CUDA graph, which replays on whatever its input tensors hold."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        rollout()  # libraries set up their workspaces on the first call, which a graph cannot hold
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        result = rollout()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


@dataclass
class Benchmark:
    device: str = "cpu"
    """On cuda, stlgym's rollouts are captured as CUDA graphs, and the times are wall-clock."""
    repeats: int = 15

    def milliseconds(self, rollouts: list[Rollout]) -> np.ndarray:
        """The best time of each. They take turns, so that a busy machine slows them alike."""
        clock, times = time.process_time if self.device == "cpu" else time.perf_counter, []
        for rollout in rollouts * self.repeats:
            begun = clock()
            rollout().flatten()[0].item()  # waits for the device
            times.append(clock() - begun)
        return 1000 * np.reshape(times, (self.repeats, -1)).min(0)

    def line(self, name: str, make: Callable[..., Rollout], *arguments: object) -> list[str]:
        peers = [PeerRules(form) for form in (False, True)] if find_spec("stlcgpp") else []
        rollouts = []
        for rules in (RULES if make is scoring else None, RULES, *peers):
            torch.manual_seed(0)
            rollouts.append(make(*arguments, self.device, rules))
        for peer in rollouts[2:]:  # a rounding error may flip a rare choice of mode
            if ((peer() - rollouts[1]()).abs() > 1e-2).float().mean() > 0.01:
                raise SystemExit(f"{name}: the gate on stlcgpp gives other rollouts, so its time cannot be compared")
        if self.device != "cpu":
            rollouts[:2] = map(captured, rollouts[:2])
        plain, gated, *theirs = self.milliseconds(rollouts)
        peer_cells = [f"{min(theirs):.1f}", f"{min(theirs) / gated:.1f}x"] if theirs else ["not installed", ""]
        if make is scoring:
            return [name, "", f"{gated:.1f}", "", *peer_cells]
        return [name, f"{plain:.1f}", f"{gated:.1f}", f"{gated / plain:.2f}x", *peer_cells]

    @torch.inference_mode()
    def run(self) -> None:
        torch.set_num_threads(1)
        lines = [
            self.line("Manoeuvres, the agent's settings", manoeuvres, MoverConfig(), 1),
            self.line("Manoeuvres, the experiment's settings", manoeuvres, CONFIG, 1),
            self.line("The same, 8 futures of each track", manoeuvres, CONFIG, 8),
            self.line(f"GRU experts, scored every {STRIDE} steps", recurrent, STRIDE),
            self.line("GRU experts, scored at every step", recurrent, 1),
            self.line(f"The robustness alone, {HORIZON} calls", scoring),
        ]
        headings = ["Form", "Ungated (ms)", "Gated (ms)", "Gated / ungated", "On stlcgpp (ms)", "stlcgpp / ours"]
        print(markdown(headings, lines))


if __name__ == "__main__":
    tyro.cli(Benchmark).run()
