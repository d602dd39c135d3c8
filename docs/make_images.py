"""Writes docs/images/NAME.png for each environment: the oracle in mid-episode. Also violation.png, for viewing.md."""

from itertools import islice
from pathlib import Path

import gymnasium as gym

from stlgym.agents.catalogue import make_agent
from stlgym.envs.registration import catalogue
from stlgym.experiments.episodes import play_episode
from stlgym.render.video import Quantiser, paletted

FOLDER = Path(__file__).parent / "images"
STEPS = {
    "delivery": 72,
    "escort": 110,
    "patrol": 190,
    "reach_avoid": 24,
}  # where there is most to see; 45 for the others


def draw(env_id: str, agent: str, step: int, name: str) -> None:
    with gym.make(env_id, render_mode="rgb_array") as env:
        for _ in islice(play_episode(env, make_agent(agent, env), seed=0), step + 1):
            pass
        paletted(Quantiser()(env.render())).save(FOLDER / f"{name}.png", optimize=True)


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    for env_id, name in catalogue().items():
        if name != "continual_crossing":  # it looks just like Crossing
            draw(env_id, "oracle", STEPS.get(name, 45), name)
    draw("stlgym/Crossing-v0", "straight", 130, "violation")


if __name__ == "__main__":
    main()
