"""The variants of the ablations, which share one trained agent and differ in their model of the movers."""

from dataclasses import replace
from pathlib import Path

import gymnasium as gym

from stlgym.agents.checkpoint import read_checkpoint, write_checkpoint
from stlgym.agents.learner import Lesson
from stlgym.agents.mover_model import MoverModel
from stlgym.agents.world_model import WorldModelAgent

ENV, MOVERS = "stlgym/Crossing-v0", 20
DEFAULT, UNGATED, STRAIGHT, MEAN = "default", "beta = 0", "constant velocity", "mean only"
VARIANTS = {  # the settings of [movers], and the weights that they use
    DEFAULT: ({}, "gated"),
    UNGATED: ({"gate": False}, "ungated"),
    STRAIGHT: ({"mixture": False}, "kalman"),
    MEAN: ({"mean_only": True}, "gated"),
}


def _movers(agent: WorldModelAgent, variant: str) -> MoverModel:
    config = replace(agent.movers.config, **VARIANTS[variant][0])
    return MoverModel(agent.scenario.dt, agent.movers.rules, agent.seed, agent.device, config)


def train(folder: Path, seed: int, steps: int) -> None:
    """Train the default agent. After each episode the other models get its sightings, and as many updates."""
    agent = WorldModelAgent(gym.make(ENV, movers=MOVERS), seed, "cpu")
    others = {VARIANTS[variant][1]: _movers(agent, variant) for variant in (UNGATED, STRAIGHT)}

    def share(lesson: Lesson) -> None:
        for model in others.values() if lesson.over else ():
            episode = agent.movers.replay.episodes[-1]
            model.remember(episode.positions, episode.seen, episode.static)
            model.update(int(agent.movers.updates - model.updates))

    agent.learn(steps, share)
    folder.mkdir(parents=True, exist_ok=True)
    for name, model in (others | {"gated": agent.movers}).items():
        write_checkpoint(folder / f"{name}.safetensors", model.state_dict(), {})
    agent.save(folder / "agent.safetensors")  # last, as it marks the folder as complete


def load(folder: Path, variant: str, margin: float) -> WorldModelAgent:
    """The planner takes up its margin with the next `set_env`, which `evaluate` calls."""
    agent = WorldModelAgent.load(folder / "agent.safetensors", gym.make(ENV, movers=MOVERS), "cpu")
    agent.movers = _movers(agent, variant)
    agent.movers.load_state_dict(read_checkpoint(folder / f"{VARIANTS[variant][1]}.safetensors")[0])
    agent.planner = replace(agent.planner, mover_margin=margin)
    return agent
