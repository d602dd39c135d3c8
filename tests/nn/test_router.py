import copy
import math

import pytest
import torch

from stlgym.errors import InputError
from stlgym.nn.router import PrototypeRouter, attachment_bound, horizon_gamma, moving_average


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def stream_losses(router, points):
    return torch.cat([router(point).loss for point in points])


def test_horizon_gamma_follows_its_formula_and_is_clipped():
    gammas = horizon_gamma(torch.tensor([0.0, 1, 4, 100, 1e12, math.inf]))
    torch.testing.assert_close(gammas, torch.tensor([0.5, 0.5, 0.625, 0.905, 0.9999, 0.9999]))
    assert horizon_gamma(torch.tensor(100)) == pytest.approx(0.905)


@pytest.mark.parametrize("ball", ["clip", "normalise"])
@pytest.mark.parametrize("top_k", [1, 2])
def test_prototypes_stay_in_the_unit_ball(ball, top_k):
    router = PrototypeRouter(6, 4, 3, top_k=top_k, ball=ball)
    for batch in 1000 * normal(30, 16, 6):
        router(batch)
        assert router.prototypes.norm(dim=-1).max() <= 1 + 1e-6


def test_a_founded_prototype_is_in_the_ball_and_an_empty_slot_counts_for_nothing():
    router = PrototypeRouter(2, 3, top_k=2, start_empty=True)
    router.found(1, torch.tensor([3.0, 4.0]))
    assert router.prototypes[1].tolist() == pytest.approx([0.6, 0.8])
    route = router(torch.tensor([0.6, 0.3]))
    assert (route.experts[0], route.weights.tolist()) == (1, [1, 0])
    assert route.loss.tolist() == pytest.approx([0.25, 0])
    assert router.counts.tolist() == [0, 2, 0]


@pytest.mark.parametrize("top_k", [1, 2])
def test_scores_and_weights_follow_their_formulas(top_k):
    router = PrototypeRouter(5, 4, 3, top_k=top_k, temperature=0.3)
    router(normal(40, 5))
    h = normal(9, 5, seed=1)
    scores = -torch.cdist(router.embed(h), router.prototypes).square() / 0.3
    route, shares = router(h), scores.softmax(-1).topk(top_k).values
    torch.testing.assert_close(route.scores, scores)
    torch.testing.assert_close(route.weights, shares if top_k == 1 else shares / shares.sum(-1, keepdim=True))
    torch.testing.assert_close(route.loss, -0.3 * scores.topk(top_k).values)


def test_clipping_keeps_scale_and_normalising_does_not():
    h = torch.tensor([[0.3, 0.0], [0.0, 5.0]])
    assert PrototypeRouter(2, 2).embed(h).norm(dim=-1).tolist() == pytest.approx([0.3, 1])
    assert PrototypeRouter(2, 2, ball="normalise").embed(h).norm(dim=-1).tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize("top_k", [1, 2])
def test_only_the_nearest_prototypes_are_selected_and_move(top_k):
    router = PrototypeRouter(3, 5, top_k=top_k)
    router(normal(20, 3))
    for point in normal(20, 3, seed=1):
        before = router.prototypes.clone()
        nearest = (before - router.embed(point)).norm(dim=-1).argsort()[:top_k].tolist()
        assert router(point).experts.tolist() == nearest
        assert (router.prototypes != before).any(-1).nonzero().flatten().tolist() == sorted(nearest)


@pytest.mark.parametrize("gamma", [None, 0.0, 0.9, 1.0])
@pytest.mark.parametrize("top_k", [1, 2])
def test_the_batch_update_equals_the_sequential_one(gamma, top_k):
    router = PrototypeRouter(4, 5, top_k=top_k, gamma=gamma).double()
    router(normal(9, 4))
    prototypes, usage, counts = router.prototypes.clone(), router.usage.clone(), router.counts.clone()
    gammas, batch = router.gammas(), normal(3, 20, 4, seed=1)
    experts = router(batch).experts
    for p, selected in zip(router.embed(batch).reshape(-1, 4), experts.reshape(-1, top_k), strict=True):
        usage *= 0.99
        for e in selected:
            prototypes[e] = gammas[e] * prototypes[e] + (1 - gammas[e]) * p
            usage[e] += 0.01
            counts[e] += 1
    torch.testing.assert_close((router.prototypes, router.usage, router.counts), (prototypes, usage, counts))
    torch.testing.assert_close(router.gammas(), horizon_gamma(69 / (usage + 1e-6)) if gamma is None else gammas)


@pytest.mark.parametrize(("gamma", "alpha"), [(0.0, 2), (0.5, 1), (0.9, 2), (0.9, 3)])
def test_alternating_opposite_points_reach_the_bound(gamma, alpha):
    router = PrototypeRouter(2, 1, gamma=gamma, alpha=alpha, history=50)
    stream_losses(router, torch.tensor([[0.6, 0.8], [-0.6, -0.8]]).repeat(100, 1))
    statistics = router.statistics()
    assert statistics.bound == pytest.approx((2 / (1 + gamma)) ** alpha)
    assert statistics.mean_loss == pytest.approx(statistics.bound, rel=1e-4)


def test_with_horizon_tuning_alternating_points_follow_the_bound_down_towards_1():
    router, bounds = PrototypeRouter(1, 1, history=20), []
    for _ in range(3):
        stream_losses(router, torch.tensor([[1.0], [-1.0]]).repeat(100, 1))
        statistics = router.statistics()
        assert statistics.mean_loss == pytest.approx(statistics.bound, rel=0.005)
        bounds.append(statistics.bound)
    assert 1.1 > bounds[0] > bounds[1] > bounds[2] > 1


