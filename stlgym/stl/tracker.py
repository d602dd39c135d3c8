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
from stlgym.jit import kernel
from stlgym.stl.offline import from_predicates
from stlgym.stl.online.interpreter import CLOCK_ROW, Word, run_circuit
from stlgym.stl.online.ledger import Ledger
from stlgym.stl.online.outline import Outline
from stlgym.stl.online.scoring import (
    COST,
    COSTS,
    ENDED,
    POSSIBLE,
    PROGRESS,
    REWARD,
    SATISFIED,
    SUCCESS,
    Scoring,
    compile_scoring,
)
from stlgym.stl.online.sheet import Source
from stlgym.stl.online.stream import (
    CLOSING,
    CLOSING_OUTPUTS,
    HOLD,
    LAST_TIME,
    MORE_SECTIONS,
    ORIGIN,
    OUTPUTS,
    PADDED,
    PREDICATES,
    REGISTERS,
    RESTART,
    SCORE_AT,
    SCRATCH,
    STEP,
    STOP,
    STOP_ON_VIOLATION,
    WIDTH,
    advance,
    circuit_rows,
    copy_row,
    evaluate_predicates,
    make_plan,
    nan_error,
    run_block_terms,
    section,
)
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

SHEET, SHEET_CONSTANTS, INPUTS, RESULTS, STORED = range(MORE_SECTIONS, MORE_SECTIONS + 5)
FROM_PREDICATE, FROM_WIRE, FROM_CLOSING, FROM_MEMORY, FROM_TIME, FROM_ENDED = map(int, Source)
ENDED_ROW = 1  # the sheet's second input
ROBUSTNESS_LIMIT = 1000.0  # of the "robustness" reward


@kernel(_nrt=False, forceinline=True)
def _record(
    plan: np.ndarray,
    history: np.ndarray,
    scratch: np.ndarray,
    words: np.ndarray,
    control: np.ndarray,
    first: int,
    width: int,
) -> None:
    """Keep the predicates' values: history is [time, predicate, lane]."""
    predicates, padded = section(plan, PREDICATES), plan[PADDED]
    for i in range(Word(width)):
        row = np.int64(words[Word(CLOCK_ROW * width) + i]) - plan[ORIGIN]
        at = row * len(predicates) * padded + first + np.int64(i)
        if control[i] != HOLD and at < len(history):
            for p in range(len(predicates)):
                history[Word(at + p * padded)] = scratch[Word(predicates[p] * width) + i]


@kernel(_nrt=False, forceinline=True)
def _mark_endings(plan: np.ndarray, words: np.ndarray, sheet: np.ndarray, control: np.ndarray, width: int) -> bool:
    outputs, last, stops, any_ended = section(plan, OUTPUTS), Word(plan[LAST_TIME]), plan[STOP_ON_VIOLATION] != 0, False
    satisfied, possible = Word(outputs[SATISFIED] * width), Word(outputs[POSSIBLE] * width)
    for i in range(Word(width)):
        decided = (words[satisfied + i] != 0) | (stops & (words[possible + i] == 0))
        ended = (control[i] == STOP) | ((control[i] == STEP) & (decided | (words[Word(CLOCK_ROW * width) + i] >= last)))
        sheet[Word(ENDED_ROW * width) + i] = ended
        any_ended |= ended
    return any_ended


@kernel(_nrt=False, forceinline=True)
def _as_numbers(sheet: np.ndarray, to: Word, words: np.ndarray, at: int, width: int) -> None:
    for i in range(Word(width)):
        sheet[to + i] = np.int64(words[Word(at * width) + i])


