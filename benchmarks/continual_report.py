"""The tables and the plot of the continual experiment, from its CSV files alone."""

from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pandas as pd
from gate_report import markdown, publish
from matplotlib.figure import Figure

from stlgym.experiments.training_plot import INK, TASK_COLOURS
from stlgym.files import replacing

OURS, FINE_TUNED, REPLAY = "Prototypes, horizon-tuned", "Fine-tuned", "Replay"


def best_settings(rows: pd.DataFrame) -> dict[str, str]:
    """Each method's settings with the least mean error, from the first shift on."""
    errors = rows[rows["start"] > 0].groupby(["method", "settings"], sort=False)["error"].mean()
    return dict(errors.groupby("method", sort=False).idxmin().tolist())


def runs(rows: pd.DataFrame) -> pd.DataFrame:
    """One row for each seed."""
    return rows[rows["start"] == 0]


def shifts(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["start"] > 0]


def new(rows: pd.DataFrame) -> pd.DataFrame:
    return shifts(rows[~rows["returned"]])


def back(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["returned"]]


def typical(values: pd.Series) -> str:
    """The median, and the worst."""
    return f"{values.median():.0f} ({values.max():.0f})"


def figures(value: float) -> str:
    return "" if np.isnan(value) else np.format_float_positional(value, 3, fractional=False, trim="-")


def centimetres(metres: pd.Series) -> str:
    return figures(100 * metres.mean())


def spread(rows: pd.DataFrame) -> str:
    by_seed = 100 * shifts(rows).groupby("seed")["error"].mean()
    return f"{by_seed.mean():.1f} ± {by_seed.sem():.1f}"


def kept(rows: pd.DataFrame) -> str:
    ratios = (rows["error_at_end"] / rows["error_when_left"]).dropna()
    return f"{(ratios <= 1.1).sum()} of {len(ratios)}"


def percent(shares: pd.Series) -> str:
    return f"{100 * shares.mean():.1f}"


Columns = dict[str, Callable[[pd.DataFrame], str]]
PREDICTION: Columns = {
    "Error (cm)": spread,
    "Steps to recover, new": lambda rows: typical(new(rows)["recovered_after"]),
    "Steps to recover, returned": lambda rows: typical(back(rows)["recovered_after"]),
    "Error when left (cm)": lambda rows: centimetres(rows["error_when_left"]),
    "Error at the end (cm)": lambda rows: centimetres(rows["error_at_end"]),
    "Tasks kept": kept,
}
ROUTING: Columns = {
    "Experts": lambda rows: typical(runs(rows)["experts"]),
    "Switches a shift": lambda rows: f"{rows['switches'].sum() / len(shifts(rows)):.2f}",
    "Steps to find": lambda rows: typical(back(rows)["found_after"]),
    "Recall (%)": lambda rows: percent(back(rows)["recall"]),
    "Lively steps to find": lambda rows: typical(back(rows)["found_after_lively"]),
    "Lively recall (%)": lambda rows: percent(back(rows)["recall_lively"]),
}
STATISTICS: Columns = {
    "Load imbalance": lambda rows: f"{runs(rows)['load_imbalance'].mean():.2f}",
    "Switch rate": lambda rows: figures(rows["switches"].sum() / rows["steps"].sum()),
    "Mean loss": lambda rows: f"{runs(rows)['mean_loss'].mean():.1e}".replace("nan", ""),
    "Worst-decile loss": lambda rows: f"{runs(rows)['worst_decile_loss'].mean():.1e}".replace("nan", ""),
    "Bound": lambda rows: f"{runs(rows)['bound'].mean():.3f}".replace("nan", ""),
}
SATISFACTION: Columns = {
    "Failed episodes": lambda rows: f"{rows['failed'].sum()} of {rows['episodes'].sum()}",
    "By seed": lambda rows: ", ".join(map(str, rows.groupby("seed")["failed"].sum())),
    "Of them, right after a shift": lambda rows: str(shifts(rows)["failed_first"].sum()),
    "New tasks after 1,000 steps (%)": lambda rows: percent(new(rows)["satisfied_when_left"]),
    "The worst of them (%)": lambda rows: f"{100 * new(rows).groupby('task')['satisfied_when_left'].mean().min():.1f}",
    "All tasks when left (%)": lambda rows: percent(rows["satisfied_when_left"]),
    "All tasks at the end (%)": lambda rows: percent(rows["satisfied_at_end"]),
}
QUIET: Columns = {
    "Steps": lambda rows: f"{rows['steps'].sum():,}",
    "Experts": lambda rows: str(rows["experts"].max()),
    "Switches": lambda rows: str(rows["switches"].sum()),
    "Error (cm)": lambda rows: centimetres(rows["error"]),
}
FROZEN: Columns = {"Satisfied (%)": lambda rows: percent(rows["satisfied_frozen"])}
TUNING: Columns = {
    "Settings tried": lambda rows: str(rows["settings"].nunique()),
    "Chosen": lambda rows: f"`{next(iter(best_settings(rows).values()))}`",
}


