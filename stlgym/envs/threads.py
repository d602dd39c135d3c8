"""When a batch may use numba's threads, and how many."""

import os
import threading
from typing import Any

import numba
import numpy as np

from stlgym.envs.fused import FINE, run_blocks, run_shares
from stlgym.errors import InputError
from stlgym.sim.simulator import is_whole

BLOCKS_PER_THREAD = 8  # with fewer, waking a thread costs about as much as it saves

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


def run_in_threads(shares: int, *arguments: Any) -> int:
    """Every share of `run_blocks`: at once if the pool is free, and else in turn. Gives the first problem, or FINE."""
    problems = np.empty(shares, np.int64)
    if _pool.acquire(blocking=False):
        before = numba.get_num_threads()
        try:
            numba.set_num_threads(min(shares, before))
            run_shares(*arguments, problems)
        finally:
            numba.set_num_threads(before)
            _pool.release()
    else:
        problems[:] = [run_blocks(*arguments, share) for share in range(shares)]
    return next((problem for problem in problems.tolist() if problem != FINE), FINE)
