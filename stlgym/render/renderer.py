"""Turns a Scene into a frame."""

import numpy as np
import pygame

from stlgym.render import paint, theme
from stlgym.render.arena import Arena
from stlgym.render.panel import Panel
from stlgym.render.scene import Scene

WIDTH, HEIGHT = 800, 480
ARENA = pygame.Rect(6, 30, 426, 426)
PANEL = pygame.Rect(444, 38, 342, 416)
HEADER, FOOTER = 19, 466  # the middle of each line


def surface_of(pixels: np.ndarray) -> pygame.Surface:
    """A surface that shares the memory of [height, width, 3], so that drawing on it leaves nothing to convert."""
    return pygame.image.frombuffer(pixels.data, (pixels.shape[1], pixels.shape[0]), "RGB")


class Renderer:
    """Keeps what seldom changes between frames: the floor of the layout, and over it the words of the panel."""

    def __init__(self) -> None:
        self._arena: Arena | None = None
        self._wording: object = None

    def draw(self, scene: Scene) -> np.ndarray:
        """A new uint8 array [480, 800, 3]."""
        if self._arena is None or self._arena.layout != scene.layout:
            self._arena, self._wording = Arena(scene.layout, ARENA), None
            self._floor = np.empty((HEIGHT, WIDTH, 3), np.uint8)
            surface_of(self._floor).fill(theme.PAGE)
            self._arena.draw_floor(surface_of(self._floor))
        legend = _legend(scene)
        wording = legend, [(r.name, r.text, r.verdict, r.deadline, r.violation) for r in scene.requirements]
        if wording != self._wording:
            self._wording, self._panel, self._still = wording, Panel(scene, PANEL), self._floor.copy()
            self._panel.draw_still(surface_of(self._still))
            _draw_legend(surface_of(self._still), legend)
        pixels = self._still.copy()
        frame = surface_of(pixels)
        self._arena.draw(frame, scene)
        self._panel.draw(frame, scene)
        _draw_header(frame, scene)
        return pixels


def _draw_header(frame: pygame.Surface, scene: Scene) -> None:
    layout, overlay, ego = scene.layout, scene.overlay, scene.ego
    left, right = ARENA.left + 8, ARENA.right - 8
    if overlay.expert is not None:
        colour = theme.EXPERTS[overlay.expert % len(theme.EXPERTS)]
        right = paint.write(frame, f"expert {overlay.expert}", paint.NAME, colour, midright=(right, HEADER)).left - 10
    paint.write(frame, overlay.caption or layout.title, paint.TITLE, theme.INK, right - left, midleft=(left, HEADER))
    clock = f"{scene.step * layout.dt:.1f} / {layout.steps * layout.dt:.6g} s"
    for x, text in (
        (PANEL.left + 84, clock),
        (PANEL.left + 168, f"{ego.speed:.1f} m/s"),
        (PANEL.left + 264, "" if ego.battery is None else f"battery {ego.battery:.0%}"),
    ):
        place = paint.font(paint.BODY).size(text)[0]
        paint.write(frame, text, paint.BODY, theme.MUTED, midleft=(max(x - place, PANEL.left), HEADER))
    column = "robustness" if scene.over else "margin"
    paint.write(frame, column, paint.SMALL, theme.MUTED, midright=(PANEL.right, HEADER + 1))


def _legend(scene: Scene) -> list[tuple[str, pygame.Surface]]:
    layout, overlay = scene.layout, scene.overlay
    entries = [("ego", paint.vehicle(layout.car, 0))]
    if layout.modes:
        entries += [(name, paint.dart(colour, 0)) for name, colour in zip(layout.modes, theme.MODES, strict=False)]
        entries.append(("unseen", paint.dart(theme.MUTED, 0, False)))
    if overlay.plans is not None:
        entries += [("safe plan", paint.dash(theme.SAFE_PLAN)), ("unsafe", paint.dash(theme.UNSAFE_PLAN))]
    if overlay.chosen is not None:
        entries.append(("chosen", paint.dash(theme.CHOSEN_PLAN)))
    return entries


def _draw_legend(frame: pygame.Surface, entries: list[tuple[str, pygame.Surface]]) -> None:
    x = ARENA.left + 8
    for name, sprite in entries:
        glyph = sprite.subsurface(sprite.get_bounding_rect())
        x = paint.stamp(frame, glyph, midleft=(x, FOOTER)).right + 5
        x = paint.write(frame, name, paint.SMALL, theme.MUTED, 110, midleft=(x, FOOTER)).right + 14
