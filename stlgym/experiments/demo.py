"""The demo: learn Crossing from scratch, meet an unannounced change of vehicle, and then meet the old one again."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd

from stlgym.agents.learner import Lesson
from stlgym.agents.world_model import WorldModelAgent
from stlgym.experiments.demo_plot import plot_demo
from stlgym.experiments.runs import AGENT, check_new, start_run, write_episodes
from stlgym.render.video import write_video

ENV_ID = "stlgym/Crossing-v0"
GIF, PLOT = "demo.gif", "demo.png"
GIF_FPS = 20
AFTER_ARRIVAL = 12  # steps that the GIF still shows once the goal is reached


class Phase(NamedTuple):
    name: str
    caption: str
    vehicle: dict[str, Any]


PHASES = (
    Phase("learn", "1. Learned from scratch", {}),
    Phase("shift", "2. Thrusters turned by 120\N{DEGREE SIGN}, unannounced", {"rotation": 120.0}),
    Phase("return", "3. The first vehicle again", {}),
)


class Demo:
    """`table` gets a row for each episode, and `experts` the router's choice at each step."""

    def __init__(self, folder: Path, episodes: int, seed: int, device: str) -> None:
        check_new(folder)  # before the kernels compile
        self.folder, self.env = folder, gym.make(ENV_ID, render_mode="rgb_array")
        self.inner: Any = self.env.unwrapped
        self.agent = WorldModelAgent(self.env, seed, device)
        quarter = max(1, episodes // 4)
        self.episodes = {phase.name: quarter for phase in PHASES} | {PHASES[0].name: episodes - 2 * quarter}
        self.total_steps = episodes * self.agent.scenario.steps
        self.experts: list[int] = []
        self._rows: list[dict[str, Any]] = []

    @property
    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self._rows)

    def run(self, report: Callable[[str, int], None]) -> None:
        """`report` hears the phase and the steps taken so far."""
        agent = self.agent
        config = {
            "command": "demo",
            "env": ENV_ID,
            "seed": agent.seed,
            "device": str(agent.device),
            "phases": [{"name": p.name, "episodes": self.episodes[p.name], "vehicle": p.vehicle} for p in PHASES],
            "agent": {table: asdict(settings) for table, settings in agent.configs.items()},
        }
        start_run(self.folder, config, self.inner.stl.text)
        write_video(self.folder / GIF, self._frames(report), GIF_FPS)
        plot_demo(self.folder / PLOT, self.table, np.array(self.experts), self.inner.stl.names)

    def _frames(self, report: Callable[[str, int], None]) -> Iterator[np.ndarray]:
        """Train through the phases. The last episode of each is drawn, however it goes."""
        for phase in PHASES:
            self.inner.set_vehicle(**phase.vehicle)
            for left in range(self.episodes[phase.name], 0, -1):
                yield from self._episode(phase, left == 1, report)
            self.agent.save(self.folder / AGENT)

    def _episode(self, phase: Phase, drawn: bool, report: Callable[[str, int], None]) -> Iterator[np.ndarray]:
        lessons: list[Lesson] = []
        since_arrival = 0
        while not (lessons and lessons[-1].over):
            self.agent.learn(1, lessons.append)
            report(phase.name, self.agent.steps)
            since_arrival += self.inner.verdicts["arrive"] is True
            if drawn and since_arrival <= AFTER_ARRIVAL:
                self.inner.overlay = replace(lessons[-1].state.overlay(), caption=phase.caption)
                yield self.inner.render()
        experts = [lesson.state.overlay().expert or 0 for lesson in lessons]
        self.experts += experts
        costs, last = np.sum([lesson.info["costs"] for lesson in lessons], axis=0), lessons[-1]
        row = {"phase": phase.name, "step": last.step, "expert": int(np.bincount(experts).argmax())}
        row |= {"success": int(last.info["is_success"]), "robustness": last.info["robustness"]}
        row |= {"return": sum(lesson.reward for lesson in lessons)}
        self._rows.append(row | {f"cost.{name}": cost for name, cost in zip(self.inner.stl.names, costs, strict=True)})
        write_episodes(self.folder, self.table)
