import itertools

import numpy as np
import pytest
from drivers import place

from stlgym import InputError, Spec
from stlgym.envs.registration import catalogue
from stlgym.sim.loading import load_scenario
from stlgym.sim.percept import ego_signals, read_observation
from stlgym.sim.scenario import Scenario
from stlgym.sim.simulator import Simulator

EVERY_KIND = Scenario(
    arena={"width": 20, "height": 16},
    vehicle={"kind": "car"},
    shapes={
        "post": {"kind": "point"},
        "house": {"kind": "box", "width": [1, 2], "height": 2, "obstacle": True, "clearance": 2.5},
        "fences": {"kind": "wall", "length": 3, "count": 2, "obstacle": True, "clearance": 2.5},
        "wells": {"radius": 0.5, "count": 2, "at": [[-8, 6], [8, 6]]},
        "nothing": {"radius": 1, "count": 0},
    },
    movers={"count": 3},
    leader={},
    sensing={"dropout": 0.3},
)
SCENARIOS = {name: load_scenario(name) for name in catalogue().values()} | {"every_kind": EVERY_KIND}


def run(scenario, steps, worlds=1, action=(0, 0), seed=0):
    """Each signal [worlds, steps + 1] under one constant action."""
    simulator = Simulator(scenario, worlds)
    simulator.reset(seed)
    samples = [simulator.signals()]
    for _ in range(steps):
        simulator.step(np.tile(action, (worlds, 1)))
        samples.append(simulator.signals())
    return {name: np.stack([sample[name] for sample in samples], axis=1) for name in samples[0]}


def wander(scenario, worlds, steps):
    simulator, rng = Simulator(scenario, worlds), np.random.default_rng(0)
    simulator.reset(0)
    for _ in range(steps):
        simulator.step(rng.uniform(-0.5, 1, (worlds, 2)))
    return simulator


@pytest.mark.parametrize("name", SCENARIOS)
def test_an_observation_reads_back_as_the_true_state(name):
    scenario = load_scenario(SCENARIOS[name], noise=0)
    simulator = wander(scenario, 70, 25)
    percept = read_observation(scenario, simulator.observe())
    for world in (0, 69):
        truth, seen = simulator.truth(world), percept.seen[world]
        np.testing.assert_allclose(percept.ego[world], truth.ego[0], atol=1e-5)
        np.testing.assert_allclose(percept.movers[world][seen], truth.movers[0][seen], atol=1e-4)
        assert {key: value[world] for key, value in percept.static.items()} == pytest.approx(
            {key: value[0] for key, value in truth.static.items()}, abs=1e-4
        )
        assert percept.step[world] == truth.step[0] == 25


def test_sightings_are_noisy_and_a_missed_mover_stays_where_it_was_last_seen():
    scenario = load_scenario("crossing", noise=0.1, dropout=0.3)
    simulator = Simulator(scenario, 2000)
    simulator.reset(0)
    before = read_observation(scenario, simulator.observe())
    simulator.step(np.ones((2000, 2)))
    after, signals = read_observation(scenario, simulator.observe()), simulator.signals()
    assert before.seen.all()
    assert 1 - after.seen.mean() == pytest.approx(0.3, abs=0.015)
    np.testing.assert_array_equal(after.seen[:, 3], signals["movers.3.seen"])
    np.testing.assert_allclose(after.movers[~after.seen], before.movers[~after.seen], atol=1e-4)
    true = np.array([[signals[f"{name}.{axis}"] for axis in "xy"] for name in scenario.mover_names]).transpose(2, 0, 1)
    errors = (after.movers - true)[after.seen]
    np.testing.assert_allclose(errors.mean(axis=0), 0, atol=0.005)
    np.testing.assert_allclose(np.cov(errors.T), 0.01 * np.eye(2), atol=0.0005)


