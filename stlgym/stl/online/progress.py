"""Progress towards a spec, derived from its structure alone.

A goal is an eventually, an until, or a choice among them. Its work is

    W = stages left - closeness / 2 - share of the dwell done / 2.

One open goal has the focus: one that is due soon, else an until, else the earliest deadline; but last of all one
whose target an open until forbids. A step earns W before minus W after for the goal that had the focus before it, so a
change of focus earns nothing.
"""

from collections.abc import Iterator
from enum import Enum, auto
from functools import reduce
from typing import NamedTuple

from stlgym.stl.online.masks import Mask
from stlgym.stl.online.outline import JUNCTIONS
from stlgym.stl.online.sheet import Sheet, Source, Value
from stlgym.stl.online.sites import Site, Sites
from stlgym.stl.program import UNBOUNDED, Logic

SOON = 60  # steps before its deadline from which a goal comes first
NEVER = 10**9  # steps until a goal with no deadline is due; small enough that ranks are exact in a float
LOST = 1000  # stages added to an alternative that has failed
SEEKING = (Logic.EVENTUALLY, Logic.UNTIL)


class Kind(Enum):
    ONCE = auto()
    RECURRENCE = auto()  # under an always
    RESPONSE = auto()  # under an always and a premise


class Work(NamedTuple):
    total: int  # the stages of a fresh attempt
    stages: Value
    close: Value  # in [0, 1], like the next
    dwelt: Value

    def left(self, dwell_weight: Value | float = 1) -> Value:
        return self.stages - (self.close + self.dwelt * dwell_weight) * 0.5


class Goal(NamedTuple):
    rank: Value  # a whole number; the lowest has the focus
    open: Value
    earned: Value  # by this step, if it had the focus
    close: Value  # to its present target
    forbidden: Value | None  # for an until, the closeness to what it forbids while it is open


