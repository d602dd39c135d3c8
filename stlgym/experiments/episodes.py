"""Plays one episode of an agent in a single environment, a sample at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from stlgym.render.scene import Overlay


def task_in_turn(env: Any, seed: Any) -> Any:
    """The task for the episode of a seed, or for an array of them: each in turn. None without shifts."""
    tasks = getattr(env.unwrapped, "tasks", ()) if hasattr(env.unwrapped, "episodes") else ()
    return np.array(tasks)[seed % len(tasks)] if tasks else None


class Moment(NamedTuple):
    """One sample. The action, reward and info are those of the step that led to it: None, 0 and reset's at first."""

    observation: np.ndarray
    action: np.ndarray | None
    reward: float
    info: dict[str, Any]
    state: Any  # the agent's, after it has seen this observation; hand the last one to the next episode
    over: bool


def play_episode(
    env: gym.Env,
    agent: Any,
    seed: int | None = None,
    state: Any = None,
    caption: str | None = None,
    task: int | None = None,
) -> Iterator[Moment]:
    """Reset, then yield each sample. `agent` has SB3's `predict`.

    At each yield the agent has planned from that sample but not yet acted, so `env.render()` shows the plan where it
    was made, under `caption`. The agent's state supplies it through a method `overlay()`, if it has one.
    In an env with shifts, `task` pins the episode's task.
    """
    inner: Any = env.unwrapped
    inner.overlay = None
    observation, info = env.reset(seed=seed, options=None if task is None else {"task": task})
    moment = Moment(observation, None, 0.0, info, state, False)
    overlay = Overlay(caption=caption)
    while not moment.over:
        start = np.array([moment.action is None])
        actions, state = agent.predict(moment.observation[None], state=state, episode_start=start, deterministic=True)
        if env.render_mode is not None:
            imagined = state.overlay() if hasattr(state, "overlay") else None
            inner.overlay = overlay = replace(imagined or Overlay(), **({"caption": caption} if caption else {}))
        yield moment._replace(state=state)
        observation, reward, terminated, truncated, info = env.step(actions[0])
        moment = Moment(observation, actions[0], float(reward), info, state, terminated or truncated)
    inner.overlay = Overlay(expert=overlay.expert, caption=overlay.caption)  # nothing is planned past the end
    yield moment


def episode_frames(env: gym.Env, moments: Iterator[Moment], hold: int = 15) -> Iterator[np.ndarray]:
    """A frame for each of `play_episode`'s moments. The last is shown `hold` more times, so that it can be read."""
    for moment in moments:
        frame: Any = env.render()
        yield from [frame] * (1 + hold * moment.over)
