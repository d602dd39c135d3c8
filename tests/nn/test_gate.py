import itertools
import math

import numpy as np
import pytest
import torch

from stlgym.errors import InputError
from stlgym.nn.gate import STLGate, blend, gate_update, log_transition, rule_loss
from stlgym.stl.spec import Spec

INF = math.inf
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def draw(batch=6, experts=4, seed=0):
    """belief, logits, robustness, log_likelihood"""
    rng = np.random.default_rng(seed)
    shapes = [(batch, experts, experts), (batch, experts), (batch, experts)]
    return [torch.tensor(a) for a in (rng.dirichlet(np.ones(experts), batch), *(rng.normal(size=s) for s in shapes))]


def ramps(*slopes):
    """One rollout of x for each expert, from 0 to its slope.  [1,M,5]"""
    return {"x": torch.tensor(slopes)[None, :, None] * torch.linspace(0, 1, 5)}


@pytest.mark.parametrize("experts", [1, 2, 7])
def test_update_follows_the_equations(experts):
    belief, logits, rho, log_likelihood = draw(experts=experts)
    transitions = (logits + 1.7 * rho[:, None, :]).softmax(-1)
    expected = log_likelihood.exp() * torch.einsum("bj,bji->bi", belief, transitions)
    expected /= expected.sum(-1, keepdim=True)
    torch.testing.assert_close(gate_update(belief, logits, rho, log_likelihood, 1.7), expected)


@pytest.mark.parametrize("beta", [0.0, 0.3, 2.8, 40.0])
def test_slope_of_the_log_odds_is_beta(beta):
    _, logits, rho, _ = draw()
    transitions = log_transition(logits, rho.requires_grad_(), beta)
    (slope,) = torch.autograd.grad((transitions[:, 3, 0] - transitions[:, 3, 2]).sum(), rho)
    torch.testing.assert_close(slope, torch.tensor([beta, 0, -beta, 0]).double().expand(6, 4))


@pytest.mark.parametrize(("beta", "logit_gap"), [(0.5, 1.0), (2.8, 3.0), (50.0, 4.0)])
def test_switch_falls_where_the_bias_cancels_the_logit_gap(beta, logit_gap):
    gaps = logit_gap / beta * torch.tensor([0.99, 1.0, 1.01])
    rho = torch.stack([torch.zeros(3), gaps], -1)
    logits = torch.eye(2).expand(3, 2, 2) * logit_gap
    before, at, after = gate_update(torch.tensor([[1.0, 0.0]] * 3), logits, rho, None, beta)[:, 1]
    assert before < 0.5 < after
    assert at == pytest.approx(0.5, abs=1e-6)


@pytest.mark.parametrize("rho", [[0, 0, 0, 0], [5, -3, 1e30, 2], [INF, -INF, 0, INF]])
def test_beta_zero_is_the_imm_mode_update(rho):
    belief, logits, _, log_likelihood = draw(batch=1)
    markov = logits[0].softmax(-1).numpy()
    expected = (belief[0].numpy() @ markov) * log_likelihood[0].exp().numpy()
    result = gate_update(belief, logits, torch.tensor([rho]).double(), log_likelihood, 0.0)
    np.testing.assert_allclose(result[0], expected / expected.sum(), rtol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("beta", [0.0, 1.0, 1e6, 1e30])
def test_extreme_inputs_give_finite_values_and_gradients(dtype, beta):
    beliefs = [[1, 0, 0], [0.5, 0.5, 1e-40]]
    rows = [[0, 1, 2], [0, -INF, -INF], [-INF] * 3]
    rhos = [[INF, INF, INF], [-INF, -INF, -INF], [INF, -INF, 0], [1e30, -1e30, 1]]
    likelihoods = [[-1e30, -2e30, 0], [-INF, -INF, -INF], [-INF, 0, -1e4], [0, 0, 0]]
    cases = [(b, [a] * 3, r, p) for b, a, r, p in itertools.product(beliefs, rows, rhos, likelihoods)]
    inputs = [torch.tensor(x, dtype=dtype, requires_grad=True) for x in (*zip(*cases, strict=True), beta)]
    result = gate_update(*inputs)
    torch.testing.assert_close(result.sum(-1), torch.ones(len(cases), dtype=dtype))
    for gradient in torch.autograd.grad((result * torch.arange(3)).sum(), inputs):
        assert gradient.isfinite().all()


def test_large_shared_offsets_change_nothing():
    belief, logits, _, _ = (x.float() for x in draw())
    zeros = torch.zeros(6, 4)
    expected = gate_update(belief, logits, zeros, None, 3.0)
    torch.testing.assert_close(gate_update(belief, logits, zeros + INF, zeros - 1e20, 3.0), expected)


def test_gradients_match_finite_differences():
    inputs = [x.requires_grad_() for x in (*draw(batch=2), torch.tensor(1.3).double())]
    assert torch.autograd.gradcheck(gate_update, inputs)


def test_update_traces_as_one_graph():
    compiled = torch.compile(gate_update, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*draw(), 2.0), gate_update(*draw(), 2.0))


