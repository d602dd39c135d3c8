"""Everything that an environment derives from a spec, as one plan: costs, verdicts, rewards and obligations."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from stlgym.errors import InputError, SpecError, suggest
from stlgym.stl.online.circuit import ONES, CircuitCode
from stlgym.stl.online.interpreter import CLOCK_ROW, DIGIT
from stlgym.stl.online.obligations import Obligations
from stlgym.stl.online.outline import Outline
from stlgym.stl.online.progress import Progress
from stlgym.stl.online.sheet import Sheet, Source, Value
from stlgym.stl.online.sites import Sites
from stlgym.stl.online.verdicts import Verdicts
from stlgym.stl.program import Logic, parts

REWARDS = ("shaped", "progress", "robustness", "sparse")
PENALTY = 0.5  # for breaking every requirement. A stage earns at least this, so trying pays more than parking

# Rows of the results. After them come each requirement's cost, the obligation state, and each one's verdict.
REWARD, ENDED, SUCCESS, COST, PROGRESS, COSTS = range(6)
SATISFIED, POSSIBLE = range(2)  # the circuit's first outputs


class Scoring(NamedTuple):
    circuit: CircuitCode
    sections: list[np.ndarray]
    rows: int
    features: tuple[str, ...]
    incomplete: dict[str, str]


def compile_scoring(
    outline: Outline, reward: str, stop_on_violation: bool, reach: float | None, brief: bool = False
) -> Scoring:
    if reward not in REWARDS:
        raise InputError(f"reward must be one of {', '.join(REWARDS)}; got {reward!r}{suggest(str(reward), REWARDS)}")
    verdicts = Verdicts(outline, stated=False)
    circuit, sites = verdicts.circuit, Sites(verdicts)
    sheet = Sheet(circuit)

    def at_end(wire: int) -> Value:
        return sheet.ended.pick(sheet.read(Source.CLOSING, wire), sheet.number(wire))

    try:
        progress = Progress(sites, sheet, reach)
    except RecursionError:
        raise SpecError("the spec's goals are nested too deeply to derive a reward from them") from None
    if brief:  # progress takes the place of the reward
        possible = verdicts.overall.possible if stop_on_violation else ONES
        return Scoring(*sheet.encode([progress.gain, sheet.ended], (verdicts.overall.certain, possible)), (), {})
    still_possible = sheet.flag(verdicts.overall.possible)
    on_course = progress.finished * still_possible * sheet.time.min(1)
    # An episode that stops with work left must not escape the penalties still to come, nor earn the bonus.
    early = sheet.constant(0) if outline.samples is None else (outline.samples - 1 - sheet.time).max(0).min(1)
    unsettled = 1 - on_course.max(sheet.flag(verdicts.overall.certain))
    cut_short = sheet.ended * (early * unsettled).max((1 - still_possible) * stop_on_violation)

    costs, states, penalties, obligations = [], [], [], Obligations(sites, sheet)
    for name, root in zip(outline.program.names, outline.requirements, strict=True):
        costs.append(sheet.total(at_end(verdicts.breaks(part)) for part in parts(outline.nodes, root, Logic.AND)))
        certain, possible = (circuit.gate(DIGIT, b=wire) for wire in verdicts.verdict[root])
        obligations.add(name, root, 1 - sheet.number(possible))
        states.append(at_end(certain) + at_end(possible) - 1)
        penalties.append(((1 - at_end(possible)) * sheet.time.min(1)).max(cut_short * (1 - sheet.number(certain))))

    success = sheet.ended * reduce(Value.min, states).max(0)
    # The bonus is advanced once the goals are met, and taken back if a rule then breaks. The total is the same as if
    # it came with the success, but a learner that discounts still feels it at the hazards on the way.
    bonus = sheet.ended.pick(success * (1 - cut_short), on_course) * (1 + progress.stages)
    earned = progress.gain + bonus - sheet.previous(bonus)
    penalty = sheet.total(penalties) * (PENALTY / len(penalties))
    if reward == "shaped":
        earned += sheet.previous(penalty) - penalty
    paid = {"sparse": success, "robustness": sheet.constant(0)}.get(reward, earned)
    features = progress.features | obligations.features
    results = [paid, sheet.ended, success, sheet.total(costs), progress.gain, *costs, *features, *states]
    return Scoring(*sheet.encode(results, verdicts.overall), tuple(features.values()), obligations.incomplete)


def predicates_read(scoring: Scoring, count: int) -> list[int]:
    """Those of a program's `count` predicates that the results depend on."""
    circuit, inputs = scoring.circuit, scoring.sections[2].reshape(-1, 3)
    wires = np.concatenate([circuit.running, circuit.closing]).reshape(-1, 7)[:, 2:6]
    rows = {*(wires >> 1).flat, *circuit.outputs, *circuit.registers, *circuit.closing_outputs}
    values = set(inputs[inputs[:, 0] == Source.PREDICATE, 1])
    return [predicate for predicate in range(count) if predicate in values or CLOCK_ROW + 1 + predicate in rows]
