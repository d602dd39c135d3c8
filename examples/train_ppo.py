"""Train Stable-Baselines3's PPO on a requirement, with no adapter and no reward code.

python examples/train_ppo.py
python examples/train_ppo.py --env stlgym/Delivery-v0 --short-sighted --steps 2000000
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
    steps: int = 1_000_000
    """Environment steps to train for."""
    short_sighted: bool = False
    """Look only about 2 s ahead. That finds a long sequence of stops much sooner, but takes less care on the way."""
    episodes: int = 200
    """Unseen layouts to evaluate on."""
    seed: int = 0


def main(options: Options) -> None:
    torch.set_num_threads(1)  # the networks are too small to gain from more
    if options.short_sighted:
        envs = VecNormalize(stlgym.make_sb3_vec(options.env, n_envs=128), norm_obs=False, gamma=0.95)
        settings = {"n_steps": 32, "n_epochs": 4, "gamma": 0.95, "gae_lambda": 0.9}
        network = {"net_arch": [128, 128], "activation_fn": torch.nn.ReLU}
    else:
        envs, settings, network = stlgym.make_sb3_vec(options.env, n_envs=64), {"n_steps": 128, "n_epochs": 5}, {}
    model = PPO(
        "MlpPolicy",
        envs,
        batch_size=1024,
        learning_rate=1e-3,
        policy_kwargs={"log_std_init": -1.0, **network},
        seed=options.seed,
        device="cpu",
        verbose=1,
        **settings,
    )
    model.learn(options.steps, log_interval=25)
    print("On unseen layouts:", stlgym.evaluate(model, options.env, options.episodes, options.seed))


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
