"""stlgym's STL engines beside sentil, stlcgpp and stljax, on one thread. Prints Markdown tables. Linux only.

    pip install -r benchmarks/requirements.txt
    python benchmarks/engines.py [--tables exact smooth online length window shapes] [--device cuda]

It stops with an error if any two engines disagree about a value.
"""

import os

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", JAX_PLATFORMS="cpu")

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import engine_peers as peers
import numpy as np
import torch
import tyro
from engine_peers import FORMULAS, HORIZONS, TAU, THEIR_FORMULAS, noise
from engine_timing import Measured, against, best_time, figure, isolated, print_table

from stlgym import Spec

Table = Literal["exact", "smooth", "online", "length", "window", "shapes"]
Rows = Iterator[list[str]]

SINGLE, BATCHED = [(1, 1000), (1, 100_000)], [(4096, 50), (256, 500)]
EXACT_LIMIT, SMOOTH_LIMIT = 4.0, 15.0  # CPU seconds for one run of one form of a tensor peer
STREAMS, UPDATES = 1024, 2000


def size(traces: int, steps: int) -> str:
    return f"{traces:,} x {steps:,}"


def check(what: str, ours: Any, theirs: Any, tolerance: float) -> None:
    if not np.allclose(ours, theirs, rtol=tolerance, atol=tolerance):
        sys.exit(f"{what}: the values differ by up to {np.abs(np.subtract(ours, theirs)).max():g}")


def check_tensor_peer(peer: str, name: str, values: np.ndarray, tau: float | None) -> None:
    """These peers repeat the last sample, which changes smooth values: those are compared on whole windows only."""
    traces, steps = values.shape
    ours = Spec(THEIR_FORMULAS[name]).trace(noise(traces, steps), tau=tau).reshape(traces, steps)
    kept = max(steps - HORIZONS[name], 0) if tau else steps
    check(f"{peer} on {name}", ours[:, :kept], values[:, :kept], 1e-4)


def tensor_peer(peer: str, name: str, traces: int, steps: int, tau: float | None) -> tuple[float, float] | str:
    """The least ns a sample and the least MB of a peer's masked and recurrent forms, or why neither ran."""
    limit = SMOOTH_LIMIT if tau else EXACT_LIMIT
    forms = [isolated(limit, peers.prepare, peer, name, traces, steps, tau, recurrent) for recurrent in (False, True)]
    done = [form for form in forms if isinstance(form, Measured)]
    for form in done:
        check_tensor_peer(peer, name, form.result, tau)
    if not done:
        return str(forms[1])
    return min(form.seconds for form in done) / (traces * steps) * 1e9, min(form.megabytes for form in done)


def beside_sentil(text: str, signals: dict[str, np.ndarray]) -> tuple[float, float]:
    """ns a sample for stlgym from NumPy arrays, and for sentil from arrays or lists, whichever it reads faster."""
    run = partial(Spec(text).trace, signals)
    ours, theirs = np.atleast_2d(run()), []
    for as_lists in (False, True):
        peer, traces = peers.sentil_exact(text, signals, as_lists)
        check(f"sentil on {text}", ours[:traces], peer(), 1e-12)
        theirs.append(best_time(peer, 0.15) / ours[:traces].size)
    return best_time(run) / ours.size * 1e9, min(theirs) * 1e9


def exact_rows() -> Rows:
    for (traces, steps), (name, text) in itertools.product(SINGLE + BATCHED, FORMULAS.items()):
        signals = noise(traces, steps)
        ours, sentil = beside_sentil(text, signals)
        lists = {key: values.tolist() for key, values in signals.items()}
        from_lists = figure(best_time(partial(Spec(text).trace, lists)) / steps * 1e9) if traces == 1 else ""
        others = [tensor_peer(peer, name, traces, steps, None) for peer in ("stlcgpp", "stljax")]
        cells = [other if isinstance(other, str) else figure(other[0]) for other in others]
        ratio = against(sentil / ours, 2 if traces == 1 else 10)
        yield [size(traces, steps), name, figure(ours), from_lists, figure(sentil), *cells, ratio]


def measured(prepare: Callable[..., peers.Run], *arguments: Any) -> Measured:
    """stlgym in a process of its own. Its limit leaves room for a first compilation."""
    result = isolated(180, prepare, *arguments)
    if isinstance(result, str):
        sys.exit(f"stlgym on {arguments}: {result}")
    return result


