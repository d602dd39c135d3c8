"""What the torch engine promises beyond its values: it traces, never waits for the device, and stays small."""

import math

import pytest
import torch
from compiling import needs_new_dynamo
from torch.utils._python_dispatch import TorchDispatchMode

from stlgym import Spec
from stlgym.stl import tensors

TEXT = "G[0,12] (dist(p, q) > 0.5 -> (O[1,3] p.x > 0) U[1,4] F (q.y / p.y < 1))"
NAMES = ("p.x", "p.y", "q.x", "q.y")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def states(device="cpu"):
    return torch.randn(4, 3, 20, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()


def scorer(tau, lengths=None):
    spec = Spec(TEXT)
    spec.program(NAMES)
    return lambda values: spec.robustness({name: values[i] for i, name in enumerate(NAMES)}, tau, lengths)


def with_gradient(score, values):
    result = score(values)
    return result, torch.autograd.grad(result.sum(), values)[0]


@needs_new_dynamo
@pytest.mark.parametrize(("tau", "lengths"), [(None, [20, 9, 15]), (0.1, torch.tensor([20, 9, 15]))])
def test_it_compiles_to_one_graph(tau, lengths):
    torch.compiler.reset()
    compiled = torch.compile(scorer(tau, lengths), fullgraph=True, backend="aot_eager" if tau else "eager")
    torch.testing.assert_close(with_gradient(compiled, states()), with_gradient(scorer(tau, lengths), states()))


@needs_new_dynamo
def test_the_first_call_compiles_with_its_groups_not_yet_bound():
    torch.compiler.reset()
    spec = Spec("G dist(p, group(g, box(0, 0, 2, 1), wall(0, 1, 2, 3))) > 1")
    values = torch.rand(7, 5, generator=torch.Generator().manual_seed(0))
    signals = dict(zip(["p.x", "p.y", "g.0.x", "g.0.y", "g.1.x", "g.1.y", "g.1.r"], values, strict=True))
    compiled = torch.compile(lambda signals: spec.robustness(signals), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(signals), spec.robustness(signals))


def test_torch_func_transforms_it():
    gradient = torch.vmap(torch.func.grad(scorer(0.1)), in_dims=1, out_dims=1)(states())
    torch.testing.assert_close(gradient, with_gradient(scorer(0.1), states())[1])


@pytest.mark.parametrize("tau", [None, 0.1])
def test_it_reads_no_value_on_the_host(tau):
    """A meta tensor has no values, so any operation that would wait for a GPU fails on it."""
    result, gradient = with_gradient(scorer(tau, torch.empty(3, dtype=torch.int64, device="meta")), states("meta"))
    assert (result.shape, gradient.shape) == ((3,), (4, 3, 20))


class Sizes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.seen.append(result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize(
    ("text", "tau"), [("G (x > 0 -> F[0,50000] x < 0)", None), ("G F[0,50000] x < 0", 0.1), ("(x > 0) U (x > 1)", None)]
)
def test_no_quadratic_tensor_and_no_loop_over_time(text, tau):
    with Sizes() as sizes:
        Spec(text).trace({"x": torch.empty(10**6, device="meta")}, tau)
    assert max(sizes.seen) <= 3 * 10**6
    assert len(sizes.seen) < 1000


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("text", ["x > 0 or y > 0", "sqrt(y) ^ 0 > 0", "x > 0 or F[9,9] y > 0"])
def test_nan_and_bad_lengths_give_nan_and_never_satisfy(monkeypatch, where, text):
    monkeypatch.setattr(tensors, "uses_numba", lambda device: False)
    y = torch.tensor([[1, 1, math.nan], [1, 1, math.nan], [1, 1, 1], [1, 1, 1]], device=where)
    spec, signals, lengths = Spec(text), {"x": y.nan_to_num(1.0), "y": y}, torch.tensor([3, 2, 0, 4], device=where)
    for tau in (None, 0.1):
        assert spec.robustness(signals, tau, lengths).isnan().tolist() == [True, False, True, True]
    assert spec.satisfied(signals, lengths).tolist() == [False, True, False, False]


@needs_gpu
@pytest.mark.parametrize("tau", [None, 0.1])
@pytest.mark.parametrize("on_device", [False, True])
def test_cuda_never_synchronises(tau, on_device):
    lengths = [20, 9, 15]
    score, values = scorer(tau, torch.tensor(lengths, device="cuda") if on_device else lengths), states("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = with_gradient(score, values)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(
        got, with_gradient(scorer(tau, lengths), states()), check_device=False, atol=1e-4, rtol=1e-4
    )


@needs_gpu
def test_cuda_graph_capture():
    score, values, graph = scorer(0.1), states("cuda").detach(), torch.cuda.CUDAGraph()
    score(values)
    with torch.cuda.graph(graph):
        result = score(values)
    values.neg_()
    graph.replay()
    torch.testing.assert_close(result, score(values))
