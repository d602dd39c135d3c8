"""Training an expert: damped Gauss-Newton steps on the multi-step error of its whole replay."""

from typing import NamedTuple

import torch
from torch import Tensor

from stlgym.agents.ego_network import EgoNetwork

NOISE = 0.005  # the relative error above which the loss grows linearly, so that a few outliers cannot take over
DAMPINGS = (0.0, 30.0, 3000.0)  # tried side by side at each step, in units of the prior's precision
STEP_SIZES = (2.0, 1.0, 0.3)
ENOUGH = 0.01  # a step that lowers the cost by less than this share is the last


class Windows(NamedTuple):
    """N runs of consecutive steps, each from one episode and one task."""

    frames: Tensor  # [N, H + 1, F]: state, action and context; a short window repeats its last frame
    lengths: Tensor  # [N]: steps, from 1 to H

    def join(self, other: "Windows") -> "Windows":
        return Windows(torch.cat([self.frames, other.frames]), torch.cat([self.lengths, other.lengths]))


class Fit(NamedTuple):
    weights: Tensor  # [P]
    cost: float
    leverage: Tensor  # [N]: how much each window tells that the others do not


def costs(network: EgoNetwork, weights: Tensor, prior: Tensor, windows: Windows) -> Tensor:
    """The pseudo-Huber loss of all windows plus the Gaussian prior's. weights [B, P] -> [B]."""
    errors = network.errors(weights, windows.frames.permute(1, 2, 0).contiguous()[None], windows.lengths[None, None])
    data = ((errors / NOISE).square().sum(1) + 1).sqrt() - 1  # [B, N]
    return (data.sum(1) + ((weights - prior) / network.prior_scale).square().sum(1) / 2).nan_to_num(torch.inf)


def linearise(network: EgoNetwork, weights: Tensor, windows: Windows) -> tuple[Tensor, Tensor]:
    """The errors [N, outputs] and their Jacobian [N, outputs, P]. Each window gets its own copy of the weights."""
    with torch.enable_grad():
        copies = weights.repeat(len(windows.lengths), 1).requires_grad_()
        errors = network.errors(copies, windows.frames[..., None], windows.lengths[:, None, None])[..., 0]
        rows = [torch.autograd.grad(total, copies, retain_graph=True)[0] for total in errors.sum(0)]
    return errors.detach(), torch.stack(rows, 1)


@torch.no_grad()
def fit(network: EgoNetwork, weights: Tensor, prior: Tensor, windows: Windows, steps: int) -> Fit:
    """Up to `steps` (at least 1) steps from `weights` [P]. The cost never rises."""
    scale = network.prior_scale
    identity = torch.eye(len(weights), dtype=torch.float64, device=weights.device)
    dampings = identity.new_tensor(DAMPINGS)[:, None, None] * identity
    for _ in range(steps):
        errors, jacobian = linearise(network, weights, windows)
        errors, jacobian = errors.double() / NOISE, (jacobian * (scale / NOISE)).double()
        trust = (errors.square().sum(1, keepdim=True) + 1) ** -0.25  # [N, 1]: the loss as reweighted least squares
        rows = (jacobian * trust[..., None]).flatten(0, 1)
        gradient = rows.T @ (errors * trust).flatten() + (weights - prior) / scale
        factors = torch.linalg.cholesky_ex(rows.T @ rows + identity + dampings).L
        directions = torch.cholesky_solve(gradient[:, None], factors)[..., 0].float() * scale
        candidates = torch.cat([weights[None], *(weights - size * directions for size in STEP_SIZES)])
        tried = costs(network, candidates, prior, windows)
        weights, cost = candidates[tried.argmin()], float(tried.min())
        if cost > (1 - ENOUGH) * tried[0]:
            break
    whitened = torch.linalg.solve_triangular(factors[0], jacobian.flatten(0, 1).T, upper=False)  # [P, N x outputs]
    return Fit(weights, cost, whitened.square().sum(0).view_as(errors).sum(1).float())


class Replays(torch.nn.Module):
    """Each expert's own capped store of windows, oldest first."""

    frames: Tensor  # [M, capacity, H + 1, F]
    lengths: Tensor  # [M, capacity], 0 where free

    def __init__(self, experts: int, capacity: int, horizon: int, features: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.register_buffer("frames", torch.zeros(experts, capacity, horizon + 1, features))
        self.register_buffer("lengths", torch.zeros(experts, capacity))

    def size(self, expert: int) -> int:
        return int(self.lengths[expert].count_nonzero())

    def windows(self, expert: int) -> Windows:
        size = self.size(expert)
        return Windows(self.frames[expert, :size], self.lengths[expert, :size])

    def add(self, expert: int, window: Windows) -> None:
        """Append one window. There must be room."""
        size = self.size(expert)
        self.frames[expert, size], self.lengths[expert, size] = window.frames[0], window.lengths[0]

    def keep(self, expert: int, windows: Windows, leverage: Tensor) -> None:
        """Replace the store by `windows`. If they fill it, free a quarter: the old ones that tell the least."""
        kept = torch.arange(len(leverage), device=leverage.device)
        if len(kept) >= self.capacity:
            worth = leverage * 4 ** (kept / len(kept))
            kept = worth.topk(self.capacity * 3 // 4).indices.sort().values
        frames, lengths = windows.frames[kept], windows.lengths[kept]
        self.lengths[expert] = 0
        self.frames[expert, : len(kept)], self.lengths[expert, : len(kept)] = frames, lengths
