"""A program in torch operations, for any device. No value is read on the host, so NaN gives NaN and no error.

Every operation is written as a maximum over the future. Negation gives its dual, and reversing time its past form.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stlgym.stl import torch_windows
from stlgym.stl.program import FUTURE, PAST, UNBOUNDED, Arith, Logic, Node, Program, Term, reachable
from stlgym.stl.schedule import MINIMA, demand

_PLAIN: dict[Arith, Any] = {
    Arith.NEG: torch.neg,
    Arith.ABS: torch.abs,
    Arith.ADD: torch.add,
    Arith.SUB: torch.sub,
    Arith.MIN: torch.minimum,
    Arith.MAX: torch.maximum,
}
_STEEP: dict[Arith, Any] = {  # their slopes can be infinite or undefined
    Arith.SQRT: torch.sqrt,
    Arith.EXP: torch.exp,
    Arith.LOG: torch.log,
    Arith.MUL: torch.mul,
    Arith.DIV: torch.div,
    Arith.POW: lambda a, b: torch.where(a.isnan() | b.isnan(), math.nan, a**b),
    Arith.HYPOT: lambda a, b: (a * a + b * b).sqrt(),
}


class Frame(NamedTuple):
    shape: tuple[int, ...]
    steps: int
    lengths: Tensor | None  # broadcasts to `shape`
    dtype: torch.dtype
    device: torch.device


class _FiniteGradient(torch.autograd.Function):
    """The identity, with 0 in place of a gradient that is infinite or NaN."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.nan_to_num(0.0, 0.0, 0.0)


def evaluate(
    program: Program, signals: list[Tensor], frame: Frame, tau: float, times: int | None, boolean: bool
) -> Tensor:
    """Robustness [..., times]. It is NaN throughout a trace that holds a NaN or has an impossible length."""
    inside = None  # [..., T]
    broken = torch.zeros((*frame.shape, 1), dtype=torch.bool, device=frame.device)
    if frame.lengths is not None:
        lengths = frame.lengths[..., None]
        inside = torch.arange(frame.steps, device=frame.device) < lengths
        broken = broken | (lengths < 1) | (lengths > frame.steps) | (lengths % 1 != 0)
        signals = [torch.where(inside, signal, 0.0) for signal in signals]
    values = _predicates(program, signals, frame)
    if inside is not None:
        values = [torch.where(inside, value, 0.0) for value in values]
    for value in values:
        broken = broken | value.isnan().any(-1, keepdim=True)
    if boolean:
        holds = [v > 0 if predicate.strict else v >= 0 for v, predicate in zip(values, program.predicates, strict=True)]
        values = [torch.where(held, 1.0, -1.0) for held in holds]
    tau = max(tau, 1e-30) if tau else 0.0  # 1 / tau must be a finite float32
    nodes: dict[int, Tensor] = {}
    for index, wanted in demand(program.nodes, (program.root,), times or UNBOUNDED).items():
        node, count = program.nodes[index], min(wanted, frame.steps)
        if node.op == Logic.PREDICATE:
            nodes[index] = values[node.left][..., :count]
        elif node.operands:
            nodes[index] = _node(node, [nodes[operand] for operand in node.operands], count, inside, tau)
        else:
            constant = math.inf if node.op == Logic.TRUE else -math.inf
            nodes[index] = torch.full((count,), constant, dtype=frame.dtype, device=frame.device)
    result = nodes[program.root]
    if inside is not None:
        result = torch.where(inside[..., : result.shape[-1]], result, 0.0)
    return torch.where(broken, math.nan, result)


def _predicates(program: Program, signals: list[Tensor], frame: Frame) -> list[Tensor]:
    """Each predicate's robustness [..., T], broadcast no further than its signals are."""
    terms: dict[int, Tensor] = {}
    for index in reachable(program.terms, [predicate.term for predicate in program.predicates]):
        term = program.terms[index]
        if term.op == Arith.SIGNAL:
            terms[index] = signals[term.left]
        elif term.op == Arith.CONST:
            terms[index] = torch.full((), term.value, dtype=frame.dtype, device=frame.device)
        else:
            terms[index] = _term(term, [terms[operand] for operand in term.operands])
    values = [terms[predicate.term] for predicate in program.predicates]
    return [value.expand(*value.shape[:-1], frame.steps) for value in values]


def _term(term: Term, operands: list[Tensor]) -> Tensor:
    if term.op in _PLAIN:
        return _PLAIN[term.op](*operands)
    if any(operand.requires_grad for operand in operands):  # broadcast first, or one NaN would spoil a whole sum
        wide = torch.broadcast_tensors(*operands)
        operands = [_FiniteGradient.apply(w) if o.requires_grad else o for o, w in zip(operands, wide, strict=True)]
    return _STEEP[term.op](*operands)


def _node(node: Node, operands: list[Tensor], count: int, inside: Tensor | None, tau: float) -> Tensor:
    """The first `count` steps of a node."""
    reach = min(count + node.hi, *[operand.shape[-1] for operand in operands]) if node.op in FUTURE else count
    operands = [-operand[..., :reach] if node.op in MINIMA else operand[..., :reach] for operand in operands]
    if node.op in PAST:
        operands = [operand.flip(-1) for operand in operands]
    elif node.op in FUTURE and inside is not None:
        operands[-1] = torch.where(inside[..., :reach], operands[-1], -math.inf)
    hi = min(node.hi, reach - 1)
    if node.op in (Logic.AND, Logic.OR):
        result = torch_windows.either(operands[0], operands[1], tau)
    elif node.lo > hi:
        result = torch_windows.ahead(operands[0], reach, count)  # all -inf, and still part of the autograd graph
    elif len(operands) == 1:
        result = torch_windows.eventually(operands[0], node.lo, hi, count, tau)
    else:
        result = torch_windows.until(operands[0], operands[1], node.lo, hi, count, tau)
    result = result.flip(-1) if node.op in PAST else result
    return -result if node.op in MINIMA else result
