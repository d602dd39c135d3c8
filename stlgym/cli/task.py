"""The options that commands share: which environment, under which spec."""

import os
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

from stlgym.errors import InputError
from stlgym.experiments.episodes import Moment, play_episode, task_in_turn
from stlgym.experiments.naming import RESERVED, find_scenario
from stlgym.files import check_output

MAX_SEED = 2**62
AGENT_SEEDS = 2**32  # agents take smaller seeds than layouts do
MAX_EPISODES = 1_000_000
EXAMPLES = {"--set": "movers=20", "--param": "gap=0.6", "--setting": "planner.plans=256", "--signal": "speed=2"}
Assignments = Annotated[tyro.conf.UseAppendAction[list[str]], tyro.conf.arg(metavar="NAME=VALUE")]


@dataclass(kw_only=True)
class Changes:
    """To an env's spec and scenario."""

    stl: str | None = None
    """Another spec: its text, or its file."""
    set: Assignments = field(default_factory=list)
    """Overrides a value of the scenario, as in movers=20, vehicle=car or sensing.noise=0.1. May be repeated."""
    param: Assignments = field(default_factory=list)
    """Overrides a parameter of the spec, as in gap=0.6. May be repeated."""

    def keywords(self) -> dict[str, Any]:
        keywords: dict[str, Any] = {}
        for text in self.set:
            assign(keywords, "--set", text)
        for text in self.param:
            assign(keywords, "--param", text, "params.")
        for name in keywords.keys() & RESERVED:
            raise InputError(f"--set cannot change {name!r}" + (": use --stl" if name == "stl" else ""))
        return keywords


@dataclass
class Task(Changes):
    env: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ID")]
    """An id from `stlgym list`, such as Crossing-v0, or a scenario file."""
    seed: int = 0
    """Of the first episode. Each further one has the next seed."""

    def check_seed(self) -> None:
        if not 0 <= self.seed <= MAX_SEED:
            raise InputError(f"--seed must be from 0 to {MAX_SEED}, not {self.seed}")

    def make(self, render_mode: str | None = None) -> Any:
        from stlgym.envs.single import STLEnv

        self.check_seed()
        keywords = self.keywords()
        if "discrete" in keywords:
            raise InputError("--set cannot change 'discrete'")
        # Not through gym.make, which would take some settings for its own, and could cut an episode off unscored.
        return STLEnv(find_scenario(self.env), render_mode, stl=self.stl, **keywords)


def use_one_thread() -> None:
    """The networks are too small to gain from more, and a sum's last bit depends on the number of threads."""
    import torch

    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)


def assign(keywords: dict[str, Any], option: str, text: str, prefix: str = "") -> None:
    """Put NAME=VALUE into nested tables. A value is written as in TOML, but a bare word is text and `none` is None."""
    name, _, written = (part.strip() for part in text.partition("="))
    if not name or not written:
        raise InputError(f"{option} takes a name and a value, as in {option} {EXAMPLES[option]}, not {text!r}")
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


def stem(env: Any) -> str:
    """The name of the env's scenario, for a file."""
    return Path(env.unwrapped.scenario.source).stem


def outcome(env: Any) -> str:
    """How the episode that has just ended went, in a line."""
    spec, signals = env.get_wrapper_attr("stl"), env.get_wrapper_attr("signals")()
    broken = [finding.name for finding in spec.explain(signals).violated]
    seconds = (max(map(len, signals.values())) - 1) * spec.dt
    return f"{'violated ' + ', '.join(broken) if broken else 'satisfied'} ({seconds:.6g} s)"


@dataclass
class Job(Task):
    """A task that an agent plays, into a file."""

    agent: Literal["oracle", "straight", "random", "still"] | None = None
    """Who acts: a planner on the true dynamics (the default), steering at the target, random actions, or none."""
    episodes: int = 1
    """How many to play."""
    force: tyro.conf.FlagCreatePairsOff[bool] = False
    """Replace the file if it exists."""

    def destination(self, out: Path | None, default: str) -> Path:
        if not 1 <= self.episodes <= MAX_EPISODES:
            raise InputError(f"--episodes must be from 1 to {MAX_EPISODES:,}, not {self.episodes}")
        out = Path(default) if out is None else Path(os.path.expanduser(out))
        check_output(out, self.force)
        return out

    def play(self, env: Any) -> Iterator[tuple[int, Iterator[Moment]]]:
        """Each episode's seed and moments. The agent is new each time, so that any episode replays from its seed."""
        from stlgym.agents.catalogue import make_agent

        for seed in range(self.seed, self.seed + self.episodes):
            agent = make_agent(self.agent or "oracle", env, seed % AGENT_SEEDS)
            yield seed, play_episode(env, agent, seed, task=task_in_turn(env, seed))
