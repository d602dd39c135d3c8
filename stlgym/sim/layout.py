"""A new layout for one lane, by rejection sampling with a bounded number of tries."""

from typing import Any

import numpy as np

from stlgym.sim.draws import mix, step_key, uniform
from stlgym.sim.movers import cast_ray
from stlgym.sim.state import HALF, ONE, ZERO, Block, gap_to, norm, routine
from stlgym.sim.vehicles import feel_ground

TRIES = 100  # for one thing, before the layout is begun again
DRAWN = -1


@routine
def _draw_shape(block: Block, k: int, i: Any, key: np.uint64) -> bool:
    """Whether the centre that was drawn leaves the shape in the arena. A fixed one may lie anywhere."""
    shape, given = block.shapes[k], block.shape_settings[k]
    shape.r[i] = uniform(key, 0, given.r_low, given.r_high)
    shape.w[i] = uniform(key, 1, given.w_low, given.w_high)
    shape.h[i] = uniform(key, 2, given.h_low, given.h_high)
    angle = uniform(key, 3, given.angle_low, given.angle_high)
    shape.cos[i], shape.sin[i] = np.cos(angle), np.sin(angle)
    dx, dy = HALF * shape.w[i] * shape.cos[i], HALF * shape.w[i] * shape.sin[i]
    edge = shape.r[i] if k else given.clearance
    room_x = block.settings.half_w - edge - abs(dx)
    room_y = block.settings.half_h - edge - abs(dy) - HALF * shape.h[i]
    x_low, x_high = max(given.x_low, -room_x), min(given.x_high, room_x)
    y_low, y_high = max(given.y_low, -room_y), min(given.y_high, room_y)
    x, y = uniform(key, 4, x_low, x_high), uniform(key, 5, y_low, y_high)
    if given.fixed:
        x, y = given.x_low, given.y_low
    elif given.way_from >= 0:
        start, end, share = block.shapes[given.way_from], block.shapes[given.way_to], uniform(key, 6, 0.25, 0.75)
        sway = ZERO if given.way_from == given.way_to else HALF * shape.r[i]
        x = start.x[i] + share * (end.x[i] - start.x[i]) + sway * uniform(key, 7, -1.0, 1.0)
        y = start.y[i] + share * (end.y[i] - start.y[i]) + sway * uniform(key, 8, -1.0, 1.0)
    shape.x[i], shape.y[i] = x, y
    shape.x1[i], shape.y1[i], shape.x2[i], shape.y2[i] = x - dx, y - dy, x + dx, y + dy
    return bool(given.fixed) or (x_low <= x <= x_high and y_low <= y <= y_high)


@routine
def _gap_at_least(shape: Any, other: Any, i: Any) -> Any:
    """The gap from a shape to the smallest circle around another."""
    return gap_to(shape, i, other.x[i], other.y[i]) - other.r[i] - HALF * norm(other.w[i], other.h[i])


@routine
def _is_clear(block: Block, k: int, i: Any) -> bool:
    shape, given = block.shapes[k], block.shape_settings[k]
    for j in range(len(block.shapes)):
        other, theirs = block.shapes[j], block.shape_settings[j]
        if (j >= k and not theirs.fixed) or given.way_from == j == given.way_to:
            continue
        if norm(shape.x[i] - other.x[i], shape.y[i] - other.y[i]) < min(given.apart, theirs.apart):
            return False
        needed = max(given.clearance, theirs.clearance)
        if given.overlap or theirs.overlap or _gap_at_least(shape, other, i) >= needed:
            continue
        if _gap_at_least(other, shape, i) < needed:
            return False
    return True


@routine
def _draw_mover(block: Block, n: int, i: Any, key: np.uint64) -> bool:
    """Whether the mover that was drawn has its distance from the ego, and a free way ahead."""
    mover, given, start = block.movers[n], block.mover_settings[n], block.shapes[0]
    room_x, room_y = block.settings.half_w - given.berth, block.settings.half_h - given.berth
    x = uniform(key, 0, max(-room_x, start.x[i] - given.farthest), min(room_x, start.x[i] + given.farthest))
    y = uniform(key, 1, max(-room_y, start.y[i] - given.farthest), min(room_y, start.y[i] + given.farthest))
    if not given.nearest <= norm(x - start.x[i], y - start.y[i]) <= given.farthest:
        return False
    for k in range(len(block.shapes)):
        if block.shape_settings[k].obstacle and gap_to(block.shapes[k], i, x, y) < given.berth:
            return False
    angle = uniform(key, 2, -np.pi, np.pi)
    mover.x[i], mover.y[i], mover.cos[i], mover.sin[i] = x, y, np.cos(angle), np.sin(angle)
    mover.speed[i] = uniform(key, 3, given.slowest, given.fastest)
    mover.dwell[i] = uniform(key, 4, given.dwell_low, given.dwell_high)
    mover.mode[i] = mover.age[i] = mover.avoiding[i] = mover.reckless[i] = ZERO
    cast_ray(block, n, range(i, i + np.uint64(1)))
    mover.reckless[i] = ONE if uniform(key, 5, 0.0, 1.0) < given.reckless else ZERO
    return block.ego.side[i] == ZERO


@routine
def _try_layout(block: Block, i: Any, key: np.uint64) -> int:
    shapes = len(block.shapes)
    for k in range(shapes):
        if block.shape_settings[k].fixed:
            _draw_shape(block, k, i, mix(key + np.uint64(k * TRIES)))
    for k in range(shapes + len(block.movers)):
        placed = k < shapes and block.shape_settings[k].fixed != 0
        for attempt in range(TRIES):
            if placed:
                break
            own = mix(key + np.uint64(k * TRIES + attempt))
            if k < shapes:
                placed = _draw_shape(block, k, i, own) and _is_clear(block, k, i)
            else:
                placed = _draw_mover(block, k - shapes, i, own)
        if not placed:
            return k
    return DRAWN


@routine
def draw_layout(block: Block, i: Any, attempts: int) -> int:
    """Begin lane i's next episode. Returns DRAWN, or the shape (then mover) for which the last attempt had no room."""
    ego, start, settings = block.ego, block.shapes[0], block.settings
    ego.episode[i] += np.uint32(1)
    ego.step[i] = 0
    key, stuck = step_key(ego, i), 0
    for attempt in range(attempts):
        stuck = _try_layout(block, i, mix(key + np.uint64(attempt)))
        if stuck == DRAWN:
            break
    ego.key[i] = key
    ego.x[i], ego.y[i], ego.cos[i], ego.sin[i] = start.x[i], start.y[i], start.cos[i], start.sin[i]
    ego.vx[i] = ego.vy[i] = ego.speed[i] = ZERO
    ego.battery[i] = uniform(key, 0, settings.battery_low, settings.battery_high)
    feel_ground(block, range(i, i + np.uint64(1)))
    return stuck
