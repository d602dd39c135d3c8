"""What all experts of the ego model share: the layout of their weights, their prior and the vehicle's unit."""

from typing import Any, NamedTuple

import numpy as np
import torch

from stlgym.agents import ego_kernels
from stlgym.agents.ego_kernels import KNOTS, PLAIN, PUSH_0, TIME_UNIT, Body, Ground, unpack
from stlgym.errors import InputError
from stlgym.sim.scenario import Scenario

MAX_FLAGS = 32
STATE, ACTION = slice(0, PUSH_0), slice(PUSH_0, PLAIN)  # of a frame

Static = dict[str, np.ndarray]


class Stored:
    """A buffer of a torch module, which `state_dict` holds, seen as the NumPy array that shares its memory."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, owner: type) -> np.ndarray:
        return module._buffers[self.name].numpy()

    def __set__(self, module: Any, value: np.ndarray) -> None:
        module._buffers[self.name] = torch.from_numpy(value)


class Windows(NamedTuple):
    """N runs of consecutive steps, each from one episode and one task."""

    frames: np.ndarray  # [N, H + 1, F] float32: state, action and flags; a short window repeats its last frame
    lengths: np.ndarray  # [N]: steps, from 1 to H

    @classmethod
    def of_steps(cls, frames: np.ndarray) -> "Windows":
        """One for each single step [N, 2, F]."""
        return cls(frames, np.ones(len(frames), np.int64))

    def join(self, *others: "Windows") -> "Windows":
        return Windows(*map(np.concatenate, zip(self, *others, strict=True)))

    def take(self, chosen: Any) -> "Windows":
        return Windows(self.frames[chosen], self.lengths[chosen])


class EgoNetwork(torch.nn.Module):
    """Of the vehicle it knows only the kind. `ego_kernels` holds its equations."""

    unit = Stored()  # [1]: m/s^2 for a unit of action, measured on the first transitions
    initial = Stored()  # [P]: the first expert's weights before any data

    def __init__(self, scenario: Scenario, hidden: int, rng: np.random.Generator) -> None:
        super().__init__()
        self.flags = scenario.area_names
        if len(self.flags) > MAX_FLAGS:
            fix = "gather shapes that act alike into groups with count"
            raise InputError(
                f"{scenario.source}: the ego model takes {MAX_FLAGS} named areas, not {len(self.flags)}: {fix}"
            )
        self.car, battery, contexts = scenario.vehicle.kind == "car", scenario.battery is not None, 1 + len(self.flags)
        self._layout = (self.car, battery, contexts, hidden, float(scenario.dt))
        self.features = PLAIN + contexts
        size = (8 + KNOTS + battery) * contexts + 7 * hidden + 3 + 8 * self.car
        self.unit, self.initial = np.ones(1), np.zeros(size)
        self.prior_scale = np.ones(size)  # how far each weight is expected to move
        initial, scale = unpack(self.body, self.initial), unpack(self.body, self.prior_scale)
        initial.hidden[:, :5] = rng.normal(size=(hidden, 5)) * [1, 1, 1, 1, 0.5]
        initial.stretch[:] = 1.0
        initial.force[0, 5] = -self.car * TIME_UNIT / scenario.dt  # tyres cancel sideways slip
        # Tight priors keep a shape, or the hidden layer, from explaining what the plain layer can.
        scale.force[1:], scale.hidden[:, 5:] = 0.1, 0.01
        scale.bias[:], scale.stretch[:], scale.turn[:] = 0.3, 0.2, 2.0

    @property
    def body(self) -> Body:
        return Body(*self._layout, self.unit.item() * TIME_UNIT)

    def ground(self, scenario: Scenario, static: Static, batch: int) -> Ground:
        members = [member for member in scenario.members if member.name in self.flags]
        nothing = np.zeros(batch, np.float32)
        table = [static.get(f"{member.prefix}.{field}", nothing) for member in members for field in "xywhr"]
        if any(len(column) != batch for column in table):
            raise InputError(f"static must hold {batch} values of each signal, one for each row")
        contexts = np.array([1 + self.flags.index(member.name) for member in members], np.int64)
        return Ground(np.array(table, np.float32).reshape(len(members), 5, batch), contexts)

    def calibrate(self, frames: np.ndarray) -> None:
        """Measure `unit` on the first steps of windows [N, H + 1, F], by a linear fit of the acceleration."""
        body = self.body
        before, after = (ego_kernels.inputs(body, np.ascontiguousarray(frames[:, t:])) for t in (0, 1))
        gains = np.linalg.lstsq(before, (after - before)[:, :2] * body.speed_unit / body.dt, rcond=1e-3)[0]
        gain = np.linalg.norm(gains[2:4], 2)
        self.unit[0] = gain if gain > 1e-3 else 1.0  # nothing moved: any unit will do

    def directions(self, frames: np.ndarray) -> np.ndarray:
        """The velocity, the action and a constant at the start of windows [N, H + 1, F], at length 1. [N, 5]."""
        x = ego_kernels.inputs(self.body, frames)
        return x / np.linalg.norm(x, axis=1, keepdims=True)

    def errors(self, weights: np.ndarray, windows: Windows) -> np.ndarray:
        """Observed minus predicted, as a relative rate. weights [M, P] -> [M, N, outputs]."""
        return ego_kernels.errors(self.body, weights, *windows)
