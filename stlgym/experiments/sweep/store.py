"""A sweep's folder: ENV/VARIANT/AGENT/seedN/ is a run, which appears whole, and seedN.json beside it is its `Entry`."""

import os
import time
from contextlib import suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from stlgym.errors import InputError
from stlgym.experiments.results import Result, results_of
from stlgym.experiments.runs import Description, Run, read_json, write_json
from stlgym.experiments.sweep.plan import Entry, Job
from stlgym.files import DRAFTS

REPLACED = "_replaced"  # no env's folder starts so
ENTRIES = "seed*.json"


def entry_path(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.json")


def read_entry(folder: Path) -> Entry | None:
    """That of a run's folder, if a sweep has asked for the run."""
    return read_json(path, Entry) if (path := entry_path(folder)).is_file() else None


def write_entry(out: Path, entry: Entry) -> None:
    folder = out / entry.place
    with suppress(InputError):  # a damaged one is written again
        if read_entry(folder) == entry:
            return
    folder.parent.mkdir(parents=True, exist_ok=True)
    write_json(entry_path(folder), entry)


def withdraw(out: Path, entries: list[Entry]) -> None:
    """Forget the runs that this file no longer asks for, unless they have a result."""
    wanted = {out / entry.place for entry in entries}
    for path in out.glob(f"*/*/*/{ENTRIES}"):
        if (folder := path.with_suffix("")) not in wanted and not folder.exists():
            with suppress(InputError):
                if read_json(path, Entry).sweep == entries[0].sweep:
                    path.unlink(missing_ok=True)


def task_of(description: Description) -> dict[str, Any]:
    """What decides the layouts and their verdicts, by the names that users know it by."""
    recipe = description.recipe
    scenario = {key: value for key, value in (recipe.scenario or {}).items() if key not in ("source", "description")}
    return {"env": recipe.env, "spec": recipe.spec, **flat({"params": recipe.params, **scenario, **recipe.options})}


def flat(tables: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as one, with dotted keys."""
    values: dict[str, Any] = {}
    for key, value in tables.items():
        values |= flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return values


def what_differs(out: Path, job: Job) -> str | None:
    """Why what lies in a job's place is not its run, or None if it is."""
    folder = out / job.entry.place
    try:
        run, entry = Run(folder), read_entry(folder) or job.entry
    except InputError as error:
        return str(error)
    if not run.finished:
        return "it is unfinished"
    old, new = _identity(run.description, entry), _identity(job.description, job.entry)
    for key in {**new, **old}:
        if repr(old.get(key)) != repr(new.get(key)):
            values = (f"{side[key]!r:.60}" if key in side else "not set" for side in (old, new))
            return "the spec's text has changed" if key == "spec" else "{} was {}, and is now {}".format(key, *values)
    return None


def _identity(description: Description, entry: Entry) -> dict[str, Any]:
    config = {key: getattr(description.config, key) for key in ("agent", "seed", "device")}
    settings = flat(description.settings) | {"training.steps": description.config.steps}
    return config | task_of(description) | settings | {"threads": entry.threads}


def evaluation_of(run: Run, entry: Entry | None) -> Result | None:
    """Of the last checkpoint in the run's own env: the one that its sweep asks for, or else the largest and latest."""
    last = run.progress()["step"].max()
    fitting = [
        result
        for result in results_of(run)
        if result.recipe.twin(run.description.recipe) and result.summary["training"]["step"] == last
        if entry is None
        or (result.summary["episodes"], result.summary["seed"]) == (entry.episodes, entry.evaluation_seed)
    ]
    return max(fitting, key=lambda result: (result.summary["episodes"], result.number), default=None)


def put(out: Path, job: Job, files: dict[str, bytes]) -> None:
    """Move a run that has come back into its place in one step. If another sweep was quicker, its run stays."""
    folder = out / job.entry.place
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent, prefix=DRAFTS) as scratch:
        draft = Path(scratch, folder.name)
        for name, content in files.items():
            if not (path := (draft / name).resolve()).is_relative_to(draft.resolve()):
                raise InputError(f"a worker sent back a file outside the run's folder: {name!r}")
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        try:
            os.rename(draft, folder)  # never replaces a folder that holds something
        except OSError:
            if not folder.exists():
                raise
            if why := what_differs(out, job):
                kept = set_aside(out, {job.entry.place: draft})
                raise InputError(f"another run has taken its place ({why}), so it is kept in {kept}") from None


def set_aside(out: Path, folders: dict[PurePosixPath, Path]) -> Path:
    """Move runs, by their places, with their entries into a new folder that reports leave out."""
    (out / REPLACED).mkdir(exist_ok=True)
    attic = Path(mkdtemp(dir=out / REPLACED, prefix=time.strftime("%Y%m%d-%H%M%S-")))
    attic.chmod(out.stat().st_mode)
    for place, folder in folders.items():
        (attic / place).parent.mkdir(parents=True, exist_ok=True)
        os.rename(folder, attic / place)
        with suppress(FileNotFoundError):
            os.rename(entry_path(folder), entry_path(attic / place))
    return attic
