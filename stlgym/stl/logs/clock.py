"""A log's time column: its values, whether they are even, and the dt that they stand for."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from stlgym.errors import InputError
from stlgym.stl.logs.table import Table, split_unit

NAMES = ("time", "timestamp", "time_stamp", "datetime", "t")
SECONDS = {
    spelling: seconds
    for seconds, spellings in [
        (1.0, "s sec secs second seconds"),
        (1e-3, "ms msec msecs millis millisecond milliseconds"),
        (1e-6, "us \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s usec usecs micros microsecond microseconds"),
        (1e-9, "ns nsec nsecs nanos nanosecond nanoseconds"),
        (60.0, "min mins minute minutes"),
        (3600.0, "h hr hrs hour hours"),
        (86400.0, "d day days"),
    ]
    for spelling in spellings.split()
}
DAY = SECONDS["day"]
LATEST = 1e300  # differences of larger times overflow
JITTER = 0.01  # of dt: how far a sample may lie from its place
_CALENDAR = re.compile(r"\d{4}[-/]\d\d?[-/]\d|\d+[-/.]\d+[-/.]\d")
_DURATION = re.compile(r"\d+:\d\d:\d\d")
_MINUTES = re.compile(r"\d+:\d\d[.,]\d")  # as spreadsheets save fractions of a second; 12:30 alone could be hours


def _stem_and_unit(title: str) -> tuple[str, str]:
    stem, unit = split_unit(title)
    before, _, suffix = stem.rpartition("_")
    return (before, suffix) if before and not unit and suffix.lower() in SECONDS else (stem, unit)


def unknown_unit(title: str, cells: np.ndarray) -> str:
    """The unit in a column's title, if its numbers cannot be converted from that to seconds."""
    unit = _stem_and_unit(title)[1]
    return unit if unit.lower() not in SECONDS and cells.dtype.kind in "fiu" else ""


def find_time(titles: Sequence[str], signals: Sequence[str]) -> str | None:
    """A capital T that the spec reads is a signal, such as a temperature."""
    stems = {title: _stem_and_unit(title)[0] for title in titles}
    clocks = [
        title for title, stem in stems.items() if stem.lower() in NAMES and not (stem == "T" and title in signals)
    ]
    return min(clocks, key=lambda title: NAMES.index(stems[title].lower()), default=None)


def read_times(table: Table, title: str) -> np.ndarray:
    """[rows]: numbers in seconds if the title names a unit, and dates or clock times in seconds from the first."""
    cells = table.cells(title)
    first = str(cells[0])
    of_day = _DURATION.match(first) or _MINUTES.match(first)
    if cells.dtype.kind == "m":
        stamps = pd.to_timedelta(cells)
    elif of_day:
        hours = "" if _DURATION.match(first) else "0:"
        stamps = pd.to_timedelta([hours + str(cell).replace(",", ".") for cell in cells], errors="coerce")
    elif cells.dtype.kind == "M" or _CALENDAR.match(first):
        stamps = pd.to_datetime(cells, format="ISO8601", utc=True, errors="coerce")
    else:
        times, scale = table.numbers(title), SECONDS.get(_stem_and_unit(title)[1].lower(), 1.0)
        if (huge := np.abs(times.astype(np.float64)) > LATEST).any():
            raise InputError(f"{table.place(int(huge.argmax()))}: the time is {times[huge][0]:g}; correct it")
        return times if scale == 1 else times / (1 / scale)
    if stamps.hasnans:
        row = int(stamps.isna().argmax())
        raise InputError(
            f"{table.place(row)}: cannot read the time {str(cells[row])!r}; "
            "write seconds, 12:30:05.2 or 2025-01-31 12:30:05.2, or pass --time none with --dt"
        )
    if of_day:  # a clock starts again at midnight
        wraps = np.diff(stamps.total_seconds(), prepend=0.0) < -DAY / 2
        stamps += pd.to_timedelta(wraps.cumsum(), unit="D")
    return np.asarray((stamps - stamps[0]) / pd.Timedelta(seconds=1), np.float64)


def even_step(table: Table, times: np.ndarray, episodes: list[np.ndarray]) -> tuple[float, float] | None:
    """dt and how far it may be off, or None if no episode has two rows. `episodes` lists the rows of each."""
    noise = 4 * float(np.spacing(np.abs(times).max())) if times.dtype.kind == "f" else 0.0
    times = times.astype(np.float64)
    later = np.concatenate([rows[1:] for rows in episodes])
    if not len(later):
        return None
    gaps = np.concatenate([np.diff(times[rows]) for rows in episodes])
    if (gaps <= 0).any():
        row = int(later[(gaps <= 0).argmax()])
        raise InputError(
            f"{table.place(row)}: the time {times[row]:.15g} is not later than the one before; sort the rows and "
            "remove repeats, or number separate runs in a column called 'episode'"
        )
    usual = float(np.quantile(gaps, 0.5, method="lower"))
    slack = min(max(JITTER * usual, _rounding(times, usual)) + noise, usual / 4)
    if (uneven := np.abs(gaps - usual) > 2 * slack).any():
        at = int(uneven.argmax())
        raise _uneven(table, int(later[at]), f"it comes {gaps[at]:.6g} after the row before, and most come {usual:.6g}")
    dt = float(gaps.mean())
    drift = np.concatenate(
        [np.abs(times[rows[1:]] - times[rows[0]] - dt * np.arange(1, len(rows))) for rows in episodes]
    )
    if drift.max() > 2 * slack:
        raise _uneven(table, int(later[drift.argmax()]), f"it lies {drift.max():.6g} off an even step of {dt:.6g}")
    doubt = (2 * float(drift.max()) + noise) * len(episodes) / len(gaps) + 1e-12 * dt
    return _simplest(dt, doubt), doubt


def _uneven(table: Table, row: int, problem: str) -> InputError:
    fix = "resample the log, or pass --time none with --dt to take its rows as even"
    return InputError(f"{table.place(row)}: uneven sampling: {problem}; {fix}")


def _rounding(times: np.ndarray, dt: float) -> float:
    """The error of times that were written with few decimals, such as 0.033 and 0.067, if it is small beside dt."""
    unit = 10.0 ** np.floor(np.log10(dt / 15))
    scaled = times[:1000] / unit
    return float(unit) / 2 if np.abs(scaled - scaled.round()).max() < 0.01 else 0.0


def _simplest(dt: float, doubt: float) -> float:
    """The step or rate with fewest digits that the times allow: 0.1 for 0.09999, and 1/30 for 0.03334."""
    for digits in range(12):
        for candidate in (float(f"{dt:.{digits}e}"), 1 / float(f"{1 / dt:.{digits}e}")):
            if abs(candidate - dt) <= doubt:
                return candidate
    return dt
