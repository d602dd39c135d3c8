"""The time for one action: the world-model agent against pytorch_mppi, with the same model, scored by stlcgpp.

python benchmarks/planning.py [--threads 1 2] [--eager] [--cpu-time]

Reading the observation, routing, and filtering and imagining the movers are shared: every column includes them.
The speed-up is over the quicker of the scored peers.
It needs the packages in benchmarks/requirements.txt and, unless --eager, a C++ compiler for torch.compile.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from planning_peer import Peer, robustness, world_of

from stlgym import Spec, WorldModelAgent
from stlgym.agents.following import AgentState
from stlgym.agents.planner import row_keys

TRAINING_STEPS, TIMED_STEPS, ROUNDS = 400, 40, 3
ARRIVE, CLEAR = "eventually inside(ego, goal)", "inside(ego, arena) and not inside(ego, hazards)"
APART = "always (dist(ego, movers) > 0.4 and (dist(ego, movers) < 1.5 -> eventually[0, 10] speed < 1))"
FORMULAS = {
    "ReachAvoid": (ARRIVE, f"always ({CLEAR} and speed < 1.5)"),
    "Crossing": (ARRIVE, f"always ({CLEAR})", APART),
}


def record(agent: WorldModelAgent) -> tuple[list[np.ndarray], list[AgentState | None]]:
    """The start of an episode, on the way to the goal: its observations, and the state before and after each."""
    observations, states = [agent.env.reset(seed=0)[0]], [None]
    for _ in range(TIMED_STEPS):
        action, state = agent.predict(observations[-1], states[-1])
        observations.append(agent.env.step(action)[0])
        states.append(state)
    return observations[:-1], states


def check(task: str, agent: WorldModelAgent, state: AgentState) -> None:
    """The peer's rollouts are the agent's, and its robustness is stlgym's."""
    peer, world, static = Peer(task, agent, state, False, True), world_of(agent, state), state.percept.static
    peer.act(world)
    actions, states = peer.mppi.actions[0].numpy(), peer.mppi.states[0]
    ours = agent.ego.rollout(state.percept.ego, actions.transpose(1, 2, 0)[None], state.expert, static)
    np.testing.assert_allclose(states.permute(1, 2, 0), ours[0, :, :4], atol=1e-3)
    sources = agent.sources
    table = sources.world(state.percept, state.futures)[0, :, :, :1].repeat(len(actions), axis=2)  # the first future
    table[:, sources.of_ego] = sources.ego(ours)[0]
    signals = dict(zip(sources.names, table.transpose(1, 2, 0), strict=True))
    for text, theirs in zip(FORMULAS[task], robustness(task, states, world), strict=True):
        np.testing.assert_allclose(theirs.reshape(len(actions), -1)[:, 0], Spec(text).robustness(signals), atol=1e-3)


def milliseconds(acts: list[Callable[[int], Any]], clock: Callable[[], float]) -> np.ndarray:
    """For each way to act, the median over the steps, in the best of a few rounds that they take in turn."""
    seconds = np.empty((ROUNDS, len(acts), TIMED_STEPS))
    for turn, way, step in np.ndindex(seconds.shape):
        start = clock()
        acts[way](step)
        seconds[turn, way, step] = clock() - start
    return 1e3 * np.median(seconds, axis=2).min(0)


def ways_to_act(task: str, variants: list[tuple[bool, bool]]) -> list[Callable[[int], Any]]:
    """At a step of one episode: only the work that all share, then stlgym's whole action, then each peer's."""
    agent = WorldModelAgent(gym.make(f"stlgym/{task}-v0"), device="cpu").learn(TRAINING_STEPS)
    observations, states = record(agent)
    check(task, agent, states[-1])
    worlds, keys = [world_of(agent, state) for state in states[1:]], row_keys(0, np.zeros(1), np.zeros((1, 1)))

    def shared(step: int) -> None:
        agent._perceive(agent._read(observations[step]), states[step], np.array([step == 0]))
        agent._imagine_movers(states[step + 1], keys)

    def through(peer: Peer) -> Callable[[int], Any]:
        return lambda step: (shared(step), peer.act(worlds[step]))

    peers = [through(Peer(task, agent, states[-1], *variant)) for variant in variants]
    return [shared, lambda step: agent.predict(observations[step], states[step]), *peers]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="of torch; stlgym's search uses one")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile, which takes minutes at first")
    parser.add_argument("--cpu-time", action="store_true", help="in place of wall time, for a busy machine")
    arguments = parser.parse_args()
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    torch._dynamo.config.recompile_limit = 64  # one version for each task and thread count; past it, torch runs eagerly
    variants = {"pytorch_mppi": (False, True)}  # whether it is compiled, and whether it is scored
    if not arguments.eager:
        variants["With torch.compile"] = (True, True)
    variants["That, unscored"] = (not arguments.eager, False)
    columns = ["Task", "Threads", "Shared", "stlgym", *variants, "Speed-up", "Without the shared part"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for task in FORMULAS:
        torch.set_num_threads(1)
        acts = ways_to_act(task, list(variants.values()))
        for threads in arguments.threads:
            torch.set_num_threads(threads)
            shared, ours, *theirs = times = milliseconds(acts, clock)
            cells, best = " | ".join(f"{value:.2f} ms" for value in times), min(theirs[:-1])
            ratios = f"{best / ours:.1f}x | {(best - shared) / (ours - shared):.1f}x"
            print(f"| {task} | {threads} | {cells} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