@pytest.mark.parametrize("name", SCENARIOS)
def test_layouts_vary_and_start_clear(name):
    scenario = SCENARIOS[name]
    signals = run(scenario, 0, worlds=500)
    assert len(np.unique(signals["ego.x"])) > 490
    solid = [name for name, shape in scenario.shapes.items() if not shape.overlap]
    rules = ["inside(ego, arena)", *(f"dist(ego, {name}) > 0.49" for name in solid)]
    rules += [f"dist(ego, {mover}) > 1" for mover in scenario.mover_names]
    assert Spec(" and ".join(rules)).satisfied(signals).all()
    hazards = [member.prefix for member in scenario.members if member.name == "hazards"]
    for a, b in itertools.combinations(hazards, 2):
        gaps = abs(place(signals, a) - place(signals, b)) - signals[f"{a}.r"] - signals[f"{b}.r"]
        assert gaps.min() > scenario.shapes["hazards"].clearance - 1e-4


def test_fixed_shapes_lie_where_they_were_put():
    signals = run(EVERY_KIND, 0, worlds=5)
    assert (place(signals, "wells.1") == 8 + 6j).all()
    assert signals["nothing.count"].max() == 0


def share_that_breaks(rule, scenario):
    signals = run(scenario, 100, worlds=200)
    own = {"self.x": signals["movers.0.x"], "self.y": signals["movers.0.y"]}
    return 1 - Spec(rule).satisfied(signals | own).mean()


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("crossing", SCENARIOS["crossing"].mover_rules),
        ("every_kind", "always not inside(self, house)"),
        ("every_kind", "always dist(self, fences) > 0.15"),
    ],
)
def test_the_reflex_keeps_movers_to_rules_that_reckless_ones_break(name, rule):
    careful, reckless = (share_that_breaks(rule, load_scenario(SCENARIOS[name], reckless=share)) for share in (0, 1))
    assert careful < reckless / 5
    assert careful < 0.005 or name != "crossing"


def test_each_mode_moves_a_mover_as_its_name_says():
    signals = run(SCENARIOS["crossing"], 200, worlds=20)
    mode, gained = signals["movers.0.mode"][:, 1:], np.diff(signals["movers.0.speed"])
    heading = signals["movers.0.cos"] + 1j * signals["movers.0.sin"]
    turned = np.angle(heading[:, 1:] / heading[:, :-1])
    assert np.bincount(mode.astype(int).ravel()).min() > 0.05 * mode.size
    np.testing.assert_allclose(turned[mode < 2], 0, atol=1e-5)
    assert (turned[mode == 2] > 0.1).all() and (turned[mode == 3] < -0.1).all()
    assert (gained[mode == 0] == 0).all() and gained[mode == 1].min() >= 0 and gained[mode == 1].mean() > 0
    assert signals["movers.0.speed"].max() > SCENARIOS["crossing"].vehicle.top_speed
    moved = np.diff(place(signals, "movers.0"))
    np.testing.assert_allclose(moved, 0.1 * (signals["movers.0.speed"] * heading)[:, 1:], atol=1e-5)


@pytest.mark.parametrize(
    ("vehicle", "first", "final"),
    [
        ({}, 0.4, 2),
        ({"gain": 0.5}, 0.2, 1),
        ({"mass": 2}, 0.2, 2),
        ({"grip": 0.1}, 0.08, 2),
        ({"rotation": 90}, 0.4j, 2j),
        ({"wind": [0, 1]}, 0.4 + 0.1j, 2 + 0.5j),
        ({"kind": "car"}, 0.4, 2),
        ({"top_speed": 0.2}, 0.2, 0.2),  # reached within one step
        ({"top_speed": 0.2, "kind": "car"}, 0.2, 0.2),
        ({"mass": 0.05}, 0.8, 2),
    ],
)
def test_velocity_at_full_thrust(vehicle, first, final):
    signals = run(Scenario(vehicle=vehicle, start={"heading": 0}), 150, action=(1, 0))
    velocity = (signals["ego.vx"] + 1j * signals["ego.vy"])[0]
    assert (velocity[1], velocity[-1]) == pytest.approx((first, final), abs=1e-3)


