"""Smooth robustness on the CPU and its backward pass, in float64.

As in the exact kernel, every operation is a maximum, and sign -1 gives its dual. An infinite value takes and passes
no gradient. The backward pass runs a block forwards again, so nothing is kept between the two calls.
"""

from typing import NamedTuple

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
from stlgym.stl.numba_softmax import decay, log, merge
from stlgym.stl.schedule import FALSE, ONCE, OR, PREDICATE, UNTIL

SPARE_ROWS = 4  # two rows of pairs: the tops, then the totals
TILE = 128  # results of an until that are computed together


class Work(NamedTuple):
    rows: np.ndarray
    grads: np.ndarray  # the gradient of each node, at the same offset as its value
    pairs: np.ndarray  # [2 + steps of the longest until, 2, tile]
    tau: float


@inner
def _join(work: Work, step: Step, size: int) -> None:
    rows, rate, out, left, right = work.rows, 1 / work.tau, index(step.out), index(step.left), index(step.right)
    for i in range(index(size)):
        top, total = merge(step.sign * rows[left + i], 1.0, step.sign * rows[right + i], 1.0, rate)
        rows[out + i] = step.sign * (top + work.tau * log(total))


@inner
def _join_back(work: Work, step: Step, size: int, spare: int) -> None:
    rows, grads, rate, out = work.rows, work.grads, 1 / work.tau, index(step.out)
    for i in range(index(size)):
        rows[index(spare) + i] = decay(abs(rows[index(step.left) + i] - rows[index(step.right) + i]) * rate)
    for own, other in ((index(step.left), index(step.right)), (index(step.right), index(step.left))):
        for i in range(index(size)):
            weight, value = rows[index(spare) + i], step.sign * rows[own + i]
            share = (1.0 if value >= step.sign * rows[other + i] else weight) / (1.0 + weight)
            upstream = grads[out + i]
            grads[own + i] += upstream * share if abs(value) < np.inf else 0.0


@inner
def _slide(rows: np.ndarray, window: tuple, count: int, reach: int, rate: float, block: Block) -> None:
    """Merge the first `reach` spare pairs over each of `count` windows [t + lo, t + hi], into the other spare pairs.

    The method is the exact kernel's. Its two running pairs never overlap, so no member is counted twice.
    """
    (lo, hi), lanes, gap = window, block.lanes, index(block.size)
    source, out, best = block.spare, block.spare + 2 * block.size, index(block.spare + block.span * lanes)
    blank, unused = source + (block.span + 1) * lanes, out + block.span * lanes
    fill(rows, blank, lanes, -np.inf)
    fill(rows, blank + block.size, lanes, 0.0)
    for first in range(0, count, hi - lo + 1):
        stop = first + hi - lo + 1
        for i in range(index(lanes)):
            rows[best + i], rows[best + gap + i] = -np.inf, 0.0
        for t in range(min(stop, max(count, reach - lo)) - 1, first - 1, -1):
            at = index(source + (t + lo) * lanes if 0 <= t + lo < reach else blank)
            to = index(out + t * lanes if t < count else unused)
            for i in range(index(lanes)):
                top, total = merge(rows[best + i], rows[best + gap + i], rows[at + i], rows[at + gap + i], rate)
                rows[best + i], rows[best + gap + i], rows[to + i], rows[to + gap + i] = top, total, top, total
        if first + hi + 1 >= reach:
            continue
        for i in range(index(lanes)):
            rows[best + i], rows[best + gap + i] = -np.inf, 0.0
        for t in range(max(first + 1, -hi), min(stop, count)):
            at, to = index(source + (t + hi) * lanes if t + hi < reach else blank), index(out + t * lanes)
            for i in range(index(lanes)):
                top, total = merge(rows[best + i], rows[best + gap + i], rows[at + i], rows[at + gap + i], rate)
                rows[best + i], rows[best + gap + i] = top, total
                rows[to + i], rows[to + gap + i] = merge(top, total, rows[to + i], rows[to + gap + i], rate)


@inner
def _spare_rows(block: Block) -> tuple:
    at, gap = index(block.spare), index(block.size)
    return at, at + gap, at + gap + gap, at + gap + gap + gap


@inner
def _window(work: Work, step: Step, block: Block) -> None:
    rows, (keys, weights, tops, totals) = work.rows, _spare_rows(block)
    for i in range(index(step.reach * block.lanes)):
        rows[keys + i], rows[weights + i] = step.sign * rows[index(step.left) + i], 1.0
    _slide(rows, offsets(step.lo, step.hi, step.direction), step.times, step.reach, 1 / work.tau, block)
    for i in range(index(step.times * block.lanes)):
        rows[index(step.out) + i] = step.sign * (rows[tops + i] + work.tau * log(rows[totals + i]))


