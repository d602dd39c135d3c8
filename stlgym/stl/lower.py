"""Formulas to a program's nodes: windows in steps, negation pushed inwards, and the rule for an episode's end."""

import math
from collections.abc import Generator
from enum import Enum
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

from stlgym.stl.formula import Bound, Comparison, Formula, Meaning
from stlgym.stl.program import FUTURE, PAST, UNBOUNDED, UNIVERSAL, Logic, Node, intern
from stlgym.stl.source import Mistake

MAX_NODES = 200_000
LONGEST_WINDOW = 2**44  # steps; longer than any trace, and MAX_NODES of them still sum to less than an int64
_PAIRS = [
    (Logic.TRUE, Logic.FALSE),
    (Logic.AND, Logic.OR),
    (Logic.ALWAYS, Logic.EVENTUALLY),
    (Logic.HISTORICALLY, Logic.ONCE),
    (Logic.UNTIL, Logic.RELEASE),
    (Logic.SINCE, Logic.TRIGGER),
]
DUAL = dict(_PAIRS) | {b: a for a, b in _PAIRS}


class Doubt(Enum):
    """What becomes of a bounded window that passes the end of the trace."""

    CUT = "it is cut"
    OUTER = "as STRICT, and an `always` here is an outer one"
    STRICT = "it counts against the formula"
    FORGIVING = "it counts for the formula"


class Lowered(NamedTuple):
    """The logic of a program. It is the same whatever shapes the signals turn out to describe."""

    nodes: tuple[Node, ...]
    comparisons: dict[Comparison, str]  # each predicate, and its label
    requirements: tuple[int, ...]
    root: int
    premises: dict[int, str]  # the OR node of each `p -> q`, and the text of p
    end_rules: frozenset[int]  # the AND and OR nodes that `ends="episode"` put around a window


_Task = tuple[Formula, bool, Doubt]  # the flag says whether the formula is negated


def lower(meaning: Meaning, dt: float, ends: str) -> Lowered:
    builder = _Builder(dt)
    doubt = Doubt.OUTER if ends == "episode" else Doubt.CUT
    requirements = tuple(builder.run((formula, False, doubt)) for formula in meaning.requirements.values())
    root = reduce(lambda a, b: builder.add(Logic.AND, a, b), requirements)
    return Lowered(tuple(builder.nodes), builder.labels, requirements, root, builder.premises, frozenset(builder.ends))


def in_steps(bound: Bound, dt: float) -> int:
    if math.isinf(bound.value):
        return UNBOUNDED
    steps = min(bound.value if bound.in_steps else bound.value / dt, LONGEST_WINDOW)
    # The slack admits a dt that went through float32, but never a hundredth of a step.
    if abs(steps - round(steps)) <= min(2e-7 * steps, 0.005) + 1e-12:
        return round(steps)
    below, above = math.floor(steps), math.ceil(steps)
    if bound.in_steps:
        raise Mistake(f"{steps:.10g} is not a whole number of steps; write {below} or {above}", bound.at)
    raise Mistake(
        f"{bound.value:.10g} is {steps:.10g} steps of dt = {dt:.10g}, not a whole number; "
        f"write {below * dt:.10g} or {above * dt:.10g}, or give the right dt",
        bound.at,
    )


def coarsest_step(bounds: list[Bound]) -> float:
    """The largest dt at which every bound is a whole number of steps; 1 if none is a time."""
    times = [Fraction(b.value).limit_denominator(10**9) for b in bounds if not b.in_steps and math.isfinite(b.value)]
    step = Fraction(math.gcd(*(time.numerator for time in times)), math.lcm(*(time.denominator for time in times)))
    return float(step) or 1.0


class _Builder:
    def __init__(self, dt: float) -> None:
        self.dt = dt
        self.nodes: dict[Node, int] = {}
        self.predicates: dict[Comparison, int] = {}
        self.labels: dict[Comparison, str] = {}
        self.premises: dict[int, str] = {}
        self.ends: set[int] = set()
        self.done: dict[_Task, int] = {}

    def add(self, op: Logic, *operands: int, lo: int = 0, hi: int = 0) -> int:
        if len(self.nodes) >= MAX_NODES:
            raise Mistake(f"the spec needs more than {MAX_NODES:,} logical operations; split it", 0)
        return intern(self.nodes, Node(op, *operands)._replace(lo=lo, hi=hi))

    def run(self, task: _Task) -> int:
        """`build` with a stack of our own, since a formula may be far deeper than Python's."""
        stack = [(task, self.build(*task))]
        answer = None
        while stack:
            current, building = stack[-1]
            try:
                wanted = building.send(answer)  # type: ignore[arg-type]
            except StopIteration as finished:
                answer = self.done[current] = finished.value
                stack.pop()
                continue
            answer = self.done.get(wanted)
            if answer is None:
                stack.append((wanted, self.build(*wanted)))
        return self.done[task]

    def build(self, formula: Formula, negated: bool, doubt: Doubt) -> Generator[_Task, int, int]:
        """The node of a formula. It yields each operand that it needs, and is sent that operand's node."""
        if formula.op is None:
            return (yield formula.operands[0], not negated, doubt)
        if formula.comparison is not None:
            comparison = formula.comparison.negated() if negated else formula.comparison
            self.labels.setdefault(comparison, formula.labels[negated])
            return self.add(Logic.PREDICATE, intern(self.predicates, comparison))
        op = DUAL[formula.op] if negated else formula.op
        temporal = op in FUTURE or op in PAST
        inner = doubt
        if temporal and doubt is Doubt.OUTER:
            inner = Doubt.FORGIVING if op == Logic.ALWAYS else Doubt.STRICT
        operands = []
        for operand in formula.operands:
            operands.append((yield operand, negated, inner))
        if temporal:
            return self.windowed(op, operands, formula, doubt)
        node = self.add(op, *operands)
        if formula.premise and not negated:
            self.premises.setdefault(node, formula.premise)
        return node

    def windowed(self, op: Logic, operands: list[int], formula: Formula, doubt: Doubt) -> int:
        lo, hi = (in_steps(bound, self.dt) for bound in formula.window)
        if lo > hi:
            raise Mistake(
                f"at dt = {self.dt:g} this window starts after it ends; swap its bounds", formula.window[0].at
            )
        node = self.add(op, *operands, lo=lo, hi=hi)
        forgiving = doubt is Doubt.FORGIVING
        # Cutting a window already forgives a universal operator, and is already strict with the others.
        if doubt is Doubt.CUT or op in PAST or hi == UNBOUNDED or forgiving == (op in UNIVERSAL):
            return node
        either, both, always, false = (
            op if forgiving else DUAL[op] for op in (Logic.OR, Logic.AND, Logic.ALWAYS, Logic.FALSE)
        )
        past_end = self.add(always, self.add(false), lo=hi, hi=hi)
        if len(operands) == 2:  # an until whose left side has already failed stays failed
            past_end = self.add(both, self.add(always, operands[0], hi=hi), past_end)
        node = self.add(either, node, past_end)
        self.ends.add(node)
        return node
