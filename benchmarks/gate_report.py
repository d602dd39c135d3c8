"""The tables and plots of the gate's experiment, from its CSV files alone."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from gate_models import BIAS_ONLY, CAPPED, CONFIG, MODELS, ORACLE, RANGE, RECURRENT, RULE_WEIGHT, SOFTMAX, UNCAPPED
from gate_tracks import CROSSING
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from stlgym.files import replacing

METRICS = {  # heading, factor, decimals
    "one_step_mse": ("One-step MSE (cm²)", 1e4, 1),
    "log_likelihood": ("Log likelihood", 1, 2),
    "mse_50": ("50-step MSE (m²)", 1, 2),
    "breaking": ("Break the rule (%)", 1, 1),
    "delay_near": ("Delay near 0 (steps)", 1, 2),
    "delay_elsewhere": ("Delay elsewhere (steps)", 1, 2),
    "too_early": ("False turns (%)", 1, 1),
    "catch_up": ("Catch-up (steps)", 1, 2),
    "beta": ("Learned beta", 1, 1),
    "cap": ("Learned cap (m)", 1, 2),
}
MAIN = list(METRICS)[:7]
REWIRED = ", rewired"
COLOURS = {"IMM": "#999999", SOFTMAX: "#E69F00", RANGE: "#009E73", UNCAPPED: "#56B4E9", CAPPED: "#0072B2"}
COLOURS |= {RECURRENT: "#CC79A7", BIAS_ONLY: "#56B4E9", ORACLE: "#000000"}


def report(folder: Path, page: Path | None) -> None:
    paths = sorted(folder.glob("seed*.csv"))
    rows = pd.concat([pd.read_csv(path).assign(seed=int(path.stem.removeprefix("seed"))) for path in paths])
    publish(tables(rows), page)
    if page is not None:
        for name, figure in (("gate_models", plot_models(rows)), ("gate_sweeps", plot_sweeps(rows))):
            with replacing(page.parent / "images" / f"{name}.png") as draft:
                figure.savefig(draft, dpi=90)


def publish(found: dict[str, str], page: Path | None) -> None:
    """Put each table after its marker in `page`, or with no page print them."""
    if page is None:
        print("\n\n".join(f"## {name}\n\n{table}" for name, table in found.items()))
        return
    text = page.read_text(encoding="utf-8")
    for name, table in found.items():
        text = re.sub(rf"(<!-- table: {name} -->\n).*?(<!-- end -->)", rf"\g<1>\n{table}\n\n\g<2>", text, flags=re.S)
    with replacing(page) as draft:
        draft.write_text(text, encoding="utf-8")


def pick(rows: pd.DataFrame, case: str = "follow", trained_on: str = "follow", sweep: str = "none") -> pd.DataFrame:
    return rows[(rows["case"] == case) & (rows["trained_on"] == trained_on) & (rows["sweep"] == sweep)]


def by_model(rows: pd.DataFrame, suffix: str = "") -> dict[str, pd.DataFrame]:
    """Each model's scores, indexed by seed."""
    return {
        name + suffix: rows[rows["model"] == name].set_index("seed") for name in MODELS if name in set(rows["model"])
    }


def tables(rows: pd.DataFrame) -> dict[str, str]:
    follow, reckless = by_model(pick(rows)), by_model(pick(rows, "reckless", "reckless"))
    found = {
        "follow": scores(follow, MAIN),
        "follow-tests": ratios(follow, MAIN),
        "learned": scores({name: own for name, own in follow.items() if name.startswith("STL")}, ["beta", "cap"]),
    }
    for case in ("zone", "berth"):
        models = by_model(pick(rows, case)) | by_model(pick(rows, case, sweep="rewired"), REWIRED)
        found[case] = scores(models, ["mse_50", "breaking"], against=CAPPED)
    found["reckless"] = scores(reckless, [*MAIN[:4], "beta", "cap"])
    found["reckless-tests"] = ratios(reckless, MAIN[:4])
    fifth = by_model(pick(rows, "fifth")) | by_model(pick(rows, "fifth", "fifth"), ", trained with them")
    found["fifth"] = scores(fifth, [*MAIN[:4], "too_early", "catch_up"])
    return found


def half_width(values: pd.Series) -> float:
    """Of the 95% t interval of the mean."""
    return stats.t.ppf(0.975, len(values) - 1) * values.sem() if len(values) > 1 else np.nan


def p_value(ours: pd.Series, theirs: pd.Series) -> float:
    """Two-sided, from every way to flip the signs of the paired differences (up to 13 seeds; then a random 9,999)."""
    differences = (ours - theirs).dropna().to_numpy()
    if len(differences) < 2:
        return np.nan
    return stats.permutation_test((differences,), np.mean, permutation_type="samples", rng=0).pvalue


