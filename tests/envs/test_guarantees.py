"""What every environment promises, over the registry and over random specs."""

import copy
import pickle
import warnings

import gymnasium as gym
import numpy as np
import pytest
from drivers import Straight, first_successes
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import AutoresetMode
from hypothesis import given, settings
from hypothesis import strategies as st

import stlgym
from stlgym.envs.registration import catalogue

IDS = list(catalogue())
CROSSING = "stlgym/Crossing-v0"
SHORT = {"stl": "always[0, 2] (speed < 0.8) and eventually[0, 1] (ego.vx > 0.3)", "stop_on_violation": True}

ATOMS = ["speed < 0.6", "ego.vx > 0", "ego.vy >= 0", "dist(ego, movers) > 3.5", "movers.0.mode == 0", "ego.y > goal.y"]
windows = st.just("") | st.builds(lambda a, b: f"[{a} steps, {a + b} steps]", st.integers(0, 3), st.integers(0, 5))
formulas = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: st.one_of(
        st.builds("{}{} ({})".format, st.sampled_from("GFHO"), windows, inner),
        st.builds("{} ({})".format, st.sampled_from(["not", "next", "prev", "rise"]), inner),
        st.builds("({}) {}{} ({})".format, inner, st.sampled_from("US"), windows, inner),
        st.builds("({}) {} ({})".format, inner, st.sampled_from(["and", "or", "->"]), inner),
    ),
    max_leaves=4,
)


def random_policy(seed):
    rng = np.random.default_rng(seed)
    return lambda: rng.uniform(-1, 1, 2).astype(np.float32)


def finish(env, policy):
    steps = [env.step(policy())]
    while not steps[-1][2]:
        steps.append(env.step(policy()))
    return steps


def check_against_offline(env, steps):
    signals, last = env.signals(), steps[-1][4]
    costs = sum(step[4]["costs"] for step in steps)
    assert len(signals["speed"]) == len(steps) + 1
    assert last["robustness"] == env.stl.robustness(signals)
    assert last["is_success"] == env.stl.satisfied(signals) == (sum(step[4]["cost"] for step in steps) == 0)
    holds = {name: bool(env.stl[name].satisfied(signals)) for name in env.stl.names}
    assert list(costs == 0) == list(holds.values())
    assert env.verdicts == holds
    assert all(step[0] in env.observation_space and not step[3] for step in steps)


@pytest.mark.parametrize("stop", [False, True])
@pytest.mark.parametrize("env_id", IDS)
def test_costs_and_robustness_are_the_offline_ones(env_id, stop):
    outcomes = set()
    for hazards in (0, 2):  # with none in its way, the straight driver can succeed
        env = gym.make(env_id, stop_on_violation=stop, hazards=hazards)
        for seed in range(2 if hazards else 8):
            env.reset(seed=seed)
            driver = Straight(env)
            steps = finish(env, (lambda driver=driver: driver()[0]) if seed else random_policy(seed))
            check_against_offline(env, steps)
            outcomes.add(steps[-1][4]["is_success"])
    assert outcomes == {False, True}


@settings(max_examples=120)
@given(st.lists(formulas, min_size=1, max_size=3), st.booleans(), st.integers(0, 999))
def test_costs_and_robustness_are_the_offline_ones_for_any_spec(parts, stop, seed):
    text = "\n".join(f"require r{k}: {part}" for k, part in enumerate(parts))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the obligation state")
        env = gym.make(CROSSING, stl=text, steps=16, stop_on_violation=stop)
    for episode in range(3):
        env.reset(seed=None if episode else seed)
        check_against_offline(env, finish(env, random_policy(seed + episode)))


