"""Evaluation of torch tensors: the numba engine behind autograd on the CPU, and the torch engine anywhere else."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stlgym.errors import SpecError
from stlgym.stl import numba_engine, torch_engine
from stlgym.stl.batch import Batch, check_lengths
from stlgym.stl.program import Program
from stlgym.stl.workspace import borrow


class _Job(NamedTuple):
    program: Program
    shape: tuple[int, ...]
    steps: int
    tau: float
    lengths: np.ndarray | None
    times: int | None
    boolean: bool
    dtype: torch.dtype


def evaluate(program: Program, batch: Batch, tau: float, lengths: Any, times: int | None, boolean: bool) -> Tensor:
    """[...] if `times` is 1, or [..., T] if it is None. `tau` is 0 for exact values."""
    device, dtype = _placement(batch.tensors)
    if not uses_numba(device):
        job = _Job(program, batch.shape, batch.steps, tau, None, times, boolean, dtype)
        return _in_torch(job, batch.columns, _device_lengths(lengths, batch, device), device)
    ends = check_lengths(lengths, batch.shape, batch.steps)
    job = _Job(program, batch.shape, batch.steps, tau, ends, times, boolean, dtype)
    if not boolean and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in batch.tensors):
        return _Robustness.apply(job, *[_move(column, device) for column in batch.columns])
    return _forward(job, batch.columns)


def _in_torch(job: _Job, columns: list[Any], lengths: Tensor | None, device: torch.device) -> Tensor:
    working = torch.promote_types(job.dtype, torch.float32)
    signals = [_move(column, device).to(working) for column in columns]
    frame = torch_engine.Frame(job.shape, job.steps, lengths, working, device)
    result = torch_engine.evaluate(job.program, signals, frame, job.tau, job.times, job.boolean).to(job.dtype)
    return result[..., 0] if job.times else result


def uses_numba(device: torch.device) -> bool:
    """torch.compile, torch.func and torch.jit.trace follow torch operations only."""
    return (
        device.type == "cpu"
        and not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()
        and not torch._C._are_functorch_transforms_active()
    )


def _placement(tensors: list[Tensor]) -> tuple[torch.device, torch.dtype]:
    """As in torch, a tensor with no axes follows the others."""
    tensors = [tensor for tensor in tensors if tensor.ndim] or tensors
    device, dtype = tensors[0].device, tensors[0].dtype
    for tensor in tensors:
        if tensor.device != device:
            raise SpecError(f"the signals lie on {device} and on {tensor.device}: move them to one device")
        if tensor.dtype != dtype:
            dtype = torch.promote_types(dtype, tensor.dtype)
    return device, dtype if dtype.is_floating_point else torch.get_default_dtype()


def _move(value: Any, device: torch.device) -> Tensor:
    tensor = value if isinstance(value, Tensor) else torch.from_numpy(value.astype(np.float64))
    return tensor if tensor.device == device else tensor.to(device, non_blocking=True)


def _device_lengths(lengths: Any, batch: Batch, device: torch.device) -> Tensor | None:
    """Lengths that the host cannot read are checked by the engine, which answers a bad one with NaN."""
    if lengths is None:
        return None
    if torch.compiler.is_compiling() or (isinstance(lengths, Tensor) and not uses_numba(lengths.device)):
        lengths = torch.as_tensor(lengths).to(device, non_blocking=True)
        if lengths.ndim > len(batch.shape) or any(
            own != 1 and own != full for own, full in zip(lengths.shape[::-1], batch.shape[::-1], strict=False)
        ):
            raise SpecError(f"lengths must hold one number for each trace, in the batch's shape {batch.shape}")
        return lengths
    ends = torch.from_numpy(check_lengths(lengths, batch.shape, batch.steps))
    return ends.reshape(batch.shape).to(device, non_blocking=True)


def _to_numpy(column: Any) -> np.ndarray:
    if not isinstance(column, Tensor):
        return column
    return (column.float() if column.dtype == torch.bfloat16 else column).numpy(force=True)


def _predicates(job: _Job, columns: Any) -> tuple[np.ndarray, np.ndarray]:
    signals = numba_engine.stack([_to_numpy(column) for column in columns], job.shape, job.steps)
    return signals, numba_engine.predicate_values(job.program, signals, job.shape, job.lengths, job.boolean)


def _forward(job: _Job, columns: Any) -> Tensor:
    result = numba_engine.root(job.program, _predicates(job, columns)[1], job.tau, job.lengths, job.times)
    return torch.from_numpy(result.reshape(job.shape if job.times else (*job.shape, job.steps))).to(job.dtype)


def _differentiable_gradients(job: _Job, columns: list[Tensor], upstream: Tensor) -> list[Tensor | None]:
    """For `create_graph=True`: autograd cannot follow the numba engine's backward pass, so the torch engine runs."""
    columns = [column.view_as(column) for column in columns]  # one signal may be computed from another
    lengths = None if job.lengths is None else torch.from_numpy(job.lengths).reshape(job.shape)
    result = _in_torch(job, columns, lengths, upstream.device)
    wanted = [column for column in columns if column.requires_grad]
    grads = iter(torch.autograd.grad(result, wanted, upstream, create_graph=True, materialize_grads=True))
    return [next(grads) if column.requires_grad else None for column in columns]


class _Robustness(torch.autograd.Function):
    """It keeps only its inputs, and the backward pass computes the rest again."""

    @staticmethod
    def forward(ctx: Any, job: _Job, *columns: Tensor) -> Tensor:
        ctx.job = job
        ctx.save_for_backward(*columns)
        return _forward(job, columns)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        job, wanted, columns = ctx.job, ctx.needs_input_grad[1:], ctx.saved_tensors
        if torch.is_grad_enabled():
            return None, *_differentiable_gradients(job, columns, upstream)
        signals, values = _predicates(job, columns)
        grad = borrow("result gradient", (values.shape[1], job.times or job.steps))
        grad.reshape(upstream.shape)[...] = _to_numpy(upstream)
        grad = numba_engine.root_gradient(job.program, values, job.tau, job.lengths, job.times, grad)
        grad = numba_engine.signal_gradient(job.program, signals, wanted, grad)
        grads = iter(torch.from_numpy(grad.reshape(len(grad), *job.shape, job.steps)))
        return None, *(
            next(grads).sum_to_size(column.shape).to(column.dtype, copy=True) if needed else None
            for column, needed in zip(columns, wanted, strict=True)
        )
