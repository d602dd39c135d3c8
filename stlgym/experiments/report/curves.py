"""Learning curves as matplotlib figures, from the tables of `tables`."""

import os
from collections.abc import Iterable
from itertools import cycle, islice
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter, PercentFormatter

from stlgym.errors import InputError
from stlgym.experiments.report.tables import WHOLE_SPEC
from stlgym.files import replacing
from stlgym.stl.source import shorten

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444")  # after Okabe and Ito
DASHES = ("-", "--", "-.", ":")  # so that the curves also differ in grey print
MARKERS = "osD^v"
COLUMNS = 3
WIDTHS, PANEL_HEIGHT = (3.5, 7.0), 1.95  # inches: a column of a paper, for one panel, and its whole page
FORMATS = ("pdf", "svg", "png")
LABEL_LENGTH, LEGEND_ENTRIES = 40, 48
# Users' names are neither mathtext nor TeX. Publishers refuse Type 3 fonts, matplotlib's default in a PDF.
STYLE: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 8, "pdf.fonttype": 42, "svg.hashsalt": "0"}
NO_DATE: dict[str, Any] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
Quantity = Literal["success", "cost"]
AXIS_LABELS = {"success": "spec satisfied", "cost": "cost so far"}


class Look(NamedTuple):
    colour: str
    dash: Any  # a linestyle
    marker: str


def looks_of(agents: Iterable[str]) -> dict[str, Look]:
    styles = map(Look, cycle(COLOURS), cycle(DASHES), cycle(MARKERS))
    return dict(zip(dict.fromkeys(agents), styles, strict=False))


def draw_curves(
    curves: pd.DataFrame,
    final: pd.DataFrame | None = None,
    quantity: Quantity = "success",
    looks: dict[str, Look] | None = None,
) -> Figure:
    """A panel for each env of `learning_curves`. `final`, from `satisfaction`, adds the evaluations at the right."""
    if curves.empty:
        raise InputError("there is no curve to draw: no run has finished a training episode")
    if quantity not in AXIS_LABELS:
        raise InputError(f"quantity must be 'success' or 'cost', not {quantity!r}")
    envs = dict(tuple(curves.groupby("env", sort=False)))
    final = None if final is None or quantity == "cost" else final[final["env"].isin(list(envs))]
    drawn = looks_of([*curves["agent"], *(() if final is None else final["agent"])])
    looks = drawn if looks is None else {agent: look for agent, look in looks.items() if agent in drawn}
    columns = 2 if len(envs) == 4 else min(len(envs), COLUMNS)
    rows, width = -(-len(envs) // columns), WIDTHS[columns > 1]
    listed = dict(islice(looks.items(), LEGEND_ENTRIES))
    longest = min(max(len(str(agent)) for agent in listed), LABEL_LENGTH)
    lines = -(-len(listed) // max(1, int(width / (0.55 + 0.058 * longest))))  # of the legend
    with matplotlib.rc_context(STYLE):
        figure = Figure((width, PANEL_HEIGHT * rows + 0.3 + 0.18 * lines), layout="constrained")
        for index, (env, own) in enumerate(envs.items()):
            axes = figure.add_subplot(rows, columns, index + 1)
            _draw_panel(axes, own, None if final is None else final[final["env"] == env], quantity, looks)
            axes.set_xlim(_span(curves["step"]))
            axes.set_title(shorten(str(env), LABEL_LENGTH if columns < COLUMNS else 22), fontsize=9, loc="left")
            if index % columns:
                axes.set_ylabel("")
                axes.tick_params(labelleft=quantity == "cost")
            if index + columns < len(envs):
                axes.set_xlabel("")
        _add_legend(figure, listed, -(-len(listed) // lines), markers=final is not None)
    return figure


def _draw_panel(
    axes: Axes, curves: pd.DataFrame, final: pd.DataFrame | None, quantity: Quantity, looks: dict[str, Look]
) -> None:
    names = ["rate", "low", "high"] if quantity == "success" else ["cost", "cost_low", "cost_high"]
    for agent, own in curves.groupby("agent", sort=False):
        look, (mean, low, high) = looks[agent], own[names].to_numpy(float).T
        axes.fill_between(own["step"], low, high, color=look.colour, alpha=0.16, linewidth=0)
        axes.plot(
            own["step"], mean, color=look.colour, linestyle=look.dash, linewidth=1.4, marker="." * (len(own) == 1)
        )
    axes.set(xscale="log", xlabel="environment steps", ylabel=AXIS_LABELS[quantity])
    if quantity == "success":
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    else:
        axes.set_yscale("symlog", linthresh=1, linscale=0.5)  # a cost may be 0
        axes.set_ylim(-0.1, max(10, 1.5 * curves[["cost", "cost_high"]].max(axis=None)))
        axes.yaxis.set_major_formatter(FuncFormatter(_count))
    axes.xaxis.set_major_formatter(FuncFormatter(_count))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92", linewidth=0.6)
    axes.set_axisbelow(True)
    if final is not None and len(final):
        _draw_final(axes, final[final["requirement"] == WHOLE_SPEC], looks)


def _span(steps: pd.Series) -> tuple[float, float]:
    """Wide enough for two labelled powers of ten."""
    first, last = np.log10([steps.min(), steps.max()])
    return 10 ** min(first - 0.05, np.floor(last + 0.05) - 1), 10 ** (last + 0.05)


def _draw_final(axes: Axes, final: pd.DataFrame, looks: dict[str, Look]) -> None:
    """The evaluations, in a strip of their own: they come from other layouts, with no exploration."""
    strip = axes.inset_axes((1.03, 0, min(0.08 + 0.035 * len(final), 0.4), 1), facecolor="0.96")
    for place, row in enumerate(final.itertuples()):
        look, errors = looks[row.agent], [[row.rate - row.low], [row.high - row.rate]]
        strip.errorbar(place, row.rate, errors, color=look.colour, marker=look.marker, markersize=3.2, linewidth=1)
    strip.set(xlim=(-0.8, len(final) - 0.2), ylim=axes.get_ylim(), xticks=[], yticks=[])
    strip.set_title("final", fontsize=7, color="0.3", pad=3)
    strip.spines[:].set_visible(False)


def _add_legend(figure: Figure, looks: dict[str, Look], across: int, markers: bool) -> None:
    handles = [
        Line2D([], [], color=look.colour, linestyle=look.dash, marker=look.marker * markers, markersize=3.2)
        for look in looks.values()
    ]
    legend = figure.legend(
        handles, ["-"] * len(looks), loc="outside lower center", ncols=across, frameon=False, handlelength=2.8
    )
    for text, agent in zip(legend.get_texts(), looks, strict=True):  # as a label, one that starts with _ is skipped
        text.set_text(shorten(str(agent), LABEL_LENGTH))


def _count(value: float, _: Any = None) -> str:
    size, unit = next((pair for pair in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if value >= pair[0]), (1, ""))
    return f"{value / size:g}{unit}"


def export(figure: Figure, file: Path | BinaryIO, kind: str) -> None:
    with matplotlib.rc_context(STYLE):
        figure.savefig(file, format=kind, dpi=300, metadata=NO_DATE.get(kind))


def save_figure(figure: Figure, path: str | os.PathLike[str]) -> None:
    """As PDF, SVG or PNG, by the name's ending. It replaces any file of that name."""
    if (kind := Path(path).suffix.lower()[1:]) not in FORMATS:
        raise InputError(f"cannot write a figure to {os.fspath(path)}: its name must end in .pdf, .svg or .png")
    with replacing(Path(path)) as draft:
        export(figure, draft, kind)