def smooth_rows() -> Rows:
    for (traces, steps), name in itertools.product(BATCHED, FORMULAS):
        seconds, megabytes, _ = measured(peers.prepare, "stlgym", name, traces, steps, TAU)
        ours = seconds / (traces * steps) * 1e9, megabytes
        others = [tensor_peer(peer, name, traces, steps, TAU) for peer in ("stlcgpp", "stljax")]
        cells = [[cell] * 2 if isinstance(cell, str) else list(map(figure, cell)) for cell in (ours, *others)]
        done = [other for other in others if not isinstance(other, str)]
        ratio = against(min(other[0] for other in done) / ours[0], 2) if done else ""
        yield [size(traces, steps), name, *(cell[0] for cell in cells), ratio, *(cell[1] for cell in cells)]


def stream_time(start: Callable[[], Callable[..., Any]], samples: list[tuple]) -> float:
    """The least ns for one update of a new monitor. Its first update, which sets it up, is not counted."""
    best = float("inf")
    for _ in range(5):
        update, rest = start(), samples[1:]
        update(*samples[0])
        begin = time.process_time()
        for sample in rest:
            update(*sample)
        best = min(best, time.process_time() - begin)
    return best / len(rest) * 1e9


def monitor_time(text: str, batch: int | None) -> float:
    """ns for one update of one stream: the slower of the bare formula on noise, and `always` of it kept open."""
    x, y = (np.atleast_2d(values).T for values in noise(batch or 1, UPDATES).values())
    phase = np.arange(UPDATES)[:, None] % 10  # x stays positive, and y passes both thresholds every ten steps
    holding = np.abs(x) + 0.01, np.select([phase == 0, phase == 1], [2.0, -1.0], y)
    times = []
    for spec, columns in ((Spec(text), (x, y)), (Spec(f"always ({text})"), holding)):
        xs, ys = (np.ascontiguousarray(column) if batch else column[:, 0].tolist() for column in columns)
        samples = [({"x": a, "y": b},) for a, b in zip(xs, ys, strict=True)]
        monitor = spec.monitor(batch)
        verdicts = [monitor.update(*sample) for sample in samples][-1]
        if columns is holding and any(verdict is not None for verdict in np.atleast_1d(verdicts)):
            sys.exit(f"the monitor of {spec.text} was meant to stay open")
        check(
            f"the monitor of {spec.text}", monitor.finish(), spec.robustness({"x": columns[0].T, "y": columns[1].T}), 0
        )
        times.append(stream_time(lambda spec=spec: spec.monitor(batch).update, samples))
    return max(times) / (batch or 1)


def online_rows() -> Rows:
    import sentil

    x, y = (values.tolist() for values in noise(1, UPDATES).values())
    samples = [(float(t), {"x": x[t], "y": y[t]}) for t in range(UPDATES)]
    for name, text in FORMULAS.items():
        monitor, delay = sentil.OnlineMonitor(text), HORIZONS[name]
        values = [monitor.update(*sample).value for sample in samples]
        check(f"sentil's monitor of {text}", Spec(text).trace({"x": x, "y": y})[:-delay], values[delay:], 1e-12)
        start = partial(lambda text: sentil.OnlineMonitor(text).update, text)
        # A stream takes milliseconds, so the engines take turns, and a busy moment cannot hit just one of them.
        turns = [(stream_time(start, samples), monitor_time(text, None), monitor_time(text, STREAMS)) for _ in range(5)]
        theirs, one, many = np.min(turns, axis=0)
        yield [name, figure(theirs), figure(one), against(theirs / one, 0.5), figure(many), against(theirs / many, 10)]


def length_rows() -> Rows:
    for name, text in (FORMULAS | {"unbounded response": "G ((x > 0.5) -> F (y < 0.0))"}).items():
        runs = {steps: measured(peers.prepare_long, text, steps) for steps in (10**5, 10**6, 10**7)}
        times = [figure(run.seconds / steps * 1e9) for steps, run in runs.items()]
        yield [name, *times, *(figure(run.megabytes) for run in runs.values())]


def window_rows() -> Rows:
    signals = noise(1, 10**6)
    for pattern in ("G[0,{}] (x > 0)", "(x > 0) U[0,{}] (y > 1)", "(x > 0) S[5,{}] (y > 1)"):
        specs = [Spec(pattern.format(window)) for window in (10, 1000, 10**5, 10**9)]
        yield [f"`{pattern.format('w')}`", *(figure(best_time(partial(s.trace, signals)) * 1e3) for s in specs)]


