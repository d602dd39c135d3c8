import json
import multiprocessing
import os
import shutil
import signal
import sys
from dataclasses import replace

import pandas as pd
import pytest
import torch

from stlgym import InputError
from stlgym.agents.checkpoint import read_checkpoint
from stlgym.cli.main import main
from stlgym.experiments import training
from stlgym.experiments.journal import Journal
from stlgym.experiments.runs import Run, RunConfig
from stlgym.experiments.training import describe, train

STL = "require apart: always dist(ego, movers) > 3\nrequire arrive: eventually inside(ego, goal)"
SHIFTS = {"tasks": [{}, {"rotation": 120}], "order": [0, 1], "every": 77, "when": "within"}
SMALL = {"planner": {"plans": 64, "horizon": 4, "iterations": 1, "futures": 2}, "movers": {"batch": 4}}
CONFIG = RunConfig("world-model", "Crossing", {"steps": 20, "movers": 2, "shifts": SHIFTS}, STL, 140, 3, "cpu", SMALL)
PPO = RunConfig(
    "ppo",
    "ReachAvoid",
    {"steps": 10},
    "always speed < 0.2",
    96,
    device="cpu",
    settings={"envs": {"count": 4, "stop_on_violation": False}, "ppo": {"n_steps": 8, "batch_size": 32}},
)
STILL = RunConfig("still", "Crossing")
forks = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(), reason="forks after autograd, which only Linux's CPU allows"
)


@pytest.fixture(scope="module", autouse=True)
def frequent_checkpoints():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training, "CHECKPOINT_SECONDS", 0)
        patch.setattr(training, "CHECKPOINT_SHARE", float("inf"))
        patch.setattr("stlgym.experiments.journal._next_row", lambda step: (step // 10 + 1) * 10)
        yield


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, frequent_checkpoints):
    return train(CONFIG, tmp_path_factory.mktemp("run"))


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken.folder, tmp_path / "copy")


def assert_same(run, other):
    for name in ("episodes.csv", "routing.csv", "agent.safetensors"):
        assert (run.folder / name).read_bytes() == (other.folder / name).read_bytes(), name
    totals = ["step", "episodes", "violations", "cost"]
    pd.testing.assert_frame_equal(run.progress()[totals], other.progress()[totals])
    assert run.finished and run.progress()["cpu_seconds"].is_monotonic_increasing
    assert sorted(os.listdir(run.folder)) == sorted(os.listdir(other.folder))


def in_a_process(folder, step, mishap):
    """Run `stlgym train` in a child that meets the mishap at a step, and give its exit code."""

    def child():
        note = Journal.note

        def note_or_fail(journal, lesson):
            if lesson.step == step:
                mishap()
            return note(journal, lesson)

        torch.set_num_threads(1)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        Journal.note = note_or_fail
        with pytest.raises(ZeroDivisionError):
            train(CONFIG, folder, on_progress=lambda progress: progress.step and 1 / 0)
        os._exit(main(["train", "--resume", "--out", str(folder)]))

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(600)
    return process.exitcode


def fill_the_disk():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))  # room for the logs, and none for a checkpoint
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115


def kill_within_a_checkpoint():
    os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def test_the_logs_add_up_and_follow_the_stream_of_tasks(unbroken):
    episodes, last = unbroken.episodes(), unbroken.progress().iloc[-1]
    assert episodes["step"].tolist() == list(range(20, 141, 20))
    assert (last["episodes"], last["violations"]) == (7, (1 - episodes["success"]).sum())
    assert last["cost"] == episodes["cost"].sum() == episodes[["cost.apart", "cost.arrive"]].sum(axis=None) > 0
    assert episodes["task"].tolist() == [0, 0, 0, 0, 1, 1, 1]
    routing = unbroken.routing()
    assert routing[routing["task"].diff() != 0]["step"].tolist() == [1, 78]
    assert routing["expert"].max() == 1
    assert (unbroken.folder / "training.png").stat().st_size > 10_000


@forks
@pytest.mark.parametrize(
    ("step", "mishap", "code", "kept"),
    [
        (95, lambda: os.kill(os.getpid(), signal.SIGINT), 130, 80),  # saved amid a suspected shift
        (45, kill_within_a_checkpoint, -9, 40),
        (125, fill_the_disk, 2, 120),
    ],
    ids=["ctrl-c", "kill", "full disk"],
)
def test_a_broken_run_resumes_and_equals_an_unbroken_one(unbroken, tmp_path, step, mishap, code, kept):
    assert in_a_process(tmp_path, step, mishap) == code
    broken = Run(tmp_path)
    assert not broken.finished and broken.progress()["step"].max() > kept
    assert read_checkpoint(tmp_path / "agent.safetensors")[1]["steps"] == kept
    with (tmp_path / "episodes.csv").open("a") as log:
        log.write("1")  # a row that was cut short, which would read as step 1
    assert_same(train(CONFIG, tmp_path, resume=True), unbroken)


