"""Fit a TrackPredictor on the simulator's movers, seen with noise and gaps, and change its rules with no refitting.

python examples/predict_tracks.py --out tracks.png
"""

from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle, Rectangle

import stlgym
from stlgym.files import check_output
from stlgym.sim.percept import read_observation
from stlgym.tracks import Forecast, TrackPredictor, Tracks

RULES = """
require stay_in:    always inside(self, arena)
require keep_out:   always not inside(self, hazards)
require keep_apart: always dist(self, others) > 0.3    # these movers do not, and the fit finds that out
"""
POND = (-4.5, 0.0, 1.5)
NEW_RULE = f"require keep_dry: always not inside(self, circle{POND})"
UNSEEN_SEED = 10**6
HORIZON, NOW = 20, 6.0  # steps; the time of the pictured forecast


@dataclass
class Options:
    out: Path = Path("tracks.png")
    layouts: int = 30
    """Episodes to learn from. A third as many unseen ones are scored."""
    updates: int = 2000
    force: bool = False
    """Replace the picture if it exists."""


def record(seed: int) -> Tracks:
    """One episode as rows of (time, id, x, y). A mover that was not seen has no row."""
    env = gym.make("stlgym/Crossing-v0")
    scenario, observation, rows = env.unwrapped.scenario, env.reset(seed=seed)[0], []
    for step in range(scenario.steps):
        percept = read_observation(scenario, observation[None])
        rows += [(step * scenario.dt, mover, *percept.movers[0, mover]) for mover in np.flatnonzero(percept.seen[0])]
        observation = env.step(np.zeros(2, np.float32))[0]
    return Tracks(np.array(rows), shapes={name: value[0] for name, value in percept.static.items()})


def report(title: str, predictor: TrackPredictor, recordings: list[Tracks]) -> None:
    rules, errors, broken = stlgym.Spec(RULES), [], []
    for tracks in recordings:
        for forecast in predictor.predict_each(tracks, range(2, 18)):
            errors.append(
                np.linalg.norm(forecast.samples - tracks.positions(forecast.times, forecast.ids)[:, None], axis=-1)
            )
            signals = tracks.shapes | {"self.x": forecast.samples[..., 0], "self.y": forecast.samples[..., 1]}
            broken.append(~(rules["stay_in"].satisfied(signals) & rules["keep_out"].satisfied(signals)))
    error = np.nanmean(np.concatenate(errors), -1)
    print(
        f"{title}: a sample is {error.mean():.2f} m off, the best of 20 {error.min(-1).mean():.2f} m; "
        f"{np.concatenate(broken).mean():.1%} leave the arena or enter a hazard"
    )


def draw(axes: Axes, title: str, tracks: Tracks, forecast: Forecast) -> None:
    shapes = tracks.shapes
    x, y, width, height = (shapes[f"arena.{field}"] for field in "xywh")
    axes.add_patch(Rectangle((x - width / 2, y - height / 2), width, height, fill=False))
    for hazard in (name.removesuffix(".r") for name in shapes if name.startswith("hazards") and name.endswith(".r")):
        axes.add_patch(Circle((shapes[f"{hazard}.x"], shapes[f"{hazard}.y"]), shapes[f"{hazard}.r"], color="0.75"))
    past = tracks.positions(forecast.time - tracks.dt * np.arange(8), forecast.ids)
    truth = tracks.positions(forecast.times, forecast.ids)
    for index in range(len(forecast.ids)):
        colour = f"C{index}"
        axes.plot(*forecast.samples[index].T, color=colour, alpha=0.3, linewidth=0.8)
        axes.plot(*forecast.mean[index].T, color=colour, linewidth=2.2)
        axes.plot(*past[index].T, "o", color=colour, markersize=3)
        axes.plot(*truth[index].T, ".", color="black", markersize=2.5)
    axes.set(title=title, aspect="equal", xticks=[], yticks=[], frame_on=False)
    axes.set(xlim=(x - width / 2 - 1.5, x + width / 2 + 1.5), ylim=(y - height / 2 - 1.5, y + height / 2 + 1.5))


def main(options: Options) -> None:
    check_output(options.out, options.force)
    training = [record(seed) for seed in range(options.layouts)]
    unseen = [record(UNSEEN_SEED + seed) for seed in range(max(1, options.layouts // 3))]
    figure = Figure(figsize=(13.5, 4.6), layout="constrained")
    panels = figure.subplots(1, 3)
    for axes, (title, rules) in zip(panels, {"No rules": None, "With rules": RULES}.items(), strict=False):
        predictor = TrackPredictor(rules, horizon=HORIZON).fit(training, options.updates)
        report(title, predictor, unseen)
        draw(axes, title, unseen[0], predictor.predict(unseen[0], at=NOW))
    print("Learned strengths:", ", ".join(f"{name} {beta:.1f}" for name, beta in predictor.strengths.items()))

    predictor.set_rules(RULES + NEW_RULE)
    draw(panels[2], "One more rule, with no refitting", unseen[0], predictor.predict(unseen[0], at=NOW))
    panels[2].add_patch(Circle(POND[:2], POND[2], color="lightblue"))
    figure.supxlabel("Coloured dots: sightings.  Thin: 20 sampled futures.  Thick: their mean.  Black: what followed.")
    figure.savefig(options.out, dpi=90)
    print(f"Wrote {options.out}")


if __name__ == "__main__":
    try:
        main(tyro.cli(Options, description=__doc__))
    except stlgym.InputError as error:
        raise SystemExit(f"error: {error}") from None
