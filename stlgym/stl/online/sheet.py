"""Arithmetic on a circuit's outputs, written with operators and compiled to terms."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce

import numpy as np

from stlgym.errors import SpecError
from stlgym.stl.arithmetic import MAX_TERMS
from stlgym.stl.online.circuit import ONES, Circuit, CircuitCode, Wire
from stlgym.stl.online.interpreter import DIGIT
from stlgym.stl.program import Arith, Term, intern, reachable
from stlgym.stl.terms import encode_terms


class Source(IntEnum):
    """Where an input of the sheet comes from."""

    PREDICATE = 0  # a predicate's robustness
    WIRE = 1  # a wire, as a number
    CLOSING = 2  # the same if this sample is the last; 0 while no stream of the block ends
    MEMORY = 3  # a value from the previous sample; 0 at the first
    TIME = 4  # the number of this sample, from 0
    ENDED = 5  # 1 at a stream's last sample


@dataclass(frozen=True)
class Value:
    """A number for each stream. Flags are 0 or 1."""

    sheet: "Sheet"
    term: int

    def __add__(self, other: "Value | float") -> "Value":
        return self.sheet.apply(Arith.ADD, self, other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self.sheet.apply(Arith.SUB, self, other)

    def __rsub__(self, other: float) -> "Value":
        return self.sheet.apply(Arith.SUB, other, self)

    def __mul__(self, other: "Value | float") -> "Value":
        return self.sheet.apply(Arith.MUL, self, other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self.sheet.apply(Arith.DIV, self, other)

    def min(self, other: "Value | float") -> "Value":
        return self.sheet.apply(Arith.MIN, self, other)

    def max(self, other: "Value | float") -> "Value":
        return self.sheet.apply(Arith.MAX, self, other)

    def pick(self, yes: "Value", no: "Value") -> "Value":
        """`yes` where this flag is set and `no` elsewhere. Both must be finite."""
        return no + self * (yes - no)


class Sheet:
    def __init__(self, circuit: Circuit) -> None:
        self.circuit = circuit
        self._table: dict[Term, int] = {}
        self._terms: list[Term] = []
        self._inputs: dict[tuple[Source, int], int] = {}
        self._stored: list[Value] = []
        self.time, self.ended = self.read(Source.TIME), self.read(Source.ENDED)

    def _add(self, term: Term) -> Value:
        if (index := intern(self._table, term)) == len(self._terms):
            if index >= MAX_TERMS:  # each until is compared with every other goal
                raise SpecError(f"the spec's reward needs over {MAX_TERMS:,} operations a step; give it fewer goals")
            self._terms.append(term)
        return Value(self, index)

    def constant(self, value: Value | float) -> Value:
        return value if isinstance(value, Value) else self._add(Term(Arith.CONST, value=float(value)))

    def apply(self, op: Arith, left: Value | float, right: Value | float) -> Value:
        left, right = self.constant(left), self.constant(right)
        neutral = self.constant(1 if op in (Arith.MUL, Arith.DIV) else 0)
        if op not in (Arith.MIN, Arith.MAX) and right == neutral:
            return left
        if op in (Arith.ADD, Arith.MUL) and left == neutral:
            return right
        if op == Arith.MUL and self.constant(0) in (left, right):
            return self.constant(0)
        return self._add(Term(op, left.term, right.term))

    def total(self, values: Iterable[Value]) -> Value:
        return reduce(Value.__add__, values, self.constant(0))

    def read(self, source: Source, index: int = 0) -> Value:
        return self._add(Term(Arith.SIGNAL, intern(self._inputs, (source, index))))

    def number(self, wire: Wire) -> Value:
        return self.read(Source.WIRE, wire) if wire else self.constant(0)

    def flag(self, wire: Wire) -> Value:
        """From a wire that is all ones or zero."""
        return self.constant(1) if wire == ONES else self.number(self.circuit.gate(DIGIT, b=wire))

    def previous(self, value: Value) -> Value:
        self._stored.append(value)
        return self.read(Source.MEMORY, len(self._stored) - 1)

    def encode(self, results: Sequence[Value], leading: Sequence[Wire]) -> tuple[CircuitCode, list[np.ndarray], int]:
        """The circuit, whose first outputs are `leading`; the sheet's sections of a plan; and its rows.

        The sections are code, constants, inputs as (source, index, row), the results' rows, and the rows to store.
        """
        terms, outputs = tuple(self._terms), [value.term for value in (*results, *self._stored)]
        used = {terms[index].left for index in reachable(terms, outputs) if terms[index].op == Arith.SIGNAL}
        wires: dict[Source, list[Wire]] = {Source.WIRE: list(leading), Source.CLOSING: []}
        inputs = []
        for (source, index), row in self._inputs.items():
            if row in used:
                inputs.append((source, len(wires[source]) if source in wires else index, row))
                wires.get(source, []).append(index)
        code = encode_terms(terms, outputs, len(self._inputs))
        sections = [code.code, code.constants, np.array(inputs, np.int64), *np.split(code.outputs, [len(results)])]
        return self.circuit.encode(wires[Source.WIRE], wires[Source.CLOSING]), sections, code.rows
