"""The names under which a report groups runs. Two runs share them only if they differ in nothing but the seed."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from stlgym.experiments.runs import Description
from stlgym.experiments.sweep.plan import Entry, env_label
from stlgym.experiments.sweep.schema import DEFAULT_VARIANT
from stlgym.experiments.sweep.store import flat, task_of
from stlgym.stl.source import shorten

TRAINING_OPTIONS = ("reward", "discrete", "stop_on_violation")  # change neither a layout nor the spec's verdict
SHOWN_KEYS = 2
Values = dict[str, Any]


class Labels(NamedTuple):
    env: str
    agent: str


def label_runs(runs: Sequence[tuple[Description, Entry | None]]) -> list[Labels]:
    """A variant's name goes to the env if it changes the task, and else to the agent."""
    tasks, methods = zip(*(_split(description) for description, _ in runs), strict=True)
    envs = [entry.env if entry else env_label(description.config.env) for description, entry in runs]
    variants = [entry.variant if entry else DEFAULT_VARIANT for _, entry in runs]
    namers: dict[str, dict[str, str]] = defaultdict(dict)  # env -> task -> the variant that it is named after
    for env, task, variant in zip(envs, tasks, variants, strict=True):
        if _key(task) not in namers[env] or variant == DEFAULT_VARIANT:
            namers[env][_key(task)] = variant
    env_names, agent_names = [], []
    for (description, _), env, task, variant in zip(runs, envs, tasks, variants, strict=True):
        namer = namers[env][_key(task)] if len(namers[env]) > 1 else DEFAULT_VARIANT
        env_names.append(env if namer == DEFAULT_VARIANT else f"{env} ({namer})")
        agent_names.append(description.config.agent + ("" if variant == namer else f" ({variant})"))
    env_names = _apart(env_names, env_names, tasks)
    groups = list(zip(env_names, agent_names, strict=True))
    return list(map(Labels, env_names, _apart(agent_names, groups, methods)))


def _split(description: Description) -> tuple[Values, Values]:
    """What sets the task, and what sets how it is learned."""
    task = task_of(description)
    method = {"steps": description.config.steps} | {key: task.pop(key) for key in TRAINING_OPTIONS if key in task}
    return task, method | {key: value for key, value in flat(description.settings).items() if key != "training.steps"}


def _key(values: Values) -> str:
    return repr(sorted(values.items()))


def _apart(names: Sequence[str], groups: Sequence[Any], values: Sequence[Values]) -> list[str]:
    """Where the values differ within a group, add to each name what differs."""
    kinds: dict[Any, dict[str, Values]] = defaultdict(dict)
    for group, own in zip(groups, values, strict=True):
        kinds[group][_key(own)] = own
    endings = {group: dict(zip(own, _endings(list(own.values())), strict=True)) for group, own in kinds.items()}
    return [name + endings[group][_key(own)] for name, group, own in zip(names, groups, values, strict=True)]


def _endings(kinds: list[Values]) -> list[str]:
    keys = dict.fromkeys(key for kind in kinds for key in kind)
    differing = [key for key in keys if len({repr(kind.get(key)) for kind in kinds}) > 1 and key != "spec"]
    parts = [
        [f"{key}={shorten(str(kind[key]), 20)}" for key in differing[:SHOWN_KEYS] if key in kind] for kind in kinds
    ]
    if len({tuple(part) for part in parts}) < len(parts):
        parts = [[f"#{number}", *part] for number, part in enumerate(parts, 1)]
    return [f" [{', '.join(part)}]" if part else "" for part in parts]
