"""The report's one page. It holds its pictures and styles, and has no script."""

import base64
import io
from importlib.resources import files
from typing import Any, get_args

import jinja2
import numpy as np
import pandas as pd

import stlgym
from stlgym.experiments.evaluation import percent
from stlgym.experiments.report.collecting import Collection
from stlgym.experiments.report.curves import Look, Quantity, draw_curves, export, looks_of
from stlgym.experiments.report.tables import WHOLE_SPEC
from stlgym.experiments.report.worst import pictures

Tables = dict[str, pd.DataFrame]


def render_page(title: str, collection: Collection, tables: Tables) -> str:
    filters = {"percent": percent, "points": points, "amount": amount, "duration": duration}
    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    templates.filters.update(filters)
    template, style = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.jinja", "page.css"))
    looks = looks_of(collection.runs["agent"])
    shown = [_uri(one, "png") if isinstance(one, bytes) else one for one in pictures(collection, tables["worst"])]
    tables = tables | {"worst": tables["worst"].assign(picture=shown)}
    specs = {env: source.run.description.recipe for (env, _, _), source in collection.sources.items()}
    return templates.from_string(template).render(
        title=title,
        style=style,
        version=stlgym.__version__,
        whole=WHOLE_SPEC,
        looks=looks,
        runs=len(collection.runs),
        episodes=len(collection.evaluations),
        problems=collection.problems.to_dict("records"),
        envs=[_section(env, tables, looks) | {"recipe": recipe} for env, recipe in specs.items()],
    )


def _section(env: str, tables: Tables, looks: dict[str, Look]) -> dict[str, Any]:
    own = {name: table[table["env"] == env] for name, table in tables.items() if "env" in table}
    rates: dict[str, dict[str, Any]] = {}  # by agent and requirement
    for row in own["satisfaction"].to_dict("records"):
        rates.setdefault(row["agent"], {})[row["requirement"]] = row
    figures = {}
    for quantity in get_args(Quantity) if len(own["curves"]) else ():
        figure = draw_curves(own["curves"], own["satisfaction"], quantity, looks)
        figure.axes[0].set_title(" ", loc="left")  # the section has the name
        figure.set_size_inches(figure.get_size_inches() + np.array([0.8, 0.3]))
        export(figure, drawn := io.BytesIO(), "svg")
        figures[quantity] = _uri(drawn.getvalue(), "svg+xml")
    rows = {name: own[name].to_dict("records") for name in ("training", "comparisons", "worst", "runs")}
    return {"name": env, "rates": rates, "figures": figures, **rows}


def _uri(image: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image).decode()}"


def points(difference: float) -> str:
    return f"{100 * difference:+.1f}".replace("-", "\N{MINUS SIGN}") if difference else "0"


def amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 or value == round(value) else f"{value:.1f}"


def duration(seconds: float) -> str:
    size, unit = (3600, "h") if seconds >= 5400 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / size:.1f} {unit}"
