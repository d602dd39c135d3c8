"""A noisy controller that drives to a waypoint and waits there, to feed the ego model."""

from importlib.resources import files

import numpy as np

from stlgym.agents.ego_model import EgoConfig, EgoModel
from stlgym.sim.loading import load_scenario
from stlgym.sim.percept import read_observation
from stlgym.sim.simulator import Simulator


class Driver:
    """One training stream. The controller soon knows how the actuators are rotated; the model is never told."""

    def __init__(self, name, seed=0, config=None, noise=0.15, **overrides):
        self.scenario, self.noise = load_scenario(files("stlgym_envs") / f"{name}.toml", **overrides), noise
        self.model = EgoModel(self.scenario, seed, config=config or EgoConfig())
        self.routing, self.rng = self.model.start(1), np.random.default_rng(seed)
        self.simulator = Simulator(self.scenario)
        self.simulator.seed(seed)
        self.target = None
        self.places = [*(member.prefix for member in self.scenario.members), "arena"]
        self.time, self.jitter, self.steer_by, self.rotation = 0, np.zeros(2), 0.0, 0.0

    def shift(self, **vehicle):
        self.simulator.set_vehicle(**vehicle)
        self.rotation = vehicle.get("rotation", 0.0)

    def percept(self):
        return read_observation(self.scenario, self.simulator.observe())

    def act(self, now):
        if not self.model.ready(self.routing)[0]:
            self.steer_by = self.rotation
            return self.rng.uniform(-0.4, 0.4, 2)
        if not self.routing.unsure[0] and self.rng.random() < 0.2:
            self.steer_by = self.rotation
        if self.time % 100 == 0 or self.target is None:
            prefix = self.rng.choice(self.places)
            self.target = complex(now.static[f"{prefix}.x"][0], now.static[f"{prefix}.y"][0])
        position, velocity, heading = (complex(*now.ego[0, k : k + 2]) for k in (0, 2, 4))
        gap = self.target - position
        self.jitter = 0.7 * self.jitter + self.rng.normal(size=2) * self.noise * (1 if abs(gap) > 0.5 else 0.1)
        if self.scenario.vehicle.kind == "car":
            gap /= heading
            push = complex(min(abs(gap), 2.5) - (velocity / heading).real * 0.7, 2 * np.angle(gap)) * (abs(gap) > 0.5)
        else:
            push = gap * min(1, 2.5 / (abs(gap) + 1e-9)) - 0.7 * velocity
        push = complex(*np.clip([push.real, push.imag], -1, 1)) * np.exp(-1j * np.radians(self.steer_by))
        return np.clip(self.jitter + np.array([push.real, push.imag]), -1, 1)

    def run(self, steps, learn=True):
        """The expert after each step."""
        experts, take = [], self.model.learn if learn else self.model.route
        for _ in range(steps):
            if self.time % self.scenario.steps == 0:
                self.simulator.reset()
            now = self.percept()
            action = self.act(now)[None]
            self.simulator.step(action)
            self.routing = take(self.routing, now.ego, action, self.percept().ego, now.static, np.array([True]))
            experts.append(self.routing.expert[0])
            self.time += 1
        return np.array(experts)

    def error(self, expert=None, spread=0.4):
        """The mean distance in metres from the truth after 20 steps, over 64 smooth random plans from here."""
        rng, now = np.random.default_rng(self.time), self.percept()
        plans = spread * (rng.normal(size=(1, 2, 64)) + rng.normal(size=(4, 2, 64)).repeat(5, 0))
        plans = np.clip(plans, -1, 1).astype(np.float32)
        expert = self.routing.expert if expert is None else np.array([expert])
        imagined = self.model.rollout(now.ego, plans[None], expert, now.static)[0]
        return np.linalg.norm((imagined - self.simulator.imagine_ego(0, plans))[-1, :2], axis=0).mean()
