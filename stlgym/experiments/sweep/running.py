"""Runs what a sweep file asks for and its folder lacks."""

import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import stlgym
from stlgym.errors import InputError
from stlgym.experiments.evaluation import percent
from stlgym.experiments.runs import CONFIG, Run
from stlgym.experiments.sweep import store
from stlgym.experiments.sweep.executors import DaskExecutor, Executor, LocalExecutor
from stlgym.experiments.sweep.plan import Job, plan_sweep
from stlgym.experiments.sweep.processes import Order, Outcome
from stlgym.files import check_writable

SHOWN = 5  # runs that one message lists
Tell = Callable[[str], Any]


@dataclass
class SweepResult:
    """Runs by their folders."""

    folder: Path
    kept: list[Path] = field(default_factory=list)  # were there already
    done: list[Path] = field(default_factory=list)
    failed: dict[Path, str] = field(default_factory=dict)  # with the reason
    missing: list[Path] = field(default_factory=list)  # what a dry run would do


def run_sweep(
    file: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    redo: bool = False,
    dry_run: bool = False,
    tell: Tell = lambda line: None,
) -> SweepResult:
    """Train and evaluate each missing run, into `out` or else runs/NAME. `tell` gets lines of progress.

    A run that fails is listed in the result, and the rest go on. A finished run that the file now describes otherwise
    is an error, unless `redo`, which moves it aside and runs it again.
    """
    if workers is not None and scheduler is not None:
        raise InputError("workers counts processes on this machine, and a scheduler has its own: give one of the two")
    path, local = Path(os.path.expanduser(file)), LocalExecutor(workers)
    result = SweepResult(Path("runs", path.stem) if out is None else Path(os.path.expanduser(out)))
    check_writable(result.folder)
    if (result.folder / CONFIG).exists():
        raise InputError(f"{result.folder} is one run's folder, where a report would not find others: name another")
    jobs = plan_sweep(path)
    if scheduler is None and not dry_run:
        _check_device(path, jobs[0].description.config.device)
    present = {job.entry.place: job for job in jobs if (result.folder / job.entry.place).exists()}
    stale = {place: why for place, job in present.items() if (why := store.what_differs(result.folder, job))}
    if stale and not redo:
        raise _stale_error(path, result.folder, stale)
    untrained = [job for job in jobs if job.entry.place not in present or job.entry.place in stale]
    unscored = []
    for place, job in present.items():
        if place not in stale and store.evaluation_of(Run(result.folder / place), job.entry):
            result.kept.append(result.folder / place)
        elif place not in stale:
            unscored.append(job)
    tell(f"Runs: {len(result.kept)} finished, {len(untrained)} to train, {len(unscored)} only to evaluate")
    if dry_run:
        result.missing = [result.folder / job.entry.place for job in untrained + unscored]
        return result
    if stale:
        attic = store.set_aside(result.folder, {place: result.folder / place for place in stale})
        tell(f"moved {len(stale)} outdated to {attic}")
    for job in jobs:
        store.write_entry(result.folder, job.entry)
    store.withdraw(result.folder, [job.entry for job in jobs])
    _execute(local if scheduler is None else DaskExecutor(scheduler), untrained, False, result, tell)
    _execute(local, unscored, True, result, tell)  # where their checkpoints are
    return result


def _check_device(path: Path, device: str) -> None:
    if device != "cpu":
        from stlgym.nn.device import pick_device

        try:
            pick_device(device)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def _stale_error(path: Path, out: Path, stale: dict[Any, str]) -> InputError:
    lines = [f"  {place}: {why}" for place, why in list(stale.items())[:SHOWN]]
    lines += [f"  and {len(stale) - SHOWN} more"] * (len(stale) > SHOWN)
    fix = (
        f"Give the change a variant of its own, or another --out. Or add --redo, which moves them to {store.REPLACED}/"
    )
    return InputError("\n".join([f"{out} holds runs that are not what {path} now asks for:", *lines, f"{fix} first."]))


def _execute(executor: Executor, jobs: list[Job], trained: bool, result: SweepResult, tell: Tell) -> None:
    if not jobs:
        return
    orders = [_order(job, result.folder / job.entry.place if trained else None) for job in jobs]
    with closing(executor.run(orders, jobs[0].entry.threads, tell)) as outcomes:
        for count, (index, outcome) in enumerate(outcomes, 1):
            news = _receive(jobs[index], outcome, result)
            tell(f"[{count}/{len(jobs)}] {jobs[index].entry.place}: {news}")


def _order(job: Job, trained: Path | None) -> Order:
    asked = {key: getattr(job.entry, key) for key in ("episodes", "evaluation_seed", "threads")}
    where = trained and str(trained.resolve())
    return {"version": stlgym.__version__, "description": asdict(job.description), "trained": where, **asked}


def _receive(job: Job, outcome: Outcome, result: SweepResult) -> str:
    """Store a run or its failure, and say which."""
    folder = result.folder / job.entry.place
    try:
        if outcome.files:
            store.put(result.folder, job, outcome.files)
    except InputError as error:
        outcome = Outcome({}, str(error))
    if outcome.error is not None:
        store.write_entry(result.folder, replace(job.entry, error=outcome.error, traceback=outcome.traceback))
        result.failed[folder] = outcome.error
        return f"FAILED: {outcome.error}"
    result.done.append(folder)
    evaluation = store.evaluation_of(Run(folder), job.entry)
    return f"{percent(evaluation.summary['success_rate'])}% of episodes satisfy the spec" if evaluation else "done"
