import math

import numpy as np
import pytest
import torch
from compiling import needs_new_dynamo

from stlgym import Spec
from stlgym.agents.mover_config import MoverConfig
from stlgym.agents.mover_network import MoverNetwork
from stlgym.errors import InputError
from stlgym.nn import GRUMixture, STLGate, gate_update

DT, TRACKS = 0.1, 6
RULES = Spec("always not inside(self, rock)", dt=DT)
ROCK = {"rock.x": 2.8, "rock.y": 0.2, "rock.r": 1.0}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def make(rules=RULES, **options):
    torch.manual_seed(0)
    return GRUMixture(STLGate(rules, beta=5.0), DT, hidden=8, **options)


def rock(rows=TRACKS, device="cpu"):
    return {name: torch.full((rows,), value, device=device) for name, value in ROCK.items()}


def arcs(steps=8, turn_rate=0.0):
    """Sightings [T,B,2] and seen [T,B], at 1.5 m/s from the origin. Track 0 sets off along x, toward the rock."""
    rng = torch.Generator().manual_seed(0)
    heading = torch.arange(TRACKS) + turn_rate * DT * torch.arange(steps)[:, None]
    truth = torch.stack([heading.cos(), heading.sin()], -1).cumsum(0) * 1.5 * DT
    return truth + 0.01 * torch.randn(truth.shape, generator=rng), torch.rand(steps, TRACKS, generator=rng) > 0.2


def follow(model, positions, seen):
    state, steps = model.begin(positions[0]), []
    for position, present in zip(positions[1:], seen[1:], strict=True):
        steps.append(model(state, position, present, rock(device=position.device)))
        state = steps[-1].state
    return steps


def test_a_step_is_the_equations_with_torchs_own_gru_cells():
    model, (positions, seen) = make(), arcs()
    torch.nn.init.normal_(model.logits.weight)
    state = follow(model, positions[:-1], seen[:-1])[-1].state
    inputs, proposals = torch.cat([state.motion[:, 2:].norm(dim=-1, keepdim=True) - 2, 3 * state.cues], -1), []
    for i in range(4):
        cell = torch.nn.GRUCell(5, 8)
        for suffix, layer in (("ih", model.from_input), ("hh", model.from_hidden)):
            getattr(cell, f"weight_{suffix}").data = layer.weight[i].T
            getattr(cell, f"bias_{suffix}").data = layer.bias[i, 0]
        proposals.append(cell(inputs, state.hidden))
    # Until they are trained, the experts hold these manoeuvres and share one round Gaussian.
    acceleration, turn_rate = torch.tensor([[0.0, 1, 0, 0], [0, 0, 2, -2]])[..., None]
    place, velocity = torch.view_as_complex(state.motion.view(-1, 2, 2)).T[..., None, None]
    times = DT * torch.arange(1, 9)
    paths = place + DT * torch.polar(
        velocity.abs() + acceleration * times, velocity.angle() + turn_rate * times
    ).cumsum(-1)
    robustness = RULES.robustness(ROCK | {"self.x": paths.real, "self.y": paths.imag}, tau=0.05)
    deviation = (0.05 * state.elapsed * (1 + 4 / state.sightings**4))[:, None]
    gap = (paths[..., 0] - torch.view_as_complex(positions[-1])[:, None]).abs()
    log_likelihood = -0.5 * (gap / deviation) ** 2 * seen[-1, :, None]
    logits, capped = model.logits(state.hidden).view(-1, 4, 4), model.gate.capped(robustness[..., None])[..., 0]
    belief = gate_update(state.belief, logits, capped, log_likelihood, 5.0)
    after = model(state, positions[-1], seen[-1], rock()).state
    assert robustness[0].min() < 0.3 < robustness[0].max()
    torch.testing.assert_close(after.belief, belief, atol=1e-4, rtol=0)
    torch.testing.assert_close(after.hidden, (belief.T[..., None] * torch.stack(proposals)).sum(0), atol=1e-4, rtol=0)


def test_loss_is_the_task_loss_plus_lambda_softplus():
    model = make()
    steps = follow(model, *arcs())
    task = -torch.stack([step.log_evidence for step in steps]).mean()
    penalty = torch.stack([step.robustness for step in steps]).neg().exp().log1p().mean()
    torch.testing.assert_close(model.loss(steps, 0.7), task + 0.7 * penalty)
    blind = follow(make(None), *arcs())
    assert model.loss(blind, 0.7) == model.loss(blind, 0.0)


@pytest.mark.parametrize("through", [False, True])
def test_robustness_trains_the_experts_only_if_asked(through):
    model = make(through_robustness=through)
    state = follow(model, *arcs())[-1].state
    state = type(state)(*(part.detach() for part in state))
    model(state, torch.zeros(TRACKS, 2), torch.zeros(TRACKS, dtype=torch.bool), rock()).robustness.sum().backward()
    assert model.gate.raw_beta.grad > 0
    assert (model.manoeuvre.bias.grad is not None) == through


