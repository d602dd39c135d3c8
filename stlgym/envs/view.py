"""Turns a single environment's state into the plain state that `stlgym.render` draws."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from stlgym.envs.timelines import Timelines, first_failure, requirement_robustness
from stlgym.errors import InputError
from stlgym.render.renderer import Renderer
from stlgym.render.scene import Ego, Layout, Movers, Overlay, Requirement, Role, Scene, Shape, Violation
from stlgym.render.window import Window
from stlgym.sim.scenario import MOVER_MODES, SHAPE_SIGNALS, Member
from stlgym.stl.program import Arith, Logic, Program, reachable
from stlgym.stl.spec import Spec
from stlgym.stl.tracker import ENDED

if TYPE_CHECKING:
    from stlgym.envs.single import STLEnv

TAIL = 6  # samples of each mover's past that are drawn
NEAR = re.compile(r"inside\( *ego *, *(\w+) *\)|dist\( *ego *, *(\w+) *\) *<")  # labels of predicates
AWAY = re.compile(r"not inside\( *ego *, *(\w+) *\)|dist\( *ego *, *(\w+) *\) *>")
Signals = dict[str, np.ndarray]


class View:
    """A frame depends only on the environment's state, however seldom one is asked for."""

    def __init__(self, env: "STLEnv") -> None:
        self.env, scenario = env, env.scenario
        names = tuple(env.simulator.signal_rows)
        self._program = env.stl.program(names)
        self._timelines = Timelines(env.stl, names, scenario.steps)
        self._texts = env.stl.formulas
        self._title = Path(scenario.source).stem.title().replace("_", "")
        roles = _roles(self._program)
        self._members = [(member, _role(member, roles)) for member in scenario.members]
        self._violations: dict[int, Violation] = {}  # by requirement
        self._renderer = Renderer()
        self._window = Window(f"stlgym: {self._title}", 1 / scenario.dt) if env.render_mode == "human" else None

    def render(self) -> np.ndarray | None:
        """The frame [480, 800, 3]; or in "human" mode None, after showing it."""
        if self._window is None:
            return self._renderer.draw(self.scene())
        if not self._window.closed:
            self._window.show(self._renderer.draw(self.scene()))
        return None

    def restart(self) -> None:
        """Forget what was worked out for the last episode."""
        self._timelines.restart()
        self._violations.clear()

    def close(self) -> None:
        if self._window is not None:
            self._window.close()

    def scene(self) -> Scene:
        # Views, since a copy of every signal would make a frame of a long episode slow.
        signals, verdicts, overlay = self.env.episodes.recorded(0), list(self.env.verdicts.values()), self.env.overlay
        if overlay is not None and not isinstance(overlay, Overlay):
            raise InputError(f"env.overlay must be a stlgym.render.scene.Overlay or None, not {type(overlay).__name__}")
        over = bool(self.env.episodes.outcome[ENDED, 0])
        requirements = self._requirements(verdicts, over)
        return Scene(
            self._layout(signals), _ego(signals), self._movers(signals), requirements, overlay or Overlay(), over
        )

    def _layout(self, signals: Signals) -> Layout:
        scenario = self.env.scenario
        shapes = tuple(
            Shape(member.name, member.shape.kind, _values(signals, member.prefix, member.shape.kind), role)
            for member, role in self._members
        )
        arena, car = _values(signals, "arena", "box"), scenario.vehicle.kind == "car"
        modes = MOVER_MODES if scenario.mover_names else ()
        return Layout(self._title, arena, shapes, scenario.dt, scenario.steps, car, modes)

    def _movers(self, signals: Signals) -> Movers | None:
        names = self.env.scenario.mover_names
        if not names:
            return None
        trails = np.array([[signals[f"{name}.{axis}"][-TAIL:] for name in names] for axis in "xy"]).T
        fields = "cos", "sin", "mode", "seen"
        cos, sin, modes, seen = np.array([[signals[f"{name}.{field}"].item(-1) for name in names] for field in fields])
        labels = tuple("" if "." in name else name for name in names)
        return Movers(trails, np.arctan2(sin, cos), modes.astype(int), seen > 0, labels)

    def _requirements(self, verdicts: list[bool | None], over: bool) -> tuple[Requirement, ...]:
        env = self.env
        margins = self._timelines.margins(env.episodes.tracker.predicates()[: env.simulator.steps_taken() + 1])
        values = requirement_robustness(self._program, env.signals()) if over else [margin[-1] for margin in margins]
        rows = zip(self._program.names, verdicts, margins, values, self._timelines.deadlines, strict=True)
        return tuple(
            Requirement(
                name,
                self._texts[name],
                verdict,
                margin,
                float(value),
                deadline,
                self._violation(index) if verdict is False else None,
            )
            for index, (name, verdict, margin, value, deadline) in enumerate(rows)
        )

    def _violation(self, index: int) -> Violation:
        if index in self._violations:
            return self._violations[index]
        signals = self.env.signals()
        step, predicate = first_failure(self.env.stl, index, signals, self.env.scenario.steps)
        culprit, scenario = "" if predicate is None else self._culprit(predicate, signals, step), self.env.scenario
        mover = _position(signals, culprit, step) if culprit in scenario.mover_names else None
        shape = next((rank for rank, member in enumerate(scenario.members) if member.prefix == culprit), None)
        self._violations[index] = Violation(step, culprit, _position(signals, "ego", step), mover, shape)
        return self._violations[index]

    def _culprit(self, predicate: int, signals: Signals, step: int) -> str:
        """The one object that a predicate measures the ego against, or else the predicate's text."""
        program = self._program
        terms = (program.terms[index] for index in reachable(program.terms, [program.predicates[predicate].term]))
        owners = {program.signals[term.left].rpartition(".")[0] for term in terms if term.op == Arith.SIGNAL}
        owners -= {"", "ego"}
        groups = {owner.partition(".")[0] for owner in owners}
        if len(groups) != 1:
            return program.labels[predicate]
        owner = min(owners)
        if len(owners) > 1:
            sample = {name: values[step : step + 1] for name, values in signals.items()}
            owner = Spec(f"dist(ego, `{min(groups)}`) > 0").explain(sample)[0].member or owner
        return owner