@inner
def _window_back(work: Work, step: Step, block: Block) -> None:
    """dx(s) = exp(x(s) / tau) * the sum of g(t) exp(-top(t) / tau) / total(t) over the mirrored window."""
    rows, grads, rate, (keys, weights, tops, totals) = work.rows, work.grads, 1 / work.tau, _spare_rows(block)
    _window(work, step, block)
    for i in range(index(step.times * block.lanes)):
        top, weight = rows[tops + i], grads[index(step.out) + i] / rows[totals + i]
        finite = abs(top) < np.inf
        rows[keys + i], rows[weights + i] = -top if finite else -np.inf, weight if finite else 0.0
    _slide(rows, offsets(step.lo, step.hi, -step.direction), step.reach, step.times, rate, block)
    for i in range(index(step.reach * block.lanes)):
        gap = abs(step.sign * rows[index(step.left) + i] + rows[tops + i])
        grads[index(step.left) + i] += rows[totals + i] * decay(gap * rate)


@inner
def _witnesses(step: Step, start: int, size: int, k: int, lanes: int) -> tuple:
    """Which results of a tile can look `k` steps away: the first, how many, and where the first one looks."""
    at = start + k * step.direction * lanes
    first, stop = max(0, -at), min(size, step.reach * lanes - at)
    return index(first), index(max(stop - first, 0)), at + first


@inner
def _until_tile(work: Work, step: Step, start: int, size: int, lanes: int, keep: int) -> int:
    """The pairs of `size` results from `start` on, into pairs[0], and how many steps they looked at.

    pairs[1] is the soft minimum of left so far. Joined with right it gives the candidate (top, total), which as a
    member of the soft maximum is (-top, 1 / total). With `keep`, pairs[2 + k] gets the candidate k steps away.
    """
    rows, pairs, rate = work.rows, work.pairs, 1 / work.tau
    for i in range(index(size)):
        pairs[0, 0, i], pairs[0, 1, i], pairs[1, 0, i], pairs[1, 1, i] = -np.inf, 0.0, -np.inf, 0.0
    for k in range(step.hi + 1):
        first, count, at = _witnesses(step, start, size, k, lanes)
        if not count:
            return k
        p, q, slot = index(step.left + at), index(step.right + at), index(2 + k * keep)
        if k >= step.lo:
            for i in range(count):
                j = first + i
                pairs[slot, 0, j], pairs[slot, 1, j] = merge(
                    -step.sign * rows[q + i], 1.0, pairs[1, 0, j], pairs[1, 1, j], rate
                )
            for j in range(first, first + count):
                top, total = -pairs[slot, 0, j], 1.0 / pairs[slot, 1, j]
                pairs[0, 0, j], pairs[0, 1, j] = merge(pairs[0, 0, j], pairs[0, 1, j], top, total, rate)
        for i in range(count):
            j = first + i
            pairs[1, 0, j], pairs[1, 1, j] = merge(pairs[1, 0, j], pairs[1, 1, j], -step.sign * rows[p + i], 1.0, rate)
    return step.hi + 1


@inner
def _until(work: Work, step: Step, lanes: int) -> None:
    rows, pairs = work.rows, work.pairs
    for start in range(0, step.times * lanes, pairs.shape[2]):
        size = min(pairs.shape[2], step.times * lanes - start)
        _until_tile(work, step, start, size, lanes, np.int64(0))
        for i in range(index(size)):
            rows[index(step.out + start) + i] = step.sign * (pairs[0, 0, i] + work.tau * log(pairs[0, 1, i]))


@inner
def _until_back(work: Work, step: Step, lanes: int) -> None:
    """Each candidate's share goes to its right and to every left before it. pairs[1] sums the later shares."""
    rows, grads, pairs, rate = work.rows, work.grads, work.pairs, 1 / work.tau
    for start in range(0, step.times * lanes, pairs.shape[2]):
        size = min(pairs.shape[2], step.times * lanes - start)
        depth = _until_tile(work, step, start, size, lanes, np.int64(1))
        for i in range(index(size)):
            scale = grads[index(step.out + start) + i] / pairs[0, 1, i]
            pairs[0, 1, i], pairs[1, 0, i], pairs[1, 1, i] = (
                scale if abs(pairs[0, 0, i]) < np.inf else 0.0,
                -np.inf,
                0.0,
            )
        for k in range(depth - 1, -1, -1):
            first, count, at = _witnesses(step, start, size, k, lanes)
            p, q, slot = index(step.left + at), index(step.right + at), index(2 + k)
            for i in range(count):
                gap = abs(step.sign * rows[p + i] - pairs[1, 0, first + i])
                grads[p + i] += pairs[1, 1, first + i] * decay(gap * rate)
            if k < step.lo:
                continue
            for j in range(first, first + count):
                value, total = -pairs[slot, 0, j], pairs[slot, 1, j]
                share = pairs[0, 1, j] * decay(abs(pairs[0, 0, j] - value) * rate) / (total * total)
                pairs[slot, 1, j] = share
                pairs[1, 0, j], pairs[1, 1, j] = merge(pairs[1, 0, j], pairs[1, 1, j], value, share, rate)
            for i in range(count):
                gap = abs(step.sign * rows[q + i] + pairs[slot, 0, first + i])
                grads[q + i] += pairs[slot, 1, first + i] * decay(gap * rate)


