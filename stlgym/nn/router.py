"""The prototype router: each expert has a prototype, and an input goes to the experts whose prototypes are nearest.

p       = W h, clipped or normalised to the unit ball          `embed`
score_e = -|p - x_e|^2 / temperature                           `scores`
x_e     = gamma_e x_e + (1 - gamma_e) p, if e was selected     `update`
N_e     = max(1, total_steps / (m_e + eps))                    `horizons`
gamma_e = 1 - N_e^-1/2 + 1 / (2 N_e)                           `horizon_gamma`
loss    = |p - x_e|^alpha, before the update                   `attachment_loss`
"""

import math
from numbers import Real
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from stlgym.errors import InputError, is_whole

MAX_GAMMA = 0.9999
EPSILON = 1e-6


def horizon_gamma(n: Tensor) -> Tensor:
    """gamma = 1 - N^-1/2 + 1 / (2 N), clipped to [0, 0.9999]. A horizon below 1 counts as 1.

    Over N independent points, a prototype that starts on the first has its least attachment loss near this gamma.
    """
    n = (n if isinstance(n, Tensor) else torch.tensor(n)).clamp(min=1)
    return (1 - n.rsqrt() + 0.5 / n).clamp(0, MAX_GAMMA)


def attachment_bound(gamma: Tensor, alpha: float = 2.0) -> Tensor:
    """(2 / (1 + gamma))^alpha: the worst long-run mean loss of any points in the unit ball, for 0 < alpha <= 3."""
    return (2 / (1 + gamma)) ** alpha


def moving_average(start: Tensor, values: Tensor, selected: Tensor, gamma: Tensor) -> Tensor:
    """x_e = gamma_e x_e + (1 - gamma_e) v for each row v that selects e, in order, with no loop.

    start [M, D], values [B, D], selected [B, M] bool, gamma [M] -> [M, D].
    """
    count = selected.sum(0)  # [M]
    later = count - selected.cumsum(0)  # [B, M]: how often a row's share decays after it
    shares = selected * (1 - gamma) * gamma**later
    return (gamma**count)[:, None] * start + shares.T @ values


class Route(NamedTuple):
    """Where each input goes. The leading axes are the input's."""

    experts: Tensor  # [..., top_k], nearest first
    weights: Tensor  # [..., top_k], differentiable; 0 for an empty slot, while there are fewer experts than top_k
    scores: Tensor  # [..., M], -inf for a slot with no expert
    loss: Tensor  # [..., top_k], the attachment loss, differentiable in the input


class RouterStatistics(NamedTuple):
    """Of the inputs that were routed last, each to its nearest expert."""

    load_imbalance: float  # the busiest expert's load over the mean load: 1 is even, M is one expert alone
    switch_rate: float  # the share of inputs that went to another expert than the input before
    mean_loss: float
    worst_decile_loss: float  # the mean of the worst tenth
    bound: float  # (2 / (1 + gamma))^alpha at the least gamma in use


