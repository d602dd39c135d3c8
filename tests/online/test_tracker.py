import itertools

import numpy as np
import pytest
import reference
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from stlgym import Spec, SpecError
from stlgym.stl.tracker import COST, ENDED, PROGRESS, RESTART, REWARD, STEP, STOP, SUCCESS, Tracker


def run(text, signals, stop_at=None, **options):
    """The tracker, and its results [T, rows, B] on signals [B, T]."""
    spec = Spec(text, ends="episode")
    size, length = np.shape(next(iter(signals.values())))
    tracker = Tracker(spec.program(signals), size, **{"steps": length - 1, **options})
    results = []
    for t in range(length if stop_at is None else stop_at + 1):
        for row, name in enumerate(tracker.program.signals):
            tracker.signals[row, :size] = np.asarray(signals[name])[:, t]
        tracker.control[:size] = RESTART if t == 0 else STOP if t == stop_at else STEP
        tracker.update()
        results.append(tracker.results[:, :size].copy())
    return tracker, np.array(results)


@settings(max_examples=300)
@given(reference.formulas(), reference.traces(min_length=6), st.integers(1, 9), st.booleans())
def test_cost_is_zero_exactly_when_the_episode_satisfies_the_spec(formula, signals, stop_at, stops):
    batch = {name: [values] for name, values in signals.items()}
    _, results = run(reference.text(formula), batch, min(stop_at, len(signals["x"]) - 1), stop_on_violation=stops)
    last = results[:, ENDED, 0].argmax()
    episode = {name: values[: last + 1] for name, values in signals.items()}
    holds = reference.verdict_trace(formula, episode, "episode")[0]
    assert last > 0 and not results[0, [COST, REWARD]].any()
    assert (results[: last + 1, COST].sum() == 0) == holds == results[last, SUCCESS, 0]
    assert np.isfinite(results).all()
    tracker, _ = run(reference.text(formula), batch, last)
    assert tracker.robustness(np.array([0])) == reference.robustness_trace(formula, episode, "episode")[0]


def test_each_broken_instance_is_charged_when_it_is_known():
    signals = {"p": [[1, 1, -1, -1, 1, 1]], "q": [[-1] * 6], "x": [[-1, 1, 1, -1, 1, 1]]}
    text = "require a: always (p > 0 -> eventually[0,2] q > 0)\nrequire b: always x > 0\nrequire c: eventually q > 0"
    tracker, results = run(text, signals)
    assert results[:, tracker.costs, 0].T.tolist() == [[0, 0, 1, 1, 0, 0], [0, 1, 0, 1, 0, 0], [0, 0, 0, 0, 0, 1]]


