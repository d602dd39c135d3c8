"""The rivals of the prototype router. All have its expert class, its fitting and room for its 2,048 windows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from stlgym.agents import ego_kernels
from stlgym.agents.ego_experts import ACCURATE, DEFAULT_CONFIG, LONG_FIT, EgoConfig, Experts, Step
from stlgym.agents.ego_fitting import Fit
from stlgym.agents.ego_kernels import TIME_UNIT
from stlgym.agents.ego_model import LIVELY
from stlgym.agents.ego_network import ACTION, EgoNetwork, Windows
from stlgym.agents.routing import WARY
from stlgym.sim.percept import Percept
from stlgym.sim.scenario import Scenario

SLOTS, MEMORY = DEFAULT_CONFIG.experts, DEFAULT_CONFIG.experts * DEFAULT_CONFIG.replay
YOUNG = 100  # steps for which a routed expert is fitted at any miss
CONTEXT = 10  # the size of a summary of recent steps


class State(NamedTuple):
    expert: np.ndarray  # [B]
    unsure: np.ndarray  # [B]
    run: np.ndarray | None = None
    notes: Any = None  # what a router keeps of one stream


class Rival(Experts):
    """It has EgoModel's methods. The routers among the rivals take one stream at a time."""

    def __init__(self, scenario: Scenario, seed: int, config: EgoConfig = DEFAULT_CONFIG) -> None:
        super().__init__(scenario, seed, config)
        self.rng, self.active, self.quiet = np.random.default_rng([seed, 2]), 0, 0

    def start(self, batch: int = 1) -> State:
        return State(np.full(batch, self.active), np.zeros(batch, bool))

    def ready(self, state: State) -> np.ndarray:
        return self.fitted_at[state.expert] > 0

    def route(self, state: State, *transition: Any) -> State:
        if len(self.weights) == 1:
            return state
        expert, notes = self.choose(state, *self._weigh(transition))
        return state._replace(expert=np.array([expert]), notes=notes) if self.fitted_at[expert] else state

    def learn(self, state: State, *transition: Any) -> State:
        if not transition[-1][0]:
            return state._replace(run=None)
        frames, errors = self._weigh(transition)
        run, expert, notes = self._extend(state.run, frames), self.active, state.notes
        self.quiet = 0 if errors[expert] > self.config.resolution else self.quiet + 1
        if self.fitted_at.any():
            expert, notes = self.choose(state, frames, errors)
        if expert != self.active:
            run = frames
        self.study(expert, Step(run, errors[expert]), errors, notes)
        return State(np.array([self.active]), np.array([self.quiet < WARY]), run, notes)

    def choose(self, state: State, frames: np.ndarray, errors: np.ndarray) -> tuple[int, Any]:
        """The expert for a step [2, F] that each predicted with errors [M], and the notes to keep."""
        return 0, None

    def study(self, expert: int, step: Step, errors: np.ndarray, notes: Any) -> None:
        if expert != self.active and not self.fitted_at[expert]:
            self._found(expert, self.active, [step])
        else:
            self._give(expert, [step], eager=self.is_eager(expert))
        self.active = expert

    def is_eager(self, expert: int) -> bool:
        return bool(self.ages[expert] < YOUNG)

    def _weigh(self, transition: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        frames = self._frames(1, *transition)
        return frames[0], np.linalg.norm(self.network.errors(self.weights, Windows.of_steps(frames))[:, 0], axis=1)


def is_lively(frames: np.ndarray) -> bool:
    return bool(np.linalg.norm(frames[-2, ACTION]) > LIVELY)


def summarise(network: EgoNetwork, old: Any, frames: np.ndarray, memory: float) -> tuple[np.ndarray, np.ndarray]:
    """Add a step [2, F] to a fading least-squares fit of the acceleration: its sums [5, 7], and the fit [CONTEXT]."""
    if old is not None and not is_lively(frames):
        return old
    before, after = ego_kernels.inputs(network.body, np.ascontiguousarray(frames[:, None]))
    sums = np.outer(before, [*before, *(after - before)[:2] * TIME_UNIT / network.body.dt]) / (before @ before)
    sums += 0 if old is None else memory * old[0]
    return sums, np.linalg.solve(sums[:, :5] + 0.01 * np.eye(5), sums[:, 5:]).ravel()


class TrueLabel(Rival):
    """It is told the task of each step that it has taken."""

    label = 0

    def choose(self, state: State, frames: np.ndarray, errors: np.ndarray) -> tuple[int, Any]:
        return self.label, None


class RandomRouter(Rival):
    def __init__(self, scenario: Scenario, seed: int, hold: int) -> None:
        super().__init__(scenario, seed)
        self.hold = hold

    def choose(self, state: State, frames: np.ndarray, errors: np.ndarray) -> tuple[int, Any]:
        count = (state.notes or 0) + 1
        return int(state.expert[0] if count % self.hold else self.rng.integers(SLOTS)), count


class LearnedLogits(Rival):
    """A linear gate on the summary of recent steps, trained by gradient descent on the mixture's likelihood."""

    def __init__(self, scenario: Scenario, seed: int, rate: float, memory: float) -> None:
        super().__init__(scenario, seed)
        self.rate, self.memory, self.gate = rate, memory, self.rng.normal(size=(SLOTS, CONTEXT))

    def choose(self, state: State, frames: np.ndarray, errors: np.ndarray) -> tuple[int, Any]:
        notes = summarise(self.network, state.notes, frames, self.memory)
        return int((self.gate @ notes[1]).argmax()), notes

    def study(self, expert: int, step: Step, errors: np.ndarray, notes: Any) -> None:
        if notes is not None and is_lively(step.frames):
            # An unused expert counts as fair, so that the gate tries one when all the others do badly.
            logits, errors = self.gate @ notes[1], np.where(self.fitted_at > 0, errors, 2 * self.config.resolution)
            self.gate += self.rate * np.outer(softmax(logits + log_likelihood(errors)) - softmax(logits), notes[1])
        super().study(expert, step, errors, notes)


def log_likelihood(errors: np.ndarray) -> np.ndarray:
    """Of a Student's t in the plane, with two degrees of freedom."""
    return -2 * np.log1p(np.square(errors / ACCURATE) / 2)


class Likelihood(Rival):
    """A sticky Bayes filter over the experts. It founds one after `patience` steps that all miss by `threshold`."""

    def __init__(self, scenario: Scenario, seed: int, stickiness: float, threshold: float, patience: int) -> None:
        super().__init__(scenario, seed)
        self.stickiness, self.threshold, self.patience = stickiness, threshold, patience
        self.unexplained: list[Step] = []

    def choose(self, state: State, frames: np.ndarray, errors: np.ndarray) -> tuple[int, Any]:
        expert, errors = int(state.expert[0]), np.where(self.fitted_at > 0, errors, np.inf)
        if state.notes is None or state.notes.argmax() != expert or errors.min() > self.threshold:
            return expert, np.where(np.arange(SLOTS) == expert, 0.0, -self.stickiness)
        belief = state.notes + log_likelihood(errors)
        return int(belief.argmax()), np.maximum(belief - belief.max(), -self.stickiness)

    def study(self, expert: int, step: Step, errors: np.ndarray, notes: Any) -> None:
        if step.error <= self.threshold or self.ages[expert] < 2 * self.config.ready_after:
            if is_lively(step.frames):
                self.unexplained.clear()
            super().study(expert, step, errors, notes)
        elif errors[self.fitted_at > 0].min() > self.threshold:
            self.unexplained.append(step)
            if len(self.unexplained) == self.patience:
                self.active = int(self.ages.argmin())
                self._found(self.active, expert, self.unexplained)
                self.unexplained.clear()


class FineTuned(Rival):
    """One expert, fitted at any miss to its latest `window` windows. If `anchored`, its prior is its last weights."""

    def __init__(self, scenario: Scenario, seed: int, window: int, anchored: bool, horizon: int = 3) -> None:
        super().__init__(scenario, seed, EgoConfig(experts=1, replay=MEMORY, horizon=horizon))
        self.window, self.anchored = window, anchored

    def is_eager(self, expert: int) -> bool:
        return True

    def _train(self, expert: int, windows: Windows, steps: int) -> None:
        if self.anchored:
            self.priors[0] = self.weights[0]
        super()._train(0, self.batch(windows.take(slice(-self.window, None))) if self.fitted_at[0] else windows, steps)

    def batch(self, latest: Windows) -> Windows:
        return latest


class Reservoir(FineTuned):
    """At a miss, but at most `every` steps, it fits its latest windows and `sample` from a reservoir of lively ones."""

    def __init__(self, scenario: Scenario, seed: int, sample: int, every: int, **settings: Any) -> None:
        super().__init__(scenario, seed, **settings)
        self.sample, self.every, self.offered = sample, every, 0
        self.reservoir: list[Windows] = []

    def is_eager(self, expert: int) -> bool:
        return bool(self.ages[0] < YOUNG or self.ages[0] - self.fitted_at[0] + 1 >= self.every)

    def _due(self, expert: int) -> bool:
        return self.is_eager(0) and super()._due(0)

    def study(self, expert: int, step: Step, errors: np.ndarray, notes: Any) -> None:
        if is_lively(step.frames):
            self.offered += 1
            window = self._window(step.frames[-2 - self.offered % self.config.horizon :])
            if len(self.reservoir) < MEMORY - self.window:
                self.reservoir.append(window)
            elif (slot := self.rng.integers(self.offered)) < len(self.reservoir):
                self.reservoir[slot] = window
        super().study(expert, step, errors, notes)

    def batch(self, latest: Windows) -> Windows:
        drawn = [self.reservoir[index] for index in self.rng.permutation(len(self.reservoir))[: self.sample]]
        return Windows.join(*drawn, latest)

    def _train(self, expert: int, windows: Windows, steps: int) -> None:
        super()._train(0, windows, LONG_FIT if self.ages[0] < YOUNG else min(steps, 3))

    def _adopt(self, expert: int, windows: Windows, result: Fit) -> None:
        latest = self.replays.windows(0).take(slice(-self.window, None))
        super()._adopt(0, latest, result._replace(leverage=np.ones(len(latest.lengths))))


class HistoryNetwork(EgoNetwork):
    """The expert plus a linear response that is itself linear in the summary, which ends each frame."""

    def __init__(self, scenario: Scenario, seed: int) -> None:
        super().__init__(scenario, DEFAULT_CONFIG.hidden, np.random.default_rng(seed))
        self.size, self.features = len(self.initial), self.features + CONTEXT
        self.prior_scale = np.concatenate([self.prior_scale, np.full(2 * 5 * CONTEXT, 0.3)])

    def errors(self, weights: np.ndarray, windows: Windows) -> np.ndarray:
        products = self.directions(windows.frames)[:, :, None] * windows.frames[:, 0, None, -CONTEXT:]
        extra = products.reshape(len(products), -1) @ weights[:, self.size :].reshape(len(weights), -1, 2)
        return super().errors(np.ascontiguousarray(weights[:, : self.size]), windows) - extra


class History(Reservoir):
    """One model, conditioned on the summary of recent steps. For a point mass with no battery."""

    def __init__(self, scenario: Scenario, seed: int, memory: float, **settings: Any) -> None:
        super().__init__(scenario, seed, horizon=1, **settings)
        self.memory, self.summary, self.network = memory, np.zeros(CONTEXT), HistoryNetwork(scenario, seed)
        self.replays = type(self.replays)(1, MEMORY, 1, self.network.features)
        for name in ("weights", "priors"):
            self._buffers[name] = self._buffers[name].new_zeros(1, len(self.network.prior_scale))
            getattr(self, name)[0, : self.network.size] = self.network.initial

    def choose(self, state: State, frames: np.ndarray, errors: np.ndarray) -> tuple[int, Any]:
        return 0, summarise(self.network, state.notes, frames, self.memory)

    def route(self, state: State, *transition: Any) -> State:
        return state._replace(notes=self.choose(state, *self._weigh(transition))[1])

    def learn(self, state: State, *transition: Any) -> State:
        self.summary = np.zeros(CONTEXT) if state.notes is None else state.notes[1]
        return super().learn(state, *transition)

    def _frames(self, *arguments: Any) -> np.ndarray:
        frames = super()._frames(*arguments)
        frames[..., -CONTEXT:] = self.summary
        return frames

    def imagine(self, state: State, now: Percept, plans: np.ndarray) -> np.ndarray:
        """Where plans [H, 2, K] end, [2, K]: the expert's step, then the extra response, in turn."""
        body, size, count = self.network.body, self.network.size, plans.shape[2]
        summary = np.zeros(CONTEXT) if state.notes is None else state.notes[1]
        response = summary @ self.weights[0, size:].reshape(5, CONTEXT, 2) * body.speed_unit * body.dt / TIME_UNIT
        ground = self.network.ground(self.scenario, {name: x.repeat(count) for name, x in now.static.items()}, count)
        weights, frames = self.weights[:, :size].repeat(count, 0), np.zeros((count, 1, self.network.features), "f4")
        states = now.ego.repeat(count, 0)
        for actions in plans.transpose(0, 2, 1):
            frames[:, 0, : ACTION.stop] = np.hstack([states, actions])
            ego_kernels.complete(body, ground, frames)
            extra = ego_kernels.inputs(body, frames) @ response
            states = ego_kernels.rollout(body, weights, ground, states, actions[:, None, :, None].copy())[:, 0, :, 0]
            states = (states + np.hstack([body.dt * extra, extra, np.zeros((count, 3))])).astype(np.float32)
        return states[:, :2].T
