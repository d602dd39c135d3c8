"""The simulator's state and settings, as records that kernels and NumPy both read by name.

Worlds are stored in blocks of LANES. Every field of a state record is a row with one value for each lane, so a loop
over lanes vectorises, and a block is also a plain table of rows from which signals are picked by number.
"""

from typing import Any, NamedTuple

import numpy as np

from stlgym.jit import kernel

# For kernels that only kernels call: no reference counts, and no Python wrapper to compile.
routine = kernel(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = kernel(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)

LANES = 64
POINT, CIRCLE, BOX, WALL = range(4)
CRUISE, ACCELERATE, LEFT, RIGHT = (np.float32(mode) for mode in range(4))
ZERO, HALF, ONE, TWO = (np.float32(value) for value in (0, 0.5, 1, 2))  # a Python float would widen a loop to float64
TINY, HUGE = np.float32(1e-6), np.float32(1e9)


def _record(floats: str, integers: str = "", shape: tuple[int, ...] = (), kind: str = "i4") -> np.dtype:
    fields = [(name, "f4", shape) for name in floats.split()] + [(name, kind, shape) for name in integers.split()]
    return np.dtype(fields, align=True)


EGO_STATE = ("x", "y", "vx", "vy", "cos", "sin", "battery")
VEHICLE = "thrust drag curvature traction inverse_mass mix_cos mix_sin wind_x wind_y"
EGO = _record(
    " ".join(EGO_STATE)
    + " speed mode surface_grip surface_drag charging push_0 push_1 zero arena_w arena_h "
    # The vehicle is state, not a setting, so that each world's may change at any step.
    + VEHICLE
    # Scratch rows: what a mover's ray hits first, and the nearest member of a group.
    + " reach side near_gap near_x near_y near_vx near_vy",
    "seed_low seed_high episode step key",
    (LANES,),
    "u4",
)
# Every shape is a box of w by h along (cos, sin), grown by r.
SHAPE = _record("x y r w h cos sin x1 y1 x2 y2", shape=(LANES,))
MOVER = _record(
    "x y cos sin speed mode age dwell avoiding reckless seen seen_x seen_y seen_vx seen_vy unseen_for", shape=(LANES,)
)

SETTINGS = _record(
    "dt half_w half_h drain charge battery_low battery_high noise dropout per_length per_speed brake_gain",
    "shapes steps car nearest_row",
)
SHAPE_SETTINGS = _record(
    "x_low x_high y_low y_high r_low r_high w_low w_high h_low h_high angle_low angle_high clearance apart "
    "grip drag surface",
    "kind fixed overlap obstacle charger way_from way_to last",
)
MOVER_SETTINGS = _record(
    "slowest fastest gain loss turn_cos turn_sin look_ahead berth dwell_low dwell_high reckless nearest farthest",
    "last",
)
SETTINGS_WORDS, SHAPE_SETTINGS_WORDS = SETTINGS.itemsize // 4, SHAPE_SETTINGS.itemsize // 4
EGO_WORDS, SHAPE_WORDS, MOVER_WORDS = EGO.itemsize // 4, SHAPE.itemsize // 4, MOVER.itemsize // 4


class Block(NamedTuple):
    """Views of one block of worlds. Shape 0 is the point where the ego started."""

    settings: Any
    shape_settings: np.ndarray  # [shapes]
    mover_settings: np.ndarray  # [N]
    ego: Any
    shapes: np.ndarray  # [shapes]
    movers: np.ndarray  # [N]


@kernel(inline="always")  # numba cannot return a tuple of records
def open_block(packed: np.ndarray, words: np.ndarray) -> Block:
    """The records in the packed settings and in one block's state, both flat float32."""
    settings = packed[:SETTINGS_WORDS].view(SETTINGS)[0]
    middle = SETTINGS_WORDS + settings["shapes"] * SHAPE_SETTINGS_WORDS
    first_mover = EGO_WORDS + settings["shapes"] * SHAPE_WORDS
    return Block(
        settings,
        packed[SETTINGS_WORDS:middle].view(SHAPE_SETTINGS),
        packed[middle:].view(MOVER_SETTINGS),
        words[:EGO_WORDS].view(EGO)[0],
        words[EGO_WORDS:first_mover].view(SHAPE),
        words[first_mover:].view(MOVER),
    )


@inlined
def clip(value: Any, low: Any, high: Any) -> Any:
    raised = value if value > low else low
    return raised if raised < high else high


@inlined
def choose(condition: Any, yes: Any, no: Any) -> Any:
    """A conditional whose arms are both computed first, so that it compiles to a select."""
    return yes if condition else no


@inlined
def norm(x: Any, y: Any) -> Any:
    return np.sqrt(x * x + y * y)


@inlined
def to_frame(x: Any, y: Any, cos: Any, sin: Any) -> tuple[Any, Any]:
    """A vector's components along the direction (cos, sin) and to its left."""
    return x * cos + y * sin, y * cos - x * sin


@inlined
def rotate(x: Any, y: Any, cos: Any, sin: Any) -> tuple[Any, Any]:
    return x * cos - y * sin, y * cos + x * sin


@inlined
def turn(cos: Any, sin: Any, by_cos: Any, by_sin: Any) -> tuple[Any, Any]:
    """A rotated heading. One Newton step holds its length at 1 against rounding."""
    x, y = rotate(cos, sin, by_cos, by_sin)
    scale = ONE + HALF * (ONE - x * x - y * y)
    return x * scale, y * scale


@inlined
def gap_to(shape: Any, i: Any, x: Any, y: Any) -> Any:
    """The signed distance from a point to the shape in lane i."""
    along, across = to_frame(x - shape.x[i], y - shape.y[i], shape.cos[i], shape.sin[i])
    along, across = abs(along) - HALF * shape.w[i], abs(across) - HALF * shape.h[i]
    depth = clip(choose(along > across, along, across), -HUGE, ZERO)
    return norm(clip(along, ZERO, HUGE), clip(across, ZERO, HUGE)) + depth - shape.r[i]
