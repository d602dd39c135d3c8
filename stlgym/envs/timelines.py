"""What a frame says of a requirement: its margin at each sample, even while it is open, and where it failed."""

import math
from bisect import bisect_left
from collections.abc import Mapping
from functools import reduce

import numpy as np

from stlgym.stl.offline import from_predicates, node_traces
from stlgym.stl.program import FUTURE, UNBOUNDED, Logic, Node, Program, parts, reachable
from stlgym.stl.spec import Spec

MOST_PREFIXES = 500  # a longer episode is scored at every few samples; a timeline has fewer pixels than this


def _belongs_to_always(nodes: tuple[Node, ...], index: int) -> bool:
    """Whether a node is an `always`, or the `eventually true` with which an episode makes a bounded one strict."""
    node = nodes[index]
    return node.op == Logic.ALWAYS or (node.op == Logic.EVENTUALLY and nodes[node.left].op == Logic.TRUE)


def _within(window: Node, trace: np.ndarray) -> np.ndarray:
    shown = np.full_like(trace, np.nan)
    shown[window.lo : window.hi + 1] = trace[window.lo : window.hi + 1]
    return shown


def _truth(program: Program, signals: Mapping[str, np.ndarray]) -> np.ndarray:
    """[T, predicates]: +1 where a predicate holds, else -1."""
    rows = {node.left: index for index, node in enumerate(program.nodes) if node.op == Logic.PREDICATE}
    return node_traces(program, signals, boolean=True)[[rows[index] for index in range(len(rows))]].T


def requirement_robustness(program: Program, signals: Mapping[str, np.ndarray]) -> np.ndarray:
    """[requirements]: the robustness of each on a whole episode."""
    return node_traces(program, signals)[list(program.requirements), 0]


def first_failure(spec: Spec, index: int, signals: Mapping[str, np.ndarray], steps: int) -> tuple[int, int | None]:
    """The first step at which no future could save a violated requirement, and the predicate to blame, if there is one.

    Of those that fail at that step, it prefers one that alone would have saved it, and then one that held just before.
    """
    program = spec.program(signals)
    root = program.requirements[index]
    truth = _truth(program, signals)

    def lost(step: int, forgiven: int | None = None) -> bool:
        best = np.ones((2 * (steps + 1), truth.shape[1], 1))  # as for costs, the clock is not held against it
        best[: step + 1, :, 0] = truth[: step + 1]
        if forgiven is not None:
            best[step, forgiven] = 1
        return bool(from_predicates(program, best, (root,), times=1).item() < 0)

    step = bisect_left(range(len(truth) - 1), True, key=lost)
    if not lost(step):  # it was the ending that broke it, so the whole trace is the evidence
        label = spec.explain(signals)[index].predicate
        return step, None if label is None else program.labels.index(label)
    used = (program.nodes[part] for part in reachable(program.nodes, [root]))
    failing = [node.left for node in used if node.op == Logic.PREDICATE and truth[step, node.left] < 0]
    return step, min(failing, key=lambda p: (lost(step, p), -truth[max(step - 1, 0), p]), default=None)


class Timelines:
    """Under an outer `always`, the margin at t is its body's robustness at t, with windows cut at the latest sample.

    For any other formula it is the robustness had the episode ended at t: for a deadline, the best so far.
    Of several formulas joined by `and`, the lowest counts.
    """

    def __init__(self, spec: Spec, names: tuple[str, ...], steps: int) -> None:
        self.program, cut = spec.program(names), spec.replace(ends="cut").program(names)
        assert cut.predicates == self.program.predicates  # so their values serve both
        self._cut, nodes = cut, self.program.nodes
        outer = [[cut.nodes[part] for part in sorted(parts(cut.nodes, root, Logic.AND))] for root in cut.requirements]
        self.deadlines = [
            min((n.hi for n in group if n.op in FUTURE and n.hi != UNBOUNDED), default=None) for group in outer
        ]
        self._invariants = [[node for node in group if node.op == Logic.ALWAYS] for group in outer]
        self._goals = [
            [
                part
                for part in sorted(parts(nodes, root, Logic.AND))
                if not (invariants and _belongs_to_always(nodes, part))
            ]
            for root, invariants in zip(self.program.requirements, self._invariants, strict=True)
        ]
        self._others = tuple({part for group in self._goals for part in group})
        self._bodies = tuple({node.left for group in self._invariants for node in group})
        self._stride = math.ceil(steps / MOST_PREFIXES)
        self._prefixes = np.empty((len(self._others), steps + 1))
        self.restart()

    def restart(self) -> None:
        """The next values are another episode's."""
        self._known = 0  # samples of `_prefixes`

    def margins(self, values: np.ndarray) -> list[np.ndarray]:
        """[T] for each requirement, NaN outside the window of its `always`, from values [T, predicates, 1]."""
        traces = dict(zip(self._bodies, from_predicates(self._cut, values, self._bodies)[..., 0], strict=True))
        so_far = dict(zip(self._others, self._so_far(values), strict=True))
        return [
            reduce(np.fmin, [*(_within(node, traces[node.left]) for node in invariants), *(so_far[p] for p in goals)])
            for invariants, goals in zip(self._invariants, self._goals, strict=True)
        ]

    def _so_far(self, values: np.ndarray) -> np.ndarray:
        """[others, T]. Only the samples that are new since the last call are scored."""
        known, self._known = self._known, len(values)
        for first in range(known - known % self._stride, len(values), self._stride):
            end = min(first + self._stride, len(values))
            self._prefixes[:, first:end] = from_predicates(self.program, values[:end], self._others, times=1)[:, 0]
        return self._prefixes[:, : len(values)].copy()
