"""Resident memory in MiB, at marks along three long jobs, as a Markdown table. Takes about five minutes."""

from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import gymnasium as gym
import numpy as np
import psutil
import tyro

import stlgym

MARKS = (10, 20, 40, 60, 80, 100)  # per cent of a job; by the first, its kernels are loaded
BATCH = 1000
SMALL_CAPACITY = 5000  # positions: about three episodes of Crossing


def step_batch(steps: int) -> Iterator[str]:
    envs, rng, done = gym.make_vec("stlgym/Crossing-v0", BATCH, threads=1), np.random.default_rng(0), 0
    envs.reset(seed=0)
    for mark in MARKS:
        while done < steps * mark // 100:
            envs.step(rng.uniform(-1, 1, (BATCH, 2)).astype(np.float32))
            done += BATCH
        yield ""


def learn(steps: int, env: str = "ReachAvoid", **settings: dict[str, int]) -> Iterator[str]:
    agent = stlgym.WorldModelAgent(gym.make(f"stlgym/{env}-v0"), device="cpu", **settings)
    for mark in MARKS:
        agent.learn(steps * mark // 100 - agent.steps)
        yield f" ({agent.movers.replay.size:,})" if agent.scenario.mover_names else ""


def learn_with_small_replay(steps: int) -> Iterator[str]:
    return learn(steps, "Crossing", movers={"capacity": SMALL_CAPACITY})


def measure(job, steps: int) -> list[str]:
    """A job yields at each mark, with a remark for that cell."""
    return [f"{psutil.Process().memory_info().rss / 2**20:.1f}{remark}" for remark in job(steps)]


def main(env_steps: int = 10_000_000, agent_steps: int = 100_000, replay_steps: int = 4000) -> None:
    """Each job has a process of its own. One of 0 steps is left out."""
    jobs = {
        f"{BATCH:,} Crossing envs, random actions": (step_batch, env_steps),
        "World-model agent in ReachAvoid": (learn, agent_steps),
        f"In Crossing, with room for {SMALL_CAPACITY:,} positions (held)": (learn_with_small_replay, replay_steps),
    }
    print(f"| Job | Steps | {' | '.join(f'{mark}%' for mark in MARKS)} |\n|---|{'--:|' * (1 + len(MARKS))}")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name, (job, steps) in jobs.items():
            if steps:
                print(f"| {name} | {steps:,} | {' | '.join(pool.submit(measure, job, steps).result())} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
