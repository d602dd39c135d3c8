"""What spec text means: against the brute-force oracle, and on faults that other tools have had."""

import copy
import math
import pickle

import numpy as np
import pytest
import reference
from hypothesis import given, settings
from hypothesis import strategies as st

from stlgym import Spec, SpecError


@pytest.mark.parametrize("ends", ["cut", "episode"])
@settings(max_examples=200)
@given(reference.formulas(), reference.traces())
def test_lowering_agrees_with_brute_force(ends, formula, signals):
    spec = Spec(reference.text(formula), ends=ends)
    assert spec.trace(signals).tolist() == reference.robustness_trace(formula, signals, ends)
    assert spec.satisfied(signals) == reference.verdict_trace(formula, signals, ends)[0]


@settings(max_examples=60)
@given(reference.formulas(), reference.traces(), st.sampled_from(["cut", "episode"]), st.data())
def test_the_oracles_bounds_hold_its_final_value(formula, signals, ends, data):
    length = len(signals["x"])
    known = data.draw(st.integers(0, length))
    lower, upper, verdict = reference.three_valued(formula, {k: v[:known] for k, v in signals.items()}, length, ends)
    assert lower <= reference.robustness_trace(formula, signals, ends)[0] <= upper
    assert verdict in (None, reference.verdict_trace(formula, signals, ends)[0])


@pytest.mark.parametrize(
    ("text", "signals", "value"),
    [
        ("(a>0) U[2,3] (b>0)", {"a": [-1, 5, 5, 5], "b": [-9, -9, 4, 4]}, -1),
        ("(x<1) U[0,2] (x>=1)", {"x": [0, 0, 3]}, 1),
        ("x >= -3", {"x": [1]}, 4),
        ("x - y - z > 0", {"x": [2], "y": [8], "z": [4]}, -10),
        ("p := x>0\nG[0,2] p", {"x": [3, -2, 5]}, -2),
        ("not F G x>0", {"x": [-1, 2, 3]}, -3),
        ("x<1", {"x": [0, 7]}, 1),
        ("-x^2 + 2^3^2 / 2 * 4 > 0", {"x": [3]}, 1015),
        ("max(abs(x), sqrt(y), pow(x, 3)) + min(exp(0), log(y / 4)) > 0", {"x": [-1], "y": [4]}, 2),
        ("G[0, 1e30] x > 0", {"x": [3, 2]}, 2),
        ("always (X - Y > 0)", {"X": [3, 4], "Y": [1, 1]}, 2),
        ("G U > 0 U -S[t] > F", {"U": [1, 1], "S": [0, -3], "F": [1, 1]}, 1),
        ("G `next` > `wheel speed`", {"next": [3], "wheel speed": [1]}, 2),
        ("input > param", {"input": [3], "param": [1]}, 2),
        ("require speed: G speed < 3\nrequire next: speed and y > 0", {"speed": [1], "y": [5]}, 2),
        ("x[t].^2 ./ 2 - x[t].*y[t] > 0", {"x": [4], "y": [1]}, 4),
        ("brake == true", {"brake": [False]}, -1),
    ],
)
def test_known_values(text, signals, value):
    assert Spec(text).robustness(signals) == value


def test_a_verdict_is_not_a_sign():
    spec = Spec("mode==1 -> v<2")
    assert spec.robustness({"mode": [1], "v": [5]}) == 0
    assert not spec.satisfied({"mode": [1], "v": [5]})
    assert spec.satisfied({"mode": [1], "v": [1]})
    spec, signals = Spec("F[0,49] x>0"), {"x": [-0.2] * 50}
    assert spec.robustness(signals, tau=0.1) == pytest.approx(0.19, abs=0.005)
    assert not spec.satisfied(signals)


def test_evaluating_twice_changes_nothing():
    spec, x = Spec("G (x > 0 -> F[0,1] x < 0)"), np.array([1.0, -2.0, 3.0])
    assert spec.trace({"x": x}).tolist() == spec.trace({"x": x}).tolist()
    assert x.tolist() == [1, -2, 3]


