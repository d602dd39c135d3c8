"""Scoring an agent on layouts that training never draws."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import gymnasium as gym
import numpy as np

from stlgym.envs.vector import STLVectorEnv
from stlgym.errors import InputError

FIRST_SEED = 10**12  # agents train on seeds below 2**32
MAX_EPISODES = 10**6
BATCH = 25  # episodes that run side by side


@dataclass(frozen=True)
class Evaluation:
    """One row for each episode. `gym.make(...).reset(seed=seeds[i])` draws episode i's layout and movers again."""

    names: tuple[str, ...]  # the requirements
    seeds: np.ndarray
    successes: np.ndarray
    robustness: np.ndarray
    returns: np.ndarray
    costs: np.ndarray  # [episodes, requirements]

    @property
    def success_rate(self) -> float:
        """The share of episodes that satisfy the whole spec."""
        return float(self.successes.mean())

    @property
    def satisfaction(self) -> dict[str, float]:
        """The share of episodes that satisfy each requirement."""
        return dict(zip(self.names, (self.costs == 0).mean(0).tolist(), strict=True))

    def __repr__(self) -> str:
        parts = ", ".join(f"{name} {share:.1%}" for name, share in self.satisfaction.items())
        return f"<{self.successes.sum()} of {len(self.seeds)} episodes satisfy the spec: {parts}>"


def evaluate(agent: Any, env_id: str, episodes: int = 100, seed: int = 0, **options: Any) -> Evaluation:
    """Run any object with SB3's `predict`. `options` go to the env. Each `seed` gives another set of layouts."""
    for name, value, least in (("episodes", episodes, 1), ("seed", seed, 0)):
        if not isinstance(value, Integral) or not least <= value <= MAX_EPISODES:
            raise InputError(f"{name} must be a whole number from {least} to {MAX_EPISODES:,}, not {value!r}")
    if not isinstance(env_id, str):
        raise InputError(f"evaluate takes an env's id, such as 'stlgym/Crossing-v0', and its keywords; got {env_id!r}")
    if not hasattr(agent, "predict"):
        raise InputError(f"evaluate takes an agent, which is any object with SB3's predict; got {agent!r:.80}")
    # SB3's own set_env is for training, and takes only its own kind of vector env.
    reads_env = hasattr(agent, "set_env") and not hasattr(agent, "get_env")
    own_env, seeds, rows = getattr(agent, "env", None), FIRST_SEED + seed * MAX_EPISODES + np.arange(episodes), []
    try:
        for batch in np.array_split(seeds, -(-episodes // BATCH)):
            envs = gym.make_vec(env_id, len(batch), **options)
            if not isinstance(envs, STLVectorEnv):
                raise InputError(f"evaluate runs stlgym's envs, such as 'stlgym/Crossing-v0', not {env_id!r}")
            if reads_env:
                agent.set_env(envs)
            rows.append(_first_episodes(agent, envs, int(batch[0])))
            names = envs.stl.names
            envs.close()
    finally:
        if reads_env and own_env is not None:
            agent.set_env(own_env)
    return Evaluation(names, seeds, *map(np.concatenate, zip(*rows, strict=True)))


def _first_episodes(agent: Any, envs: gym.vector.VectorEnv, seed: int) -> tuple[np.ndarray, ...]:
    observations, info = envs.reset(seed=seed)
    running, starts, state = np.ones(envs.num_envs, bool), np.ones(envs.num_envs, bool), None
    successes, ended = np.zeros(envs.num_envs, bool), np.zeros(envs.num_envs, bool)
    robustness, returns, costs = np.zeros(envs.num_envs), np.zeros(envs.num_envs), np.zeros_like(info["costs"])
    while running.any():
        actions, state = agent.predict(observations, state=state, episode_start=starts, deterministic=True)
        observations, rewards, terminated, truncated, info = envs.step(actions)
        starts, ended = ended, terminated | truncated  # the env resets on the step after an ending
        returns += rewards * running
        costs += info["costs"] * running[:, None]
        if (last := ended & running).any():
            successes[last], robustness[last] = info["is_success"][last], info["robustness"][last]
        running &= ~ended
    return successes, robustness, returns, costs
