"""The errors that bad input raises. The command line prints their message and no traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral
from typing import Any


class InputError(ValueError):
    """Something that the user supplied is wrong: an option, an action or a file."""


class SpecError(InputError):
    """A spec is wrong, or does not fit the signals that it was given."""


class ScenarioError(InputError):
    """A scenario is wrong, or its layout cannot be drawn."""


def is_whole(value: Any) -> bool:
    """Whether a value is an integer, Python's or NumPy's, and not a bool."""
    return isinstance(value, Integral) and not isinstance(value, bool)


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: ", did you mean 'x'?", or nothing."""
    close = get_close_matches(word, list(known), n=1)
    return f", did you mean {close[0]!r}?" if close else ""
