"""The parts of an observation, and how to read the world back out of one. NumPy only."""

from typing import Any, NamedTuple

import numpy as np

from stlgym.errors import InputError
from stlgym.sim.scenario import SHAPE_SIGNALS, Scenario

EGO_FEATURES = 9  # x, y, velocity ahead and to the left, cos, sin, battery, speed, gap to the arena's edge
MOVER_FEATURES = 5  # position and velocity ahead and to the left, seen


class Percept(NamedTuple):
    """What is known of B worlds at one step, in the world's frame and units."""

    ego: np.ndarray  # [B, 7]: x, y, vx, vy, cos and sin of the heading, battery
    static: dict[str, np.ndarray]  # signal name -> [B], for every static shape and the arena
    movers: np.ndarray  # [B, N, 2]: the last position seen
    seen: np.ndarray  # [B, N] bool: whether that was at this step
    step: np.ndarray  # [B] int


def observation_slices(scenario: Scenario) -> dict[str, slice]:
    """Where each part of an observation lies, up to the clock. The obligation state follows it."""
    sizes = {"ego": EGO_FEATURES}
    for member in scenario.members:
        sizes[member.name] = sizes.get(member.name, 0) + len(SHAPE_SIGNALS[member.shape.kind])
    shapes = len(sizes) - 1
    for prefix in scenario.mover_names:
        name = prefix.partition(".")[0]
        sizes[name] = sizes.get(name, 0) + MOVER_FEATURES
    sizes["nearest"] = 3 * shapes + 5 * (len(sizes) - 1 - shapes)
    sizes["clock"] = 1
    slices, start = {}, 0
    for name, size in sizes.items():
        slices[name], start = slice(start, start + size), start + size
    return slices


def read_observation(scenario: Scenario, observations: np.ndarray) -> Percept:
    """The percept in observations [B, D], as float32. It holds nothing that the observations do not."""
    slices = observation_slices(scenario)
    values = np.asarray(observations, np.float32)
    if values.ndim != 2 or values.shape[1] < slices["clock"].stop:
        least = slices["clock"].stop
        raise InputError(f"observations of {scenario.source} have shape [batch, {least} or more], not {values.shape}")
    scale = np.float32(scenario.length_scale)
    # Column k as a complex number holds features k and k + 1, so a product with the heading leaves the ego's frame.
    pairs = values[:, :-1] + np.complex64(1j) * values[:, 1:]
    position, heading = pairs[:, 0] * scale, pairs[:, 4]
    offsets = pairs * (heading * scale)[:, None]
    places = position[:, None] + offsets
    velocity = pairs[:, 2] * heading * np.float32(scenario.vehicle.top_speed)
    ego = np.stack([position.real, position.imag, velocity.real, velocity.imag, *values[:, 4:7].T], axis=1)

    static = {name: np.full(len(values), value, np.float32) for name, value in scenario.constants.items()}
    at = EGO_FEATURES
    for member in scenario.members:
        fields = SHAPE_SIGNALS[member.shape.kind]
        if member.shape.kind == "wall":
            start, end = places[:, at] - offsets[:, at + 2], places[:, at] + offsets[:, at + 2]
            columns = [start.real, start.imag, end.real, end.imag]
        else:
            columns = [places[:, at].real, places[:, at].imag, *(values[:, at + 2 : at + len(fields)].T * scale)]
        static |= {f"{member.prefix}.{field}": column for field, column in zip(fields, columns, strict=True)}
        at += len(fields)

    end = slices["nearest"].start
    movers = places[:, at:end:MOVER_FEATURES]
    seen = values[:, at + 4 : end : MOVER_FEATURES] > 0.5
    step = np.rint(values[:, slices["clock"].start] * np.float64(scenario.steps)).astype(np.int64)
    return Percept(ego, static, np.stack([movers.real, movers.imag], axis=-1), seen, step)


def ego_signals(states: Any) -> dict[str, Any]:
    """The ego's signals [H, K] in its states [H, 7, K]. Any shape with the 7 on axis 1 does, and torch too."""
    x, y, vx, vy, cos, sin, battery = (states[:, k] for k in range(7))
    signals = {"ego.x": x, "ego.y": y, "ego.vx": vx, "ego.vy": vy, "ego.cos": cos, "ego.sin": sin}
    return {**signals, "speed": (vx * vx + vy * vy) ** 0.5, "battery": battery}
