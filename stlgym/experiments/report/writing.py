"""Writes a report: the page, its tables as CSV, and the learning curves for a paper."""

import os
import warnings
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any

from stlgym.errors import InputError
from stlgym.experiments.report.collecting import Collection, collect
from stlgym.experiments.report.curves import FORMATS, Quantity, draw_curves, looks_of, save_figure
from stlgym.experiments.report.page import Tables, render_page
from stlgym.experiments.report.tables import comparisons, learning_curves, satisfaction, training, write_csv
from stlgym.experiments.report.worst import worst_episodes
from stlgym.files import check_output, check_writable, replacing

PAGE = "report.html"
FIGURES: dict[Quantity, str] = {"success": "curves", "cost": "costs"}  # the stems of their files
MAX_PANELS = 24  # in a figure's file; the page draws every env


def write_report(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    force: bool = False,
    tell: Callable[[str], Any] = warnings.warn,
) -> Path:
    """Report on the runs in `folder`, into `out` or else its subfolder report/. Returns the page's path.

    `tell` hears of runs that are missing from the results, which a figure taken alone would not show.
    """
    collection = collect(folder)
    source = Path(os.path.expanduser(folder))
    target = source / "report" if out is None else Path(os.path.expanduser(out))
    if target.suffix.lower() == ".html":
        raise InputError(f"a report is a folder, which holds {PAGE} and its tables: name one, not {target}")
    check_writable(target)
    tables = build_tables(collection)
    sheets = {target / f"{name}.csv": name for name in tables}
    figures = {quantity: [target / f"{stem}.{end}" for end in FORMATS] for quantity, stem in FIGURES.items()}
    target.mkdir(parents=True, exist_ok=True)
    for path in (target / PAGE, *sheets, *chain(*figures.values())):
        check_output(path, force)
    page = render_page(source.resolve().name, collection, tables)
    for path, name in sheets.items():
        write_csv(tables[name], path)
    for quantity, paths in figures.items():
        _write_figure(tables, quantity, paths)
    with replacing(target / PAGE) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
    if len(collection.problems):
        counts = ", ".join(f"{count} {state}" for state, count in collection.problems["state"].value_counts().items())
        tell(f"some runs are missing from the results ({counts}): the top of the page says why")
    return target / PAGE


def _write_figure(tables: Tables, quantity: Quantity, paths: list[Path]) -> None:
    curves = tables["curves"]
    if curves.empty:
        for path in paths:
            path.unlink(missing_ok=True)  # an earlier report's
        return
    shown = curves[curves["env"].isin(curves["env"].unique()[:MAX_PANELS])]
    figure = draw_curves(shown, tables["satisfaction"], quantity, looks_of(tables["runs"]["agent"]))
    for path in paths:
        save_figure(figure, path)


def build_tables(collection: Collection) -> Tables:
    """By the names of their files."""
    return {
        "satisfaction": satisfaction(collection.evaluations),
        "comparisons": comparisons(collection.evaluations),
        "training": training(collection.runs),
        "curves": learning_curves(collection.points),
        "worst": worst_episodes(collection),
        "problems": collection.problems,
        "runs": collection.runs,
        "evaluations": collection.evaluations,
        "points": collection.points,
    }
