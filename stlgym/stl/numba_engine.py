"""The CPU engine on NumPy arrays: signals [S, B, T] give predicate values [P, B, T], and those give nodes."""

import math
from functools import lru_cache

import numpy as np

from stlgym.errors import SpecError
from stlgym.stl.numba_exact import run_exact
from stlgym.stl.numba_terms import run_forward
from stlgym.stl.program import Program
from stlgym.stl.schedule import schedule
from stlgym.stl.terms import TermCode, encode_terms

FULL = np.empty(0, np.int64)  # the lengths of a batch with no short trace


def stack(columns: list[np.ndarray], shape: tuple[int, ...], steps: int) -> np.ndarray:
    """float64 [S, B, T], from columns that broadcast to [*shape, steps]."""
    signals = np.empty((len(columns), *shape, steps))
    for row, column in enumerate(columns):
        signals[row] = column
    return signals.reshape(len(columns), math.prod(shape), steps)


@lru_cache(maxsize=512)
def _predicate_code(program: Program, keep_all: bool = False) -> TermCode:
    terms = [predicate.term for predicate in program.predicates]
    return encode_terms(program.terms, terms, len(program.signals), keep_all)


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), array.shape[1] * array.shape[2])


def _run_terms(code: TermCode, signals: np.ndarray) -> tuple[np.ndarray, bool]:
    values = np.empty((len(code.outputs), *signals.shape[1:]))
    return values, run_forward(
        code.code.ravel(), code.constants, code.outputs, code.rows, _flat(signals), _flat(values)
    )


def term_values(program: Program, signals: np.ndarray) -> np.ndarray:
    """Every term, [terms, B, T]."""
    return _run_terms(encode_terms(program.terms, range(len(program.terms)), len(program.signals)), signals)[0]


def predicate_values(
    program: Program, signals: np.ndarray, shape: tuple[int, ...], lengths: np.ndarray | None
) -> np.ndarray:
    """Each predicate's robustness, [P, B, T]. It is NaN only past a trace's end."""
    values, has_nan = _run_terms(_predicate_code(program), signals)
    if has_nan:
        if found := _first_nan(signals, shape, lengths):
            raise SpecError(
                f"signal {program.signals[found[0]]!r} is NaN at {found[1]}: fill the gap, "
                "or pass lengths=[...] if it is padding"
            )
        if found := _first_nan(values, shape, lengths):
            raise SpecError(
                f"predicate '{program.labels[found[0]]}' is NaN at {found[1]}: its arithmetic is undefined there, "
                "as in 0 / 0, inf - inf or the root of a negative number"
            )
    return values


def _first_nan(values: np.ndarray, shape: tuple[int, ...], lengths: np.ndarray | None) -> tuple[int, str] | None:
    """The item of `values` [items, B, T] with the earliest NaN inside a trace, and that place in words."""
    bad = np.isnan(values)
    if lengths is not None:
        bad &= np.arange(values.shape[2]) < lengths[:, None]
    if not bad.any():
        return None
    time = int(bad.any(axis=(0, 1)).argmax())
    item, trace = np.argwhere(bad[:, :, time])[0]
    position = ", ".join(str(i) for i in np.unravel_index(trace, shape)) if shape else ""
    return int(item), f"time step {time}" + (f" of trace [{position}]" if shape else "")


def to_verdicts(program: Program, values: np.ndarray) -> None:
    """Replace each predicate's robustness with +1 where it holds and -1 where it does not."""
    for row, predicate in zip(values, program.predicates, strict=True):
        np.multiply(row > 0 if predicate.strict else row >= 0, 2.0, out=row)
    values -= 1.0


def exact(
    program: Program, values: np.ndarray, outputs: tuple[int, ...], lengths: np.ndarray | None, times: int | None
) -> np.ndarray:
    """The first `times` steps (None: all) of the nodes `outputs`, [outputs, B, times]."""
    result = np.empty((len(outputs), values.shape[1], times or values.shape[2]))
    run_exact(*schedule(program, outputs, times), values, FULL if lengths is None else lengths, result, False)
    return result


def from_predicates(
    program: Program,
    values: np.ndarray,
    outputs: tuple[int, ...],
    lengths: np.ndarray | None = None,
    times: int | None = None,
) -> np.ndarray:
    """Exact robustness [outputs, times, B] from float32 or float64 predicate values [T, P, B], which hold no NaN.

    `times` is how many leading steps are wanted (None: all). Steps past a trace's length give 0.
    """
    steps, _, traces = values.shape
    result = np.empty((len(outputs), steps if times is None else min(times, steps), traces), values.dtype)
    ends = FULL
    if lengths is not None:
        ends = np.empty(traces, np.int64)
        np.maximum(lengths, 0, out=ends)
    if result.size:
        run_exact(*schedule(program, outputs, times), np.ascontiguousarray(values), ends, result, True)
    return result


def root(program: Program, values: np.ndarray, tau: float, lengths: np.ndarray | None, times: int | None) -> np.ndarray:
    """The program's robustness [B, times]: exact if `tau` is 0."""
    return exact(program, values, (program.root,), lengths, times)[0]
