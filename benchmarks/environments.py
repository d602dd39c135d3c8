"""Speed, start-up time and memory of the environments, beside Gymnasium's own. Prints Markdown tables.

python benchmarks/environments.py
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import tyro
from stable_baselines3.common.vec_env import DummyVecEnv

import stlgym
from stlgym.envs.registration import catalogue

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")

BATCH, SB3_BATCH = 1024, 64
EPISODES = 1200  # steps that hold at least three whole episodes of every id, so that resets are counted
PENDULUM_SPEC = "always abs(w) < 6 and always (abs(w) > 4 -> eventually[0, 1] abs(w) < 3)"
START_UP = "import stlgym, gymnasium as gym; e = gym.make('stlgym/Crossing-v0'); e.reset(); e.step([0, 0])"
MEMORY = """
import sys, gymnasium as gym, numpy as np, stlgym
def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
def episode(size):
    envs = gym.make_vec("stlgym/Crossing-v0", size, threads=1)
    envs.reset(seed=0)
    for _ in range(envs.scenario.steps + 1):
        envs.step(np.zeros((size, 2), np.float32))
episode(2)
before = peak()
episode(int(sys.argv[1]))
print(peak() - before)
"""
Run = Callable[[], int]  # does some work, and says how many steps or frames that was


@dataclass
class Options:
    repeats: int = 7
    """Runs of each measurement, taken in turn with its baseline's. The fastest counts."""
    most_envs: int = 100_000
    """The largest batch whose memory is measured. It takes about 13 KiB for each env."""


def random_actions(space: gym.Space, count: int) -> list[Any]:
    space.seed(0)
    some = [space.sample() for _ in range(32)]
    return [some[k % len(some)] for k in range(count)]


def stepping(env: gym.Env, steps: int = 10_000, render: bool = False) -> Run:
    actions = random_actions(env.action_space, steps)
    env.reset(seed=0)

    def run() -> int:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if render:
                env.render()
            if terminated or truncated:
                env.reset()
        return steps

    return run


def batch_stepping(envs: Any) -> Run:
    """For Gymnasium's vector envs, and for SB3's, whose action space is one env's."""
    is_gymnasium = isinstance(envs, gym.vector.VectorEnv)
    space = envs.action_space if is_gymnasium else gym.vector.utils.batch_space(envs.action_space, envs.num_envs)
    actions = random_actions(space, EPISODES)
    envs.reset()

    def run() -> int:
        for action in actions:
            envs.step(action)
        return len(actions) * envs.num_envs

    return run


def rates(runs: dict[str, Run], repeats: int) -> dict[str, float]:
    """The best rate of each, a second of wall time. The first round warms up."""
    best = dict.fromkeys(runs, 0.0)
    for _ in range(1 + repeats):
        for name, run in runs.items():
            start = time.perf_counter()
            count = run()
            best[name] = max(best[name], count / (time.perf_counter() - start))
    return best


def compared(baseline: Run, make: Callable[[str], Run], repeats: int) -> dict[str, str]:
    found = rates({"Baseline": baseline} | {env_id: make(env_id) for env_id in catalogue()}, repeats)
    cells = {name: f"{rate:,.0f} ({rate / found['Baseline']:.2f}x)" for name, rate in found.items()}
    return cells | {"Baseline": f"{found['Baseline']:,.0f}"}


def two_threads(repeats: int) -> dict[str, str]:
    cells = {"Baseline": "its own, on one thread"}
    for env_id in catalogue():
        found = rates({str(n): batch_stepping(gym.make_vec(env_id, BATCH, threads=n)) for n in (1, 2)}, repeats)
        cells[env_id] = f"{found['2']:,.0f} ({found['2'] / found['1']:.2f}x)"
    return cells


def speed_table(repeats: int) -> None:
    columns = {
        "`gym.make`, steps/s": compared(stepping(gym.make("Pendulum-v1")), lambda i: stepping(gym.make(i)), repeats),
        "1,024 envs, one thread": compared(
            batch_stepping(gym.make_vec("CartPole-v1", BATCH, vectorization_mode="vector_entry_point")),
            lambda i: batch_stepping(gym.make_vec(i, BATCH, threads=1)),
            repeats,
        ),
        "1,024 envs, two threads": two_threads(repeats),
        "`make_sb3_vec`, 64 envs": compared(
            batch_stepping(DummyVecEnv([lambda: gym.make("Pendulum-v1")] * SB3_BATCH)),
            lambda i: batch_stepping(stlgym.make_sb3_vec(i, SB3_BATCH)),
            repeats,
        ),
        "`rgb_array`, frames/s": compared(
            stepping(gym.make("Pendulum-v1", render_mode="rgb_array"), 200, render=True),
            lambda i: stepping(gym.make(i, render_mode="rgb_array"), 200, render=True),
            repeats,
        ),
    }
    rows = [[name, *(cells[name] for cells in columns.values())] for name in ["Baseline", *catalogue()]]
    print_table(["", *columns], rows)


def wrapper_table(repeats: int) -> None:
    """One endless episode. A window is 10,000 steps, which is longer than the monitor's buffer."""

    def wrapped() -> gym.Env:
        return stlgym.STLWrapper(gym.make("Pendulum-v1", max_episode_steps=-1), PENDULUM_SPEC, {"w": 2}, dt=0.05)

    def young() -> int:
        early.reset()
        return window()

    early, late = wrapped(), stepping(wrapped())
    window = stepping(early)
    for _ in range(10):
        late()
    bare = stepping(gym.make("Pendulum-v1", max_episode_steps=-1))
    runs = {"Bare": bare, "`STLWrapper`, from step 0": young, "`STLWrapper`, after step 100,000": late}
    found = rates(runs, repeats)
    print_table(["Pendulum-v1", "Steps/s"], [[n, f"{r:,.0f} ({r / found['Bare']:.2f}x)"] for n, r in found.items()])


def python(*arguments: str) -> str:
    return subprocess.run([sys.executable, "-c", *arguments], check=True, capture_output=True, text=True).stdout


def footprint_table(options: Options) -> None:
    def start_up() -> int:
        python(START_UP)
        return 1

    seconds = 1 / rates({"": start_up}, options.repeats)[""]
    rows = [["Python's start, `import stlgym`, `gym.make` and a first step", f"{seconds:.2f} s"]]
    for size in np.geomspace(options.most_envs / 100, options.most_envs, 3).round().astype(int).tolist():
        if sys.platform == "linux":
            kib = int(python(MEMORY, str(size)))
            rows.append([f"Peak memory of {size:,} envs", f"{kib / 1024:,.0f} MiB ({kib / size:.1f} KiB each)"])
    print_table(["Crossing", "Measured"], rows)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print(*(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]), "", sep="\n", flush=True)


if __name__ == "__main__":
    chosen = tyro.cli(Options, description=__doc__)
    speed_table(chosen.repeats)
    wrapper_table(chosen.repeats)
    footprint_table(chosen)
