import copy
import os
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest

from stlgym import Spec
from stlgym.agents.catalogue import make_agent
from stlgym.envs.registration import catalogue
from stlgym.envs.timelines import Timelines, first_failure
from stlgym.envs.view import View
from stlgym.errors import InputError
from stlgym.experiments.episodes import episode_frames, play_episode
from stlgym.render.scene import Overlay

NAN, INF = np.nan, np.inf


def make(name="Crossing", **keywords):
    return gym.make(f"stlgym/{name}-v0", render_mode="rgb_array", **keywords).unwrapped


def played(env, agent="straight", seed=0):
    return list(play_episode(env, make_agent(agent, env, seed), seed))


def margins_of(timelines, x):
    values = np.array([Spec(label).trace({"x": x}) for label in timelines.program.labels]).reshape(-1, len(x))
    return timelines.margins(values.T[..., None])[0]


@pytest.mark.parametrize(
    ("text", "expected", "deadline"),
    [
        ("always x > 0", [-3, -1, -2, 2, 1], None),
        ("always[1,2] x > 0", [NAN, -1, -2, NAN, NAN], 2),
        ("eventually[0,2] x > 0", [-3, -1, -1, -1, -1], 2),
        ("eventually always[0,1] x > 0", [-INF, -3, -2, -2, 1], None),
        ("always eventually[0,1] x > 0", [-1, -1, 2, 2, 1], None),
        ("(always x < 2) and (eventually x > -2)", [-1, 1, 1, 0, 1], None),
        ("true", [INF] * 5, None),
    ],
)
def test_margins(text, expected, deadline):
    timelines = Timelines(Spec(text, ends="episode"), ("x",), 10)
    margins_of(timelines, np.array([7.0, 8.0]))  # an earlier episode leaves nothing behind
    timelines.restart()
    x = np.array([-3.0, -1, -2, 2, 1])
    margins_of(timelines, x[:3])
    np.testing.assert_array_equal(margins_of(timelines, x), expected)
    assert timelines.deadlines == [deadline]


def test_a_long_episodes_margins_do_not_depend_on_when_they_were_asked_for():
    spec, x = Spec("eventually x > 0", ends="episode"), np.arange(1500.0)
    often, once = Timelines(spec, ("x",), 2000), Timelines(spec, ("x",), 2000)
    for end in range(1, 1500, 7):
        margins_of(often, x[:end])
    assert np.array_equal(margins_of(often, x), margins_of(once, x))
    assert margins_of(once, x)[-1] == x[-1]


@pytest.mark.parametrize(
    ("text", "step", "label"),
    [
        ("always p > 0", 2, "p > 0"),
        ("eventually[0,3] q > 0", 3, "q > 0"),
        ("eventually q > 0", 5, "q > 0"),
        ("p > 0 until q > 0", 2, "p > 0"),
        ("always (p > 0 -> eventually[0,1] q > 0)", 1, "q > 0"),
        ("(always p > 0) and (eventually q > 0)", 2, "p > 0"),
        ("eventually (p < 0 and eventually q > 0)", 5, "q > 0"),
        ("false", 0, None),
    ],
)
def test_the_first_failure_is_found_and_blamed(text, step, label):
    signals = {"p": np.array([1.0, 1, -1, 1, -5, 1]), "q": np.full(6, -9.0)}
    spec = Spec(text, ends="episode")
    found, predicate = first_failure(spec, 0, signals, 5)
    assert (found, None if predicate is None else spec.program().labels[predicate]) == (step, label)


@pytest.mark.parametrize("env_id", catalogue())
@pytest.mark.parametrize("agent", ["straight", "random"])
def test_the_panel_agrees_with_the_environment(env_id, agent):
    env = gym.make(env_id, render_mode="rgb_array").unwrapped
    moments = played(env, agent)
    scene, costs = View(env).scene(), np.array([moment.info["costs"] for moment in moments])
    assert scene.over and scene.step == len(moments) - 1
    assert min(row.value for row in scene.requirements) == moments[-1].info["robustness"]
    for row, cost in zip(scene.requirements, costs.T, strict=True):
        assert row.verdict == (not cost.any())
        assert (row.violation and row.violation.step) == (np.flatnonzero(cost)[0] if cost.any() else None)
    assert len(np.unique(env.render().reshape(-1, 3)[::7] @ [65536, 256, 1])) > 100


