"""What an agent may know of an env under STLWrapper: its spaces, its spec, and where the signals come from."""

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from stlgym.envs.wrapper import STLWrapper
from stlgym.errors import InputError

MAX_OBSERVATION, MAX_ACTIONS = 1024, 128  # numbers in each


def find_wrapper(env: Any) -> STLWrapper | None:
    """The outermost STLWrapper of an env, or of the first env in a SyncVectorEnv or DummyVecEnv."""
    if not isinstance(env, gym.Env):
        envs = getattr(getattr(env, "unwrapped", None), "envs", None)
        env = envs[0] if isinstance(envs, list) else None
    while isinstance(env, gym.Wrapper) and not isinstance(env, STLWrapper):
        env = env.env
    return env if isinstance(env, STLWrapper) else None


def checked_wrapper(env: Any) -> STLWrapper:
    wrapper = find_wrapper(env)
    if wrapper is None:
        raise InputError(f"this agent was made for an env under STLWrapper; got {env!r:.120}")
    for name in ("observation_space", "action_space"):
        if getattr(env, f"single_{name}", getattr(env, name)) != getattr(wrapper, name):
            raise InputError("the agent reads STLWrapper's own spaces: put wrappers that change them under STLWrapper")
    return wrapper


def _leaves(space: spaces.Space) -> Iterator[spaces.Space]:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for part in space.values() if isinstance(space, spaces.Dict) else space:
            yield from _leaves(part)
    else:
        yield space


def observation_bounds(wrapper: STLWrapper) -> np.ndarray:
    """[2, D] of the env's own observation, flattened."""
    inner, outer = wrapper.env.observation_space, wrapper.observation_space
    vector = all(isinstance(leaf, spaces.Box) and len(leaf.shape) <= 2 for leaf in _leaves(inner))
    if not vector or spaces.flatdim(inner) > MAX_OBSERVATION:
        raise InputError(
            f"the world-model agent needs a Box of up to {MAX_OBSERVATION:,} measurements, or a Dict of them, and no "
            f"images or discrete states; this env's observations are {inner!r:.120}"
        )
    assert isinstance(outer, spaces.Box)
    return np.stack([outer.low, outer.high])[:, wrapper.slices["env"]]


class Actions:
    """Plans hold `size` numbers in [-1, 1] for each step. A Discrete space takes one, cut into equal parts."""

    def __init__(self, space: spaces.Space) -> None:
        self.space, self._choices = space, int(space.n) if isinstance(space, spaces.Discrete) else 0
        if isinstance(space, spaces.Discrete):
            self.size, self.bounds = 1, [[int(space.start)], [int(space.start + space.n - 1)]]
        elif isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.is_bounded():
            self.size, self.bounds = space.low.size, [space.low.ravel().tolist(), space.high.ravel().tolist()]
        else:
            raise InputError(
                f"the world-model agent needs Discrete actions or a Box of floats with finite bounds, not {space}: "
                "give the env one with gymnasium.wrappers.TransformAction, under STLWrapper"
            )
        if not 1 <= self.size <= MAX_ACTIONS:
            raise InputError(f"the world-model agent plans 1 to {MAX_ACTIONS} numbers for an action, not {self.size}")

    def usable(self, planned: np.ndarray) -> np.ndarray:
        """Planned numbers, moved to where the env's nearest action is."""
        if not self._choices:
            return planned
        choice = np.minimum(np.floor((planned + 1) * (self._choices / 2)), self._choices - 1)
        return choice * (2 / max(self._choices - 1, 1)) - 1

    def for_env(self, planned: np.ndarray) -> np.ndarray:
        """[B, size] -> [B, *the space's shape]."""
        low, high = np.array(self.bounds, float)
        actions = np.clip(low + (self.usable(planned) + 1) / 2 * (high - low), low, high)
        actions = actions.round() if self._choices else actions
        return actions.astype(self.space.dtype).reshape(len(planned), *self.space.shape or ())


def reported_numbers(wrapper: STLWrapper) -> dict[str, float]:
    """The finite numbers that a signals function gave last, those that the spec does not read included."""
    values = {name: np.asarray(value)[()] for name, value in wrapper.reported.items() if isinstance(name, str)}
    return {name: float(v) for name, v in values.items() if isinstance(v, Real | np.bool_) and np.isfinite(float(v))}


def signal_rows(wrapper: STLWrapper, read_out: Sequence[str]) -> list[int]:
    """Where each of the spec's signals is, in an observation of the env followed by the signals `read_out`."""
    size, source, names = wrapper.slices["env"].stop, wrapper.signal_source, wrapper.program().signals
    if isinstance(source, dict):
        return [source[name] % size for name in names]
    for name in names:
        if name not in read_out:
            raise InputError(
                f"the agent has no read-out for the signal {name!r}: give signals as indices of the observation, or "
                f"train an agent on an env whose function gives {name!r} as a finite number from the first reset"
            )
    return [size + read_out.index(name) for name in names]
