import numpy as np
import pytest

from stlgym.render.scene import Ego, Layout, Movers, Overlay, Requirement, Scene, Shape, Violation


def build_scene(requirements=4, samples=120, name="keep_apart", steps=200):
    """A scene with one of everything."""
    rng = np.random.default_rng(0)
    shapes = (
        Shape("goal", "circle", (17, 16, 1.2), "target"),
        Shape("hazards", "circle", (6, 12, 1.4), "hazard"),
        Shape("hazards", "box", (14, 6, 3, 2), "hazard"),
        Shape("ice", "box", (5, 17, 7, 4), "slippery"),
        Shape("fence", "wall", (12, 1, 19, 3), "hazard"),
        Shape("key", "point", (3, 8), "zone"),
    )
    layout = Layout("Sample", (10, 10, 20, 20), shapes, 0.1, steps, modes=("cruise", "accelerate", "left", "right"))
    share = np.linspace(0, 1, samples)
    trail = np.column_stack([2 + 9 * share, 2 + 8 * share + np.sin(6 * share)])
    headings = rng.uniform(0, 2 * np.pi, 8)
    moves = 0.2 * np.column_stack([np.cos(headings), np.sin(headings)])
    trails = rng.uniform(2, 18, (8, 2)) + np.arange(-7, 1)[:, None, None] * moves
    movers = Movers(trails, headings, np.arange(8) % 4, np.arange(8) % 3 > 0)
    ahead = np.arange(20)[:, None]
    plans = trail[-1] + ahead * 0.12 + rng.normal(0, 0.012, (32, 20, 2)).cumsum(1).cumsum(1)
    futures = trails[-1] + ahead[..., None] * moves + rng.normal(0, 0.01, (6, 20, 8, 2)).cumsum(1).cumsum(1)
    rows = []
    for index in range(requirements):
        verdict = (None, False, True)[index % 3]
        margins = np.sin(9 * share + index) + (0.8 if verdict is False else 1.2)
        violation = Violation(int(margins.argmin()), "movers.3", (5, 5), (5.4, 5)) if verdict is False else None
        text = "always[0, 18] (near -> eventually[0, 1] speed < 1)"
        rows.append(Requirement(f"{name}_{index}", text, verdict, margins, margins[-1], 180, violation))
    overlay = Overlay(plans, np.arange(32) % 3 > 0, plans[1], futures, 1, "Trained from scratch")
    return Scene(layout, Ego(trail, 0.8, 1.4, 0.62), movers, tuple(rows), overlay)


@pytest.fixture
def scene_of():
    return build_scene
