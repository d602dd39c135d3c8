"""The processes in which runs take place, whichever executor asks for them.

A process serves one run at a time, as torch's seeds and thread count are global, and then waits for the next, as its
imports take seconds. It is no `multiprocessing` child: a Dask worker may have none, and a script would need a guard.
"""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

Order = dict[str, Any]  # all that a run needs, as JSON data

# Ctrl-C is for the parent, which ends its processes itself.
START = """import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)
from stlgym.experiments.sweep.serving import serve; serve()"""
THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


class Outcome(NamedTuple):
    """A run's folder, as each file's bytes by its path within it, or why there is none."""

    files: dict[str, bytes]
    error: str | None = None
    traceback: str = ""


class Pool:
    """Starts a process whenever all are busy. `threads` is for torch and BLAS, and `env_threads` for numba."""

    def __init__(self, threads: int, env_threads: int) -> None:
        self._variables = {"NUMBA_NUM_THREADS": str(env_threads), **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        self._variables |= dict.fromkeys(THREAD_VARIABLES, str(threads))
        self._lock = threading.Lock()
        self._idle: list[subprocess.Popen[str]] = []
        self._busy: set[subprocess.Popen[str]] = set()
        self._closed = False

    def run(self, order: Order) -> Outcome:
        """Blocks until the run is over. Any number of threads may call it at once."""
        with self._lock:
            if self._closed:
                return Outcome({}, "the sweep was stopped")
            process = self._take()
            self._busy.add(process)
        try:
            with TemporaryDirectory(prefix="stlgym-") as scratch:
                return _ask(process, order, Path(scratch, "run"))
        finally:
            with self._lock:
                self._busy.remove(process)
                if self._closed:
                    _end(process)
                else:
                    self._idle.append(process)

    def close(self) -> None:
        """End every process, in mid-run too."""
        with self._lock:
            self._closed = True
            for process in self._busy:
                process.kill()
            while self._idle:
                _end(self._idle.pop())

    def _take(self) -> "subprocess.Popen[str]":
        while self._idle:
            if (process := self._idle.pop()).poll() is None:
                return process
            _end(process)
        command = [sys.executable, "-P", "-c", START]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self._variables, text=True)


def _ask(process: "subprocess.Popen[str]", order: Order, folder: Path) -> Outcome:
    assert process.stdin is not None and process.stdout is not None
    with suppress(OSError):  # a dead process shows as an empty answer
        print(json.dumps([order, str(folder)]), file=process.stdin, flush=True)
    if not (answer := process.stdout.readline()):
        code = process.wait()
        how = f"was killed by signal {-code}, perhaps for lack of memory" if code < 0 else f"exited with code {code}"
        return Outcome({}, f"its process {how}")
    if failure := json.loads(answer):
        return Outcome({}, *failure)
    return Outcome(read_folder(folder))


def read_folder(folder: Path) -> dict[str, bytes]:
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _end(process: "subprocess.Popen[str]") -> None:
    with suppress(OSError), process:  # closes its pipes and waits
        process.kill()
