"""How the engine benchmark takes times and peak memory, and prints its tables."""

import ctypes
import multiprocessing
import os
import re
import resource
import signal
import time
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

ADDRESS_SPACE = 10 << 30  # bytes; a peer that wants more is reported as out of memory


class Measured(NamedTuple):
    seconds: float
    megabytes: float
    result: Any


def best_time(run: Callable[[], Any], budget: float = 0.25, clock: Callable[[], float] = time.process_time) -> float:
    """The least time of one call, after a warm-up. Quick calls are timed in groups, as reading the clock takes time."""
    run()
    best, calls, end = float("inf"), 1, clock() + budget
    while best == float("inf") or clock() < end:
        start = clock()
        for _ in range(calls):
            run()
        seconds = clock() - start
        if seconds < 2e-4:
            calls *= 4
        else:
            best = min(best, seconds / calls)
    return best


def isolated(limit: float, prepare: Callable[..., Callable[[], Any]], *arguments: Any) -> Measured | str:
    """Measure `prepare(*arguments)()` in a process of its own on one core, or say why that gave no result.

    Preparing and running once may each take `limit` seconds of CPU time.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["engine_peers", "stlgym.stl.tensors", "stlcgpp.formula", "stljax.formula"])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_measure, args=(sender, prepare, arguments), daemon=True)
    process.start()
    sender.close()
    try:
        while True:  # the process says when it has compiled, and when its first run is over
            start = _cpu_seconds(process.pid)
            while not receiver.poll(0.1):
                if _cpu_seconds(process.pid) - start > limit:
                    return f"over {limit:g} s"
            if (message := receiver.recv()) is not None:
                return message
    except (EOFError, FileNotFoundError, ProcessLookupError):
        return "crashed"
    finally:
        process.kill()
        process.join()


def _cpu_seconds(pid: int | None) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _measure(sender: Connection, prepare: Callable[..., Callable[[], Any]], arguments: tuple) -> None:
    """Memory is the growth of the resident set during the first run, after any compilation."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    try:
        run = prepare(*arguments)
        sender.send(None)
        ctypes.CDLL(None).malloc_trim(0)  # or the run could hide in memory that was freed earlier
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start = _megabytes("VmRSS"), time.process_time()
        result = run()
        seconds, peak = time.process_time() - start, _megabytes("VmHWM") - before
        sender.send(None)
        sender.send(Measured(min(seconds, best_time(run)) if seconds < 1 else seconds, peak, result))
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search("memory|allocat", str(error), re.IGNORECASE):
            raise
        sender.send("out of memory")
    signal.pause()  # until the parent, which reads this process's CPU time, ends it


def _megabytes(field: str) -> float:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) / 1024


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 1 else f"{value:.2f}"


def against(ratio: float, bar: float) -> str:
    return f"{figure(ratio)}x" + ("" if ratio >= bar else f" (under {bar:g}x)")


def print_table(name: str, caption: str, header: list[str], rows: Iterable[list[str]]) -> None:
    print(f"## {name}\n\n{caption}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()
