"""Training an expert: damped Gauss-Newton steps on the multi-step error of its whole replay."""

from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import cho_factor, cho_solve, solve_triangular

from stlgym.agents.ego_network import EgoNetwork, Stored, Windows

NOISE = 0.005  # the relative error above which the loss grows linearly, so that a few outliers cannot take over
DAMPINGS = (0.0, 30.0, 3000.0)  # tried side by side at each step, in units of the prior's precision
STEP_SIZES = (2.0, 1.0, 0.3)
ENOUGH = 0.01  # a step that lowers the cost by less than this share is the last
NUDGE = 1e-7  # of a weight, for its derivative: about the root of float64's precision


class Fit(NamedTuple):
    weights: np.ndarray  # [P]
    cost: float
    leverage: np.ndarray  # [N]: how much each window tells that the others do not


def costs(network: EgoNetwork, weights: np.ndarray, prior: np.ndarray, windows: Windows) -> np.ndarray:
    """The pseudo-Huber loss of all windows plus the Gaussian prior's. weights [B, P] -> [B]."""
    data = np.sqrt(np.square(network.errors(weights, windows) / NOISE).sum(2) + 1) - 1  # [B, N]
    total = data.sum(1) + np.square((weights - prior) / network.prior_scale).sum(1) / 2
    return np.where(np.isnan(total), np.inf, total)


def linearise(network: EgoNetwork, weights: np.ndarray, windows: Windows) -> tuple[np.ndarray, np.ndarray]:
    """The errors [N, outputs] and their Jacobian [P, N, outputs], by finite differences."""
    errors = network.errors(weights + NUDGE * np.eye(len(weights) + 1, len(weights)), windows)
    return errors[-1], (errors[:-1] - errors[-1]) / NUDGE


def fit(network: EgoNetwork, weights: np.ndarray, prior: np.ndarray, windows: Windows, steps: int) -> Fit:
    """Up to `steps` (at least 1) steps from `weights` [P]. The cost never rises."""
    scale, identity = network.prior_scale, np.eye(len(weights))
    for _ in range(steps):
        errors, jacobian = linearise(network, weights, windows)
        errors, jacobian = errors / NOISE, jacobian * (scale / NOISE)[:, None, None]
        trust = (np.square(errors).sum(1, keepdims=True) + 1) ** -0.25  # [N, 1]: the loss as reweighted least squares
        columns = (jacobian * trust).reshape(len(weights), -1)
        gradient, curvature = columns @ (errors * trust).ravel() + (weights - prior) / scale, columns @ columns.T
        floor = 1 + 1e-12 * curvature.trace()  # keeps the factors real, whatever the rounding
        factors = [cho_factor(curvature + (floor + damping) * identity, lower=True) for damping in DAMPINGS]
        directions = np.stack([cho_solve(factor, gradient) for factor in factors]) * scale
        candidates = np.concatenate([weights[None], *(weights - size * directions for size in STEP_SIZES)])
        tried = costs(network, candidates, prior, windows)
        weights, cost = candidates[tried.argmin()], float(tried.min())
        if cost > (1 - ENOUGH) * tried[0]:
            break
    whitened = solve_triangular(factors[0][0], jacobian.reshape(len(weights), -1), lower=True)  # [P, N x outputs]
    return Fit(weights, cost, np.square(whitened).sum(0).reshape(errors.shape).sum(1))


class Replays(torch.nn.Module):
    """Each expert's own capped store of windows, oldest first."""

    frames = Stored()  # [M, capacity, H + 1, F]
    lengths = Stored()  # [M, capacity], 0 where free

    def __init__(self, experts: int, capacity: int, horizon: int, features: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.frames = np.zeros((experts, capacity, horizon + 1, features), np.float32)
        self.lengths = np.zeros((experts, capacity), np.int64)

    def size(self, expert: int) -> int:
        return int(np.count_nonzero(self.lengths[expert]))

    def windows(self, expert: int) -> Windows:
        size = self.size(expert)
        lengths = self.lengths[expert, :size].clip(1, self.frames.shape[2] - 1)  # kernels check no index
        return Windows(self.frames[expert, :size], lengths)

    def add(self, expert: int, window: Windows) -> None:
        """Append one window. There must be room."""
        size = self.size(expert)
        self.frames[expert, size], self.lengths[expert, size] = window.frames[0], window.lengths[0]

    def keep(self, expert: int, windows: Windows, leverage: np.ndarray) -> None:
        """Replace the store by `windows`. If they fill it, free a quarter: the old ones that tell the least."""
        kept = np.arange(len(leverage))
        if len(kept) >= self.capacity:
            worth = leverage * 4 ** (kept / len(kept))
            kept = np.sort(np.argsort(-worth, kind="stable")[: self.capacity * 3 // 4])
        frames, lengths = windows.take(kept)
        self.lengths[expert] = 0
        self.frames[expert, : len(kept)], self.lengths[expert, : len(kept)] = frames, lengths
