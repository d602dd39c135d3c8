import copy
import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

from stlgym import InputError, Spec, STLWrapper

CALM = "require slow: always abs(w) < 3\nrequire settles: always (abs(w) > 2 -> eventually[0, 0.5] abs(w) < 1)"


def pendulum(stl=CALM, signals=None, limit=None, **keywords):
    return STLWrapper(gym.make("Pendulum-v1", max_episode_steps=limit), stl, signals or {"w": 2}, **keywords)


def episode(env, seed=0):
    env.action_space.seed(seed)
    first, steps = env.reset(seed=seed)[0], []
    while not steps or not any(steps[-1][2:4]):
        steps.append(env.step(env.action_space.sample()))
    return first, steps


@pytest.mark.parametrize("stl", [CALM, "always abs(w) < 9", "eventually[0, 2] abs(w) > 0.5", "G F[0, 3] w > 0"])
@pytest.mark.parametrize("seed", range(3))
def test_it_keeps_the_envs_rewards_and_endings_and_agrees_with_offline(stl, seed):
    env = pendulum(stl)
    (first, steps), (_, bare) = episode(env, seed), episode(gym.make("Pendulum-v1"), seed)
    assert [step[1:4] for step in steps] == [step[1:4] for step in bare]
    np.testing.assert_array_equal([step[0][env.slices["env"]] for step in steps], [step[0] for step in bare])
    assert all(step[0] in env.observation_space for step in steps)
    signals, last = {"w": np.array([first[2], *(step[0][2] for step in steps)], float)}, steps[-1][4]
    offline = Spec(stl, dt=0.05, ends="episode")
    assert last["robustness"] == offline.robustness(signals) == env.stl.robustness(env.signals())
    assert last["is_success"] == offline.satisfied(signals) == (sum(step[4]["cost"] for step in steps) == 0)
    assert not last["ended_early"]


@pytest.mark.parametrize("stl", ["reach_avoid.stl", "eventually[0, 9] speed > 0.9"])
def test_it_gives_what_a_native_env_gives(stl):
    native = gym.make("stlgym/ReachAvoid-v0", stl=stl)
    inner = gym.make("stlgym/ReachAvoid-v0", stl="always speed < 9")
    options = {"steps": native.scenario.steps, "reward": "shaped", "stop_on_success": True, "reach": np.hypot(10, 10)}
    env = STLWrapper(inner, stl, lambda *_: {k: v[-1] for k, v in inner.signals().items()}, dt=0.1, **options)
    for ours, theirs in zip(episode(env)[1], episode(native)[1], strict=True):
        np.testing.assert_array_equal(ours[0][env.slices["obligations"]], theirs[0][native.slices["obligations"]])
        assert ours[1:4] == theirs[1:4]
        assert all(np.array_equal(ours[4][key], value) for key, value in theirs[4].items())
        assert ours[4]["inner_cost"] == 0


def test_a_success_is_paid_once_though_the_env_goes_on():
    _, steps = episode(pendulum("eventually abs(w) > 1.5", reward="sparse"))
    assert (len(steps), sum(step[1] for step in steps)) == (200, 1)


def test_it_ends_an_episode_only_when_told_to():
    _, steps = episode(pendulum("always abs(w) < 2", stop_on_violation=True))
    assert [step[4]["cost"] for step in steps] == [0] * (len(steps) - 1) + [1] and steps[-1][2]
    _, steps = episode(pendulum(steps=30))
    assert len(steps) == 30 and steps[-1][2] and steps[-1][0][3] == 1


def test_an_early_end_is_marked_and_charges_what_is_open():
    _, steps = episode(STLWrapper(gym.make("CartPole-v1"), "eventually[0, 400] x > 2", {"x": 0}))
    last = steps[-1][4]
    assert last["ended_early"] and last["cost"] == 1 and not last["is_success"]


def test_under_our_reward_a_time_limit_is_a_true_ending():
    assert episode(pendulum(reward="shaped"))[1][-1][2:4] == (True, True)


def test_falling_over_early_does_not_pay():
    def fall(stl):
        steps = episode(STLWrapper(gym.make("CartPole-v1"), stl, {"x": 0}, reward="shaped"))[1]
        return sum(step[1] for step in steps), steps[-1][4]["is_success"]

    assert fall("always abs(x) < 2") == (-0.5, True)
    assert fall("always[0, 500 steps] abs(x) < 2") == (-0.5, False)
    assert fall("always abs(x) < 2 and eventually abs(x) < 1") == (2, True)  # its goal was met


def test_with_no_length_there_is_no_clock():
    env = pendulum(limit=-1)
    assert env.slices["clock"] == slice(3, 3)
    env.reset(seed=0)
    assert not any(any(env.step(np.ones(1, np.float32))[2:4]) for _ in range(300))


def test_observations_that_are_no_vector_are_flattened():
    env = STLWrapper(gym.make("FrozenLake-v1"), "always cell != 5", lambda cell, _: {"cell": cell})
    observation, _ = env.reset(seed=0)
    assert observation in env.observation_space and observation[env.slices["env"]].tolist() == [1] + [0] * 15


@pytest.mark.parametrize("limit", [200, -1])
def test_it_pickles_in_mid_episode(limit):
    env, action = pendulum(limit=limit), np.ones(1, np.float32)
    env.reset(seed=0)
    env.step(action)
    other = pickle.loads(pickle.dumps(env))
    assert all(data_equivalence(env.step(action), other.step(action), exact=True) for _ in range(199))


def test_it_passes_the_checker_and_copies_in_mid_episode():
    env = pendulum()
    with pytest.warns(UserWarning):  # any wrapper, and Pendulum's action range, draw remarks
        check_env(env, skip_render_check=True)
    env.reset(seed=0)
    action = np.ones(1, np.float32)
    env.step(action)
    other = copy.deepcopy(env)
    assert all(data_equivalence(env.step(action), other.step(action), exact=True) for _ in range(199))
    assert gym.make(env.spec).observation_space == env.observation_space


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"signals": {"w": 3}}, r"signals\['w'\] must be an index from 0 to 2"),
        ({"signals": [2]}, "signals must be a dict"),
        ({"signals": {"v": 2}}, "'w'"),
        ({"signals": lambda obs, info: obs}, "must return a dict"),
        ({"signals": lambda obs, info: {"w": obs}}, "signal 'w' must be one number"),
        ({"signals": lambda obs, info: {"w": np.nan}}, "signal 'w' is NaN at step 0"),
        ({"stl": "eventually[0, 200] w > 1"}, "4000 steps"),
        ({"steps": 0}, "steps must be"),
        ({"limit": 10**12}, "10,000,000 steps at most"),
        ({"reward": "dense"}, "reward must be"),
    ],
)
def test_bad_input_gets_one_message(keywords, message):
    with pytest.raises(InputError, match=message):
        pendulum(**keywords).reset()
