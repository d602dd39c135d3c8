"""Train Stable-Baselines3's PPO on a requirement, with no adapter and no reward code.

python examples/train_ppo.py --steps 1000000
"""

from dataclasses import dataclass

import numpy as np
import tyro
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy

import stlgym

UNSEEN_SEED = 10**9  # training uses the seeds from `seed` to `seed + 63`


@dataclass
class Options:
    env: str = "stlgym/ReachAvoid-v0"
    steps: int = 1_000_000
    """Environment steps to train for."""
    episodes: int = 100
    """Unseen layouts to evaluate on."""
    seed: int = 0


def success_rate(model: PPO, options: Options) -> float:
    successes = []

    def note_ending(step: dict, _: dict) -> None:
        if step["done"]:
            successes.append(step["info"]["is_success"])

    envs = stlgym.make_sb3_vec(options.env, n_envs=options.episodes, seed=UNSEEN_SEED)
    evaluate_policy(model, envs, n_eval_episodes=options.episodes, callback=note_ending)
    return float(np.mean(successes))


def main(options: Options) -> None:
    envs = stlgym.make_sb3_vec(options.env, n_envs=64)
    model = PPO(
        "MlpPolicy",
        envs,
        n_steps=128,
        batch_size=1024,
        n_epochs=5,
        learning_rate=1e-3,
        policy_kwargs={"log_std_init": -1.0},
        seed=options.seed,
        device="cpu",
        verbose=1,
    )
    model.learn(options.steps, log_interval=10)
    print(f"The whole spec held in {success_rate(model, options):.0%} of {options.episodes} unseen layouts.")


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
