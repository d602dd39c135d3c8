"""`stlgym render`: draws episodes as a GIF or MP4."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from stlgym.cli.task import Job, outcome, stem, use_one_thread
from stlgym.errors import InputError
from stlgym.experiments.episodes import Moment, episode_frames, play_episode, task_in_turn
from stlgym.experiments.naming import find_scenario

if TYPE_CHECKING:
    from stlgym.experiments.results import Result
    from stlgym.experiments.runs import Run

HOLD = 1.5  # seconds for which an episode's last frame stays
Played = Iterable[tuple[int, Iterator[Moment]]]


@dataclass
class Command(Job):
    """Draw an agent's episodes, with a timeline for each requirement."""

    env: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="ID|RUN")]
    """An id from `stlgym list`, a scenario file, or a run folder, whose agent then acts."""
    out: Path | None = None
    """A .gif or .mp4 file. By default a GIF in this folder, named after the scenario or the run."""
    fps: float | None = None
    """Frames a second, at one frame for each step. By default real time, or at most 50."""
    evaluation: int | None = None
    """The number of the run's evaluation to replay --seed from. By default the latest that holds it."""

    def run(self) -> int:
        if self._names_run():
            return self._draw_run()
        if self.evaluation is not None:
            raise InputError(f"--evaluation goes with a run folder, and {self.env} is none")
        with self.make("rgb_array") as env:
            return self._draw(env, self.play(env), self.destination(self.out, f"{stem(env)}.gif"))

    def _names_run(self) -> bool:
        """A folder that is named like an env, and holds no run, does not hide that env."""
        path = os.path.expanduser(self.env)
        if os.path.isfile(os.path.join(path, "run.json")):
            return True
        try:
            find_scenario(self.env)
        except InputError as error:
            if os.path.isdir(path) or (os.path.dirname(path) and not path.startswith("stlgym")):
                return True
            raise InputError(f"{error} (nor is there a run folder of that name)") from None
        return False

    def _draw_run(self) -> int:
        from stlgym.experiments.runs import Run

        if self.agent is not None:
            raise InputError("a run has its own agent: leave out --agent, or name an environment")
        self.check_seed()
        run = Run(self.env)
        out = self.destination(self.out, f"{run.folder.resolve().name}-{self.seed}.gif")
        result = self._find_result(run)
        use_one_thread()
        recipe = run.description.recipe.changed(self.stl, self.keywords()) if result is None else result.recipe
        with recipe.make("rgb_array") as env:
            return self._draw(env, self._play_run(run, result, env), out)

    def _find_result(self, run: "Run") -> "Result | None":
        from stlgym.experiments.results import results_of

        if self.stl is not None or self.keywords():
            if self.evaluation is not None:
                raise InputError("--evaluation replays an episode as it was: leave out --stl, --set and --param")
            return None
        results = [result for result in results_of(run) if self.evaluation in (None, result.number)]
        found = next((result for result in reversed(results) if result.actions(self.seed) is not None), None)
        if found is None and self.evaluation is not None:
            what = f"episode with seed {self.seed} in its evaluation" if results else "evaluation"
            raise InputError(f"{run.folder} has no {what} {self.evaluation}: `stlgym eval` lists seeds to replay")
        return found

    def _play_run(self, run: "Run", result: "Result | None", env: Any) -> Played:
        from stlgym.experiments.replay import replay

        for seed in range(self.seed, self.seed + self.episodes):
            agent = run.load_agent(env)
            if result is None or result.actions(seed) is None:
                print(f"seed {seed}: playing a new episode")
                yield seed, play_episode(env, agent, seed, task=task_in_turn(env, seed))
                continue
            same = getattr(agent, "steps", 0) == result.summary["training"]["step"]
            note = "" if same else ", without rollouts, since the agent has trained on"
            print(f"seed {seed}: replaying evaluation {result.number}{note}")
            yield seed, replay(result, seed, env, agent if same else None)

    def _draw(self, env: Any, played: Played, out: Path) -> int:
        from stlgym.render.video import FASTEST_GIF, write_video

        fps = min(1 / env.get_wrapper_attr("stl").dt, FASTEST_GIF) if self.fps is None else self.fps

        def frames() -> Iterator[Any]:
            for seed, moments in played:
                yield from episode_frames(env, moments, hold=round(HOLD * fps))
                print(f"seed {seed}: {outcome(env)}")

        print(f"wrote {write_video(out, frames(), fps)} frames to {out}")
        return 0
