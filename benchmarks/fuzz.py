"""Fuzz the spec parser and the scenario loader: each input must give a result or an InputError.

python benchmarks/fuzz.py --seconds 150

A spec goes on to the engines, `explain` and the monitor, which must agree. A scenario goes on to a reset, steps and
a frame, and its observations must lie in their space. With the same seed, `--case N` repeats one input.
"""

import resource
import signal
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

import gymnasium as gym
import numpy as np
import tyro
from fuzz_inputs import SCENARIOS, SPECS, damage_bytes, scenario_text, spec_text

import stlgym

PATIENCE = 5  # CPU seconds after which an input counts as a hang
MEMORY = 4 * 2**30
SHAPES = {"ego": "xy", "goal": "xyr", "arena": "xywh", "movers.0": "xy", "movers.1": "xy", "leader": "xy"}
SHAPES |= dict.fromkeys(["a", "b", "c", "key", "zone", "charger", "ice", "mud"], "xyr")
SIGNALS = ["x", "y", "speed", "battery", "ego.mode", *(f"{name}.{part}" for name in SHAPES for part in SHAPES[name])]


def try_spec(path: Path, rng: Random) -> None:
    spec = stlgym.Spec.load(path, dt=rng.choice([1, 0.5, 0.1]), ends=rng.choice(["cut", "episode"]))
    steps, levels = rng.choice([1, 2, 7, 70]), [0.5, 1, 2, 3, *rng.choice([[], [0, -1]])]  # few, so that ties occur
    values = np.random.default_rng(rng.getrandbits(32)).choice(levels, (len(SIGNALS), steps))
    signals = dict(zip(SIGNALS, values, strict=True)) | {"hazards.count": np.zeros(steps)}
    robustness, satisfied = spec.robustness(signals), spec.satisfied(signals)
    assert robustness == spec.trace(signals)[0], "robustness and trace differ"
    assert robustness == 0 or satisfied == (robustness > 0), "the verdict contradicts the robustness"
    assert not np.isnan(spec.robustness(signals, tau=0.1)), "the smooth value is NaN"
    explanation = spec.explain(signals)
    assert str(explanation) and explanation.to_dict() and spec.horizons and spec.remarks
    try:
        parts = [spec[name].satisfied(signals) for name in spec.names]
    except stlgym.InputError as error:
        raise AssertionError(f"a requirement is refused on its own: {error}") from None
    assert parts == [finding.satisfied for finding in explanation], "explain gives other verdicts"
    with suppress(stlgym.SpecError):  # the monitor has limits of its own
        monitor = spec.monitor(steps=rng.choice([None, steps, steps]))
        for step in range(steps):
            verdict = monitor.update({name: column[step] for name, column in signals.items()})
            assert verdict in (None, satisfied), "the monitor gives another verdict"
        lower, upper = monitor.bounds()
        assert lower <= monitor.finish() == robustness <= upper, "the monitor gives another robustness"


def try_scenario(path: Path, rng: Random) -> None:
    env = gym.make("stlgym/Scenario-v0", scenario=path, render_mode="rgb_array")
    assert env.reset(seed=rng.getrandbits(32))[0] in env.observation_space, "the first observation is out of its space"
    for _ in range(rng.choice([1, 10, 400])):
        observation, reward, ended, _, info = env.step([rng.choice([-1, 0, 0.3, 1]), rng.uniform(-1, 1)])
        assert np.isfinite([*observation, reward, info["cost"]]).all(), "a step gives a value that is not finite"
        if ended:
            assert info["is_success"] == env.unwrapped.stl.satisfied(env.unwrapped.signals()), "the verdicts differ"
            observation, _ = env.reset()
    assert observation in env.observation_space, "an observation is out of its space"
    assert rng.random() < 0.5 or env.render().any(), "the frame is black"


class Target(NamedTuple):
    write: Callable[[Random], str]
    shipped: list[str]
    attempt: Callable[[Path, Random], None]


TARGETS = {"spec": Target(spec_text, SPECS, try_spec), "scenario": Target(scenario_text, SCENARIOS, try_scenario)}
MUTATIONS = ("grammar", "bytes")  # in turn


def run_case(name: str, seed: int, case: int, path: Path) -> str:
    """Write input number `case` to `path` and try it. Gives "result" or "refused", or raises."""
    target, rng = TARGETS[name], Random(f"{name} {seed} {case}")
    data, other = target.write(rng).encode(), rng.choice(target.shipped).encode()
    path.write_bytes(damage_bytes(rng, rng.choice([data, other]), other) if case % 2 else data)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", UserWarning)  # ours
        try:
            target.attempt(path, rng)
        except stlgym.InputError:
            return "refused"
    return "result"


class Hang(BaseException):
    """No `except` in the package catches it."""


def _give_up(*_: object) -> None:
    raise Hang(f"no answer after {PATIENCE} CPU seconds")


def fuzz(name: str, seed: int, seconds: float, path: Path) -> Counter:
    """Counts by mutation and outcome. The first failure at each place in the code is printed."""
    counts, places, case = Counter(), set(), 0
    path.write_text({"spec": "always[0,9] (x > 0 until y > 0)", "scenario": SCENARIOS[0]}[name], encoding="utf-8")
    TARGETS[name].attempt(path, Random(0))  # loading or compiling the kernels is no hang
    signal.signal(signal.SIGPROF, _give_up)
    end = time.process_time() + seconds
    while time.process_time() < end:
        signal.setitimer(signal.ITIMER_PROF, PATIENCE)
        try:
            outcome = run_case(name, seed, case, path)
        except (Exception, Hang) as error:
            outcome, frame = "failed", traceback.extract_tb(error.__traceback__)[-1]
            if (place := f"{frame.filename}:{frame.lineno}") not in places:
                places.add(place)
                print(f"--targets {name} --seed {seed} --case {case}: {place}: {error!r:.200}", flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
        counts[MUTATIONS[case % 2], outcome] += 1
        case += 1
    return counts


def main(
    targets: tuple[Literal["spec", "scenario"], ...] = ("spec", "scenario"),
    seconds: float = 30,
    seed: int = 0,
    case: int | None = None,
) -> int:
    """Fuzz each target for `seconds` of CPU time. With `case`, print that one input and let its failure through."""
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    with TemporaryDirectory() as folder:
        path = Path(folder, "input")
        if case is not None:
            try:
                print(run_case(targets[0], seed, case, path))
            finally:
                print(path.read_text(encoding="utf-8", errors="backslashreplace"))
            return 0
        results = {name: fuzz(name, seed, seconds, path) for name in targets}
    print("| Input | Mutation | Gave a result | Refused with our error | Failed |\n|---|---|---|---|---|")
    for name, counts in results.items():
        for mutation in MUTATIONS:
            cells = (f"{counts[mutation, outcome]:,}" for outcome in ("result", "refused", "failed"))
            print(f"| {name} | {mutation} | {' | '.join(cells)} |")
    return int(any(counts[mutation, "failed"] for counts in results.values() for mutation in MUTATIONS))


if __name__ == "__main__":
    raise SystemExit(tyro.cli(main))
