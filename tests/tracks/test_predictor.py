import copy
import runpy
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import stlgym
from stlgym import InputError, Spec, SpecError
from stlgym.agents.checkpoint import read_checkpoint, write_checkpoint
from stlgym.tracks import TrackPredictor, Tracks
from stlgym.tracks.sampling import DECK, deal, draw

ROOT = Path(__file__).parents[2]
FAR_ROCK = {"rock.x": 500.0, "rock.y": 0.0, "rock.r": 1.0}


def assert_same(one, other, tolerance=0.0):
    for field in fields(one):
        np.testing.assert_allclose(getattr(one, field.name), getattr(other, field.name), rtol=0, atol=tolerance)


def straight(*starts, shapes=FAR_ROCK):
    """Tracks that end at (x, y) and move by dx in each step."""
    rows = [(0.5 * t, i, x + dx * (t - 5), y) for i, (x, y, dx) in enumerate(starts) for t in range(6)]
    return Tracks(rows, shapes)


def mean_error(predictor, tracks):
    windows, errors = tracks.windows(4, 6), []
    for forecast in predictor.predict_each(tracks, np.unique(windows.times)):
        now = windows.times == forecast.time
        errors.append(forecast.mean[np.searchsorted(forecast.ids, windows.ids[now])] - windows.future[now])
    return np.linalg.norm(np.concatenate(errors), axis=-1).mean()


def test_it_learns_and_the_rules_help(fit, gated, walk):
    unseen = Tracks(*walk(11, dropout=0))
    windows = unseen.windows(4, 6)
    now = windows.past[:, -1:]
    steady = now + (now - windows.past[:, -2:-1]) * np.arange(1, 7)[:, None]
    blind = mean_error(fit(None), unseen)
    assert blind < 0.8 * np.linalg.norm(steady - windows.future, axis=-1).mean()
    assert mean_error(gated, unseen) < 0.6 * blind


def test_a_rule_that_the_tracks_ignore_loses_its_strength(fit, walk):
    puddles = [{"puddle.x": -4.0 + seed, "puddle.y": seed % 3 - 1.0, "puddle.r": 0.8} for seed in range(6)]
    tracks = [Tracks(walk(seed)[0], walk(seed)[1] | puddle) for seed, puddle in enumerate(puddles)]
    rules = "require rock: always not inside(self, rock)\nrequire dry: always not inside(self, puddle)"
    predictor = fit(rules, tracks=tracks)
    strengths = predictor.strengths
    assert strengths["dry"] < 0.2 * strengths["rock"]
    predictor.set_rules(None)
    predictor.set_rules(rules)
    assert predictor.strengths == strengths


def test_another_rule_with_no_name_starts_strong(fit):
    predictor = fit("always self.y > 0", 30)
    learned = predictor.strengths["spec"]
    predictor.set_rules("always not inside(self, rock)")
    assert predictor.strengths["spec"] > 1.2 * learned
    predictor.set_rules("always self.y > 0")
    assert predictor.strengths["spec"] == learned


def test_lists_of_rows_and_lists_of_recordings(fit, walk):
    rows = walk(0)[0]
    records = [dict(zip(("time", "id", "x", "y"), row, strict=True)) for row in rows]
    columns = dict(zip(records[0], rows.T, strict=True))
    first, *others = (fit(None, 2, form).losses["path"] for form in ([rows], records, [rows.tolist()], [columns]))
    np.testing.assert_array_equal(others, [first] * 3)


def test_a_forecast_is_consistent(gated, walk):
    forecast = gated.predict(Tracks(*walk(5)), at=10, samples=7)
    count = len(forecast.ids)
    assert count > 1 and forecast.samples.shape == (count, 7, 6, 2) and forecast.modes.shape == (count, 8, 6, 2)
    np.testing.assert_allclose(forecast.times, 10 + 0.5 * np.arange(1, 7))
    np.testing.assert_allclose(forecast.belief.sum(-1), 1, atol=1e-5)
    np.testing.assert_allclose(np.einsum("nm,nmhd->nhd", forecast.belief, forecast.modes), forecast.mean, atol=1e-4)
    table = forecast.to_frame()
    np.testing.assert_array_equal(table[table.id == forecast.ids[1]][["x", "y"]], forecast.mean[1])


