"""Input just past each limit that the docs state is refused with our error, and before much memory is taken."""

from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import stlgym
from stlgym import InputError, Spec, SpecError
from stlgym.cli.main import main
from stlgym.experiments.sweep.plan import plan_sweep
from stlgym.stl.logs.log import read_log
from stlgym.tracks import TrackPredictor, Tracks

HEADROOM = 2**30
REACH, SWEEP = "stlgym/ReachAvoid-v0", 'agents = ["ppo"]\nenvs = ["ReachAvoid-v0"]\n'
AREAS = "".join(f"shapes.s{k} = {{ radius = 0.1, overlap = true }}\n" for k in range(33))


@pytest.fixture(autouse=True)
def capped(tmp_path, monkeypatch):
    """Work in an empty folder, and on Linux with little more address space than the process has now."""
    monkeypatch.chdir(tmp_path)
    if not (usage := Path("/proc/self/statm")).exists():
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    cap = int(usage.read_text().split()[0]) * resource.getpagesize() + HEADROOM
    resource.setrlimit(resource.RLIMIT_AS, (cap if soft == resource.RLIM_INFINITY else min(cap, soft), hard))
    yield
    resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def file(text, name="input.toml"):
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


def group(size, name="p"):
    return f"group({', '.join(f'{name}{k}' for k in range(size))})"


def doubling(link):
    """Thirty names, each of which uses the last one twice: a small program, and a tree of 2^30 leaves."""
    return "p0 := speed > 1" + "".join(f"\np{k + 1} := {link.replace('P', f'p{k}')}" for k in range(30))


def scenario(text):
    return gym.make("stlgym/Scenario-v0", scenario=file(text), stl="always speed < 1")


class Sized(gym.Env):
    def __init__(self, observations=1, actions=1):
        self.observation_space, self.action_space = (gym.spaces.Box(-1, 1, (n,)) for n in (observations, actions))


def wrapped(steps=10, **sizes):
    return stlgym.STLWrapper(Sized(**sizes), "always x < 1", {"x": 0}, steps=steps)


def walk(rows):
    return Tracks({"time": np.arange(rows), "id": np.zeros(rows), "x": np.arange(rows), "y": np.zeros(rows)})


