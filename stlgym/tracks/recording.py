"""`Tracks`: one recording, and its rows laid on an even clock."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from stlgym.errors import InputError
from stlgym.tracks.config import number
from stlgym.tracks.reading import TITLES, read_rows

SLACK = 0.25  # of dt: how far a row may lie from its step
DRIFT = 0.02  # of dt: how far the mean step of a long recording may lie from it
TELLING = 20  # this many gaps and not one single step mean another rate, and not bad luck
MAX_RESAMPLED = 20_000_000  # rows
STRIDE = 2**36  # a row's key is track * STRIDE + step; steps stay below half of it, so that tracks never touch


class Windows(NamedTuple):
    """W stretches of track with no gap, ordered by time and then by id."""

    times: np.ndarray  # [W]: the last observed time
    ids: np.ndarray  # [W]
    past: np.ndarray  # [W,history,2]
    future: np.ndarray  # [W,horizon,2]


class Tracks:
    """One recording: rows of (time, id, x, y) in any order. A gap is a missing row, or a blank or NaN position.

    `data` is a CSV, TSV or NPZ file, a DataFrame, a dict of columns, or an array [rows,4]. `shapes` holds the fixed
    signals that rules may read, such as {"pond.x": 2, "pond.y": 0, "pond.r": 1}. `columns` names columns with
    unusual titles, as in {"id": "person"}, and `decimal` a file's decimal mark.
    """

    def __init__(
        self,
        data: Any,
        shapes: Mapping[str, float] | None = None,
        *,
        columns: Mapping[str, str] | None = None,
        decimal: str | None = None,
    ) -> None:
        self.shapes = _checked_shapes({} if shapes is None else shapes)
        times, ids, positions = read_rows(data, {} if columns is None else columns, decimal)
        self.ids, tracks = np.unique(ids, return_inverse=True)
        order = np.lexsort((times, tracks))
        self._times, self._tracks, self._positions = times[order], tracks[order], positions[order]
        self._grid: Grid | None = None

    def __repr__(self) -> str:
        span = f"{self._times.min():g} to {self._times.max():g}"
        return f"<Tracks: {len(self.ids):,} ids, {len(self._times):,} rows, times {span}>"

    @cached_property
    def dt(self) -> float:
        """The usual time between two rows of a track."""
        return usual_step([self])

    def grid(self, dt: float) -> "Grid":
        if self._grid is None or self._grid.dt != dt:
            self._grid = Grid(self, dt)
        return self._grid

    def positions(self, times: Any, ids: Any) -> np.ndarray:
        """[ids,times,2]: where each track was seen at each time, and NaN where it was not."""
        grid, times = self.grid(self.dt), np.reshape(times, -1)
        if times.dtype.kind not in "fiu":
            raise InputError("times must be numbers, as a forecast's are; dates count as seconds from the earliest")
        tracks = pd.Index(self.ids).get_indexer(np.reshape(ids, -1))
        if (tracks < 0).any():
            raise InputError(f"there is no track with the id {np.reshape(ids, -1).tolist()[tracks.argmin()]!r}")
        steps, on_beat = grid.steps_of(times.astype(np.float64))
        found, seen = grid.look_up(tracks[:, None] * STRIDE + steps)
        return np.where((seen & on_beat)[..., None], found, np.nan)

    def resample(self, dt: float, longest: float | None = None) -> "Tracks":
        """These tracks at the multiples of `dt`, on straight lines between rows that are at most `longest` apart.

        `longest` is by default three steps, or three of the tracks' own if those are longer. A position draws on
        the row after it, so cut a recording before resampling it to forecast from its middle.
        """
        dt = checked_dt(dt)
        longest = 3 * max(dt, self.dt) if longest is None else number("longest", longest, 0, whole=False)
        rows = pd.DataFrame(self._positions).dropna().groupby(self._tracks[~np.isnan(self._positions[:, 0])])
        parts, size = [], 0.0
        for track, own in rows:
            own = own.groupby(self._times[own.index]).mean()  # rows at one time become one
            times = own.index.to_numpy()
            slack = 1e-6 * dt + 2 * np.spacing(np.abs(times).max())
            if (size := size + np.ptp(times) / dt) > MAX_RESAMPLED:
                raise InputError(f"a step of {dt:g} gives more than {MAX_RESAMPLED:,} rows; check the unit of dt")
            even = dt * np.arange(np.ceil((times[0] - slack) / dt), np.floor((times[-1] + slack) / dt) + 1)
            before = (np.searchsorted(times, even + slack, "right") - 1).clip(0)
            after = np.searchsorted(times, even - slack).clip(max=len(times) - 1)
            even = even[times[after] - times[before] <= longest + slack]
            x, y = (np.interp(even, times, own[axis]) for axis in own)
            parts.append((even, self.ids[[track]].repeat(len(even)), x, y))
        columns = dict(zip(TITLES, map(np.concatenate, zip(*parts, strict=True)), strict=True))
        if not len(columns["time"]):
            raise InputError(f"no multiple of {dt:g} lies between two rows of a track; check dt and longest")
        return Tracks(columns, self.shapes)

    def windows(self, history: int, horizon: int, dt: float | None = None) -> Windows:
        """Every stretch of `history` + `horizon` steps in which a track is seen throughout, to score forecasts on."""
        history, horizon = number("history", history, 1), number("horizon", horizon, 1)
        grid = self.grid(self.dt if dt is None else checked_dt(dt))
        last = history + horizon - 1
        starts = np.flatnonzero(grid.keys[last:] - grid.keys[:-last] == last)
        starts = starts[np.argsort(grid.keys[starts] % STRIDE, kind="stable")]
        tracks, steps = np.divmod(grid.keys[starts + history - 1], STRIDE)
        paths = grid.positions[starts[:, None] + np.arange(last + 1)]
        times = grid.times[np.searchsorted(grid.steps, steps)]
        return Windows(times, self.ids[tracks], paths[:, :history], paths[:, history:])


class Grid:
    """A recording in whole steps. Each time's step depends only on earlier times, so a clock's drift does no harm."""

    def __init__(self, tracks: Tracks, dt: float) -> None:
        self.dt = dt
        self.times, instants = np.unique(tracks._times, return_inverse=True)
        gaps = np.diff(self.times) / dt
        if gaps.sum() > STRIDE / 4:
            raise InputError(f"the times span more than {STRIDE // 4:,} steps of {dt:g}; look for a mistyped time")
        if (uneven := ~_on_beat(gaps)).any():
            before, time = self.times[uneven.argmax() :][:2]
            raise InputError(
                f"the time {time:.15g} comes {time - before:.6g} after the one before, which is no whole number of "
                f"steps of {dt:g}; {_resample(dt)}"
            )
        self.steps = np.concatenate([[0], gaps.round().cumsum()]).astype(np.int64)  # of each of `times`
        seen = np.flatnonzero(~np.isnan(tracks._positions[:, 0]))
        self.keys = (tracks._tracks * STRIDE + self.steps[instants])[seen]  # sorted
        self.positions = tracks._positions[seen]
        self._check_steps(tracks, seen)

    def _check_steps(self, tracks: Tracks, seen: np.ndarray) -> None:
        """Rounding each gap between times must not have changed any track's own pace."""
        dt, apart, elapsed = self.dt, np.diff(self.keys), np.diff(tracks._times[seen]) / self.dt
        if ((apart < STRIDE // 2) & (np.abs(elapsed - apart) > 2 * SLACK + 0.3 * apart)).any():
            raise InputError(f"the tracks do not share one clock with steps of {dt:g}; {_resample(dt)}")
        if (twice := apart == 0).any():
            row = seen[twice.argmax() + 1]
            raise InputError(
                f"the id {tracks.ids[tracks._tracks[row]].item()!r} has two rows within one step of {dt:g} at time "
                f"{tracks._times[row]:.15g}; keep one row for each step, and pass separate recordings as a list"
            )
        if (apart < STRIDE // 2).sum() >= TELLING and apart.min() > 1:
            raise InputError(
                f"the rows of a track come {apart.min() * dt:g} or more apart, but a step is {dt:g}; check the unit "
                "of the times, or fit a predictor at these tracks' own step"
            )
        if (single := apart == 1).any():
            pace, count = elapsed[single].mean(), len(np.unique(self.keys[1:][single] % STRIDE))
            if abs(pace - 1) > DRIFT + SLACK / math.sqrt(count):  # a shaky clock's errors cancel over many steps
                raise InputError(f"the rows of a track come {pace * dt:.4g} apart, not {dt:g}; {_resample(dt)}")

    def step_at(self, time: Any, patience: int) -> int:
        first, last = self.times[0], self.times[-1] + patience * self.dt
        if not isinstance(time, Real) or not first - SLACK * self.dt <= float(time) <= last + SLACK * self.dt:
            raise InputError(f"cannot forecast at time {time!r}: give a number from {first:.15g} to {last:.15g}")
        steps, on_beat = self.steps_of(np.array([time], np.float64))
        if not on_beat[0]:
            raise InputError(f"the time {time!r} lies between two steps of {self.dt:g}; give the time of a row")
        return int(steps[0])

    def steps_of(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The nearest step [T] to each time, and whether the time lies on it [T]."""
        before = (np.searchsorted(self.times, times, "right") - 1).clip(0)
        gaps = np.nan_to_num((times - self.times[before]) / self.dt, nan=0.5).clip(-STRIDE / 4, STRIDE / 4)
        return self.steps[before] + gaps.round().astype(np.int64), _on_beat(np.abs(gaps))

    def look_up(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Positions [...,2], 0 where not seen, and seen [...]."""
        rows = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        seen = self.keys[rows] == keys
        return np.where(seen[..., None], self.positions[rows], 0.0), seen


def usual_step(recordings: Sequence[Tracks]) -> float:
    """The shortest common time between a track's rows; longer ones are gaps."""
    gaps = np.concatenate([np.diff(one._times)[np.diff(one._tracks) == 0] for one in recordings])
    gaps = gaps[gaps > 0]
    if not len(gaps):
        raise InputError("no id has rows at two different times, so there are no tracks; check the id and time columns")
    short = np.quantile(gaps, 0.2, method="lower")
    dt = float(gaps[np.abs(gaps / short - 1) < 0.5].mean())
    if math.isclose(plain := float(f"{dt:.2g}"), dt, rel_tol=1e-6):  # 0.003 is not 333 Hz
        return plain
    rate = round(1 / dt)  # 30 Hz is written as 0.033 and 0.067
    return 1 / rate if abs(rate * dt - 1) < 0.005 else float(f"{dt:.4g}")


def checked_dt(dt: Any) -> float:
    return number("dt", dt, 1e-15, 1e15, whole=False)


def _resample(dt: float) -> str:
    return f"put them on an even clock with Tracks(...).resample({dt:.15g})"


def _on_beat(gaps: np.ndarray) -> np.ndarray:
    """A long gap gets 1% more slack, as dt itself was measured."""
    return np.abs(gaps - gaps.round()) <= SLACK + 0.01 * gaps


def _checked_shapes(shapes: Mapping[str, float]) -> dict[str, float]:
    example = "as in {'pond.x': 2, 'pond.y': 0, 'pond.r': 1}"
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes maps signal names to numbers, {example}; got a {type(shapes).__name__}")
    for name, value in shapes.items():
        if not isinstance(name, str) or not isinstance(value, Real) or not math.isfinite(value):
            raise InputError(f"shapes maps signal names to finite numbers, {example}; got {name!r}: {value!r}")
        if name.partition(".")[0] in ("self", "others"):
            raise InputError(f"the shape {name!r} needs another name: in rules, self and others are the tracks")
    return {name: float(shapes[name]) for name in sorted(shapes)}