@kernel(_nrt=False, forceinline=True)
def _fill_sheet(
    plan: np.ndarray, scratch: np.ndarray, words: np.ndarray, memory: np.ndarray, control: np.ndarray, width: int
) -> None:
    sheet, inputs, outputs = scratch[Word(plan[SCORE_AT]) :], section(plan, INPUTS), section(plan, OUTPUTS)
    any_ended = _mark_endings(plan, words, sheet, control, width)
    for at in range(0, len(inputs), 3):
        source, index, to = inputs[at], inputs[at + 1], Word(inputs[at + 2] * width)
        if source in (FROM_WIRE, FROM_TIME):
            _as_numbers(sheet, to, words, outputs[index] if source == FROM_WIRE else CLOCK_ROW, width)
        elif source == FROM_PREDICATE:
            copy_row(sheet, to, scratch, section(plan, PREDICATES)[index] * width, width)
        elif source == FROM_MEMORY:
            for i in range(Word(width)):
                kept = memory[Word(index * width) + i]
                sheet[to + i] = 0.0 if control[i] == RESTART else kept
    if any_ended:
        run_circuit(section(plan, CLOSING), words, width)
    for at in range(0, len(inputs), 3):
        if inputs[at] == FROM_CLOSING:
            row = section(plan, CLOSING_OUTPUTS)[inputs[at + 1]] if any_ended else 0  # row 0 is zeros
            _as_numbers(sheet, Word(inputs[at + 2] * width), words, row, width)


@kernel(_nrt=False, forceinline=True)
def _track(
    plan: np.ndarray,
    state: np.ndarray,
    history: np.ndarray,
    scratch: np.ndarray,
    control: np.ndarray,
    results: np.ndarray,
    block: int,
    width: int,
) -> int:
    bad = evaluate_predicates(plan, scratch, width)
    if bad >= 0:
        return bad // width * plan[PADDED] + block * width + bad % width
    stored, registers = section(plan, STORED), len(section(plan, REGISTERS)) + 1
    mine = state[Word(block * (registers + len(stored)) * width) :]
    memory, sheet = mine[Word(registers * width) :].view(np.float64), scratch[Word(plan[SCORE_AT]) :]
    words = circuit_rows(plan, scratch)
    advance(plan, mine, scratch, control, width)
    _record(plan, history, scratch, words, control, block * width, width)
    _fill_sheet(plan, scratch, words, memory, control, width)
    run_block_terms(section(plan, SHEET), section(plan, SHEET_CONSTANTS), sheet, width)
    for index, row in enumerate(section(plan, RESULTS)):
        copy_row(results, index * width, sheet, row * width, width)
    for index, row in enumerate(stored):
        for i in range(Word(width)):
            kept, new = memory[Word(index * width) + i], sheet[Word(row * width) + i]
            memory[Word(index * width) + i] = kept if control[i] == HOLD else new
    return -1


@kernel(_nrt=False)
def track_block(
    plan: np.ndarray,
    state: np.ndarray,
    history: np.ndarray,
    scratch: np.ndarray,
    control: np.ndarray,
    results: np.ndarray,
    block: int,
) -> int:
    """One sample for one block. `plan`, `state` and `history` are the tracker's own, whole.

    `control` is uint8 [width] and `results` float64 [rows * width], both for this block. Gives -1, or if a predicate
    is NaN, leaves the block as it was and gives a code for `Tracker.nan_error`.
    """
    if plan[WIDTH] == 1:
        return _track(plan, state, history, scratch, control, results, block, np.int64(1))
    return _track(plan, state, history, scratch, control, results, block, plan[WIDTH])


