"""What the movers' network is trained on: the likelihood of each sighting, and the score of its sampled futures."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.optim.adam import adam

from stlgym.agents.mover_replay import Windows
from stlgym.agents.mover_rules import Scene
from stlgym.agents.mover_switching import SwitchingNetwork
from stlgym.nn.gate import HUGE

FUTURES = 8  # sampled for each window
FORECAST_WEIGHT = 2.0  # nats of likelihood that an error of 1 m in each second ahead is worth
SOFTNESS = 0.1  # of the penalty on robustness, so that futures which keep well clear pay nothing
ADAM: dict[str, Any] = {"beta1": 0.8, "beta2": 0.98, "eps": 1e-8, "weight_decay": 0.0}
WEIGHTS = ("cell", "head", "by_speed")
PHYSICAL_SPEED = 3.0  # the other parameters lie further from their first values than those, and move this much faster


class Optimiser(nn.Module):
    """Adam with clipped gradients, whose state is in buffers, so that it is saved and moved with the weights."""

    counts: Tensor  # [parameters]: the steps that each has taken
    moments: Tensor  # [2,all their values]

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.named = list(network.named_parameters())
        self.sizes, device = [parameter.numel() for _, parameter in self.named], self.named[0][1].device
        self.register_buffer("counts", torch.zeros(len(self.sizes), device=device))
        self.register_buffer("moments", torch.zeros(2, sum(self.sizes), device=device))

    def descend(self, loss: Tensor, learning_rate: float) -> None:
        parameters = [parameter for _, parameter in self.named]
        for parameter in parameters:
            parameter.grad = None
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        groups: dict[float, list[tuple[Tensor, ...]]] = {}
        states = zip(self.named, *(row.split(self.sizes) for row in self.moments), self.counts, strict=True)
        for (name, parameter), mean, square, count in states:
            if parameter.grad is not None:
                rate = learning_rate * (1.0 if name.partition(".")[0] in WEIGHTS else PHYSICAL_SPEED)
                flat = parameter.detach().view(-1), parameter.grad.reshape(-1)
                groups.setdefault(rate, []).append((*flat, mean, square, count))
        for rate, group in groups.items():
            values, grads, means, squares, counts = map(list, zip(*group, strict=True))
            adam(values, grads, means, squares, [], counts, lr=rate, fused=True, amsgrad=False, maximize=False, **ADAM)


def losses(network: SwitchingNetwork, windows: Windows, rng: np.random.Generator) -> dict[str, Tensor]:
    """The losses on windows of burn_in + window + forecast * stride steps."""
    config, stride = network.config, network.stride
    positions, seen = network.tensor(windows.positions.swapaxes(1, 2)), network.tensor(windows.seen)  # [T,2,B], [T,B]
    scene, now = network.scene(windows.static), config.burn_in + config.window - 1
    tracks, joints = network.begin(positions[0]), []
    for t in range(1, now + 1):
        with torch.set_grad_enabled(t >= config.burn_in):
            tracks, joint = network.observe(tracks, positions[t], seen[t], scene)
        joints.append(joint)
    key = rng.integers(2**64, size=1, dtype=np.uint64)
    draws = network.draw(key, config.batch, config.forecast * stride, 1 + FUTURES)
    futures = network.imagine(tracks, scene, draws)
    paths, chances = futures.paths.transpose(0, 1)[..., 1:], futures.log_chances()[..., 1:]  # sample 0 is not random
    later = slice(now + stride, None, stride)
    scores = energy_score(paths[stride - 1 :: stride], chances, positions[later])
    seconds = torch.arange(1, config.forecast + 1, device=seen.device).unsqueeze(1) * (stride * network.dt)
    named = {
        "filter": -torch.stack(joints[-config.window :]).logsumexp(1).mean(),
        "forecast": FORECAST_WEIGHT * (scores * seen[later] / seconds).mean(),
    }
    if config.rule_weight and network.gate.specs and scene is not None:
        latest = (torch.arange(len(seen), device=seen.device).unsqueeze(1) * seen.long()).cummax(0).values
        real = positions.gather(0, latest.unsqueeze(1).expand_as(positions))[now:]  # a gap holds the position
        imagined = torch.cat([real[:1, ..., None].expand(-1, -1, -1, FUTURES), paths])
        both = torch.cat([real.unsqueeze(-1), imagined], -1)
        named["rules"] = config.rule_weight * excess_breach(network, scene, both, chances[-1])
    return named


def excess_breach(network: SwitchingNetwork, scene: Scene, paths: Tensor, log_chances: Tensor) -> Tensor:
    """By how much softplus(-rho) of the imagined futures exceeds that of the real ones, on average, or else 0.

    So it vanishes for movers that ignore the rules. `paths` [1+H,2,B,1+S] starts now and has the real future first.
    `log_chances` [B,S] carries the gradient to the choices of mode, as in `energy_score`.
    """
    speed = _length(paths.diff(dim=0)) / network.dt
    signals = scene.signals(paths[1:].transpose(0, 1).flatten(2), speed.flatten(1))
    robustness = network.gate.robustness(signals).reshape(speed.shape[1:])
    breach = softplus(-robustness.clamp(-HUGE, HUGE), beta=1 / SOFTNESS)
    real, imagined = breach[:, 0], breach[:, 1:]
    advantage = (imagined - (imagined.sum(-1, keepdim=True) - imagined) / (FUTURES - 1)).detach()
    return ((imagined + advantage * (log_chances - log_chances.detach())).mean() - real.mean()).relu()


def energy_score(samples: Tensor, log_chances: Tensor, truth: Tensor) -> Tensor:
    """E|x - y| - E|x - x'| / 2, which only the true distribution minimises.  [H,2,B,S], [H,B,S], [H,2,B] -> [H,B]

    Its gradient reaches the choices of mode through their log probabilities, with the other samples as the baseline.
    """
    others = samples.shape[-1] - 1
    samples, log_chances = samples.mT.contiguous(), log_chances.mT  # with the windows last, the loops vectorise
    error = _length(samples - truth.unsqueeze(-2))
    spread = _length(samples.unsqueeze(-2) - samples.unsqueeze(-3)).sum(-2) / others
    with torch.no_grad():
        # A baseline that depended on the sample itself would bias the gradient, so its pairs are left out too.
        others_error = (error.sum(-2, keepdim=True) - error) / others
        others_spread = (spread.sum(-2, keepdim=True) - 2 * spread) / (others - 1)
        advantage = error - spread - (others_error - others_spread)
    return (error - spread / 2 + advantage * (log_chances - log_chances.detach())).mean(-2)


def _length(offsets: Tensor) -> Tensor:
    """Over axis 1, and rounded off within a centimetre of 0, where the gradient would not exist."""
    return (offsets.square().sum(1) + 1e-4).sqrt()
