"""What a sweep file may hold. See docs/sweeps.md."""

import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from stlgym.errors import InputError, ScenarioError
from stlgym.experiments.evaluation import MAX_EPISODES
from stlgym.files import read_toml
from stlgym.sim.loading import validate
from stlgym.sim.scenario import Table

MAX_RUNS = 10_000
MAX_THREADS = 256
MAX_NAME = 80
DEFAULT_VARIANT = "default"


def _as_list(value: Any) -> Any:
    if not isinstance(value, list):
        raise ValueError(f"write a list in square brackets, even of one, not {value!r:.80}")
    return value


def _distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if not 1 <= len(values) <= MAX_RUNS:
        raise ValueError(f"a list must hold from 1 to {MAX_RUNS:,} entries, not {len(values):,}")
    if len(set(values)) < len(values):
        raise ValueError(f"{next(value for value in values if values.count(value) > 1)!r} is listed twice")
    return values


Whole = Annotated[int, Field(strict=True, ge=0)]
Names = Annotated[tuple[str, ...], BeforeValidator(_as_list), AfterValidator(_distinct)]
Seeds = Annotated[tuple[Annotated[Whole, Field(lt=2**32)], ...], BeforeValidator(_as_list), AfterValidator(_distinct)]


class Changes(Table):
    """What some of the runs have in common. `envs` and `seeds` keep those runs to a part of the sweep's."""

    envs: Names | None = None
    seeds: Seeds | None = None
    steps: Annotated[Whole, Field(ge=1)] | None = None
    stl: str | None = None
    preset: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    settings: dict[str, Any] = Field(default_factory=dict)


class Variant(Changes):
    agents: Names | None = None
    per_agent: dict[str, Changes] = Field(default_factory=dict)


class Sweep(Variant):
    episodes: Annotated[Whole, Field(ge=1, le=MAX_EPISODES)] = 100
    evaluation_seed: Annotated[Whole, Field(le=MAX_EPISODES)] = 0
    threads: Annotated[Whole, Field(ge=1, le=MAX_THREADS)] = 1
    device: str = "cpu"  # "auto" would let a run's result depend on the machine that it lands on
    variants: dict[str, Variant] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        examples = {"agents": '["world-model", "ppo"]', "envs": '["Crossing-v0", "mine.toml"]', "seeds": "[0, 1, 2]"}
        for key, example in examples.items():
            if getattr(self, key) is None:
                raise ValueError(f"there are no {key}: above the first [table], add a line such as {key} = {example}")
        for name in self.variants:
            if not (name.strip() and name.isprintable() and len(name) <= MAX_NAME):
                raise ValueError(f"variants: a name is 1 to {MAX_NAME} printable characters, not {name!a:.100}")
        return self


def read_sweep(path: Path) -> Sweep:
    if not os.path.isfile(path):
        raise InputError(f"there is no sweep file {str(path)!r}")
    try:
        return validate(Sweep, read_toml(path, "sweep"), str(path))
    except ScenarioError as error:
        raise InputError(str(error)) from None
