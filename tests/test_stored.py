"""What a release wrote must open in every later one. The files in stored/ are never written again."""

from pathlib import Path

import gymnasium as gym

import stlgym

RUN = Path(__file__).parent / "stored" / "format_1"


def test_a_run_folder_of_format_1_still_gives_its_trained_agent():
    env_id, stl = "stlgym/Crossing-v0", RUN / "spec.stl"
    agent = stlgym.WorldModelAgent.load(RUN / "agent.safetensors", gym.make(env_id, stl=stl), "cpu")
    assert (agent.steps, agent.ego.num_experts) == (6400, 2)
    assert stlgym.evaluate(agent, env_id, 2, stl=stl).satisfaction["arrive"] == 1
