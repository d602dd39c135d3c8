"""Each agent's worst episodes, with their explanations and pictures."""

import io
from typing import Any

import pandas as pd
from PIL import Image

from stlgym.errors import InputError
from stlgym.experiments.replay import picture
from stlgym.experiments.report.collecting import KEYS, Collection
from stlgym.experiments.report.tables import GROUP
from stlgym.experiments.results import reasons

FAILURES_SHOWN = 2  # for each agent in each env
MAX_PICTURES = 120  # about 5 MB
COLUMNS = [*KEYS, "run", "layout", "success", "robustness", "explanation"]


def worst_episodes(collection: Collection) -> pd.DataFrame:
    """Over all seeds, the failures of least robustness; or the narrowest success of an agent that never failed."""
    rows = []
    for _, own in collection.evaluations.groupby(GROUP, sort=False):
        ranked = own.sort_values(["success", "robustness", "layout"], kind="stable")
        for row in ranked.head(min(max((ranked["success"] == 0).sum(), 1), FAILURES_SHOWN)).itertuples():
            key = row.env, row.agent, row.seed
            source = collection.sources[key]
            explained = {why["seed"]: why for why in source.result.summary["worst"]} if source.result else {}
            why = "\n".join(reasons(explained[row.layout])) if row.layout in explained else ""
            rows.append((*key, source.name, row.layout, bool(row.success), row.robustness, why))
    return pd.DataFrame(rows, columns=COLUMNS)


def pictures(collection: Collection, worst: pd.DataFrame) -> list[bytes | str]:
    """For each row, its last frame as a PNG, or why there is none. Every agent gets one before any gets two."""
    chosen = set(worst.groupby(GROUP).cumcount().sort_values(kind="stable").index[:MAX_PICTURES])
    too_many = f"a page holds {MAX_PICTURES} pictures at most"
    return [_picture(collection, row) if row.Index in chosen else too_many for row in worst.itertuples()]


def _picture(collection: Collection, row: Any) -> bytes | str:
    result = collection.sources[row.env, row.agent, row.seed].result
    assert result is not None
    if result.recipe.scenario is None:  # making it would import whatever module the run's file names
        return "only stlgym's own scenarios are drawn"
    try:
        frame = Image.fromarray(picture(result, int(row.layout)))
    except InputError as error:
        return str(error)
    frame.save(encoded := io.BytesIO(), "png")
    return encoded.getvalue()
