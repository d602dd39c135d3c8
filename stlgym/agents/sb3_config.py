"""The tables of the model-free agents' presets, which hold the values and say what they mean."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from stlgym.errors import InputError

MAX_ENVS = 4096
MAX_STORED = 10**7  # steps in a rollout or a replay

Share = Annotated[float, Field(ge=0, le=1)]
Size = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=1, le=MAX_STORED)]


@dataclass(frozen=True)
class EnvsConfig:
    count: Annotated[int, Field(ge=1, le=MAX_ENVS)]
    stop_on_violation: bool
    scale_rewards: bool


@dataclass(frozen=True)
class NetworkConfig:
    width: Annotated[int, Field(ge=1, le=4096)]
    depth: Annotated[int, Field(ge=1, le=16)]
    learning_rate: Annotated[float, Field(gt=0, le=1)]
    final_rate: Share
    weight_decay: Share
    obligations: bool
    members: bool


@dataclass(frozen=True)
class PPOConfig:
    n_steps: Annotated[int, Field(ge=2, le=MAX_STORED)]
    batch_size: Annotated[int, Field(ge=2, le=MAX_STORED)]
    n_epochs: Count
    gamma: Share
    gae_lambda: Share
    clip_range: Positive
    ent_coef: Size
    std: Positive


@dataclass(frozen=True)
class MultiplierConfig:
    limit: Size
    kp: Size
    ki: Size
    kd: Size
    most: Size


@dataclass(frozen=True)
class SACConfig:
    buffer_size: Count
    learning_starts: Annotated[int, Field(ge=0, le=MAX_STORED)]
    batch_size: Count
    gradient_steps: Count
    n_steps: Annotated[int, Field(ge=1, le=1000)]
    gamma: Share
    tau: Share
    ent_coef: Positive


def check_rollout(envs: EnvsConfig, ppo: PPOConfig) -> None:
    if (size := envs.count * ppo.n_steps) > MAX_STORED:
        raise InputError(f"envs.count times ppo.n_steps is {size:,}, and may be {MAX_STORED:,} at most: lower one")
