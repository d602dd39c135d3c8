"""Scoring an agent on layouts that training never draws."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from stlgym.errors import InputError, is_whole
from stlgym.experiments.batches import Batch, open_batches
from stlgym.experiments.episodes import task_in_turn
from stlgym.stl.explanation import Explanation

FIRST_SEED = 10**12  # agents train on seeds below 2**32
MAX_EPISODES = 10**6
EXPLAINED, KEPT = 10, 1000  # how many of the worst episodes get an explanation, and how many keep their actions
TAIL = 0.05
Z = NormalDist().inv_cdf(0.975)


def wilson(successes: int, trials: int) -> tuple[float, float]:
    """Wilson's 95% interval for a share."""

    def lower(count: int) -> float:
        reach = Z * math.sqrt(count * (trials - count) / trials + Z * Z / 4)
        return (count + Z * Z / 2 - reach) / (trials + Z * Z) if count else 0.0

    return lower(successes), 1 - lower(trials - successes)


def percent(share: float) -> str:
    """With as many digits as it takes for a rare failure not to read as 100%, or a rare success as 0%."""
    rarer = 100 * min(share, 1 - share)
    digits = 0 if rarer == 0 else max(1, -math.floor(math.log10(rarer) + 1e-9))
    return f"{100 * share:.{digits}f}"


@dataclass(frozen=True)
class Evaluation:
    """One row for each episode. `gym.make(...).reset(seed=seeds[i])` draws episode i's layout and movers again."""

    names: tuple[str, ...]  # the requirements
    seeds: np.ndarray
    successes: np.ndarray
    robustness: np.ndarray
    returns: np.ndarray
    costs: np.ndarray  # [episodes, requirements]
    tasks: np.ndarray | None = None  # of an env with shifts
    explanations: dict[int, Explanation] = field(default_factory=dict)  # by seed, for the worst episodes, worst first
    actions: dict[int, np.ndarray] = field(default_factory=dict)  # likewise, [T, ...] each

    @property
    def success_rate(self) -> float:
        """The share of episodes that satisfy the whole spec."""
        return float(self.successes.mean())

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of `success_rate`."""
        return wilson(int(self.successes.sum()), len(self.seeds))

    @property
    def satisfaction(self) -> dict[str, float]:
        """The share of episodes that satisfy each requirement."""
        return dict(zip(self.names, (self.costs == 0).mean(0).tolist(), strict=True))

    @property
    def intervals(self) -> dict[str, tuple[float, float]]:
        """The 95% interval of each of `satisfaction`."""
        counts = zip(self.names, (self.costs == 0).sum(0).tolist(), strict=True)
        return {name: wilson(count, len(self.seeds)) for name, count in counts}

    @property
    def by_task(self) -> dict[int, tuple[int, int]]:
        """For each task of an env with shifts, its episodes that satisfy the spec, and all its episodes."""
        tasks = () if self.tasks is None else np.unique(self.tasks).tolist()
        return {
            task: (int(self.successes[self.tasks == task].sum()), int(np.sum(self.tasks == task))) for task in tasks
        }

    @property
    def mean_robustness(self) -> float:
        return sum(self.robustness.tolist()) / len(self.seeds)

    @property
    def worst_robustness(self) -> float:
        """The mean of the lowest 5%, rounded up to whole episodes."""
        tail = np.sort(self.robustness)[: math.ceil(len(self.seeds) * TAIL)].tolist()
        return sum(tail) / len(tail)

    @property
    def mean_cost(self) -> float:
        return float(self.costs.sum(1).mean())

    def __repr__(self) -> str:
        parts = ", ".join(f"{name} {percent(share)}%" for name, share in self.satisfaction.items())
        return f"<{self.successes.sum()} of {len(self.seeds)} episodes satisfy the spec: {parts}>"


class _Played(NamedTuple):
    """An episode that has ended. They sort worst first."""

    success: bool
    robustness: float
    seed: int
    reward: float
    costs: np.ndarray
    actions: np.ndarray
    signals: dict[str, np.ndarray] | None


def check_counts(episodes: Any, seed: Any) -> None:
    for name, value, least in (("episodes", episodes, 1), ("seed", seed, 0)):
        if not is_whole(value) or not least <= value <= MAX_EPISODES:
            raise InputError(f"{name} must be a whole number from {least} to {MAX_EPISODES:,}, not {value!r}")


def evaluate(
    agent: Any, env: Any, episodes: int = 100, seed: int = 0, on_progress: Any = None, **options: Any
) -> Evaluation:
    """Run any object with SB3's `predict`. Each `seed` gives another set of layouts.

    `env` is an id, whose keywords are `options`; or a function that makes an env, such as one under `STLWrapper`; or
    one env, which plays the episodes in turn. With shifts, episodes take the tasks in turn.
    `on_progress` hears how many episodes are done.
    """
    check_counts(episodes, seed)
    if not hasattr(agent, "predict"):
        raise InputError(f"evaluate takes an agent, which is any object with SB3's predict; got {agent!r:.80}")
    # SB3's own set_env is for training, and takes only its own kind of vector env.
    reads_env = hasattr(agent, "set_env") and not hasattr(agent, "get_env")
    own_env, seeds = getattr(agent, "env", None), FIRST_SEED + int(seed) * MAX_EPISODES + np.arange(episodes)
    rows: list[tuple[Any, ...]] = []
    worst: list[_Played] = []
    try:
        with closing(open_batches(env, int(episodes), options)) as batches:
            for batch in batches:
                if reads_env:
                    agent.set_env(batch.env)
                tasks = task_in_turn(batch.env, seeds[len(rows) :][: batch.size])
                played = sorted(_play(agent, batch, int(seeds[len(rows)]), tasks), key=lambda one: one.seed)
                rows += [(one.success, one.robustness, one.reward, one.costs) for one in played]
                worst = sorted(worst + played)[:KEPT]
                worst[EXPLAINED:] = [one._replace(signals=None) for one in worst[EXPLAINED:]]
                if on_progress is not None:
                    on_progress(len(rows))
    finally:
        if reads_env and own_env is not None:
            agent.set_env(own_env)
    successes, robustness, returns, costs = map(np.array, zip(*rows, strict=True))
    explanations = {one.seed: batch.stl.explain(one.signals) for one in worst if one.signals}
    actions = {one.seed: one.actions for one in worst}
    tasks = task_in_turn(batch.env, seeds)
    return Evaluation(batch.stl.names, seeds, successes, robustness, returns, costs, tasks, explanations, actions)


def _play(agent: Any, batch: Batch, seed: int, tasks: np.ndarray | None) -> Iterator[_Played]:
    """The first episode of each row."""
    observations, state, history = batch.reset(seed, tasks), None, []
    running, starts, ended = np.ones(batch.size, bool), np.ones(batch.size, bool), np.zeros(batch.size, bool)
    returns, costs = np.zeros(batch.size), np.zeros((batch.size, len(batch.stl.names)))
    while running.any():
        actions, state = agent.predict(observations, state=state, episode_start=starts, deterministic=True)
        starts = ended  # an env resets on the step after its ending
        observations, rewards, ended, info = batch.step(actions)
        history.append(np.array(actions))
        returns += rewards
        costs += info["costs"]
        for row in np.flatnonzero(ended & running).tolist():
            verdict = bool(info["is_success"][row]), float(info["robustness"][row])
            taken = np.array([step[row] for step in history])
            yield _Played(*verdict, seed + row, float(returns[row]), costs[row].copy(), taken, batch.signals(row))
        running &= ~ended
