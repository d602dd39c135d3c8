"""The experts. They read a track and its neighbours in the track's own frame, and never a place or a rule."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from stlgym.tracks.config import TrackConfig
from stlgym.tracks.scenes import velocity

KNOTS = 5  # a path's velocity is linear between this many times
SOCIAL = 32  # features that sum up the neighbours
SLOWEST = 0.5  # of the typical pace: added to a track's own, to give the scale of its frame


class Crowd(NamedTuple):
    """`Scenes` on the device."""

    origin: Tensor
    past: Tensor
    seen: Tensor
    neighbours: Tensor


class Views(NamedTuple):
    """What the network reads of B tracks."""

    past: Tensor  # [B,2,history]
    seen: Tensor  # [B,history]
    offsets: Tensor  # [B,2,N]: where the neighbours are
    velocities: Tensor  # [B,2,N]
    present: Tensor  # [B,N]

    @classmethod
    def of(cls, crowd: Crowd, rows: Tensor) -> "Views":
        near = crowd.neighbours[rows]
        present = near >= 0
        near = torch.where(present, near, rows[:, None])
        offsets = (crowd.origin[near] - crowd.origin[rows, None]).float()
        return cls(crowd.past[rows], crowd.seen[rows], offsets.mT, velocity(crowd.past[near]).mT, present)


class Proposals(NamedTuple):
    paths: Tensor  # [B,M,2,H], from the present position
    logits: Tensor  # [B,M]: the gate's a
    spread: Tensor  # [B,M,2]: Laplace scales of the error at a path's end, along the heading and across it
    axes: Tensor  # [B,2,2]: its columns are those two directions


class Experts(nn.Module):
    pace: Tensor  # the distance that a typical step covers, in the user's unit
    basis: Tensor
    ramp: Tensor

    def __init__(self, config: TrackConfig) -> None:
        super().__init__()
        self.modes, width, inputs = config.modes, config.hidden, 3 * config.history - 1
        self.social = nn.Sequential(nn.Linear(7, SOCIAL), nn.SiLU(), nn.Linear(SOCIAL, SOCIAL + 1))
        self.body = nn.Sequential(nn.Linear(inputs + SOCIAL, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.manoeuvres = nn.Linear(width, config.modes * 2 * KNOTS)
        self.smoother = nn.Linear(config.history - 1, 1, bias=False)
        nn.init.zeros_(self.smoother.weight)
        self.judge = nn.Sequential(
            nn.Linear(width + inputs + SOCIAL, width), nn.SiLU(), nn.Linear(width, config.modes * 3)
        )
        hats = (1 - (torch.linspace(0, KNOTS - 1, config.horizon) - torch.arange(KNOTS)[:, None]).abs()).relu()
        self.register_buffer("basis", hats.cumsum(1), persistent=False)  # [KNOTS,H]
        self.register_buffer("ramp", torch.arange(1, config.horizon + 1) / config.horizon, persistent=False)
        self.register_buffer("pace", torch.ones(()))

    def forward(self, views: Views) -> Proposals:
        heading = velocity(views.past)
        angle = torch.atan2(heading[:, 1], heading[:, 0])
        axes = torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], -1).view(-1, 2, 2)
        scale = (heading.norm(dim=-1) + SLOWEST * self.pace).view(-1, 1, 1)
        inward = axes.mT / scale
        moves, own = inward @ views.past.diff(), inward @ heading.unsqueeze(-1)  # [B,2,history-1], [B,2,1]
        wobble = 4 * (moves - own)
        speed = (scale / self.pace).log().flatten(1)
        inputs = torch.cat(
            [wobble.flatten(1).asinh(), views.seen.float() - 1, speed, self._social(views, axes, inward, own)], -1
        )
        hidden = self.body(inputs)
        knots = 0.5 * self.manoeuvres(hidden).view(-1, self.modes, 2, KNOTS)
        knots = knots + (own + self.smoother(moves - own)).unsqueeze(1)
        paths = torch.einsum("bij,bmjk->bmik", axes * scale, knots) @ self.basis
        # Detached, so that the experts learn the same paths whatever the gate and the rules are.
        verdict = self.judge(torch.cat([hidden, inputs], -1).detach()).view(-1, self.modes, 3)
        return Proposals(paths, verdict[..., 0], scale * (verdict[..., 1:].clamp(-6, 6).exp()), axes)

    def _social(self, views: Views, axes: Tensor, inward: Tensor, own: Tensor) -> Tensor:
        """[B,SOCIAL]: attention over the neighbours, and over nobody."""
        offsets = axes.mT @ views.offsets / (4 * self.pace)
        closing = inward @ views.velocities - own
        distance, haste = (part.square().sum(1, keepdim=True).sqrt() for part in (offsets, closing))
        features = [
            offsets / (1 + distance),
            closing.asinh(),
            distance.log1p(),
            (-2 * distance).exp(),
            (-3 * haste).exp(),
        ]
        scores, values = self.social(torch.cat(features, 1).mT).split([1, SOCIAL], -1)
        scores = scores.masked_fill(~views.present.unsqueeze(-1), -torch.inf)
        weights = nn.functional.pad(scores, (0, 0, 0, 1)).softmax(1)[:, :-1]
        return (weights * values).sum(1)
