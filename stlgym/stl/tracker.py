"""Follows episodes against a spec, and gives each step's costs, reward, obligation state and ending.

From Python: fill `signals` and `control`, call `update()`, and read `results`.

From a kernel, for each block of `width` lanes: put the program's signals into the first rows of a scratch array
(row r is `scratch[r * width : (r + 1) * width]`; `new_scratch()` makes one, and each thread needs its own), and call
`track_block`. Lanes that pad the last block need signals that are not NaN; give them HOLD.

A lane's control is RESTART for the first sample of an episode, which has no cost, reward or ending; STEP after that;
STOP for a sample that is known to be the last; or HOLD to leave the lane as it is, with meaningless results.
Once a lane has ENDED, ask for its `robustness` before it restarts.
"""

import copy
import warnings
from functools import lru_cache

import numpy as np

from stlgym.errors import SpecError
from stlgym.stl.numba_block import SLACK
from stlgym.stl.offline import from_predicates
from stlgym.stl.online.ledger import Ledger
from stlgym.stl.online.outline import Outline
from stlgym.stl.online.scoring import (
    COST,
    COSTS,
    ENDED,
    PROGRESS,
    REWARD,
    SUCCESS,
    Scoring,
    compile_scoring,
)
from stlgym.stl.online.stream import (
    HOLD,
    LAST_TIME,
    ORIGIN,
    PADDED,
    RESTART,
    SCRATCH,
    STEP,
    STOP,
    STOP_ON_VIOLATION,
    WIDTH,
    make_plan,
    nan_error,
)
from stlgym.stl.online.tracking import track, track_block
from stlgym.stl.program import FUTURE, UNBOUNDED, Program, reachable

__all__ = [
    "COST",
    "ENDED",
    "HOLD",
    "PROGRESS",
    "RESTART",
    "REWARD",
    "STEP",
    "STOP",
    "SUCCESS",
    "Tracker",
    "track_block",
]

ROBUSTNESS_LIMIT = 1000.0  # of the "robustness" reward


def _check_deadlines(program: Program, steps: int, dt: float) -> None:
    for name, root in zip(program.names, program.requirements, strict=True):
        nodes = [program.nodes[index] for index in reachable(program.nodes, [root])]
        deadline = max((node.edge for node in nodes if node.op in FUTURE), default=0)
        if deadline > steps:
            raise SpecError(
                f"requirement {name!r} has a deadline of {deadline * dt:g} s ({deadline} steps), but an episode lasts "
                f"{steps * dt:g} s ({steps} steps). Bounds are in seconds: write `{deadline * dt:g} steps` if you "
                "meant steps, or lengthen the episode with steps="
            )


@lru_cache(maxsize=32)
def _compile(
    program: Program, steps: int | None, reward: str, stops: bool, reach: float | None, brief: bool
) -> tuple[Outline, Scoring]:
    outline = Outline(program, None if steps is None else steps + 1)
    return outline, compile_scoring(outline, reward, stops, reach, brief)


