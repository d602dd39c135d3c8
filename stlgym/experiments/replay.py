"""An evaluation's episode again, from its seed and its stored actions, so it is the same on any machine or batch."""

from collections import deque
from collections.abc import Iterator
from dataclasses import is_dataclass, replace
from typing import Any

import numpy as np

from stlgym.errors import InputError
from stlgym.experiments.episodes import Moment, play_episode
from stlgym.experiments.results import Result


class _Replayer:
    """Takes the stored actions. An agent, if there is one, sees the same observations and only imagines."""

    def __init__(self, actions: np.ndarray, agent: Any, changed: InputError) -> None:
        self._actions, self._agent, self._changed = deque(actions), agent, changed

    def predict(self, observation: np.ndarray, state: Any = None, **options: Any) -> tuple[np.ndarray, Any]:
        if not self._actions:
            raise self._changed
        action = self._actions.popleft()[None]
        if self._agent is not None:
            state = self._agent.predict(observation, state=state, **options)[1]
        if is_dataclass(state) and hasattr(state, "action"):  # its router must judge the action that was taken
            state = replace(state, action=action)  # type: ignore[type-var]
        return action, state


def replay(result: Result, seed: int, env: Any, agent: Any = None) -> Iterator[Moment]:
    """The moments of a stored episode in `env`, from `result.recipe.make`. It fails if the robustness differs."""
    actions = result.actions(seed)
    if actions is None:
        raise InputError(f"{result.folder} holds no actions for seed {seed}")
    changed = InputError(f"seed {seed} no longer plays as in {result.folder}: has the env changed? Evaluate it again")
    (row,) = result.episodes().query(f"seed == {seed}").to_dict("records")
    for moment in play_episode(env, _Replayer(actions, agent, changed), seed, task=row.get("task")):
        if moment.over and not np.isclose(moment.info["robustness"], row["robustness"], rtol=1e-4, atol=1e-4):
            raise changed
        yield moment


def picture(result: Result, seed: int) -> np.ndarray:
    """The last frame [height, width, 3] of a stored episode. It runs no agent, and draws only that frame."""
    with result.recipe.make("rgb_array") as env:
        deque(replay(result, seed, env), maxlen=0)
        return np.asarray(env.render())
