"""Which nodes an evaluation needs, over how many steps, and in which rows of scratch memory."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from stlgym.stl.program import FUTURE, PAST, UNBOUNDED, UNIVERSAL, Logic, Node, Program
from stlgym.stl.terms import assign_rows

PREDICATE, TRUE, FALSE, AND, OR, ALWAYS, EVENTUALLY, HISTORICALLY, ONCE, UNTIL, RELEASE, SINCE, TRIGGER = map(
    int, Logic
)
MINIMA = UNIVERSAL | {Logic.AND, Logic.TRUE}  # minima, or +inf; each is the negated maximum of its negated operands


class Schedule(NamedTuple):
    """`code` has a line for each node: operation, row, left row (or predicate), right row, lo, hi, steps wanted, sign
    (-1 for a minimum) and direction (-1 for the past)."""

    code: np.ndarray  # int64 [nodes, 9]
    outputs: np.ndarray  # int64: the row of each node asked for
    rows: int
    span: int  # the most steps that any node is wanted for


def demand(nodes: tuple[Node, ...], outputs: tuple[int, ...], times: int) -> dict[int, int]:
    """How many leading steps of each node the first `times` steps of `outputs` depend on, operands first."""
    wanted = [0] * len(nodes)
    for index in outputs:
        wanted[index] = times
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        if wanted[index]:
            reach = min(wanted[index] + node.hi, UNBOUNDED) if node.op in FUTURE else wanted[index]
            for operand in node.operands:
                wanted[operand] = max(wanted[operand], reach)
    return {index: steps for index, steps in enumerate(wanted) if steps}


def horizon(program: Program) -> tuple[int, int]:
    """How many steps back and ahead the root can look."""
    looks: list[tuple[int, int]] = []
    for node in program.nodes:
        behind = max((looks[operand][0] for operand in node.operands), default=0)
        ahead = max((looks[operand][1] for operand in node.operands), default=0)
        looks.append((behind + node.hi * (node.op in PAST), ahead + node.hi * (node.op in FUTURE)))
    return looks[program.root]


@lru_cache(maxsize=512)
def schedule(program: Program, outputs: tuple[int, ...], times: int | None, keep_all: bool = False) -> Schedule:
    """Code for the first `times` steps (None: all) of `outputs`. `keep_all` gives each node a row of its own."""
    wanted = demand(program.nodes, outputs, UNBOUNDED if times is None else max(times, 1))
    operands = {index: program.nodes[index].operands for index in wanted}
    rows, end = assign_rows(dict(operands), set(wanted if keep_all else outputs), 0)
    code = []
    for index, steps in wanted.items():
        node, reads = program.nodes[index], operands[index]
        left, right = (rows[reads[0]], rows[reads[-1]]) if reads else (node.left, 0)
        sign, direction = -1 if node.op in MINIMA else 1, 1 if node.op in FUTURE else -1
        window = min(node.lo, UNBOUNDED), min(node.hi, UNBOUNDED)
        code.append((node.op, rows[index], left, right, *window, steps, sign, direction))
    return Schedule(
        np.array(code, np.int64).reshape(-1, 9),
        np.array([rows[index] for index in outputs], np.int64),
        end,
        max(wanted.values(), default=1),
    )