@pytest.mark.parametrize("env_id", IDS)
def test_env_i_of_a_batch_is_the_single_env_seeded_s_plus_i(env_id):
    batches = [gym.make_vec(env_id, size, threads=threads) for size, threads in [(3, 1), (131, 1), (131, 2)]]
    singles = {index: gym.make(env_id) for index in (2, 130)}
    firsts = [envs.reset(seed=7)[0] for envs in batches]
    np.testing.assert_array_equal(firsts[1], firsts[2])
    for index, env in singles.items():
        np.testing.assert_array_equal(env.reset(seed=7 + index)[0], firsts[1][index])
    rng, ended = np.random.default_rng(0), dict.fromkeys(singles, False)
    for _ in range(batches[0].scenario.steps + 10):
        actions = rng.uniform(-1, 1, (131, 2)).astype(np.float32)
        small, large, threaded = (envs.step(actions[: envs.num_envs]) for envs in batches)
        assert data_equivalence(large, threaded, exact=True)
        assert np.array_equal(small[0], large[0][:3]) and np.array_equal(small[1], large[1][:3])
        for index, env in singles.items():
            if ended[index]:
                (observation, info), reward, ended[index] = env.reset(), 0, False
            else:
                observation, reward, ended[index], _, info = env.step(actions[index])
            assert np.array_equal(observation, large[0][index])
            assert (reward, ended[index]) == (large[1][index], large[2][index])
            assert all(np.array_equal(value, large[4][key][index]) for key, value in info.items())


class Twin:
    """A single env that shadows one env of a batch, and checks each ending against the offline engine."""

    def __init__(self, seed):
        self.env, self.endings = gym.make(CROSSING, reward="robustness", **SHORT), 0
        self.env.reset(seed=seed)

    def check(self, action, observation, reward, ended, info):
        own = self.env.step(action)
        assert np.array_equal(own[0], observation) and own[1] == pytest.approx(reward) and own[2] == ended
        assert all(np.array_equal(value, info[key]) for key, value in own[4].items())
        if ended:
            assert info["robustness"] == self.env.stl.robustness(self.env.signals())
            assert own[1] == np.clip(info["robustness"], -1000, 1000)
            assert (info["cost"] > 0) != info["is_success"]
            self.endings += 1


def info_of(infos, index):
    return {key: infos[key][index] for key in infos if key[0] != "_" and infos[f"_{key}"][index]}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_each_autoreset_mode_keeps_every_step_of_every_episode(mode):
    envs = gym.make_vec(CROSSING, 5, autoreset_mode=mode, reward="robustness", **SHORT)
    assert envs.metadata["autoreset_mode"] is mode
    envs.reset(seed=0)
    twins, rng, waiting = [Twin(seed) for seed in range(5)], np.random.default_rng(0), np.zeros(5, bool)
    for _ in range(90):
        actions = rng.uniform(-1, 1, (5, 2))
        observations, rewards, ended, _, infos = envs.step(actions)
        fresh = observations
        if mode is AutoresetMode.DISABLED and ended.any():
            fresh, _ = envs.reset(options={"reset_mask": ended})
            np.testing.assert_array_equal(fresh[~ended], observations[~ended])
        for i, twin in enumerate(twins):
            if waiting[i]:
                assert rewards[i] == infos["cost"][i] == ended[i] == 0
            elif mode is AutoresetMode.SAME_STEP and ended[i]:
                twin.check(actions[i], infos["final_obs"][i], rewards[i], True, info_of(infos["final_info"], i))
                assert infos["cost"][i] == infos["final_info"]["cost"][i]
            else:
                own = info_of({key: value for key, value in infos.items() if "final" not in key}, i)
                twin.check(actions[i], observations[i], rewards[i], ended[i], own)
            if waiting[i] if mode is AutoresetMode.NEXT_STEP else ended[i]:
                np.testing.assert_array_equal(twin.env.reset()[0], fresh[i])
        waiting = ended & (mode is AutoresetMode.NEXT_STEP)
    assert min(twin.endings for twin in twins) >= 3


def test_sb3s_autoreset_keeps_every_step_of_every_episode():
    envs = stlgym.make_sb3_vec(CROSSING, 5, seed=0, reward="robustness", **SHORT)
    envs.reset()
    twins, rng = [Twin(seed) for seed in range(5)], np.random.default_rng(0)
    for _ in range(90):
        actions = rng.uniform(-1, 1, (5, 2))
        observations, rewards, ended, infos = envs.step(actions)
        for i, (twin, info) in enumerate(zip(twins, infos, strict=True)):
            twin.check(actions[i], info.get("terminal_observation", observations[i]), rewards[i], ended[i], info)
            if ended[i]:
                assert not info["TimeLimit.truncated"]
                assert info["episode"]["l"] == len(twin.env.signals()["speed"]) - 1
                np.testing.assert_array_equal(twin.env.reset()[0], observations[i])
    assert min(twin.endings for twin in twins) >= 3


