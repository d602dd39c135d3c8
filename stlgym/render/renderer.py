"""Turns a Scene into a frame."""

import numpy as np
import pygame

from stlgym.render import paint, theme
from stlgym.render.arena import Arena
from stlgym.render.panel import Panel
from stlgym.render.scene import Layout, Scene

WIDTH, HEIGHT = 800, 480
NARROWEST_MAP, WIDEST_MAP = 426, 464
LEFT = 14  # where lines of text start
HEADER, FOOTER = 19, 466  # the middle of each line


def areas(layout: Layout) -> tuple[pygame.Rect, pygame.Rect]:
    """Where the map and the panel go. A wide arena takes some room from the panel."""
    *_, width, height = layout.arena
    arena = pygame.Rect(6, 30, min(max(NARROWEST_MAP * width / height, NARROWEST_MAP), WIDEST_MAP), NARROWEST_MAP)
    return arena, pygame.Rect(arena.right + 10, 38, WIDTH - arena.right - 24, 416)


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
        arena, panel = areas(scene.layout)
        if self._arena is None or self._arena.layout != scene.layout:
            self._arena, self._wording = Arena(scene.layout, arena), None
            self._floor = np.empty((HEIGHT, WIDTH, 3), np.uint8)
            surface_of(self._floor).fill(theme.PAGE)
            self._arena.draw_floor(surface_of(self._floor))
        legend = _legend(scene)
        wording = legend, [(r.name, r.text, r.verdict, r.deadline, r.violation) for r in scene.requirements]
        if wording != self._wording:
            self._wording, self._panel, self._still = wording, Panel(scene, panel), self._floor.copy()
            self._panel.draw_still(surface_of(self._still))
            _draw_legend(surface_of(self._still), legend)
        pixels = self._still.copy()
        frame = surface_of(pixels)
        self._arena.draw(frame, scene)
        self._panel.draw(frame, scene)
        _draw_header(frame, scene, arena, panel)
        return pixels


def _draw_header(frame: pygame.Surface, scene: Scene, arena: pygame.Rect, panel: pygame.Rect) -> None:
    layout, overlay, ego = scene.layout, scene.overlay, scene.ego
    left, right = LEFT, arena.right - 8
    if overlay.expert is not None:
        colour = theme.EXPERTS[overlay.expert % len(theme.EXPERTS)]
        right = paint.write(frame, f"expert {overlay.expert}", paint.NAME, colour, midright=(right, HEADER)).left - 10
    paint.write(frame, overlay.caption or layout.title, paint.TITLE, theme.INK, right - left, midleft=(left, HEADER))
    column = paint.write(
        frame, "robustness" if scene.over else "margin", paint.SMALL, theme.MUTED, midright=(panel.right, HEADER + 1)
    )
    end = f"{layout.steps * layout.dt:.1f}"
    clock = f"{scene.step * layout.dt:.1f}".rjust(len(end), "\N{FIGURE SPACE}")  # the rest of the line stays still
    readings = [f"{clock} s", f"{ego.speed:.1f} m/s", "" if ego.battery is None else f"battery {ego.battery:.0%}"]
    paint.write(
        frame,
        "     ".join(readings),
        paint.BODY,
        theme.MUTED,
        column.left - panel.left - 4,
        midleft=(panel.left, HEADER),
    )


def _legend(scene: Scene) -> list[tuple[str, pygame.Surface]]:
    layout, overlay = scene.layout, scene.overlay
    entries = [("ego", paint.vehicle(layout.car, 0))]
    if layout.modes:
        entries += [(name, paint.dart(colour, 0)) for name, colour in zip(layout.modes, theme.MODES, strict=False)]
        entries.append(("unseen", paint.dart(theme.MODES[0], 0, False)))
        if overlay.futures is not None:
            entries.append(("imagined", paint.dash(theme.mix(theme.FLOOR, theme.MODES[0], 0.3))))
    if overlay.plans is not None:
        entries += [("safe plan", paint.dash(theme.SAFE_PLAN)), ("unsafe", paint.dots(theme.UNSAFE_PLAN))]
    if overlay.chosen is not None:
        entries.append(("chosen", paint.dash(theme.CHOSEN_PLAN)))
    return entries


def _draw_legend(frame: pygame.Surface, entries: list[tuple[str, pygame.Surface]]) -> None:
    x = LEFT
    for name, sprite in entries:
        glyph = sprite.subsurface(sprite.get_bounding_rect())
        x = paint.stamp(frame, glyph, midleft=(x, FOOTER)).right + 5
        x = paint.write(frame, name, paint.SMALL, theme.MUTED, 110, midleft=(x, FOOTER)).right + 14
