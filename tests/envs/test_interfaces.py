import multiprocessing
import runpy
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence

import stlgym
from stlgym import InputError

CROSSING = "stlgym/Crossing-v0"


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_and_stepping_load_nothing_heavy():
    script = """
import sys, gymnasium as gym, stlgym
assert "numba" not in sys.modules
env = gym.make("stlgym:stlgym/Crossing-v0")
env.reset(); env.step([0, 0])
print(sorted({"torch", "pygame", "pandas"} & set(sys.modules)))
"""
    assert python("-c", script).strip() == "[]"


def test_a_spec_may_be_text_a_path_or_a_spec(tmp_path):
    text, path = "param v = 1\nalways[0, 2] speed < v", tmp_path / "mine.stl"
    path.write_text(text)
    for stl in (text, path, str(path), stlgym.Spec(text)):
        assert gym.make(CROSSING, stl=stl, params={"v": 2}).stl == stlgym.Spec(text, 0.1, {"v": 2}, "episode")
    assert gym.make(CROSSING, stl="reach_avoid.stl").stl == gym.make("stlgym/ReachAvoid-v0").stl


def test_a_users_scenario_brings_its_spec_and_its_parameters(tmp_path):
    (tmp_path / "mine.stl").write_text("param v = 1\nalways speed < v")
    (tmp_path / "mine.toml").write_text('stl = "mine.stl"\nsteps = 5\n[params]\nv = 0.1')
    env = gym.make("stlgym/Scenario-v0", scenario=tmp_path / "mine.toml")
    env.reset()
    assert env.step([1, 0])[4]["cost"] == 1
    assert gym.make("stlgym/Scenario-v0", scenario=tmp_path / "mine.toml", stl="always speed < 1").stl.params == {}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"rewards": "sparse"}, "unknown keyword 'rewards', did you mean 'reward'"),
        ({"gap": 0.6}, r"'gap' is a parameter of the spec: write params=\{'gap'"),
        ({"size": 3}, "unknown keyword 'size'"),
        ({"source": "other.toml"}, "unknown keyword 'source'"),
        ({"scenario": "~draft.toml"}, "there is no scenario file"),
        ({"stl": "~draft.stl"}, "cannot read the spec"),
        ({"reward": "dense"}, "reward must be one of shaped"),
        ({"stop_on_violation": "no"}, "stop_on_violation must be True or False"),
        ({"stl": "missing.stl"}, "cannot read the spec 'missing.stl'"),
        ({"stl": 3}, "stl must be a spec's text"),
        ({"stl": "always sped < 1"}, "speed"),
        ({"stl": "eventually[0, 200] speed > 1"}, r"200 s \(2000 steps\).*\(200 steps\)"),
        ({"params": {"gapp": 1}}, "gap"),
        ({"mover_rules": "always ("}, "crossing.toml: mover_rules"),
        ({"scenario": None}, 'pass scenario="mine.toml"'),
        ({"scenario": "crosing"}, "did you mean 'crossing'"),
        ({"threads": 0}, "threads must be"),
    ],
)
def test_a_bad_option_gets_one_message(keywords, message):
    for make in (gym.make, gym.make_vec, stlgym.make_sb3_vec):
        with pytest.raises(InputError, match=message):
            make(CROSSING, **keywords)


