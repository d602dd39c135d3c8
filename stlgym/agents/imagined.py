"""The values of predicates along imagined rollouts, for every pair of a plan and a future of the world."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from stlgym.jit import kernel
from stlgym.stl.lookout import Lookout
from stlgym.stl.numba_block import SLACK, aligned
from stlgym.stl.online.stream import copy_row
from stlgym.stl.program import Arith, Program, Term, reachable
from stlgym.stl.terms import encode_terms, run_terms
from stlgym.stl.tracker import Tracker

Pair = tuple[int, int]  # two signals: the x and y of a point


class PredicateCode(NamedTuple):
    """Terms as `encode_terms` gives them, and what fills the rows that they read."""

    instructions: np.ndarray
    constants: np.ndarray
    outputs: np.ndarray
    size: int
    of_ego: np.ndarray  # [n, 2]: row, and column among the ego's signals
    of_movers: np.ndarray  # rows
    static: np.ndarray  # rows
    nearest: np.ndarray  # [n, 5]: row, the ego's two columns, and the start and end of its points
    points: np.ndarray  # [n, 2] signals of the world


def _nearest_points(terms: Sequence[Term], of_ego: Collection[int]) -> dict[int, tuple[Pair, list[Pair]]]:
    """The terms that are the distance from a point of the ego's to the nearest of some points of the world's."""

    def ends(offset: Term) -> Pair | None:
        if offset.op != Arith.SUB or any(terms[operand].op != Arith.SIGNAL for operand in offset.operands):
            return None
        one, other = terms[offset.left].left, terms[offset.right].left
        return None if (one in of_ego) == (other in of_ego) else (one, other) if one in of_ego else (other, one)

    found: dict[int, tuple[Pair, list[Pair]]] = {}
    for index, (op, left, right, _) in enumerate(terms):
        if op == Arith.HYPOT and (x := ends(terms[left])) and (y := ends(terms[right])):
            found[index] = (x[0], y[0]), [(x[1], y[1])]
        elif op == Arith.MIN and left in found and right in found and found[left][0] == found[right][0]:
            found[index] = found[left][0], list(dict.fromkeys(found[left][1] + found[right][1]))
    return found


def encode_predicates(
    program: Program, predicates: Sequence[int], of_ego: np.ndarray, of_movers: np.ndarray
) -> PredicateCode:
    """Signals that are neither the ego's nor the movers' are static."""
    count, column = len(program.signals), {int(signal): column for column, signal in enumerate(of_ego)}
    found, roots = _nearest_points(program.terms, column), [program.predicates[p].term for p in predicates]
    cut = tuple(Term(Arith.CONST) if index in found else term for index, term in enumerate(program.terms))
    needed = reachable(cut, roots)
    rows = {index: row for row, index in enumerate((index for index in needed if index in found), count)}
    terms = tuple(Term(Arith.SIGNAL, rows[index]) if index in rows else term for index, term in enumerate(cut))
    code = encode_terms(terms, roots, count + len(rows))
    nearest, points = [], list[Pair]()
    for index, row in rows.items():
        (x, y), targets = found[index]
        nearest.append((row, column[x], column[y], len(points), len(points) + len(targets)))
        points += targets
    read = {cut[index].left for index in needed if cut[index].op == Arith.SIGNAL}
    return PredicateCode(
        code.code.ravel(),
        code.constants,
        code.outputs,
        code.rows,
        np.array([(row, column[row]) for row in read & column.keys()], np.int64).reshape(-1, 2),
        np.array([*read.intersection(of_movers)], np.int64),
        np.array([*read.difference(column, of_movers)], np.int64),
        np.array(nearest, np.int64).reshape(-1, 5),
        np.array(points, np.int64).reshape(-1, 2),
    )


@kernel(_nrt=False, forceinline=True)
def _distance(x: np.ndarray, y: np.ndarray, points: np.ndarray, world: np.ndarray, out: np.ndarray) -> None:
    """From (x, y) [K] to the nearest point. It takes one root in all, and two points a pass, which saves stores."""
    out[:] = np.inf
    for first in range(0, len(points), 2):
        second = min(first + 1, len(points) - 1)
        x1, y1 = world[points[first, 0]], world[points[first, 1]]
        x2, y2 = world[points[second, 0]], world[points[second, 1]]
        for plan in range(len(out)):
            one = (x[plan] - x1) * (x[plan] - x1) + (y[plan] - y1) * (y[plan] - y1)
            other = (x[plan] - x2) * (x[plan] - x2) + (y[plan] - y2) * (y[plan] - y2)
            least, before = one if one < other else other, out[plan]
            out[plan] = before if before < least else least
    for plan in range(len(out)):
        out[plan] = np.sqrt(out[plan])


@kernel(_nrt=False, forceinline=True)
def _less(values: np.ndarray, margin: float, undefined: float, out: np.ndarray) -> None:
    for plan in range(len(values)):
        out[plan] = values[plan] - margin if values[plan] == values[plan] else undefined


@kernel(_nrt=False)
def _imagine(
    code: PredicateCode, ego: np.ndarray, world: np.ndarray, offsets: tuple, memory: tuple, out: np.ndarray
) -> None:
    plans, (margins, undefined), (flat, rows) = ego.shape[2], offsets, memory
    for row in code.static:
        rows[row] = world[0, row, 0]
    for step in range(len(out)):
        for line in code.of_ego:
            copy_row(flat, line[0] * plans, ego[step, line[1]], 0, plans)
        for future in range(out.shape[2] // plans):
            now = world[step, :, future]
            for row in code.of_movers:
                rows[row] = now[row]
            for line in code.nearest:
                _distance(ego[step, line[1]], ego[step, line[2]], code.points[line[3] : line[4]], now, rows[line[0]])
            run_terms(code.instructions, code.constants, flat, plans, plans)
            for predicate, row in enumerate(code.outputs):
                _less(rows[row], margins[predicate], undefined[predicate], out[step, predicate, future * plans :])


@kernel
def imagine_predicates(
    code: PredicateCode, ego: np.ndarray, world: np.ndarray, margins: np.ndarray, undefined: np.ndarray, out: np.ndarray
) -> None:
    """ego [H, ego signals, K] and world [H, signals, S] -> out [H, predicates, S * K], in as many futures as fit.

    Each predicate is less its margin, or has its value in `undefined` where it is NaN.
    """
    shape = code.size, ego.shape[2]
    flat = aligned(np.empty(shape[0] * shape[1] + 2 * SLACK, np.float32))[: shape[0] * shape[1]]
    _imagine(code, ego, world, (margins, undefined), (flat, flat.reshape(shape)), out)  # which counts no references


class Foresight:
    """What a tracker made like this one would give along each of K plans, in the first of the world's futures."""

    def __init__(self, like: Tracker, plans: int, of_ego: np.ndarray, of_movers: np.ndarray) -> None:
        self._lookout = Lookout(like, plans)
        self._predicates = np.array(self._lookout.predicates, np.int64)
        self._code = encode_predicates(like.program, self._lookout.predicates, of_ego, of_movers)
        self._margins = np.zeros(len(self._predicates), np.float32)

    def __call__(self, live: Tracker, row: int, ego: np.ndarray, world: np.ndarray) -> np.ndarray:
        """ego [H, ego signals, K], world [H, signals, S] -> [H, results, K]. A NaN predicate has its present value."""
        present = live.predicates()[live.lane_state(row)[0] - 1, :, row][self._predicates].astype(np.float32)
        values = np.empty((len(ego), len(present), ego.shape[2]), np.float32)
        imagine_predicates(self._code, ego, world, self._margins, present, values)
        return self._lookout.foresee(live, row, values)
