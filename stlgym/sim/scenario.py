"""The schema of a scenario file. Lengths are in metres, times in seconds and angles in degrees."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from stlgym.errors import is_whole, suggest

MAX_SHAPES = 256
MAX_MOVERS = 256
MAX_STEPS = 100_000
MAX_TASKS = 64
MAX_ELAPSED = 10**15  # steps in an env's life
MAX_NUMBER = 10_000  # the state is float32, which resolves a millimetre at this size

ORDERS = ("fixed", "random", "adversarial")
MOVER_MODES = ("cruise", "accelerate", "left", "right")
SHAPE_SIGNALS = {
    "point": ("x", "y"),
    "circle": ("x", "y", "r"),
    "box": ("x", "y", "w", "h"),
    "wall": ("x1", "y1", "x2", "y2"),
}
SIZE_FIELDS = {"point": (), "circle": ("radius",), "box": ("width", "height"), "wall": ("length",)}
RESERVED = ("arena", "battery", "clock", "ego", "leader", "movers", "nearest", "obligations", "self", "speed", "time")


def _as_range(value: Any) -> Any:
    if isinstance(value, int | float):
        return value, value
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise ValueError(f"write a number or [low, high], not {value!r}")
    return value


def _as_centres(value: Any) -> Any:
    return [value] if isinstance(value, list | tuple) and value and isinstance(value[0], int | float) else value


def _ordered(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"a range is [low, high]: write [{bounds[1]:g}, {bounds[0]:g}]")
    return bounds


def _as_order(value: Any) -> Any:
    listed = isinstance(value, list | tuple) and value and all(is_whole(task) and task >= 0 for task in value)
    if not listed and value not in ORDERS:
        choices = ", ".join(f'"{order}"' for order in ORDERS)
        raise ValueError(f"write {choices} or the tasks' numbers, such as [0, 1, 0], not {value!r:.80}")
    return value


Number = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=-MAX_NUMBER, le=MAX_NUMBER)]
Size = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=0, le=MAX_NUMBER)]
Positive = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=1e-3, le=MAX_NUMBER)]
Share = Annotated[float, Field(strict=True, allow_inf_nan=False, ge=0, le=1)]
Flag = Annotated[bool, Field(strict=True)]
# Ranges are drawn uniformly at each reset. One number stands for a range that holds only that number.
Range = Annotated[tuple[Number, Number], BeforeValidator(_as_range), AfterValidator(_ordered)]
SizeRange = Annotated[tuple[Size, Size], BeforeValidator(_as_range), AfterValidator(_ordered)]
ShareRange = Annotated[tuple[Share, Share], BeforeValidator(_as_range), AfterValidator(_ordered)]
Centres = Annotated[tuple[tuple[Number, Number], ...], BeforeValidator(_as_centres)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class Arena(Table):
    """A box around the origin. Nothing stops the ego from leaving it, but a requirement may."""

    width: Positive = 10.0
    height: Positive = 10.0


class Vehicle(Table):
    kind: Literal["point", "car"] = "point"
    top_speed: Positive = 2.0  # where drag cancels full thrust
    acceleration: Positive = 4.0  # at full thrust, from rest
    turn_radius: Positive = 0.8  # of a car, at full steering
    grip: Size = 1.0  # the ground passes on at most grip x 2 x acceleration
    gain: Size = 1.0  # multiplies the action
    mass: Positive = 1.0  # divides thrust and drag
    rotation: Number = 0.0  # turns the action anticlockwise
    wind: tuple[Number, Number] = (0.0, 0.0)  # m/s^2


class Task(Table):
    """The vehicle's values that differ in one task."""

    grip: Size | None = None
    gain: Size | None = None
    mass: Positive | None = None
    rotation: Number | None = None
    wind: tuple[Number, Number] | None = None


class Shifts(Table):
    """Unannounced changes of task. Steps are counted across an env's episodes."""

    tasks: tuple[Task, ...] = ()
    every: Annotated[int, Field(strict=True, ge=1, le=MAX_ELAPSED)] = 2000  # steps from one shift to the next
    order: Annotated[str | tuple[int, ...], BeforeValidator(_as_order)] = "fixed"
    when: Literal["between", "within"] = "between"  # episodes
    drift: Annotated[int, Field(strict=True, ge=0)] = 0  # steps that a shift takes
    seed: Annotated[int, Field(strict=True, ge=0)] = 0  # of a random order

    @model_validator(mode="after")
    def _is_a_schedule(self) -> Self:
        count = len(self.tasks)
        if not 2 <= count <= MAX_TASKS:
            example = 'tasks = [{}, { mass = 2 }] in a file, or shifts=[{}, {"mass": 2}]'
            raise ValueError(f"list 2 to {MAX_TASKS} tasks, not {count}, as in {example}")
        if not isinstance(self.order, str) and max(self.order) >= count:
            raise ValueError(f"order names task {max(self.order)}, but the tasks are numbered 0 to {count - 1}")
        if self.drift > self.every:
            raise ValueError(f"a drift of {self.drift} steps would outlast every = {self.every}: shorten it")
        return self


