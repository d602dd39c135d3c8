"""The same work for stlgym and for each peer, through their public interfaces.

Each adapter parses and compiles first, and returns the call to be timed. That call starts from the caller's own
arrays or lists, and gives the robustness at every step.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stlgym import Spec

FORMULAS = {
    "always": "G[0,50] (x > 0.0)",
    "response": "G[0,100] ((x > 0.5) -> F[0,20] (y < 0.0))",
    "until": "(x > 0.0) U[0,30] (y > 1.0)",
}
HORIZONS = {"always": 50, "response": 120, "until": 30}
# stlcgpp and stljax want until's left side at the witness too. This is that formula in stlgym's semantics.
THEIR_FORMULAS = FORMULAS | {"until": "(x > 0.0) U[0,30] (x > 0.0 and y > 1.0)"}
TAU = 0.1

Run = Callable[[], Any]


def noise(traces: int, steps: int, names: Any = "xy") -> dict[str, np.ndarray]:
    """Standard normal signals [B, T], or [T] for one trace, in float64 but exact in float32."""
    shape = (len(names), traces, steps) if traces > 1 else (len(names), steps)
    values = np.random.default_rng(0).standard_normal(shape, np.float32).astype(np.float64)
    return dict(zip(names, values, strict=True))


def sentil_exact(text: str, signals: dict[str, np.ndarray], as_lists: bool) -> tuple[Run, int]:
    """sentil takes one trace at a time, so it gets the first traces only. Also gives how many those are."""
    import sentil

    formula, convert = sentil.Formula.parse(text), np.ndarray.tolist if as_lists else np.asarray
    signals = {name: np.atleast_2d(values) for name, values in signals.items()}
    traces, steps = next(iter(signals.values())).shape
    traces = min(traces, max(1, 25_000 // steps))
    times = convert(np.arange(float(steps)))
    rows = [{name: convert(values[row]) for name, values in signals.items()} for row in range(traces)]
    return lambda: [formula.robustness_signal(sentil.Trace(times, row)) for row in rows], traces


def stlgym_tensors(text: str, signals: dict[str, np.ndarray], tau: float | None, device: str = "cpu") -> Run:
    """On float32 tensors, with the backward pass if `tau` is given."""
    spec = Spec(text)

    def run(tensors: dict[str, torch.Tensor]) -> torch.Tensor:
        trace = spec.trace(tensors, tau=tau)
        if tau:
            torch.autograd.grad(trace.sum(), list(tensors.values()), allow_unused=True)
        return trace.detach()

    run({name: torch.ones(2, 2, device=device, requires_grad=True) for name in signals})  # loads the kernels
    given = {name: _tensor(values, tau, device) for name, values in signals.items()}
    return lambda: run(given)


def _tensor(values: np.ndarray, tau: float | None, device: str) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device, requires_grad=bool(tau))


def _formula(library: Any, name: str, recurrent: bool) -> Any:
    """stlcgpp and stljax have the same classes, and no parser."""
    suffix = "Recurrent" if recurrent else ""
    x, y = library.Predicate("x", lambda state: state[:, 0]), library.Predicate("y", lambda state: state[:, 1])
    always, eventually = getattr(library, "Always" + suffix), getattr(library, "Eventually" + suffix)
    if name == "always":
        return always(x > 0.0, [0, 50])
    if name == "response":
        return always(library.Implies(x > 0.5, eventually(y < 0.0, [0, 20])), [0, 100])
    return getattr(library, "Until" + suffix)(x > 0.0, y > 1.0, [0, 30])


def _options(tau: float | None) -> dict[str, Any]:
    return {"padding": "last"} | ({"approx_method": "logsumexp", "temperature": 1 / tau} if tau else {})


def _states(traces: int, steps: int) -> np.ndarray:
    return np.stack(list(noise(traces, steps).values()), -1).reshape(traces, steps, 2)


def stlcgpp(name: str, traces: int, steps: int, tau: float | None, recurrent: bool, device: str = "cpu") -> Run:
    import stlcgpp.formula as library

    formula = _formula(library, name, recurrent)

    def one(states: torch.Tensor) -> torch.Tensor:  # the recurrent classes take time backwards
        return formula(states.flip(0), **_options(tau)).flip(0) if recurrent else formula(states, **_options(tau))

    def run(states: torch.Tensor) -> torch.Tensor:
        trace = torch.vmap(one)(states) if len(states) > 1 else one(states[0])
        if tau:
            torch.autograd.grad(trace.sum(), states)
        return trace.detach()

    run(_tensor(_states(2, 4), tau, device))  # so that torch's own start-up is not counted
    given = _tensor(_states(traces, steps), tau, device)
    return lambda: run(given)


def stljax(name: str, traces: int, steps: int, tau: float | None, recurrent: bool) -> Run:
    import jax
    import stljax.formula as library

    formula, order = _formula(library, name, recurrent), slice(None, None, -1 if recurrent else 1)

    def total(states: Any) -> tuple[Any, Any]:
        trace = jax.vmap(lambda one: formula(one[order], **_options(tau))[order])(states)
        return trace.sum(), trace

    given = jax.numpy.asarray(_states(traces, steps))
    compiled = jax.jit(jax.grad(total, has_aux=True) if tau else total).lower(given).compile()
    return lambda: jax.block_until_ready(compiled(given))[1]


def prepare(engine: str, name: str, traces: int, steps: int, tau: float | None, recurrent: bool = False) -> Run:
    """One of the tensor engines on the CPU, giving a NumPy array [B, T]."""
    torch.set_num_threads(1)
    if engine == "stlgym":
        run = stlgym_tensors(FORMULAS[name], noise(traces, steps), tau)
    else:
        run = {"stlcgpp": stlcgpp, "stljax": stljax}[engine](name, traces, steps, tau, recurrent)
    return lambda: np.asarray(run()).reshape(traces, steps)


def prepare_long(text: str, steps: int) -> Run:
    """stlgym on one long trace. It gives only the first value, which is all that need leave the process."""
    spec, signals = Spec(text), noise(1, steps)
    spec.trace(noise(2, 2))
    return lambda: spec.trace(signals)[0]