def other_formulas() -> dict[str, tuple[str, list[str]]]:
    """Each with the signals that it reads."""
    deep = "(x > 0.0)"
    for level in range(12):
        deep = f"({'GFHO'[level % 4]}[{level % 3},{level + 3}] ({deep} {('and', 'or')[level % 2]} (y > {level / 10})))"
    wide = " and ".join(f"(G[0,{10 + i}] ((s{i} > 1.0) -> F[0,5] (s{(i + 1) % 32} < 0.0)))" for i in range(32))
    gaps = (f"(sqrt((x - x{i}) * (x - x{i}) + (y - y{i}) * (y - y{i})) > 0.4)" for i in range(8))
    return {
        "response": (FORMULAS["response"], ["x", "y"]),
        "deep: 12 nested windows": (deep, ["x", "y"]),
        "wide: 32 responses": (wide, [f"s{i}" for i in range(32)]),
        "geometric: 8 distances": (
            f"G[0,40] ({' and '.join(gaps)})",
            [axis + suffix for axis in "xy" for suffix in ("", *"01234567")],
        ),
    }


def shape_rows() -> Rows:
    for name, (text, names) in other_formulas().items():
        for traces, steps in ((1, 10), (1, 10_000), (4096, 10), (64, 1024)):
            ours, sentil = beside_sentil(text, noise(traces, steps, names))
            yield [name, size(traces, steps), figure(ours), figure(sentil), f"{figure(sentil / ours)}x"]


def device_rows(device: str) -> Rows:
    def timed(run: peers.Run) -> float:
        return best_time(lambda: (run(), torch.cuda.synchronize()), clock=time.perf_counter)

    for tau, (traces, steps), name in itertools.product((None, TAU), BATCHED, FORMULAS):
        run = peers.stlgym_tensors(FORMULAS[name], noise(traces, steps), tau, device)
        check(f"{device} on {name}", Spec(FORMULAS[name]).trace(noise(traces, steps), tau=tau), run().cpu(), 1e-4)
        ours, theirs = timed(run), []
        for recurrent in (False, True):
            try:
                peer = peers.stlcgpp(name, traces, steps, tau, recurrent, device)
                check_tensor_peer("stlcgpp", name, peer().cpu().numpy(), tau)
                theirs.append(timed(peer))
            except torch.OutOfMemoryError:
                torch.cuda.empty_cache()
        cells = [figure(min(theirs) * 1e6), against(min(theirs) / ours, 2)] if theirs else ["out of memory", ""]
        yield ["smooth with backward" if tau else "exact", size(traces, steps), name, figure(ours * 1e6), *cells]


TABLES: dict[Table, tuple[str, str, Callable[[], Rows]]] = {
    "exact": (
        "Exact robustness at every step, in ns a sample.",
        "Traces x steps; Formula; stlgym; stlgym from lists; sentil; stlcgpp; stljax; Against sentil",
        exact_rows,
    ),
    "smooth": (
        "Smooth robustness at every step with its backward pass, in ns a sample, and peak memory in MB.",
        "Traces x steps; Formula; stlgym; stlcgpp; stljax; Against the faster; stlgym MB; stlcgpp MB; stljax MB",
        smooth_rows,
    ),
    "online": (
        "One online update of one stream, in ns.",
        f"Formula; sentil; stlgym; Against sentil; stlgym, {STREAMS:,} streams; Against sentil",
        online_rows,
    ),
    "length": (
        "Exact robustness at every step of one trace of T steps, in ns a sample, and peak memory in MB.",
        "Formula; T = 1e5; 1e6; 1e7; MB at 1e5; 1e6; 1e7",
        length_rows,
    ),
    "window": (
        "Exact robustness at every step of one trace of 1e6 steps, in ns a sample.",
        "Formula; w = 10; 1e3; 1e5; 1e9",
        window_rows,
    ),
    "shapes": (
        "Exact robustness at every step for other formulas and shapes, in ns a sample.",
        "Formula; Traces x steps; stlgym; sentil; Against sentil",
        shape_rows,
    ),
}


def main(tables: tuple[Table, ...] = tuple(TABLES), device: Literal["cpu", "cuda"] = "cpu") -> None:
    """Time the STL engines. With `--device cuda`, time the torch engine beside stlcgpp on the GPU instead."""
    torch.set_num_threads(1)
    if device == "cuda":
        if not torch.cuda.is_available():
            sys.exit("torch finds no CUDA device; leave out --device to time the CPU")
        header = ["Work", "Traces x steps", "Formula", "stlgym", "stlcgpp", "Against stlcgpp"]
        print_table(
            "cuda", f"One call on {torch.cuda.get_device_name()}, in microseconds.", header, device_rows(device)
        )
        return
    for name in tables:
        caption, columns, rows = TABLES[name]
        print_table(name, caption, columns.split("; "), rows())


if __name__ == "__main__":
    tyro.cli(main)
