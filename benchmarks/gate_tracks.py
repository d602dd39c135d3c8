"""The simulated tracks of the gate's experiment, and what is measured on them. R counts tracks."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stlgym.sim.loading import load_scenario
from stlgym.sim.percept import read_observation
from stlgym.sim.simulator import Simulator
from stlgym.sim.state import LEFT
from stlgym.stl.spec import Spec

CROSSING = load_scenario("crossing")
DT, RULES = CROSSING.dt, Spec(CROSSING.mover_rules, dt=CROSSING.dt)
STEPS, HORIZON, SAMPLES = 100, 50, 8
ORIGINS = (20, 60, 100)  # the steps at which futures are drawn
SETTLED = 10  # steps before the filter is measured
LAYOUTS = {"train": 64, "test": 48, "validation": 96}
NEAR, PATIENCE = (
    0.5,
    10,
)  # the robustness below which a mover is near the boundary; the steps for which a delay is counted

WIDER = 0.4  # m, added to the movers' berth
ZONE = {"radius": [1.0, 1.4], "x": [-3.5, 3.5], "y": [-3, 3], "clearance": 1.8, "obstacle": True}
CASES = {  # what changes in Crossing, and the rules that then describe its movers
    "follow": ({}, RULES.text),
    "zone": ({"shapes": {"zone": ZONE}}, f"{RULES.text} and always not inside(self, zone)"),
    "berth": (
        {"movers": {"berth": CROSSING.movers.berth + WIDER}},
        f"always (dist(self, arena) < -{WIDER} and dist(self, hazards) > {WIDER})",
    ),
    "reckless": ({"reckless": 1.0}, RULES.text),
    "fifth": ({"reckless": 0.2}, RULES.text),
}


class Recording(NamedTuple):
    """The movers of a layout lie side by side."""

    truth: np.ndarray  # [T,R,2]
    positions: np.ndarray  # [T,R,2]
    seen: np.ndarray  # [T,R] bool
    modes: np.ndarray  # [T,R]: the one that brought the mover here
    ahead: np.ndarray  # [T,R]: the robustness of going straight on for 0.9 s from the true state
    scored: np.ndarray  # [R] bool: the tracks that are measured
    static: dict[str, np.ndarray]  # signal name -> [R]
    rules: Spec
    oracle: np.ndarray  # [origins,H,R,S,2]: futures from the true state and dynamics, with other random draws

    def rewired(self) -> "Recording":
        """With the changed rule built into the shapes that range sensors see, as an engineer might do."""
        static = {name.replace("zone", "hazards.zone"): value for name, value in self.static.items()}
        if "zone.r" not in self.static:
            static |= {name: value + WIDER for name, value in static.items() if name.endswith(".r")}
            static |= {name: static[name] - 2 * WIDER for name in ("arena.w", "arena.h")}
        return self._replace(static=static)


class Forecast(NamedTuple):
    """What a model made of a recording. Row t of the first three belongs to step t + 1."""

    predictions: np.ndarray | None  # [STEPS,R,2], from the sightings before that step
    log_evidence: np.ndarray | None  # [STEPS,R]
    beliefs: np.ndarray | None  # [STEPS,R,4], over cruise, accelerate, left and right
    futures: np.ndarray  # [origins,H,R,S,2]


@lru_cache(maxsize=16)
def record(case: str, split: str, seed: int, dropout: float = CROSSING.sensing.dropout) -> Recording:
    """No two splits or seeds share a layout."""
    changes, text = CASES[case]
    scenario, layouts, rules = load_scenario(CROSSING, dropout=dropout, **changes), LAYOUTS[split], Spec(text, dt=DT)
    simulator, names = Simulator(scenario, layouts), scenario.mover_names
    simulator.reset(1_000_000 * list(LAYOUTS).index(split) + 1000 * seed)
    fields, frames, oracle = ("x", "y", "cos", "sin", "speed", "mode", "reckless"), [], []
    for t in range(STEPS + HORIZON + 1):
        percept, signals = read_observation(scenario, simulator.observe()), simulator.signals()
        state = [np.stack([signals[f"{name}.{field}"] for name in names], 1).ravel() for field in fields]
        frames.append((percept.movers.reshape(-1, 2), percept.seen.ravel(), *state))
        if t in ORIGINS:
            oracle.append(np.hstack([simulator.imagine_movers(row, HORIZON, SAMPLES, t) for row in range(layouts)]))
        simulator.step(np.zeros((layouts, 2)))
    positions, seen, x, y, cos, sin, speed, modes, reckless = map(np.array, zip(*frames, strict=True))
    static = {name: value.repeat(len(names)) for name, value in percept.static.items()}
    reach = speed[..., None] * DT * np.arange(1, 10, dtype=np.float32)
    ahead = rules.robustness(
        _signals(static, x[..., None] + cos[..., None] * reach, y[..., None] + sin[..., None] * reach)
    )
    scored = reckless[0] > 0 if case == "fifth" else np.ones(x.shape[1], bool)
    futures = np.array(oracle).swapaxes(-1, -2)
    return Recording(np.stack([x, y], -1), positions, seen, modes.astype(int), ahead, scored, static, rules, futures)


def measure(forecast: Forecast, data: Recording) -> dict[str, float]:
    scores = _future_scores(forecast.futures, data)
    now, kept = slice(SETTLED, STEPS + 1), data.scored
    if forecast.predictions is not None:
        error = np.square(forecast.predictions[SETTLED - 1 :] - data.truth[now]).sum(-1)
        scores["one_step_mse"] = error[:, kept].mean()
        scores["log_likelihood"] = forecast.log_evidence[SETTLED - 1 :][data.seen[now] & kept].mean()
    if forecast.beliefs is not None:
        before = data.ahead[SETTLED - 1 : STEPS, kept]
        scores |= _belief_scores(forecast.beliefs[SETTLED - 1 :, kept], data.modes[now][:, kept], before)
    return {name: float(score) for name, score in scores.items()}


def _future_scores(futures: np.ndarray, data: Recording) -> dict[str, float]:
    """The squared error of the model's mean forecast. The mean of S samples adds variance / S, which is taken off."""
    truth = np.array([data.truth[t + 1 : t + 1 + HORIZON] for t in ORIGINS])
    error = np.square(futures.mean(3) - truth).sum(-1) - futures.var(3, ddof=1).sum(-1) / SAMPLES
    x, y = futures.transpose(4, 0, 3, 2, 1)  # [origins,S,R,H]
    broken = ~data.rules.satisfied(_signals(data.static, x, y))
    return {"mse_50": error[..., data.scored].mean(), "breaking": 100 * broken[..., data.scored].mean()}