class Battery(Table):
    start: ShareRange = (1.0, 1.0)
    drain: Size = 0.04  # a second
    charge: Size = 1.0  # a second, inside the charger
    charger: str = "charger"


class Surface(Table):
    """Factors on the vehicle's own values while it is inside a shape."""

    grip: Size = 1.0
    drag: Size = 1.0


class Placed(Table):
    """Where something may be drawn. Without `x` or `y` that is anywhere in the arena."""

    x: Range | None = None
    y: Range | None = None
    clearance: Size = 0.5  # two things keep the larger of their clearances between their edges
    apart: Size = 0.0  # and the smaller of their `apart` values between their centres


class Start(Placed):
    heading: Range = (-180.0, 180.0)  # of a car


class Shape(Placed):
    kind: Literal["point", "circle", "box", "wall"] = "circle"
    count: Annotated[int, Field(strict=True, ge=0, le=MAX_SHAPES)] | None = None  # makes it a group
    radius: SizeRange | None = None
    width: SizeRange | None = None
    height: SizeRange | None = None
    length: SizeRange | None = None
    angle: Range = (0.0, 180.0)  # of a wall
    at: Centres | None = None  # fixed centres, one for each member
    between: tuple[str, ...] = ()  # member k lies on the way from name k to name k + 1
    around: str | None = None  # shares the centre of this shape
    overlap: Flag = False  # may lie on anything, and anything on it
    obstacle: Flag = False  # movers steer around it
    surface: Surface | None = None

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        needed = SIZE_FIELDS[self.kind]
        for field in ("radius", "width", "height", "length"):
            if field not in needed and getattr(self, field) is not None:
                kind = next(kind for kind, fields in SIZE_FIELDS.items() if field in fields)
                raise ValueError(f'a {self.kind} has no {field}: remove it, or write kind = "{kind}"')
        for field in needed:
            if getattr(self, field) is None:
                raise ValueError(f"a {self.kind} needs a {field}: add {field} = 1.0, or a range such as [0.5, 1.0]")
        if self.kind != "wall" and "angle" in self.model_fields_set:
            raise ValueError(f"only a wall has an angle, and this is a {self.kind}: remove it")
        return self

    @model_validator(mode="after")
    def _has_one_place(self) -> Self:
        given = [field for field in ("at", "around", "between", "x", "y") if getattr(self, field)]
        if len(given) > 1 and given[0] in ("at", "around"):
            raise ValueError(f"{given[0]} and {given[1]} both say where it lies: keep one")
        if self.at is not None and len(self.at) != (1 if self.count is None else self.count):
            raise ValueError(f"at lists {len(self.at)} centres: write count = {len(self.at)}")
        if len(self.between) == 1:
            raise ValueError(f'between needs two names or more, such as ["ego", "{self.between[0]}"]')
        return self


class Leader(Table):
    """How a mover behaves."""

    speed: SizeRange = (1.0, 3.0)  # accelerating ends at the upper value, and turning slows it to the lower
    acceleration: Size = 2.0
    braking: Size = 1.5  # while it turns
    turn_rate: Annotated[float, Field(strict=True, ge=1, le=3600)] = 150.0  # a second
    dwell: SizeRange = (0.5, 2.0)  # time in a mode; turns last half as long
    berth: Size = 0.4  # half the width of the ray that it casts ahead
    reckless: Share = 0.0  # the chance that it has no reflex in an episode
    distance: SizeRange = (3.0, float(MAX_NUMBER))  # from the ego, at the start


class Movers(Leader):
    count: Annotated[int, Field(strict=True, ge=0, le=MAX_MOVERS)] = 8


class Sensing(Table):
    noise: Size = 0.02  # standard deviation of each coordinate of a mover
    dropout: Share = 0.0  # the chance that a mover is missing from an observation


