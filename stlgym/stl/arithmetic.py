"""Builds a program's terms: arithmetic with constants folded, and geometry as arithmetic on dotted signals."""

import math
import operator
from collections.abc import Callable, Collection, Iterable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from stlgym.errors import suggest
from stlgym.stl.formula import FIELDS, Comparison, Meaning
from stlgym.stl.program import NONE, Arith, Predicate, Term, intern, reachable
from stlgym.stl.source import Mistake, shorten
from stlgym.stl.tokens import LETTERS

MAX_TERMS = 500_000
MAX_PAIRS = 100_000  # of members, in one `dist`
SHORTEST_WALL = 1e-12  # squared length below which a wall acts as a point; its square is still a normal float32
# Geometry folds the first kind while it is bound, which may be under torch.compile, and that cannot trace NumPy.
_TOTAL: dict[Arith, Callable[..., float]] = {
    Arith.NEG: operator.neg,
    Arith.ABS: abs,
    Arith.ADD: operator.add,
    Arith.SUB: operator.sub,
    Arith.MUL: operator.mul,
    Arith.MIN: min,
    Arith.MAX: max,
    Arith.HYPOT: math.hypot,
}
_PARTIAL = {Arith.SQRT: np.sqrt, Arith.EXP: np.exp, Arith.LOG: np.log, Arith.DIV: np.divide, Arith.POW: np.power}


def fold(op: Arith, values: Iterable[float], at: int) -> float:
    """An operation on constants."""
    if op in _TOTAL:
        result = _TOTAL[op](*values)
    else:
        with np.errstate(all="ignore"):  # Python would raise where IEEE arithmetic gives an infinity
            result = float(_PARTIAL[op](*values))
    if math.isnan(result):
        raise Mistake("this has no value, like 0 / 0, inf - inf or sqrt(-1); change its constants", at)
    return result


class Shape(NamedTuple):
    kind: str
    fields: tuple[int, ...]  # terms, in the order of FIELDS
    member: str = ""  # its name, if it belongs to a group


class Binding(NamedTuple):
    """The arithmetic of a program, for one set of signal names."""

    signals: tuple[str, ...]
    terms: tuple[Term, ...]
    predicates: tuple[Predicate, ...]
    members: dict[int, dict[str, int]]  # the term of a distance to a group -> the term of each member's
    counts: tuple[str, ...]  # the signals that mark a group as empty, and so must be 0


def bind(meaning: Meaning, comparisons: Collection[Comparison], names: Collection[str] | None) -> Binding:
    """With no names, any signal is taken to exist, and each shape that the spec does not declare is a point."""
    builder = _Builder(meaning, names)
    needed = {side for comparison in comparisons for side in (comparison.left, comparison.right)}
    for index in reachable(meaning.exprs, needed):  # type: ignore[arg-type]
        builder.build(index)
    return builder.finish([builder.predicate(comparison) for comparison in comparisons])


def _groups(names: Iterable[str]) -> dict[str, dict[str, None]]:
    """The members of each group among the signal names: `g.3.x` makes `g.3` a member of `g`."""
    groups: dict[str, dict[str, None]] = {}
    for name in map(str, names):
        owner, _, part = name.rpartition(".")
        group, _, number = owner.rpartition(".")
        if part == "count":
            groups.setdefault(owner, {})
        if number.isdecimal() and part in ("x", "y", "x1", "y1"):
            groups.setdefault(group, {})[owner] = None
    return groups


