"""The envs that a model-free agent trains in: copies of the user's, and what the policy sees of them."""

from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from stlgym.agents.learner import Episode
from stlgym.agents.sb3_config import NetworkConfig
from stlgym.envs.registration import CUSTOM_ID
from stlgym.envs.sb3 import make_sb3_vec
from stlgym.envs.single import STLEnv
from stlgym.envs.six_value import SixValueStep
from stlgym.errors import InputError
from stlgym.stl.spec import Spec


def _attribute(env: Any, name: str) -> Any:
    """Of an env, one of its wrappers or a batch. None if there is no such thing."""
    if isinstance(env, gym.Env):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return getattr(env, name, None)


def describe(env: Any) -> dict[str, Any]:
    """What a policy is bound to, as plain data: the spec, and the layout of observations and actions."""
    spec, slices = _attribute(env, "stl"), _attribute(env, "slices")
    if not isinstance(spec, Spec) or slices is None:
        raise InputError(f"the agent needs an env of gym.make('stlgym/...'), or one in an STLWrapper, not {env!r:.80}")
    batched = isinstance(env, gym.vector.VectorEnv)
    seen, actions = (getattr(env, "single_" * batched + name) for name in ("observation_space", "action_space"))
    parts = {name: part.stop - part.start for name, part in slices.items()}
    if seen.shape != (sum(parts.values()),):
        raise InputError(
            f"the agent needs the env's own observations, not {seen}: take off the wrapper that makes them"
        )
    return {"stl": spec.text, "dt": spec.dt, "params": spec.params, "observations": parts, "actions": str(actions)}


def _meaning(task: dict[str, Any]) -> tuple[Any, ...]:
    """A spec's text, apart from its comments, spacing and spelling."""
    program = Spec(task["stl"], task["dt"], task["params"], "episode").program()
    return program.signals, program.terms, program.predicates, program.nodes, program.requirements


def check_fit(own: dict[str, Any], other: dict[str, Any], whose: str) -> None:
    """Refuse an env that `describe` tells apart from the one that a policy was made for."""
    fix = "Its policy fits no other: train anew, or use the world-model agent"
    for name in own["params"]:
        if (mine := own["params"][name]) != (theirs := other["params"].get(name, mine)):
            raise InputError(f"{whose} was made for a spec with {name} = {mine:g}, not {theirs:g}. {fix}")
    if own["dt"] != other["dt"]:
        raise InputError(f"{whose} was made for dt = {own['dt']:g}, not {other['dt']:g}: train anew")
    if own["stl"] != other["stl"] and _meaning(own) != _meaning(other):
        raise InputError(f"{whose} was made for another spec than this env's. {fix}")
    if list(own["observations"].items()) != list(other["observations"].items()):
        mine, theirs = (", ".join(f"{n} {size}" for n, size in task["observations"].items()) for task in (own, other))
        raise InputError(f"{whose} was made for observations of {mine}, and this env has {theirs}: train anew")
    if own["actions"] != other["actions"]:
        raise InputError(f"{whose} was made for actions in {own['actions']}, not {other['actions']}: train anew")


def visible_columns(env: Any, network: NetworkConfig) -> np.ndarray:
    """The numbers of an observation that the policy gets."""
    slices = _attribute(env, "slices")
    hidden = set() if network.obligations else {"obligations"}
    if not network.members and "nearest" in slices:
        shapes = _attribute(env, "scenario").shapes
        hidden |= {"movers", *(name for name, shape in shapes.items() if (shape.count or 0) > 1)}
    return np.concatenate([np.arange(part.start, part.stop) for name, part in slices.items() if name not in hidden])


def copies(env: Any, count: int, stop_on_violation: bool, penalties: bool) -> VecEnv:
    """A bare stlgym env gives one fast batch. Any other is copied with its wrappers, reward and endings."""
    if isinstance(env, SixValueStep):
        env = env.env
    if not isinstance(env, gym.Env):
        raise InputError("the agent makes its own batch from a single env: pass it one of gym.make(...)")
    if isinstance(env, STLEnv):
        tracker = env.episodes.tracker
        return make_sb3_vec(
            CUSTOM_ID,
            count,
            scenario=env.scenario,
            stl=env.stl,
            reward="progress" if tracker.reward == "shaped" and not penalties else tracker.reward,
            stop_on_violation=stop_on_violation or tracker.stop_on_violation,
            discrete=env.episodes.discrete,
            threads=1,
        )
    if env.render_mode == "human":
        raise InputError(f"each of the agent's {count} copies of the env would draw a window: leave out render_mode")
    try:
        return VecMonitor(DummyVecEnv([lambda: deepcopy(env)] * count))
    except (TypeError, RuntimeError) as error:
        raise InputError(f"the agent trains in copies of the env, and copy.deepcopy fails on it: {error}") from None


class Ledger(VecEnvWrapper):
    """Counts costs and episodes as they really were, and passes on only the visible columns."""

    def __init__(self, envs: VecEnv, columns: np.ndarray) -> None:
        whole: Any = envs.observation_space
        super().__init__(envs, spaces.Box(whole.low[columns], whole.high[columns]))
        self.columns = columns
        self.cost = 0.0  # of the last step
        self._ended: list[tuple[Any, ...]] = []  # with the last step

    def reset(self) -> np.ndarray:
        observations = np.asarray(self.venv.reset())
        self._costs = np.array([info["costs"] for info in self.unwrapped.reset_infos])  # [B, requirements], so far
        return observations[:, self.columns]

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        costs = np.array([info["costs"] for info in infos])
        self._costs += costs
        self.cost = float(costs.sum())
        self._ended = [self._close(int(index), infos[index]) for index in np.flatnonzero(dones)]
        return np.asarray(observations)[:, self.columns], rewards, dones, infos

    def _close(self, index: int, info: dict[str, Any]) -> tuple[Any, ...]:
        info["terminal_observation"] = info["terminal_observation"][self.columns]
        costs, self._costs[index] = self._costs[index].copy(), 0
        # An episode that a wrapper cuts from outside has no verdict.
        verdict = bool(info.get("is_success", False)), float(info.get("robustness", np.nan))
        return int(info["episode"]["l"]), *verdict, float(info["episode"]["r"]), costs

    def ended(self, step: int) -> tuple[Episode, ...]:
        """The episodes that the last step ended. `step` is the agent's count."""
        return tuple(Episode(step, *rest) for rest in self._ended)
