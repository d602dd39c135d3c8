import copy
import pickle
import random
import tempfile
from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3.common.evaluation import evaluate_policy

import stlgym
from stlgym import LagrangianAgent, PPOAgent, SACAgent
from stlgym.agents.checkpoint import read_checkpoint, write_checkpoint
from stlgym.agents.sb3_base import SEEDS
from stlgym.errors import InputError
from stlgym.experiments.runs import RunConfig
from stlgym.experiments.training import train

ENV = "stlgym/ReachAvoid-v0"
SHORT = {"stl": "param v = 0.3\nalways speed < v and eventually speed > 5", "steps": 5}
AGENTS = pytest.mark.parametrize("kind", [PPOAgent, LagrangianAgent, SACAgent])


def tiny(kind, env=None, seed=0, **settings):
    own = {"sac": {"learning_starts": 8, "buffer_size": 40, "batch_size": 8, "gradient_steps": 1}}
    own = own if kind is SACAgent else {"ppo": {"n_steps": 4, "n_epochs": 1}}
    return kind(env or gym.make(ENV, **SHORT), seed, **{"envs": {"count": 4}, **own, **settings})


def stored(agent, folder):
    agent.save(folder / "look.safetensors")
    return read_checkpoint(folder / "look.safetensors")[0]


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def pendulum(**options):
    return stlgym.STLWrapper(gym.make("Pendulum-v1", max_episode_steps=5), "always abs(w) < 1", {"w": 2}, **options)


@pytest.mark.parametrize(("kind", "steps"), [(PPOAgent, 16_000), (LagrangianAgent, 16_000), (SACAgent, 7_000)])
@pytest.mark.filterwarnings("ignore:You have specified a mini-batch size")
def test_it_learns_a_trivial_task(kind, steps):
    task = {"stl": "eventually[0, 1] ego.vx - ego.vy > 1", "steps": 10}
    agent = kind(gym.make(ENV, **task), envs={"count": 50})
    assert stlgym.evaluate(agent, ENV, 20, **task).success_rate < 0.5
    assert stlgym.evaluate(agent.learn(steps), ENV, 20, **task).success_rate > 0.8


@AGENTS
def test_a_seed_repeats_whatever_else_draws_and_however_learning_is_split(kind, tmp_path):
    def meddle(lesson):
        np.random.seed(lesson.step), torch.manual_seed(lesson.step), random.seed(lesson.step)
        meddled.predict(np.zeros(meddled.env.observation_space.shape), deterministic=False)
        if lesson.step == 20:
            stlgym.evaluate(meddled, ENV, 2, **SHORT)

    meddled = tiny(kind)
    with torch.no_grad():
        meddled.learn(12, meddle).learn(1000, lambda lesson: lesson.step < 28).learn(20, meddle)
    plain = stored(tiny(kind).learn(48), tmp_path)
    assert same(plain, stored(meddled, tmp_path))
    assert not same(plain, stored(tiny(kind, seed=1).learn(48), tmp_path))


@AGENTS
def test_it_leaves_the_global_generators_and_the_temporary_folder_alone(kind, tmp_path, monkeypatch):
    tiny(kind)  # torch makes a folder of its own for its first optimiser
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    draws = []
    for work in (lambda: None, lambda: tiny(kind).learn(16)):
        np.random.seed(1), torch.manual_seed(1), random.seed(1)
        work()
        draws.append((np.random.rand(), torch.rand(1).item(), random.random()))
    assert draws[0] == draws[1]
    assert not list(tmp_path.iterdir())


@AGENTS
def test_lessons_count_every_step_and_every_cost(kind):
    lessons = []
    options = {"stl": "require a: always speed < 0\nrequire b: always speed > -1", "steps": 5}
    agent = tiny(kind, gym.make(ENV, **options), envs={"count": 4, "stop_on_violation": False})
    assert agent.learn(0).learn(29, lessons.append).steps == 32
    assert [lesson.step for lesson in lessons] == list(range(4, 33, 4))
    assert [lesson.cost for lesson in lessons] == [8, 4, 4, 4, 4, 8, 4, 4]  # time 0 is charged on the first step
    assert [lesson.step for lesson in lessons if not lesson.settled] == (
        [] if kind is SACAgent else [4, 8, 12, 20, 24, 28]
    )
    episodes = [episode for lesson in lessons for episode in lesson.episodes]
    assert [(e.step, e.length, e.success, e.costs.tolist()) for e in episodes] == [(20, 5, False, [6, 0])] * 4
    assert [e.reward for e in episodes] == [0 if kind is LagrangianAgent else -0.25] * 4
    assert all(e.robustness < 0 for e in episodes)