def test_the_end_of_an_episode():
    signals = {"p": [-1, -1, 1], "q": [-1, -1, -1]}
    for text, in_episode in [("G (p>0 -> F[0,2] q>0)", True), ("F G[0,1] p>0", False)]:
        assert Spec(text, ends="episode").satisfied(signals) == in_episode
        assert Spec(text).satisfied(signals) != in_episode
    assert not Spec("G (p>0 U[0,9] q>0)", ends="episode").satisfied(signals)  # already failed


@pytest.mark.parametrize("window", ["[0,0.3]", "[0:300ms]", "[0s, 0.3 s]", "[0, 3 steps]", "[0, 0.1 + 2 * d]"])
@pytest.mark.parametrize("dt", [0.1, np.float32(0.1)])
def test_time_units(window, dt):
    assert Spec(f"param d = 0.1\nF{window} x>0", dt=dt).robustness({"x": [-1, -1, -1, 2, 9]}) == 2


@pytest.mark.parametrize(
    ("text", "plain"),
    [
        ("alw_[0,2] (x[t] > 0 => ev_[0,1] (y[t] ~= 0))", "always[0,2] (x > 0 -> eventually[0,1] y != 0)"),
        ("G[0:2] (!(x > 0) | H y !== 0 & O x < 1)", "always[0,2] (x <= 0 or (historically y != 0 and once x < 1))"),
        ("X x > 0 W Y y > 0 <-> sX x > 1", "((next x > 0) unless (prev y > 0)) iff s_next x > 1"),
        ("x > 0 S y > 0 implies x > 1 until_[1,2] y > 1", "(x > 0 since y > 0) -> (x > 1 until[1,2] y > 1)"),
        ("x>0 or y>0 and x>1 -> y>1 xor x>2", "((x>0 or (y>0 and x>1)) -> y>1) xor x>2"),
        ("□ (x ≥ 0 → ◇ ¬ y ≤ 1)", "always (x >= 0 -> eventually y > 1)"),
        (
            "specification Demo\ninput float x\noutput float out\nconst float c = 2\n"
            "/* two\nlines */ d = x - c; // gap\nout = always(d > 0);",
            "always x - 2 > 0",
        ),
        (
            "from rtamt_msgs.msg import FloatMessage\ninput FloatMessage x\nFloatMessage y\noutput FloatMessage out\n"
            "@ topic(x, robot/x)\n@topic(out, robot/out)\nout.value = always (x > y)",
            "always x > y",
        ),
        ("input bool x\nbool z, y\nopen = x\nalways (open -> not y)", "always (x > 0.5 -> y <= 0.5)"),
        (
            "# Breach\nsignal x, y\nparam a=1, b=.5\np := x[t] > a\nparam a=2\nq := alw\n (p and\n y[t] > a + b)",
            "always (x > 1 and y > 2.5)",
        ),
        ("always[0, 2]\n  x >\n  0\n  and y > 0  # why\n\n  or x -\n 1 > 0", "(G[0,2] x > 0) and y > 0 or x - 1 > 0"),
        ("\ufeffp := x\xa0> 0\r\n\r\nG p\r", "G x > 0"),
    ],
)
def test_spellings(text, plain):
    one, other = Spec(text).program(), Spec(plain).program()
    assert (one.nodes, one.predicates, one.signals) == (other.nodes, other.predicates, other.signals)
    signals = dict(zip("xy", np.random.default_rng(0).normal(1, 2, (2, 30)), strict=True))
    assert Spec(text).trace(signals).tolist() == Spec(plain).trace(signals).tolist()


RULES = "param gap = 1, far = 2 * gap\nhigh := x > far\nrequire low: G x < 9  # cap\nrequire reach: F high"


def test_a_conjunction_of_requirements_is_not_called_unused():
    parts = "p = G x > 0\nq = F x > 1\nr = F x > 2\nout = p and q and r\nrequire p\nrequire r\n"
    assert (Spec(parts).unused, Spec(parts + "require q").unused) == (("out",), ())


