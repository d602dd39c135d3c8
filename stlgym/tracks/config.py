"""The settings of the track predictor."""

import math
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

from stlgym.errors import InputError


def _between(default: float, least: float, most: float) -> Any:
    return field(default=default, metadata={"range": (least, most)})


@dataclass(frozen=True)
class TrackConfig:
    history: int = _between(8, 2, 1000)
    """Steps that a forecast looks back on, the present included."""
    horizon: int = _between(12, 1, 1000)
    """Steps that it looks ahead."""
    patience: int = _between(3, 0, 1000)
    """Steps for which a track that has gone missing still counts as present; history - 1 at most."""
    modes: int = _between(20, 2, 256)
    """Experts, each of which proposes one path."""
    neighbours: int = _between(8, 1, 64)
    """Other tracks that the network reads and that the rules know as `others`."""
    hidden: int = _between(128, 1, 4096)
    """Width of the network."""
    batch: int = _between(192, 1, 65536)
    """Windows in an update."""
    learning_rate: float = _between(0.004, 1e-8, 1.0)
    """Adam's largest step size."""
    jitter: float = _between(0.05, 0.0, 10.0)
    """The most noise that training adds to a history, as a share of the distance that a typical step covers."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            least, most = setting.metadata["range"]
            value = number(setting.name, getattr(self, setting.name), least, most, whole=setting.type is int)
            object.__setattr__(self, setting.name, value)


def number(name: str, value: Any, least: float, most: float = math.inf, whole: bool = True) -> Any:
    """`value` as a plain int or float, if it lies in the range."""
    numeric = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
    if not numeric or not least <= value <= most:
        span = f"from {least:,} to {most:,}" if most < math.inf else f"of {least:,} or more"
        raise InputError(f"{name} must be a {'whole ' * whole}number {span}, not {value!r}")
    return int(value) if whole else float(value)
