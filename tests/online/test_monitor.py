import copy
import math
import pickle

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st

from stlgym import Spec, SpecError
from stlgym.stl.online import ledger

ENDS = st.sampled_from(["cut", "episode"])


def samples(signals):
    return [dict(zip(signals, values, strict=True)) for values in zip(*signals.values(), strict=True)]


def prefix(signals, length):
    return {name: values[:length] for name, values in signals.items()}


def random_signals(seed, *shape):
    """Runs of equal values, of lengths that differ by signal, so that long windows both hold and fail."""
    rng = np.random.default_rng(seed)
    runs = {name: np.cumsum(rng.random(shape) < rng.choice([0.01, 0.05, 0.5]), axis=-1) for name in reference.SIGNALS}
    return {name: rng.normal(size=shape[-1] + 1).round(1)[run] for name, run in runs.items()}


@settings(max_examples=400)
@given(reference.formulas(), reference.traces(), ENDS)
def test_a_stream_of_stated_length_matches_three_valued_brute_force(formula, signals, ends):
    length = len(signals["x"])
    monitor = Spec(reference.text(formula), ends=ends).monitor(steps=length)
    for seen, sample in enumerate(samples(signals), 1):
        verdict = monitor.update(sample)
        assert (*monitor.bounds(), verdict) == reference.three_valued(formula, prefix(signals, seen), length, ends)
    assert monitor.finish() == reference.robustness_trace(formula, signals, ends)[0]


@settings(max_examples=300)
@given(reference.formulas(unbounded=False), st.sampled_from(["", "always", "eventually"]), reference.traces(), ENDS)
def test_an_endless_stream_is_right_wherever_it_stops(formula, outer, signals, ends):
    formula = (outer, 0, None, formula) if outer else formula
    monitor = Spec(reference.text(formula), ends=ends).monitor()
    lower, upper, decided = -math.inf, math.inf, None
    for seen, sample in enumerate(samples(signals), 1):
        verdict = monitor.update(sample)
        assert decided in (None, verdict)
        assert verdict in (None, reference.verdict_trace(formula, prefix(signals, seen), ends)[0])
        assert monitor.finish() == reference.robustness_trace(formula, prefix(signals, seen), ends)[0]
        assert lower <= monitor.bounds()[0] <= monitor.finish() <= monitor.bounds()[1] <= upper
        (lower, upper), decided = monitor.bounds(), verdict
        if lower > 0 or upper < 0:
            assert verdict is (lower > 0)


@settings(max_examples=120)
@given(reference.formulas(max_bound=150), st.integers(0, 1000), ENDS)
def test_windows_of_several_words_agree_with_the_offline_engine(formula, seed, ends):
    spec, signals = Spec(reference.text(formula), ends=ends), random_signals(seed, 3, 260)
    monitor, final = spec.monitor(batch=3, steps=260), spec.satisfied(signals)
    for t in range(260):
        verdicts = monitor.update({name: values[:, t] for name, values in signals.items()})
        assert all(verdict in (None, end) for verdict, end in zip(verdicts, final, strict=True))
        if t % 37 == 0:
            for verdict, lower, upper in zip(verdicts, *monitor.bounds(), strict=True):
                assert lower <= 0 <= upper or verdict is bool(lower > 0)
    assert list(verdicts) == list(final)
    np.testing.assert_array_equal(monitor.finish(), spec.robustness(signals))


ENDLESS = st.one_of(
    reference.formulas(unbounded=False, max_bound=20),
    reference.formulas(future=False, max_bound=70),
    reference.formulas(unbounded=False, depth=2).map(lambda p: ("once", 2, None, p)),
    st.tuples(reference.formulas(depth=1, unbounded=False), reference.formulas(depth=2, unbounded=False)).map(
        lambda pair: ("->", pair[0], ("eventually", 0, None, pair[1]))
    ),
)


@settings(max_examples=150)
@given(
    ENDLESS,
    st.sampled_from(["always", "not eventually not", "always[90,400]", "x < 2 until[5,inf]"]),
    st.integers(0, 99),
)
def test_settling_old_samples_changes_nothing(formula, outer, seed):
    if "[" in outer and formula[0] == "->" and formula[2][:3] == ("eventually", 0, None):
        outer = "always"
    spec, signals = Spec(f"{outer} {reference.text(formula)}"), random_signals(seed, 2, 600)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ledger, "BUFFER_VALUES", 0)
        monitor = spec.monitor(batch=2)
        for t in range(600):
            verdicts = monitor.update({name: values[:, t] for name, values in signals.items()})
            if t % 75 == 74:
                so_far = {name: values[:, : t + 1] for name, values in signals.items()}
                np.testing.assert_array_equal(monitor.finish(), spec.robustness(so_far))
                assert all(v in (None, end) for v, end in zip(verdicts, spec.satisfied(so_far), strict=True))
                lower, upper = monitor.bounds()
                assert (lower <= spec.robustness(signals)).all() and (spec.robustness(signals) <= upper).all()


@pytest.mark.parametrize(
    "text",
    [
        "always (x > 0 -> eventually y > 0)",
        "always (x > 0 -> eventually[0,20] y > 0)",
        "eventually (x > 9 since (y > 0 and once[3,inf] z > 0))",
        "eventually[0, 1e9] x > 9",
    ],
)
def test_memory_stays_level_on_an_endless_stream(text):
    monitor, sizes = Spec(text).monitor(), []
    for t, sample in enumerate(samples(random_signals(0, 50_000)), 1):
        monitor.update(sample)
        if t % 25_000 == 0:
            sizes.append(len(pickle.dumps(monitor)))
    assert sizes[1] <= sizes[0] + 16


