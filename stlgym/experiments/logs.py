"""A run's CSV logs. Rows are only ever appended, in the order of their first column, `step`."""

import csv
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from stlgym.errors import InputError

FORMAT = 1


def read_log(path: Path, columns: Sequence[str]) -> pd.DataFrame:
    """The rows that are whole. A kill or a full disk may have cut the last one short."""
    content = path.read_bytes() if path.exists() else b""
    whole = content[: content.rfind(b"\n") + 1]
    if whole.count(b"\n") < 2:
        return pd.DataFrame(columns=list(columns), dtype=float)
    try:
        table = pd.read_csv(io.BytesIO(whole))[list(columns)]
        table = table.apply(pd.to_numeric)
        if not table["step"].is_monotonic_increasing:
            raise ValueError("its steps are out of order")
    except (KeyError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    return table


class Log:
    """Opening it drops whatever was logged after `step`, the step of the checkpoint that training goes on from."""

    def __init__(self, path: Path, columns: Sequence[str], step: int) -> None:
        self.path, self._columns = path, columns
        self._waiting: list[Iterable[Any]] = []
        kept = int((read_log(path, columns)["step"] <= step).sum())
        if kept:
            os.truncate(path, sum(map(len, path.read_bytes().splitlines(keepends=True)[: kept + 1])))
        else:
            path.write_bytes(b"")
            self._waiting.append([*columns, "format"])

    def add(self, row: dict[str, Any]) -> None:
        self._waiting.append([*(row[column] for column in self._columns), FORMAT])

    def flush(self, sync: bool = False) -> None:
        """With `sync`, the rows are on the disk before whatever is written next."""
        with self.path.open("a", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(self._waiting)
            self._waiting.clear()
            if sync:
                file.flush()
                os.fsync(file.fileno())
