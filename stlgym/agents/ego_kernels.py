"""The equations of one expert of the ego model: a small network shaped like a vehicle.

With v the velocity (in a car's own frame), a the action, and c a 1 followed by a flag for each named shape:

turn  = w . (x, v_ahead x),  x = (v, a)                    a car only; then x is taken again in the new frame
f     = sum_g c_g W_g x + U hardtanh(V (x, 1))
dv    = f / (1 + sum_g,k c_g s_gk relu(|f| - knot_k)) + b  a learned saturation, and a bias in the world's frame
dbat  = sum_g c_g r_g

Time is in units of TIME_UNIT and acceleration in the vehicle's own unit, so weights are of order 1 in any scenario.
Plans and training windows run side by side in lanes, through the same kernels. No lane affects another.
"""

from typing import Any, NamedTuple

import numpy as np

from stlgym.jit import kernel

TIME_UNIT = 0.5  # s
KNOTS = 9
FIRST_KNOT, KNOT_RATIO = 0.1, 1.5
MAX_SPEED = 20.0  # in the vehicle's units, where full thrust gives about 1: it keeps a poor expert's rollout finite
BATTERY_SCALE = 5.0  # a battery changes slowly, so its errors count this much more
REST = 0.1  # errors are relative to |(v, a)|, and to this when the vehicle is at rest
X, Y, VX, VY, COS, SIN, BATTERY, PUSH_0, PUSH_1, PLAIN = range(10)  # the fields of a frame; the flags follow
WIDTH = 64
_FIELDS = "x y vx vy cos sin battery push_0 push_1 own_0 own_1 force_0 force_1 size excess"
# One record, so that the compiler knows that no two fields overlap, and vectorises each loop over lanes.
LANES = np.dtype([(name, np.float64, WIDTH) for name in _FIELDS.split()])

_part = kernel(no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)


class Body(NamedTuple):
    car: bool
    battery: bool
    contexts: int
    hidden: int
    dt: float
    speed_unit: float  # m/s


class Weights(NamedTuple):
    force: np.ndarray  # [C, 8]: W, row by row
    saturation: np.ndarray  # [C, KNOTS]
    hidden: np.ndarray  # [hidden, 7]: for each unit its row of V, then its column of U
    stretch: np.ndarray  # [1]: scales all knots, so that one can sit on a sharp limit
    bias: np.ndarray  # [2]
    turn: np.ndarray  # [8], empty for a point mass
    battery: np.ndarray  # [C], empty without a battery


class Ground(NamedTuple):
    """The named circles and boxes of B layouts."""

    shapes: np.ndarray  # [S, 5, B]: x, y, width, height, radius
    contexts: np.ndarray  # [S]: the flag that each one raises


@kernel
def unpack(body: Body, flat: np.ndarray) -> Weights:
    """Views of the weights [P]."""
    a = 8 * body.contexts
    b = a + KNOTS * body.contexts
    c = b + 7 * body.hidden
    d = c + 3 + 8 * body.car
    force, saturation, hidden = flat[:a].reshape(-1, 8), flat[a:b].reshape(-1, KNOTS), flat[b:c].reshape(-1, 7)
    return Weights(force, saturation, hidden, flat[c : c + 1], flat[c + 1 : c + 3], flat[c + 3 : d], flat[d:])


@_part
def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@_part
def _to_body(body: Body, x: float, y: float, cos: float, sin: float) -> tuple[float, float]:
    return (x * cos + y * sin, y * cos - x * sin) if body.car else (x, y)


@_part
def _usable(body: Body, a: float, b: float) -> tuple[float, float]:
    """An action as the vehicle takes it: in the square for a car, in the disc for a point mass."""
    a, b = _clip(a, -1.0, 1.0), _clip(b, -1.0, 1.0)
    scale = 1.0 if body.car else 1 / np.sqrt(max(a * a + b * b, 1.0))
    return a * scale, b * scale


@_part
def _any(flags: np.ndarray, c: int, n: int) -> bool:
    found = False
    for i in range(n):
        found |= flags[c, i]
    return found


