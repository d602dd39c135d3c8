"""`Spec`: a requirement in STL, ready to score signals."""

import math
import os
import warnings
from collections.abc import Iterable, Mapping
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from stlgym.errors import SpecError, suggest
from stlgym.stl import offline
from stlgym.stl.arithmetic import bind
from stlgym.stl.batch import is_tensor
from stlgym.stl.lower import coarsest_step, lower
from stlgym.stl.meaning import text_of, understand
from stlgym.stl.program import Program
from stlgym.stl.remarks import first_sample_only, horizons
from stlgym.stl.source import Mistake, Source
from stlgym.stl.syntax import MAX_TEXT

if TYPE_CHECKING:
    from stlgym.stl.explanation import Explanation
    from stlgym.stl.monitor import Monitor

ENDS = ("cut", "episode")
KEPT_BINDINGS = 64  # sets of signal names whose programs a spec remembers


class _Bound(NamedTuple):
    program: Program
    members: dict[int, dict[str, int]]  # this and the next as in Binding
    counts: tuple[str, ...]


class Spec:
    """A spec in the language of docs/language.md. It never changes, so it can be shared.

    `dt` is the time between samples, in the unit of the windows. `params` overrides the text's `param` values.
    `ends` says what becomes of a window that passes the end of the trace: "cut" shortens it, and "episode" gives it
    the benefit of the doubt under an outer `always` and nowhere else.

    Signals map each name to an array [..., T]: lists, NumPy arrays, torch tensors or a DataFrame's columns.
    """

    def __init__(
        self,
        text: str,
        dt: float = 1.0,
        params: Mapping[str, float] | None = None,
        ends: str = "cut",
        *,
        file: str | None = None,
    ) -> None:
        _check_options(text, dt, ends)
        self._source = Source.of(text, file)
        self._dt, self._ends, self._overrides = float(dt), ends, _checked_params(params)
        with self._source.pointing():
            self._meaning = understand(self._source, self._overrides)
            self._logic = lower(self._meaning, self._dt, ends)
        self._unbound = self._bind(None).program
        self._bindings: dict[tuple[str, ...], _Bound] = {}
        self._parts: dict[str, Spec] = {}
        # With no shape to look up, one program serves all signals, and a call need not read their names.
        self._fixed = None if any(expr.op == "named" for expr in self._meaning.exprs) else self._unbound
        for at in self._meaning.ignored[:1]:
            problem = "only the last formula counts, so this one is ignored; put 'require name:' before each"
            warnings.warn(str(self._source.error(Mistake(problem, at))), stacklevel=2)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], dt: float = 1.0, params: Mapping[str, float] | None = None, ends: str = "cut"
    ) -> "Spec":
        """The spec in a UTF-8 text file."""
        return cls(read_spec(path), dt, params, ends, file=os.fspath(path))

    @property
    def text(self) -> str:
        return self._source.text

    @property
    def dt(self) -> float:
        return self._dt

    @property
    def ends(self) -> str:
        return self._ends

    @property
    def params(self) -> dict[str, float]:
        """The value of each parameter; the last one, where the text sets it more than once."""
        return dict(self._meaning.params)

    @property
    def names(self) -> tuple[str, ...]:
        """The requirements."""
        return self._unbound.names

    @property
    def formulas(self) -> dict[str, str]:
        """Each requirement as it was written, on one line."""
        return dict(self._meaning.texts)

    @property
    def unused(self) -> tuple[str, ...]:
        """The named formulas that are no requirement, and that no other formula reads."""
        return tuple(self._meaning.unused)

    @property
    def horizons(self) -> dict[str, float]:
        """How far ahead in time each requirement's bounded windows look."""
        ahead = horizons(self._logic.nodes)
        return {name: ahead[root] * self._dt for name, root in zip(self.names, self._logic.requirements, strict=True)}

    @property
    def remarks(self) -> dict[str, tuple[str, ...]]:
        """For each requirement, what looks unintended in its text. `explain` adds what depends on the trace."""
        roots = zip(self.names, self._logic.requirements, strict=True)
        return {name: tuple(first_sample_only(self._logic, self._unbound.labels, root)) for name, root in roots}

    def robustness(self, signals: Any, tau: float | None = None, lengths: Any = None) -> Any:
        """[...]: the robustness at time 0. `tau` makes it smooth; `lengths` [...] counts each trace's real samples."""
        try:
            return offline.robustness(self._fixed or self._program_for(signals), signals, tau, lengths)
        except SpecError as error:
            self._raise_in_place(error, signals)

    def trace(self, signals: Any, tau: float | None = None, lengths: Any = None) -> Any:
        """[..., T]: the robustness at each time."""
        try:
            return offline.trace(self._fixed or self._program_for(signals), signals, tau, lengths)
        except SpecError as error:
            self._raise_in_place(error, signals)

    def satisfied(self, signals: Any, lengths: Any = None) -> Any:
        """[...]: the verdict at time 0, from the Boolean semantics."""
        try:
            return offline.satisfied(self._fixed or self._program_for(signals), signals, lengths)
        except SpecError as error:
            self._raise_in_place(error, signals)

    def explain(self, signals: Any, start: float = 0.0) -> "Explanation":
        """Why each requirement holds or fails on one trace, whose first sample is at time `start`."""
        from stlgym.stl.explain import explain

        program, members, _ = self._bound_to(signals)
        return explain(program, self._logic, members, signals, self._dt, start)

    def monitor(self, batch: int | None = None, steps: int | None = None) -> "Monitor":
        """An online monitor of one stream, or of `batch` streams. `steps` states their length."""
        from stlgym.stl.monitor import Monitor

        return Monitor(self, batch, steps)

    def program(self, names: Iterable[str] | None = None) -> Program:
        """The core program for signals with these names. With none, undeclared shapes are taken as points."""
        return self._unbound if names is None else self._bound(tuple(names)).program

    def reads(self, names: Iterable[str]) -> tuple[str, ...]:
        """Those of the signals `names` whose values matter."""
        bound = self._bound(tuple(names))
        return (*bound.program.signals, *bound.counts)

    def replace(
        self, *, dt: float | None = None, ends: str | None = None, params: Mapping[str, float] | None = None
    ) -> "Spec":
        """This spec with other options. Parameters that `params` leaves out keep their values."""
        changed = (self._dt if dt is None else dt, self._overrides | _checked_params(params), ends or self._ends)
        if changed == (self._dt, self._overrides, self._ends):
            return self
        return Spec(self.text, *changed, file=self._source.file)

    def __getitem__(self, name: str) -> "Spec":
        """A requirement or any other named formula, as a spec of its own."""
        if name not in self._parts:
            if name not in self:
                known = list(dict.fromkeys([*self.names, *self._meaning.formulas]))
                hint = suggest(str(name), known) or f"; the spec has {', '.join(known)}"
                raise UnknownFormula(f"no formula is called {name!r}{hint}")
            text = text_of(name, self.text, self._meaning)
            self._parts[name] = Spec(text, self._dt, self._overrides, self._ends, file=self._source.file)
        return self._parts[name]

    def __contains__(self, name: object) -> bool:
        return name in self._meaning.requirements or name in self._meaning.formulas

    __iter__ = None  # or Python would iterate by calling spec[0], spec[1], ...

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        params = f", params={self._overrides}" if self._overrides else ""
        return f"Spec({self.text!r}, dt={self._dt}{params}, ends={self._ends!r})"

    def __reduce__(self) -> tuple:
        return type(self), (self.text, self._dt, self._overrides, self._ends)

    def __deepcopy__(self, memo: dict) -> "Spec":
        return self

    def _identity(self) -> tuple:
        return self.text, self._dt, self._ends, frozenset(self._overrides.items())

    def _program_for(self, signals: Any) -> Program:
        return self._bound_to(signals).program

    def _bound_to(self, signals: Any) -> _Bound:
        bound = self._bound(offline.signal_names(signals))
        for name in bound.counts:
            if not is_tensor(signals[name]) and np.any(signals[name]):  # reading a tensor could wait for its device
                group = name.removesuffix(".count")
                raise SpecError(
                    f"{name!r} is not 0, but no signal describes a member of {group!r}; "
                    f"name them {group}.0.x, {group}.0.y, {group}.1.x, ..."
                )
        return bound

    def _bound(self, names: tuple[str, ...]) -> _Bound:
        bound = self._bindings.get(names)
        if bound is None:
            program, members, counts = self._bind(names)  # also when the program is fixed, to find unknown signals
            if len(self._bindings) >= KEPT_BINDINGS:
                self._bindings.clear()
            bound = self._bindings[names] = _Bound(self._fixed or program, members, counts)
        return bound

    def _bind(self, names: tuple[str, ...] | None) -> _Bound:
        logic = self._logic
        with self._source.pointing():
            signals, terms, predicates, members, counts = bind(self._meaning, logic.comparisons, names)
        labels, requirements = tuple(logic.comparisons.values()), tuple(self._meaning.requirements)
        program = Program(signals, terms, predicates, labels, logic.nodes, requirements, logic.requirements, logic.root)
        return _Bound(program, members, counts)

    def _raise_in_place(self, error: SpecError, signals: Any) -> NoReturn:
        """An engine knows no text, so if the cause is an unknown signal, raise the error that points at it."""
        if self._fixed:
            self._program_for(signals)
        raise error


