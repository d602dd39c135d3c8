"""A batch of episodes of a scenario under a spec. Each environment class is a thin face of this."""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from stlgym.envs.fused import FINE, NO_ROOM, run_blocks
from stlgym.envs.options import ResetNeeded, SpecSource, as_array, check_flags, episode_spec
from stlgym.envs.stream import Stream, read_stream_options
from stlgym.envs.threads import Crew, count_shares
from stlgym.errors import InputError, ScenarioError, SpecError, is_whole
from stlgym.sim.loading import load_scenario, scenario_keywords, unknown_keyword
from stlgym.sim.scenario import Scenario
from stlgym.sim.sensing import OBSERVATION_BOUND
from stlgym.sim.shifts import Schedule
from stlgym.sim.simulator import Seed, Simulator, aligned_zeros, read_actions
from stlgym.sim.state import LANES
from stlgym.sim.vehicles import MANOEUVRES
from stlgym.stl.spec import Spec
from stlgym.stl.tracker import HOLD, RESTART, STEP, Tracker

MAX_SAMPLES = 10**9  # envs x steps; the tracker keeps 8 bytes of each for each predicate
OPTIONS = ("scenario", "reward", "stop_on_violation", "discrete", "render_mode", "threads", "record")
MISPLACED = {
    "max_episode_steps": "the episode's length is steps=",
    "seed": "pass it to reset",
    "env_kwargs": "pass what it holds as keywords",
    "num_envs": "it belongs to gym.make_vec",
    "autoreset_mode": "it belongs to gym.make_vec, in vector_kwargs if its vectorization_mode is sync or async",
}


def _check_keywords(scenario: Scenario, stl: SpecSource | None, keywords: Iterable[str]) -> None:
    known = scenario_keywords(scenario)
    for keyword in (keyword for keyword in keywords if keyword not in known):
        if keyword in MISPLACED:
            raise InputError(f"unknown keyword {keyword!r}: {MISPLACED[keyword]}")
        with suppress(SpecError):  # a fault in the spec has its turn later
            if keyword in episode_spec(stl or scenario.stl or "", scenario.dt, None).params:
                fix = f"write params={{{keyword!r}: ...}}, or --param on the command line"
                raise InputError(f"{keyword!r} is a parameter of the spec: {fix}")
        raise unknown_keyword(keyword, [*known, *OPTIONS])


def _load_task(source: Any, stl: SpecSource | None, overrides: dict[str, Any]) -> tuple[Scenario, Spec]:
    if source is None:
        raise ScenarioError('stlgym/Scenario-v0 needs a file: pass scenario="mine.toml"')
    scenario = load_scenario(source)
    _check_keywords(scenario, stl, overrides)
    if stl is not None:  # the file's parameters belong to the file's spec
        scenario = load_scenario(scenario, params=None)
    scenario = load_scenario(scenario, **overrides)
    if scenario.mover_rules is not None:
        _spec_in(scenario, "mover_rules", scenario.mover_rules, {})
    if stl is not None:
        return scenario, episode_spec(stl, scenario.dt, scenario.params)
    if scenario.stl is None:
        raise ScenarioError(f'{scenario.source}: there is no spec: add stl = "mine.stl" at its top, or pass stl=')
    return scenario, _spec_in(scenario, "stl", scenario.stl, scenario.params)


def _spec_in(scenario: Scenario, field: str, stl: str, params: dict[str, float]) -> Spec:
    try:
        return episode_spec(stl, scenario.dt, params)
    except SpecError as error:
        raise SpecError(f"{scenario.source}: {field}: {error}") from None


