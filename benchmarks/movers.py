"""How well the agent's model forecasts Crossing's movers on unseen layouts.  python benchmarks/movers.py"""

import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import tyro

from stlgym.agents.mover_model import MoverConfig, MoverModel
from stlgym.sim.loading import load_scenario
from stlgym.sim.percept import read_observation
from stlgym.sim.simulator import Simulator
from stlgym.stl.spec import Spec

STEPS, HORIZON, SAMPLES = 100, 20, 8
ORIGINS = range(10, STEPS + 1, 10)  # the steps at which a forecast is made
VALIDATION_SEED, TEST_SEED = 10_000, 20_000
VARIANTS = {
    "STL gate (default)": MoverConfig(),
    "STL gate, GRU blind to robustness": MoverConfig(rules_in_state=False),
    "beta = 0": MoverConfig(gate=False),
}


class Recording(NamedTuple):
    truth: np.ndarray  # [T,B,N,2]
    positions: np.ndarray  # [T,B,N,2]
    seen: np.ndarray  # [T,B,N]
    static: dict[str, np.ndarray]  # [B]
    oracle: np.ndarray  # forecasts [origins,B,H,N,2,S] from the true state, modes and dynamics


def record(scenario, layouts: int, seed: int) -> Recording:
    simulator = Simulator(scenario, layouts)
    simulator.reset(seed)
    frames, oracle = [], []
    for t in range(STEPS + HORIZON + 1):
        percept, signals = read_observation(scenario, simulator.observe()), simulator.signals()
        truth = np.array([[signals[f"{name}.{axis}"] for axis in "xy"] for name in scenario.mover_names])
        frames.append((truth.transpose(2, 0, 1), percept.movers, percept.seen))
        if t in ORIGINS:
            oracle.append([simulator.imagine_movers(row, HORIZON, SAMPLES, t) for row in range(layouts)])
        simulator.step(np.zeros((layouts, 2)))
    return Recording(*map(np.array, zip(*frames, strict=True)), percept.static, np.array(oracle))


def model_forecasts(model: MoverModel, data: Recording) -> np.ndarray:
    rng, belief, forecasts = np.random.default_rng(0), model.start(*data.seen.shape[1:]), []
    for t in range(STEPS + 1):
        belief = model.filter(belief, data.positions[t], data.seen[t], data.static, np.full(data.seen.shape[1], t == 0))
        if t in ORIGINS:
            forecasts.append(model.imagine(belief, data.static, HORIZON, SAMPLES, rng))
    return np.array(forecasts)


def kalman_forecasts(data: Recording, dt: float, noise: float, drift: float) -> np.ndarray:
    """Constant velocity, with a random change of `drift` m/s in each step. Sample 0 is the mean."""
    rng, forecasts = np.random.default_rng(0), []
    motion, kick = np.array([[1, dt], [0, 1]]), np.array([[dt], [1]]) * drift
    mean = np.stack([data.positions[0], np.zeros_like(data.positions[0])], -1)[..., None]  # [B,N,axis,2,1]
    covariance = np.diag([noise**2, 4.0])
    for t in range(1, STEPS + 1):
        mean, covariance = motion @ mean, motion @ covariance @ motion.T + kick @ kick.T
        gain = covariance[..., :1] / (covariance[..., :1, :1] + noise**2) * data.seen[t][..., None, None, None]
        mean = mean + gain * (data.positions[t][..., None, None] - mean[..., :1, :])
        covariance = covariance - gain * covariance[..., :1, :]
        if t in ORIGINS:
            draws = rng.normal(size=(1 + HORIZON, *mean.shape[:-1], SAMPLES)) * (np.arange(SAMPLES) > 0)
            states = [mean + np.linalg.cholesky(covariance) @ draws[0]]
            for draw in draws[1:]:
                states.append(motion @ states[-1] + kick * draw[..., :1, :])
            forecasts.append(np.stack(states[1:], 1)[..., 0, :])
    return np.array(forecasts)


