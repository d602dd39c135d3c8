"""A wrapped env's signals and endings, in the states that `WrappedModel` imagines."""

from collections.abc import Sequence

import numpy as np

from stlgym.agents.imagined import encode_predicates, imagine_predicates
from stlgym.agents.signals import SignalSources
from stlgym.agents.wrapped_env import signal_rows
from stlgym.envs.wrapper import STLWrapper
from stlgym.stl.offline import from_predicates
from stlgym.stl.tracker import Tracker

# Between these log-odds and their negative, the model does not know whether the env ends. That zone is the agent's
# margin at a cliff. It also lets a plan through to a goal at which the env ends, should the edge be learned too near.
SURE = 3.0


def _first(flags: np.ndarray) -> np.ndarray:
    """[..., H, K] -> [..., K]: the first step that is flagged, or the last."""
    return np.where(flags.any(-2), flags.argmax(-2), flags.shape[-2] - 1)


def stop_at_endings(rollouts: np.ndarray) -> np.ndarray:
    """The model has seen nothing beyond an ending, so a rollout [B, H, rows, K] stands still there."""
    ended = rollouts[:, :, -1] > SURE
    if not ended.any():
        return rollouts
    steps = np.minimum(np.arange(rollouts.shape[1])[:, None], _first(ended)[:, None])
    return np.take_along_axis(rollouts, steps[:, :, None], 1)


class WrappedSources(SignalSources):
    """Every signal depends on the plan, and is a row of the state: the observation, then the signals `read_out`."""

    def __init__(self, wrapper: STLWrapper, read_out: Sequence[str]) -> None:
        self._program, self._rows = wrapper.program(), signal_rows(wrapper, read_out)
        self.names, self._static = self._program.signals, []
        self.of_ego = np.arange(len(self.names))
        self.of_movers = self._mover_columns = self.of_ego[:0]
        self._code = encode_predicates(self._program, range(len(self._program.predicates)), self.of_ego, self.of_movers)

    def ego(self, states: np.ndarray) -> np.ndarray:
        """States [..., rows, K] -> [..., signals, K]."""
        return states.take(self._rows, -2)

    def _predicates(self, states: np.ndarray, undefined: float) -> np.ndarray:
        """States [H, rows, K] -> [H, predicates, K]."""
        (horizon, _, plans), none = states.shape, np.zeros(len(self._program.predicates), np.float32)
        values, world = np.empty((horizon, len(none), plans), np.float32), np.zeros((horizon, 0, 1), np.float32)
        imagine_predicates(self._code, self.ego(states), world, none, none + undefined, values)
        return values

    def spreads(self, states: np.ndarray) -> np.ndarray:
        """[predicates]: their standard deviations over states [N, rows], where they are finite."""
        return np.ma.masked_invalid(self._predicates(states.T[None], np.nan)[0]).std(1).filled(0)

    def peril(self, live: Tracker, rollouts: np.ndarray) -> np.ndarray:
        """[B, H, K]: the steps at which the env may end, in those rollouts whose spec would then be unmet."""
        peril, root = rollouts[:, :, -1] > -SURE, (self._program.root,)
        for row, seen in enumerate(live.seen().tolist()):
            left = len(live.predicates()) - seen
            peril[row, max(left - 1, 0) :] = False  # there the clock ends the episode anyway
            if len(plans := np.flatnonzero(peril[row].any(0))):
                states = rollouts[row].take(plans, 2)[:left]
                past = live.predicates()[:seen, :, row, None].repeat(len(plans), 2)
                values = np.concatenate([past, self._predicates(states, -np.inf)])
                for odds in (-SURE, SURE):
                    lengths = seen + 1 + _first(states[:, -1] > odds)
                    robustness = from_predicates(self._program, values, root, lengths=lengths, times=1)[0, 0]
                    peril[row, :, plans[robustness >= 0]] = False
        return peril
