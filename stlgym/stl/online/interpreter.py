"""The kernel that runs a circuit on rows of words, one word for each stream."""

from typing import Any

import numpy as np
from numba.core.cgutils import false_bit
from numba.extending import intrinsic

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
CLOCK_ROW = 1
Word = np.uint64


@intrinsic
def _count_bits(_: Any, word: Any) -> Any:
    return word(word), lambda context, builder, signature, arguments: builder.ctpop(arguments[0])


@intrinsic
def _leading_zeros(_: Any, word: Any) -> Any:
    return word(word), lambda context, builder, signature, arguments: builder.ctlz(arguments[0], false_bit)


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
                bits = np.int64(rows[Word(CLOCK_ROW * width) + i] - k)
                rows[out + i] = ~zero if bits > 63 else (one << Word(max(bits, 0) & 63)) - one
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
