import json
import os
import shlex

import pytest
from PIL import Image

from stlgym.cli.main import main
from stlgym.experiments.runs import Run

TASK = "Crossing --set steps=6 --set movers=2 --stl 'param top = 0.05\nrequire `[slow]`: always speed < top'"
PPO = "--setting envs.count=2 --setting ppo.n_steps=4 --setting ppo.batch_size=8 --steps 8"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        assert main(shlex.split(line)) == code
        printed = capsys.readouterr()
        return printed.err if code else printed.out

    return run


def test_train_eval_and_the_replay_that_eval_suggests(run, tmp_path):
    (tmp_path / "mine.toml").write_text("[planner]\nplans = 64\nhorizon = 9\n[training]\nsteps = 12\n")
    printed = run(f"train world-model {TASK} --preset mine.toml --setting planner.horizon=3 --seed 2 --out 'my run'")
    assert "12 steps" in printed and "2 of 2 episodes broke the spec" in printed
    planner = Run("my run").load_agent().planner
    assert (planner.plans, planner.horizon) == (64, 3)
    (tmp_path / "mine.toml").unlink()
    assert "18 steps" in run("train --resume --out 'my run' --steps 18")

    printed = run("eval 'my run' --episodes 3 --param top=-1")
    assert all(words in printed for words in ("[slow]", "0% to 56.1%", "worst 5%", "3 of 3 episodes", "fails by"))
    summary = json.loads(run("eval 'my run' --episodes 2 --stl 'always speed < 9' --json"))
    assert (summary["evaluation"], summary["success_rate"], summary["training"]["step"]) == (2, 1, 18)

    command = printed.splitlines()[-1].partition("stlgym ")[2]
    assert "violated [slow]" in run(f"{command} --out worst.gif")
    with Image.open("worst.gif") as gif:
        assert gif.n_frames >= 7
    run("train --resume --out 'my run' --steps 19")
    assert "evaluation 2, without rollouts" in run(f"render 'my run' --seed {summary['worst'][0]['seed']}")
    assert "a new episode" in run("render 'my run' --seed 5")
    assert "no episode with seed 6" in run("render 'my run' --seed 6 --evaluation 1", 2)


def test_the_same_command_with_resume_starts_or_goes_on(run):
    for _ in range(2):
        assert "stlgym eval runs/ppo-crossing-0" in run(f"train ppo {TASK} {PPO} --resume")
    assert Run("runs/ppo-crossing-0").progress()["step"].tolist() == [0, 8]
    assert "another spec" in run("eval runs/ppo-crossing-0 --stl 'always speed < 1'", 2)
    assert "add --resume" in run(f"train ppo {TASK} {PPO}", 2)
    for place in ("runs", "runs/ppo-crossing-0/run.json"):
        assert "such as runs/ppo-crossing-0" in run(f"eval {place}", 2)


def test_resuming_after_an_edit_says_that_the_edit_does_not_count(run, tmp_path, capsys):
    for limit, noted in ((1, False), (1, False), (2, True)):
        (tmp_path / "mine.stl").write_text(f"always speed < {limit}")
        assert main(shlex.split("train still Crossing --stl mine.stl --resume")) == 0
        assert ("keeps the scenario and spec" in capsys.readouterr().err) == noted


def test_a_read_only_folder_is_refused_before_the_work(run, monkeypatch):
    run("train still Crossing --out run")
    access = os.access  # real permissions would not hold back root
    monkeypatch.setattr(os, "access", lambda path, *a, **k: os.path.isabs(path) and access(path, *a, **k))
    for line in ("train still Crossing", "eval run --episodes 1000000", "render run", "report run", "sweep any.toml"):
        assert "is read-only" in run(line, 2)


def test_a_preset_with_an_invisible_character_shows_it(run, tmp_path):
    (tmp_path / "mine.toml").write_text("[planner]\nplans =\N{NO-BREAK SPACE}64\n", encoding="utf-8")
    assert r"'plans =\xa064'" in run("train oracle Crossing --preset mine.toml", 2)


def test_another_env_runs_under_a_spec_on_its_observation(run):
    run(f"train ppo Pendulum-v1 --stl 'always abs(w) < 0.1' --signal w=2 --set steps=4 --set g=3 {PPO} --out run")
    env = Run("run").make_env()
    assert (env.steps, env.unwrapped.g, len(Run("run").episodes())) == (4, 3, 2)
    assert "abs(w) < 0.1 fails" in run("eval run --episodes 3")
    assert "replaying evaluation 1" in run("render run --seed 1000000000002")


def test_infinite_robustness_is_valid_json(run):
    run("train still Crossing --set steps=2 --stl true --out run")
    summary = json.loads(run("eval run --episodes 1 --json"), parse_constant=pytest.fail)
    assert summary["mean_robustness"] == "inf" and "inf on average" in run("eval run --episodes 1")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "name an agent and an env"),
        ("train world_model Crossing", "did you mean 'world-model'"),
        ("train ppo Crosing", "did you mean 'Crossing-v0'"),
        ("train world-model Pendulum-v1", "--signal"),
        ("train world-model Pendulum-v1 --signal w=2", "--stl"),
        ("train world-model Pendulm-v1 --signal w=2 --stl 'w < 1'", "Pendulum"),
        ("train world-model Crossing --steps -1", "steps must be"),
        ("train world-model Crossing --seed -1", "seed must be"),
        ("train world-model Crossing --device tpu", "device must be"),
        ("train world-model Crossing --setting plans=64", "TABLE.NAME=VALUE"),
        ("train world-model Crossing --setting planner.plan=64", "did you mean 'plans'"),
        ("train world-model Crossing --setting seed.x=1", "not a table"),
        ("train world-model Crossing --set planner.plans=64", "--setting planner.plans=64"),
        ("train world-model Crossing --preset missing.toml", "cannot read the preset"),
        ("train world-model Crossing --set steps=2020-01-01", "only numbers, text"),
        ("train still Crossing --setting planner.plans=64", "no settings"),
        ("train still Crossing --stl 'always sped < 1'", "did you mean 'speed'"),
        ("train still Crossing --stl specs/mine.txt", "cannot read the spec 'specs/mine.txt'"),
        ("train still mine.stl", "give the spec with --stl"),
        ("train --resume --out nowhere", "not a run folder"),
        ("eval .", "has no run.json"),
        ("render .", "has no run.json"),
        ("render runs/missing", "no such folder"),
        ("render Crossing --evaluation 1", "goes with a run folder"),
    ],
)
def test_bad_input_gets_one_message_and_writes_nothing(run, tmp_path, line, message):
    assert message in run(line, 2)
    assert not list(tmp_path.iterdir())