def _belief_scores(beliefs: np.ndarray, modes: np.ndarray, ahead: np.ndarray) -> dict[str, float]:
    """Cruising and accelerating count as one mode, straight, because at top speed nothing tells them apart."""
    guess = np.concatenate([beliefs[..., :2].sum(-1, keepdims=True), beliefs[..., 2:]], -1).argmax(-1)
    true = np.where(modes < LEFT, 0, modes - 1)  # straight, left, right
    runs, guesses = (np.lib.stride_tricks.sliding_window_view(each[1:], PATIENCE, 0) for each in (true, guess))
    lasts = np.logical_and.accumulate(runs == runs[..., :1], -1)  # [T',R,PATIENCE]: the mode has not changed again
    wrong, starts = lasts & (guesses != runs), len(runs)
    delay = np.logical_and.accumulate(wrong, -1).sum(-1)
    turns, near = (runs[..., 0] > 0) & (runs[..., 0] != true[:starts]), ahead[1 : starts + 1] < NEAR
    scores = {
        "delay_near": delay[turns & near].mean(),
        "delay_elsewhere": delay[turns & ~near].mean(),
        "too_early": 100 * (guess > 0)[1:][(true[1:] == 0) & (true[:-1] == 0) & (ahead[1:] < 2 * NEAR)].mean(),
    }
    ploughs_on = (runs[..., 0] == 0) & (ahead[1 : starts + 1] < 0) & (ahead[:starts] >= 0)
    if ploughs_on.any():
        scores["catch_up"] = (wrong * np.arange(1, PATIENCE + 1)).max(-1)[ploughs_on].mean()
    return scores


def _signals(static: dict[str, np.ndarray], x: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray]:
    """For paths [...,R,H]."""
    return {name: np.broadcast_to(value[:, None], x.shape[-2:]) for name, value in static.items()} | {
        "self.x": x,
        "self.y": y,
    }