def _roles(program: Program) -> dict[str, Role]:
    """Shapes that the spec sends the ego to, or always keeps it from. This picks a colour and nothing else."""
    bodies = (program.nodes[node.left] for node in program.nodes if node.op == Logic.ALWAYS)
    rules = (program.labels[body.left] for body in bodies if body.op == Logic.PREDICATE)
    hazards: dict[str, Role] = {match[1] or match[2]: "hazard" for match in map(AWAY.match, rules) if match}
    return hazards | {match[1] or match[2]: "target" for match in map(NEAR.match, program.labels) if match}


def _role(member: Member, roles: dict[str, Role]) -> Role:
    if surface := member.shape.surface:
        return "slippery" if surface.grip < 1 else "heavy"
    return roles.get(member.name, "hazard" if member.shape.obstacle else "zone")


def _values(signals: Signals, prefix: str, kind: str) -> tuple[float, ...]:
    return tuple(signals[f"{prefix}.{field}"].item(0) for field in SHAPE_SIGNALS[kind])


def _position(signals: Signals, prefix: str, step: int) -> tuple[float, float]:
    return signals[f"{prefix}.x"].item(step), signals[f"{prefix}.y"].item(step)


def _ego(signals: Signals) -> Ego:
    trail = np.column_stack([signals["ego.x"], signals["ego.y"]])
    heading = math.atan2(signals["ego.sin"][-1], signals["ego.cos"][-1])
    return Ego(trail, heading, signals["speed"].item(-1), signals["battery"].item(-1) if "battery" in signals else None)
