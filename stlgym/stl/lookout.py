"""Continues a tracker's episode through many imagined futures, given as the values of its predicates."""

from dataclasses import replace

import numpy as np

from stlgym.stl.online.scoring import predicates_read
from stlgym.stl.online.stream import PADDED, STEP
from stlgym.stl.online.tracking import track
from stlgym.stl.program import Arith, Term
from stlgym.stl.tracker import Tracker

_NO_HISTORY = np.empty(0)


class Lookout:
    """For `lanes` futures of any tracker made like this one. `predicates` are those that its results depend on."""

    def __init__(self, like: Tracker, lanes: int) -> None:
        program = like.program
        self.predicates = predicates_read(like.scoring, len(program.predicates))
        column = {predicate: column for column, predicate in enumerate(self.predicates)}
        given = replace(  # a predicate that nothing reads may have any value
            program,
            signals=tuple(program.labels[predicate] for predicate in self.predicates) or ("",),
            terms=tuple(Term(Arith.SIGNAL, index) for index in range(max(len(column), 1))),
            predicates=tuple(p._replace(term=column.get(index, 0)) for index, p in enumerate(program.predicates)),
        )
        self._plan = like.make_plan(given, lanes)
        self._scratch, self._rows = like.new_scratch(self._plan), like.rows
        self._state = like.new_state(self._plan)
        self._control = np.full(self._plan[PADDED], STEP, np.uint8)

    def foresee(self, live: Tracker, lane: int, values: np.ndarray) -> np.ndarray:
        """Results [H, rows, lanes] if this lane of `live` goes on with `values` [H, predicates, lanes], none NaN."""
        self._state[:] = live.lane_state(lane)[:, None]
        results = np.empty((len(values), self._rows, len(self._control)))
        track(self._plan, self._state.ravel(), _NO_HISTORY, self._scratch, self._control, results, values.astype(float))
        return results