@_part
def _locate(ground: Ground, row: int, lanes: Any, flags: np.ndarray, n: int) -> None:
    """Set flags [C, WIDTH] to the shapes that each lane lies in."""
    for c in range(len(flags)):
        for i in range(n):
            flags[c, i] = c == 0
    shapes = ground.shapes
    for s in range(len(shapes)):
        x, y, radius, c = shapes[s, 0, row], shapes[s, 1, row], shapes[s, 4, row], ground.contexts[s]
        half_width, half_height = shapes[s, 2, row] / 2, shapes[s, 3, row] / 2
        for i in range(n):
            dx, dy = max(abs(lanes.x[i] - x) - half_width, 0.0), max(abs(lanes.y[i] - y) - half_height, 0.0)
            flags[c, i] |= dx * dx + dy * dy <= radius * radius


@_part
def _steer(body: Body, w: Weights, lanes: Any, n: int) -> None:
    t, half_step = w.turn, body.dt / TIME_UNIT / 2
    t0, t1, t2, t3, t4, t5, t6, t7 = t[0], t[1], t[2], t[3], t[4], t[5], t[6], t[7]
    for i in range(n):
        cos, sin, a, b = lanes.cos[i], lanes.sin[i], lanes.push_0[i], lanes.push_1[i]
        u, v = _to_body(body, lanes.vx[i], lanes.vy[i], cos, sin)
        half = half_step * (t0 * u + t1 * v + t2 * a + t3 * b + u * (t4 * u + t5 * v + t6 * a + t7 * b))
        tan = half + half * half * half * (1 / 3)  # a series, since calls of cos and sin would not vectorise
        scale = 1 / (1 + tan * tan)
        along, across = (1 - tan * tan) * scale, 2 * tan * scale
        lanes.cos[i], lanes.sin[i] = cos * along - sin * across, sin * along + cos * across


@_part
def _force(body: Body, w: Weights, lanes: Any, flags: np.ndarray, n: int) -> None:
    for i in range(n):
        lanes.own_0[i], lanes.own_1[i] = _to_body(body, lanes.vx[i], lanes.vy[i], lanes.cos[i], lanes.sin[i])
        powered = 1.0 if lanes.battery[i] > 0 or not body.battery else 0.0
        lanes.push_0[i], lanes.push_1[i] = powered * lanes.push_0[i], powered * lanes.push_1[i]
        lanes.force_0[i] = lanes.force_1[i] = 0.0
    f, h = w.force, w.hidden
    for c in range(len(f)):
        f0, f1, f2, f3, f4, f5, f6, f7 = f[c, 0], f[c, 1], f[c, 2], f[c, 3], f[c, 4], f[c, 5], f[c, 6], f[c, 7]
        for i in range(n * _any(flags, c, n)):
            u, v, a, b = lanes.own_0[i], lanes.own_1[i], lanes.push_0[i], lanes.push_1[i]
            lanes.force_0[i] += flags[c, i] * (f0 * u + f1 * v + f2 * a + f3 * b)
            lanes.force_1[i] += flags[c, i] * (f4 * u + f5 * v + f6 * a + f7 * b)
    for j in range(len(h)):
        h0, h1, h2, h3, bias, out_0, out_1 = h[j, 0], h[j, 1], h[j, 2], h[j, 3], h[j, 4], h[j, 5], h[j, 6]
        for i in range(n):
            total = h0 * lanes.own_0[i] + h1 * lanes.own_1[i] + h2 * lanes.push_0[i] + h3 * lanes.push_1[i]
            unit = _clip(total + bias, -1.0, 1.0)
            lanes.force_0[i] += out_0 * unit
            lanes.force_1[i] += out_1 * unit