@pytest.mark.parametrize(
    ("keywords", "good", "bad", "message"),
    [
        ({}, [1, 0], np.array([0, np.nan], np.float32), r"1\] is nan"),
        ({}, [1, 0], [np.inf, 0], r"0\] is inf"),
        ({}, [1, 0], np.zeros(3, np.float32), "must have shape"),
        ({}, [1, 0], 0.5, "must have shape"),
        ({}, [1, 0], None, "array of numbers"),
        ({}, [1, 0], ["1", "0"], "array of numbers"),
        ({}, [1, 0], [[1], 0], "array of numbers"),
        ({"discrete": True}, 1, 5, "4 brake"),
        ({"discrete": True}, 1, 1.5, "whole number"),
        ({"discrete": True}, 1, np.zeros(2, np.float32), "whole number"),
    ],
)
@pytest.mark.parametrize("batch", [False, True])
def test_a_bad_action_is_refused_and_changes_nothing(keywords, good, bad, message, batch):
    env, twin = (gym.make_vec(CROSSING, 2, **keywords) if batch else gym.make(CROSSING, **keywords) for _ in range(2))
    good, bad = ([good] * 2, [bad] * 2) if batch else (good, bad)
    env.reset(seed=0), twin.reset(seed=0)
    with pytest.raises(InputError, match=message):
        env.step(bad)
    for refused in ({"seed": -1}, {"seed": 1.5}, {"seed": 1, "options": {"movers": 3}}):
        with pytest.raises(InputError, match=r"seed must be|no option 'movers'"):
            env.reset(**refused)
    assert data_equivalence(env.step(good), twin.step(good), exact=True)


def test_a_keyword_in_the_wrong_place_is_told_where_to_go():
    with pytest.raises(InputError, match="pass it to reset"):
        gym.make(CROSSING, seed=0)
    with pytest.raises(InputError, match="in vector_kwargs"):
        gym.make_vec(CROSSING, 2, "sync", autoreset_mode="SameStep")
    with pytest.raises(InputError, match="length is steps="):
        gym.make_vec(CROSSING, 2, max_episode_steps=50)


def test_sb3s_batch_refuses_a_bad_seed_when_it_is_made():
    with pytest.raises(InputError, match="seed must be"):
        stlgym.make_sb3_vec(CROSSING, 2, seed="0")


def test_a_batch_too_large_for_memory_is_refused():
    with pytest.raises(InputError, match="1,000,000 envs of 100,000 steps"):
        gym.make_vec(CROSSING, 10**6, steps=10**5)


@pytest.mark.parametrize("seed", [np.array(5), np.array([5, 6]), [5, 6]])
def test_a_batch_takes_its_seed_in_any_form(seed):
    envs = gym.make_vec(CROSSING, 2)
    np.testing.assert_array_equal(envs.reset(seed=seed)[0], envs.reset(seed=5)[0])


def test_calls_out_of_order_are_refused():
    env, envs = gym.make(CROSSING, stl="always speed < 1", steps=1), gym.make_vec(CROSSING, 2)
    for call in (lambda: env.step([0, 0]), env.signals, lambda: envs.step(np.zeros((2, 2)))):
        with pytest.raises(InputError, match=r"call reset\(\)"):
            call()
    env.reset()
    assert env.step([0, 0])[2]
    with pytest.raises(gym.error.ResetNeeded, match="the episode has ended"):
        env.step([0, 0])
    envs = gym.make_vec(CROSSING, 2, autoreset_mode="Disabled", stl="always speed < 1", steps=1)
    with pytest.raises(InputError, match="first reset"):
        envs.reset(options={"reset_mask": np.array([True, False])})
    envs.reset()
    envs.step(np.zeros((2, 2)))
    envs.reset(options={"reset_mask": np.array([True, False])})
    with pytest.raises(InputError, match="env 1 has ended and autoreset is off"):
        envs.step(np.zeros((2, 2)))


def test_a_predicate_that_is_nan_is_an_error_and_ends_the_episode():
    env = gym.make(CROSSING, stl="always sqrt(0.5 - speed) >= 0")
    env.reset(seed=0)
    env.step([1, 0])
    with pytest.raises(InputError, match="NaN at step 2"):
        env.step([1, 0])
    with pytest.raises(InputError, match="call reset"):
        env.step([0, 0])
    env.reset()
    assert env.step([0, 0])[4]["cost"] == 0


