"""How the ego model routes when the vehicle changes unannounced: python benchmarks/router.py --seeds 3"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
import tyro

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from driving import Driver

COLUMNS = "Scenario | Experts | Steps to found | Steps to return | Recall | Switches a shift | Error, cm | Rollout, ms"


def draw_tasks(rng):
    wind = np.exp(2j * np.pi * rng.random())
    return [
        {},
        {"rotation": rng.uniform(60, 120)},
        {"grip": rng.uniform(0.2, 0.35), "wind": (0.8 * wind.real, 0.8 * wind.imag)},
        {"gain": rng.uniform(0.4, 0.7)},
        {"mass": rng.uniform(1.8, 3.0)},
    ]


def stream(name, seed):
    """Five tasks in turn, then all again in a random order. Returns one list of values for each figure."""
    rng, driver = np.random.default_rng(seed), Driver(name, seed)
    tasks, owner = draw_tasks(rng), {}
    found, back, recall, switches, errors = [], [], [], [], []
    for task in [0, 1, 2, 3, 4, *rng.permutation(4), 4]:
        previous = driver.routing.expert[0]
        driver.shift(**tasks[task])
        experts = driver.run(int(rng.integers(150, 250)) if task in owner else 1000 if task == 0 else 400)
        if task in owner:
            own = experts == owner[task]
            back.append(own.argmax() + 1 if own.any() else len(own))
            recall.append(own[40:].mean())
            errors.append(driver.error())
        else:
            owner[task] = experts[-1]
            found += [(experts == experts[-1]).argmax() + 1] if task else []
        switches.append(np.count_nonzero(np.diff(experts, prepend=previous)))
    return [driver.model.num_experts], found, back, recall, [sum(switches) / 9], errors, [rollout_time(driver)]


def rollout_time(driver):
    now, plans = driver.percept(), np.random.default_rng(0).uniform(-1, 1, (1, 20, 2, 128)).astype(np.float32)
    times = []
    for _ in range(30):
        start = time.process_time()
        driver.model.rollout(now.ego, plans, driver.routing.expert, now.static)
        times.append(time.process_time() - start)
    return min(times)


def main(seeds: int = 3, first_seed: int = 100, scenarios: tuple[str, ...] = ("crossing", "patrol", "ice_run")) -> None:
    torch.set_num_threads(1)
    print(f"| {COLUMNS} |\n|{'---|' * 8}")
    for name in scenarios:
        runs = [stream(name, seed) for seed in range(first_seed, first_seed + seeds)]
        experts, found, back, recall, switches, errors, times = (np.concatenate(x) for x in zip(*runs, strict=True))
        spans = [f"{np.median(values):.0f} ({values.max()})" for values in (experts, found, back)]
        means = f"{recall.mean():.3f} | {switches.mean():.2f} | {100 * errors.mean():.1f} | {1e3 * times.mean():.1f}"
        print(f"| {name} | {' | '.join(spans)} | {means} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
