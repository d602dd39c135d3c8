"""NPZ files: one flat array for each column, or a single value for a column that never changes."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.lib.npyio import NpzFile

from stlgym.errors import InputError

NEWEST_FORMAT = 1  # of the files that `stlgym record` writes


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.arrays: dict[str, np.ndarray] = {}
        with self.opened() as archive:
            self.names = list(archive.files)
            version = np.asarray(archive.get("format", 0))
        if version.shape == () and version.dtype.kind in "iu" and version > NEWEST_FORMAT:
            raise InputError(f"{path} has format {version}, and this stlgym reads up to {NEWEST_FORMAT}; upgrade it")

    @contextmanager
    def opened(self) -> Iterator[NpzFile]:
        try:
            with self.path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
                yield archive
        except (BadZipFile, ValueError, EOFError, zlib.error, MemoryError) as error:
            fix = "write it with numpy.savez(path, time=..., speed=...), from arrays of numbers"
            raise InputError(f"cannot read {self.path} ({error}); {fix}") from None

    def load(self, used: Sequence[str]) -> None:
        with self.opened() as archive:
            arrays = {name: np.asarray(archive[name]) for name in used}
        lengths = {name: array.size for name, array in arrays.items() if array.ndim}
        if not any(lengths.values()):
            raise InputError(f"{self.path} has no samples of the spec's signals")
        longest = max(lengths, key=lengths.__getitem__)
        for name, array in arrays.items():
            if array.squeeze().ndim > 1:
                raise InputError(
                    f"{self.path}: {name!r} has shape {array.shape}; store one flat array for each signal, "
                    "and tell several traces apart with an array called 'episode'"
                )
            if array.ndim and array.size != lengths[longest]:
                raise InputError(f"{self.path}: {name!r} has {array.size} values, but {longest!r} {lengths[longest]}")
            self.arrays[name] = np.broadcast_to(array.reshape(-1), lengths[longest])

    def numbers(self, name: str) -> np.ndarray:
        values = self.arrays[name]
        if values.dtype.kind not in "fiub":
            raise InputError(f"{self.path}: {name!r} holds {values.dtype.name} values; store numbers or booleans")
        if np.isnan(values).any():
            raise InputError(f"{self.place(int(np.isnan(values).argmax()))}: {name!r} is NaN; fill it in")
        return values

    def cells(self, name: str) -> np.ndarray:
        values = self.arrays[name]
        return np.char.decode(values, "utf-8", "replace") if values.dtype.kind == "S" else values

    def place(self, row: int) -> str:
        return f"{self.path}, index {row}"
