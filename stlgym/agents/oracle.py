"""The planner on the true state and dynamics: a ceiling for learned models, and proof that a task can be solved."""

import os
from typing import Any

import numpy as np

from stlgym.agents.following import AgentState
from stlgym.agents.planner import PlannerConfig
from stlgym.agents.planning import PlanningAgent
from stlgym.agents.presets import configure
from stlgym.errors import InputError
from stlgym.sim.percept import Percept


def true_percept(env: Any, percept: Percept) -> Percept:
    """The percept with the movers where they really are. The rest of an observation is exact already."""
    simulator = env.unwrapped.simulator
    truths = [simulator.truth(row) for row in range(simulator.num_envs)]
    if [truth.step[0] for truth in truths] != percept.step.tolist():
        raise InputError(
            "this agent reads its env's true state, and these observations are not that env's latest: call set_env(env)"
        )
    return percept._replace(movers=np.concatenate([truth.movers for truth in truths]))


class OracleAgent(PlanningAgent):
    """It reads the simulator of its env, but not the random draws to come."""

    def __init__(self, env: Any, seed: int = 0, preset: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        super().__init__(env, seed, **configure("oracle", {"planner": PlannerConfig}, preset, settings))

    def _perceive(self, percept: Percept, old: AgentState | None, first: np.ndarray) -> tuple[Percept, Any]:
        return true_percept(self.env, percept), None

    def _imagine_ego(self, state: AgentState, actions: np.ndarray) -> np.ndarray:
        return np.stack([self.env.unwrapped.simulator.imagine_ego(row, plans) for row, plans in enumerate(actions)])

    def _imagine_movers(self, state: AgentState, keys: np.ndarray) -> np.ndarray:
        imagine, config = self.env.unwrapped.simulator.imagine_movers, self.planner
        return np.stack([imagine(row, config.horizon, config.futures, key) for row, key in enumerate(keys)])
