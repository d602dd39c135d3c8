"""What the two kinds of log file have in common."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import numpy as np

_UNIT = re.compile(r"(.+?) ?[(\[]([^()\[\]]*)[)\]]")


class Table(Protocol):
    """Named columns of one length. A column is converted, and can be found wrong, only when it is asked for."""

    @property
    def names(self) -> Sequence[str]: ...

    def load(self, used: Sequence[str]) -> None:
        """Called once, before any column is asked for."""

    def numbers(self, name: str) -> np.ndarray:
        """[rows], with no NaN."""

    def cells(self, name: str) -> np.ndarray:
        """[rows], as they are stored."""

    def place(self, row: int) -> str:
        """Where the user finds a row."""


def split_unit(title: str) -> tuple[str, str]:
    """`speed (m/s)` as ("speed", "m/s")."""
    match = _UNIT.fullmatch(title) if title.endswith((")", "]")) and len(title) < 200 else None
    return (match[1], match[2].strip()) if match else (title, "")


def titles_by_name(titles: Sequence[str]) -> dict[str, str]:
    """A column goes by its title, and by its title without the unit where that is unambiguous."""
    counts = Counter(split_unit(title)[0] for title in titles)
    short = {name: title for title in titles if counts[name := split_unit(title)[0]] == 1}
    return short | {title: title for title in titles}