@pytest.mark.parametrize("at", [4.0, 10.5, 20.0])
def test_no_future_leak(gated, walk, at):
    rows, shapes = walk(5, dropout=0.3)
    past, later = rows[rows[:, 0] <= at], rows[rows[:, 0] > at]
    changed = later + np.array([0, 0, 3, -2])
    newcomers = [(at + 0.5 * step, -1, -3, 0) for step in range(1, 9)]
    expected = gated.predict(Tracks(rows, shapes), at)
    assert len(expected.ids) > 1
    for other in (past, np.concatenate([past, changed]), np.concatenate([past, later[::3], newcomers])):
        assert_same(gated.predict(Tracks(other, shapes), at), expected)


def test_many_times_give_what_each_gives_alone(gated, walk):
    tracks, times = Tracks(*walk(5)), [12, 3.5, 12, 20]
    for time, forecast in zip(times, gated.predict_each(tracks, times), strict=True):
        assert_same(forecast, gated.predict(tracks, time), 1e-4)


def test_a_missing_track_is_carried_on_and_then_dropped(gated):
    rows = [(0.5 * t, "gone", 0.5 * t, 0) for t in range(4)] + [(10, "late", 9, 9)]
    tracks = Tracks(rows, FAR_ROCK)
    np.testing.assert_allclose(gated.predict(tracks, at=2.5).position, [[2.5, 0]])
    assert gated.predict(tracks, at=3.5).samples.shape == (0, 20, 6, 2)
    newcomer = gated.predict(tracks)
    assert newcomer.ids.tolist() == ["late"] and np.isfinite(newcomer.samples).all()


def test_sampled_futures_keep_apart(gated):
    def collisions(rules):
        predictor = copy.deepcopy(gated)
        predictor.set_rules(rules)
        one, other = predictor.predict(straight((-3, 0, 0.5), (3, 0, -0.5)), samples=200).samples
        return (np.linalg.norm(one - other, axis=-1).min(-1) < 0.5).mean()

    assert collisions("always dist(self, others) > 0.6") < 0.25 * collisions(None)


@pytest.mark.parametrize("rule", ["always self.y > -0.1", "eventually[2, 2.5] self.y > 0.4", "always self.speed < 1.1"])
def test_rules_change_with_no_refitting(gated, rule):
    predictor, tracks = copy.deepcopy(gated), straight((-3, 0, 0.5))

    def margin():
        paths = predictor.predict(tracks, samples=100).samples[0]
        speed = np.linalg.norm(np.diff(paths, axis=1, prepend=np.tile([-3, 0], (100, 1, 1))), axis=-1) / 0.5
        return np.minimum(Spec(rule, 0.5).robustness({"self.y": paths[..., 1], "self.speed": speed}), 0).mean()

    before = margin()
    predictor.set_rules(f"require keep_out: always not inside(self, rock)\nrequire new: {rule}")
    assert before < 0 and margin() > 0.6 * before
    assert predictor.strengths["keep_out"] == gated.strengths["keep_out"]


