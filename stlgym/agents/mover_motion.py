"""The kinematic integrator. Movers are the last axis of every tensor."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

QUARTER = math.pi / 2


def constant(values: Any, device: torch.device, shape: tuple[int, ...] | None = None) -> Tensor:
    """A float32 tensor of nested tuples. It is made once, as making it costs more than using it: never change it."""
    return _make(values, device, shape) if torch.compiler.is_compiling() else _made(values, device, shape)


def _make(values: Any, device: torch.device, shape: tuple[int, ...] | None) -> Tensor:
    tensor = torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True)
    return tensor if shape is None else tensor.view(shape)


_made = lru_cache(maxsize=256)(torch.inference_mode(False)(_make))  # training cannot use an inference tensor


def direction(angle: Tensor) -> Tensor:
    """Cosine and sine.  [...] -> [2,...]"""
    return (angle - constant((0, QUARTER), angle.device, (2,) + (1,) * angle.ndim)).cos()


def rotation(angle: Tensor) -> Tensor:
    """[B] -> [2,2,B]"""
    return (angle + constant((0, QUARTER, -QUARTER, 0), angle.device, (2, 2, 1))).cos()


class Pose(NamedTuple):
    position: Tensor  # [2,B]
    heading: Tensor  # [B]
    speed: Tensor  # [B]


def to_pose(state: Tensor) -> Pose:
    """From x, y, vx, vy [4,B]."""
    vx, vy = state[2] + 1e-6, state[3]  # a standing mover gets a heading, and finite gradients
    return Pose(state[:2], torch.atan2(vy, vx), torch.hypot(vx, vy))


class Legs(NamedTuple):
    """H legs of equal duration, each travelled at the velocity reached at one moment of it."""

    moments: tuple[float, ...]  # seconds from the start
    sums: tuple[tuple[float, ...], ...]  # [H,H]: from the legs' velocities to the distance covered after each

    @classmethod
    def of(cls, count: int, duration: float, first_moment: float) -> "Legs":
        sums = tuple(tuple(duration * (leg <= last) for leg in range(count)) for last in range(count))
        return cls(tuple(first_moment + leg * duration for leg in range(count)), sums)


def travel(start: Pose, manoeuvres: Tensor, legs: Legs) -> tuple[Tensor, Tensor, Tensor]:
    """Hold each acceleration and turn rate [2,M,B]. Position [2,H,M,B], heading and speed [H,M,B] after each leg."""
    (acceleration, turn_rate), device, count = manoeuvres.unbind(), manoeuvres.device, len(legs.moments)
    moments = constant(legs.moments, device, (count, 1, 1))
    heading = torch.addcmul(start.heading, turn_rate, moments)
    speed = torch.addcmul(start.speed, acceleration, moments).relu()
    velocity = direction(heading) * speed
    covered = torch.bmm(constant((legs.sums,) * 2, device), velocity.view(2, count, -1))  # cumsum does not vectorise
    return covered.view_as(velocity) + start.position.view(2, 1, 1, -1), heading, speed
