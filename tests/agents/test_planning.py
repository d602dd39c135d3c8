import gymnasium as gym
import numpy as np
import pytest

import stlgym
from stlgym import InputError
from stlgym.agents.catalogue import make_agent
from stlgym.experiments.episodes import play_episode

TASKS = [f"stlgym/{name}-v0" for name in ("ReachAvoid", "Crossing", "Delivery", "Patrol", "Escort", "IceRun")]


def score(name, env_id, episodes=2, **options):
    return stlgym.evaluate(make_agent(name, gym.make(env_id, **options)), env_id, episodes, seed=5, **options)


@pytest.mark.parametrize("env_id", TASKS)
def test_success_pays_most_and_trying_pays_more_than_parking(env_id):
    oracle, straight, still = (score(name, env_id) for name in ("oracle", "straight", "still"))
    assert oracle.successes.any() and not still.successes.any()  # rounding may send one episode another way
    assert oracle.returns[oracle.successes].min() > max([*straight.returns[~straight.successes], *still.returns])
    assert straight.returns.mean() > still.returns.mean()


def test_ending_early_never_pays():
    stopped, went_on = (score("straight", TASKS[0], 8, stop_on_violation=stops) for stops in (True, False))
    assert not stopped.successes.any()
    assert (stopped.returns < went_on.returns).all()


@pytest.mark.parametrize(
    "goal",
    [
        "eventually (inside(ego, c) and eventually always[0,1] inside(ego, a))",
        "(not inside(ego, a) until inside(ego, b)) and eventually inside(ego, a)",
        "eventually (inside(ego, key) and eventually (inside(ego, a) or inside(ego, b)))",
        "always[9,10] inside(ego, b)",
    ],
)
def test_the_oracle_solves_a_spec_that_nobody_planned_for(goal):
    assert score("oracle", "stlgym/Delivery-v0", 3, stl=goal).successes.sum() >= 2


@pytest.mark.parametrize(
    ("env_id", "options", "top"), [(TASKS[0], {"discrete": True}, 4), ("Pendulum-v1", {}, 2), ("CartPole-v1", {}, 1)]
)
def test_random_and_still_act_in_the_envs_own_space(env_id, options, top):
    env = gym.make(env_id, **options)
    random, still, (observation, _) = make_agent("random", env), make_agent("still", env), env.reset(seed=0)
    drawn = random.predict(np.tile(observation, (200, 1)))[0]
    assert all(action in env.action_space for action in (*drawn, random.predict(observation)[0]))
    assert drawn.max() > 0.9 * top
    assert still.predict(observation)[0] in env.action_space and not still.predict(observation)[0].any()


def test_evaluation_replays_from_its_seeds():
    result, env = score("straight", TASKS[1], 3), gym.make(TASKS[1])
    *_, last = play_episode(env, make_agent("straight", env), int(result.seeds[2]))
    assert last.info["robustness"] == result.robustness[2]
    assert result.seeds.min() > 2**32 and result.satisfaction["avoid"] == 0


