import json
import math

import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st

from stlgym import Spec, SpecError


@settings(max_examples=200)
@given(reference.formulas(), reference.traces(), st.sampled_from(["cut", "episode"]))
def test_the_named_predicate_has_the_requirements_verdict_and_margin(formula, signals, ends):
    explanation = Spec(reference.text(formula), ends=ends).explain(signals)
    (finding,) = explanation
    assert finding.satisfied == reference.verdict_trace(formula, signals, ends)[0]
    assert finding.robustness == reference.robustness_trace(formula, signals, ends)[0]
    json.dumps(explanation.to_dict(), allow_nan=False)
    if finding.cause == "predicate":
        left, op, right = finding.predicate.split()
        atom = (op, left, right if right in signals else float(right))
        assert reference.verdict_trace(atom, signals)[finding.step] == finding.satisfied
        assert reference.robustness_trace(atom, signals)[finding.step] == finding.margin
        past_end = ends == "episode" and finding.robustness == -math.inf  # a failed predicate is still named first
        assert finding.premise or past_end or finding.margin == finding.robustness


def test_names_the_requirement_time_predicate_member_and_margin():
    spec = Spec("require slow: G v < 9\nrequire apart: G dist(ego, movers) > 1", dt=0.1)
    still = dict.fromkeys(["v", "ego.x", "ego.y", "movers.0.y", "movers.1.y"], (0, 0, 0, 0))
    explanation = spec.explain(still | {"movers.0.x": [2, 2, 2, 2], "movers.1.x": [3, 2, 0.5, 0.25]})
    (finding,) = explanation.violated
    assert (finding.name, finding.time, finding.member, finding.margin) == ("apart", 0.3, "movers.1", -0.75)
    assert finding.violations == ((0.2, 0.3),)
    assert "dist(ego, movers) > 1 fails by 0.75 at t = 0.3 (nearest: movers.1)" in str(explanation)
    assert explanation["slow"].satisfied


def test_follows_the_verdict_where_robustness_is_zero():
    finding = Spec("G (mode == 1 -> v < 2)").explain({"mode": [1, 1], "v": [1, 5]})[0]
    assert (finding.satisfied, finding.robustness, finding.predicate) == (False, 0, "v < 2")
    assert (finding.time, finding.margin, finding.premise) == (1, -3, "mode == 1")
    assert Spec("G (x >= 0 and y > 0)").explain({"x": [0, 0], "y": [1, 0]})[0].predicate == "y > 0"


@pytest.mark.parametrize(("text", "ends"), [("G[0,5] x > 0", "episode"), ("F[4,5] x > 0", "cut")])
def test_the_end_of_the_trace_as_the_cause(text, ends):
    finding = Spec(text, ends=ends).explain({"x": [1, 1]})[0]
    assert (finding.satisfied, finding.cause, finding.time) == (False, "end", 1)
    assert "the trace ends at t = 1" in finding.reason


@pytest.mark.parametrize(
    ("text", "remark"),
    [
        ("x < 1", "bare predicate"),
        ("G x < 9 and x > -1", "bare predicate"),
        ("H x < 1", "time 0 only"),
        ("G (x > 9 -> x < 0)", "x > 9 never triggered"),
        ("G[0,1] (x > 5 -> x < 0)", "never triggered"),
        ("G[0,1] F[0,2] x > 0", "too short"),
        ("G (x > 5 -> F[0,2] x > 0)", None),
    ],
)
def test_remarks(text, remark):
    remarks = Spec(text).explain({"x": [0, 1, 7]})[0].remarks
    assert [remark in each for each in remarks] == ([True] if remark else [])


def test_requirements_taken_a_few_at_a_time_give_the_same_findings(monkeypatch):
    spec = Spec("p := x >= 1\n" + "".join(f"require G (p -> F[0,{i}] x < {i})\n" for i in range(5)))
    signals = {"x": [0, 1, 3, 2, 0, 4]}
    together = spec.explain(signals)
    monkeypatch.setattr("stlgym.stl.explain.KEPT_VALUES", 1)
    assert spec.explain(signals) == together
    assert [finding.robustness for finding in together] == [spec[name].robustness(signals) for name in spec.names]


def test_a_batch_is_refused():
    with pytest.raises(SpecError, match="one trace"):
        Spec("x > 0").explain({"x": [[1], [2]]})
