"""Where each env of a batch stands in its schedule of shifts."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from stlgym.envs.options import as_array
from stlgym.errors import InputError
from stlgym.sim.scenario import MAX_ELAPSED, Scenario
from stlgym.sim.shifts import Schedule
from stlgym.sim.simulator import Simulator

STREAM_OPTIONS = ("elapsed", "task")  # of `reset`
CHECKED_EPISODES = 10_000  # within which each task should begin one
FREE = -1  # no task is pinned


def read_stream_options(options: Mapping[str, Any] | None, scenario: Scenario, size: int) -> dict[str, np.ndarray]:
    """Those of STREAM_OPTIONS that are given, each as [B]."""
    given = {name: options[name] for name in STREAM_OPTIONS if options and options.get(name) is not None}
    if "task" in given and scenario.shifts is None:
        raise InputError("the option 'task' needs an env with tasks: make it with shifts=")
    most = {"elapsed": MAX_ELAPSED, "task": len(scenario.shifts.tasks) - 1 if scenario.shifts else 0}
    return {name: _whole_numbers(name, value, most[name], size) for name, value in given.items()}


def _whole_numbers(name: str, value: Any, most: int, size: int) -> np.ndarray:
    values = as_array(value)
    if values.dtype.kind not in "iu" or values.shape not in ((), (size,)) or values.min() < 0 or values.max() > most:
        each = f", or {size} of them" if size > 1 else ""
        raise InputError(f"the option {name!r} must be a whole number from 0 to {most:,}{each}, not {value!r:.80}")
    return np.broadcast_to(values.astype(np.int64), size)


class Stream:
    """Counts each env's steps across its episodes, and gives the simulator the vehicle that is due."""

    def __init__(self, simulator: Simulator) -> None:
        scenario, size = simulator.scenario, simulator.num_envs
        self.simulator, self.schedule = simulator, Schedule(scenario)
        self.elapsed = np.zeros(size, np.int64)
        self.tasks = np.zeros(size, np.int64)  # in force
        self._default = FREE if scenario.task is None else scenario.task
        self._pinned = np.full(size, self._default)  # for the present episode
        self._within = self.schedule.shifts.when == "within" and scenario.task is None
        self._calm = 0  # steps for which no vehicle needs a look
        self._undone = 0  # steps that seeds have rewound since a shift was last reached
        if scenario.task is None and not self._within and self.schedule.shifts.every < scenario.steps:
            self._warn_of_skipped_tasks(scenario.steps)

    def begin(self, chosen: np.ndarray, seeded: list[int], options: Mapping[str, np.ndarray]) -> None:
        """The envs `chosen` [B] begin an episode. Those whose numbers are `seeded` go back to the stream's start."""
        if "elapsed" in options:
            self.elapsed[chosen] = options["elapsed"][chosen]
        elif seeded:
            self._rewind(seeded, heedless="task" not in options and self._default == FREE)
        self._pinned[chosen] = options["task"][chosen] if "task" in options else self._default
        self._apply(np.flatnonzero(chosen))
        self._calm = 0

    def advance(self, restarting: np.ndarray | None) -> None:
        """Before a step. The envs that are `restarting` [B] take none, and begin an episode instead."""
        if restarting is not None:
            self.begin(restarting, [], {})
        if self._within and self._calm == 0:
            self._apply(np.arange(len(self.tasks)))
            self._calm = self.schedule.calm_after(self.elapsed)
        else:
            self._calm -= 1
        self.elapsed += 1 if restarting is None else ~restarting

    def _apply(self, lanes: np.ndarray) -> None:
        self.tasks[lanes], vehicle = self.schedule.vehicle_at(self.elapsed[lanes], self._pinned[lanes])
        self.simulator.put_vehicles(vehicle, lanes)

    def _warn_of_skipped_tasks(self, steps: int) -> None:
        skipped = np.setdiff1d(self.schedule.order, self.schedule.task_at(steps * np.arange(CHECKED_EPISODES)))
        if len(skipped):
            warnings.warn(
                f"task {skipped[0]} never comes in episodes of {steps} steps, as shifts wait for an episode's start "
                f"and every = {self.schedule.shifts.every} is shorter: raise every, or set when='within'",
                stacklevel=2,
            )

    def _rewind(self, lanes: list[int], heedless: bool) -> None:
        furthest, first_shift = int(self.elapsed[lanes].max()), self.schedule.shifts.every + self.schedule.delay
        self.elapsed[lanes] = 0
        self._undone = self._undone + furthest if heedless and furthest <= first_shift else 0
        if self._undone > first_shift:
            self._undone = 0
            warnings.warn(
                "no shift has come, as each reset(seed=...) rewinds the schedule: seed only the first reset, "
                "pass options={'elapsed': steps so far}, or pin a task with task=",
                stacklevel=5,
            )