@pytest.mark.parametrize("env_id", IDS)
def test_nothing_survives_a_reset(env_id):
    env = gym.make(env_id)
    first, second, third = ([env.reset(seed=seed), *finish(env, random_policy(0))] for seed in (3, 4, 3))
    assert data_equivalence(tuple(first), tuple(third), exact=True)
    assert not np.array_equal(first[0][0], second[0][0])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize("make", [lambda: gym.make(CROSSING), lambda: gym.make_vec(CROSSING, 70)])
def test_a_copy_at_step_7_goes_on_exactly_as_the_original(make, clone):
    env = make()
    env.reset(seed=0)
    env.set_vehicle(mass=2)
    env.action_space.seed(0)
    actions = [env.action_space.sample() for _ in range(env.scenario.steps)]
    for action in actions[:7]:
        env.step(action)
    other = clone(env)
    original, copied = (tuple(each.step(action) for action in actions[7:]) for each in (env, other))
    assert data_equivalence(original, copied, exact=True)
    assert np.all(original[-1][2])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_of_sb3s_batch_goes_on_exactly_as_the_original(clone):
    envs, actions = stlgym.make_sb3_vec(CROSSING, 3, seed=0, **SHORT), np.ones((3, 2), np.float32)
    envs.reset()
    envs.step(actions)
    other = clone(envs)
    assert other.stl == envs.stl
    assert all(data_equivalence(envs.step(actions)[:3], other.step(actions)[:3], exact=True) for _ in range(9))


@pytest.mark.parametrize("env_id", IDS)
def test_full_throttle_stays_in_the_observation_space(env_id):
    env = gym.make(env_id, vehicle={"top_speed": 5000, "acceleration": 5000})
    env.reset(seed=0)
    for observation, reward, *_ in finish(env, lambda: np.array([1, 0], np.float32)):
        assert observation.dtype == np.float32 and observation in env.observation_space and np.isfinite(reward)


def test_a_cost_falls_on_the_broken_requirement_alone():
    env = gym.make(CROSSING, stl="require slow: always speed < 0.5\nrequire sane: always speed < 9", steps=9)
    env.reset(seed=0)
    slow, sane = sum(step[4]["costs"] for step in finish(env, lambda: [1, 0]))
    assert slow > 0 == sane


def test_a_rule_broken_at_time_0_is_charged_on_the_first_step():
    env = gym.make(CROSSING, stl="speed > 1")
    assert env.reset(seed=0)[1]["cost"] == 0
    assert env.step([0, 0])[4]["cost"] == 1


def test_standing_still_and_crashing_return_less_than_a_success():
    env = gym.make("stlgym/ReachAvoid-v0", hazards=0, stop_on_violation=True)
    returns, driver = [], Straight(env)
    for policy in (lambda: driver()[0], lambda: [0, 0], lambda: [1, 1]):
        env.reset(seed=0)
        steps = finish(env, policy)
        returns.append((steps[-1][4]["is_success"], sum(step[1] for step in steps)))
    assert [success for success, _ in returns] == [True, False, False]
    assert returns[0][1] > max(returns[1][1], returns[2][1])


@pytest.mark.parametrize("env_id", IDS)
def test_no_task_is_trivial(env_id):
    envs, rng = gym.make_vec(env_id, 200), np.random.default_rng(0)
    straight = Straight(envs)
    ceilings = {
        straight: 0.1 if env_id == CROSSING else 0.3,
        lambda: np.zeros((200, 2)): 0.02,
        lambda: rng.uniform(-1, 1, (200, 2)): 0.02,
    }
    for policy, ceiling in ceilings.items():
        envs.reset(seed=10_000)
        assert first_successes(envs, policy).mean() <= ceiling


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("discrete", [False, True])
@pytest.mark.parametrize("env_id", [*IDS, "stlgym/Scenario-v0"])
def test_both_checkers_pass_with_no_warning(env_id, discrete):
    from stable_baselines3.common.env_checker import check_env as check_sb3

    keywords = {} if env_id in IDS else {"scenario": "patrol"}
    env = gym.make(env_id, discrete=discrete, **keywords)
    check_env(env, skip_render_check=discrete)
    check_sb3(env)