@_part
def _saturate(w: Weights, lanes: Any, flags: np.ndarray, n: int) -> None:
    for i in range(n):
        lanes.size[i] = np.sqrt(lanes.force_0[i] * lanes.force_0[i] + lanes.force_1[i] * lanes.force_1[i])
        lanes.excess[i] = 0.0
    for c in range(len(flags)):
        knot = FIRST_KNOT * w.stretch[0]
        for k in range(KNOTS * _any(flags, c, n)):
            slope = w.saturation[c, k]
            for i in range(n):
                lanes.excess[i] += flags[c, i] * slope * max(lanes.size[i] - knot, 0.0)
            knot *= KNOT_RATIO


@_part
def _drive(body: Body, w: Weights, lanes: Any, flags: np.ndarray, n: int) -> None:
    """Move the first n lanes by one step."""
    if body.car:
        _steer(body, w, lanes, n)
    _force(body, w, lanes, flags, n)
    _saturate(w, lanes, flags, n)
    step, stride, bias_x, bias_y = body.dt / TIME_UNIT, body.dt * body.speed_unit, w.bias[0], w.bias[1]
    for i in range(n):
        x, y = _to_body(body, lanes.force_0[i], lanes.force_1[i], lanes.cos[i], -lanes.sin[i])
        share = 1 / max(1 + lanes.excess[i], 0.8)
        lanes.vx[i] = _clip(lanes.vx[i] + step * (bias_x + share * x), -MAX_SPEED, MAX_SPEED)
        lanes.vy[i] = _clip(lanes.vy[i] + step * (bias_y + share * y), -MAX_SPEED, MAX_SPEED)
        lanes.x[i] += stride * lanes.vx[i]
        lanes.y[i] += stride * lanes.vy[i]


@_part
def _charge(body: Body, w: Weights, lanes: Any, flags: np.ndarray, n: int) -> None:
    """The battery's step, given the flags where the step ends."""
    for c in range(len(w.battery)):
        rate = body.dt / TIME_UNIT * w.battery[c]
        for i in range(n):
            lanes.battery[i] += flags[c, i] * rate
    for i in range(n * body.battery):
        lanes.battery[i] = _clip(lanes.battery[i], 0.0, 1.0)


@_part
def _place(body: Body, lanes: Any, i: int, state: np.ndarray) -> None:
    lanes.x[i], lanes.y[i], lanes.battery[i] = state[X], state[Y], state[BATTERY]
    lanes.vx[i], lanes.vy[i] = state[VX] / body.speed_unit, state[VY] / body.speed_unit
    lanes.cos[i], lanes.sin[i] = state[COS], state[SIN]


@_part
def _report(body: Body, lanes: Any, out: np.ndarray, first: int, n: int) -> None:
    """Write the lanes' states to columns of out [7, K]."""
    for field, values in enumerate((lanes.x, lanes.y, lanes.vx, lanes.vy, lanes.cos, lanes.sin, lanes.battery)):
        unit = body.speed_unit if VX <= field <= VY else 1.0
        for i in range(n):
            out[field, np.uint64(first + i)] = unit * values[i]


