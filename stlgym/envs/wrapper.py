"""A spec on any Gymnasium env."""

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from stlgym.envs.options import ONLY_LANE, ResetNeeded, SpecSource, check_flags, episode_spec
from stlgym.errors import InputError, SpecError, is_whole
from stlgym.stl.program import Program
from stlgym.stl.spec import Spec
from stlgym.stl.tracker import COST, ENDED, RESTART, REWARD, STEP, STOP, SUCCESS, Tracker

SignalSource = Mapping[str, int] | Callable[[Any, dict], Mapping[str, float]]
MAX_STEPS = 10_000_000  # an episode of known length is kept in memory


def _flat_space(space: spaces.Space) -> spaces.Box:
    flat = spaces.flatten_space(space) if space.is_np_flattenable else None
    if not isinstance(flat, spaces.Box):
        raise InputError(f"STLWrapper needs observations that flatten to a vector, and {space} does not")
    return flat


def _check_signals(signals: Any, size: int) -> None:
    if callable(signals):
        return
    if not isinstance(signals, Mapping):
        raise InputError(f"signals must be a dict such as {{'x': 0}}, or a function f(obs, info), not {signals!r:.80}")
    for name, index in signals.items():
        if not isinstance(name, str) or not is_whole(index) or not -size <= index < size:
            raise InputError(f"signals[{name!r}] must be an index from 0 to {size - 1}, not {index!r}")