def test_a_violation_names_the_mover_that_came_too_near():
    env = make(stl="require apart: always dist(ego, movers) > 2")
    played(env, "still")
    (row,), signals = View(env).scene().requirements, env.signals()
    places = np.array([[signals[f"{name}.{axis}"] for axis in "xy"] for name in env.scenario.mover_names])
    gaps = np.hypot(places[:, 0] - signals["ego.x"], places[:, 1] - signals["ego.y"])
    step = np.flatnonzero(gaps.min(0) <= 2)[0]
    mover = gaps[:, step].argmin()
    assert row.text == "always dist(ego, movers) > 2"
    assert (row.violation.step, row.violation.culprit) == (step, f"movers.{mover}")
    assert row.violation.mover == tuple(places[mover, :, step])


def test_the_scene_holds_the_true_modes_dropouts_and_roles():
    env = make(dropout=0.5)
    played(env, "still")
    movers, signals = View(env).scene().movers, env.signals()
    assert movers.modes.tolist() == [signals[f"movers.{rank}.mode"][-1] for rank in range(8)]
    assert movers.seen.tolist() == [signals[f"movers.{rank}.seen"][-1] for rank in range(8)]
    env = make("Delivery")
    env.reset(seed=0)
    roles = {shape.name: shape.role for shape in View(env).scene().layout.shapes}
    assert (roles["a"], roles["hazards"], roles["zone"]) == ("target", "hazard", "zone")


def test_a_frame_depends_on_the_state_alone():
    env = make("ReachAvoid", steps=60, params={"deadline": 3})
    for seed in (1, 2):
        *_, last = episode_frames(env, play_episode(env, make_agent("straight", env), seed))
    assert np.array_equal(copy.deepcopy(env).render(), last)


def test_a_frame_in_mid_episode_copies_no_signals(monkeypatch):
    env = make(stl="always speed < 0.5 and eventually speed > 9")
    env.reset(seed=0)
    for _ in range(5):
        env.step([1, 0])
    first = env.render()  # which looks for the violation, once
    monkeypatch.setattr(env, "signals", None)
    env.step([1, 0])
    assert not np.array_equal(env.render(), first)


def test_every_kind_of_shape_and_an_empty_group_can_be_drawn_and_blamed():
    shapes = {
        "walls": {"kind": "wall", "count": 2, "length": 2.0},
        "spot": {"kind": "point"},
        "crate": {"kind": "box", "width": 1.0, "height": 0.5},
    }
    rules = "".join(f"require {name}_far: always dist(ego, {name}) > 99\n" for name in (*shapes, "movers"))
    env = make(stl=rules, shapes=shapes, movers=0, steps=2)
    played(env, "still")
    culprits = [row.violation and row.violation.culprit for row in View(env).scene().requirements]
    assert culprits[0] in ("walls.0", "walls.1") and culprits[1:] == ["spot", "crate", None]
    assert env.render().shape == (480, 800, 3)


def test_a_frame_shows_the_plan_made_from_its_own_sample():
    class Counter:
        def __init__(self, count):
            self.count = count

        def predict(self, observation, state, episode_start, deterministic):
            return np.zeros((1, 2), np.float32), Counter(0 if episode_start[0] else state.count + 1)

        def overlay(self):
            return Overlay(chosen=np.zeros((3, 2)), expert=self.count)

    env = make(stl="always speed < 1", steps=3)
    seen = [(env.overlay, moment.over) for moment in play_episode(env, Counter(9), 0, caption="Hello")]
    assert [(overlay.expert, overlay.chosen is None, over) for overlay, over in seen] == [
        (0, False, False),
        (1, False, False),
        (2, False, False),
        (2, True, True),
    ]
    assert {overlay.caption for overlay, _ in seen} == {"Hello"}


def test_an_overlay_of_the_wrong_type_is_refused():
    env = make()
    env.reset()
    env.overlay = {"caption": "Hello"}
    with pytest.raises(InputError, match="Overlay or None, not dict"):
        env.render()


def test_closing_one_environment_leaves_another_rendering():
    first, second, human = make(), make(), gym.make("stlgym/Crossing-v0", render_mode="human")
    pendulum = gym.make("Pendulum-v1", render_mode="rgb_array")  # its close() quits pygame
    for env in (first, second, human, pendulum):
        env.reset(seed=0)
        env.render()
    first.step(np.ones(2))
    expected = first.render()
    for env in (first, human, pendulum):
        env.close()
    second.step(np.ones(2))
    assert np.array_equal(second.render(), expected) and expected.std() > 10


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_human_mode_runs_without_a_display_and_says_so():
    code = (
        "import gymnasium as g; e = g.make('stlgym:stlgym/Escort-v0', render_mode='human'); e.reset(); e.step([0, 0])"
    )
    bare = {key: value for key, value in os.environ.items() if "DISPLAY" not in key and not key.startswith("SDL_")}
    result = subprocess.run([sys.executable, "-c", code], env=bare, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "")
    assert result.stderr.startswith("There is no display") and result.stderr.count("\n") == 1
