import math

import pytest
import reference
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stlgym import Spec


def leaves(device, names, *shape, dtype=torch.float64, seed=0):
    values = torch.randn(len(names), *shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))
    return {name: value.to(device).requires_grad_() for name, value in zip(names, values, strict=True)}


def gradients(result, signals):
    return torch.autograd.grad(result.sum(), list(signals.values()), materialize_grads=True)


def gradcheck(function, signals):
    def finite(*values):
        return function(dict(zip(signals, values, strict=True))).nan_to_num(posinf=0.0, neginf=0.0)

    return torch.autograd.gradcheck(finite, tuple(signals.values()), fast_mode=True, nondet_tol=1e-12)


@settings(max_examples=60)
@given(
    reference.formulas(equality=False, constants=False),
    st.sampled_from(["cut", "episode"]),
    st.sampled_from([None, 0.3, 0.3]),
    st.sampled_from([2, 9]),
)
def test_gradcheck(device, formula, ends, tau, traces):
    spec, lengths = Spec(reference.text(formula), ends=ends), [7, 4, 1, 7, 6, 2, 3, 5, 7][:traces]
    assert gradcheck(lambda signals: spec.trace(signals, tau, lengths), leaves(device, "xyz", traces, 7))


@pytest.mark.parametrize("op", ["U[2,30]", "U", "S[1,20]", "W[0,25]"])
def test_gradcheck_of_long_windows(device, op):
    spec = Spec(f"G[0,40] F[3,25] ((x > -1) {op} (y > 1))")
    assert gradcheck(lambda signals: spec.trace(signals, tau=0.5), leaves(device, "xy", 8, 60))


def test_gradcheck_of_arithmetic_with_broadcasting(device):
    spec = Spec("G (max(abs(x), y) * exp(-y) / sqrt(2 + y ^ 2) + min(x, log(3 + x * x)) - (1 + y * y) ^ x > k)")
    signals = leaves(device, "x", 4, 3, 30) | leaves(device, "y", 4, 1, 1, seed=1) | leaves(device, "k")
    assert gradcheck(lambda signals: spec.robustness(signals, tau=0.5), signals)


def test_second_derivatives(device):
    spec, x = Spec("G (x > 0 -> (y > 0) U[0,2] x * y < z)"), leaves(device, "x", 2, 5)["x"]

    def score(x):
        return spec.robustness({"x": x, "y": x.sin(), "z": 0.5}, tau=0.5, lengths=[5, 3])

    plain, kept = (torch.autograd.grad(score(x).sum(), x, create_graph=keep)[0] for keep in (False, True))
    torch.testing.assert_close(kept, plain)
    assert kept.requires_grad
    assert torch.autograd.gradgradcheck(score, x, fast_mode=True, nondet_tol=1e-12)


def test_gradcheck_of_geometry(device):
    spec = Spec("G (dist(p, c) > 0.1 and dist(p, b) > 0.1 and dist(p, w) > 0.1)")
    signals = leaves(device, ["p.x", "p.y", "c.x", "c.y", "c.r", "b.x", "b.y", "b.w", "b.h"], 3, 6)
    signals |= leaves(device, ["w.x1", "w.y1", "w.x2", "w.y2"], 3, 1, seed=1)
    assert gradcheck(lambda signals: spec.robustness(signals, tau=0.5), signals)


@pytest.mark.parametrize(
    "text", ["G[0,40] x > 0", "F x > 0", "O[0,30] x > 0", "(x > 0) U[2,30] (y > 0)", "x > 0 or y > 0"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("tau", [1e-3, None])
@pytest.mark.parametrize(("offset", "spread"), [(1e6, 0.0), (1e6, 1.0), (0.0, 1e6)])
def test_a_windows_gradients_sum_to_one(device, text, dtype, tau, offset, spread):
    signals = {name: offset + spread * value for name, value in leaves(device, "xy", 9, 50, dtype=dtype).items()}
    total = sum(grad.sum(-1) for grad in gradients(Spec(text).trace(signals, tau)[:, 35], signals))
    torch.testing.assert_close(total, torch.ones_like(total), rtol=0, atol=1e-5)


@pytest.mark.parametrize("text", ["G dist(p, q) > 1", "G sqrt(p.x ^ 2 + q.x ^ 2) > 1", "G abs(p.x) ^ 0.5 > 1"])
@pytest.mark.parametrize("tau", [1e-3, None])
def test_zero_distance_has_a_finite_gradient(device, text, tau):
    signals = {name: torch.zeros(2, 5, device=device, requires_grad=True) for name in ("p.x", "p.y", "q.x", "q.y")}
    assert all(grad.isfinite().all() for grad in gradients(Spec(text).robustness(signals, tau), signals))


@pytest.mark.parametrize(
    "text", ["G (x > 0 or F[3,4] y > 0)", "F (x > 0 and G[20,30] y > 0)", "G (x > 0 or (x > 0) U[4,9] (y > 0))"]
)
def test_empty_windows_inside_a_formula_lose_no_gradient(device, text):
    signals = leaves(device, "xy", 9, 6)
    total = sum(grad.sum(-1) for grad in gradients(Spec(text).robustness(signals, tau=1e-3), signals))
    torch.testing.assert_close(total, torch.ones_like(total))


@pytest.mark.parametrize("text", ["F[9,12] x > 0", "G x > 0", "(x > 0) U (y > 0)"])
def test_an_infinite_smooth_result_has_no_gradient(device, text):
    signals = leaves(device, "xy", 4)
    infinite = {name: value - math.inf for name, value in signals.items()}
    result = Spec(text).robustness(infinite, tau=0.1)
    assert result == -math.inf
    assert not any(grad.any() for grad in gradients(result, signals))


@pytest.mark.parametrize("tau", [None, 0.2])
@pytest.mark.parametrize("padding", [math.nan, math.inf, -1e30, 0.0])
def test_padding_changes_no_value_or_gradient(device, tau, padding):
    spec = Spec("G (log(x * x) > y / x -> (O y > 0) U[0,3] (sqrt(abs(y)) > 1))")
    signals, lengths = leaves(device, "xy", 10, 6), torch.tensor([3, 6] * 5, device=device)
    inside = torch.arange(6, device=device) < lengths[:, None]
    padded = {name: value.detach().where(inside, padding).requires_grad_() for name, value in signals.items()}
    short = {name: value[0, :3] for name, value in signals.items()}
    result, expected = spec.trace(padded, tau, lengths), spec.trace(short, tau)
    torch.testing.assert_close(result[0, :3], expected)
    for got, wanted in zip(gradients(result, padded), gradients(expected, signals), strict=True):
        torch.testing.assert_close(got[0], wanted[0])
        assert not got[~inside].any()


def test_results_and_gradients_outlive_later_calls():
    spec, first, second = Spec("G[0,9] x > 0"), leaves("cpu", "x", 100, 100), leaves("cpu", "x", 100, 100, seed=1)
    result, other = spec.trace(first, tau=0.1), spec.trace(second, tau=0.1)
    (gradient,) = gradients(result, first)
    gradients(other, second)
    again = spec.trace(first, tau=0.1)
    assert torch.equal(result, again)
    assert torch.equal(gradient, gradients(again, first)[0])
