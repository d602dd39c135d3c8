"""Baselines that learn and plan nothing, to show that a task is not trivial."""

from typing import Any

import numpy as np
from gymnasium import spaces

from stlgym.agents.following import AgentState, SpecAgent
from stlgym.agents.imagined import Foresight
from stlgym.agents.oracle import true_percept
from stlgym.envs.options import as_array, check_seed
from stlgym.errors import InputError
from stlgym.sim.percept import Percept
from stlgym.stl.tracker import COST, PROGRESS, Tracker

PROBES = 64
HOLD_TIME = 3.0  # seconds for which a speed must break nothing to count as allowed
HEADROOM = 0.9  # of the highest allowed speed


class StillAgent:
    """Does nothing: it takes the action nearest to zero."""

    def __init__(self, env: Any, seed: int = 0) -> None:
        check_seed(seed)
        self.rng = np.random.default_rng(seed)
        self.set_env(env)

    def set_env(self, env: Any) -> None:
        space = getattr(env, "single_action_space", getattr(env, "action_space", None))
        if isinstance(space, spaces.Discrete):
            self._low, self._high = np.array(space.start), np.array(space.start + space.n - 1)
        elif isinstance(space, spaces.Box) and space.is_bounded():
            self._low, self._high = space.low, space.high
        else:
            raise InputError(f"{type(self).__name__} needs an env with Discrete or bounded Box actions, not {space}")
        self.env = env

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, None]:
        if (values := as_array(observation)).dtype == object:
            raise InputError("the observation must be an array of numbers, without the info that reset gives")
        return self._actions((*values.shape[:-1], *self._low.shape)).astype(self._low.dtype)[()], None

    def _actions(self, shape: tuple[int, ...]) -> np.ndarray:
        return np.asarray(np.zeros(shape).clip(self._low, self._high))


class RandomAgent(StillAgent):
    """Draws each action uniformly."""

    def _actions(self, shape: tuple[int, ...]) -> np.ndarray:
        if self._low.dtype.kind == "f":
            return self.rng.uniform(self._low, self._high, shape)
        return self.rng.integers(self._low, self._high, shape, endpoint=True)


class StraightAgent(SpecAgent):
    """Steers straight at the current target, within the speed limits, and avoids nothing.

    It finds both in the spec: the direction that earns most progress, and the top speed that adds no cost.
    """

    def set_env(self, env: Any) -> None:
        super().set_env(env)
        self._foresight = Foresight(self._tracker(1), PROBES, self.sources.of_ego, self.sources.of_movers)

    def _tracker(self, size: int, brief: bool = False) -> Tracker:
        return super()._tracker(size, brief)

    def _perceive(self, percept: Percept, old: AgentState | None, first: np.ndarray) -> tuple[Percept, Any]:
        return true_percept(self.env, percept), None

    def _decide(self, state: AgentState, old: AgentState | None, first: np.ndarray) -> dict[str, Any]:
        ego, vehicle = state.percept.ego, self.scenario.vehicle
        directions = np.exp(2j * np.pi * np.arange(PROBES) / PROBES)
        gains = self._probe(state, 0.05 * directions, 0, 1)[0, PROGRESS]
        pull = (gains == gains.max(1, keepdims=True)) @ directions  # 0 where every way is as good: it has arrived
        direction = np.exp(1j * np.angle(pull)) * (abs(pull) > 1e-6)

        speeds, steps = np.linspace(0, vehicle.top_speed, PROBES), round(HOLD_TIME / self.scenario.dt)
        limit = np.full(len(ego), vehicle.top_speed)
        for ahead in (0, 1):  # here, and a braking distance further on
            costs = self._probe(state, ahead * direction[:, None], speeds, steps)[:, COST].sum(0)
            limit = np.minimum(limit, np.where(costs <= costs[:, :1], speeds, 0).max(1))
        wanted = direction * np.where(limit < vehicle.top_speed, HEADROOM * limit, limit)

        velocity, heading = ego[:, 2] + 1j * ego[:, 3], ego[:, 4] + 1j * ego[:, 5]
        if vehicle.kind == "car":
            throttle = abs(wanted) / vehicle.top_speed + abs(wanted) - (velocity / heading).real
            push = throttle + 2j * np.angle(wanted / heading) * (wanted != 0)
        else:
            push = wanted / vehicle.top_speed + wanted - velocity
            push /= np.maximum(abs(push), 1)
        return {"action": np.stack([push.real, push.imag], axis=1).clip(-1, 1).astype(np.float32)}

    def _probe(self, state: AgentState, offset: Any, speed: Any, steps: int) -> np.ndarray:
        """The tracker's results [steps, rows, B, PROBES] if the ego sat at an offset and a speed, and nothing moved."""
        percept, batch = state.percept, len(state.percept.step)
        states = np.tile(percept.ego[:, None, :, None], (1, steps, 1, PROBES))
        offset = np.broadcast_to(offset, (batch, PROBES))[:, None]
        states[:, :, 0] += offset.real
        states[:, :, 1] += offset.imag
        states[:, :, 2:4] = states[:, :, 4:6] * speed
        world = self.sources.world(percept, np.repeat(percept.movers[:, None, :, :, None], steps, axis=1))
        ego = self.sources.ego(states)
        return np.stack([self._foresight(state.tracker, row, ego[row], world[row]) for row in range(batch)], axis=2)
