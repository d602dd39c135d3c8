"""A cross-entropy planner with a warm start. It takes dynamics and score as callables."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from stlgym.errors import InputError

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

    plan: np.ndarray  # [B, H, 2] the best actions
    best: np.ndarray  # [B] its number among the rollouts
    rollouts: np.ndarray  # [B, H, state, K]
    safe: np.ndarray  # [B, K]


@cache
def _interpolation(horizon: int) -> np.ndarray:
    """[H, knots]: linear interpolation between knots."""
    distance = np.arange(horizon)[:, None] / KNOT_STEPS - np.arange(-(-(horizon - 1) // KNOT_STEPS) + 1)
    return np.maximum(1 - np.abs(distance), 0).astype(np.float32)


def _perturb(centre: np.ndarray, plans: int, widest: float, rng: np.random.Generator) -> np.ndarray:
    """[B, H, 2, K] around `centre` [B, H, 2]. Plan 0 is the centre; the others stray further and further from it."""
    batch, horizon, size = centre.shape
    basis = _interpolation(horizon)
    noise = rng.standard_normal((batch, basis.shape[1], size * plans), np.float32)
    scale = np.geomspace(NARROWEST_NOISE, widest, plans, dtype=np.float32)
    scale[0] = 0
    return centre[..., None] + (basis @ noise).reshape(batch, horizon, size, plans) * scale


def _afresh(like: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Plans that owe nothing to the last one: one steady action, then another. The first of them does nothing."""
    batch, horizon, size, plans = like.shape
    actions = rng.uniform(-1, 1, (2, batch, 1, size, plans)) * rng.uniform(0.3, 1.3, (2, batch, 1, 1, plans))
    actions[..., 0] = 0
    early = np.arange(horizon)[:, None, None] < rng.uniform(2, 1.5 * horizon + 2, (batch, 1, 1, plans))
    return np.where(early, actions[0], actions[1])


def search(
    dynamics: Callable[[np.ndarray], np.ndarray],
    score: Callable[[np.ndarray], Scores],
    previous: np.ndarray,
    config: PlannerConfig,
    rng: np.random.Generator,
) -> Search:
    """Improve on the `previous` step's plan [B, H, 2]. `dynamics` maps actions [B, H, 2, K] to what `score` takes."""
    plan, rows = np.concatenate([previous[:, 1:], previous[:, -1:]], axis=1), np.arange(len(previous))
    elite_mean = plan
    for iteration in range(config.iterations):
        actions = _perturb(plan, config.plans, WIDEST_NOISE / (1 + iteration), rng)
        if iteration == 0:
            actions[..., 2::2] = _afresh(actions[..., 2::2], rng)
        else:
            actions[..., 1] = elite_mean
        np.clip(actions, -1, 1, out=actions)
        rollouts = dynamics(actions)
        value, safe = score(rollouts)
        ranking = np.argsort(config.effort * np.square(actions).mean((1, 2)) - value, axis=1, kind="stable")
        elites = actions[rows[:, None], :, :, ranking[:, : config.plans // 16]]  # [B, elites, H, 2]
        plan, elite_mean = elites[:, 0], elites.mean(1)
    return Search(plan, ranking[:, 0], rollouts, safe)
