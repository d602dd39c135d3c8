import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from driving import Driver

from stlgym.agents.ego_model import EgoConfig, EgoModel
from stlgym.errors import InputError

YES = np.array([True])


@pytest.fixture(scope="module")
def trained():
    """Crossing, then Crossing with rotated actuators, then back."""
    driver = Driver("crossing")
    driver.run(250)
    driver.shift(rotation=90)
    driver.run(200)
    driver.shift()
    driver.run(50)
    return driver


def same_state(model, saved):
    return all(torch.equal(value, saved[name]) for name, value in model.state_dict().items())


def test_it_is_ready_after_twenty_steps_and_already_accurate():
    driver = Driver("crossing")
    driver.run(19)
    assert not driver.model.ready(driver.routing)[0] and driver.error() > 0.5
    driver.run(1)
    assert driver.model.ready(driver.routing)[0] and driver.routing.unsure[0] and driver.error() < 0.05
    driver.run(30)
    assert not driver.routing.unsure[0]


@pytest.mark.parametrize("vehicle", [{"rotation": 60}, {"gain": 0.6}, {"grip": 0.3, "wind": (0.8, -0.5)}])
@pytest.mark.parametrize("start", [110, 190], ids=["driving", "waiting"])
def test_a_shift_founds_one_expert_and_a_return_finds_the_old_one_intact(vehicle, start):
    driver = Driver("crossing", seed=1)
    driver.run(start)
    driver.shift(**vehicle)
    assert (driver.run(200)[50:] == 1).all() and driver.error() < 0.1
    driver.shift()
    assert (driver.run(60)[40:] == 0).all() and driver.error() < 0.01
    assert driver.model.num_experts == 2


def test_a_drift_takes_one_expert_and_spoils_no_old_one():
    driver = Driver("crossing", noise=1.0)
    driver.run(200)
    for rotation in np.linspace(0, 90, 150):
        driver.shift(rotation=rotation)
        driver.run(1)
    assert driver.run(150)[-1] == 1 and driver.error() < 0.02
    for rotation in np.linspace(90, 0, 150):
        driver.shift(rotation=rotation)
        driver.run(1)
    assert driver.run(100)[-1] == 0 and driver.error() < 0.02
    assert driver.model.proven.tolist()[:3] == [True, True, False] and driver.model.num_experts == 3
    driver.shift(rotation=90)
    assert driver.run(20)[-1] == 1 and driver.error() < 0.02
    driver.shift(gain=0.5)
    assert driver.run(100)[-1] == 2 and driver.model.num_experts == 3


def test_ice_and_mud_are_learned_and_found_no_expert():
    driver = Driver("ice_run")
    driver.run(1000)
    errors = []
    for _ in range(20):
        driver.run(25)
        errors.append(driver.error())
    assert driver.model.num_experts == 1 and np.mean(errors) < 0.05
    windows = driver.model.replays.windows(0)
    for name in ("ice", "mud"):
        assert windows.frames[:, 0, 10 + driver.model.network.flags.index(name)].sum() > 5


def test_the_battery_drains_and_the_charger_fills_it():
    driver = Driver("patrol")
    driver.places = ["charger"]
    driver.run(150)
    static = driver.percept().static
    for x, expected in [(static["charger.x"][0], 1.0), (static["charger.x"][0] + 1, 0.44)]:
        state = np.array([[x, static["charger.y"][0], 0, 0, 1, 0, 0.5]])
        states = driver.model.rollout(state, np.zeros((1, 20, 2, 1)), np.array([0]), static)
        assert states[0, -1, 6, 0] == pytest.approx(expected, abs=0.01)


def test_route_follows_a_return_and_changes_nothing(trained):
    driver = copy.deepcopy(trained)
    saved = copy.deepcopy(driver.model.state_dict())
    driver.shift(rotation=90)
    assert (driver.run(40, learn=False)[10:] == 1).all() and not driver.routing.unsure[0]
    driver.shift(rotation=-135)
    driver.run(40, learn=False)
    assert driver.routing.unsure[0] and same_state(driver.model, saved)


def test_rows_are_routed_apart_and_invalid_ones_are_skipped(trained):
    model, now = trained.model, trained.percept()
    static = {name: np.repeat(value, 3) for name, value in now.static.items()}
    state, routing = np.repeat(now.ego, 3, 0), model.start(3)
    for action in np.random.default_rng(0).uniform(-1, 1, (10, 3, 2)):
        after = model.rollout(state, action[:, None, :, None], np.array([0, 1, 1]), static)[:, 0, :, 0]
        before, state = state.copy(), after
        before[2] = np.nan
        routing = model.route(routing, before, action, after, static, np.array([True, True, False]))
    assert routing.expert.tolist() == [0, 1, 0] and not routing.unsure.any()


