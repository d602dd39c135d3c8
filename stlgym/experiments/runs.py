"""Run folders: what was run, and what came of it."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from stlgym.errors import InputError
from stlgym.files import replacing

FORMAT = 1
LIBRARIES = ("stlgym", "gymnasium", "numba", "numpy", "torch")
CONFIG, SPEC, EPISODES, AGENT = "run.json", "spec.stl", "episodes.csv", "agent.safetensors"


def check_new(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} exists, and a run never overwrites: name a new or empty folder")


def start_run(folder: Path, config: dict[str, Any], spec_text: str) -> None:
    check_new(folder)
    folder.mkdir(parents=True, exist_ok=True)
    described = {"format": FORMAT, "versions": {name: version(name) for name in LIBRARIES}, **config}
    for name, text in ((CONFIG, json.dumps(described, indent=2) + "\n"), (SPEC, spec_text)):
        with replacing(folder / name) as draft:
            draft.write_text(text, encoding="utf-8")


def write_episodes(folder: Path, episodes: pd.DataFrame) -> None:
    with replacing(folder / EPISODES) as draft:
        episodes.assign(format=FORMAT).to_csv(draft, index=False)