@AGENTS
def test_a_checkpoint_holds_all_that_was_learned_and_learning_goes_on(kind, tmp_path):
    agent, path = tiny(kind).learn(48), tmp_path / "agent.safetensors"
    agent.save(path)
    loaded = kind.load(path, gym.make(ENV, **SHORT))
    assert (loaded.steps, loaded.configs) == (48, agent.configs)
    assert same(stored(agent, tmp_path), stored(loaded, tmp_path))
    observation = agent.env.reset(seed=0)[0]
    assert np.array_equal(agent.predict(observation)[0], loaded.predict(observation)[0])
    agent.set_env(gym.make(ENV, **SHORT))  # which begins new episodes, as loading does
    for one in (agent, loaded):
        one.learn(32)
    if kind is not LagrangianAgent:  # whose multiplier waits for an episode to end
        assert same(stored(agent, tmp_path), stored(loaded, tmp_path))
    assert not np.array_equal(loaded.predict(observation)[0], kind.load(path, agent.env).predict(observation)[0])


@AGENTS
@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda agent: pickle.loads(pickle.dumps(agent))])
def test_a_copy_holds_all_that_was_learned_and_shares_none_of_it(kind, clone, tmp_path):
    agent = tiny(kind).learn(16)
    before, twin = stored(agent, tmp_path), clone(agent)
    assert same(before, stored(twin, tmp_path))
    assert twin.learn(16).steps == 32
    assert same(before, stored(agent, tmp_path))


def test_seeds_and_restarts_have_layouts_of_their_own_below_those_of_evaluation(tmp_path, monkeypatch):
    from stlgym.envs.vector import STLVectorEnv

    seeds, reset = [], STLVectorEnv.reset
    monkeypatch.setattr(
        STLVectorEnv, "reset", lambda self, **given: seeds.extend(given["seed"]) or reset(self, **given)
    )
    for seed in (0, 1, SEEDS - 1):
        tiny(PPOAgent, seed=seed).learn(4).save(tmp_path / "agent")
        PPOAgent.load(tmp_path / "agent", gym.make(ENV, **SHORT)).learn(4)
    assert len(set(seeds)) == len(seeds) == 24
    assert max(seeds) < 2**32


def test_the_copies_have_the_envs_options():
    lessons = []
    env = gym.make(ENV, stl="param v = -1\nalways speed > v", params={"v": 9}, reward="sparse", stop_on_violation=True)
    tiny(LagrangianAgent, env, envs={"count": 4, "stop_on_violation": False}).learn(4, lessons.append)
    assert [(episode.length, episode.reward) for episode in lessons[0].episodes] == [(1, 0)] * 4
    agent = tiny(PPOAgent, gym.make(ENV, discrete=True)).learn(16)
    assert agent.predict(agent.env.reset(seed=0)[0])[0] in agent.env.action_space


def test_a_run_trains_under_the_presets_endings_and_reward(tmp_path):
    settings = {"envs": {"count": 4}, "ppo": {"n_steps": 2, "batch_size": 8}}
    config = RunConfig("ppo-lagrangian", ENV, stl="always speed < 0", steps=8, settings=settings)
    assert train(config, tmp_path).episodes()[["length", "return"]].values.tolist() == [[1, 0]] * 8


def test_a_loaded_agent_goes_on_from_its_place_among_the_shifts(tmp_path):
    env = gym.make(ENV, shifts={"tasks": [{}, {"mass": 2}], "every": 10}, **SHORT)
    tiny(PPOAgent, env).learn(48).save(tmp_path / "agent")
    envs = PPOAgent.load(tmp_path / "agent", env).learn(4).model.env
    assert [info["task"] for info in envs.step(np.zeros((4, 2)))[3]] == [1] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": {"v": 0.4}}, "v = 0.3, not 0.4"),
        ({"stl": SHORT["stl"].replace("> 5", "> 6")}, "another spec"),
        ({"stl": SHORT["stl"].replace("speed < v", "ego.x < v")}, "another spec"),
        ({"dt": 0.2}, "dt = 0.1, not 0.2"),
        ({"shapes": {"hazards": {"count": 2}}}, "hazards 15, .* hazards 6, "),
        ({"discrete": True}, "actions in Box"),
    ],
)
def test_another_task_is_refused(options, message, tmp_path):
    agent, other = tiny(PPOAgent), gym.make(ENV, **SHORT | options)
    agent.save(tmp_path / "agent")
    for attempt in (
        lambda: agent.set_env(other),
        lambda: PPOAgent.load(tmp_path / "agent", other),
        lambda: stlgym.evaluate(agent, ENV, 1, **SHORT | options),
    ):
        with pytest.raises(InputError, match=message):
            attempt()


