"""The Kalman steps of an IMM filter, which keeps one Gaussian over (x, y, vx, vy) for each of M manoeuvres.

Nothing here is learned, and all of it is differentiable. Movers are the last axis, so that every loop vectorises.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from stlgym.agents.mover_motion import constant, direction, rotation

JITTER = (1e-6, 0, 0, 0, 0) * 3 + (1e-6,)  # a diagonal added at each step keeps a float32 covariance positive definite
ADJUGATE = ((0, 0, 0, 1), (0, -1, 0, 0), (0, -1, 0, 0), (1, 0, 0, 0))  # of a symmetric 2 x 2 matrix, flattened


class Gaussians(NamedTuple):
    mean: Tensor  # [4,M,B]
    covariance: Tensor  # [4,4,M,B]


def mix(states: Gaussians, weights: Tensor) -> Gaussians:
    """For each new mode, the Gaussian with the moments of the old ones' mixture. `weights` is [M(to),M(from),B]."""
    old = states.mean.unsqueeze(1)
    mean = (old * weights).sum(2, keepdim=True)
    spread = old - mean  # [4,to,from,B]
    moments = torch.addcmul(states.covariance.unsqueeze(2), spread.unsqueeze(1), spread)
    return Gaussians(mean.squeeze(2), (moments * weights).sum(3))


def predict(states: Gaussians, manoeuvres: Tensor, heading: Tensor, drift: Tensor, dt: float) -> Gaussians:
    """Change the velocity by each mode's acceleration and turn rate [2,M,B], then move.

    `drift` [2,M] holds the deviations of a random change of velocity, along the `heading` [B] and across it.
    """
    (mean, covariance), (faster, turn), device = states, (manoeuvres * dt).unbind(), heading.device
    moments = torch.addcmul(covariance, mean.unsqueeze(1), mean)
    # With the plain speed of the mean, the covariance of a mover that seems to stand would grow without bound.
    rms_speed = moments.diagonal()[..., 2:].sum(-1).sqrt()
    growth = torch.addcdiv(constant(1, device), faster, rms_speed).relu()
    motion = torch.addmm(*_motion(dt, device), (direction(turn) * growth).view(2, -1)).view_as(covariance)
    effect = constant(((dt, 0), (0, dt), (1, 0), (0, 1)), device)  # what a new velocity does to the state
    kick = (effect @ rotation(heading).view(2, -1)).view(4, 2, 1, -1) * drift.unsqueeze(-1)  # [4,2,M,B]
    noise = _outer(kick, kick) + constant(JITTER, device, (4, 4, 1, 1))
    return Gaussians((motion * mean).sum(1), _outer(_outer(motion, covariance), motion) + noise)


def correct(states: Gaussians, position: Tensor, seen: Tensor, variance: Tensor) -> tuple[Gaussians, Tensor]:
    """Take in `position` [2,B] where `seen` [B] is 1, and give log p(y|i) [M,B], which is 0 where it is 0."""
    (mean, covariance), device = states, position.device
    columns = covariance[:, :2]  # [4,2,M,B]
    total = torch.addcmul(columns[:2], constant((1, 0, 0, 1), device, (2, 2, 1, 1)), variance)
    adjugate = (constant(ADJUGATE, device) @ total.view(4, -1)).view_as(total)
    determinant = (total[0] * adjugate[0]).sum(0)
    inverse = adjugate * (seen / determinant)
    innovation = position.unsqueeze(1) - mean[:2]
    gain = _outer(columns, inverse)
    # Joseph's form, (I - KH) P (I - KH)' + K R K', which an error of rounding in the gain cannot make indefinite.
    kept = covariance - _outer(gain, columns)
    covariance = kept + _outer(torch.addcmul(-kept[:, :2], gain, variance), gain)
    distance = (inverse * innovation * innovation.unsqueeze(1)).sum((0, 1))
    log_likelihood = -0.5 * torch.addcmul(distance, seen, (determinant * (2 * math.pi) ** 2).log())
    return Gaussians(mean + (gain * innovation).sum(1), covariance), log_likelihood


def _outer(left: Tensor, right: Tensor) -> Tensor:
    """left @ right', over the first two axes.  [I,K,...], [J,K,...] -> [I,J,...]"""
    return (left.unsqueeze(1) * right).sum(2)


def _motion(dt: float, device: torch.device) -> tuple[Tensor, Tensor]:
    """The flattened transition matrix is the first, [16,1], plus the second, [16,2], times growth * (cos, sin)."""
    by_cos = (0, 0, dt, 0, 0, 0, 0, dt, 0, 0, 1, 0, 0, 0, 0, 1)
    by_sin = (0, 0, 0, -dt, 0, 0, dt, 0, 0, 0, 0, -1, 0, 0, 1, 0)
    fixed = (1, 0, 0, 0, 0, 1) + (0,) * 10
    return constant(fixed, device, (16, 1)), constant(tuple(zip(by_cos, by_sin, strict=True)), device)