def test_predict_is_repeatable_and_needs_no_state_in_a_plain_loop():
    env = gym.make(TASKS[2])
    with_state, without = make_agent("oracle", env), make_agent("oracle", env)
    (observation, _), state = env.reset(seed=0), None
    for _ in range(60):
        again, _ = with_state.predict(observation, state)
        action, state = with_state.predict(observation, state)
        np.testing.assert_array_equal(action, again)
        np.testing.assert_array_equal(action, without.predict(observation)[0])
        observation, *_ = env.step(action)
    overlay = state.overlay()
    assert overlay.plans.shape == (128, 20, 2) and overlay.safe.any()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make_agent("oracel", None), "did you mean 'oracle'"),
        (lambda: make_agent("oracle", gym.make("Pendulum-v1")), "needs an stlgym env"),
        (lambda: make_agent("oracle", gym.make(TASKS[0], discrete=True)), "continuous actions"),
        (lambda: make_agent("oracle", gym.wrappers.NormalizeObservation(gym.make(TASKS[0]))), "leave out wrappers"),
        (lambda: make_agent("oracle", gym.make(TASKS[1], stl="always movers.0.mode < 9")), "'movers.0.mode'"),
        (lambda: make_agent("oracle", gym.make(TASKS[0])).predict(np.full(99, np.nan)), "finite"),
        (lambda: stlgym.OracleAgent(gym.make(TASKS[0]), planner={"plan": 64}), "did you mean 'plans'"),
        (lambda: stlgym.OracleAgent(gym.make(TASKS[0]), planner={"plans": 100}), "planner.plans.*multiple of 64"),
        (lambda: stlgym.OracleAgent(gym.make(TASKS[0]), planer={}), "did you mean 'planner'"),
        (lambda: stlgym.OracleAgent(gym.make(TASKS[0]), preset="missing.toml"), "missing.toml"),
        (lambda: stlgym.OracleAgent(gym.make(TASKS[0]), preset={"planner": {}}), "path of a TOML file"),
        (lambda: stlgym.OracleAgent(gym.make(TASKS[0]), plans=256), "setting of the table planner"),
        (lambda: stlgym.OracleAgent(gym.make(TASKS[0]), planner=256), "must be a table"),
        (lambda: stlgym.OracleAgent(gym.make(TASKS[0]), planner={"horizon": True}), "cannot be true or false"),
        (lambda: stlgym.OracleAgent(gym.make(TASKS[0]), planner={"plans": 8192, "horizon": 99}), "8192 x 99"),
        (lambda: stlgym.evaluate(None, TASKS[0], episodes=0), "episodes must be"),
        (lambda: stlgym.evaluate("oracle", TASKS[0]), "takes an agent"),
        (lambda: stlgym.evaluate(make_agent("still", gym.make(TASKS[0])), "Pendulum-v1", 1), "stlgym's envs"),
        (lambda: make_agent("still", TASKS[0]), "needs an env"),
        (lambda: make_agent("random", gym.make(TASKS[0]), -1), "seed must be"),
        (lambda: make_agent("random", env := gym.make(TASKS[0])).predict(env.reset(seed=0)), "without the info"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_predict_refuses_what_it_would_misread():
    env = gym.make(TASKS[0])
    agent, (observation, _) = make_agent("straight", env), env.reset(seed=0)
    normalised = observation.copy()
    normalised[env.unwrapped.slices["clock"]] = -1.2
    for arguments, message in [
        ((gym.make(TASKS[1]).reset()[0],), "call set_env"),
        ((gym.make(TASKS[0], stl="always speed < 1").reset()[0],), "call set_env"),
        ((observation[None][:0],), "shape"),
        ((normalised,), "clock"),
        ((env.reset(seed=0),), "without the info"),
        ((observation, (1, 2)), "state must be"),
        ((np.stack([observation] * 3), None, [True, False]), "2 flags for 3"),
    ]:
        with pytest.raises(InputError, match=message):
            agent.predict(*arguments)


def test_plans_on_which_a_predicate_is_undefined_are_avoided():
    stl = "always sqrt(1.2 - speed) > 0.1 and eventually ego.x > -2"
    assert score("oracle", TASKS[0], stl=stl, steps=60).successes.all()


def test_a_preset_may_be_named_from_the_catalogue_unless_the_user_has_such_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = gym.make(TASKS[0])
    assert stlgym.OracleAgent(env, preset="oracle.toml").planner == stlgym.OracleAgent(env).planner
    (tmp_path / "oracle").write_text("[planner]\nhorizon = 7\n")
    assert stlgym.OracleAgent(env, preset="oracle").planner.horizon == 7


def test_a_preset_file_overrides_the_catalogue(tmp_path):
    (tmp_path / "mine.toml").write_bytes(b"\xef\xbb\xbf[planner]\r\nhorizon = 7\r\nplans = 64\r\n")
    agent = stlgym.OracleAgent(gym.make(TASKS[0]), preset=tmp_path / "mine.toml", planner={"plans": 192})
    assert (agent.planner.horizon, agent.planner.plans, agent.planner.iterations) == (7, 192, 2)
