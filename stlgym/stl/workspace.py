"""Scratch memory that each thread keeps between calls.

The allocator hands large blocks back to the system, and faulting them in again can take several times as long as the
evaluation that uses them.
"""

import math
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

SMALLEST, LARGEST = 1 << 12, 1 << 20  # the allocator reuses smaller arrays, and NumPy asks for huge pages for larger


class _Kept(threading.local):
    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self.rows = np.empty(SMALLEST)


_kept = _Kept()


def borrow(purpose: str, shape: tuple[int, ...]) -> np.ndarray:
    """A float64 array that is valid until this thread next borrows one for the same purpose."""
    size = math.prod(shape)
    if not SMALLEST < size <= LARGEST:
        return np.empty(shape)
    array = _kept.arrays.get(purpose)
    if array is None or len(array) < size:
        array = _kept.arrays[purpose] = np.empty(size)
    return array[:size].reshape(shape)


def run_with_rows(kernel: Callable[..., int], *arguments: Any) -> None:
    """Call a kernel whose last argument is float64 scratch. If that is too small, it only returns the size it needs."""
    needed = kernel(*arguments, _kept.rows)
    if needed:
        rows = np.empty(needed)
        if needed <= LARGEST:
            _kept.rows = rows
        kernel(*arguments, rows)