class _Builder:
    def __init__(self, meaning: Meaning, names: Collection[str] | None) -> None:
        self.meaning = meaning
        self.names = None if names is None else dict.fromkeys(names)
        self.signals: dict[str, int] = {}
        self.terms: dict[Term, int] = {}
        self.constants: dict[int, float] = {}
        self.numbers: dict[int, int] = {}  # Expr -> term
        self.shapes: dict[int, list[Shape]] = {}  # Expr -> its members, or itself alone
        self.members: dict[int, dict[str, int]] = {}
        self.counts: list[str] = []
        self.groups = _groups(self.names or ())
        self.at = 0  # the place of the Expr in hand

    def build(self, index: int) -> None:
        op, operands, value, name = self.meaning.exprs[index]
        self.at = self.meaning.places[index]
        if op == Arith.SIGNAL:
            self.numbers[index] = self.signal(name)
        elif op == Arith.CONST:
            self.numbers[index] = self.constant(value)
        elif isinstance(op, Arith):
            self.numbers[index] = self.apply(op, *(self.numbers[operand] for operand in operands))
        elif op == "dist":
            self.numbers[index] = self.nearest(*(self.shapes[operand] for operand in operands))
        elif op == "named":
            self.shapes[index] = self.look_up(name)
        elif op == "member":
            self.shapes[index] = [shape._replace(member=shape.member or name) for shape in self.shapes[operands[0]]]
        elif op == "group":
            self.shapes[index] = [shape for operand in operands for shape in self.shapes[operand]]
        else:
            self.shapes[index] = [Shape(op, tuple(self.numbers[operand] for operand in operands))]

    def predicate(self, comparison: Comparison) -> Predicate:
        self.at = self.meaning.places[comparison.left]
        left, right = self.numbers[comparison.left], self.numbers[comparison.right]
        if comparison.op in (">", ">="):
            return Predicate(self.apply(Arith.SUB, left, right), comparison.op == ">")
        if left in self.constants or (right not in self.constants and left > right):
            left, right = right, left  # so that a == b and a != b share their terms
        gap = self.apply(Arith.ABS, self.apply(Arith.SUB, left, right))
        return Predicate(gap, True) if comparison.op == "!=" else Predicate(self.apply(Arith.NEG, gap), False)

    def finish(self, predicates: list[Predicate]) -> Binding:
        """Drops the terms and signals that no predicate reads."""
        table, names = tuple(self.terms), list(self.signals)
        moved = {old: new for new, old in enumerate(reachable(table, (predicate.term for predicate in predicates)))}
        signals: dict[str, int] = {}
        terms = [
            Term(op, intern(signals, names[left]))
            if op == Arith.SIGNAL
            else Term(op, moved.get(left, NONE), moved.get(right, NONE), value)
            for op, left, right, value in map(table.__getitem__, moved)
        ]
        members = {
            moved[group]: {name: moved[term] for name, term in gaps.items() if term in moved}
            for group, gaps in self.members.items()
            if group in moved
        }
        kept = tuple(Predicate(moved[term], strict) for term, strict in predicates)
        return Binding(tuple(signals), tuple(terms), kept, members, tuple(self.counts))

    def add(self, term: Term) -> int:
        if len(self.terms) >= MAX_TERMS:
            raise Mistake(f"the spec needs more than {MAX_TERMS:,} arithmetic operations; split it", self.at)
        return intern(self.terms, term)

    def constant(self, value: float) -> int:
        index = self.add(Term(Arith.CONST, value=value))
        self.constants[index] = value
        return index

    def signal(self, name: str) -> int:
        if self.names is not None and name not in self.names:
            raise self.unknown("signal", name, list(self.names))
        return self.add(Term(Arith.SIGNAL, intern(self.signals, name)))

    def unknown(self, kind: str, name: str, known: list[str]) -> Mistake:
        lowered = {str(other).lower(): other for other in known}
        hint = suggest(name, [*map(str, known), *self.meaning.params])
        if name.lower() in lowered:
            hint = f", did you mean {lowered[name.lower()]!r}?"
        if kind == "signal" and name in LETTERS and not hint:
            hint = f"; if {name} is the operator, put what follows it in parentheses"
        if not hint:
            listed = shorten(", ".join(map(str, known)), 200)
            hint = f"; the {kind}s are {listed}" if known else f"; there are no {kind}s"
            if kind == "shape":
                hint += f". Give the signals {name}.x and {name}.y, or declare it, as in {name} := circle(0, 0, 1)"
        return Mistake(f"unknown {kind} {shorten(name)!r}{hint}", self.at)

    def apply(self, op: Arith, *operands: int) -> int:
        values = [self.constants.get(operand) for operand in operands]
        if None not in values:
            return self.constant(fold(op, values, self.at))  # type: ignore[arg-type]
        if op == Arith.SUB and values[1] == 0:
            return operands[0]
        if op == Arith.SUB and values[0] == 0:
            return self.apply(Arith.NEG, operands[1])
        if op == Arith.POW and values[1] == 2:  # a product is many times quicker than pow
            return self.apply(Arith.MUL, operands[0], operands[0])
        return self.add(Term(op, *operands))

    def kind(self, name: str) -> str | None:
        if self.names is None:
            return "point"
        for kind, marks in (("wall", ["x1"]), ("box", "wh"), ("circle", "r"), ("point", "x"), ("point", "y")):
            if all(f"{name}.{mark}" in self.names for mark in marks):
                return kind
        return None

    def look_up(self, name: str, member: str = "") -> list[Shape]:
        if kind := self.kind(name):
            return [Shape(kind, tuple(self.signal(f"{name}.{field}") for field in FIELDS[kind]), member)]
        if name in self.groups:
            if not self.groups[name]:
                self.counts.append(f"{name}.count")
            return [shape for member in self.groups[name] for shape in self.look_up(member, member)]
        owners = dict.fromkeys(str(signal).partition(".")[0] for signal in self.names or ())
        raise self.unknown("shape", name, [owner for owner in owners if self.kind(owner) or owner in self.groups])

    def nearest(self, these: list[Shape], those: list[Shape]) -> int:
        if len(these) * len(those) > MAX_PAIRS:
            raise Mistake(f"this distance is between more than {MAX_PAIRS:,} pairs; use smaller groups", self.at)
        gaps: dict[str, int] = {}
        least = None
        for one, other in ((one, other) for one in these for other in those):
            if one == other and one.member:
                continue  # within one group, a member is not its own neighbour
            gap = gaps[" and ".join(filter(None, (one.member, other.member)))] = self.gap(one, other)
            least = gap if least is None else self.apply(Arith.MIN, least, gap)
        if least is None:
            return self.constant(math.inf)
        if "" not in gaps:
            self.members[least] = gaps
        return least

    def gap(self, one: Shape, other: Shape) -> int:
        """The signed distance, negative by the depth of an overlap."""
        if one.kind not in ("point", "circle"):
            one, other = other, one
        if one.kind not in ("point", "circle"):
            raise Mistake(
                f"there is no distance from a {other.kind} to a {one.kind}; one must be a point or a circle", self.at
            )
        sub = partial(self.apply, Arith.SUB)
        x, y = sub(one.fields[0], other.fields[0]), sub(one.fields[1], other.fields[1])
        if other.kind == "box":
            gap = self.box_gap(x, y, *other.fields[2:])
        elif other.kind == "wall":
            x1, y1, x2, y2 = other.fields
            gap = self.wall_gap(x, y, sub(x2, x1), sub(y2, y1))
        else:
            gap = self.apply(Arith.HYPOT, x, y)
        return reduce(sub, [shape.fields[2] for shape in (other, one) if shape.kind == "circle"], gap)

    def box_gap(self, x: int, y: int, width: int, height: int) -> int:
        """|max(q, 0)| + min(max(qx, qy), 0), where q = |offset from the centre| - size / 2."""
        do, zero, half = self.apply, self.constant(0.0), self.constant(0.5)
        qx, qy = (do(Arith.SUB, do(Arith.ABS, u), do(Arith.MUL, size, half)) for u, size in ((x, width), (y, height)))
        outside = do(Arith.HYPOT, do(Arith.MAX, qx, zero), do(Arith.MAX, qy, zero))
        return do(Arith.ADD, outside, do(Arith.MIN, do(Arith.MAX, qx, qy), zero))

    def wall_gap(self, x: int, y: int, dx: int, dy: int) -> int:
        """|p - s d| with s = clip(p.d / d.d, 0, 1), for offset p from the first end and d from that to the second."""
        do, times = self.apply, partial(self.apply, Arith.MUL)
        length = do(Arith.MAX, do(Arith.ADD, times(dx, dx), times(dy, dy)), self.constant(SHORTEST_WALL))
        share = do(Arith.DIV, do(Arith.ADD, times(x, dx), times(y, dy)), length)
        share = do(Arith.MIN, do(Arith.MAX, share, self.constant(0.0)), self.constant(1.0))
        return do(Arith.HYPOT, do(Arith.SUB, x, times(share, dx)), do(Arith.SUB, y, times(share, dy)))
