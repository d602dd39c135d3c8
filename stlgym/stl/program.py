"""The core program that every spec is lowered to, and that every back end runs.

A program has three tables, each in an order where operands come first and equal entries are stored once:
terms are arithmetic on signals, predicates compare a term with zero, and nodes are the logic above them.
Negation is pushed into the predicates, so every node is monotone in every predicate.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, TypeVar

UNBOUNDED = 2**60  # the `hi` of a window with no end; sums of a few still fit an int64
NONE = -1  # an operand that the operation does not have


class Arith(IntEnum):
    """Operations of a term."""

    SIGNAL = 0  # `left` indexes Program.signals
    CONST = 1
    NEG = 2
    ABS = 3
    SQRT = 4
    EXP = 5
    LOG = 6
    ADD = 7
    SUB = 8
    MUL = 9
    DIV = 10
    POW = 11
    MIN = 12  # exact, in smooth evaluation too; NaN in either operand gives NaN
    MAX = 13
    HYPOT = 14  # sqrt(left^2 + right^2), with gradient 0 at the origin


class Logic(IntEnum):
    """Operations of a node. Windows are [t + lo, t + hi] or [t - hi, t - lo] in steps, cut at the trace's ends."""

    PREDICATE = 0  # `left` indexes Program.predicates
    TRUE = 1
    FALSE = 2
    AND = 3
    OR = 4
    ALWAYS = 5  # this and the next three have one operand, `left`
    EVENTUALLY = 6
    HISTORICALLY = 7
    ONCE = 8
    UNTIL = 9  # max over t' in the window of min(right(t'), left on [t, t'))
    RELEASE = 10  # not (not left until not right)
    SINCE = 11  # max over t' in the window of min(right(t'), left on (t', t])
    TRIGGER = 12  # not (not left since not right)


FUTURE = frozenset({Logic.ALWAYS, Logic.EVENTUALLY, Logic.UNTIL, Logic.RELEASE})
PAST = frozenset({Logic.HISTORICALLY, Logic.ONCE, Logic.SINCE, Logic.TRIGGER})
UNIVERSAL = frozenset({Logic.ALWAYS, Logic.HISTORICALLY, Logic.RELEASE, Logic.TRIGGER})  # +inf on an empty window


class Term(NamedTuple):
    op: Arith
    left: int = NONE
    right: int = NONE
    value: float = 0.0

    @property
    def operands(self) -> tuple[int, ...]:
        return () if self.op == Arith.SIGNAL else tuple(i for i in (self.left, self.right) if i != NONE)


class Predicate(NamedTuple):
    """Its robustness is the term's value. It holds if that is > 0 (strict) or >= 0."""

    term: int
    strict: bool


class Node(NamedTuple):
    op: Logic
    left: int = NONE
    right: int = NONE
    lo: int = 0
    hi: int = 0

    @property
    def operands(self) -> tuple[int, ...]:
        return () if self.op == Logic.PREDICATE else tuple(i for i in (self.left, self.right) if i != NONE)

    @property
    def edge(self) -> int:
        """The window's last finite bound: its end, or its start if it has no end."""
        return self.lo if self.hi == UNBOUNDED else self.hi


@dataclass(frozen=True, eq=False)
class Program:
    """Compared and hashed by identity, so a back end can cache what it derives from one."""

    signals: tuple[str, ...]
    terms: tuple[Term, ...]
    predicates: tuple[Predicate, ...]
    labels: tuple[str, ...]  # each predicate as the user would write it
    nodes: tuple[Node, ...]
    names: tuple[str, ...]  # the requirements
    requirements: tuple[int, ...]  # their nodes
    root: int  # their conjunction


Entry = TypeVar("Entry")


def intern(table: dict[Entry, int], entry: Entry) -> int:
    """The index of an entry in a table that is being built, where equal entries are stored once."""
    return table.setdefault(entry, len(table))


def reachable(table: tuple[Term, ...] | tuple[Node, ...], roots: Iterable[int]) -> list[int]:
    """The entries that the roots depend on, themselves included, operands first."""
    needed = set(roots)
    for index in range(max(needed, default=-1), -1, -1):
        if index in needed:
            needed.update(table[index].operands)
    return sorted(needed)


def parts(nodes: Sequence[Node], root: int, *ops: Logic) -> list[int]:
    """The distinct operands of a run of `and`s, of `or`s or of both, left to right."""
    found, seen, stack = [], set(), [root]
    while stack:
        if (index := stack.pop()) not in seen:
            seen.add(index)
            if nodes[index].op in ops:
                stack += nodes[index].operands[::-1]
            else:
                found.append(index)
    return found
