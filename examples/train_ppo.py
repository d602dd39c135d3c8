"""Train Stable-Baselines3's PPO on a requirement, with no adapter and no reward code.

python examples/train_ppo.py --env stlgym/ReachAvoid-v0 --steps 2000000
"""

from dataclasses import dataclass

import torch
import tyro
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import VecNormalize

import stlgym


@dataclass
class Options:
    env: str = "stlgym/ReachAvoid-v0"
    steps: int = 2_000_000
    """Environment steps to train for."""
    episodes: int = 200
    """Unseen layouts to evaluate on."""
    gamma: float = 0.99
    """The discount. A long sequence of stops, as in Delivery, is learned faster with 0.95."""
    seed: int = 0


def main(options: Options) -> None:
    torch.set_num_threads(1)  # the networks are too small to gain from more
    envs = VecNormalize(stlgym.make_sb3_vec(options.env, n_envs=128), norm_obs=False, gamma=options.gamma)
    model = PPO(
        "MlpPolicy",
        envs,
        n_steps=32,
        batch_size=1024,
        n_epochs=4,
        learning_rate=1e-3,
        gamma=options.gamma,
        gae_lambda=0.9,
        policy_kwargs={"net_arch": [128, 128], "activation_fn": torch.nn.ReLU, "log_std_init": -1.0},
        seed=options.seed,
        device="cpu",
        verbose=1,
    )
    model.learn(options.steps, log_interval=50)
    print("On unseen layouts:", stlgym.evaluate(model, options.env, options.episodes))


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
