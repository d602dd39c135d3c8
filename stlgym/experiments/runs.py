"""Run folders: what was run, and what came of it. docs/runs.md gives the format."""

import json
import os
from dataclasses import asdict, dataclass, field, fields
from itertools import chain
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
from pydantic import TypeAdapter, ValidationError

from stlgym.agents.catalogue import LEARNERS, check_name, learner, make_agent
from stlgym.agents.following import MAX_SEED
from stlgym.agents.learner import TrainingConfig
from stlgym.agents.presets import Settings
from stlgym.errors import InputError, is_whole
from stlgym.experiments.logs import read_log
from stlgym.experiments.recipe import Recipe
from stlgym.files import replacing

FORMAT = 1
CONFIG, SPEC, AGENT = "run.json", "spec.stl", "agent.safetensors"
EPISODES, PROGRESS, ROUTING = "episodes.csv", "progress.csv", "routing.csv"
PROGRESS_COLUMNS = ("step", "episodes", "violations", "cost", "wall_seconds", "cpu_seconds")
ROUTING_COLUMNS = ("step", "task", "expert")
Stored = TypeVar("Stored")


@dataclass(frozen=True)
class RunConfig:
    """What to train. `env` is an id or a scenario file, `options` are its keywords, and `stl` is a text or a file.

    `settings` maps table -> key -> value, and overrides the file `preset`. `steps` defaults to the preset's.
    """

    agent: str
    env: str
    options: dict[str, Any] = field(default_factory=dict)
    stl: str | None = None
    steps: int | None = None
    seed: int = 0
    device: str = "auto"
    settings: Settings = field(default_factory=dict)
    preset: str | None = None
    tensorboard: bool = False

    def __post_init__(self) -> None:
        check_name(self.agent)
        if self.steps is not None:
            TrainingConfig(self.steps)
        if not is_whole(self.seed) or not 0 <= self.seed < MAX_SEED:
            raise InputError(f"seed must be a whole number from 0 to {MAX_SEED - 1}, not {self.seed!r}")

    def plain(self) -> Self:
        """As it will read back from JSON."""
        values = as_json({one.name: getattr(self, one.name) for one in fields(self)})
        return _validated(type(self), values, "the run's config")


@dataclass(frozen=True)
class Description:
    """What run.json holds."""

    config: RunConfig  # as it was given, but for `steps`, which is filled in
    recipe: Recipe
    requirements: tuple[str, ...]
    settings: Settings  # every one of the agent's
    versions: dict[str, str]
    finished: bool = False


def as_json(values: Any) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        raise InputError(f"a run stores only numbers, text, lists and tables, not {value!r:.80}")

    return json.loads(json.dumps(values, default=convert))


def _validated(kind: type[Stored], values: Any, what: str) -> Stored:
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{what}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None


def write_json(path: Path, stored: Any) -> None:
    """A dataclass, under the format's number."""
    with replacing(path) as draft:
        draft.write_text(json.dumps({"format": FORMAT, **asdict(stored)}, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path, kind: type[Stored]) -> Stored:
    try:
        values = json.loads(path.read_text(encoding="utf-8-sig"))
        newer = values["format"] > FORMAT
    except (FileNotFoundError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if newer:
        raise InputError(f"{path} has format {values['format']}, and this stlgym reads up to {FORMAT}: upgrade it")
    return _validated(kind, values, f"{path} is damaged")


def new_agent(config: RunConfig, env: Any, settings: Settings, preset: str | None = None) -> Any:
    """The agent before any training."""
    for table in settings.keys() & {"env", "seed", "device", "preset", "name", "self"}:
        raise InputError(f"{table!r} is not a table of the agent's settings")
    given: dict[str, Any] = settings if preset is None else {"preset": preset, **settings}
    if config.agent in LEARNERS:
        return learner(config.agent)(env, config.seed, config.device, **given)
    return make_agent(config.agent, env, config.seed, **given)


def _why_no_run(folder: Path) -> str:
    near = chain(folder.glob(f"*/{CONFIG}"), folder.glob(f"*/*/*/seed*/{CONFIG}"))  # as train and sweep lay them out
    above = (parent / CONFIG for parent in folder.parents if (parent / CONFIG).is_file())
    if folder.exists() and (found := next(chain(above, near), None)):
        return f"name one run, such as {found.parent}"
    return f"{f'it has no {CONFIG}' if folder.exists() else 'there is no such folder'}. `stlgym train` makes one"


class Run:
    """Reads a run folder, also while it is being trained into."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(os.path.expanduser(folder))
        if not (self.folder / CONFIG).is_file():
            raise InputError(f"{self.folder} is not a run folder: {_why_no_run(self.folder)}")
        self.description = read_json(self.folder / CONFIG, Description)

    @property
    def config(self) -> RunConfig:
        return self.description.config

    @property
    def finished(self) -> bool:
        return self.description.finished

    @property
    def episode_columns(self) -> list[str]:
        costs = (f"cost.{name}" for name in self.description.requirements)
        return ["step", "length", "success", "robustness", "return", "cost", *costs, "task", "expert"]

    def episodes(self) -> pd.DataFrame:
        """A row for each training episode that has ended."""
        return read_log(self.folder / EPISODES, self.episode_columns)

    def progress(self) -> pd.DataFrame:
        """Totals since the start of training, from step 0 on. A violation is an episode that broke the spec."""
        return read_log(self.folder / PROGRESS, PROGRESS_COLUMNS)

    def routing(self) -> pd.DataFrame:
        """A row for each step at which the true task or the chosen expert changed."""
        return read_log(self.folder / ROUTING, ROUTING_COLUMNS)

    def totals(self, step: int) -> dict[str, Any]:
        """The row of `progress` that was logged with the checkpoint of this step."""
        rows = self.progress().query(f"step == {step}").to_dict("records")
        if not rows:
            raise InputError(f"{self.folder / PROGRESS} is damaged: it has no row for the checkpoint's step, {step}")
        return {str(name): value for name, value in rows[-1].items()}

    def make_env(self, render_mode: str | None = None, stl: str | None = None, **options: Any) -> Any:
        """The env that it trained in, or that env under another spec or other keywords."""
        return self.description.recipe.changed(stl, options).make(render_mode)

    def load_agent(self, env: Any = None, device: str = "auto") -> Any:
        """The agent as of the last checkpoint, for `env` or else for the run's own."""
        env = self.make_env() if env is None else env
        if self.config.agent in LEARNERS:
            return learner(self.config.agent).load(self.folder / AGENT, env, device)
        return new_agent(self.config, env, self.description.settings)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"
