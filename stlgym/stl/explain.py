"""Finds what decides each requirement, by walking from its root down to one predicate at one time.

It follows scores: robustness, with each 0 moved a hair to its verdict's side. The min and max of those keep both the
robustness and the verdict, so one run of the engine gives both.
"""

import math
from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np

from stlgym.errors import SpecError
from stlgym.stl import numba_engine, offline, remarks
from stlgym.stl.batch import gather
from stlgym.stl.explanation import Explanation, Finding
from stlgym.stl.lower import Lowered
from stlgym.stl.program import PAST, UNBOUNDED, UNIVERSAL, Arith, Logic, Node, Program, reachable

TINY = 1e-300
KEPT_VALUES = 10**7  # of terms, and of the nodes of requirements that are evaluated together


def explain(
    program: Program, logic: Lowered, members: dict[int, dict[str, int]], signals: Any, dt: float, start: float
) -> Explanation:
    batch = gather(program.signals, signals)
    if batch.shape:
        raise SpecError(f"explain takes one trace, not a batch of shape {batch.shape}; pick one, as in x[0]")
    if not isinstance(start, Real) or not math.isfinite(start):
        raise SpecError(f"start is the time of the first sample, so it must be a finite number, not {start!r}")
    walk = _Walk(program, logic, members, signals, dt, float(start))
    return Explanation(tuple(walk.findings(list(zip(program.names, program.requirements, strict=True)))))


