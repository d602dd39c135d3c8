"""The kinematic integrator, and the look-ahead that turns each expert's manoeuvre into signals for the rules."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from stlgym.stl.program import UNBOUNDED
from stlgym.stl.spec import Spec


class Pose(NamedTuple):
    """Four tensors of one shape."""

    x: Tensor
    y: Tensor
    heading: Tensor
    speed: Tensor


def to_pose(x: Tensor, y: Tensor, vx: Tensor, vy: Tensor) -> Pose:
    vx = vx + 1e-6  # a standing mover gets a heading, and finite gradients
    return Pose(x, y, torch.atan2(vy, vx), torch.hypot(vx, vy))


def travel(start: Pose, acceleration: Tensor, turn_rate: Tensor, times: Tensor, duration: float) -> Pose:
    """Hold a manoeuvre for H legs of `duration` seconds, each at the velocity reached at its entry of `times`.

    `times` is [H,1,...], and the rest broadcast to [...]. It gives the pose [H,...] after each leg.
    """
    heading = torch.addcmul(start.heading, turn_rate, times)
    speed = torch.addcmul(start.speed, acceleration, times).relu()
    x = start.x.add((speed * heading.cos()).cumsum(0), alpha=duration)
    y = start.y.add((speed * heading.sin()).cumsum(0), alpha=duration)
    return Pose(x, y, heading, speed)


class Scene(NamedTuple):
    """What the look-aheads of B movers share. The movers lie in G layouts, in order and in equal shares."""

    static: dict[str, Tensor]  # signal name -> `shape`
    shape: tuple[int, int, int, int]  # M, G, B/G, H
    times: Tensor  # [H,1,1]
    duration: float

    def rollouts(self, start: Pose, manoeuvres: Tensor) -> dict[str, Tensor]:
        """Each expert's signals [M,G,B/G,H], from poses [B] and manoeuvres [B,M,2]."""
        acceleration, turn_rate = manoeuvres.permute(2, 1, 0).contiguous()  # movers last, so that loops vectorise
        x, y, _, speed = travel(start, acceleration, turn_rate, self.times, self.duration)
        own = {"self.x": x, "self.y": y, "self.speed": speed}
        return self.static | {name: value.permute(1, 2, 0).view(self.shape) for name, value in own.items()}


class LookAhead:
    """The points of a rollout at which the rules are scored. The first of them is the rules' time 0."""

    def __init__(self, rules: Spec, dt: float, seconds: float, every: float) -> None:
        self.rules, self.dt = rules.replace(dt=dt), dt
        # Skipping steps would change what a bounded window, `next` or `prev` means.
        timeless = all(node.lo == 0 and node.hi in (0, UNBOUNDED) for node in self.rules.program().nodes)
        self.stride = max(1, round(every / dt)) if timeless else 1
        self.points = max(1, round(seconds / (self.stride * dt)))

    def scene(self, names: Iterable[str], values: Tensor, experts: int, movers: int) -> Scene:
        """`values` [names,G] holds the static signals of layouts with `movers` in each."""
        shape = (experts, values.shape[1], movers, self.points)
        spread = values[:, None, :, None, None].expand(-1, *shape).contiguous()  # once, and not in every look-ahead
        static = dict(zip(names, spread, strict=True))
        middles = torch.arange(self.points, device=values.device) * self.stride + (self.stride + 1) / 2
        return Scene(static, shape, (middles * self.dt).view(-1, 1, 1), self.stride * self.dt)
