"""Train Stable-Baselines3's PPO on a requirement, with no adapter and no reward code.

python examples/train_ppo.py --env stlgym/Crossing-v0

`stlgym train ppo Crossing` runs a tuned PPO, with checkpoints and a run folder.
"""

import torch
import tyro
from stable_baselines3 import PPO

import stlgym


def main(env: str = "stlgym/ReachAvoid-v0", steps: int = 1_000_000, episodes: int = 200, seed: int = 0) -> None:
    torch.set_num_threads(1)  # the networks are too small to gain from more
    envs = stlgym.make_sb3_vec(env, n_envs=64)
    settings = {"n_steps": 128, "n_epochs": 5, "batch_size": 1024, "learning_rate": 1e-3}
    model = PPO("MlpPolicy", envs, policy_kwargs={"log_std_init": -1.0}, seed=seed, device="cpu", verbose=1, **settings)
    model.learn(steps, log_interval=25)
    print("On unseen layouts:", stlgym.evaluate(model, env, episodes, seed))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