class PrototypeRouter(nn.Module):
    """Routes inputs [..., features] to `top_k` of `experts` experts. In training mode a call also moves prototypes.

    Args:
        features: the size of an input.
        experts: how many slots there are.
        dim: the size of an embedding, made by a learned linear map. None takes the input as its own embedding.
        top_k: how many experts each input goes to.
        temperature: of the scores; its first value when `learn_temperature` is set.
        gamma: a fixed decay for the prototypes. None tunes each expert's to its horizon.
        ball: "clip" shortens embeddings longer than 1 and keeps the others' scale; "normalise" gives all length 1.
        alpha: the exponent of the attachment loss.
        usage_decay: of m_e, the moving average of "e was selected".
        start_empty: start with no expert, and add them with `found`. Otherwise the first training batch places them.
        history: how many of the latest inputs `statistics` covers.
    """

    prototypes: Tensor  # [M, D]
    founded: Tensor  # [M] bool: the slot holds an expert
    counts: Tensor  # [M]: the inputs that have moved each prototype
    usage: Tensor  # [M]: m_e
    total_steps: Tensor
    _recent_experts: Tensor
    _recent_losses: Tensor

    def __init__(
        self,
        features: int,
        experts: int,
        dim: int | None = None,
        *,
        top_k: int = 1,
        temperature: float = 1.0,
        learn_temperature: bool = False,
        gamma: float | None = None,
        ball: Literal["clip", "normalise"] = "clip",
        alpha: float = 2.0,
        usage_decay: float = 0.99,
        start_empty: bool = False,
        history: int = 10_000,
    ) -> None:
        super().__init__()
        sizes = {"features": features, "experts": experts, "dim": features if dim is None else dim}
        for name, size in (sizes | {"top_k": top_k, "history": history}).items():
            if not is_whole(size) or size < 1:
                raise InputError(f"PrototypeRouter: {name} must be a whole number of 1 or more, not {size!r}")
        numbers = {"temperature": temperature, "gamma": 0 if gamma is None else gamma, "alpha": alpha}
        for name, number in (numbers | {"usage_decay": usage_decay}).items():
            if not isinstance(number, Real):
                raise InputError(f"PrototypeRouter: {name} must be a number, not {number!r}")
        for holds, rule, given in [
            (top_k <= experts, f"top_k must be from 1 to experts ({experts})", top_k),
            (0 < temperature < math.inf, "temperature must be positive and finite", temperature),
            (gamma is None or 0 <= gamma <= 1, "gamma must be from 0 to 1, or None to tune it to the horizon", gamma),
            (ball in ("clip", "normalise"), "ball must be 'clip' or 'normalise'", ball),
            (0 < alpha <= 3, "alpha must be above 0 and at most 3", alpha),
            (0 <= usage_decay < 1, "usage_decay must be at least 0 and below 1", usage_decay),
        ]:
            if not holds:
                raise InputError(f"PrototypeRouter: {rule}, not {given!r}")
        self.features, self.top_k, self.gamma, self.ball = features, top_k, gamma, ball
        self.alpha, self.usage_decay, self.history = alpha, usage_decay, history
        self.projection = nn.Identity() if dim is None else nn.Linear(features, dim, bias=False)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature)), requires_grad=learn_temperature)
        self.register_buffer("prototypes", torch.zeros(experts, dim or features))
        self.register_buffer("founded", torch.full((experts,), not start_empty))
        self.register_buffer("counts", torch.zeros(experts, dtype=torch.int64))
        self.register_buffer("usage", torch.full((experts,), top_k / experts))
        self.register_buffer("total_steps", torch.tensor(0))
        self._placed = False  # True spares a look at total_steps, which would wait for a GPU
        self.register_load_state_dict_post_hook(_forget_placement)
        self.reset_statistics()

    def embed(self, h: Tensor) -> Tensor:
        """p = W h, in the unit ball. [..., features] -> [..., D]."""
        if h.shape[-1:] != (self.features,):
            raise InputError(f"PrototypeRouter: inputs must have shape [..., {self.features}], not {list(h.shape)}")
        p = self.projection(h).to(self.prototypes.dtype)
        return p / p.norm(dim=-1, keepdim=True).clamp(min=1.0 if self.ball == "clip" else EPSILON)

    def scores(self, p: Tensor) -> Tensor:
        """score_e = -|p - x_e|^2 / temperature. [..., D] -> [..., M]."""
        x = self.prototypes.clone()  # `update` moves the prototypes before the backward pass reads them
        with torch.autocast(p.device.type, enabled=False):  # expanded, so that nothing has the size [..., M, D]
            squared = p.square().sum(-1, keepdim=True) - 2 * p @ x.T + x.square().sum(-1)
        return (-squared.clamp(min=0) / self.log_temperature.exp()).masked_fill(~self.founded, -math.inf)

    @torch.no_grad()
    def update(self, p: Tensor, experts: Tensor) -> None:
        """x_e = gamma_e x_e + (1 - gamma_e) p, for the selected experts only. p [B, D], experts [B, top_k].

        It equals B updates in order, given these assignments and the gammas at the start. A row that is not finite,
        as after an overflow in mixed precision, is skipped: it would spoil a prototype for good.
        """
        finite = p.isfinite().all(-1, keepdim=True)  # [B, 1]
        selected = torch.zeros(len(p), len(self.founded), dtype=torch.bool, device=p.device).scatter_(1, experts, True)
        selected &= finite & self.founded
        with torch.autocast(p.device.type, enabled=False):
            self.prototypes.copy_(moving_average(self.prototypes, p.where(finite, 0), selected, self.gammas()))
            decay = self.usage.new_full((1,), self.usage_decay)
            self.usage.copy_(moving_average(self.usage[None], selected.to(self.usage.dtype), finite, decay)[0])
        self.counts += selected.sum(0)
        self.total_steps += finite.sum()

    def horizons(self) -> Tensor:
        """N_e = max(1, total_steps / (m_e + eps)). [M]. An expert that is seldom selected moves slowly."""
        return (self.total_steps / (self.usage + EPSILON)).clamp(min=1)

    def gammas(self) -> Tensor:
        """gamma_e, fixed or tuned to N_e. [M]."""
        return horizon_gamma(self.horizons()) if self.gamma is None else torch.full_like(self.usage, self.gamma)

    def attachment_loss(self, p: Tensor, experts: Tensor) -> Tensor:
        """|p - x_e|^alpha, and 0 for an empty slot. p [..., D], experts [..., top_k] -> [..., top_k]."""
        distance = (p[..., None, :] - self.prototypes[experts]).norm(dim=-1)
        # Below alpha = 1 the slope at distance 0 is infinite.
        return distance.clamp(min=1e-12) ** self.alpha * self.founded[experts]

    def forward(self, h: Tensor) -> Route:
        """Route h [..., features], read in row-major order as a stream.

        The weights are the softmax of the selected scores. With top_k = 1 that would be a constant, so the weight is
        the softmax over all experts, which passes a gradient to the projection and the temperature.
        """
        p = self.embed(h)
        stream = p.detach().reshape(-1, p.shape[-1])  # [B, D]
        if not self._placed:
            self._place(stream)
        scores = self.scores(p)
        best, experts = scores.topk(self.top_k, dim=-1)
        weights = scores.softmax(-1).gather(-1, experts) if self.top_k == 1 else best.softmax(-1)
        loss = self.attachment_loss(p, experts)
        self.record(experts[..., 0], loss[..., 0])
        if self.training:
            self.update(stream, experts.reshape(-1, self.top_k))
        return Route(experts, weights, scores, loss)

    @torch.no_grad()
    def found(self, slot: int, p: Tensor) -> None:
        """Start an expert in `slot`, with its prototype on the embedding p [D], clipped to the unit ball."""
        self.prototypes[slot], self.founded[slot] = p / p.norm().clamp(min=1), True
        self.counts[slot], self.usage[slot] = 1, 1.0
        self.total_steps += 1

    def _place(self, stream: Tensor) -> None:
        """Put the prototypes on points of the first training batch, each the farthest from those before it."""
        if not self.founded.any():
            raise InputError("PrototypeRouter: it has no expert yet; call found(slot, p), or use start_empty=False")
        self._placed = bool(self.total_steps > 0)
        stream = stream[stream.isfinite().all(-1)]
        if self._placed or not self.training or not len(stream):
            return
        gap = torch.full_like(stream[:, 0], math.inf)  # [B]: to the nearest prototype so far
        for prototype in self.prototypes:
            if gap.max() == 0:  # the batch has run out of distinct points; the rest wait at the origin
                break
            prototype.copy_(stream[gap.argmax()])
            gap = gap.minimum((stream - prototype).norm(dim=-1))

    def record(self, experts: Tensor, loss: Tensor) -> None:
        """Add routed inputs to the statistics. Both arguments have the same shape."""
        self._recent_experts = torch.cat([self._recent_experts.to(experts), experts.flatten()])[-self.history :]
        self._recent_losses = torch.cat([self._recent_losses.to(loss), loss.detach().flatten()])[-self.history :]

    def reset_statistics(self) -> None:
        """Make `statistics` forget the inputs so far."""
        self._recent_experts, self._recent_losses = torch.zeros(0, dtype=torch.int64), torch.zeros(0)

    def statistics(self) -> RouterStatistics:
        """Of the finite ones of the last `history` inputs since `reset_statistics`, in either mode. NaN for none."""
        finite = self._recent_losses.isfinite()
        experts, losses = self._recent_experts[finite], self._recent_losses[finite]
        if not len(experts):
            return RouterStatistics(*[math.nan] * 5)
        return RouterStatistics(
            load_imbalance=float(experts.bincount().max() * self.founded.sum() / len(experts)),
            switch_rate=float((experts[1:] != experts[:-1]).sum() / max(1, len(experts) - 1)),
            mean_loss=float(losses.mean()),
            worst_decile_loss=float(losses.topk(math.ceil(len(losses) / 10)).values.mean()),
            bound=float(attachment_bound(self.gammas()[self.founded].min(), self.alpha)),
        )


def _forget_placement(router: PrototypeRouter, _: object) -> None:
    router._placed = False
