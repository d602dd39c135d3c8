"""The model-free baselines: Stable-Baselines3's PPO and SAC, and PPO-Lagrangian."""

import math
from dataclasses import asdict
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.utils import obs_as_tensor
from torch import Tensor

from stlgym.agents.lagrangian import Multiplier, PPOLagrangian
from stlgym.agents.sb3_base import SB3Agent, below
from stlgym.agents.sb3_config import MultiplierConfig, PPOConfig, SACConfig, check_rollout
from stlgym.errors import InputError

PID_STATE = ("integral", "error", "value")
REPLAY = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


class PPOAgent(SB3Agent):
    """SB3's policy, buffer and update. It fills the buffer itself, so `learn` can stop anywhere and lose nothing."""

    name = "ppo"
    tables: ClassVar[dict[str, type]] = {"ppo": PPOConfig}

    def _make_model(self) -> Any:
        return PPO(**self._keywords())

    def _keywords(self) -> dict[str, Any]:
        check_rollout(self.configs["envs"], self.configs["ppo"])
        own = asdict(self.configs["ppo"])
        own["batch_size"] = min(own["batch_size"], own["n_steps"] * self._envs.num_envs)
        return self._shared_keywords(log_std_init=math.log(own.pop("std"))) | own

    def _cut_episodes(self) -> None:
        self.model.rollout_buffer.reset()

    def _step(self) -> bool:
        model, rollout = self.model, self.model.rollout_buffer
        if rollout.full:
            rollout.reset()
        with torch.no_grad():
            chosen, values, log_probs = model.policy(obs_as_tensor(model._last_obs, self.device))
        actions, space = chosen.cpu().numpy(), model.action_space
        allowed = np.clip(actions, space.low, space.high) if isinstance(space, spaces.Box) else actions
        observations, rewards, dones, infos = self._envs.step(allowed)
        model.num_timesteps += model.n_envs
        self._note(infos, dones)
        for index in np.flatnonzero(dones):
            if infos[index]["TimeLimit.truncated"]:
                rewards[index] += model.gamma * self._values(infos[index]["terminal_observation"][None]).item()
        rollout.add(model._last_obs, actions, rewards, model._last_episode_starts, values, log_probs)
        model._last_obs, model._last_episode_starts = observations, dones
        if rollout.full:
            rollout.compute_returns_and_advantage(self._values(observations), dones)
            model.train()
        return rollout.full

    def _note(self, infos: list[dict[str, Any]], dones: np.ndarray) -> None:
        """Take from a step what the rollout buffer has no place for."""

    @torch.no_grad()
    def _values(self, observations: Any) -> Tensor:
        return self.model.policy.predict_values(obs_as_tensor(observations, self.device))


class LagrangianAgent(PPOAgent):
    """PPO that takes violations as a constraint, and so trains on `reward="progress"` in place of `"shaped"`."""

    name = "ppo-lagrangian"
    tables: ClassVar[dict[str, type]] = {"ppo": PPOConfig, "multiplier": MultiplierConfig}
    penalties = False

    def _make_model(self) -> Any:
        return PPOLagrangian(multiplier=Multiplier(**asdict(self.configs["multiplier"])), **self._keywords())

    def _note(self, infos: list[dict[str, Any]], dones: np.ndarray) -> None:
        self.model.note_costs(infos, dones)

    def _tensors(self) -> dict[str, Tensor]:
        state = {key: torch.tensor(getattr(self.model.multiplier, key), dtype=torch.float64) for key in PID_STATE}
        return super()._tensors() | {f"multiplier/{key}": value for key, value in state.items()}

    def _restore(self, tensors: dict[str, Tensor]) -> None:
        super()._restore(tensors)
        for key in PID_STATE:
            setattr(self.model.multiplier, key, tensors[f"multiplier/{key}"].item())


class SACAgent(SB3Agent):
    """SB3's SAC, with `gradient_steps` updates after each step of all its envs."""

    name = "sac"
    tables: ClassVar[dict[str, type]] = {"sac": SACConfig}

    def _make_model(self) -> Any:
        space = self._envs.action_space
        if not (isinstance(space, spaces.Box) and space.is_bounded()):
            raise InputError(f"sac needs continuous actions with bounds, not {space}: use ppo")
        own = asdict(self.configs["sac"])
        own["ent_coef"] = f"auto_{own['ent_coef']}"
        return SAC(**self._shared_keywords(), **own)

    def _cut_episodes(self) -> None:
        replay = self.model.replay_buffer
        if replay.size():  # a return over several steps must not run on into the next row
            replay.timeouts[replay.pos - 1] += 1 - replay.dones[replay.pos - 1]
            replay.dones[replay.pos - 1] = 1

    def _step(self) -> bool:
        self.model.learn(self.model.n_envs, log_interval=None, reset_num_timesteps=False)
        return True

    def _tensors(self) -> dict[str, Tensor]:
        replay = self.model.replay_buffer
        rows = {f"replay/{key}": torch.from_numpy(getattr(replay, key)[: replay.size()]) for key in REPLAY}
        rest = {"replay/pos": torch.tensor(replay.pos), "log_ent_coef": self.model.log_ent_coef}
        return super()._tensors() | rows | rest

    def _restore(self, tensors: dict[str, Tensor]) -> None:
        super()._restore(tensors)
        self.model.log_ent_coef.data.copy_(tensors["log_ent_coef"])
        replay, rows = self.model.replay_buffer, below("replay", tensors)
        for key in REPLAY:
            getattr(replay, key)[: len(rows[key])] = rows[key].numpy()
        replay.pos, replay.full = int(rows["pos"]), len(rows["rewards"]) == replay.buffer_size
