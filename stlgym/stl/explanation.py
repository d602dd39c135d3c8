"""What `Spec.explain` returns."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from stlgym.errors import SpecError, suggest

SHOWN_VALUES = 3  # a sentence lists the signals behind a predicate only if they are this few


@dataclass(frozen=True)
class Finding:
    """Why one requirement holds or fails: the one predicate, at one time, that decides it. Times are in dt's unit."""

    name: str
    satisfied: bool
    robustness: float
    time: float
    step: int
    # "predicate"; "constant"; or "end" or "start", when a window that leaves the trace there decides
    cause: str
    predicate: str | None = None  # as it had to hold, so `not x > 0` reads `x <= 0`
    margin: float | None = None  # the predicate's own robustness
    member: str | None = None  # the nearest one, where the predicate measures a distance to a group
    values: dict[str, float] = field(default_factory=dict)  # the signals that the margin comes from
    window: tuple[float, float] | None = None  # of the innermost temporal operator on the way to the predicate
    closest: bool = False  # the verdict is the same at all the times that were tried, and this is the closest call
    throughout: bool = False  # the predicate itself has that verdict all over `window`
    premise: str | None = None  # of the `->` whose conclusion failed
    premise_time: float | None = None
    violations: tuple[tuple[float, float], ...] = ()  # first and last time of each stretch where an outer always fails
    remarks: tuple[str, ...] = ()

    @property
    def reason(self) -> str:
        """One sentence."""
        sentence = self._cause()
        if self.premise is not None:
            sentence = f"{self.premise} holds at t = {self.premise_time:.15g}, but {sentence}"
        if self.violations and (len(self.violations) > 1 or self.violations[0][0] != self.violations[0][1]):
            first, last = self.violations[0]
            stretch = f"at t = {first:.15g}" if first == last else f"from t = {first:.15g} to {last:.15g}"
            more = len(self.violations) - 1
            sentence += f"; broken {stretch}" + (f" and in {more} later stretch{'es' * (more > 1)}" if more else "")
        return sentence

    def _cause(self) -> str:
        when = f"t = {self.time:.15g}"
        if self.cause == "constant":
            return f"the formula is {str(self.satisfied).lower()} at {when}, whatever the signals"
        if self.cause != "predicate":
            result = "nothing counts against it" if self.satisfied else "it cannot be met"
            edge = f"the trace {self.cause}s at {when}"
            return f"{edge}, which cuts off the window {self._window()}, so {result}"
        about = [f"nearest: {self.member}"] if self.member else []
        if len(self.values) <= SHOWN_VALUES:
            about += [f"{name} = {value:.6g}" for name, value in self.values.items()]
        detail = f" ({', '.join(about)})" if about else ""
        verb, amount = "holds" if self.satisfied else "fails", f"{abs(self.margin or 0):.6g}"
        if self.throughout:
            return f"{self.predicate} {verb} throughout {self._window()}, most narrowly by {amount} at {when}{detail}"
        extreme = ("at worst, " if self.satisfied else "at best, ") if self.closest else ""
        return f"{extreme}{self.predicate} {verb} by {amount} at {when}{detail}"

    def _window(self) -> str:
        first, last = self.window or (self.time, self.time)
        return f"[{first:.15g}, {last:.15g}]"

    def to_dict(self) -> dict[str, Any]:
        return plain({**asdict(self), "reason": self.reason})

    def __str__(self) -> str:
        verdict = "satisfied" if self.satisfied else "VIOLATED"
        lines = [f"{self.name}: {verdict}, robustness {self.robustness:.6g}: {self.reason}"]
        return "\n".join(lines + [f"  note: {remark}" for remark in self.remarks])


@dataclass(frozen=True, repr=False)
class Explanation:
    """A `Finding` for each requirement. Iterate over it, index it by name or position, or print it."""

    requirements: tuple[Finding, ...]

    @property
    def satisfied(self) -> bool:
        return all(finding.satisfied for finding in self)

    @property
    def robustness(self) -> float:
        return min(finding.robustness for finding in self)

    @property
    def violated(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self if not finding.satisfied)

    def to_dict(self) -> dict[str, Any]:
        """Plain data for `json.dumps`."""
        findings = [finding.to_dict() for finding in self]
        return {"satisfied": self.satisfied, "robustness": plain(self.robustness), "requirements": findings}

    def __iter__(self) -> Iterator[Finding]:
        return iter(self.requirements)

    def __len__(self) -> int:
        return len(self.requirements)

    def __getitem__(self, key: str | int) -> Finding:
        if not isinstance(key, str):
            return self.requirements[key]
        by_name = {finding.name: finding for finding in self}
        if key not in by_name:
            raise SpecError(f"no requirement is called {key!r}{suggest(key, by_name)}")
        return by_name[key]

    def __repr__(self) -> str:
        return "\n".join(map(str, self))


def plain(value: Any) -> Any:
    """Data that strict JSON can hold: infinities become "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
