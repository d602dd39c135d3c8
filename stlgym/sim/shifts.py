"""The schedule of a scenario's `[shifts]`: which task is due at each step of an env's life, and with which vehicle."""

import os
from typing import Any

import numpy as np

from stlgym.errors import InputError, ScenarioError, is_whole
from stlgym.sim.loading import load_scenario
from stlgym.sim.scenario import Scenario, Shifts
from stlgym.sim.simulator import Simulator

ROUNDS = 256  # of a random or adversarial order, after which it repeats
PROBE_PLANS, PROBE_STEPS = 16, 10
SIZE_SPREAD = 0.15  # `draw_shifts` scales each change by up to this share, either way
WIND_SPREAD = 10.0  # and turns the wind by up to this many degrees


class Schedule:
    """A pure function of the step. Phase p is the stretch of steps between shift p and shift p + 1."""

    def __init__(self, scenario: Scenario) -> None:
        assert scenario.shifts is not None
        self.shifts = shifts = scenario.shifts
        own = scenario.vehicle.model_dump(exclude={"kind"})
        vehicles = [own | task.model_dump(exclude_none=True) for task in shifts.tasks]
        self._values = {field: np.array([vehicle[field] for vehicle in vehicles]).T for field in own}  # [..., tasks]
        self.order = _order(scenario, shifts)  # [phases], and then from its start again
        # Shifts at whole numbers of episodes would all fall between two.
        self.delay = scenario.steps // 2 if shifts.when == "within" and shifts.every % scenario.steps == 0 else 0

    def task_at(self, steps: Any) -> np.ndarray:
        """The task that is due once an env has taken so many steps. A drift belongs to the task that it leads to."""
        return self.order[self._place(steps)[0] % len(self.order)]

    def vehicle_at(self, steps: np.ndarray, pinned: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The tasks [B] and the vehicle's values [..., B] at `steps` [B]. Where `pinned` [B] >= 0, it is the task."""
        phase, age = self._place(steps)
        new, old = np.where(pinned < 0, self.task_at(steps), pinned), self.order[(phase - 1) % len(self.order)]
        left = np.maximum(self.shifts.drift - age, 0) / (self.shifts.drift + 1) * (phase > 0) * (pinned < 0)
        return new, {field: by[..., new] + left * (by[..., old] - by[..., new]) for field, by in self._values.items()}

    def calm_after(self, steps: np.ndarray) -> int:
        """For how many steps after `steps` [B] the vehicle surely stays as it is, in every env."""
        age = self._place(steps)[1]
        return int(np.where(age < self.shifts.drift, 0, self.shifts.every - 1 - age).min())

    def _place(self, steps: Any) -> tuple[np.ndarray, np.ndarray]:
        """The phase, and the steps since it began."""
        return np.divmod(np.maximum(np.asarray(steps) - self.delay, 0), self.shifts.every)


def _order(scenario: Scenario, shifts: Shifts) -> np.ndarray:
    """Rounds that hold each task once. The first begins with task 0, and none with the task that is in force."""
    count = len(shifts.tasks)
    if not isinstance(shifts.order, str):
        return np.array(shifts.order)
    if shifts.order == "fixed" or count < 3:
        return np.arange(count)
    rng, order = np.random.default_rng(shifts.seed), [0]
    apart = task_distances(scenario) if shifts.order == "adversarial" else None
    for phase in range(1, ROUNDS * count):
        appeal = rng.random(count) if apart is None else apart[order[-1]].copy()
        appeal[[order[-1], *order[phase - phase % count :]]] = -1
        order.append(int(appeal.argmax()))
    if order[-1] == 0:  # the order repeats, so it must not end as it begins
        order[-2:] = order[-1], order[-2]
    return np.array(order)


def task_distances(scenario: Scenario) -> np.ndarray:
    """[tasks, tasks]: the root-mean-square gap between the velocities that the same actions give, from rest."""
    assert scenario.shifts is not None
    simulator = Simulator(Scenario(vehicle=scenario.vehicle, dt=scenario.dt))
    simulator.reset(seed=0)
    angles = np.linspace(0, 2 * np.pi, PROBE_PLANS, endpoint=False)
    plans = np.tile([np.cos(angles), np.sin(angles)], (PROBE_STEPS, 1, 1))  # [H, 2, K]
    velocities = []
    for task in scenario.shifts.tasks:
        simulator.set_vehicle(**task.model_dump(exclude_none=True))
        velocities.append(simulator.imagine_ego(0, plans)[:, 2:4].ravel().astype(float))
    gaps = np.array(velocities)[:, None] - np.array(velocities)
    return np.sqrt(2 * (gaps**2).mean(-1)).round(4)  # rounded, so that a tie is one on every machine


def draw_shifts(seed: int, scenario: str | os.PathLike[str] | Scenario = "continual_crossing") -> dict[str, Any]:
    """A value for `shifts=`: the scenario's tasks at other sizes, in a random order.

    Each change from the scenario's vehicle is scaled, the wind is turned, and half of the tasks are mirrored in y.
    """
    if not is_whole(seed) or seed < 0:
        raise InputError(f"seed must be a whole number >= 0, not {seed!r}")
    loaded, rng, tasks = load_scenario(scenario), np.random.default_rng(seed), []
    if loaded.shifts is None:
        raise ScenarioError(f"{loaded.source} has no [shifts] table whose tasks could be varied: add one")
    for task in loaded.shifts.tasks:
        side, changes = rng.choice([-1, 1]), task.model_dump(exclude_none=True)
        tasks.append({key: _vary(key, new, getattr(loaded.vehicle, key), side, rng) for key, new in changes.items()})
    return {"tasks": tasks, "order": "random", "seed": int(seed)}


def _vary(field: str, new: Any, own: Any, side: int, rng: np.random.Generator) -> Any:
    size = rng.uniform(1 - SIZE_SPREAD, 1 + SIZE_SPREAD)
    if field == "wind":
        gust = size * (complex(*new) - complex(*own)) * np.exp(1j * np.radians(rng.uniform(-WIND_SPREAD, WIND_SPREAD)))
        return np.round([own[0] + gust.real, own[1] + side * gust.imag], 3).tolist()
    if field == "rotation":
        return round(float(own + side * size * (new - own)), 3)
    return round(float(own ** (1 - size) * new**size if own else size * new), 3)  # a factor, scaled in its logarithm
