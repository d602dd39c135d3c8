"""Movers: four modes with random dwell times, and a reflex that turns away from what a ray ahead hits."""

from typing import Any

import numpy as np

from stlgym.sim.draws import STREAMS_PER_MOVER, SWITCH, bits, uniform, uniforms
from stlgym.sim.state import (
    ACCELERATE,
    CIRCLE,
    HALF,
    HUGE,
    LEFT,
    ONE,
    RIGHT,
    TWO,
    ZERO,
    Block,
    choose,
    clip,
    inlined,
    routine,
    to_frame,
    turn,
)

MODES = np.float32(4)


@inlined
def _note_hit(ego: Any, i: Any, hit: Any, distance: Any, to_the_left: Any) -> None:
    first = hit & (distance < ego.reach[i])
    ego.reach[i] = choose(first, distance, ego.reach[i])
    ego.side[i] = choose(first, choose(to_the_left > ZERO, RIGHT, LEFT), ego.side[i])


@routine
def _cast_at_edges(block: Block, n: int, lanes: range) -> None:
    """At the arena's edge a mover turns towards the centre. A reckless one does so only when it is well outside."""
    ego, mover, given = block.ego, block.movers[n], block.mover_settings[n]
    half_w, half_h, berth, look_ahead = block.settings.half_w, block.settings.half_h, given.berth, given.look_ahead
    for i in lanes:
        x, y, cos, sin, careful = mover.x[i], mover.y[i], mover.cos[i], mover.sin[i], mover.reckless[i] == ZERO
        length, inset = choose(careful, mover.speed[i] * look_ahead, ZERO), choose(careful, berth, -ONE)
        tip_x, tip_y = x + length * cos, y + length * sin
        hit_x = (abs(tip_x) > half_w - inset) & (tip_x * cos > ZERO)
        hit_y = (abs(tip_y) > half_h - inset) & (tip_y * sin > ZERO)
        ego.reach[i] = choose(hit_x | hit_y, length, HUGE)
        ego.side[i] = choose(hit_x | hit_y, choose(x * sin > y * cos, LEFT, RIGHT), ZERO)


@routine
def _cast_at_circle(ego: Any, mover: Any, shape: Any, look_ahead: Any, berth: Any, lanes: range) -> None:
    for i in lanes:
        ahead, left = to_frame(shape.x[i] - mover.x[i], shape.y[i] - mover.y[i], mover.cos[i], mover.sin[i])
        beyond, radius = clip(ahead - mover.speed[i] * look_ahead, ZERO, HUGE), shape.r[i] + berth
        hit = (ahead > ZERO) & (beyond * beyond + left * left < radius * radius) & (mover.reckless[i] == ZERO)
        _note_hit(ego, i, hit, ahead - radius, left)


@routine
def _cast_at_box(ego: Any, mover: Any, shape: Any, look_ahead: Any, berth: Any, lanes: range) -> None:
    """In the box's own frame, the ray hits it unless one of three axes separates them."""
    for i in lanes:
        x, y = to_frame(mover.x[i] - shape.x[i], mover.y[i] - shape.y[i], shape.cos[i], shape.sin[i])
        cos, sin = to_frame(mover.cos[i], mover.sin[i], shape.cos[i], shape.sin[i])
        w, h, half = HALF * shape.w[i], HALF * shape.h[i], HALF * mover.speed[i] * look_ahead
        ahead, left = to_frame(clip(x, -w, w) - x, clip(y, -h, h) - y, cos, sin)
        hit = (abs(x + half * cos) < w + berth + half * abs(cos)) & (abs(y + half * sin) < h + berth + half * abs(sin))
        hit &= abs(x * sin - y * cos) < (w + berth) * abs(sin) + (h + berth) * abs(cos)
        _note_hit(ego, i, hit & (ahead > ZERO) & (mover.reckless[i] == ZERO), ahead - berth, left)


@routine
def cast_ray(block: Block, n: int, lanes: range) -> None:
    """Leave in `side` the turn that takes mover n away from the first thing ahead, or 0 if its way is free."""
    _cast_at_edges(block, n, lanes)
    mover, given = block.movers[n], block.mover_settings[n]
    for k in range(len(block.shapes)):
        if block.shape_settings[k].obstacle:
            if block.shape_settings[k].kind <= CIRCLE:
                _cast_at_circle(block.ego, mover, block.shapes[k], given.look_ahead, given.berth, lanes)
            else:
                _cast_at_box(block.ego, mover, block.shapes[k], given.look_ahead, given.berth, lanes)


@routine
def _switch(ego: Any, mover: Any, given: Any, stream: int, lanes: range) -> None:
    """A reflex keeps its side until the way is free, and the mover then cruises. Else the dwell time decides."""
    low, span = given.dwell_low, given.dwell_high - given.dwell_low
    for i in lanes:
        pick, share = uniforms(bits(ego.key[i], stream))
        mode, blocked, avoiding = mover.mode[i], ego.side[i] > ZERO, mover.avoiding[i] > ZERO
        other = mode + ONE + np.floor(pick * (MODES - ONE))
        drawn = choose(avoiding, ZERO, choose(other < MODES, other, other - MODES))
        due = avoiding | (mover.age[i] >= mover.dwell[i])
        dwell = (low + share * span) * choose(drawn < TWO, ONE, HALF)
        mover.mode[i] = choose(blocked, choose(avoiding, mode, ego.side[i]), choose(due, drawn, mode))
        mover.dwell[i] = choose(due, dwell, mover.dwell[i])
        mover.age[i] = choose(due, ZERO, mover.age[i]) + ONE
        mover.avoiding[i] = choose(blocked, ONE, ZERO)


@routine
def _travel(mover: Any, given: Any, dt: Any, lanes: range) -> None:
    slowest, fastest, gain, loss = given.slowest, given.fastest, given.gain, given.loss
    turn_cos, turn_sin = given.turn_cos, given.turn_sin
    for i in lanes:
        mode = mover.mode[i]
        turning = mode >= LEFT
        by_sin = choose(turning, choose(mode == LEFT, turn_sin, -turn_sin), ZERO)
        cos, sin = turn(mover.cos[i], mover.sin[i], choose(turning, turn_cos, ONE), by_sin)
        speed = clip(mover.speed[i] + choose(turning, -loss, choose(mode == ACCELERATE, gain, ZERO)), slowest, fastest)
        mover.cos[i], mover.sin[i], mover.speed[i] = cos, sin, speed
        mover.x[i] += dt * speed * cos
        mover.y[i] += dt * speed * sin


@routine
def move(block: Block, lanes: range) -> None:
    """One step of every mover. Afterwards its `mode` is the one that brought it here."""
    for n in range(len(block.movers)):
        cast_ray(block, n, lanes)
        _switch(block.ego, block.movers[n], block.mover_settings[n], n * STREAMS_PER_MOVER + SWITCH, lanes)
        _travel(block.movers[n], block.mover_settings[n], block.settings.dt, lanes)


@routine
def redraw_dwell(block: Block, n: int, i: Any, key: np.uint64) -> None:
    """Draw the length of a mover's present mode again, given that it has lasted this long."""
    mover, given = block.movers[n], block.mover_settings[n]
    scale = ONE if mover.mode[i] < TWO else HALF
    mover.dwell[i] = uniform(key, n, max(scale * given.dwell_low, mover.age[i] - ONE), scale * given.dwell_high)
