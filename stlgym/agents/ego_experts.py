"""The experts of the ego model: how each one stores steps, trains and imagines, once a router has chosen it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from stlgym.agents import ego_kernels
from stlgym.agents.ego_fitting import NOISE, Fit, Replays, fit
from stlgym.agents.ego_network import ACTION, STATE, EgoNetwork, Static, Stored, Windows
from stlgym.errors import InputError
from stlgym.sim.scenario import Scenario

STORE_EVERY = 8  # of the transitions that an expert already predicts well
FIT_INTERVAL = (5, 100)  # steps between fits: the least, and the most that an expert with errors waits
LONG_FIT, SHORT_FIT = 10, 2  # Gauss-Newton steps
ACCURATE = 2 * NOISE  # a relative error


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
    """Transitions that the first expert needs before it is planned with."""
    patience: int = 3
    """Surprising steps that no expert explains, before one is founded."""
    confirm: int = 2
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


class Step(NamedTuple):
    """One transition of the training stream that no expert has been given yet."""

    frames: np.ndarray  # [2 to H + 1, F]: it ends this run of consecutive frames
    error: float  # the active expert's relative error on it
    surprising: bool = False


class Experts(torch.nn.Module):
    """M networks of one form, each with its own replay. They stay on the CPU, where so few weights are quickest.

    States are x, y, vx, vy, cos, sin and battery. `static` maps each static shape's signals to arrays [B].
    """

    weights = Stored()  # [M, P]
    priors = Stored()  # [M, P]: the weights that each expert was founded with
    ages = Stored()  # [M]: the transitions that each expert has been given
    fitted_at = Stored()  # [M]: its age at its last fit
    missed = Stored()  # [M]: the sum of its errors since then, over the transitions that it predicted poorly

    def __init__(self, scenario: Scenario, seed: int = 0, config: EgoConfig = DEFAULT_CONFIG) -> None:
        super().__init__()
        self.scenario, self.config = scenario, config
        self.network = EgoNetwork(scenario, config.hidden, np.random.default_rng(seed))
        self.replays = Replays(config.experts, config.replay, config.horizon, self.network.features)
        self.weights, self.priors = (np.tile(self.network.initial, (config.experts, 1)) for _ in range(2))
        self.ages, self.fitted_at = np.zeros(config.experts, np.int64), np.zeros(config.experts, np.int64)
        self.missed = np.zeros(config.experts)

    @property
    def num_experts(self) -> int:
        """How many experts have been founded, counting the first from the start."""
        return max(1, int(np.count_nonzero(self.fitted_at)))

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

    def _found(self, expert: int, parent: int, steps: Sequence[Step]) -> None:
        """Start `expert` as a copy of `parent`, and train it on these steps alone."""
        self.weights[expert] = self.priors[expert] = self.weights[parent]
        self.ages[expert] = len(steps)
        self._train(expert, self._singles(steps), LONG_FIT)

    def _give(self, expert: int, steps: Sequence[Step], eager: bool = False) -> None:
        """Store the steps that the expert can learn from, and train it when that is due: if `eager`, at any miss."""
        for step in steps:
            self.ages[expert] += 1
            age, poor = int(self.ages[expert]), step.error > NOISE
            self.missed[expert] += step.error * poor
            if poor or age % STORE_EVERY == 0 or age <= self.config.ready_after:
                self.replays.add(expert, self._window(step.frames[-2 - age % self.config.horizon :]))
            if not self.fitted_at[expert]:
                if age >= self.config.ready_after or self.replays.size(expert) == self.config.replay:
                    self._train(expert, self.replays.windows(expert), LONG_FIT)
            elif self._due(expert) or (eager and step.error > ACCURATE):
                self._train(expert, self.replays.windows(expert), LONG_FIT if eager else SHORT_FIT)

    def _due(self, expert: int) -> bool:
        """Large errors are worth a fit soon, and small ones when they have added up."""
        age, (least, most) = int(self.ages[expert]), FIT_INTERVAL
        waited = age - int(self.fitted_at[expert])
        due = waited >= least and self.missed[expert] * waited > 5 * NOISE * most * (1 + age / 1000)
        return due or self.replays.size(expert) == self.config.replay

    def _train(self, expert: int, windows: Windows, steps: int) -> None:
        if not self.fitted_at.any():
            self.network.calibrate(windows.frames)
        self._adopt(expert, windows, fit(self.network, self.weights[expert], self.priors[expert], windows, steps))

    def _adopt(self, expert: int, windows: Windows, result: Fit) -> None:
        self.weights[expert], self.fitted_at[expert], self.missed[expert] = result.weights, self.ages[expert], 0
        self.replays.keep(expert, windows, result.leverage)

    def _singles(self, steps: Sequence[Step]) -> Windows:
        return Windows.join(*(self._window(step.frames[-2:]) for step in steps))

    def _window(self, frames: np.ndarray) -> Windows:
        padded = frames[np.minimum(np.arange(self.config.horizon + 1), len(frames) - 1)]
        return Windows(padded[None], np.array([len(frames) - 1]))

    def _extend(self, run: np.ndarray | None, step: np.ndarray) -> np.ndarray:
        """The latest consecutive frames, once `step` [2, F] has followed `run`."""
        if run is None or (run[-1, STATE] != step[0, STATE]).any():
            return step
        return np.concatenate([run[:-1], step])[-self.config.horizon - 1 :]

    def _frames(
        self, batch: int, before: np.ndarray, action: np.ndarray, after: np.ndarray, static: Static, valid: np.ndarray
    ) -> np.ndarray:
        """B transitions as frames [B, 2, F], which are zero where they are not `valid` [B]."""
        if valid.shape != (batch,):
            raise InputError(f"valid must have shape [{batch}], one for each stream, not {list(valid.shape)}")
        frames = np.zeros((batch, 2, self.network.features), np.float32)
        given = {"before": before, "action": action, "after": after}
        places = frames[:, 0, STATE], frames[:, 0, ACTION], frames[:, 1, STATE]
        for (name, array), place in zip(given.items(), places, strict=True):
            if np.shape(array) != place.shape:
                raise InputError(f"{name} must have shape {list(place.shape)}, not {list(np.shape(array))}")
            np.copyto(place, array, where=valid[:, None])
        if not np.isfinite(frames).all():
            name = next(name for name, place in zip(given, places, strict=True) if not np.isfinite(place).all())
            raise InputError(f"{name} holds NaN or inf in a valid row")
        ego_kernels.complete(self.network.body, self.network.ground(self.scenario, static, batch), frames)
        return frames
