"""How good imagined rollouts are: the live obligations, continued through each of them.

value = discounted progress - caution * risk. Risk is how far robustness falls below a margin, summed over the
requirements and their instances, in the worst `tail` of the movers' futures. The past enters as what held and what
did not, so an old near miss caps nothing. Time beyond the rollout is unknown, and never the end. An
instance of an `always` counts once the rollout reaches its time, even if it looks back to an earlier one.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stlgym.agents.imagined import Foresight, PredicateCode, encode_predicates, imagine_predicates
from stlgym.agents.planner import PlannerConfig, Scores
from stlgym.jit import kernel
from stlgym.stl.offline import from_predicates
from stlgym.stl.program import FUTURE, PAST, Arith, Logic, Program, parts, reachable
from stlgym.stl.tracker import ENDED, Tracker
from stlgym.stl.workspace import borrow

UNDEFINED = -1.0  # the robustness of an imagined predicate that is NaN


@kernel
def _add_progress(results: np.ndarray, gain: int, discount: float, value: np.ndarray) -> None:
    """A tracker's results [H, rows, K], whose row `gain` is the progress, count until the episode ends."""
    weight = np.ones(len(value))
    for step in range(len(results)):
        for plan in range(len(value)):
            value[plan] += weight[plan] * results[step, gain, plan]
            weight[plan] *= discount * (1 - results[step, ENDED, plan])


@kernel
def _surround(
    past: np.ndarray, row: int, predicates: np.ndarray, strict: np.ndarray, steps: int, out: np.ndarray
) -> None:
    """Fill out [T, predicates, lanes], but for `steps` imagined samples: before them what held, and then the best."""
    for time in range(len(past)):
        for column, predicate in enumerate(predicates):
            value = past[time, predicate, row]
            out[time, column] = np.inf if value > 0 or (value == 0 and not strict[predicate]) else -np.inf
    out.reshape(-1)[(len(past) + steps) * out[0].size :] = np.inf


@kernel
def _shortfall(
    traces: np.ndarray, windows: np.ndarray, start: int, seen: int, steps: int, discount: float
) -> np.ndarray:
    """[lanes], from traces [parts, T, lanes] that begin at `start`. An instance at -inf is lost whatever the plan."""
    total = np.zeros(traces.shape[2], np.float32)
    for part in range(len(traces)):
        first, last, horizon = windows[part]
        for time in range(max(start, first), min(start + traces.shape[1], last + 1)):
            due = min(max(time + horizon - seen, 0), steps)  # steps until it is decided
            weight, values = np.float32(discount**due), traces[part, time - start]
            for lane in range(len(total)):
                total[lane] -= weight * values[lane] if (values[lane] < 0) & (values[lane] > -np.inf) else np.float32(0)
    return total


@kernel
def _add_tail(shortfall: np.ndarray, tail: float, risk: np.ndarray) -> None:
    """Add to risk [K] the mean of the worst `tail` of the futures in shortfall [S * K], which it reorders."""
    futures = shortfall.reshape(-1, len(risk))
    count = max(1, round(tail * len(futures)))
    for rank in range(count):
        worst = futures[rank]
        for other in futures[rank + 1 :]:
            for plan in range(len(risk)):
                worst[plan], other[plan] = max(worst[plan], other[plan]), min(worst[plan], other[plan])
        for plan in range(len(risk)):
            risk[plan] += worst[plan] / np.float32(count)


class _Group(NamedTuple):
    """Parts of requirements that are scored together."""

    program: Program
    predicates: np.ndarray  # those that they use, which `program` numbers from 0
    code: PredicateCode
    margins: np.ndarray
    undefined: np.ndarray
    uncertain: bool  # whether they depend on the movers' future
    repeated: bool  # outer alwayses, whose instances count one by one; or else parts with one instance, at time 0
    instances: tuple[int, ...]  # for each part, the node that must hold
    windows: np.ndarray  # [parts, 3]: the times of the first and last instance, and the steps until one is decided
    history: int  # the past samples that can matter


class _Moment(NamedTuple):
    """Where one row's episode stands."""

    past: np.ndarray  # [seen, predicates, padded]
    row: int
    steps: int  # of the horizon, those that lie within the episode


