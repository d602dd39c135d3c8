"""The report's statistics, and its files."""

import csv
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit
from sweeping import FAILS, run_in_this_process, write_sweep

from stlgym import InputError, run_sweep, write_report
from stlgym.cli.main import main
from stlgym.experiments.evaluation import percent
from stlgym.experiments.report.collecting import collect
from stlgym.experiments.report.curves import draw_curves, save_figure
from stlgym.experiments.report.intervals import mean_amount, paired_difference, seed_margin, shared_rate
from stlgym.experiments.report.tables import comparisons, curve_points, learning_curves, satisfaction, write_csv
from stlgym.experiments.results import evaluate_run
from stlgym.experiments.runs import RunConfig
from stlgym.experiments.training import train

NAME = "<img src=x> $\\x$"


def verdicts(agent, grid):
    """From [layouts, seeds]."""
    rows = [("e", agent, seed, layout, held, 1 - held) for (layout, seed), held in np.ndenumerate(grid)]
    return pd.DataFrame(rows, columns=["env", "agent", "seed", "layout", "success", "cost.safe"])


def test_one_bad_seed_counts_in_full():
    grid = np.ones((50, 10), int)
    grid[:, 3] = 0
    table = satisfaction(verdicts("a", grid))
    assert table["requirement"].tolist() == ["whole spec", "safe"]
    row = table.iloc[0]
    assert (row["rate"], row["failures"], row["worst_seed_rate"]) == (0.9, 50, 0)
    assert row["low"] < stats.ttest_1samp(grid.mean(0), 0).confidence_interval().low


def test_the_intervals_reduce_to_the_textbook_ones():
    exact = stats.binomtest(17, 20).proportion_ci(method="wilson")
    assert shared_rate(pd.DataFrame([1.0] * 17 + [0.0] * 3)) == pytest.approx((0.85, exact.low, exact.high))
    first, second = pd.Series([0.2, 0.5, 0.4]), pd.Series([0.9, 0.8, 0.85, 0.7])
    welch = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert seed_margin(first, second) == pytest.approx((welch.high - welch.low) / 2)


@pytest.mark.parametrize(("level", "by_seed", "by_layout"), [(0, 1, 0.2), (0, 0.2, 3), (4, 0.5, 1)])
def test_the_intervals_cover_the_truth(level, by_seed, by_layout):
    rng, covered = np.random.default_rng(0), []
    truth = expit(level + np.hypot(by_seed, by_layout) * stats.norm.ppf(np.linspace(0, 1, 2001)[1:-1])).mean()
    for _ in range(150):
        odds = level + by_layout * rng.normal(size=(50, 1)) + by_seed * rng.normal(size=(2, 1, 5))
        first, second = map(pd.DataFrame, 1.0 * (rng.random(odds.shape) < expit(odds)))
        rate, gap = shared_rate(first), paired_difference(first, second)
        covered.append((rate.low <= truth <= rate.high, gap.low <= 0 <= gap.high))
    assert np.mean(covered, axis=0).min() >= 0.92


@pytest.mark.parametrize("seeds", [2, 5])
def test_a_costs_interval_covers_the_truth_and_stays_above_zero(seeds):
    draws = np.random.default_rng(0).gamma(8, 100, (400, seeds))
    _, low, high = np.transpose([mean_amount(pd.Series(costs)) for costs in draws])
    assert np.mean((low <= 800) & (high >= 800)) >= 0.92 and low.min() > 0
    assert mean_amount(pd.Series([0.0] * seeds)) == (0, 0, 0)


def test_pairing_shows_a_gain_that_the_layouts_hide():
    layouts = np.arange(120)[:, None]
    table = pd.concat([verdicts("a", 1 * (layouts < 60)), verdicts("b", 1 * (layouts[:100] < 50))])
    (row,) = comparisons(table).itertuples()
    assert (row.layouts, row.better, row.worse, row.difference) == (100, 10, 0, 0.1)
    rates = satisfaction(table[table["layout"] < 100]).query("requirement == 'safe'")
    assert row.low > 0 and rates["low"].max() < rates["high"].min()


def test_a_rare_failure_is_not_rounded_away():
    assert " ".join(map(percent, (1, 0.9996, 0.999999, 0.5, 0.0004, 0))) == "100 99.96 99.9999 50.0 0.04 0"


