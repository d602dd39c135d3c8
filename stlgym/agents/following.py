"""What every agent that reads the spec shares: SB3's `predict`, and its own record of the open obligations."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from stlgym.agents.planner import Search
from stlgym.agents.signals import SignalSources
from stlgym.envs.options import as_array
from stlgym.errors import InputError, is_whole
from stlgym.render.scene import Overlay
from stlgym.sim.percept import Percept, read_observation
from stlgym.stl.tracker import HOLD, RESTART, STEP, Tracker

MAX_SEED = 2**32  # evaluation draws its layouts from seeds above this


class Terms(NamedTuple):
    """What a tracker needs to know of an env, beside its program."""

    steps: int
    dt: float
    reach: float | None


@dataclass(frozen=True)
class AgentState:
    """All that an agent carries from one step to the next, for each row of a batch. It is never changed."""

    percept: Percept
    tracker: Tracker
    beliefs: Any = None
    action: np.ndarray | None = None  # [B, A], in [-1, 1]
    search: Search | None = None
    futures: np.ndarray | None = None  # [B, H, N, 2, S]
    expert: np.ndarray | None = None  # [B]

    def overlay(self, row: int = 0) -> Overlay:
        """What the agent had in mind, to draw: `env.unwrapped.overlay = state.overlay()`."""
        expert = None if self.expert is None else int(self.expert[row])
        if self.search is None or self.futures is None:
            return Overlay(expert=expert)
        plans = self.search.rollouts[row, :, :2].transpose(2, 0, 1)
        futures = self.futures[row].transpose(3, 0, 1, 2)
        return Overlay(plans, self.search.safe[row], plans[self.search.best[row]], futures, expert)


class SpecAgent:
    def __init__(self, env: Any, seed: int = 0) -> None:
        if not is_whole(seed) or not 0 <= seed < MAX_SEED:
            raise InputError(f"seed must be a whole number from 0 to {MAX_SEED - 1}, not {seed!r}")
        self.seed = int(seed)
        self.set_env(env)

    def set_env(self, env: Any) -> None:
        """Take up an env's scenario and spec. It may be a single env or a vector of them."""
        self._take_up(env)
        self.env = env
        self._recent: tuple[AgentState | None, ...] = ()

    def _take_up(self, env: Any) -> None:
        """Set `sources`, `program`, `terms` and the observation's size, or refuse the env and change nothing."""
        inner = getattr(env, "unwrapped", env)
        if not hasattr(inner, "episodes"):
            raise InputError(
                f"{type(self).__name__} needs an stlgym env, as from gym.make('stlgym/Crossing-v0'); got {env!r}"
            )
        if not isinstance(getattr(env, "single_action_space", env.action_space), spaces.Box):
            raise InputError(f"{type(self).__name__} plans continuous actions: make the env without discrete actions")
        if env.observation_space != inner.observation_space or env.action_space != inner.action_space:
            raise InputError(
                f"{type(self).__name__} reads the env's own observations: leave out wrappers that change its spaces"
            )
        tracker, scenario = inner.episodes.tracker, inner.scenario
        self.sources, self.scenario = SignalSources(tracker.program, scenario), scenario
        self.program, self.terms = tracker.program, Terms(scenario.steps, scenario.dt, tracker.reach)
        self._observation_size = inner.episodes.shape[1]

    def predict(
        self,
        observation: Any,
        state: AgentState | None = None,
        episode_start: Any = None,
        deterministic: bool = True,
    ) -> tuple[np.ndarray, AgentState]:
        """The action for one observation, or for a batch, and the state to pass with the next.

        If no state is passed, the agent goes on from its last call, provided that this observation follows that one.
        Actions depend on the seed and the observations alone, whatever `deterministic` says.
        """
        percept = self._read(observation)
        if state is None:
            state = next((old for old in self._recent if old and self._follows(old, percept)), None)
        elif not isinstance(state, AgentState):
            raise InputError(f"state must be None, or the state that predict gave last; got a {type(state).__name__}")
        elif len(state.percept.step) != len(percept.step) or state.tracker.program is not self.program:
            raise InputError("this state is for another batch size or env: pass state=None to start anew")
        batch = len(percept.step)
        starts = np.asarray(False if episode_start is None else episode_start, bool).reshape(-1)
        if len(starts) not in (1, batch):
            raise InputError(f"episode_start has {len(starts)} flags for {batch} observations: give one for each")
        percept, first = self._place(percept, state, starts)
        new = self._act(percept, state, first)
        self._recent = (new, state)
        actions = self._actions(new)
        return actions[0] if np.ndim(observation) == 1 else actions, new

    def _place(self, percept: Percept, old: AgentState | None, starts: Any) -> tuple[Percept, np.ndarray]:
        """The percept, and [B]: whether it is the first that the agent sees of its episode."""
        first = np.ones(len(percept.step), bool) if old is None else percept.step != old.percept.step + 1
        return percept, first | starts

    def _actions(self, state: AgentState) -> np.ndarray:
        """[B, ...], as the env takes them."""
        assert state.action is not None
        return state.action.copy()

    def _read(self, observation: Any) -> Percept:
        """Another env's observation, or a normalised one, would read as some world, and a wrong one."""
        values = as_array(observation)
        if values.dtype.kind not in "iuf" or not np.isfinite(values).all():
            raise InputError("the observation must be an array of finite numbers, without the info that reset gives")
        size = self._observation_size
        if values.ndim not in (1, 2) or values.shape[-1] != size or not len(values):
            raise InputError(
                f"the agent's env gives observations of shape [{size}] or [batch, {size}], not {list(values.shape)}: "
                "call set_env(env) to take up another env or spec"
            )
        percept = self._percept(np.atleast_2d(values))
        if percept.step.min() < 0 or percept.step.max() > self.terms.steps:
            raise InputError("the observation's clock is outside the episode: pass observations as the env gives them")
        return percept

    def _percept(self, observations: np.ndarray) -> Percept:
        return read_observation(self.scenario, observations)

    def _follows(self, state: AgentState, percept: Percept) -> bool:
        if len(state.percept.step) != len(percept.step):
            return False
        return bool(percept.step.any() and ((percept.step == state.percept.step + 1) | (percept.step == 0)).all())

    def _act(self, percept: Percept, old: AgentState | None, first: np.ndarray, **options: Any) -> AgentState:
        percept, beliefs = self._perceive(percept, old, first, **options)
        tracker = self._tracker(len(first)) if old is None else old.tracker.copy()
        tracker.signals[:, : len(first)] = self.sources.now(percept)
        tracker.signals[:, len(first) :] = tracker.signals[:, :1]
        control = np.where(first, RESTART, STEP)
        while (control != HOLD).any():  # joining an episode late, it takes the present to have held all along
            tracker.control[: len(first)] = control
            tracker.update()
            control = np.where(tracker.seen() <= percept.step, STEP, HOLD)
        state = AgentState(percept, tracker, beliefs)
        return replace(state, **self._decide(state, old, first))

    def _tracker(self, size: int, brief: bool = True) -> Tracker:
        steps, dt, reach = self.terms
        return Tracker(self.program, size, steps, dt=dt, reach=reach, brief=brief)

    def _perceive(self, percept: Percept, old: AgentState | None, first: np.ndarray) -> tuple[Percept, Any]:
        """The best estimate of the world, and the beliefs to carry on."""
        raise NotImplementedError

    def _decide(self, state: AgentState, old: AgentState | None, first: np.ndarray) -> dict[str, Any]:
        """The action, and whichever other fields of the state explain it."""
        raise NotImplementedError
