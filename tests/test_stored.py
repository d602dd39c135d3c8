"""What a release wrote must open in every later one. The files in stored/ are never written again."""

import shutil
from pathlib import Path

import pytest

from stlgym.cli.main import main
from stlgym.experiments.report.collecting import collect
from stlgym.experiments.results import evaluate_run, results_of
from stlgym.experiments.runs import Run

STORED = Path(__file__).parent / "stored" / "format_1"


@pytest.mark.parametrize(("name", "steps", "goal"), [("world-model", 400, "arrive"), ("ppo-lagrangian", 8000, None)])
def test_a_run_folder_of_format_1_opens_whole_and_trains_on(name, steps, goal, tmp_path):
    run = Run(shutil.copytree(STORED / name, tmp_path / name))
    assert run.load_agent(device="cpu").steps == steps
    assert len(run.episodes()) == run.totals(steps)["episodes"] > 0
    (stored,) = results_of(run)
    assert stored.episodes()["success"].all()
    assert stored.actions(stored.episodes()["seed"][0]).shape[1] == 2

    again = evaluate_run(run, episodes=4, device="cpu").summary
    assert (again["requirements"][goal]["satisfaction"] if goal else again["success_rate"]) >= 0.5

    assert main(["train", "--resume", "--out", str(run.folder), "--steps", str(steps + 125)]) == 0
    assert Run(run.folder).load_agent(device="cpu").steps == steps + 125


def test_run_folders_of_format_1_give_a_reports_data():
    found = collect(STORED)
    assert (sorted(found.runs["steps"]), len(found.evaluations), len(found.problems)) == ([400, 8000], 12, 0)
    assert Run(STORED / "world-model").routing()["expert"].max() == 1
