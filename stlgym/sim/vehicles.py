"""The ego's dynamics: a point mass or a car, on surfaces, with a battery."""

from typing import Any

import numpy as np

from stlgym.sim.state import (
    HALF,
    ONE,
    TINY,
    TWO,
    ZERO,
    Block,
    choose,
    clip,
    gap_to,
    inlined,
    norm,
    rotate,
    routine,
    to_frame,
    turn,
)

MANOEUVRES = ("cruise", "accelerate", "left", "right", "brake")
CREEP = np.float32(1e-4)  # m/s: below it a point mass counts as facing along x
THIRD = np.float32(1 / 3)


@inlined
def _limit(x: Any, y: Any, most: Any) -> tuple[Any, Any]:
    scale = clip(most / (norm(x, y) + TINY), ZERO, ONE)
    return x * scale, y * scale


@inlined
def _advance(ego: Any, i: Any, ax: Any, ay: Any, dt: Any) -> None:
    """One semi-implicit Euler step, under the wind and as much of (ax, ay) as the ground passes on."""
    ax, ay = _limit(ax, ay, ego.traction[i] * ego.surface_grip[i])
    vx, vy = ego.vx[i] + dt * (ax + ego.wind_x[i]), ego.vy[i] + dt * (ay + ego.wind_y[i])
    ego.vx[i], ego.vy[i], ego.speed[i] = vx, vy, norm(vx, vy)
    ego.x[i] += dt * vx
    ego.y[i] += dt * vy


@inlined
def _forces(ego: Any, i: Any, dt: Any) -> tuple[Any, Any]:
    """Thrust for a unit of action, and drag for a unit of speed.

    Drag may stop the vehicle within a step, but never reverse it. Thrust is cut with it, which keeps the top speed.
    """
    thrust = choose(ego.battery[i] > ZERO, ego.thrust[i] * ego.inverse_mass[i], ZERO)
    drag = ego.drag[i] * ego.surface_drag[i] * ego.inverse_mass[i]
    share = clip(ONE / (dt * drag), ZERO, ONE)
    return thrust * share, drag * share


@routine
def _drive_point(ego: Any, dt: Any, lanes: range) -> None:
    for i in lanes:
        x, y = _limit(ego.push_0[i], ego.push_1[i], ONE)
        x, y = rotate(x, y, ego.mix_cos[i], ego.mix_sin[i])
        thrust, drag = _forces(ego, i, dt)
        _advance(ego, i, thrust * x - drag * ego.vx[i], thrust * y - drag * ego.vy[i], dt)


@routine
def _drive_car(ego: Any, dt: Any, lanes: range) -> None:
    """The body turns as a bicycle does, and the tyres cancel sideways slip as far as grip allows."""
    for i in lanes:
        throttle, steering = rotate(ego.push_0[i], ego.push_1[i], ego.mix_cos[i], ego.mix_sin[i])
        forward, _ = to_frame(ego.vx[i], ego.vy[i], ego.cos[i], ego.sin[i])
        half = clip(HALF * dt * forward * steering * ego.curvature[i], -ONE, ONE)
        tan = half + THIRD * half * half * half
        scale = ONE / (ONE + tan * tan)
        cos, sin = turn(ego.cos[i], ego.sin[i], (ONE - tan * tan) * scale, TWO * tan * scale)
        ego.cos[i], ego.sin[i] = cos, sin
        forward, slip = to_frame(ego.vx[i], ego.vy[i], cos, sin)
        thrust, drag = _forces(ego, i, dt)
        ax, ay = rotate(thrust * throttle - drag * forward, -slip / dt, cos, sin)
        _advance(ego, i, ax, ay, dt)


@routine
def feel_ground(block: Block, lanes: range) -> None:
    """Note the surface and the charger under the ego. Where surfaces overlap, the later one counts."""
    ego = block.ego
    for i in lanes:
        ego.mode[i], ego.surface_grip[i], ego.surface_drag[i], ego.charging[i] = ZERO, ONE, ONE, ZERO
    for k in range(len(block.shapes)):
        shape, given = block.shapes[k], block.shape_settings[k]
        mode, grip, drag = given.surface, given.grip, given.drag
        if mode:
            for i in lanes:
                inside = gap_to(shape, i, ego.x[i], ego.y[i]) <= ZERO
                ego.mode[i] = choose(inside, mode, ego.mode[i])
                ego.surface_grip[i] = choose(inside, grip, ego.surface_grip[i])
                ego.surface_drag[i] = choose(inside, drag, ego.surface_drag[i])
        if given.charger:
            for i in lanes:
                ego.charging[i] = choose(gap_to(shape, i, ego.x[i], ego.y[i]) <= ZERO, ONE, ego.charging[i])


@routine
def drive(block: Block, lanes: range) -> None:
    """One step of the ego under the action in `push_0` and `push_1`."""
    ego, dt = block.ego, block.settings.dt
    if block.settings.car:
        _drive_car(ego, dt, lanes)
    else:
        _drive_point(ego, dt, lanes)
    feel_ground(block, lanes)
    gain, loss = dt * block.settings.charge, dt * block.settings.drain
    for i in lanes:
        ego.battery[i] = clip(ego.battery[i] + choose(ego.charging[i] > ZERO, gain, -loss), ZERO, ONE)


@routine
def manoeuvre_action(block: Block, i: Any, manoeuvre: int) -> tuple[Any, Any]:
    """The action that carries out one of MANOEUVRES on the scenario's own vehicle."""
    ego, settings = block.ego, block.settings
    cos, sin, speed = ego.cos[i], ego.sin[i], ego.speed[i]
    if not settings.car and speed > CREEP:
        cos, sin = ego.vx[i] / speed, ego.vy[i] / speed
    forward, _ = to_frame(ego.vx[i], ego.vy[i], cos, sin)
    along = forward * settings.per_speed  # cancels drag
    across = ONE if manoeuvre == 2 else -ONE if manoeuvre == 3 else ZERO
    if manoeuvre == 1:
        along = ONE
    elif manoeuvre == 4:
        along = clip(along - forward * settings.brake_gain, -ONE, ONE)
    if settings.car:
        return along, across
    return _limit(*rotate(along, across, cos, sin), ONE)
