"""Forecast the ETH and UCY pedestrians, leaving one scene out, with the STL gate and with a softmax gate.

python benchmarks/pedestrians.py FOLDER

FOLDER holds the recordings as text (frame, id, x, y in metres; ten frames are 0.4 s) and two wall maps.
- ETH (biwi_*): Pellegrini, Ess, Schindler and Van Gool, "You'll never walk alone", ICCV 2009.
- UCY (the rest): Lerner, Chrysanthou and Lischinski, "Crowds by example", Computer Graphics Forum 26(3), 2007.
- Tracks as in StanfordASL/Trajectron-plus-plus, experiments/pedestrians/raw/raw/all_data.
  Wall maps from crowdbotp/OpenTraj, saved as biwi_eth.map.xml and biwi_hotel.map.xml.
"""

import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import torch
import tyro

from stlgym import InputError, Spec
from stlgym.files import replacing
from stlgym.tracks import TrackPredictor, Tracks, Windows

SCENES = {
    "eth": ["biwi_eth"],
    "hotel": ["biwi_hotel"],
    "univ": ["students001", "students003"],
    "zara01": ["crowds_zara01"],
    "zara02": ["crowds_zara02"],
}
VALIDATION = ["crowds_zara03", "uni_examples"]  # the two recordings that are in no test scene
RECORDINGS = [*(name for names in SCENES.values() for name in names), *VALIDATION]
DT, FRAME, HISTORY, HORIZON, SAMPLES = 0.4, 0.04, 8, 12, 20
COLLISION = 0.2  # metres between two people, at one of the 12 steps of the same sample
RULES = """
require keep_apart: always dist(self, others) > 0.3
require off_walls:  always dist(self, walls) > 0.2
"""
MODELS = {"constant velocity": None, "softmax gate": None, "STL gate": RULES}

Forecasts = Iterable[tuple[np.ndarray, np.ndarray]]  # for each time: one forecast [N,H,2], and samples [N,S,H,2]


@dataclass
class Options:
    folder: tyro.conf.Positional[Path]
    out: Path | None = None
    """A CSV file for the results. Rows that it already has are not run again."""
    validate: bool = False
    """Score the two recordings that no test scene has, and fit on the rest. Settings are chosen this way."""
    updates: int = 4000
    seeds: tuple[int, ...] = (0,)


def read_walls(path: Path) -> dict[str, float]:
    shapes = []
    for element in ElementTree.parse(path).iter():
        if element.tag.endswith("}Line"):
            shapes.append({key: element.attrib[key] for key in ("x1", "y1", "x2", "y2")})
        elif element.tag.endswith("}Circle"):
            shapes.append({key[0]: element.attrib[key] for key in ("x", "y", "radius")})
    return {f"walls.{index}.{key}": float(value) for index, shape in enumerate(shapes) for key, value in shape.items()}


def read_recording(folder: Path, name: str) -> Tracks:
    walls = read_walls(folder / f"{name}.map.xml") if name.startswith("biwi") else {"walls.count": 0}
    return Tracks(np.loadtxt(folder / f"{name}.txt") * [FRAME, 1, 1, 1], walls)


def constant_velocity(windows: Windows) -> Forecasts:
    now, before = windows.past[:, -1:], windows.past[:, -2:-1]
    paths = now + (now - before) * np.arange(1, HORIZON + 1)[:, None]
    return ((paths[windows.times == at], paths[windows.times == at, None]) for at in np.unique(windows.times))


def predicted(predictor: TrackPredictor, tracks: Tracks, windows: Windows) -> Forecasts:
    """Everyone present is forecast: whether a window will be complete is not known at its time."""
    for forecast in predictor.predict_each(tracks, np.unique(windows.times), SAMPLES, predictor.seed):
        scored = np.searchsorted(forecast.ids, windows.ids[windows.times == forecast.time])
        yield forecast.mean[scored], forecast.samples[scored]


def collides(paths: np.ndarray) -> np.ndarray:
    """[N,S,H,2] -> [N]: the share of each person's samples that come too near another's."""
    x, y = np.ascontiguousarray(paths.transpose(3, 2, 0, 1), np.float32)  # [H,N,S]
    near = ((x[:, :, None] - x[:, None]) ** 2 + (y[:, :, None] - y[:, None]) ** 2).min(0) < COLLISION**2
    return (near & ~np.eye(len(paths), dtype=bool)[..., None]).any(1).mean(1)


