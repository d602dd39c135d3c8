"""The kinematic integrator, and the look-ahead that turns each expert's manoeuvre into signals for the rules."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from stlgym.stl.program import UNBOUNDED
from stlgym.stl.spec import Spec

OWN_SIGNALS = ("self.x", "self.y", "self.speed")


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


class LookAhead:
    """Where along a rollout the rules are scored, for movers in G layouts with equally many in each."""

    def __init__(self, rules: Spec, dt: float, seconds: float, every: float) -> None:
        rules = rules.replace(dt=dt)
        # Skipping steps would change what a bounded window, `next` or `prev` means.
        timeless = all(node.lo == 0 and node.hi in (0, UNBOUNDED) for node in rules.program().nodes)
        self.rules, self.dt = rules, dt
        self.stride = max(1, round(every / dt)) if timeless else 1
        self.points = max(1, round(seconds / (self.stride * dt)))

    def scene(self, static: Mapping[str, Tensor], device: torch.device) -> "Scene":
        """What all the decisions of one call share.  signal name -> [G]"""
        used = self.rules.program((*static, *OWN_SIGNALS)).signals
        # A shape's kind is read from its signals' names, so a used shape keeps its unused signals too.
        shapes = {name.partition(".")[0] for name in used} | {name[:-6] for name in static if name.endswith(".count")}
        names = [name for name in static if name.partition(".")[0] in shapes]
        signals = {name: static[name].view(-1, 1, 1).expand(-1, 1, self.points) for name in names}
        middles = torch.arange(self.points, device=device) * self.stride + (self.stride + 1) / 2
        layouts = len(static[names[0]]) if names else 1
        return Scene(signals, layouts, (middles * self.dt).view(-1, 1, 1), self.stride * self.dt)


class Scene(NamedTuple):
    static: dict[str, Tensor]  # signal name -> [G,1,H]
    layouts: int  # G
    times: Tensor  # [H,1,1]
    duration: float

    def rollouts(self, start: Pose, manoeuvres: Tensor) -> dict[str, Tensor]:
        """Each expert's signals [M,G,B/G,H], from poses [B] and manoeuvres [B,M,2]."""
        acceleration, turn_rate = manoeuvres.permute(2, 1, 0).contiguous()  # movers last, so that loops vectorise
        x, y, _, speed = travel(start, acceleration, turn_rate, self.times, self.duration)
        own = (value.unflatten(2, (self.layouts, -1)).permute(1, 2, 3, 0) for value in (x, y, speed))
        return self.static | dict(zip(OWN_SIGNALS, own, strict=True))
