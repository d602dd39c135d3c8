"""The online monitor: verdicts and robustness bounds of streams, one sample at a time."""

import copy
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numba import float64, int64

from stlgym.errors import SpecError, is_whole, suggest
from stlgym.jit import kernel
from stlgym.stl.online.interpreter import Word
from stlgym.stl.online.ledger import Ledger
from stlgym.stl.online.outline import Outline
from stlgym.stl.online.stream import (
    MORE_SECTIONS,
    ORIGIN,
    OUTPUTS,
    PADDED,
    PREDICATES,
    REGISTERS,
    SCRATCH,
    SECTIONS_AT,
    SIZE,
    WIDTH,
    advance,
    circuit_rows,
    copy_row,
    evaluate_predicates,
    make_plan,
    nan_error,
    section,
)
from stlgym.stl.online.verdicts import Verdicts

if TYPE_CHECKING:
    from stlgym.stl.spec import Spec

MAX_BATCH = 1_000_000
_VERDICTS = (False, None, True)  # by how many of "possibly" and "certainly" hold
_VERDICT_ARRAY = np.array(_VERDICTS, object)
_WATCH_TYPES = (int64[::1], float64[::1])
_ALL_STEP = np.zeros(64, np.uint8)


@kernel(_nrt=False, forceinline=True)
def _watch(plan: np.ndarray, state: np.ndarray, work: np.ndarray, history: np.ndarray, width: int) -> int:
    padded, predicates = (1 if width == 1 else plan[PADDED]), section(plan, PREDICATES)
    signals = (len(work) - plan[SCRATCH]) // padded - 1
    scratch, row = work[Word((signals + 1) * padded) :], (np.int64(state[0]) - plan[ORIGIN]) * len(predicates)
    for first in range(0, padded, width):  # every block is checked before any changes
        for signal in range(signals):
            copy_row(scratch, signal * width, work, signal * padded + first, width)
            for i in range(plan[SIZE] - first, width):  # lanes that pad the last block follow its first stream
                scratch[signal * width + i] = scratch[signal * width]
        bad = evaluate_predicates(plan, scratch, width)
        if bad >= 0:
            return -1 - (bad // width * padded + first + bad % width)
        for p in range(len(predicates)):
            copy_row(history, (row + p) * padded + first, scratch, predicates[p] * width, width)
    verdicts = work[Word(signals * padded) :].view(np.uint64)
    rows, outputs, words = len(state) // padded, section(plan, OUTPUTS), circuit_rows(plan, scratch)
    for first in range(0, padded, width):
        for p in range(len(predicates) if padded > width else 0):
            copy_row(scratch, predicates[p] * width, history, (row + p) * padded + first, width)
        advance(plan, state[Word(first * rows) :], scratch, _ALL_STEP, width)
        to, certain, possible = Word(first), Word(outputs[0] * width), Word(outputs[1] * width)
        for i in range(Word(width)):
            verdicts[to + i] = (words[certain + i] & Word(1)) + (words[possible + i] & Word(1))
    return work.view(np.int64)[signals * padded]


@kernel(_nrt=False, nogil=False)  # giving up the GIL would take as long as one stream's work
def watch(memory: np.ndarray, history: np.ndarray) -> int:
    """One sample of every stream. Gives the first one's verdict, or -1 - (predicate * padded + stream) for a NaN.

    Each array costs time to pass, so `memory` is three: the plan, the state, and the work, which is a row for each
    signal, a row for the verdicts, then scratch.
    """
    state_at = memory[SECTIONS_AT + MORE_SECTIONS]
    work_at = state_at + (len(section(memory, REGISTERS)) + 1) * memory[PADDED]
    state, work = memory[Word(state_at) : Word(work_at)].view(np.uint64), memory[Word(work_at) :].view(np.float64)
    if memory[WIDTH] == 1:
        return _watch(memory, state, work, history, np.int64(1))
    return _watch(memory, state, work, history, memory[WIDTH])


def _count(name: str, value: int | None) -> int | None:
    if value is not None and (not is_whole(value) or value < 1):
        raise SpecError(f"{name} must be a whole number of 1 or more, not {value!r}")
    return value if value is None else int(value)


def _numbers(values: Any, batch: int) -> np.ndarray:
    """One signal of a batch: a number for each stream, or one for all. A masked value is NaN."""
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    array = np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
    if array.dtype.kind not in "biuf" or array.shape not in ((batch,), ()):
        raise ValueError
    return array


class Monitor:
    """Follows one stream, or `batch` streams in step. `steps` states how many samples each will have."""

    _VIEWS = ("_work", "_inputs", "_verdicts", "_history", "_watch")

    def __init__(self, spec: "Spec", batch: int | None = None, steps: int | None = None) -> None:
        self.spec, self.batch, self.steps = spec, _count("batch", batch), _count("steps", steps)
        self.seen = 0
        self._room = 0  # `update` calls `_prepare` when it has seen this many samples
        if (self.batch or 1) > MAX_BATCH:
            raise SpecError(f"batch is {batch:,}, and a monitor's limit is {MAX_BATCH:,} streams")
        self._follow(Outline(spec.program(), self.steps))
        self._has_shapes = any("." in name for name in spec.program().signals)
        self._names: set[str] = set()
        self._counts: tuple[str, ...] = ()  # the marks of empty groups

    def _follow(self, outline: Outline) -> None:
        verdicts = Verdicts(outline, stated=self.steps is not None)
        circuit = verdicts.circuit.encode(verdicts.overall)
        plan = make_plan(outline.program, circuit, self.batch or 1)
        self._padded, self._signals = int(plan[PADDED]), tuple(enumerate(outline.program.signals))
        self._work_at = len(plan) + (len(circuit.registers) + 1) * self._padded
        self._memory = np.zeros(self._work_at + (len(self._signals) + 1) * self._padded + plan[SCRATCH], np.int64)
        self._memory[: len(plan)] = plan
        self._ledger = Ledger(outline, self._padded)
        self._make_views()

    def _prepare(self, sample: Mapping[str, Any]) -> None:
        if self.seen == self.steps:
            raise SpecError(f"the monitor was told steps={self.steps}, and has had that many samples")
        if self.seen > 0:
            self._ledger.make_room()
        elif not hasattr(sample, "keys"):
            raise SpecError(f"a sample maps each signal's name to its value, as in {{'x': 1.0}}; got {sample!r}")
        elif (program := self.spec.program(tuple(sample.keys()))) is not self._ledger.outline.program:
            self._follow(Outline(program, self.steps))  # the names tell what kind each shape is
        self._memory[ORIGIN] = self._ledger.origin
        self._make_views()
        self._room = min(self._ledger.origin + len(self._ledger.values), self.steps or 2**62)

    def _make_views(self) -> None:
        """What makes `update` quick, and cannot be copied."""
        self._work = self._memory[self._work_at :].view(np.float64)
        rows = self._work[: (len(self._signals) + 1) * self._padded].reshape(-1, self._padded)[:, : self.batch]
        self._inputs: Any = self._work.data if self.batch is None else rows[:-1]
        self._verdicts, self._history = rows[-1].view(np.int64), self._ledger.values.reshape(-1)
        self._watch = watch.compile(_WATCH_TYPES)  # the compiled function itself, with no dispatch on types

    def update(self, sample: Mapping[str, Any]) -> Any:
        """Add a sample, and give the verdict: True, False, or None while open. A batch gives an array of those.

        A sample that is refused changes nothing.
        """
        seen = self.seen
        if seen == self._room or not seen:
            self._prepare(sample)
        inputs = self._inputs
        if self._has_shapes:
            self._check_shapes(sample)
        try:
            for row, name in self._signals:
                inputs[row] = sample[name] if self.batch is None else _numbers(sample[name], self.batch)
        except (LookupError, TypeError, ValueError, OverflowError, RuntimeError):
            raise self._bad_sample(sample, name) from None
        verdict = self._watch(self._memory, self._history)
        if verdict < 0:
            predicate, stream = divmod(-1 - verdict, self._padded)
            when = seen if self.batch is None else f"{seen} of stream {stream}"
            raise nan_error(self._ledger.outline.program, predicate, when, self._work[stream :: self._padded])
        self.seen = seen + 1
        return _VERDICTS[verdict] if self.batch is None else _VERDICT_ARRAY.take(self._verdicts)

    def _check_shapes(self, sample: Mapping[str, Any]) -> None:
        """A member that joined a group later would go unnoticed."""
        if not hasattr(sample, "keys"):
            return
        if self.seen == 0:
            self._names = set(sample.keys())
            self._counts = tuple(set(self.spec.reads(sample.keys())) - set(self._ledger.outline.program.signals))
        elif not self._names.issuperset(sample.keys()):
            for name in sorted(set(self.spec.reads(sample.keys())) - self._names):
                raise SpecError(f"step {self.seen} brings {name!r}, but the first sample fixes a monitor's shapes")
        for name in self._counts:
            if np.any(sample.get(name, 0) != 0):
                raise SpecError(f"{name!r} is not 0 at step {self.seen}, but no signals give that group's members")

    def _bad_sample(self, sample: Any, name: str) -> SpecError:
        if not hasattr(sample, "keys") or name not in sample:
            given = map(str, sample.keys()) if hasattr(sample, "keys") else ()
            return SpecError(f"step {self.seen} has no signal {name!r}{suggest(name, given)}")
        wanted = "one number" if self.batch is None else f"{self.batch} numbers, one for each stream"
        shape = getattr(sample[name], "shape", ())
        got = f"shape {tuple(shape)}" if shape else f"{sample[name]!r:.60}"
        return SpecError(f"signal {name!r} at step {self.seen} must be {wanted}; got {got}")

    def bounds(self) -> tuple[Any, Any]:
        """(lower, upper): the robustness lies between them however the stream goes on."""
        left = None if self.steps is None else self.steps - self.seen
        certain = min(left or 0, self._ledger.outline.foresight() + (self.seen == 0))
        lower, upper = self._ledger.bounds(self.seen, certain, more=left != certain)
        return self._shaped(lower), self._shaped(upper)

    def finish(self) -> Any:
        """The robustness of the samples so far as a whole trace, equal to the offline value. Changes nothing."""
        if self.seen == 0:
            raise SpecError("the monitor has had no sample, and an empty trace has no robustness")
        return self._shaped(self._ledger.final(self.seen))

    def _shaped(self, values: np.ndarray) -> Any:
        return float(values[0]) if self.batch is None else values[: self.batch].copy()

    def copy(self) -> "Monitor":
        """An independent monitor in the same state."""
        return copy.deepcopy(self, {id(shared): shared for shared in (self.spec, self._ledger.outline)})

    __copy__ = copy

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in self._VIEWS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_views()
