"""Antialiased text, lines and sprites. Nothing here needs a display, or minds that other code quits pygame."""

import math
import unicodedata
from bisect import bisect_right
from functools import cache, lru_cache
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pygame

from stlgym.render import theme
from stlgym.render.theme import Colour

FINE = 4  # sprites are drawn this many times too large, then scaled down
TURNS = 72  # the headings that a sprite has
LONGEST_TEXT = 400  # characters; more than any line has room for


class Style(NamedTuple):
    face: str
    size: int


TITLE = Style("DejaVuSans-Bold", 14)
NAME = Style("DejaVuSans-Bold", 12)
BODY = Style("DejaVuSans", 12)
SMALL = Style("DejaVuSans", 10)
CODE = Style("DejaVuSansMono", 10)

_fonts: dict[Style, pygame.font.Font] = {}


def font(style: Style) -> pygame.font.Font:
    """One of the DejaVu fonts that come with matplotlib, so that frames look the same on every machine."""
    try:
        _fonts[style].get_height()
    except (KeyError, pygame.error):  # pygame.quit(), which Gymnasium's own envs call, spoils every open font
        pygame.font.init()
        package = find_spec("matplotlib")
        assert package is not None and package.origin is not None
        _fonts[style] = pygame.font.Font(
            Path(package.origin).parent / f"mpl-data/fonts/ttf/{style.face}.ttf", style.size
        )
    return _fonts[style]


def fit(text: str, style: Style, room: int) -> str:
    """The text on one line, cut with an ellipsis to at most `room` pixels."""
    text = "".join(" " if unicodedata.category(c).startswith("C") else c for c in text[:LONGEST_TEXT])
    measure = font(style).size
    if measure(text)[0] <= room:
        return text
    return text[: max(bisect_right(range(len(text)), room, key=lambda n: measure(text[:n] + "…")[0]) - 1, 0)] + "…"


@lru_cache(maxsize=1024)
def _lettering(text: str, style: Style, colour: Colour, room: int) -> pygame.Surface:
    return font(style).render(fit(text, style, room), True, colour)


def write(
    surface: pygame.Surface, text: str, style: Style, colour: Colour, room: int = 800, **anchor: Any
) -> pygame.Rect:
    """Write one line, placed by a Rect attribute such as `midleft=(x, y)`, and return where it went."""
    return stamp(surface, _lettering(text, style, colour, room), **anchor)


def stamp(surface: pygame.Surface, image: pygame.Surface, **anchor: Any) -> pygame.Rect:
    place = image.get_rect(**anchor)
    surface.blit(image, place)
    return place


def stroke(surface: pygame.Surface, colour: Colour, points: np.ndarray, bold: bool = False) -> None:
    """A line through `points` [n, 2], one or two pixels wide."""
    if len(points) < 2:
        return
    for shift in ((-0.5, 0), (0.5, 0), (0, -0.5), (0, 0.5)) if bold else (0,):
        pygame.draw.aalines(surface, colour, False, (points + shift).tolist())


def dotted(surface: pygame.Surface, colour: Colour, points: np.ndarray) -> None:
    """A dot at each of `points` [n, 2]."""
    image = dot(colour, 1.25)
    surface.fblits([(image, corner) for corner in (points.round() - image.get_width() / 2).tolist()])


def turn(heading: float) -> int:
    """The nearest of the sprites' headings."""
    return round(heading / math.tau * TURNS) % TURNS


class Pen:
    """Draws a sprite in pixels from its centre, with x along the heading."""

    def __init__(self, size: int, base: Colour, heading: int = 0) -> None:
        self.size = size
        self.surface = pygame.Surface((size * FINE, size * FINE), pygame.SRCALPHA)
        self.surface.fill((*base, 0))  # scaling mixes this colour into the edges
        cos, sin = math.cos(heading / TURNS * math.tau), math.sin(heading / TURNS * math.tau)
        self._rotation = FINE * np.array([[cos, -sin], [sin, cos]])

    def _place(self, points: Any) -> list[Any]:
        return (np.array(points) @ self._rotation + self.size * FINE / 2).tolist()

    def disc(self, colour: Colour, radius: float, width: float = 0, at: tuple[float, float] = (0, 0)) -> "Pen":
        pygame.draw.circle(self.surface, colour, self._place(at), radius * FINE, round(width * FINE))
        return self

    def polygon(self, colour: Colour, *points: tuple[float, float]) -> "Pen":
        pygame.draw.polygon(self.surface, colour, self._place(points))
        return self

    def line(self, colour: Colour, width: float, *points: tuple[float, float]) -> "Pen":
        """With round ends and joints."""
        for start, end in pairwise(np.array(points)):
            across = (end - start)[::-1] * (1, -1) * (width / 2 / math.dist(start, end))
            self.polygon(colour, start + across, end + across, end - across, start - across)
        for point in points:
            self.disc(colour, width / 2, at=point)
        return self

    def sprite(self) -> pygame.Surface:
        return pygame.transform.smoothscale(self.surface, (self.size, self.size))


@cache
def dart(colour: Colour, heading: int, filled: bool = True) -> pygame.Surface:
    """A mover."""
    outline = (7, 0), (-5, 5), (-2.5, 0), (-5, -5)
    pen = Pen(20, colour, heading).polygon(colour if filled else theme.FLOOR, *outline)
    return pen.line(colour, 1.2, *outline, outline[0]).sprite()


@cache
def vehicle(car: bool, heading: int) -> pygame.Surface:
    """The ego."""
    pen = Pen(28, theme.PAGE, heading)
    if not car:
        return pen.disc(theme.INK, 8).disc(theme.PAGE, 6.6).disc(theme.INK, 5).sprite()
    body = (8, 2.5), (-8, 2.5), (-8, -2.5), (8, -2.5)
    pen.line(theme.PAGE, 8, *body, body[0]).line(theme.INK, 5.5, *body, body[0])
    pen.polygon(theme.PAGE, (5.5, 3.8), (2.5, 3), (2.5, -3), (5.5, -3.8))
    return pen.polygon(theme.PAGE, (-6.5, 3.3), (-5, 3), (-5, -3), (-6.5, -3.3)).sprite()


@cache
def badge(verdict: bool | None) -> pygame.Surface:
    """A ring, a tick or a cross, so that a verdict never rests on colour alone."""
    colour = theme.VERDICTS[verdict]
    pen = Pen(14, colour)
    if verdict is None:
        return pen.disc(colour, 5.5, width=1.5).sprite()
    pen.disc(colour, 6.2)
    if verdict:
        return pen.line(theme.PAGE, 1.7, (-3, 0), (-1, 2.3), (3, -2.3)).sprite()
    return pen.line(theme.PAGE, 1.7, (-2.3, -2.3), (2.3, 2.3)).line(theme.PAGE, 1.7, (-2.3, 2.3), (2.3, -2.3)).sprite()


@cache
def dot(colour: Colour, radius: float, width: float = 0) -> pygame.Surface:
    return Pen(2 * math.ceil(radius) + 2, colour).disc(colour, radius, width).sprite()


@cache
def dash(colour: Colour) -> pygame.Surface:
    return Pen(16, colour).line(colour, 2, (-6, 0), (6, 0)).sprite()


@cache
def dots(colour: Colour) -> pygame.Surface:
    return Pen(16, colour).disc(colour, 1.3, at=(-5, 0)).disc(colour, 1.3).disc(colour, 1.3, at=(5, 0)).sprite()
