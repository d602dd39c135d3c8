"""What a spec means, before its windows are counted in steps and its shapes are looked up."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from stlgym.stl.program import Arith, Logic

FIELDS = {
    "point": ("x", "y"),
    "circle": ("x", "y", "r"),
    "box": ("x", "y", "w", "h"),
    "wall": ("x1", "y1", "x2", "y2"),
}


class Expr(NamedTuple):
    """A number or a shape, in a table where operands come first and equal entries are stored once.

    Beside Arith, `op` is "dist", a key of FIELDS, "group", "member" (a shape and its name in a group), or "named"
    for a shape that the signals describe.
    """

    op: Arith | str
    operands: tuple[int, ...] = ()
    value: float = 0.0
    name: str = ""


class Comparison(NamedTuple):
    """`left op right` on two Exprs, where op is one of > >= == !=."""

    op: str
    left: int
    right: int

    def negated(self) -> "Comparison":
        return Comparison({">": ">=", ">=": ">", "==": "!=", "!=": "=="}[self.op], self.right, self.left)


class Bound(NamedTuple):
    value: float
    in_steps: bool
    at: int = 0  # offset in the text


Window = tuple[Bound, Bound]
FOREVER = (Bound(0, True), Bound(math.inf, True))
ONE_STEP = (Bound(1, True), Bound(1, True))


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class Formula:
    op: Logic | None  # None is negation
    operands: tuple["Formula", ...] = ()
    window: Window = FOREVER
    comparison: Comparison | None = None
    labels: tuple[str, str] = ("", "")  # of a predicate and of its negation
    premise: str = ""  # the text left of `->`, on the OR that stands for it


def negation(formula: Formula) -> Formula:
    return Formula(None, (formula,))


def implication(premise: Formula, conclusion: Formula, text: str = "") -> Formula:
    return Formula(Logic.OR, (negation(premise), conclusion), premise=text)


@dataclass
class Meaning:
    exprs: list[Expr] = field(default_factory=list)
    places: list[int] = field(default_factory=list)  # where each Expr first appears in the text
    requirements: dict[str, Formula] = field(default_factory=dict)
    formulas: dict[str, Formula] = field(default_factory=dict)  # those named with := or =
    texts: dict[str, str] = field(default_factory=dict)  # each requirement as written, on one line
    params: dict[str, float] = field(default_factory=dict)
    # The span of each `require name:`, or the empty span before each formula that has no name.
    heads: list[tuple[str, int, int]] = field(default_factory=list)
    bounds: list[Bound] = field(default_factory=list)  # every one that is written
    unused: list[str] = field(default_factory=list)  # named formulas that are no requirement, and that nothing reads
    ignored: list[int] = field(default_factory=list)  # offsets of formulas that are neither named nor last
