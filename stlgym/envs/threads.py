"""When a batch uses numba's threads, and how many. Results never depend on it."""

import os
import threading
from math import inf
from time import perf_counter
from typing import Any

import numba
import numpy as np

from stlgym.envs.fused import FINE, run_blocks, run_shares
from stlgym.errors import InputError, is_whole

BLOCKS_PER_THREAD = 8  # with fewer, waking a thread costs about as much as it saves
MOST_CREDIT = 0.05  # seconds, gained or lost, that count
RETRY_SHARE = 0.05  # of the time, spent on finding out whether threads pay again

# numba's pool aborts the process if it is entered after a fork (OpenMP), or from two threads at once (workqueue).
_pool = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _pool.acquire(blocking=False))


def count_shares(threads: int | None, blocks: int) -> int:
    """Into how many shares the blocks are split. None takes all of numba's threads that have enough to do."""
    if threads is None:
        return max(1, min(numba.config.NUMBA_NUM_THREADS, blocks // BLOCKS_PER_THREAD))  # type: ignore[attr-defined]
    if not is_whole(threads) or threads < 1:
        raise InputError(f"threads must be a whole number >= 1, or None to choose by itself, not {threads!r}")
    return min(threads, blocks)


class Crew:
    """Runs every share of `run_blocks`, and gives the first problem or FINE.

    The pool's threads spin while they wait for each other, so on a machine whose cores are all busy a step can take
    a hundred times as long as on one thread. Threads are therefore used only while they have saved time.
    """

    def __init__(self, shares: int) -> None:
        self._problems = np.empty(shares, np.int64)
        self._credit = 0.0  # seconds saved
        self._alone = inf  # seconds that the fastest step on one thread took

    def run(self, arguments: tuple[Any, ...], is_step: bool) -> int:
        start = perf_counter()
        threaded = self._credit >= 0 and (self._alone < inf or not is_step) and self._run_at_once(arguments)
        if not threaded:
            self._problems[:] = [run_blocks(*arguments, share) for share in range(len(self._problems))]
        if is_step:
            taken = perf_counter() - start
            self._alone = self._alone if threaded else min(self._alone, taken)
            credit = self._credit + (self._alone - taken if threaded else RETRY_SHARE * taken)
            self._credit = min(max(credit, -MOST_CREDIT), MOST_CREDIT)
        return next((problem for problem in self._problems.tolist() if problem != FINE), FINE)

    def _run_at_once(self, arguments: tuple[Any, ...]) -> bool:
        if not _pool.acquire(blocking=False):
            return False
        allowed = numba.get_num_threads()
        spare = allowed > len(self._problems)  # threads with no share would only spin
        try:
            if spare:
                numba.set_num_threads(len(self._problems))
            run_shares(*arguments, self._problems)
        finally:
            if spare:
                numba.set_num_threads(allowed)
            _pool.release()
        return True
