"""The Kalman steps of an IMM filter, which keeps one Gaussian over (x, y, vx, vy) for each of M manoeuvres.

Nothing here is learned, and all of it is differentiable.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

JITTER = 1e-6  # a variance added at each step, which keeps a float32 covariance positive definite


class Gaussians(NamedTuple):
    mean: Tensor  # [B,M,4]
    covariance: Tensor  # [B,M,4,4]


def mix(states: Gaussians, weights: Tensor) -> Gaussians:
    """For each new mode, the Gaussian with the moments of the old ones' mixture. `weights` is [B,M(to),M(from)]."""
    mean = weights @ states.mean
    spread = states.mean.unsqueeze(1) - mean.unsqueeze(2)  # [B,to,from,4]
    within = (weights @ states.covariance.flatten(2)).unflatten(2, (4, 4))
    return Gaussians(mean, within + (spread * weights.unsqueeze(-1)).mT @ spread)


def predict(states: Gaussians, manoeuvres: Tensor, heading: Tensor, drift: Tensor, dt: float) -> Gaussians:
    """Change the velocity by each mode's acceleration and turn rate [B,M,2], then move.

    `drift` [M,2] holds the deviations of a random change of velocity, along the `heading` [B] and across it.
    """
    faster, turn = (manoeuvres * dt).unbind(-1)
    # With the plain speed of the mean, the covariance of a mover that seems to stand would grow without bound.
    rms_speed = (states.mean.square() + states.covariance.diagonal(dim1=-2, dim2=-1))[..., 2:].sum(-1).sqrt()
    growth = (1 + faster / rms_speed).relu()
    eye = torch.eye(4, device=turn.device)
    effect = eye[:, 2:].add(eye[:, :2], alpha=dt)  # [4,2]: what a new velocity does to the state
    motion = torch.cat([eye[:, :2].expand(*turn.shape, 4, 2), effect @ (rotation(turn) * growth[..., None, None])], -1)
    kick = (effect @ rotation(heading)).unsqueeze(1) * drift.unsqueeze(-2)  # [B,M,4,2]
    covariance = (motion @ states.covariance @ motion.mT + kick @ kick.mT).add(eye, alpha=JITTER)
    return Gaussians((motion * states.mean.unsqueeze(-2)).sum(-1), covariance)


def correct(states: Gaussians, position: Tensor, seen: Tensor, variance: Tensor) -> tuple[Gaussians, Tensor]:
    """Take in `position` [B,2] where `seen` [B,1] is 1, and give log p(y|i) [B,M], which is 0 where it is 0."""
    eye = torch.eye(4, device=position.device)
    columns = states.covariance[..., :2]  # [B,M,4,2]
    xx, xy, _, yy = torch.addcmul(columns[..., :2, :], eye[:2, :2], variance).flatten(-2).unbind(-1)
    determinant = xx * yy - xy * xy
    inverse = (torch.stack([yy, -xy, -xy, xx], -1) * (seen / determinant).unsqueeze(-1)).unflatten(-1, (2, 2))
    innovation = (position.unsqueeze(1) - states.mean[..., :2]).unsqueeze(-1)  # [B,M,2,1]
    gain = columns @ inverse
    kept = eye - gain @ eye[:2]
    covariance = torch.addcmul(kept @ states.covariance @ kept.mT, gain @ gain.mT, variance)  # Joseph's form
    distance = (inverse * innovation * innovation.mT).sum((-1, -2))
    log_likelihood = -0.5 * torch.addcmul(distance, seen, (determinant * (2 * math.pi) ** 2).log())
    return Gaussians(states.mean + (gain * innovation.mT).sum(-1), covariance), log_likelihood


def rotation(angle: Tensor) -> Tensor:
    """[...] -> [...,2,2]"""
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2))