@pytest.mark.parametrize("kind", ["point", "car"])
def test_discrete_actions_are_the_manoeuvres(kind):
    env = gym.make(CROSSING, discrete=True, vehicle=kind)

    def velocity_after(action, steps=3):
        for _ in range(steps):
            env.step(action)
        return complex(env.signals()["ego.vx"][-1], env.signals()["ego.vy"][-1])

    env.reset(seed=0)
    moving = velocity_after(1)
    assert abs(moving) > 0.9
    assert velocity_after(0) == pytest.approx(moving, abs=1e-4)
    left = velocity_after(2)
    assert np.angle(left / moving) > 0.2
    assert np.angle(velocity_after(3) / left) < -0.2
    assert abs(velocity_after(4, steps=6)) < 1e-3


def test_the_slices_cover_the_observation_and_end_with_the_obligations():
    env = gym.make(CROSSING)
    observation, _ = env.reset(seed=0)
    np.testing.assert_array_equal(np.concatenate([observation[part] for part in env.slices.values()]), observation)
    assert list(env.slices)[-2:] == ["clock", "obligations"]
    assert len(observation[env.slices["obligations"]]) == len(env.obligation_names) > 0


def test_a_batch_records_signals_when_asked():
    envs, env = gym.make_vec(CROSSING, 70, record=True), gym.make(CROSSING)
    envs.reset(seed=0), env.reset(seed=66)
    envs.step(np.ones((70, 2))), env.step([1, 1])
    assert data_equivalence(envs.signals(66), env.signals(), exact=True)
    assert {"movers.0.mode", "movers.0.seen", "ego.mode", "ego.cos"} <= env.signals().keys()


@pytest.mark.filterwarnings("error")
def test_gymnasiums_wrappers_apply():
    wrappers = gym.wrappers
    env = wrappers.RecordEpisodeStatistics(wrappers.FrameStackObservation(gym.make(CROSSING, max_episode_steps=3), 2))
    env = stlgym.SixValueStep(wrappers.NormalizeObservation(env))
    env.reset(seed=0)
    *_, (_, _, cost, terminated, truncated, info) = (env.step([1, 0]) for _ in range(3))
    assert (cost, terminated, truncated, info["episode"]["l"]) == (info["cost"], False, True, 3)
    envs = gym.make_vec(CROSSING, 3, stl="always speed < 0.1", steps=2)
    envs = wrappers.vector.RecordEpisodeStatistics(wrappers.vector.NormalizeObservation(envs))
    envs = wrappers.vector.DictInfoToList(envs)
    envs.reset(seed=0)
    *_, (*_, infos) = (envs.step(np.ones((3, 2))) for _ in range(2))
    assert [(info["episode"]["l"], info["is_success"], info["cost"]) for info in infos] == [(2, False, 1)] * 3


def test_a_users_spec_runs_in_spawned_workers():
    keywords = {"stl": stlgym.Spec("always[0, 1] speed < 0.1"), "vector_kwargs": {"context": "spawn"}}
    envs = gym.make_vec(CROSSING, 2, vectorization_mode="async", **keywords)
    try:
        envs.reset(seed=0)
        assert envs.step(np.array([[1, 0], [0, 0]], np.float32))[4]["cost"].tolist() == [1, 0]
    finally:
        envs.close()


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_threaded_batch_still_steps_after_a_fork():
    script = """
import os, gymnasium as gym, numpy as np, stlgym
envs = gym.make_vec("stlgym/Crossing-v0", 256, threads=2)
envs.reset(seed=0)
child = os.fork()
status = os.waitstatus_to_exitcode(os.wait()[1]) if child else 0  # in turn, or their output could interleave
print(envs.step(np.ones((256, 2)))[0].sum(), flush=True)
os._exit(status)
"""
    first, second = python("-c", script).split()
    assert first == second


def test_the_ppo_example_trains_and_evaluates(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_ppo.py", "--steps", "1", "--episodes", "4"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_ppo.py"), run_name="__main__")
    assert "of 4 episodes satisfy the spec" in capsys.readouterr().out
