"""Joint futures. Every track draws its paths, and then each in turn passes the gate against the others' draws."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from stlgym.tracks.network import Crowd, Proposals
from stlgym.tracks.rules import Rules

DECK = 20  # samples are drawn in sets of this many, and each set is spread evenly over a track's belief
POINTS = 1 << 16  # of candidate paths that are scored in one call, which then stays in the cache


class Draws(NamedTuple):
    strata: Tensor  # [R,S] uniforms; each set has one in each of DECK equal parts, in random order
    noise: Tensor  # [R,S,2] standard Laplace
    luck: Tensor  # [R,S,DECK] standard Gumbel


def draw(generators: Sequence[np.random.Generator], sizes: Sequence[int], decks: int, device: torch.device) -> Draws:
    """Each step has its own generator, so its forecast does not depend on which other steps are asked for."""
    parts, samples = [], decks * DECK
    for rng, size in zip(generators, sizes, strict=True):
        strata = (rng.random((size, decks, DECK)).argsort() + rng.random((size, decks, 1))) / DECK
        noise, luck = rng.laplace(size=(size, samples, 2)), rng.gumbel(size=(size, samples, DECK))
        parts.append((strata.reshape(size, samples), noise, luck))
    return Draws(*(torch.as_tensor(np.concatenate(part), device=device).float() for part in zip(*parts, strict=True)))


class Sampler:
    """`paths` [R,S,2,H] and `belief` [R,M] start as the softmax gate's, and `sweep` brings the rules in."""

    def __init__(self, crowd: Crowd, proposals: Proposals, draws: Draws, ramp: Tensor) -> None:
        self.crowd, self.proposals, self.draws, self.ramp = crowd, proposals, draws, ramp
        self.belief = proposals.logits.softmax(-1)
        modes = _choose(self.belief, draws.strata)  # [R,S]
        rows = torch.arange(len(modes), device=ramp.device).unsqueeze(1)
        errors = (proposals.spread[rows, modes] * draws.noise) @ proposals.axes.mT
        self.paths = proposals.paths[rows, modes] + errors.unsqueeze(-1) * ramp

    def sweep(self, rules: Rules, shapes: Mapping[str, float], turns: np.ndarray) -> None:
        """`turns` [R] numbers the tracks of each step. Tracks of different steps take a turn together."""
        size = max(1, POINTS // (self.paths.shape[1] * self.belief.shape[1] * len(self.ramp)))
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
        log_gated = rules.log_belief(logits.unsqueeze(1), robustness)  # [B,S,M]
        modes = deal(log_gated, self.draws.strata[rows], self.draws.luck[rows])
        self.paths[rows] = candidates.take_along_dim(modes[..., None, None, None], 2).squeeze(2)
        self.belief[rows] = log_gated.exp().mean(1)


def deal(log_gated: Tensor, strata: Tensor, luck: Tensor) -> Tensor:
    """A mode [B,S] for each sample, from the gate's log probabilities [B,S,M] in each.

    Independent draws would repeat some modes and miss others. So each set draws evenly from its mean belief, and
    those modes are matched to the samples that they suit, with Gumbel noise as in a draw from a softmax.
    """
    decks = log_gated.reshape(-1, DECK, log_gated.shape[-1])
    modes = _choose(decks.exp().mean(1), strata.view(-1, DECK))
    scores = decks.take_along_dim(modes.unsqueeze(1), -1).clamp(min=-1e4) + luck.view(-1, DECK, DECK)
    matches = np.array([linear_sum_assignment(table, maximize=True)[1] for table in scores.numpy(force=True)])
    return modes.take_along_dim(torch.as_tensor(matches, device=modes.device), 1).view(strata.shape)


def _choose(weights: Tensor, uniforms: Tensor) -> Tensor:
    """[B,M], [B,S] -> [B,S]"""
    total = weights.cumsum(-1)
    return torch.searchsorted(total[:, :-1].contiguous(), uniforms * total[:, -1:], right=True)