class Prospects:
    """For trackers made like this one, which has a clock. `of_ego` and `of_movers` index its program's signals."""

    def __init__(self, like: Tracker, of_ego: np.ndarray, of_movers: np.ndarray, config: PlannerConfig) -> None:
        self.outline, self.config, self._sources = like.outline, config, (of_ego, of_movers)
        self._foresight = Foresight(like, config.plans, of_ego, of_movers)
        program, nodes = like.program, tuple(like.outline.nodes)
        self._samples = like.outline.samples or 0
        self._strict = np.array([predicate.strict for predicate in program.predicates], bool)
        movers = {i for i, term in enumerate(program.terms) if term.op == Arith.SIGNAL and term.left in of_movers}
        self._uncertain = [not movers.isdisjoint(reachable(program.terms, [p.term])) for p in program.predicates]
        grouped: dict[tuple[bool, bool, bool], list[int]] = {}
        for part in dict.fromkeys(part for root in like.outline.requirements for part in parts(nodes, root, Logic.AND)):
            if predicates := self._predicates([part]):
                uncertain, slow = any(self._uncertain[p] for p in predicates), self._history([part]) > config.horizon
                grouped.setdefault((uncertain, nodes[part].op == Logic.ALWAYS, slow), []).append(part)
        self._groups = [self._group(group, *key[:2]) for key, group in grouped.items()]
        # After this many unknown samples, every window that the rollout opens holds one of them.
        starts: list[int] = []
        for node in nodes:
            starts.append(node.lo * (node.op in FUTURE) + max((starts[index] for index in node.operands), default=0))
        self._unknown = 1 + max((starts[part] for group in grouped.values() for part in group), default=0)

    def _predicates(self, roots: list[int]) -> list[int]:
        nodes = tuple(self.outline.nodes)
        return [nodes[index].left for index in reachable(nodes, roots) if nodes[index].op == Logic.PREDICATE]

    def _history(self, roots: list[int]) -> int:
        nodes, horizon = tuple(self.outline.nodes), self.outline.horizon
        lookback = sum(nodes[index].hi for index in reachable(nodes, roots) if nodes[index].op in PAST)
        return lookback + max(horizon[nodes[r].left] if nodes[r].op == Logic.ALWAYS else self._samples for r in roots)

    def _group(self, roots: list[int], uncertain: bool, repeated: bool) -> _Group:
        outline, program, predicates = self.outline, self.outline.program, self._predicates(roots)
        renumber = {predicate: column for column, predicate in enumerate(predicates)}
        nodes = tuple(n._replace(left=renumber.get(n.left, 0)) if n.op == Logic.PREDICATE else n for n in outline.nodes)
        margins = [self.config.mover_margin if self._uncertain[p] else self.config.margin for p in predicates]
        windows = [(nodes[r].lo, nodes[r].hi, outline.horizon[nodes[r].left]) if repeated else (0, 0, 0) for r in roots]
        return _Group(
            replace(program, nodes=nodes),
            np.array(predicates, np.int64),
            encode_predicates(program, predicates, *self._sources),
            np.array(margins, np.float32),
            np.full(len(predicates), UNDEFINED, np.float32),
            uncertain,
            repeated,
            tuple(nodes[root].left if repeated else root for root in roots),
            np.array(windows, np.int64),
            self._history(roots),
        )

    def scorer(self, live: Tracker, world: np.ndarray, wary: np.ndarray) -> Callable[[np.ndarray], Scores]:
        """The score of ego [B, H, ego signals, K] at this step, in the world [B, H, signals, S].

        `wary` [B] or [B, predicates] scales the margins.
        """
        config, history, world = self.config, live.predicates(), np.ascontiguousarray(world, np.float32)
        moments = [
            _Moment(history[:seen], row, min(world.shape[1], self._samples - seen))
            for row, seen in enumerate(live.seen().tolist())
        ]
        factors = np.empty((len(moments), len(self._strict)), np.float32)
        factors[:] = np.reshape(wary, (len(moments), -1))
        stakes = [
            [
                (group, group.margins * factor[group.predicates])
                for group in self._groups
                if self._at_stake(group, moment)
            ]
            for moment, factor in zip(moments, factors, strict=True)
        ]

        def score(ego: np.ndarray) -> Scores:
            ego, shape = np.ascontiguousarray(ego, np.float32), (len(ego), config.plans)
            progress, risk = np.zeros(shape), np.zeros(shape, np.float32)
            for row, moment in enumerate(moments):
                results = self._foresight(live, row, ego[row], world[row])
                _add_progress(results, live.progress, config.discount, progress[row])
                for group, margins in stakes[row]:
                    _add_tail(self._risk(group, moment, margins, ego[row], world[row]), config.tail, risk[row])
            return Scores(progress - config.caution * risk, risk == 0)

        return score

    def _at_stake(self, group: _Group, moment: _Moment) -> bool:
        """False if no plan can matter, as when a deadline is far: the worst rollout then ties with the best."""
        if moment.steps <= 0 or group.history <= self.config.horizon:
            return moment.steps > 0
        values, imagined = self._samples_around(group, moment, 2)
        imagined[:] = -np.inf, np.inf
        traces = self._traces(group, moment, values)
        return traces[..., 0].tobytes() != traces[..., 1].tobytes()

    def _risk(
        self, group: _Group, moment: _Moment, margins: np.ndarray, ego: np.ndarray, world: np.ndarray
    ) -> np.ndarray:
        """[S * K], or [K] for a group that does not depend on the movers."""
        seen, futures = len(moment.past), world.shape[2] if group.uncertain else 1
        values, imagined = self._samples_around(group, moment, futures * ego.shape[2])
        imagine_predicates(group.code, ego, world, margins, group.undefined, imagined)
        traces, start = self._traces(group, moment, values), max(seen - group.history, 0)
        return _shortfall(traces, group.windows, start, seen, moment.steps, self.config.risk_discount)

    def _samples_around(self, group: _Group, moment: _Moment, lanes: int) -> tuple[np.ndarray, np.ndarray]:
        """The group's predicates [T, predicates, lanes], and the part of them that is left for the rollout to fill."""
        seen = len(moment.past)
        known, ahead = min(seen, group.history), min(moment.steps + self._unknown, self._samples - seen)
        shape = (known + ahead, len(group.predicates), lanes // 2)
        values = borrow("imagined predicates", shape).view(np.float32)  # two lanes to each float64
        _surround(moment.past[seen - known :], moment.row, group.predicates, self._strict, moment.steps, values)
        return values, values[known : known + moment.steps]

    def _traces(self, group: _Group, moment: _Moment, values: np.ndarray) -> np.ndarray:
        """The robustness of the instances, [parts, T, lanes]."""
        times = min(len(moment.past), group.history) + moment.steps if group.repeated else 1
        return from_predicates(group.program, values, group.instances, times=times)