class Episodes:
    """`step` and `reset` give observations [B, D]. `outcome` [rows, B] holds the tracker's results for them."""

    def __init__(
        self,
        size: int,
        scenario: str | os.PathLike[str] | Scenario | None,
        /,
        *,
        stl: SpecSource | None = None,
        reward: str = "shaped",
        stop_on_violation: bool = False,
        discrete: bool = False,
        record: bool = False,
        threads: int | None = None,
        **overrides: Any,
    ) -> None:
        check_flags(stop_on_violation=stop_on_violation, discrete=discrete, record=record)
        if not isinstance(reward, str):
            raise InputError(f"reward must be a name such as 'shaped', not {reward!r}")
        self.scenario, self.stl = _load_task(scenario, stl, overrides)
        if is_whole(size) and int(size) * self.scenario.steps > MAX_SAMPLES:
            asked = f"{size:,} envs of {self.scenario.steps:,} steps"
            raise InputError(f"{asked} would not fit in memory: their product may be {MAX_SAMPLES:,} at most")
        self.simulator = simulator = Simulator(self.scenario, size)
        self.size, self.discrete, self.started = simulator.num_envs, discrete, False
        self.stream = Stream(simulator) if self.scenario.shifts else None
        self.tracker = tracker = Tracker(
            self.stl.program(simulator.signal_rows),
            self.size,
            self.scenario.steps,
            dt=self.scenario.dt,
            reward=reward,
            stop_on_violation=stop_on_violation,
            reach=math.hypot(self.scenario.arena.width, self.scenario.arena.height),
        )
        tracker.warn_if_incomplete()
        sensed = simulator.slices["clock"].stop
        self.slices = simulator.slices | {"obligations": slice(sensed, sensed + len(tracker.feature_names))}
        self.shape = (self.size, self.slices["obligations"].stop)
        self.costs = tracker.costs  # rows of `outcome`, like the next
        self.verdicts = slice(tracker.costs.stop, tracker.costs.stop + len(self.stl.names))
        self.outcome = np.zeros((self.verdicts.stop, self.size))
        self.actions = np.zeros((self.size, 2), np.float32)
        self._traces = np.zeros((self.size * record, self.scenario.steps + 1, len(simulator.signal_rows)), np.float32)
        self._shares = count_shares(threads, len(simulator.state))
        self._crew = Crew(self._shares)
        guide, scratches = self._make_guide()
        own = (simulator.settings, simulator.state, guide, tracker.plan, tracker.state, tracker.history)
        self._arguments = (*own, tracker.control, self._traces, self.actions, scratches, self.outcome)

    def _make_guide(self) -> tuple[np.ndarray, np.ndarray]:
        """The kernel's guide, and a scratch for each share: the tracker's own, its results, the observation's rows."""
        tracker, rows = self.tracker, self.simulator.signal_rows
        results_at = -(-len(tracker.new_scratch()) // 8) * 8  # whole cache lines
        features_at = results_at + -(-tracker.rows * tracker.width // 8) * 8
        header = [tracker.width, self.discrete, self.slices["obligations"].start, tracker.obligations.start]
        header += [tracker.verdicts.start, tracker.rows, results_at, features_at, len(tracker.program.signals)]
        guide = np.array([*header, *(rows[name] for name in tracker.program.signals), *rows.values()], np.int64)
        return guide, aligned_zeros(self._shares, 2 * features_at + self.shape[1] * LANES).view(np.float64)

    def observation_space(self) -> spaces.Box:
        low, high = (np.full(self.shape[1], sign * OBSERVATION_BOUND, np.float32) for sign in (-1, 1))
        low[self.slices["clock"].start :], high[self.slices["clock"].start :] = 0, 1
        return spaces.Box(low, high)

    def action_space(self) -> spaces.Space:
        return spaces.Discrete(len(MANOEUVRES)) if self.discrete else spaces.Box(-1, 1, (2,), np.float32)

    def set_actions(self, actions: Any, batch: tuple[int, ...]) -> None:
        """Check the actions of the next step, whose leading shape is `batch`."""
        if not self.discrete:
            self.actions[:] = read_actions(actions, (*batch, 2))
            return
        values = as_array(actions)
        if (
            values.dtype.kind not in "iu"
            or values.shape != batch
            or values.min() < 0
            or values.max() >= len(MANOEUVRES)
        ):
            wanted = f"an array of {batch[0]} whole numbers" if batch else "a whole number"
            choices = ", ".join(f"{number} {name}" for number, name in enumerate(MANOEUVRES))
            raise InputError(f"the action must be {wanted} ({choices}), not {actions!r:.80}")
        self.actions[:, 0] = values

    def step(self, restarting: np.ndarray | None = None) -> np.ndarray:
        """Step under `actions`. The lanes that are `restarting` [B] begin their next episode instead."""
        observations = np.empty(self.shape, np.float32)
        if self.stream is not None:
            self.stream.advance(restarting)
        if restarting is None:
            self._run(observations, is_step=True)
            return observations
        control = self.tracker.control[: self.size]
        control[restarting] = RESTART
        self._run(observations, is_step=True)
        control[:] = STEP
        return observations

    def reset(
        self,
        seed: Seed,
        chosen: np.ndarray | None = None,
        observations: np.ndarray | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> np.ndarray:
        """Begin the next episode in all lanes, or in those `chosen` [B], whose rows of `observations` are replaced."""
        place = read_stream_options(options, self.scenario, self.size) if options else {}
        seeded = self.simulator.seed(seed, chosen)
        if self.stream is not None:
            self.stream.begin(np.ones(self.size, bool) if chosen is None else chosen, seeded, place)
        control = self.tracker.control[: self.size]
        control[:] = RESTART if chosen is None else np.where(chosen, RESTART, HOLD)
        observations = np.empty(self.shape, np.float32) if observations is None else observations
        self._run(observations, is_step=False)
        control[:], self.started = STEP, True
        return observations

    def recorded(self, index: int) -> dict[str, np.ndarray]:
        """Each true signal [T] of one lane's episode so far, as a float32 view that the next episode overwrites."""
        if not self.started:
            raise ResetNeeded("there are no signals yet: call reset() first")
        if not len(self._traces):
            raise InputError("this env keeps no signals: make it with record=True")
        steps = self.simulator.steps_taken(index)
        return dict(zip(self.simulator.signal_rows, self._traces[index, : steps + 1].T, strict=True))

    def _run(self, observations: np.ndarray, is_step: bool) -> None:
        if self._shares == 1:
            problem = run_blocks(*self._arguments, observations, 0)
        else:
            problem = self._crew.run((*self._arguments, observations), is_step)
        if problem != FINE:
            self.started = False  # the worlds have moved on, and the tracker has not
            raise self.tracker.nan_error(problem) if problem >= 0 else self.simulator.no_room(NO_ROOM - problem)


class EpisodesFace:
    """What every environment class shows of its episodes."""

    episodes: Episodes

    @property
    def scenario(self) -> Scenario:
        return self.episodes.scenario

    @property
    def stl(self) -> Spec:
        return self.episodes.stl

    @property
    def simulator(self) -> Simulator:
        return self.episodes.simulator

    @property
    def slices(self) -> dict[str, slice]:
        """Where each part of an observation lies."""
        return self.episodes.slices

    @property
    def obligation_names(self) -> tuple[str, ...]:
        """What each number of the obligation state is."""
        return self.episodes.tracker.feature_names

    @property
    def tasks(self) -> tuple[int, ...]:
        """The tasks among which to share out episodes: none without shifts, and just one if `task=` pins it."""
        shifts, task = self.scenario.shifts, self.scenario.task
        return tuple(range(len(shifts.tasks) if shifts else 0)) if task is None else (task,)

    @property
    def schedule(self) -> Schedule | None:
        return self.episodes.stream.schedule if self.episodes.stream else None

    def signals(self, index: int = 0) -> dict[str, np.ndarray]:
        """The true signals [T] of the episode so far, with the true modes and which movers were seen."""
        # In the float64 in which the spec was scored.
        return {name: values.astype(float) for name, values in self.episodes.recorded(index).items()}

    def set_vehicle(self, **values: Any) -> None:
        """Change the dynamics from now on, and tell no one. With no values, restore the scenario's vehicle."""
        if self.episodes.stream is not None:
            raise InputError("set_vehicle: this env's shifts set its vehicle: make it with shifts=None")
        self.episodes.simulator.set_vehicle(**values)
