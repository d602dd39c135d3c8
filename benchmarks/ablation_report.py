"""The tables of the ablations, from their CSV file alone."""

import numpy as np
import pandas as pd
from ablation_agents import DEFAULT
from gate_report import markdown
from scipy import stats

from stlgym.experiments.evaluation import wilson

# `failed` lists "episode:requirement+requirement". The episode's own seed is 10**12 + 10**6 * seed + episode.
COLUMNS = ["trained", "seed", "variant", "reckless", "margin", "episodes", "cpu_seconds", "failures", "failed"]
REQUIREMENTS = ["keep_apart", "slow_down", "arrive", "avoid", "stay_in"]
RESAMPLES = 20_000


def best_margin(tuning: pd.DataFrame) -> float:
    """The lowest point, to 5 cm, of a parabola through the roots of the counts. The least count alone is too noisy."""
    counts = tuning.groupby("margin")["failures"].sum()
    margins = np.arange(counts.index.min(), counts.index.max() + 0.01, 0.05).round(2)
    parabola = np.polynomial.Polynomial.fit(counts.index, np.sqrt(counts + 3 / 8), 2)  # Anscombe's equal variances
    return float(margins[parabola(margins).argmin()])


def failures(rounds: pd.DataFrame) -> dict[tuple[int, int], list[str]]:
    """(seed, episode) -> the requirements that it broke."""
    entries = ((row.seed, *entry.split(":")) for row in rounds.itertuples() for entry in row.failed.split())
    return {(seed, int(episode)): names.split("+") for seed, episode, names in entries}


def paired(default: set, other: set, episodes: int) -> list[str]:
    """The discordant pairs, the ratio of failures with a bootstrap interval over layouts, and McNemar's exact test."""
    both, only_default, only_other = len(default & other), len(default - other), len(other - default)
    if not only_default + only_other or not other:
        return [str(only_default), str(only_other), "", ""]
    shares = np.array([both, only_default, only_other, episodes - len(default | other)]) / episodes
    drawn = np.random.default_rng(0).multinomial(episodes, shares, RESAMPLES).T
    low, high = np.quantile((drawn[0] + drawn[1]) / np.maximum(drawn[0] + drawn[2], 0.5), [0.025, 0.975])
    p = stats.binomtest(only_default, only_default + only_other).pvalue
    return [
        str(only_default),
        str(only_other),
        f"{len(default) / len(other):.2f} ({low:.2f} to {high:.2f})",
        f"{p:.2g}",
    ]


def tables(tuning: pd.DataFrame, rounds: pd.DataFrame) -> dict[str, str]:
    """Only the rounds that every variant has played count."""
    counts = tuning.pivot_table("failures", "variant", "margin", "sum", sort=False)
    chosen = {variant: best_margin(rows) for variant, rows in tuning.groupby("variant")}
    lines = [[variant, *map(str, row), f"{chosen[variant]:g}"] for variant, row in counts.iterrows()]
    found = {"tuning": markdown(["Variant", *(f"{margin:g} m" for margin in counts), "Chosen (m)"], lines)}
    played = rounds.groupby("seed")["variant"].transform("size")
    outcomes, tests, failed = [], [], {}
    for (variant, reckless), rows in rounds[played == played.max()].groupby(["variant", "reckless"], sort=False):
        episodes, broken = rows["episodes"].sum(), failures(rows)
        failed[variant, reckless], (low, high) = set(broken), wilson(len(broken), episodes)
        share = f"{100 * len(broken) / episodes:.1f} ({100 * low:.1f} to {100 * high:.1f})"
        causes = [str(sum(name in names for names in broken.values())) for name in REQUIREMENTS]
        label = [variant, f"{reckless:.0%}"]
        outcomes.append([*label, f"{len(broken)} of {episodes:,}", share, *causes])
        if variant != DEFAULT:
            tests.append([*label, *paired(failed[DEFAULT, reckless], set(broken), episodes)])
    causes = [f"`{name}`" for name in REQUIREMENTS]
    headings = [
        "Default against",
        "Reckless",
        "Only the default fails",
        "Only the other fails",
        "Ratio of failures",
        "p",
    ]
    return found | {
        "failures": markdown(["Variant", "Reckless", "Failures", "In %", *causes], outcomes),
        "tests": markdown(headings, tests),
    }