class Tracker:
    """`size` lanes, each in an episode of at most `steps` steps, and so of `steps + 1` samples.

    With `steps=None` there is no clock; that takes one lane and `update()`. `reach` is the gap to a target at which
    closeness to it is 0, such as the arena's diagonal. `dt` is for messages. With `brief=True` its results are just
    two rows, `progress` and ENDED, which is quicker.
    """

    def __init__(
        self,
        program: Program,
        size: int,
        steps: int | None,
        *,
        dt: float = 1.0,
        reward: str = "shaped",
        stop_on_violation: bool = False,
        reach: float | None = None,
        brief: bool = False,
    ) -> None:
        if steps is not None:
            _check_deadlines(program, steps, dt)
        self.program, self.size, self.steps, self.reward, self.reach = program, size, steps, reward, reach
        self.outline, scoring = _compile(program, steps, reward, bool(stop_on_violation), reach, brief)
        self.scoring, self.stop_on_violation = scoring, stop_on_violation
        self.feature_names, self.incomplete = scoring.features, scoring.incomplete
        self.costs = slice(COSTS, COSTS + len(program.names))  # rows of the results, like the next two
        self.obligations = slice(self.costs.stop, self.costs.stop + len(scoring.features))  # each in [0, 1]
        self.verdicts = slice(self.obligations.stop, self.obligations.stop + len(program.names))  # 1, -1, or 0: open
        self.rows, self.progress = (ENDED + 1, REWARD) if brief else (self.verdicts.stop, PROGRESS)

        self.plan = self.make_plan(program, size)
        self.width, self.padded = int(self.plan[WIDTH]), int(self.plan[PADDED])
        self.state = self.new_state(self.plan).reshape(-1)
        self._ledger = Ledger(self.outline, 1) if steps is None else None
        self._history = np.zeros((steps + 1 if steps else 0) * len(program.predicates) * self.padded)
        self._scratch = self.new_scratch()
        self._signals = np.zeros((1, len(program.signals), self.padded))
        self._results = np.zeros((1, self.rows, self.padded))
        self.control = np.full(self.padded, HOLD, np.uint8)

    def copy(self) -> "Tracker":
        """An independent tracker in the same state."""
        twin = copy.copy(self)
        for name in ("plan", "state", "control", "_scratch", "_signals", "_results"):
            setattr(twin, name, getattr(self, name).copy())
        used = int(self.seen().max()) * len(self.program.predicates) * self.padded
        twin._history = np.empty_like(self._history)  # the rest is written before it is read
        twin._history[:used] = self._history[:used]
        if self._ledger is not None:
            twin._ledger = copy.deepcopy(self._ledger, {id(fixed): fixed for fixed in (self.program, self.outline)})
        return twin

    def warn_if_incomplete(self) -> None:
        """Tell the user about requirements that fall outside the promise of the obligation state."""
        for name, reason in self.incomplete.items():
            message = f"the obligation state may not tell apart all situations of requirement {name!r}: {reason}"
            warnings.warn(f"{message}. Its costs, rewards and verdicts are still exact", stacklevel=3)

    def make_plan(self, program: Program, size: int) -> np.ndarray:
        """This tracker's scoring for `size` lanes, on the predicates as `program` computes them."""
        plan = make_plan(program, self.scoring.circuit, size, self.scoring.sections)
        plan[SCRATCH] += self.scoring.rows * plan[WIDTH]
        plan[[LAST_TIME, STOP_ON_VIOLATION]] = UNBOUNDED if self.steps is None else self.steps, self.stop_on_violation
        return plan

    def new_state(self, plan: np.ndarray) -> np.ndarray:
        """[blocks, words, width]."""
        words = 1 + len(self.scoring.circuit.registers) + len(self.scoring.sections[-1])
        return np.zeros((plan[PADDED] // plan[WIDTH], words, plan[WIDTH]), np.uint64)

    def new_scratch(self, plan: np.ndarray | None = None) -> np.ndarray:
        """It starts on a cache line, so that no vector straddles two."""
        plan = self.plan if plan is None else plan
        memory = np.zeros(plan[SCRATCH] + self.rows * plan[WIDTH] + SLACK)
        return memory[-memory.ctypes.data % 64 // memory.itemsize :][: len(memory) - SLACK]

    @property
    def history(self) -> np.ndarray:
        """Flat [time, predicates, padded]: the predicates' values in each lane's episode."""
        return self._history if self._ledger is None else self._ledger.values.reshape(-1)

    def predicates(self) -> np.ndarray:
        """`history` as [time, predicates, padded], for a tracker with a clock."""
        return self._history.reshape(self.outline.samples or 0, len(self.program.predicates), self.padded)

    @property
    def signals(self) -> np.ndarray:
        """[signals, padded]: the input of `update`."""
        return self._signals[0]

    @property
    def results(self) -> np.ndarray:
        """[rows, padded]: the output of `update`."""
        return self._results[0]

    def _by_lane(self) -> np.ndarray:
        return self.state.reshape(self.padded // self.width, -1, self.width)

    def lane_state(self, lane: int) -> np.ndarray:
        """[words]: all that a lane carries from one sample to the next."""
        return self._by_lane()[lane // self.width, :, lane % self.width]

    def seen(self) -> np.ndarray:
        """[size]: the samples in each lane's episode so far."""
        return self._by_lane()[:, 0].reshape(-1)[: self.size].astype(np.int64)

    def update(self) -> None:
        if (ledger := self._ledger) is not None:
            if self.control[0] == RESTART:
                ledger = self._ledger = Ledger(self.outline, 1)
            elif self.state[0] == ledger.origin + len(ledger.values):
                ledger.make_room()
            self.plan[ORIGIN] = ledger.origin
        bad = track(self.plan, self.state, self.history, self._scratch, self.control, self._results, self._signals)
        if bad >= 0:
            raise self.nan_error(bad, self.signals[:, bad % self.padded])

    def nan_error(self, code: int, signals: np.ndarray | None = None) -> SpecError:
        predicate, lane = divmod(code, self.padded)
        time = 0 if self.control[lane] == RESTART else int(self.seen()[min(lane, self.size - 1)])
        return nan_error(self.program, predicate, time, signals)

    def robustness(self, lanes: np.ndarray) -> np.ndarray:
        """The offline robustness of these lanes' episodes so far. `lanes` are indices, in rising order."""
        seen = self.seen()[lanes]
        if self._ledger is not None:
            return self._ledger.final(int(seen[0]))
        values = self.predicates()[: seen.max()]
        values = values if len(lanes) == self.padded else values.take(lanes, axis=2)
        lengths = None if seen.min() == len(values) else seen
        return from_predicates(self.program, values, (self.program.root,), lengths=lengths, times=1)[0, 0]

    def final_reward(self, robustness: np.ndarray) -> np.ndarray:
        """What the last step earns on top of its REWARD row."""
        limit = ROBUSTNESS_LIMIT if self.reward == "robustness" else 0.0
        return np.clip(robustness, -limit, limit)
