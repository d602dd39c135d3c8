import copy
import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from stable_baselines3.common.evaluation import evaluate_policy

import stlgym
from stlgym import InputError, WorldModelAgent
from stlgym.experiments.episodes import play_episode

REACH, CROSSING = "stlgym/ReachAvoid-v0", "stlgym/Crossing-v0"
SHORT = {"steps": 30, "stl": "always dist(ego, movers) > 0.4"}


@pytest.fixture(scope="module")
def trained():
    return WorldModelAgent(gym.make(REACH), device="cpu").learn(200)


def actions_of(agent, env, steps=8):
    moments = play_episode(env, agent, seed=11)
    return np.array([next(moments).state.action for _ in range(steps)])


def weights(agent):
    return {name: tensor.clone() for name, tensor in agent.models.state_dict().items()}


def test_it_learns_a_task_that_it_cannot_do_untrained(trained):
    assert stlgym.evaluate(WorldModelAgent(gym.make(REACH), device="cpu"), REACH, 3).success_rate == 0
    own_env, before = trained.env, weights(trained)
    assert stlgym.evaluate(trained, REACH, 3).success_rate == 1
    assert trained.env is own_env
    torch.testing.assert_close(weights(trained), before, rtol=0, atol=0)  # predict never trains


def test_it_takes_up_a_new_spec_with_no_retraining(trained):
    stl = "eventually[0,8] always[0,1] (ego.x > 3 and ego.y > 3) and always speed < 1.8"
    assert stlgym.evaluate(trained, REACH, 3, stl=stl, steps=100).success_rate == 1


def test_sb3_evaluates_it(trained):
    returns, lengths = evaluate_policy(trained, stlgym.make_sb3_vec(REACH, 2, seed=0), 2, return_episode_rewards=True)
    assert min(returns) > 2 and lengths == [200, 200]


def test_it_founds_an_expert_for_a_changed_vehicle_and_returns_to_the_old_one():
    env = gym.make(REACH)
    agent, used = WorldModelAgent(env, device="cpu"), []
    for vehicle in ({}, {"rotation": 120}, {}):
        env.unwrapped.set_vehicle(**vehicle)
        lessons = []
        agent.learn(200, lessons.append)
        used.append({int(lesson.state.expert[0]) for lesson in lessons[40:]})
    assert used == [{0}, {1}, {0}]


def test_learning_repeats_from_its_seed_and_reads_only_observations(monkeypatch):
    first = WorldModelAgent(gym.make(CROSSING, **SHORT), seed=3, device="cpu").learn(45)
    env = gym.make(CROSSING, **SHORT)
    for secret in ("simulator", "signals", "verdicts"):
        monkeypatch.setattr(type(env.unwrapped), secret, property(lambda _: pytest.fail("read the env's state")))
    blind = gym.wrappers.TransformReward(env, lambda _: np.nan)
    second = WorldModelAgent(blind, seed=3, device="cpu").learn(20).learn(25)
    assert second.movers.updates > 0
    torch.testing.assert_close(weights(second), weights(first), rtol=0, atol=0)


def test_learning_goes_on_after_someone_else_used_the_env():
    env = gym.make(CROSSING, **SHORT)
    agent = WorldModelAgent(env, device="cpu").learn(5)
    list(play_episode(env, agent))
    assert agent.learn(5).steps == 10
    assert agent.learn(50, lambda lesson: lesson.step < 12).steps == 12


def test_a_callback_may_stop_with_a_numpy_bool_or_change_the_env():
    agent, other = WorldModelAgent(stlgym.SixValueStep(gym.make(REACH)), device="cpu"), gym.make(CROSSING)
    assert agent.learn(9, lambda lesson: np.int64(lesson.step) < 2).steps == 2
    agent.learn(4, lambda _: agent.set_env(other))
    assert len(other.unwrapped.signals()["speed"]) == 1 + 3
    with pytest.raises(InputError, match="callback must be"):
        agent.learn(1, [print])


