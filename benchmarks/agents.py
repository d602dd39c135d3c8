"""The world-model agent beside the baselines, and under specs that it never trained on.

python benchmarks/agents.py             # does the runs that runs/agents lacks, and stores results/agents
python benchmarks/agents.py --tables    # builds the tables and the curves from results/agents alone
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import stlgym
from stlgym.experiments.report.collecting import collect
from stlgym.experiments.report.curves import draw_curves, save_figure
from stlgym.experiments.report.tables import WHOLE_SPEC, learning_curves, satisfaction, write_csv
from stlgym.experiments.results import evaluate_run, results_of
from stlgym.experiments.runs import Run

HERE = Path(__file__).parent
RESULTS, CURVES = HERE / "results" / "agents", HERE.parent / "docs" / "images" / "curves.png"
OURS, CONSTRAINED = "world-model", "ppo-lagrangian"
EARLY = 10_000  # steps
NEW_EPISODES, NEW_LAYOUTS = 30, 2


def store(folder: Path) -> None:
    found = collect(folder)
    logs = [found.sources[key].run.progress() for key in found.sources]
    runs = found.runs.assign(early_cost=[np.interp(EARLY, log["step"], log["cost"]) for log in logs])
    evaluations = found.evaluations.drop(columns=["return", "cost"])
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name, table in {"runs": runs, "evaluations": evaluations, "points": found.points}.items():
        write_csv(table.round(3), RESULTS / f"{name}.csv")


def score_new_specs(folder: Path) -> None:
    """Each file in new_specs is named after the env whose trained agent takes it up."""
    rows = []
    for path in sorted((HERE / "new_specs").glob("*.stl")):
        task, text = path.stem.partition("-")[0], path.read_text(encoding="utf-8")
        run = Run(folder / task / "default" / OURS / "seed0")
        stored = [result for result in results_of(run) if result.summary["stl"] == text]
        result = stored[0] if stored else evaluate_run(run, NEW_EPISODES, NEW_LAYOUTS, stl=text, device="cpu")
        rows.append((path.stem, NEW_EPISODES, result.episodes()["success"].sum()))
    write_csv(pd.DataFrame(rows, columns=["spec", "episodes", "successes"]), RESULTS / "new_specs.csv")


def show(title: str, table: pd.DataFrame) -> None:
    rows = [["", *table.columns], ["---"] * (1 + table.shape[1]), *table.fillna("").itertuples()]
    print(f"\n{title}\n", *(f"| {' | '.join(map(str, row))} |" for row in rows), sep="\n")


def by_env(values: pd.Series) -> pd.DataFrame:
    """Values by env and agent, as a row for each env."""
    envs, agents = (values.index.unique(level) for level in (0, 1))
    return values.unstack().reindex(index=envs, columns=agents).rename_axis(None)


def tables() -> None:
    runs, evaluations, points, new = (
        pd.read_csv(RESULTS / f"{name}.csv") for name in ("runs", "evaluations", "points", "new_specs")
    )
    groups, rates = runs.groupby(["env", "agent"], sort=False), satisfaction(evaluations)
    cells = groups["success_rate"].agg(lambda r: f"{100 * r.mean():.1f} ({100 * r.min():.0f} to {100 * r.max():.0f})")
    held, means = by_env(cells), by_env(groups["success_rate"].mean()).mean(skipna=False).dropna()
    held.loc["Mean"] = (100 * means).round(1).astype(str)
    show("Episodes that satisfy the whole spec, %: mean (range over seeds)", held)

    early, total = by_env(groups["early_cost"].mean()), by_env(groups["cost"].mean())
    costs = {OURS: total[OURS], f"{CONSTRAINED}, first {EARLY:,} steps": early[CONSTRAINED]}
    costs = pd.DataFrame(costs | {f"{agent}, in all": total[agent] for agent in (CONSTRAINED, "ppo")})
    show("Cost during training", pd.concat([costs, costs.sum().to_frame("Sum").T]).map("{:,.0f}".format))
    failed = groups["failures"].mean().map("{:,.1f}".format) + " of " + groups["episodes"].mean().map("{:,.0f}".format)
    show("Failed training episodes", by_env(failed))
    show("CPU seconds of training", by_env(groups["cpu_seconds"].mean().map("{:.0f}".format)))

    missed = rates[(rates["requirement"] != WHOLE_SPEC) & (rates["agent"] == OURS) & (rates["failures"] > 0)]
    show(f"Requirements that {OURS} broke", missed.set_index("env")[["requirement", "failures", "episodes"]])
    sums = new.set_index("spec")[["successes", "episodes"]]
    sums.loc["All"] = sums.sum()
    show("New specs", sums.assign(share=(sums["successes"] / sums["episodes"]).map("{:.1%}".format)))
    save_figure(draw_curves(learning_curves(points), rates), CURVES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/agents"))
    parser.add_argument("--workers", type=int)
    parser.add_argument("--tables", action="store_true")
    arguments = parser.parse_args()
    if not arguments.tables:
        if stlgym.run_sweep(HERE / "agents.toml", arguments.out, workers=arguments.workers, tell=print).failed:
            raise SystemExit("some runs failed")
        store(arguments.out)
        score_new_specs(arguments.out)
    tables()


if __name__ == "__main__":
    main()
