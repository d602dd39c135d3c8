"""Following tasks that last a while: hysteresis, a threshold that calibrates itself, and founding experts."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stlgym.errors import InputError
from stlgym.nn.router import PrototypeRouter

SPREAD_MEMORY = 500  # points that an expert's spread averages over
OUTLYING = 2.0  # spreads: a point farther than this counts as this far
RIVAL_RATIO = 0.5  # a rival must be this much nearer than the active expert


class Streams(NamedTuple):
    """Where each of B streams stands. Every field is [B], and counts are of steps in a row."""

    expert: Tensor
    calm: Tensor  # steps for which the expert has fitted, with no rival; 0 means that a shift is suspected
    rival: Tensor  # the nearest expert
    lead: Tensor  # steps for which the rival has beaten the expert
    lost: Tensor  # steps for which no expert has fitted


class Founder(nn.Module):
    """Keeps each stream on one expert of `router` until its task changes, and founds an expert for a new task.

    An expert fits a point within its threshold: `margin` times the root mean square distance of the points that it has
    absorbed, and at least `resolution`. When all slots are taken, a new expert replaces the one unused the longest.

    Args:
        router: made with `start_empty=True` and `top_k=1`.
        window: how many steps an embedding summarises. Points this close to a shift found and move nothing.
        patience: how many points in a row must fit no expert before one is founded. Above `window`.
        confirm: how many points in a row a rival must win before the stream switches to it.
        margin: the threshold, in units of an expert's own spread.
        resolution: a change smaller than this is never a new task, however quiet the stream.
    """

    spread: Tensor  # [M]: the mean squared distance of absorbed points
    last_used: Tensor  # [M]: the order in which the training stream last took up each expert

    def __init__(
        self,
        router: PrototypeRouter,
        window: int = 1,
        patience: int = 20,
        confirm: int = 5,
        margin: float = 3.0,
        resolution: float = 0.05,
    ) -> None:
        super().__init__()
        for holds, rule, given in [
            (router.top_k == 1, "the router's top_k must be 1", router.top_k),
            (router.total_steps > 0 or not router.founded.any(), "the router needs start_empty=True", False),
            (window >= 1, "window must be at least 1", window),
            (patience > window, f"patience must be above window ({window})", patience),
            (1 <= confirm <= patience, f"confirm must be from 1 to patience ({patience})", confirm),
            (1 < margin < math.inf, "margin must be above 1 and finite", margin),
            (0 < resolution < 2, "resolution must be above 0 and below 2, the width of the unit ball", resolution),
        ]:
            if not holds:
                raise InputError(f"Founder: {rule}, not {given!r}")
        self.router, self.window, self.patience, self.confirm = router, window, patience, confirm
        self.margin, self.resolution = margin, resolution
        self.register_buffer("spread", torch.zeros_like(router.usage))
        self.register_buffer("last_used", torch.zeros_like(router.counts))
        self._held: list[Tensor] = []  # the training stream's latest points, until it is clear that no shift had begun

    def start(self, batch: int = 1) -> Streams:
        """New streams, on the expert that trained last."""
        expert = self.last_used.argmax().repeat(batch)
        zero = torch.zeros_like(expert)
        return Streams(expert, calm=zero + 1, rival=expert, lead=zero, lost=zero)

    @property
    def _trusting(self) -> bool:
        return bool(self.router.total_steps < self.patience + 2 * self.window)

    def thresholds(self) -> Tensor:
        """[M]. `learn` takes a stream's first points on trust, to measure the first spread."""
        return (self.margin * self.spread.sqrt()).clamp(min=self.resolution)

    def distances(self, p: Tensor) -> Tensor:
        """|p - x_e|, and inf for an empty slot. p is [B, D], or [B, M, D] with one point for each expert. -> [B, M]."""
        gaps = (p if p.dim() == 3 else p[:, None]) - self.router.prototypes
        return gaps.norm(dim=-1).masked_fill(~self.router.founded, math.inf)

    @torch.no_grad()
    def follow(self, streams: Streams, p: Tensor) -> Streams:
        """One step of B streams, which changes nothing that is learned. p as for `distances`, from `router.embed`.

        A stream that has fitted no expert for `patience` steps may switch to one that is merely much nearer.
        """
        distances = self.distances(p)
        fits = distances <= self.thresholds()  # [B, M]
        nearest, rival = distances.min(-1)
        expert_fits, rival_fits = fits.gather(1, torch.stack([streams.expert, rival], 1)).unbind(1)
        own = distances.gather(1, streams.expert[:, None])[:, 0]
        lost = (streams.lost + 1) * ~(expert_fits | rival_fits)
        much_nearer = nearest < RIVAL_RATIO * own
        # Where both fit, a difference well below the resolution is no evidence.
        beaten = torch.where(expert_fits, much_nearer & (own > RIVAL_RATIO * self.resolution), rival_fits)
        beaten |= much_nearer & (lost > self.patience)
        lead = (streams.lead * (rival == streams.rival) + 1) * beaten
        switch = lead >= self.confirm
        calm = (streams.calm + 1) * (expert_fits & ~beaten)
        return Streams(rival.where(switch, streams.expert), calm, rival, lead * ~switch, lost)

    @torch.no_grad()
    def learn(self, stream: Streams, p: Tensor, slot: int | None = None) -> tuple[Streams, int | None]:
        """One step of the one training stream (B = 1): `follow`, then move the prototype or found an expert.

        Returns the stream and, if its expert was founded on this step, the nearest earlier one, to copy weights from.
        `slot` is as for `found`.
        """
        if len(p) != 1:
            raise InputError(f"Founder.learn takes one stream, not {len(p)}; use follow for a batch")
        points = p[0].expand_as(self.router.prototypes)  # [M, D]
        if not points.isfinite().all():
            raise InputError("Founder.learn: the embedding holds NaN or inf")
        if not self.router.founded.any():
            return self.found(points[0]), None
        if self._trusting:
            self.absorb(int(stream.expert), points[stream.expert])
            return stream, None
        stream = self.follow(stream, p)
        expert, nearest = int(stream.expert), int(stream.rival)
        if stream.lost >= self.patience:
            return self.found(points[nearest], nearest, slot), nearest
        if expert != self.last_used.argmax():
            self.activate(expert)
        self._held = [*self._held[-self.window :], points[expert]] if stream.calm > self.window else []
        if len(self._held) > self.window:
            self.absorb(expert, self._held[0][None])
        return stream, None

    @torch.no_grad()
    def absorb(self, expert: int, p: Tensor) -> None:
        """Move the expert's prototype towards points p [N, D] that are known to be its own, and its threshold too."""
        router, chosen = self.router, torch.full((len(p), 1), expert, device=p.device)
        router.record(chosen, router.attachment_loss(p, chosen))
        squared = (p - router.prototypes[expert]).square().sum(1)
        points = (router.counts[expert] + len(p) - 1).clamp(1, max(SPREAD_MEMORY, len(p)))
        if not self._trusting:
            # Points just inside the threshold would widen it, which would let in farther ones: cap their say.
            squared = squared.minimum((OUTLYING * self.thresholds()[expert] / self.margin) ** 2)
            points = points.clamp(min=SPREAD_MEMORY // 5)
        self.spread[expert] += (squared - self.spread[expert]).sum() / points
        router.update(p, chosen)

    def found(self, p: Tensor, parent: int | None = None, slot: int | None = None) -> Streams:
        """Start an expert at p [D] with its parent's spread, in `slot` if the caller has one to spare.

        Returns the training stream, now on that expert.
        """
        if slot is None:
            slot = int(self.last_used.masked_fill(~self.router.founded, -1).argmin())
        self.spread[slot] = 0.0 if parent is None else self.spread[parent]
        self.router.found(slot, p)
        self.activate(slot)
        return self.start()

    def activate(self, expert: int) -> None:
        """Make `start` begin on this expert."""
        self.last_used[expert] = self.last_used.max() + 1
        self._held = []