@kernel
def rollout(body: Body, weights: np.ndarray, ground: Ground, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """weights [B, P], states [B, 7], actions [B, H, 2, K] -> the states after each action, [B, H, 7, K]."""
    batch, horizon, _, plans = actions.shape
    out = np.empty((batch, horizon, 7, plans), np.float32)
    store, flags = np.empty(1, LANES), np.empty((body.contexts, WIDTH), np.bool_)
    for row in range(batch):
        w, lanes = unpack(body, weights[row]), store[0]
        for first in range(0, plans, WIDTH):
            n = min(WIDTH, plans - first)
            for i in range(n):
                _place(body, lanes, i, states[row])
            _locate(ground, row, lanes, flags, n)
            for t in range(horizon):
                a, b = actions[row, t, 0, first:], actions[row, t, 1, first:]
                for i in range(n):
                    lanes.push_0[i], lanes.push_1[i] = _usable(body, a[i], b[i])
                _drive(body, w, lanes, flags, n)
                _locate(ground, row, lanes, flags, n)
                _charge(body, w, lanes, flags, n)
                _report(body, store[0], out[row, t], first, n)  # a record alone would not keep `store` alive
    return out


@kernel
def complete(body: Body, ground: Ground, frames: np.ndarray) -> None:
    """Make the actions of frames [B, T, F] usable, and set their flags."""
    store, flags = np.empty(1, LANES), np.empty((body.contexts, WIDTH), np.bool_)
    for row in range(frames.shape[0]):
        for t in range(frames.shape[1]):
            frame = frames[row, t]
            frame[PUSH_0], frame[PUSH_1] = _usable(body, frame[PUSH_0], frame[PUSH_1])
            _place(body, store[0], 0, frame)
            _locate(ground, row, store[0], flags, 1)
            for c in range(body.contexts):
                frame[PLAIN + c] = flags[c, 0]


@kernel
def inputs(body: Body, frames: np.ndarray) -> np.ndarray:
    """(v, a, REST) at the start of windows [N, H + 1, F], as [N, 5]. Its length is what errors are relative to."""
    out = np.empty((len(frames), 5))
    for i in range(len(frames)):
        frame = frames[i, 0]
        u, v = _to_body(body, frame[VX] / body.speed_unit, frame[VY] / body.speed_unit, frame[COS], frame[SIN])
        out[i, 0], out[i, 1], out[i, 2], out[i, 3], out[i, 4] = u, v, frame[PUSH_0], frame[PUSH_1], REST
    return out


@kernel
def _scales(body: Body, frames: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """[N]: what turns each window's error into a relative rate."""
    x, out = inputs(body, frames), np.empty(len(frames))
    for i in range(len(frames)):
        squared = x[i, 0] ** 2 + x[i, 1] ** 2 + x[i, 2] ** 2 + x[i, 3] ** 2 + x[i, 4] ** 2
        for t in range(lengths[i]):
            squared = max(squared, frames[i, t, PUSH_0] ** 2 + frames[i, t, PUSH_1] ** 2)
        out[i] = TIME_UNIT / body.dt / np.sqrt(squared * lengths[i])
    return out


@_part
def _compare(body: Body, lanes: Any, i: int, seen: np.ndarray, scale: float, out: np.ndarray) -> None:
    x, y = seen[VX] / body.speed_unit - lanes.vx[i], seen[VY] / body.speed_unit - lanes.vy[i]
    out[0], out[1] = _to_body(body, scale * x, scale * y, seen[COS], seen[SIN])
    if body.car:
        out[2] = scale * (lanes.cos[i] * seen[SIN] - lanes.sin[i] * seen[COS])
    if body.battery:
        out[-1] = scale * BATTERY_SCALE * (seen[BATTERY] - lanes.battery[i])


@kernel
def errors(body: Body, weights: np.ndarray, frames: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Observed minus predicted at the end of each window, as a relative rate. The network runs on its own output.

    weights [M, P], frames [N, H + 1, F], lengths [N] -> [M, N, outputs].
    The outputs are the velocity's two, then a car's heading, then the battery if there is one.
    """
    out, scales = np.empty((len(weights), len(frames), 2 + body.car + body.battery)), _scales(body, frames, lengths)
    store, flags = np.empty(2, LANES), np.empty((frames.shape[1], body.contexts, WIDTH), np.bool_)
    for first in range(0, len(frames), WIDTH):
        n, block, lanes = min(WIDTH, len(frames) - first), frames[first:], store[0]
        for i in range(n):
            _place(body, store[1], i, block[i, 0])
            for t, c in np.ndindex(flags.shape[:2]):
                flags[t, c, i] = block[i, t, PLAIN + c] > 0
        for m in range(len(weights)):
            w, store[0] = unpack(body, weights[m]), store[1]
            for t in range(frames.shape[1] - 1):
                for i in range(n):
                    lanes.push_0[i], lanes.push_1[i] = block[i, t, PUSH_0], block[i, t, PUSH_1]
                _drive(body, w, lanes, flags[t], n)
                _charge(body, w, lanes, flags[t + 1], n)
                for i in range(n):
                    if lengths[first + i] == t + 1:
                        _compare(body, lanes, i, block[i, t + 1], scales[first + i], out[m, first + i])
    return out
