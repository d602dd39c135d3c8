"""The settings of the movers' model."""

import math
from dataclasses import dataclass, fields

from stlgym.errors import InputError


@dataclass(frozen=True)
class MoverConfig:
    hidden: int = 16
    """Size of the GRU's state."""
    gate: bool = True
    """False holds beta at 0, and the rules then play no part at all."""
    mixture: bool = True
    """False takes movers to keep their velocity: a Kalman filter with fitted noises, whose futures are sampled."""
    mean_only: bool = False
    """True gives the planner one future, the mean of the sampled ones."""
    capped: bool = True
    """Whether the gate caps robustness at a learned margin."""
    rules_in_state: bool = True
    """Whether the GRU reads the experts' robustness too."""
    look_ahead: float = 0.9
    """Seconds of each expert's rollout that the rules are scored on."""
    look_every: float = 0.3
    """Seconds between the points of that rollout. Rules with a bounded window are scored at every step."""
    decide_every: float = 0.4
    """Seconds between two choices of mode in an imagined future."""
    burn_in: int = 5
    """Steps at the start of a training window that only settle the filter."""
    window: int = 8
    """Steps after those, whose likelihood is trained."""
    forecast: int = 4
    """Choices of mode imagined after those, whose outcome is trained."""
    rule_weight: float = 0.0
    """Lambda: the weight of the penalty on imagined futures that break the rules more than the real ones did."""
    batch: int = 96
    """Windows in an update."""
    learning_rate: float = 0.02
    """Adam's first step size for the GRU. It falls to a tenth as updates go by."""
    capacity: int = 1_000_000
    """Positions that the replay holds."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.name == "rule_weight" and value == 0:
                continue
            if field.type is int and not (isinstance(value, int) and value > 0):
                raise InputError(f"the movers' {field.name} must be a whole number above 0, not {value!r}")
            if field.type is float and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise InputError(f"the movers' {field.name} must be a finite number above 0, not {value!r}")