@kernel(_nrt=False)
def track(
    plan: np.ndarray,
    state: np.ndarray,
    history: np.ndarray,
    scratch: np.ndarray,
    control: np.ndarray,
    results: np.ndarray,
    signals: np.ndarray,
) -> int:
    """Consecutive samples of every lane: signals [times, signals, padded] -> results [times, rows, padded]."""
    width, rows, block_results = plan[WIDTH], results.shape[1], scratch[Word(plan[SCRATCH]) :]
    for first in range(0, plan[PADDED], width):
        for time in range(len(signals)):
            for signal in range(signals.shape[1]):
                copy_row(scratch, signal * width, signals[time, signal], first, width)
            bad = track_block(plan, state, history, scratch, control[first:], block_results, first // width)
            if bad >= 0:
                return bad
            for row in range(rows):
                copy_row(results[time, row], first, block_results, row * width, width)
    return -1


def _check_deadlines(program: Program, steps: int, dt: float) -> None:
    for name, root in zip(program.names, program.requirements, strict=True):
        nodes = [program.nodes[index] for index in reachable(program.nodes, [root])]
        deadline = max((node.lo if node.hi == UNBOUNDED else node.hi for node in nodes if node.op in FUTURE), default=0)
        if deadline > steps:
            raise SpecError(
                f"requirement {name!r} has a deadline of {deadline * dt:g} s ({deadline} steps), but an episode lasts "
                f"{steps * dt:g} s ({steps} steps). Bounds are in seconds: write `{deadline * dt:g} steps` if you "
                "meant steps, or lengthen the episode with steps="
            )


@lru_cache(maxsize=32)
def _compile(
    program: Program, steps: int | None, reward: str, stops: bool, reach: float | None
) -> tuple[Outline, Scoring]:
    outline = Outline(program, None if steps is None else steps + 1)
    return outline, compile_scoring(outline, reward, stops, reach)


class Tracker:
    """`size` lanes, each in an episode of at most `steps` steps, and so of `steps + 1` samples.

    With `steps=None` there is no clock; that takes one lane and `update()`. `reach` is the gap to a target at which
    closeness to it is 0, such as the arena's diagonal. `dt` is for messages. With `record=False` it keeps no history,
    and so has no `robustness`.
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
        record: bool = True,
    ) -> None:
        if steps is not None:
            _check_deadlines(program, steps, dt)
        self.program, self.size, self.steps, self.reward, self.reach = program, size, steps, reward, reach
        self.outline, scoring = _compile(program, steps, reward, bool(stop_on_violation), reach)
        self.feature_names, self.incomplete = scoring.features, scoring.incomplete
        self.costs = slice(COSTS, COSTS + len(program.names))  # rows of the results, like the next two
        self.obligations = slice(self.costs.stop, self.costs.stop + len(scoring.features))  # each in [0, 1]
        self.verdicts = slice(self.obligations.stop, self.obligations.stop + len(program.names))  # 1, -1, or 0: open
        self.rows = self.verdicts.stop

        self.plan = make_plan(program, scoring.circuit, size, scoring.sections)
        self.width, self.padded = int(self.plan[WIDTH]), int(self.plan[PADDED])
        self.plan[SCRATCH] += scoring.rows * self.width
        self.plan[[LAST_TIME, STOP_ON_VIOLATION]] = UNBOUNDED if steps is None else steps, stop_on_violation
        self.state = np.zeros((1 + len(scoring.circuit.registers) + len(scoring.sections[-1])) * self.padded, np.uint64)
        self._ledger = Ledger(self.outline, 1) if steps is None else None
        self._history = np.zeros((steps + 1 if steps and record else 0) * len(program.predicates) * self.padded)
        self._scratch = self.new_scratch()
        self._signals = np.zeros((1, len(program.signals), self.padded))
        self._results = np.zeros((1, self.rows, self.padded))
        self.control = np.full(self.padded, HOLD, np.uint8)

    def copy(self) -> "Tracker":
        """An independent tracker in the same state."""
        return copy.deepcopy(self, {id(fixed): fixed for fixed in (self.program, self.outline, self.feature_names)})

    def warn_if_incomplete(self) -> None:
        """Tell the user about requirements that fall outside the promise of the obligation state."""
        for name, reason in self.incomplete.items():
            message = f"the obligation state may not tell apart all situations of requirement {name!r}: {reason}"
            warnings.warn(f"{message}. Its costs, rewards and verdicts are still exact", stacklevel=3)

    def new_scratch(self) -> np.ndarray:
        return np.zeros(self.plan[SCRATCH] + self.rows * self.width)

    @property
    def history(self) -> np.ndarray:
        """Flat [time, predicates, padded]: the predicates' values in each lane's episode."""
        return self._history if self._ledger is None else self._ledger.values.reshape(-1)

    def predicates(self) -> np.ndarray:
        """`history` as [time, predicates, padded], for a tracker with a clock."""
        return self._history.reshape(self.outline.samples or 0, -1, self.padded)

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

    def foresee(self, source: "Tracker", signals: np.ndarray) -> np.ndarray:
        """Results [H, rows, padded] of imagined samples [H, signals, padded] that continue `source`'s episodes.

        Each of its lanes is continued by an equal share of this tracker's lanes, in order.
        """
        lanes = np.minimum(np.arange(0, self.padded, self.width) // (self.size // source.size), source.size - 1)
        self._by_lane()[:] = source._by_lane()[lanes // source.width, :, lanes % source.width][:, :, None]
        self.control[:] = STEP
        results = np.empty((len(signals), self.rows, self.padded))
        bad = track(self.plan, self.state, self._history, self._scratch, self.control, results, signals)
        if bad >= 0:
            raise self.nan_error(bad)
        return results
