"""Task shifts: what changes, when, in which order, and that only `info` says so."""

import copy
import pickle
from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode

import stlgym
from stlgym import InputError
from stlgym.agents.catalogue import make_agent
from stlgym.envs.registration import catalogue
from stlgym.sim.loading import load_scenario
from stlgym.sim.shifts import Schedule, draw_shifts, task_distances

CONTINUAL = "stlgym/ContinualCrossing-v0"
BRIEF = {"stl": "always speed < 9", "steps": 4}
WINDS = [{}, {"wind": [1, 0]}, {"wind": [2, 0]}]
PUSH = np.array([1, 0.5], np.float32)


def windy(**shifts):
    return gym.make("stlgym/ReachAvoid-v0", shifts={"tasks": WINDS, **shifts}, **BRIEF)


def drift_along(env, episodes, **reset):
    """The label, and the wind that the ego's motion shows, at each step with no thrust."""
    labels, winds = [], []
    for _ in range(episodes):
        first = env.reset(**reset)[1]["task"]
        labels += [env.step([0, 0])[4]["task"] for _ in range(4)]
        assert first == labels[-4]
        speed, vehicle, reset = env.signals()["ego.vx"], env.scenario.vehicle, {}
        winds += list(np.diff(speed) / env.scenario.dt + speed[:-1] * vehicle.acceleration / vehicle.top_speed)
    return labels, pytest.approx(winds, abs=1e-5)


@pytest.mark.parametrize(
    ("shifts", "expected"),
    [
        ({"every": 4}, "0000 1111 2222 0000"),
        ({"every": 5}, "0000 0000 1111 2222"),
        ({"every": 5, "when": "within"}, "0000 0111 1122 2220"),
        ({"every": 4, "when": "within"}, "0000 0011 1122 2200"),
        ({"every": 1, "when": "within"}, "0120 1201 2012 0120"),
        ({"every": 4, "order": [2, 2, 0]}, "2222 2222 0000 2222"),
    ],
)
def test_the_dynamics_and_the_label_change_at_the_same_step(shifts, expected):
    expected = [int(digit) for digit in expected.replace(" ", "")]
    assert drift_along(windy(**shifts), 4, seed=0) == (expected, expected)


def test_a_drift_moves_in_equal_steps_and_belongs_to_its_end():
    labels, winds = drift_along(windy(every=5, drift=3, when="within", order=[0, 2]), 4, seed=0)
    assert labels == [0] * 5 + [2] * 5 + [0] * 5 + [2]
    assert winds == [0, 0, 0, 0, 0, 0.5, 1, 1.5, 2, 2, 1.5, 1, 0.5, 0, 0, 0.5]
    assert drift_along(windy(every=12, drift=7, order=[0, 2]), 6)[1] == [0] * 12 + [0.25] * 4 + [1.25] * 4 + [2] * 4


@pytest.mark.parametrize("change", [{"grip": 0.05}, {"wind": [0, 1]}, {"mass": 3}, {"rotation": 90}, {"gain": 0.5}])
@pytest.mark.parametrize("env_id", ["stlgym/Crossing-v0", "stlgym/IceRun-v0"])
def test_a_pinned_task_is_the_scenario_with_that_vehicle(env_id, change):
    shifts = {"tasks": [{}, change], "every": 2, "drift": 2, "when": "within"}
    ends = []
    for keywords in ({"shifts": shifts, "task": 1}, {"vehicle": change}, {}):
        env = gym.make(env_id, **keywords)
        env.reset(seed=0)
        ends.append([env.step(PUSH)[0] for _ in range(9)][-1])
    assert np.array_equal(ends[0], ends[1]) and not np.array_equal(ends[0], ends[2])


@pytest.mark.parametrize("env_id", catalogue())
def test_every_id_takes_shifts_and_has_no_label_without_them(env_id):
    assert gym.make(env_id, shifts=WINDS, task=2).reset()[1]["task"] == 2
    assert gym.make(env_id, shifts=None).reset(options={"elapsed": 5})[1].keys() == {"cost", "costs"}


def test_a_seed_rewinds_the_stream_unless_it_is_told_how_far_it_is():
    env = windy(every=5, when="within", drift=2)
    labels, winds = drift_along(env, 4, seed=0)
    assert drift_along(env, 4, seed=1) == (labels, winds.expected)
    assert drift_along(env, 2, seed=2, options={"elapsed": 8}) == (labels[8:], winds.expected[8:])


def test_seeding_every_episode_warns_that_no_shift_comes():
    env = windy(every=10)
    with pytest.warns(UserWarning, match="rewinds the schedule") as caught:
        for seed in range(4):
            drift_along(env, 1, seed=seed)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
@pytest.mark.filterwarnings("error")
def test_a_task_that_no_episode_can_begin_in_is_warned_of():
    with pytest.warns(UserWarning, match="task 1 never comes in episodes of 4 steps"):
        windy(every=2, order=[0, 1])
    windy(every=2, order=[0, 0, 1, 1])
    windy(every=2, order=[0, 1], when="within")


