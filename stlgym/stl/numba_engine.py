"""The CPU engine on NumPy arrays: signals [S, B, T] give predicate values [P, B, T], and those give nodes.

Signals, predicate values and gradients are borrowed from the workspace. Results are the caller's to keep.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from stlgym.errors import SpecError
from stlgym.stl.numba_exact import run_exact
from stlgym.stl.numba_smooth import run_smooth
from stlgym.stl.numba_terms import run_backward, run_forward, to_signs
from stlgym.stl.program import Arith, Program
from stlgym.stl.schedule import horizon, schedule
from stlgym.stl.terms import TermCode, encode_terms
from stlgym.stl.workspace import borrow, run_with_rows

PIECE = 1 << 15  # steps
_NO_GRADIENT = np.empty((0, 0, 0))
FULL = np.empty(0, np.int64)  # the lengths of a batch with no short trace


def stack(columns: list[np.ndarray], shape: tuple[int, ...], steps: int) -> np.ndarray:
    """float64 [S, B, T], from columns that broadcast to [*shape, steps]."""
    signals = borrow("signals", (len(columns), math.prod(shape), steps))
    rows = signals.reshape(len(columns), *shape, steps) if len(shape) > 1 else signals
    for row, column in enumerate(columns):
        rows[row] = column
    return signals


def _encode(program: Program, terms: Sequence[int], keep_all: bool = False) -> TermCode:
    code = encode_terms(program.terms, terms, len(program.signals), keep_all)
    return code._replace(code=code.code.ravel())


@lru_cache(maxsize=512)
def predicate_code(program: Program, keep_all: bool = False) -> TermCode:
    return _encode(program, [predicate.term for predicate in program.predicates], keep_all)


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), array.shape[1] * array.shape[2])


def term_values(program: Program, signals: np.ndarray) -> np.ndarray:
    """Every term, [terms, B, T]."""
    result = np.empty((len(program.terms), *signals.shape[1:]))
    run_forward(*_encode(program, range(len(program.terms))), signals, result)
    return result


def predicate_values(
    program: Program,
    signals: np.ndarray,
    shape: tuple[int, ...],
    lengths: np.ndarray | None,
    boolean: bool = False,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Each predicate's robustness, or with `boolean` its verdict as +-1: [P, B, T], NaN only past a trace's end."""
    _, traces, steps = signals.shape
    values = borrow("predicates", (len(program.predicates), traces, steps)) if out is None else out
    if run_forward(*predicate_code(program), signals, values):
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
    if boolean:
        to_signs(_flat(values), np.array([predicate.strict for predicate in program.predicates], np.bool_))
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


def exact(
    program: Program, values: np.ndarray, outputs: tuple[int, ...], lengths: np.ndarray | None, times: int | None
) -> np.ndarray:
    """The first `times` steps (None: all) of the nodes `outputs`, [outputs, B, times]."""
    result = np.empty((len(outputs), values.shape[1], times or values.shape[2]))
    run_with_rows(
        run_exact, *schedule(program, outputs, times), values, FULL if lengths is None else lengths, result, False
    )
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
        run_with_rows(run_exact, *schedule(program, outputs, times), np.ascontiguousarray(values), ends, result, True)
    return result


def root(program: Program, values: np.ndarray, tau: float, lengths: np.ndarray | None, times: int | None) -> np.ndarray:
    """The program's robustness [1, B, times]: exact if `tau` is 0."""
    if not tau:
        return exact(program, values, (program.root,), lengths, times)
    result = np.empty((1, values.shape[1], times or values.shape[2]))
    run_with_rows(
        run_smooth,
        *schedule(program, (program.root,), times),
        values,
        FULL if lengths is None else lengths,
        tau,
        result,
        _NO_GRADIENT,
    )
    return result


def root_in_pieces(
    program: Program, columns: list[np.ndarray], shape: tuple[int, ...], steps: int, lengths: np.ndarray | None
) -> np.ndarray | None:
    """The whole exact trace [1, B, T] of long signals, from overlapping pieces that fit the cache.

    None if the traces are short, the windows are too long for that to pay, or a NaN needs the whole trace's message.
    """
    if steps < 4 * PIECE:
        return None
    behind, ahead = horizon(program)
    if behind + ahead > PIECE:
        return None
    result = np.empty((1, math.prod(shape), steps))
    piece = max(PIECE // 2, 2 * (behind + ahead))
    for start in range(0, steps, piece):
        first, stop = max(start - behind, 0), min(start + piece + ahead, steps)
        parts = [column[..., first:stop] if column.shape[-1:] == (steps,) else column for column in columns]
        ends = None if lengths is None else np.maximum(lengths - first, 0)
        try:
            values = predicate_values(program, stack(parts, shape, stop - first), shape, ends)
        except SpecError:
            return None
        trace = root(program, values, 0.0, ends, None)
        result[:, :, start : start + piece] = trace[:, :, start - first : start - first + piece]
    return result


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
    result = borrow("predicate gradients", values.shape)
    result.fill(0.0)
    code = schedule(program, (program.root,), times, keep_all=True)
    if result.size:
        run_with_rows(run_smooth, *code, values, FULL if lengths is None else lengths, tau, upstream[None], result)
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
    chosen = root(program, ranks, 0.0, lengths, times)[0]
    trace, time = np.nonzero(np.isfinite(chosen) & (chosen > 0))
    predicate, step = np.divmod(order[trace, chosen[trace, time].astype(np.int64) - 1], steps)
    result = np.zeros(values.shape)
    np.add.at(result, (predicate, trace, step), upstream[trace, time])
    return result


@lru_cache(maxsize=512)
def _live_rows(program: Program, wanted: tuple[bool, ...]) -> np.ndarray:
    code = predicate_code(program, keep_all=True)
    live = np.zeros(code.rows, np.bool_)
    live[: len(wanted)] = wanted
    for op, out, left, right in code.code.reshape(-1, 4).tolist():
        live[out] = op != Arith.CONST and (live[left] or live[right])
    return live


def signal_gradient(
    program: Program, signals: np.ndarray, wanted: tuple[bool, ...], upstream: np.ndarray
) -> np.ndarray:
    """The gradient [wanted signals, B, T] of the signals, from that of the predicate values."""
    code, live = predicate_code(program, keep_all=True), _live_rows(program, wanted)
    result = borrow("signal gradients", (sum(wanted), *signals.shape[1:]))
    run_backward(code.code, code.constants, code.outputs, live, _flat(signals), _flat(upstream), _flat(result))
    return result
