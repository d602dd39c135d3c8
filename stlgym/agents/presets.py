"""Agents' settings: a preset from the catalogue, then the user's own file, then keywords."""

import os
from dataclasses import fields
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from stlgym.errors import InputError, suggest
from stlgym.files import own_or_shipped, read_toml

CATALOGUE = "stlgym_agents"
Settings = dict[str, dict[str, Any]]  # table -> key -> value


def read_preset(path: str | os.PathLike[str]) -> Settings:
    """A user's file or, if there is none of that name, one of the catalogue's."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"preset must be the path of a TOML file, not {path!r:.80}: tables go in as keywords")
    return read_toml(own_or_shipped(path, CATALOGUE, ".toml"), "preset")


def configure(
    name: str, tables: dict[str, type], preset: str | os.PathLike[str] | None, overrides: Settings
) -> dict[str, Any]:
    """One config for each of `tables`, which maps a table's name to its dataclass."""
    shipped = Path(str(files(CATALOGUE)), f"{name}.toml")
    layers = [(str(path), read_preset(path)) for path in (shipped, preset) if path is not None]
    types = {table: {field.name: field.type for field in fields(kind)} for table, kind in tables.items()}
    values: Settings = {table: {} for table in tables}
    for source, layer in (*layers, ("the agent's keywords", overrides)):
        for table, given in layer.items():
            _check_table(source, table, given, types)
            values[table] |= given
            _validated(source, table, tables[table], values[table])
    return {table: _validated(name, table, kind, values[table]) for table, kind in tables.items()}


def _check_table(source: str, table: str, given: Any, types: Settings) -> None:
    if table not in types:
        raise InputError(f"{source}: {table!r} is not a table of settings{_hint(table, types, types)}")
    if not isinstance(given, dict):
        raise InputError(f"{source}: {table} must be a table of settings by name, not {given!r:.80}")
    for key, value in given.items():
        if key not in types[table]:
            raise InputError(f"{source}: {table} has no setting {key!r}{_hint(str(key), types[table], types)}")
        if isinstance(value, bool) and types[table][key] is not bool:  # pydantic would take it for 0 or 1
            raise InputError(f"{source}: {table}.{key} cannot be true or false")


def _hint(word: str, known: dict[str, Any], types: Settings) -> str:
    homes = [table for table in types if word in types[table]]
    if homes:
        return f": it is a setting of the table {' or '.join(homes)}"
    return suggest(word.lower(), known) or f"; they are {', '.join(known)}"


def _validated(source: str, table: str, kind: type, values: dict[str, Any]) -> Any:
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:  # the dataclass's own check
            raise InputError(f"{source}: {first['ctx']['error']}") from None
        raise InputError(f"{source}: {table}.{first['loc'][0]}: {first['msg']}, not {first['input']!r}") from None
