"""The map: the floor and its shapes, drawn once for each layout, and everything that moves on it."""

import math

import numpy as np
import pygame

from stlgym.render import paint, theme
from stlgym.render.scene import Ego, Layout, Movers, Overlay, Scene, Shape, Violation
from stlgym.render.theme import FLOOR, mix

FINE = 4  # the floor is drawn this many times too large; scaling down by a power of two keeps flat colours exact
BORDER = 8  # pixels around the arena, so that an ego that leaves it stays in sight
FAR = 4000  # pixels; lines are cut here, because drawing one takes time in proportion to its length
MOST_PLANS = 48  # more of either would be a blur, and slow
MOST_FUTURES = 64
MOST_TRAIL = 2000  # points
RECENT = 30  # samples of the ego's trail that are drawn bright
SURFACES = ("slippery", "heavy")
PAINT_ORDER = (*SURFACES, "zone", "target", "hazard")
SQUARE = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1)]) / 2
CIRCLE = np.array([(math.cos(angle), math.sin(angle)) for angle in np.linspace(0, math.tau, 49)])


class Arena:
    """One layout, fitted into `area` of the frame."""

    def __init__(self, layout: Layout, area: pygame.Rect) -> None:
        self.layout, self.area = layout, area
        x, y, width, height = layout.arena
        self.scale = min((area.width - 2 * BORDER) / width, (area.height - 2 * BORDER) / height)  # pixels a metre
        self._gain = np.array([self.scale, -self.scale])
        self._origin = area.center - self._gain * (x, y)
        self._labels = self._place_labels()

    def pixels(self, points: np.ndarray | tuple[float, ...]) -> np.ndarray:
        """[..., 2] from metres to the frame."""
        return np.minimum(np.maximum(np.asarray(points) * self._gain + self._origin, -FAR), FAR)

    def draw_floor(self, frame: pygame.Surface) -> None:
        fine = pygame.Surface((self.area.width * FINE, self.area.height * FINE), depth=32)
        fine.fill(theme.PAGE)
        floor = self._fine_box(self.layout.arena)
        fine.fill(FLOOR, floor)
        spacing = 10 ** math.ceil(math.log10(12 / self.scale))  # metres: the least power of ten that is 12 pixels
        for offset in np.arange(0, max(floor.size), spacing * self.scale * FINE):
            at = round(offset / FINE) * FINE
            fine.fill(theme.GRID, floor.clip(floor.left + at, floor.top, FINE, floor.height))
            fine.fill(theme.GRID, floor.clip(floor.left, floor.bottom - at, floor.width, FINE))
        fine.set_clip(floor)
        for shape in sorted(self.layout.shapes, key=lambda shape: PAINT_ORDER.index(shape.role)):
            self._draw_shape(fine, shape)
        pygame.draw.rect(fine, theme.RULE, floor, FINE)
        frame.blit(pygame.transform.smoothscale(fine, self.area.size), self.area)

    def _fine(self, point: tuple[float, ...]) -> list[float]:
        return ((self.pixels(point) - self.area.topleft) * FINE).tolist()

    def _fine_box(self, box: tuple[float, ...]) -> pygame.Rect:
        """On whole pixels of the frame, which keeps its edges sharp."""
        x, y, width, height = box
        corners = self.pixels(np.array([[x - width / 2, y + height / 2], [x + width / 2, y - height / 2]]))
        first, last = (corners.round() - self.area.topleft) * FINE
        return pygame.Rect(*first, *np.maximum(last - first, FINE))

    def _draw_shape(self, fine: pygame.Surface, shape: Shape) -> None:
        colour = _colour(shape)
        fill, edge = mix(FLOOR, colour, theme.TINT), mix(FLOOR, colour, 0.4 if shape.role in SURFACES else 0.8)
        start = self._fine(shape.values[:2])
        if shape.kind == "point":
            pygame.draw.circle(fine, colour, start, 3 * FINE)
        elif shape.kind == "wall":
            pygame.draw.line(fine, edge, start, self._fine(shape.values[2:]), 3 * FINE)
        elif shape.kind == "circle":
            radius = min(max(shape.values[2] * self.scale, 1), FAR) * FINE
            pygame.draw.circle(fine, fill, start, radius)
            pygame.draw.circle(fine, edge, start, radius, FINE + 1)
        else:
            box = self._fine_box(shape.values)
            pygame.draw.rect(fine, fill, box)
            pygame.draw.rect(fine, edge, box, FINE)
        if shape.role == "hazard" and shape.kind in ("circle", "box"):  # a mark, as red and green can look alike
            x, y, arm = *start, 3 * FINE
            pygame.draw.line(fine, edge, (x - arm, y - arm), (x + arm, y + arm), FINE + 2)
            pygame.draw.line(fine, edge, (x - arm, y + arm), (x + arm, y - arm), FINE + 2)

    def _place_labels(self) -> list[tuple[Shape, pygame.Rect]]:
        """Each name once, at the first of its shapes and places where it covers no other label."""
        labels: list[tuple[Shape, pygame.Rect]] = []
        pending = {shape.name for shape in self.layout.shapes}
        for shape in sorted(self.layout.shapes, key=lambda shape: shape.role != "target"):
            if shape.name not in pending:
                continue
            size = paint.font(paint.SMALL).size(paint.fit(shape.name, paint.SMALL, 100))
            taken = [place for _, place in labels]
            free = [place for place in self._label_places(shape, size) if place.collidelist(taken) < 0]
            if free:
                pending.remove(shape.name)
                labels.append((shape, free[0]))
        return labels

    def _label_places(self, shape: Shape, size: tuple[int, int]) -> list[pygame.Rect]:
        values = np.array(shape.values)
        x, y = self.pixels((values[:2] + values[2:]) / 2 if shape.kind == "wall" else values[:2])
        width, height = {"circle": 2 * values[[-1, -1]], "box": values[2:]}.get(shape.kind, np.zeros(2)) * self.scale
        rows = [y + height / 2 + 9, y - height / 2 - 9]
        if width >= size[0] + 4 and height >= size[1] + 4 and shape.role != "hazard":
            rows.insert(0, y if height < 70 or shape.kind == "circle" else y - height / 2 + 10)
        inner = self.area.inflate(-2 * BORDER - 4, -2 * BORDER - 4)
        places = [pygame.Rect((0, 0), size).move_to(center=(x, np.clip(row, -FAR, FAR))) for row in rows]
        return [place.clamp(inner) for place in sorted(places, key=lambda place: not inner.contains(place))]

    def draw(self, frame: pygame.Surface, scene: Scene) -> None:
        frame.set_clip(self.area)
        self._draw_imagined(frame, scene)
        trail = scene.ego.trail
        past = np.concatenate([trail[: -RECENT : 1 + len(trail) // MOST_TRAIL], trail[-RECENT:][:1]])
        paint.stroke(frame, mix(FLOOR, theme.INK, 0.5), self.pixels(past))
        paint.stroke(frame, mix(FLOOR, theme.INK, 0.7), self.pixels(trail[-RECENT:]), bold=True)
        for shape, place in self._labels:  # over the lines, which would hide them
            colour = theme.INK if shape.role == "target" else _colour(shape)  # plans are green too
            paint.write(frame, shape.name, paint.SMALL, colour, 100, center=place.center)
        if scene.movers is not None:
            self._draw_movers(frame, scene.movers)
        for requirement in scene.requirements:
            if requirement.violation is not None:
                self._draw_violation(frame, requirement.violation)
        self._draw_ego(frame, scene.ego)
        frame.set_clip(None)

    def _draw_imagined(self, frame: pygame.Surface, scene: Scene) -> None:
        overlay = scene.overlay
        if overlay.futures is not None:
            self._draw_futures(frame, np.asarray(overlay.futures), scene.movers)
        if overlay.plans is not None:
            self._draw_plans(frame, overlay)
        if overlay.chosen is not None:
            for path in self._finite(np.asarray(overlay.chosen)[None]):
                paint.stroke(frame, theme.CHOSEN_PLAN, path, bold=True)
                paint.stamp(frame, paint.dot(theme.CHOSEN_PLAN, 3), center=path[-1])

    def _finite(self, paths: np.ndarray) -> np.ndarray:
        """The pixels of those of [n, H, 2] that can be drawn: a model that is still learning may imagine NaN."""
        return self.pixels(paths[np.isfinite(paths).all((1, 2)) & (paths.size > 0)])

    def _draw_futures(self, frame: pygame.Surface, futures: np.ndarray, movers: Movers | None) -> None:
        count = futures.shape[2]
        for mover in range(count):
            known = movers is not None and len(movers.modes) == count
            colour = _mode_colour(movers.modes[mover]) if movers is not None and known else theme.MUTED
            faint = mix(FLOOR, colour, 0.3)
            for path in self._finite(futures[: max(1, MOST_FUTURES // count), :, mover]):
                paint.stroke(frame, faint, path)

    def _draw_plans(self, frame: pygame.Surface, overlay: Overlay) -> None:
        plans = np.asarray(overlay.plans)
        safe = np.ones(len(plans), bool) if overlay.safe is None else np.asarray(overlay.safe, bool)
        shown = slice(None, None, max(1, math.ceil(len(plans) / MOST_PLANS)))
        # Dots and lines, as red and green can look alike.
        paint.dotted(frame, theme.UNSAFE_PLAN, self._finite(plans[shown][~safe[shown]]).reshape(-1, 2))
        for path in self._finite(plans[shown][safe[shown]]):
            paint.stroke(frame, theme.SAFE_PLAN, path)

    def _draw_movers(self, frame: pygame.Surface, movers: Movers) -> None:
        trails = self.pixels(movers.trails)
        for index, heading in enumerate(movers.headings.tolist()):
            colour, now = _mode_colour(movers.modes[index]), trails[-1, index].tolist()
            paint.stroke(frame, mix(FLOOR, colour, 0.6), trails[:, index])
            paint.stamp(frame, paint.dart(colour, paint.turn(heading), bool(movers.seen[index])), center=now)
            if movers.labels and movers.labels[index]:
                paint.write(frame, movers.labels[index], paint.SMALL, theme.INK, 100, midbottom=(now[0], now[1] - 9))

    def _draw_violation(self, frame: pygame.Surface, violation: Violation) -> None:
        if violation.shape is not None:
            self._outline(frame, self.layout.shapes[violation.shape])
        if violation.mover is not None:  # it has left by now, so say which it was
            ring = paint.stamp(frame, paint.dot(theme.VERMILION, 9, 1.5), center=self.pixels(violation.mover))
            paint.write(frame, violation.culprit, paint.SMALL, theme.VERMILION, 100, midtop=ring.midbottom)
        if violation.ego is not None:
            place = paint.badge(False).get_rect(center=self.pixels(violation.ego)).clamp(self.area)
            frame.blit(paint.badge(False), place)

    def _outline(self, frame: pygame.Surface, shape: Shape) -> None:
        x, y, *size = shape.values
        if shape.kind == "wall":
            path = np.reshape(shape.values, (2, 2))
        elif shape.kind == "box":
            path = (x, y) + SQUARE * size
        else:
            path = (x, y) + CIRCLE * (sum(size) + (1 if size else 7) / self.scale)
        paint.stroke(frame, theme.VERMILION, self.pixels(path), bold=True)

    def _draw_ego(self, frame: pygame.Surface, ego: Ego) -> None:
        sprite = paint.vehicle(self.layout.car, paint.turn(ego.heading) if self.layout.car else 0)
        place = sprite.get_rect(center=self.pixels(ego.trail[-1])).clamp(self.area.inflate(12, 12))
        frame.blit(sprite, place)
        if ego.battery is not None:
            gauge = pygame.Rect(0, 0, 20, 5).move_to(midbottom=(place.centerx, place.top + 2)).clamp(self.area)
            frame.fill(theme.RULE, gauge)
            level = round(gauge.width * min(max(ego.battery, 0), 1))
            frame.fill(theme.GREEN if ego.battery > 0.3 else theme.ORANGE, gauge.move_to(width=level))


def _mode_colour(mode: int) -> theme.Colour:
    return theme.MODES[mode % len(theme.MODES)]


def _colour(shape: Shape) -> theme.Colour:
    return theme.ROLES[shape.role]
