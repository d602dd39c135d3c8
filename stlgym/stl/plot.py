"""A figure of why each requirement holds or fails."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from stlgym.stl import offline
from stlgym.stl.explanation import Explanation, Finding
from stlgym.stl.program import Logic, Program, reachable
from stlgym.stl.source import shorten
from stlgym.stl.spec import Spec

FORMATS = (".png", ".pdf", ".svg")
MAX_PANELS = 12
MAX_CURVES = 4
MAX_POINTS = 4000
GOOD, BAD, DECISIVE = "#1a7f37", "#cf222e", "#0550ae"
OTHERS = ("#e09b3d", "#8c959f", "#a475f9", "#3aa6a0")


def plot(spec: Spec, signals: Any, explanation: Explanation, start: float, title: str, path: Path) -> None:
    """One panel for each requirement, violated ones first, with the margin of its predicates over time."""
    program = spec.program(offline.signal_names(signals))
    traces = offline.predicate_traces(program, signals)  # [predicates, T]
    times = start + spec.dt * np.arange(traces.shape[1])
    shown = sorted(zip(explanation, program.requirements, strict=True), key=lambda pair: pair[0].satisfied)[:MAX_PANELS]
    figure = Figure(figsize=(10, 0.7 + 2.1 * len(shown)), layout="constrained")
    panels = figure.subplots(len(shown), sharex=True, squeeze=False)[:, 0]
    for axes, (finding, root) in zip(panels, shown, strict=True):
        curves = _curves(program, root, finding)
        for colour, (label, predicate) in zip(OTHERS, curves.items(), strict=False):
            style = (DECISIVE, 1.8, 3) if label == finding.predicate else (colour, 1.1, 2)
            points = _envelope(times, traces[predicate])
            axes.plot(*points, color=style[0], linewidth=style[1], zorder=style[2], marker="." * (len(times) <= 60))
        _annotate(axes, finding, spec.dt, list(curves))
    panels[-1].set_xlabel("time")
    omitted = f" ({len(shown)} of {len(explanation)} requirements)" if len(shown) < len(explanation) else ""
    figure.suptitle(title + omitted, parse_math=False)
    figure.savefig(path, dpi=110)


def _curves(program: Program, root: int, finding: Finding) -> dict[str, int]:
    """Labels and indices of a requirement's predicates, the decisive one first."""
    nodes = [program.nodes[index] for index in reachable(program.nodes, [root])]
    labelled = {program.labels[node.left]: node.left for node in nodes if node.op == Logic.PREDICATE}
    return dict(sorted(labelled.items(), key=lambda item: item[0] != finding.predicate)[:MAX_CURVES])


def _envelope(times: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At most about MAX_POINTS points that keep every peak."""
    if len(times) <= MAX_POINTS:
        return times, values
    edges = np.arange(0, len(times), 2 * len(times) // MAX_POINTS)
    extremes = np.stack([np.minimum.reduceat(values, edges), np.maximum.reduceat(values, edges)], axis=1)
    return times[edges].repeat(2), extremes.reshape(-1)


def _annotate(axes: Axes, finding: Finding, dt: float, labels: list[str]) -> None:
    colour, verdict = (GOOD, "satisfied") if finding.satisfied else (BAD, "VIOLATED")
    if labels:
        names = [shorten(label, 36) for label in labels]
        legend = axes.legend(
            list(axes.lines), names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    axes.axhline(0, color="black", linewidth=0.7)
    spans = [(first - dt / 2, last - first + dt) for first, last in finding.violations[:MAX_POINTS]]
    axes.broken_barh(spans, (0, 1), transform=axes.get_xaxis_transform(), color=BAD, alpha=0.13, linewidth=0)
    if finding.margin is not None and np.isfinite(finding.margin):
        axes.plot(finding.time, finding.margin, "o", color=colour, markersize=8, markeredgecolor="white", zorder=4)
    heading = f"{shorten(finding.name, 50)}: {verdict}, robustness {finding.robustness:.4g}"
    axes.set_title(heading, loc="left", color=colour, fontsize=11, fontweight="bold", pad=18, parse_math=False)
    reason = axes.text(0, 1.04, shorten(finding.reason, 150), transform=axes.transAxes, fontsize=8, parse_math=False)
    reason.set_in_layout(False)
    axes.set_ylabel("margin")
    axes.spines[["top", "right"]].set_visible(False)