def assert_equal_states_give_equal_verdicts(text, names, length):
    """On all traces of two-valued signals: prefixes with one obligation state have one table of verdicts."""
    letters = np.array(list(itertools.product([-1.0, 1.0], repeat=len(names) * length))).reshape(-1, length, len(names))
    signals = {name: letters[:, :, column] for column, name in enumerate(names)}
    tracker, results = run(text, signals)
    if tracker.incomplete:
        return False
    assert results[:, tracker.obligations].min() >= 0 and results[:, tracker.obligations].max() <= 1
    spec = Spec(text, ends="episode")
    verdicts = [
        spec.satisfied({name: values[:, :end] for name, values in signals.items()}) for end in range(1, length + 1)
    ]
    for t in range(length - 1):
        prefixes, known = 2 ** (len(names) * (t + 1)), {}
        tables = np.stack(verdicts[t + 1 :], axis=1).reshape(prefixes, -1)
        for state, table in zip(results[t, tracker.obligations, :: len(letters) // prefixes].T, tables, strict=True):
            assert known.setdefault(state.tobytes(), table.tobytes()) == table.tobytes()
    return True


PATTERNS = {
    "invariant": "G a",
    "deadline": "F[0,4] a",
    "sequence": "F (a and F b)",
    "timed sequence": "F[0,2] (a and F[0,2] (b and F[0,2] a))",
    "dwell": "F[0,4] G[0,2] a",
    "sequence of dwells": "F (G[0,1] a and F (G[0,2] b and F G[0,1] a))",
    "timed sequence of dwells": "F (G[0,1] a and F[0,3] G[0,1] b)",
    "any order": "F (a and F b and F not a)",
    "choice": "F[0,3] G[0,1] a or F (b and F a)",
    "until": "a U[1,5] b",
    "response": "G (a -> F[0,3] b)",
    "unbounded response": "G (a -> F b)",
    "response by until": "G (a -> a U[0,3] b)",
    "hold": "G (a -> G[0,2] b)",
    "recurrence": "G F[0,3] a and G F[0,2] b",
    "rise": "G (rise(a) -> F[0,2] fall(b))",
    "once": "G (a -> O[0,3] b)",
    "since": "G (a -> (a S[1,3] b))",
    "response with dwell": "G (a -> F[0,3] G[0,1] b)",
    "late window": "G (a -> F[2,4] b)",
    "persistence": "F G a",
}


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_obligation_state_is_markov_for_the_common_patterns(pattern):
    assert assert_equal_states_give_equal_verdicts(f"a := x > 0\nb := y > 0\n{PATTERNS[pattern]}", "xy", 7)


@settings(max_examples=250)
@given(reference.formulas(signals=("x", "y"), equality=False, max_bound=3))
def test_the_obligation_state_is_markov_unless_it_says_otherwise(formula):
    assume(assert_equal_states_give_equal_verdicts(reference.text(formula), "xy", 6))


def test_a_formula_outside_the_promise_gives_a_warning():
    tracker = Tracker(Spec("require odd: (F[0,2] x > 0) U y > 0").program(), 1, 10)
    with pytest.warns(UserWarning, match="'odd'.*inside an until"):
        tracker.warn_if_incomplete()


def walk(*stops, length=120):
    """Signals of a point that visits the stops on a line at one unit a step, and then stays."""
    path = [0.0]
    for stop in stops:
        path += list(np.linspace(path[-1], stop, int(abs(stop - path[-1])) + 1)[1:]) or [stop]
    return {"x": [(path + path[-1:] * length)[:length]]}


TARGETS = "a := abs(x - 10) < 0.5\nb := abs(x + 10) < 0.5\nc := abs(x - 20) < 0.5\n"


@pytest.mark.parametrize(
    ("text", "stops"),
    [
        ("F (a and F b)", [10, -10]),
        ("F[0,100] (G[0,2] b and F (G[0,1] c and F a))", [-10, -10, -10, 20, 20, 10]),
        ("F[0,90] c and F[0,30] b", [-10, 20]),
        ("F c and (not c U b)", [-10, 20]),
        ("(not c U a) and (not a U b) and F c", [-10, 20]),
        ("F (b and F c) or F a", [10]),
        ("F (b and (F c or F a))", [-10, 10]),
    ],
)
def test_every_step_of_the_right_route_earns_progress(text, stops):
    _, results = run(TARGETS + text, walk(*stops), reach=40.0)
    last = results[:, ENDED, 0].argmax()
    assert results[last, SUCCESS, 0] == 1
    assert (results[1 : last + 1, PROGRESS, 0] > 0).all()


def test_sitting_on_one_target_of_a_patrol_earns_nothing():
    text = TARGETS + "G F[0,50] a and G F[0,50] b"
    _, sitting = run(text, walk(10), reach=40.0)
    _, touring = run(text, walk(*[10, -10] * 4), reach=40.0)
    assert sitting[11:, PROGRESS].sum() == pytest.approx(0)
    assert touring[11:, PROGRESS].sum() > 0.5 and touring[-1, SUCCESS, 0] == 1


def test_triggering_a_response_over_and_over_earns_nothing():
    _, results = run("G (x > 0.5 -> F[0,10] x < 0.5)", walk(*[1, 0] * 50), reach=40.0)
    assert results[:, PROGRESS].sum() <= 0.1


def test_without_a_clock_it_runs_on_and_starts_again():
    spec = Spec("always (x > 0 -> eventually y > 0) and always[0,5] x < 3", ends="episode")
    signals = {"x": np.sin(np.arange(20_000))[None], "y": np.cos(np.arange(20_000) / 9)[None]}
    tracker, results = run(spec.text, signals, stop_at=19_999, steps=None)
    assert tracker.robustness(np.array([0])) == spec.robustness(signals)
    assert results[:, ENDED].sum() == 1 and (results[:, COST].sum() == 0) == spec.satisfied(signals)
    tracker.signals[:], tracker.control[:] = 1.0, RESTART
    tracker.update()
    assert tracker.robustness(np.array([0])) == spec.robustness({"x": [1.0], "y": [1.0]})


def test_a_deadline_past_the_end_is_refused_with_both_numbers():
    with pytest.raises(SpecError, match=r"200 s \(2000 steps\).*20 s \(200 steps\)"):
        Tracker(Spec("eventually[0,200] x > 0", dt=0.1).program(), 1, 200, dt=0.1)
