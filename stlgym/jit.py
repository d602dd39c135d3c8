"""The decorator of every numba kernel."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba


@cache
def _source_digest(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


def kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """`numba.njit` with IEEE division, no GIL and a disk cache that stays right.

    numba's cache misses edits to callees and constants in other files. It files each function under its qualified
    name, so that name gets a digest of them. Import callees by name (`from module import callee`).
    """
    if function is None:
        return lambda function: kernel(function, **options)
    digest = hashlib.sha256(_source_digest(function.__code__.co_filename))
    for name in function.__code__.co_names:
        used = function.__globals__.get(name)
        if isinstance(used, int | float):
            digest.update(repr(used).encode())
        elif hasattr(used, "py_func"):
            digest.update(used.py_func.__qualname__.encode())  # type: ignore[union-attr]
    function.__qualname__ += "_" + digest.hexdigest()[:10]
    compiled = numba.njit(**{"nogil": True, "error_model": "numpy", **options})(function)
    with suppress(RuntimeError):  # no folder is writable: compile in each process
        compiled.enable_caching()
    return compiled
