"""A user's signals, checked and brought to one shape. Nothing here imports torch."""

import math
import struct
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from stlgym.errors import SpecError, suggest

_FLOAT64 = np.dtype(np.float64)
_FORM = "pass a dict such as {'x': [0.0, 1.5]}, or a DataFrame"


class Batch(NamedTuple):
    columns: list[Any]  # an ndarray or a tensor for each of the program's signals; each broadcasts to [*shape, steps]
    shape: tuple[int, ...]
    steps: int
    tensors: list[Any]  # the tensors that decide the result's device and dtype; empty for a NumPy result
    narrow: bool  # a NumPy result is float32, as no signal has a wider float

    def on_host(self) -> list[np.ndarray]:
        """The columns as NumPy arrays."""
        return [column.detach().cpu().double().numpy() if is_tensor(column) else column for column in self.columns]


def signal_names(signals: Any) -> tuple[str, ...]:
    """The names in a mapping, a DataFrame or a structured array."""
    if isinstance(signals, np.ndarray) and signals.dtype.names:
        return signals.dtype.names
    if not hasattr(signals, "keys"):
        raise SpecError(f"signals must map names to values over time, not be a {type(signals).__name__}: {_FORM}")
    return tuple([name for name in signals.keys() if isinstance(name, str)])  # noqa: SIM118 (a Series iterates values)


def is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def gather(names: tuple[str, ...], signals: Any) -> Batch:
    """The signals `names`. A single number stands for a signal that never changes."""
    if type(signals) is not dict or not all(map(signals.__contains__, names)):
        _check_present(names, signal_names(signals), signals)
    columns = [_column(name, signals[name]) for name in names]
    if _alike(columns):
        shape = columns[0].shape
        return Batch(columns, shape[:-1], shape[-1], [], False)
    shaping = dict(zip(names, columns, strict=True))
    if not any(column.ndim for column in columns):  # only unused signals can tell the trace's length
        shaping = _all_series(signals)
    series = {name: column for name, column in shaping.items() if column.ndim}
    shape, steps = _common_shape({name: tuple(column.shape) for name, column in series.items()})
    tensors = [column for column in shaping.values() if not isinstance(column, np.ndarray)]
    widths = [] if tensors else [column.itemsize for column in series.values() if column.dtype.kind == "f"]
    return Batch(columns, shape, steps, tensors, bool(widths) and max(widths) <= 4)


def _alike(columns: list[Any]) -> bool:
    """The commonest input, which needs no more checks: float64 arrays of one shape."""
    for column in columns:
        if type(column) is not np.ndarray or column.dtype is not _FLOAT64 or column.shape != columns[0].shape:
            return False
    return bool(columns) and columns[0].ndim > 0 and columns[0].size > 0


def _check_present(names: tuple[str, ...], given: tuple[str, ...], signals: Any) -> None:
    known = set(given)
    for name in names:
        if name not in known:
            listed = ", ".join(given[:12]) + (", ..." if len(given) > 12 else "")
            raise SpecError(f"unknown signal {name!r}{suggest(name, given) or '.'} Given: {listed or 'no signals'}")
        if len(known) < len(given) and given.count(name) > 1:
            raise SpecError(f"the {type(signals).__name__} has several columns named {name!r}: rename all but one")


def _all_series(signals: Any) -> dict[str, Any]:
    given = {name: signals[name] for name in signal_names(signals)}
    series = {name: value if is_tensor(value) else np.asarray(value) for name, value in given.items()}
    if not any(value.ndim for value in series.values()):
        raise SpecError(f"no signal has a time axis: {_FORM}")
    return series


def _column(name: str, value: Any) -> Any:
    if type(value) is np.ndarray and value.dtype.kind in "fiub":
        return value
    if type(value) is list and value and type(value[0]) is float:
        # Three times as fast as np.asarray, which takes over if this is no list of numbers.
        with suppress(struct.error):
            return np.frombuffer(struct.pack(f"{len(value)}d", *value))
    if is_tensor(value):
        if value.is_complex():
            raise SpecError(f"signal {name!r} is complex: pass its real part or its magnitude")
        return value
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(np.float64), np.nan)
    elif hasattr(value, "to_numpy") and hasattr(value, "hasnans") and value.hasnans:  # pandas.NA is no number
        value = value.to_numpy(dtype=object, na_value=np.nan)
    try:
        array = np.asarray(value)
        if array.dtype.kind == "O":
            array = array.astype(np.float64)
    except (ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise SpecError(
            f"signal {name!r} is not one array of numbers ({str(error).rstrip('.')}). "
            "Pad traces of different lengths to one length and pass lengths=[...]; stack a list of tensors"
        ) from None
    if array.dtype.kind not in "fiub":
        raise SpecError(f"signal {name!r} holds {array.dtype.name} values: convert it to real numbers or booleans")
    return array


def _common_shape(shapes: dict[str, tuple[int, ...]]) -> tuple[tuple[int, ...], int]:
    """Time broadcasts only between batches: next to one trace, a length of 1 is a mistake or a column vector."""
    first, common = next(iter(shapes.items()))
    for name, shape in shapes.items():
        if shape[-1] == 0:
            raise SpecError(f"signal {name!r} is empty: a trace needs at least one step")
        if shape == common:
            continue
        if shape[-1] != common[-1] and (min(len(shape), len(common)) == 1 or min(shape[-1], common[-1]) > 1):
            raise SpecError(
                f"signal {name!r} has {shape[-1]} steps but {first!r} has {common[-1]}: "
                "time is the last axis, and every signal needs the same length"
            )
        rank = max(len(shape), len(common))
        pairs = list(zip((1,) * (rank - len(shape)) + shape, (1,) * (rank - len(common)) + common, strict=True))
        if any(a != b and a != 1 and b != 1 for a, b in pairs):
            raise SpecError(f"signal {name!r} has shape {shape}, which does not broadcast with the others' {common}")
        first = name if shape[-1] > common[-1] else first
        common = tuple([b if a == 1 else a for a, b in pairs])
    return common[:-1], common[-1]


def check_tau(tau: Any) -> float:
    """The temperature as a number, with 0 for exact evaluation."""
    if tau is None:
        return 0.0
    if isinstance(tau, bool) or not isinstance(tau, int | float | np.floating | np.integer) or not 0 < tau < math.inf:
        raise SpecError(f"tau must be a positive, finite number such as 0.05, or None for exact values, not {tau!r}")
    return max(float(tau), 1e-300)  # 1 / tau must be finite


def check_lengths(lengths: Any, shape: tuple[int, ...], steps: int) -> np.ndarray | None:
    """Each trace's length, int64 [B], or None if none were given."""
    if lengths is None:
        return None
    try:
        array = np.asarray(lengths.detach().cpu() if is_tensor(lengths) else lengths)
        each = np.broadcast_to(array, shape)
    except ValueError:
        raise SpecError(f"lengths must hold one number for each trace, in the batch's shape {shape}") from None
    if array.dtype.kind not in "iuf" or (array.dtype.kind == "f" and (array != np.floor(array)).any()):
        raise SpecError("lengths must be whole numbers of steps, such as lengths=[3, 6]")
    outside = (array < 1) | (array > steps)
    if outside.any():
        raise SpecError(f"lengths must lie between 1 and the signals' {steps} steps, but one is {array[outside][0]}")
    return each.astype(np.int64, order="C").reshape(-1)
