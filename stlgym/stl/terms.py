"""The arithmetic of a program as straight-line code, and the one CPU interpreter of it.

The interpreter works on rows of a flat scratch array: row r is `rows[r * width : (r + 1) * width]`. A row may hold
one value for each stream, or for each sample of a trace. The caller fills the first rows with the signals.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stlgym.jit import kernel
from stlgym.stl.program import Arith, Term, reachable

CONST, NEG, ABS, SQRT, EXP, LOG, ADD, SUB, MUL, DIV, POW, MIN, MAX, HYPOT = map(int, list(Arith)[1:])


class TermCode(NamedTuple):
    code: np.ndarray  # int64 [instructions, 4]: operation, target row, left row (or constant), right row
    constants: np.ndarray  # float64
    outputs: np.ndarray  # int64: the row of each term asked for
    rows: int


def assign_rows(operands: dict[int, Sequence[int]], kept: set[int], first: int) -> tuple[dict[int, int], int]:
    """A row from `first` on for each step of straight-line code, and the end of the rows in use.

    A row is used again once its last reader has run, unless its step is in `kept`. No step writes a row that it
    reads, so that its loop vectorises. Operands that are not steps have rows elsewhere.
    """
    last_reader = {operand: step for step, reads in operands.items() for operand in reads}
    rows: dict[int, int] = {}
    free: list[int] = []
    for step, reads in operands.items():
        rows[step], first = (free.pop(), first) if free else (first, first + 1)
        free += [rows[read] for read in set(reads) if read in rows and read not in kept and last_reader[read] == step]
    return rows, first


def encode_terms(terms: tuple[Term, ...], outputs: Sequence[int], signals: int, keep_all: bool = False) -> TermCode:
    """Code for the terms `outputs`. `keep_all` leaves every intermediate value in place, for a backward pass."""
    needed = reachable(terms, outputs)
    steps = {index: terms[index].operands for index in needed if terms[index].op != Arith.SIGNAL}
    rows, end = assign_rows(dict(steps), set(needed if keep_all else outputs), signals)
    rows |= {index: terms[index].left for index in needed if index not in steps}
    code: list[tuple[int, int, int, int]] = []
    constants: list[float] = []
    for index, operands in steps.items():
        if operands:
            code.append((terms[index].op, rows[index], rows[operands[0]], rows[operands[-1]]))
        else:
            code.append((Arith.CONST, rows[index], len(constants), 0))
            constants.append(terms[index].value)
    return TermCode(
        np.array(code, np.int64).reshape(-1, 4),
        np.array(constants, np.float64),
        np.array([rows[index] for index in outputs], np.int64),
        end,
    )


@kernel(inline="always")
def _apply(op: int, rows: np.ndarray, out: np.uint64, a: np.uint64, b: np.uint64, count: np.uint64) -> None:
    if op == SUB:
        for i in range(count):
            rows[out + i] = rows[a + i] - rows[b + i]
    elif op == HYPOT:
        for i in range(count):
            rows[out + i] = np.sqrt(rows[a + i] * rows[a + i] + rows[b + i] * rows[b + i])
    elif op == MIN:
        for i in range(count):
            x, y = rows[a + i], rows[b + i]
            rows[out + i] = x if (x < y) | (x != x) else y
    elif op == MAX:
        for i in range(count):
            x, y = rows[a + i], rows[b + i]
            rows[out + i] = x if (x > y) | (x != x) else y
    elif op == ADD:
        for i in range(count):
            rows[out + i] = rows[a + i] + rows[b + i]
    elif op == MUL:
        for i in range(count):
            rows[out + i] = rows[a + i] * rows[b + i]
    elif op == NEG:
        for i in range(count):
            rows[out + i] = -rows[a + i]
    elif op == ABS:
        for i in range(count):
            rows[out + i] = abs(rows[a + i])
    elif op == DIV:
        for i in range(count):
            rows[out + i] = rows[a + i] / rows[b + i]
    elif op == SQRT:
        for i in range(count):
            rows[out + i] = np.sqrt(rows[a + i])
    elif op == EXP:
        for i in range(count):
            rows[out + i] = np.exp(rows[a + i])
    elif op == LOG:
        for i in range(count):
            rows[out + i] = np.log(rows[a + i])
    else:
        for i in range(count):
            x, y = rows[a + i], rows[b + i]
            rows[out + i] = x**y if (x == x) & (y == y) else x + y  # NaN ^ 0 must stay NaN


@kernel(_nrt=False, forceinline=True)
def run_terms(code: np.ndarray, constants: np.ndarray, rows: np.ndarray, width: int, count: int) -> None:
    """Run flattened `code` on the first `count` values of each row."""
    size = np.uint64(count)  # unsigned indices need no check for wrapping, so the loops vectorise
    for at in range(0, len(code), 4):
        op, out = code[at], np.uint64(code[at + 1] * width)
        if op == CONST:
            value = constants[code[at + 2]]
            for i in range(size):
                rows[out + i] = value
        else:
            _apply(op, rows, out, np.uint64(code[at + 2] * width), np.uint64(code[at + 3] * width), size)
