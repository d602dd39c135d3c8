"""A report's tables, as functions from DataFrames to DataFrames. No run or episode is dropped as an outlier.

Every input has the columns `env`, `agent` and `seed`, and:
- `evaluations`, a row for each episode: `layout`, `success`, and `cost.NAME` for each requirement;
- `runs`, a row for each run: `steps`, `wall_seconds`, `cpu_seconds`, `cost`, `episodes`, `failures`;
- `points`, rows of `curve_points`.
"""

import csv
import os
from itertools import combinations, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from stlgym.experiments.report.intervals import mean_amount, paired_difference, shared_rate, training_rate
from stlgym.files import replacing

GROUP = ["env", "agent"]
WHOLE_SPEC = "whole spec"  # the space keeps it apart from the names of requirements
POINTS_PER_DECADE = 6
MAX_ALL_PAIRS = 24  # agents in an env
FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # and their full-width forms


def satisfaction(evaluations: pd.DataFrame) -> pd.DataFrame:
    """The share of episodes in which the whole spec held, and each requirement."""
    rows = []
    for group, episodes in evaluations.groupby(GROUP, sort=False):
        costs = episodes.filter(regex=r"^cost\.").dropna(axis=1, how="all")  # other envs have other requirements
        verdicts = {WHOLE_SPEC: episodes["success"]} | {name[len("cost.") :]: costs[name] == 0 for name in costs}
        for name, held in verdicts.items():
            grid = _grid(episodes, held)
            counts = grid.shape[1], len(grid), len(held), len(held) - int(held.sum())
            rows.append((*group, name, *shared_rate(grid), grid.mean().min(), *counts))
    names = ["requirement", "rate", "low", "high", "worst_seed_rate", "seeds", "layouts", "episodes", "failures"]
    return pd.DataFrame(rows, columns=[*GROUP, *names])


def comparisons(evaluations: pd.DataFrame) -> pd.DataFrame:
    """For each two agents of an env, on the layouts that both met: `agent`'s rate of success less `other`'s.

    `better` and `worse` count the layouts on which a larger or a smaller share of its seeds succeeded. Past
    24 agents, only the first is compared with the others.
    """
    rows = []
    for env, episodes in evaluations.groupby("env", sort=False):
        grids = {agent: _grid(own, own["success"]) for agent, own in episodes.groupby("agent", sort=False)}
        for pair in islice(combinations(grids, 2), None if len(grids) <= MAX_ALL_PAIRS else len(grids) - 1):
            shared = grids[pair[0]].index.intersection(grids[pair[1]].index)
            if len(shared):
                first, second = (grids[agent].loc[shared].dropna(axis=1, how="all") for agent in pair)
                gaps = first.mean(axis=1) - second.mean(axis=1)
                counts = len(shared), (gaps > 0).sum(), (gaps < 0).sum()
                rows.append((env, *pair, *paired_difference(first, second), *counts))
    return pd.DataFrame(rows, columns=[*GROUP, "other", "difference", "low", "high", "layouts", "better", "worse"])


def _grid(episodes: pd.DataFrame, held: pd.Series) -> pd.DataFrame:
    """[layouts, seeds] of 0 and 1."""
    verdicts = episodes[["layout", "seed"]].assign(held=held.to_numpy(float))
    return verdicts.pivot(index="layout", columns="seed", values="held")


def training(runs: pd.DataFrame) -> pd.DataFrame:
    """What a run took, as means over seeds: steps, seconds, cost, episodes and failed episodes."""
    means, rows = ["steps", "wall_seconds", "cpu_seconds", "episodes", "failures"], []
    for group, own in runs.groupby(GROUP, sort=False):
        rows.append((*group, len(own), *own[means].mean(), *mean_amount(own["cost"])))
    return pd.DataFrame(rows, columns=[*GROUP, "seeds", *means, "cost", "cost_low", "cost_high"])


def curve_points(episodes: pd.DataFrame, progress: pd.DataFrame) -> pd.DataFrame:
    """One run's curve, from its training episodes (`step`, `success`) and its running totals (`step`, `cost`).

    A point counts the episodes that ended in the last 32% of the steps up to `until`, and its `step` is the end of the
    latest of them. Those limits are evenly spaced in the logarithm, and the last is the run's length.
    """
    last, ratio = max(int(progress["step"].max()), 1), 10 ** (1 / POINTS_PER_DECADE)
    exact = np.append(ratio ** np.arange(np.log(last) / np.log(ratio) - 0.3), last)  # none crowds the last
    limits, ordered = np.round([exact / ratio, exact]).astype(int), episodes.sort_values("step")
    ends, wins = ordered["step"].to_numpy(int), np.append(0, ordered["success"].to_numpy(int).cumsum())
    start, stop = np.searchsorted(ends, limits, side="right")
    until, start, stop = (values[stop > start] for values in (limits[1], start, stop))
    cost = np.interp(ends[stop - 1], progress["step"], progress["cost"])
    counts = {"episodes": stop - start, "successes": wins[stop] - wins[start]}
    return pd.DataFrame({"until": until, "step": ends[stop - 1], **counts, "cost": cost})


def learning_curves(points: pd.DataFrame) -> pd.DataFrame:
    """Means over seeds of the training episodes' rate of success and of the cost so far, where every seed has one."""
    rows = []
    for group, own in points.groupby(GROUP, sort=False):
        seeds = own["seed"].nunique()
        for _, at in own.groupby("until"):
            if len(at) == seeds:
                rate = training_rate(at["successes"], at["episodes"])
                rows.append((*group, at["step"].mean(), seeds, at["episodes"].sum(), *rate, *mean_amount(at["cost"])))
    names = ["step", "seeds", "episodes", "rate", "low", "high", "cost", "cost_low", "cost_high"]
    return pd.DataFrame(rows, columns=[*GROUP, *names])


def write_csv(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""
    texts = {name: table[name].map(_inert) for name in table if not pd.api.types.is_numeric_dtype(table[name])}
    with replacing(Path(path)) as draft:
        # With CRLF, as in RFC 4180, the writer also quotes a lone carriage return.
        table.assign(**texts).rename(columns=_inert).to_csv(draft, index=False, lineterminator=csv.excel.lineterminator)


def _inert(cell: Any) -> Any:
    risky = isinstance(cell, str) and (cell.lstrip().startswith(FORMULA_STARTS) or cell.startswith(("\t", "\r")))
    return f"'{cell}" if risky else cell