def test_a_reset_may_pin_one_episode_while_the_clock_runs_on():
    env = windy(every=4)
    assert drift_along(env, 2, seed=0, options={"task": 2}) == ([2] * 4 + [1] * 4,) * 2
    assert [drift_along(env, 1, seed=seed, options={"task": 1})[0] for seed in range(5)] == [[1] * 4] * 5
    envs = gym.make_vec(CONTINUAL, 3)
    assert envs.reset(seed=0, options={"task": [4, 0, 2]})[1]["task"].tolist() == [4, 0, 2]
    assert envs.reset(seed=0, options={"elapsed": [0, 2000, 19_999]})[1]["task"].tolist() == [0, 1, 4]
    assert (envs.tasks, gym.make(CONTINUAL, task=3).tasks, gym.make(CONTINUAL, shifts=None).tasks) == (
        (0, 1, 2, 3, 4),
        (3,),
        (),
    )


@pytest.mark.parametrize("when", ["between", "within"])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_env_i_of_a_batch_follows_its_own_clock_as_a_single_env_does(mode, when):
    shifts = {"every": 7, "drift": 3, "when": when, "order": "random"}
    keywords = {"shifts": shifts, "stl": "always speed < 0.5", "steps": 9, "stop_on_violation": True}
    envs, rng = gym.make_vec(CONTINUAL, 70, autoreset_mode=mode, **keywords), np.random.default_rng(0)
    single, over, labels = gym.make(CONTINUAL, **keywords), False, set()
    envs.reset(seed=0), single.reset(seed=66)
    for _ in range(60):
        actions = rng.uniform(-1, 1, (70, 2))
        observations, _, ended, _, infos = envs.step(actions)
        if over and mode is AutoresetMode.NEXT_STEP:
            (observation, info), over = single.reset(), False
        else:
            observation, _, over, _, info = single.step(actions[66])
        if over and mode is AutoresetMode.SAME_STEP:
            assert np.array_equal(observation, infos["final_obs"][66])
            assert info["task"] == infos["final_info"]["task"][66]
            observation, info = single.reset()
        assert np.array_equal(observation, observations[66]) and info["task"] == infos["task"][66]
        if ended.any() and mode is AutoresetMode.DISABLED:
            infos = envs.reset(options={"reset_mask": ended})[1]
            assert not over or single.reset()[1]["task"] == infos["task"][66]
        labels.add(info["task"])
    assert len(labels) == 5


def test_sb3s_batch_shifts_too():
    envs = stlgym.make_sb3_vec("stlgym/ReachAvoid-v0", 2, seed=0, shifts={"tasks": WINDS, "every": 4}, **BRIEF)
    envs.set_options({"elapsed": 4})
    envs.reset()
    steps = [envs.step(np.zeros((2, 2))) for _ in range(12)]
    assert [infos[1]["task"] for *_, infos in steps] == [1] * 4 + [2] * 4 + [0] * 4
    speeds = [observations[0, 2] for observations, *_ in steps]
    assert speeds[8] == 0 < 2 * speeds[0] == speeds[4]
    assert envs.unwrapped.reset_infos[0]["task"] == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_keeps_its_place_in_the_stream(clone):
    env = gym.make(CONTINUAL, shifts={"every": 7, "drift": 4, "when": "within"})
    env.reset(seed=0, options={"elapsed": 8})
    env.step(PUSH)
    original, copied = (tuple(each.step(PUSH) for _ in range(20)) for each in (env, clone(env))[::-1])
    assert data_equivalence(original, copied, exact=True)


def test_one_observation_is_the_same_in_every_task_and_at_every_point_of_the_stream():
    envs, seeds = gym.make_vec(CONTINUAL, 5), [3] * 5
    observations, infos = envs.reset(seed=seeds, options={"elapsed": np.arange(5) * 2000})
    assert infos["task"].tolist() == [0, 1, 2, 3, 4]
    assert (observations == gym.make("stlgym/Crossing-v0").reset(seed=3)[0]).all()
    for _ in range(30):
        observations = envs.step(np.tile(PUSH, (5, 1)))[0]
    for task in envs.scenario.shifts.tasks:  # the same states under another vehicle
        envs.simulator.set_vehicle(**task.model_dump(exclude_none=True))
        assert np.array_equal(envs.simulator.observe(), observations[:, : envs.slices["clock"].stop])


def test_continual_crossing_is_crossing_with_five_tasks_that_all_come_back():
    continual, own = load_scenario("continual_crossing"), {"description", "source", "shifts"}
    assert continual.model_dump(exclude=own) == load_scenario("crossing").model_dump(exclude=own)
    visits = Schedule(continual).task_at(np.arange(0, 20_000, continual.shifts.every))
    assert visits.tolist() == [0, 1, 2, 3, 4] * 2
    changed = {field for task in continual.shifts.tasks for field in task.model_fields_set}
    assert changed == {"grip", "wind", "mass", "rotation", "gain"}


