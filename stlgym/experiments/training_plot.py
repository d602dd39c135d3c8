"""A run's plot: each requirement in each episode, the robustness, and the router's choice against the true task."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stlgym.experiments.runs import Run
from stlgym.files import replacing

HELD, BROKEN, INK = "#0072b2", "#d55e00", "#333333"
TASK_COLOURS = ("#e6e6e6", "#fbe3b8", "#cdebdf", "#d3e8f7", "#f0d9e6", "#f7f3b9", "#dcd6f2", "#e3d5c8")
MAX_MARKS = 120  # with more episodes than this, or with several at a time, lines show their means
BINS = 50
MAX_LABELS = 12


def plot_training(path: Path, run: Run) -> None:
    episodes, routing, names = run.episodes(), run.routing(), run.description.requirements
    routed = routing["expert"].notna().any() and (routing["task"].notna().any() or routing["expert"].max() > 0)
    heights = [max(2, 0.7 * min(len(names), 16)), 3, 2][: 2 + routed]
    figure = Figure(figsize=(9, 0.6 * sum(heights) + 1.2), layout="constrained")
    axes = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    end = max([episodes["step"].max(), *routing["step"]])
    singly = len(episodes) <= MAX_MARKS and episodes["step"].is_unique
    marks = episodes[["success", "robustness"]].assign(middle=episodes["step"] - episodes["length"] / 2)
    marks = marks.join(episodes[[f"cost.{name}" for name in names]] == 0)
    if not singly:
        marks = marks.groupby((episodes["step"] - 1) * BINS // end).mean()
    (_verdicts if singly else _shares)(axes[0], marks, names)
    _margins(axes[1], marks, singly)
    if routed:
        _experts(axes[2], routing, end)
    shifts = (run.description.recipe.scenario or {}).get("shifts") or {}
    _shade_tasks(axes, routing, end, shifts.get("tasks", ()))
    axes[-1].set(xlim=(0, end), xlabel="environment steps")
    for one in axes:
        one.spines[["top", "right"]].set_visible(False)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=110)


def _verdicts(axes: Axes, marks: pd.DataFrame, names: Sequence[str]) -> None:
    held, area = marks[[f"cost.{name}" for name in names]].to_numpy() == 1, min(45, 2000 / len(marks))
    for which, marker, colour, label in ((held, "o", HELD, "satisfied"), (~held, "X", BROKEN, "violated")):
        episode, requirement = np.nonzero(which)
        axes.scatter(marks["middle"].to_numpy()[episode], requirement, c=colour, marker=marker, s=area, label=label)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.figure.legend(loc="outside lower center", ncols=2, frameon=False)


def _shares(axes: Axes, marks: pd.DataFrame, names: Sequence[str]) -> None:
    lines = [axes.plot(marks["middle"], marks[f"cost.{name}"], ".-", linewidth=1)[0] for name in names]
    lines += axes.plot(marks["middle"], marks["success"], ".-", color=INK, linewidth=2)
    axes.set(ylim=(-0.03, 1.03), ylabel="share satisfied")
    legend = axes.figure.legend(lines, [*names, "whole spec"], loc="outside lower center", ncols=6, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _margins(axes: Axes, marks: pd.DataFrame, singly: bool) -> None:
    marks = marks[np.isfinite(marks["robustness"])]
    axes.axhline(0, color=INK, linewidth=0.8)
    if singly:
        colours = np.where(marks["success"], HELD, BROKEN).tolist()
        axes.vlines(marks["middle"], 0, marks["robustness"], colors=colours)
        axes.scatter(marks["middle"], marks["robustness"], c=colours, s=20, zorder=3)
    else:
        axes.plot(marks["middle"], marks["robustness"], ".-", color=HELD)
    axes.set_ylabel("robustness of the spec" if singly else "mean robustness")


def _experts(axes: Axes, routing: pd.DataFrame, end: int) -> None:
    top = int(routing["expert"].max())
    axes.stairs(routing["expert"], [*routing["step"] - 1, end], baseline=None, color=INK, linewidth=1.5)
    axes.set(yticks=range(top + 1), ylim=(-0.4, top + 0.4), ylabel="expert in use")


def _shade_tasks(axes: Sequence[Axes], routing: pd.DataFrame, end: int, tasks: Sequence[dict[str, Any]]) -> None:
    known = routing.dropna(subset="task")
    changes = known[known["task"].diff() != 0]
    edges = [*changes["step"] - 1, end]
    for task, start, stop in zip(map(int, changes["task"]), edges, edges[1:], strict=False):
        for one in axes:
            one.axvspan(start, stop, color=TASK_COLOURS[task % len(TASK_COLOURS)], alpha=0.6, linewidth=0, zorder=0)
        if len(changes) <= MAX_LABELS:
            label = "\n".join([f"task {task}", *(tasks[task] if task < len(tasks) else ())])
            where = axes[0].get_xaxis_transform()
            axes[0].text((start + stop) / 2, 1.03, label, transform=where, ha="center", size=9, parse_math=False)
