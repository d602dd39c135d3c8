"""The planner's parts against plain versions of them."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import reference
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import stlgym
from stlgym import Spec, SpecError
from stlgym.agents.imagined import Foresight, encode_predicates, imagine_predicates
from stlgym.agents.planner import PlannerConfig, Scores, row_keys, search
from stlgym.agents.prospects import Prospects
from stlgym.stl.offline import predicate_traces
from stlgym.stl.tracker import ENDED, PROGRESS, RESTART, STEP, Tracker

CROSSING = "stlgym/Crossing-v0"
CONFIG = PlannerConfig(64, 6, 2, 4, 0.1, 0.3, 3.0, 0.5, 0.9, 0.8, 0.0)
NOBODY, STEPS = np.empty(0, np.int64), 30
SPECS = [
    "eventually[0,20] x > 1 and always y < 2",
    "eventually (x > 1 and eventually always[0,2] y > 0)",
    "always (x > 1 -> eventually[0,9] y > 1)",
    "(x < 1.5 until[2,25] y > 1.5) and always[12,14] x > -1",
    "always (y > 1 -> once[1,8] x > 1) and always eventually[0,10] x > 1",
    "always x > -9",
    "always true",
]


def program_of(text):
    return Spec(text, ends="episode").program(["x", "y"])


def feed(tracker, samples, restart=True):
    """samples [T, signals, lanes] -> results [T, rows, lanes]."""
    results = []
    for time, sample in enumerate(samples):
        tracker.signals[:], tracker.control[:] = sample, RESTART if restart and time == 0 else STEP
        tracker.update()
        results.append(tracker.results.copy())
    return np.array(results)


def draw(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    "stl",
    [
        None,
        "always (dist(movers, ego) > 1 or ego.x > movers.2.x or dist(movers.0, hazards) < speed)",
        "always min(dist(ego, movers.1), dist(ego, goal), dist(movers.3, ego)) > dist(ego, movers.1) / 2",
    ],
)
def test_imagined_predicates_are_the_engines(stl):
    agent = stlgym.OracleAgent(gym.make(CROSSING, stl=stl))
    program, of_ego, of_movers = agent.program, agent.sources.of_ego, agent.sources.of_movers
    horizon, plans, futures, count = 3, 64, 2, len(program.predicates)
    world = np.tile(abs(draw(0, len(program.signals), 1)), (horizon, 1, futures))
    world[:, of_movers], ego = 3 * draw(1, horizon, len(of_movers), futures), 3 * draw(2, horizon, len(of_ego), plans)
    margins, values = draw(3, count), np.empty((horizon, count, futures * plans), np.float32)
    imagine_predicates(
        encode_predicates(program, range(count), of_ego, of_movers), ego, world, margins, margins, values
    )

    table = world.repeat(plans, axis=2)
    table[:, of_ego] = np.tile(ego, futures)
    expected = predicate_traces(program, dict(zip(program.signals, table.transpose(1, 2, 0), strict=True)))
    np.testing.assert_allclose(values, expected.transpose(2, 0, 1) - margins[:, None], atol=1e-5)


@pytest.mark.parametrize("text", SPECS)
@pytest.mark.parametrize("seen", [1, 11, STEPS - 5])
def test_foresight_from_a_brief_tracker_is_what_a_whole_one_then_gives(text, seen):
    program = program_of(text)
    signals = len(program.signals)
    past, ego = draw(0, seen, signals, 3), draw(1, 6, signals, 128)
    live = Tracker(program, 3, STEPS, brief=True)
    feed(live, past)
    foreseen = Foresight(live, 128, np.arange(signals), NOBODY)(live, 2, ego, np.zeros((6, signals, 1), np.float32))
    happened = feed(Tracker(program, 128, STEPS), np.concatenate([past[..., 2:].repeat(128, 2), ego]))[seen:]
    np.testing.assert_allclose(foreseen[:, [live.progress, ENDED]], happened[:, [PROGRESS, ENDED]], atol=1e-6)


@pytest.mark.parametrize("text", SPECS[:5])
def test_the_parts_that_are_skipped_carry_no_risk(text, monkeypatch):
    program = program_of(text)
    live, world, skipped = Tracker(program, 4, STEPS, brief=True), np.zeros((4, 6, 2, 1)), []
    quick, thorough = (Prospects(live, np.arange(2), NOBODY, CONFIG) for _ in range(2))
    monkeypatch.setattr(thorough, "_at_stake", lambda *case: skipped.append(not quick._at_stake(*case)) or True)
    for time in range(STEPS):
        feed(live, draw(time, 1, 2, 4) * [0.1, 0.5, 0.8, 1.2], restart=time == 0)
        ego = draw(time, 4, 6, 2, 64)
        np.testing.assert_array_equal(*(p.scorer(live, world, np.ones(4))(ego).value for p in (quick, thorough)))
    assert any(skipped) and not all(skipped)


@settings(max_examples=60)
@given(reference.formulas(2, constants=False, equality=False, signals=("x", "y")), st.booleans(), st.integers(1, 11))
def test_a_plan_is_unsafe_if_it_breaks_the_spec_whatever_follows(formula, repeated, seen):
    """And only then. A past operator can hide a breach in an instance that the rollout does not reach."""
    formula, steps = ("always", 0, None, formula) if repeated else formula, 12
    try:
        program = program_of(reference.text(formula))
        live = Tracker(program, 1, steps, brief=True)
    except SpecError:  # a deadline past the end
        assume(False)
    count = len(program.signals)
    past, ego = draw(seen, seen, count, 1), draw(0, 1, CONFIG.horizon, count, 64)

    def may_hold(trace):
        signals = dict(zip(program.signals, trace[: steps + 1].T.tolist(), strict=True))
        return reference.three_valued(formula, signals, steps + 1, "episode")[2] is not False

    assume(" y)" not in reference.text(formula) and may_hold(past[..., 0]))  # y against itself would tie
    feed(live, past)
    prospects = Prospects(live, np.arange(count), NOBODY, replace(CONFIG, margin=0.0))
    safe = prospects.scorer(live, np.zeros((1, CONFIG.horizon, count, 1)), np.ones(1))(ego).safe[0]
    looks_back = any(operator in reference.text(formula) for operator in reference.PAST)
    for plan in range(4):
        holds = may_hold(np.concatenate([past[..., 0], ego[0, ..., plan]]))
        assert safe[plan] == holds or (looks_back and safe[plan])


def test_risk_is_the_discounted_shortfall_in_the_worst_futures():
    program = program_of("always x > y")
    of_ego, of_movers = (np.array([program.signals.index(name)]) for name in "xy")
    live, wary = Tracker(program, 2, STEPS, brief=True), np.array([1.0, 2.0])
    feed(live, draw(0, 3, 2, 2))
    ego, world = 2 + draw(1, 2, 6, 1, 64), draw(2, 2, 6, 2, 4)
    value, safe = Prospects(live, of_ego, of_movers, CONFIG).scorer(live, world, wary)(ego)

    robustness = ego - world[:, :, of_movers[0], :, None] - CONFIG.mover_margin * wary[:, None, None, None]
    shortfall = np.einsum("h,bhsk->bsk", CONFIG.risk_discount ** np.arange(6), np.maximum(-robustness, 0))
    np.testing.assert_allclose(value, -CONFIG.caution * np.sort(shortfall, axis=1)[:, 2:].mean(1), atol=1e-5)
    np.testing.assert_array_equal(safe, (robustness >= 0).all((1, 2)))
    assert safe.any() and not safe.all()


def test_a_copy_of_a_tracker_goes_its_own_way():
    program, past, futures = program_of(SPECS[2]), draw(0, 9, 2, 3), draw(1, 2, 7, 2, 3)
    original, lanes = Tracker(program, 3, STEPS), np.arange(3)
    feed(original, past)
    trackers = original, original.copy()
    results = [feed(tracker, future, restart=False) for tracker, future in zip(trackers, futures, strict=True)]
    for tracker, future, result in zip(trackers, futures, results, strict=True):
        unbroken = Tracker(program, 3, STEPS)
        np.testing.assert_array_equal(result, feed(unbroken, np.concatenate([past, future]))[9:])
        np.testing.assert_array_equal(tracker.robustness(lanes), unbroken.robustness(lanes))


@pytest.mark.parametrize(("size", "horizon"), [(1, 1), (1, 6), (3, 11)])
def test_the_search_finds_the_best_actions_of_any_size(size, horizon):
    wanted, config = np.array([0.6, -3.0, -0.4])[:size], replace(CONFIG, horizon=horizon, iterations=4)

    def score(actions):
        assert actions.shape == (2, horizon, size, 64) and abs(actions).max() <= 1
        return Scores(-abs(actions - wanted[:, None]).sum((1, 2)), np.ones((2, 64), bool))

    plan = np.zeros((2, horizon, size))
    for step in range(20):
        plan = search(lambda actions: actions, score, plan, config, row_keys(0, [step, step], [[0], [1]])).plan
    np.testing.assert_allclose(plan, np.broadcast_to(wanted.clip(-1, 1), plan.shape), atol=0.1)
    assert (plan[0] != plan[1]).any()


def test_a_rows_actions_depend_on_the_seed_and_not_on_its_batch_mates():
    def actions(layouts, seed=0):
        envs = gym.make_vec(CROSSING, len(layouts))
        agent, (observations, _), taken = stlgym.OracleAgent(envs, seed), envs.reset(seed=layouts), []
        for _ in range(25):
            taken.append(agent.predict(observations)[0])
            observations, *_ = envs.step(taken[-1])
        return np.stack(taken, axis=1)

    (alone,) = actions([7])
    np.testing.assert_array_equal(actions([3, 4, 7])[2], alone)
    np.testing.assert_array_equal(actions([7, 5])[0], alone)
    assert (actions([7], seed=1)[0] != alone).any()
