"""One scenario under one spec, as a Gymnasium Env."""

import os
from math import isfinite
from typing import Any

import gymnasium as gym
import numpy as np

from stlgym.envs.episodes import Episodes, EpisodesFace
from stlgym.envs.options import ONLY_LANE, ResetNeeded, check_reset_options, check_seed
from stlgym.envs.stream import STREAM_OPTIONS
from stlgym.errors import InputError
from stlgym.sim.scenario import Scenario
from stlgym.stl.tracker import COST, ENDED, REWARD, SUCCESS


class STLEnv(EpisodesFace, gym.Env):
    """The keywords are those of `Episodes`, and any value of the scenario. See docs/environments.md."""

    metadata = {"render_modes": ["human", "rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(
        self,
        /,
        scenario: str | os.PathLike[str] | Scenario | None = None,
        render_mode: str | None = None,
        **keywords: Any,
    ) -> None:
        if render_mode is not None and render_mode not in self.metadata["render_modes"]:
            raise InputError(f"render_mode must be 'human', 'rgb_array' or None, not {render_mode!r}")
        self.episodes = Episodes(1, scenario, **{"record": True, **keywords})
        self.observation_space, self.action_space = self.episodes.observation_space(), self.episodes.action_space()
        self.metadata = {**self.metadata, "render_fps": max(1, round(1 / self.scenario.dt))}
        self.render_mode = render_mode
        self.overlay: Any = None  # what an agent wants drawn over the scene
        self._view: Any = None
        self._running = False

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        check_seed(seed)
        check_reset_options(options, STREAM_OPTIONS)
        observation = self.episodes.reset(seed, options=options)[0]
        super().reset(seed=None if seed is None else int(seed))
        self._running = True
        if self._view is not None:
            self._view.restart()
        if self.render_mode == "human":
            self.render()
        info: dict[str, Any] = {"cost": 0.0, "costs": np.zeros(len(self.stl.names))}
        if self.episodes.stream is not None:
            info["task"] = self.episodes.stream.tasks.item()
        return observation, info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        episodes = self.episodes
        if not (self._running and episodes.started):
            raise ResetNeeded(f"call reset() before step(){': the episode has ended' if episodes.started else ''}")
        usual = type(action) is np.ndarray and action.shape == (2,) and action.dtype == np.float32
        if usual and isfinite(sum(action.tolist())) and not episodes.discrete:
            episodes.actions[0] = action
        else:
            episodes.set_actions(action, ())
        observation = episodes.step()[0]
        results = episodes.outcome[:, 0]
        values = results.tolist()
        reward, ended = values[REWARD], values[ENDED] != 0
        info = {"cost": values[COST], "costs": results[episodes.costs].copy()}
        if episodes.stream is not None:
            info["task"] = episodes.stream.tasks.item()
        if ended:
            self._running = False
            robustness = episodes.tracker.robustness(ONLY_LANE)
            reward += float(episodes.tracker.final_reward(robustness)[0])
            info |= {"is_success": values[SUCCESS] != 0, "robustness": float(robustness[0])}
        if self.render_mode == "human":
            self.render()
        return observation, reward, ended, False, info

    @property
    def verdicts(self) -> dict[str, bool | None]:
        """Each requirement's verdict so far: None while it is open."""
        states = self.episodes.outcome[self.episodes.verdicts, 0].tolist()
        return {name: None if state == 0 else state > 0 for name, state in zip(self.stl.names, states, strict=True)}

    def render(self) -> Any:
        if self.render_mode is None:
            raise InputError("render() needs an env that was made with render_mode='rgb_array' or 'human'")
        if not self.episodes.started:
            raise ResetNeeded("call reset() before render()")
        if self._view is None:
            from stlgym.envs.view import View

            self._view = View(self)
        return self._view.render()

    def close(self) -> None:
        if self._view is not None:
            self._view.close()
            self._view = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_view": None}  # pygame's objects cannot be copied
