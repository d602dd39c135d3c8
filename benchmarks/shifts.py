"""Each task of ContinualCrossing can be solved, and defeats an agent that knows only the first.

python benchmarks/shifts.py [--out results.csv]
"""

from pathlib import Path

import gymnasium as gym
import pandas as pd
import torch
import tyro

import stlgym
from stlgym.agents.catalogue import make_agent
from stlgym.files import check_output, replacing
from stlgym.sim.shifts import draw_shifts

ENV_ID = "stlgym/ContinualCrossing-v0"


def measure(episodes: int, draws: int, steps: int) -> pd.DataFrame:
    """A row for each agent, set of sizes and task."""
    first, rows = gym.make(ENV_ID, task=0), []
    frozen = stlgym.WorldModelAgent(first, seed=0, ego={"experts": 1}).learn(steps)
    trials = [("shipped", 0, episodes, {})]
    trials += [("drawn", seed, -(-episodes // draws), draw_shifts(seed)) for seed in range(1, draws + 1)]
    for name, agent in {"oracle": make_agent("oracle", first), "frozen": frozen}.items():
        for sizes, seed, count, shifts in trials:
            result = stlgym.evaluate(agent, ENV_ID, count * len(first.scenario.shifts.tasks), seed, shifts=shifts)
            rows += [(name, sizes, seed, task, *counts) for task, counts in result.by_task.items()]
    return pd.DataFrame(rows, columns=["agent", "sizes", "seed", "task", "satisfied", "episodes"])


def main(episodes: int = 30, draws: int = 6, steps: int = 2000, out: Path | None = None, force: bool = False) -> None:
    """`episodes` of each task at the shipped sizes, and as many over `draws` others. The agent learns for `steps`."""
    if out is not None:
        check_output(out, force)
    torch.set_num_threads(1)
    results = measure(episodes, draws, steps)
    tasks = results.task.unique()
    print(f"| Agent | Sizes | {' | '.join(f'Task {task}' for task in tasks)} |\n{'|---' * (2 + len(tasks))}|")
    for names, rows in results.groupby(["agent", "sizes"], sort=False):
        totals = rows.groupby("task")[["satisfied", "episodes"]].sum()
        print(f"| {' | '.join([*names, *(f'{good} of {count}' for good, count in totals.to_numpy())])} |")
    if out is not None:
        with replacing(out) as draft:
            results.to_csv(draft, index=False)


if __name__ == "__main__":
    tyro.cli(main)
