import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.vec_env import DummyVecEnv

from stlgym.agents.lagrangian import Multiplier, PPOLagrangian
from stlgym.errors import InputError


class Temptation(gym.Env):
    """An action earns its value. What is above 0 is paid for at the next step, so only a cost critic can see why."""

    observation_space = action_space = gym.spaces.Box(-10, 10, (1,))

    def __init__(self, truncates=False):
        self.truncates = truncates

    def reset(self, *, seed=None, options=None):
        self.owed = None
        return np.float32([-1]), {}

    def step(self, action):
        if self.owed is None:
            self.owed = max(float(action[0]), 0.0)
            return np.float32([self.owed]), float(action[0]), False, False, {"cost": 0.0}
        return np.float32([0.5]), 0.0, not self.truncates, self.truncates, {"cost": self.owed}


@pytest.fixture(autouse=True)
def own_log_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path))


def make(multiplier, env=Temptation, **settings):
    settings = {"n_steps": 8, "batch_size": 128, "n_epochs": 4, "learning_rate": 0.01, "gae_lambda": 0, **settings}
    settings["policy_kwargs"] = {"net_arch": [16]}
    return PPOLagrangian("MlpPolicy", DummyVecEnv([env] * 16), multiplier=multiplier, seed=0, device="cpu", **settings)


def test_the_multiplier_follows_the_clipped_excess_cost():
    multiplier, values = Multiplier(limit=1, kp=0.5, ki=0.25, kd=0.125, most=1.2), []
    for cost in (1.5, 100, 100, 100, 100, 100, 0, 0, 0, 0, 0, 0):
        multiplier.update(cost)
        values.append(multiplier.value)
    assert values == pytest.approx([0.4375, 0.9375, 1.125, 1.2, 1.2, 1.2, 0.45, 0.2, 0, 0, 0, 0])
    assert multiplier.integral == 0


@pytest.mark.parametrize(("limit", "sign"), [(0, -1), (20, 1)])
def test_it_gives_up_reward_only_to_keep_to_its_limit(limit, sign):
    model = make(Multiplier(limit, kp=2, ki=2, most=20)).learn(3000)
    assert sign * model.predict(np.float32([-1]), deterministic=True)[0].item() > 0.1
    assert (model.multiplier.value > 0) == (limit == 0)


def test_costs_go_on_past_a_time_limit():
    for truncates in (False, True):
        model = make(None, lambda truncates=truncates: Temptation(truncates), gamma=0.5, learning_rate=0.0)
        torch.nn.init.zeros_(model.cost_critic[-2].weight), torch.nn.init.constant_(model.cost_critic[-2].bias, 10)
        assert model.learn(1)._costs.rewards[1::2].min() == (5 if truncates else 0)


def test_sb3_saves_and_loads_it(tmp_path):
    model = make(Multiplier(ki=0.5)).learn(256)
    model.save(tmp_path / "model")
    loaded = PPOLagrangian.load(tmp_path / "model", DummyVecEnv([Temptation] * 16), device="cpu")
    assert loaded.multiplier == model.multiplier != Multiplier(ki=0.5)
    assert loaded.cost_critic(torch.ones(1, 1)) == model.cost_critic(torch.ones(1, 1))
    assert loaded.learn(128).multiplier.integral > model.multiplier.integral


def test_an_env_with_no_cost_is_refused():
    with pytest.raises(InputError, match="STLWrapper"):
        make(None, lambda: gym.make("Pendulum-v1")).learn(1)
