"""Compare the world-model agent with PPO-Lagrangian on a scenario of your own, and get the figures for a paper.

python examples/compare_agents.py

Copy ward.toml and ward.stl, and pass yours with --scenario. If it is stopped, the same command goes on.
`stlgym sweep` does the same from a file, on several cores or a cluster.
"""

from pathlib import Path

import torch
import tyro

import stlgym
from stlgym.experiments.episodes import episode_frames
from stlgym.experiments.replay import replay
from stlgym.experiments.results import evaluate_run, reasons
from stlgym.experiments.runs import RunConfig
from stlgym.experiments.training import describe, train
from stlgym.render.video import write_video

WARD = Path(__file__).with_name("ward.toml")


def main(
    scenario: Path = WARD,
    out: Path = Path("runs/compare_agents"),
    seeds: int = 3,
    model_steps: int = 3000,
    ppo_steps: int = 500_000,
    episodes: int = 100,
) -> None:
    torch.set_num_threads(1)  # the networks are too small to gain from more
    for agent, steps in {"world-model": model_steps, "ppo-lagrangian": ppo_steps}.items():
        for seed in range(seeds):
            # Described from the files as they are now, so a run on an earlier version of them is refused.
            wanted = describe(RunConfig(agent, str(scenario), steps=steps, seed=seed))
            run = train(wanted, out / f"{agent}-{seed}", resume=True)
            result = evaluate_run(run, episodes)  # every run meets the same unseen layouts
            print(f"{agent}, seed {seed}: {result.episodes()['success'].sum()} of {episodes} episodes satisfy the spec")

        worst = result.summary["worst"][0]
        print("The last seed's worst episode:", *reasons(worst), sep="\n  ")
        with result.recipe.make("rgb_array") as env:
            moments = replay(result, worst["seed"], env, run.load_agent(env))
            write_video(out / f"{agent}-worst.gif", episode_frames(env, moments), fps=10)

    page = stlgym.write_report(out, force=True)
    print(f"The report is {page}, and the figures are curves.pdf and costs.pdf beside it.")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
