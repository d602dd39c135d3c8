"""An agent that searches for the plan with the best prospects, in whatever world its subclass imagines."""

from typing import Any

import numpy as np

from stlgym.agents.following import AgentState, SpecAgent
from stlgym.agents.planner import PlannerConfig, Scores, search
from stlgym.agents.prospects import Prospects


class PlanningAgent(SpecAgent):
    def __init__(self, env: Any, seed: int, planner: PlannerConfig) -> None:
        self.planner = planner
        super().__init__(env, seed)

    def set_env(self, env: Any) -> None:
        super().set_env(env)
        self._prospects = Prospects(self._tracker(1, record=False).outline, self.sources, self.planner)

    def _decide(self, state: AgentState, old: AgentState | None, first: np.ndarray) -> dict[str, Any]:
        config, percept, batch = self.planner, state.percept, len(first)
        rng = np.random.default_rng([self.seed, *percept.step[:1], *percept.ego[0, :2].copy().view(np.uint32)])
        futures = self._imagine_movers(state, rng)
        world, wary = self.sources.world(percept, futures), self._wariness(state)
        lookout = self._lookout(batch * config.plans)

        def score(rollouts: np.ndarray) -> Scores:
            return self._prospects.score(state.tracker, lookout, self.sources.ego(rollouts), world, wary)

        previous = np.zeros((batch, config.horizon, 2), np.float32)
        if old is not None and old.search is not None:
            previous[~first] = old.search.plan[~first]
        found = search(lambda actions: self._imagine_ego(state, actions), score, previous, config, rng)
        return {"action": found.plan[:, 0], "search": found, "futures": futures}

    def _wariness(self, state: AgentState) -> np.ndarray:
        """[B]: a factor on the safety margins."""
        return np.ones(len(state.percept.step))

    def _imagine_ego(self, state: AgentState, actions: np.ndarray) -> np.ndarray:
        """Actions [B, H, 2, K] -> states [B, H, 7, K]."""
        raise NotImplementedError

    def _imagine_movers(self, state: AgentState, rng: np.random.Generator) -> np.ndarray:
        """[B, H, N, 2, S]."""
        raise NotImplementedError
