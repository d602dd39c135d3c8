"""The commands list, record, render and play."""

import json
from importlib.resources import files

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from stlgym.cli.main import main
from stlgym.cli.play import action_for
from stlgym.cli.task import Task
from stlgym.envs.registration import catalogue
from stlgym.sim.loading import load_scenario

SHORT = ["--stl", "always speed < 1", "--set", "steps=5", "--agent", "random"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path):
    if path.endswith(".csv"):
        return pd.DataFrame(np.genfromtxt(path, None, delimiter=",", names=True, deletechars=""))
    with np.load(path) as file:
        return pd.DataFrame({name: file[name][()] for name in file})


def assert_check_agrees(capsys, spec, log):
    table = read(log)
    capsys.readouterr()
    code = main(["check", str(spec), log, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert code == int(not table["success"].all())
    for found, (_, rows) in zip(report["episodes"], table.groupby("episode"), strict=True):
        assert found["satisfied"] == rows["success"].iloc[0]
        assert float(found["robustness"]) == rows["robustness"].iloc[0]
        for requirement in found["requirements"]:
            assert requirement["satisfied"] == (rows[f"cost.{requirement['name']}"].sum() == 0)
            assert float(requirement["robustness"]) == rows[f"robustness.{requirement['name']}"].iloc[0]


def test_list_names_every_id(capsys):
    assert main(["list"]) == 0
    listed = {word for word in capsys.readouterr().out.split() if word.startswith("stlgym/")}
    assert listed == {env_id for env_id in gym.registry if env_id.startswith("stlgym/")}


@pytest.mark.parametrize("log", ["log.npz", "log.csv"])
@pytest.mark.parametrize(("env_id", "name"), catalogue().items())
def test_check_gives_the_environments_own_verdicts(capsys, env_id, name, log):
    agent = "straight" if log.endswith("npz") else "random"
    assert main(["record", env_id, "--agent", agent, "--episodes", "2", "--out", log]) == 0
    assert_check_agrees(capsys, load_scenario(name).stl, log)


@pytest.mark.parametrize("log", ["log.npz", "log.csv"])
def test_check_follows_changed_parameters_and_time_steps(capsys, log):
    changes = ["--param", "limit=0.2", "--param", "deadline=2.97", "--set", "dt=0.03", "--set", "hazards=0"]
    assert main(["record", "ReachAvoid", *changes, "--agent", "random", "--episodes", "2", "--out", log]) == 0
    assert read(log)["cost.speed_limit"].any()
    assert_check_agrees(capsys, files("stlgym_specs") / "reach_avoid.stl", log)


def test_a_recording_replays_from_its_seed_and_actions_in_either_format():
    for log in ("log.npz", "log.csv"):
        assert main(["record", "Crossing-v0", "--agent", "random", "--seed", "7", "--episodes", "2", "--out", log]) == 0
    table = read("log.csv")
    pd.testing.assert_frame_equal(table, read("log.npz"), check_exact=True, check_dtype=False)
    assert table.iloc[0][["ends", "format", "time"]].tolist() == ["episode", 1, 0]
    rows = table[table["episode"] == 1]
    env = gym.make("stlgym/Crossing-v0")
    env.reset(seed=8)
    rewards = [env.step(action)[1] for action in rows[["action.0", "action.1"]].to_numpy()[1:]]
    assert set(rows["seed"]) == {8} and rows["reward"].tolist() == [0, *rewards]
    for name, values in env.unwrapped.signals().items():
        assert np.array_equal(rows[name], values), name
    assert set(rows["movers.0.seen"]) == {0, 1} and len(set(rows["movers.0.mode"])) > 1


def test_render_draws_the_oracle_into_a_gif_named_after_the_scenario(capsys):
    assert main(["render", "crossing", "--stl", "always speed < 1", "--set", "steps=5"]) == 0
    assert capsys.readouterr().out == "seed 0: satisfied (0.5 s)\nwrote 21 frames to crossing.gif\n"
    with Image.open("crossing.gif") as gif:
        assert (gif.size, gif.n_frames) == ((800, 480), 21)


@pytest.mark.parametrize(("command", "name"), [("record", "crossing.npz"), ("render", "crossing.gif")])
def test_nothing_is_overwritten_unasked(tmp_path, capsys, command, name):
    (tmp_path / name).write_bytes(b"mine")
    assert main([command, "Crossing", *SHORT]) == 2
    assert "--force" in capsys.readouterr().err and (tmp_path / name).read_bytes() == b"mine"
    assert main([command, "Crossing", *SHORT, "--force"]) == 0
    assert [path.stat().st_size > 1000 for path in tmp_path.iterdir()] == [True]


def test_a_scenario_file_and_overrides(tmp_path):
    (tmp_path / "mine.toml").write_text('stl = "always speed < 1"\n[movers]\ncount = 2\n[leader]\n')
    settings = ["vehicle=car", "movers.count = 3", "movers.speed=[1, 2]", "dropout=.5", "leader=none"]
    scenario = Task("mine.toml", set=settings).make().unwrapped.scenario
    assert (scenario.vehicle.kind, scenario.movers.count, scenario.movers.speed) == ("car", 3, (1, 2))
    assert (scenario.sensing.dropout, scenario.leader) == (0.5, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("record Crosing-v0", "did you mean 'Crossing-v0'"),
        ("record stlgym/Scenario-v0", "give its path"),
        ("record missing.toml", "no scenario file"),
        ("record Crossing --seed -1", "--seed must be"),
        ("record Crossing --episodes 0", "--episodes must be"),
        ("record Crossing --episodes 900000", "or to a .csv"),
        ("record Crossing --out a.txt", "must end in .npz or .csv"),
        ("record Crossing --out nowhere/a.csv", "no folder"),
        ("record Crossing --set movers", "takes a name and a value"),
        ("record Crossing --set mover=3", "did you mean 'movers'"),
        ("record Crossing --set movers=3 --set movers.reckless=1", "clashes"),
        ("record Crossing --set movers=3 --set movers=4", "twice"),
        ("record Crossing --set render_mode=human", "cannot change"),
        ("render Crossing --set max_episode_steps=5", "length is steps="),
        ("record Crossing --set gap=1", "--param"),
        ("record Crossing --set self=1", "unknown keyword 'self'"),
        ("record Crossing --out ~draft/a.csv", "no folder"),
        ("render Crossing --fps 1e9", "at most 1000"),
        ("record Crossing --param gaps=1", "did you mean 'gap'"),
        ("record Crossing --param gap=wide", "must be a number"),
        ("render Crossing --out a.avi", "must end in .gif or .mp4"),
        ("render Crossing --fps nan", "fps must be"),
        ("render Crossing --stl missing.stl", "cannot read the spec"),
        ("play Crossing", "no display"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(tmp_path, capsys, monkeypatch, arguments, message):
    monkeypatch.setattr("stlgym.render.window.has_display", lambda: False)
    assert main(arguments.split()) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("keys", "car", "action"),
    [
        (set(), False, (0, 0)),
        ({"up", "d"}, False, (0.5**0.5, 0.5**0.5)),
        ({"left", "right", "s", "left shift"}, False, (0, -0.45)),
        ({"up", "left"}, True, (1, 1)),
    ],
)
def test_keys_become_actions(keys, car, action):
    assert action_for(keys, car) == pytest.approx(action)
