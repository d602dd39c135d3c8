"""Signal Temporal Logic requirements as Gymnasium environments, with agents that plan against them."""

from importlib import import_module
from typing import Any

from stlgym.envs.registration import register
from stlgym.errors import InputError, ScenarioError, SpecError

__version__ = "0.1.0"

# Loaded on first use, so that importing the package costs neither torch nor numba.
_HOMES = {
    "Spec": "stlgym.stl.spec",
    "STLWrapper": "stlgym.envs.wrapper",
    "SixValueStep": "stlgym.envs.six_value",
    "make_sb3_vec": "stlgym.envs.sb3",
    "OracleAgent": "stlgym.agents.oracle",
    "WorldModelAgent": "stlgym.agents.world_model",
    "PPOAgent": "stlgym.agents.sb3",
    "LagrangianAgent": "stlgym.agents.sb3",
    "SACAgent": "stlgym.agents.sb3",
    "evaluate": "stlgym.experiments.evaluation",
    "run_sweep": "stlgym.experiments.sweep.running",
    "write_report": "stlgym.experiments.report.writing",
    "TrackPredictor": "stlgym.tracks.predictor",
}
__all__ = ["InputError", "ScenarioError", "SpecError"]

register()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'stlgym' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