@forks
def test_two_processes_cannot_train_into_one_folder(tmp_path):
    def second():
        with pytest.raises(InputError, match="another process"):
            train(STILL, tmp_path, resume=True)

    with training.training(STILL, tmp_path):
        process = multiprocessing.get_context("fork").Process(target=second, daemon=True)
        process.start()
        process.join(600)
    assert process.exitcode == 0


def test_a_finished_run_is_left_alone_or_extended(unbroken, copy):
    assert_same(train(CONFIG, copy, resume=True), unbroken)
    with pytest.raises(InputError, match="140 steps already"):
        train(replace(CONFIG, steps=100), copy, resume=True)
    longer = train(replace(CONFIG, steps=165), copy, resume=True)
    assert (longer.config.steps, longer.load_agent().steps, longer.finished) == (165, 165, True)
    assert longer.episodes()["step"].tolist() == list(range(20, 161, 20))


@pytest.mark.parametrize(
    ("change", "resume", "message"),
    [
        ({}, False, "add --resume"),
        ({"seed": 4}, True, "seed = 3, not 4"),
        ({"stl": "always speed < 1"}, True, "stl = "),
        ({"settings": {}}, True, "settings = "),
    ],
)
def test_a_run_is_never_overwritten_or_resumed_as_another(unbroken, copy, change, resume, message):
    with pytest.raises(InputError, match=message):
        train(replace(CONFIG, **change), copy, resume)
    assert_same(Run(copy), unbroken)


def test_a_run_needs_none_of_the_users_files(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.chdir(home)
    (home / "mine.stl").write_text("param top = 1\nrequire slow: always speed < top\n")
    (home / "mine.toml").write_text('stl = "mine.stl"\nsteps = 5\n[params]\ntop = 2\n[vehicle]\nmass = 3\n')
    (home / "preset.toml").write_text("[planner]\nplans = 192\n")
    config = RunConfig("oracle", "mine.toml", {"vehicle": {"gain": 0.5}, "reward": "sparse"}, preset="preset.toml")
    described = describe(config)
    train(config, tmp_path / "first")
    assert train(replace(config, env=home / "mine.toml"), tmp_path / "first", resume=True).finished
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(home)
    for run in (train(config, "first", resume=True), train(described, "second")):
        env = run.make_env()
        assert (env.stl.names, env.stl.params, env.scenario.steps) == (("slow",), {"top": 2}, 5)
        assert (env.scenario.vehicle.mass, env.scenario.vehicle.gain) == (3, 0.5)
        assert run.load_agent().planner.plans == 192 and run.config.steps == 0
        assert run.make_env(params={"top": 3}).stl.params == {"top": 3}
        assert run.make_env(stl="always speed < 4").stl.params == {}


def test_ppo_resumes_and_tensorboard_shows_each_episode_once(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    config = replace(PPO, tensorboard=True)
    with pytest.raises(ZeroDivisionError):
        train(config, tmp_path, on_progress=lambda progress: 1 / (progress.step < 60))
    assert (Run(tmp_path).load_agent().steps, len(Run(tmp_path).episodes())) == (32, 4)
    run = train(config, tmp_path, resume=True)
    assert run.episodes()["step"].tolist() == [72] * 4 and run.progress()["step"].is_unique
    shown = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("episode/cost")
    assert [[one.step, one.value] for one in shown] == run.episodes()[["step", "cost"]].values.tolist()


def flip_a_bit(content):
    return content[:-99] + bytes([content[-99] ^ 1]) + content[-98:]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("agent.safetensors", flip_a_bit, "checksum"),
        ("agent.safetensors", lambda content: content.replace(b'steps\\": 140', b'steps\\": 120'), "checksum"),
        ("agent.safetensors", None, "no checkpoint"),
        ("run.json", lambda content: content[:200], "run.json is damaged"),
        ("run.json", lambda content: content.replace(b'"recipe"', b'"recipf"'), "damaged: recipe"),
        ("run.json", lambda content: json.dumps({"format": 2}).encode(), "format 2"),
        ("run.json", lambda content: content.replace(b'"scenario": {', b'"scenario": {"dt": 0.05,'), "made for dt"),
        ("progress.csv", lambda content: content[:100], "progress.csv is damaged"),
        ("episodes.csv", lambda content: content[:-9], "6 of the checkpoint's 7"),
        ("episodes.csv", lambda content: content.replace(b"\n40,", b"\n4x,"), "episodes.csv is damaged"),
    ],
)
def test_damage_is_named_and_the_folder_is_left_as_it_is(copy, name, damage, message):
    path = copy / name
    path.unlink() if damage is None else path.write_bytes(damage(path.read_bytes()))
    before = {path: path.read_bytes() for path in copy.iterdir()}
    with pytest.raises(InputError, match=message):
        train(replace(CONFIG, steps=160), copy, resume=True)
    assert {path: path.read_bytes() for path in copy.iterdir()} == before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_run_moves_to_the_gpu(copy):
    assert train(replace(CONFIG, steps=160, device="cuda"), copy, resume=True).load_agent(device="cpu").steps == 160
