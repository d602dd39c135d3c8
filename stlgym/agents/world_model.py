"""The world-model agent: it learns how its vehicle and the movers behave, and plans against the spec in that model."""

import math
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from stlgym.agents import routing
from stlgym.agents.checkpoint import pack, unpack
from stlgym.agents.ego_model import EgoConfig, EgoModel
from stlgym.agents.following import AgentState
from stlgym.agents.learner import TrainingConfig
from stlgym.agents.model_agent import ModelAgent, Stream, check_fit
from stlgym.agents.mover_model import MoverConfig, MoverModel
from stlgym.agents.planner import PlannerConfig
from stlgym.agents.wrapped_agent import WrappedAgent
from stlgym.agents.wrapped_env import find_wrapper
from stlgym.errors import InputError
from stlgym.sim.percept import Percept
from stlgym.sim.scenario import Scenario
from stlgym.stl.spec import Spec

TABLES = {"training": TrainingConfig, "planner": PlannerConfig, "ego": EgoConfig, "movers": MoverConfig}
EXPLORATION = 0.4  # the size of the random actions that a new expert learns from first
WARINESS = 2.0  # the factor on safety margins while the agent is unsure of its dynamics
STEPS_PER_MOVER_UPDATE = 10
MAX_SIGHTINGS = 500  # the movers' model studies an episode at its end, and a longer one in pieces of this many steps
SETTLED_UPDATES = 300  # from about here on, more updates of the movers' model gain little
ROUTING_KINDS = {name: kind for name, kind in vars(routing).items() if hasattr(kind, "_fields")}  # its named tuples


class Beliefs(NamedTuple):
    routing: Any
    movers: Any


def _body(scenario: Scenario) -> dict[str, Any]:
    """What the learned models are laid out for."""
    areas = scenario.area_names
    return {"vehicle": scenario.vehicle.kind, "battery": bool(scenario.battery), "dt": scenario.dt, "areas": areas}


