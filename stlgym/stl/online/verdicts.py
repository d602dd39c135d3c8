"""Three-valued evaluation as a circuit: for each subformula, the times at which it certainly and possibly holds."""

from functools import reduce
from typing import NamedTuple

from stlgym.stl.online.circuit import ONES, ZERO, Circuit, Wire
from stlgym.stl.online.interpreter import ANY, DIGIT
from stlgym.stl.online.masks import AHEAD, BACK, Mask, recent
from stlgym.stl.online.outline import CONSTANTS, JUNCTIONS, Outline, sides
from stlgym.stl.program import NONE, PAST, UNBOUNDED, UNIVERSAL, Logic, Node


class Truth(NamedTuple):
    """A moving node at every time. A future time counts as if the stream gets that far."""

    certain: Mask
    possible: Mask

    def negated(self) -> "Truth":
        return Truth(~self.possible, ~self.certain)


class Verdict(NamedTuple):
    """An anchored node at time 0. Each wire is all ones or zero."""

    certain: Wire
    possible: Wire


class Verdicts:
    """With `stated`, the stream has exactly `outline.samples` samples. Otherwise it may end after any."""

    def __init__(self, outline: Outline, stated: bool) -> None:
        self.outline = outline
        self.circuit = Circuit(len(outline.program.predicates))
        self.started = self.from_time(0)
        self._must_exist, self._may_exist = self._existence(stated)
        self.truth: dict[int, Truth] = {}
        self.verdict: dict[int, Verdict] = {}
        for index in outline.moving:
            self.truth[index] = self._moving(outline.nodes[index], self.top(index))
        for index in outline.anchored:
            node = outline.nodes[index]
            self.verdict[index] = self._junction(node) if node.op in JUNCTIONS else self._operator(node)
        parts = [self.verdict[index] for index in outline.requirements]
        self.overall = Verdict(*(reduce(self.circuit.both, side) for side in zip(*parts, strict=True)))

    def top(self, index: int) -> int:
        """The oldest word in which a node's value can still change."""
        return self.outline.horizon[index] // 64

    def from_time(self, time: int, floor: int = -1) -> Mask:
        def word(k: int) -> Wire:
            return self.circuit.from_time(time, k)

        return Mask(self.circuit, floor, 0, word, word)

    def _existence(self, stated: bool) -> tuple[Mask, Mask]:
        circuit, samples = self.circuit, self.outline.samples
        floor = -1 + (-self.outline.foresight() // 64 if stated else 0)

        def may(k: int) -> Wire:
            if k >= 0 or not stated or samples is None:
                return ONES if k >= 0 else circuit.more
            inside = circuit.from_time(samples, k) ^ 1
            return circuit.gate(ANY, b=inside) if k == floor else inside

        return Mask(circuit, floor, 0, lambda k: ZERO if k == floor else may(k)), Mask(circuit, floor, 0, may)

    def operands(self, node: Node, top: int) -> tuple[Truth | None, Truth]:
        """A temporal operator's operands, negated for a universal one, so that each reads as an until or a since."""

        def operand(index: int) -> Truth:
            truth = Truth(*(mask.up_to(top) for mask in self.truth[index]))
            return truth.negated() if node.op in UNIVERSAL else truth

        through, target = sides(node)
        return None if through == NONE else operand(through), operand(target)

    def _moving(self, node: Node, top: int) -> Truth:
        circuit = self.circuit
        if node.op == Logic.PREDICATE:
            seen = circuit.history(circuit.predicates[node.left])
            certain, possible = (Mask(circuit, -1, 0, [seen, unknown].__getitem__) for unknown in (ZERO, ONES))
        elif node.op in CONSTANTS:
            certain = possible = Mask(circuit, -1, 0, lambda _: ONES if node.op == Logic.TRUE else ZERO)
        elif node.op in JUNCTIONS:
            join = Mask.__and__ if node.op == Logic.AND else Mask.__or__
            certain, possible = (join(self.truth[node.left][s].up_to(top), self.truth[node.right][s]) for s in (0, 1))
        else:
            found = self._window(node, *self.operands(node, top))
            certain, possible = found.negated() if node.op in UNIVERSAL else found
        # Past the horizon both masks agree, so one record of old values serves.
        certain = Mask(circuit, certain.floor, top, certain.__getitem__)
        return Truth(certain, Mask(circuit, possible.floor, top, possible.__getitem__, certain.__getitem__))

    def _window(self, node: Node, through: Truth | None, target: Truth) -> Truth:
        past = node.op in PAST
        exists = (self.started, self.started) if past else (self._must_exist, self._may_exist)
        certain, possible = (
            (target[side] & exists[side]).until(through and through[side], node.lo, node.hi, BACK if past else AHEAD)
            for side in (0, 1)
        )
        if node.lo == 0 and not past:  # at a future time that is reached, that time itself exists
            certain |= target.certain & ~self._must_exist
        return Truth(certain, possible)

    def _junction(self, node: Node) -> Verdict:
        join = self.circuit.both if node.op == Logic.AND else self.circuit.either
        return Verdict(*map(join, self.verdict[node.left], self.verdict[node.right]))

    def window(self, lo: int, hi: int, top: int, floor: int = -1) -> Mask:
        """The times lo to hi. Word `floor` stands for all later times, so it is not cut at lo."""

        def word(k: int) -> Wire:
            until_hi = ONES if hi == UNBOUNDED else self.circuit.from_time(hi + 1, k) ^ 1
            if k == floor:
                return self.circuit.gate(ANY, b=until_hi)
            return self.circuit.both(self.circuit.from_time(lo, k), until_hi)

        return Mask(self.circuit, floor, top, word)

    def _operator(self, node: Node) -> Verdict:
        """An anchored operator keeps no mask of its own: two flags sum up the times that have left the words."""
        circuit, top = self.circuit, max(map(self.top, node.operands))
        through, target = self.operands(node, top)
        floor = min(mask.floor for mask in (*target, *(through or ()), self._may_exist)) - (through is not None)
        window = self.window(node.lo, node.hi, top, floor)
        found, blocked = circuit.register(), ZERO if through is None else circuit.register()
        flags = []
        for side, exists in enumerate((self._must_exist, self._may_exist)):
            witnesses, way = target[side] & exists & window, through and through[side] | ~self.started
            if way is None:
                rest = circuit.gate(ANY, b=reduce(circuit.either, map(witnesses.__getitem__, range(floor, top + 1))))
            else:
                rest = circuit.top(witnesses.chain(way, AHEAD)[top])
            flags.append(circuit.mix(found, blocked ^ 1, rest))
            if side == 0:
                circuit.next[found] = flags[0]
                if way is not None:
                    circuit.next[blocked] = circuit.either(blocked, circuit.top(way[top] ^ 1))
        return Verdict(flags[1] ^ 1, flags[0] ^ 1) if node.op in UNIVERSAL else Verdict(*flags)

    def breaks(self, conjunct: int) -> Wire:
        """How often an anchored node is newly known broken: once, or for an always, once for each instance.

        What is broken at time 0 counts at time 1, because the first sample comes with no step.
        """
        circuit, node = self.circuit, self.outline.nodes[conjunct]
        stepped = circuit.gate(ANY, b=circuit.from_time(1, 0))
        if node.op != Logic.ALWAYS:
            broken = circuit.both(self.verdict[conjunct].possible ^ 1, stepped)
            return circuit.gate(DIGIT, b=circuit.both(broken, circuit.previous(broken) ^ 1))
        top = self.top(node.left)
        instances = recent(circuit, top, lambda _: stepped) & self.window(node.lo, node.hi, top)
        instances &= ~self.truth[node.left].possible
        return (instances & ~instances.before()).count()
