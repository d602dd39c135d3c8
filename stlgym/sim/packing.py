"""A scenario as the flat tables that the kernels read."""

import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from stlgym.sim.percept import observation_slices
from stlgym.sim.scenario import SHAPE_SIGNALS, Leader, Member, Placed, Scenario
from stlgym.sim.state import EGO, HUGE, MOVER, MOVER_SETTINGS, SETTINGS, SHAPE, SHAPE_SETTINGS

LOOK_AHEAD = 1.3  # the length of a mover's ray, in turning radii at its present speed
EGO_ROWS, SHAPE_ROWS, MOVER_ROWS = (len(record.names or ()) for record in (EGO, SHAPE, MOVER))
EGO_SIGNALS = ("x", "y", "vx", "vy", "cos", "sin", "mode")
MOVER_SIGNALS = ("x", "y", "cos", "sin", "speed", "mode", "seen", "reckless")


def pack_settings(scenario: Scenario) -> np.ndarray:
    """The settings, then those of the start and each shape, then each mover's, as float32 words."""
    members, behaviours = scenario.members, mover_behaviours(scenario)
    battery, vehicle = scenario.battery, scenario.vehicle
    heading = scenario.start.heading if vehicle.kind == "car" else (0.0, 0.0)
    records = [
        _words(
            SETTINGS,
            dt=scenario.dt,
            half_w=scenario.arena.width / 2,
            half_h=scenario.arena.height / 2,
            drain=battery.drain if battery else 0,
            charge=battery.charge if battery else 0,
            battery=battery.start if battery else (1, 1),
            noise=scenario.sensing.noise,
            dropout=scenario.sensing.dropout,
            per_length=1 / scenario.length_scale,
            per_speed=1 / vehicle.top_speed,
            brake_gain=1 / (vehicle.acceleration * scenario.dt),
            shapes=1 + len(members),
            steps=scenario.steps,
            car=vehicle.kind == "car",
            nearest_row=observation_slices(scenario)["nearest"].start,
        ),
        _words(SHAPE_SETTINGS, **_place(scenario.start), angle=tuple(map(math.radians, heading))),
    ]
    numbers = {"ego": 0} | {member.prefix: 1 + k for k, member in enumerate(members)}
    records += [_shape_words(scenario, member, numbers) for member in members]
    records += [_mover_words(a, scenario.dt, last=a is not b) for a, b in pairwise([*behaviours, None]) if a]
    return np.concatenate(records)


def mover_behaviours(scenario: Scenario) -> list[Leader]:
    crowd: list[Leader] = [scenario.movers] * scenario.movers.count if scenario.movers else []
    return [*crowd, scenario.leader] if scenario.leader else crowd


def vehicle_rows(vehicle: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of the ego's state that hold its dynamics, from a Vehicle's values: numbers, or arrays [..., B]."""
    return {
        "thrust": vehicle["acceleration"],
        "drag": vehicle["acceleration"] / vehicle["top_speed"],
        "curvature": 1 / vehicle["turn_radius"],
        "traction": 2 * vehicle["acceleration"] * vehicle["grip"],
        "inverse_mass": 1 / vehicle["mass"],
        "mix_cos": vehicle["gain"] * np.cos(np.radians(vehicle["rotation"])),
        "mix_sin": vehicle["gain"] * np.sin(np.radians(vehicle["rotation"])),
        "wind_x": vehicle["wind"][0],
        "wind_y": vehicle["wind"][1],
    }


def row_of(record: np.dtype, field: str) -> int:
    return (record.names or ()).index(field)


def count_rows(scenario: Scenario) -> int:
    return EGO_ROWS + SHAPE_ROWS * (1 + len(scenario.members)) + MOVER_ROWS * len(scenario.mover_names)


def signal_rows(scenario: Scenario) -> dict[str, int]:
    """The row of a block that holds each signal."""
    rows = {f"ego.{field}": row_of(EGO, field) for field in EGO_SIGNALS} | {"speed": row_of(EGO, "speed")}
    if scenario.battery:
        rows["battery"] = row_of(EGO, "battery")
    rows |= {name: row_of(EGO, "zero") for name in scenario.constants}
    rows |= {"arena.w": row_of(EGO, "arena_w"), "arena.h": row_of(EGO, "arena_h")}
    first = EGO_ROWS + SHAPE_ROWS
    for member in scenario.members:
        rows |= {f"{member.prefix}.{field}": first + row_of(SHAPE, field) for field in SHAPE_SIGNALS[member.shape.kind]}
        first += SHAPE_ROWS
    for prefix in scenario.mover_names:
        rows |= {f"{prefix}.{field}": first + row_of(MOVER, field) for field in MOVER_SIGNALS}
        first += MOVER_ROWS
    return rows


def _words(record: np.dtype, **values: object) -> np.ndarray:
    """One record. A pair fills the fields `name_low` and `name_high`."""
    table = np.zeros(1, record)
    for name, value in values.items():
        if isinstance(value, tuple):
            table[f"{name}_low"], table[f"{name}_high"] = value
        else:
            table[name] = value
    return table.view(np.float32)


def _place(placed: Placed) -> dict[str, object]:
    anywhere = (-HUGE, HUGE)
    spacing = {"clearance": placed.clearance, "apart": placed.apart, "way_from": -1, "way_to": -1}
    return {"x": placed.x or anywhere, "y": placed.y or anywhere, **spacing}


def _shape_words(scenario: Scenario, member: Member, numbers: dict[str, int]) -> np.ndarray:
    shape, place = member.shape, _place(member.shape)
    way = (shape.around, shape.around) if shape.around else shape.between[member.rank : member.rank + 2]
    if len(way) == 2:
        place |= {"way_from": numbers[way[0]], "way_to": numbers[way[1]]}
    if shape.at:
        x, y = shape.at[member.rank]
        place |= {"x": (x, x), "y": (y, y), "fixed": True}
    if shape.surface:
        place |= {"surface": 1 + scenario.surface_names.index(member.name), **shape.surface.model_dump()}
    return _words(
        SHAPE_SETTINGS,
        **place,
        kind=list(SHAPE_SIGNALS).index(shape.kind),
        r=shape.radius or (0, 0),
        w=shape.width or shape.length or (0, 0),
        h=shape.height or (0, 0),
        angle=tuple(map(math.radians, shape.angle)) if shape.kind == "wall" else (0, 0),
        overlap=shape.overlap,
        obstacle=shape.obstacle,
        charger=scenario.battery is not None and scenario.battery.charger == member.name,
        last=member.rank + 1 == (shape.count or 1),
    )


def _mover_words(mover: Leader, dt: float, last: bool) -> np.ndarray:
    turn_rate = math.radians(mover.turn_rate)
    return _words(
        MOVER_SETTINGS,
        slowest=mover.speed[0],
        fastest=mover.speed[1],
        gain=mover.acceleration * dt,
        loss=mover.braking * dt,
        turn_cos=math.cos(turn_rate * dt),
        turn_sin=math.sin(turn_rate * dt),
        look_ahead=LOOK_AHEAD / turn_rate + dt,
        berth=mover.berth,
        dwell=(mover.dwell[0] / dt, mover.dwell[1] / dt),
        reckless=mover.reckless,
        nearest=mover.distance[0],
        farthest=mover.distance[1],
        last=last,
    )
