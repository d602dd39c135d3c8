"""Checks of the arguments that the environments and the wrapper share."""

import os
import re
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from stlgym.errors import InputError, SpecError, is_whole, suggest
from stlgym.files import own_or_shipped
from stlgym.stl.spec import Spec

SpecSource = str | os.PathLike[str] | Spec
ONLY_LANE = np.zeros(1, np.int64)  # of a tracker that follows one episode


class ResetNeeded(InputError, gym.error.ResetNeeded):
    """There is no episode under way."""


def episode_spec(stl: SpecSource, dt: float, params: Mapping[str, float] | None) -> Spec:
    """The spec as an episode scores it, from its text, its file, the name of a shipped file, or a Spec."""
    if isinstance(stl, Spec):
        return stl.replace(dt=dt, ends="episode", params=params)
    if not isinstance(stl, str | os.PathLike):
        raise SpecError(f"stl must be a spec's text, the path of its file or a Spec, not {stl!r:.80}")
    if isinstance(stl, os.PathLike) or _names_file(stl):
        return Spec.load(own_or_shipped(stl, "stlgym_specs", ".stl"), dt, params, "episode")
    return Spec(stl, dt, params, "episode")


def _names_file(stl: str) -> bool:
    """One word with no comparison in it is no formula, so it is reported as a missing file."""
    word = re.fullmatch(r"[\w~./\\-]+", stl) is not None and stl.lower() not in ("true", "false")
    return word or ("\n" not in stl and (stl.lower().endswith(".stl") or os.path.isfile(stl)))


def as_array(value: Any) -> np.ndarray:
    """What cannot be an array, such as a ragged list, gives one of dtype object, for the caller to refuse."""
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return np.asarray(None)


def check_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise InputError(f"{name} must be True or False, not {value!r}")


def check_seed(seed: Any) -> None:
    if seed is not None and not (is_whole(seed) and seed >= 0):
        raise InputError(f"seed must be a whole number >= 0 or None, not {seed!r}")


def check_reset_options(options: Any, known: tuple[str, ...] = ()) -> None:
    if options is not None and not isinstance(options, Mapping):
        raise InputError(f"options must be a dict or None, not {options!r:.80}")
    for name in options or ():
        if name not in known:
            fix = suggest(str(name), known) or ": a scenario's values are keywords of gym.make"
            raise InputError(f"reset has no option {name!r}{fix}")
