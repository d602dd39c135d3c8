"""One sample's work for a block of streams: the predicates, then the circuit. The monitor and the tracker share it."""

from collections.abc import Sequence

import numpy as np

from stlgym.errors import SpecError
from stlgym.jit import kernel
from stlgym.stl.online.circuit import CircuitCode
from stlgym.stl.online.interpreter import CLOCK_ROW, Word, run_circuit
from stlgym.stl.program import Program
from stlgym.stl.terms import encode_terms, run_terms

BLOCK = 64  # streams that are stepped together; a row of them is eight cache lines
STEP, RESTART, STOP, HOLD = range(4)  # a stream's next sample: an ordinary one, its first, its last, or none

# A plan is one int64 array, which is cheap to pass. It starts with numbers, then the offsets of its sections.
SIZE, WIDTH, PADDED, ORIGIN, WORDS_AT, SCORE_AT, SCRATCH, LAST_TIME, STOP_ON_VIOLATION, SECTIONS_AT = range(10)

TERMS, CONSTANTS, PREDICATES, STRICT, RUNNING, OUTPUTS, REGISTERS, CLOSING, CLOSING_OUTPUTS = range(9)
MORE_SECTIONS = 9


def make_plan(program: Program, circuit: CircuitCode, size: int, more: Sequence[np.ndarray] = ()) -> np.ndarray:
    """The plan for `size` streams. Scratch holds the rows of the terms, then those of the circuit."""
    terms = encode_terms(program.terms, [predicate.term for predicate in program.predicates], len(program.signals))
    strict = np.array([predicate.strict for predicate in program.predicates], np.int64)
    sections = [terms.code, terms.constants, terms.outputs, strict, *circuit[:5], *more]
    numbers, width = np.zeros(SECTIONS_AT, np.int64), min(size, BLOCK)
    numbers[[SIZE, WIDTH, PADDED, WORDS_AT]] = size, width, -(-size // width) * width, terms.rows * width
    numbers[[SCORE_AT, SCRATCH]] = (terms.rows + circuit.rows) * width
    offsets = SECTIONS_AT + len(sections) + 1 + np.cumsum([0, *(section.size for section in sections)])
    return np.concatenate([numbers, offsets, *(section.ravel().view(np.int64) for section in sections)])


def nan_error(program: Program, predicate: int, time: int | str, signals: np.ndarray | None = None) -> SpecError:
    """The error for a predicate that gave NaN. `signals` are the values that it read, if they are at hand."""
    for name, value in zip(program.signals, () if signals is None else signals, strict=False):
        if np.isnan(value):
            return SpecError(f"signal {name!r} is NaN at step {time}: fill the gap before it is scored")
    return SpecError(f"predicate `{program.labels[predicate]}` is NaN at step {time}: check its signals and arithmetic")


@kernel(inline="always")
def section(plan: np.ndarray, index: int) -> np.ndarray:
    return plan[Word(plan[SECTIONS_AT + index]) : Word(plan[SECTIONS_AT + index + 1])]


@kernel(inline="always")
def circuit_rows(plan: np.ndarray, scratch: np.ndarray) -> np.ndarray:
    return scratch[Word(plan[WORDS_AT]) : Word(plan[SCORE_AT])].view(np.uint64)


@kernel(_nrt=False, forceinline=True)
def copy_row(target: np.ndarray, to: int, source: np.ndarray, at: int, width: int) -> None:
    for i in range(Word(width)):
        target[Word(to) + i] = source[Word(at) + i]


@kernel(_nrt=False)
def run_block_terms(code: np.ndarray, constants: np.ndarray, rows: np.ndarray, width: int) -> None:
    if width == 1:  # inlined with a constant width, the loops vanish
        run_terms(code, constants.view(np.float64), rows, np.int64(1), np.int64(1))
    else:
        run_terms(code, constants.view(np.float64), rows, width, width)


@kernel(_nrt=False, forceinline=True)
def evaluate_predicates(plan: np.ndarray, scratch: np.ndarray, width: int) -> int:
    """From the signals in scratch's first rows. Gives predicate * width + lane if one is NaN, and otherwise -1."""
    run_block_terms(section(plan, TERMS), section(plan, CONSTANTS), scratch, width)
    predicates, bad = section(plan, PREDICATES), False
    for row in predicates:
        for i in range(Word(width)):
            bad |= np.isnan(scratch[Word(row * width) + i])
    if bad:
        for at in range(len(predicates) * width):
            if np.isnan(scratch[predicates[at // width] * width + at % width]):
                return at
    return -1


@kernel(_nrt=False, forceinline=True)
def advance(plan: np.ndarray, state: np.ndarray, scratch: np.ndarray, control: np.ndarray, width: int) -> None:
    """Run the circuit on the predicates in scratch.

    `state` has a row with the number of samples seen, then one for each register.
    """
    words, lanes = circuit_rows(plan, scratch), Word(width)
    predicates, strict, registers = section(plan, PREDICATES), section(plan, STRICT), section(plan, REGISTERS)
    for p in range(len(predicates)):
        to, at, loose = Word((CLOCK_ROW + 1 + p) * width), Word(predicates[p] * width), strict[p] == 0
        for i in range(lanes):
            words[to + i] = ~Word(0) if (scratch[at + i] > 0) | ((scratch[at + i] == 0) & loose) else Word(0)
    for r in range(len(registers) + 1):
        to, at = Word((CLOCK_ROW + (len(predicates) + r if r else 0)) * width), Word(r * width)
        for i in range(lanes):
            kept = state[at + i]
            words[to + i] = Word(0) if control[i] == RESTART else kept
    for i in range(lanes):
        words[i] = 0
    run_circuit(section(plan, RUNNING), words, width)
    for r in range(len(registers) + 1):
        to, at, tick = Word(r * width), Word((registers[r - 1] if r else CLOCK_ROW) * width), Word(r == 0)
        for i in range(lanes):
            kept, new = state[to + i], words[at + i] + tick
            state[to + i] = kept if control[i] == HOLD else new
