"""Straight-line code over 64-bit words, with registers that last from one sample to the next."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stlgym.errors import SpecError
from stlgym.stl.online.interpreter import (
    ANY,
    COUNT,
    DIGIT,
    DOWN,
    FROM,
    MIX,
    NEWEST,
    OLDEST,
    SHIFT,
    SPREAD_DOWN,
    SPREAD_UP,
    UP,
)
from stlgym.stl.terms import assign_rows

Wire = int  # twice the index of a gate, plus 1 for its complement: `wire ^ 1` is "not"
ZERO, ONES = 0, 1
SOURCE = -1  # a gate that the caller fills
MAX_GATES = 1_000_000


class Gate(NamedTuple):
    """See `interpreter` for what each operation does with its wires and its number k."""

    op: int
    a: Wire = ZERO
    b: Wire = ZERO
    c: Wire = ZERO
    d: Wire = ZERO
    k: int = 0


class CircuitCode(NamedTuple):
    """Rows are: zeros, the clock, the predicates, the registers, then scratch."""

    running: np.ndarray  # the step while more samples may follow
    outputs: np.ndarray  # the row of each output after it
    registers: np.ndarray  # the row of each register's next value after it
    closing: np.ndarray  # the same step if this sample is the last
    closing_outputs: np.ndarray
    rows: int


class Circuit:
    """Builds gates, folding constants and storing equal gates once."""

    def __init__(self, predicates: int) -> None:
        self.gates: list[Gate] = []
        self._wires: dict[Gate, Wire] = {}
        self._inputs = 2 + predicates
        self.predicates = [self._source() for _ in range(self._inputs)][2:]  # all ones where the predicate holds
        self.more = self._source()  # all ones while more samples may follow
        self.next: dict[Wire, Wire] = {}  # each register's value at the next sample; all start at zero
        self._previous: dict[Wire, Wire] = {ZERO: ZERO}
        self._history: dict[Wire, Wire] = {}

    def _source(self) -> Wire:
        return self._intern(Gate(SOURCE, k=len(self.gates)))

    def _intern(self, gate: Gate) -> Wire:
        if gate not in self._wires:
            if len(self.gates) >= MAX_GATES:
                raise SpecError(f"the spec is too large to monitor: it needs over {MAX_GATES:,} operations a step")
            self._wires[gate] = 2 * len(self.gates)
            self.gates.append(gate)
        return self._wires[gate]

    def register(self) -> Wire:
        """A new register. The caller sets `next[register]`."""
        return self._source()

    def previous(self, wire: Wire) -> Wire:
        """The wire's value one sample ago."""
        if wire not in self._previous:
            self._previous[wire] = self.register()
            self.next[self._previous[wire]] = wire
        return self._previous[wire]

    def history(self, newest: Wire) -> Wire:
        """The highest bits that a wire has had, with its present one as bit 0."""
        if newest not in self._history:
            register = self.register()
            self._history[newest] = self.next[register] = self.gate(SHIFT, ZERO, ONES, newest, register, 63)
            self._previous[self._history[newest]] = register
        return self._history[newest]

    def both(self, a: Wire, b: Wire) -> Wire:
        return self.mix(ZERO, a, b)

    def either(self, a: Wire, b: Wire) -> Wire:
        return self.mix(a, ONES, b)

    def mix(self, a: Wire, b: Wire, c: Wire) -> Wire:
        """a | (b & c)."""
        b, c = sorted((b, c))
        if a in (ONES, b, c) or b in (ZERO, c ^ 1):
            return a
        if b in (ONES, c):
            return c if a == ZERO else self.mix(ZERO, a ^ 1, c ^ 1) ^ 1
        return self._intern(Gate(MIX, a, b, c))

    def gate(self, op: int, a: Wire = ZERO, b: Wire = ZERO, c: Wire = ZERO, d: Wire = ZERO, k: int = 0) -> Wire:
        if op == MIX or (op == SHIFT and (k == 0 or c == d <= ONES)):
            return self.mix(a, b, c)
        if op in (SHIFT, UP, DOWN) and (a == ONES or b == ZERO):
            return a
        if op in (UP, DOWN) and (a == c == ZERO or b == c == ONES):
            return c
        if (op in (COUNT, OLDEST, NEWEST, DIGIT) and b == ZERO) or (op == ANY and b <= ONES):
            return a | b
        if op >= SPREAD_UP and (a == b == ZERO or (b == ONES and op in (SPREAD_UP, SPREAD_DOWN))):
            return b
        return self._intern(Gate(op, a, b, c, d, k))

    def from_time(self, time: int, word: int) -> Wire:
        """In a mask's given word, the bits of `time` and later."""
        return ONES if 64 * word + 63 + time <= 0 else self.gate(FROM, k=64 * word + time - 1)

    def top(self, wire: Wire) -> Wire:
        """All ones where the wire's highest bit is set."""
        return wire if wire <= ONES else self.gate(ANY, b=self.gate(DIGIT, b=wire, k=63))

    def encode(self, outputs: Sequence[Wire], closing_outputs: Sequence[Wire] = ()) -> CircuitCode:
        count = len(self.gates)
        running, closing = self._assume(ONES, count), self._assume(ZERO, count)
        ends = [running[wire >> 1] ^ (wire & 1) for wire in outputs]
        closing_ends = [closing[wire >> 1] ^ (wire & 1) for wire in closing_outputs]
        following = {register >> 1: running[wire >> 1] ^ (wire & 1) for register, wire in self.next.items()}
        registers = [index for index in self._needed([*ends, *closing_ends], following) if index in following]
        fixed = {index: row for row, index in enumerate([*range(self._inputs), *registers])}
        code, rows, end = self._schedule([*ends, *(following[index] for index in registers)], fixed)
        closing_code, closing_rows, closing_end = self._schedule(closing_ends, fixed)
        return CircuitCode(
            code, rows[: len(ends)], rows[len(ends) :], closing_code, closing_rows, max(end, closing_end)
        )

    def _assume(self, more: Wire, count: int) -> list[Wire]:
        """The wire that each gate folds to, once it is known whether more samples follow."""
        wires: list[Wire] = []
        for index, gate in enumerate(self.gates[:count]):
            if gate.op == SOURCE:
                wires.append(more if 2 * index == self.more else 2 * index)
            else:
                a, b, c, d = (wires[wire >> 1] ^ (wire & 1) for wire in gate[1:5])
                wires.append(2 * index if (a, b, c, d) == gate[1:5] else self.gate(gate.op, a, b, c, d, gate.k))
        return wires

    def _needed(self, wires: Sequence[Wire], following: dict[int, Wire]) -> list[int]:
        needed: set[int] = set()
        stack = [wire >> 1 for wire in wires]
        while stack:
            if (index := stack.pop()) not in needed:
                needed.add(index)
                stack += [wire >> 1 for wire in (*self.gates[index][1:5], following.get(index, ZERO))]
        return sorted(needed)

    def _schedule(self, ends: Sequence[Wire], fixed: dict[int, int]) -> tuple[np.ndarray, np.ndarray, int]:
        plain = [self._intern(Gate(MIX, wire)) if wire & 1 else wire for wire in ends]  # a row holds no complement
        steps = {index: self.gates[index] for index in self._needed(plain, {}) if index not in fixed}
        reads: dict[int, Sequence[int]] = {index: [wire >> 1 for wire in gate[1:5]] for index, gate in steps.items()}
        rows, end = assign_rows(reads, {wire >> 1 for wire in plain}, len(fixed))
        rows |= fixed
        code = [
            (gate.op, rows[index], *(2 * rows[wire >> 1] + (wire & 1) for wire in gate[1:5]), gate.k)
            for index, gate in steps.items()
        ]
        return np.array(code, np.int64).ravel(), np.array([rows[wire >> 1] for wire in plain], np.int64), end
