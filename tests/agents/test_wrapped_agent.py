import copy
import runpy
import shlex
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv

from stlgym import InputError, STLWrapper, WorldModelAgent, evaluate, make_sb3_vec
from stlgym.agents.wrapped_env import Actions
from stlgym.agents.wrapped_model import Frames, ModelConfig, WrappedModel
from stlgym.cli.main import main

QUICK = {
    "planner": {"plans": 64, "horizon": 10, "margin": 0.1},
    "model": {"warmup": 100, "updates": 50, "window": 2, "hidden": 16, "learning_rate": 0.02},
}
REACH = "eventually[0, 15] always (x > 3 and y > 1003)"


class Slider(gym.Env):
    """Two positions that the first two of three actions push. It ends beyond `edge`. Nothing is centred or scaled."""

    def __init__(self, edge=np.inf):
        self.edge, self.observation_space = edge, spaces.Box(-np.inf, np.inf, (3,), np.float64)
        self.action_space = spaces.Box(np.array([[10, -1, 0]], "f"), np.array([[30, 1, 5]], "f"))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.uniform(-1, 1, 2)
        return self._sample()

    def step(self, action):
        assert action in self.action_space
        self.place = self.place + np.array([(action[0, 0] - 20) / 20, action[0, 1] / 2])
        observation, info = self._sample()
        return observation, 0.0, bool(self.place[0] > self.edge), False, info

    def _sample(self):
        return np.array([self.place[0], 1000 + self.place[1], 7]), {"sum": self.place.sum()}


def slider(stl=REACH, signals=None, edge=np.inf, steps=20, **options):
    return STLWrapper(Slider(edge), stl, signals or {"x": 0, "y": -2}, steps=steps, **options)


def learner(env, seed=0, device="cpu"):
    return WorldModelAgent(env, seed, device, **QUICK)


def success(agent, *args, **options):
    return evaluate(agent, partial(slider, *args, **options), 4).success_rate


def positions(agent, env, steps, stateless=False):
    observations, state = [env.reset(seed=5)[0]], None
    for step in range(steps):
        action, state = agent.predict(observations[-1], None if stateless else state, episode_start=step == 0)
        observations.append(env.step(action)[0])
    return np.array(observations)[:, 0]


def same_weights(one, other):
    torch.testing.assert_close(one.models.state_dict(), other.models.state_dict(), rtol=0, atol=0, equal_nan=True)


@pytest.fixture(scope="module")
def trained():
    return learner(slider()).learn(100)


def test_it_learns_a_task_that_it_cannot_do_untrained_and_predict_never_trains(trained):
    before = copy.deepcopy(trained)
    assert success(learner(slider())) == 0
    assert success(trained) == 1
    same_weights(trained, before)


def test_it_takes_up_a_new_spec_with_other_signals_and_another_length(trained):
    stl = "eventually[0, 12] (a < -2.5 and eventually[0, 15] a > 1) and always a > -3.5"
    assert success(trained, stl, {"a": 0}, steps=30) == 1


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_the_unit_of_a_predicate_does_not_matter(trained, unit):
    stl = f"eventually {unit} * x > {unit} * 6 and always {unit} * (y - x) > {unit} * 997"
    assert success(trained, stl, steps=30) == 1


def test_it_uses_the_wrappers_reach(trained):
    agent, ends = copy.deepcopy(trained), []
    for reach in (None, 1):  # with the second, nothing within the horizon earns progress
        agent.set_env(env := slider("eventually x > 30", steps=40, reach=reach))
        ends.append(positions(agent, env, 15)[-1])
    assert ends[0] > 5 and abs(ends[1]) < 3


def test_sb3_evaluates_it(trained):
    envs = DummyVecEnv([partial(slider, reward="sparse")] * 2)
    envs.seed(0)
    agent = copy.deepcopy(trained)
    agent.set_env(envs)
    assert evaluate_policy(agent, envs, 4, warn=False) == (1, 0)


