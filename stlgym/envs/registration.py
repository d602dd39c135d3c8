"""Registers one id for each file in the environment catalogue. This imports neither numba, torch nor pygame."""

from importlib.resources import files

import gymnasium as gym

CUSTOM_ID = "stlgym/Scenario-v0"


def catalogue() -> dict[str, str]:
    """The name of each shipped scenario by its id: reach_avoid.toml is stlgym/ReachAvoid-v0."""
    names = sorted(file.name[:-5] for file in files("stlgym_envs").iterdir() if file.name.endswith(".toml"))
    return {f"stlgym/{name.title().replace('_', '')}-v0": name for name in names}


def register() -> None:
    for env_id, scenario in {**catalogue(), CUSTOM_ID: None}.items():
        if env_id not in gym.registry:
            gym.register(
                env_id,
                entry_point="stlgym.envs.single:STLEnv",
                vector_entry_point="stlgym.envs.vector:STLVectorEnv",
                kwargs={"scenario": scenario},
                # The env checks the order of calls and every action itself.
                order_enforce=False,
                disable_env_checker=True,
            )
