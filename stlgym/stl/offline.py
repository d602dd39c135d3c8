"""Evaluate a program on whole traces. This module checks the input and picks the engine."""

from typing import Any

import numpy as np

from stlgym.stl import numba_engine
from stlgym.stl.batch import Batch, check_lengths, check_tau, gather, is_tensor, signal_names
from stlgym.stl.numba_engine import from_predicates
from stlgym.stl.program import Program

__all__ = ["from_predicates", "node_traces", "robustness", "satisfied", "signal_names", "term_traces", "trace"]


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
    values = numba_engine.predicate_values(program, _on_host(batch), batch.shape, None)
    if boolean:
        numba_engine.to_verdicts(program, values)
    result = numba_engine.exact(program, values, tuple(range(len(program.nodes))), None, None)
    return result.reshape(len(result), *batch.shape, batch.steps)


def term_traces(program: Program, signals: Any) -> np.ndarray:
    """Every term's value, float64 [terms, ..., T]."""
    batch = gather(program.signals, signals)
    result = numba_engine.term_values(program, _on_host(batch))
    return result.reshape(len(result), *batch.shape, batch.steps)


def _on_host(batch: Batch) -> np.ndarray:
    columns = [column.detach().cpu().double().numpy() if is_tensor(column) else column for column in batch.columns]
    return numba_engine.stack(columns, batch.shape, batch.steps)


def _evaluate(
    program: Program, signals: Any, tau: float, lengths: Any, times: int | None, boolean: bool = False
) -> Any:
    batch = gather(program.signals, signals)
    if batch.tensors:
        from stlgym.stl import tensors

        return tensors.evaluate(program, batch, tau, lengths, times, boolean)
    ends = check_lengths(lengths, batch.shape, batch.steps)
    stacked = numba_engine.stack(batch.columns, batch.shape, batch.steps)
    values = numba_engine.predicate_values(program, stacked, batch.shape, ends)
    del stacked
    if boolean:
        numba_engine.to_verdicts(program, values)
    result = numba_engine.root(program, values, tau, ends, times)
    floats = {column.itemsize for column in batch.columns if column.ndim and column.dtype.kind == "f"}
    if floats and max(floats) <= 4:
        result = result.astype(np.float32)
    return result.reshape(batch.shape)[()] if times else result.reshape(*batch.shape, batch.steps)
