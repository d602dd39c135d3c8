"""What the ego sees, and the observation made of it. percept.py names its parts and reads it back."""

from typing import Any

import numpy as np

from stlgym.sim.draws import DROPOUT, NOISE_X, NOISE_Y, STREAMS_PER_MOVER, bell, bits, uniforms
from stlgym.sim.state import (
    BOX,
    CIRCLE,
    HALF,
    HUGE,
    LANES,
    ONE,
    TINY,
    WALL,
    ZERO,
    Block,
    choose,
    clip,
    gap_to,
    inlined,
    norm,
    routine,
    to_frame,
)

OBSERVATION_BOUND = 1000.0


@routine
def sense(block: Block, lanes: range) -> None:
    """Sight each mover, or miss it. Its velocity is smoothed from sightings alone. None is missed at step 0."""
    ego, noise, dropout, dt = block.ego, block.settings.noise, block.settings.dropout, block.settings.dt
    for n in range(len(block.movers)):
        mover, stream = block.movers[n], n * STREAMS_PER_MOVER
        for i in lanes:
            key, first = ego.key[i], ego.step[i] == np.uint32(0)
            seen = first | (uniforms(bits(key, stream + DROPOUT))[0] >= dropout)
            x = mover.x[i] + noise * bell(bits(key, stream + NOISE_X))
            y = mover.y[i] + noise * bell(bits(key, stream + NOISE_Y))
            elapsed = mover.unseen_for[i] + dt
            weight = HALF / elapsed
            vx = choose(first, ZERO, HALF * mover.seen_vx[i] + weight * (x - mover.seen_x[i]))
            vy = choose(first, ZERO, HALF * mover.seen_vy[i] + weight * (y - mover.seen_y[i]))
            mover.seen_vx[i], mover.seen_vy[i] = choose(seen, vx, mover.seen_vx[i]), choose(seen, vy, mover.seen_vy[i])
            mover.seen_x[i], mover.seen_y[i] = choose(seen, x, mover.seen_x[i]), choose(seen, y, mover.seen_y[i])
            mover.seen[i], mover.unseen_for[i] = choose(seen, ONE, ZERO), choose(seen, ZERO, elapsed)


@inlined
def _put(out: np.ndarray, row: int, i: Any, values: tuple[Any, ...]) -> None:
    for k in range(len(values)):
        out[np.uint64((row + k) * LANES) + i] = values[k]


@inlined
def _squash(gap: Any) -> Any:
    return gap / (ONE + abs(gap))


@inlined
def _keep_nearest(ego: Any, i: Any, gap: Any, x: Any, y: Any) -> Any:
    nearer = gap < ego.near_gap[i]
    ego.near_gap[i] = choose(nearer, gap, ego.near_gap[i])
    ego.near_x[i], ego.near_y[i] = choose(nearer, x, ego.near_x[i]), choose(nearer, y, ego.near_y[i])
    return nearer


@routine
def _put_nearest(ego: Any, out: np.ndarray, row: int, lanes: range) -> None:
    for i in lanes:
        scale = ONE / (norm(ego.near_x[i], ego.near_y[i]) + TINY)
        _put(out, row, i, (ego.near_x[i] * scale, ego.near_y[i] * scale, _squash(ego.near_gap[i])))
        ego.near_gap[i] = HUGE


@routine
def _observe_ego(block: Block, out: np.ndarray, lanes: range) -> int:
    ego, settings = block.ego, block.settings
    per_length, per_speed, half_w, half_h = settings.per_length, settings.per_speed, settings.half_w, settings.half_h
    for i in lanes:
        x, y, cos, sin = ego.x[i], ego.y[i], ego.cos[i], ego.sin[i]
        ahead, left = to_frame(ego.vx[i] * per_speed, ego.vy[i] * per_speed, cos, sin)
        edge = _squash(clip(half_w - abs(x), -HUGE, half_h - abs(y)))
        _put(out, 0, i, (x * per_length, y * per_length, ahead, left, cos, sin, ego.battery[i]))
        _put(out, 7, i, (ego.speed[i] * per_speed, edge))
        ego.near_gap[i] = HUGE
    return 9


@routine
def _observe_shape(block: Block, k: int, out: np.ndarray, row: int, lanes: range) -> int:
    ego, shape, kind, scale = block.ego, block.shapes[k], block.shape_settings[k].kind, block.settings.per_length
    for i in lanes:
        ahead, left = to_frame(shape.x[i] - ego.x[i], shape.y[i] - ego.y[i], ego.cos[i], ego.sin[i])
        _put(out, row, i, (ahead * scale, left * scale))
        _keep_nearest(ego, i, gap_to(shape, i, ego.x[i], ego.y[i]), ahead, left)
    if kind == CIRCLE:
        for i in lanes:
            _put(out, row + 2, i, (shape.r[i] * scale,))
    elif kind == BOX:
        for i in lanes:
            _put(out, row + 2, i, (shape.w[i] * scale, shape.h[i] * scale))
    elif kind == WALL:
        for i in lanes:
            x, y = (shape.x2[i] - shape.x[i]) * scale, (shape.y2[i] - shape.y[i]) * scale
            _put(out, row + 2, i, to_frame(x, y, ego.cos[i], ego.sin[i]))
    return row + 2 + min(kind, 2)


@routine
def _observe_mover(block: Block, n: int, out: np.ndarray, row: int, lanes: range) -> int:
    ego, mover, per_length, per_speed = block.ego, block.movers[n], block.settings.per_length, block.settings.per_speed
    for i in lanes:
        ahead, left = to_frame(mover.seen_x[i] - ego.x[i], mover.seen_y[i] - ego.y[i], ego.cos[i], ego.sin[i])
        vx, vy = to_frame(mover.seen_vx[i] * per_speed, mover.seen_vy[i] * per_speed, ego.cos[i], ego.sin[i])
        _put(out, row, i, (ahead * per_length, left * per_length, vx, vy, mover.seen[i]))
        nearer = _keep_nearest(ego, i, norm(ahead, left), ahead, left)
        ego.near_vx[i], ego.near_vy[i] = choose(nearer, vx, ego.near_vx[i]), choose(nearer, vy, ego.near_vy[i])
    return row + 5


@routine
def observe(block: Block, out: np.ndarray, lanes: range) -> None:
    """Write the observation, up to the clock, as rows of LANES values."""
    ego, near = block.ego, block.settings.nearest_row
    row = _observe_ego(block, out, lanes)
    for k in range(1, len(block.shapes)):
        row = _observe_shape(block, k, out, row, lanes)
        if block.shape_settings[k].last:
            _put_nearest(ego, out, near, lanes)
            near += 3
    for n in range(len(block.movers)):
        row = _observe_mover(block, n, out, row, lanes)
        if block.mover_settings[n].last:
            _put_nearest(ego, out, near, lanes)
            for i in lanes:
                _put(out, near + 3, i, (ego.near_vx[i], ego.near_vy[i]))
            near += 5
    steps = np.float32(block.settings.steps)
    for i in lanes:
        _put(out, near, i, (np.float32(np.int32(ego.step[i])) / steps,))


@routine
def write_observations(rows: np.ndarray, size: int, out: np.ndarray, lanes: range) -> None:
    """Copy `size` rows of LANES values into the first columns of `out` [lanes, D], within the space's bounds."""
    bound = np.float32(OBSERVATION_BOUND)
    for i in lanes:
        for d in range(np.uint64(size)):
            out[i, d] = clip(rows[d * np.uint64(LANES) + i], -bound, bound)
