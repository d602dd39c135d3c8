"""The panel: each requirement's verdict, text and timeline. Rows drop detail as their number grows."""

import math
import textwrap

import numpy as np
import pygame

from stlgym.render import paint, theme
from stlgym.render.scene import Layout, Requirement, Scene
from stlgym.render.theme import FLOOR, mix

TALLEST, WITH_TEXT, TWO_LINES, SHORTEST = 150, 62, 40, 13  # row heights in pixels
VALUE_ROOM, STATE_ROOM = 52, 80
WORDS = {None: "open", True: "satisfied", False: "violated"}


class Row:
    """One requirement with one verdict, fitted into `area` of the frame."""

    def __init__(self, index: int, requirement: Requirement, layout: Layout, area: pygame.Rect) -> None:
        self.index, self.requirement, self.layout, self.area = index, requirement, layout, area
        self.inline = area.height < TWO_LINES
        self.middle = area.centery if self.inline else area.top + 8  # of the first line
        self.lines: list[str] = []
        if area.height >= WITH_TEXT:
            columns = area.width // paint.font(paint.CODE).size("0")[0]
            most = 1 if area.height < 76 else 2
            self.lines = textwrap.wrap(
                requirement.text[: paint.LONGEST_TEXT], columns, max_lines=most, placeholder=" …"
            )
        if self.inline:
            self.chart = pygame.Rect(area.left + 150, area.top + 1, area.width - 150 - VALUE_ROOM, area.height - 2)
        else:
            top = area.top + 19 + 12 * len(self.lines) + 2 * bool(self.lines)
            self.chart = pygame.Rect(area.left, top, area.width, area.bottom - top - area.height // 10)

    def _x(self, steps: np.ndarray | int) -> np.ndarray:
        return self.chart.left + 2 + np.asarray(steps) * ((self.chart.width - 5) / self.layout.steps)

    def draw_still(self, frame: pygame.Surface) -> None:
        requirement, area = self.requirement, self.area
        paint.stamp(frame, paint.badge(requirement.verdict), midleft=(area.left - 1, self.middle))
        start = (area.left + 18, self.middle)
        if self.inline:
            paint.write(frame, requirement.name, paint.SMALL, theme.INK, self.chart.left - start[0] - 4, midleft=start)
        else:
            end, room = (area.right - VALUE_ROOM, self.middle), area.right - VALUE_ROOM - start[0]
            name = paint.write(frame, requirement.name, paint.NAME, theme.INK, room - STATE_ROOM, midleft=start)
            room -= name.width + 8
            paint.write(frame, self._state(room), paint.SMALL, theme.VERDICTS[requirement.verdict], room, midright=end)
        for number, line in enumerate(self.lines):
            paint.write(
                frame, line, paint.CODE, theme.MUTED, area.width, topleft=(area.left, area.top + 18 + 12 * number)
            )
        frame.fill(FLOOR, self.chart)
        if requirement.deadline is not None and requirement.deadline <= self.layout.steps:
            for y in range(self.chart.top, self.chart.bottom - 1, 4):
                frame.fill(theme.MUTED, (round(float(self._x(requirement.deadline))), y, 1, 2))

    def _state(self, room: int) -> str:
        """The verdict in words. A violation's badge says as much as its first word, which goes where room is short."""
        violation = self.requirement.violation
        if violation is None:
            return WORDS[self.requirement.verdict]
        when = f"at {round(violation.step * self.layout.dt, 3):g} s"
        detail = f"{when}: {violation.culprit}" if violation.culprit else when
        full = f"{WORDS[False]} {detail}"
        return full if paint.fit(full, paint.SMALL, room) == full else detail

    def draw(self, frame: pygame.Surface, requirement: Requirement) -> None:
        style = paint.SMALL if self.inline else paint.BODY
        paint.write(frame, number(requirement.value), style, theme.INK, midright=(self.area.right, self.middle))
        frame.set_clip(self.chart)
        self._draw_timeline(frame, requirement)
        if requirement.violation is not None:
            x = round(float(self._x(requirement.violation.step)))
            frame.fill(theme.VERMILION, (x, self.chart.top, 1, self.chart.height))
            if self.chart.height >= 24:
                paint.stamp(
                    frame,
                    paint.badge(False),
                    center=(min(max(x, self.chart.left + 7), self.chart.right - 7), self.chart.top + 8),
                )
        frame.set_clip(None)

    def _draw_timeline(self, frame: pygame.Surface, requirement: Requirement) -> None:
        """Below zero is grey unless the requirement is violated: an open one may still make up for it."""
        chart = self.chart
        steps, margins = _thin(requirement.margins, chart.width)
        if not len(steps):
            return
        heights, zero = _heights(margins, chart)
        line = np.column_stack([self._x(steps), heights]).tolist()
        area = [(line[0][0], zero), *line, (line[-1][0], zero)]
        above = theme.GREEN if requirement.verdict else theme.SKY
        below = theme.VERMILION if requirement.verdict is False else theme.MUTED
        halves = [(above, chart.move_to(height=zero - chart.top + 1))]
        if margins.min() < 0:
            halves.append((below, chart.move_to(top=zero + 1).clip(chart)))
        for colour, half in halves:
            frame.set_clip(half)
            pygame.draw.polygon(frame, mix(FLOOR, colour, theme.TINT), area)
            frame.fill(theme.RULE, (chart.left, zero, chart.width, 1))
            if len(line) > 1:
                pygame.draw.aalines(frame, colour, False, line)
        frame.set_clip(chart)
        paint.stamp(frame, paint.dot(above if margins[-1] >= 0 else below, 2), center=line[-1])


def _heights(margins: np.ndarray, chart: pygame.Rect) -> tuple[np.ndarray, int]:
    """The y of each margin, and of zero.

    The scale is a square root, which keeps near misses in sight. It ends at powers of two, so it seldom changes.
    """
    roots = np.copysign(np.sqrt(np.abs(margins)), margins)
    finite = roots[np.isfinite(roots)]
    high, low = (
        2 ** (math.ceil(2 * math.log2(end)) / 2) if end > 0 else 0
        for end in (finite.max(initial=0), -finite.min(initial=0))
    )
    high, low = max(high, low / 3) or 1, max(low, high / 3) or 1
    gain = (chart.height - 5) / (high + low)
    zero = round(chart.top + 2 + high * gain)
    return zero - gain * np.minimum(np.maximum(roots, -low), high), zero


def _thin(margins: np.ndarray, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """The steps and margins to draw: no NaN, and where samples share a column of pixels, the lowest."""
    stride = max(1, len(margins) // columns)
    steps = np.arange(0, len(margins), stride)
    if stride > 1:
        margins = np.fmin.reduceat(margins, steps)
    known = ~np.isnan(margins)
    return steps[known], margins[known]


def number(value: float) -> str:
    if math.isnan(value):
        return ""
    if math.isinf(value):
        return "+∞" if value > 0 else "\N{MINUS SIGN}∞"
    size = abs(value)
    digits = ".2f" if size < 10 else ".1f" if size < 100 else ".0f" if size < 1e4 else ".0e"
    return f"{value + 0.0:+{digits}}".replace("-", "\N{MINUS SIGN}")


class Panel:
    """The rows for one set of verdicts. Where not all fit, violated requirements are shown first."""

    def __init__(self, scene: Scene, area: pygame.Rect) -> None:
        self.area, requirements = area, scene.requirements
        shown = list(range(len(requirements)))
        if len(shown) > area.height // SHORTEST:
            urgent = sorted(shown, key=lambda index: (False, None, True).index(requirements[index].verdict))
            shown = sorted(urgent[: area.height // SHORTEST - 1])
        self.hidden = len(requirements) - len(shown)
        height = min(TALLEST, area.height // max(1, len(shown) + bool(self.hidden)))
        self.rows = [
            Row(index, requirements[index], scene.layout, area.move_to(top=area.top + place * height, height=height))
            for place, index in enumerate(shown)
        ]

    def draw_still(self, frame: pygame.Surface) -> None:
        for row in self.rows:
            row.draw_still(frame)
        if self.hidden:
            paint.write(frame, f"and {self.hidden} more", paint.SMALL, theme.MUTED, bottomleft=self.area.bottomleft)

    def draw(self, frame: pygame.Surface, scene: Scene) -> None:
        for row in self.rows:
            row.draw(frame, scene.requirements[row.index])
