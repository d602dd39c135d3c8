"""`stlgym render`: draws episodes as a GIF or MP4."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stlgym.cli.task import Job, outcome

HOLD = 1.5  # seconds for which an episode's last frame stays


@dataclass
class Command(Job):
    """Draw an agent's episodes, with a timeline for each requirement."""

    out: Path | None = None
    """A .gif or .mp4 file. By default a GIF in this folder, named after the scenario."""
    fps: float | None = None
    """Frames a second, at one frame for each step. By default real time, or at most 50."""

    def run(self) -> int:
        from stlgym.render.video import FASTEST_GIF, write_video

        with self.make("rgb_array") as env:
            out = self.destination(env, self.out, ".gif")
            fps = min(1 / env.unwrapped.scenario.dt, FASTEST_GIF) if self.fps is None else self.fps
            count = write_video(out, self.frames(env, fps), fps)
        print(f"wrote {count} frames to {out}")
        return 0

    def frames(self, env: Any, fps: float) -> Iterator[Any]:
        from stlgym.experiments.episodes import episode_frames

        for seed, moments in self.play(env):
            yield from episode_frames(env, moments, hold=round(HOLD * fps))
            print(f"seed {seed}: {outcome(env)}")