class STLWrapper(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """Adds a spec's costs, and appends the clock and the obligation state to the flattened observation.

    `signals` maps names to indices of that observation, or is a function `f(obs, info)` that gives a dict of numbers.
    `dt` defaults to a Spec's own, then the env's, then 1. `steps` defaults to the env's `max_episode_steps`.
    The env keeps its reward unless `reward` names one of ours, under which every ending sets `terminated`.
    It ends no sooner unless a `stop_on_` option is set.
    `reach` is the gap to a target beyond which nearing it earns no progress.
    """

    def __init__(
        self,
        env: gym.Env,
        stl: SpecSource,
        signals: SignalSource,
        dt: float | None = None,
        *,
        steps: int | None = None,
        params: Mapping[str, float] | None = None,
        reward: str | None = None,
        stop_on_violation: bool = False,
        stop_on_success: bool = False,
        reach: float | None = None,
    ) -> None:
        if not isinstance(env, gym.Env):
            raise InputError(f"STLWrapper wraps one gymnasium.Env, not {type(env).__name__}")
        stops = {"stop_on_violation": stop_on_violation, "stop_on_success": stop_on_success}
        given = {"stl": stl, "signals": signals, "dt": dt, "steps": steps, "params": params, "reward": reward}
        gym.utils.RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **given, **stops, reach=reach)
        gym.Wrapper.__init__(self, env)
        check_flags(**stops)
        if steps is not None and not (is_whole(steps) and steps >= 1):
            raise InputError(f"steps must be a whole number >= 1 or None, not {steps!r}")
        if reach is not None and not (isinstance(reach, Real) and 0 < float(reach) < np.inf):
            raise InputError(f"reach must be a positive number or None, not {reach!r}")
        inner = _flat_space(env.observation_space)
        _check_signals(signals, inner.shape[0])
        if dt is None:
            dt = stl.dt if isinstance(stl, Spec) else getattr(env.unwrapped, "dt", 1.0)
        self.stl = episode_spec(stl, dt, params)
        self.steps = steps or (env.spec.max_episode_steps if env.spec else None)
        if self.steps is not None and self.steps > MAX_STEPS:
            fix = "pass a smaller steps=, or make the env with max_episode_steps=-1 to run with no clock"
            raise InputError(f"an episode may have {MAX_STEPS:,} steps at most, not {self.steps:,}: {fix}")
        self.signal_source = signals if callable(signals) else dict(signals)
        self._reward, self.reach, self._stops = reward, reach, stops
        self.reported: Mapping[str, Any] = {}  # what the signals function gave last
        self.inner_terminated = False  # whether the env itself set `terminated` at the last step
        self._is_flat = isinstance(env.observation_space, spaces.Box) and len(env.observation_space.shape) == 1
        # A function's names are known only at the first reset. They change no logic, and so no size.
        self._bind(None if callable(signals) else tuple(signals))
        self._tracker.warn_if_incomplete()
        self._lay_out(inner)
        self._running, self._step = False, -1

    def _bind(self, names: tuple[str, ...] | None) -> None:
        self._names = names
        self._tracker = Tracker(
            self.stl.program(names),
            1,
            self.steps,
            dt=self.stl.dt,
            reward="shaped" if self._reward is None else str(self._reward),
            stop_on_violation=self._stops["stop_on_violation"],
            reach=self.reach,
        )
        self._trace: list[list[float]] = []

    def _lay_out(self, inner: spaces.Box) -> None:
        clock = inner.shape[0] + (self.steps is not None)
        self.obligation_names = self._tracker.feature_names
        end = clock + len(self.obligation_names)
        self.slices = {"env": slice(0, inner.shape[0]), "clock": slice(inner.shape[0], clock)}
        self.slices["obligations"] = slice(clock, end)
        low, high = np.zeros(end, np.float32), np.ones(end, np.float32)
        with np.errstate(over="ignore"):  # float64's largest number means no bound
            low[self.slices["env"]], high[self.slices["env"]] = inner.low, inner.high
        self.observation_space, self._size = spaces.Box(low, high), end

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._step, self._decided, self._trace, self.inner_terminated = 0, False, [], False
        observation = self._track(observation, info, RESTART)
        return observation, _merged(info, {"cost": 0.0, "costs": np.zeros(len(self.stl.names))})

    def step(self, action: Any) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict]:
        if not self._running:
            raise ResetNeeded(f"call reset() before step(){': the episode has ended' if self._step >= 0 else ''}")
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._step, self.inner_terminated = self._step + 1, terminated
        tracker, inner_ended, on_time = self._tracker, terminated or truncated, self._step == self.steps
        observation = self._track(observation, info, STOP if inner_ended else STEP)
        results = tracker.results[:, 0]
        values = results.tolist()
        paid = self._decided  # a success is paid once, though the env may go on
        if self._reward is not None:
            reward = 0.0 if paid else values[REWARD]
        ours = {"cost": values[COST], "costs": results[tracker.costs].copy()}
        self._decided = values[ENDED] != 0
        if self._decided and not inner_ended:
            terminated = on_time or self._stops["stop_on_success" if values[SUCCESS] else "stop_on_violation"]
        if terminated or truncated:
            self._running, robustness = False, tracker.robustness(ONLY_LANE)
            early = bool(inner_ended) and self.steps is not None and not on_time
            if self._reward is not None:
                # The spec is closed and paid for, so a learner must not look past this step as past a time limit.
                reward, terminated = float(reward) + float(tracker.final_reward(robustness)[0]), True
            ours |= {"is_success": values[SUCCESS] != 0, "robustness": float(robustness[0]), "ended_early": early}
        return observation, reward, terminated, truncated, _merged(info, ours)

    def program(self) -> Program:
        """The spec, compiled for the signals. A function names them at the first reset, so this may have to reset."""
        if self._names is None:
            self.reset()
        return self._tracker.program

    def signals(self) -> dict[str, np.ndarray]:
        """The signals [T] that the spec has read in this episode so far."""
        if self.steps is None:
            raise InputError("an episode of unknown length is not recorded: pass steps= to STLWrapper")
        if not self._trace:
            raise ResetNeeded("there are no signals yet: call reset() first")
        return dict(zip(self._tracker.program.signals, np.array(self._trace, float).T.copy(), strict=True))

    def _track(self, inner: Any, info: dict, control: int) -> np.ndarray:
        """Give the tracker one sample, and build the observation."""
        self._running = False  # until the tracker has caught up with the env
        flat: Any = inner if self._is_flat else spaces.flatten(self.env.observation_space, inner)
        sample = self._read(inner, flat, info)
        tracker, observation = self._tracker, np.empty(self._size, np.float32)
        tracker.signals[:, 0], tracker.control[0] = sample, control
        tracker.update()
        observation[self.slices["env"]] = flat
        observation[self.slices["obligations"]] = tracker.results[tracker.obligations, 0]
        if self.steps is not None:
            observation[len(flat)] = self._step / self.steps
            self._trace.append(sample)
        self._running = True
        return observation

    def _read(self, inner: Any, flat: Any, info: dict) -> list[float]:
        source = self.signal_source
        if isinstance(source, dict):
            return [float(flat[source[name]]) for name in self._tracker.program.signals]
        values = source(inner, info)
        if not isinstance(values, dict | Mapping):
            raise SpecError(f"the signals function must return a dict of numbers, not {values!r:.80}")
        if self._names is None:
            self._bind(tuple(values))
        self.reported, sample = values, []
        for name in self._tracker.program.signals:
            try:
                sample.append(float(values[name]))
            except (KeyError, TypeError, ValueError):
                found = f"is {values[name]!r:.80}" if name in values else "is missing"
                raise SpecError(f"signal {name!r} must be one number, but at step {self._step} it {found}") from None
        return sample


def _merged(inner: dict, ours: dict) -> dict:
    """Where the env has a key of ours, its value moves to `inner_<key>`."""
    if not inner:
        return ours
    return {f"inner_{key}" if key in ours else key: value for key, value in inner.items()} | ours
