"""What a frame shows, as plain data. Lengths are in metres, with y pointing up; T counts the samples so far."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from stlgym.errors import InputError

Kind = Literal["point", "circle", "box", "wall"]
Role = Literal["target", "hazard", "slippery", "heavy", "zone"]


@dataclass(frozen=True)
class Shape:
    """`values` is x, y for a point; x, y, r for a circle; x, y, w, h (from the centre) for a box; x1, y1, x2, y2."""

    name: str  # the members of a group share one
    kind: Kind
    values: tuple[float, ...]
    role: Role = "zone"


@dataclass(frozen=True)
class Layout:
    """What stays as it is for a whole episode. Hashable, so that it is drawn once."""

    title: str
    arena: tuple[float, ...]  # x, y, w, h, as a box
    shapes: tuple[Shape, ...]
    dt: float
    steps: int
    car: bool = False  # the ego is a car, not a point mass
    modes: tuple[str, ...] = ()  # the names of the movers' modes; none without movers


@dataclass(frozen=True)
class Ego:
    trail: np.ndarray  # [T, 2]; the last row is the position now
    heading: float = 0.0  # radians
    speed: float = 0.0
    battery: float | None = None  # 0 to 1


@dataclass(frozen=True)
class Movers:
    trails: np.ndarray  # [recent samples, N, 2]; the last is now
    headings: np.ndarray  # [N], radians
    modes: np.ndarray  # [N], indices into Layout.modes
    seen: np.ndarray  # [N] bool; False during a dropout
    labels: tuple[str, ...] = ()  # one for each mover, "" for no label; or none at all


@dataclass(frozen=True)
class Violation:
    step: int
    culprit: str = ""  # the object or predicate to blame
    ego: tuple[float, float] | None = None  # where the ego was
    mover: tuple[float, float] | None = None  # where the object was, if it is a mover
    shape: int | None = None  # or else its index in Layout.shapes


@dataclass(frozen=True)
class Requirement:
    name: str
    text: str
    verdict: bool | None  # None while open
    margins: np.ndarray  # [T]; may hold +-inf, and NaN where the requirement asks for nothing
    value: float = float("nan")  # the number shown: the margin now, or the robustness once the episode is over
    deadline: int | None = None  # a step
    violation: Violation | None = None


@dataclass(frozen=True)
class Overlay:
    """What an agent has in mind, in world coordinates. Every field is optional."""

    plans: np.ndarray | None = None  # [K, H, 2] imagined rollouts of the ego
    safe: np.ndarray | None = None  # [K] bool; every plan counts as safe without it
    chosen: np.ndarray | None = None  # [H, 2]
    futures: np.ndarray | None = None  # [S, H, N, 2] imagined rollouts of the movers
    expert: int | None = None  # the dynamics expert in use
    caption: str | None = None  # takes the place of the title

    def __post_init__(self) -> None:
        for name, axes in (("plans", "KH"), ("chosen", "H"), ("futures", "SHN")):
            value = getattr(self, name)
            if value is not None and (np.ndim(value) != len(axes) + 1 or np.shape(value)[-1] != 2):
                raise InputError(f"Overlay.{name} must have shape [{', '.join(axes)}, 2], not {list(np.shape(value))}")
        if self.safe is not None and self.plans is not None and np.shape(self.safe) != (len(self.plans),):
            raise InputError(
                f"Overlay.safe needs one flag for each of the {len(self.plans)} plans, "
                f"but has shape {list(np.shape(self.safe))}"
            )


@dataclass(frozen=True)
class Scene:
    layout: Layout
    ego: Ego
    movers: Movers | None = None
    requirements: tuple[Requirement, ...] = ()
    overlay: Overlay = Overlay()
    over: bool = False  # the episode has ended

    @property
    def step(self) -> int:
        return len(self.ego.trail) - 1
