"""CSV and TSV files as people save them."""

import csv
import re
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pandas as pd

from stlgym.errors import InputError
from stlgym.stl.logs.table import split_unit
from stlgym.stl.source import shorten

HEAD_ROWS = 200  # the header lies within these, and they decide the delimiter and the decimal mark
MAX_COLUMNS = 100_000
DELIMITERS = (",", "\t", ";", "|", " ")
TRUTHS = {"true": "1", "false": "0", "yes": "1", "no": "0", "on": "1", "off": "0"}
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[\d.,]+([eE][-+]?\d+)?")
_FAILED_CELL = r"#[^\sa-z1-9]*"  # a spreadsheet's #VALUE! or #DIV/0!, which is no comment
_NOT_UNITS = {*TRUTHS, "nan", "na", "n/a", "null", "none", "inf", "-inf"}
_RATE = re.compile(r"1/[a-z]+")  # a unit, though it starts as a number does
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


class _Layout(NamedTuple):
    delimiter: str
    header: int  # index of its row
    titles: list[str]
    sample: list[list[str]]  # the first rows below it


class Delimited:
    """`expected` holds names that the header probably has. They tell it from the title rows above it."""

    def __init__(self, path: Path, expected: Collection[str], decimal: str | None) -> None:
        self.path, self.decimal = path, decimal
        with self.opened() as file:
            head = list(islice(file, HEAD_ROWS))
        if any("\0" in line for line in head):
            raise self.not_text()
        layout = _find_header(head, expected)
        if layout is None:
            raise InputError(f"{path} has no header; its first row must name the columns, as in time,speed")
        only_comments = len(head) == HEAD_ROWS and all(line.strip()[:1] in ("", "#") for line in head)
        if only_comments and not _matches(_words(layout.titles), expected):
            raise InputError(f"{path} has no header in its first {HEAD_ROWS} rows; remove some comments above it")
        if len(layout.titles) > MAX_COLUMNS:
            raise InputError(f"{path} has more than {MAX_COLUMNS:,} columns; put each sample in a row of its own")
        self.layout, self.names = layout, [title for title in layout.titles if title]
        self.frame = pd.DataFrame()

    @contextmanager
    def opened(self) -> Iterator[TextIO]:
        try:
            with self.path.open(encoding="utf-8-sig") as file:
                yield file
        except UnicodeDecodeError:
            raise self.not_text() from None

    def not_text(self) -> InputError:
        return InputError(f"{self.path} is not UTF-8 text; save it as 'CSV UTF-8', or as an .npz file")

    def load(self, used: Sequence[str]) -> None:
        self.decimal = self.decimal or self.guess_decimal(used)
        frame, width = self.read(), len(self.layout.titles)
        skipped = np.ones(len(frame), bool)
        for column in frame.columns:  # a row is blank if every cell is; most rows drop out at the first
            cells = frame[column][skipped]
            skipped[skipped] = cells.isna() if _is_numeric(cells) else _stripped(cells) == ""
        if not _is_numeric(frame[0]):
            first = _stripped(frame[0])
            failed = first.str.fullmatch(_FAILED_CELL) & (frame[1].notna() | (width == 1))
            skipped |= (first.str.startswith("#") & ~failed).to_numpy()
        self.frame = frame[~skipped] if skipped.any() else frame
        extra = self.frame[width].dropna()
        if len(extra := extra[_stripped(extra) != ""]):
            raise self.too_wide(int(extra.index[0]) + self.layout.header + 2)
        if self.layout.delimiter == " " and (short := self.frame[width - 1].isna()).any():
            raise InputError(
                f"{self.place(int(short.argmax()))}: fewer cells than the header's {width}, and spaces do not show "
                "which is missing; separate the cells by commas or tabs"
            )
        if not len(self.frame):
            raise InputError(f"{self.path} has no rows below its header")

    def read(self) -> pd.DataFrame:
        """Every row below the header, with one spare column that catches rows with too many cells."""
        delimiter, header, titles, _ = self.layout
        with self.opened() as file, warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.ParserWarning)  # about cells past the spare column
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # `numbers` converts mixed columns
            next(islice(_rows(file, delimiter), header, None))
            try:
                return pd.read_csv(
                    file,
                    sep=r"\s+" if delimiter == " " else delimiter,
                    header=None,
                    names=range(len(titles) + 1),
                    index_col=False,
                    decimal=self.decimal,
                    skipinitialspace=True,
                    skip_blank_lines=False,  # so that the index counts rows as the user does
                    keep_default_na=False,
                    na_values=[""],
                )
            except pd.errors.ParserError as error:
                if wide := re.search(r"in line (\d+), saw", str(error)):
                    raise self.too_wide(int(wide[1]) + header + 1) from None
                raise InputError(f"{self.path} is not a table; look for an unclosed quote ({error})") from None

    def too_wide(self, row: int) -> InputError:
        hint = "; with decimal commas, separate the columns by semicolons" * (self.layout.delimiter == ",")
        header = f"the header in row {self.layout.header + 1}, which has {len(self.layout.titles)}"
        return InputError(f"{self.path}, row {row}: more cells than {header}{hint}")

    def guess_decimal(self, used: Sequence[str]) -> str:
        columns = [self.layout.titles.index(name) for name in used]
        cells = [row[column] for row in self.layout.sample for column in columns if column < len(row)]
        commas, points = ([cell for cell in cells if mark in cell and _NUMBER.fullmatch(cell)] for mark in ",.")
        anywhere = ("," in cell and _NUMBER.fullmatch(cell) for row in self.layout.sample for cell in row)
        if points and not commas and all(map(_THOUSANDS.fullmatch, points)) and any(anywhere):
            raise InputError(
                f"{self.path}: other columns have commas in their numbers, so the point in {points[0]!r} may mark "
                "thousands; pass --decimal . or save the log without thousands separators"
            )
        if not commas:
            return "," if self.layout.delimiter == ";" and not points else "."
        if not all(map(_THOUSANDS.fullmatch, commas)) or (self.layout.delimiter == ";" and not points):
            return ","
        if points:
            return "."
        raise InputError(
            f"{self.path}: the comma in {commas[0]!r} may mark decimals or thousands; "
            "pass --decimal , or save the log without thousands separators"
        )

    def column(self, name: str) -> pd.Series:
        if self.names.count(name) > 1:
            raise InputError(f"{self.path} has several columns called {name!r}; rename all but one")
        return self.frame[self.layout.titles.index(name)]

    def numbers(self, name: str) -> np.ndarray:
        cells = self.column(name)
        values = cells.to_numpy(np.float64) if _is_numeric(cells) else self.convert(cells)
        if np.isnan(values).any():
            row = int(np.isnan(values).argmax())
            raise InputError(f"{self.place(row)}: {self.complaint(name, _stripped(cells.iloc[[row]]).iloc[0])}")
        return values

    def convert(self, cells: pd.Series) -> np.ndarray:
        """Cells that the parser left as text, with NaN for those that are no number. Each text is read once."""
        codes, distinct = pd.factorize(cells, use_na_sentinel=False)
        return np.array([self.number(cell) for cell in distinct.tolist()], np.float64)[codes]

    def number(self, cell: object) -> float:
        if isinstance(cell, float):
            return cell
        text = str(cell).strip().lower().replace("\N{MINUS SIGN}", "-")
        if self.other_mark not in text and "_" not in text:
            with suppress(ValueError):
                return float(TRUTHS.get(text, text).replace(",", "."))
        return np.nan

    @property
    def other_mark(self) -> str:
        return "." if self.decimal == "," else ","

    def complaint(self, name: str, cell: str) -> str:
        if not cell:
            return f"the column {name!r} has no value; fill it in, or remove the row"
        found = f"the column {name!r} holds {shorten(cell)!r}"
        if self.other_mark in cell and _NUMBER.fullmatch(cell):
            return (
                f"{found}, but the decimal mark was taken to be {self.decimal!r}; "
                "use one mark and no thousands separators, or name the mark with --decimal"
            )
        return f"{found}, which is not a number or true/false; correct it, or remove the row"

    def cells(self, name: str) -> np.ndarray:
        cells = self.column(name)
        return cells.to_numpy() if _is_numeric(cells) else _stripped(cells).to_numpy(object)

    def place(self, row: int) -> str:
        return f"{self.path}, row {self.frame.index[row] + self.layout.header + 2}"


