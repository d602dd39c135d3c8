"""Frames a second of `rgb_array` on each environment, beside Gymnasium's Pendulum. Prints a Markdown table."""

import time

import gymnasium as gym
import numpy as np

from stlgym.envs.registration import catalogue

REPEATS = 5


def frame_times(env: gym.Env, seed: int) -> np.ndarray:
    """The CPU seconds of each frame of one episode of random actions, the first one after the reset included."""
    env.reset(seed=seed)
    env.action_space.seed(seed)
    times, over = [], False
    while True:
        start = time.process_time()
        env.render()
        times.append(time.process_time() - start)
        if over:
            return np.array(times)
        over = any(env.step(env.action_space.sample())[2:4])


def main() -> None:
    print("| Environment | Frames/s | In the last fifth | Pendulum's frames/s | Ratio | In the last fifth |")
    print("|---|---:|---:|---:|---:|---:|")
    pendulum = gym.make("Pendulum-v1", render_mode="rgb_array")
    for env_id in catalogue():
        env = gym.make(env_id, render_mode="rgb_array")
        frame_times(env, REPEATS)  # loads the kernels and fonts
        runs = [(frame_times(env, seed), frame_times(pendulum, seed)) for seed in range(REPEATS)]
        whole, late, peer = np.median(
            [(1 / ours.mean(), 1 / ours[-len(ours) // 5 :].mean(), 1 / theirs.mean()) for ours, theirs in runs], axis=0
        )
        print(f"| {env_id} | {whole:.0f} | {late:.0f} | {peer:.0f} | {whole / peer:.2f} | {late / peer:.2f} |")


if __name__ == "__main__":
    main()
