"""Episodes as a flat table, in NPZ or CSV, that `stlgym check` scores as the environment did. See docs/viewing.md."""

import csv
from collections.abc import Iterable
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np

from stlgym.envs.timelines import requirement_robustness
from stlgym.errors import InputError
from stlgym.experiments.episodes import Moment
from stlgym.files import replacing
from stlgym.stl.spec import Spec

FORMAT = 1
MAX_NPZ_VALUES = 250_000_000  # an NPZ is put together in memory; a CSV is written as it comes
Columns = dict[str, np.ndarray]


def episode_columns(env: Any, moments: Iterable[Moment], episode: int, seed: int) -> Columns:
    """Play the moments out, and give a column [T] for everything that varies within a recording."""
    steps = [(moment.action, moment.reward, moment.info) for moment in moments]
    actions, rewards, infos = zip(*steps, strict=True)
    spec, signals, samples = env.unwrapped.stl, env.unwrapped.signals(), len(steps)
    pushes = np.array([(0, 0), *actions[1:]], float).T  # [2, T]
    costs = np.array([info["costs"] for info in infos]).T  # [requirements, T]
    scores = requirement_robustness(spec.program(signals), signals)
    clock = {"episode": np.full(samples, episode), "time": np.round(np.arange(samples) * spec.dt, 12)}
    results = {
        "action.0": pushes[0],
        "action.1": pushes[1],
        "reward": np.array(rewards),
        "cost": np.array([info["cost"] for info in infos]),
        **{f"cost.{name}": cost for name, cost in zip(spec.names, costs, strict=True)},
        "robustness": np.full(samples, infos[-1]["robustness"]),
        **{f"robustness.{name}": np.full(samples, score) for name, score in zip(spec.names, scores, strict=True)},
        "success": np.full(samples, int(infos[-1]["is_success"])),
        "seed": np.full(samples, seed),
    }
    for name in sorted(signals.keys() & {*results, *_constants(spec)}):
        raise InputError(f"a recording has its own column {name!r}: rename the shape {name.partition('.')[0]!r}")
    return clock | signals | results


def _constants(spec: Spec) -> dict[str, Any]:
    params = {f"param.{name}": value for name, value in spec.params.items()}
    return {**params, "dt": spec.dt, "ends": spec.ends, "format": FORMAT}


def write_recording(path: Path, spec: Spec, episodes: Iterable[Columns]) -> None:
    """The file appears, or is replaced, only once it is whole."""
    writer = {".npz": _write_npz, ".csv": _write_csv}.get(path.suffix.lower())
    if writer is None:
        raise InputError(f"cannot write a recording to {path}: its name must end in .npz or .csv")
    with replacing(path) as draft:
        writer(draft, _constants(spec), episodes)


def _write_npz(path: Path, constants: dict[str, Any], episodes: Iterable[Columns]) -> None:
    parts = list(episodes)
    columns = {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}
    with path.open("wb") as file:
        np.savez_compressed(file, **{**columns, **constants})


def _write_csv(path: Path, constants: dict[str, Any], episodes: Iterable[Columns]) -> None:
    """Python writes a float with all the digits that it takes to read it back."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        for index, columns in enumerate(episodes):
            if index == 0:
                writer.writerow([*columns, *constants])
            cells = [*(column.tolist() for column in columns.values()), *map(repeat, constants.values())]
            writer.writerows(zip(*cells, strict=False))
