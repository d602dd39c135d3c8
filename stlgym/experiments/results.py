"""A run's evaluations. Each has a numbered folder of its own, and is never changed."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import BadZipFile
from zlib import error as ZlibError

import numpy as np
import pandas as pd

from stlgym.errors import InputError
from stlgym.experiments.evaluation import Evaluation, check_counts, evaluate, wilson
from stlgym.experiments.recipe import Recipe
from stlgym.experiments.runs import FORMAT, Run, as_json, read_json, write_json
from stlgym.files import DRAFTS, check_writable
from stlgym.stl.explanation import plain

EVALUATIONS, RESULT, TABLE, ACTIONS = "evaluations", "result.json", "episodes.csv", "actions.npz"


@dataclass(frozen=True)
class _Stored:
    summary: dict[str, Any]
    recipe: Recipe


class Result:
    """One stored evaluation. `summary` is plain data, as `stlgym eval --json` prints it."""

    def __init__(self, folder: Path) -> None:
        stored = read_json(folder / RESULT, _Stored)
        self.folder, self.number, self.summary, self.recipe = folder, int(folder.name), stored.summary, stored.recipe

    def episodes(self) -> pd.DataFrame:
        """seed, success, robustness, return, cost and cost.NAME of each episode, and its task if the env has shifts."""
        try:
            table = pd.read_csv(self.folder / TABLE).drop(columns="format")
            if len(table) != self.summary["episodes"] or table.isna().any(axis=None):
                raise ValueError("some rows are missing or cut short")
            return table.apply(pd.to_numeric)
        except (FileNotFoundError, KeyError, ValueError) as error:
            raise InputError(f"{self.folder / TABLE} is damaged: {error}") from None

    def actions(self, seed: int) -> np.ndarray | None:
        """The actions [T, ...] of an episode, if it is one of those whose actions were kept."""
        try:
            with (self.folder / ACTIONS).open("rb") as file, np.load(file, allow_pickle=False) as archive:
                return archive.get(str(seed))
        except (BadZipFile, EOFError, FileNotFoundError, ValueError, ZlibError) as error:
            raise InputError(f"{self.folder / ACTIONS} is damaged: {error}") from None


def reasons(episode: dict[str, Any]) -> list[str]:
    """For one of a summary's `worst`: a line for each broken requirement, or else for the one that came closest."""
    ranked = sorted(episode["requirements"], key=lambda finding: float(finding["robustness"]))
    shown = [finding for finding in ranked if not finding["satisfied"]] or ranked[:1]
    return [f"{finding['name']}: {finding['reason']}" for finding in shown]


def results_of(run: Run) -> list[Result]:
    """Oldest first."""
    folders = [folder for folder in (run.folder / EVALUATIONS).glob("*") if folder.name.isdecimal()]
    return sorted(map(Result, folders), key=lambda result: result.number)


def evaluate_run(
    run: Run,
    episodes: int = 100,
    seed: int = 0,
    stl: str | None = None,
    options: dict[str, Any] | None = None,
    device: str = "auto",
    on_progress: Callable[[int], Any] | None = None,
) -> Result:
    """Score the last checkpoint and store the result. `stl` and `options` change the env that the run trained in."""
    check_counts(episodes, seed)
    check_writable(parent := run.folder / EVALUATIONS)
    asked = as_json({"episodes": episodes, "seed": seed, "stl": stl, "options": options or {}})
    recipe = run.description.recipe.changed(asked["stl"], asked["options"])
    with recipe.make() as env:
        agent = run.load_agent(env, device)
        training = run.totals(getattr(agent, "steps", 0))
        source, keywords = recipe.for_evaluate()
        evaluation = evaluate(agent, source, episodes, seed, on_progress, **keywords)
    about = {"agent": run.config.agent, "env": run.config.env, **asked, "training": training}
    parent.mkdir(exist_ok=True)
    with TemporaryDirectory(dir=parent, prefix=DRAFTS) as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        write_json(draft / RESULT, _Stored(plain(about | _summarise(evaluation)), recipe))
        _table(evaluation).to_csv(draft / TABLE, index=False, lineterminator="\n")
        arrays: dict[str, Any] = {str(seed): actions for seed, actions in evaluation.actions.items()}
        np.savez_compressed(draft / ACTIONS, format=FORMAT, **arrays)
        return Result(_publish(draft, parent))


def _publish(draft: Path, parent: Path) -> Path:
    """Give the draft the next number. A rename never replaces a folder that holds something, so racing is safe."""
    taken = [int(folder.name) for folder in parent.iterdir() if folder.name.isdecimal()]
    for number in count(max(taken, default=0) + 1):
        folder = parent / str(number)
        try:
            os.rename(draft, folder)
            break
        except OSError:
            if not folder.exists():
                raise
    return folder


def _summarise(evaluation: Evaluation) -> dict[str, Any]:
    shares, intervals = evaluation.satisfaction, evaluation.intervals
    return {
        "success_rate": evaluation.success_rate,
        "interval": evaluation.interval,
        "requirements": {name: {"satisfaction": shares[name], "interval": intervals[name]} for name in shares},
        "tasks": [
            {"task": task, "episodes": total, "success_rate": held / total, "interval": wilson(held, total)}
            for task, (held, total) in evaluation.by_task.items()
        ],
        "mean_robustness": evaluation.mean_robustness,
        "worst_robustness": evaluation.worst_robustness,
        "mean_cost": evaluation.mean_cost,
        "mean_return": float(evaluation.returns.mean()),
        "worst": [{"seed": seed, **why.to_dict()} for seed, why in evaluation.explanations.items()],
    }


def _table(evaluation: Evaluation) -> pd.DataFrame:
    columns = {"seed": evaluation.seeds, "success": evaluation.successes.astype(int)}
    columns |= {"robustness": evaluation.robustness, "return": evaluation.returns, "cost": evaluation.costs.sum(1)}
    columns |= {f"cost.{name}": costs for name, costs in zip(evaluation.names, evaluation.costs.T, strict=True)}
    if evaluation.tasks is not None:
        columns["task"] = evaluation.tasks
    return pd.DataFrame(columns).assign(format=FORMAT)
