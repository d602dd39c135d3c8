"""Swing Gymnasium's pendulum up under a speed limit, from a spec alone. Then give the agent another spec.

python examples/pendulum.py
"""

from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import torch
import tyro

import stlgym

SWING_UP = """
require upright: eventually[0, 6] always cos > 0.95
require slow:    always abs(w) < 6.5
"""
HANG = "require down: eventually[0, 6] always cos < -0.95"


@dataclass
class Options:
    steps: int = 1000
    """Environment steps to learn from."""
    episodes: int = 10
    """Unseen starts to evaluate on."""
    seed: int = 0


def pendulum(stl: str) -> gym.Env:
    return stlgym.STLWrapper(gym.make("Pendulum-v1"), stl, signals={"cos": 0, "w": 2})


def main(options: Options) -> None:
    torch.set_num_threads(1)  # the networks are too small to gain from more
    agent = stlgym.WorldModelAgent(pendulum(SWING_UP), options.seed).learn(options.steps)
    print("Swinging up:", stlgym.evaluate(agent, partial(pendulum, SWING_UP), options.episodes))
    print("Hanging down, with no retraining:", stlgym.evaluate(agent, partial(pendulum, HANG), options.episodes))


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
