"""The options that `play`, `record` and `render` share: which environment, under which spec."""

import os
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from stlgym.envs.registration import CUSTOM_ID, catalogue
from stlgym.errors import InputError, suggest
from stlgym.experiments.episodes import Moment, play_episode
from stlgym.files import check_output

MAX_SEED = 2**62
AGENT_SEEDS = 2**32  # agents take smaller seeds than layouts do
MAX_EPISODES = 1_000_000
NOT_SETTINGS = ("scenario", "stl", "render_mode", "record", "discrete", "threads")
Assignments = Annotated[tyro.conf.UseAppendAction[list[str]], tyro.conf.arg(metavar="NAME=VALUE")]


@dataclass
class Task:
    env: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ID")]
    """An id from `stlgym list`, such as Crossing-v0, or a scenario file."""
    stl: str | None = None
    """Another spec: its text, or its file."""
    seed: int = 0
    """Of the first episode. Each further one has the next seed."""
    set: Assignments = field(default_factory=list)
    """Overrides a value of the scenario, as in movers=20, vehicle=car or sensing.noise=0.1. May be repeated."""
    param: Assignments = field(default_factory=list)
    """Overrides a parameter of the spec, as in gap=0.6. May be repeated."""

    def make(self, render_mode: str | None = None) -> Any:
        from stlgym.envs.single import STLEnv

        if not 0 <= self.seed <= MAX_SEED:
            raise InputError(f"--seed must be from 0 to {MAX_SEED}, not {self.seed}")
        keywords: dict[str, Any] = {}
        for text in self.set:
            _assign(keywords, "--set", text)
        for text in self.param:
            _assign(keywords, "--param", text, "params.")
        for name in keywords.keys() & NOT_SETTINGS:
            raise InputError(f"--set cannot change {name!r}" + (": use --stl" if name == "stl" else ""))
        # Not through gym.make, which would take some settings for its own, and could cut an episode off unscored.
        return STLEnv(_scenario(self.env), render_mode, stl=self.stl, **keywords)


def _scenario(name: str) -> str:
    """What `scenario=` takes, for a file or for an id. The id's namespace, version and case may be left out."""
    if name.lower().endswith(".toml"):
        return name
    short = {env_id.removeprefix("stlgym/"): scenario for env_id, scenario in catalogue().items()}
    wanted = name.removeprefix("stlgym:").removeprefix("stlgym/")
    for env_id, scenario in short.items():
        if wanted.lower() in (env_id.lower(), env_id.lower().removesuffix("-v0"), scenario):
            return scenario
    if os.path.isfile(name):
        return name
    if f"stlgym/{wanted}" == CUSTOM_ID:
        raise InputError(f"{wanted} stands for a file of your own: give its path in place of the id, as in mine.toml")
    fix = suggest(wanted, short) or f": choose from {', '.join(short)}, or give a .toml file"
    raise InputError(f"there is no environment {name!r}{fix}")


def _assign(keywords: dict[str, Any], option: str, text: str, prefix: str = "") -> None:
    """Put NAME=VALUE into nested tables. A value is written as in TOML, but a bare word is text and `none` is None."""
    name, _, written = (part.strip() for part in text.partition("="))
    if not name or not written:
        example = "gap=0.6" if prefix else "movers=20"
        raise InputError(f"{option} takes a name and a value, as in {option} {example}, not {text!r}")
    *tables, key = (prefix + name).split(".")
    for table in tables:
        keywords = keywords.setdefault(table, {})
        if not isinstance(keywords, dict):
            raise InputError(
                f"{option} {name} clashes with the value given for {table}: write each as {table}.KEY=VALUE"
            )
    if key in keywords:
        raise InputError(f"{option} sets {name} twice: keep one, or write each part as {name}.KEY=VALUE")
    keywords[key] = _value(written)


def _value(written: str) -> Any:
    words = {"none": None, "true": True, "false": False}
    if written.lower() in words:
        return words[written.lower()]
    for read in (int, float, lambda text: tomllib.loads(f"value = {text}")["value"]):
        with suppress(ValueError, RecursionError):
            return read(written)
    return written


def outcome(env: Any) -> str:
    """How the episode that has just ended went, in a line."""
    inner = env.unwrapped
    broken = [name for name, verdict in inner.verdicts.items() if verdict is False]
    seconds = (len(inner.signals()["speed"]) - 1) * inner.scenario.dt
    return f"{'violated ' + ', '.join(broken) if broken else 'satisfied'} ({seconds:.6g} s)"


@dataclass
class Job(Task):
    """A task that an agent plays, into a file."""

    agent: Literal["oracle", "straight", "random", "still"] = "oracle"
    """Who acts: a planner on the true dynamics, steering at the target, random actions, or none."""
    episodes: int = 1
    """How many to play."""
    force: tyro.conf.FlagCreatePairsOff[bool] = False
    """Replace the file if it exists."""

    def destination(self, env: Any, out: Path | None, suffix: str) -> Path:
        if not 1 <= self.episodes <= MAX_EPISODES:
            raise InputError(f"--episodes must be from 1 to {MAX_EPISODES:,}, not {self.episodes}")
        out = Path(Path(env.unwrapped.scenario.source).stem + suffix) if out is None else Path(os.path.expanduser(out))
        check_output(out, self.force)
        return out

    def play(self, env: Any) -> Iterator[tuple[int, Iterator[Moment]]]:
        """Each episode's seed and moments. The agent is new each time, so that any episode replays from its seed."""
        from stlgym.agents.catalogue import make_agent

        for seed in range(self.seed, self.seed + self.episodes):
            yield seed, play_episode(env, make_agent(self.agent, env, seed % AGENT_SEEDS), seed)
