"""Exact robustness on the CPU, in time linear in the trace's length whatever the windows.

Every operation is written as a maximum. With sign -1 its operands and its result are negated, which gives its dual.
"""

import numpy as np

from stlgym.jit import kernel
from stlgym.stl.numba_block import (
    SLACK,
    Block,
    Step,
    aligned,
    by_trace,
    choose_lanes,
    decode,
    fill,
    index,
    inner,
    load,
    offsets,
    pad,
    store,
)
from stlgym.stl.schedule import FALSE, ONCE, OR, PREDICATE


@inner
def _larger(x: float, y: float) -> float:
    return x if x > y else y


@inner
def _join(rows: np.ndarray, out: int, left: int, right: int, size: int, sign: int) -> None:
    unit = rows.dtype.type(sign)
    for i in range(index(size)):
        rows[index(out) + i] = unit * _larger(unit * rows[index(left) + i], unit * rows[index(right) + i])


@inner
def _join_into(rows: np.ndarray, out: int, other: int, size: int, sign: int) -> None:
    unit = rows.dtype.type(sign)
    for i in range(index(size)):
        rows[index(out) + i] = unit * _larger(unit * rows[index(out) + i], unit * rows[index(other) + i])


@inner
def _slide(rows: np.ndarray, out: int, source: int, window: tuple, sign: int, step: Step, block: Block) -> None:
    """out(t) = the maximum of source on [t + lo, t + hi], by van Herk's method.

    Steps are taken in groups as long as the window. All windows of a group share one sample, so each is a running
    maximum backwards from that sample, joined with one forwards.
    """
    (lo, hi), lanes, unit = window, block.lanes, rows.dtype.type(sign)
    best = index(block.spare + block.size)
    blank, unused = block.spare + block.size + lanes, block.spare + block.size + 2 * lanes
    fill(rows, blank, lanes, -sign * np.inf)
    for first in range(0, step.times, hi - lo + 1):
        stop = first + hi - lo + 1
        for i in range(index(lanes)):
            rows[best + i] = -np.inf
        for t in range(min(stop, max(step.times, step.reach - lo)) - 1, first - 1, -1):
            at = index(source + (t + lo) * lanes if 0 <= t + lo < step.reach else blank)
            to = index(out + t * lanes if t < step.times else unused)
            for i in range(index(lanes)):
                value = _larger(rows[best + i], unit * rows[at + i])
                rows[best + i], rows[to + i] = value, unit * value
        if first + hi + 1 >= step.reach:
            continue
        for i in range(index(lanes)):
            rows[best + i] = -np.inf
        for t in range(max(first + 1, -hi), min(stop, step.times)):
            at, to = index(source + (t + hi) * lanes if t + hi < step.reach else blank), index(out + t * lanes)
            for i in range(index(lanes)):
                value = _larger(rows[best + i], unit * rows[at + i])
                rows[best + i], rows[to + i] = value, unit * _larger(value, unit * rows[to + i])


@inner
def _slide_one(rows: np.ndarray, out: int, source: int, window: tuple, sign: int, step: Step) -> None:
    """`_slide` for one lane, whose running maximum stays in a register."""
    (lo, hi), unit, lowest = window, rows.dtype.type(sign), rows.dtype.type(-np.inf)
    for first in range(0, step.times, hi - lo + 1):
        stop, best = first + hi - lo + 1, lowest
        for t in range(min(stop, max(step.times, step.reach - lo)) - 1, first - 1, -1):
            if 0 <= t + lo < step.reach:
                best = _larger(best, unit * rows[index(source + t + lo)])
            if t < step.times:
                rows[index(out + t)] = unit * best
        best = lowest
        for t in range(max(first + 1, -hi), min(stop, step.times)):
            if t + hi < step.reach:
                best = _larger(best, unit * rows[index(source + t + hi)])
            rows[index(out + t)] = unit * _larger(best, unit * rows[index(out + t)])


@inner
def _window(rows: np.ndarray, out: int, source: int, window: tuple, sign: int, step: Step, block: Block) -> None:
    if block.lanes == 1:
        _slide_one(rows, out, source, window, sign, step)
    else:
        _slide(rows, out, source, window, sign, step, block)