def scores(models: dict[str, pd.DataFrame], metrics: Sequence[str], against: str | None = None) -> str:
    def cell(own: pd.DataFrame, metric: str) -> str:
        _, factor, decimals = METRICS[metric]
        values = own[metric].dropna() * factor
        if values.empty:
            return ""
        text = f"{values.mean():.{decimals}f} ± {half_width(values):.{decimals}f}"
        if against in models and own is not models[against]:
            text += f" (p {p_value(models[against][metric], own[metric]):.3f})"
        return text

    lines = ([name, str(len(own)), *(cell(own, metric) for metric in metrics)] for name, own in models.items())
    return markdown(["Model", "Seeds", *(METRICS[metric][0] for metric in metrics)], lines)


def ratios(models: dict[str, pd.DataFrame], metrics: Sequence[str]) -> str:
    """The capped gate over each other model, seed by seed. Log likelihoods are subtracted."""

    def cell(other: pd.DataFrame, metric: str) -> str:
        ours, theirs = models[CAPPED][metric], other[metric]
        logarithmic = metric == "log_likelihood"
        values = (ours - theirs if logarithmic else ours / theirs).dropna()
        if values.empty:
            return ""
        sign = "+" if logarithmic else ""
        return f"{values.mean():{sign}.3f} ± {half_width(values):.3f} (p {p_value(ours, theirs):.3f})"

    others = {name: own for name, own in models.items() if name not in (CAPPED, ORACLE) and CAPPED in models}
    lines = ([name, *(cell(own, metric) for metric in metrics)] for name, own in others.items())
    return markdown(["Capped STL gate against", *(METRICS[metric][0].split(" (")[0] for metric in metrics)], lines)


def markdown(headings: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (headings, ["---"] * len(headings), *lines))


def plot_models(rows: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    cases = {"follow": "The rules of training", "zone": "A new no-go zone", "berth": "A wider berth"}
    for column, (case, title) in zip(figure.subplots(2, 3, sharey=True, sharex="row").T, cases.items(), strict=True):
        column[0].set_title(title)
        for axes, metric in zip(column, ("mse_50", "breaking"), strict=True):
            rewired = by_model(pick(rows, case, sweep="rewired"), REWIRED)
            for name, own in reversed((by_model(pick(rows, case)) | rewired).items()):
                axes.barh(name, own[metric].mean(), color=COLOURS.get(name.removesuffix(REWIRED), "#999999"), alpha=0.6)
                axes.plot(own[metric], [name] * len(own), "k.", markersize=3)
            tidy(axes, METRICS[metric][0], "")
    return figure


def plot_sweeps(rows: pd.DataFrame) -> Figure:
    """A line is the mean over seeds, and its band their range."""
    sweeps = {  # label, metrics, and the value that each model has in the main comparison
        "beta": ("beta, set after training", ("mse_50", "delay_near", "too_early"), {}),
        "lambda": (
            "lambda",
            ("mse_50", "breaking", "one_step_mse"),
            {CAPPED: CONFIG.rule_weight, RECURRENT: RULE_WEIGHT},
        ),
        "dropout": (
            "Dropout rate in the test",
            ("mse_50", "delay_near", "one_step_mse"),
            dict.fromkeys(MODELS, CROSSING.sensing.dropout),
        ),
    }
    figure, main = Figure(figsize=(12, 9), layout="constrained"), by_model(pick(rows))
    for line, (sweep, (label, metrics, usual)) in zip(figure.subplots(3, 3), sweeps.items(), strict=True):
        for name, own in by_model(pick(rows, sweep=sweep)).items():
            if name in usual:
                own = pd.concat([own, main[name].loc[own.index.unique()].assign(value=usual[name])])
            for axes, metric in zip(line, metrics, strict=True):
                values = (own[metric] * METRICS[metric][1]).groupby(own["value"].to_numpy()).agg(["mean", "min", "max"])
                axes.plot(values["mean"], "o-", color=COLOURS[name], label=name, markersize=4)
                axes.fill_between(values.index, values["min"], values["max"], color=COLOURS[name], alpha=0.15, lw=0)
        ticks = sorted({*pick(rows, sweep=sweep)["value"], *usual.values()})
        for axes, metric in zip(line, metrics, strict=True):
            if sweep != "dropout":
                axes.set_xscale("symlog", linthresh=1 if sweep == "beta" else 0.1, linscale=0.5)
            axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            tidy(axes, label, METRICS[metric][0])
        if line[0].lines:
            line[2].legend(frameon=False)
    return figure


def tidy(axes: Axes, x: str, y: str) -> None:
    axes.set(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
