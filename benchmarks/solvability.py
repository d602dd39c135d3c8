"""Each task can be solved and is not trivial: the oracle and three baselines, on layouts that played no part in tuning.

python benchmarks/solvability.py [--episodes 200] [--workers N]
"""

import argparse
from concurrent.futures import ProcessPoolExecutor

import gymnasium as gym

import stlgym
from stlgym.agents.catalogue import make_agent

TASKS = ("ReachAvoid", "Crossing", "Delivery", "Patrol", "Escort", "IceRun")
AGENTS = ("oracle", "straight", "random", "still")
STOPS = "".join(f"at_{stop} := inside(ego, {stop})\n" for stop in ("a", "b", "c", "key"))
SAFETY = "require safe: always (inside(ego, arena) and not inside(ego, hazards))\n"
NEW_GOALS = (
    "eventually (at_c and eventually always[0,1] at_a)",
    "eventually (at_b and eventually (at_c and eventually at_a))",
    "eventually[0,25] at_a and eventually[0,12] at_b",
    "eventually (at_key and eventually (at_a or at_b))",
    "eventually (at_a and eventually at_b) or eventually always[0,3] at_c",
    "(not at_a until at_b) and eventually at_a",
    "(not at_c until at_a) and (not at_a until at_key) and eventually at_c",
    "always[15,18] at_b",
)


def measure(task: str, agent: str, episodes: int, options: dict) -> str:
    env_id = f"stlgym/{task}-v0"
    result = stlgym.evaluate(make_agent(agent, gym.make(env_id, **options)), env_id, episodes, **options)
    return f"{result.success_rate:.1%} ({result.returns.mean():.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=200)
    parser.add_argument("--workers", type=int, default=None)
    arguments = parser.parse_args()
    episodes = arguments.episodes
    with ProcessPoolExecutor(arguments.workers) as pool:
        suite = {task: [pool.submit(measure, task, agent, episodes, {}) for agent in AGENTS] for task in TASKS}
        specs = {goal: {"stl": f"{STOPS}{SAFETY}require goal: {goal}"} for goal in NEW_GOALS}
        new = {goal: pool.submit(measure, "Delivery", "oracle", episodes // 4, spec) for goal, spec in specs.items()}
        print(f"| Task | {' | '.join(AGENTS)} |\n|---|{'---|' * len(AGENTS)}")
        for task, cells in suite.items():
            print(f"| {task} | {' | '.join(cell.result() for cell in cells)} |", flush=True)
        print("\n| Goal on Delivery's map | oracle |\n|---|---|")
        for goal, cell in new.items():
            print(f"| `{goal}` | {cell.result()} |", flush=True)


if __name__ == "__main__":
    main()