def test_parameters_names_and_parts():
    spec, signals = Spec(RULES), {"x": [1, 5]}
    assert (spec.names, spec.params) == (("low", "reach"), {"gap": 1, "far": 2})
    assert spec.formulas == {"low": "G x < 9", "reach": "F high"}
    assert [part.robustness(signals) for part in (spec, spec["low"], spec["reach"], spec["high"])] == [3, 4, 3, -1]
    assert Spec(spec["low"].text).names == ("low",)
    assert spec.replace(params={"gap": 2}).replace(dt=2)["reach"].robustness(signals) == 1
    assert Spec("x > c", params={"c": 3}).robustness(signals) == -2
    with pytest.raises(SpecError, match="did you mean 'reach'"):
        spec["raech"]


def test_specs_pickle_and_copy():
    spec = Spec(RULES, dt=0.5, params={"gap": 2}, ends="episode")["reach"]
    for clone in (pickle.loads(pickle.dumps(spec)), copy.deepcopy(spec)):
        assert clone == spec
        assert clone.robustness({"x": [1, 5]}) == 1


def test_only_the_last_unnamed_formula_counts_and_that_is_said():
    with pytest.warns(UserWarning, match="line 1.*ignored"):
        assert Spec("x > 9\nx > 0").satisfied({"x": [1]})


def test_long_and_deep_specs_need_no_recursion():
    flat = " and ".join(f"x > {i}" for i in range(2000))
    chain = "p0 := x > 0\n" + "".join(f"p{i + 1} := p{i} or G[0,1] p{i}\n" for i in range(1200))
    for text, value in [(flat, -1998), (chain, 1), ("not " * 2000 + "(" * 900 + "x > 0" + ")" * 900, 1)]:
        assert Spec(text).explain({"x": [1]}).robustness == value


def shape(name, **fields):
    return {f"{name}.{field}": [value] for field, value in fields.items()}


@pytest.mark.parametrize(
    ("kind", "fields", "gap"),
    [
        ("point", {"x": 0, "y": 0}, 5),
        ("point", {"x": 3, "y": 4}, 0),
        ("circle", {"x": 0, "y": 0, "r": 6}, -1),
        ("box", {"x": -1, "y": -2, "w": 2, "h": 4}, 5),
        ("box", {"x": 3, "y": 3, "w": 8, "h": 3}, -0.5),
        ("wall", {"x1": 0, "y1": 2, "x2": 9, "y2": 2}, 2),
        ("wall", {"x1": -5, "y1": 0, "x2": 0, "y2": 0}, 5),
        ("wall", {"x1": 0, "y1": 0, "x2": 0, "y2": 0}, 5),
    ],
)
def test_distances(kind, fields, gap):
    ego, declared = shape("ego", x=3, y=4), f"s := {kind}({', '.join(map(str, fields.values()))})\n"
    assert Spec("dist(ego, s) > 0").robustness(ego | shape("s", **fields)) == pytest.approx(gap)
    assert Spec(declared + "dist(s, ego) > 0").robustness(ego) == pytest.approx(gap)
    assert Spec(declared + "inside(circle(ego.x, ego.y, 1), s)").robustness(ego) == pytest.approx(1 - gap)
    assert Spec(declared + "inside(ego, s)").satisfied(ego) == (gap <= 0)


def test_groups():
    spec, ego = Spec("dist(ego, g) > 1 and dist(ego, h) > 1"), shape("ego", x=0, y=0) | shape("h", count=0)
    mixed = ego | shape("g.0", x=9, y=0) | shape("g.1", x=0, y=5, r=2)
    assert spec.robustness(mixed) == 2
    assert spec.robustness(ego | shape("g", count=0)) == math.inf
    assert spec.program(ego | shape("g", count=0)).nodes == spec.program().nodes
    assert Spec("c := circle(4, 0, 2)\ndist(ego, group(g, c)) > c.r").robustness(mixed) == 0
    assert Spec("dist(g, g) > 0").robustness(mixed) == pytest.approx(math.hypot(9, 5) - 2)