@inner
def _unbounded_until(rows: np.ndarray, out: int, step: Step, block: Block) -> None:
    """u(t) = max(right(t), min(left(t), u(t + direction)))."""
    lanes, unit = block.lanes, rows.dtype.type(step.sign)
    end, stop = (step.reach - 1, -1) if step.direction > 0 else (0, step.reach)
    if lanes == 1:
        value = rows.dtype.type(-np.inf)
        for t in range(end, stop, -step.direction):
            left = unit * rows[index(step.left + t)]
            value = _larger(left if left < value else value, unit * rows[index(step.right + t)])
            rows[index(out + t)] = unit * value
        return
    best = index(block.spare + block.size)
    fill(rows, block.spare + block.size, lanes, -np.inf)
    for t in range(end, stop, -step.direction):
        to, p, q = index(out + t * lanes), index(step.left + t * lanes), index(step.right + t * lanes)
        for i in range(index(lanes)):
            left, value = unit * rows[p + i], rows[best + i]
            value = _larger(left if left < value else value, unit * rows[q + i])
            rows[best + i], rows[to + i] = value, unit * value


@inner
def _until(rows: np.ndarray, step: Step, block: Block) -> None:
    """p U[a,b] q = F[a,b] q and (p U q at t + a) and G[0,a-1] p. Since mirrors it."""
    lanes = block.lanes
    if step.lo == 0 and step.hi == block.span:
        _unbounded_until(rows, step.out, step, block)
        return
    _window(rows, step.out, step.right, offsets(step.lo, step.hi, step.direction), step.sign, step, block)
    _unbounded_until(rows, block.spare, step, block)
    shift = step.lo * step.direction
    first, stop = max(0, -shift), min(step.times, step.reach - shift)  # elsewhere the window is empty
    if first < stop:
        _join_into(
            rows, step.out + first * lanes, block.spare + (first + shift) * lanes, (stop - first) * lanes, -step.sign
        )
    if step.lo:
        _window(
            rows, block.spare, step.left, offsets(np.int64(0), step.lo - 1, step.direction), -step.sign, step, block
        )
        _join_into(rows, step.out, block.spare, step.times * lanes, -step.sign)


@inner
def _run_step(rows: np.ndarray, step: Step, lengths: np.ndarray, block: Block) -> None:
    if step.op <= FALSE:
        fill(rows, step.out, step.times * block.lanes, -step.sign * np.inf)
    elif step.op <= OR:
        _join(rows, step.out, step.left, step.right, step.times * block.lanes, step.sign)
    else:
        if step.direction > 0:
            pad(rows, step.right, step.reach, -step.sign * np.inf, lengths, block)
        if step.op <= ONCE:
            _window(rows, step.out, step.left, offsets(step.lo, step.hi, step.direction), step.sign, step, block)
        else:
            _until(rows, step, block)


@kernel
def run_exact(
    code: np.ndarray,
    outputs: np.ndarray,
    used: int,
    span: int,
    values: np.ndarray,
    lengths: np.ndarray,
    result: np.ndarray,
    by_time: bool,
    memory: np.ndarray,
) -> int:
    """Run a Schedule from predicate `values` [P, B, T] to `result` [outputs, B, times], with 0 past a trace's end.

    With `by_time` they are [T, P, B] and [outputs, times, B]. Gives 0, or the size that `memory` should have had.
    """
    steps, traces = (values.shape[0], values.shape[2]) if by_time else (values.shape[2], values.shape[1])
    span, times = min(span, steps), result.shape[1 if by_time else 2]
    widest = choose_lanes(traces, (used + 1) * span * values.itemsize, 256 // values.itemsize)
    size = span * widest
    needed = ((used + 1) * size + 3 * widest) * values.itemsize // 8 + 1 + SLACK
    if len(memory) < needed:
        return needed
    rows, source, target = aligned(memory.view(values.dtype)), values.reshape(values.size), result.reshape(result.size)
    for first in range(0, traces, widest):
        block = Block(first, min(widest, traces - first), span, size, used * size)
        for line in range(len(code)):
            step, item = decode(code, line, block), code[line, 2]
            if step.op == PREDICATE:
                place = (
                    (item * traces + first, values.shape[1] * traces, 1) if by_time else by_trace(values, item, block)
                )
                load(rows, step.out, source, place, step.times, block.lanes)
                pad(rows, step.out, step.times, 0.0, lengths, block)
            else:
                _run_step(rows, step, lengths, block)
        for item in range(len(outputs)):
            pad(rows, outputs[item] * size, times, 0.0, lengths, block)
            place = (item * times * traces + first, traces, 1) if by_time else by_trace(result, item, block)
            store(rows, outputs[item] * size, target, place, times, block.lanes)
    return 0
