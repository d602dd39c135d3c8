"""Does the prototype router notice a shift, learn the new task and keep the old ones?  python benchmarks/continual.py

Each job adds its rows to a CSV file, so a run that was stopped goes on where it left off.
The tables and the plot of docs/continual.md are then rebuilt from those files.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle, product
from pathlib import Path
from typing import Any, Literal

import continual_models as rivals
import gymnasium as gym
import numpy as np
import pandas as pd
import torch
import tyro
from continual_report import FINE_TUNED, OURS, REPLAY, best_settings, report
from continual_streams import Log, record, record_tests, replay, where_plans_lead

import stlgym
from stlgym.agents.ego_model import EgoConfig, EgoModel
from stlgym.agents.learner import Lesson
from stlgym.files import replacing
from stlgym.sim.shifts import draw_shifts

FORMAT = 1
ENV = "stlgym/ContinualCrossing-v0"
TUNING_SEED, TUNING_STAY, STAY, VISITS = 100, 600, 1000, 10
QUIET_STEPS = 50_000
EPISODES = {OURS: 40, FINE_TUNED: 10, REPLAY: 10}  # for each task. The rivals forget so much that fewer will do
Stage = Literal["tuning", "closed", "recorded", "quiet", "other"]
Rows = list[dict[str, Any]]


def grid(**values: tuple[Any, ...]) -> list[dict[str, Any]]:
    return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]


def prototypes(scenario: Any, seed: int, **settings: Any) -> EgoModel:
    return EgoModel(scenario, seed, EgoConfig(**settings))


METHODS: dict[str, tuple[Callable[..., Any], list[dict[str, Any]]]] = {  # how to make each, and the settings to try
    OURS: (prototypes, [{}]),
    "Prototypes, fixed gamma": (prototypes, grid(gamma=(0.9, 0.99, 0.999))),
    "Likelihood": (rivals.Likelihood, grid(stickiness=(20, 60), threshold=(0.1, 0.2), patience=(3, 6))),
    "Learned logits": (rivals.LearnedLogits, grid(rate=(0.03, 0.3, 3.0), memory=(0.5, 0.8))),
    "Random": (rivals.RandomRouter, grid(hold=(1, 200))),
    "True label": (rivals.TrueLabel, [{}]),
    FINE_TUNED: (
        rivals.FineTuned,
        grid(window=(4, 8, 16, 32), anchored=(False, True)) + grid(window=(48, 64, 128), anchored=(False,)),
    ),
    REPLAY: (
        rivals.Reservoir,
        grid(window=(16, 48), sample=(16, 256), every=(5,), anchored=(False, True))
        + grid(window=(48, 128), sample=(16,), every=(1,), anchored=(False,)),
    ),
    "History": (
        rivals.History,
        grid(window=(16,), sample=(512,), every=(50,), anchored=(False, True), memory=(0.5, 0.8))
        + grid(window=(16, 256), sample=(512,), every=(50,), anchored=(False,), memory=(0.93,)),
    ),
}
# Smaller changes than ContinualCrossing's, which a car on ice and a patrol on a battery can live with.
MILD = [{}, {"rotation": 90}, {"grip": 0.3, "wind": [0.0, 0.8]}, {"gain": 0.55}, {"mass": 2.4}]


def stream_of(case: str, seed: int) -> tuple[str, dict[str, Any]]:
    """The env and the shifts of a recorded stream. A stay of 1,030 steps puts shifts all over an episode."""
    within = {"when": "within", "every": STAY + 30}
    if case in ("Patrol", "IceRun"):
        env_id = f"stlgym/{case}-v0"
        return env_id, draw_shifts(seed, gym.make(env_id, shifts={"tasks": MILD}).unwrapped.scenario) | within
    return ENV, draw_shifts(seed) | {
        "short": {"every": TUNING_STAY},
        "between": {"every": STAY},
        "within": within,
        "adversarial": {"every": STAY, "order": "adversarial"},
        "drift": within | {"drift": 400},
    }[case]


@lru_cache(maxsize=1)
def recording(case: str, seed: int) -> tuple[Any, ...]:
    env_id, shifts = stream_of(case, seed)
    env = gym.make(env_id, shifts=shifts)
    return env.unwrapped.scenario, record(env, VISITS * shifts["every"], seed), record_tests(env_id, shifts, seed)


def rows_of(log: Log, **common: Any) -> Rows:
    common |= log.totals()
    return [common | visit for visit in log.visits()]


def on_recording(case: str, seed: int, method: str, settings: dict[str, Any]) -> Rows:
    scenario, *streams = recording(case, seed)
    return rows_of(replay(METHODS[method][0](scenario, seed, **settings), *streams))


def describe(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items()) or "none"


def with_no_shift(case: str, seed: int, method: str, settings: dict[str, Any]) -> Rows:
    env = gym.make(f"stlgym/{case}-v0")
    model = METHODS[method][0](env.unwrapped.scenario, seed, **settings)
    return rows_of(replay(model, record(env, QUIET_STEPS, seed), []))


class Witness(gym.Wrapper):
    """Notes the truth before each step, for scoring only."""

    def step(self, action: Any) -> Any:
        self.truth = where_plans_lead(self.env)
        return self.env.step(action)


def in_closed_loop(case: str, seed: int, method: str, settings: dict[str, Any]) -> Rows:
    """The whole agent drives, with this model of its vehicle. Tests of it learn nothing, and share their layouts."""
    env = Witness(gym.make(ENV, shifts={"every": STAY}))
    scenario, agent = env.unwrapped.scenario, stlgym.WorldModelAgent(env, seed, "cpu")
    agent.ego = agent.models["ego"] = METHODS[method][0](scenario, seed, **settings)
    tasks = range(len(scenario.shifts.tasks))
    log = Log(agent.ego, record_tests(ENV, scenario.shifts.model_dump(exclude_none=True), seed))
    failed: list[int] = []
    scores: dict[int, dict[str, float]] = {task: {} for task in tasks}

    def test(task: int, name: str, episodes: int = EPISODES[method]) -> None:
        scores[task][name] = stlgym.evaluate(agent, ENV, episodes, seed, task=task).success_rate

    def watch(lesson: Lesson) -> None:
        log.add(lesson.state.beliefs.routing, lesson.state.percept, lesson.state.action, lesson.info["task"], env.truth)
        failed.extend(episode.step - 1 for episode in lesson.episodes if not episode.success)

    for visit in range(VISITS):
        agent.learn(STAY, watch)
        if visit in tasks:
            test(visit, "satisfied_when_left")
        if visit == 0 and method == OURS:
            assert agent.ego.num_experts == 1
            for task in tasks[1:]:
                test(task, "satisfied_frozen", 10)
    for task in tasks:
        test(task, "satisfied_at_end")
    rows = rows_of(log, test_episodes=EPISODES[method])
    for row in rows:
        ends = np.array(failed) - row["start"]
        row |= {"episodes": row["steps"] // scenario.steps, "failed": np.sum((ends >= 0) & (ends < row["steps"]))}
        row |= {"failed_first": np.sum(ends == scenario.steps - 1)} | ({} if row["returned"] else scores[row["task"]])
    return rows


@dataclass
class Experiment:
    stages: tuple[Stage, ...] = ("tuning", "closed", "recorded", "quiet", "other")
    """What to run. The others need the results of "tuning". With none, it only reports."""
    seeds: int = 8
    """Paired seeds of the recorded streams. Even ones shift between episodes, odd ones within."""
    closed_seeds: int = 3
    """Seeds in closed loop, and of each of the other streams."""
    results: Path = Path(__file__).parent / "results" / "continual"
    """What this folder already holds is not run again. Name an empty one for a fresh run."""
    page: Path | None = None
    """A Markdown page whose tables are rewritten, with the plot in images/ beside it. Without one they are printed."""

    def run(self) -> None:
        torch.set_num_threads(1)
        self.results.mkdir(parents=True, exist_ok=True)
        for stage in self.stages:
            for job in self.jobs(stage):
                self.do(stage, *job)
        report(self.results, self.page)

    def jobs(self, stage: Stage) -> Iterator[tuple[str, int, str, dict[str, Any]]]:
        """Stream, seed, method and settings. Seed by seed, so that a partial run is still paired."""
        if stage == "tuning":
            yield from (("short", TUNING_SEED, name, one) for name, (_, tried) in METHODS.items() for one in tried)
            return
        few = range(self.closed_seeds)
        streams, methods = {
            "closed": (product(["loop"], few), EPISODES),
            "recorded": (zip(cycle(["between", "within"]), range(self.seeds)), METHODS),
            "quiet": (product(["Crossing", "IceRun"], [0]), [OURS]),
            "other": (product(["drift", "adversarial", "Patrol", "IceRun"], few), [OURS, "Likelihood"]),
        }[stage]
        yield from ((*stream, method, self.tuned(method)) for stream, method in product(streams, methods))

    def do(self, stage: Stage, case: str, seed: int, method: str, settings: dict[str, Any]) -> None:
        path = self.results / f"{stage}_{case}.csv"
        key = {"format": FORMAT, "seed": seed, "method": method, "settings": describe(settings)}
        old = pd.read_csv(path) if path.exists() else pd.DataFrame(columns=list(key))
        if (old["format"] != FORMAT).any():
            raise SystemExit(f"{path} is of another format: give --results an empty folder")
        if (old[list(key)] == pd.Series(key)).all(axis=1).any():
            return
        begun, job = time.process_time(), {"closed": in_closed_loop, "quiet": with_no_shift}.get(stage, on_recording)
        rows = job(case, seed, method, settings)
        key["cpu"] = seconds = round(time.process_time() - begun, 1)
        with replacing(path) as draft:
            pd.DataFrame(old.to_dict("records") + [key | row for row in rows]).to_csv(
                draft, index=False, float_format="%.6g"
            )
        print(f"{stage}, {case}, seed {seed}, {method}: {seconds:.0f} s", flush=True)

    def tuned(self, method: str) -> dict[str, Any]:
        if not (path := self.results / "tuning_short.csv").exists():
            raise SystemExit(f"{path} is missing: run --stages tuning first")
        best = best_settings(pd.read_csv(path))[method]
        return next(settings for settings in METHODS[method][1] if describe(settings) == best)


if __name__ == "__main__":
    tyro.cli(Experiment).run()
