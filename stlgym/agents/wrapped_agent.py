"""The world-model agent for any env under STLWrapper. Its whole observation takes the place of the ego's state."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from stlgym.agents.following import AgentState, Terms
from stlgym.agents.learner import TrainingConfig
from stlgym.agents.model_agent import ModelAgent, Stream, check_fit
from stlgym.agents.planner import PlannerConfig, Scores
from stlgym.agents.wrapped_env import Actions, checked_wrapper, observation_bounds, reported_numbers
from stlgym.agents.wrapped_model import Frames, ModelConfig, WrappedModel
from stlgym.agents.wrapped_signals import WrappedSources, stop_at_endings
from stlgym.errors import InputError
from stlgym.sim.percept import Percept

ENDLESS = 100_000  # steps for which the agent follows an episode that has no clock
STEADY = 5  # steps for which a random action is held, so that it takes the env somewhere
LEAST_SPAN = 0.1  # of the safe plans' values


def _magnified(value: np.ndarray, safe: np.ndarray) -> Scores:
    """Progress may come in tiny amounts, as when a target is far or its unit small. Effort must not outweigh it."""
    span = value.max(1, where=safe, initial=-np.inf) - value.min(1, where=safe, initial=np.inf)
    factor = LEAST_SPAN / np.where(span > 0, span, LEAST_SPAN).clip(1e-12, LEAST_SPAN)
    return Scores((value - value.max(1, keepdims=True)) * factor[:, None], safe)


class WrappedAgent(ModelAgent):
    """What `WorldModelAgent(env)` gives for a wrapped env. It never calls the signals function or reads the rewards."""

    preset_name = "world-model-wrapped"
    tables: ClassVar = {"training": TrainingConfig, "planner": PlannerConfig, "model": ModelConfig}
    sources: WrappedSources
    body: dict[str, Any]
    read_out: list[str]  # the signals that a function gave in the first env

    def _take_up(self, env: Any) -> None:
        wrapper = checked_wrapper(env)
        bounds, actions, program = observation_bounds(wrapper), Actions(wrapper.action_space), wrapper.program()
        body = {"observation bounds": bounds.tolist(), "action bounds": actions.bounds, "dt": wrapper.stl.dt}
        if self.models:
            check_fit(self.body, body, "the agent", "this env")
        read_out = self.read_out if self.models else list(reported_numbers(wrapper))
        self.sources = WrappedSources(wrapper, read_out)
        self.wrapper, self.body, self.read_out, self._bounds = wrapper, body, read_out, bounds
        self.actions, self.action_size = actions, actions.size
        self.program, self.terms = program, Terms(wrapper.steps or ENDLESS, wrapper.stl.dt, wrapper.reach)
        self._observation_size = wrapper.slices["obligations"].stop
        self._spreads: np.ndarray | None = None

    def _build(self) -> None:
        self.model = self.models["model"] = WrappedModel(
            self._bounds, self.action_size, len(self.read_out), self.seed, self.device, self.configs["model"]
        )

    def predict(
        self, observation: Any, state: AgentState | None = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, AgentState]:
        if self.wrapper.steps is None and state is None and episode_start is None:
            raise InputError(
                "this env has no clock, so an observation does not say whether an episode has just begun: "
                "pass episode_start=True after a reset and False otherwise, or give STLWrapper steps="
            )
        return super().predict(observation, state, episode_start, deterministic)

    def _percept(self, observations: np.ndarray) -> Percept:
        values, slices, batch = observations.astype(np.float32), self.wrapper.slices, len(observations)
        step = np.rint(values[:, slices["clock"]].sum(1) * np.float64(self.terms.steps)).astype(np.int64)
        return Percept(values[:, slices["env"]], {}, np.zeros((batch, 0, 2)), np.zeros((batch, 0), bool), step)

    def _follows(self, state: AgentState, percept: Percept) -> bool:
        if self.wrapper.steps is None:
            return len(state.percept.step) == len(percept.step)
        return super()._follows(state, percept)

    def _place(self, percept: Percept, old: AgentState | None, starts: Any) -> tuple[Percept, np.ndarray]:
        if self.wrapper.steps is None and old is not None:
            percept = percept._replace(step=np.where(starts, 0, old.percept.step + 1))
            if percept.step.max() >= ENDLESS:
                raise InputError(
                    f"the agent follows an episode with no clock for {ENDLESS:,} steps at most: "
                    "start a new one, or give STLWrapper steps="
                )
        return super()._place(percept, old, starts)

    def _perceive(self, percept: Percept, old: AgentState | None, first: np.ndarray) -> tuple[Percept, Any]:
        return percept._replace(ego=self.model.read(percept.ego)), None

    def _decide(self, state: AgentState, old: AgentState | None, first: np.ndarray) -> dict[str, Any]:
        if not self.model.fits:
            return {"action": np.zeros((len(first), self.action_size), np.float32)}
        return super()._decide(state, old, first) | {"futures": None}  # there is no arena to draw them in

    def _actions(self, state: AgentState) -> np.ndarray:
        return self.actions.for_env(super()._actions(state))

    def _wariness(self, state: AgentState) -> np.ndarray:
        """Signals come in any unit, so a margin is a share of its predicate's spread."""
        if self._spreads is None:
            self._spreads = self.sources.spreads(self.model.read(self.model.typical.cpu().numpy()))
        return np.tile(self._spreads, (len(state.percept.step), 1))

    def _imagine_ego(self, state: AgentState, actions: np.ndarray) -> np.ndarray:
        observations = state.percept.ego[:, self.wrapper.slices["env"]]
        return stop_at_endings(self.model.rollout(observations, self.actions.usable(actions)))

    def _imagine_movers(self, state: AgentState, keys: np.ndarray) -> np.ndarray:
        return np.zeros((len(keys), self.planner.horizon, 0, 2, 1), np.float32)

    def _scorer(self, state: AgentState, futures: np.ndarray) -> Callable[[np.ndarray], Scores]:
        """A step at which the env may end with the spec unmet is a risk too, at least as large as any spread."""
        prospects, config = super()._scorer(state, futures), self.planner
        stakes = config.caution * self._wariness(state).max(initial=1) * config.discount ** np.arange(config.horizon)

        def score(rollouts: np.ndarray) -> Scores:
            (value, safe), loss = prospects(rollouts), stakes @ self.sources.peril(state.tracker, rollouts)
            return _magnified(value - loss, safe & (loss == 0))

        return score

    def _explore(self, stream: Stream, percept: Percept, first: np.ndarray) -> AgentState:
        if first[0]:
            self._remember(percept, np.zeros(self.action_size), follows=False)
        state = self._act(percept, stream.state, first)
        if self.model.fits:
            return state
        rng = np.random.default_rng([self.seed, self.steps // STEADY, 1])
        return replace(state, action=rng.uniform(-1, 1, (1, self.action_size)).astype(np.float32))

    def _digest(self, stream: Stream, state: AgentState, observation: np.ndarray, over: bool) -> None:
        assert state.action is not None
        percept, config = self._read(observation), self.model.config
        follows = self.wrapper.steps is None or percept.step[0] == state.percept.step[0] + 1
        self._remember(percept, self.actions.usable(state.action[0]), follows)
        if self.steps >= config.warmup and (self.steps - config.warmup) % config.every == 0:
            self.model.fit()
            self._spreads = None

    def _remember(self, percept: Percept, action: np.ndarray, follows: bool) -> None:
        reported = reported_numbers(self.wrapper)
        signals = np.array([reported.get(name, np.nan) for name in self.read_out])
        self.model.remember(Frames(percept.ego[0], signals, action, follows, self.wrapper.inner_terminated))

    def _describe(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        return {"body": self.body, "read_out": self.read_out}

    def _restore(self, description: dict[str, Any], tensors: dict[str, Tensor], name: str) -> None:
        check_fit(description["body"], self.body, name, "this env")
        self.read_out = list(description["read_out"])
        self._build()
        self.set_env(self.env)
