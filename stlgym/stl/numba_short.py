"""One short trace, exactly, in a single kernel call: there the general path's calls cost more than its arithmetic."""

from functools import lru_cache

import numpy as np

from stlgym.jit import kernel
from stlgym.stl.numba_engine import predicate_code
from stlgym.stl.numba_exact import run_exact
from stlgym.stl.numba_terms import run_forward
from stlgym.stl.program import Program
from stlgym.stl.schedule import schedule

LONGEST = 2048  # steps of an array
LONGEST_LIST = 64  # the general path converts longer lists faster
HEADER = 8


@lru_cache(maxsize=512)
def _plan(program: Program, times: int | None) -> np.ndarray:
    """A TermCode and a Schedule in one array, as each argument of a kernel costs time. The header says where."""
    terms, nodes = predicate_code(program), schedule(program, (program.root,), times)
    parts = terms.code, terms.constants.view(np.int64), terms.outputs, nodes.code.ravel(), nodes.outputs
    ends = HEADER + np.cumsum([len(part) for part in parts])
    return np.concatenate([ends, [terms.rows, nodes.rows, nodes.span], *parts], dtype=np.int64)


@kernel
def _run(plan: np.ndarray, signals: np.ndarray, result: np.ndarray) -> bool:
    code, constants, predicates = plan[HEADER : plan[0]], plan[plan[0] : plan[1]], plan[plan[1] : plan[2]]
    nodes, root = plan[plan[2] : plan[3]].reshape(-1, 9), plan[plan[3] : plan[4]]
    count, steps = signals.shape
    values = np.empty((len(predicates), 1, steps))
    if run_forward(code, constants.view(np.float64), predicates, plan[5], signals.reshape(count, 1, steps), values):
        return False
    needed = np.int64(1)
    while needed:
        out, by_time = result.reshape(1, 1, len(result)), np.bool_(False)
        needed = run_exact(nodes, root, plan[6], plan[7], values, plan[:0], out, by_time, np.empty(needed))
    return True


def evaluate_short(program: Program, signals: dict, times: int | None) -> np.ndarray | None:
    """The first `times` steps (None: all) of the root; or None if the input is anything else, or is wrong."""
    columns = []
    for name in program.signals:
        column = signals.get(name)
        if not (
            (type(column) is np.ndarray and column.ndim == 1 and len(column) <= LONGEST)
            or (type(column) is list and 0 < len(column) <= LONGEST_LIST and type(column[0]) is float)
        ):
            return None
        columns.append(column)
    try:
        stacked = np.array(columns)
    except (ValueError, TypeError, RuntimeError):
        return None
    if stacked.dtype != np.float64 or not stacked.size:
        return None
    result = np.empty(times or len(columns[0]))
    return result if _run(_plan(program, times), stacked, result) else None