def test_blend_and_rule_loss():
    assert blend(torch.tensor([[0.25, 0.75]]), torch.tensor([[[4.0, 0.0], [0.0, 4.0]]])).tolist() == [[1.0, 3.0]]
    assert rule_loss(torch.tensor([0.0, INF])) == pytest.approx(math.log(2) / 2)
    assert rule_loss(torch.tensor([-INF])).isfinite()


def test_uncapped_gate_is_gate_update_on_the_robustness():
    belief, logits, _, log_likelihood = (x.float() for x in draw(batch=1, experts=3))
    gate = STLGate(Spec("always x < 1"), beta=1.5, cap=None, tau=None)
    step = gate(belief, logits, ramps(0.2, 0.9, 3.0), log_likelihood)
    rho = torch.tensor([[0.8, 0.1, -2.0]])
    torch.testing.assert_close(step.robustness[..., 0], rho)
    torch.testing.assert_close(step.belief, gate_update(belief, logits, rho, log_likelihood, 1.5))


def test_cap_leaves_a_bias_only_near_the_boundary():
    belief, logits = torch.full((1, 3), 1 / 3), torch.zeros(1, 3, 3)
    far, farther, breaking = STLGate(Spec("always x < 10"))(belief, logits, ramps(6.0, 1.0, 12.0)).belief[0].tolist()
    assert far == pytest.approx(farther)
    assert breaking < far / 100


def test_biases_of_several_specs_add_up():
    gate = STLGate([Spec("always x < 1"), Spec("eventually x > 0.5")], beta=2.0, cap=None, tau=None)
    step = gate(torch.full((1, 2), 0.5), torch.zeros(1, 2, 2), ramps(0.3, 2.0))
    torch.testing.assert_close(step.robustness, torch.tensor([[[0.7, -0.2], [-1.0, 1.5]]]))
    torch.testing.assert_close(step.belief, (2 * step.robustness.sum(-1)).softmax(-1))


def test_no_spec_and_beta_zero_are_both_the_softmax_gate():
    belief, logits, _, _ = (x.float() for x in draw(batch=1, experts=2))
    expected = belief @ logits[0].softmax(-1)
    for gate in (STLGate(None), STLGate(Spec("always x < 1"), beta=0, learn_beta=False)):
        torch.testing.assert_close(gate(belief, logits, ramps(0.0, 9.0)).belief, expected)


def test_missing_observations_are_ignored_whatever_they_hold():
    belief, logits, _, log_likelihood = draw(batch=2)
    log_likelihood[1] = math.nan
    gate = STLGate(None)
    step = gate(belief, logits.requires_grad_(), {}, log_likelihood, torch.tensor([True, False]))
    imagined = gate(belief, logits, {})
    torch.testing.assert_close(step.belief[1], imagined.belief[1])
    assert not torch.allclose(step.belief[0], imagined.belief[0])
    assert torch.autograd.grad(step.belief[:, 0].sum(), logits)[0].isfinite().all()


@pytest.mark.parametrize("cap", [0.5, None])
def test_infinite_robustness_of_a_spec_gives_finite_gradients(cap):
    gate = STLGate([Spec("always[9,9] x < 1"), Spec("eventually[9,9] x < 1"), Spec("always x < 1")], cap=cap)
    rollouts = {"x": ramps(0.5, 2.0)["x"].requires_grad_()}
    step = gate(torch.full((1, 2), 0.5), torch.zeros(1, 2, 2), rollouts)
    assert step.robustness[0, 0, :2].tolist() == [INF, -INF]
    assert step.belief[0, 0] > 0.8
    for gradient in torch.autograd.grad(step.belief[0, 0], [rollouts["x"], *gate.parameters()]):
        assert gradient.isfinite().all()
        assert gradient.any()


