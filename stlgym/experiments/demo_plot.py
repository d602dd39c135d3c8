"""The demo's plot: each requirement in each episode, the robustness, and the router's choice."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from stlgym.files import replacing

HELD, BROKEN, INK = "#0072b2", "#d55e00", "#333333"


def plot_demo(path: Path, episodes: pd.DataFrame, experts: np.ndarray, names: Sequence[str]) -> None:
    figure = Figure(figsize=(9, 6), layout="constrained")
    verdicts, margins, routing = axes = figure.subplots(3, sharex=True, height_ratios=[3, 3, 2])
    ends = episodes["step"].to_numpy()
    starts = np.append(0, ends[:-1])
    middles = (starts + ends) / 2

    held = episodes[[f"cost.{name}" for name in names]].to_numpy() == 0
    for which, marker, colour, label in ((held, "o", HELD, "satisfied"), (~held, "X", BROKEN, "violated")):
        episode, requirement = np.nonzero(which)
        verdicts.scatter(middles[episode], requirement, c=colour, marker=marker, s=45, label=label)
    verdicts.set_yticks(range(len(names)), names)
    verdicts.set_ylim(len(names) - 0.4, -0.6)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)

    colours = np.where(episodes["success"], HELD, BROKEN)
    margins.vlines(middles, 0, episodes["robustness"], colors=colours)
    margins.scatter(middles, episodes["robustness"], c=colours, s=30, zorder=3)
    margins.axhline(0, color=INK, linewidth=0.8)
    margins.set_ylabel("robustness of the spec")

    routing.step(np.arange(len(experts)), experts, where="post", color=INK)
    routing.set(yticks=range(experts.max() + 1), ylim=(-0.4, experts.max() + 0.4), xlim=(0, ends[-1]))
    routing.set(ylabel="expert in use", xlabel="environment steps")

    for number, (phase, rows) in enumerate(episodes.groupby("phase", sort=False).indices.items()):
        start, end = starts[rows[0]], ends[rows[-1]]
        verdicts.text(
            (start + end) / 2, 1.03, str(phase), transform=verdicts.get_xaxis_transform(), ha="center", size=12
        )
        for one in axes if number % 2 else ():
            one.axvspan(start, end, color="0.92", zorder=0)
    for one in axes:
        one.spines[["top", "right"]].set_visible(False)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=110)
