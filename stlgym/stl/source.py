"""A spec's text, and errors that point into it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from stlgym.errors import SpecError

EXCERPT = 60  # characters shown on each side of the caret


class Mistake(Exception):
    """Something wrong at an offset in the text. `Source.error` turns it into what the user sees."""

    def __init__(self, message: str, at: int | None) -> None:
        super().__init__(message)
        self.message, self.at = message, at or 0


def shorten(text: str, limit: int = 80) -> str:
    """Text on one line of at most `limit` characters."""
    line = " ".join(text[: 4 * limit].split())
    return line if len(line) <= limit and len(text) <= 4 * limit else line[: limit - 3] + "..."


@dataclass(frozen=True)
class Source:
    text: str
    file: str | None = None

    @classmethod
    def of(cls, text: str, file: str | None = None) -> "Source":
        """Text as an editor may have saved it."""
        return cls(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"), file)

    @contextmanager
    def pointing(self) -> Iterator[None]:
        """Turns a `Mistake` into its error."""
        try:
            yield
        except Mistake as mistake:
            raise self.error(mistake) from None

    def line(self, at: int) -> int:
        return self.text.count("\n", 0, at) + 1

    def error(self, mistake: Mistake) -> SpecError:
        """The message with its line and column, and below it the line with a caret."""
        start = self.text.rfind("\n", 0, mistake.at) + 1
        first = max(start, mistake.at - EXCERPT)
        excerpt = self.text[first : mistake.at + EXCERPT].partition("\n")[0]
        excerpt = "".join(character if character.isprintable() else " " for character in excerpt)
        place = f"line {self.line(mistake.at)}, column {mistake.at - start + 1}"
        if self.file:
            place = f"{self.file}, {place}"
        return SpecError(f"{place}: {mistake.message}\n    {excerpt}\n    {' ' * (mistake.at - first)}^")
