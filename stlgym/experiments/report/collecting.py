"""Reads a sweep's folder, a folder of runs or one run into the DataFrames that `tables` takes."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from stlgym.errors import InputError
from stlgym.experiments.report.labels import label_runs
from stlgym.experiments.report.tables import curve_points
from stlgym.experiments.results import Result
from stlgym.experiments.runs import CONFIG, Run
from stlgym.experiments.sweep.plan import Entry
from stlgym.experiments.sweep.schema import DEFAULT_VARIANT
from stlgym.experiments.sweep.store import REPLACED, evaluation_of, read_entry

MAX_DEPTH = 8  # folders below the one given
KEYS = ["env", "agent", "seed"]
TOTALS = {"step": "steps", "violations": "failures"}  # columns of a run's progress, as the report names them
RUN_COLUMNS = [*KEYS, "run", "steps", "wall_seconds", "cpu_seconds", "cost", "episodes", "failures", "success_rate"]


class Source(NamedTuple):
    """A finished run."""

    name: str  # its path within the folder
    run: Run
    entry: Entry | None
    result: Result | None
    totals: dict[str, Any]
    points: pd.DataFrame
    episodes: pd.DataFrame | None  # of the evaluation


@dataclass(frozen=True)
class Collection:
    runs: pd.DataFrame
    evaluations: pd.DataFrame
    points: pd.DataFrame
    problems: pd.DataFrame  # run, state and detail, for each run that is missing from some of the above
    sources: dict[tuple[str, str, int], Source]  # by env, agent and seed


def collect(folder: str | os.PathLike[str]) -> Collection:
    root = Path(os.path.abspath(os.path.expanduser(folder)))
    if not root.is_dir():
        raise InputError(
            f"there is no folder {os.fspath(folder)}: give one that `stlgym sweep` or `stlgym train` wrote"
        )
    found, problems = [], []
    for place in _places(root, MAX_DEPTH):
        name = place.name if place == root else place.relative_to(root).as_posix()
        try:
            read = _read(place, name)
        except (InputError, OSError) as error:
            read = "unreadable", str(error)
        if isinstance(read, Source):
            found.append(read)
        else:
            problems.append((name, *read))
    if not found and not problems:
        raise InputError(f"{os.fspath(folder)} holds no run: give a folder that `stlgym sweep` or `stlgym train` wrote")
    found.sort(key=_rank)
    labels = label_runs([(one.run.description, one.entry) for one in found]) if found else []
    sources: dict[tuple[str, str, int], Source] = {}
    for label, one in zip(labels, found, strict=True):
        if (first := sources.setdefault((*label, one.run.config.seed), one)) is not one:
            problems.append((one.name, "repeated", f"it has the settings and the seed of {first.name}, which counts"))
        elif one.result is None:
            fix = "run the sweep again" if one.entry else "score it with `stlgym eval`"
            problems.append((one.name, "not evaluated", f"only its training is shown: {fix}"))
    return _tabulate(sources, problems)


def _rank(source: Source) -> tuple[Any, ...]:
    """As in the sweep files, but the unchanged runs first. Of two that repeat each other, an evaluated one counts."""
    if (entry := source.entry) is None:
        return True, source.result is None
    return False, entry.variant != DEFAULT_VARIANT, entry.sweep, entry.rank


def _places(folder: Path, depth: int) -> Iterator[Path]:
    """Each run's folder, and each place that a sweep keeps for one."""
    if os.path.isfile(folder / CONFIG):
        yield folder
        return
    with suppress(OSError):  # not ours to read
        for path in sorted(folder.iterdir()):
            if re.fullmatch(r"seed\d+\.json", path.name) and not (path.with_suffix("") / CONFIG).is_file():
                yield path.with_suffix("")
            elif depth and path.is_dir() and path.name != REPLACED and not path.name.startswith("."):
                yield from _places(path, depth - 1)


def _read(place: Path, name: str) -> Source | tuple[str, str]:
    """The run, or its state and why it has no results."""
    entry = None
    if not place.exists() and (entry := read_entry(place)):
        return ("failed", entry.error) if entry.error else ("unfinished", "it has yet to run, or is running now")
    with suppress(InputError):  # some other file of that name
        entry = read_entry(place)
    run = Run(place)
    progress = run.progress()
    if not run.finished:
        step = int(progress["step"].max()) if len(progress) else 0
        return "unfinished", f"it has trained for {step:,} of {run.config.steps or 0:,} steps"
    if progress.empty:
        raise InputError("its log of progress is missing")
    result, totals = evaluation_of(run, entry), progress.rename(columns=TOTALS).tail(1).to_dict("records")[0]
    if len(trained := run.episodes()) != totals["episodes"]:
        raise InputError(f"its log holds {len(trained):,} of its {totals['episodes']:,} training episodes")
    episodes = None if result is None else result.episodes().rename(columns={"seed": "layout"})
    return Source(name, run, entry, result, totals, curve_points(trained, progress), episodes)


def _tabulate(sources: dict[tuple[str, str, int], Source], problems: list[tuple[str, str, str]]) -> Collection:
    runs = [
        dict(zip(KEYS, key, strict=True), run=one.name, **one.totals)
        | ({} if one.episodes is None else {"success_rate": one.episodes["success"].mean()})
        for key, one in sources.items()
    ]
    return Collection(
        pd.DataFrame(runs, columns=RUN_COLUMNS),
        _stack({key: one.episodes for key, one in sources.items()}, ["layout", "success", "robustness"]),
        _stack({key: one.points for key, one in sources.items()}, ["until", "step", "episodes", "successes", "cost"]),
        pd.DataFrame(problems, columns=["run", "state", "detail"]),
        sources,
    )


def _stack(tables: dict[Any, pd.DataFrame | None], columns: list[str]) -> pd.DataFrame:
    filled = {key: table for key, table in tables.items() if table is not None and len(table)}
    if not filled:
        return pd.DataFrame(columns=[*KEYS, *columns])
    return pd.concat(filled, names=[*KEYS, None]).reset_index(KEYS).reset_index(drop=True)