class Member(NamedTuple):
    """One static shape: a named one, or one of a group."""

    prefix: str  # of its signals: "goal", "hazards.2"
    name: str
    rank: int  # within its group
    shape: Shape


class Scenario(Table):
    description: str = ""
    stl: str | None = None  # the spec's text, or the path of its file
    params: dict[str, Annotated[float, Field(strict=True)]] = {}
    mover_rules: str | None = None  # STL over `self`, for agents to read; the simulator does not
    steps: Annotated[int, Field(strict=True, ge=1, le=MAX_STEPS)] = 200
    dt: Annotated[float, Field(strict=True, ge=1e-3, le=1)] = 0.1
    arena: Arena = Arena()
    vehicle: Vehicle = Vehicle()
    start: Start = Start()
    battery: Battery | None = None
    shapes: dict[str, Shape] = {}
    movers: Movers | None = None
    leader: Leader | None = None
    sensing: Sensing = Sensing()
    shifts: Shifts | None = None
    task: Annotated[int, Field(strict=True, ge=0)] | None = None  # pins one of the shifts' tasks
    source: str = "scenario"  # the file, for messages

    @model_validator(mode="after")
    def _task_exists(self) -> Self:
        if self.task is not None and self.shifts is None:
            raise ValueError("task: there are no shifts whose task it could pin: remove it, or give shifts")
        if self.task is not None and self.shifts and self.task >= (count := len(self.shifts.tasks)):
            raise ValueError(f"task: there is no task {self.task}: they are numbered 0 to {count - 1}")
        return self

    @model_validator(mode="after")
    def _names_resolve(self) -> Self:
        earlier = ["ego", *(name for name, shape in self.shapes.items() if shape.at and shape.count is None)]
        for name, shape in self.shapes.items():
            if name in RESERVED or not (name.isascii() and name.isidentifier()):
                why = "is the name of something built in" if name in RESERVED else "cannot be written in a spec"
                raise ValueError(f"shapes.{name}: {name!r} {why}: choose another, of letters, digits and _")
            for other in shape.between or ([shape.around] if shape.around else []):
                if other not in earlier:
                    field = "between" if shape.between else "around"
                    fix = suggest(other, earlier) or f": choose from {', '.join(earlier)}"
                    raise ValueError(f"shapes.{name}.{field}: no single shape {other!r} comes before it{fix}")
            earlier += [name] if shape.count is None and name not in earlier else []
        if self.battery and self.battery.charger not in self.shapes:
            fix = suggest(self.battery.charger, self.shapes) or f": add [shapes.{self.battery.charger}]"
            raise ValueError(f"battery.charger: there is no shape {self.battery.charger!r}{fix}")
        total = sum(1 if shape.count is None else shape.count for shape in self.shapes.values())
        if total > MAX_SHAPES:
            raise ValueError(f"shapes: there are {total} in all, and the limit is {MAX_SHAPES}")
        return self

    @property
    def members(self) -> list[Member]:
        """Every static shape, in the order of the file."""
        return [
            Member(name if shape.count is None else f"{name}.{rank}", name, rank, shape)
            for name, shape in self.shapes.items()
            for rank in range(1 if shape.count is None else shape.count)
        ]

    @property
    def mover_names(self) -> tuple[str, ...]:
        """The prefix of each mover's signals."""
        crowd = [f"movers.{rank}" for rank in range(self.movers.count if self.movers else 0)]
        return (*crowd, "leader") if self.leader else tuple(crowd)

    @property
    def area_names(self) -> list[str]:
        """The shapes that have an inside."""
        return [name for name, shape in self.shapes.items() if shape.kind in ("circle", "box")]

    @property
    def surface_names(self) -> tuple[str, ...]:
        """The shapes that change the dynamics. `ego.mode` is k + 1 on the k-th of them, and 0 elsewhere."""
        return tuple(name for name, shape in self.shapes.items() if shape.surface)

    @property
    def constants(self) -> dict[str, float]:
        """The signals that are the same in every episode: the arena, and the mark of each empty group."""
        groups: dict[str, Shape | Movers | None] = {**self.shapes, "movers": self.movers}
        empty = {f"{name}.count": 0.0 for name, group in groups.items() if group and group.count == 0}
        return {"arena.x": 0.0, "arena.y": 0.0, "arena.w": self.arena.width, "arena.h": self.arena.height, **empty}

    @property
    def length_scale(self) -> float:
        """What positions are divided by in an observation."""
        return max(self.arena.width, self.arena.height) / 2
