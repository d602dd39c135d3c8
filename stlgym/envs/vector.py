"""A batch of episodes as a Gymnasium VectorEnv, with all three autoreset modes."""

import os
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from stlgym.envs.episodes import Episodes, EpisodesFace
from stlgym.envs.options import ResetNeeded, check_reset_options
from stlgym.envs.stream import STREAM_OPTIONS
from stlgym.errors import InputError, is_whole
from stlgym.sim.scenario import Scenario
from stlgym.sim.simulator import Seed
from stlgym.stl.tracker import COST, ENDED, REWARD, SUCCESS

Infos = dict[str, Any]
SCORED_AT_ONCE = 4096  # episodes; their histories are copied for it


def _masked(mask: np.ndarray, **values: Any) -> Infos:
    """Gymnasium's vector infos: `_key` says which envs have `key`."""
    return values | {f"_{key}": mask.copy() for key in values}


def _autoreset_mode(mode: AutoresetMode | str) -> AutoresetMode:
    try:
        return AutoresetMode(mode)
    except ValueError:
        choices = ", ".join(repr(known.value) for known in AutoresetMode)
        raise InputError(f"autoreset_mode must be an AutoresetMode or one of {choices}, not {mode!r}") from None


class STLVectorEnv(EpisodesFace, VectorEnv):
    """The keywords are those of `Episodes`, and any value of the scenario. See docs/environments.md."""

    def __init__(
        self,
        num_envs: int = 1,
        scenario: str | os.PathLike[str] | Scenario | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: None = None,
        **keywords: Any,
    ) -> None:
        if render_mode is not None:
            raise InputError("a batch does not render: replay its env i with gym.make and reset(seed=seed + i)")
        self.autoreset_mode = _autoreset_mode(autoreset_mode)
        self.metadata = {"autoreset_mode": self.autoreset_mode, "render_modes": []}
        self.episodes = Episodes(num_envs, scenario, **keywords)
        self.num_envs = self.episodes.size
        self.single_observation_space = self.episodes.observation_space()
        self.single_action_space = self.episodes.action_space()
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._everyone = np.ones(self.num_envs, bool)
        self._waiting: np.ndarray | None = None  # [B]: the envs that have ended and are not reset yet, if any
        self._latest: np.ndarray | None = None  # the observations, kept only for a reset of some envs

    def reset(self, *, seed: Seed = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, Infos]:
        check_reset_options(options, ("reset_mask", *STREAM_OPTIONS))
        chosen = self._read_mask(options["reset_mask"]) if options and "reset_mask" in options else self._everyone
        if chosen.all():
            observations = self.episodes.reset(seed, options=options)
        elif not self.episodes.started:
            raise ResetNeeded("the first reset() must be of every env, with no reset_mask")
        elif self._latest is None:
            raise InputError("a reset_mask needs an env that was made with autoreset_mode=AutoresetMode.DISABLED")
        else:
            observations = self.episodes.reset(seed, chosen, self._latest.copy(), options)
        if is_whole(seed):
            super().reset(seed=int(seed))  # type: ignore[arg-type]
        if self._waiting is not None:
            self._waiting = self._waiting & ~chosen if (self._waiting & ~chosen).any() else None
        self._keep(observations)
        return observations, self._infos(
            np.zeros(self.num_envs), np.zeros((self.num_envs, len(self.stl.names))), chosen
        )

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, Infos]:
        observations, outcome = self._step(actions), self.episodes.outcome[: self.episodes.costs.stop].copy()
        rewards, ended = outcome[REWARD], outcome[ENDED].astype(bool)
        infos = self._infos(outcome[COST], outcome[self.episodes.costs].T, self._everyone)
        if np.count_nonzero(ended):
            tracker, robustness = self.episodes.tracker, np.zeros(self.num_envs)
            lanes = np.flatnonzero(ended)
            for first in range(0, len(lanes), SCORED_AT_ONCE):
                some = lanes[first : first + SCORED_AT_ONCE]
                robustness[some] = tracker.robustness(some)
            rewards += tracker.final_reward(robustness)
            infos |= _masked(ended, is_success=outcome[SUCCESS] != 0, robustness=robustness)
            if self.autoreset_mode is AutoresetMode.SAME_STEP:
                infos = self._restart_now(ended, observations, infos)
            else:
                self._waiting = ended.copy()
        self._keep(observations)
        return observations, rewards, ended, np.zeros(self.num_envs, bool), infos

    def _step(self, actions: Any) -> np.ndarray:
        episodes, waiting = self.episodes, self._waiting
        if not episodes.started:
            raise ResetNeeded("call reset() before step()")
        if waiting is not None and self.autoreset_mode is AutoresetMode.DISABLED:
            fix = "call reset(options={'reset_mask': terminated}) before step()"
            raise ResetNeeded(f"the episode of env {waiting.argmax()} has ended and autoreset is off: {fix}")
        episodes.set_actions(actions, (self.num_envs,))
        self._waiting = None
        return episodes.step(waiting)

    def _infos(self, cost: np.ndarray, costs: np.ndarray, mask: np.ndarray) -> Infos:
        infos = {"cost": cost, "_cost": mask.copy(), "costs": costs, "_costs": mask.copy()}
        stream = self.episodes.stream
        return infos if stream is None else infos | _masked(mask, task=stream.tasks * mask)

    def _restart_now(self, ended: np.ndarray, observations: np.ndarray, infos: Infos) -> Infos:
        """An ended env's info moves to `final_info`, but its cost also stays where learners read it at every step."""
        final_observations = np.full(self.num_envs, None, object)
        final_observations[ended] = np.fromiter(observations[ended], object)
        final = {key: infos.pop(key) for key in ("is_success", "robustness")}
        final |= {key: (infos[key].T * ended).T for key in ("cost", "costs", "task") if key in infos}
        self.episodes.reset(None, ended, observations)
        running = self._infos(infos["cost"], infos["costs"], self._everyone)
        return running | _masked(ended, final_obs=final_observations, final_info=_masked(ended, **final))

    def _keep(self, observations: np.ndarray) -> None:
        if self.autoreset_mode is AutoresetMode.DISABLED:
            self._latest = observations.copy()

    def _read_mask(self, mask: Any) -> np.ndarray:
        chosen = np.asarray(mask)
        if chosen.dtype != bool or chosen.shape != (self.num_envs,):
            raise InputError(f"reset_mask must be {self.num_envs} bools, not {chosen.dtype} of shape {chosen.shape}")
        return chosen
