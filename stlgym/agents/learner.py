"""What a run needs of an agent that learns."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from stlgym.errors import InputError, is_whole

MAX_TRAINING_STEPS = 10**10


@dataclass(frozen=True)
class TrainingConfig:
    steps: int = 10_000
    """The default length of a run."""

    def __post_init__(self) -> None:
        if not is_whole(self.steps) or not 0 <= self.steps <= MAX_TRAINING_STEPS:
            raise InputError(f"steps must be a whole number from 0 to {MAX_TRAINING_STEPS:,}, not {self.steps!r}")


class Episode(NamedTuple):
    """A training episode that has ended."""

    step: int  # the agent's count of steps at its end
    length: int
    success: bool
    robustness: float
    reward: float
    costs: np.ndarray  # [requirements]


class Lesson(NamedTuple):
    """What `learn` tells its callback after each step of its env, or of all its envs.

    The last four are None or 0 for an agent that learns in many envs. The env has not yet been reset if `over`.
    """

    step: int  # counted over all envs and all calls of `learn`
    cost: float  # run up since the last lesson, in unfinished episodes too
    episodes: tuple[Episode, ...]  # those that ended since the last lesson
    settled: bool  # whether a checkpoint saved now would hold all that these steps taught
    state: Any = None  # from which the agent acted
    reward: float = 0.0
    info: Any = None
    over: bool = False


Callback = Callable[[Lesson], Any]


class Learner(Protocol):
    """Made as `Agent(env, seed=0, device="auto", preset=None, **settings)`, from one env of `gym.make`."""

    steps: int
    configs: dict[str, Any]  # the preset's tables, as dataclasses

    def learn(self, total_timesteps: int, callback: Callback | None = None) -> Self:
        """Learn for this many more steps, or until `callback` returns False."""

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, Any]: ...

    def set_env(self, env: Any) -> None:
        """Take up another env, or refuse one that the agent does not fit."""

    def save(self, path: str | os.PathLike[str]) -> None: ...

    @classmethod
    def load(cls, path: str | os.PathLike[str], env: Any, device: Any = "auto") -> Self: ...


def check_learn(total_timesteps: Any, callback: Any) -> None:
    if not is_whole(total_timesteps) or total_timesteps < 0:
        raise InputError(f"the number of steps must be a whole number of 0 or more, not {total_timesteps!r}")
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function that takes each step's Lesson, not {callback!r:.80}")


def stops(callback: Callback | None, lesson: Lesson) -> bool:
    """Give the lesson to the callback, and say whether it asks to stop."""
    answer = None if callback is None else callback(lesson)
    return answer is False or answer is np.False_