@pytest.mark.parametrize(("obeyed", "low", "high"), [(True, 3.0, INF), (False, 0.0, 0.2)])
def test_beta_learns_whether_the_rule_is_obeyed(obeyed, low, high):
    gate = STLGate(Spec("always x < 1"), beta=1.0, learn_cap=False)
    optimiser = torch.optim.Adam(gate.parameters(), lr=0.3)
    for _ in range(40):
        belief = gate(torch.full((1, 2), 0.5), torch.zeros(1, 2, 2), ramps(0.0, 1.5)).belief[0]
        optimiser.zero_grad()
        (-belief[0].log() if obeyed else -belief.log().mean()).backward()
        optimiser.step()
    assert low < gate.beta.item() < high
    assert gate.cap.item() == 0.5


def test_specs_change_and_the_weights_stay():
    gate = STLGate(Spec("always x < 1"), beta=5.0)
    arguments = torch.full((1, 2), 0.5), torch.zeros(1, 2, 2), ramps(-2.0, 2.0)
    assert gate(*arguments).belief[0, 0] > 0.99
    gate.set_specs(Spec("always x > -1"))
    assert gate(*arguments).belief[0, 1] > 0.99


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: STLGate("always x < 1"), "stlgym.Spec"),
        (lambda: STLGate(None, beta=-1), "beta must be"),
        (lambda: STLGate(None, beta=0), "learn_beta=False"),
        (lambda: STLGate(None, cap=INF), "None for no cap"),
        (lambda: STLGate(None, tau=0), "tau must be"),
        (lambda: STLGate(None).set_specs([Spec("x > 0")] * 2), "weights for 1 spec"),
        (lambda: STLGate(Spec("x > 0"))(*draw()[:2], ramps(1.0, 2.0)), "4 experts, steps"),
        (lambda: gate_update(*draw(), -0.1), "beta must be"),
        (lambda: gate_update(draw()[0], *draw(experts=3)[1:], 1.0), "logits must be"),
        (lambda: gate_update(*draw()[:3], torch.zeros(6), 1.0), "log_likelihood must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


@needs_cuda
def test_cuda_matches_cpu():
    belief, logits, _, log_likelihood = (x.float() for x in draw(batch=1, experts=3))
    gate, x = STLGate(Spec("always x < 1")), ramps(0.2, 0.9, 3.0)["x"]
    expected = gate(belief, logits, {"x": x}, log_likelihood).belief
    result = gate.cuda()(belief.cuda(), logits.cuda(), {"x": x.cuda()}, log_likelihood.cuda()).belief
    torch.testing.assert_close(result.cpu(), expected)


def test_inputs_that_would_give_a_wrong_result_are_refused():
    belief, logits, scores = torch.full((3, 2), 0.5), torch.zeros(3, 2, 2), torch.zeros(3, 2)
    with pytest.raises(InputError, match=r"seen must be a bool \[3\]"):
        STLGate(None)(belief, logits, {}, scores, torch.ones(3, 1, dtype=torch.bool))
    with pytest.raises(InputError, match="finite"):
        gate_update(belief, logits, scores, None, math.inf)
    with pytest.raises(InputError, match="torch tensors"):
        STLGate(Spec("always x > 0"))(belief, logits, {"x": torch.ones(3, 2, 4).numpy()})


def test_rule_loss_of_a_gate_with_no_spec_is_zero():
    assert rule_loss(STLGate(None)(torch.full((3, 2), 0.5), torch.zeros(3, 2, 2), {}).robustness) == 0


@pytest.mark.parametrize("specs", [None, Spec("always x < 1"), [Spec("always x < 1"), Spec("eventually x > 0")]])
def test_log_weights_are_the_belief_of_a_gate_with_no_memory(specs):
    gate, (belief, _, logits, _) = STLGate(specs), draw()
    rollouts = {"x": torch.tensor(np.random.default_rng(0).normal(size=(6, 4, 5)))}
    step = gate(belief, logits[:, None].expand(-1, 4, -1), rollouts)
    torch.testing.assert_close(gate.log_weights(logits, rollouts).exp(), step.belief)
    with pytest.raises(InputError, match=r"call gate\.log_weights"):
        gate(belief, logits, rollouts)
