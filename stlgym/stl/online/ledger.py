"""The robustness of a stream so far, in bounded memory.

The ledger holds recent predicate values and runs the offline engine on them when asked. When its buffer is full it
settles the times whose values are final: each anchored operator keeps two numbers for them, and each moving node
keeps the few old values that past operators will still read.
"""

from dataclasses import replace
from functools import lru_cache, reduce

import numpy as np

from stlgym.stl.offline import from_predicates
from stlgym.stl.online.outline import CONSTANTS, JUNCTIONS, Outline, sides
from stlgym.stl.program import NONE, PAST, UNBOUNDED, UNIVERSAL, Logic, Node, Program

BUFFER_VALUES = 1 << 16  # values of one predicate that are settled together: enough to pay for the Python around it
_BLANK = Program((), (), (), (), (), (), (), 0)

# Traces here are [T, sides, B]. The sides are lower and upper bound, or there is one, the exact value.
Trace = np.ndarray


@lru_cache(maxsize=256)
def _operator(op: Logic, lo: int, hi: int, operands: int) -> Program:
    leaves = tuple(Node(Logic.PREDICATE, index) for index in range(operands))
    return replace(_BLANK, nodes=(*leaves, Node(op, 0, 1 if operands == 2 else NONE, lo, hi)))


def _apply(op: Logic, lo: int, hi: int, operands: list[Trace], times: int) -> Trace:
    stacked = np.stack(operands, axis=1) if len(operands) > 1 else np.ascontiguousarray(operands[0])
    values = stacked.reshape(len(stacked), len(operands), -1)
    traces = from_predicates(_operator(op, lo, hi, len(operands)), values, (len(operands),), times=times)
    return traces[0].reshape(times, *operands[0].shape[1:])


