"""CPU seconds of each command and of the main calls, at a usual size and at ten times that, as a Markdown table.

It takes about three minutes. After an install, the first run's commands also compile the kernels: run it again.
"""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import chdir
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import gymnasium as gym
import numpy as np
import torch
import tyro

import stlgym
from stlgym.nn import PrototypeRouter, STLGate

RULE = "always (x > 2 implies eventually[0, 50] y > 0) and (x < 9 until[0, 100] y > 1)"
Work = Callable[[], object]


def signals(*shape: int) -> dict[str, np.ndarray]:
    return dict(zip("xy", np.random.default_rng(0).normal(size=(2, *shape)), strict=True))


def run(line: str) -> None:
    done = subprocess.run([sys.executable, "-m", "stlgym", *shlex.split(line)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"stlgym {line} failed:\n{done.stdout}{done.stderr}")


def command(line: str) -> Callable[[int], Work]:
    """`{0}` in the line is the size. A line runs only once, so that a later row can ask for its files."""
    return lambda size: partial(run_once, line.format(size))


run_once = cache(run)
train_world_model = command("train world-model ReachAvoid --steps {0} --out model{0}")


def check(rows: int) -> Work:
    Path("rule.stl").write_text(RULE)
    table = np.column_stack([np.arange(rows), *signals(rows).values()])
    np.savetxt(f"log{rows}.csv", table, "%.10g", ",", header="time,x,y", comments="")
    return partial(run, f"check rule.stl log{rows}.csv")


def score(episodes: int) -> Work:
    train_world_model(400)()
    return partial(run, f"eval model400 --episodes {episodes}")


def sweep(runs: int) -> Work:
    lines = 'agents = ["random"]', 'envs = ["ReachAvoid"]', f"seeds = {list(range(runs))}", "episodes = 20"
    Path(f"sweep{runs}.toml").write_text("\n".join(lines))
    return command("sweep sweep{0}.toml --workers 1")(runs)


def report(runs: int) -> Work:
    sweep(runs)()
    return partial(run, f"report runs/sweep{runs}")


def parse(requirements: int) -> Work:
    text = "\n".join(f"require r{index}: {RULE} and x < {index}" for index in range(requirements))
    return lambda: stlgym.Spec(text).program()


def monitor(samples: int) -> Work:
    spec, xs, ys = stlgym.Spec(RULE), *(row.tolist() for row in signals(samples).values())

    def work() -> None:
        stream = spec.monitor()
        for x, y in zip(xs, ys, strict=True):
            stream.update({"x": x, "y": y})

    return work


def make(movers: int) -> Work:
    return lambda: gym.make("stlgym/Crossing-v0", movers=movers).reset(seed=0)


def play_batch(count: int) -> Work:
    def work() -> None:
        envs = gym.make_vec("stlgym/Crossing-v0", count, threads=1)
        envs.reset(seed=0)
        for _ in range(200):
            envs.step(np.zeros((count, 2), np.float32))

    return work


def gate(batch: int) -> Work:
    module = STLGate(stlgym.Spec(RULE))
    rollouts = {name: torch.tensor(rows, dtype=torch.float32) for name, rows in signals(batch, 4, 20).items()}
    belief, logits = torch.full((batch, 4), 0.25), torch.zeros(batch, 4, 4)
    return lambda: module(belief, logits, rollouts).belief[:, 0].sum().backward()


def route(batch: int) -> Work:
    router, inputs = PrototypeRouter(features=64, experts=8), torch.randn(batch, 64, requires_grad=True)
    return lambda: router(inputs).loss.mean().backward()


# name -> the usual size, its unit, and a function that prepares the work of a size
COMMANDS = {
    "stlgym --help": (0, "", command("--help")),
    "stlgym train --help": (0, "", command("train --help")),
    "stlgym list": (0, "", command("list")),
    "stlgym check": (100_000, "rows", check),
    "stlgym record": (10, "episodes", command("record Crossing --agent random --episodes {0} --out {0}.csv")),
    "stlgym render": (1, "episode", command("render ReachAvoid --agent straight --episodes {0} --out {0}.gif")),
    "stlgym train world-model": (400, "steps", train_world_model),
    "stlgym train ppo": (10_000, "steps", command("train ppo ReachAvoid --steps {0} --out ppo{0}")),
    "stlgym eval": (5, "episodes", score),
    "stlgym sweep": (2, "runs", sweep),
    "stlgym report": (2, "runs", report),
}
CALLS = {
    "Spec(text).program()": (10, "requirements", parse),
    "Spec.robustness": (100_000, "samples", lambda size: partial(stlgym.Spec(RULE).robustness, signals(size))),
    "Spec.explain": (100_000, "samples", lambda size: partial(stlgym.Spec(RULE).explain, signals(size))),
    "Monitor.update": (10_000, "samples", monitor),
    "gym.make, reset": (8, "movers", make),
    "gym.make_vec, 200 steps": (256, "envs", play_batch),
    "STLGate, forward and back": (1000, "rows", gate),
    "PrototypeRouter, forward and back": (1000, "rows", route),
}


def cpu_seconds(work: Work) -> float:
    def clock() -> float:
        times = os.times()
        return time.process_time() + times.children_user + times.children_system

    start = clock()
    work()
    return clock() - start


def main(only: tuple[str, ...] = ()) -> None:
    """`only` keeps the rows whose names hold one of its words."""
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    print("| | Usual size | CPU seconds | At ten times that |\n|---|---|--:|--:|")
    with TemporaryDirectory() as folder, chdir(folder):
        for name, (size, unit, prepare) in (COMMANDS | CALLS).items():
            if only and not any(word in name for word in only):
                continue
            if name in CALLS:
                prepare(size + 1)()  # loads the kernels; another size, since specs and scenarios may be cached
            usual = f"{cpu_seconds(prepare(size)):.2g}"
            sized = (f"{size:,} {unit}", usual, f"{cpu_seconds(prepare(10 * size)):.2g}") if size else ("", usual, "")
            print(f"| `{name}` | {' | '.join(sized)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
