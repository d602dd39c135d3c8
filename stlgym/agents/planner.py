"""A cross-entropy planner with a warm start. It takes dynamics and score as callables."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from stlgym.errors import InputError
from stlgym.jit import kernel
from stlgym.sim.draws import GOLDEN, bell, bits, mix, uniforms

KNOT_STEPS = 5  # noise is drawn this many steps apart and interpolated, so that plans are smooth
WIDEST_NOISE, NARROWEST_NOISE = 1.0, 0.04
MAX_SAMPLES = 2**18  # plans x horizon; a batch of evaluation then takes a few GB
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True)
class PlannerConfig:
    """The presets in the agent catalogue give the values, and say what each means."""

    plans: Annotated[int, Field(ge=64, le=16384, multiple_of=64)]
    horizon: Annotated[int, Field(ge=1, le=500)]
    iterations: Annotated[int, Field(ge=1, le=100)]
    futures: Annotated[int, Field(ge=1, le=256)]
    margin: Amount
    mover_margin: Amount
    caution: Amount
    tail: Annotated[float, Field(gt=0, le=1)]
    discount: Annotated[float, Field(gt=0, le=1)]
    risk_discount: Annotated[float, Field(gt=0, le=1)]
    effort: Amount

    def __post_init__(self) -> None:
        if self.plans * self.horizon > MAX_SAMPLES:
            raise InputError(f"plans x horizon may be {MAX_SAMPLES:,} at most, not {self.plans} x {self.horizon}")


class Scores(NamedTuple):
    value: np.ndarray  # [B, K]; higher is better
    safe: np.ndarray  # [B, K] bool


class Search(NamedTuple):
    """The last round of a search."""

    plan: np.ndarray  # [B, H, A] the best actions
    best: np.ndarray  # [B] its number among the rollouts
    rollouts: np.ndarray  # [B, H, state, K]
    safe: np.ndarray  # [B, K]


@kernel
def _hash_rows(seed: int, step: np.ndarray, words: np.ndarray) -> np.ndarray:
    keys = np.empty(len(step), np.uint64)
    for row in range(len(step)):
        keys[row] = mix(mix(np.uint64(seed) + GOLDEN) + np.uint64(step[row]))
        for word in words[row]:
            keys[row] = mix(keys[row] + GOLDEN + np.uint64(word))
    return keys


def row_keys(seed: int, step: np.ndarray, features: np.ndarray) -> np.ndarray:
    """uint64 [B]: the key of all that a row draws, from its own `step` [B] and `features` [B, n] and no other row's."""
    return _hash_rows(seed, np.array(step, np.int64), np.array(features, np.float32, order="C").view(np.uint32))


@kernel(inline="always")
def _stream(key: np.uint64, number: int) -> np.uint32:
    """The key of one draw for each plan."""
    return np.uint32(mix(key + np.uint64(number + 1) * GOLDEN))


@kernel
def _perturb(centre: np.ndarray, scale: np.ndarray, key: np.uint64, out: np.ndarray) -> None:
    """out [H, A, K] = centre [H, A] + smooth noise of size `scale` [K], clipped."""
    (horizon, size, plans), one = out.shape, np.float32(1)
    knots = np.empty((horizon // KNOT_STEPS + 2, plans), np.float32)
    for axis in range(size):
        for knot in range(len(knots)):
            stream = _stream(key, knot * size + axis)
            for plan in range(plans):
                knots[knot, plan] = bell(bits(stream, plan)) * scale[plan]
        for step in range(horizon):
            knot, share, middle = step // KNOT_STEPS, np.float32(step % KNOT_STEPS / KNOT_STEPS), centre[step, axis]
            for plan in range(plans):
                action = middle + (one - share) * knots[knot, plan] + share * knots[knot + 1, plan]
                out[step, axis, plan] = min(max(action, -one), one)


@kernel
def _afresh(key: np.uint64, out: np.ndarray) -> None:
    """Plans 2, 4, ... of out [H, A, K] start anew: one steady action, then another. Plan 2 does nothing."""
    horizon, size, plans = out.shape
    for plan in range(2, plans, 2):
        switch = 2 + 1.5 * horizon * uniforms(bits(_stream(key, 0), plan))[0]
        early_size, late_size = uniforms(bits(_stream(key, 1), plan))
        for axis in range(size):
            early, late = uniforms(bits(_stream(key, 2 + axis), plan))
            early = min(max((2 * early - 1) * (0.3 + early_size), -1), 1) * (plan > 2)
            late = min(max((2 * late - 1) * (0.3 + late_size), -1), 1) * (plan > 2)
            for step in range(horizon):
                out[step, axis, plan] = early if step < switch else late


@kernel
def _propose(best: np.ndarray, elite_mean: np.ndarray, keys: np.ndarray, iteration: int, plans: int) -> np.ndarray:
    """[B, H, A, K]. Plan 0 is the `best` [B, H, A] so far; the others stray further and further from it."""
    actions, scale = np.empty((*best.shape, plans), np.float32), np.zeros(plans, np.float32)
    growth, width = (WIDEST_NOISE / (1 + iteration) / NARROWEST_NOISE) ** (1 / (plans - 1)), NARROWEST_NOISE
    for plan in range(1, plans):
        width *= growth
        scale[plan] = width
    for row, key in enumerate(keys):
        _perturb(best[row], scale, mix(key + np.uint64(2 * iteration + 1)), actions[row])
        if iteration == 0:
            _afresh(mix(key + np.uint64(2)), actions[row])
        else:
            for step, axis in np.ndindex(best.shape[1:]):
                actions[row, step, axis, 1] = elite_mean[row, step, axis]
    return actions


def search(
    dynamics: Callable[[np.ndarray], np.ndarray],
    score: Callable[[np.ndarray], Scores],
    previous: np.ndarray,
    config: PlannerConfig,
    keys: np.ndarray,
) -> Search:
    """Improve on the `previous` step's plan [B, H, A]. `dynamics` maps actions [B, H, A, K] to what `score` takes.

    Actions lie in [-1, 1]. Each row draws from its own one of `keys` [B]: see `row_keys`.
    """
    plan, rows = np.concatenate([previous[:, 1:], previous[:, -1:]], 1, dtype=np.float32), np.arange(len(previous))
    elite_mean, count = plan, config.plans // 16
    for iteration in range(config.iterations):
        actions = _propose(np.ascontiguousarray(plan), np.ascontiguousarray(elite_mean), keys, iteration, config.plans)
        rollouts = dynamics(actions)
        value, safe = score(rollouts)
        effort = np.einsum("bhak,bhak->bk", actions, actions) * (config.effort / plan[0].size)
        ranking = np.argsort(effort - value, axis=1, kind="stable")
        elites = actions[rows[:, None], :, :, ranking[:, :count]]  # [B, elites, H, A]
        plan, elite_mean = elites[:, 0], elites.sum(1) / count
    return Search(plan, ranking[:, 0], rollouts, safe)