class WorldModelAgent(ModelAgent):
    """It sees observations, the spec and the scenario's static description, and nothing else of the env.

    `preset` is a TOML file like the catalogue's world-model.toml. Keywords override it: `planner={"plans": 256}`.
    For an env under STLWrapper it gives a `WrappedAgent`, which has the same methods and a general model.
    """

    preset_name = "world-model"
    tables: ClassVar = TABLES

    def __new__(cls, env: Any = None, *args: Any, **options: Any) -> Any:  # `copy` gives no env
        kind = cls._class_for(env)
        return super().__new__(cls) if kind is cls else kind(env, *args, **options)

    @classmethod
    def _class_for(cls, env: Any) -> Any:
        return cls if find_wrapper(env) is None else WrappedAgent

    def _build(self) -> None:
        self.ego = self.models["ego"] = EgoModel(self.scenario, self.seed, config=self.configs["ego"])
        self.movers = self.models["movers"] = MoverModel(
            self.scenario.dt, self._rules(), self.seed, self.device, self.configs["movers"]
        )

    def _rules(self) -> Spec | None:
        return Spec(self.scenario.mover_rules, self.scenario.dt) if self.scenario.mover_rules else None

    def set_env(self, env: Any) -> None:
        """Take up an env's spec, shapes and mover rules, with no retraining."""
        scenario = getattr(getattr(env, "unwrapped", None), "scenario", None)
        if not hasattr(getattr(env, "unwrapped", env), "episodes") or find_wrapper(env) is not None:
            fix = "make a new agent for any other" if self.models else "or any other single env under STLWrapper"
            example = "gym.make('stlgym/Crossing-v0')"
            raise InputError(f"the agent needs an stlgym env, as from {example}, {fix}; got {env!r:.120}")
        if self.models and scenario is not None:
            check_fit(_body(self.scenario), _body(scenario), "the agent", scenario.source)
        super().set_env(env)
        if self.models:
            self.ego.scenario = self.scenario
            self.movers.set_rules(self._rules())

    def _reset_options(self) -> dict[str, Any]:
        return {"elapsed": self.steps}  # the episode's place among the shifts, whatever else the env was used for

    def _explore(self, stream: Stream, percept: Percept, first: np.ndarray) -> AgentState:
        if first[0] or len(stream.sightings) >= MAX_SIGHTINGS:
            self._study_movers(stream.sightings)
        stream.sightings.append(percept)
        state = self._act(percept, stream.state, first, stream=stream)
        if self.ego.ready(state.beliefs.routing)[0]:
            return state
        rng = np.random.default_rng([self.seed, self.steps, 1])
        return replace(state, action=rng.uniform(-EXPLORATION, EXPLORATION, (1, 2)).astype(np.float32))

    def _digest(self, stream: Stream, state: AgentState, observation: np.ndarray, over: bool) -> None:
        if over:
            self._study_movers(stream.sightings)

    def _study_movers(self, sightings: list[Percept]) -> None:
        if len(sightings) > 1 and self.scenario.mover_names:
            positions, seen = (np.concatenate([getattr(one, name) for one in sightings]) for name in ("movers", "seen"))
            self.movers.remember(positions, seen, {name: float(row[0]) for name, row in sightings[0].static.items()})
            slowing = 1 + (int(self.movers.updates) / SETTLED_UPDATES) ** 4
            self.movers.update(math.ceil(len(sightings) / STEPS_PER_MOVER_UPDATE / slowing))
        sightings.clear()

    def _perceive(
        self, percept: Percept, old: AgentState | None, first: np.ndarray, stream: Stream | None = None
    ) -> tuple[Percept, Any]:
        """With the training `stream`, it learns too. That stream's routing goes on where there is no `old` state."""
        batch, count = percept.seen.shape
        if old is None:
            before, action = percept.ego, np.zeros((batch, 2), np.float32)
            routes = self.ego.start(batch) if stream is None or stream.lasting is None else stream.lasting
            movers = self.movers.start(batch, count) if count else None
        else:
            assert old.action is not None
            before, action, (routes, movers) = old.percept.ego, old.action, old.beliefs
        if stream is not None:
            routes = stream.lasting = self.ego.learn(routes, before, action, percept.ego, percept.static, ~first)
        elif old is not None:
            routes = self.ego.route(routes, before, action, percept.ego, percept.static, ~first)
        if movers is not None:
            movers = self.movers.filter(movers, percept.movers, percept.seen, percept.static, first)
            percept = percept._replace(movers=movers.position)
        return percept, Beliefs(routes, movers)

    def _decide(self, state: AgentState, old: AgentState | None, first: np.ndarray) -> dict[str, Any]:
        return {**super()._decide(state, old, first), "expert": state.beliefs.routing.expert}

    def _wariness(self, state: AgentState) -> np.ndarray:
        return np.where(state.beliefs.routing.unsure, WARINESS, 1.0)

    def _imagine_ego(self, state: AgentState, actions: np.ndarray) -> np.ndarray:
        return self.ego.rollout(state.percept.ego, actions, state.beliefs.routing.expert, state.percept.static)

    def _imagine_movers(self, state: AgentState, keys: np.ndarray) -> np.ndarray:
        horizon, futures = self.planner.horizon, self.planner.futures
        if state.beliefs.movers is None:
            return np.zeros((len(state.percept.step), horizon, 0, 2, 1), np.float32)
        return self.movers.imagine(state.beliefs.movers, state.percept.static, horizon, futures, keys)

    def _describe(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        return {"body": _body(self.scenario), "routing": pack(self._stream.lasting, "routing", tensors)}

    def _restore(self, description: dict[str, Any], tensors: dict[str, Tensor], name: str) -> None:
        check_fit(description["body"], _body(self.scenario), name, self.scenario.source)
        self._stream = Stream(self.env, unpack(description["routing"], tensors, ROUTING_KINDS))
