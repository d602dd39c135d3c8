"""The world-model agent: it learns how its vehicle and the movers behave, and plans against the spec in that model."""

import math
import os
from dataclasses import asdict, dataclass, field, replace
from typing import Any, NamedTuple, Self

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from stlgym.agents import routing
from stlgym.agents.checkpoint import pack, read_checkpoint, unpack, write_checkpoint
from stlgym.agents.ego_model import EgoConfig, EgoModel
from stlgym.agents.following import MAX_SEED, AgentState
from stlgym.agents.learner import Callback, Episode, Lesson, TrainingConfig, check_learn, stops
from stlgym.agents.mover_model import MoverConfig, MoverModel
from stlgym.agents.planner import PlannerConfig
from stlgym.agents.planning import PlanningAgent
from stlgym.agents.presets import configure
from stlgym.envs.options import ResetNeeded
from stlgym.errors import InputError
from stlgym.nn.device import pick_device
from stlgym.sim.percept import Percept, read_observation
from stlgym.sim.scenario import Scenario
from stlgym.stl.spec import Spec

KIND = "world-model"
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


@dataclass
class _Stream:
    """Where training stands in its env, between calls of `learn`."""

    env: Any
    routing: Any = None  # all that lasts from one episode to the next
    observation: np.ndarray | None = None
    state: AgentState | None = None
    sightings: list[Percept] = field(default_factory=list)
    reward: float = 0.0  # this and the next in the episode so far
    costs: Any = 0.0


def _body(scenario: Scenario) -> dict[str, Any]:
    """What the learned models are laid out for."""
    areas = scenario.area_names
    return {"vehicle": scenario.vehicle.kind, "battery": bool(scenario.battery), "dt": scenario.dt, "areas": areas}


def _check_fit(body: dict[str, Any], scenario: Scenario, whose: str) -> None:
    for key, value in _body(scenario).items():
        if body[key] != value:
            raise InputError(
                f"{whose} was made for {key} = {body[key]!r}, and {scenario.source} has {value!r}: train anew"
            )


