import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stlgym import Spec, SpecError


@pytest.mark.parametrize(
    ("marked", "words"),  # @ marks where the caret belongs
    [
        ("@", "no formula"),
        ("@alwys x > 0", "did you mean 'always'"),
        ("x > 0 @AND y > 0", "did you mean 'and'"),
        ("G @(x > 0\nrequire b: y > 0", "never closed"),
        ("x > 0@)", "closes nothing"),
        ("G x >@", "expected a number"),
        ("a > 0 -> b > 0 @-> c > 0", "parentheses"),
        ("a > 0 U b > 0 @S c > 0", "parentheses"),
        ("0 < x @< 1", "a < x and x < b"),
        ("G (mode @= 1)", "'=='"),
        ("mode @= 1\nG x > 0", "'=='"),
        ("G x > y\n  @- 1", "minus"),
        ("G[0, @0.5] x > 0", "write 0 or 1"),
        ("G[@3, 1] x > 0", "starts after"),
        ("G[@-1, 1] x > 0", "negative"),
        ("G[0, @y] x > 0", "constant"),
        ("G[0, 5 @min] x > 0", "unknown unit"),
        ("G[5@] x > 0", "two bounds"),
        ("near := x < 1\nG @naer", "did you mean 'near'"),
        ("G @speed", "speed > 0"),
        ("@(x > 0) + 1 > 0", "not a number"),
        ("G @p\np := x > 0", "before its definition on line 2"),
        ("p := x > 0\n@p := x > 1", "already defined on line 1"),
        ("require a: x > 0\nrequire @a: x > 1", "rename"),
        ("require a: x > 0\n@G y > 0", "require name:"),
        ("@sqr(x) > 0", "did you mean 'sqrt'"),
        ("@dist(ego) > 0", "dist(point, shape)"),
        ("@dist(box(0,0,1,1), box(3,3,1,1)) > 0", "point or a circle"),
        ("x > @0 / 0", "no value"),
        ("x > 0 @/* open", "*/"),
        ("next @> 0", "`next`"),
        ("__import__(@'os')", "unexpected"),
        ("G[100ms, @500] x > 0", "give this one a unit"),
        ("G @x => 3", "'>='"),
        ("@finally x > 0", "did you mean 'eventually'"),
        ("@ln(x) > 0", "did you mean 'log'"),
        ("require @keep-apart: x > 0", "one word"),
        ("float a @= 0\nG a > 0", "const float"),
        ("@rules.stl", "Spec.load"),
    ],
)
def test_errors_point_at_the_cause(marked, words):
    before = marked[: marked.index("@")].split("\n")
    with pytest.raises(SpecError) as caught:
        Spec(marked.replace("@", ""))
    message, _, caret = str(caught.value).split("\n")
    assert message.startswith(f"line {len(before)}, column {len(before[-1]) + 1}: ")
    assert words in message
    assert caret == " " * (4 + len(before[-1])) + "^"


def test_unknown_signals_and_shapes_point_into_the_text():
    with pytest.raises(SpecError, match="line 2, column 8: unknown signal 'sped', did you mean 'speed'"):
        Spec("\nalways sped < 1").robustness({"speed": [0]})
    with pytest.raises(SpecError, match="column 13: unknown shape 'gaol', did you mean 'goal'"):
        Spec("inside(ego, gaol)").satisfied({name: [0] for name in ["ego.x", "ego.y", "goal.x", "goal.y"]})


def test_an_operator_letter_before_a_minus_is_explained():
    with pytest.raises(SpecError, match="if G is the operator"):
        Spec("G -x > 0").robustness({"x": [0]})


@pytest.mark.parametrize("method", ["robustness", "satisfied", "explain"])
def test_a_group_with_misnamed_members_is_not_empty(method):
    signals = {name: [0] for name in ["ego.x", "ego.y", "cars.a.x", "cars.a.y"]} | {"cars.count": [1]}
    with pytest.raises(SpecError, match=r"name them cars\.0\.x"):
        getattr(Spec("G dist(ego, cars) > 1"), method)(signals)


def test_a_bound_is_checked_only_if_its_formula_is_used():
    spec = Spec("spare := F[0, 0.5] x > 0\nrequire a: x > 0")
    with pytest.raises(SpecError, match="whole number"):
        spec["spare"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dt": 0}, "positive"),
        ({"dt": "0.1"}, "positive"),
        ({"ends": "episodes"}, "'cut' or 'episode'"),
        ({"params": {"gaps": 1}}, "did you mean 'gap'"),
        ({"params": {"gap": float("nan")}}, "must be a number"),
    ],
)
def test_bad_options(options, words):
    with pytest.raises(SpecError, match=words):
        Spec("param gap = 1\nx > gap", **options)


def test_limits():
    with pytest.raises(SpecError, match="1,000,000 characters"):
        Spec("x > 0" + " " * 10**6)
    with pytest.raises(SpecError, match="1000 deep"):
        Spec("(" * 1001 + "x > 0" + ")" * 1001)


def test_files(tmp_path):
    path = tmp_path / "rules.stl"
    with pytest.raises(SpecError, match="cannot read"):
        Spec.load(path)
    path.write_text("G x > 0", encoding="utf-16")
    with pytest.raises(SpecError, match="UTF-8"):
        Spec.load(path)
    path.write_text("G x > 0 and\n", encoding="utf-8-sig")
    with pytest.raises(SpecError, match=r"rules\.stl, line 1, column 12"):
        Spec.load(path)


WORDS = "G U X ( ) [ ] , : := = ; require param float x g.x 1 inf - * ^ < == and not -> true dist group ms [t] ` /* é"


@pytest.mark.filterwarnings("ignore:.*only the last formula")
@settings(max_examples=400)
@given(st.lists(st.sampled_from([*WORDS.split(), "\n", "x > 0", "[0, 1]"]) | st.text(max_size=2), max_size=9))
def test_any_text_gives_a_spec_or_a_spec_error(words):
    with contextlib.suppress(SpecError):
        assert Spec(" ".join(words)).names