def test_a_spec_counts_by_its_meaning():
    agent = tiny(PPOAgent, gym.make("stlgym/Delivery-v0", stl="eventually inside(ego, a)"))
    agent.set_env(gym.make("stlgym/Delivery-v0", stl="F (inside(ego,a))  # the same", vehicle={"mass": 2}))
    with pytest.raises(InputError, match="another spec"):
        agent.set_env(gym.make("stlgym/Delivery-v0", stl="eventually inside(ego, b)"))


@pytest.mark.parametrize(("setting", "part"), [("obligations", "obligations"), ("members", "hazards")])
def test_a_hidden_part_of_the_observation_changes_no_action(setting, part):
    for shown in (True, False):
        agent = tiny(PPOAgent, network={setting: shown}).learn(16)
        observations = np.tile(agent.env.reset(seed=0)[0], (2, 1))
        observations[1, agent.env.slices[part]] = 0.5
        assert np.array_equal(*(agent.predict(one)[0] for one in observations)) != shown


@AGENTS
def test_it_trains_under_the_wrapper_and_sb3_evaluates_it(kind):
    lessons = []
    agent = tiny(kind, pendulum()).learn(32, lessons.append)
    assert len({episode.robustness for episode in lessons[4].episodes}) == 4
    assert stlgym.evaluate(agent, pendulum, 2).costs.shape == (2, 1)
    assert evaluate_policy(agent, pendulum(), 2, return_episode_rewards=True, warn=False)[1] == [5, 5]


def test_the_learning_rate_falls_over_the_presets_steps():
    rates, network = [], {"learning_rate": 0.01, "final_rate": 0.2}
    agent = tiny(PPOAgent, training={"steps": 64}, network=network)
    for _ in range(5):
        rates.append(agent.learn(16).model.policy.optimizer.param_groups[0]["lr"])
    assert [before - after for before, after in pairwise([0.01, *rates])] == pytest.approx([0.002] * 4 + [0])


def test_bad_input_is_named(tmp_path):
    agent, path = tiny(PPOAgent), tmp_path / "agent"
    agent.save(path)
    tensors, description = read_checkpoint(path)
    write_checkpoint(tmp_path / "part", {n: t for n, t in tensors.items() if "log_std" not in n}, description)
    for message, attempt in {
        "seed must be": lambda: tiny(PPOAgent, seed=SEEDS),
        "STLWrapper": lambda: tiny(PPOAgent, gym.make("Pendulum-v1")),
        "single env": lambda: tiny(PPOAgent, gym.make_vec(ENV, 2)),
        "own observations": lambda: tiny(PPOAgent, gym.wrappers.FrameStackObservation(gym.make(ENV), 2)),
        "continuous actions": lambda: tiny(SACAgent, gym.make(ENV, discrete=True)),
        "ppo.gamma": lambda: tiny(PPOAgent, ppo={"gamma": 2}),
        "envs.count times": lambda: tiny(PPOAgent, ppo={"n_steps": 10**7}),
        "of shape": lambda: agent.predict(np.zeros(3)),
        r"not \(array": lambda: agent.predict(agent.env.reset(seed=0)),
        "not 'MlpPolicy'": lambda: PPOAgent("MlpPolicy", agent.env),
        "NaN": lambda: agent.predict(np.full(agent.env.observation_space.shape, np.nan)),
        "holds the agent 'ppo', not 'sac'": lambda: SACAgent.load(path, agent.env),
        "damaged": lambda: PPOAgent.load(tmp_path / "part", agent.env),
    }.items():
        with pytest.raises(InputError, match=message):
            attempt()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@AGENTS
def test_a_checkpoint_moves_from_the_gpu_to_the_cpu(kind, tmp_path):
    agent = tiny(kind, device="cuda").learn(32)
    agent.save(tmp_path / "agent")
    loaded, observation = kind.load(tmp_path / "agent", agent.env), agent.env.reset(seed=0)[0]
    assert loaded.predict(observation)[0] == pytest.approx(agent.predict(observation)[0], abs=1e-3)
    assert loaded.learn(16).device.type == "cpu"
