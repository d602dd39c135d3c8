"""What each part of the movers' model is worth to the agent, on Crossing with 20 movers.  python benchmarks/ablation.py

It trains, tunes each variant's margin, plays paired rounds and prints the tables. Whatever `results` already holds
is not played again, so a run that was stopped goes on where it left off.
"""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import tyro
from ablation_agents import DEFAULT, ENV, MOVERS, UNGATED, VARIANTS, load, train
from ablation_report import COLUMNS, best_margin, tables
from gate_report import publish

import stlgym
from stlgym.files import replacing

TUNING_SEED, REPORTED_SEED = 100, 0  # of training, and of the first round's layouts
STEPS = 10_000  # of training
MARGINS = (0.05, 0.15, 0.25, 0.4, 0.6)
ARMS = [(variant, 0.0) for variant in VARIANTS] + [(DEFAULT, 0.2), (UNGATED, 0.2)]  # and the share of reckless movers


@dataclass
class Ablation:
    results: Path = Path(__file__).parent / "results" / "ablation.csv"
    """One line for each variant and round, with its failures."""
    checkpoints: Path = Path("runs/ablation")
    """Where the trained agents are kept."""
    episodes: int = 50
    """In a round."""
    tuning_rounds: int = 2
    """For each variant and margin."""
    rounds: int = 12
    """That are reported; 100 at most, as the later seeds are for tuning."""
    page: Path | None = None
    """A page whose tables are rewritten. With none they are printed."""

    def run(self) -> None:
        if self.tuning_rounds < 1 or not 0 <= self.rounds <= TUNING_SEED - REPORTED_SEED:
            raise SystemExit("give at least one tuning round, and from 0 to 100 rounds")
        torch.set_num_threads(1)
        for seed in range(TUNING_SEED, TUNING_SEED + self.tuning_rounds):
            for variant in VARIANTS:
                for margin in MARGINS:
                    self.play(TUNING_SEED, seed, variant, 0.0, margin)
        tuning = self.read().query("trained == @TUNING_SEED")
        for seed in range(REPORTED_SEED, REPORTED_SEED + self.rounds):
            for variant, reckless in ARMS:
                self.play(REPORTED_SEED, seed, variant, reckless, best_margin(tuning[tuning["variant"] == variant]))
        publish(tables(tuning, self.read().query("trained == @REPORTED_SEED")), self.page)

    def read(self) -> pd.DataFrame:
        return (
            pd.read_csv(self.results, keep_default_na=False) if self.results.exists() else pd.DataFrame(columns=COLUMNS)
        )

    def play(self, trained: int, seed: int, variant: str, reckless: float, margin: float) -> None:
        """One variant's round, with the agent of the training seed `trained`, unless it has been played."""
        rows, key = self.read().to_numpy().tolist(), [trained, seed, variant, reckless, margin, self.episodes]
        for row in rows:
            if row[: len(key)] == key:
                return
            if row[5] != self.episodes or (trained == REPORTED_SEED and row[:4] == key[:4]):
                raise SystemExit(f"{self.results} was played with other settings: give a new file with --results")
        folder = self.checkpoints / f"seed{trained}"
        if not (folder / "agent.safetensors").exists():
            train(folder, trained, STEPS)
        agent, begun = load(folder, variant, margin), time.process_time()
        result = stlgym.evaluate(agent, ENV, self.episodes, seed, movers=MOVERS, reckless=reckless)
        names = np.array(result.names)
        failures = [f"{row}:{'+'.join(names[result.costs[row] > 0])}" for row in np.flatnonzero(~result.successes)]
        rows.append([*key, round(time.process_time() - begun, 1), len(failures), " ".join(failures)])
        print(*rows[-1], sep=", ", flush=True)
        with replacing(self.results) as draft:
            pd.DataFrame(rows, columns=COLUMNS).to_csv(draft, index=False)


if __name__ == "__main__":
    tyro.cli(Ablation).run()
