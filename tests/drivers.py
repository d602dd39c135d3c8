"""Scripted drivers for the shipped scenarios. They read the true state, and ignore whatever is in the way."""

from pathlib import Path

import numpy as np

ROUTES = {"delivery": ["key", "a", "b", "c"], "patrol": ["a", "b"], "escort": ["leader"]}
SPEEDS = {"reach_avoid": 1.4, "crossing": 0.95, "continual_crossing": 0.95, "ice_run": 0.9}  # under every limit


def place(signals, name):
    return signals[f"{name}.x"] + 1j * signals[f"{name}.y"]


class Straight:
    """Steers every world of an env straight at its current target, for one episode."""

    def __init__(self, env):
        self.env, self.name = env.unwrapped, Path(env.unwrapped.scenario.source).stem
        self.route = ROUTES.get(self.name, ["goal"])
        self.stage, self.waited = np.zeros((2, self.env.simulator.num_envs), int)

    def target(self, signals):
        ego, params = place(signals, "ego"), self.env.stl.params
        if self.name == "escort":  # the middle of the band, a little ahead
            leader = place(signals, "leader")
            ahead = 0.5 * signals["leader.speed"] * (signals["leader.cos"] + 1j * signals["leader.sin"])
            return leader + ahead + (params["inner"] + params["outer"]) / 2 * (ego - leader) / abs(ego - leader)
        stops = [place(signals, name) for name in self.route]
        self.waited = np.where(abs(np.choose(self.stage, stops) - ego) < 0.45, self.waited + 1, 0)
        self.stage += self.waited > params.get("wait", 0) / self.env.scenario.dt
        if self.name != "patrol":
            self.stage = np.minimum(self.stage, len(stops) - 1)
            return np.choose(self.stage, stops)
        self.stage %= len(stops)
        return np.where(signals["battery"] < params["low"], place(signals, "charger"), np.choose(self.stage, stops))

    def __call__(self):
        """Actions [B, 2]."""
        signals, vehicle = self.env.simulator.signals(), self.env.scenario.vehicle
        offset = self.target(signals) - place(signals, "ego")
        velocity = signals["ego.vx"] + 1j * signals["ego.vy"]
        wanted = offset * np.minimum(2, SPEEDS.get(self.name, vehicle.top_speed) / (abs(offset) + 1e-6))
        if vehicle.kind == "point":
            push = wanted / vehicle.top_speed + (wanted - velocity)
            push /= np.maximum(abs(push), 1)
            return np.stack([push.real, push.imag], axis=1)
        heading = signals["ego.cos"] + 1j * signals["ego.sin"]
        throttle = abs(wanted) / vehicle.top_speed + abs(wanted) - (velocity / heading).real
        return np.clip(np.stack([throttle, 2 * np.angle(wanted / heading)], axis=1), -1, 1)


def first_successes(envs, policy):
    """[B]: whether the episode that each env of a batch has just begun ends in success under `policy() -> actions`."""
    done, won = np.zeros((2, envs.num_envs), bool)
    while not done.all():
        _, _, ended, _, infos = envs.step(policy())
        won |= ~done & infos.get("is_success", False)
        done |= ended
    return won
