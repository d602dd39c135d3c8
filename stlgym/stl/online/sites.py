"""The walk from a requirement down to the undecided instances of its subformulas that still matter."""

from typing import NamedTuple

from stlgym.errors import SpecError
from stlgym.stl.online.circuit import ONES, Wire
from stlgym.stl.online.masks import BACK, Mask, recent
from stlgym.stl.online.outline import CONSTANTS, JUNCTIONS, sides
from stlgym.stl.online.verdicts import Verdicts
from stlgym.stl.program import FUTURE, NONE, PAST, UNIVERSAL, Logic, Node, parts

MAX_SITES = 4096


class Site(NamedTuple):
    """A node at one place in the formula's tree, and its open instances there.

    Those are a mask for a moving node. An anchored one has one instance, so a wire says whether it is open.
    """

    index: int  # type: ignore[assignment]
    node: Node
    open: Mask | Wire


class Sites:
    def __init__(self, verdicts: Verdicts) -> None:
        self.verdicts, self.outline, self.circuit = verdicts, verdicts.outline, verdicts.circuit
        self._waits: list[bool] = []
        for node in self.outline.nodes:
            self._waits.append(node.op in FUTURE or any(self._waits[operand] for operand in node.operands))
        self._check_size()

    def _check_size(self) -> None:
        """A walk visits a shared node once for each path to it, and a chain of names can double those at each link."""
        sizes: list[int] = []
        for index, waits in enumerate(self._waits):
            node = self._unmarked(index)
            below = sum(sizes[operand] for operand in node.operands) if node.op not in PAST else 0
            sizes.append(min(1 + below, MAX_SITES + 1) if waits else 0)
        if sum(sizes[root] for root in self.outline.requirements) > MAX_SITES:
            raise SpecError(
                f"the spec is too large for an environment: with its names written out, it has over {MAX_SITES:,} "
                "operators that wait for the future; shorten it, or score recorded episodes against it offline"
            )

    def waits(self, site: Site) -> bool:
        """Whether a future operator lies at or below the site. Anything else is decided at once."""
        return self._waits[site.index]

    def conjuncts(self, requirement: int) -> list[Site]:
        """A requirement's parts. An outer always stays open after a violation: its later instances still count."""
        sites = [self.at(index, ONES) for index in parts(self.outline.nodes, requirement, Logic.AND)]
        return [part._replace(open=ONES) if part.node.op == Logic.ALWAYS else part for part in sites]

    def at(self, index: int, asked: Mask | Wire) -> Site:
        """The site of a node whose values at the `asked` times matter."""
        node, operator = self.outline.nodes[index], self._unmarked(index)
        if isinstance(asked, Mask):
            certain, possible = self.verdicts.truth[index]
            undecided = recent(self.circuit, self.verdicts.top(index), possible.__getitem__) & ~certain
            return Site(index, operator, undecided & asked)
        verdict = self.verdicts.verdict[index]
        return Site(index, node, self.circuit.both(asked, self.circuit.both(verdict.possible, verdict.certain ^ 1)))

    def _unmarked(self, index: int) -> Node:
        """The operator that `ends="episode"` paired with a test for the end, or else the node itself."""
        node = self.outline.nodes[index]
        if node.op not in JUNCTIONS:
            return node
        nodes, strict = self.outline.nodes, node.op == Logic.AND
        operator, marker = nodes[node.left], nodes[node.right]
        if operator.op not in FUTURE or (operator.op in UNIVERSAL) != strict:
            return node
        end_test = Logic.EVENTUALLY if strict else Logic.ALWAYS
        if operator.right != NONE:  # an until's test comes with its left side having held so far
            so_far = Node(end_test, operator.left, hi=operator.hi)
            if marker.op != (Logic.OR if strict else Logic.AND) or nodes[marker.left] != so_far:
                return node
            marker = nodes[marker.right]
        paired = (marker.op, marker.lo, marker.hi) == (end_test, operator.hi, operator.hi) and self.is_marker(marker)
        return operator if paired else node

    def is_marker(self, node: Node) -> bool:
        """Whether a node only asks how long the stream lasts."""
        return node.op in (Logic.ALWAYS, Logic.EVENTUALLY) and self.outline.nodes[node.left].op in CONSTANTS

    def parts(self, site: Site) -> list[Site]:
        """The operands of a run of `and`s or of `or`s."""
        found, seen, stack = [], set(), [site]
        while stack:
            if (part := stack.pop()).index not in seen:
                seen.add(part.index)
                if part.node.op == site.node.op:
                    stack += [self.at(operand, part.open) for operand in part.node.operands[::-1]]
                else:
                    found.append(part)
        return found

    def target(self, site: Site) -> Site:
        """The operand that a future operator looks for, or at, in its window."""
        return self._below(site, sides(site.node)[1], site.node.lo)

    def way(self, site: Site) -> Site:
        """The left operand of an until."""
        return self._below(site, site.node.left, 0)

    def _below(self, site: Site, operand: int, lo: int) -> Site:
        if isinstance(site.open, Mask):
            return self.at(operand, site.open.until(None, lo, site.node.hi, BACK))
        top, is_open = self.verdicts.top(operand), site.open
        return self.at(
            operand, recent(self.circuit, top, lambda _: is_open) & self.verdicts.window(lo, site.node.hi, top)
        )

    def is_open(self, site: Site) -> Wire:
        return site.open.any() if isinstance(site.open, Mask) else site.open

    def holds(self, part: Site, among: Mask | Wire, surely: bool = True) -> Mask | Wire:
        """Those of some instances at which a node certainly, or possibly, holds."""
        if isinstance(among, Mask):
            return among & self.verdicts.truth[part.index][not surely]
        return self.circuit.both(among, self.verdicts.verdict[part.index][not surely])

    def span(self, site: Site) -> int:
        """The most steps that an instance stays open."""
        return self.outline.horizon[site.index]
