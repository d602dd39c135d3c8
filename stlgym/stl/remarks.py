"""Ways in which a requirement may say less than its author meant."""

import heapq
from collections.abc import Iterator, Mapping

import numpy as np

from stlgym.stl.lower import Lowered
from stlgym.stl.program import FUTURE, PAST, Logic, Node, parts
from stlgym.stl.source import shorten


def horizons(nodes: tuple[Node, ...]) -> list[int]:
    """How many steps ahead each node's bounded windows look. A window with no end counts up to its start."""
    ahead: list[int] = []
    for node in nodes:
        reach = node.edge if node.op in FUTURE else 0
        ahead.append(reach + max((ahead[operand] for operand in node.operands), default=0))
    return ahead


def outermost(nodes: tuple[Node, ...], root: int) -> list[int]:
    """The nodes that the root reaches through and/or alone, from left to right."""
    return parts(nodes, root, Logic.AND, Logic.OR)


def first_sample_only(logic: Lowered, labels: tuple[str, ...], root: int) -> Iterator[str]:
    outer = [logic.nodes[index] for index in outermost(logic.nodes, root)]
    if bare := [labels[node.left] for node in outer if node.op == Logic.PREDICATE]:
        listed = shorten(", ".join(bare), 120)
        yield f"a bare predicate covers time 0 only ({listed}); to cover every sample, write always (...)"
    if any(node.op in PAST for node in outer):
        yield "a past operator outside any future one covers time 0 only; to cover every sample, write always (...)"


def too_short(horizon: int, steps: int, dt: float) -> Iterator[str]:
    if horizon >= steps:
        yield (
            f"the trace is too short for the formula's horizon: it spans {(steps - 1) * dt:.10g}, "
            f"and the formula looks {horizon * dt:.10g} ahead"
        )


def idle_premises(logic: Lowered, root: int, scores: Mapping[int, np.ndarray]) -> Iterator[str]:
    """`scores` has a trace [T] for each of the root's nodes, positive where that holds."""
    if not logic.premises:
        return
    idle: dict[str, bool] = {}
    for index, (first, last) in _times_read(logic.nodes, root, len(scores[root])).items():
        if premise := logic.premises.get(index):
            negated = scores[logic.nodes[index].left][first : last + 1]
            idle[premise] = idle.get(premise, True) and bool(negated.min() > 0)
    for premise in reversed(idle):
        if idle[premise]:
            yield f"the premise {premise} never triggered, so what follows its '->' was not tested"


def _times_read(nodes: tuple[Node, ...], root: int, steps: int) -> dict[int, tuple[int, int]]:
    """The first and last step at which the root's value at step 0 can depend on each node, root first."""
    pending, spans, queue = {root: (0, 0)}, {}, [-root]  # readers have higher indices than what they read
    while queue:
        index = -heapq.heappop(queue)
        node, (first, last) = nodes[index], pending.pop(index)
        spans[index] = (first, last)
        for side, operand in enumerate(node.operands):
            lo = 0 if side == 0 and len(node.operands) == 2 else node.lo  # until's left side counts from now
            start, end = (first - node.hi, last - lo) if node.op in PAST else (first + lo, last + node.hi)
            start, end = max(start, 0), min(end, steps - 1)
            if start <= end:
                if operand not in pending:
                    heapq.heappush(queue, -operand)
                known = pending.get(operand, (start, end))
                pending[operand] = (min(start, known[0]), max(end, known[1]))
    return spans
