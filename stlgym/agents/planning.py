"""An agent that searches for the plan with the best prospects, in whatever world its subclass imagines."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from stlgym.agents.following import AgentState, SpecAgent
from stlgym.agents.planner import PlannerConfig, Scores, row_keys, search
from stlgym.agents.prospects import Prospects


class PlanningAgent(SpecAgent):
    action_size = 2

    def __init__(self, env: Any, seed: int, planner: PlannerConfig) -> None:
        self.planner = planner
        super().__init__(env, seed)

    def set_env(self, env: Any) -> None:
        super().set_env(env)
        self._prospects = Prospects(self._tracker(1), self.sources.of_ego, self.sources.of_movers, self.planner)

    def _decide(self, state: AgentState, old: AgentState | None, first: np.ndarray) -> dict[str, Any]:
        config, percept, batch = self.planner, state.percept, len(first)
        keys = row_keys(self.seed, percept.step, percept.ego)
        futures = self._imagine_movers(state, keys)
        previous = np.zeros((batch, config.horizon, self.action_size), np.float32)
        if old is not None and old.search is not None:
            previous[~first] = old.search.plan[~first]
        found = search(partial(self._imagine_ego, state), self._scorer(state, futures), previous, config, keys)
        return {"action": found.plan[:, 0], "search": found, "futures": futures}

    def _scorer(self, state: AgentState, futures: np.ndarray) -> Callable[[np.ndarray], Scores]:
        """The score of what `_imagine_ego` gives."""
        score = self._prospects.scorer(state.tracker, self.sources.world(state.percept, futures), self._wariness(state))
        return lambda states: score(self.sources.ego(states))

    def _wariness(self, state: AgentState) -> np.ndarray:
        """[B]: a factor on the safety margins."""
        return np.ones(len(state.percept.step))

    def _imagine_ego(self, state: AgentState, actions: np.ndarray) -> np.ndarray:
        """Actions [B, H, A, K] -> states [B, H, 7, K]."""
        raise NotImplementedError

    def _imagine_movers(self, state: AgentState, keys: np.ndarray) -> np.ndarray:
        """[B, H, N, 2, S], each row drawn from its own one of `keys` [B]."""
        raise NotImplementedError
