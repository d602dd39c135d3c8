"""The world-model agent does the same in a real env as in a stand-in that has no simulator and only replays it."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch

from stlgym import WorldModelAgent


class Recorder(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.tape = []  # what the agent gave, and the observation and ending that it got

    def reset(self, *, seed=None, options=None):
        observation, info = self.env.reset(seed=seed, options=options)
        self.tape.append((seed, observation.copy(), False))
        return observation, info

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.tape.append((action.copy(), observation.copy(), terminated))
        return observation, reward, terminated, truncated, info


class Replay(gym.Env):
    """It has the spaces, the compiled spec and the scenario's description, without the dynamics or their shifts."""

    def __init__(self, env, tape):
        real = env.unwrapped
        self.observation_space, self.action_space, self.tape = env.observation_space, env.action_space, list(tape)
        hidden = dict.fromkeys(["acceleration", "turn_radius", "grip", "gain", "mass", "rotation", "wind"])
        vehicle = real.scenario.vehicle.model_copy(update=hidden)  # its top speed is a unit of the observation
        movers = real.scenario.movers.model_copy(update={"speed": None, "reckless": None})
        secrets = dict.fromkeys(["sensing", "shifts"])
        self.scenario = real.scenario.model_copy(update={"vehicle": vehicle, "movers": movers, **secrets})
        spec = SimpleNamespace(program=real.episodes.tracker.program, reach=real.episodes.tracker.reach)
        self.episodes = SimpleNamespace(tracker=spec, shape=real.episodes.shape)

    def answer(self, given):
        recorded, observation, terminated = self.tape.pop(0)
        np.testing.assert_array_equal(given, recorded)
        return observation, terminated

    def reset(self, *, seed=None, options=None):
        return self.answer(seed)[0], {}

    def step(self, action):
        observation, terminated = self.answer(action)
        scores = {"cost": np.nan, "costs": np.full(2, np.nan), "robustness": np.nan, "is_success": len(self.tape) % 2}
        return observation, np.nan, terminated, False, scores  # which the agent only passes on to its callback


def learn_and_act(env):
    agent = WorldModelAgent(env, seed=3, device="cpu", planner={"plans": 64}).learn(70)
    observation, _ = env.reset(seed=1)
    for _ in range(8):
        observation, *_ = env.step(agent.predict(observation)[0])
    return agent


def test_it_learns_and_acts_alike_with_no_simulator_no_task_label_and_false_scores():
    stl = "always dist(ego, movers) > 0.4 and eventually inside(ego, goal)"
    shifts = {"tasks": [{}, {"rotation": 120}], "every": 50, "when": "within"}
    real = Recorder(gym.make("stlgym/Crossing-v0", steps=30, stl=stl, shifts=shifts))
    seeing = learn_and_act(real)
    replay = Replay(real, real.tape)
    blind = learn_and_act(replay)
    assert not replay.tape and blind.movers.updates > 0 and blind.ego.num_experts > 0
    torch.testing.assert_close(blind.models.state_dict(), seeing.models.state_dict(), rtol=0, atol=0)
