"""The models of the gate's experiment. Each is fitted to one recording, and then forecasts others."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from gate_tracks import CROSSING, DT, HORIZON, ORIGINS, RULES, SAMPLES, STEPS, Forecast, Recording
from torch import Tensor, nn

from stlgym.agents.mover_config import MoverConfig
from stlgym.agents.mover_motion import Pose
from stlgym.agents.mover_network import INPUT_GAIN, MoverNetwork
from stlgym.agents.mover_replay import Windows
from stlgym.agents.mover_training import FORECAST_WEIGHT, FUTURES, Optimiser, energy_score, losses
from stlgym.nn.gate import STLGate
from stlgym.nn.mixture import GRUMixture, MixtureState

CONFIG = MoverConfig(decide_every=0.2, forecast=8, look_ahead=0.8, look_every=0.2, rule_weight=1.0)
RULE_WEIGHT = 0.1  # lambda, for GRU experts
STRIDE = 4  # steps between the look-aheads of GRU experts, and between the points that their forecast is scored at
RAYS = torch.linspace(-math.pi / 3, math.pi / 3, 7)  # the range sensors' angles


class Learned:
    """Every learned model gets the same windows in the same order, the same two task losses and the same schedule."""

    network: nn.Module
    config: MoverConfig

    def fit(self, data: Recording, seed: int, updates: int) -> None:
        config, picks, draws = self.config, np.random.default_rng([seed, 0]), np.random.default_rng([seed, 1])
        optimiser = Optimiser(self.network)
        steps = np.arange(config.burn_in + config.window + config.forecast * round(config.decide_every / DT))[:, None]
        sightings = np.argwhere(data.seen[: STEPS + 1])
        for update in range(updates):
            start, track = picks.choice(sightings, config.batch).T
            static = {name: value[track] for name, value in data.static.items()}
            windows = Windows(data.positions[start + steps, track], data.seen[start + steps, track], static)
            optimiser.descend(self.loss(windows, draws), config.learning_rate * min(1, 2 * (1 - update / updates)))


class Manoeuvres(Learned):
    """The agent's form: one GRU, and four experts that each hand a manoeuvre to an IMM filter."""

    def __init__(self, kind: type[MoverNetwork] = MoverNetwork, **changes) -> None:
        self.config = replace(CONFIG, **changes)
        self.network = kind(DT, self.config)
        self.network.set_rules(RULES)

    def loss(self, windows: Windows, rng: np.random.Generator) -> Tensor:
        return sum(losses(self.network, windows, rng).values())

    @torch.inference_mode()
    def forecast(self, data: Recording) -> Forecast:
        network, rng, rows = self.network, np.random.default_rng(0), data.seen.shape[1]
        network.set_rules(data.rules)
        positions, seen = network.tensor(data.positions.swapaxes(1, 2)), network.tensor(data.seen)
        tracks, scene, steps, futures = network.begin(positions[0]), network.scene(data.static), [], []
        for t in range(1, STEPS + 1):
            blind = network.observe(tracks, positions[t], 0 * seen[t], scene)[0]
            tracks, joint = network.observe(tracks, positions[t], seen[t], scene)
            steps.append((blind.state()[:2].T, joint.logsumexp(0), tracks.log_modes.exp().T))
            if t in ORIGINS:  # sample 0 is not random, and is left out
                draws = network.draw(np.array([t], np.uint64), rows, HORIZON, 1 + SAMPLES)
                uniforms = draws.modes.unflatten(1, (rows, -1))[..., 1:]
                uniforms.copy_(network.tensor(rng.random(uniforms.shape)))  # independent samples
                futures.append(network.imagine(tracks, scene, draws).paths[:, :HORIZON, :, 1:].permute(1, 2, 3, 0))
        return _collect(steps, futures)


class FixedNetwork(MoverNetwork):
    """An IMM Kalman filter: its manoeuvres, transitions and noises are fitted, and depend on nothing."""

    def __init__(self, dt: float, config: MoverConfig) -> None:
        super().__init__(dt, config)
        for part in (self.cell, self.head, self.by_speed):  # the last two are 0
            part.requires_grad_(False)


