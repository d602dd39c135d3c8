"""How people name an environment. This imports nothing heavy, so that `--help` stays quick."""

import os
from glob import glob

import gymnasium as gym

from stlgym.envs.registration import CUSTOM_ID, catalogue
from stlgym.errors import InputError, suggest

RESERVED = ("scenario", "stl", "render_mode", "record", "threads")  # keywords that are not the user's to set


def find_scenario(name: str) -> str:
    """What `scenario=` takes, for a file or for an id. The id's namespace, version and case may be left out."""
    if name.lower().endswith(".toml"):
        return name
    short = {env_id.removeprefix("stlgym/"): scenario for env_id, scenario in catalogue().items()}
    wanted = name.removeprefix("stlgym:").removeprefix("stlgym/")
    for env_id, scenario in short.items():
        if wanted.lower() in (env_id.lower(), env_id.lower().removesuffix("-v0"), scenario):
            return scenario
    if name.lower().endswith(".stl"):
        raise InputError(f"{name} is a spec: name an id or a scenario's .toml file, and give the spec with --stl")
    if os.path.isfile(name):
        return name
    if f"stlgym/{wanted}" == CUSTOM_ID:
        raise InputError(f"{wanted} stands for a file of your own: give its path in place of the id, as in mine.toml")
    if name in gym.registry:
        raise InputError(f"{name} is not one of stlgym's: `stlgym train` takes it with --stl and --signal NAME=INDEX")
    fix = suggest(wanted, [*short, *glob("*.toml")]) or f": choose from {', '.join(short)}, or give a .toml file"
    raise InputError(f"there is no environment {name!r}{fix}")
