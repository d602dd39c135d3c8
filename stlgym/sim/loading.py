"""From a TOML file and keywords to a checked Scenario."""

import os
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar, get_args

import numpy as np
from pydantic import ValidationError

from stlgym.errors import ScenarioError, suggest
from stlgym.files import read_toml
from stlgym.sim.scenario import Scenario, Table

SHORTHANDS = {
    "dropout": ("sensing", "dropout"),
    "noise": ("sensing", "noise"),
    "reckless": ("movers", "reckless"),
    "mover_speed": ("movers", "speed"),
}
BARE_VALUES = {"movers": "count", "vehicle": "kind", "shifts": "order"}  # movers=20 is movers={"count": 20}
EXPECTED = {
    "float_type": "a number, without quotes",
    "int_type": "a whole number, without quotes",
    "bool_type": "true or false, without quotes",
    "string_type": "text in quotes",
    "tuple_type": "a list in square brackets",
    "too_long": "a list of two numbers",
    "missing": "a list of two numbers",
    "model_type": "a table of keys and values",
    "dict_type": "a table of keys and values",
}
Model = TypeVar("Model", bound=Table)


def load_scenario(source: str | os.PathLike[str] | Scenario, /, **overrides: Any) -> Scenario:
    """The scenario in a file, or a shipped one by name ("crossing"), with some values replaced.

    A dict is merged into the table of its name, and None removes a table.
    """
    values = source.model_dump(exclude_unset=True) if isinstance(source, Scenario) else _read(_locate(source))
    scenario = validate(Scenario, values, values.get("source", "scenario"))
    if not overrides:
        return scenario
    where = f"{scenario.source} with the keywords {', '.join(overrides)}"
    for last in (False, True):  # a shorthand goes last, as it depends on which movers there are
        for keyword, value in overrides.items():
            if (keyword in SHORTHANDS) == last:
                values = _merge(values, _expand(keyword, _plain(value), scenario))
        scenario = validate(Scenario, values, where)
    return scenario


def scenario_keywords(scenario: Scenario) -> list[str]:
    """Those that `load_scenario` takes."""
    return [*(field for field in Scenario.model_fields if field != "source"), *SHORTHANDS, *scenario.shapes]


def unknown_keyword(keyword: str, known: list[str]) -> ScenarioError:
    return ScenarioError(f"unknown keyword {keyword!r}{_fix(keyword, known)}")


def validate(model: type[Model], values: Mapping[str, Any], where: str) -> Model:
    """The checked table, or a ScenarioError about the first thing that is wrong with it."""
    try:
        return model.model_validate(_plain(values))
    except ValidationError as error:
        raise ScenarioError(f"{where}: {_describe(model, error.errors()[0])}") from None


def _locate(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise ScenarioError(f"scenario must be the path of a TOML file or a Scenario, not {source!r}")
    shipped = {path.stem: path for path in Path(str(files("stlgym_envs"))).glob("*.toml")}
    if source in shipped:
        return shipped[str(source)]
    path = Path(os.path.expanduser(source))
    if not os.path.isfile(path):
        near = [*shipped, *map(str, path.parent.glob("*.toml"))]
        raise ScenarioError(f"there is no scenario file {str(source)!r}{suggest(str(source), near)}")
    return path


def _read(path: Path) -> dict[str, Any]:
    values = read_toml(path, "scenario", ScenarioError)
    if isinstance(stl := values.get("stl"), str) and (stl.endswith(".stl") or os.path.isfile(path.parent / stl)):
        values["stl"] = _locate_spec(stl, path)
    return {**values, "source": str(path)}


def _locate_spec(name: str, scenario: Path) -> str:
    """A spec file lies beside its scenario, or else in the catalogue."""
    folders = [scenario.parent, Path(str(files("stlgym_specs")))]
    for folder in folders:
        if os.path.isfile(folder / name):
            return str((folder / name).resolve())
    known = [path.name for folder in folders for path in folder.glob("*.stl")]
    raise ScenarioError(f"{scenario}: stl: there is no file {name!r} beside the scenario{suggest(name, known)}")


def _plain(value: Any) -> Any:
    """NumPy's numbers and arrays as Python's."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _expand(keyword: str, value: Any, scenario: Scenario) -> dict[str, Any]:
    """The part of a scenario file that a keyword stands for."""
    if keyword in SHORTHANDS:
        table, field = SHORTHANDS[keyword]
        if table == "movers" and scenario.leader and not scenario.movers:
            table = "leader"
        if (behaviour := getattr(scenario, table)) is None:
            raise ScenarioError(f"{scenario.source} has no movers for {keyword}= to change: pass movers=8 as well")
        if keyword == "mover_speed" and isinstance(value, int | float):
            value = (min(behaviour.speed[0], value), value)
        return {table: {field: value}}
    if keyword in scenario.shapes and keyword not in Scenario.model_fields:
        return {"shapes": {keyword: value if value is None or isinstance(value, dict) else {"count": value}}}
    if keyword == "shifts" and isinstance(value, list | tuple):
        return {"shifts": {"tasks": value}}
    if keyword in BARE_VALUES and isinstance(value, int | float | str):
        return {keyword: {BARE_VALUES[keyword]: value}}
    if keyword not in (known := scenario_keywords(scenario)):
        raise unknown_keyword(keyword, known)
    return {keyword: value}


def _merge(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for key, change in changes.items():
        if change is None:
            merged.pop(key, None)
        elif isinstance(change, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merge(merged[key], change)
        else:
            merged[key] = change
    return merged


def _fix(word: str, known: list[str]) -> str:
    known = [name for name in known if name != "source"]
    return suggest(word.lower(), known) or f": choose from {', '.join(known)}"


def _table_at(model: Any, path: tuple[Any, ...]) -> Any:
    """The model of the table that a path of keys leads to."""
    for key in path:
        members = get_args(model)  # of a list of tables, or of a dict of them
        field = members[isinstance(key, str)] if members else model.model_fields[key].annotation
        model = get_args(field)[0] if type(None) in get_args(field) else field
    return model


def _describe(model: type[Table], error: Any) -> str:
    kind, path, value = error["type"], error["loc"], error["input"]
    while path and isinstance(path[-1], int) and kind != "model_type":  # a place in a pair of numbers
        path = path[:-1]
    field = ".".join(map(str, path))
    if kind == "extra_forbidden":
        known = list(_table_at(model, path[:-1]).model_fields)
        if len(path) > 1 and path[-1] in model.model_fields:
            return f"{field}: unknown key here: move it above the first [table]"
        return f"{field}: unknown key{_fix(path[-1], known)}"
    if kind == "value_error":
        return f"{field}: {error['ctx']['error']}".removeprefix(": ")
    expected = EXPECTED.get(kind) or error["msg"].removeprefix("Input should be ")
    return f"{field}: must be {expected}, but is {value!r}"
