import pytest
from PIL import Image

from stlgym.cli.main import main
from stlgym.experiments.runs import Run


def test_the_demo_runs_its_three_phases_and_writes_a_run_folder(tmp_path, capsys):
    folder = tmp_path / "run"
    assert main(["demo", "--out", str(folder), "--episodes", "3", "--device", "cpu"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("keep_apart", "shift", "expert chosen", str(folder)))
    run = Run(folder)
    assert run.episodes()[["task", "expert"]].values.tolist() == [[0, 0], [1, 1], [0, 0]]
    with Image.open(folder / "demo.gif") as gif, Image.open(folder / "training.png") as plot:
        assert gif.n_frames > 100 and plot.width > 500
    assert run.finished and run.load_agent().steps == 600
    assert main(["eval", str(folder), "--episodes", "2", "--set", "steps=3", "--stl", "always speed < 9"]) == 0
    assert "in task 1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dmeo"], "did you mean 'demo'"),
        (["demo", "--episodes", "1"], "--episodes must be"),
        (["demo", "--device", "tpu"], "device must be"),
        (["demo", "--seed", "-1"], "seed must be"),
        (["demo", "--out", "."], "never overwrites"),
    ],
)
def test_bad_options_get_one_message_and_write_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.txt").write_text("kept")
    assert main(arguments) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]