class RangeNetwork(MoverNetwork):
    """Its GRU reads seven range sensors, which see the arena's edge and the hazards."""

    def __init__(self, dt: float, config: MoverConfig) -> None:
        super().__init__(dt, config)
        self.cell = nn.GRUCell(self.cell.input_size - 4 + len(RAYS), config.hidden)

    def scene(self, static: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
        return {name: self.tensor(value).unsqueeze(-1) for name, value in static.items()}

    def _look(self, pose: Pose, manoeuvres: Tensor, scene: dict[str, Tensor]) -> tuple[None, Tensor]:
        layouts = len(scene["arena.w"])
        x, y, heading, speed = (value.detach().view(layouts, -1) for value in (*pose.position, *pose[1:]))
        angle = heading + RAYS.to(x.device)[:, None, None]  # [rays,layouts,B/layouts]
        cos, sin = angle.cos(), angle.sin()
        ranges = torch.minimum(
            (scene["arena.w"] / 2 - x * cos.sign()) / (cos.abs() + 1e-6),
            (scene["arena.h"] / 2 - y * sin.sign()) / (sin.abs() + 1e-6),
        )
        for name in (name.removesuffix(".r") for name in scene if name.startswith("hazards") and name.endswith(".r")):
            dx, dy = scene[f"{name}.x"] - x, scene[f"{name}.y"] - y
            ahead = dx * cos + dy * sin
            chord = ahead.square() + (scene[f"{name}.r"].square() - dx * dx - dy * dy)
            ranges = torch.where((chord > 0) & (ahead > 0), torch.minimum(ranges, ahead - chord.relu().sqrt()), ranges)
        margin = ranges - (0.5 + 0.7 * speed)  # the best of six encodings on validation data
        return None, 2 * INPUT_GAIN * torch.sigmoid(-2 * margin.flatten(1))


class Recurrent(Learned):
    """The literal form: a GRU for each expert, and a blended hidden state."""

    def __init__(self, rules=RULES, rule_weight: float = RULE_WEIGHT, learning_rate: float = 0.01, **options) -> None:
        self.config, self.rule_weight = MoverConfig(learning_rate=learning_rate), rule_weight
        self.network = GRUMixture(STLGate(rules, beta=5.0, softness=0.2), DT, **options)

    def loss(self, windows: Windows, rng: np.random.Generator) -> Tensor:
        positions, seen, static = self._tensors(windows)
        config, state, steps = self.config, self.network.begin(positions[0]), []
        now = config.burn_in + config.window - 1
        for t in range(1, now + 1):
            with torch.set_grad_enabled(t >= config.burn_in):
                steps.append(self.network(state, positions[t], seen[t], static))
            state = steps[-1].state
        paths, chances = self._sample(state, static, config.forecast * STRIDE, FUTURES, rng)
        ends, later = slice(STRIDE - 1, None, STRIDE), slice(now + STRIDE, None, STRIDE)
        scores = energy_score(paths[ends].permute(0, 3, 1, 2), chances[ends], positions[later].mT)
        seconds = torch.arange(1, config.forecast + 1, device=seen.device)[:, None] * STRIDE * DT
        forecast = FORECAST_WEIGHT * (scores * seen[later] / seconds).mean()
        return self.network.loss(steps[-config.window :], self.rule_weight) + forecast

    @torch.inference_mode()
    def forecast(self, data: Recording) -> Forecast:
        network, rng = self.network, np.random.default_rng(0)
        network.gate.set_specs(data.rules if network.gate.specs else None)
        positions, seen, static = self._tensors(data)
        state, steps, futures = network.begin(positions[0]), [], []
        for t in range(1, STEPS + 1):
            state, prediction, log_evidence, _ = network(state, positions[t], seen[t], static)
            steps.append((prediction, log_evidence, state.belief))
            if t in ORIGINS:
                futures.append(self._sample(state, static, HORIZON, SAMPLES, rng)[0])
        forecast = _collect(steps, futures)
        return forecast if network.experts > 1 else forecast._replace(beliefs=None)

    def _tensors(self, data: Recording | Windows) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        tensor = partial(torch.tensor, device=self.network.log_drift.device)
        return tensor(data.positions), tensor(data.seen), {name: tensor(value) for name, value in data.static.items()}

    def _sample(self, state: MixtureState, static: dict[str, Tensor], steps: int, samples: int, rng) -> tuple:
        """Positions [steps,B,S,2] and log chances [steps,B,S]."""
        state = MixtureState(*(part.repeat_interleave(samples, 0) for part in state))
        static = {name: value.repeat_interleave(samples) for name, value in static.items()}
        shape = (steps, len(state.belief))
        draws = rng.random(shape, np.float32), rng.standard_normal((*shape, 2), np.float32)
        draws = tuple(torch.from_numpy(draw).to(state.belief.device) for draw in draws)
        futures = self.network.imagine(state, static, steps, draws, look_every=STRIDE)
        return tuple(part.unflatten(1, (-1, samples)) for part in futures)


class ConstantVelocity:
    """A Kalman filter that knows the sensor's noise. Its random change of velocity is fitted by likelihood."""

    network = None

    def fit(self, data: Recording, seed: int, updates: int) -> None:
        self.drift = max(np.geomspace(0.1, 1, 9), key=lambda drift: self._filter(data, drift)[1].sum())

    def forecast(self, data: Recording) -> Forecast:
        predictions, log_evidence, means = self._filter(data, self.drift)
        position, velocity = np.moveaxis(means[[t - 1 for t in ORIGINS], None, :, None], -1, 0)  # [origins,1,R,1,2]
        kicks = np.random.default_rng(0).normal(0, self.drift, (len(ORIGINS), HORIZON, means.shape[1], SAMPLES, 2))
        return Forecast(predictions, log_evidence, None, position + DT * (velocity + kicks.cumsum(1)).cumsum(1))

    def _filter(self, data: Recording, drift: float) -> tuple[np.ndarray, ...]:
        motion, kick, noise = np.array([[1, DT], [0, 1]]), np.array([[DT], [1]]) * drift, CROSSING.sensing.noise**2
        mean = np.stack([data.positions[0], np.zeros_like(data.positions[0])], -1)  # [R,axis,2]
        covariance, steps = np.tile(np.diag([noise, 4.0]), (len(mean), 1, 1)), []
        for position, seen in zip(data.positions[1 : STEPS + 1], data.seen[1:], strict=False):
            mean, covariance = mean @ motion.T, motion @ covariance @ motion.T + kick @ kick.T
            prediction, variance = mean[..., 0], covariance[:, 0, 0] + noise
            gap, gain = position - prediction, covariance[:, 0] * (seen / variance)[:, None]
            log_evidence = -0.5 * np.square(gap).sum(-1) / variance - np.log(2 * math.pi * variance)
            mean, covariance = mean + gap[..., None] * gain[:, None], covariance - gain[..., None] * covariance[:, :1]
            steps.append((prediction, log_evidence * seen, mean))
        return tuple(map(np.array, zip(*steps, strict=True)))


class Oracle:
    """The simulator itself, from the true state and modes. No model's expected error can be lower."""

    network = None

    def fit(self, data: Recording, seed: int, updates: int) -> None:
        """It has nothing to learn."""

    def forecast(self, data: Recording) -> Forecast:
        return Forecast(None, None, None, data.oracle)


def _collect(steps: list[tuple[Tensor, ...]], futures: list[Tensor]) -> Forecast:
    return Forecast(*(torch.stack(list(parts)).numpy(force=True) for parts in (*zip(*steps, strict=True), futures)))


SOFTMAX, RANGE = "Softmax gate", "Softmax gate, range sensors"
CAPPED, RECURRENT = "STL gate, capped", "STL gate, capped, GRU experts"
UNCAPPED, BIAS_ONLY, ORACLE = "STL gate, uncapped", "STL gate, capped, bias only", "True dynamics"
MODELS = {
    "Constant velocity": ConstantVelocity,
    "IMM": partial(Manoeuvres, FixedNetwork, gate=False),
    "Single GRU": partial(Recurrent, None, experts=1, hidden=32),
    SOFTMAX: partial(Manoeuvres, gate=False),
    RANGE: partial(Manoeuvres, RangeNetwork, gate=False, learning_rate=0.03),
    UNCAPPED: partial(Manoeuvres, capped=False),
    CAPPED: Manoeuvres,
    BIAS_ONLY: partial(Manoeuvres, rules_in_state=False, rule_weight=0.0),
    RECURRENT: Recurrent,
    ORACLE: Oracle,
}
