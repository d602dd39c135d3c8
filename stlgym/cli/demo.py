"""`stlgym demo`."""

import shlex
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table

from stlgym.cli.task import use_one_thread
from stlgym.cli.train import showing_progress
from stlgym.errors import InputError

if TYPE_CHECKING:
    from stlgym.experiments.demo import Phase
    from stlgym.experiments.runs import Run

MAX_EPISODES = 10_000


@dataclass
class Command:
    """Train the world-model agent from scratch on Crossing, change its vehicle unannounced, and change it back."""

    out: Path | None = None
    """The run folder, which must be new or empty. Default: runs/demo-DATE-TIME."""
    episodes: int = 32
    """Episodes in all: half to learn, a quarter with the changed vehicle, a quarter with the first one again."""
    seed: int = 0
    """The same seed repeats a run on the CPU."""
    device: str = "auto"
    """auto takes a GPU where there is one; or cpu, or cuda."""

    def run(self) -> int:
        if not 3 <= self.episodes <= MAX_EPISODES:
            raise InputError(f"--episodes must be from 3, one for each phase, to {MAX_EPISODES:,}; got {self.episodes}")
        print("The first run also compiles the kernels, which takes about a minute.", flush=True)
        from stlgym.experiments.demo import GIF, plan_phases, run_demo
        from stlgym.experiments.training import PLOT

        use_one_thread()
        folder, phases = self.out or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S")), plan_phases(self.episodes)
        with showing_progress() as show:
            run = run_demo(folder, phases, self.seed, self.device, show)
        Console().print(_summary(run, phases))
        print(f"Run folder: {run.folder}\n  {run.folder / GIF}\n  {run.folder / PLOT}")
        print(f"To score it: stlgym eval {shlex.quote(str(run.folder))}")
        return 0


def _summary(run: "Run", phases: "tuple[Phase, ...]") -> Table:
    import numpy as np

    ends, episodes, routing = np.cumsum([phase.steps for phase in phases]), run.episodes(), run.routing()
    parts = [rows for _, rows in episodes.groupby(np.searchsorted(ends, episodes["step"]))]
    title = "Episodes that satisfied each requirement, while learning"
    table = Table("", *(phase.name for phase in phases), title=title)
    for name in run.description.requirements:
        table.add_row(name, *(f"{(rows[f'cost.{name}'] == 0).sum()} of {len(rows)}" for rows in parts))
    table.add_section()
    table.add_row("whole spec", *(f"{rows['success'].sum()} of {len(rows)}" for rows in parts), style="bold")
    experts = np.repeat(routing["expert"].to_numpy(), np.diff([*routing["step"], ends[-1] + 1]))  # at each step
    counts = map(np.bincount, np.split(experts, ends[:-1]))
    table.add_row("expert chosen", *(f"{used.argmax()} ({used.max()} of {used.sum()} steps)" for used in counts))
    return table
