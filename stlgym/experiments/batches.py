"""The envs that an evaluation plays side by side, behind one face."""

from collections.abc import Generator
from contextlib import ExitStack, closing
from typing import Any

import gymnasium as gym
import numpy as np

from stlgym.envs.single import STLEnv
from stlgym.errors import InputError
from stlgym.stl.spec import Spec

BATCH = 25
Step = tuple[np.ndarray, np.ndarray, np.ndarray, dict[str, np.ndarray]]  # observations, rewards, ended, info


class Vector:
    def __init__(self, envs: Any) -> None:
        self.env, self.size, self.stl = envs, envs.num_envs, envs.stl

    def reset(self, seed: int, tasks: np.ndarray | None) -> np.ndarray:
        return self.env.reset(seed=seed, options=None if tasks is None else {"task": tasks})[0]

    def step(self, actions: Any) -> Step:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        return observations, rewards, terminated | truncated, info

    def signals(self, row: int) -> dict[str, np.ndarray] | None:
        return self.env.signals(row)


class Singles:
    """Single envs, stepped in turn. Like a vector env's, each resets on the step after its ending."""

    def __init__(self, envs: list[Any]) -> None:
        for env in envs:
            if not isinstance(env, gym.Env) or not env.has_wrapper_attr("stl"):
                raise InputError(f"evaluate needs one env with a spec, stlgym's or under STLWrapper; got {env!r:.80}")
        if len({id(env) for env in envs}) < len(envs):
            raise InputError(
                "the function gave the same env twice: make a new one in each call, or pass the env itself"
            )
        self.envs, self.env, self.size = envs, envs[0], len(envs)
        self.stl: Spec = self.env.get_wrapper_attr("stl")
        self._ended = np.zeros(self.size, bool)

    def reset(self, seed: int, tasks: np.ndarray | None) -> np.ndarray:
        pins = [None] * self.size if tasks is None else [{"task": task} for task in tasks.tolist()]
        return np.array([env.reset(seed=seed + row, options=pins[row])[0] for row, env in enumerate(self.envs)])

    def step(self, actions: Any) -> Step:
        rows = [self._step(*one) for one in zip(self.envs, actions, self._ended, strict=True)]
        observations, rewards, self._ended, costs, successes, robustness = map(np.array, zip(*rows, strict=True))
        return observations, rewards, self._ended, {"costs": costs, "is_success": successes, "robustness": robustness}

    def _step(self, env: Any, action: Any, waiting: bool) -> tuple[Any, ...]:
        if waiting:
            observation, info = env.reset()
            return observation, 0.0, False, info["costs"], False, 0.0
        observation, reward, *_, terminated, truncated, info = env.step(action)
        ended = bool(terminated or truncated)
        if ended and "robustness" not in info:
            raise InputError("a wrapper cut an episode off before its spec was scored: set its length with steps=")
        return observation, float(reward), ended, info["costs"], ended and info["is_success"], info.get("robustness", 0)

    def signals(self, row: int) -> dict[str, np.ndarray] | None:
        try:
            return self.envs[row].get_wrapper_attr("signals")()
        except InputError:  # the env keeps none
            return None


Batch = Vector | Singles


def open_batches(env: Any, episodes: int, options: dict[str, Any]) -> Generator[Batch]:
    """Batches with `episodes` rows in all. Each env that is made here is closed here."""
    sizes = [len(part) for part in np.array_split(range(episodes), -(-episodes // BATCH))]
    if isinstance(env, str):
        for size in sizes:
            with closing(_make_vector(env, size, options)) as envs:
                yield Vector(envs)
    elif options:
        raise InputError(f"the keywords {', '.join(options)} go with an env's id: give them where the env is made")
    elif isinstance(env, gym.Env) or not callable(env):
        for _ in range(episodes):
            yield Singles([env])
    else:
        with ExitStack() as stack:
            first = Singles([env()]).env
            made = [stack.enter_context(first)]
            if isinstance(first.unwrapped, STLEnv):  # an agent may read its env's state, which is one row's
                sizes = [1] * episodes
            made += [stack.enter_context(env()) for _ in range(sizes[0] - 1)]
            for size in sizes:
                yield Singles(made[:size])


def _make_vector(env_id: str, size: int, options: dict[str, Any]) -> Any:
    try:
        entry_point = gym.spec(env_id.removeprefix("stlgym:")).vector_entry_point
    except gym.error.Error as error:
        raise InputError(f"evaluate cannot make {env_id!r}: {error}") from None
    if not str(entry_point).startswith("stlgym."):
        fix = "pass a function that makes it under STLWrapper"
        raise InputError(f"an id must be one of stlgym's envs, such as 'stlgym/Crossing-v0': for {env_id!r}, {fix}")
    options = {**options, "record": True}  # explanations need the signals
    return gym.make_vec(env_id, size, **options)
