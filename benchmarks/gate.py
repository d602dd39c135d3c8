"""Does the STL gate predict movers better?  python benchmarks/gate.py

Each model's scores are appended to one CSV file for each seed, so a run that was stopped goes on where it left off.
The tables and plots of docs/gate_results.md are then rebuilt from those files.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
import tyro
from gate_models import CAPPED, MODELS, ORACLE, RANGE, RECURRENT, SOFTMAX, UNCAPPED
from gate_report import report
from gate_tracks import measure, record

from stlgym.files import replacing
from stlgym.nn.gate import inverse_softplus

BETAS, DROPOUTS = (0, 1, 3, 10, 30, 100), (0.0, 0.4, 0.6)
LAMBDAS = {CAPPED: (0.0, 3.0, 10.0), RECURRENT: (0.0, 1.0)}  # besides each model's own
FORMAT = 1


class Job(NamedTuple):
    """One model to train."""

    model: str
    trained_on: str = "follow"
    rule_weight: float | None = None

    @property
    def name(self) -> str:
        return "/".join(str(part) for part in self if part is not None)


class Trial(NamedTuple):
    """One test of a trained model: a case, or a point of a sweep."""

    case: str
    sweep: str = "none"
    value: float = 0.0


@dataclass
class Experiment:
    seeds: int = 8
    """Paired seeds. Each has its own training and test layouts, which every model shares."""
    sweep_seeds: int = 3
    """The seeds of the sweeps (two at most for lambda), and of training with a fifth of the movers reckless."""
    updates: int = 200
    """Gradient steps of each model."""
    results: Path = Path(__file__).parent / "results" / "gate"
    """What this folder already holds is not run again. Name an empty one for a fresh run."""
    page: Path | None = None
    """A Markdown page whose tables are rewritten, with the plots in images/ beside it. Without one they are printed."""
    validation: bool = False
    """Score on validation layouts, to try out settings. Give it a folder of its own."""
    device: str = "cpu"

    def run(self) -> None:
        torch.set_num_threads(1)
        if self.validation and self.results == Experiment.results:
            raise SystemExit("validation scores must not mix with the test's: give --results another folder")
        self.results.mkdir(parents=True, exist_ok=True)
        for seed, job in self.jobs():
            path = self.results / f"seed{seed}.csv"
            old = pd.read_csv(path) if path.exists() else pd.DataFrame(columns=["format", "updates", "job"])
            if ((old["format"] != FORMAT) | (old["updates"] != self.updates)).any():
                raise SystemExit(f"{path} was made with other settings: give --results an empty folder")
            if job.name not in set(old["job"]):
                begun, rows = time.process_time(), list(self.score(seed, job))
                with replacing(path) as draft:
                    pd.DataFrame(old.to_dict("records") + rows).to_csv(draft, index=False, float_format="%.5g")
                print(f"seed {seed}, {job.name}: {time.process_time() - begun:.0f} s", flush=True)
        report(self.results, self.page)

    def jobs(self) -> Iterator[tuple[int, Job]]:
        """Seed by seed, so that a partial run is still paired, and the main comparison first."""
        for seed in range(self.seeds):
            yield from ((seed, Job(model)) for model in MODELS)
        for case, seeds in (("reckless", self.seeds), ("fifth", self.sweep_seeds)):
            yield from ((seed, Job(model, case)) for seed in range(seeds) for model in (SOFTMAX, CAPPED))
        for seed in range(min(2, self.sweep_seeds)):
            yield from ((seed, Job(model, "follow", weight)) for model in LAMBDAS for weight in LAMBDAS[model])

    def trials(self, seed: int, job: Job) -> Iterator[Trial]:
        if job.rule_weight is not None:
            yield Trial("follow", "lambda", job.rule_weight)
            return
        yield Trial(job.trained_on)
        if job.trained_on != "follow":
            return
        yield from (Trial("zone"), Trial("berth"))
        if job.model == RANGE:
            yield from (Trial("zone", "rewired"), Trial("berth", "rewired"))
        if job.model in (SOFTMAX, RANGE, CAPPED, ORACLE):
            yield Trial("fifth")
        if seed < self.sweep_seeds and job.model in ("IMM", SOFTMAX, RANGE, CAPPED):
            yield from (Trial("follow", "dropout", dropout) for dropout in DROPOUTS)
        if seed < self.sweep_seeds and job.model in (CAPPED, UNCAPPED):
            yield from (Trial("follow", "beta", beta) for beta in BETAS)  # last, as they overwrite the learned beta

    def score(self, seed: int, job: Job) -> Iterator[dict[str, Any]]:
        make: Callable[..., Any] = MODELS[job.model]
        torch.manual_seed(seed)
        model = (make if job.rule_weight is None else partial(make, rule_weight=job.rule_weight))()
        gate = None if model.network is None else model.network.to(self.device).gate
        model.fit(record(job.trained_on, "train", seed), seed, self.updates)
        for trial in self.trials(seed, job):
            data = record(
                trial.case,
                "validation" if self.validation else "test",
                seed,
                *([trial.value] if trial.sweep == "dropout" else []),
            )
            if trial.sweep == "beta":
                gate.raw_beta.data.fill_(inverse_softplus(trial.value))
            forecast = model.forecast(data.rewired() if trial.sweep == "rewired" else data)
            row = {"format": FORMAT, "updates": self.updates, "job": job.name, "model": job.model}
            row |= {"trained_on": job.trained_on, **trial._asdict(), **measure(forecast, data)}
            if gate is not None and gate.specs:
                row |= {"beta": gate.beta.item(), "cap": math.nan if gate.cap is None else gate.cap.item()}
            yield row


if __name__ == "__main__":
    tyro.cli(Experiment).run()