@pytest.mark.parametrize("gamma", [0.2, 0.6, 0.9])
@pytest.mark.parametrize(("features", "experts", "alpha"), [(1, 1, 3), (2, 1, 2), (8, 1, 0.5), (8, 3, 2)])
def test_random_sequences_stay_under_the_bound(gamma, features, experts, alpha):
    router = PrototypeRouter(features, experts, gamma=gamma, alpha=alpha, ball="normalise", start_empty=True)
    for slot in range(experts):  # from the origin, so that the long-run bound needs no allowance for the start
        router.found(slot, torch.zeros(features))
    assert stream_losses(router, normal(300, features)).mean() < attachment_bound(torch.tensor(gamma), alpha)


@pytest.mark.parametrize("n", [25, 100, 400])
def test_the_best_fixed_gamma_on_independent_draws_is_near_the_horizon_gamma(n):
    gammas = 1 - torch.logspace(-2.3, -0.2, 60)
    points = normal(n, 4000)  # as many independent streams of numbers as columns
    prototypes, losses = points[0].repeat(60, 1), torch.zeros(60)
    for point in points[1:]:
        losses += (point - prototypes).square().mean(-1)
        prototypes = moving_average(prototypes, point[None], torch.ones(1, 60, dtype=torch.bool), gammas)
    assert 1 - gammas[losses.argmin()].item() == pytest.approx(1 - horizon_gamma(torch.tensor(n)).item(), rel=0.15)


def test_eval_mode_changes_nothing_and_the_state_dict_holds_everything():
    router = PrototypeRouter(5, 4, 3, top_k=2, learn_temperature=True)
    router(normal(40, 5))
    saved = copy.deepcopy(router.state_dict())
    router.eval()(normal(40, 5, seed=1))
    torch.testing.assert_close(router.state_dict(), saved, rtol=0, atol=0)
    twin = PrototypeRouter(5, 4, 3, top_k=2, learn_temperature=True)
    twin.load_state_dict(saved)
    torch.testing.assert_close(twin(normal(9, 5, seed=2)), router.train()(normal(9, 5, seed=2)))
    torch.testing.assert_close(twin.state_dict(), router.state_dict())


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("learned", [False, True])
def test_gradients_reach_the_projection_and_a_learned_temperature(top_k, learned):
    router = PrototypeRouter(5, 4, 3, top_k=top_k, learn_temperature=learned, alpha=0.5)
    routes = [router(normal(30, 5, seed=seed)) for seed in range(2)]  # the second moves prototypes before backward
    sum(route.weights[:, 0].sum() + route.loss.sum() for route in routes).backward()
    assert 0 < router.projection.weight.grad.abs().sum() < math.inf
    assert router.log_temperature.grad != 0 if learned else router.log_temperature.grad is None


def test_clusters_get_an_expert_each_and_the_statistics_say_so():
    centres = 0.8 * torch.eye(4)
    router = PrototypeRouter(4, 4)
    assert math.isnan(router.statistics().mean_loss)
    router(centres.repeat(10, 1) + 0.02 * normal(40, 4))
    router.reset_statistics()
    route = router(centres[[0] * 5 + [1] * 3 + [2, 3]] + 0.02 * normal(10, 4, seed=1))
    assert len(route.experts.unique()) == 4
    expected = (2.0, 3 / 9, route.loss.mean().item(), route.loss.max().item())
    assert router.statistics()[:4] == pytest.approx(expected)


def test_a_row_that_is_not_finite_spoils_no_prototype():
    clean, spoiled = PrototypeRouter(3, 2), PrototypeRouter(3, 2)
    clean(normal(10, 3))
    spoiled(torch.cat([torch.tensor([[math.nan, 0, math.inf]]), normal(10, 3)]))
    torch.testing.assert_close(spoiled.state_dict(), clean.state_dict())
    assert spoiled.statistics() == pytest.approx(clean.statistics())


def test_mixed_precision_leaves_the_prototypes_in_full_precision():
    plain, mixed = PrototypeRouter(3, 2), PrototypeRouter(3, 2)
    plain(normal(50, 3))
    with torch.autocast("cpu"):
        mixed(normal(50, 3))
    torch.testing.assert_close(mixed.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    "options",
    [
        *({"top_k": 3}, {"temperature": 0}, {"gamma": 1.5}, {"ball": "round"}, {"alpha": 4}, {"dim": 0}),
        *({"top_k": 1.5}, {"gamma": "horizon"}, {"temperature": None}),
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        PrototypeRouter(3, 2, **options)


def test_a_bad_call_is_refused():
    with pytest.raises(InputError, match=r"\[\.\.\., 3\], not \[5, 4\]"):
        PrototypeRouter(3, 2)(normal(5, 4))
    with pytest.raises(InputError, match="no expert yet"):
        PrototypeRouter(3, 2, start_empty=True)(normal(5, 3))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu():
    router = PrototypeRouter(5, 4, 3, top_k=2)
    twin = copy.deepcopy(router).cuda()
    for batch in normal(5, 30, 5):
        torch.testing.assert_close(twin(batch.cuda()), router(batch), check_device=False)
    assert twin.statistics() == pytest.approx(router.statistics(), rel=1e-4)
