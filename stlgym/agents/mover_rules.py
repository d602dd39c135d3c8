"""The look-ahead: each expert's manoeuvre becomes a short rollout, and the gate's rules give its robustness."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stlgym.agents.mover_motion import Legs, Pose, travel
from stlgym.jit import kernel
from stlgym.nn.gate import STLGate
from stlgym.stl import numba_engine
from stlgym.stl.program import UNBOUNDED, Program
from stlgym.stl.spec import Spec
from stlgym.stl.tensors import uses_numba
from stlgym.stl.terms import run_terms
from stlgym.stl.workspace import borrow

OWN = ("self.x", "self.y", "self.speed")
TILE = 256  # movers that are scored together


class Scene(NamedTuple):
    """The static signals of G layouts. The movers lie in them in order, and in equal shares."""

    names: tuple[str, ...]
    values: Tensor  # [names,G]

    def signals(self, position: Tensor, speed: Tensor) -> dict[str, Tensor]:
        """The signals [...,G,B/G,H] of rollouts with `position` [2,H,...,B] and `speed` [H,...,B]."""
        own = (value.unflatten(-1, (self.values.shape[1], -1)).movedim(0, -1) for value in (*position, speed))
        return dict(zip(self.names + OWN, (*self.values[..., None, None], *own), strict=True))


class LookAhead:
    """The points of a rollout at which the rules are scored. The first of them is the rules' time 0."""

    def __init__(self, rules: Spec, dt: float, seconds: float, every: float) -> None:
        self.rules = rules.replace(dt=dt)
        # Skipping steps would change what a bounded window, `next` or `prev` means.
        timeless = all(node.lo == 0 and node.hi in (0, UNBOUNDED) for node in self.rules.program().nodes)
        self.stride = max(1, round(every / dt)) if timeless else 1
        self.points = max(1, round(seconds / (self.stride * dt)))
        self.legs = Legs.of(self.points, self.stride * dt, (self.stride + 1) / 2 * dt)

    def score(self, gate: STLGate, scene: Scene, start: Pose, manoeuvres: Tensor) -> Tensor:
        """rho [M,B] of the manoeuvres [2,M,B], with no gradient."""
        with torch.no_grad():
            position, _, speed = travel(start, manoeuvres, self.legs)
            return robustness(gate, scene, position, speed)


def robustness(gate: STLGate, scene: Scene, position: Tensor, speed: Tensor) -> Tensor:
    """`gate.robustness` [M,B] of `position` [2,H,M,B] and `speed` [H,M,B], with no gradient.

    On the CPU it skips the checks and the broadcasting, which would cost several times the arithmetic.
    """
    rules = gate.specs[0]
    if isinstance(rules, Spec) and uses_numba(speed.device):
        (program, sources), (points, experts, movers) = _bind(rules, scene.names), speed.shape
        values = borrow("predicates", (len(program.predicates), experts * movers, points))
        signals = scene.values.numpy(), position.numpy(), speed.numpy()
        if not _predicates(tuple(numba_engine.predicate_code(program)), sources, *signals, values):
            rho = numba_engine.root(program, values, gate.tau or 0.0, None, 1)
            return torch.from_numpy(rho.reshape(experts, movers).astype(np.float32))
    return gate.robustness(scene.signals(position, speed)).view(speed.shape[1:])  # it also explains a NaN


@lru_cache(maxsize=64)
def _bind(rules: Spec, static: tuple[str, ...]) -> tuple[Program, np.ndarray]:
    """The program, and the place of each of its signals among OWN and `static`."""
    names = OWN + static
    program = rules.program(names)
    return program, np.array([names.index(name) for name in program.signals], np.int64)


@kernel
def _predicates(
    code: tuple, sources: np.ndarray, static: np.ndarray, position: np.ndarray, speed: np.ndarray, out: np.ndarray
) -> bool:
    """static [names,G], position [2,H,M,B] and speed [H,M,B] -> out [predicates,M*B,H]. It tells whether any is NaN."""
    (instructions, constants, outputs, size), (points, experts, movers) = code, speed.shape
    rows, share, missing = np.empty((size, TILE), np.float32), movers // static.shape[1], 0
    for first in range(0, movers, TILE):
        count, start = min(TILE, movers - first), np.uint64(first)
        layouts = np.arange(first, first + count) // share
        for row, source in enumerate(sources):
            for i in range(count if source >= 3 else 0):
                rows[row, i] = static[source - 3, layouts[i]]
        for point, expert in np.ndindex(points, experts):
            for row, source in enumerate(sources):
                for i in range(np.uint64(count if source < 2 else 0)):
                    rows[row, i] = position[source, point, expert, start + i]
                for i in range(np.uint64(count if source == 2 else 0)):
                    rows[row, i] = speed[point, expert, start + i]
            run_terms(instructions, constants, rows.reshape(-1), np.int64(TILE), count)
            for predicate, row in enumerate(outputs):
                for i in range(np.uint64(count)):
                    out[predicate, np.uint64(expert * movers) + start + i, point] = rows[row, i]
                    missing += rows[row, i] != rows[row, i]
    return missing > 0