@kernel(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _forward_block(code: np.ndarray, work: Work, values: np.ndarray, lengths: np.ndarray, block: Block) -> None:
    for line in range(len(code)):
        step = decode(code, line, block)
        if step.direction > 0:
            pad(work.rows, step.right, step.reach, -step.sign * np.inf, lengths, block)
        if step.op == PREDICATE:
            load(
                work.rows,
                step.out,
                values.reshape(values.size),
                by_trace(values, code[line, 2], block),
                step.times,
                block.lanes,
            )
            pad(work.rows, step.out, step.times, 0.0, lengths, block)
        elif step.op <= FALSE:
            fill(work.rows, step.out, step.times * block.lanes, -step.sign * np.inf)
        elif step.op <= OR:
            _join(work, step, step.times * block.lanes)
        elif step.op <= ONCE:
            _window(work, step, block)
        else:
            _until(work, step, block.lanes)


@kernel(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _backward_block(code: np.ndarray, work: Work, result: np.ndarray, lengths: np.ndarray, block: Block) -> None:
    for line in range(len(code) - 1, -1, -1):
        step = decode(code, line, block)
        if step.direction > 0:
            pad(work.rows, step.right, step.reach, -step.sign * np.inf, lengths, block)
        if step.op == PREDICATE:
            store(
                work.grads,
                step.out,
                result.reshape(result.size),
                by_trace(result, code[line, 2], block),
                step.times,
                block.lanes,
            )
        elif step.op >= UNTIL:
            _until_back(work, step, block.lanes)
        elif step.op > OR:
            _window_back(work, step, block)
        elif step.op > FALSE:
            _join_back(work, step, step.times * block.lanes, block.spare)


@inner
def _tile(code: np.ndarray, span: int, backward: bool) -> tuple[int, int]:
    """How many candidates of an until are kept, and for how many results at a time."""
    depth = 1
    for line in range(len(code)):
        if backward and code[line, 0] >= UNTIL:
            depth = max(depth, min(code[line, 5], span) + 1)
    return depth, max(1, min(TILE, 64 * TILE * TILE // depth))  # a very long window gets a narrow tile


@kernel
def run_smooth(
    code: np.ndarray,
    outputs: np.ndarray,
    used: int,
    span: int,
    values: np.ndarray,
    lengths: np.ndarray,
    tau: float,
    root: np.ndarray,
    gradient: np.ndarray,
    memory: np.ndarray,
) -> int:
    """Run a Schedule of one output from predicate `values` [P, B, T] to `root` [1, B, times].

    Unless `gradient` is empty, `root` holds the result's gradient instead, the Schedule keeps all rows, and the zeroed
    `gradient` [P, B, T] gets that of `values`. Gives 0, or the size that `memory` should have had.
    """
    (_, traces, times), span, backward = root.shape, min(span, values.shape[2]), gradient.size > 0
    widest = choose_lanes(traces, (used + used * backward + SPARE_ROWS) * span * 8, np.int64(32))
    size, (depth, tile) = (span + 2) * widest, _tile(code, span, backward)
    rows_at = (2 + depth) * 2 * tile
    grads_at = rows_at + (used + SPARE_ROWS) * size
    needed = grads_at + used * size * backward + SLACK
    if len(memory) < needed:
        return needed
    memory, flat, at = aligned(memory), root.reshape(root.size), outputs[0] * size
    work = Work(memory[rows_at:], memory[grads_at:], memory[:rows_at].reshape(2 + depth, 2, tile), tau)
    for first in range(0, traces, widest):
        block = Block(first, min(widest, traces - first), span, size, used * size)
        _forward_block(code, work, values, lengths, block)
        if backward:
            fill(work.grads, np.int64(0), used * size, 0.0)
            load(work.grads, at, flat, by_trace(root, np.int64(0), block), times, block.lanes)
            pad(work.grads, at, times, 0.0, lengths, block)
            _backward_block(code, work, gradient, lengths, block)
        else:
            pad(work.rows, at, times, 0.0, lengths, block)
            store(work.rows, at, flat, by_trace(root, np.int64(0), block), times, block.lanes)
    return 0
