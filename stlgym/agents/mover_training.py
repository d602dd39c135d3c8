"""What the movers' network is trained on: the likelihood of each sighting, and the score of its sampled futures."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from stlgym.agents.mover_motion import Scene
from stlgym.agents.mover_network import MoverNetwork
from stlgym.agents.mover_replay import Windows
from stlgym.nn.gate import HUGE

FUTURES = 8  # sampled for each window
FORECAST_WEIGHT = 2.0  # nats of likelihood that an error of 1 m in each second ahead is worth
SOFTNESS = 0.1  # of the penalty on robustness, so that futures which keep well clear pay nothing
HALVED_AFTER = 150  # updates, for the learning rate


def make_optimiser(network: MoverNetwork) -> torch.optim.Optimizer:
    """The few physical parameters lie further from their first values than a GRU's weights do, and move faster."""
    speeds = {"cell": 1.0, "head": 1.0, "by_speed": 1.0}
    groups: dict[float, list[Tensor]] = {}
    for name, parameter in network.named_parameters():
        groups.setdefault(speeds.get(name.partition(".")[0], 3.0), []).append(parameter)
    return torch.optim.Adam([{"params": group, "speed": speed} for speed, group in groups.items()], betas=(0.8, 0.98))


def descend(network: MoverNetwork, optimiser: torch.optim.Optimizer, loss: Tensor, updates: int) -> None:
    """The learning rate never falls below a tenth, so that the model can follow movers that change."""
    optimiser.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    for group in optimiser.param_groups:
        group["lr"] = network.config.learning_rate * group["speed"] * max(0.1, 1 / (1 + updates / HALVED_AFTER))
    optimiser.step()


def losses(network: MoverNetwork, windows: Windows, rng: np.random.Generator) -> dict[str, Tensor]:
    """The losses on windows of burn_in + window + forecast * stride steps."""
    config, stride = network.config, network.stride
    positions, seen = network.tensor(windows.positions), network.tensor(windows.seen)  # [T,B,2], [T,B]
    scene, now = network.scene(windows.static, config.batch, 1), config.burn_in + config.window - 1
    tracks, evidence = network.begin(positions[0]), []
    for t in range(1, now + 1):
        with torch.set_grad_enabled(t >= config.burn_in):
            tracks, log_evidence = network.observe(tracks, positions[t], seen[t].unsqueeze(-1), scene)
        evidence.append(log_evidence)
    draws = network.draw(rng, config.batch, config.forecast, 1 + FUTURES)  # sample 0 is not random, and goes unscored
    scene = network.scene(windows.static, config.batch, 1 + FUTURES)
    paths, chances = network.imagine(tracks, scene, draws)
    later = slice(now + stride, None, stride)
    scores = energy_score(paths[stride - 1 :: stride, ..., 1:], chances[..., 1:], positions[later].mT)
    seconds = torch.arange(1, config.forecast + 1, device=seen.device).unsqueeze(1) * (stride * network.dt)
    named = {
        "filter": -torch.stack(evidence[-config.window :]).mean(),
        "forecast": FORECAST_WEIGHT * (scores * seen[later] / seconds).mean(),
    }
    if config.rule_weight and network.gate.specs and scene is not None:
        latest = (torch.arange(len(seen), device=seen.device).unsqueeze(1) * seen.long()).cummax(0).values
        real = positions.gather(0, latest.unsqueeze(-1).expand_as(positions))[now:].mT  # a gap holds the position
        imagined = torch.cat([real[:1, ..., None].expand(-1, -1, -1, FUTURES), paths[..., 1:]])
        both = torch.cat([real.unsqueeze(-1), imagined], -1)
        named["rules"] = config.rule_weight * excess_breach(network, scene, both, chances[-1, :, 1:])
    return named


def excess_breach(network: MoverNetwork, scene: Scene, paths: Tensor, log_chances: Tensor) -> Tensor:
    """By how much softplus(-rho) of the imagined futures exceeds that of the real ones, on average, or else 0.

    So it vanishes for movers that ignore the rules. `paths` [1+H,2,B,1+S] starts now and has the real future first.
    `log_chances` [B,S] carries the gradient to the choices of mode, as in `energy_score`.
    """
    x, y = paths[1:].permute(1, 2, 3, 0)
    speed = _length(paths.diff(dim=0)).permute(1, 2, 0) / network.dt
    static = {name: value[0, ..., :1] for name, value in scene.static.items()}
    robustness = network.gate.robustness(static | {"self.x": x, "self.y": y, "self.speed": speed}).squeeze(-1)
    breach = softplus(-robustness.clamp(-HUGE, HUGE), beta=1 / SOFTNESS)
    real, imagined = breach[:, 0], breach[:, 1:]
    advantage = (imagined - (imagined.sum(-1, keepdim=True) - imagined) / (FUTURES - 1)).detach()
    return ((imagined + advantage * (log_chances - log_chances.detach())).mean() - real.mean()).relu()


def energy_score(samples: Tensor, log_chances: Tensor, truth: Tensor) -> Tensor:
    """E|x - y| - E|x - x'| / 2, which only the true distribution minimises.  [H,2,B,S], [H,B,S], [H,2,B] -> [H,B]

    Its gradient reaches the choices of mode through their log probabilities, with the other samples as the baseline.
    """
    others = samples.shape[-1] - 1
    error = _length(samples - truth.unsqueeze(-1))
    spread = _length(samples.unsqueeze(-1) - samples.unsqueeze(-2)).sum(-1) / others
    # A baseline that depended on the sample itself would bias the gradient, so its pairs are left out too.
    others_error = (error.sum(-1, keepdim=True) - error) / others
    others_spread = (spread.sum(-1, keepdim=True) - 2 * spread) / (others - 1)
    advantage = (error - spread - (others_error - others_spread)).detach()
    return (error - spread / 2 + advantage * (log_chances - log_chances.detach())).mean(-1)


def _length(offsets: Tensor) -> Tensor:
    """Over axis 1, and rounded off within a centimetre of 0, where the gradient would not exist."""
    return (offsets.square().sum(1) + 1e-4).sqrt()
