"""What the model-free agents share: an algorithm of Stable-Baselines3 behind the `Learner` protocol."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from operator import attrgetter
from typing import Any, ClassVar, Self

import numpy as np
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor, nn

from stlgym.agents.checkpoint import read_checkpoint, write_checkpoint
from stlgym.agents.learner import Callback, Lesson, TrainingConfig, check_learn, stops
from stlgym.agents.presets import configure
from stlgym.agents.sb3_config import MAX_ENVS, EnvsConfig, NetworkConfig
from stlgym.agents.sb3_envs import Ledger, check_fit, copies, describe, visible_columns
from stlgym.envs.options import as_array
from stlgym.errors import InputError, is_whole
from stlgym.nn.device import pick_device

SEEDS = 2**32 // MAX_ENVS  # each has a block of MAX_ENVS env seeds to itself, below those of evaluation
COMMON_TABLES = {"training": TrainingConfig, "envs": EnvsConfig, "network": NetworkConfig}
MOMENTS = ("mean", "var", "count")


class SB3Agent(ABC):
    """`model` is the SB3 algorithm. `preset` is a TOML file like the catalogue's, and keywords override its tables."""

    name: ClassVar[str]
    tables: ClassVar[dict[str, type]]
    penalties: ClassVar[bool] = True  # whether it learns of violations through the reward

    def __init__(
        self,
        env: Any,
        seed: int = 0,
        device: str | torch.device = "auto",
        preset: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        self.env, self._task = env, describe(env)
        if not is_whole(seed) or not 0 <= seed < SEEDS:
            raise InputError(f"seed must be a whole number from 0 to {SEEDS - 1}, not {seed!r}")
        # Networks this small spend their time on launching operations, which costs more on a GPU.
        self.device = pick_device("cpu" if device == "auto" else device)
        self.configs = configure(self.name, COMMON_TABLES | self.tables, preset, settings)
        self.seed, self._columns = int(seed), visible_columns(env, self.configs["network"])
        self._starts = 0  # how often training has begun in fresh episodes
        self._noise = np.random.default_rng(self.seed)  # of `predict`
        self._envs = self._copy_env()
        with self._own_randomness(0):
            self.model = self._make_model()
        self.model.set_logger(Logger(None, []))  # the default one makes a folder

    @abstractmethod
    def _make_model(self) -> Any: ...

    @abstractmethod
    def _step(self) -> bool:
        """Step every env once, train if that is due, and say whether nothing is left to learn from."""

    @abstractmethod
    def _cut_episodes(self) -> None:
        """Those under way will not go on."""

    @property
    def steps(self) -> int:
        return self.model.num_timesteps

    def _copy_env(self) -> VecNormalize:
        config, gamma = self.configs["envs"], self.configs[next(iter(self.tables))].gamma
        envs = copies(self.env, config.count, config.stop_on_violation, self.penalties)
        self._ledger, self._source = Ledger(envs, self._columns), self.env
        return VecNormalize(self._ledger, norm_reward=config.scale_rewards, gamma=gamma)

    def _shared_keywords(self, **policy: Any) -> dict[str, Any]:
        network = self.configs["network"]
        policy |= {"net_arch": [network.width] * network.depth, "activation_fn": nn.ReLU}
        adam = {"eps": 1e-5, "weight_decay": network.weight_decay, "fused": True}
        policy |= {"optimizer_class": torch.optim.AdamW, "optimizer_kwargs": adam}
        given = {"policy": "MlpPolicy", "env": self._envs, "learning_rate": self._learning_rate}
        return given | {"policy_kwargs": policy, "device": self.device}

    def _learning_rate(self, _: float) -> float:
        """It falls over `training.steps`, however they are split among calls of `learn`."""
        network, steps = self.configs["network"], self.steps if hasattr(self, "model") else 0
        done = min(steps / max(self.configs["training"].steps, 1), 1.0)
        return network.learning_rate * (1 - done * (1 - network.final_rate))

    @contextmanager
    def _own_randomness(self, *key: int) -> Iterator[None]:
        """SB3 draws from the global generators. Seed them for this moment alone, and hand them back as they were."""
        seeds = np.random.SeedSequence([self.seed, *key]).generate_state(2).tolist()
        gpus = [self.device.index or torch.cuda.current_device()] if self.device.type == "cuda" else []
        numpy_state, threads = np.random.mtrand.get_bit_generator(), torch.get_num_threads()
        with torch.random.fork_rng(gpus), torch.enable_grad():
            np.random.mtrand.set_bit_generator(np.random.PCG64(seeds[0]))
            for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
                generator.manual_seed(seeds[1])
            torch.set_num_threads(1)  # sums would depend on the number, and such small products gain nothing from more
            try:
                yield
            finally:
                np.random.mtrand.set_bit_generator(numpy_state)
                torch.set_num_threads(threads)

    def set_env(self, env: Any) -> None:
        """Take up an env with the same spec, observations and actions. Any other is refused."""
        check_fit(self._task, describe(env), f"the {self.name} agent")
        self.env = env

    def learn(self, total_timesteps: int, callback: Callback | None = None) -> Self:
        """Learn for this many more steps, rounded up to a multiple of `envs.count`, or until `callback` says False."""
        check_learn(total_timesteps, callback)
        goal = self.steps + total_timesteps
        while self.steps < goal:
            if self._source is not self.env or self.model._last_obs is None:
                self._start()
            with self._own_randomness(1, self.steps):
                settled = self._step()
            if stops(callback, Lesson(self.steps, self._ledger.cost, self._ledger.ended(self.steps), settled)):
                break
        return self

    def _start(self) -> None:
        """Begin fresh episodes, on env seeds that the last starts did not use."""
        model, old = self.model, self._envs
        if self._source is not self.env:
            self._envs = self._copy_env()
            self._envs.obs_rms, self._envs.ret_rms = old.obs_rms, old.ret_rms
            model.set_env(self._envs)
        self._cut_episodes()
        first = self.seed * MAX_ENVS + self._starts % (MAX_ENVS // model.n_envs) * model.n_envs
        self._envs.seed(first)
        if getattr(self.env.unwrapped, "tasks", ()):  # a seeded reset would rewind the shifts
            self._ledger.unwrapped.set_options({"elapsed": self.steps // model.n_envs})
        model.action_space.seed(first)
        model._last_obs, model._last_episode_starts = self._envs.reset(), np.ones(model.n_envs, bool)
        model._last_original_obs = self._envs.get_original_obs()
        self._starts += 1

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, Any]:
        """As in SB3, for one observation [D] or a batch [B, D]. It never trains, and it keeps no state."""
        size, values = sum(self._task["observations"].values()), as_array(observation)
        if values.dtype.kind not in "iuf" or values.ndim not in (1, 2) or values.shape[-1] != size:
            found = f"{observation!r:.60}" if values.dtype == object else f"{values.dtype} of shape {values.shape}"
            raise InputError(f"an observation must be numbers of shape ({size},) or (batch, {size}), not {found}")
        if np.isnan(values).any():
            raise InputError(f"observation{np.argwhere(np.isnan(values))[0].tolist()} is NaN")
        seen = self._envs.normalize_obs(values[..., self._columns])
        with self._own_randomness(2, 0 if deterministic else int(self._noise.integers(2**32))):
            return self.model.predict(seen, deterministic=deterministic)[0], None

    def _parts(self) -> dict[str, Any]:
        """The model's networks and optimisers."""
        return {name: attrgetter(name)(self.model) for name in self.model._get_torch_save_params()[0]}

    def _tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, part in self._parts().items():
            state = part.state_dict()
            if isinstance(part, torch.optim.Optimizer):
                state = {f"{k}/{key}": value for k, moments in state["state"].items() for key, value in moments.items()}
            tensors |= {f"{name}/{key}": value for key, value in state.items()}
        for name in ("obs_rms", "ret_rms"):
            scales = getattr(self._envs, name)
            tensors |= {f"{name}/{key}": torch.tensor(np.asarray(getattr(scales, key))) for key in MOMENTS}
        return tensors

    def _restore(self, tensors: dict[str, Tensor]) -> None:
        for name, part in self._parts().items():
            state: dict[str, Any] = below(name, tensors)
            if isinstance(part, torch.optim.Optimizer):
                numbers = {key.partition("/")[0] for key in state}
                state = part.state_dict() | {"state": {int(number): below(number, state) for number in numbers}}
            part.load_state_dict(state)
        for name in ("obs_rms", "ret_rms"):
            for key in MOMENTS:
                setattr(getattr(self._envs, name), key, tensors[f"{name}/{key}"].numpy().copy())

    def _description(self) -> dict[str, Any]:
        settings = {table: asdict(config) for table, config in self.configs.items()}
        description = {"agent": self.name, "seed": self.seed, "steps": self.steps, "settings": settings}
        return description | {"task": self._task, "starts": self._starts}

    @classmethod
    def _rebuild(cls, tensors: dict[str, Tensor], description: dict[str, Any], env: Any, device: Any) -> Self:
        agent = cls(env, description["seed"], device, **description["settings"])
        agent._restore(tensors)
        agent.model.num_timesteps, agent._starts = int(description["steps"]), int(description["starts"])
        return agent

    def __reduce__(self) -> tuple[Any, ...]:
        """SB3's objects cannot be copied or pickled, so a copy holds what a checkpoint would."""
        return self._rebuild, (deepcopy(self._tensors()), self._description(), self.env, self.device)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings and all that was learned, in one step. The episodes under way are left out."""
        write_checkpoint(path, self._tensors(), self._description())

    @classmethod
    def load(cls, path: str | os.PathLike[str], env: Any, device: str | torch.device = "auto") -> Self:
        tensors, description = read_checkpoint(path)
        if (found := description.get("agent")) != cls.name:
            raise InputError(f"{os.fspath(path)} holds the agent {found!r}, not {cls.name!r}")
        try:
            check_fit(description["task"], describe(env), os.fspath(path))
            return cls._rebuild(tensors, description, env, device)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{os.fspath(path)} is damaged: {error}") from None


def below(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The tensors named `prefix/...`, by the rest of their names."""
    return {name.partition("/")[2]: value for name, value in tensors.items() if name.startswith(f"{prefix}/")}
