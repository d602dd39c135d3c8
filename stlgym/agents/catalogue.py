"""The agents, by name. A class is imported when it is asked for, since some need torch and some do not."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

from stlgym.errors import InputError, suggest

LEARNERS = {
    "world-model": "world_model.WorldModelAgent",
    "ppo": "sb3.PPOAgent",
    "ppo-lagrangian": "sb3.LagrangianAgent",
    "sac": "sb3.SACAgent",
}
READY = {  # these need no training
    "oracle": "oracle.OracleAgent",
    "straight": "scripted.StraightAgent",
    "random": "scripted.RandomAgent",
    "still": "scripted.StillAgent",
}
AGENTS = LEARNERS | READY


def check_name(name: Any, known: Iterable[str] = AGENTS) -> None:
    if not isinstance(name, str) or name not in known:
        fix = suggest(str(name).lower(), known) or f": choose from {', '.join(known)}"
        raise InputError(f"there is no agent {name!r}{fix}")


def _find(name: str, homes: dict[str, str]) -> Any:
    check_name(name, homes)
    module, _, kind = homes[name].partition(".")
    return getattr(import_module(f"stlgym.agents.{module}"), kind)


def learner(name: str) -> Any:
    """The class of an agent that learns, as `Learner` describes it."""
    return _find(name, LEARNERS)


def make_agent(name: str, env: Any, seed: int = 0, **settings: Any) -> Any:
    """An agent that needs no training. Only `oracle` has settings."""
    kind = _find(name, READY)
    if settings and name != "oracle":
        raise InputError(f"the agent {name!r} has no settings: leave out {', '.join(settings)}")
    return kind(env, seed, **settings)
