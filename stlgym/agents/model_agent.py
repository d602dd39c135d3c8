"""What the world-model agents share: acting in an env to learn from it, and checkpoints."""

import math
import os
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from stlgym.agents.checkpoint import read_checkpoint, write_checkpoint
from stlgym.agents.following import MAX_SEED, AgentState
from stlgym.agents.learner import Callback, Episode, Lesson, check_learn, stops
from stlgym.agents.planning import PlanningAgent
from stlgym.agents.presets import configure
from stlgym.envs.options import ResetNeeded
from stlgym.errors import InputError
from stlgym.nn.device import pick_device
from stlgym.sim.percept import Percept

KIND = "world-model"


@dataclass
class Stream:
    """Where training stands in its env, between calls of `learn`."""

    env: Any
    lasting: Any = None  # the beliefs that go on from one episode to the next
    observation: np.ndarray | None = None
    state: AgentState | None = None
    sightings: list[Percept] = field(default_factory=list)  # those that are still to be studied
    reward: float = 0.0  # this and the next in the episode so far
    costs: Any = 0.0


def check_fit(body: dict[str, Any], found: dict[str, Any], whose: str, where: str) -> None:
    """`body` is what the learned models are laid out for, and `found` the same of the env at `where`."""
    for key, value in found.items():
        if body[key] != value:
            raise InputError(
                f"{whose} was made for {key} = {body[key]!r:.200}, and {where} has {value!r:.200}: train anew"
            )


class ModelAgent(PlanningAgent):
    """A planning agent that learns the `models` in which it plans."""

    preset_name: ClassVar[str]
    tables: ClassVar[dict[str, type]]

    def __init__(
        self,
        env: Any,
        seed: int = 0,
        device: str | torch.device = "auto",
        preset: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        self.device, self.configs = pick_device(device), configure(self.preset_name, self.tables, preset, settings)
        self.models, self.steps, self._stream = nn.ModuleDict(), 0, Stream(None)
        super().__init__(env, seed, self.configs["planner"])
        self._build()

    def learn(self, total_timesteps: int, callback: Callback | None = None) -> Self:
        """Act in the env for this many more steps, and learn from them. It stops early if `callback` returns False."""
        check_learn(total_timesteps, callback)
        goal = self.steps + total_timesteps
        while self.steps < goal:
            if not isinstance(self.env, gym.Env):
                raise InputError("the agent learns in a single env: call set_env(gym.make(...)) first")
            if self._stream.env is not self.env:  # the callback too may have called set_env
                self._stream = Stream(self.env)
            try:
                lesson = self._step(self._stream)
            except ResetNeeded:  # someone else has played the env's episode to its end
                self._stream.observation = self._stream.state = None
                continue
            if stops(callback, lesson):
                break
        return self

    def _step(self, stream: Stream) -> Lesson:
        if stream.observation is None:
            # Each episode has a seed of its own, so that training repeats whatever else the env was used for.
            seed = np.random.default_rng([self.seed, self.steps]).integers(MAX_SEED)
            stream.observation, _ = self.env.reset(seed=int(seed), options=self._reset_options())
        percept, first = self._place(self._read(stream.observation), stream.state, False)
        if first[0]:
            stream.reward, stream.costs, stream.state = 0.0, 0.0, None
        state = self._explore(stream, percept, first)
        observation, reward, *_, terminated, truncated, info = self.env.step(self._actions(state)[0])  # or six values
        over, reward = bool(terminated or truncated), float(reward)
        stream.observation, stream.state = (None, None) if over else (observation, state)
        stream.reward, stream.costs = stream.reward + reward, stream.costs + info["costs"]
        self.steps += 1
        self._digest(stream, state, observation, over)
        ended: tuple[Episode, ...] = ()
        if over:
            success, robustness = bool(info.get("is_success")), info.get("robustness", math.nan)  # unscored if cut off
            ended = (Episode(self.steps, int(percept.step[0]) + 1, success, robustness, stream.reward, stream.costs),)
        return Lesson(self.steps, float(info["cost"]), ended, over, state, reward, info, over)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings and all that was learned, in one step. An episode under way is not taken up again."""
        settings = {table: asdict(config) for table, config in self.configs.items()}
        description = {"agent": KIND, "seed": self.seed, "steps": self.steps, "settings": settings}
        tensors = self.models.state_dict()
        write_checkpoint(path, tensors, description | self._describe(tensors))

    @classmethod
    def load(cls, path: str | os.PathLike[str], env: Any, device: str | torch.device = "auto") -> Self:
        (tensors, description), name, kind = read_checkpoint(path), os.fspath(path), cls._class_for(env)
        if description.get("agent") != KIND:
            raise InputError(f"{name} holds no world-model agent")
        try:
            if not set(description["settings"]) <= set(kind.tables):
                raise InputError(
                    f"{name} was made for another kind of env: an agent fits either stlgym's scenarios or envs under "
                    "STLWrapper, so load it with an env like the one that it learned in"
                )
            agent = kind(env, description["seed"], device, **description["settings"])
            agent._restore(description, tensors, name)
            agent.models.load_state_dict(tensors)
            agent.steps = int(description["steps"])
        except (KeyError, TypeError, RuntimeError) as error:
            raise InputError(f"{name} is damaged: {error}") from None
        return agent

    @classmethod
    def _class_for(cls, env: Any) -> Any:
        return cls

    def _reset_options(self) -> dict[str, Any] | None:
        return None

    def _build(self) -> None:
        """Fill `models`, for the first env."""
        raise NotImplementedError

    def _explore(self, stream: Stream, percept: Percept, first: np.ndarray) -> AgentState:
        """The state, with the action to take while learning."""
        raise NotImplementedError

    def _digest(self, stream: Stream, state: AgentState, observation: np.ndarray, over: bool) -> None:
        """Learn from the step that `state`'s action took to `observation`."""
        raise NotImplementedError

    def _describe(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """What else a checkpoint holds. It may add to the tensors."""
        raise NotImplementedError

    def _restore(self, description: dict[str, Any], tensors: dict[str, Tensor], name: str) -> None:
        """Check and take up what `_describe` gave, and leave only the models' tensors."""
        raise NotImplementedError