@pytest.mark.parametrize("announced", [False, True])
def test_no_window_holds_two_episodes(trained, announced):
    model, static = EgoModel(trained.scenario), trained.percept().static
    routing, last = model.start(), np.zeros((1, 7))
    for x in (1.0, 100.0) * 4:
        state = np.array([[x, 0, 0, 0, 1, 0, 1]])
        if announced:
            routing = model.learn(routing, last, np.zeros((1, 2)), state, static, ~YES)
        for _ in range(4):
            routing = model.learn(routing, state, np.zeros((1, 2)), state, static, YES)
        last = state
    frames, lengths = model.replays.windows(0)
    assert len(frames) > 20 and lengths.max() == 3
    assert (frames[:, :, 0] == frames[:, :1, 0]).all()


def test_no_replay_holds_a_step_of_another_task(trained):
    model = trained.model
    for expert in (0, 1):
        errors = model.network.errors(model.weights[[expert]], model.replays.windows(expert))
        assert abs(errors).max() < 0.02


@pytest.mark.parametrize("hazards", [0, 3, 2])
def test_the_state_dict_restores_everything_whatever_the_number_of_hazards(trained, hazards):
    other = Driver("crossing", seed=5, shapes={"hazards": {"count": hazards}})
    other.model.load_state_dict(safetensors.torch.load(safetensors.torch.save(trained.model.state_dict())))
    assert same_state(other.model, trained.model.state_dict())
    other.routing = other.model.start()
    other.shift(rotation=90)
    assert other.run(30)[-1] == 1 and other.error() < 0.02 and other.model.num_experts == 2


def test_the_same_seed_repeats_and_the_global_generator_is_untouched():
    state, drivers = torch.get_rng_state(), [Driver("ice_run"), Driver("ice_run")]
    for driver in drivers:
        driver.run(50)
    assert same_state(drivers[0].model, drivers[1].model.state_dict())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("name", ["crossing", "ice_run"])
def test_a_young_expert_stays_sane_on_actions_that_it_has_not_seen(name):
    driver = Driver(name)
    driver.run(20)
    now, plans = driver.percept(), 50 * np.random.default_rng(0).normal(size=(1, 1, 2, 32)).repeat(60, 1)
    states = driver.model.rollout(now.ego, plans, driver.routing.expert, now.static)
    assert states.dtype == np.float32 and states.shape == (1, 60, 7, 32)
    assert np.linalg.norm(states[0, :, 2:4], axis=1).max() < 2 * driver.scenario.vehicle.top_speed


def test_with_all_slots_taken_the_stalest_expert_gives_way():
    driver = Driver("crossing", config=EgoConfig(experts=2, replay=64))
    for rotation, expert in [(0, 0), (90, 1), (180, 0), (90, 1)]:
        driver.shift(rotation=rotation)
        assert driver.run(120)[-1] == expert and driver.error() < 0.02


def test_bad_input_is_named(trained):
    model, now, action = trained.model, trained.percept(), np.zeros((1, 2))
    with pytest.raises(InputError, match="action holds NaN"):
        model.route(model.start(), now.ego, action * np.nan, now.ego, now.static, YES)
    with pytest.raises(InputError, match=r"after must have shape \[1, 7\]"):
        model.route(model.start(), now.ego, action, now.ego[0], now.static, YES)
    with pytest.raises(InputError, match="one stream"):
        model.learn(model.start(2), now.ego, action, now.ego, now.static, YES)
    with pytest.raises(InputError, match="steps, 2, plans"):
        model.rollout(now.ego, np.zeros((20, 2, 8)), np.array([0]), now.static)
    with pytest.raises(InputError, match="replay must be a whole number from 64"):
        EgoConfig(replay=3)


def test_a_rollout_depends_on_no_other_row_or_plan(trained):
    model, now, rng = trained.model, trained.percept(), np.random.default_rng(0)
    static = {name: value + rng.normal(size=3) for name, value in now.static.items()}
    states, plans, experts = now.ego + rng.normal(size=(3, 7)), rng.normal(size=(3, 10, 2, 150)), np.array([1, 0, 1])
    together = model.rollout(states, plans, experts, static)
    for row, plan in [(0, 0), (1, 70), (2, 149)]:
        own = {name: value[[row]] for name, value in static.items()}
        alone = model.rollout(states[[row]], plans[[row]][..., [plan]], experts[[row]], own)
        np.testing.assert_array_equal(alone[0, ..., 0], together[row, ..., plan])
