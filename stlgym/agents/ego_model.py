"""The agent's model of its own vehicle: one small network for each task, chosen by the prototype router."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stlgym.agents import ego_kernels
from stlgym.agents.ego_fitting import NOISE, Replays, costs, fit
from stlgym.agents.ego_network import ACTION, STATE, EgoNetwork, Static, Stored, Windows
from stlgym.agents.routing import CALM_BATCH, GRACE, SCALE, WARY, DynamicsRouter, Evidence, Observed, Routing, Step
from stlgym.errors import InputError
from stlgym.nn.founding import Streams
from stlgym.nn.router import PrototypeRouter
from stlgym.sim.scenario import Scenario

__all__ = ["EgoConfig", "EgoModel", "Routing"]

Mask = np.ndarray

DELAY = 5  # steps that a transition waits before it trains, in case a shift had just begun
STORE_EVERY = 8  # of the transitions that an expert already predicts well
FIT_INTERVAL = (5, 100)  # steps between fits: the least, and the most that an expert with errors waits
LONG_FIT, SHORT_FIT = 10, 2  # Gauss-Newton steps
EXPLAINED = 0.1  # surprises are no new task if training on them leaves less than this share of their cost


@dataclass(frozen=True)
class EgoConfig:
    experts: int = 8
    """Slots for experts. When all are taken, a new one replaces the one unused the longest."""
    hidden: int = 8
    """Hidden units in each expert."""
    horizon: int = 3
    """The most steps in a training window."""
    replay: int = 256
    """Windows that each expert keeps."""
    ready_after: int = 20
    """Transitions that an expert needs before it is planned with. It is raw until it has had twice as many."""
    patience: int = 10
    """Surprising steps that no expert explains, before one is founded."""
    confirm: int = 3
    """Surprising steps that an old expert explains, before it is taken up."""
    margin: float = 5.0
    """The threshold of a surprise, in units of the expert's usual distance from its prototype."""
    resolution: float = 0.1
    """The least change of the vehicle's response that can be a new task, as a share of full thrust."""
    gamma: float | None = None
    """A fixed decay for the prototypes. None tunes it to the horizon."""

    def __post_init__(self) -> None:
        limits = {"experts": (1, 64), "hidden": (1, 256), "horizon": (1, 20), "replay": (64, 10_000)}
        for name, (low, high) in (limits | {"ready_after": (10, 10_000), "patience": (2, 1000)}).items():
            value = getattr(self, name)
            if not isinstance(value, int) or not low <= value <= high:
                raise InputError(f"the ego model's {name} must be a whole number from {low} to {high}, not {value!r}")


DEFAULT_CONFIG = EgoConfig()


