"""Maxima over future windows on the last axis, exact (tau = 0) or smooth, in a few tensor operations each.

A soft maximum is a pair (top, total) that stands for top + tau log(total). The top is the largest member and carries
no gradient. Only differences from it are divided by tau, so a window's gradients sum to 1 at any scale.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

Pair = tuple[Tensor, Tensor]

_UNFOLD_LIMIT = 8  # windows are laid side by side while that takes at most this many copies of the trace


def either(left: Tensor, right: Tensor, tau: float) -> Tensor:
    if not tau:
        return torch.maximum(left, right)
    return _soft_maximum(torch.stack(torch.broadcast_tensors(left, right), -1), tau)


def eventually(values: Tensor, lo: int, hi: int, count: int, tau: float) -> Tensor:
    """The maximum on [t + lo, t + hi] for the first `count` steps t."""
    width = hi - lo + 1
    size = count + width - 1
    values = ahead(values, lo, size)
    if width == 1:
        return values
    if count * width <= _UNFOLD_LIMIT * size:
        windows = _windows(values, width)
        return _soft_maximum(windows, tau) if tau else windows.amax(-1)
    if tau:
        return _value(_slide(_pair(values, tau), width, count, tau), tau)
    # van Herk: a window is the end of one block and the start of the next
    blocks = ahead(values, 0, -(-size // width) * width).unflatten(-1, (-1, width))
    starts, ends = blocks.cummax(-1).values.flatten(-2), blocks.flip(-1).cummax(-1).values.flip(-1).flatten(-2)
    return torch.maximum(ends[..., :count], starts[..., width - 1 : size])


def until(left: Tensor, right: Tensor, lo: int, hi: int, count: int, tau: float) -> Tensor:
    """The maximum over t' in [t + lo, t + hi] of the minimum of right(t') and left on [t, t')."""
    if tau:
        return _soft_until(left, right, lo, hi, count, tau)
    width, size = hi - lo + 1, right.shape[-1]
    held, result, covered = left, right, 1  # both cover the next `covered` steps, and double their reach
    while covered < width:
        shift = min(covered, width - covered)
        result = torch.maximum(result, torch.minimum(held, ahead(result, shift, size)))
        covered += shift
        if covered < width:
            held = torch.minimum(held, ahead(held, shift, size))
    result = ahead(result, lo, count)
    return torch.minimum(result, -eventually(-left, 0, lo - 1, count, 0.0)) if lo else result


def _soft_until(left: Tensor, right: Tensor, lo: int, hi: int, count: int, tau: float) -> Tensor:
    """On [..., count, window]: the soft minimum of left so far, joined with right, and then the soft maximum."""
    before = pad(_windows(ahead(-left, 0, count + hi), hi + 1)[..., :hi], (1, 0), value=-math.inf)
    held, shift = _pair(before, tau), 1
    while shift < hi:
        earlier = pad(held[0][..., :-shift], (shift, 0), value=-math.inf), pad(held[1][..., :-shift], (shift, 0))
        held, shift = _merge(held, earlier, tau), 2 * shift
    missed = _pair(_windows(-ahead(right, lo, count + hi - lo), hi - lo + 1), tau)
    top, total = _merge(_part(held, lo, hi - lo + 1), missed, tau)
    least = top.amin(-1, keepdim=True)  # as a member of the soft maximum, a soft minimum is (-top, 1 / total)
    return _value((-least[..., 0], (_weight(least - top, tau) / total).sum(-1)), tau)


def ahead(values: Tensor, start: int, size: int) -> Tensor:
    """`size` steps from `start` on, with -inf past the end."""
    values = values[..., start : start + size]
    return values if values.shape[-1] == size else pad(values, (0, size - values.shape[-1]), value=-math.inf)


def _windows(values: Tensor, width: int) -> Tensor:
    return values[..., None, :] if values.shape[-1] == width else values.unfold(-1, width, 1)


def _weight(gap: Tensor, tau: float) -> Tensor:
    """exp(gap / tau), where the gap between equal infinities is 0. No gradient passes through an infinite gap."""
    return (gap.nan_to_num(0.0, 0.0, -math.inf) / tau).exp()


def _soft_maximum(values: Tensor, tau: float) -> Tensor:
    top = values.detach().amax(-1, keepdim=True)
    return _value((top[..., 0], _weight(values - top, tau).sum(-1)), tau)


def _pair(values: Tensor, tau: float) -> Pair:
    return values.detach(), _weight(values - values.detach(), tau)


def _value(pair: Pair, tau: float) -> Tensor:
    return pair[0] + tau * pair[1].log()


def _part(pair: Pair, start: int, size: int) -> Pair:
    return pair[0][..., start : start + size], pair[1][..., start : start + size]


def _merge(first: Pair, second: Pair, tau: float) -> Pair:
    top = torch.maximum(first[0], second[0])
    return top, first[1] * _weight(first[0] - top, tau) + second[1] * _weight(second[0] - top, tau)


def _slide(pair: Pair, width: int, count: int, tau: float) -> Pair:
    """Each window as disjoint runs whose lengths are the powers of two in `width`."""
    result, covered, run = None, 0, 1
    while True:
        if width & run:
            part = _part(pair, covered, count)
            result, covered = part if result is None else _merge(result, part, tau), covered + run
            if covered == width:
                return result
        size = pair[0].shape[-1] - run
        pair, run = _merge(_part(pair, 0, size), _part(pair, run, size), tau), 2 * run