def test_curves_follow_the_episodes_and_names_stay_text(tmp_path):
    steps = np.arange(100, 10_001, 100)
    progress = pd.DataFrame({"step": [0, 10_000], "cost": [0, 500]})
    runs = [curve_points(pd.DataFrame({"step": steps, "success": steps > at}), progress) for at in (1000, 10_000)]
    assert runs[0]["episodes"].sum() == 100 and runs[0]["successes"].sum() == 90
    points = pd.concat(run.assign(env=NAME, agent="_" + NAME, seed=seed) for seed, run in enumerate(runs))
    curves = learning_curves(points)
    assert curves["rate"].tolist() == [0.5 * (step > 1000) for step in curves["step"]]
    assert curves["cost"].tolist() == pytest.approx(curves["step"] / 20)
    figure = draw_curves(curves)
    save_figure(figure, tmp_path / "curves.pdf")  # as mathtext, the name would not parse
    assert figure.axes[0].get_xscale() == "log" and figure.legends[0].get_texts()[0].get_text() == "_" + NAME
    assert b"/Type3" not in (tmp_path / "curves.pdf").read_bytes()


def test_no_cell_is_a_formula(tmp_path):
    names = ["=1+1", "+x", "-x", "@x", " =x", "\tx", "a\r=1", "plain"]
    write_csv(pd.DataFrame({"=name": names, "number": -1.5}), tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(newline="") as file:
        cells, numbers = zip(*csv.reader(file), strict=True)
    assert list(cells) == ["'=name", *("'" + name for name in names[:-2]), *names[-2:]]
    assert set(numbers[1:]) == {"-1.5"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.tags, self.links = "", set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_a_sweeps_report(tmp_path, monkeypatch):
    run_in_this_process(monkeypatch)
    spec = "always speed < 0.01  # </pre><script>"
    variants = f"[variants.default]\n[variants.'{NAME}']\nstl = '{spec}'\n[variants.nan]\nstl = '{FAILS}'\n"
    variants += "agents = ['random']\n[variants.sparse]\nagents = ['still']\noptions.reward = 'sparse'"
    out = run_sweep(write_sweep(tmp_path, variants), tmp_path / "out", workers=1).folder
    assert main(["report", str(out)]) == 0
    page = Page(out / "report/report.html")
    assert f"yard ({NAME})" in page.text and spec in page.text and "script" not in page.tags
    assert all(link.startswith(("data:", "#")) for link in page.links)
    assert "2 runs missing" in page.text and "speed < 0.01 fails by" in page.text
    worst, rates = (pd.read_csv(out / f"report/{name}.csv") for name in ("worst", "satisfaction"))
    assert sum(link.startswith("data:image/png") for link in page.links) == len(worst) > 4
    whole = rates[rates["requirement"] == "whole spec"].set_index(["env", "agent"])["failures"]
    assert list(whole["yard"].index) == ["random", "still", "still (sparse)"]
    assert whole[f"yard ({NAME})"].to_dict() == {"random": 12, "still": 0}
    with pytest.raises(InputError, match="--force"):
        write_report(out)


def test_a_folder_of_runs_and_one_run(tmp_path):
    env, runs = str(write_sweep(tmp_path).with_name("yard.toml")), tmp_path / "runs"
    for name, seed, steps in [("a", 0, 5), ("again", 0, 5), ("broken", 1, 5), ("longer", 0, 6), ("unscored", 2, 5)]:
        run = train(RunConfig("random", env, {"steps": steps}, seed=seed), runs / name)
        if name != "unscored":
            evaluate_run(run, 4)
            evaluate_run(run, 5, stl="always speed < 0")  # under another spec, so not this run's score
    (runs / "broken/run.json").write_text("{")
    found = collect(runs)
    assert found.runs["env"].tolist() == ["yard [steps=5]", "yard [steps=6]", "yard [steps=5]"]
    assert len(found.evaluations) == 8
    states = dict(zip(found.problems["run"], found.problems["state"], strict=True))
    assert states == {"again": "repeated", "broken": "unreadable", "unscored": "not evaluated"}
    with pytest.warns(UserWarning, match="1 not evaluated"):
        assert "not evaluated" in Page(write_report(runs / "unscored")).text
    with pytest.warns(UserWarning, match="1 unreadable"):
        assert "0 finished runs" in Page(write_report(runs / "broken")).text
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="holds no run"):
        write_report(tmp_path / "empty")
