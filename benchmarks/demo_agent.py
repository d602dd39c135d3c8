"""Scores the agent that `stlgym demo` trained, beside steering straight, on unseen layouts of Crossing.

python benchmarks/demo_agent.py RUN_FOLDER [--episodes 100]
"""

import argparse
from pathlib import Path

import gymnasium as gym
import torch

import stlgym
from stlgym.agents.catalogue import make_agent
from stlgym.experiments.demo import ENV_ID
from stlgym.experiments.runs import AGENT

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--episodes", type=int, default=100)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    env = gym.make(ENV_ID)
    agents = {
        "trained": stlgym.WorldModelAgent.load(arguments.run / AGENT, env),
        "straight": make_agent("straight", env),
    }
    for name, agent in agents.items():
        print(f"{name}: {stlgym.evaluate(agent, ENV_ID, arguments.episodes)}", flush=True)
