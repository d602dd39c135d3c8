"""Reads what a spec needs from a log file."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from stlgym.errors import InputError, suggest
from stlgym.stl.logs import clock
from stlgym.stl.logs.archive import Archive
from stlgym.stl.logs.delimited import Delimited
from stlgym.stl.logs.table import Table, titles_by_name
from stlgym.stl.spec import ENDS, Spec

NO_TIME = "none"


class Episode(NamedTuple):
    label: int | float | str | None  # None in a log with no `episode` column
    start: float  # the time of its first sample
    steps: int
    signals: dict[str, np.ndarray]  # every column's name, so that shapes keep their kind; unused ones hold 0


class Log(NamedTuple):
    episodes: list[Episode]
    dt: float | None
    ends: str | None  # as recorded
    params: dict[str, float]  # likewise
    remarks: list[str]


def read_log(
    path: Path, spec: Spec, dt: float | None = None, time: str | None = None, decimal: str | None = None
) -> Log:
    """`dt` must agree with the time column. `time` names that column, or is "none"; `decimal` is "." or ","."""
    table = _open(path, spec, time, decimal)
    if not table.names:
        raise InputError(f"{path} has no columns")
    titles = titles_by_name(table.names)
    signals = {name: titles[name] for name in spec.reads(titles)}
    time = _time_column(path, titles, list(signals.values()), time)
    episode, ends = (
        next((title for title in table.names if title.lower() == key), None) for key in ("episode", "ends")
    )
    settings = {name: titles[f"param.{name}"] for name in spec.params if f"param.{name}" in titles}
    used = [title for title in dict.fromkeys([*signals.values(), time, episode, ends, *settings.values()]) if title]
    used = used or [table.names[0]]
    table.load(used)
    columns = {name: table.numbers(title) for name, title in signals.items()}
    count = len(table.cells(used[0]))
    groups = _episodes(table, episode) if episode else {None: np.arange(count)}
    times = clock.read_times(table, time) if time else None
    if times is not None and (measured := clock.even_step(table, times, list(groups.values()))):
        if dt is not None and abs(dt - measured[0]) > measured[1] + 1e-6 * dt:
            raise InputError(
                f"--dt is {dt:g}, but the column {time!r} of {path} steps by {measured[0]:.10g}; "
                "leave --dt out, or add --time none to ignore the column"
            )
        dt = dt or measured[0]
    episodes = []
    for label, rows in groups.items():
        values = dict.fromkeys(titles, np.broadcast_to(0.0, len(rows)))
        values |= {name: column[rows] if episode else column for name, column in columns.items()}
        episodes.append(Episode(label, 0.0 if times is None else float(times[rows[0]]), len(rows), values))
    recorded = str(table.cells(ends)[0]).lower() if ends else None
    remarks = []
    if time and (unit := clock.unknown_unit(time, table.cells(time))):
        remarks.append(f"{unit!r} is no unit of time that stlgym knows, so windows count in the unit of {time!r}")
    params = {name: _setting(table, title) for name, title in settings.items()}
    return Log(episodes, dt, recorded if recorded in ENDS else None, params, remarks)


def _open(path: Path, spec: Spec, time: str | None, decimal: str | None) -> Table:
    if not path.is_file():
        raise InputError(
            f"cannot read the log {str(path)!r}: {'it is not a file' if path.exists() else 'no such file'}"
        )
    if path.suffix.lower() == ".npz":
        return Archive(path)
    signals = [name.lower() for name in spec.program().signals]
    expected = {*signals, *(name.partition(".")[0] for name in signals), *clock.NAMES, (time or "time").lower()}
    return Delimited(path, expected, decimal)


def _setting(table: Table, title: str) -> float:
    values = table.numbers(title)
    if (changed := values != values[0]).any():
        raise InputError(f"{table.place(int(changed.argmax()))}: {title!r} changes; check one recording at a time")
    return float(values[0])


def _time_column(path: Path, titles: dict[str, str], signals: list[str], asked: str | None) -> str | None:
    if asked is None:
        return clock.find_time(list(titles.values()), signals)
    if asked != NO_TIME and asked not in titles:
        raise InputError(f"{path} has no time column {asked!r}{suggest(asked, titles)}")
    return titles.get(asked)


def _episodes(table: Table, title: str) -> dict[int | float | str | None, np.ndarray]:
    """The rows of each episode, in order of first appearance."""
    cells = table.cells(title)
    codes, labels = pd.factorize(cells)
    missing = (codes < 0) | np.array([label == "" for label in labels] + [False])[codes]
    if missing.any():
        raise InputError(f"{table.place(int(missing.argmax()))}: the column {title!r} has no value; fill it in")
    rows = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return dict(zip(map(_label, labels.tolist()), rows, strict=True))


def _label(cell: object) -> int | float | str:
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)
    return cell if isinstance(cell, int | float) else str(cell)
