"""Fitting. The expert nearest to the true future learns it, and the gate learns to pick that future."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stlgym.errors import InputError
from stlgym.tracks.config import TrackConfig
from stlgym.tracks.network import Crowd, Experts, Views
from stlgym.tracks.recording import Tracks
from stlgym.tracks.rules import Rules
from stlgym.tracks.scenes import futures, scenes_at

MAX_POINTS = 100_000_000  # rows x (history + horizon)
SHARING = 0.3  # for this share of the updates several experts learn each future, so that none is left unused
BETA_SPEED, CAP_SPEED = 15.0, 1.0  # of the learning rate


class Batch(NamedTuple):
    rows: Tensor  # [B]
    recordings: np.ndarray  # [B]


class Examples:
    """Every track at every step of the recordings, with its true future."""

    def __init__(self, recordings: Sequence[Tracks], dt: float, config: TrackConfig, device: torch.device) -> None:
        grids, length = [recording.grid(dt) for recording in recordings], config.history + config.horizon
        if (rows := sum(len(grid.keys) for grid in grids)) * length > MAX_POINTS:
            raise InputError(f"{rows:,} rows are too many for windows of {length} steps; pass {MAX_POINTS // length:,}")
        parts, usable, start = [], [], 0
        for grid in grids:
            scenes = scenes_at(grid, np.unique(grid.steps), config)
            paths, seen = futures(grid, scenes, config)
            near = np.where(scenes.neighbours < 0, -1, scenes.neighbours + start)
            parts.append((scenes.origin, scenes.past, scenes.seen, near, paths, seen))
            usable.append(start + np.flatnonzero(np.isfinite(paths[:, 0, -1])))
            start += len(paths)
        self.usable, self.sizes = np.concatenate(usable), np.array([len(rows) for rows in usable])
        if not len(self.usable):
            raise InputError(
                f"no track lasts for the horizon of {config.horizon} steps of {dt:g}, so there is nothing to learn "
                "from; give longer tracks, or a shorter horizon"
            )
        *crowd, self.future, self.seen = (
            torch.as_tensor(np.ascontiguousarray(np.concatenate(part)), device=device)
            for part in zip(*parts, strict=True)
        )
        self.crowd, self.shapes = Crowd(*crowd), _Shapes(recordings, device)
        self.pace = self.future[self.usable, :, -1].double().norm(dim=-1).mean().item() / config.horizon
        if not 1e-15 < self.pace < 1e15:
            raise InputError(f"the tracks move by {self.pace:g} in a step, which cannot be learned; check x and y")

    def draw(self, rng: np.random.Generator, size: int) -> Batch:
        """A recording counts by the root of its size, so that one crowded place does not drown the others."""
        weights = np.sqrt(self.sizes)
        recordings = rng.choice(len(weights), size, p=weights / weights.sum())
        picks = (self.sizes.cumsum() - self.sizes)[recordings] + rng.integers(self.sizes[recordings])
        return Batch(torch.as_tensor(self.usable[picks], device=self.future.device), recordings)

    def robustness(self, rules: Rules, batch: Batch, paths: Tensor) -> Tensor:
        """rho [B,M,requirements] of `paths` [B,M,2,H] among the neighbours' true futures."""
        near, origin = self.crowd.neighbours[batch.rows], self.crowd.origin[batch.rows]
        others = (self.crowd.origin[near].unsqueeze(-1) + self.future[near]).masked_fill(
            near[..., None, None] < 0, math.inf
        )
        result = paths.new_empty(*paths.shape[:2], len(rules.spec.names))
        for rows, shapes in self.shapes.split(batch.recordings):
            result[rows] = rules.robustness(origin[rows], paths[rows, None], others[rows, None], shapes)[:, 0]
        return result


