"""Turns the keywords of a Python call into the settings of a command."""

import argparse
import dataclasses
import json
import os
import types
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from algoperf.cli import flags
from algoperf.errors import UsageError
from algoperf.fields import types_of

SettingsT = TypeVar("SettingsT")


def parse(settings_class: type[SettingsT], keywords: Mapping[str, Any]) -> SettingsT:
    """Returns the settings that these keywords give as flags. None leaves a flag unset."""
    flag_types = _flag_types(settings_class)
    arguments = [
        f"--{name}={_as_text(name, value, flag_types.get(name))}"
        for name, value in keywords.items()
        if value is not None
    ]
    return flags.parse(settings_class, arguments)


def as_plain(name: str, value: Any) -> Any:
    """Returns a keyword's value in JSON's types. It may hold paths, arrays, records and tables."""
    try:
        return _as_plain(value)
    except (TypeError, RecursionError):
        raise UsageError(
            f"{name} may hold only numbers, text, paths, lists and dicts, but is {value!r:.80}."
        ) from None


def _as_plain(value: Any) -> Any:
    if isinstance(value, types.NoneType | int | float | str):
        return value
    if isinstance(value, os.PathLike | bytes):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return {str(key): _as_plain(item) for key, item in value.items()}
    if hasattr(value, "to_dict"):  # A DataFrame is a list of rows, and a Series is one row.
        return _as_plain(value.to_dict("records") if hasattr(value, "columns") else value.to_dict())
    if hasattr(value, "_asdict"):
        return _as_plain(value._asdict())
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return _as_plain(vars(value))
    if dataclasses.is_dataclass(type(value)):
        return {f.name: _as_plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if hasattr(value, "tolist"):
        return _as_plain(value.tolist())
    if isinstance(value, Collection):
        items = sorted(value) if isinstance(value, set | frozenset) else value
        return [_as_plain(item) for item in items]
    raise TypeError


def _flag_types(settings_class: type[Any]) -> dict[str, type]:
    """Returns the type of each of a command's flags, and of each that it passes on."""
    flag_types = types_of(settings_class)
    for field in dataclasses.fields(settings_class):
        if "of" in field.metadata:
            flag_types = types_of(field.metadata["of"]) | flag_types
    return flag_types


def _as_text(name: str, value: Any, flag_type: type | None) -> str:
    if isinstance(value, range):
        return f"{value.start}:{value.stop}"
    if type(value).__name__ in ("device", "dtype", "UUID"):
        return str(value).removeprefix("torch.")
    value = as_plain(name, value)
    if flag_type is int and isinstance(value, float) and value.is_integer():  # Such as 1e4.
        return str(int(value))
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        return ",".join(map(str, value))
    return json.dumps(value) if isinstance(value, list | dict) else str(value)
