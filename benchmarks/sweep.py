"""Runs per hour of one sweep with one and two workers, on this machine and through Dask. Takes under three minutes."""

import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import tyro
from distributed import LocalCluster

from stlgym.experiments.sweep.running import run_sweep

PRIVATE = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}


def rates(file: Path, executor: str, workers: int) -> tuple[float, float]:
    """Runs per hour over the whole call, and from when each worker has ended its first run."""
    ends: list[float] = []

    def tell(line: str) -> None:
        if line.startswith("["):
            ends.append(time.perf_counter())

    with ExitStack() as stack:
        where = {"workers": workers}
        if executor == "Dask":
            cluster = stack.enter_context(LocalCluster(n_workers=workers, threads_per_worker=1, **PRIVATE))
            where = {"scheduler": cluster.scheduler_address}
        start = time.perf_counter()
        result = run_sweep(file, file.with_name(f"{executor}{workers}"), tell=tell, **where)
        seconds = time.perf_counter() - start
    if result.failed:
        raise SystemExit(f"some runs failed: {result.failed}")
    return 3600 * len(ends) / seconds, 3600 * (len(ends) - workers) / (ends[-1] - ends[workers - 1])


def main(runs: int = 8, steps: int = 100_000) -> None:
    """Each run trains PPO on ReachAvoid for `steps`, and plays 100 test episodes. `runs` is even, and 4 or more."""
    with TemporaryDirectory() as folder:
        file = Path(folder, "sweep.toml")
        file.write_text(f'agents = ["ppo"]\nenvs = ["ReachAvoid"]\nseeds = {list(range(runs))}\nsteps = {steps}')
        run_sweep(file, Path(folder, "none"), dry_run=True)  # this process's own imports count for no row
        print("| Executor | Workers | Runs per hour | Speed-up | Once started | Speed-up |\n|---|--:|--:|--:|--:|--:|")
        for executor in ("Local", "Dask"):
            one = rates(file, executor, 1)
            for workers, row in ((1, one), (2, rates(file, executor, 2))):
                cells = (f"{rate:,.0f} | {rate / base:.2f}" for rate, base in zip(row, one, strict=True))
                print(f"| {executor} | {workers} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