def test_dealing_follows_the_gate_and_covers_the_belief():
    draws = draw([np.random.default_rng(0)], [50], 1, torch.device("cpu"))
    gate = torch.tensor([[0.5, 0.5, 0, 0], [0, 0, 0.5, 0.5]]).repeat(50, DECK // 2, 1)
    modes = deal(gate.log(), draws.strata, draws.luck)
    assert (modes[:, ::2] < 2).all() and (modes[:, 1::2] >= 2).all()
    assert (torch.nn.functional.one_hot(modes).sum(1) == DECK // 4).all()
    assert 0.3 < (modes[:, 0] == 0).float().mean() < 0.7


def test_units_and_map_coordinates_do_not_matter(fit, walk):
    def forecast(scale, offset):
        rows, shapes = walk(0)
        rock = {name: value * scale + offset * (name != "rock.r") for name, value in shapes.items()}
        tracks = Tracks(rows * [1, 1, scale, scale] + [0, 0, offset, offset], rock)
        predictor = fit("always not inside(self, rock)", 10, tracks, learning_rate=0.002)
        return (predictor.predict(tracks, at=10).mean - offset) / scale

    np.testing.assert_allclose(forecast(100, 5e8), forecast(1, 0), atol=0.01)


def test_a_seed_fixes_the_fit_and_leaves_torch_alone(fit, walk):
    tracks, state = Tracks(*walk(5)), torch.get_rng_state()
    one, again, other = (fit(updates=3, seed=seed).predict(tracks, 10) for seed in (1, 1, 2))
    assert_same(one, again)
    assert not np.allclose(one.mean, other.mean) and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("rules", [None, Spec("param gap = 1\nalways[0, 2] dist(self, others) > gap", 1, {"gap": 2})])
def test_save_and_load(gated, walk, tmp_path, rules):
    changed, tracks = copy.deepcopy(gated), Tracks(*walk(5))
    changed.set_rules(rules)
    for predictor in (gated, changed):
        predictor.save(tmp_path / "p.safetensors", overwrite=True)
        loaded = stlgym.TrackPredictor.load(tmp_path / "p.safetensors", device="cpu")
        assert (loaded.rules, loaded.strengths) == (predictor.rules, predictor.strengths)
        assert_same(loaded.predict(tracks, 10), predictor.predict(tracks, 10))
    with pytest.raises(InputError, match="overwrite=True"):
        gated.save(tmp_path / "p.safetensors")


def test_other_and_damaged_checkpoints_are_refused(gated, tmp_path):
    gated.save(path := tmp_path / "p.safetensors")
    tensors, description = read_checkpoint(path)
    for change, message in (({"agent": "world-model"}, "holds no TrackPredictor"), ({"settings": {}}, "damaged")):
        write_checkpoint(path, tensors, description | change)
        with pytest.raises(InputError, match=message):
            TrackPredictor.load(path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: TrackPredictor(horizont=3), "did you mean 'horizon'"),
        (lambda p: TrackPredictor(horizon=4.8), "horizon must be a whole number"),
        (lambda p: TrackPredictor(dt=0), "dt must be"),
        (lambda p: TrackPredictor(["always self.x > 0"]), "rules are STL text"),
        (lambda p: TrackPredictor(device="tpu"), "device must be"),
        (lambda p: TrackPredictor().predict(straight((0, 0, 1))), "call fit"),
        (lambda p: TrackPredictor().fit(straight((0, 0, 1))), "no track lasts for the horizon of 12"),
        (lambda p: TrackPredictor(horizon=2).fit(straight((0, 0, 0))), "move by 0"),
        (lambda p: straight((0, 0, 1)).positions([np.datetime64("2025-01-31")], [0]), "times must be numbers"),
        (lambda p: Tracks(dict.fromkeys(["t", "id", "x", "y"], (0, 1)), columns={"x": "y"}), "a column each"),
        (lambda p: p.predict(straight((0, 0, 1)), at=99), "from 0 to 4"),
        (lambda p: p.predict(straight((0, 0, 1)), at=1.25), "between two steps"),
        (lambda p: p.predict(straight((0, 0, 1)), samples=0), "samples must be"),
        (lambda p: p.predict(straight((0, 0, 1), shapes={})), "unknown shape 'rock'"),
        (lambda p: p.predict([(10 * t, 1, t, 0) for t in range(30)]), "come 10 or more apart, but a step is 0.5"),
    ],
)
def test_bad_input(gated, call, message):
    with pytest.raises(InputError, match=message):
        call(gated)


def test_bad_rules_leave_the_old_ones(gated):
    rules = gated.rules
    with pytest.raises(SpecError, match="says nothing about self"):
        gated.set_rules("always dist(ego, others) > 1")
    assert gated.rules == rules


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu(fit, walk, tmp_path):
    predictor, tracks = fit(device="cuda"), Tracks(*walk(5))
    predictor.save(tmp_path / "p.safetensors")
    on_cpu = TrackPredictor.load(tmp_path / "p.safetensors", device="cpu")
    np.testing.assert_allclose(predictor.predict(tracks, 10).mean, on_cpu.predict(tracks, 10).mean, atol=0.01)


def test_the_example_runs(tmp_path, capsys):
    example = runpy.run_path(str(ROOT / "examples" / "predict_tracks.py"))
    example["main"](example["Options"](tmp_path / "tracks.png", layouts=1, updates=5))
    assert "With rules: a sample is" in capsys.readouterr().out
    assert np.asarray(Image.open(tmp_path / "tracks.png")).std() > 10


def test_the_benchmark_scores_a_known_crossing():
    benchmark = runpy.run_path(str(ROOT / "benchmarks" / "pedestrians.py"))
    rows = [(0.4 * t, 1, min(t, 7), 0) for t in range(20)]  # stops, so a straight forecast is 1 to 12 off
    rows += [(0.4 * t, 2, 20 - t, 0.1) for t in range(20)] + [(0.4 * t, 3, t, 9) for t in range(19)]
    result = benchmark["run"]({"one": Tracks(rows, {"walls.count": 0})}, ["one"], "constant velocity", 1, 0)
    assert [result[key] for key in ("windows", "ade", "fde", "collisions", "at_walls")] == [2, 3.25, 6, 1, 0]
