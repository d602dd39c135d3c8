"""The obligation state: numbers in [0, 1] such that equal ones give equal verdicts on equal futures.

The masks of open instances would do, but are long. Where instances combine in one way only and grow steadily easier
or harder with age, the oldest and the newest say all that matters, and their ages replace the mask.
"""

from enum import Enum, auto

from stlgym.stl.online.masks import AHEAD, Mask, recent
from stlgym.stl.online.outline import JUNCTIONS
from stlgym.stl.online.sheet import Sheet, Value
from stlgym.stl.online.sites import Site, Sites
from stlgym.stl.program import FUTURE, NONE, PAST, UNBOUNDED, UNIVERSAL, Logic, reachable

MAX_MASK = 256  # the longest mask that is shown bit by bit


class Need(Enum):
    """Which of a site's open instances must hold."""

    ONE = auto()  # there is only one
    ALL = auto()
    ANY = auto()
    MIXED = auto()


class Obligations:
    """`features` maps each value to its name. `incomplete` maps a requirement to why its features may not suffice."""

    def __init__(self, sites: Sites, sheet: Sheet) -> None:
        self.sites, self.sheet, self.outline = sites, sheet, sites.outline
        self.features: dict[Value, str] = {}
        self.incomplete: dict[str, str] = {}

    def add(self, name: str, requirement: int, broken: Value) -> None:
        self._name = name
        self._show(broken, "broken")
        stack = [(site, Need.ONE) for site in self.sites.conjuncts(requirement)[::-1]]
        while stack:
            site, need = stack.pop()
            if site.node.op in JUNCTIONS:
                stack += self._junction(site, need)[::-1]
            elif site.node.op in FUTURE:
                stack += self._future(site, need)[::-1]
        moving = set(self.outline.moving)
        for index in reachable(tuple(self.outline.nodes), [requirement]):
            if self.outline.nodes[index].op in PAST and index in moving:
                self._past(index)

    def _show(self, value: Value, what: str) -> None:
        if value not in (self.sheet.constant(0), self.sheet.constant(1)):
            self.features.setdefault(value, f"{self._name}: {what}")

    def _show_mask(self, mask: Mask, bits: int, what: str) -> None:
        if bits > MAX_MASK:
            self.incomplete[self._name] = f"it needs a mask of {bits} steps, and the limit is {MAX_MASK}"
        for age in range(bits if bits <= MAX_MASK else 0):
            self._show(self.sheet.number(mask.bit(age)), f"{what} at age {age}")

    def _junction(self, site: Site, need: Need) -> list[tuple[Site, Need]]:
        parts = [part for part in self.sites.parts(site) if self.sites.waits(part)]
        across = Need.ANY if site.node.op == Logic.AND else Need.ALL
        if need == across and len(parts) > 1 and not all(self._oldest_rules(part, need) for part in parts):
            need = Need.MIXED
        return [(part, need) for part in parts]

    def _oldest_rules(self, site: Site, need: Need) -> bool:
        """Whether the oldest open instance is the easiest (for ANY) or the hardest (for ALL), whatever happened."""
        node = site.node
        if node.op not in FUTURE or node.lo > 0:
            return False
        if node.hi == UNBOUNDED and node.op == (Logic.EVENTUALLY if need == Need.ANY else Logic.ALWAYS):
            return True
        shrinks = node.op == (Logic.ALWAYS if need == Need.ANY else Logic.EVENTUALLY)
        return (shrinks or node.hi == UNBOUNDED) and not self._nested(site)

    def _nested(self, site: Site) -> list[Site]:
        operands = [self.sites.way(site)] * (site.node.right != NONE) + [self.sites.target(site)]
        return [operand for operand in operands if self.sites.waits(operand)]

    def _future(self, site: Site, need: Need) -> list[tuple[Site, Need]]:
        node, nested, sheet = site.node, self._nested(site), self.sheet
        own = Need.ALL if node.op in UNIVERSAL else Need.ANY
        label = node.op.name.lower() + (
            "" if (node.lo, node.hi) == (0, UNBOUNDED) else f"[{node.lo}, {'inf' if node.hi == UNBOUNDED else node.hi}]"
        )
        if nested and node.right != NONE:
            self.incomplete[self._name] = "it has a future operator inside an until"
        if not isinstance(site.open, Mask):
            if not self.sites.is_marker(node):
                self._show(sheet.flag(site.open), f"{label} is open")
            if edge := node.edge:
                self._show(sheet.time.min(edge) / edge, f"share of {edge} steps gone")
        else:
            oldest, span = sheet.number(site.open.oldest()), max(self.sites.span(site), 1)
            self._show(oldest.min(1), f"{label} is open")
            self._show(oldest / (span + 1), f"{label}, oldest age")
            self._show(sheet.number(site.open.newest()) / (span + 1), f"{label}, newest age")
            ordered = node.lo == 0 and (not nested or need == own or node.hi == UNBOUNDED)
            if need == Need.MIXED or not (ordered or need == Need.ONE):
                self._show_mask(site.open, span, f"{label} is open")
        flat = need == Need.ONE or (need == own and node.lo == 0)
        return [(operand, own if flat and node.right == NONE else Need.MIXED) for operand in nested]

    def _past(self, index: int) -> None:
        """What a past operator remembers: the times of the witnesses that it may still use."""
        node, verdicts = self.outline.nodes[index], self.sites.verdicts
        label, reach = node.op.name.lower(), self.outline.lookback(index)
        if self.outline.horizon[index] > 0:
            self.incomplete[self._name] = "it has a future operator inside a past one"
        through, target = verdicts.operands(node, reach // 64)
        witnesses = recent(self.sites.circuit, reach // 64, target.certain.__getitem__) & verdicts.started
        if through is not None:
            failures = recent(self.sites.circuit, reach // 64, (~through.certain).__getitem__)
            witnesses &= ~failures.chain(None, AHEAD).look(AHEAD)
        if node.hi == UNBOUNDED:
            self._show(self.sheet.number(verdicts.truth[index].certain.bit(0)), f"{label} holds")
        if node.lo > 0:
            self._show_mask(witnesses, reach, f"{label} has a witness")
        elif reach:
            newest = self.sheet.number(witnesses.newest())
            age = newest.min(1).pick(newest - 1, self.sheet.constant(reach))
            self._show(age.min(reach) / reach, f"{label}, time since its witness")