def _is_numeric(cells: pd.Series) -> bool:
    return cells.dtype.kind in "fiub"


def _stripped(cells: pd.Series) -> pd.Series:
    return cells.astype("string").fillna("").str.strip().astype(str)


def _rows(lines: Iterator[str] | list[str], delimiter: str) -> Iterator[list[str]]:
    for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
        yield [cell.strip() for cell in row if cell or delimiter != " "]


def _find_header(head: list[str], expected: Collection[str]) -> _Layout | None:
    """The row and delimiter that give most expected names; failing that, most words."""
    best, layout = (0, 0), None
    for delimiter in DELIMITERS:
        if delimiter == " " and best[0]:
            break  # any title splits into words at its spaces, so they are the last resort
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(_rows(head, delimiter))
        for index, row in enumerate(rows):
            titles = [row[0].lstrip("#").strip(), *row[1:]] if row else []  # numpy.savetxt writes "# time,x"
            titles = _spaced_titles(titles) if delimiter == " " else titles
            words = _words(titles)
            matches = _matches(words, expected)
            score = (matches, len(words) if matches or delimiter != " " else 0)
            if score > best:
                best, layout = score, _Layout(delimiter, index, titles, rows[index + 1 :])
    return layout and _with_units(layout)


def _words(titles: list[str]) -> list[str]:
    return [split_unit(title)[0].lower() for title in titles if title and not _NUMBER.fullmatch(title)]


def _matches(words: list[str], expected: Collection[str]) -> int:
    return len({word for word in words if word in expected or word.partition(".")[0] in expected})


def _spaced_titles(words: list[str]) -> list[str]:
    """Where spaces separate the cells, a unit such as `(m)` belongs to the word before it."""
    titles: list[str] = []
    for word in filter(None, words):
        if titles and word.startswith(("(", "[")):
            titles[-1] += f" {word}"
        else:
            titles.append(word)
    return titles


def _with_units(layout: _Layout) -> _Layout:
    """Joins a row of units to the header above it."""
    units = [cell.strip("()[]") for cell in next(iter(layout.sample), [])]
    is_data = any(
        (_NUMBER.match(cell) and not _RATE.fullmatch(cell)) or cell.lower() in _NOT_UNITS or cell.startswith("#")
        for cell in units
    )
    if is_data or len(units) != len(layout.titles) or len(list(filter(None, units))) < 2:
        return layout
    titles = [
        f"{title} ({unit})" if title and unit else title for title, unit in zip(layout.titles, units, strict=True)
    ]
    return _Layout(layout.delimiter, layout.header + 1, titles, layout.sample[1:])
