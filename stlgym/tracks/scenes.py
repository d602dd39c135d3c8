"""What is known of each track at a step. Only `futures`, which fitting alone calls, reads later rows."""

from typing import NamedTuple, TypeVar

import numpy as np
from scipy.spatial import KDTree
from torch import Tensor

from stlgym.tracks.config import TrackConfig
from stlgym.tracks.recording import STRIDE, Grid

SHORTLIST = 3  # neighbours are chosen from this many times as many nearest tracks
NEARNESS = 0.3  # weight of the present distance in that choice, beside that of the closest approach

Array = TypeVar("Array", np.ndarray, Tensor)


class Scenes(NamedTuple):
    """R rows, one for each track that is present at a step, ordered by step and then by id."""

    keys: np.ndarray  # [R]
    origin: np.ndarray  # [R,2] float64: the position now. Paths start from it, so map coordinates lose no precision
    past: np.ndarray  # [R,2,history], with the gaps filled
    seen: np.ndarray  # [R,history]
    neighbours: np.ndarray  # [R,neighbours]: rows of the same step, or -1


def scenes_at(grid: Grid, steps: np.ndarray, config: TrackConfig) -> Scenes:
    """`steps` are sorted and distinct."""
    own, keys = grid.keys % STRIDE, []
    for late in range(min(config.patience, config.history - 1) + 1):
        keys.append(grid.keys[np.isin(own + late, steps)] + late)
    present = np.unique(np.concatenate(keys))
    present = present[np.argsort(present % STRIDE, kind="stable")]
    positions, seen = grid.look_up(present[:, None] + np.arange(1 - config.history, 1))
    positions = fill(positions, seen)
    origin = positions[:, -1]
    past = (positions - origin[:, None]).transpose(0, 2, 1).astype(np.float32)
    return Scenes(present, origin, past, seen, _neighbours(present % STRIDE, origin, velocity(past), config))


def futures(grid: Grid, scenes: Scenes, config: TrackConfig) -> tuple[np.ndarray, np.ndarray]:
    """Paths [R,2,H] with the gaps filled, and +inf once a track has left; and seen [R,H]."""
    ahead = np.arange(config.horizon + 1)
    positions, seen = grid.look_up(scenes.keys[:, None] + ahead)
    positions[:, 0], seen[:, 0] = scenes.origin, True
    last = (seen * ahead).max(1, keepdims=True)
    paths = fill(positions, seen) - scenes.origin[:, None]
    paths[(ahead > last + config.patience) | (last == 0)] = np.inf
    return paths[:, 1:].transpose(0, 2, 1).astype(np.float32), seen[:, 1:]


def velocity(past: Array) -> Array:
    """Distance in a step, over the last two if there are two.  [...,2,history] -> [...,2]"""
    span = min(2, past.shape[-1] - 1)
    return (past[..., -1] - past[..., -1 - span]) / span


def fill(positions: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Straight lines through the gaps, and on past both ends.  [R,T,2], [R,T] with a True in each row -> [R,T,2]"""
    order = np.argsort(~seen, axis=1, kind="stable")  # the seen steps come first
    last = seen.sum(1, keepdims=True) - 1
    lower = np.minimum(seen.cumsum(1) - 1, last - 1).clip(0)
    start, end = (np.take_along_axis(order, rank, 1) for rank in (lower, np.minimum(lower + 1, last)))
    share = (np.arange(seen.shape[1]) - start) / np.maximum(end - start, 1)
    rows = np.arange(len(seen))[:, None]
    return positions[rows, start] + share[..., None] * (positions[rows, end] - positions[rows, start])


def _step_bounds(steps: np.ndarray) -> list[tuple[int, int]]:
    """The first row and the end of each run of equal steps."""
    starts = np.flatnonzero(np.diff(steps, prepend=-1)).tolist()
    return list(zip(starts, [*starts[1:], len(steps)], strict=False))


def _neighbours(steps: np.ndarray, origin: np.ndarray, velocities: np.ndarray, config: TrackConfig) -> np.ndarray:
    """The tracks that are near, or that would come near if everyone kept going straight."""
    found = np.full((len(steps), config.neighbours), -1)
    for start, end in _step_bounds(steps):
        here, moves = origin[start:end], velocities[start:end]
        own, shortlist = np.arange(end - start)[:, None], SHORTLIST * config.neighbours + 1
        near = KDTree(here).query(here, shortlist)[1] if len(here) > shortlist else own.T.repeat(len(own), 0)
        offset, closing = here[near] - here[own], moves[near] - moves[own]
        when = (-(offset * closing).sum(-1) / ((closing**2).sum(-1) + 1e-30)).clip(0, config.horizon)
        cost = np.linalg.norm(offset + when[..., None] * closing, axis=-1) + NEARNESS * np.linalg.norm(offset, axis=-1)
        cost[near == own] = np.inf
        count = min(config.neighbours, len(here) - 1)
        found[start:end, :count] = start + near[own, np.argsort(cost, kind="stable")[:, :count]]
    return found
