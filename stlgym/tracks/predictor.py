"""`TrackPredictor`: fit it on recorded tracks and rules, and ask what each track does next."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from stlgym.agents.checkpoint import read_checkpoint, write_checkpoint
from stlgym.errors import InputError, suggest
from stlgym.nn.device import pick_device
from stlgym.nn.gate import blend
from stlgym.stl.spec import Spec
from stlgym.tracks.config import TrackConfig, number
from stlgym.tracks.network import Crowd, Experts, Views
from stlgym.tracks.recording import STRIDE, Tracks, checked_dt, usual_step
from stlgym.tracks.rules import Rules, RuleSource, as_spec, check_source
from stlgym.tracks.sampling import DECK, Sampler, draw
from stlgym.tracks.scenes import scenes_at
from stlgym.tracks.training import Examples, train

KIND = "track-predictor"
MAX_SAMPLES = 2000
POINTS_AT_ONCE = 2_000_000  # of paths, when many times are forecast


@dataclass(frozen=True, eq=False)
class Forecast:
    """The future of the N tracks that are present at one time, in the order of their ids."""

    time: float
    times: np.ndarray  # [H]
    ids: np.ndarray  # [N]
    position: np.ndarray  # [N,2] now; carried on in a straight line if the track is missing
    belief: np.ndarray  # [N,M]: the probability of each mode
    modes: np.ndarray  # [N,M,H,2]: each mode's path
    mean: np.ndarray  # [N,H,2]
    samples: np.ndarray  # [N,S,H,2]; sample s of all the tracks is one future of the whole scene

    def to_frame(self) -> pd.DataFrame:
        """The mean forecast, as rows of time, id, x and y."""
        x, y = self.mean.reshape(-1, 2).T
        times, ids = np.tile(self.times, len(self.ids)), self.ids.repeat(len(self.times))
        return pd.DataFrame({"time": times, "id": ids, "x": x, "y": y})


class TrackPredictor:
    """A mixture of experts whose gate leans toward the paths that respect `rules`.

    `rules` is STL text, a Path or a Spec, over `self`, `self.speed`, the group `others` and any shapes. With None
    the gate is a plain softmax. `dt` is measured from the tracks unless it is given. `settings` are TrackConfig's.
    """

    def __init__(
        self,
        rules: RuleSource = None,
        *,
        dt: float | None = None,
        seed: int = 0,
        device: str | torch.device = "auto",
        **settings: Any,
    ) -> None:
        known = [setting.name for setting in fields(TrackConfig)]
        for name in settings.keys() - known:
            raise InputError(f"there is no setting {name!r}{suggest(name, known) or '; they are ' + ', '.join(known)}")
        check_source(rules)
        self.config, self.seed, self.device = TrackConfig(**settings), number("seed", seed, 0), pick_device(device)
        self.dt = self._given_dt = None if dt is None else checked_dt(dt)
        self.losses: dict[str, np.ndarray] = {}  # of each update of the last fit
        self._source = rules
        self._experts: Experts | None = None
        self._rules: Rules | None = None
        self._learned: Rules | None = None  # the rules of the fit, whose strengths outlast any change of rules

    def fit(self, tracks: Any, updates: int = 2000) -> Self:
        """Learn anew from one recording or a list of them. Each is a Tracks, or anything that Tracks takes."""
        updates, recordings = number("updates", updates, 1), _recordings(tracks)
        dt = self._given_dt or usual_step(recordings)
        spec = as_spec(self._source, dt)
        examples = Examples(recordings, dt, self.config, self.device)
        rng = np.random.default_rng(self.seed)
        experts = self._new_experts(int(rng.integers(2**63)))
        experts.pace.fill_(examples.pace)
        rules = self._new_rules(spec, experts)
        with torch.enable_grad():
            self.losses = train(experts, rules, examples, self.config, updates, rng)
        self.dt, self._experts, self._rules, self._learned = dt, experts, rules, rules
        return self

    @property
    def rules(self) -> Spec | None:
        self._fitted()
        return None if self._rules is None else self._rules.spec

    def set_rules(self, rules: RuleSource) -> None:
        """Take up other rules with no refitting. A requirement keeps the strength learned under its name."""
        check_source(rules)
        if self._experts is not None and self.dt is not None:
            new = self._new_rules(as_spec(rules, self.dt), self._experts)
            if new is not None and self._learned is not None:
                new.inherit(self._learned)
            self._rules = new
        self._source = rules

    @property
    def strengths(self) -> dict[str, float]:
        """Each requirement's beta: the log odds that a path loses for each unit of robustness that it lacks."""
        self._fitted()
        if self._rules is None:
            return {}
        return dict(zip(self._rules.spec.names, (self._rules.gate.beta / self._rules.length).tolist(), strict=True))

    def predict(self, tracks: Any, at: float | None = None, samples: int = 20, seed: int = 0) -> Forecast:
        """The forecast at time `at`, by default the recording's last. No later row has any effect on it."""
        recording = _recording(tracks)
        at = recording.grid(self._fitted()[1]).times[-1] if at is None else at
        return next(self.predict_each(recording, [at], samples, seed))

    def predict_each(self, tracks: Any, times: Iterable[float], samples: int = 20, seed: int = 0) -> Iterator[Forecast]:
        """What `predict` gives at each of `times`, many times faster."""
        samples, seed = number("samples", samples, 1, MAX_SAMPLES), number("seed", seed, 0)
        if not isinstance(times, Iterable):
            raise InputError(f"times must be a list of times, not {times!r}; for one time, call predict")
        recording, times = _recording(tracks), list(times)
        grid, config = recording.grid(self._fitted()[1]), self.config
        steps = np.array([grid.step_at(time, config.patience) for time in times], np.int64)
        largest = np.unique(grid.keys % STRIDE, return_counts=True)[1].max()
        size = max(1, POINTS_AT_ONCE // (largest * config.horizon * (config.modes + samples + DECK)))
        parts = [slice(start, start + size) for start in range(0, len(steps), size)]
        return (one for part in parts for one in self._forecasts(recording, times[part], steps[part], samples, seed))

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the settings, the rules and the weights to one safetensors file."""
        experts, dt = self._fitted()
        if Path(path).is_file() and not overwrite:
            raise InputError(f"{os.fspath(path)} exists: choose another name, or pass overwrite=True")
        spec = None if self._rules is None else self._rules.spec.__reduce__()[1]  # Spec's arguments, all plain data
        description = {"agent": KIND, "dt": dt, "seed": self.seed, "settings": asdict(self.config), "rules": spec}
        write_checkpoint(path, self._weights(experts).state_dict(), description)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: str | torch.device = "auto") -> Self:
        device = pick_device(device)
        tensors, saved = read_checkpoint(path)
        if saved.get("agent") != KIND:
            raise InputError(f"{os.fspath(path)} holds no TrackPredictor, but {saved.get('agent')!r}")
        try:
            spec = saved["rules"] and Spec(*saved["rules"])
            predictor = cls(spec, dt=checked_dt(saved["dt"]), seed=saved["seed"], device=device, **saved["settings"])
            experts = predictor._experts = predictor._new_experts(0)
            experts.pace.copy_(tensors["experts.pace"])
            predictor.set_rules(spec)
            predictor._weights(experts).load_state_dict(tensors)
            predictor._learned = predictor._rules
        except (KeyError, TypeError, RuntimeError, InputError) as error:
            raise InputError(f"{os.fspath(path)} is damaged ({error})") from None
        return predictor

    @torch.no_grad()
    def _forecasts(
        self, recording: Tracks, times: list[float], steps: np.ndarray, samples: int, seed: int
    ) -> list[Forecast]:
        (experts, dt), distinct = self._fitted(), np.unique(steps)
        scenes = scenes_at(recording.grid(dt), distinct, self.config)
        tracks, own = np.divmod(scenes.keys, STRIDE)
        crowd = Crowd(*(torch.as_tensor(part, device=self.device) for part in scenes[1:]))
        proposals = experts(Views.of(crowd, torch.arange(len(own), device=self.device)))
        sizes = np.searchsorted(own, distinct, "right") - np.searchsorted(own, distinct)
        generators = [np.random.default_rng([seed, step]) for step in distinct.tolist()]
        draws = draw(generators, sizes.tolist(), math.ceil(samples / DECK), self.device)
        sampler = Sampler(crowd, proposals, draws, experts.ramp)
        if self._rules is not None and len(own):
            sampler.sweep(self._rules, recording.shapes, np.arange(len(own)) - np.searchsorted(own, own))
        mean = blend(sampler.belief, proposals.paths.flatten(2)).unflatten(1, (2, -1))
        paths = [_placed(part, scenes.origin) for part in (proposals.paths, mean, sampler.paths[:, :samples])]
        columns = [recording.ids[tracks], scenes.origin, sampler.belief.numpy(force=True), *paths]
        ahead = dt * np.arange(1, self.config.horizon + 1)
        rows = map(slice, np.searchsorted(own, steps), np.searchsorted(own, steps, "right"))
        return [
            Forecast(float(time), time + ahead, *(column[part] for column in columns))
            for time, part in zip(times, rows, strict=True)
        ]

    def _fitted(self) -> tuple[Experts, float]:
        if self._experts is None or self.dt is None:
            raise InputError("this predictor has learned nothing yet: call fit(tracks), or TrackPredictor.load(path)")
        return self._experts, self.dt

    def _new_experts(self, seed: int) -> Experts:
        with torch.random.fork_rng(devices=[]):  # torch's layers draw from the global generator, which is put back
            torch.default_generator.manual_seed(seed)
            return Experts(self.config).to(self.device)

    def _new_rules(self, spec: Spec | None, experts: Experts) -> Rules | None:
        """Their unit of length is a quarter of the way that a typical track goes within the horizon."""
        return None if spec is None else Rules(spec, experts.pace.item() * self.config.horizon / 4).to(self.device)

    def _weights(self, experts: Experts) -> nn.Module:
        return nn.ModuleDict({"experts": experts} | ({} if self._rules is None else {"rules": self._rules}))


def _placed(paths: Tensor, origin: np.ndarray) -> np.ndarray:
    """[R,...,2,H] from `origin` [R,2] -> places [R,...,H,2]"""
    return paths.mT.numpy(force=True) + np.expand_dims(origin, tuple(range(1, paths.ndim - 1)))


def _recording(tracks: Any) -> Tracks:
    return tracks if isinstance(tracks, Tracks) else Tracks(tracks)


def _recordings(tracks: Any) -> list[Tracks]:
    """A list of tables is several recordings, and a list of rows is one."""
    first = tracks[0] if isinstance(tracks, list | tuple) and tracks else None
    cells = list(first.values()) if isinstance(first, Mapping) else first
    nested = isinstance(cells, list | tuple) and any(np.ndim(cell) for cell in cells)
    several = nested or isinstance(first, Tracks | str | os.PathLike) or getattr(first, "ndim", 0) == 2
    return [_recording(one) for one in (tracks if several else [tracks])]
