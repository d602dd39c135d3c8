"""The memory layout that the exact and the smooth CPU kernels share.

They work on a block of traces at a time. A node's row holds its value at step t for lane i at `t * lanes + i`, so
that a pass over time vectorises across the lanes. Rows lie in one flat array and are named by their offsets.
"""

from typing import NamedTuple

import numpy as np
from numba import int64

from stlgym.jit import kernel

inner = kernel(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)  # called by kernels only; allocates nothing
index = np.uint64  # an unsigned index needs no check for wrapping, so its loop vectorises

BLOCK_BYTES = 1 << 19  # a block's rows should stay in the L2 cache
SLACK = 8
FEWEST_LANES = 8  # narrower blocks are slower than one trace at a time


class Block(NamedTuple):
    first: int  # its first trace
    lanes: int
    span: int  # steps that a row holds
    size: int  # distance between rows
    spare: int  # offset of the rows that belong to no node


class Step(NamedTuple):
    """A line of a Schedule, fitted to a block."""

    op: int
    out: int
    left: int
    right: int
    lo: int
    hi: int
    times: int  # steps to compute
    reach: int  # steps of the operands that they depend on
    sign: int
    direction: int


@inner
def choose_lanes(traces: int, column_bytes: int, vector: int) -> int:
    """Lanes in a block, if one lane takes `column_bytes`: a multiple of `vector` unless traces are few or very long."""
    if traces < FEWEST_LANES or column_bytes * vector > 64 * BLOCK_BYTES:
        return 1
    return min(traces, vector * max(1, min(8, BLOCK_BYTES // (column_bytes * vector))))


@kernel(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def aligned(memory: np.ndarray) -> np.ndarray:
    """The part of `memory` from its first cache line on, which is at most SLACK float64 values shorter."""
    return memory[(-np.int64(memory.ctypes.data) & 63) // memory.itemsize :]


@inner
def decode(code: np.ndarray, line: int, block: Block) -> Step:
    op, out, left, right = code[line, 0], code[line, 1], code[line, 2], code[line, 3]
    lo, hi, count = min(code[line, 4], block.span), min(code[line, 5], block.span), min(code[line, 6], block.span)
    sign, direction = code[line, 7], code[line, 8]
    reach = min(count + hi, block.span) if direction > 0 else count
    return Step(op, out * block.size, left * block.size, right * block.size, lo, hi, count, reach, sign, direction)


@inner
def offsets(lo: int, hi: int, direction: int) -> tuple[int, int]:
    """The first and last step of a window, counted from now."""
    return (lo, hi) if direction > 0 else (-hi, -lo)


@inner
def fill(rows: np.ndarray, at: int, size: int, value: float) -> None:
    for i in range(index(size)):
        rows[index(at) + i] = value


@inner
def pad(rows: np.ndarray, at: int, count: int, value: float, lengths: np.ndarray, block: Block) -> None:
    """Put `value` past the end of each trace. Empty `lengths` mean that no trace is short."""
    if len(lengths):
        for lane in range(block.lanes):
            for t in range(lengths[block.first + lane], count):
                rows[index(at + t * block.lanes + lane)] = value


@inner
def _copy_lines(target: np.ndarray, to: tuple, source: np.ndarray, at: tuple, lines: int, size: int) -> None:
    """Copy a table between flat arrays. `to` and `at` hold its start, the stride of lines and the stride in a line."""
    for line in range(lines):
        out, start = index(to[0] + line * to[1]), index(at[0] + line * at[1])
        if to[2] == 1 and at[2] == 1:
            for i in range(index(size)):
                target[out + i] = source[start + i]
        else:
            for i in range(index(size)):
                target[out + i * index(to[2])] = source[start + i * index(at[2])]


@inner
def by_trace(array: np.ndarray, item: int, block: Block) -> tuple[int, int, int]:
    """Where a block starts in [items, B, T], and the strides of its steps and of its lanes."""
    return (item * array.shape[1] + block.first) * array.shape[2], 1, array.shape[2]


@inner
def load(rows: np.ndarray, at: int, flat: np.ndarray, place: tuple, times: int, lanes: int) -> None:
    """Copy into a row from the `place` in `flat` that `by_trace` describes."""
    one = int64(1)
    if lanes == 1:
        _copy_lines(rows, (at, one, one), flat, (place[0], one, place[1]), one, times)
    else:
        _copy_lines(rows, (at, lanes, one), flat, place, times, lanes)


@inner
def store(rows: np.ndarray, at: int, flat: np.ndarray, place: tuple, times: int, lanes: int) -> None:
    """The reverse of `load`. Where it can, it writes consecutive values."""
    one = int64(1)
    if lanes == 1 or (place[1] == 1 and times > FEWEST_LANES):
        _copy_lines(flat, (place[0], place[2], place[1]), rows, (at, one, lanes), lanes, times)
    else:
        _copy_lines(flat, place, rows, (at, lanes, one), times, lanes)
