"""The kernels of a tracker: one sample through the predicates, the circuit and the sheet."""

import numpy as np

from stlgym.jit import kernel
from stlgym.stl.online.interpreter import CLOCK_ROW, Word, run_circuit
from stlgym.stl.online.scoring import (
    POSSIBLE,
    SATISFIED,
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
    run_block_terms,
    section,
)

SHEET, SHEET_CONSTANTS, INPUTS, RESULTS, STORED = range(MORE_SECTIONS, MORE_SECTIONS + 5)
FROM_PREDICATE, FROM_WIRE, FROM_CLOSING, FROM_MEMORY, FROM_TIME, FROM_ENDED = map(int, Source)
ENDED_ROW = 1  # the sheet's second input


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
