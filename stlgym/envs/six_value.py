"""The step of Safety-Gymnasium and OmniSafe."""

from typing import Any, SupportsFloat

import gymnasium as gym

from stlgym.errors import InputError


class SixValueStep(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """`step` gives observation, reward, cost, terminated, truncated, info. Apply it after every other wrapper."""

    def __init__(self, env: gym.Env) -> None:
        if not isinstance(env, gym.Env):
            raise InputError(f"SixValueStep wraps one gymnasium.Env, not {type(env).__name__}")
        gym.utils.RecordConstructorArgs.__init__(self)
        gym.Wrapper.__init__(self, env)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, float, bool, bool, dict]:  # type: ignore[override]
        observation, reward, terminated, truncated, info = self.env.step(action)
        if "cost" not in info:
            raise InputError("SixValueStep needs info['cost']: wrap the env in STLWrapper first")
        return observation, reward, info["cost"], terminated, truncated, info