def test_a_batch_of_scenarios_still_gets_the_agent_for_scenarios():
    assert type(WorldModelAgent(make_sb3_vec("stlgym/ReachAvoid-v0", 2))) is WorldModelAgent


def test_learning_repeats_exactly_and_goes_on_from_a_checkpoint(trained, tmp_path):
    trained.save(tmp_path / "agent")
    loaded, lessons = WorldModelAgent.load(tmp_path / "agent", slider(), "cpu"), []
    assert (positions(loaded, slider(), 10) == positions(trained, slider(), 10)).all()
    same_weights(loaded.learn(100), learner(slider()).learn(200, lessons.append))
    assert [episode.step for lesson in lessons for episode in lesson.episodes] == list(range(20, 201, 20))
    assert not torch.equal(learner(slider(), seed=1).learn(20).model.state_dict()["frames"], trained.model.frames[:21])


def test_a_functions_signals_are_learned_from_what_it_reported(tmp_path):
    calls = []

    def signals(observation, info):
        calls.append(info)
        return {"sum": info["sum"], "twice": 2 * observation[0], "label": "text", "all": observation}

    env = slider("eventually always sum > 2", signals)
    learner(env).learn(100).save(tmp_path / "agent")
    assert len(calls) == 1 + 5 + 100  # the resets and the steps, and nothing imagined
    agent = WorldModelAgent.load(tmp_path / "agent", slider(), "cpu")  # the read-out is the checkpoint's
    assert success(agent, "eventually always sum > 2", signals) == 1
    assert success(agent, "eventually always twice < -3", signals) == 1
    with pytest.raises(InputError, match="no read-out for the signal 'other'"):
        agent.set_env(slider("always other > 0", lambda observation, info: {"other": 1.0}))


def test_a_read_out_jumps_where_an_angle_wraps_round():
    def circle(count):
        angles = np.linspace(-np.pi, np.pi, count)
        return angles, np.stack([np.cos(angles), np.sin(angles)], 1)

    config = ModelConfig(warmup=2, every=1, updates=100, batch=64, window=1, hidden=16, learning_rate=0.02, memory=500)
    model = WrappedModel(np.array([[-1.0, -1], [1, 1]]), 1, 1, 0, torch.device("cpu"), config)
    for angle, observation in zip(*circle(200), strict=True):
        model.remember(Frames(observation, angle, 0, 1, 0))
    model.fit()
    angles, observations = circle(5000)
    assert np.abs(np.abs(model.read(observations)[:, 2]) - np.abs(angles)).max() < 0.5


def test_it_avoids_an_ending_that_breaks_the_spec_and_seeks_one_that_meets_it():
    # Out of reach, but it draws the agent to the edge. The second part keeps it near the endings that it has seen.
    far = "eventually[0, 20] x > 50 and always abs(y - 1000) < 1"
    settings = QUICK | {"model": QUICK["model"] | {"warmup": 600, "updates": 100}}
    agent = WorldModelAgent(slider(far, edge=2), 0, "cpu", **settings).learn(600)
    agent.set_env(env := slider(far, edge=2))
    assert 0.5 < positions(agent, env, 15).max() <= 2
    assert success(agent, "eventually x > 2", edge=2) == 1


@pytest.mark.parametrize("stateless", [False, True])
def test_it_follows_obligations_in_an_env_with_no_clock(trained, stateless, monkeypatch):
    stl = "always (eventually[0, 60] x > 4 and eventually[0, 60] x < -4)"  # further apart than the horizon reaches
    agent, env = copy.deepcopy(trained), slider(stl, steps=None)
    agent.set_env(env)
    windows = np.lib.stride_tricks.sliding_window_view(positions(agent, env, 120, stateless), 61)
    assert (windows.max(1) > 4).all() and (windows.min(1) < -4).all()
    with pytest.raises(InputError, match=r"no clock.*episode_start"):
        agent.predict(env.reset()[0])
    monkeypatch.setattr("stlgym.agents.wrapped_agent.ENDLESS", 5)
    with pytest.raises(InputError, match="5 steps at most"):
        agent.learn(6)


