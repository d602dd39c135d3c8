"""What a sweep does with the runs that its folder holds already."""

import shutil

import pytest
from sweeping import FAILS, contents, run_in_this_process, write_sweep

from stlgym import InputError, run_sweep
from stlgym.cli.main import main
from stlgym.experiments.report.collecting import collect
from stlgym.experiments.sweep.plan import plan_sweep
from stlgym.experiments.sweep.store import put


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    run_in_this_process(monkeypatch)


def sweep(file, **keywords):
    return run_sweep(file, file.parent / "out", workers=1, **keywords)


def test_only_what_is_missing_runs_and_files_share_a_folder(tmp_path):
    out = sweep(write_sweep(tmp_path, seeds=[0])).folder
    first = contents(out / "yard/default/random/seed0")
    shutil.rmtree(out / "yard/default/still/seed0")
    expected = [out / "yard/default" / name for name in ("still/seed0", "random/seed1", "still/seed1")]
    assert sweep(write_sweep(tmp_path), dry_run=True).missing == expected
    assert sweep(write_sweep(tmp_path)).done == expected
    other = sweep(write_sweep(tmp_path, agents=["still"], seeds=[1, 2], name="other.toml"))
    assert (len(other.kept), len(other.done)) == (1, 1)
    assert contents(out / "yard/default/random/seed0") == first
    assert len(collect(out).runs) == 5
    with pytest.raises(InputError, match="one run's folder"):
        run_sweep(write_sweep(tmp_path), expected[0])


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("slow.stl", "0.7", "0.8", "the spec's text has changed"),
        ("yard.toml", "12", "13", "steps was 12, and is now 13"),
        ("sweep.toml", "episodes", "threads = 2\nepisodes", "threads was 1, and is now 2"),
    ],
)
def test_a_change_under_a_finished_run_is_noticed_and_nothing_is_lost(tmp_path, name, old, new, message):
    file = write_sweep(tmp_path, agents=["still"], seeds=[0])
    out = sweep(file).folder
    before = contents(out)
    (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new))
    with pytest.raises(InputError, match=f"yard/default/still/seed0: {message}"):
        sweep(file)
    assert contents(out) == before
    assert len(sweep(file, redo=True).done) == 1
    (attic,) = (out / "_replaced").iterdir()
    assert contents(attic) == before
    assert len(collect(out).runs) == 1 and collect(out).problems.empty
    assert len(sweep(file).kept) == 1


def test_more_episodes_take_no_more_training(tmp_path):
    file = write_sweep(tmp_path, agents=["random"], seeds=[0])
    out = sweep(file).folder
    before = contents(out / "yard/default/random/seed0")
    for episodes, new in ((9, 1), (6, 0)):
        write_sweep(tmp_path, agents=["random"], seeds=[0])
        file.write_text(file.read_text().replace("episodes = 6", f"episodes = {episodes}"))
        assert len(sweep(file).done) == new
        assert len(collect(out).evaluations) == episodes
    assert before.items() < contents(out / "yard/default/random/seed0").items()


def test_a_failure_is_reported_and_tried_again_while_the_rest_go_on(tmp_path, capsys):
    file = write_sweep(tmp_path, f'stl = "{FAILS}"')
    out = tmp_path / "out"
    assert main(["sweep", str(file), "--out", str(out), "--workers", "1"]) == 1
    assert "2 failed" in capsys.readouterr().err
    problems = collect(out).problems
    assert problems["state"].tolist() == ["failed"] * 2 and problems["detail"].str.contains("NaN").all()
    again = sweep(file)
    assert (len(again.kept), len(again.failed)) == (2, 2)
    sweep(write_sweep(tmp_path, f'stl = "{FAILS}"', agents=["still"]))
    assert collect(out).problems.empty


def test_of_two_sweeps_that_race_the_first_stays_and_a_different_run_is_kept_aside(tmp_path):
    file = write_sweep(tmp_path, agents=["still"], seeds=[0])
    out = sweep(file).folder
    before = contents(out)
    put(out, plan_sweep(file)[0], {"late": b"1"})
    assert contents(out) == before
    (other,) = plan_sweep(write_sweep(tmp_path, "options.steps = 5", agents=["still"], seeds=[0]))
    with pytest.raises(InputError, match="another run has taken its place"):
        put(out, other, {"late": b"2"})
    assert list(contents(out, "late").values()) == [b"2"] and before.items() < contents(out).items()
    with pytest.raises(InputError, match="outside the run's folder"):
        put(out, other, {"../../stray": b""})
