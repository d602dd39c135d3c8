"""A batch of episodes as a Stable-Baselines3 VecEnv."""

import inspect
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import VecEnv, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from stlgym.envs.episodes import EpisodesFace
from stlgym.envs.options import check_reset_options, check_seed
from stlgym.envs.registration import CUSTOM_ID, catalogue
from stlgym.envs.stream import STREAM_OPTIONS
from stlgym.envs.vector import STLVectorEnv
from stlgym.errors import InputError, suggest


def make_sb3_vec(env_id: str, n_envs: int = 1, seed: int | None = None, **keywords: Any) -> VecEnv:
    """`n_envs` of an stlgym id, with `gym.make`'s keywords. It reports episodes to SB3's logger, as Monitor does."""
    known = [*catalogue(), CUSTOM_ID]
    if str(env_id).removeprefix("stlgym:") not in known:
        fix = suggest(str(env_id), known) or f": choose from {', '.join(known)}"
        raise InputError(f"{env_id!r} is not an stlgym id{fix}")
    for keyword in sorted(keywords.keys() & {"num_envs", "autoreset_mode", "vectorization_mode", "vector_kwargs"}):
        raise InputError(f"make_sb3_vec has no keyword {keyword!r}: it takes n_envs, and resets within the last step")
    check_seed(seed)
    envs = gym.make_vec(env_id, n_envs, autoreset_mode=AutoresetMode.SAME_STEP, **keywords)
    assert isinstance(envs, STLVectorEnv)
    venv = STLVecEnv(envs)
    if seed is not None:
        venv.seed(seed)
    return CopyableMonitor(venv)


class CopyableMonitor(VecMonitor):
    """SB3's wrappers keep a table of their class's members, which can be neither pickled nor deep-copied."""

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "class_attributes": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, class_attributes=dict(inspect.getmembers(type(self))))


class STLVecEnv(EpisodesFace, VecEnv):
    """All envs are one object, so its attributes and methods are those of the whole batch."""

    def __init__(self, envs: STLVectorEnv) -> None:
        self.envs, self.episodes = envs, envs.episodes
        self._actions: np.ndarray | None = None
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> np.ndarray:
        for options in self._options:
            check_reset_options(options, STREAM_OPTIONS)
        names = {name for options in self._options for name in options}  # an option is for all envs or for none
        options = {name: [one.get(name) for one in self._options] for name in names}
        observations, batch = self.envs.reset(seed=self._seeds, options=options)
        self.reset_infos = [self._first_info(batch, index) for index in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, ended, _, batch = self.envs.step(self._actions)
        infos = [
            {"cost": cost, "costs": costs, "TimeLimit.truncated": False}
            for cost, costs in zip(batch["cost"].tolist(), batch["costs"], strict=True)
        ]
        if "task" in batch:  # there, an env that has ended shows its next episode's
            tasks = np.where(ended, batch["final_info"]["task"], batch["task"]) if ended.any() else batch["task"]
            for info, task in zip(infos, tasks.tolist(), strict=True):
                info["task"] = task
        for index in np.flatnonzero(ended).tolist():
            infos[index] |= {key: batch["final_info"][key][index].item() for key in ("is_success", "robustness")}
            infos[index]["terminal_observation"] = batch["final_obs"][index]
            self.reset_infos[index] = self._first_info(batch, index)
        return observations, rewards.astype(np.float32), ended, infos

    def close(self) -> None:
        self.envs.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        name = f"single_{attr_name}" if attr_name in ("observation_space", "action_space") else attr_name
        return [getattr(self.envs, name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._need_all(indices, attr_name)
        setattr(self.envs, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if method_name == "signals":
            return [self.signals(index) for index in self._get_indices(indices)]
        self._need_all(indices, method_name)
        return [getattr(self.envs, method_name)(*args, **kwargs)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    def get_images(self) -> Sequence[np.ndarray | None]:
        return [None] * self.num_envs

    def _first_info(self, batch: dict[str, Any], index: int) -> dict[str, Any]:
        task = {"task": int(batch["task"][index])} if "task" in batch else {}
        return {"cost": 0.0, "costs": np.zeros(len(self.stl.names)), **task}

    def _need_all(self, indices: VecEnvIndices, name: str) -> None:
        if set(self._get_indices(indices)) != set(range(self.num_envs)):
            raise InputError(f"{name} belongs to the whole batch: leave out indices")
