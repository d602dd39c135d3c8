import numpy as np
import pytest

from stlgym import ScenarioError
from stlgym.sim.loading import load_scenario
from stlgym.sim.simulator import Simulator

CLEAN = 'stl = "always speed < 1"\n[shapes.goal]\nradius = 0.5\n'


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "mine.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stepz = 3", r"stepz: unknown key, did you mean 'steps'"),
        ("[shapes.goal]\nraduis = 1", r"shapes.goal.raduis: unknown key, did you mean 'radius'"),
        ("[movers]\nCount = 1", r"movers.Count: unknown key, did you mean 'count'"),
        ("[arena]\nsteps = 5", r"arena.steps: unknown key here: move it above"),
        ("[vehicle]\nzzz = 1", r"vehicle.zzz: unknown key: choose from kind, top_speed"),
        ('steps = "200"', r"steps: must be a whole number, without quotes, but is '200'"),
        ("steps = true", r"steps: must be a whole number"),
        ("steps = 100001", r"steps: must be less than or equal to 100000"),
        ('[vehicle]\nkind = "boat"', r"vehicle.kind: must be 'point' or 'car', but is 'boat'"),
        ("[vehicle]\nmass = nan", r"vehicle.mass: must be a finite number"),
        ("[vehicle]\nwind = [1]", r"vehicle.wind: must be a list of two numbers"),
        ("[sensing]\ndropout = 20", r"sensing.dropout: must be less than or equal to 1, but is 20"),
        ("[movers]\nspeed = [3, 1]", r"movers.speed: a range is \[low, high\]: write \[1, 3\]"),
        ("[movers]\ncount = 257", r"movers.count: must be less than or equal to 256"),
        ("movers = 8", r"movers: must be a table"),
        ("[shapes.goal]", r"shapes.goal: a circle needs a radius"),
        ("[shapes.goal]\nwidth = 1", r'shapes.goal: a circle has no width: remove it, or write kind = "box"'),
        ("[shapes.speed]\nradius = 1", r"shapes.speed: 'speed' is the name of something built in"),
        ('[shapes."my goal"]\nradius = 1', r"'my goal' cannot be written in a spec"),
        ("[shapes.a]\nradius = 1\nat = [0, 0]\nx = 1", r"shapes.a: at and x both say where"),
        ("[shapes.a]\nradius = 1\nat = [[0, 0], [1, 1]]", r"shapes.a: at lists 2 centres: write count = 2"),
        (CLEAN + '[shapes.h]\nradius = 1\nbetween = ["ego", "gaol"]', r"shapes.h.between: .*did you mean 'goal'"),
        ("[battery]", r"battery.charger: there is no shape 'charger': add \[shapes.charger\]"),
        ("[shapes.a]\nradius = 1\ncount = 200\n[shapes.b]\nradius = 1\ncount = 200", r"400 in all, .* limit is 256"),
        ('stl = "crosing.stl"', r"stl: there is no file 'crosing.stl' .*did you mean 'crossing.stl'"),
        ("dt = 0.1\nsteps =\xa03", r"line 2.*steps =\\xa03"),
        ("steps = = 3", r"not valid TOML.*line 1"),
        ("a = " + "[" * 5000, r"nested too deeply|not valid TOML"),
        (CLEAN.encode("utf-16"), r"not UTF-8"),
    ],
)
def test_a_mistake_names_the_file_the_field_and_the_fix(write, text, message):
    with pytest.raises(ScenarioError, match=f"mine.toml: .*({message})"):
        load_scenario(write(text))


@pytest.mark.parametrize("saved", [CLEAN.encode("utf-8-sig"), CLEAN.replace("\n", "\r\n")])
def test_a_file_saved_on_windows_reads_the_same(write, saved):
    assert load_scenario(write(saved)) == load_scenario(write(CLEAN))


def test_a_spec_beside_the_scenario_comes_before_the_catalogues(write, tmp_path):
    path = write('stl = "crossing.stl"')
    assert load_scenario(path).stl == load_scenario("crossing").stl
    (tmp_path / "crossing.stl").write_text("always speed < 1")
    assert load_scenario(path).stl == str((tmp_path / "crossing.stl").resolve())


def test_a_spec_beside_the_scenario_may_have_any_suffix(write, tmp_path):
    (tmp_path / "rules.txt").write_text("always speed < 1")
    assert load_scenario(write('stl = "rules.txt"')).stl == str((tmp_path / "rules.txt").resolve())


def test_keywords_replace_only_what_they_name():
    own = load_scenario("crossing")
    changed = load_scenario(own, mover_speed=2, movers=np.int64(20), dropout=0.5, hazards=1, vehicle={"mass": 2})
    assert (changed.movers.count, changed.movers.speed) == (20, (own.movers.speed[0], 2))
    assert (changed.sensing.dropout, changed.sensing.noise) == (0.5, own.sensing.noise)
    assert changed.shapes["hazards"] == own.shapes["hazards"].model_copy(update={"count": 1})
    assert changed.vehicle == own.vehicle.model_copy(update={"mass": 2})
    assert load_scenario("escort", reckless=1).leader.reckless == 1
    assert load_scenario("reach_avoid", reckless=1, movers=2).movers.reckless == 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dropuot": 0.1}, "unknown keyword 'dropuot', did you mean 'dropout'"),
        ({"dropout": 2}, "with the keywords dropout: sensing.dropout: must be"),
        ({"reckless": 0.2}, "has no movers for reckless= to change"),
    ],
)
def test_bad_keywords(keywords, message):
    with pytest.raises(ScenarioError, match=message):
        load_scenario("reach_avoid", **keywords)


@pytest.mark.parametrize(
    ("keywords", "stuck"),
    [
        ({"hazards": 200}, r"shapes.hazards.\d+"),
        ({"goal": {"radius": 50}}, "shapes.goal"),
        ({"movers": {"distance": [90, 99]}}, "movers.0"),
    ],
)
def test_an_impossible_layout_is_refused_when_the_simulator_is_made(keywords, stuck):
    with pytest.raises(ScenarioError, match=f"crossing.toml: the layout cannot be drawn, as {stuck} finds no room"):
        Simulator(load_scenario("crossing", **keywords))