class _Walk:
    def __init__(
        self,
        program: Program,
        logic: Lowered,
        members: dict[int, dict[str, int]],
        signals: Any,
        dt: float,
        start: float,
    ) -> None:
        self.program, self.logic, self.members, self.dt, self.start = program, logic, members, dt, start
        self.predicates = offline.predicate_traces(program, signals)  # scores [predicates, T]
        for values, predicate in zip(self.predicates, program.predicates, strict=True):
            values[values == 0] = -TINY if predicate.strict else TINY
        self.scores: dict[int, np.ndarray] = {}  # [T] for each node of the requirements in hand
        self.steps = self.predicates.shape[1]
        self.samples: dict[int, np.ndarray] = {}
        self.horizons = remarks.horizons(program.nodes)
        self.columns = [np.broadcast_to(column, self.steps) for column in gather(program.signals, signals).on_host()]

    def time(self, step: int) -> float:
        return float(f"{self.start + step * self.dt:.15g}")

    def robustness(self, node: int, step: int) -> float:
        score = float(self.scores[node][step])
        return 0.0 if abs(score) == TINY else score

    def findings(self, requirements: list[tuple[str, int]]) -> Iterator[Finding]:
        """On a long trace it takes a few requirements at a time, to bound the memory."""
        nodes = tuple(reachable(self.program.nodes, (root for _, root in requirements)))
        if (half := len(requirements) // 2) and len(nodes) * self.steps > KEPT_VALUES:
            yield from self.findings(requirements[:half])
            yield from self.findings(requirements[half:])
            return
        self.scores.clear()
        traces = numba_engine.exact(self.program, self.predicates[:, None], nodes, None, None)
        self.scores.update(zip(nodes, traces[:, 0], strict=True))
        yield from (self.finding(name, root) for name, root in requirements)

    def finding(self, name: str, root: int) -> Finding:
        notes = (
            *remarks.idle_premises(self.logic, root, self.scores),
            *remarks.first_sample_only(self.logic, self.program.labels, root),
            *remarks.too_short(self.horizons[root], self.steps, self.dt),
        )
        verdict, robustness = bool(self.scores[root][0] > 0), self.robustness(root, 0)
        facts = self.descend(root, verdict)
        return Finding(name, verdict, robustness, self.time(facts["step"]), remarks=notes, **facts)

    def descend(self, index: int, verdict: bool) -> dict[str, Any]:
        """Every node on the way has the root's verdict, since no node negates."""
        facts: dict[str, Any] = {}
        step, outer = 0, True
        while True:
            node = self.program.nodes[index]
            if node.op == Logic.PREDICATE:
                return facts | self.at_predicate(index, step)
            if node.op in (Logic.TRUE, Logic.FALSE):
                return facts | {"cause": "constant", "step": step}
            if index in self.logic.end_rules and (self.scores[node.left][step] > 0) != verdict:
                window = self.window(self.program.nodes[node.left], step)
                return facts | {"cause": "end", "step": self.steps - 1, "window": window}
            if node.op in (Logic.AND, Logic.OR):
                if not verdict and index in self.logic.premises:
                    facts |= {"premise": self.logic.premises[index], "premise_time": self.time(step)}
                index = self.side(index, step, verdict)
                continue
            facts["window"] = self.window(node, step)
            times = self.times(node, step)
            if not len(times):
                cause, edge = ("start", 0) if node.op in PAST else ("end", self.steps - 1)
                return facts | {"cause": cause, "step": edge}
            if outer and node.op == Logic.ALWAYS and not verdict:
                facts["violations"] = self.stretches(node.left, times)
            index, step = self.moment(node, step, times)
            outer = False
            uniform = len(times) > 1 and verdict == (node.op in UNIVERSAL)
            direct = len(node.operands) == 1 and self.program.nodes[index].op == Logic.PREDICATE
            facts |= {"closest": uniform or facts.get("closest", False), "throughout": uniform and direct}

    def side(self, index: int, step: int, verdict: bool) -> int:
        node = self.program.nodes[index]
        if index in self.logic.end_rules:
            return node.left
        if not verdict and index in self.logic.premises:
            return node.right  # the conclusion is at fault, however narrowly the premise held
        pick = min if node.op == Logic.AND else max
        return pick(node.operands, key=lambda operand: float(self.scores[operand][step]))

    def times(self, node: Node, step: int) -> np.ndarray:
        """The steps of a window that lie in the trace, nearest first."""
        if node.op in PAST:
            return np.arange(max(step - node.lo, -1), max(step - node.hi, 0) - 1, -1)
        return np.arange(min(step + node.lo, self.steps), min(step + node.hi + 1, self.steps))

    def window(self, node: Node, step: int) -> tuple[float, float]:
        if node.op in PAST:
            first = min(0, step - node.lo) if node.hi == UNBOUNDED else step - node.hi
            return self.time(first), self.time(step - node.lo)
        last = max(self.steps - 1, step + node.lo) if node.hi == UNBOUNDED else step + node.hi
        return self.time(step + node.lo), self.time(last)

    def moment(self, node: Node, step: int, times: np.ndarray) -> tuple[int, int]:
        """The operand and the step that give a temporal node its value."""
        sign = -1 if node.op in UNIVERSAL else 1
        witnesses = sign * self.scores[node.operands[-1]][times]
        if len(node.operands) == 1:
            return node.left, int(times[witnesses.argmax()])
        way = np.arange(step, times[-1], -1 if node.op in PAST else 1)
        held = sign * self.scores[node.left][way]
        before = np.concatenate([[np.inf], np.minimum.accumulate(held)])[node.lo :]  # the left side, up to each witness
        best = int(np.minimum(witnesses, before).argmax())
        if witnesses[best] <= before[best]:
            return node.right, int(times[best])
        return node.left, int(way[held[: node.lo + best].argmin()])

    def stretches(self, operand: int, times: np.ndarray) -> tuple[tuple[float, float], ...]:
        edges = np.flatnonzero(np.diff(self.scores[operand][times] < 0, prepend=False, append=False)) + times[0]
        return tuple((self.time(first), self.time(end - 1)) for first, end in edges.reshape(-1, 2).tolist())

    def at_predicate(self, index: int, step: int) -> dict[str, Any]:
        predicate = self.program.nodes[index].left
        member, values = self.sources(self.program.predicates[predicate].term, step)
        label, margin = self.program.labels[predicate], self.robustness(index, step)
        return dict(cause="predicate", step=step, predicate=label, margin=margin, member=member, values=values)

    def terms_at(self, step: int) -> np.ndarray:
        """[terms]. Many requirements are decided at one step, so the values are kept."""
        if step not in self.samples:
            if len(self.samples) * len(self.program.terms) > KEPT_VALUES:
                self.samples.clear()
            sample = {
                name: column[step : step + 1] for name, column in zip(self.program.signals, self.columns, strict=True)
            }
            self.samples[step] = offline.term_traces(self.program, sample or {"": np.zeros(1)})[:, 0]
        return self.samples[step]

    def sources(self, root: int, step: int) -> tuple[str | None, dict[str, float]]:
        """The nearest member of each group that a term's value comes from, and the signals that it comes from."""
        names, values = self.program.signals, self.terms_at(step)
        members, signals, seen, stack = [], {}, set(), [(root, False)]
        while stack:
            index, in_group = stack.pop()
            if index in seen:
                continue
            seen.add(index)
            term = self.program.terms[index]
            operands = term.operands
            if term.op == Arith.SIGNAL:
                signals[names[term.left]] = float(values[index])
            if not in_group and (gaps := self.members.get(index)):
                members.append(min(gaps, key=lambda name: values[gaps[name]]))
                in_group = True
            if term.op in (Arith.MIN, Arith.MAX) and all(self.program.terms[i].op != Arith.CONST for i in operands):
                operands = (term.left if values[term.left] == values[index] else term.right,)
            stack += [(operand, in_group) for operand in reversed(operands)]
        return ", ".join(members) or None, signals