def test_it_learns_discrete_actions_and_dict_observations():
    def make():
        moves = np.array([[[10, 0, 0]], [[20, 0, 0]], [[30, 0, 0]]], "f")
        env = gym.wrappers.TransformAction(Slider(), lambda action: moves[action + 1], spaces.Discrete(3, start=-1))
        env = gym.wrappers.TransformObservation(env, lambda o: {"at": o}, spaces.Dict(at=env.observation_space))
        return STLWrapper(env, "eventually always abs(x - 3) < 0.6", {"x": 0}, steps=20)

    assert evaluate(learner(make()).learn(100), make, 4).success_rate == 1


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_each_discrete_action_has_an_equal_share_of_the_plans(count):
    actions, planned = Actions(spaces.Discrete(count, start=2)), np.linspace(-1, 1, 10 * count)[:, None]
    assert actions.for_env(planned).tolist() == np.repeat(2 + np.arange(count), 10).tolist()


def with_spaces(**changes):
    env = Slider()
    vars(env).update(changes)
    return STLWrapper(env, "always x > 0", {"x": 0})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Slider, "under STLWrapper"),
        (partial(with_spaces, observation_space=spaces.Box(0, 255, (8, 8, 3), np.uint8)), "no images"),
        (partial(with_spaces, observation_space=spaces.Box(0, 1, (1025,))), "up to 1,024"),
        (partial(with_spaces, observation_space=spaces.Discrete(4)), "discrete states"),
        (partial(with_spaces, action_space=spaces.MultiDiscrete([2, 2])), "Discrete actions or a Box"),
        (partial(with_spaces, action_space=spaces.Box(0, np.inf, (1,))), "finite bounds"),
        (partial(with_spaces, action_space=spaces.Box(0, 1, (129,))), "1 to 128"),
        (lambda: gym.wrappers.RescaleAction(slider(), -1, 1), "wrappers that change them under STLWrapper"),
    ],
)
def test_what_it_cannot_model_is_refused(make, message):
    with pytest.raises(InputError, match=message):
        WorldModelAgent(make())


def test_an_agent_or_checkpoint_for_another_env_is_refused(trained, tmp_path):
    scenario, pendulum = gym.make("stlgym/ReachAvoid-v0"), STLWrapper(gym.make("Pendulum-v1"), "always x > 0", {"x": 0})
    trained.save(tmp_path / "wrapped")
    WorldModelAgent(scenario).save(tmp_path / "scenario")
    for env, message in (
        (pendulum, "observation bounds"),
        (slider("always x > 0", dt=0.5), "dt = 1"),
        (scenario, "STLWrapper"),
    ):
        with pytest.raises(InputError, match=message):
            trained.set_env(env)
        with pytest.raises(InputError, match=message):
            WorldModelAgent.load(tmp_path / "wrapped", env)
    with pytest.raises(InputError, match="another kind of env"):
        WorldModelAgent.load(tmp_path / "scenario", pendulum)
    with pytest.raises(InputError, match="make a new agent"):
        WorldModelAgent(scenario).set_env(pendulum)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_learns_on_a_gpu_and_loads_on_the_cpu(tmp_path):
    agent = learner(slider(), device="cuda").learn(100)
    agent.save(tmp_path / "agent")
    assert success(agent) == success(WorldModelAgent.load(tmp_path / "agent", slider(), "cpu")) == 1


def test_the_command_line_trains_it_and_gives_it_a_new_spec(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    task = "Pendulum-v1 --signal w=2 --stl 'always w > 9' --set steps=5 --steps 12"
    assert (
        main(shlex.split(f"train world-model {task} --setting model.warmup=10 --setting model.updates=1 --out run"))
        == 0
    )
    assert main(shlex.split("eval run --episodes 2 --stl 'always w < 9'")) == 0
    assert capsys.readouterr().out.split("whole spec")[1].split()[0] == "100%"


def test_the_example_runs(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "pendulum.py"))
    example["main"](example["Options"](steps=20, episodes=1))
    assert capsys.readouterr().out.count("of 1 episodes satisfy") == 2