class Ledger:
    """The caller writes sample `origin + i` into `values[i]`, and calls `make_room` when that is full."""

    def __init__(self, outline: Outline, width: int) -> None:
        self.outline = outline
        self.origin = 0
        self._horizon = max((outline.horizon[index] for index in outline.moving), default=0)
        self._kept = 1 + max(map(outline.lookback, outline.moving), default=0)
        together = min(8192, max(64, BUFFER_VALUES // width))
        self._capacity = 2 * (self._horizon + self._kept) + together
        self.values = np.zeros((min(together, outline.samples or together), len(outline.program.predicates), width))
        self._settled: dict[int, Trace] = {}  # the final values of moving nodes at the buffer's first `_kept` times
        self._summary: dict[int, tuple[Trace, Trace]] = {}  # an anchored operator's value and way over settled times

    def make_room(self) -> None:
        full = len(self.values)
        if full < self._capacity:
            self.values = np.concatenate([self.values, np.zeros_like(self.values[: self._capacity - full])])
            return
        traces, final = self._traces(self.values[:, :, None], None), full - self._horizon
        operators = [index for index in self.outline.anchored if self.outline.nodes[index].op not in JUNCTIONS]
        self._summary = {index: self._anchored(index, traces, final, None) for index in operators}
        dropped = final - self._kept
        self._settled = {index: trace[dropped:final].copy() for index, trace in traces.items()}
        self.values[: full - dropped] = self.values[dropped:]
        self.origin += dropped

    def final(self, seen: int) -> np.ndarray:
        """[B]: the robustness of the stream if it ends after `seen` samples."""
        return self._root(self.values[: seen - self.origin, :, None], None)[0]

    def bounds(self, seen: int, certain: int, more: bool) -> np.ndarray:
        """[2, B]: bounds if `certain` further samples will come, and if `more`, perhaps any number after those."""
        # Once no past operator reaches back to a known sample, all later times look alike.
        alike = 1 + sum(self.outline.lookback(index) + 1 for index in self.outline.moving if self._is_past(index))
        known = seen - self.origin
        values = np.empty((known + certain + more * alike, self.values.shape[1], 2, self.values.shape[2]))
        values[:known], values[known:] = self.values[:known, :, None], np.array([[-np.inf], [np.inf]])
        return self._root(values, known + certain if more else None)

    def _is_past(self, index: int) -> bool:
        return self.outline.nodes[index].op in PAST

    def _root(self, values: np.ndarray, doubtful: int | None) -> np.ndarray:
        """`values` is [T, predicates, sides, B]. Times from `doubtful` on may not come, and the last repeats."""
        traces, results = self._traces(values, doubtful), dict[int, np.ndarray]()
        for index in self.outline.anchored:
            node = self.outline.nodes[index]
            if node.op in JUNCTIONS:
                results[index] = _junction(node, results)
            else:
                results[index] = self._anchored(index, traces, len(values), doubtful)[0]
        return np.broadcast_to(
            reduce(np.minimum, map(results.__getitem__, self.outline.requirements)), values.shape[2:]
        )

    def _traces(self, values: np.ndarray, doubtful: int | None) -> dict[int, Trace]:
        traces: dict[int, Trace] = {}
        for index in self.outline.moving:
            node = self.outline.nodes[index]
            if node.op == Logic.PREDICATE:
                traces[index] = values[:, node.left]
            elif node.op in CONSTANTS:
                traces[index] = np.full((len(values), *values.shape[2:]), np.inf if node.op == Logic.TRUE else -np.inf)
            elif node.op in JUNCTIONS:
                traces[index] = _junction(node, traces)
            else:
                operands = [traces[operand] for operand in node.operands]
                if node.op not in PAST:
                    traces[index] = _future(node, operands, len(values), doubtful)
                    continue
                if self._settled and node.hi == UNBOUNDED:  # its last settled value stands in for all older targets
                    operands[-1] = operands[-1].copy()
                    operands[-1][self._kept - 1 - node.lo] = self._settled[index][-1]
                traces[index] = _apply(node.op, node.lo, node.hi, operands, len(values))
                if self._settled:
                    traces[index][: self._kept] = self._settled[index]
        return traces

    def _anchored(self, index: int, traces: dict[int, Trace], end: int, doubtful: int | None) -> tuple[Trace, Trace]:
        """An operator's value over the buffer's times before `end`, and the worst of its left operand on the way."""
        node, start = self.outline.nodes[index], self._kept if self._settled else 0
        best, worst, empty = (
            (np.minimum, np.maximum, np.inf) if node.op in UNIVERSAL else (np.maximum, np.minimum, -np.inf)
        )
        value, way = self._summary.get(index, (np.array(empty), np.array(-empty)))
        elapsed, operands = self.origin + start, [traces[operand][start:end] for operand in node.operands]
        if node.hi >= elapsed and end > start:
            rest = node._replace(lo=max(node.lo - elapsed, 0), hi=node.hi - elapsed * (node.hi != UNBOUNDED))
            found = _future(rest, operands, 1, None if doubtful is None else doubtful - start, reached=False)[0]
            value = best(value, worst(way, found))
            if sides(node)[0] != NONE:
                way = worst(way, worst.reduce(operands[0]))
        return value, way


def _junction(node: Node, values: dict[int, np.ndarray]) -> np.ndarray:
    return (np.minimum if node.op == Logic.AND else np.maximum)(values[node.left], values[node.right])


def _future(node: Node, operands: list[Trace], times: int, doubtful: int | None, reached: bool = True) -> Trace:
    """A future operator's first `times` values. With `reached`, each counts as if the stream gets that far."""
    if doubtful is None:
        return _apply(node.op, node.lo, node.hi, operands, times)
    lo = min(node.lo, len(operands[0]))  # the last time repeats, so a window further out sees the same
    longer = [np.concatenate([trace, np.repeat(trace[-1:], lo, axis=0)]) for trace in operands]
    # A time that may not come cannot be counted on to satisfy an eventually, or to break an always.
    side, empty = (1, np.inf) if node.op in UNIVERSAL else (0, -np.inf)
    longer[-1][doubtful:, side] = empty
    trace = _apply(node.op, lo, node.hi - (node.lo - lo) * (node.hi != UNBOUNDED), longer, times)
    if reached and lo == 0:
        trace[doubtful:, side] = operands[-1][doubtful:, side]
    return trace
