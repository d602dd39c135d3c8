"""A program's signals, from what an agent perceives or imagines."""

import numpy as np

from stlgym.errors import InputError, SpecError
from stlgym.sim.percept import Percept, ego_signals
from stlgym.sim.scenario import Scenario
from stlgym.stl.program import Program
from stlgym.stl.terms import encode_terms, run_terms
from stlgym.stl.tracker import Tracker

EGO_SIGNALS = tuple(ego_signals(np.zeros((1, 7))))


class SignalSources:
    """Each signal is the ego's, and so depends on the plan; or the world's, and so depends on the movers' future."""

    def __init__(self, program: Program, scenario: Scenario) -> None:
        self.names = program.signals
        self._code = encode_terms(program.terms, [predicate.term for predicate in program.predicates], len(self.names))
        movers = [f"{name}.{axis}" for name in scenario.mover_names for axis in "xy"]
        shapes = {"arena", *scenario.shapes}
        self.of_ego = np.array([row for row, name in enumerate(self.names) if name in EGO_SIGNALS], np.int64)
        self.of_movers = np.array([row for row, name in enumerate(self.names) if name in movers], np.int64)
        self._mover_columns = [movers.index(self.names[row]) for row in self.of_movers]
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
        table = np.zeros((batch, horizon, len(self.names), samples), np.float32)
        table[:, :, self.of_movers] = movers.reshape(batch, horizon, 2 * count, samples)[:, :, self._mover_columns]
        for row, name in self._static:
            table[:, :, row] = percept.static[name][:, None, None]
        return table

    def now(self, percept: Percept) -> np.ndarray:
        """[signals, B]."""
        table = self.world(percept, percept.movers[:, None, :, :, None])[:, 0, :, 0]
        table[:, self.of_ego] = self.ego(percept.ego[:, :, None])[:, :, 0]
        return table.T

    def foresee(self, live: Tracker, lookout: Tracker, ego: np.ndarray, world: np.ndarray) -> np.ndarray:
        """The results [H, rows, B * K] of continuing `live` through each plan, in the first of the world's futures."""
        batch, horizon, _, plans = ego.shape
        table = np.empty((horizon, len(self.names), batch, plans))
        table[:] = world[..., :1].transpose(1, 2, 0, 3)
        table[:, self.of_ego] = ego.transpose(1, 2, 0, 3)
        samples = table.reshape(horizon, len(self.names), batch * plans)
        try:
            return lookout.foresee(live, samples)
        except SpecError:  # a predicate is NaN, which is an error only in what really happens
            self._hold_where_undefined(samples, live.signals[:, :batch].repeat(plans, axis=1))
            return lookout.foresee(live, samples)

    def _hold_where_undefined(self, samples: np.ndarray, before: np.ndarray) -> None:
        """Where a predicate is NaN, repeat the sample before. samples [H, signals, lanes], before [signals, lanes]."""
        code, lanes = self._code, samples.shape[2]
        rows = np.empty((code.rows, lanes))
        for sample in samples:
            rows[: len(sample)] = sample
            run_terms(code.code.ravel(), code.constants, rows.reshape(-1), lanes, lanes)
            np.copyto(sample, before, where=np.isnan(rows[code.outputs]).any(0))
            before = sample