@pytest.mark.parametrize(
    ("text", "signals", "verdicts", "bounds"),
    [
        ("(a>0) U[2,4] (b>0)", {"a": [2, 2, 2], "b": [-3, -3, -1]}, [None] * 3, (-1, 2)),
        ("F[0,3] x>0", {"x": [-1, -2]}, [None, None], (-1, math.inf)),
        ("F x>0", {"x": [-2, -1, 4]}, [None, None, True], (4, math.inf)),
        ("mode==1 -> v<2", {"mode": [1], "v": [5]}, [False], (0, 0)),
        ("G O x>0", {"x": [3]}, [True], (3, 3)),
        ("F H x>0", {"x": [-3]}, [False], (-3, -3)),
        ("G[0,5] F[0,2] O x>0", {"x": [3]}, [True], (3, math.inf)),
        ("F[3,5] O x>0", {"x": [3, 0, 0, 0]}, [None, None, None, True], (3, math.inf)),
    ],
)
def test_known_cases(text, signals, verdicts, bounds):
    monitor = Spec(text).monitor()
    assert [monitor.update(sample) for sample in samples(signals)] == verdicts
    assert monitor.bounds() == bounds


def test_a_batch_larger_than_a_block_equals_single_streams():
    spec, signals = Spec("always[0,25] (x > 0.5 -> eventually[0,4] y < 0)"), random_signals(1, 70, 40)
    batch, singles = spec.monitor(batch=70), [spec.monitor() for _ in range(70)]
    for t in range(40):
        expected = [one.update({name: v[row, t] for name, v in signals.items()}) for row, one in enumerate(singles)]
        assert list(batch.update({name: values[:, t] for name, values in signals.items()})) == expected
    assert set(expected) == {True, False}
    np.testing.assert_array_equal(batch.finish(), [one.finish() for one in singles])


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda m: m.copy(), lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_copy_goes_its_own_way(duplicate):
    monitor = Spec("eventually[0,1] x > 0").monitor()
    monitor.update({"x": -2})
    other = duplicate(monitor)
    assert (monitor.update({"x": 5}), other.update({"x": -1})) == (True, False)
    assert (monitor.finish(), other.finish()) == (5, -1)


def test_shapes_are_bound_from_the_first_sample():
    monitor = Spec("always dist(ego, rock) > 0").monitor()
    assert monitor.update({"ego.x": 0, "ego.y": 0, "rock.x": 3, "rock.y": 4, "rock.r": 6}) is False
    assert monitor.finish() == -1


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"x": math.nan, "y": 1}, "'x' is NaN at step 1"),
        ({"x": 0, "y": 0}, "x / y.*NaN at step 1"),
        ({"xx": 1, "y": 1}, "no signal 'x'"),
        ({"x": [1, 2], "y": 1}, "'x' at step 1 must be one number"),
        ({"x": "fast", "y": 1}, "'x' at step 1 must be one number"),
        ({"x": None, "y": 1}, "'x'.* at step 1"),
        (3.0, "no signal"),
    ],
)
def test_a_bad_sample_is_named_and_changes_nothing(sample, message):
    monitor = Spec("always[0,1] x / y > 0").monitor()
    monitor.update({"x": 4, "y": 2})
    with pytest.raises(SpecError, match=message):
        monitor.update(sample)
    assert monitor.update({"x": 3, "y": 1}) is True
    assert monitor.finish() == 2


def test_what_cannot_be_monitored_is_refused():
    with pytest.raises(SpecError, match="steps="):
        Spec("eventually always x > 0").monitor()
    with pytest.raises(SpecError, match="limit is 100,000"):
        Spec("always eventually[0, 1e9] x > 0").monitor()
    with pytest.raises(SpecError, match="batch must be"):
        Spec("x > 0").monitor(batch=0)
    monitor = Spec("always eventually[0, 1e9] x > 0").monitor(steps=1)
    with pytest.raises(SpecError, match="no sample"):
        monitor.finish()
    assert monitor.update({"x": 1}) is True
    with pytest.raises(SpecError, match="steps=1"):
        monitor.update({"x": 1})


@pytest.mark.parametrize(
    ("first", "later", "message"),
    [
        ({"g.0.x": 5, "g.0.y": 0}, {"g.1.x": 0, "g.1.y": 0}, "brings 'g.1.x'"),
        ({"g.count": 0}, {"g.0.x": 0, "g.0.y": 0}, "brings 'g.0.x'"),
        ({"g.count": 0}, {"g.count": 1}, "'g.count' is not 0"),
    ],
)
def test_a_group_cannot_grow_unnoticed(first, later, message):
    monitor, sample = Spec("always dist(e, g) > 1").monitor(), {"e.x": 0, "e.y": 0, **first}
    assert monitor.update(sample) is monitor.update(sample | {"unused": 3}) is None
    with pytest.raises(SpecError, match=message):
        monitor.update(sample | later)
    assert monitor.update(sample) is None


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.ma.array([1, -5], mask=[0, 1]), "NaN at step 0 of stream 1"),
        (["1", "-1"], "must be 2 numbers"),
        ([1.0], "must be 2 numbers"),
        ([1j, 2j], "must be 2 numbers"),
    ],
)
def test_a_bad_sample_of_a_batch_is_named(values, message):
    with pytest.raises(SpecError, match=message):
        Spec("always x > 0").monitor(batch=2).update({"x": values})
