"""The demo: learn Crossing from scratch, meet an unannounced change of vehicle, and then meet the old one again."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stlgym.agents.learner import Lesson
from stlgym.experiments.runs import Run, RunConfig
from stlgym.experiments.training import OnProgress, Training, training
from stlgym.render.video import write_video
from stlgym.sim.loading import load_scenario

SCENARIO = "crossing"
TASKS: tuple[dict[str, float], ...] = ({}, {"rotation": 120.0})
GIF = "demo.gif"
GIF_FPS = 20
AFTER_ARRIVAL = 12  # steps that the GIF still shows once the goal is reached


class Phase(NamedTuple):
    name: str
    caption: str
    task: int
    steps: int


def plan_phases(episodes: int) -> tuple[Phase, ...]:
    length, quarter = load_scenario(SCENARIO).steps, max(1, episodes // 4)
    return (
        Phase("learn", "1. Learned from scratch", 0, (episodes - 2 * quarter) * length),
        Phase("shift", "2. Thrusters turned by 120\N{DEGREE SIGN}, unannounced", 1, quarter * length),
        Phase("return", "3. The first vehicle again", 0, quarter * length),
    )


def run_demo(folder: Path, phases: tuple[Phase, ...], seed: int, device: str, on_progress: OnProgress) -> Run:
    """An ordinary run on an env with shifts, which also films the last episode of each phase, however it goes."""
    every = math.gcd(*(phase.steps for phase in phases))
    order = [phase.task for phase in phases for _ in range(phase.steps // every)]
    shifts = {"tasks": TASKS, "order": order, "every": every}
    config = RunConfig("world-model", SCENARIO, {"shifts": shifts}, None, every * len(order), seed, device)
    with training(config, folder, on_progress=on_progress, render_mode="rgb_array") as session:
        frames = (frame for phase in phases for frame in _train_and_film(session, phase))
        write_video(session.run.folder / GIF, frames, GIF_FPS)
    return Run(folder)


def _train_and_film(session: Training, phase: Phase) -> Iterator[np.ndarray]:
    env, since_arrival = session.env, 0
    session.agent.learn(phase.steps - env.scenario.steps, session.note)

    def note(lesson: Lesson) -> None:
        session.note(lesson)
        env.overlay = replace(lesson.state.overlay(), caption=phase.caption)

    for _ in range(env.scenario.steps):
        session.agent.learn(1, note)
        since_arrival += env.verdicts["arrive"] is True
        if since_arrival <= AFTER_ARRIVAL:
            yield env.render()
