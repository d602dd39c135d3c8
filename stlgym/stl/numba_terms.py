"""The arithmetic of a program over whole traces, and its backward pass, in tiles that stay in the cache."""

import numpy as np

from stlgym.jit import kernel
from stlgym.stl.numba_block import SLACK, aligned, fill, index, inner
from stlgym.stl.terms import ABS, ADD, DIV, EXP, HYPOT, LOG, MAX, MIN, MUL, NEG, SQRT, SUB, run_terms

TILE = 256


@inner
def _run_tile(code: np.ndarray, constants: np.ndarray, rows: np.ndarray, signals: np.ndarray, start: int) -> int:
    count = min(TILE, signals.shape[1] - start)
    for signal in range(len(signals)):
        for i in range(index(count)):
            rows[index(signal * TILE) + i] = signals[signal, index(start) + i]
    run_terms(code, constants, rows, np.int64(TILE), count)
    return count


@kernel
def run_forward(
    code: np.ndarray, constants: np.ndarray, outputs: np.ndarray, used: int, traces: np.ndarray, values: np.ndarray
) -> bool:
    """Run a flattened TermCode from `traces` [S, B, T] to `values` [outputs, B, T], and tell whether any is NaN."""
    size = values.shape[1] * values.shape[2]
    signals, result = traces.reshape(len(traces), size), values.reshape(len(values), size)
    rows = aligned(np.empty(used * TILE + SLACK))
    missing = 0
    for start in range(0, signals.shape[1], TILE):
        count = _run_tile(code, constants, rows, signals, start)
        for item in range(len(outputs)):
            at = index(outputs[item] * TILE)
            for i in range(index(count)):
                value = rows[at + i]
                result[item, index(start) + i] = value
                missing += value != value
    return missing > 0


@kernel
def to_signs(values: np.ndarray, strict: np.ndarray) -> None:
    """Replace predicate `values` [P, N] with +1 where they hold and -1 where they do not."""
    for item in range(len(values)):
        for i in range(values.shape[1]):
            value = values[item, i]
            values[item, i] = 1.0 if (value > 0) | ((value == 0) & ~strict[item]) else -1.0


@inner
def _slopes(op: int, rows: np.ndarray, at: tuple, slopes: np.ndarray, count: int) -> None:
    """The derivatives of a result by its two operands, into `slopes` [2, TILE]. `at` has the three rows."""
    out, a, b = at
    if op == HYPOT:
        for i in range(index(count)):
            scale = 1.0 / rows[out + i]
            slopes[0, i], slopes[1, i] = rows[a + i] * scale, rows[b + i] * scale
    elif op in (MIN, MAX):
        for i in range(index(count)):
            share = 0.5 if rows[a + i] == rows[b + i] else 1.0 if rows[a + i] == rows[out + i] else 0.0
            slopes[0, i], slopes[1, i] = share, 1.0 - share
    elif op in (ADD, SUB, NEG):
        left, right = -1.0 if op == NEG else 1.0, 1.0 if op == ADD else -1.0 if op == SUB else 0.0
        for i in range(index(count)):
            slopes[0, i], slopes[1, i] = left, right
    elif op == MUL:
        for i in range(index(count)):
            slopes[0, i], slopes[1, i] = rows[b + i], rows[a + i]
    elif op == ABS:
        for i in range(index(count)):
            slopes[0, i], slopes[1, i] = 1.0 if rows[a + i] > 0 else -1.0 if rows[a + i] < 0 else 0.0, 0.0
    elif op == DIV:
        for i in range(index(count)):
            slopes[0, i], slopes[1, i] = 1.0 / rows[b + i], -rows[out + i] / rows[b + i]
    elif op in (SQRT, EXP, LOG):
        for i in range(index(count)):
            slopes[0, i] = rows[out + i] if op == EXP else 0.5 / rows[out + i] if op == SQRT else 1.0 / rows[a + i]
            slopes[1, i] = 0.0
    else:
        for i in range(index(count)):
            x, y = rows[a + i], rows[b + i]
            slopes[0, i], slopes[1, i] = y * x ** (y - 1.0), rows[out + i] * np.log(x)


@inner
def _back_tile(
    code: np.ndarray, live: np.ndarray, rows: np.ndarray, grads: np.ndarray, slopes: np.ndarray, count: int
) -> None:
    """Where a slope is infinite or undefined, as for sqrt at 0 or in padding, the gradient is 0."""
    for line in range(len(code) - 4, -1, -4):
        if live[code[line + 1]]:
            out = index(code[line + 1] * TILE)
            _slopes(code[line], rows, (out, index(code[line + 2] * TILE), index(code[line + 3] * TILE)), slopes, count)
            for side in range(2):
                if live[code[line + 2 + side]]:
                    to = index(code[line + 2 + side] * TILE)
                    for i in range(index(count)):
                        slope = slopes[side, i]
                        grads[to + i] += grads[out + i] * (slope if abs(slope) < np.inf else 0.0)


@kernel
def run_backward(
    code: np.ndarray,
    constants: np.ndarray,
    outputs: np.ndarray,
    live: np.ndarray,
    signals: np.ndarray,
    upstream: np.ndarray,
    result: np.ndarray,
) -> None:
    """From the gradient `upstream` [outputs, N] to `result` [live signals, N], for a TermCode that keeps all rows.

    `live` marks the rows that depend on a signal whose gradient is wanted.
    """
    rows, grads = aligned(np.empty(len(live) * TILE + SLACK)), aligned(np.empty(len(live) * TILE + SLACK))
    slopes = np.empty((2, TILE))
    for start in range(0, signals.shape[1], TILE):
        count = _run_tile(code, constants, rows, signals, start)
        fill(grads, np.int64(0), len(live) * TILE, 0.0)
        for item in range(len(outputs)):
            at = index(outputs[item] * TILE)
            for i in range(index(count)):
                grads[at + i] += upstream[item, index(start) + i]
        _back_tile(code, live, rows, grads, slopes, count)
        item = 0
        for signal in range(len(signals)):
            if live[signal]:
                for i in range(index(count)):
                    result[item, index(start) + i] = grads[index(signal * TILE) + i]
                item += 1
