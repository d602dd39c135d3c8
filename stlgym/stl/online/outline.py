"""The structure of a program as a stream sees it: what is needed at time 0 only, and how far each part looks."""

from collections.abc import Iterable

from stlgym.errors import SpecError
from stlgym.stl.program import FUTURE, NONE, PAST, UNBOUNDED, UNIVERSAL, Logic, Node, Program, intern, parts, reachable

MAX_WINDOW = 100_000  # steps that a monitor may have to look ahead or back, below the outer operator
FORESIGHT = 4096  # a stream's stated end is taken into account from this many steps before it
JUNCTIONS = (Logic.AND, Logic.OR)
CONSTANTS = (Logic.TRUE, Logic.FALSE)


class Outline:
    """A program's nodes, rewritten to equal ones that suit a stream of at most `samples` samples (None: endless).

    `anchored` nodes are those that a requirement reaches through and/or alone, and so needs at time 0 only.
    The operands of the anchored operators, and all below them, are `moving`: needed at every time.
    """

    def __init__(self, program: Program, samples: int | None) -> None:
        self.program, self.samples = program, samples
        self._table: dict[Node, int] = {}
        self.nodes: list[Node] = []
        self.horizon: list[int] = []  # steps until a node's value is final
        moved: dict[int, int] = {NONE: NONE}
        for index in reachable(program.nodes, [program.root, *program.requirements]):
            node = program.nodes[index]
            moved[index] = self._add(
                node._replace(left=moved[node.left], right=moved[node.right]) if node.operands else node
            )
        self.requirements = self._anchor([moved[index] for index in program.requirements])
        self.anchored = self._above_operators(self.requirements)
        self.moving = reachable(tuple(self.nodes), self._operands(self.anchored))
        self._check()

    def _add(self, node: Node) -> int:
        if self.samples is not None and node.hi >= self.samples:
            empty = Node(Logic.TRUE if node.op in UNIVERSAL else Logic.FALSE)
            node = empty if node.lo >= self.samples else node._replace(hi=UNBOUNDED)
        if (index := intern(self._table, node)) == len(self.nodes):
            self.nodes.append(node)
            horizon = max((self.horizon[operand] for operand in node.operands), default=0)
            horizon += node.hi if node.op in FUTURE else 0
            self.horizon.append(min(horizon, UNBOUNDED if self.samples is None else self.samples - 1))
        return index

    def _above_operators(self, roots: Iterable[int]) -> list[int]:
        found = set(roots)
        for index in range(max(found), -1, -1):
            if index in found and self.nodes[index].op in JUNCTIONS:
                found.update(self.nodes[index].operands)
        return sorted(found)

    def _operands(self, anchored: Iterable[int]) -> list[int]:
        return [
            operand for index in anchored if self.nodes[index].op in FUTURE for operand in self.nodes[index].operands
        ]

    def _anchor(self, roots: list[int]) -> list[int]:
        """The roots, with nothing but and, or and future operators at time 0."""
        moved: dict[int, int] = {}
        for index in self._above_operators(roots):
            node = self.nodes[index]
            if node.op in JUNCTIONS:
                node = node._replace(left=moved[node.left], right=moved[node.right])
            elif node.op not in FUTURE:
                node = Node(Logic.EVENTUALLY, index)
            elif self._is_endless(node, Logic.ALWAYS) and (self.samples or UNBOUNDED) > FORESIGHT:
                node = node._replace(
                    left=self._join(Logic.AND, map(self._look_back, parts(self.nodes, node.left, Logic.AND)))
                )
            moved[index] = self._add(node)
        return [moved[root] for root in roots]

    @staticmethod
    def _is_endless(node: Node, op: Logic) -> bool:
        return (node.op, node.lo, node.hi) == (op, 0, UNBOUNDED)

    def _join(self, op: Logic, operands: Iterable[int]) -> int:
        joined, *rest = operands
        for part in rest:
            joined = self._add(Node(op, joined, part))
        return joined

    def _look_back(self, body: int) -> int:
        """Under an endless always, `p -> eventually q` says that at the last sample no p is still waiting for a q."""
        options = parts(self.nodes, body, Logic.OR)
        waits = [part for part in options if self._is_endless(self.nodes[part], Logic.EVENTUALLY)]
        if not waits:
            return body
        answer = self._join(Logic.OR, [self.nodes[part].left for part in waits])
        settled = self._join(Logic.OR, [answer, *(part for part in options if part not in waits)])
        goes_on = self._add(Node(Logic.EVENTUALLY, self._add(Node(Logic.TRUE)), lo=1, hi=1))
        return self._add(Node(Logic.OR, goes_on, self._add(Node(Logic.TRIGGER, answer, settled, 0, UNBOUNDED))))

    def _check(self) -> None:
        def need(index: int) -> int:
            return max(self.horizon[index], self.lookback(index))

        if max(map(need, self.moving), default=0) <= MAX_WINDOW:
            return
        for name, root in zip(self.program.names, self.requirements, strict=True):
            worst = max(
                map(need, reachable(tuple(self.nodes), self._operands(self._above_operators([root])))), default=0
            )
            if worst == UNBOUNDED:
                raise SpecError(
                    f"requirement {name!r} has an unbounded future operator inside another, so it needs the "
                    "stream's length: pass steps=, or give the inner operator a bound"
                )
            if worst > MAX_WINDOW:
                raise SpecError(
                    f"requirement {name!r} has inner windows that span {worst:,} steps, and a monitor's limit is "
                    f"{MAX_WINDOW:,}: shorten them, pass a smaller steps=, or score the whole trace offline"
                )

    def lookback(self, index: int) -> int:
        """How many of its operands' older values a past operator reads. An unbounded one also carries its own."""
        node = self.nodes[index]
        return node.edge if node.op in PAST else 0

    def foresight(self) -> int:
        """How many of the samples to come must be known to exist, for a stated length to give the earliest verdicts."""
        nodes = [self.nodes[index] for index in self.moving]
        if self.samples is None or not any(node.lo > 0 or node.op in PAST or node.op in CONSTANTS for node in nodes):
            return 0  # every value in the future is unknown, wherever the end is
        return min(FORESIGHT, max(self.horizon[index] for index in self.requirements))


def sides(node: Node) -> tuple[int, int]:
    """A temporal operator's operands as (what holds on the way or NONE, what is looked for)."""
    return (NONE, node.left) if node.right == NONE else (node.left, node.right)
