import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from stlgym.agents.mover_draws import draw
from stlgym.agents.mover_filter import Gaussians, correct, predict
from stlgym.agents.mover_model import MoverConfig, MoverModel
from stlgym.agents.mover_replay import Episode, MoverReplay
from stlgym.agents.mover_rules import LookAhead, Scene, robustness
from stlgym.agents.mover_training import energy_score
from stlgym.errors import InputError, SpecError
from stlgym.nn import STLGate
from stlgym.stl.spec import Spec

DT = 0.1
RULES = Spec("always not inside(self, rock)", dt=DT)
ROCK = {"rock.x": 3.5, "rock.y": 0.3, "rock.r": 1.0}
TINY = MoverConfig(hidden=8, burn_in=4, window=4, forecast=2, batch=24)


def make(rules=RULES, seed=0, config=TINY, device="cpu"):
    return MoverModel(DT, rules, seed, device, config)


def arcs(steps, movers, turn_rate=0.0, seed=0):
    """True positions, sightings [T,N,2] and seen [T,N], at 1.5 m/s from the origin. Mover 0 sets off along x."""
    rng = np.random.default_rng(seed)
    heading = np.linspace(0, 2 * math.pi, movers, endpoint=False) + turn_rate * DT * np.arange(steps)[:, None]
    truth = np.stack([np.cos(heading), np.sin(heading)], -1).cumsum(0) * 1.5 * DT
    return truth, truth + rng.normal(0, 0.01, truth.shape), rng.random((steps, movers)) > 0.2


def rows(static, batch=1):
    return {name: np.full(batch, value) for name, value in static.items()}


def keys(*values):
    return np.array(values, np.uint64)


def follow(model, positions, seen, static=ROCK):
    """The belief after each step of one episode."""
    beliefs = [model.start(1, positions.shape[1])]
    for t in range(len(positions)):
        beliefs.append(model.filter(beliefs[-1], positions[t, None], seen[t, None], rows(static), np.array([t == 0])))
    return beliefs[1:]


def futures(model, belief, static=ROCK, horizon=10, samples=8):
    """[H,N,2,S]"""
    return model.imagine(belief, rows(static), horizon, samples, keys(0))[0]


def forecast_error(model, turn_rate):
    truth, positions, seen = arcs(30, 6, turn_rate, seed=99)
    likeliest = futures(model, follow(model, positions[:20], seen[:20], {})[-1], {})[..., 0]
    return np.linalg.norm(likeliest[-1] - truth[-1], axis=-1).mean()


def test_untrained_model_is_about_constant_velocity():
    model = make(None)
    truth, positions, seen = arcs(20, 6)
    seen[-3:] = False
    belief = follow(model, positions, seen)[-1]
    np.testing.assert_allclose(belief.position[0], truth[-1], atol=0.08)
    np.testing.assert_allclose(np.linalg.norm(belief.velocity, axis=-1), 1.5, atol=0.2)
    np.testing.assert_allclose(belief.modes.sum(-1), 1, rtol=1e-5)
    assert forecast_error(model, 0.0) < 0.1


def test_it_learns_a_turn_that_no_expert_began_with():
    model = make(None)
    before = forecast_error(model, 3.0)
    model.remember(*arcs(60, 8, turn_rate=3.0)[1:], {})
    first, last = model.update(10), model.update(40)
    assert set(first) == {"filter", "forecast"}
    assert all(last[name] < first[name] for name in first)
    assert forecast_error(model, 3.0) < min(0.2, before / 4)


@pytest.mark.parametrize("obeys", [True, False])
def test_rule_weight_charges_only_for_breaking_rules_more_than_the_movers_do(obeys):
    """The mover keeps to a lane along y = 0, which the rules demand or forbid."""
    rules = Spec("always abs(self.y) < 0.2" if obeys else "always abs(self.y) > 0.2", dt=DT)
    model = make(rules, config=MoverConfig(hidden=8, burn_in=4, window=4, batch=24, rule_weight=1.0))
    model.remember(*arcs(200, 1)[1:], {})
    assert (model.update(1)["rules"] > 0) == obeys


