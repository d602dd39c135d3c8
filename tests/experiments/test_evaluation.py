import gymnasium as gym
import numpy as np
import pytest
from scipy.stats import binomtest

import stlgym
from stlgym import InputError
from stlgym.agents.catalogue import make_agent
from stlgym.experiments import evaluation
from stlgym.experiments.evaluation import wilson
from stlgym.experiments.replay import picture, replay
from stlgym.experiments.results import evaluate_run, results_of
from stlgym.experiments.runs import RunConfig
from stlgym.experiments.training import train

CROSSING = "stlgym/Crossing-v0"
SHORT = {"steps": 12, "stl": "require apart: always dist(ego, movers) > 3\nrequire slow: always speed < 9"}
SHIFTS = {"tasks": [{}, {"wind": [0, 3]}, {"wind": [3, 0]}]}
STILL = make_agent("still", gym.make("CartPole-v1"))  # evaluate gives it the env at hand


def pendulum():
    return stlgym.STLWrapper(gym.make("Pendulum-v1"), "always abs(w) < 3", {"w": 2}, steps=8, stop_on_violation=True)


class Push:
    def predict(self, observation, state=None, episode_start=None, deterministic=True):
        return np.ones((len(observation), 1), np.float32), None


@pytest.mark.parametrize(("successes", "trials"), [(0, 1), (0, 100), (7, 20), (95, 100), (100, 100)])
def test_the_interval_is_wilsons(successes, trials):
    assert wilson(successes, trials) == pytest.approx(binomtest(successes, trials).proportion_ci(method="wilson"))


def test_the_worst_episodes_are_explained_across_batches(monkeypatch):
    monkeypatch.setattr(evaluation, "KEPT", 12)
    result = stlgym.evaluate(STILL, CROSSING, 60, **SHORT)
    order = np.argsort(result.robustness)
    assert 0 < result.success_rate < 1 and result.interval[0] < result.success_rate < result.interval[1]
    assert result.intervals == {"apart": result.interval, "slow": wilson(60, 60)}
    assert list(result.explanations) == result.seeds[order[:10]].tolist()
    assert list(result.actions) == result.seeds[order[:12]].tolist()
    assert [why.robustness for why in result.explanations.values()] == result.robustness[order[:10]].tolist()
    assert result.worst_robustness == pytest.approx(result.robustness[order[:3]].mean())


@pytest.mark.parametrize("options", [SHORT | {"stop_on_violation": True}, SHORT | {"shifts": SHIFTS}])
def test_an_id_a_function_and_an_env_give_the_same_episodes(options):
    by_id = stlgym.evaluate(STILL, CROSSING, 7, **options)
    for env in (lambda: gym.make(CROSSING, **options), gym.make(CROSSING, **options)):
        result = stlgym.evaluate(STILL, env, 7)
        for name in ("seeds", "successes", "robustness", "returns", "costs", "tasks"):
            np.testing.assert_array_equal(getattr(result, name), getattr(by_id, name))


def test_a_wrapped_env_plays_in_batches_as_it_does_alone():
    batched, alone = stlgym.evaluate(Push(), pendulum, 30), stlgym.evaluate(Push(), pendulum(), 30)
    assert 0 < batched.success_rate < 1 and len({len(actions) for actions in batched.actions.values()}) > 1
    np.testing.assert_array_equal(batched.robustness, alone.robustness)
    np.testing.assert_array_equal(batched.returns, alone.returns)
    assert not next(iter(batched.explanations.values())).satisfied


def test_tasks_are_taken_in_turn_unless_one_is_pinned():
    result = stlgym.evaluate(STILL, CROSSING, 30, steps=5, stl="always speed < 0.1", shifts=SHIFTS)
    assert result.by_task == {0: (10, 10), 1: (0, 10), 2: (0, 10)}
    assert stlgym.evaluate(STILL, CROSSING, 3, shifts=SHIFTS, task=2, **SHORT).tasks.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (CROSSING, {"episodes": True}, "episodes must be"),
        (CROSSING, {"seed": False}, "seed must be"),
        ("stlgym/Crosing-v0", {}, "Crossing"),
        ("Pendulum-v1", {}, "under STLWrapper"),
        (lambda: gym.make("Pendulum-v1"), {}, "with a spec"),
        (None, {}, "with a spec"),
        (pendulum, {"steps": 3}, "go with an env's id"),
        (lambda env=pendulum(): env, {}, "same env twice"),  # noqa: B008
        (lambda: gym.make(CROSSING, max_episode_steps=2), {}, "cut an episode off"),
    ],
)
def test_bad_arguments_are_named(env, options, message):
    with pytest.raises(InputError, match=message):
        stlgym.evaluate(STILL, env, **options)


@pytest.mark.parametrize("agent", ["world-model", "random"])
def test_a_replay_is_the_very_episode_that_was_scored(tmp_path, agent):
    settings = {"planner": {"plans": 64, "horizon": 5}} if agent == "world-model" else {}
    options = {"steps": 24, "movers": 3, "shifts": SHIFTS}
    stl = "eventually inside(ego, goal) and always dist(ego, movers) > 0.4"
    run = train(RunConfig(agent, CROSSING, options, stl, 23, device="cpu", settings=settings), tmp_path)
    result = evaluate_run(run, 3, options={"steps": 10})
    for row in result.episodes().to_dict("records"):
        env = result.recipe.make()
        moments = list(replay(result, row["seed"], env, run.load_agent(env)))
        assert (len(moments), moments[-1].info["robustness"]) == (11, row["robustness"])
        assert agent == "random" or moments[3].state.overlay().plans.shape == (64, 5, 2)
    assert picture(result, row["seed"]).shape == (480, 800, 3)


def test_evaluations_are_kept_apart_and_damage_is_named(tmp_path):
    run = train(RunConfig("still", CROSSING, {"steps": 5}, SHORT["stl"]), tmp_path)
    first, second = evaluate_run(run, 4), evaluate_run(run, 4, stl="require parked: always speed < 1")
    assert [list(result.summary["requirements"]) for result in results_of(run)] == [["apart", "slow"], ["parked"]]
    seed = first.summary["worst"][0]["seed"]
    assert first.actions(seed).shape == (5, 2) and first.actions(7) is None
    (first.folder / "episodes.csv").write_bytes((second.folder / "episodes.csv").read_bytes())
    with pytest.raises(InputError, match="no longer plays"):
        picture(first, seed)
    for name in ("episodes.csv", "actions.npz"):
        (second.folder / name).write_bytes((second.folder / name).read_bytes()[:-12])
    for read in (second.episodes, lambda: second.actions(seed)):
        with pytest.raises(InputError, match="is damaged"):
            read()