class WorldModelAgent(PlanningAgent):
    """It sees observations, the spec and the scenario's static description, and nothing else of the env.

    `preset` is a TOML file like the catalogue's world-model.toml. Keywords override it: `planner={"plans": 256}`.
    """

    def __init__(
        self,
        env: Any,
        seed: int = 0,
        device: str | torch.device = "auto",
        preset: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        self.device, self.configs = pick_device(device), configure("world-model", TABLES, preset, settings)
        self.models = nn.ModuleDict()
        super().__init__(env, seed, self.configs["planner"])
        self.ego = self.models["ego"] = EgoModel(self.scenario, self.seed, config=self.configs["ego"])
        self.movers = self.models["movers"] = MoverModel(
            self.scenario.dt, self._rules(), self.seed, self.device, self.configs["movers"]
        )
        self.steps = 0
        self._stream = _Stream(None)

    def _rules(self) -> Spec | None:
        return Spec(self.scenario.mover_rules, self.scenario.dt) if self.scenario.mover_rules else None

    def set_env(self, env: Any) -> None:
        """Take up an env's spec, shapes and mover rules, with no retraining."""
        scenario = getattr(getattr(env, "unwrapped", None), "scenario", None)
        if self.models and scenario is not None:
            _check_fit(_body(self.scenario), scenario, "the agent")
        super().set_env(env)
        if self.models:
            self.ego.scenario = self.scenario
            self.movers.set_rules(self._rules())

    def learn(self, total_timesteps: int, callback: Callback | None = None) -> Self:
        """Act in the env for this many more steps, and learn from them. It stops early if `callback` returns False."""
        check_learn(total_timesteps, callback)
        goal = self.steps + total_timesteps
        while self.steps < goal:
            if not isinstance(self.env, gym.Env):
                raise InputError("the agent learns in a single env: call set_env(gym.make(...)) first")
            if self._stream.env is not self.env:  # the callback too may have called set_env
                self._stream = _Stream(self.env)
            try:
                lesson = self._step(self._stream)
            except ResetNeeded:  # someone else has played the env's episode to its end
                self._stream.observation = None
                continue
            if stops(callback, lesson):
                break
        return self

    def _step(self, stream: _Stream) -> Lesson:
        if stream.observation is None:
            # Each episode has a seed of its own, and a place among the shifts, whatever else the env was used for.
            seed = np.random.default_rng([self.seed, self.steps]).integers(MAX_SEED)
            stream.observation, _ = self.env.reset(seed=int(seed), options={"elapsed": self.steps})
        percept = read_observation(self.scenario, stream.observation[None])
        first = stream.state is None or percept.step[0] != stream.state.percept.step[0] + 1
        if first or len(stream.sightings) >= MAX_SIGHTINGS:
            self._study_movers(stream.sightings)
        if first:
            stream.reward, stream.costs = 0.0, 0.0
        stream.sightings.append(percept)
        state = self._act(percept, None if first else stream.state, np.array([first]), stream=stream)
        if not self.ego.ready(state.beliefs.routing)[0]:
            rng = np.random.default_rng([self.seed, self.steps, 1])
            state = replace(state, action=rng.uniform(-EXPLORATION, EXPLORATION, (1, 2)).astype(np.float32))
        assert state.action is not None
        observation, reward, *_, terminated, truncated, info = self.env.step(state.action[0])  # SixValueStep too
        over, reward = bool(terminated or truncated), float(reward)
        stream.observation, stream.state = (None, None) if over else (observation, state)
        stream.reward, stream.costs = stream.reward + reward, stream.costs + info["costs"]
        self.steps += 1
        ended: tuple[Episode, ...] = ()
        if over:
            self._study_movers(stream.sightings)
            success, robustness = bool(info.get("is_success")), info.get("robustness", math.nan)  # unscored if cut off
            ended = (Episode(self.steps, int(percept.step[0]) + 1, success, robustness, stream.reward, stream.costs),)
        return Lesson(self.steps, float(info["cost"]), ended, over, state, reward, info, over)

    def _study_movers(self, sightings: list[Percept]) -> None:
        if len(sightings) > 1 and self.scenario.mover_names:
            positions, seen = (np.concatenate([getattr(one, name) for one in sightings]) for name in ("movers", "seen"))
            self.movers.remember(positions, seen, {name: float(row[0]) for name, row in sightings[0].static.items()})
            slowing = 1 + (int(self.movers.updates) / SETTLED_UPDATES) ** 4
            self.movers.update(math.ceil(len(sightings) / STEPS_PER_MOVER_UPDATE / slowing))
        sightings.clear()

    def _perceive(
        self, percept: Percept, old: AgentState | None, first: np.ndarray, stream: _Stream | None = None
    ) -> tuple[Percept, Any]:
        """With the training `stream`, it learns too. That stream's routing goes on where there is no `old` state."""
        batch, count = percept.seen.shape
        if old is None:
            before, action = percept.ego, np.zeros((batch, 2), np.float32)
            routes = self.ego.start(batch) if stream is None or stream.routing is None else stream.routing
            movers = self.movers.start(batch, count) if count else None
        else:
            assert old.action is not None
            before, action, (routes, movers) = old.percept.ego, old.action, old.beliefs
        if stream is not None:
            routes = stream.routing = self.ego.learn(routes, before, action, percept.ego, percept.static, ~first)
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

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings and all that was learned, in one step. An episode under way is not taken up again."""
        settings = {table: asdict(config) for table, config in self.configs.items()}
        description = {"agent": KIND, "seed": self.seed, "steps": self.steps, "settings": settings}
        tensors = self.models.state_dict()
        description |= {"body": _body(self.scenario), "routing": pack(self._stream.routing, "routing", tensors)}
        write_checkpoint(path, tensors, description)

    @classmethod
    def load(cls, path: str | os.PathLike[str], env: Any, device: str | torch.device = "auto") -> Self:
        tensors, description = read_checkpoint(path)
        if description.get("agent") != KIND:
            raise InputError(f"{os.fspath(path)} holds no world-model agent")
        try:
            agent = cls(env, description["seed"], device, **description["settings"])
            _check_fit(description["body"], agent.scenario, os.fspath(path))
            agent._stream = _Stream(env, unpack(description["routing"], tensors, ROUTING_KINDS))
            agent.models.load_state_dict(tensors)
            agent.steps = int(description["steps"])
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"{os.fspath(path)} is damaged: {error}") from None
        return agent