PAST_THE_LIMIT = {
    "text": (lambda: Spec("x > 0".ljust(1_000_001)), "1,000,000 characters"),
    "spec file": (lambda: Spec.load(file("x > 0".ljust(1_000_001))), "1,000,000 characters"),
    "brackets": (lambda: Spec("(" * 1001 + "x > 0" + ")" * 1001), "1000 deep"),
    "members": (lambda: Spec(f"dist(ego, {group(1001)}) > 0"), "1000 members"),
    "pairs": (lambda: Spec(f"dist({group(317)}, {group(316, 'q')}) > 0"), "100,000 pairs"),
    "columns": (lambda: read_log(file("x" + ",c" * 100_000 + "\n1", "a.csv"), Spec("x > 0")), "100,000 columns"),
    "title rows": (lambda: read_log(file("# title\n" * 200 + "x\n1\n", "a.csv"), Spec("x > 0")), "first 200 rows"),
    "inner window": (lambda: Spec("G F[0, 50000] G[0, 50001] x > 0").monitor(), "limit is 100,000"),
    "past window": (lambda: Spec("G O[0, 100001] x > 0").monitor(), "limit is 100,000"),
    "streams": (lambda: Spec("x > 0").monitor(batch=1_000_001), "1,000,000 streams"),
    "operators": (lambda: gym.make(REACH, stl="G " * 4097 + "speed > 1"), "4,096 operators"),
    "doubling goals": (lambda: gym.make(REACH, stl=doubling("F[0, 0.1] P and F[0, 0.2] P")), "4,096 operators"),
    "doubling choices": (lambda: gym.make(REACH, stl=doubling("(P or F speed > 2) and (P or F speed > 3)")), "4,096"),
    "shapes": (lambda: scenario("".join(f"shapes.s{k}.kind = 'point'\n" for k in range(257))), "limit is 256"),
    "movers": (lambda: scenario("movers.count = 257"), "256"),
    "steps": (lambda: scenario("steps = 100_001"), "100000"),
    "tasks": (lambda: scenario(f"shifts.tasks = [{'{},' * 65}]"), "64 tasks"),
    "length": (lambda: scenario("arena.width = 10_000.5"), "10000"),
    "digits": (lambda: scenario("steps = " + "9" * 5000), "1,000 digits"),
    "hex digits": (lambda: scenario("steps = 0x" + "f" * 5000), "1,000 digits"),
    "scenario file": (lambda: scenario("#" * 1_000_001), "1,000,000 bytes"),
    "areas": (lambda: stlgym.WorldModelAgent(scenario(AREAS)), "32 named areas"),
    "envs": (lambda: gym.make_vec(REACH, num_envs=1_000_001), "1,000,000"),
    "envs x steps": (lambda: gym.make_vec(REACH, num_envs=10_001, steps=100_000), "1,000,000,000"),
    "wrapper steps": (lambda: wrapped(steps=10_000_001), "10,000,000 steps"),
    "plans": (lambda: stlgym.WorldModelAgent(gym.make(REACH), planner={"plans": 1024, "horizon": 257}), "262,144"),
    "observations": (lambda: stlgym.WorldModelAgent(wrapped(observations=1025)), "1,024"),
    "actions": (lambda: stlgym.WorldModelAgent(wrapped(actions=129)), "128"),
    "episodes": (lambda: stlgym.evaluate(stlgym.OracleAgent(gym.make(REACH)), REACH, 1_000_001), "1,000,000"),
    "sweep file": (lambda: plan_sweep(file("#" * 1_000_001)), "1,000,000 bytes"),
    "runs": (lambda: plan_sweep(file(f"{SWEEP}seeds = {list(range(10_001))}")), "10,000"),
    "variant": (lambda: plan_sweep(file(f"{SWEEP}seeds = [0]\n[variants.{'v' * 81}]")), "80"),
    "fit": (lambda: TrackPredictor(history=1000, horizon=1000).fit(walk(50_001)), "pass 50,000"),
    "samples": (lambda: TrackPredictor().predict(walk(30), 20, samples=2001), "2,000"),
    "resampled": (lambda: walk(3).resample(2 / 20_000_001), "20,000,000 rows"),
}


@pytest.mark.parametrize("limit", PAST_THE_LIMIT)
def test_input_past_a_limit_is_refused(limit):
    attempt, words = PAST_THE_LIMIT[limit]
    with pytest.raises(InputError, match=words):
        attempt()


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("record ReachAvoid --out a.csv --episodes 1000001", "1,000,000"),
        ("record ReachAvoid --out a.npz --episodes 60000", "an NPZ holds at most"),
        ("render ReachAvoid --out a.gif --fps 50.5", "at most 50"),
    ],
)
def test_a_command_past_a_limit_is_refused(command, words, capsys):
    assert main(command.split()) == 2
    assert words in capsys.readouterr().err
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("constant", "words"),
    [
        ("lower.MAX_NODES", "50 logical"),
        ("arithmetic.MAX_TERMS", "50 arithmetic"),
        ("online.circuit.MAX_GATES", "50 operations a step"),
        ("online.sheet.MAX_TERMS", "reward needs over 50 "),
    ],
)
def test_operations_are_counted_as_they_are_made(constant, words, monkeypatch):
    """Reaching the true limits takes seconds, so they are lowered."""
    monkeypatch.setattr(f"stlgym.stl.{constant}", 50)
    with pytest.raises(SpecError, match=words):
        gym.make(REACH, stl=" and ".join(f"G F[0, 9] speed > {k}.5" for k in range(60)))
