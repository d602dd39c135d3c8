"""95% intervals for results that vary with both the training seed and the layout.

Episodes of one run share its luck in training, so they are not independent trials. Each interval therefore has a part
for the layouts and a part for the seeds. With one seed the second is unknown, and is left out.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from stlgym.experiments.evaluation import Z, wilson

QUANTILE = 0.975


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def seed_margin(*groups: pd.Series) -> float:
    """Half of Student's interval for the mean of one value a seed, or of Welch's for a difference of two such means."""
    known = [group for group in groups if len(group) > 1]
    variances = np.array([group.var() / len(group) for group in known])
    if not variances.sum() > 0:
        return 0.0
    freedom = variances.sum() ** 2 / (variances**2 / [len(group) - 1 for group in known]).sum()
    return float(stdtrit(freedom, QUANTILE) * math.sqrt(variances.sum()))


def mean_amount(values: pd.Series) -> Estimate:
    """The mean over seeds of something that cannot be negative. One seed gives no interval.

    The lower end is Student's for the mean's logarithm, which stays above 0 where the plain one would pass it.
    """
    mean, margin = values.mean(), seed_margin(values) if len(values) > 1 else math.nan
    return Estimate(mean, mean * math.exp(-margin / (mean or 1)), mean + margin)


def training_rate(successes: pd.Series, episodes: pd.Series) -> Estimate:
    """From each seed's counts, on layouts of its own: Student's interval, and at least Wilson's for all episodes."""
    rates = successes / episodes
    rate, margin = rates.mean(), seed_margin(rates)
    low, high = wilson(rate * episodes.sum(), episodes.sum())
    return Estimate(rate, max(min(low, rate - margin), 0), min(max(high, rate + margin), 1))


def shared_rate(held: pd.DataFrame) -> Estimate:
    """From verdicts [layouts, seeds], NaN where a seed did not meet a layout. A layout counts as one trial."""
    rate, margin = held.mean(axis=None), seed_margin(held.mean())
    low, high = wilson(rate * len(held), len(held))
    low, high = rate - math.hypot(rate - low, margin), rate + math.hypot(high - rate, margin)
    return Estimate(rate, max(low, 0), min(high, 1))


def paired_difference(first: pd.DataFrame, second: pd.DataFrame) -> Estimate:
    """The first rate less the second, from verdicts [layouts, seeds] on the same layouts."""
    gaps = first.mean(axis=1) - second.mean(axis=1)
    padded = np.append(gaps, [-1, 1])  # a made-up win for each side, or equal verdicts would give no width
    centre, half, gap = padded.mean(), Z * padded.std() / math.sqrt(len(padded)), gaps.mean()
    margin = seed_margin(first.mean(), second.mean())
    low, high = gap - math.hypot(gap - centre + half, margin), gap + math.hypot(centre + half - gap, margin)
    return Estimate(gap, max(low, -1), min(high, 1))
