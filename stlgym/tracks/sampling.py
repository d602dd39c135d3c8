"""Joint futures. Every track draws a path, and then each in turn passes the gate against the others' draws."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stlgym.tracks.network import Crowd, Proposals
from stlgym.tracks.rules import Rules

POINTS = 1 << 16  # of candidate paths that are scored in one call, which then stays in the cache


class Draws(NamedTuple):
    first: Tensor  # [R,S] uniforms, one in each of S equal parts, so that few samples still cover the modes
    keep: Tensor  # [R,S] uniforms
    second: Tensor  # [R,S] uniforms
    noise: Tensor  # [R,S,2] standard Laplace


def draw(generators: Sequence[np.random.Generator], sizes: Sequence[int], samples: int, device: torch.device) -> Draws:
    """Each step has its own generator, so its forecast does not depend on which other steps are asked for."""
    parts = []
    for rng, size in zip(generators, sizes, strict=True):
        order, within, keep, second = rng.random((4, size, samples))
        parts.append(((order.argsort() + within[:, :1]) / samples, keep, second, rng.laplace(size=(size, samples, 2))))
    return Draws(*(torch.as_tensor(np.concatenate(part), device=device).float() for part in zip(*parts, strict=True)))


class Sampler:
    """`paths` [R,S,2,H] and `belief` [R,M] start as the softmax gate's, and `sweep` brings the rules in."""

    def __init__(self, crowd: Crowd, proposals: Proposals, draws: Draws, ramp: Tensor) -> None:
        self.crowd, self.proposals, self.draws, self.ramp = crowd, proposals, draws, ramp
        self.belief = proposals.logits.softmax(-1)
        self.modes = _choose(self.belief.unsqueeze(1), draws.first)  # [R,S]
        rows = torch.arange(len(self.modes), device=ramp.device).unsqueeze(1)
        errors = (proposals.spread[rows, self.modes] * draws.noise) @ proposals.axes.mT
        self.paths = proposals.paths[rows, self.modes] + errors.unsqueeze(-1) * ramp

    def sweep(self, rules: Rules, shapes: Mapping[str, float], turns: np.ndarray) -> None:
        """`turns` [R] numbers the tracks of each step. Tracks of different steps take a turn together."""
        size = max(1, POINTS // (self.modes.shape[1] * self.belief.shape[1] * len(self.ramp)))
        fixed = {name: self.crowd.origin.new_tensor(value) for name, value in shapes.items()}
        order = torch.as_tensor(np.argsort(turns, kind="stable"), device=self.ramp.device)
        for together in order.split(np.bincount(turns).tolist()):
            for rows in together.split(size):
                self._take_turn(rules, fixed, rows)

    def _take_turn(self, rules: Rules, shapes: Mapping[str, Tensor], rows: Tensor) -> None:
        paths, logits, spread, axes = (part[rows] for part in self.proposals)
        errors = (spread.unsqueeze(1) * self.draws.noise[rows].unsqueeze(2)) @ axes.mT.unsqueeze(1)  # [B,S,M,2]
        candidates = torch.addcmul(paths.unsqueeze(1), errors.unsqueeze(-1), self.ramp)  # [B,S,M,2,H]
        near = self.crowd.neighbours[rows]
        places = self.crowd.origin[near].masked_fill(near.unsqueeze(-1) < 0, math.inf)
        others = (self.paths[near] + places[:, :, None, :, None]).transpose(1, 2)
        robustness = rules.robustness(self.crowd.origin[rows], candidates, others, shapes)
        gated = rules.log_belief(logits.unsqueeze(1), robustness).exp()  # [B,S,M]
        modes = redraw(
            self.modes[rows], self.belief[rows].unsqueeze(1), gated, self.draws.keep[rows], self.draws.second[rows]
        )
        self.paths[rows] = candidates.take_along_dim(modes[..., None, None, None], 2).squeeze(2)
        self.modes[rows], self.belief[rows] = modes, gated.mean(1)


def redraw(modes: Tensor, old: Tensor, new: Tensor, keep: Tensor, second: Tensor) -> Tensor:
    """Turns draws from `old` into draws from `new`, and changes as few of them as can be: a maximal coupling."""
    before, after = (chances.take_along_dim(modes.unsqueeze(-1), -1).squeeze(-1) for chances in (old, new))
    return torch.where(keep * before < after, modes, _choose((new - old).relu() + 1e-9 * new, second))


def _choose(weights: Tensor, uniform: Tensor) -> Tensor:
    """[...,M], [...] -> [...]"""
    total = weights.cumsum(-1)
    return (total[..., :-1] <= uniform.unsqueeze(-1) * total[..., -1:]).sum(-1)
