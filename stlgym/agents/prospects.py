"""How good imagined rollouts are: the live obligations, continued through each of them.

value = discounted progress - caution * risk. Risk is how far robustness falls below a margin, summed over the
requirements and their instances, in the worst `tail` of the movers' futures. The past enters as what held and what
did not, so an old near miss caps nothing. Time beyond the rollout is unknown, and never the end.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stlgym.agents.planner import PlannerConfig, Scores
from stlgym.agents.signals import SignalSources
from stlgym.jit import kernel
from stlgym.stl.offline import from_predicates
from stlgym.stl.online.outline import Outline
from stlgym.stl.program import FUTURE, PAST, Arith, Logic, Node, Program, parts, reachable
from stlgym.stl.terms import encode_terms, run_terms
from stlgym.stl.tracker import ENDED, PROGRESS, Tracker


@kernel
def _imagine_predicates(
    code: tuple, ego_rows: np.ndarray, ego: np.ndarray, world: np.ndarray, margins: np.ndarray, out: np.ndarray
) -> None:
    """ego [H, ego signals, K] and world [H, signals, S] -> out [H, predicates, S * K], less the margins."""
    plans, (instructions, constants, outputs, size) = ego.shape[2], code
    rows = np.empty((size, plans), np.float32)
    for step in range(len(out)):
        for future in range(out.shape[2] // plans):
            for row in range(world.shape[1]):
                rows[row] = world[step, row, future]
            for column, row in enumerate(ego_rows):
                for plan in range(plans):
                    rows[row, plan] = ego[step, column, plan]
            run_terms(instructions, constants, rows.reshape(-1), plans, plans)
            for predicate, row in enumerate(outputs):
                source, target, margin = rows[row], out[step, predicate, future * plans :], margins[predicate]
                for plan in range(plans):
                    target[plan] = source[plan] - margin if source[plan] == source[plan] else -1.0  # NaN is unsafe


@kernel
def _add_shortfall(robustness: np.ndarray, weights: np.ndarray, risk: np.ndarray) -> None:
    """robustness [instances, lanes]. An instance at -inf is lost whatever the plan, so it is left out."""
    for instance, weight in enumerate(weights):
        values = robustness[instance]
        for lane in range(len(risk)):
            risk[lane] -= weight * values[lane] if -np.inf < values[lane] < 0 else np.float32(0)


class _Group(NamedTuple):
    """Parts of requirements that are scored together."""

    program: Program
    predicates: list[int]  # those that they use, which `program` numbers from 0
    code: tuple
    margins: np.ndarray
    futures: int
    instances: list[Node]  # outer alwayses, whose instances count one by one
    wholes: tuple[int, ...]  # or else other parts
    history: int  # the past samples that can matter


class Prospects:
    def __init__(self, outline: Outline, sources: SignalSources, config: PlannerConfig) -> None:
        self.outline, self.sources, self.config = outline, sources, config
        program, nodes = outline.program, tuple(outline.nodes)
        self._strict = np.array([predicate.strict for predicate in program.predicates], bool)
        movers = {
            index
            for index, term in enumerate(program.terms)
            if term.op == Arith.SIGNAL and term.left in sources.of_movers
        }
        self._uncertain = [not movers.isdisjoint(reachable(program.terms, [p.term])) for p in program.predicates]
        grouped: dict[tuple[bool, bool], list[int]] = {}
        for part in dict.fromkeys(part for root in outline.requirements for part in parts(nodes, root, Logic.AND)):
            uncertain = any(self._uncertain[predicate] for predicate in self._predicates([part]))
            grouped.setdefault((uncertain, nodes[part].op == Logic.ALWAYS), []).append(part)
        self._groups = [self._group(group, config.futures if key[0] else 1) for key, group in grouped.items()]
        # After this many unknown samples, every window that the rollout opens holds one of them.
        starts: list[int] = []
        for node in nodes:
            starts.append(node.lo * (node.op in FUTURE) + max((starts[index] for index in node.operands), default=0))
        self._unknown = 1 + max(
            (starts[p] for group in grouped.values() for p in group if self._predicates([p])), default=0
        )

    def _predicates(self, roots: list[int]) -> list[int]:
        nodes = tuple(self.outline.nodes)
        return [nodes[index].left for index in reachable(nodes, roots) if nodes[index].op == Logic.PREDICATE]

    def _group(self, roots: list[int], futures: int) -> _Group:
        outline, program, predicates = self.outline, self.outline.program, self._predicates(roots)
        renumber = {predicate: column for column, predicate in enumerate(predicates)}
        nodes = tuple(n._replace(left=renumber.get(n.left, 0)) if n.op == Logic.PREDICATE else n for n in outline.nodes)
        code = encode_terms(program.terms, [program.predicates[p].term for p in predicates], len(program.signals))
        margins = [self.config.mover_margin if self._uncertain[p] else self.config.margin for p in predicates]
        always = [nodes[part] for part in roots if nodes[part].op == Logic.ALWAYS]
        lookback = sum(nodes[index].hi for index in reachable(nodes, roots) if nodes[index].op in PAST)
        return _Group(
            replace(program, nodes=nodes),
            predicates,
            (code.code.ravel(), code.constants, code.outputs, code.rows),
            np.array(margins, np.float32),
            futures,
            always,
            () if always else tuple(roots),
            lookback + max((outline.horizon[node.left] for node in always), default=outline.samples or 0),
        )

    def score(self, live: Tracker, lookout: Tracker, ego: np.ndarray, world: np.ndarray, wary: np.ndarray) -> Scores:
        """ego [B, H, ego signals, K]; world [B, H, signals, S]; `wary` [B] scales the margins."""
        config, (batch, horizon, _, plans) = self.config, ego.shape
        results = self.sources.foresee(live, lookout, ego, world)
        running = np.cumsum(results[:, ENDED], axis=0) <= results[:, ENDED]
        progress = (config.discount ** np.arange(horizon) @ (results[:, PROGRESS] * running)).reshape(batch, plans)
        history, risk = live.predicates(), np.zeros((batch, plans), np.float32)
        for row, seen in enumerate(live.seen()):
            past = history[:seen, :, row]
            held = np.where((past > 0) | ((past == 0) & ~self._strict), np.inf, -np.inf)
            for group in self._groups:
                risks = np.sort(self._risk(group, held, ego[row], world[row], wary[row]).reshape(-1, plans), axis=0)
                risk[row] += risks[-max(1, round(config.tail * len(risks))) :].mean(0)
        return Scores(progress - config.caution * risk, risk == 0)

    def _risk(self, group: _Group, held: np.ndarray, ego: np.ndarray, world: np.ndarray, wary: float) -> np.ndarray:
        """[S * K] for one episode, whose predicates so far are `held` [seen, predicates]."""
        seen, risk = len(held), np.zeros(group.futures * ego.shape[-1], np.float32)
        left = (self.outline.samples or 0) - seen
        start, steps = max(seen - group.history, 0), min(len(ego), left)
        if steps <= 0 or not group.predicates:
            return risk
        known = seen - start
        values = np.empty((known + min(steps + self._unknown, left), len(group.predicates), len(risk)), np.float32)
        values[:known], values[known + steps :] = held[start:, group.predicates, None], np.inf
        imagined = values[known : known + steps]
        _imagine_predicates(group.code, self.sources.of_ego, ego, world, group.margins * np.float32(wary), imagined)
        if group.wholes:
            wholes = from_predicates(group.program, values, group.wholes, times=1)[:, 0]
            _add_shortfall(wholes, np.ones(len(wholes), np.float32), risk)
            return risk
        traces = from_predicates(group.program, values, tuple(n.left for n in group.instances), times=known + steps)
        times = np.arange(start, seen + steps)
        for node, trace in zip(group.instances, traces, strict=True):
            due = np.clip(times + self.outline.horizon[node.left] - seen, 0, steps)  # steps until it is decided
            weights = self.config.risk_discount**due * (times >= node.lo) * (times <= node.hi)
            _add_shortfall(trace, weights.astype(np.float32), risk)
        return risk
