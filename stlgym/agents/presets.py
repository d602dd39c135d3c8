"""Agents' settings: a preset from the catalogue, then the user's own file, then keywords."""

import os
import tomllib
from dataclasses import fields
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from stlgym.errors import InputError, suggest

Settings = dict[str, dict[str, Any]]  # table -> key -> value


def read_preset(path: str | os.PathLike[str]) -> Settings:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the preset {os.fspath(path)!r}: {error.strerror}") from None
    except (UnicodeDecodeError, tomllib.TOMLDecodeError) as error:
        raise InputError(f"{os.fspath(path)} is not a UTF-8 TOML file: {error}") from None


def configure(
    name: str, tables: dict[str, type], preset: str | os.PathLike[str] | None, overrides: Settings
) -> dict[str, Any]:
    """One config for each of `tables`, which maps a table's name to its dataclass."""
    layers = {name: tomllib.loads(files("stlgym_agents").joinpath(f"{name}.toml").read_text(encoding="utf-8"))}
    layers |= {} if preset is None else {os.fspath(preset): read_preset(preset)}
    values: Settings = {table: {} for table in tables}
    for source, layer in (*layers.items(), ("the agent's keywords", overrides)):
        for table, given in layer.items():
            if table not in tables or not isinstance(given, dict):
                hint = suggest(table, set(tables) - {table}) or f"; they are {', '.join(tables)}"
                raise InputError(f"{source}: {table!r} is not a table of settings{hint}")
            known = [field.name for field in fields(tables[table])]
            for key in given.keys() - known:
                raise InputError(f"{source}: {table} has no setting {key!r}{suggest(key, known)}")
            values[table] |= given
            _validated(source, table, tables[table], values[table])
    return {table: _validated(name, table, kind, values[table]) for table, kind in tables.items()}


def _validated(source: str, table: str, kind: type, values: dict[str, Any]) -> Any:
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{source}: {table}.{first['loc'][0]}: {first['msg']}, not {first['input']!r}") from None
