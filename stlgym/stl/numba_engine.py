"""The CPU engine on NumPy arrays: signals [S, B, T] give predicate values [P, B, T], and those give nodes."""

import math
from functools import lru_cache

import numpy as np

from stlgym.errors import SpecError
from stlgym.stl.numba_exact import run_exact
from stlgym.stl.numba_smooth import run_smooth, run_smooth_backward
from stlgym.stl.numba_terms import run_backward, run_forward
from stlgym.stl.program import Arith, Program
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
    if not tau:
        return exact(program, values, (program.root,), lengths, times)[0]
    result = np.empty((1, values.shape[1], times or values.shape[2]))
    run_smooth(*schedule(program, (program.root,), times), values, FULL if lengths is None else lengths, tau, result)
    return result[0]


def root_gradient(
    program: Program,
    values: np.ndarray,
    tau: float,
    lengths: np.ndarray | None,
    times: int | None,
    upstream: np.ndarray,
) -> np.ndarray:
    """The gradient [P, B, T] of the predicate values, from that of `root`'s result."""
    if not tau:
        return _exact_gradient(program, values, lengths, times, upstream)
    result = np.zeros(values.shape)
    code = schedule(program, (program.root,), times, keep_all=True)
    run_smooth_backward(*code, values, FULL if lengths is None else lengths, tau, upstream[None], result)
    return result


def _exact_gradient(
    program: Program, values: np.ndarray, lengths: np.ndarray | None, times: int | None, upstream: np.ndarray
) -> np.ndarray:
    """An exact result is one of the predicate values. Run on their ranks, the engine tells which."""
    predicates, traces, steps = values.shape
    by_trace = values.transpose(1, 0, 2).reshape(traces, predicates * steps)
    order = by_trace.argsort(axis=1, kind="stable")  # stable, so that padding cannot change how a tie is broken
    ranks = np.empty(by_trace.shape)
    np.put_along_axis(ranks, order, np.arange(1.0, predicates * steps + 1), axis=1)  # 0 marks steps past the end
    ranks = np.ascontiguousarray(ranks.reshape(traces, predicates, steps).transpose(1, 0, 2))
    chosen = root(program, ranks, 0.0, lengths, times)
    trace, time = np.nonzero(np.isfinite(chosen) & (chosen > 0))
    predicate, step = np.divmod(order[trace, chosen[trace, time].astype(np.int64) - 1], steps)
    result = np.zeros(values.shape)
    np.add.at(result, (predicate, trace, step), upstream[trace, time])
    return result


@lru_cache(maxsize=512)
def _live_rows(program: Program, wanted: tuple[bool, ...]) -> np.ndarray:
    code = _predicate_code(program, keep_all=True)
    live = np.zeros(code.rows, np.bool_)
    live[: len(wanted)] = wanted
    for op, out, left, right in code.code.tolist():
        live[out] = op != Arith.CONST and (live[left] or live[right])
    return live


def signal_gradient(
    program: Program, signals: np.ndarray, wanted: tuple[bool, ...], upstream: np.ndarray
) -> np.ndarray:
    """The gradient [wanted signals, B, T] of the signals, from that of the predicate values."""
    code, live = _predicate_code(program, keep_all=True), _live_rows(program, wanted)
    result = np.empty((sum(wanted), *signals.shape[1:]))
    run_backward(code.code.ravel(), code.constants, code.outputs, live, _flat(signals), _flat(upstream), _flat(result))
    return result