def test_neither_an_evaluation_nor_a_copy_disturbs_learning():
    first = WorldModelAgent(gym.make(CROSSING, **SHORT), device="cpu", planner={"plans": 64}).learn(22)
    second = copy.deepcopy(first)
    first.learn(10)
    second.learn(10, lambda lesson: lesson.step != 25 or stlgym.evaluate(second, REACH, 2, stl="G speed < 1", steps=3))
    assert second.movers.updates > 0
    torch.testing.assert_close(weights(second), weights(first), rtol=0, atol=0)


def test_the_movers_are_studied_within_a_long_episode(monkeypatch):
    monkeypatch.setattr("stlgym.agents.world_model.MAX_SIGHTINGS", 10)
    assert WorldModelAgent(gym.make(CROSSING), device="cpu").learn(11).movers.updates == 1


def test_every_tensor_is_made_on_the_agents_device(monkeypatch):
    """One that is not lands on the default device, here "meta", and fails as it would beside a GPU's."""
    monkeypatch.setattr("stlgym.stl.tensors.uses_numba", lambda device: False)
    env = gym.make(CROSSING, steps=50, stl="eventually inside(ego, goal)")
    agent = WorldModelAgent(env, device="cpu", planner={"plans": 64, "horizon": 8, "futures": 2}).learn(52)
    with torch.device("meta"):
        agent.learn(10)
        env.unwrapped.set_vehicle(rotation=120)
        agent.learn(40)
        stlgym.evaluate(agent, CROSSING, 2, steps=3, stl=SHORT["stl"])
    assert agent.ego.num_experts == 2 and agent.movers.updates == 10


def test_a_checkpoint_restores_the_same_actions(tmp_path):
    env = gym.make(CROSSING, **SHORT)
    agent = WorldModelAgent(env, seed=2, device="cpu", planner={"plans": 64}).learn(40)
    agent.save(tmp_path / "agent.safetensors")
    loaded = WorldModelAgent.load(tmp_path / "agent.safetensors", env, "cpu")
    assert (loaded.steps, loaded.planner.plans) == (40, 64)
    np.testing.assert_array_equal(actions_of(loaded, env), actions_of(agent, env))
    assert loaded.learn(3).steps == 43


def test_a_bad_checkpoint_is_refused(tmp_path, trained):
    path = tmp_path / "agent.safetensors"
    with pytest.raises(InputError, match="no checkpoint file"):
        WorldModelAgent.load(path, gym.make(REACH))
    trained.save(path)
    with pytest.raises(InputError, match=r"vehicle = 'point'.*'car'"):
        WorldModelAgent.load(path, gym.make("stlgym/IceRun-v0"))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="damaged"):
        WorldModelAgent.load(path, gym.make(REACH))
    save_file({"any": torch.zeros(1)}, path, {"stlgym": json.dumps({"format": 99})})
    with pytest.raises(InputError, match="format 99"):
        WorldModelAgent.load(path, gym.make(REACH))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "no GPU"),
        ({"seed": -1}, "seed must be"),
        ({"ego": {"hiden": 4}}, "did you mean 'hidden'"),
        ({"ego": {"experts": 0}}, "keywords: the ego model's experts must be"),
        ({"movers": {"batch": 0}}, "batch must be"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        WorldModelAgent(gym.make(REACH), **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_auto_takes_the_gpu_and_its_checkpoint_opens_on_the_cpu(tmp_path):
    env = gym.make(CROSSING)
    agent = WorldModelAgent(env).learn(250)
    assert all(tensor.is_cuda for tensor in agent.models.state_dict().values())
    agent.save(tmp_path / "agent.safetensors")
    on_cpu = WorldModelAgent.load(tmp_path / "agent.safetensors", env, "cpu")
    assert stlgym.evaluate(on_cpu, CROSSING, 4).satisfaction["arrive"] == 1