def measure(forecasts: np.ndarray, data: Recording, rules: Spec) -> np.ndarray:
    """Sample 0's error at 10 and 20 steps, the best sample's, and the percentage of samples that break the rules."""
    truth = np.array([data.truth[t + 1 : t + 1 + HORIZON].swapaxes(0, 1) for t in ORIGINS])
    error = np.linalg.norm(forecasts - truth[..., None], axis=-2)[:, :, [9, 19]]  # [origins,B,2,N,S]
    x, y = forecasts.transpose(4, 0, 3, 5, 1, 2)  # [origins,N,S,B,H]
    static = {name: np.repeat(value[:, None], HORIZON, 1) for name, value in data.static.items()}
    broken = ~rules.satisfied(static | {"self.x": x, "self.y": y})
    return np.array([*error[..., 0].mean((0, 1, 3)), *error.min(-1).mean((0, 1, 3)), 100 * broken.mean()])


def milliseconds(model: MoverModel, data: Recording, batch: int) -> float:
    """The median CPU time of one filter and one imagine."""
    rng, belief, times = np.random.default_rng(0), model.start(batch, data.seen.shape[2]), []
    static = {name: value[:batch] for name, value in data.static.items()}
    for t in range(STEPS):
        begun = time.process_time()
        belief = model.filter(belief, data.positions[t, :batch], data.seen[t, :batch], static, np.full(batch, t == 0))
        model.imagine(belief, static, HORIZON, SAMPLES, rng)
        times.append(time.process_time() - begun)
    return 1000 * float(np.median(times))


def show(name: str, scores: np.ndarray, cost: str = " | ") -> None:
    print(f"| {name} | {' | '.join(f'{error:.2f}' for error in scores[:4])} | {scores[4]:.1f}% | {cost} |", flush=True)


@dataclass
class Benchmark:
    seeds: int = 3
    """Training runs of each model, each on its own episodes."""
    episodes: int = 20
    """Training episodes, of 100 steps."""
    updates: int = 15
    """Gradient steps after each episode."""
    reckless: float = 0.0
    """The share of movers that ignore the rules, in training and in the test."""

    def train(self, scenario, rules: Spec, config: MoverConfig, seed: int) -> tuple[MoverModel, float]:
        data = record(scenario, self.episodes, seed * self.episodes)
        model, begun = MoverModel(scenario.dt, rules, seed, "cpu", config), time.process_time()
        for row in range(self.episodes):
            static = {name: value[row] for name, value in data.static.items()}
            model.remember(data.positions[:STEPS, row], data.seen[:STEPS, row], static)
            model.update(self.updates)
        return model, time.process_time() - begun

    def run(self) -> None:
        torch.set_num_threads(1)
        scenario = load_scenario("crossing", reckless=self.reckless)
        rules, sensing = Spec(scenario.mover_rules, dt=scenario.dt), (scenario.dt, scenario.sensing.noise)
        validation, test = record(scenario, 30, VALIDATION_SEED), record(scenario, 100, TEST_SEED)
        print("| Model | Error at 1 s | At 2 s | Best of 8 at 1 s | At 2 s | Break the rules | Training | B=1, B=25 |")
        print("|---" * 8 + "|")
        drifts = np.geomspace(0.05, 3.2, 13)
        tried = np.array(
            [measure(kalman_forecasts(validation, *sensing, drift), validation, rules) for drift in drifts]
        )
        tested = [measure(kalman_forecasts(test, *sensing, drift), test, rules) for drift in drifts[tried.argmin(0)]]
        show("Constant-velocity Kalman filter", np.diag(tested))
        show(
            "STL gate, untrained", measure(model_forecasts(MoverModel(scenario.dt, rules, 0, "cpu"), test), test, rules)
        )
        for name, config in VARIANTS.items():
            models, seconds = zip(
                *(self.train(scenario, rules, config, seed) for seed in range(self.seeds)), strict=True
            )
            scores = np.mean([measure(model_forecasts(model, test), test, rules) for model in models], 0)
            calls = ", ".join(f"{milliseconds(models[0], test, batch):.1f}" for batch in (1, 25))
            show(name, scores, f"{np.mean(seconds):.0f} s | {calls} ms")
        show("True state and dynamics (random samples)", measure(test.oracle, test, rules))


if __name__ == "__main__":
    tyro.cli(Benchmark).run()
