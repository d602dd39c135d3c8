"""`stlgym record`: writes trajectories to NPZ or CSV."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stlgym.cli.task import Job, stem
from stlgym.errors import InputError


@dataclass
class Command(Job):
    """Write an agent's episodes: true signals and modes, dropouts, actions, costs and robustness."""

    out: Path | None = None
    """An .npz or .csv file. By default an NPZ in this folder, named after the scenario."""

    def run(self) -> int:
        from stlgym.experiments.recording import MAX_NPZ_VALUES, write_recording

        successes: list[int] = []
        with self.make() as env:
            out, inner = self.destination(self.out, f"{stem(env)}.npz"), env.unwrapped
            most = MAX_NPZ_VALUES // ((inner.scenario.steps + 1) * len(inner.simulator.signal_rows))
            if out.suffix.lower() == ".npz" and self.episodes > most:
                raise InputError(f"an NPZ holds at most {most:,} of these episodes: record fewer, or to a .csv")
            write_recording(out, inner.stl, self.tables(env, successes))
        print(f"wrote {out}: {sum(successes)} of {self.episodes} episodes satisfy the spec")
        return 0

    def tables(self, env: Any, successes: list[int]) -> Iterator[dict[str, Any]]:
        from rich.console import Console
        from rich.progress import track

        from stlgym.experiments.recording import episode_columns

        console = Console(stderr=True)
        played = track(self.play(env), "recording", self.episodes, console=console, disable=not console.is_terminal)
        for episode, (seed, moments) in enumerate(played):
            columns = episode_columns(env, moments, episode, seed)
            successes.append(int(columns["success"][0]))
            yield columns
