"""PPO under a limit on an episode's cost, as a Stable-Baselines3 algorithm. It knows nothing of STL."""

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import create_mlp
from torch import Tensor, nn

from stlgym.errors import InputError


@dataclass
class Multiplier:
    """lambda = kp e + ki sum(e) + kd max(0, e - previous e), kept from 0 to `most`.

    The error e is the mean cost of an episode less `limit`, clipped to +-1. An untrained policy can pay for each of
    hundreds of steps, and a multiplier that followed it would teach the policy to stand still.
    """

    limit: float = 0.0
    kp: float = 0.0
    ki: float = 0.01
    kd: float = 0.0
    most: float = 1.0
    integral: float = 0.0
    error: float = 0.0
    value: float = 0.0

    def update(self, cost: float) -> None:
        error = min(max(cost - self.limit, -1.0), 1.0)
        self.integral = min(max(self.integral + self.ki * error, 0.0), self.most)
        value = self.kp * error + self.integral + self.kd * max(error - self.error, 0.0)
        self.value, self.error = min(max(value, 0.0), self.most), error


class PPOLagrangian(PPO):
    """PPO on the advantage (A_reward - lambda A_cost) / (1 + lambda). A step's cost is its `info["cost"]`.

    The cost critic has the shape of the value network. After each rollout, `multiplier` moves by the mean cost of the
    last `stats_window_size` episodes.
    """

    def __init__(self, *arguments: Any, multiplier: Multiplier | None = None, **keywords: Any) -> None:
        self.multiplier = multiplier or Multiplier()
        super().__init__(*arguments, **keywords)

    def _setup_model(self) -> None:
        if not isinstance(self.observation_space, spaces.Box):
            raise InputError(f"PPOLagrangian needs Box observations, not {self.observation_space}: flatten them")
        super()._setup_model()
        policy, size = self.policy, get_flattened_obs_dim(self.observation_space)
        widths = policy.net_arch.get("vf", []) if isinstance(policy.net_arch, dict) else policy.net_arch
        layers = create_mlp(size, 1, widths, policy.activation_fn)
        self.cost_critic = nn.Sequential(nn.Flatten(), *layers, nn.Flatten(0)).to(self.device)
        self.cost_optimizer = torch.optim.Adam(self.cost_critic.parameters(), fused=True)
        shared = (self.n_steps, self.observation_space, self.action_space, self.device, self.gae_lambda, self.gamma)
        self._costs = RolloutBuffer(*shared, self.n_envs)  # for its estimate of advantages: its rewards are the costs
        self._running = np.zeros(self.n_envs)  # the cost of each episode under way
        self._totals: deque[float] = deque(maxlen=self._stats_window_size)  # of the last ones that ended

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        super()._update_info_buffer(infos, dones)
        assert dones is not None
        self.note_costs(infos, dones)

    def note_costs(self, infos: list[dict[str, Any]], dones: np.ndarray) -> None:
        """Keep the costs of the step that the rollout buffer takes next."""
        try:
            costs = np.array([info["cost"] for info in infos], float)
        except KeyError:
            raise InputError('PPOLagrangian needs info["cost"] at every step: wrap the env in STLWrapper') from None
        self._running = np.where(self._last_episode_starts, 0.0, self._running) + costs  # type: ignore[arg-type]
        self._totals.extend(self._running[dones].tolist())
        for index in np.flatnonzero(dones):
            if infos[index].get("TimeLimit.truncated"):
                costs[index] += self.gamma * self._cost_values(infos[index]["terminal_observation"][None]).item()
        self._costs.rewards[self.rollout_buffer.pos] = costs

    @torch.no_grad()
    def _cost_values(self, observations: Any) -> Tensor:
        return self.cost_critic(torch.as_tensor(observations, dtype=torch.float32, device=self.device))

    def train(self) -> None:
        rollout, costs = self.rollout_buffer, self._costs
        observations = rollout.observations.reshape(-1, *rollout.observations.shape[2:])  # [T x B, ...]
        costs.values = self._cost_values(observations).cpu().numpy().reshape(costs.rewards.shape)
        costs.episode_starts = rollout.episode_starts
        costs.compute_returns_and_advantage(self._cost_values(self._last_obs), np.asarray(self._last_episode_starts))
        if self._totals:
            self.logger.record("rollout/ep_cost_mean", mean := float(np.mean(self._totals)))
            self.multiplier.update(mean)
        weight = self.multiplier.value
        self.logger.record("train/multiplier", weight)
        rollout.advantages = (rollout.advantages - weight * costs.advantages) / (1 + weight)
        self._fit_costs(costs.to_torch(observations).float(), costs.to_torch(costs.returns.reshape(-1)))
        super().train()

    def _fit_costs(self, observations: Tensor, returns: Tensor) -> None:
        self._update_learning_rate(self.cost_optimizer)
        for _ in range(self.n_epochs):
            for batch in torch.randperm(len(returns)).split(self.batch_size):
                loss = nn.functional.mse_loss(self.cost_critic(observations[batch]), returns[batch])
                self.cost_optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(self.cost_critic.parameters(), self.max_grad_norm)
                self.cost_optimizer.step()

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_costs", "_running", "_totals"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        state_dicts, variables = super()._get_torch_save_params()
        return [*state_dicts, "cost_critic", "cost_optimizer"], variables
