"""`stlgym demo`."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from stlgym.errors import InputError

if TYPE_CHECKING:
    from stlgym.experiments.demo import Demo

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
        folder, console = self.out or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S")), Console()
        with console.status("Loading. The first run also compiles the kernels, which takes about a minute."):
            import torch

            from stlgym.experiments.demo import GIF, PLOT, Demo

            torch.set_num_threads(1)  # the networks are too small to gain from more
            demo = Demo(folder, self.episodes, self.seed, self.device)
        with Progress(
            *Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn(), console=console
        ) as bar:
            task = bar.add_task("starting", total=demo.total_steps)
            demo.run(lambda phase, steps: bar.update(task, description=phase, completed=steps))
        console.print(_summary(demo))
        print(f"Run folder: {folder}\n  {folder / GIF}\n  {folder / PLOT}")
        return 0


def _summary(demo: "Demo") -> Table:
    import numpy as np

    episodes = demo.table
    phases = dict(tuple(episodes.groupby("phase", sort=False)))
    table = Table("", *map(str, phases), title="Episodes that satisfied each requirement, while learning")
    for name in demo.inner.stl.names:
        table.add_row(name, *(f"{(rows[f'cost.{name}'] == 0).sum()} of {len(rows)}" for rows in phases.values()))
    table.add_section()
    table.add_row("whole spec", *(f"{rows['success'].sum()} of {len(rows)}" for rows in phases.values()), style="bold")
    counts = map(np.bincount, np.split(np.array(demo.experts), [rows["step"].max() for rows in phases.values()])[:-1])
    table.add_row("expert chosen", *(f"{used.argmax()} ({used.max()} of {used.sum()} steps)" for used in counts))
    return table
