"""Evaluate a program on whole traces. This module checks the input and picks the engine."""

import math
from typing import Any

import numpy as np

from stlgym.stl import numba_engine
from stlgym.stl.batch import Batch, check_lengths, check_tau, gather, signal_names
from stlgym.stl.numba_engine import from_predicates
from stlgym.stl.numba_short import evaluate_short
from stlgym.stl.program import Program

__all__ = [
    "from_predicates",
    "node_traces",
    "predicate_traces",
    "robustness",
    "satisfied",
    "signal_names",
    "term_traces",
    "trace",
]


def robustness(program: Program, signals: Any, tau: float | None = None, lengths: Any = None) -> Any:
    """Robustness at time 0, [...]: exact, or smooth at temperature `tau`."""
    return _evaluate(program, signals, check_tau(tau), lengths, times=1)


def trace(program: Program, signals: Any, tau: float | None = None, lengths: Any = None) -> Any:
    """Robustness at every step, [..., T], with 0 past a trace's length."""
    return _evaluate(program, signals, check_tau(tau), lengths, times=None)


def satisfied(program: Program, signals: Any, lengths: Any = None) -> Any:
    """The Boolean verdict at time 0, [...]."""
    return _evaluate(program, signals, 0.0, lengths, times=1, boolean=True) > 0


def node_traces(program: Program, signals: Any, boolean: bool = False) -> np.ndarray:
    """Every node's exact robustness, float64 [nodes, ..., T]; with `boolean`, its verdict as +1 or -1 (or +-inf)."""
    batch = gather(program.signals, signals)
    values = numba_engine.predicate_values(program, _stacked(batch), batch.shape, None, boolean)
    result = numba_engine.exact(program, values, tuple(range(len(program.nodes))), None, None)
    return result.reshape(len(result), *batch.shape, batch.steps)


def predicate_traces(program: Program, signals: Any) -> np.ndarray:
    """Every predicate's robustness, float64 [predicates, ..., T]."""
    batch = gather(program.signals, signals)
    values = np.empty((len(program.predicates), math.prod(batch.shape), batch.steps))
    numba_engine.predicate_values(program, _stacked(batch), batch.shape, None, out=values)
    return values.reshape(len(values), *batch.shape, batch.steps)


def term_traces(program: Program, signals: Any) -> np.ndarray:
    """Every term's value, float64 [terms, ..., T]."""
    batch = gather(program.signals, signals)
    result = numba_engine.term_values(program, _stacked(batch))
    return result.reshape(len(result), *batch.shape, batch.steps)


def _stacked(batch: Batch) -> np.ndarray:
    return numba_engine.stack(batch.on_host(), batch.shape, batch.steps)


def _evaluate(
    program: Program, signals: Any, tau: float, lengths: Any, times: int | None, boolean: bool = False
) -> Any:
    if type(signals) is dict and lengths is None and not (tau or boolean):
        short = evaluate_short(program, signals, times)
        if short is not None:
            return short[0] if times else short
    batch = gather(program.signals, signals)
    if batch.tensors:
        from stlgym.stl import tensors

        return tensors.evaluate(program, batch, tau, lengths, times, boolean)
    columns, shape, steps, _, narrow = batch
    ends = None if lengths is None else check_lengths(lengths, shape, steps)
    result = None if tau or times else numba_engine.root_in_pieces(program, columns, shape, steps, ends)
    if result is None:
        values = numba_engine.predicate_values(program, numba_engine.stack(columns, shape, steps), shape, ends, boolean)
        result = numba_engine.root(program, values, tau, ends, times)
    if narrow:
        result = result.astype(np.float32)
    if not shape:
        return result[0, 0, 0] if times else result[0, 0]
    return result.reshape(shape) if times else result.reshape(*shape, steps)