class _Shapes:
    """The recordings' shapes. Those with equal signal names share a program, and are scored in one call."""

    def __init__(self, recordings: Sequence[Tracks], device: torch.device) -> None:
        self.names = list(dict.fromkeys(tuple(recording.shapes) for recording in recordings))
        self.kinds = np.array([self.names.index(tuple(recording.shapes)) for recording in recordings])
        self.values = [list(recording.shapes.values()) for recording in recordings]
        self.device = device

    def split(self, recordings: np.ndarray) -> list[tuple[Tensor, dict[str, Tensor]]]:
        groups = []
        for kind in np.unique(self.kinds[recordings]):
            rows = np.flatnonzero(self.kinds[recordings] == kind)
            values = torch.as_tensor(np.array([self.values[one] for one in recordings[rows]]).T, device=self.device)
            groups.append((torch.as_tensor(rows, device=self.device), dict(zip(self.names[kind], values, strict=True))))
        return groups


def train(
    experts: Experts,
    rules: Rules | None,
    examples: Examples,
    config: TrackConfig,
    updates: int,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Each loss [updates]."""
    groups = [{"params": list(experts.parameters()), "speed": 1.0}]
    if rules is not None:
        groups += [
            {"params": [rules.gate.raw_beta], "speed": BETA_SPEED},
            {"params": [rules.gate.cap], "speed": CAP_SPEED},
        ]
    optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
    history = []
    for update in range(updates):
        done = update / updates
        for group in optimiser.param_groups:
            group["lr"] = config.learning_rate * group["speed"] * min(0.1 + 20 * done, 1, 2 * (1 - done))
        sharers = math.ceil(config.modes ** max(0.0, 1 - done / SHARING) / 2)
        named = losses(experts, rules, examples, config, sharers, rng)
        values = torch.stack(list(named.values()))
        optimiser.zero_grad()
        values.sum().backward()
        optimiser.step()
        history.append(values.detach())
    return dict(zip(named, torch.stack(history).numpy(force=True).T, strict=True))


def losses(
    experts: Experts,
    rules: Rules | None,
    examples: Examples,
    config: TrackConfig,
    sharers: int,
    rng: np.random.Generator,
) -> dict[str, Tensor]:
    batch = examples.draw(rng, config.batch)
    truth, seen = examples.future[batch.rows], examples.seen[batch.rows]
    views, flip, shift = _disturbed(Views.of(examples.crowd, batch.rows), config.jitter * examples.pace, rng)
    proposals = experts(views)
    offsets = ((truth - shift) * flip).unsqueeze(1) - proposals.paths  # [B,M,2,H]
    distances = ((offsets / examples.pace).square().sum(2) + 1e-4).sqrt()
    errors = (distances * (seen / seen.sum(1, keepdim=True)).unsqueeze(1)).sum(-1)  # [B,M]
    nearest, order = errors.topk(sharers, largest=False)
    rows, winner = torch.arange(config.batch, device=truth.device), order[:, 0]
    if rules is None:
        log_belief = proposals.logits.log_softmax(-1)
    else:
        # The true path stands in for the winner's. Otherwise the gate would learn to forgive the experts' errors.
        paths = proposals.paths.detach() * flip.unsqueeze(1) + shift.unsqueeze(1)
        paths[rows, winner] = truth
        log_belief = rules.log_belief(proposals.logits, examples.robustness(rules, batch, paths))
    miss = proposals.axes.mT @ offsets.detach()[rows, winner] @ experts.ramp / experts.ramp.square().sum()  # [B,2]
    spread = proposals.spread[rows, winner]
    return {
        "path": nearest.mean(),
        "mode": -log_belief[rows, winner].clamp(min=-100).mean(),  # a true path's rho may be -inf
        "spread": (miss.abs() / spread + (spread / examples.pace).log()).mean(),
    }


def _disturbed(views: Views, jitter: float, rng: np.random.Generator) -> tuple[Views, Tensor, Tensor]:
    """Half of the views mirrored, and half made noisy. A true path becomes (path - shift) * flip, both [B,2,1]."""
    size = len(views.past)
    signs = np.stack([np.ones(size), rng.choice([-1.0, 1.0], size)], 1)[..., None]
    noise = rng.standard_normal(views.past.shape) * (jitter * rng.uniform(-1, 1, (size, 1, 1)).clip(0))
    flip, past = views.past.new_tensor(signs), views.past + views.past.new_tensor(noise)
    shift = past[..., -1:]
    moved = views._replace(
        past=(past - shift) * flip, offsets=(views.offsets - shift) * flip, velocities=views.velocities * flip
    )
    return moved, flip, shift