class UnknownFormula(SpecError, KeyError):
    __str__ = SpecError.__str__  # KeyError's would quote the message


def load_untimed(path: str | os.PathLike[str], params: Mapping[str, float]) -> Spec:
    """A spec whose dt is not known yet, at the coarsest one that fits its windows."""
    source = Source.of(read_spec(path), os.fspath(path))
    with source.pointing():
        bounds = understand(source, _checked_params(params)).bounds
    return Spec(source.text, coarsest_step(bounds), params, file=source.file)


def read_spec(path: str | os.PathLike[str]) -> str:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            return file.read(MAX_TEXT + 1)
    except UnicodeDecodeError:
        raise SpecError(f"{path} is not UTF-8 text; save it again as UTF-8") from None
    except OSError as error:
        raise SpecError(f"cannot read the spec {os.fspath(path)!r}: {error.strerror}") from None


def _check_options(text: object, dt: object, ends: object) -> None:
    if not isinstance(text, str):
        raise SpecError(f"a spec is text, not {type(text).__name__}; to read a file, call Spec.load(path)")
    if not isinstance(dt, Real) or not 0 < float(dt) < math.inf:
        raise SpecError(f"dt is the time between samples, so it must be a positive number, not {dt!r}")
    if ends not in ENDS:
        raise SpecError(f"ends must be 'cut' or 'episode', not {ends!r}")


def _checked_params(params: Mapping[str, float] | None) -> dict[str, float]:
    if params is not None and not isinstance(params, Mapping):
        raise SpecError(f"params maps names to numbers, as in {{'gap': 0.4}}; got {params!r}")
    for name, value in (params or {}).items():
        if not isinstance(name, str) or not isinstance(value, Real) or math.isnan(value):
            hint = "; to vary or learn it, make it a signal" if hasattr(value, "shape") else ""
            raise SpecError(f"parameter {name!r} must be a number, not {value!r}{hint}")
    return {name: float(value) for name, value in (params or {}).items()}