def test_missing_sightings_are_ignored_whatever_they_hold():
    model, (positions, seen) = make(), arcs()
    seen[0] = True
    expected, steps = follow(model, positions, seen), follow(model, positions.where(seen[..., None], math.nan), seen)
    assert torch.equal(steps[-1].state.motion, expected[-1].state.motion)
    model.loss(steps, 1.0).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None)


@pytest.mark.parametrize("text", ["true", "false", "always self.speed < 1"])
def test_standing_tracks_and_any_rules_stay_finite(text):
    model = make(Spec(text, dt=DT), through_robustness=True)
    steps = follow(model, torch.zeros(4, TRACKS, 2), torch.ones(4, TRACKS, dtype=torch.bool))
    (model.loss(steps, 1.0) + model.imagine(steps[-1].state, {}, 2).positions.sum()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None)


@torch.no_grad()
def test_rules_keep_sampled_futures_out_of_the_rock():
    shares = []
    for model in (make(None), make()):
        state = follow(model, *arcs(6))[-1].state
        state = type(state)(*(part[:1].repeat_interleave(200, 0) for part in state))
        paths = model.imagine(state, rock(200), 16, (torch.rand(16, 200), torch.randn(16, 200, 2))).positions
        shares.append(((paths - torch.tensor([2.8, 0.2])).norm(dim=-1).amin(0) < 1).float().mean())
    assert shares[1] < 0.7 * shares[0]


@pytest.mark.parametrize("experts", [1, 4, 5])
def test_it_learns_a_turn(experts):
    model, (positions, seen) = make(None, experts=experts), arcs(10, turn_rate=3.0)
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.05), []
    for _ in range(15):
        optimiser.zero_grad()
        losses.append(model.loss(follow(model, positions, seen), 0.0))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GRUMixture(RULES, DT), r"write STLGate\(spec\)"),
        (lambda: GRUMixture(STLGate(None), 0.0), "dt"),
        (lambda: follow(make(RULES.replace(dt=1.0)), *arcs()), r"write Spec\(..., dt=0.1\)"),
        (lambda: make().begin(torch.zeros(3, 2).double()), "convert it"),
        (lambda: make().imagine(make().begin(torch.zeros(1, 2)), ROCK, 1), "'rock.x' must be a tensor"),
        (lambda: make().imagine(make().begin(torch.zeros(1, 2)), rock(1), 2, (torch.rand(1, 1),) * 2), "draws"),
        (lambda: make(experts=0), "experts must be a whole number"),
        (lambda: make().begin(torch.zeros(3)), r"\[tracks, 2\]"),
        (lambda: follow(make(), arcs()[0], arcs()[1].float()), "seen a bool"),
        (lambda: make().imagine(make().begin(torch.zeros(1, 2)), rock(1), 0), "1 or more"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def recurrent_rollout(device):
    model, (positions, seen) = make(look_ahead=2).to(device), arcs()
    state, static = follow(model, positions.to(device), seen.to(device))[-1].state, rock(device=device)
    draws = torch.rand(2, TRACKS).to(device), torch.randn(2, TRACKS, 2).to(device)
    return lambda: model.imagine(state, static, 2, draws).positions


def manoeuvre_rollout(device):
    torch.manual_seed(0)
    network = MoverNetwork(DT, MoverConfig()).to(device)
    network.set_rules(RULES)
    tracks, draws = network.begin(arcs()[0][-1].T.to(device)), network.draw(np.zeros(1, np.uint64), TRACKS, 8, 3)
    scene = network.scene({name: np.array([value]) for name, value in ROCK.items()})
    return lambda: network.imagine(tracks, scene, draws).paths


both_forms = pytest.mark.parametrize("build", [recurrent_rollout, manoeuvre_rollout])


@needs_new_dynamo
@both_forms
@torch.no_grad()
def test_gated_rollout_traces_with_no_graph_break(build):
    rollout = build("cpu")
    expected = rollout()  # this also binds the spec to the signals' names
    torch.testing.assert_close(torch.compile(rollout, backend="eager", fullgraph=True)(), expected, atol=1e-4, rtol=0)


def test_recurrent_rollout_never_reads_a_value_back():
    """Tensors on the meta device have no values, so a read, or a tensor left on the host, is an error."""
    assert recurrent_rollout("meta")().shape == (2, TRACKS, 2)


@needs_cuda
@both_forms
@torch.no_grad()
def test_cuda_graph_and_compiled_rollout_match_the_cpu(build):
    expected, rollout, graph = build("cpu")(), build("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        rollout()  # libraries set up their workspaces on the first call, which a graph cannot hold
        torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        replayed = rollout()
    graph.replay()
    for result in (replayed, torch.compile(rollout, fullgraph=True, mode="reduce-overhead")()):
        torch.testing.assert_close(result.cpu(), expected, atol=1e-3, rtol=0)
