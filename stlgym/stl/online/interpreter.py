"""The kernel that runs a circuit on rows of words, one word for each stream."""

from typing import Any

import numpy as np
from numba.core.cgutils import false_bit
from numba.extending import intrinsic as typed_intrinsic

from stlgym.jit import kernel

MIX = 0  # a | (b & c)
SHIFT = 1  # a | (b & x), where x is the 64 bits from bit k on of the double word d:c
UP = 2  # r[i] = a[i] | (b[i] & r[i - 1]), carried in from the highest bit of c
DOWN = 3  # r[i] = a[i] | (b[i] & r[i + 1]), carried in from the lowest bit of c
FROM = 4  # the lowest (clock - k) bits
ANY = 5  # all ones unless b is zero
DIGIT = 6  # bit k of b, as a number
COUNT = 7  # a + the number of bits in b
OLDEST = 8  # k + 1 + the highest bit of b, or a if there is none
NEWEST = 9  # k + 1 + the lowest bit of b, or a if there is none
SPREAD_UP = 10  # each bit of b sets k bits, from itself upwards; so are the lowest a bits
SPREAD_DOWN = 11  # the same downwards, with the highest a bits
SPILL_UP = 12  # how many bits that spreading sets beyond this word: the next word's a
SPILL_DOWN = 13
CLOCK_ROW = 1
Word = np.uint64
intrinsic: Any = typed_intrinsic  # its stubs take the typing context for an argument of the call


@intrinsic
def _count_bits(_: Any, word: Any) -> Any:
    return word(word), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


@intrinsic
def _leading_zeros(_: Any, word: Any) -> Any:
    return word(word), lambda context, builder, signature, arguments: builder.ctlz(arguments[0], false_bit)


@intrinsic
def _trailing_zeros(_: Any, word: Any) -> Any:
    return word(word), lambda context, builder, signature, arguments: builder.cttz(arguments[0], false_bit)


@kernel(inline="always")
def _operand(wire: int, width: int) -> tuple[Word, Word]:
    """Where a wire's row starts, and the mask that complements it if need be."""
    return Word((wire >> 1) * width), Word(-(wire & 1))


@kernel(_nrt=False, forceinline=True)
def _carry_down(found: Word, through: Word, carry: Word) -> Word:
    found |= through & (carry << Word(63))
    for step in (1, 2, 4, 8, 16, 32):
        found |= through & (found >> Word(step))
        through &= through >> Word(step)
    return found


@kernel(_nrt=False, forceinline=True)
def _lowest(bits: int) -> Word:
    return ~Word(0) if bits > 63 else (Word(1) << Word(max(bits, 0) & 63)) - Word(1)


@kernel(_nrt=False, forceinline=True)
def _spread(word: Word, span: int, spilled: int, up: bool) -> Word:
    for covered in (1, 2, 4, 8, 16, 32):
        step = Word(min(covered, max(span - covered, 0)))
        word |= word << step if up else word >> step
    return word | (_lowest(spilled) if up else ~_lowest(64 - spilled))


@kernel(_nrt=False, forceinline=True)
def _spill(word: Word, span: int, spilled: int, up: bool) -> Any:
    gap = np.int64(_leading_zeros(word) if up else _trailing_zeros(word))
    return max(span - 1 - gap if word != 0 else 0, spilled - 64, 0)


@kernel(_nrt=False, forceinline=True)
def _run_windows(op: int, span: int, rows: np.ndarray, out: Word, a: Word, b: Word, flip: Word, lanes: Word) -> None:
    if op == SPREAD_UP:
        for i in range(lanes):
            rows[out + i] = _spread(rows[b + i] ^ flip, span, np.int64(rows[a + i]), True)
    elif op == SPILL_UP:
        for i in range(lanes):
            rows[out + i] = _spill(rows[b + i] ^ flip, span, np.int64(rows[a + i]), True)
    elif op == SPREAD_DOWN:
        for i in range(lanes):
            rows[out + i] = _spread(rows[b + i] ^ flip, span, np.int64(rows[a + i]), False)
    else:
        for i in range(lanes):
            rows[out + i] = _spill(rows[b + i] ^ flip, span, np.int64(rows[a + i]), False)


@kernel(_nrt=False, forceinline=True)
def _run(code: np.ndarray, rows: np.ndarray, width: int) -> None:
    lanes, zero, one = Word(width), Word(0), Word(1)
    for at in range(zero, Word(len(code)), Word(7)):
        op, out, k = code[at], Word(code[at + one] * width), Word(code[at + Word(6)])
        (a, flip_a), (b, flip_b) = _operand(code[at + Word(2)], width), _operand(code[at + Word(3)], width)
        (c, flip_c), (d, flip_d) = _operand(code[at + Word(4)], width), _operand(code[at + Word(5)], width)
        if op == MIX:
            for i in range(lanes):
                rows[out + i] = (rows[a + i] ^ flip_a) | ((rows[b + i] ^ flip_b) & (rows[c + i] ^ flip_c))
        elif op == SHIFT:
            for i in range(lanes):
                moved = ((rows[c + i] ^ flip_c) >> k) | ((rows[d + i] ^ flip_d) << (Word(64) - k))
                rows[out + i] = (rows[a + i] ^ flip_a) | ((rows[b + i] ^ flip_b) & moved)
        elif op >= SPREAD_UP:
            _run_windows(op, np.int64(k), rows, out, a, b, flip_b, lanes)
        elif op == UP:  # the carries of an addition follow the same recurrence
            for i in range(lanes):
                found, through = rows[a + i] ^ flip_a, rows[b + i] ^ flip_b
                total = (found | through) + found + ((rows[c + i] ^ flip_c) >> Word(63))
                rows[out + i] = found | (through & ~total)
        elif op == DOWN:
            for i in range(lanes):
                rows[out + i] = _carry_down(rows[a + i] ^ flip_a, rows[b + i] ^ flip_b, rows[c + i] ^ flip_c)
        elif op == FROM:
            for i in range(lanes):
                rows[out + i] = _lowest(np.int64(rows[Word(CLOCK_ROW * width) + i] - k))
        elif op == ANY:
            for i in range(lanes):
                rows[out + i] = ~zero if rows[b + i] != flip_b else zero
        elif op == DIGIT:
            for i in range(lanes):
                rows[out + i] = ((rows[b + i] ^ flip_b) >> k) & one
        elif op == COUNT:
            for i in range(lanes):
                rows[out + i] = rows[a + i] + _count_bits(rows[b + i] ^ flip_b)
        else:
            keep = ~zero if op == OLDEST else zero
            for i in range(lanes):
                word, otherwise = rows[b + i] ^ flip_b, rows[a + i]
                position = k + Word(64) - _leading_zeros(word & (keep | (zero - word)))
                rows[out + i] = position if word != zero else otherwise


@kernel(_nrt=False)
def run_circuit(code: np.ndarray, rows: np.ndarray, width: int) -> None:
    if width == 1:  # inlined with a constant width, the loops vanish
        _run(code, rows, np.int64(1))
    else:
        _run(code, rows, width)
