"""Where a sweep's runs take place: on this machine, or on the workers of a Dask cluster."""

import asyncio
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol
from uuid import uuid4

from stlgym.errors import InputError, is_whole
from stlgym.experiments.sweep.processes import Order, Outcome, Pool

MAX_WORKERS = 1024
CONNECT_SECONDS = 20
IDLE_SECONDS = 3  # for which a Dask worker keeps a sweep's processes with no run for them
Outcomes = Generator[tuple[int, Outcome], None, None]


class Executor(Protocol):
    def run(self, orders: Sequence[Order], threads: int, tell: Callable[[str], Any]) -> Outcomes:
        """Each order's index and outcome, once, as it ends. Closing the generator ends the runs under way."""


@dataclass(frozen=True)
class LocalExecutor:
    workers: int | None = None  # by default as many as the cores allow

    def __post_init__(self) -> None:
        if self.workers is not None and not (is_whole(self.workers) and 1 <= self.workers <= MAX_WORKERS):
            raise InputError(f"workers must be a whole number from 1 to {MAX_WORKERS:,}, not {self.workers!r}")

    def run(self, orders: Sequence[Order], threads: int, tell: Callable[[str], Any]) -> Outcomes:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        workers = min(self.workers or max(1, cores // threads), len(orders))
        tell(f"on this machine, {workers} at a time")
        # Torch's thread count changes its sums, so the sweep fixes it. The envs' changes nothing, and takes the rest.
        pool, waiters = Pool(threads, env_threads=max(1, cores // workers)), ThreadPoolExecutor(workers)
        try:
            indices = {waiters.submit(pool.run, order): index for index, order in enumerate(orders)}
            for future in as_completed(indices):
                yield indices.pop(future), future.result()
        finally:
            pool.close()
            waiters.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class DaskExecutor:
    """Each thread of a worker takes one run at a time. Dask gives the run of a worker that dies to another."""

    address: str

    def run(self, orders: Sequence[Order], threads: int, tell: Callable[[str], Any]) -> Outcomes:
        sweep = uuid4().hex
        with self._connect() as client:
            from distributed import as_completed

            slots = sum(client.nthreads().values())
            tell(f"on {self.address}, {f'{slots} at a time for now' if slots else 'waiting for its first worker'}")
            keys = {f"stlgym-{sweep}-{index}": index for index in range(len(orders))}
            texts = [json.dumps(order) for order in orders]  # Dask would search a dict for its own keys
            futures = as_completed(client.map(partial(_run, sweep, threads), texts, key=list(keys)), loop=client.loop)
            for future in futures:  # closing the client cancels the rest
                outcome = self._outcome(future)
                future.release()
                yield keys[future.key], outcome

    def _connect(self) -> Any:
        try:
            from distributed import Client
        except ImportError:
            raise InputError("a scheduler needs Dask: install stlgym with its extra, stlgym[cluster]") from None
        if not isinstance(self.address, str) or not self.address.strip():
            raise InputError(f"scheduler must be an address, as in tcp://HOST:8786, not {self.address!r}")
        logging.getLogger("distributed.client").addFilter(_is_news)
        try:
            return Client(self.address, timeout=CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            fix = "give the address that it printed at its start, as in tcp://HOST:8786"
            raise InputError(f"cannot reach a Dask scheduler at {self.address!r}: {fix} ({error})") from None

    def _outcome(self, future: Any) -> Outcome:
        try:
            return future.result()
        except CancelledError:
            raise ConnectionError(f"lost the scheduler at {self.address}: run the sweep again for the rest") from None
        except Exception as error:  # Dask's own, such as a run that has outlived too many workers
            return Outcome({}, f"{type(error).__name__}: {error}")


def _is_news(record: logging.LogRecord) -> bool:
    """A client that is closed while it tries to reach a lost scheduler logs that as an error, with a traceback."""
    return not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)


# What follows runs on a Dask worker.
_pools: dict[str, Pool] = {}  # by sweep
_lock = threading.Lock()


def _run(sweep: str, threads: int, order: str) -> Outcome:
    from distributed import get_worker

    with _lock:
        if (pool := _pools.get(sweep)) is None:
            pool = _pools[sweep] = Pool(threads, env_threads=threads)
            threading.Thread(target=_watch, args=(get_worker(), sweep), daemon=True).start()
    return pool.run(json.loads(order))


def _watch(worker: Any, sweep: str) -> None:
    """End a sweep's processes once it is over or abandoned. Dask only marks a running task as cancelled."""
    idle = 0
    while True:
        time.sleep(1)
        with _lock:
            tasks = list(worker.state.tasks.values())
            wanted = any(sweep in str(task.key) and task.state != "cancelled" for task in tasks)
            idle = 0 if wanted else idle + 1
            if idle >= IDLE_SECONDS or worker.status.name in ("closing", "closed"):
                return _pools.pop(sweep).close()
