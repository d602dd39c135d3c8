"""Agents that need no training, by name."""

from typing import Any

from stlgym.agents.oracle import OracleAgent
from stlgym.agents.scripted import RandomAgent, StillAgent, StraightAgent
from stlgym.errors import InputError, suggest

AGENTS = {"oracle": OracleAgent, "straight": StraightAgent, "random": RandomAgent, "still": StillAgent}


def make_agent(name: str, env: Any, seed: int = 0) -> Any:
    if name not in AGENTS:
        raise InputError(f"there is no agent {name!r}{suggest(name, AGENTS) or ': choose from ' + ', '.join(AGENTS)}")
    return AGENTS[name](env, seed)
