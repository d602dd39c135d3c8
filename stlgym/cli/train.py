"""`stlgym train`."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from stlgym.agents.catalogue import LEARNERS
from stlgym.cli.task import Assignments, Changes, assign, use_one_thread
from stlgym.errors import InputError

if TYPE_CHECKING:
    from stlgym.experiments.journal import Progress
    from stlgym.experiments.runs import RunConfig

LINE_SECONDS = 15  # between lines of progress, where there is no terminal for a bar
Flag = tyro.conf.FlagCreatePairsOff[bool]


@dataclass
class Command(Changes):
    """Train an agent into a run folder."""

    agent: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="AGENT")] = ""
    """world-model, ppo, ppo-lagrangian or sac; or oracle, straight, random or still, which need no training."""
    env: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ENV")] = ""
    """An id from `stlgym list`, such as Crossing-v0, or a scenario file. With --signal, any Gymnasium id."""
    steps: int | None = None
    """Environment steps in all, also when resuming. By default the preset's."""
    seed: int | None = None
    """The same seed repeats a run on the CPU. By default 0."""
    device: str | None = None
    """auto, the default, takes a GPU where there is one; or cpu, or cuda."""
    preset: str | None = None
    """A TOML file with the settings that differ from the agent's own preset."""
    setting: Assignments = field(default_factory=list)
    """Overrides a value of the preset, as in planner.plans=256. May be repeated."""
    signal: Assignments = field(default_factory=list)
    """Puts another Gymnasium env under --stl, by naming an index of its observation, as in w=2. May be repeated."""
    out: Path | None = None
    """The run folder, which must be new or empty. By default runs/AGENT-ENV-SEED."""
    resume: Flag = False
    """Go on from the folder's last checkpoint, if it has one. Options that are left out stay as they were."""
    tensorboard: Flag = False
    """Also log to the run's folder tensorboard/."""

    def run(self) -> int:
        if not (self.env or (self.resume and self.out)):
            raise InputError(
                "name an agent and an env, as in `stlgym train world-model Crossing`, "
                "or a run, as in `stlgym train --resume --out FOLDER`"
            )
        from stlgym.experiments.runs import CONFIG
        from stlgym.experiments.training import train

        name = Path(self.env.rpartition(":")[2]).name.lower().removesuffix(".toml").removesuffix("-v0")
        folder = Path(os.path.expanduser(self.out or Path("runs", f"{self.agent}-{name}-{self.seed or 0}")))
        stored = self.resume and (not self.env or (folder / CONFIG).exists())
        config = self._config(folder, stored)
        if stored and self.env:
            _note_edits(folder)
        quoted = shlex.quote(str(folder))
        use_one_thread()
        try:
            with showing_progress() as show:
                run = train(config, folder, self.resume, show)
        except (KeyboardInterrupt, OSError):
            if os.path.isfile(folder / CONFIG):
                print(f"To go on from the last checkpoint: stlgym train --resume --out {quoted}", file=sys.stderr)
            raise
        last = run.progress().to_dict("records")[-1]
        if config.agent in LEARNERS:
            print(f"Trained for {last['step']:,} steps in {last['wall_seconds']:,.0f} s. ", end="")
            print(f"{last['violations']:,} of {last['episodes']:,} episodes broke the spec; cost {last['cost']:,.0f}.")
        else:
            print(f"{config.agent} needs no training.")
        print(f"To score it: stlgym eval {quoted}")
        return 0

    def _config(self, folder: Path, stored: bool) -> "RunConfig":
        from stlgym.agents.presets import read_preset
        from stlgym.experiments.runs import Run, RunConfig

        options, settings = self.keywords(), dict[str, Any]()
        tables = read_preset(self.agent) if self.agent in LEARNERS else {}
        for text in self.set:
            table, _, key = text.partition("=")[0].strip().partition(".")
            if key in tables.get(table, ()):
                raise InputError(f"--set changes the env: for the agent's preset, write --setting {text}")
        for text in self.signal:
            assign(options, "--signal", text, "signals.")
        for text in self.setting:
            if "." not in text.partition("=")[0]:
                raise InputError(f"--setting takes TABLE.NAME=VALUE, as in --setting planner.plans=256, not {text!r}")
            assign(settings, "--setting", text)
        given: dict[str, Any] = {"agent": self.agent, "env": self.env, "options": options, "settings": settings}
        given = {name: value for name, value in (given | {"tensorboard": self.tensorboard}).items() if value}
        optional = {name: getattr(self, name) for name in ("stl", "steps", "seed", "device", "preset")}
        if self.steps is None:
            optional["steps"] = settings.get("training", {}).get("steps")
        given |= {name: value for name, value in optional.items() if value is not None}
        return replace(Run(folder).config, **given) if stored else RunConfig(**given)


def _note_edits(folder: Path) -> None:
    """Whoever edits a spec and repeats the command may expect the edit to count."""
    from stlgym.experiments.recipe import Recipe
    from stlgym.experiments.runs import Run

    old = Run(folder).description
    with suppress(InputError):  # the run does not need its files
        if not Recipe.of(old.config.env, old.config.stl, old.config.options).twin(old.recipe):
            fix = "to train on the edited ones, name another folder with --out"
            print(f"note: {folder} keeps the scenario and spec that it began with: {fix}", file=sys.stderr)


@contextmanager
def showing_progress() -> Iterator[Callable[["Progress"], None]]:
    """A bar on a terminal, and elsewhere a line now and then."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn
    from rich.progress import Progress as Bar

    console, next_line = Console(stderr=True), 0.0
    columns = *Bar.get_default_columns(), MofNCompleteColumn()
    with Bar(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=None)

        def show(progress: "Progress") -> None:
            nonlocal next_line
            recent = "" if progress.satisfied is None else f"{progress.satisfied:.0%} satisfied lately, "
            text = f"{recent}cost {progress.cost:,.0f}"
            bar.update(task, description=text, completed=progress.step, total=progress.target)
            if not console.is_terminal and progress.step and monotonic() >= next_line:
                print(f"step {progress.step:,} of {progress.target:,}: {text}", file=sys.stderr, flush=True)
                next_line = monotonic() + LINE_SECONDS

        yield show