class Progress:
    """`gain` is what a step earns, and `stages` the most that a spec's goals are worth.

    `finished` flags that the spec has goals to meet just once, and that none of them is open any more.
    `features` names the flags that tell a policy what progress is paid for now: the focus, and the stages passed.

    `reach` is the gap at which closeness is 0. With None, closeness is 1 / (1 + gap).
    """

    def __init__(self, sites: Sites, sheet: Sheet, reach: float | None) -> None:
        self.sites, self.sheet, self.outline, self.reach = sites, sheet, sites.outline, reach
        self._margins = self._immediate_margins()
        self.stages, self.gain = 0, sheet.constant(0)
        self.features: dict[Value, str] = {}
        conjuncts = {site.index: site for root in self.outline.requirements for site in sites.conjuncts(root)}
        found = [pair for site in conjuncts.values() for pair in self._find(site, Kind.ONCE)]
        goals = [self._goal(*pair) for pair in found]
        single = [goal.open for goal, (_, kind) in zip(goals, found, strict=True) if kind == Kind.ONCE]
        self.finished = 1 - reduce(Value.max, single) if single else sheet.constant(0)
        ranks = [goal.rank + (self._blocked(goal, goals) + (1 - goal.open) * 2) * (4 * NEVER) for goal in goals]
        keys = [rank * len(goals) + order for order, rank in enumerate(ranks)]
        first = reduce(Value.min, keys) if keys else sheet.constant(0)
        for number, (goal, key) in enumerate(zip(goals, keys, strict=True), 1):
            focus = (first - key + 1).max(0) * goal.open if len(goals) > 1 else goal.open
            self.gain += sheet.previous(focus) * goal.earned
            self.features.setdefault(focus, f"goal {number} has the focus")

    def _blocked(self, goal: Goal, goals: list[Goal]) -> Value:
        """Flags a target that is exactly as close as what another goal forbids, and so is that very thing."""
        blocked = self.sheet.constant(0)
        for other in goals:
            if other is not goal and other.forbidden is not None:
                difference = (goal.close - other.forbidden).max(other.forbidden - goal.close)
                blocked = blocked.max(other.open * (1 - difference * 1e300).max(0))
        return blocked

    def _immediate_margins(self) -> dict[int, Value]:
        """The robustness, now, of each node that is made of predicates alone."""
        margins: dict[int, Value] = {}
        for index, node in enumerate(self.outline.nodes):
            if node.op == Logic.PREDICATE:
                margins[index] = self.sheet.read(Source.PREDICATE, node.left)
            elif node.op in JUNCTIONS and (known := [margins[i] for i in node.operands if i in margins]):
                margins[index] = reduce(Value.min if node.op == Logic.AND else Value.max, known)
        return margins

    def _find(self, site: Site, kind: Kind) -> Iterator[tuple[Site, Kind]]:
        node = site.node
        if self.sites.is_marker(node) or not self.sites.waits(site):
            return
        if node.op in SEEKING or self._is_appointment(site):
            yield site, kind
        elif node.op == Logic.ALWAYS:
            yield from self._find(self.sites.target(site), Kind.RECURRENCE if kind == Kind.ONCE else kind)
        elif node.op in JUNCTIONS:
            parts = self.sites.parts(site)
            if node.op == Logic.OR and kind != Kind.ONCE and not all(map(self.sites.waits, parts)):
                kind = Kind.RESPONSE
            found = [goals for part in parts if (goals := list(self._find(part, kind)))]
            if node.op == Logic.OR and len(found) > 1:
                yield site, kind
            else:
                yield from (goal for goals in found for goal in goals)

    def _is_appointment(self, site: Site) -> bool:
        """`always[a, b] p` with a > 0 asks to get there by a."""
        node = site.node
        return (
            node.op == Logic.ALWAYS and node.lo > 0 and node.left in self._margins and not isinstance(site.open, Mask)
        )

    def _goal(self, site: Site, kind: Kind) -> Goal:
        sheet, work, samples = self.sheet, self._work(site), self.outline.samples
        self.stages += work.total
        window = min(self._deadline(site), samples or NEVER)
        if isinstance(site.open, Mask):
            oldest = sheet.number(site.open.oldest())
            is_open, age = oldest.min(1), (oldest - 1).max(0)
            met = sheet.flag((site.open.before() & self.sites.verdicts.truth[site.index].certain).any())
        else:
            verdict = self.sites.verdicts.verdict[site.index]
            is_open = sheet.flag(self.sites.circuit.both(site.open, verdict.certain ^ 1))
            age, met = sheet.time, sheet.flag(verdict.certain)
        due = (window - age).max(0)
        rank = due + (due - SOON).max(0).min(1) * (NEVER * (1 if site.node.op == Logic.UNTIL else 2))

        # The last half of the work is earned in full once; by the share of its window used if the goal recurs, so
        # that sitting on a target earns nothing; and for a response, as the return of a deposit paid when it opens.
        share = {Kind.ONCE: sheet.constant(1), Kind.RECURRENCE: ((age + 1) / max(window, 1)).min(1)}.get(
            kind, sheet.constant(0)
        )
        share_before = share if kind != Kind.RECURRENCE else sheet.previous(share)
        before = sheet.previous(work.left(share))
        after = met.pick((1 - share_before) * 0.5, is_open.pick(work.left(share_before), before))
        weight = 1 if kind == Kind.ONCE or samples is None else window / samples  # about 1 for a whole episode
        if kind == Kind.RESPONSE:
            deposit = is_open * (1 - sheet.ended) * sheet.time.min(1) * (weight * 0.5)
            self.gain += sheet.previous(deposit) - deposit
        way = self._margins.get(site.node.left) if site.node.op == Logic.UNTIL else None
        return Goal(rank, is_open, (before - after) * weight, work.close, way and self._near(0 - way))

    def _deadline(self, site: Site) -> int:
        if site.node.op in JUNCTIONS:
            parts = [self._deadline(part) for part in self.sites.parts(site) if self._seeks(part)]
            return (min if site.node.op == Logic.AND else max)(parts, default=UNBOUNDED)
        return site.node.lo if site.node.op == Logic.ALWAYS else site.node.hi

    def _seeks(self, site: Site) -> bool:
        """Whether a site is a later stage, rather than something to bring about now."""
        if site.node.op in JUNCTIONS and self.sites.waits(site):
            return any(map(self._seeks, self.sites.parts(site)))
        return site.node.op in SEEKING and not self.sites.is_marker(site.node)

    def _work(self, site: Site) -> Work:
        if site.node.op in SEEKING:
            return self._work(self.sites.target(site))
        if site.node.op == Logic.OR and self.sites.waits(site):
            return self._choice(site)
        return self._stage(site, self.sites.parts(site) if site.node.op == Logic.AND else [site])

    def _choice(self, site: Site) -> Work:
        """The alternative with the least work left."""
        sheet, options = self.sheet, []
        for part in self.sites.parts(site):
            work = self._work(part)
            if self._seeks(part):
                failed = self.sites.circuit.both(self.sites.is_open(site), self.sites.is_open(part) ^ 1)
                work = work._replace(stages=work.stages + sheet.flag(failed) * LOST)
            options.append(work)
        stages = reduce(Value.min, (work.stages for work in options))
        return self._furthest(
            min(w.total for w in options), stages, [((stages - w.stages + 1).max(0), w) for w in options]
        )

    def _furthest(self, total: int, stages: Value, options: list[tuple[Value, Work]]) -> Work:
        """Of several things that could be done next (those flagged), only the one that is furthest along counts."""
        close = reduce(Value.max, (counts * work.close for counts, work in options))
        return Work(total, stages, close, reduce(Value.max, (counts * work.dwelt for counts, work in options)))

    def _stage(self, site: Site, parts: list[Site]) -> Work:
        """A conjunction: what must hold now, or for a while from now, is one stage, and the rest come after it."""
        sheet, later = self.sheet, [part for part in parts if self._seeks(part)]
        gate = [part for part in parts if not self._seeks(part) and not self.sites.is_marker(part.node)]
        passed = site.open
        for part in gate:
            passed = self.sites.holds(part, passed, surely=part.node.hi != UNBOUNDED)
        options = []
        for part in later:
            done = self.sites.is_open(part._replace(open=self.sites.holds(part, passed)))
            options.append((sheet.flag(done ^ 1), self._work(self.sites.at(part.index, passed))))
        total = bool(gate) + sum(work.total for _, work in options)
        stages, zero = sheet.total(counts * work.stages for counts, work in options), sheet.constant(0)
        rest = self._furthest(total, stages, options) if later else Work(total, zero, zero, zero)
        if not gate:
            return rest
        first = Work(total, sheet.constant(total), self._closeness(gate), self._dwelt(gate))
        if self._is_appointment(site):
            return first
        through = sheet.flag(self.sites.is_open(site._replace(open=passed)))
        if later:
            self.features.setdefault(through, f"a stage is passed, with {total - 1} after it")
        return Work(total, *(through.pick(then, now) for then, now in zip(rest[1:], first[1:], strict=True)))

    def _closeness(self, gate: list[Site]) -> Value:
        targets = (part.node.left if part.node.op == Logic.ALWAYS else part.index for part in gate)
        margins = [self._margins[index] for index in targets if index in self._margins]
        return self._near(reduce(Value.min, margins)) if margins else self.sheet.constant(0)

    def _near(self, margin: Value) -> Value:
        margin = margin.min(0)
        return self.sheet.constant(1) / (1 - margin) if self.reach is None else (margin / self.reach + 1).max(0)

    def _dwelt(self, gate: list[Site]) -> Value:
        shares = [
            self.sheet.number(part.open.oldest()) / (part.node.hi + 1)
            for part in gate
            if part.node.op == Logic.ALWAYS and part.node.hi != UNBOUNDED and isinstance(part.open, Mask)
        ]
        return reduce(Value.max, shares).min(1) if shares else self.sheet.constant(0)
