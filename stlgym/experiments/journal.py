"""Turns an agent's lessons into a run's logs, and into TensorBoard's."""

from collections import Counter, deque
from collections.abc import Callable
from importlib.util import find_spec
from time import perf_counter, process_time
from typing import Any, NamedTuple

from stlgym.agents.learner import Episode, Lesson
from stlgym.errors import InputError
from stlgym.experiments.logs import Log
from stlgym.experiments.runs import EPISODES, PROGRESS, PROGRESS_COLUMNS, ROUTING, ROUTING_COLUMNS, Run

TENSORBOARD = "tensorboard"
RECENT = 20  # episodes


class Progress(NamedTuple):
    step: int
    target: int
    episodes: int
    violations: int  # episodes that broke the spec
    cost: float
    wall_seconds: float
    cpu_seconds: float
    satisfied: float | None  # the share of the latest episodes, if any has ended


def check_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError("TensorBoard is not installed: pip install 'stlgym[tensorboard]', or leave out --tensorboard")


def _next_row(step: int) -> int:
    """Progress is logged every 100 steps, every 1,000 from 10,000 on, and every 10,000 from 100,000 on."""
    spacing = 100 if step < 10_000 else 1_000 if step < 100_000 else 10_000
    return (step // spacing + 1) * spacing


class Journal:
    """Which rows it writes depends on the lessons alone, never on the clock."""

    def __init__(
        self,
        run: Run,
        step: int,
        begun: bool,
        target: int,
        tensorboard: bool,
        on_progress: Callable[[Progress], Any] | None,
    ) -> None:
        self._names, self._target, self._on_progress = run.description.requirements, target, on_progress
        self._totals: dict[str, Any] = dict.fromkeys(PROGRESS_COLUMNS, 0) | {"step": -1, "cost": 0.0}
        if begun:
            self._totals = run.totals(step)
        kept = self._totals["step"]
        successes = run.episodes().query(f"step <= {kept}")["success"]
        if len(successes) != self._totals["episodes"]:
            counts = f"{len(successes)} of the checkpoint's {self._totals['episodes']} episodes"
            raise InputError(f"{run.folder / EPISODES} is damaged: it has {counts}")
        self._recent = deque(successes[-RECENT:], RECENT)
        self._episodes = Log(run.folder / EPISODES, run.episode_columns, kept)
        self._progress = Log(run.folder / PROGRESS, PROGRESS_COLUMNS, kept)
        self._routing = Log(run.folder / ROUTING, ROUTING_COLUMNS, kept)
        routes = run.routing()[["task", "expert"]].tail(1).astype(object)
        self._route = tuple(routes.where(routes.notna(), None).iloc[0]) if len(routes) else (None, None)
        self._routes: Counter[tuple[Any, ...]] = Counter()  # in the episode so far
        self._due, self._unsettled = _next_row(step), False
        self._origins = perf_counter() - self._totals["wall_seconds"], process_time() - self._totals["cpu_seconds"]
        self._board: Any = None
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(run.folder / TENSORBOARD), purge_step=kept + 1)

    def note(self, lesson: Lesson) -> bool:
        """Log a lesson, and say whether a checkpoint may follow it."""
        self._totals["cost"] += float(lesson.cost)
        experts = getattr(lesson.state, "expert", None)
        route = (lesson.info or {}).get("task"), None if experts is None else int(experts[0])
        self._routes[route] += 1
        if route != self._route:
            self._route = route
            self._routing.add({"step": lesson.step, "task": route[0], "expert": route[1]})
        for episode in lesson.episodes:
            self._add_episode(episode, *self._routes.most_common(1)[0][0])
        if lesson.episodes:
            self._routes.clear()
        due = lesson.step >= self._due
        settles = lesson.settled and (due or self._unsettled)
        self._unsettled = (due or self._unsettled) and not settles
        if due or settles:
            self._add_progress(lesson.step)
        return settles

    def commit(self, step: int) -> None:
        """Bring the logs up to this step, and onto the disk."""
        if self._totals["step"] != step:
            self._add_progress(step)
        self._flush(sync=True)
        if self._board is not None:
            self._board.flush()

    def close(self) -> None:
        if self._board is not None:
            self._board.close()

    def _add_episode(self, episode: Episode, task: int | None, expert: int | None) -> None:
        costs = {f"cost.{name}": float(cost) for name, cost in zip(self._names, episode.costs, strict=True)}
        scores = {"length": episode.length, "success": int(episode.success), "robustness": float(episode.robustness)}
        scores |= {"return": float(episode.reward), "cost": sum(costs.values()), **costs}
        self._episodes.add({"step": episode.step, **scores, "task": task, "expert": expert})
        self._totals["episodes"] += 1
        self._totals["violations"] += int(not episode.success)
        self._recent.append(episode.success)
        self._plot("episode", scores, episode.step)

    def _add_progress(self, step: int) -> None:
        wall, cpu = perf_counter() - self._origins[0], process_time() - self._origins[1]
        self._totals |= {"step": step, "wall_seconds": round(wall, 3), "cpu_seconds": round(cpu, 3)}
        self._progress.add(self._totals)
        self._flush()
        self._due = _next_row(step)
        self._plot("total", {name: self._totals[name] for name in PROGRESS_COLUMNS[1:]}, step)
        if self._on_progress is not None:
            satisfied = sum(self._recent) / len(self._recent) if self._recent else None
            self._on_progress(Progress(target=self._target, satisfied=satisfied, **self._totals))

    def _flush(self, sync: bool = False) -> None:
        for log in (self._episodes, self._routing, self._progress):
            log.flush(sync)

    def _plot(self, group: str, values: dict[str, Any], step: int) -> None:
        if self._board is not None:
            for name, value in values.items():
                self._board.add_scalar(f"{group}/{name}", value, step)
