"""From a sweep file to its runs, each checked, and with the content of every file that it names."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from contextlib import chdir
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from stlgym.agents.catalogue import check_name
from stlgym.envs.registration import catalogue
from stlgym.errors import InputError, suggest
from stlgym.experiments.naming import find_scenario
from stlgym.experiments.runs import Description, RunConfig
from stlgym.experiments.sweep.schema import DEFAULT_VARIANT, MAX_RUNS, Changes, Sweep, Variant, read_sweep
from stlgym.experiments.training import describe


@dataclass(frozen=True)
class Entry:
    """What a sweep asks for, and how that went. It is stored beside the run's folder, also while there is none."""

    env: str
    variant: str
    agent: str
    seed: int
    episodes: int
    evaluation_seed: int
    threads: int
    sweep: str  # the file
    rank: int  # among its runs
    error: str | None = None
    traceback: str = ""

    @property
    def place(self) -> PurePosixPath:
        """The run's folder within the sweep's."""
        return PurePosixPath(*map(_folder_name, (self.env, self.variant, self.agent)), f"seed{self.seed}")


class Job(NamedTuple):
    entry: Entry
    description: Description


class _Cell(NamedTuple):
    """Runs that differ only in their seed."""

    env: str
    variant: str
    agent: str
    seeds: list[int]
    changes: dict[str, Any]


def plan_sweep(path: Path) -> list[Job]:
    """Every seed follows all runs of the one before, so that a sweep cut short can still be compared."""
    sweep, file = read_sweep(path), path.resolve()
    jobs: list[Job] = []
    try:
        with chdir(path.parent):  # the file's paths start from its folder
            _check_names(sweep)
            for cell in _cells(sweep):
                described, labels = _describe(cell, sweep), (env_label(cell.env), cell.variant, cell.agent)
                for seed in cell.seeds:
                    asked = sweep.episodes, sweep.evaluation_seed, sweep.threads
                    config = replace(described.config, seed=seed, device=sweep.device)
                    jobs.append(
                        Job(Entry(*labels, seed, *asked, str(file), len(jobs)), replace(described, config=config))
                    )
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return sorted(jobs, key=lambda job: job.entry.seed)


def env_label(name: str) -> str:
    """Crossing for every spelling of its id, a scenario file's stem, or another Gymnasium env's id."""
    try:
        scenario = find_scenario(name)
    except InputError:
        return name
    ids = {shipped: env_id.removeprefix("stlgym/").removesuffix("-v0") for env_id, shipped in catalogue().items()}
    return ids.get(scenario, Path(scenario).stem)


def _folder_name(name: str) -> str:
    """A name as it is, if every system can take it; else what is safe of it, with a digest to keep it apart."""
    if re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,79}", name):
        return name
    words = re.findall(r"[A-Za-z0-9]+", name)
    return "-".join([*words[:8], hashlib.sha256(name.encode()).hexdigest()[:8]])[-80:].lstrip("-")


def _check_names(sweep: Sweep) -> None:
    agents, envs, seeds = sweep.agents or (), sweep.envs or (), sweep.seeds or ()
    for agent in agents:
        check_name(agent)
    _check_apart("envs", {name: env_label(name) for name in envs}, "list each once, and give two files two names")
    _check_apart("variants", {name: name for name in sweep.variants}, "rename one")
    known: dict[str, set[Any]] = {"agents": {*agents}, "envs": {*map(env_label, envs)}, "seeds": {*seeds}}
    for where, table in _tables(sweep):
        asked = {"agents": getattr(table, "agents", None), "envs": table.envs, "seeds": table.seeds}
        lists = [(key, key, values or ()) for key, values in asked.items()]
        for key, kind, values in [*lists, ("per_agent", "agents", getattr(table, "per_agent", ()))]:
            for value in values:
                if (env_label(str(value)) if kind == "envs" else value) not in known[kind]:
                    fix = suggest(value, getattr(sweep, kind)) if isinstance(value, str) else ""
                    fix = fix or f": add it to the list `{kind}` at the top"
                    raise InputError(f"{where}{key}: {value!r} is not among the sweep's {kind}{fix}")


def _check_apart(key: str, labels: dict[str, str], fix: str) -> None:
    seen: dict[str, str] = {}
    for name, label in labels.items():
        if (other := seen.setdefault(_folder_name(label).lower(), name)) != name:
            raise InputError(f"{key}: {other!r} and {name!r} would share a folder: {fix}")


def _tables(sweep: Sweep) -> Iterator[tuple[str, Changes]]:
    variants: dict[str, Variant] = {"": sweep} | {f"variants.{name}.": one for name, one in sweep.variants.items()}
    for where, variant in variants.items():
        yield where, variant
        yield from ((f"{where}per_agent.{agent}.", changes) for agent, changes in variant.per_agent.items())


def _cells(sweep: Sweep) -> list[_Cell]:
    cells, total = [], 0
    envs = {env_label(name): name for name in sweep.envs or ()}
    for name, variant in (sweep.variants or {DEFAULT_VARIANT: Variant()}).items():
        before = total
        for agent in variant.agents or sweep.agents or ():
            tables = sweep.per_agent.get(agent), variant, variant.per_agent.get(agent)
            layers = [table for table in tables if table is not None]
            seeds = _common(sweep.seeds or (), [layer.seeds for layer in layers if layer.seeds])
            labels = _common(envs, [map(env_label, layer.envs) for layer in layers if layer.envs]) if seeds else []
            if (total := total + len(seeds) * len(labels)) > MAX_RUNS:
                raise InputError(f"a sweep may have {MAX_RUNS:,} runs at most: split it among several files")
            keys = Changes.model_fields.keys() - {"envs", "seeds"}
            changes = reduce(
                _merged, (layer.model_dump(include=keys, exclude_unset=True) for layer in (sweep, *layers))
            )
            cells += [_Cell(envs[label], name, agent, seeds, changes) for label in labels]
        if total == before:
            raise InputError(f"variants.{name}: its envs and seeds, with those of per_agent, leave no run: widen them")
    used = {name for cell in cells for name in (cell.agent, cell.env)}
    for name in (name for name in (*(sweep.agents or ()), *envs.values()) if name not in used):
        fix = "remove it, widen their lists, or add an empty [variants.default]"
        raise InputError(f"per_agent and the variants leave no run for {name!r}: {fix}")
    return cells


def _common(values: Iterable[Any], limits: list[Iterable[Any]]) -> list[Any]:
    allowed = [set(limit) for limit in limits]
    return [value for value in values if all(value in limit for limit in allowed)]


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def _describe(cell: _Cell, sweep: Sweep) -> Description:
    """Tried on the CPU, as a cluster's GPUs are not here, and with the largest seed, as agents limit theirs."""
    try:
        described = describe(RunConfig(cell.agent, cell.env, seed=max(cell.seeds), device="cpu", **cell.changes))
        with described.recipe.make() as env:
            env.reset(seed=0)
    except InputError as error:
        variant = f" in the variant {cell.variant!r}" if sweep.variants else ""
        raise InputError(f"{cell.agent} on {cell.env}{variant}: {error}") from None
    return described
