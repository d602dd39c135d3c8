"""Check a lift's CSV log against a file written for RTAMT, and then put the same file on your own Gymnasium env.

python examples/check_and_wrap.py
"""

import csv
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import gymnasium as gym
import numpy as np

import stlgym

RTAMT = """\
specification Lift
input float height
input float speed
input bool door_open
const float limit = 1.2

gentle = always (abs(speed) <= limit)
interlock = always (door_open -> abs(speed) < 0.05)
arrives = eventually[0s:6s] (height >= 2.9 and door_open)
out = gentle and interlock and arrives
"""


class Lift(gym.Env):
    """An action is the motor's acceleration and the door's switch. There is no reward code."""

    dt = 0.1
    observation_space = gym.spaces.Box(-100, 100, (2,))  # height and speed
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.zeros(2, np.float32)
        return self.state, {"door_open": False}

    def step(self, action):
        speed = self.state[1] + 2 * action[0] * self.dt
        self.state = np.array([self.state[0] + speed * self.dt, speed], np.float32)
        return self.state, 0.0, False, False, {"door_open": bool(action[1] > 0)}


def signals(observation, info):
    return {"height": observation[0], "speed": observation[1], "door_open": info["door_open"]}


def hasty(height, speed):
    """It opens the door while it is still braking."""
    return np.array([np.clip(5 * (min(1, 2 * (3 - height)) - speed), -1, 1), height > 2.9], np.float32)


def careful(height, speed):
    return hasty(height, speed) * (1, abs(speed) < 0.04)


def write_log(path: Path, steps: int = 80) -> None:
    """The hasty controller's run, as a logger would write it."""
    env = Lift()
    observation, info = env.reset()
    with path.open("w", newline="", encoding="utf-8") as file:
        log = csv.writer(file)
        log.writerow(["time_ms", "height (m)", "speed (m/s)", "door_open"])
        for step in range(steps + 1):
            log.writerow([100 * step, *signals(observation, info).values()])
            observation, *_, info = env.step(hasty(*observation))


def run_episode(env: stlgym.STLWrapper, controller) -> dict:
    """The last step's info, with the episode's return and cost."""
    observation, _ = env.reset(seed=0)
    totals, ended = {"return": 0.0, "cost": 0.0}, False
    while not ended:
        observation, reward, ended, _, info = env.step(controller(*observation[env.slices["env"]]))
        totals = {"return": totals["return"] + reward, "cost": totals["cost"] + info["cost"]}
    return info | totals


def main(folder: Path) -> dict[str, dict]:
    rules, log = folder / "lift.stl", folder / "lift.csv"
    # As in RTAMT, the last formula is the spec. These lines give each part a verdict and a cost of its own.
    rules.write_text(RTAMT + "require gentle\nrequire interlock\nrequire arrives\n", encoding="utf-8")
    write_log(log)
    print("$ stlgym check lift.stl lift.csv", flush=True)
    subprocess.run([sys.executable, "-m", "stlgym", "check", rules, log], check=False)  # exit code 1: violated

    env, results = stlgym.STLWrapper(Lift(), rules, signals, steps=80, reward="shaped"), {}
    for controller in (hasty, careful):
        result = results[controller.__name__] = run_episode(env, controller)
        print(f"\n{controller.__name__}: return {result['return']:.2f}, cost {result['cost']:g}")
        print(env.stl.explain(env.signals()))
    return results


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        main(Path(folder))
