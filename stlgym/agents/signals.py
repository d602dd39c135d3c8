"""A program's signals, from what an agent perceives or imagines."""

import numpy as np

from stlgym.errors import InputError
from stlgym.sim.percept import Percept, ego_signals
from stlgym.sim.scenario import Scenario
from stlgym.stl.program import Program

EGO_SIGNALS = tuple(ego_signals(np.zeros((1, 7))))


class SignalSources:
    """Each signal is the ego's, and so depends on the plan; or the world's, and so depends on the movers' future."""

    def __init__(self, program: Program, scenario: Scenario) -> None:
        self.names = program.signals
        movers = [f"{name}.{axis}" for name in scenario.mover_names for axis in "xy"]
        shapes = {"arena", *scenario.shapes}
        self.of_ego = np.array([row for row, name in enumerate(self.names) if name in EGO_SIGNALS], np.int64)
        self.of_movers = np.array([row for row, name in enumerate(self.names) if name in movers], np.int64)
        self._mover_columns = np.array([movers.index(self.names[row]) for row in self.of_movers], np.int64)
        self._static = [(row, name) for row, name in enumerate(self.names) if name.partition(".")[0] in shapes]
        known = {*self.of_ego, *self.of_movers, *(row for row, _ in self._static)}
        for row, name in enumerate(self.names):
            if row not in known:
                raise InputError(
                    f"the agent cannot imagine the spec's signal {name!r}: it knows {', '.join(EGO_SIGNALS)}, "
                    "the shapes and the movers' positions"
                )

    def ego(self, states: np.ndarray) -> np.ndarray:
        """States [..., 7, K] -> [..., ego signals, K]."""
        signals = ego_signals(states.reshape(-1, *states.shape[-2:]))
        table = np.empty((len(signals["speed"]), len(self.of_ego), states.shape[-1]), np.float32)
        for column, row in enumerate(self.of_ego):
            table[:, column] = signals[self.names[row]]
        return table.reshape(*states.shape[:-2], *table.shape[1:])

    def world(self, percept: Percept, movers: np.ndarray) -> np.ndarray:
        """Movers [B, H, N, 2, S] -> [B, H, signals, S], the ego's rows zero."""
        batch, horizon, count, _, samples = movers.shape
        fixed = np.zeros((len(self.names), batch), np.float32)
        for row, name in self._static:
            fixed[row] = percept.static[name]
        table = fixed.T.repeat(samples, axis=1).repeat(horizon, axis=0).reshape(batch, horizon, -1, samples)
        table[:, :, self.of_movers] = movers.reshape(batch, horizon, 2 * count, samples).take(self._mover_columns, 2)
        return table

    def now(self, percept: Percept) -> np.ndarray:
        """[signals, B]."""
        table = self.world(percept, percept.movers[:, None, :, :, None])[:, 0, :, 0]
        table[:, self.of_ego] = self.ego(percept.ego[:, :, None])[:, :, 0]
        return table.T
