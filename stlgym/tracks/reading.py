"""The columns time, id, x and y, from a file, a DataFrame or arrays."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from stlgym.errors import InputError, suggest
from stlgym.stl.logs import clock
from stlgym.stl.logs.archive import Archive
from stlgym.stl.logs.delimited import Delimited
from stlgym.stl.logs.table import Table, split_unit
from stlgym.stl.source import shorten

TITLES = {
    "time": (*clock.NAMES, "frame", "frame_id", "step"),
    "id": ("id", "track_id", "trackid", "track", "agent_id", "agent", "object_id", "pedestrian_id", "ped_id"),
    "x": ("x", "pos_x", "position_x", "x_m"),
    "y": ("y", "pos_y", "position_y", "y_m"),
}
GAPS = ("", "nan", "na", "n/a", "#n/a", "null", "none")  # what a position that was not seen is written as
_CLOCK_TIME, _STAMP = re.compile(r"\d+:\d\d"), re.compile(r"\d[-/:]\d")
_HEADER = "as in time,id,x,y; or pass numpy.loadtxt(path), if its columns are in that order"
# The log reader's advice names the options of `stlgym check`.
_ADVICE = {
    r", or pass --time none with --dt": "",
    r"--decimal( ,)?": "decimal=','",
    r"as in time,speed": _HEADER,
    r"speed=\.\.\.": "id=..., x=..., y=...",
    r"the spec's signals": "tracks",
}


class Rows(NamedTuple):
    times: np.ndarray  # [rows]
    ids: np.ndarray  # [rows]: numbers or text
    positions: np.ndarray  # [rows,2], NaN in a gap


class _Arrays:
    """Columns in memory, as a Table."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, list | tuple) and data and all(isinstance(row, Mapping) for row in data):
            data = pd.DataFrame(data)
        if isinstance(data, pd.DataFrame) and list(data) != list(range(len(TITLES))):
            data = data.reset_index([name for name in data.index.names if name and name not in data])
        elif isinstance(data, np.ndarray) and data.dtype.names:
            data = {name: data[name] for name in data.dtype.names}
        elif not isinstance(data, Mapping):
            data = dict(zip(TITLES, _four_columns(data).T, strict=True))
        self.data, self.names = data, [name for name in data if isinstance(name, str)]
        self.arrays: dict[str, np.ndarray] = {}

    def load(self, used: Sequence[str]) -> None:
        for name in used:
            column = self.data[name]
            if np.ndim(column) != 1 or len(column) != len(self.data[used[0]]):
                raise InputError(f"the columns must be flat and of one length, but {name!r} is {np.shape(column)}")
            self.arrays[name] = pd.Series(column).infer_objects().to_numpy()
        if not len(self.arrays[used[0]]):
            raise InputError("the tracks have no rows")

    def cells(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def numbers(self, name: str) -> np.ndarray:
        return _numbers(self, name, np.zeros(len(self.arrays[name]), bool))

    def place(self, row: int) -> str:
        return f"the tracks' row {row}"


def read_rows(data: Any, columns: Mapping[str, str], decimal: str | None) -> Rows:
    """`columns` gives the title of any of time, id, x and y that has an unusual one."""
    if not isinstance(columns, Mapping) or not all(key in TITLES and isinstance(columns[key], str) for key in columns):
        raise InputError(f"columns maps time, id, x or y to a title, as in {{'id': 'person'}}; got {columns!r}")
    if decimal not in (None, ".", ","):
        raise InputError(f"decimal must be '.' or ',', not {decimal!r}")
    try:
        return _read(_open(data, columns, decimal), columns)
    except InputError as error:
        message = str(error)
        for theirs, ours in _ADVICE.items():
            message = re.sub(theirs, ours, message)
        raise InputError(message) from None


def _open(data: Any, columns: Mapping[str, str], decimal: str | None) -> Table:
    if not isinstance(data, str | os.PathLike):
        return _Arrays(data)
    path = Path(data)
    if not path.is_file():
        raise InputError(f"cannot read the tracks {str(path)!r}: there is no such file")
    expected = {*(title for titles in TITLES.values() for title in titles), *map(str.lower, columns.values())}
    if path.suffix.lower() == ".npz":
        return Archive(path)
    table = Delimited(path, expected, decimal)
    if not any(character.isalpha() for name in table.names for character in name):
        raise InputError(f"{path} has no header; its first row must name the columns, {_HEADER}")
    return table


def _read(table: Table, columns: Mapping[str, str]) -> Rows:
    time, track, x, y = titles = [_title(table.names, role, columns.get(role)) for role in TITLES]
    if len(set(titles)) < len(titles):
        raise InputError(f"time, id, x and y need a column each, but are {', '.join(titles)}; correct columns=")
    if len({split_unit(title)[1].lower() for title in (x, y)} - {""}) > 1:
        raise InputError(f"the columns {x!r} and {y!r} have different units; convert one of them")
    episodes = [title for title in table.names if title.lower() == "episode"]
    table.load(titles + episodes)
    if episodes and len(pd.unique(table.cells(episodes[0]))) > 1:
        raise InputError(f"the column {episodes[0]!r} holds several recordings; pass a list, with one table for each")
    times, ids = _times(table, time), _ids(table, track)
    positions = np.stack([_numbers(table, title, _blank(table.cells(title), GAPS)) for title in (x, y)], -1)
    positions[np.isnan(positions).any(-1)] = np.nan
    if np.isnan(positions).all():
        raise InputError(f"no row has a position in both {x!r} and {y!r}")
    return Rows(times, ids, positions)


def _title(names: Sequence[str], role: str, asked: str | None) -> str:
    if asked is not None:
        if asked not in names:
            raise InputError(f"the tracks have no column {asked!r}{suggest(asked, names)}")
        return asked
    if role == "time" and (title := clock.find_time(names, [])):
        return title
    for usual in TITLES[role]:
        found = [name for name in names if re.sub(r"[ .-]", "_", split_unit(name.strip())[0].lower()) == usual]
        if len(found) > 1:
            raise InputError(f"both {found[0]!r} and {found[1]!r} could be {role}; rename one, or choose with columns=")
        if found:
            return found[0]
    listed = shorten(", ".join(names), 200) or "no named ones"
    raise InputError(f"the tracks have no {role} column (they have {listed}); name it: columns={{{role!r}: 'TITLE'}}")


def _four_columns(data: Any) -> np.ndarray:
    try:
        array = np.asarray(data, object if isinstance(data, list | tuple) else None)
    except ValueError:
        array = np.empty(0)
    if array.ndim != 2 or array.shape[1] != 4:
        found = f"an array of shape {list(array.shape)}" if array.ndim else f"a {type(data).__name__}"
        raise InputError(f"tracks are a file, a DataFrame, a dict of columns or rows of (time, id, x, y), not {found}")
    return np.where(data.mask, np.nan, array) if np.ma.isMaskedArray(data) else array


def _times(table: Table, title: str) -> np.ndarray:
    """Dates and clock times count from the earliest, so that the order of the rows does not matter."""
    times, cells = clock.read_times(table, title).astype(np.float64), table.cells(title)
    if _CLOCK_TIME.match(str(cells[0])) and np.ptp(times) > clock.DAY / 2 and (np.diff(times) < 0).any():
        raise InputError(f"the column {title!r} does not tell the days apart; add dates, or sort the rows by time")
    return times - times.min() if cells.dtype.kind in "mM" or _STAMP.search(str(cells[0])) else times


def _blank(cells: np.ndarray, words: Sequence[str]) -> np.ndarray:
    missing = np.asarray(pd.isna(cells))
    if cells.dtype.kind in "OU":
        return missing | pd.Series(cells).astype(str).str.strip().str.lower().isin(words).to_numpy()
    return missing


def _ids(table: Table, title: str) -> np.ndarray:
    cells = table.cells(title)
    if (missing := _blank(cells, [""])).any():
        raise InputError(f"{table.place(int(missing.argmax()))}: the column {title!r} has no value; fill it in")
    if cells.dtype.kind not in "fiu":
        cells = np.char.strip(cells.astype(str))
        return cells.astype(np.int64) if pd.Series(cells).str.fullmatch(r"0|-?[1-9][0-9]{0,17}").all() else cells
    whole = cells.dtype.kind == "f" and (np.abs(cells) < 2**53).all() and (cells == cells.round()).all()
    if isinstance(table, Delimited) and cells.dtype.kind == "f" and not whole:
        raise InputError(
            f"the ids in {table.path} were read as numbers, which would make 1.1 and 1.10 one track; "
            f"pass pandas.read_csv(path, dtype={{{title!r}: str}})"
        )
    return cells.astype(np.int64) if whole else cells


def _numbers(table: Table, title: str, gaps: np.ndarray) -> np.ndarray:
    """Finite numbers, but NaN in the gaps."""
    cells = table.cells(title)
    if cells.dtype.kind in "mMb":
        raise InputError(f"the column {title!r} holds {cells.dtype.name} values, not numbers; check the columns' order")
    if isinstance(table, Delimited) and cells.dtype.kind == "O":
        values = table.convert(table.column(title))
    else:
        values = pd.to_numeric(pd.Series(cells), errors="coerce").to_numpy(np.float64, na_value=np.nan)
    if (bad := ~np.isfinite(values) & ~gaps).any():
        row = int(bad.argmax())
        problem = f"the column {title!r} holds {shorten(str(cells[row]))!r}; write a finite number, or remove the row"
        if isinstance(table, Delimited) and np.isnan(values[row]):
            problem = table.complaint(title, str(cells[row]))
        raise InputError(f"{table.place(row)}: {problem}")
    return values