def test_a_car_turns_on_its_radius_and_slides_on_ice():
    def circling(**surface):
        ground = {"ground": {"radius": 999, "at": [0, 0], "overlap": True, "surface": surface}}
        signals = run(Scenario(vehicle={"kind": "car"}, shapes=ground), 100, action=(0.7, 1))
        assert (signals["ego.mode"] == 1).all()
        heading = signals["ego.cos"] + 1j * signals["ego.sin"]
        return place(signals, "ego")[0, 40:], np.angle((signals["ego.vx"] + 1j * signals["ego.vy"]) / heading)[0, 40:]

    path, slip = circling(grip=1)
    assert np.ptp(path.real) / 2 == pytest.approx(0.8, abs=0.02) and abs(slip).max() < 1e-3
    assert abs(circling(grip=0.1)[1]).max() > 0.3


def test_the_battery_drains_to_a_halt_and_charges_on_the_charger():
    def battery(where):
        shapes = {"charger": {"radius": 1, "at": where, "overlap": True}}
        return Scenario(start={"x": 0, "y": 0}, battery={"start": 0.5, "drain": 0.5}, shapes=shapes)

    flat = run(battery([-4, -4]), 60, action=(1, 0))
    assert flat["battery"][0, [0, 5, 60]] == pytest.approx([0.5, 0.25, 0])
    assert flat["speed"][0, -1] < 1e-3 < flat["speed"].max()
    assert run(battery([0, 0]), 9)["battery"][0, [2, 9]] == pytest.approx([0.7, 1])


@pytest.mark.parametrize("name", ["patrol", "ice_run"])
def test_an_imagined_plan_is_exactly_what_then_happens(name):
    simulator = wander(SCENARIOS[name], 70, 20)
    simulator.set_vehicle(wind=[0.3, 0])
    plans = np.random.default_rng(1).uniform(-0.5, 1.5, (30, 2, 100))
    imagined = ego_signals(simulator.imagine_ego(66, plans))
    for step, action in enumerate(plans[:, :, 99]):
        simulator.step(np.tile(action, (70, 1)))
        now = simulator.signals()
        assert all(imagined[key][step, 99] == now[key][66] for key in imagined.keys() & now.keys())


def test_imagined_movers_follow_the_true_law_without_knowing_the_future():
    scenario = load_scenario("crossing", movers=200)
    simulator = wander(scenario, 1, 40)
    before, futures = simulator.state.copy(), simulator.imagine_movers(0, 20, 70, key=1)
    np.testing.assert_array_equal(simulator.state, before)
    np.testing.assert_array_equal(futures, simulator.imagine_movers(0, 20, 70, key=1))
    assert not np.array_equal(futures, simulator.imagine_movers(0, 20, 70, key=2))
    for _ in range(20):
        simulator.step(np.zeros((1, 2)))
    ends = futures[-1]  # [N, 2, S]
    to_truth = np.linalg.norm(ends - simulator.truth().movers[0][..., None], axis=1)
    to_another = np.linalg.norm(ends - np.roll(ends, 1, axis=2), axis=1)
    assert to_truth.mean(axis=0).min() > 0.5
    assert to_truth.mean() == pytest.approx(to_another.mean(), rel=0.12)


def test_a_changed_vehicle_shows_only_in_how_it_moves():
    own, changed = (wander(SCENARIOS["crossing"], 2, 5) for _ in range(2))
    plans = np.ones((5, 2, 1))
    changed.set_vehicle(rotation=90)
    np.testing.assert_array_equal(own.observe(), changed.observe())
    assert changed.scenario == own.scenario
    assert not np.array_equal(own.imagine_ego(1, plans), changed.imagine_ego(1, plans))
    with pytest.raises(InputError, match="gripp: unknown key, did you mean 'grip'"):
        changed.set_vehicle(gripp=1)
    changed.set_vehicle()
    np.testing.assert_array_equal(own.imagine_ego(1, plans), changed.imagine_ego(1, plans))