def table(rows: pd.DataFrame, keys: Iterable[str], columns: Columns) -> str:
    groups = rows.groupby(list(keys), sort=False)
    lines = ([*map(str, key), *(cell(own) for cell in columns.values())] for key, own in groups)
    return markdown([*map(str.capitalize, keys), *columns], lines)


def tables(rows: pd.DataFrame) -> dict[str, str]:
    stage = dict(iter(rows.groupby("stage")))
    found = {}
    if (own := stage.get("tuning")) is not None:
        tuned = own.groupby("method").filter(lambda one: one["settings"].nunique() > 1)
        found["tuning"] = table(tuned, ["method"], TUNING)
    if (own := stage.get("recorded")) is not None:
        routers = own[~own["method"].isin([FINE_TUNED, REPLAY, "History"])]
        found["prediction"] = table(own, ["method"], PREDICTION)
        found["routing"] = table(routers, ["method"], ROUTING)
        found["statistics"] = table(routers, ["method"], STATISTICS)
    if (own := stage.get("closed")) is not None:
        own = own.astype({"failed": int, "episodes": int, "failed_first": int})
        found["satisfaction"] = table(own, ["method"], SATISFACTION)
        found["closed prediction"] = table(own, ["method"], PREDICTION)
        found["frozen"] = table(own.dropna(subset="satisfied_frozen"), ["task"], FROZEN)
    if (own := stage.get("quiet")) is not None:
        found["quiet"] = table(own, ["stream"], QUIET)
    streams = rows[rows["stage"].isin(["closed", "recorded", "other"])]
    for name, method in (("streams", OURS), ("likelihood streams", "Likelihood")):
        if len(own := streams[streams["method"] == method]):
            found[name] = table(own, ["stream"], ROUTING | {"Error (cm)": spread, "Tasks kept": kept})
    return found


def plot_routing(rows: pd.DataFrame) -> Figure:
    """The first seed of three streams."""
    titles = {"loop": "Closed loop", "within": "Shifts within episodes", "drift": "Drifts of 400 steps"}
    figure = Figure(figsize=(10, 6), layout="constrained")
    for axes, (stream, title) in zip(figure.subplots(3, sharex=True), titles.items(), strict=True):
        own = rows[(rows["stream"] == stream) & (rows["method"] == OURS)]
        steps, experts = [], []
        for visit in own[own["seed"] == own["seed"].min()].itertuples():
            end = visit.start + visit.steps
            axes.axvspan(visit.start, end, color=TASK_COLOURS[visit.task], linewidth=0)
            where = axes.get_xaxis_transform()
            axes.text(end - visit.steps / 2, 0.97, f"task {visit.task}", transform=where, ha="center", va="top")
            for change in visit.routing.split():
                offset, expert = map(int, change.split(":"))
                steps.append(visit.start + offset)
                experts.append(expert)
        if experts:
            axes.stairs(experts, [*steps, end], baseline=None, color=INK, linewidth=1.5)
            axes.set(yticks=range(max(experts) + 1), ylim=(-0.4, 1.2 * max(experts) + 0.4), xlim=(0, end))
        axes.set_title(title, loc="left")
        axes.set_ylabel("expert in use")
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("environment steps")
    return figure


def report(folder: Path, page: Path | None) -> None:
    paths = sorted(folder.glob("*_*.csv"), key=lambda path: (path.stem.startswith("other"), path.stem.lower()))
    if not paths:
        raise SystemExit(f"{folder} holds no results: run a stage first")
    names = (dict(zip(("stage", "stream"), path.stem.split("_", 1), strict=True)) for path in paths)
    rows = pd.concat([pd.read_csv(path).assign(**name) for path, name in zip(paths, names, strict=True)])
    publish(tables(rows.reset_index(drop=True)), page)
    if page is not None:
        with replacing(page.parent / "images" / "continual.png") as draft:
            plot_routing(rows).savefig(draft, dpi=90)