@pytest.mark.parametrize("count", [2, 3, 5])
@pytest.mark.parametrize("order", ["random", "adversarial"])
def test_an_order_goes_round_all_tasks_and_every_shift_is_a_change(order, count):
    tasks = [{"rotation": 40 * k} for k in range(count)]
    for seed in range(4):
        visits = Schedule(load_scenario("crossing", shifts={"tasks": tasks, "order": order, "seed": seed})).order
        assert visits[0] == 0 and (visits != np.roll(visits, 1)).all()
        assert (np.sort(visits.reshape(-1, count)) == np.arange(count)).all()


def test_a_random_order_depends_on_its_own_seed_alone():
    orders = [gym.make(CONTINUAL, shifts={"order": "random", "seed": seed}).schedule.order for seed in (0, 0, 1)]
    assert np.array_equal(orders[0], orders[1]) and not np.array_equal(orders[0], orders[2])


def test_an_adversarial_order_makes_larger_changes_than_the_others():
    scenario = load_scenario("crossing", shifts=[{"rotation": 72 * k} for k in range(5)])
    apart, sizes = task_distances(scenario), {}
    for order in ("fixed", "random", "adversarial"):
        visits = Schedule(load_scenario(scenario, shifts=order)).order
        sizes[order] = np.mean([apart[pair] for pair in pairwise(visits)])
    assert sizes["fixed"] < sizes["random"] < sizes["adversarial"] == pytest.approx(apart.max(), rel=0.05)


def test_drawn_shifts_are_the_same_kinds_at_other_sizes():
    own, drawn = load_scenario("continual_crossing").shifts.tasks, [draw_shifts(seed) for seed in range(20)]
    assert drawn[0] == draw_shifts(0) != drawn[1]
    for shifts in drawn:
        tasks = load_scenario("continual_crossing", shifts=shifts).shifts.tasks
        assert [task.model_fields_set for task in tasks] == [task.model_fields_set for task in own]
    turns = np.array([shifts["tasks"][1]["rotation"] for shifts in drawn]) / own[1].rotation
    assert turns.min() < 0 < turns.max() and (abs(abs(turns) - 1) <= 0.15).all()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"shifts": "random"}, r"shifts: list 2 to 64 tasks, not 0, as in tasks = \[\{\}"),
        ({"shifts": [{}, {"gripp": 1}]}, "shifts.tasks.1.gripp: unknown key, did you mean 'grip'"),
        ({"shifts": [{}, {"wind": 2}]}, "shifts.tasks.1.wind: must be a list"),
        ({"shifts": [{}, "wind"]}, "shifts.tasks.1: must be a table"),
        ({"shifts": [{}, {"mass": 0}]}, "shifts.tasks.1.mass: must be greater"),
        ({"shifts": {"tasks": WINDS, "order": "shuffled"}}, 'shifts.order: write "fixed", "random"'),
        ({"shifts": {"tasks": WINDS, "order": []}}, "shifts.order: write"),
        ({"shifts": {"tasks": WINDS, "order": [1, 3]}}, "names task 3, but the tasks are numbered 0 to 2"),
        ({"shifts": {"tasks": WINDS, "every": 0}}, "shifts.every: must be greater"),
        ({"shifts": {"tasks": WINDS, "drift": 2001}}, "would outlast every = 2000"),
        ({"shifts": WINDS, "task": 3}, "there is no task 3: they are numbered 0 to 2"),
        ({"task": 0}, "there are no shifts"),
    ],
)
def test_a_bad_schedule_gets_one_message(keywords, message):
    with pytest.raises(InputError, match=message):
        gym.make("stlgym/Crossing-v0", **keywords)


def test_a_bad_call_is_refused_and_changes_nothing():
    env, twin = windy(every=1, when="within"), windy(every=1, when="within")
    for each in (env, twin):
        each.reset(seed=0), each.step(PUSH)
    for options in ({"elapsed": -1}, {"elapsed": 1.5}, {"elapsed": 10**30}, {"task": 3}, {"task": [0, 1]}):
        with pytest.raises(InputError, match="must be a whole number from 0"):
            env.reset(seed=1, options=options)
    with pytest.raises(InputError, match="shifts=None"):
        env.set_vehicle(mass=2)
    assert data_equivalence(env.step(PUSH), twin.step(PUSH), exact=True)
    with pytest.raises(InputError, match="make it with shifts="):
        gym.make("stlgym/Crossing-v0").reset(options={"task": 0})


def test_the_oracle_solves_the_tasks_and_an_agent_frozen_on_the_first_does_not():
    first = gym.make(CONTINUAL, task=0)
    oracle = stlgym.evaluate(make_agent("oracle", first), CONTINUAL, 15, seed=100)
    assert oracle.success_rate >= 0.8 and all(satisfied for satisfied, _ in oracle.by_task.values())
    frozen = stlgym.WorldModelAgent(first, seed=100, ego={"experts": 1}).learn(200)
    satisfied = [count for count, _ in stlgym.evaluate(frozen, CONTINUAL, 15, seed=100).by_task.values()]
    assert satisfied[0] >= 1 and sum(satisfied[1:]) <= 6
