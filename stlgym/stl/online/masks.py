"""Sets of time steps as bit masks in a circuit, and the temporal operators on them.

Bit i of word k stands for the sample of age 64 k + i. Word 0 starts with the newest sample, and negative words
are the future. So streams whose clocks differ still run the same code.
"""

from collections.abc import Callable
from functools import reduce

from stlgym.stl.online.circuit import ONES, ZERO, Circuit, Wire
from stlgym.stl.online.interpreter import (
    ANY,
    COUNT,
    DIGIT,
    DOWN,
    NEWEST,
    OLDEST,
    SHIFT,
    SPILL_DOWN,
    SPILL_UP,
    SPREAD_DOWN,
    SPREAD_UP,
    UP,
)
from stlgym.stl.program import UNBOUNDED

AHEAD, BACK = -1, 1  # directions, as the sign of a change in age


class Mask:
    """Words `floor` to `top`. All bits of word `floor` are equal, and stand for every later time too.

    Older words come from `older` if it is given. Otherwise they are a record of the bits that left word `top`,
    which is right if those bits were final.
    """

    def __init__(
        self,
        circuit: Circuit,
        floor: int,
        top: int,
        word: Callable[[int], Wire],
        older: Callable[[int], Wire] | None = None,
    ) -> None:
        self.circuit, self.floor, self.top, self.older = circuit, floor, top, older
        self._words = [word(k) for k in range(floor, top + 1)]

    def __getitem__(self, k: int) -> Wire:
        if k > self.top and self.older is not None:
            return self.older(k)
        while k - self.floor >= len(self._words):
            self._words.append(self._record(self._words[-1]))
        return self._words[max(k - self.floor, 0)]

    def _record(self, newer: Wire) -> Wire:
        return newer if newer <= ONES else self.circuit.history(self.circuit.previous(newer))

    def __invert__(self) -> "Mask":
        return Mask(self.circuit, self.floor, self.top, lambda k: self[k] ^ 1, lambda k: self[k] ^ 1)

    def __and__(self, other: "Mask") -> "Mask":
        """Like every operation here, it has as many past words as its left operand."""
        return self._like(lambda k: self.circuit.both(self[k], other[k]), min(self.floor, other.floor))

    def __or__(self, other: "Mask") -> "Mask":
        return self._like(lambda k: self.circuit.either(self[k], other[k]), min(self.floor, other.floor))

    def _like(self, word: Callable[[int], Wire], floor: int) -> "Mask":
        if self.older is nothing:
            return recent(self.circuit, self.top, word)
        return Mask(self.circuit, floor, self.top, word)

    def up_to(self, top: int) -> "Mask":
        """The same set, with words to `top` at hand."""
        return Mask(self.circuit, self.floor, top, self.__getitem__, self.__getitem__)

    def look(self, ages: int) -> "Mask":
        """Each bit takes the value of the one `ages` older."""
        words, bits = divmod(ages, 64)

        def word(k: int) -> Wire:
            upper = self[k + words + 1] if bits else ZERO
            return self.circuit.gate(SHIFT, ZERO, ONES, self[k + words], upper, bits)

        return self._like(word, self.floor - max(words + (bits > 0), 0))

    def sometime(self, span: int, direction: int) -> "Mask":
        """Whether any of `span` bits is set, from each bit on in a direction."""
        if span == 1:
            return self
        beyond = -(-span // 64)  # the words that a bit can spill into
        if direction == AHEAD:
            spread, spill, floor, order = SPREAD_UP, SPILL_UP, self.floor, range(self.floor, self.top + 1)
        else:
            floor = self.floor - beyond
            spread, spill, order = SPREAD_DOWN, SPILL_DOWN, range(self.top + beyond, floor - 1, -1)
        words, spilled = {floor: self[floor]}, ZERO
        for k in order:
            words.setdefault(k, self.circuit.gate(spread, spilled, self[k], k=span))
            spilled = self.circuit.gate(spill, spilled, self[k], k=span)
        return self._like(words.__getitem__, floor)

    def chain(self, through: "Mask | None", direction: int) -> "Mask":
        """Whether a set bit can be reached in a direction, by way of bits in `through` (None: any)."""
        circuit, floor = self.circuit, min(self.floor, self.floor if through is None else through.floor)
        if direction == AHEAD:
            op, order, carry = UP, range(floor + 1, self.top + 1), self[floor]
        else:
            register = ZERO if self.older is nothing else circuit.register()
            op, order, carry = DOWN, range(self.top, floor - 1, -1), circuit.gate(DIGIT, b=register, k=63)
        words = {floor: carry}
        for k in order:
            words[k] = carry = circuit.gate(op, self[k], ONES if through is None else through[k], carry)
        if direction == BACK and register != ZERO:
            circuit.next[register] = words[self.top]
        return self._like(words.__getitem__, floor)

    def until(self, through: "Mask | None", lo: int, hi: int, direction: int) -> "Mask":
        """`through` (None: true) until a set bit that lies lo to hi steps away in a direction."""
        if hi == UNBOUNDED:
            found = self.chain(through, direction)
        else:
            found = self.sometime(hi - lo + 1, direction)
            if through is not None:  # the nearest set bit is the one to reach
                found &= self.chain(through, direction)
        if lo > 0:
            found = found.look(direction * lo)
            if through is not None:
                found &= ~(~through.up_to(self.top)).sometime(lo, direction)
        return found

    # What follows reads the samples seen so far, in words 0 to `top`, into one wire.

    def any(self) -> Wire:
        return self.circuit.gate(ANY, b=reduce(self.circuit.either, map(self.__getitem__, range(self.top + 1))))

    def bit(self, age: int) -> Wire:
        return self.circuit.gate(DIGIT, b=self[age // 64], k=age % 64)

    def count(self) -> Wire:
        return self._fold(COUNT, range(self.top + 1))

    def oldest(self) -> Wire:
        """1 + the greatest age in the set, or 0."""
        return self._fold(OLDEST, range(self.top + 1))

    def newest(self) -> Wire:
        return self._fold(NEWEST, range(self.top, -1, -1))

    def _fold(self, op: int, order: range) -> Wire:
        return reduce(lambda so_far, k: self.circuit.gate(op, so_far, self[k], k=64 * k), order, ZERO)

    def before(self) -> "Mask":
        """The set as it was one sample ago, at today's ages."""
        return recent(self.circuit, self.top, lambda k: self.circuit.previous(self[k])).look(AHEAD)


def nothing(_: int) -> Wire:
    return ZERO


def recent(circuit: Circuit, top: int, word: Callable[[int], Wire]) -> Mask:
    """A set with nothing in the future and nothing older than word `top`. Operations on it keep it so."""
    return Mask(circuit, -1, top, lambda k: word(k) if k >= 0 else ZERO, nothing)
