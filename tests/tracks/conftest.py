import numpy as np
import pytest
import torch

from stlgym.tracks import TrackPredictor, Tracks

DT = 0.5
RULES = """
require keep_out:   always not inside(self, rock)
require keep_apart: always dist(self, others) > 0.3
"""


def swerving(seed, walkers=12, dropout=0.1):
    """Walkers head for a rock at y = +-0.6 in turn, and pass it on its far side. Only its place tells which way."""
    rng, rows = np.random.default_rng(seed), []
    side = 1 - 2 * (seed % 2)
    for walker in range(walkers):
        x = np.arange(-6, 3, 0.5) + rng.uniform(0, 0.5)
        y = -side * 1.2 / (1 + np.exp(-3 * (x + 1.5)))
        rows.append(np.stack([DT * (6 * walker + np.arange(len(x))), np.full(len(x), walker), x, y], 1))
    rows = np.concatenate(rows)
    rows[:, 2:] += rng.normal(0, 0.005, (len(rows), 2))
    return rows[rng.random(len(rows)) >= dropout], {"rock.x": 0.0, "rock.y": 0.3 * side, "rock.r": 1.0}


@pytest.fixture(scope="session")
def walk():
    return swerving


@pytest.fixture(scope="session")
def fit():
    def fit(rules=RULES, updates=200, tracks=None, **settings):
        settings = {"history": 4, "horizon": 6, "modes": 8, "neighbours": 2, "hidden": 32, "batch": 64} | settings
        predictor = TrackPredictor(rules, **{"device": "cpu", "learning_rate": 0.02} | settings)
        return predictor.fit(tracks or [Tracks(*swerving(seed)) for seed in range(4)], updates)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield fit
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def gated(fit):
    return fit()
