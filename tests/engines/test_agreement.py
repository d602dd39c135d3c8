"""Every engine against the brute-force oracle."""

import math

import numpy as np
import pytest
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stlgym import Spec
from stlgym.jit import kernel
from stlgym.stl import numba_engine, offline
from stlgym.stl.numba_softmax import decay, log

ENDS = st.sampled_from(["cut", "episode"])
TAUS = st.sampled_from([None, None, 0.5, 0.02])


def ragged_batch(seed, traces, steps):
    """Signals [B, T] with NaN as padding, their lengths, and the first and last trace alone."""
    random = np.random.default_rng(seed)
    values, lengths = random.choice(reference.GRID, (3, traces, steps)), random.integers(1, steps + 1, traces)
    values[:, np.arange(steps) >= lengths[:, None]] = np.nan
    signals = dict(zip(reference.SIGNALS, values, strict=True))
    alone = {row: {name: signals[name][row, : lengths[row]].tolist() for name in signals} for row in (0, traces - 1)}
    return signals, lengths, alone


@settings(max_examples=200)
@given(reference.formulas(), reference.traces(), ENDS, TAUS)
def test_one_trace(formula, signals, ends, tau):
    spec, expected = Spec(reference.text(formula), ends=ends), reference.robustness_trace(formula, signals, ends, tau)
    np.testing.assert_allclose(spec.trace(signals, tau=tau), expected, rtol=0, atol=1e-12 if tau else 0)
    assert spec.robustness(signals, tau=tau) == pytest.approx(expected[0], abs=1e-12)
    assert spec.satisfied(signals) == reference.verdict_trace(formula, signals, ends)[0]


@settings(max_examples=150)
@given(reference.formulas(), ENDS, TAUS, st.sampled_from([2, 9, 257]), st.integers(1, 12), st.integers(0, 999))
def test_ragged_tensors(device, formula, ends, tau, traces, steps, seed):
    spec = Spec(reference.text(formula), ends=ends)
    arrays, lengths, alone = ragged_batch(seed, traces, steps)
    signals = {name: torch.tensor(values, device=device) for name, values in arrays.items()}
    trace, first = spec.trace(signals, tau, lengths).cpu(), spec.robustness(signals, tau, lengths).cpu()
    verdicts = spec.satisfied(signals, lengths)
    torch.testing.assert_close(first, trace[:, 0])
    for row, one in alone.items():
        expected = reference.robustness_trace(formula, one, ends, tau) + [0.0] * (steps - lengths[row])
        np.testing.assert_allclose(trace[row], expected, rtol=0, atol=1e-12 if tau else 0)
        assert verdicts[row] == reference.verdict_trace(formula, one, ends)[0]


@pytest.mark.parametrize("op", ["always", "once", "until", "unless", "since"])
@pytest.mark.parametrize("window", [(0, 22), (7, 30), (20, None), (3, 10**12), (70, 80)])
@pytest.mark.parametrize("tau", [None, 0.3])
def test_long_windows(device, op, window, tau):
    operands = [(">", "x", -2.0), (">", "y", 1.0)] if op in reference.BINARY else [(">", "x", 0.0)]
    formula, values = (op, *window, *operands), np.random.default_rng(0).normal(size=(2, 8, 64))
    expected = reference.robustness_trace(formula, dict(zip("xy", values[:, 0], strict=True)), tau=tau)
    for traces in (1, 8):
        signals = dict(zip("xy", torch.tensor(values[:, :traces], device=device), strict=True))
        np.testing.assert_allclose(Spec(reference.text(formula)).trace(signals, tau)[0].cpu(), expected, atol=1e-12)


@settings(max_examples=60)
@given(reference.formulas(), reference.traces())
def test_smooth_converges_to_exact(formula, signals):
    spec = Spec(reference.text(formula))
    for tau in (1e-1, 1e-3, 1e-6):  # each of a few nested soft maxima is at most tau log(members) off
        np.testing.assert_allclose(spec.trace(signals, tau=tau), spec.trace(signals), rtol=0, atol=20 * tau)


@settings(max_examples=60)
@given(reference.formulas(constants=False), st.sampled_from([np.float32, np.float64]), st.sampled_from([1, 70, 600]))
def test_from_predicates_gives_every_node(formula, dtype, traces):
    program = Spec(reference.text(formula)).program()
    signals, lengths, alone = ragged_batch(0, traces, 9)
    terms = offline.term_traces(program, signals)[[predicate.term for predicate in program.predicates]]
    values, outputs = np.nan_to_num(terms).transpose(2, 0, 1).astype(dtype), tuple(range(len(program.nodes)))
    result = offline.from_predicates(program, values, outputs, lengths)
    assert result.dtype == dtype
    for row, one in alone.items():
        np.testing.assert_array_equal(result[:, : lengths[row], row], offline.node_traces(program, one))
    first = offline.from_predicates(program, values, (program.root,), lengths, times=2)
    np.testing.assert_array_equal(first[0], result[program.root, :2])


@settings(max_examples=60)
@given(reference.formulas(), ENDS, st.integers(0, 999))
def test_a_long_trace_in_pieces_equals_the_whole(monkeypatch, formula, ends, seed):
    spec = Spec(reference.text(formula), ends=ends)
    signals, lengths, _ = ragged_batch(seed, 3, 150)
    monkeypatch.setattr(numba_engine, "PIECE", 1000)
    whole = spec.trace(signals, lengths=lengths)
    monkeypatch.setattr(numba_engine, "PIECE", 16)
    np.testing.assert_array_equal(spec.trace(signals, lengths=lengths), whole)


def test_arithmetic(device):
    spec = Spec("max(abs(x), y) * exp(-y) / sqrt(y) + min(x, log(y)) - y ^ x > x ^ 2")
    x, y = np.random.default_rng(0).uniform([[-2], [0.1]], 2, (2, 700))
    expected = np.maximum(abs(x), y) * np.exp(-y) / np.sqrt(y) + np.minimum(x, np.log(y)) - y**x - x**2
    got = spec.trace({"x": torch.tensor(x, device=device), "y": torch.tensor(y, device=device)})
    np.testing.assert_allclose(got.cpu(), expected, atol=1e-12)


def test_the_vectorised_exp_and_log_are_accurate():
    @kernel
    def both(x, y):
        return decay(x), log(y)

    for x in np.concatenate([np.linspace(0, 2, 500), np.linspace(2, 699, 500)]):
        assert both(x, 1e-3 + x * x) == pytest.approx((math.exp(-x), math.log(1e-3 + x * x)), rel=1e-15, abs=0)
    assert both(0.0, 1.0) == (1.0, 0.0)
    assert both(math.nan, 1.0)[0] == both(math.inf, 1.0)[0] == 0.0