class EgoModel(torch.nn.Module):
    """Learns the ego's dynamics from observed transitions alone, notices when they change, and forgets no task.

    States are x, y, vx, vy, cos, sin and battery. `static` maps each static shape's signals to arrays [B].
    It stays on the CPU, where a few hundred weights are quickest.
    """

    weights = Stored()  # [M, P]
    priors = Stored()  # [M, P]: the weights that each expert was founded with
    ages = Stored()  # [M]: the transitions that each expert has been given
    fitted_at = Stored()  # [M]: its age at its last fit
    missed = Stored()  # [M]: the sum of its errors since then, over the transitions that it predicted poorly

    def __init__(
        self, scenario: Scenario, seed: int = 0, device: Any = None, config: EgoConfig = DEFAULT_CONFIG
    ) -> None:
        super().__init__()
        self.scenario, self.config = scenario, config
        rng = np.random.default_rng(seed)
        self.network = EgoNetwork(scenario, config.hidden, rng)
        self.routes = DynamicsRouter(
            self.network.car,
            config.experts,
            config.gamma,
            rng,
            patience=config.patience,
            confirm=config.confirm,
            margin=config.margin,
            resolution=SCALE * config.resolution,
        )
        self.replays = Replays(config.experts, config.replay, config.horizon, self.network.features)
        self.weights, self.priors = (np.tile(self.network.initial, (config.experts, 1)) for _ in range(2))
        self.ages, self.fitted_at = np.zeros(config.experts, np.int64), np.zeros(config.experts, np.int64)
        self.missed = np.zeros(config.experts)

    @property
    def router(self) -> PrototypeRouter:
        return self.routes.founder.router

    @property
    def num_experts(self) -> int:
        """How many experts have been founded, counting the first from the start."""
        return max(1, int(self.router.founded.sum()))

    def start(self, batch: int = 1) -> Routing:
        """The routing of `batch` new streams, on the expert that was last active in training."""
        return self._routing(self.routes.founder.start(batch), self.routes.no_evidence(batch))

    def ready(self, routing: Routing) -> np.ndarray:
        """[B] bool: whether each stream's expert is good enough to plan with."""
        return self.fitted_at[routing.expert] >= self.config.ready_after

    def route(
        self, routing: Routing, before: np.ndarray, action: np.ndarray, after: np.ndarray, static: Static, valid: Mask
    ) -> Routing:
        """Follow one transition of B streams, and learn nothing. Rows where `valid` is False are skipped."""
        frames, rows = self._frames(routing, before, action, after, static, valid)
        if not self.fitted_at.any():
            return routing
        seen = self.routes.observe(self.network, self.weights, routing, frames, rows)
        if seen.points is None:
            return self._routing(seen.streams, seen.evidence)
        return self._routing(*self.routes.conclude(seen, self.routes.founder.follow(seen.streams, seen.points)))

    def learn(
        self, routing: Routing, before: np.ndarray, action: np.ndarray, after: np.ndarray, static: Static, valid: Mask
    ) -> Routing:
        """`route` for the one training stream (B = 1), which also stores, founds and trains."""
        if len(routing.expert) != 1:
            raise InputError(f"the ego model learns from one stream, not {len(routing.expert)}; route takes a batch")
        frames, rows = self._frames(routing, before, action, after, static, valid)
        if not rows[0]:
            return routing._replace(run=None)
        run, expert = frames[0], int(routing.expert[0])
        if routing.run is not None and (routing.run[-1, STATE] == run[0, STATE]).all():
            run = np.concatenate([routing.run[:-1], run])[-self.config.horizon - 1 :]
        if self.ages[expert] < 2 * self.config.ready_after:
            self._give(expert, [Step(run, error=1.0, surprising=False)])
            return self.start()._replace(run=run)
        seen = self.routes.observe(self.network, self.weights, routing, frames, rows)
        if seen.surprising[0] and not (routing.held and routing.held[-1].surprising):
            run = frames[0]  # no window reaches back across a shift
        return self._decide(routing, seen, (*routing.held, Step(run, seen.error.item(), seen.surprising.item())))

    def rollout(self, state: np.ndarray, actions: np.ndarray, expert: np.ndarray, static: Static) -> np.ndarray:
        """state [B, 7], actions [B, H, 2, K], expert [B] -> the states after each action, float32 [B, H, 7, K]."""
        batch, shape = len(state), np.shape(actions)
        if np.shape(state) != (batch, 7) or len(shape) != 4 or (shape[0], shape[2]) != (batch, 2) or not shape[1]:
            given = f"{list(np.shape(state))} and {list(shape)}"
            raise InputError(f"a rollout takes states [batch, 7] and actions [batch, steps, 2, plans], not {given}")
        if np.shape(expert) != (batch,):
            raise InputError(f"expert must have shape [{batch}], one for each row, not {list(np.shape(expert))}")
        ground = self.network.ground(self.scenario, static, batch)
        state, actions = (np.require(array, np.float32, ("C", "W")) for array in (state, actions))
        return ego_kernels.rollout(self.network.body, self.weights[expert], ground, state, actions)

    def _decide(self, routing: Routing, seen: Observed, held: tuple[Step, ...]) -> Routing:
        """Whose the held steps are: the active expert's, an old one's, a new one's, or nobody's yet."""
        expert, run, streams, evidence = int(routing.expert[0]), held[-1].frames, seen.streams, seen.evidence
        calm = routing.calm
        if seen.points is not None:
            if streams.lost == self.config.patience - 1 and self._explain(expert, held):
                return self.start()._replace(run=run)
            streams, parent = self.routes.founder.learn(streams, seen.points)
            if parent is not None:
                self._found(int(streams.expert), parent, held)
                return self.start()._replace(run=run)
            streams, evidence = self.routes.conclude(seen, streams)
            if streams.expert != expert:
                return self._routing(streams, evidence)
        elif evidence.quiet[0] == GRACE:
            calm += tuple(step.frames[-2:] for step in held[:-DELAY] if not step.surprising)
            if len(calm) >= min(CALM_BATCH, self.router.total_steps.item()):  # the first threshold is needed soon
                self.routes.absorb(self.network, self.weights[expert], expert, np.stack(calm))
                calm = ()
            self._give(expert, held[:-DELAY])
            held = held[-DELAY:]
        return self._routing(streams, evidence)._replace(held=held, run=run, calm=calm)

    def _explain(self, expert: int, held: tuple[Step, ...]) -> bool:
        """Train on the surprises if they contradict nothing that the expert knows, as on its first patch of ice."""
        weights, prior, known = self.weights[expert], self.priors[expert], self.replays.windows(expert)
        both = known.join(self._surprises(held))
        without, including = (costs(self.network, weights[None], prior, windows)[0] for windows in (known, both))
        trial = fit(self.network, weights, prior, both, LONG_FIT)
        if trial.cost - without > EXPLAINED * (including - without):
            return False
        self._adopt(expert, both, trial.weights, trial.leverage)
        return True

    def _found(self, expert: int, parent: int, held: tuple[Step, ...]) -> None:
        """Start `expert` as a copy of `parent`, and train it on the surprises alone."""
        self.weights[expert] = self.priors[expert] = self.weights[parent]
        windows = self._surprises(held)
        self.ages[expert] = min(len(windows.lengths), self.config.ready_after // 2)
        self._train(expert, windows, LONG_FIT)

    def _give(self, expert: int, steps: tuple[Step, ...] | list[Step]) -> None:
        """Store the steps that the expert can learn from, and train it when that is due."""
        ready_after = self.config.ready_after
        for step in steps:
            self.ages[expert] += 1
            age, poor = int(self.ages[expert]), step.error > NOISE
            self.missed[expert] += step.error * poor
            if poor or age % STORE_EVERY == 0:
                self.replays.add(expert, self._window(step.frames[-2 - age % self.config.horizon :]))
            # Large errors are worth a fit at once, and small ones when they have added up.
            waited, (least, most) = age - int(self.fitted_at[expert]), FIT_INTERVAL
            due = waited >= least and self.missed[expert] * waited > 5 * NOISE * most * (1 + age / 1000)
            if age == ready_after or self.replays.size(expert) == self.config.replay or (due and age > ready_after):
                self._train(expert, self.replays.windows(expert), LONG_FIT if age <= ready_after else SHORT_FIT)

    def _train(self, expert: int, windows: Windows, steps: int) -> None:
        if not self.fitted_at.any():
            self.network.calibrate(windows.frames)
            self.routes.founder.found(torch.zeros_like(self.router.prototypes[0]))
        result = fit(self.network, self.weights[expert], self.priors[expert], windows, steps)
        self._adopt(expert, windows, result.weights, result.leverage)

    def _adopt(self, expert: int, windows: Windows, weights: np.ndarray, leverage: np.ndarray) -> None:
        self.weights[expert], self.fitted_at[expert], self.missed[expert] = weights, self.ages[expert], 0
        self.replays.keep(expert, windows, leverage)
        self.routes.measure(self.network, weights, expert, raw=bool(self.ages[expert] <= 2 * self.config.ready_after))

    def _surprises(self, held: tuple[Step, ...]) -> Windows:
        windows = [self._window(step.frames[-2:]) for step in held if step.surprising]
        return Windows.join(*windows)

    def _window(self, frames: np.ndarray) -> Windows:
        padded = frames[np.minimum(np.arange(self.config.horizon + 1), len(frames) - 1)]
        return Windows(padded[None], np.array([len(frames) - 1]))

    def _routing(self, streams: Streams, evidence: Evidence) -> Routing:
        expert = streams.expert.numpy().copy()
        unsure = (evidence.quiet < WARY) | (self.ages[expert] < 2 * self.config.ready_after)
        return Routing(expert, unsure, streams, evidence)

    def _frames(
        self, routing: Routing, before: np.ndarray, action: np.ndarray, after: np.ndarray, static: Static, valid: Mask
    ) -> tuple[np.ndarray, np.ndarray]:
        """The transitions as frames [B, 2, F], which are zero where they are not valid, and `valid` [B]."""
        batch = len(routing.expert)
        given = {"before": before, "action": action, "after": after}
        valid = np.asarray(valid, bool)
        if valid.shape != (batch,):
            raise InputError(f"valid must have shape [{batch}], one for each stream, not {list(valid.shape)}")
        frames = np.zeros((batch, 2, self.network.features), np.float32)
        places = frames[:, 0, STATE], frames[:, 0, ACTION], frames[:, 1, STATE]
        for (name, array), place in zip(given.items(), places, strict=True):
            if np.shape(array) != place.shape:
                raise InputError(f"{name} must have shape {list(place.shape)}, not {list(np.shape(array))}")
            np.copyto(place, array, where=valid[:, None])
        if not np.isfinite(frames).all():
            name = next(name for name, place in zip(given, places, strict=True) if not np.isfinite(place).all())
            raise InputError(f"{name} holds NaN or inf in a valid row")
        ego_kernels.complete(self.network.body, self.network.ground(self.scenario, static, batch), frames)
        return frames, valid
