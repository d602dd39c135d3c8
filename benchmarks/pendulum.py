"""The world-model agent on Gymnasium's own envs, with its preset, beside random actions.

python benchmarks/pendulum.py [--out results.csv] [--seeds 0 1 2]

Seeds that the file already holds are not run again, so with the default file it only prints the table.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
import torch
import tyro

import stlgym
from stlgym.files import replacing

SLOW = "require slow: always abs(w) < 6.5"
SWING_UP = f"require upright: eventually[0, 6] always cos > 0.95\n{SLOW}"
HANG = f"require down: eventually[0, 6] always cos < -0.95\n{SLOW}"
BY_ANGLE = f"require upright: eventually[0, 6] always abs(angle) < 0.3\n{SLOW}"


@dataclass
class Task:
    name: str
    env: str
    stl: str
    signals: Any
    episodes: int
    steps: int = 1000  # to learn from; with 0, the agent of the task before gets this spec
    options: dict[str, Any] = field(default_factory=dict)

    def make(self) -> gym.Env:
        return stlgym.STLWrapper(gym.make(self.env, **self.options), self.stl, self.signals)


def angle_and_speed(observation: np.ndarray, info: dict) -> dict[str, float]:
    return {"angle": np.arctan2(observation[1], observation[0]), "w": observation[2]}


TASKS = [
    Task("Swing up", "Pendulum-v1", SWING_UP, {"cos": 0, "w": 2}, 100),
    Task("Hang down", "Pendulum-v1", HANG, {"cos": 0, "w": 2}, 20, 0),
    Task("Swing up, by a function", "Pendulum-v1", BY_ANGLE, angle_and_speed, 20),
    Task("Climb", "MountainCarContinuous-v0", "eventually x >= 0.45", {"x": 0}, 10, options={"max_episode_steps": 300}),
    Task("Balance", "CartPole-v1", "always[0, 500] abs(angle) < 0.2", {"angle": 2}, 10),
]


@dataclass
class Options:
    out: Path = Path(__file__).parent / "results" / "pendulum.csv"
    seeds: tuple[int, ...] = (0, 1, 2)
    """Each is a training seed, and picks its own unseen episodes."""


class RandomAgent:
    def __init__(self, env: gym.Env, seed: int) -> None:
        self.space = env.action_space
        self.space.seed(seed)

    def predict(self, observations: np.ndarray, **_: Any) -> tuple[np.ndarray, None]:
        return np.array([self.space.sample() for _ in observations]), None


def run(seed: int) -> Iterator[dict[str, Any]]:
    for task in TASKS:
        start = time.process_time()
        if task.steps:
            learner = stlgym.WorldModelAgent(task.make(), seed, "cpu").learn(task.steps)
        learning = {"steps": task.steps, "learning_cpu_seconds": time.process_time() - start}
        for name, agent, cost in (("world-model", learner, learning), ("random", RandomAgent(task.make(), seed), {})):
            result = stlgym.evaluate(agent, task.make, task.episodes, seed)
            counts = {"episodes": task.episodes, "satisfied": result.successes.sum()}
            print(f"{task.name}, {name}, seed {seed}: {result}", flush=True)
            yield {"task": task.name, "agent": name, "seed": seed, **counts, "return": result.returns.mean(), **cost}


def table(results: pd.DataFrame) -> str:
    lines = ["| Task | Steps | Satisfied | By seed | Random actions | CPU seconds to learn |", "|---" * 6 + "|"]
    for task, rows in results.groupby("task", sort=False):
        ours, random = rows[rows.agent == "world-model"], rows[rows.agent == "random"]
        shares = [f"{part.satisfied.sum()} of {part.episodes.sum()}" for part in (ours, random)]
        cells = [task, f"{ours.steps.max():,.0f}", shares[0], ", ".join(map(str, ours.satisfied)), shares[1]]
        lines.append(f"| {' | '.join(map(str, cells))} | {ours.learning_cpu_seconds.mean():.0f} |")
    return "\n".join(lines)


def swings_up_by_rule(angle: float, speed: float) -> bool:
    """Whether a fixed rule meets the spec from this start: follow a speed profile, and balance near the top."""
    env: Any = gym.make("Pendulum-v1").unwrapped
    env.state = np.array([angle, speed])
    states = [env.state]
    for _ in range(200):
        angle, speed = (env.state[0] + np.pi) % (2 * np.pi) - np.pi, env.state[1]
        pump = 10 * np.copysign(1, speed) * (6.1 * abs(np.sin(angle / 2)) - abs(speed))
        env.step(np.array([-20 * angle - 5 * speed if abs(angle) < 0.3 else pump]))
        states.append(env.state)
    angles, speeds = np.transpose(states)
    return bool(stlgym.Spec(SWING_UP, env.dt, ends="episode").satisfied({"cos": np.cos(angles), "w": speeds}))


def main(options: Options) -> None:
    torch.set_num_threads(1)
    rows = pd.read_csv(options.out).to_dict("records") if options.out.exists() else []
    for seed in sorted(set(options.seeds) - {row["seed"] for row in rows}):
        rows += run(seed)
        with replacing(options.out) as draft:
            pd.DataFrame(rows).to_csv(draft, index=False, float_format="%.5g")
    print(table(pd.DataFrame(rows)))
    met = [
        swings_up_by_rule(angle, speed) for angle in np.linspace(-np.pi, np.pi, 37) for speed in np.linspace(-1, 1, 5)
    ]
    print(f"\nA fixed rule swings up from {sum(met)} of {len(met)} starts on a grid over all that the env draws.")


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
