"""`stlgym eval`."""

import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from stlgym.cli.task import Changes, use_one_thread

LISTED = 5  # of the worst episodes


@dataclass
class Command(Changes):
    """Score a run's agent on unseen layouts, and store the result in its folder."""

    folder: Annotated[tyro.conf.Positional[Path], tyro.conf.arg(metavar="RUN")]
    """A folder from `stlgym train` or `stlgym demo`."""
    episodes: int = 100
    """How many to play."""
    seed: int = 0
    """Each gives another set of layouts."""
    device: str = "auto"
    """auto takes a GPU where there is one; or cpu, or cuda."""
    json: tyro.conf.FlagCreatePairsOff[bool] = False
    """Print the result as JSON."""

    def run(self) -> int:
        from rich.console import Console
        from rich.progress import Progress

        from stlgym.experiments.results import evaluate_run
        from stlgym.experiments.runs import Run

        run, options, console = Run(self.folder), self.keywords(), Console(stderr=True)
        if not run.finished:
            print(f"{run.folder} has not finished training: scoring its last checkpoint", file=sys.stderr)
        use_one_thread()
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("playing", total=self.episodes)
            result = evaluate_run(
                run, self.episodes, self.seed, self.stl, options, self.device, lambda n: bar.update(task, completed=n)
            )
        if self.json:
            print(json.dumps({"evaluation": result.number, **result.summary}, indent=2))
            return 0
        given = {"--stl": [self.stl] if self.stl else [], "--set": self.set, "--param": self.param}
        changes = [word for option, texts in given.items() for text in texts for word in (option, text)]
        _print_scores(result.summary, changes)
        worst = result.summary["worst"][:LISTED]
        _print_worst(worst)
        print(f"\nStored in {result.folder}")
        if worst:
            replay = f"--evaluation {result.number} --seed {worst[0]['seed']}"
            print(f"To replay the worst: stlgym render {shlex.quote(str(run.folder))} {replay}")
        return 0


def _print_scores(summary: dict[str, Any], changes: list[str]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from stlgym.experiments.evaluation import percent

    def cells(share: float, interval: list[float]) -> tuple[str, str]:
        return f"{percent(share)}%", "{}% to {}%".format(*map(percent, interval))

    training = summary["training"]
    who = f"{summary['agent']} after {training['step']:,} steps"
    print(f"{who}, on {summary['episodes']:,} episodes of {shlex.join([summary['env'], *changes])}\n")
    columns = Column("", overflow="fold"), Column("satisfied", justify="right"), Column("95% interval", justify="right")
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, scores in summary["requirements"].items():
        table.add_row(name, *cells(scores["satisfaction"], scores["interval"]))
    table.add_row("whole spec", *cells(summary["success_rate"], summary["interval"]), style="bold")
    for scores in summary["tasks"]:
        table.add_row(f"  in task {scores['task']}", *cells(scores["success_rate"], scores["interval"]))
    Console(markup=False, highlight=False, emoji=False).print(table)
    mean, worst = float(summary["mean_robustness"]), float(summary["worst_robustness"])
    print(f"\nRobustness: {mean:.3g} on average, {worst:.3g} in the worst 5%")
    print(f"Cost: {summary['mean_cost']:.3g} an episode")
    if training["step"]:
        broken = f"{training['violations']:,} of {training['episodes']:,} episodes broke the spec"
        print(f"During training: {broken}, at a cost of {training['cost']:,.0f}")


def _print_worst(episodes: list[dict[str, Any]]) -> None:
    from stlgym.experiments.results import reasons

    print("\nWorst episodes:" * bool(episodes))
    for episode in episodes:
        verdict = "satisfied" if episode["satisfied"] else "VIOLATED"
        print(f"  seed {episode['seed']}: {verdict}, robustness {float(episode['robustness']):.3g}")
        print(*(f"    {line}" for line in reasons(episode)), sep="\n")
