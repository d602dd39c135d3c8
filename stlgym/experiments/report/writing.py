"""Writes a report: the page, its tables as CSV, and the learning curves for a paper."""

import os
from pathlib import Path

from stlgym.errors import InputError
from stlgym.experiments.report.collecting import Collection, collect
from stlgym.experiments.report.curves import FORMATS, draw_curves, looks_of, save_figure
from stlgym.experiments.report.page import Tables, render_page
from stlgym.experiments.report.tables import comparisons, learning_curves, satisfaction, training, write_csv
from stlgym.experiments.report.worst import worst_episodes
from stlgym.files import check_output, replacing

PAGE = "report.html"
MAX_PANELS = 24  # in the figure's file; the page draws every env


def write_report(
    folder: str | os.PathLike[str], out: str | os.PathLike[str] | None = None, force: bool = False
) -> Path:
    """Report on the runs in `folder`, into `out` or else its subfolder report/. Returns the page's path."""
    collection = collect(folder)
    source = Path(os.path.expanduser(folder))
    target = source / "report" if out is None else Path(os.path.expanduser(out))
    if target.exists() and not target.is_dir():
        raise InputError(f"{target} is a file: name a folder for the report")
    tables = build_tables(collection)
    sheets, figures = {target / f"{name}.csv": name for name in tables}, [target / f"curves.{end}" for end in FORMATS]
    target.mkdir(parents=True, exist_ok=True)
    for path in (target / PAGE, *sheets, *figures):
        check_output(path, force)
    page = render_page(source.resolve().name, collection, tables)
    for path, name in sheets.items():
        write_csv(tables[name], path)
    curves = tables["curves"][tables["curves"]["env"].isin(tables["curves"]["env"].unique()[:MAX_PANELS])]
    if len(curves):
        figure = draw_curves(curves, tables["satisfaction"], looks=looks_of(collection.runs["agent"]))
        for path in figures:
            save_figure(figure, path)
    with replacing(target / PAGE) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
    return target / PAGE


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