def hits(model, static=ROCK):
    """The share of futures in which a mover that heads for the rock ends up in it."""
    paths = futures(model, follow(model, *arcs(8, 1)[1:], static)[-1], static, horizon=16, samples=200)
    return (np.hypot(paths[:, 0, 0] - 3.5, paths[:, 0, 1] - 0.3).min(0) < 1.0).mean()


def test_rules_bend_the_futures_and_change_without_training():
    model = make(None)
    blind = hits(model)
    assert hits(make(config=MoverConfig(hidden=8, gate=False))) == blind
    model.set_rules(RULES)
    assert hits(model) < 0.8 * blind
    assert hits(model, ROCK | {"rock.y": 50.0}) == pytest.approx(blind, abs=0.01)


@pytest.mark.parametrize(
    ("text", "static"),
    [
        ("always not inside(self, rocks)", {"rocks.count": 0.0}),
        ("always inside(self, pen)", {"pen.x": 0.0, "pen.y": 0.0, "pen.w": 4.0, "pen.h": 3.0}),
        ("always[0, 0.5] self.speed < 1.6", {}),
        ("true", {}),
    ],
)
def test_one_set_of_weights_fits_any_rules_and_shapes(text, static):
    model = make(Spec(text, dt=DT))
    model.load_state_dict(make().state_dict())
    model.remember(*arcs(20, 3)[1:], static)
    assert np.isfinite(list(model.update(1).values())).all()
    assert np.isfinite(futures(model, follow(model, *arcs(4, 2)[1:], static)[-1], static)).all()