def scores(tracks: Tracks, windows: Windows, forecasts: Forecasts) -> Iterator[pd.DataFrame]:
    """One row for each window. The best ADE and the best FDE may come from different samples."""
    off_walls = Spec(RULES, DT)["off_walls"]
    for at, (single, samples) in zip(np.unique(windows.times), forecasts, strict=True):
        truth = windows.future[windows.times == at]
        error, errors = np.linalg.norm(single - truth, axis=-1), np.linalg.norm(samples - truth[:, None], axis=-1)
        clear = off_walls.satisfied(tracks.shapes | {"self.x": samples[..., 0], "self.y": samples[..., 1]})
        yield pd.DataFrame(
            {
                "ade": error.mean(-1),
                "fde": error[:, -1],
                "best_ade": errors.mean(-1).min(-1),
                "best_fde": errors[..., -1].min(-1),
                "collisions": collides(samples),
                "single_collisions": collides(single[:, None]),
                "true_collisions": collides(truth[:, None]),
                "at_walls": 1 - clear.mean(-1),
            }
        )


def run(recordings: dict[str, Tracks], held_out: list[str], model: str, updates: int, seed: int, **settings) -> dict:
    predictor, parts = None, []
    if model != "constant velocity":
        predictor = TrackPredictor(
            MODELS[model], dt=DT, seed=seed, history=HISTORY, horizon=HORIZON, patience=0, **settings
        )
        predictor.fit([tracks for name, tracks in recordings.items() if name not in held_out], updates)
    for tracks in (recordings[name] for name in held_out):
        windows = tracks.windows(HISTORY, HORIZON, DT)
        forecasts = predicted(predictor, tracks, windows) if predictor else constant_velocity(windows)
        parts += scores(tracks, windows, forecasts)
    table, strengths = pd.concat(parts), predictor.strengths if predictor else {}
    return {"windows": len(table), **table.mean(), **{f"beta_{name}": beta for name, beta in strengths.items()}}


def markdown(results: pd.DataFrame) -> str:
    """Means over the seeds. In the last rows each scene counts once."""
    table = results.groupby(["scene", "model"], sort=False).mean()
    table = pd.concat([table, pd.concat({"mean": table.groupby("model", sort=False).mean()})])
    lines = [
        "| Scene | Model | One forecast | Best of 20 | Collisions | Of the one forecast | True |",
        "|---|---|---|---|---|---|---|",
    ]
    for (scene, model), row in table.iterrows():
        best = "" if model == "constant velocity" else f"{row.best_ade:.3f} / {row.best_fde:.3f}"
        shares = f"{row.collisions:.1%} | {row.single_collisions:.1%} | {row.true_collisions:.1%}"
        lines.append(f"| {scene} | {model} | {row.ade:.3f} / {row.fde:.3f} | {best} | {shares} |")
    return "\n".join(lines)


def main(options: Options) -> None:
    torch.set_num_threads(1)
    recordings = {name: read_recording(options.folder, name) for name in RECORDINGS}
    scenes = {"validation": VALIDATION} if options.validate else SCENES
    rows = pd.read_csv(options.out).to_dict("records") if options.out and options.out.exists() else []
    wanted = []
    for seed, scene, model in ((seed, scene, model) for seed in options.seeds for scene in scenes for model in MODELS):
        key = {"scene": scene, "model": model, "seed": seed, "updates": options.updates}
        row = next((row for row in rows if key.items() <= row.items()), None)
        if row is None:
            start = time.process_time()
            rows.append(row := key | run(recordings, scenes[scene], model, options.updates, seed))
            print(f"{scene}, {model}, seed {seed}: {time.process_time() - start:.0f} CPU-seconds", file=sys.stderr)
            if options.out:
                with replacing(options.out) as draft:
                    pd.DataFrame(rows).to_csv(draft, index=False, float_format="%.5f")
        wanted.append(row)
    print(markdown(pd.DataFrame(wanted)))


if __name__ == "__main__":
    try:
        main(tyro.cli(Options, description=__doc__))
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
