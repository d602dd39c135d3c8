"""The examples run, at a tiny size."""

import runpy
import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from stlgym import InputError

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_a_new_scenario_gives_a_comparison_a_replay_and_figures(tmp_path, capsys):
    main = runpy.run_path(str(EXAMPLES / "compare_agents.py"))["main"]
    scenario, spec = (Path(shutil.copy(EXAMPLES / name, tmp_path)) for name in ("ward.toml", "ward.stl"))
    scenario.write_text(scenario.read_text().replace("steps = 100", "steps = 10"))
    spec.write_text(spec.read_text().replace("[0, 9]", "[0, 1]"))  # too soon for anyone
    out = tmp_path / "out"
    main(scenario, out, seeds=1, model_steps=30, ppo_steps=2000, episodes=2)

    assert capsys.readouterr().out.count("deliver: inside(ego, bed) fails") == 2
    rates = pd.read_csv(out / "report/satisfaction.csv").groupby("requirement")["rate"]
    assert rates.size().to_dict() == dict.fromkeys(["whole spec", "dry", "polite", "hush", "deliver"], 2)
    assert rates.max()["deliver"] == 0
    assert set(pd.read_csv(out / "report/curves.csv")["agent"]) == {"world-model", "ppo-lagrangian"}
    assert all((out / "report" / name).read_bytes().startswith(b"%PDF") for name in ("curves.pdf", "costs.pdf"))
    with Image.open(out / "world-model-worst.gif") as gif:
        assert gif.n_frames >= 11

    spec.write_text(spec.read_text().replace("0.4", "0.5"))
    with pytest.raises(InputError, match="another scenario, spec or preset"):
        main(scenario, out, seeds=1, model_steps=30, ppo_steps=2000, episodes=2)