@pytest.mark.parametrize(("text", "stride"), [("always x > 0", 3), ("always[0, 0.6] x > 0", 1), ("next x > 0", 1)])
def test_look_ahead_skips_steps_only_where_that_keeps_the_meaning(text, stride):
    look_ahead = LookAhead(Spec(text, dt=DT), DT, seconds=0.9, every=0.3)
    assert (look_ahead.stride, look_ahead.points) == (stride, 9 // stride)


def test_future_leak():
    model = make()
    model.remember(*arcs(30, 4, 1.0)[1:], ROCK)
    model.update(2)
    _, positions, seen = arcs(16, 3)
    before = follow(model, positions, seen)[9]
    expected = before.position, before.modes, futures(model, before)
    positions[10:], seen[10:] = 100.0, ~seen[10:]
    after = follow(model, positions, seen)[9]
    for a, b in zip(expected, (after.position, after.modes, futures(model, after)), strict=True):
        np.testing.assert_array_equal(a, b)


def test_windows_across_episodes():
    replay = MoverReplay(1000)
    for value, steps in ((1.0, 9), (100.0, 30)):
        replay.add(Episode(np.full((steps, 2, 2), value), np.ones((steps, 2), bool), {"tag": value}, "rules"))
    windows = replay.sample(np.random.default_rng(0), batch=200, length=20, lead=12, rules="rules")
    assert set(windows.static["tag"]) == {1.0, 100.0}
    assert (windows.positions == windows.static["tag"][:, None])[windows.seen].all()
    assert (windows.seen.sum(0)[windows.static["tag"] == 1] == 9).all()


def test_replay_drops_the_oldest_and_keeps_unlike_episodes_apart():
    replay, rng = MoverReplay(30), np.random.default_rng(0)
    for name, rules in (("a", "old"), ("b", "old"), ("c", "old"), ("d", "new")):
        replay.add(Episode(np.zeros((10, 1, 2)), np.ones((10, 1), bool), {name: 0.0}, rules))
    assert {tuple(replay.sample(rng, 4, 5, 5, "old").static) for _ in range(20)} == {("b",), ("c",)}
    assert tuple(replay.sample(rng, 4, 5, 5, "new").static) == ("d",)


def test_missing_positions_are_ignored():
    model = make()
    _, positions, seen = arcs(12, 4)
    seen[:3, 0] = False
    seen[5] = True
    expected = follow(model, positions, seen)[-1]
    for filler in (math.nan, 500.0):
        result = follow(model, np.where(seen[..., None], positions, filler), seen)[-1]
        np.testing.assert_array_equal(result.position, expected.position)


def test_rows_are_independent_and_first_starts_one_anew():
    model = make()
    _, positions, seen = arcs(12, 3)
    layouts = [ROCK | {"rock.x": 2.0}, ROCK | {"rock.x": -2.0}]
    static = {name: np.array([layout[name] for layout in layouts]) for name in ROCK}
    belief = model.start(2, 3)
    for t in range(12):
        belief = model.filter(belief, positions[[t, t]], seen[[t, t]], static, np.array([t == 0, t in (0, 5)]))
    paths = model.imagine(belief, static, 10, 3, keys(7, 2**64 - 1))
    for row, (begin, key) in enumerate([(0, 7), (5, 2**64 - 1)]):
        alone = follow(model, positions[begin:], seen[begin:], layouts[row])[-1]
        np.testing.assert_allclose(belief.modes[row], alone.modes[0], atol=1e-4)
        expected = model.imagine(alone, rows(layouts[row]), 10, 3, keys(key))[0]
        np.testing.assert_allclose(paths[row], expected, atol=1e-3)


@pytest.mark.parametrize(("movers", "horizon", "samples"), [(0, 5, 2), (1, 1, 1), (3, 7, 2)])
def test_shape_of_the_futures(movers, horizon, samples):
    model = make()
    paths = futures(model, follow(model, *arcs(2, movers)[1:])[-1], horizon=horizon, samples=samples)
    assert (paths.shape, paths.dtype) == ((horizon, movers, 2, samples), np.float32)


def test_sample_zero_is_fixed_and_the_others_spread_with_the_doubt():
    model = make(None)
    _, positions, seen = arcs(25, 1)
    seen[:15], seen[15:] = True, False
    beliefs = follow(model, positions, seen)
    sure, unsure = (futures(model, beliefs[t], samples=50)[0].std(-1).max() for t in (14, 24))
    assert 0 < sure < unsure / 3
    one, other = (model.imagine(beliefs[14], {}, 10, 4, keys(seed)) for seed in (1, 2))
    np.testing.assert_array_equal(one[..., 0], other[..., 0])
    assert (one[..., 1:] != other[..., 1:]).all()


def test_standing_lost_and_jumping_movers_stay_finite():
    model = make()
    positions, seen = np.zeros((300, 4, 2)), np.ones((300, 4), bool)
    seen[1:-3, 1] = seen[:, 2] = False
    positions[::7, 3] = 300.0
    model.remember(positions, seen, ROCK)
    assert np.isfinite(list(model.update(3).values())).all()
    belief = follow(model, positions, seen)[-1]
    np.testing.assert_allclose(belief.position[0, :3], 0, atol=0.05)
    assert np.isfinite(futures(model, belief)).all()


def test_energy_score_moves_the_odds_of_a_choice_toward_the_truth():
    truth = torch.zeros(1, 2, 4000)
    truth[:, 0, :3000] = 1.0
    for chance, sign in ((0.5, -1), (0.95, 1)):
        logit = torch.tensor(chance).logit().requires_grad_()
        chosen = torch.from_numpy(np.random.default_rng(0).random((1, 4000, 8)) < chance).float()
        samples = torch.stack([chosen, torch.zeros_like(chosen)], 1)
        energy_score(samples, torch.distributions.Bernoulli(logits=logit).log_prob(chosen), truth).mean().backward()
        assert logit.grad.sign() == sign
        assert logit.grad == pytest.approx(2 * (chance - 0.75) * chance * (1 - chance), rel=0.2)


def test_a_seed_repeats_exactly_and_global_generators_are_untouched():
    state = torch.get_rng_state()
    models = [make(seed=seed) for seed in (1, 1, 2)]
    for model in models:
        model.remember(*arcs(30, 4, 1.0)[1:], ROCK)
    results = [model.update(2) for model in models]
    assert results[0] == results[1] != results[2]
    assert torch.equal(state, torch.get_rng_state())


def test_state_dict_holds_all_that_is_learned_and_filtering_changes_none_of_it():
    model, other = make(), make(seed=5)
    assert model.update(3) == {}
    model.remember(*arcs(30, 4, 1.0)[1:], ROCK)
    model.update(3)
    saved = save(model.state_dict())
    other.load_state_dict(load(saved))
    episode = arcs(8, 5)[1:]
    results = [futures(each, follow(each, *episode)[-1]) for each in (model, other, copy.deepcopy(model))]
    assert np.array_equal(results[0], results[1])
    assert np.array_equal(results[0], results[2])
    assert save(model.state_dict()) == saved


def test_a_loaded_model_learns_on_exactly_as_the_saved_one():
    model, other = make(), make()
    for steps in (30, 17):
        model.remember(*arcs(steps, 4, 1.0)[1:], ROCK | {"rock.x": steps / 7})
    model.update(2)
    other.remember(*arcs(9, 2)[1:], ROCK)
    other.load_state_dict(load(save(model.state_dict())))
    assert model.update(2) == other.update(2)
    assert save(model.state_dict()) == save(other.state_dict())
    other.set_rules(Spec("always self.x < 9", dt=DT))
    assert other.update(1) == {}


@pytest.mark.parametrize("name", ["replay.positions", "replay.index"])
def test_a_damaged_replay_is_refused(name):
    model = make()
    model.remember(*arcs(30, 4)[1:], ROCK)
    state = model.state_dict()
    with pytest.raises(RuntimeError, match="replay cannot be read"):
        model.load_state_dict(state | {name: state[name][:-3]})


def test_constant_velocity_fits_its_noise_and_its_likeliest_future_is_straight():
    model = make(config=replace(TINY, mixture=False))
    episode = arcs(60, 8, turn_rate=2.0)[1:]
    before = futures(model, follow(model, *episode)[-1], samples=50)
    model.remember(*episode, ROCK)
    model.update(15)
    belief = follow(model, *episode)[-1]
    paths = futures(model, belief, samples=50)
    straight = belief.position + DT * np.arange(1, 11)[:, None, None] * belief.velocity
    np.testing.assert_allclose(paths[..., 0], straight, atol=1e-4)
    assert paths[-1].std(-1).mean() > 1.5 * before[-1].std(-1).mean()


def test_mean_only_gives_the_mean_of_the_same_futures():
    model, mean_only = make(), make(config=replace(TINY, mean_only=True))
    belief = follow(model, *arcs(8, 3)[1:])[-1]
    np.testing.assert_allclose(futures(mean_only, belief), futures(model, belief).mean(-1, keepdims=True), atol=1e-5)


def test_draws_are_stratified_shuffled_and_unrelated():
    draws = draw(np.arange(50, dtype=np.uint64), movers=20, decisions=2, samples=5, device="cpu")
    parts = (draws.modes.view(3, -1, 5)[..., 1:] * 4).floor()
    assert (parts.sort(-1).values == torch.arange(4)).all()
    np.testing.assert_allclose(parts.mean((0, 1)), 1.5, atol=0.1)
    normal = torch.cat([draws.start, draws.drift.view(4, -1, 5)])[..., 1:].flatten(1)
    np.testing.assert_allclose(normal @ normal.T / normal.shape[1], np.eye(8), atol=0.08)


@pytest.mark.parametrize("tau", [None, 0.05])
@pytest.mark.parametrize("text", [RULES.text, "always[0, 0.1] self.speed < rock.r until self.y > 0", "true"])
def test_the_quick_look_ahead_gives_the_gates_robustness(text, tau):
    gate, generator = STLGate(Spec(text, dt=DT), tau=tau), torch.Generator().manual_seed(0)
    own, static = torch.randn(3, 3, 4, 300, generator=generator), torch.rand(3, 2, generator=generator)
    scene = Scene(tuple(ROCK), static)
    expected = gate.robustness(scene.signals(own[:2], own[2])).view(4, 300)
    torch.testing.assert_close(robustness(gate, scene, own[:2], own[2]), expected)


def test_kalman_steps_match_the_textbook():
    rng, turn, heading, drift = np.random.default_rng(0), 0.7, 2.0, np.array([0.3, 0.1])
    mean, root, sighting = rng.normal(size=4), rng.normal(size=(4, 4)), rng.normal(size=2)
    turned, facing = (np.array([[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]]) for a in (turn * DT, heading))
    motion = np.block([[np.eye(2), DT * turned], [np.zeros((2, 2)), turned]])
    kick = np.vstack([DT * facing, facing]) * drift
    prior = motion @ root @ root.T @ motion.T + kick @ kick.T
    total, gap = prior[:2, :2] + 0.04 * np.eye(2), sighting - (motion @ mean)[:2]
    gain = prior[:, :2] @ np.linalg.inv(total)

    def column(values, axes):
        return torch.tensor(values, dtype=torch.float32)[(...,) + (None,) * axes]

    states = Gaussians(column(mean, 2), column(root @ root.T, 2))
    states = predict(states, column([0, turn], 2), column(heading, 1), column(drift, 1), DT)
    states, log_likelihood = correct(states, column(sighting, 1), torch.ones(1), torch.tensor(0.04))
    np.testing.assert_allclose(states.mean.squeeze(), motion @ mean + gain @ gap, atol=1e-4)
    np.testing.assert_allclose(states.covariance.squeeze(), prior - gain @ prior[:2], atol=1e-4)
    expected = -0.5 * (gap @ np.linalg.solve(total, gap) + np.log(np.linalg.det(2 * np.pi * total)))
    assert log_likelihood.item() == pytest.approx(expected, abs=1e-4)


def step(model, positions=((0.0, 0.0),), static=ROCK):
    return model.filter(model.start(1, 1), np.array([positions]), np.array([[True]]), rows(static), np.array([True]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: MoverConfig(batch=0), InputError, "batch must be a whole number"),
        (lambda: MoverConfig(look_ahead=math.nan), InputError, "look_ahead must be a finite"),
        (lambda: make("always x > 0"), InputError, "must be a Spec"),
        (lambda: step(make(), [(0.0, 0.0)] * 2), InputError, r"positions must have shape \[1, 1, 2\]"),
        (lambda: step(make(), [(math.nan, 0.0)]), InputError, r"positions\[0, 0\] is not finite"),
        (lambda: step(make(), static={}), SpecError, "rock"),
        (lambda: step(make(), static=ROCK | {"rock.r": math.nan}), SpecError, "'rock.r' is NaN"),
        (lambda: make().imagine(step(make()), rows(ROCK), 5, 2, keys(1, 2)), InputError, "keys must have shape"),
        (lambda: futures(make(), step(make()), horizon=0), InputError, "horizon"),
        (lambda: make().remember(np.zeros((5, 1, 2)), np.ones(5), {}), InputError, "steps, movers"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_rollout_never_reads_a_value_back():
    """Tensors on the meta device have no values, so a read, or a tensor left on the host, is an error."""
    network = make().to("meta").network
    tracks, draws = network.begin(torch.zeros(2, 3, device="meta")), network.draw(keys(0), 3, steps=8, samples=4)
    assert network.imagine(tracks, network.scene(rows(ROCK)), draws).paths.shape == (2, 8, 3, 4)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_matches_cpu_and_its_rollout_never_waits():
    host, model = make(), make(device="cuda")
    model.remember(*arcs(30, 4, 1.0)[1:], ROCK)
    assert np.isfinite(list(model.update(2).values())).all()
    host.load_state_dict(model.state_dict())
    expected, belief = (follow(each, *arcs(10, 3)[1:])[-1] for each in (host, model))
    np.testing.assert_allclose(futures(model, belief)[..., 0], futures(host, expected)[..., 0], atol=1e-2)
    network = model.network
    scene, draws = network.scene(rows(ROCK)), network.draw(keys(0), 3, 8, 4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.inference_mode():
            network.imagine(belief.tracks, scene, draws)
    finally:
        torch.cuda.set_sync_debug_mode("default")
