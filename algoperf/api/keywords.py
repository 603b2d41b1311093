"""Turns the keywords of a Python call into the settings of a command."""

import json
import os
from collections.abc import Mapping
from typing import Any, TypeVar

from algoperf.cli import flags
from algoperf.errors import UsageError

SettingsT = TypeVar("SettingsT")


def parse(settings_class: type[SettingsT], keywords: Mapping[str, Any]) -> SettingsT:
    """Returns the settings that these keywords give as flags. None leaves a flag unset."""
    arguments = [
        f"--{name}={_as_text(name, value)}" for name, value in keywords.items() if value is not None
    ]
    return flags.parse(settings_class, arguments)


def as_json(name: str, value: Any) -> str:
    """Returns the JSON text of a keyword's value, which may hold paths and NumPy's numbers."""
    try:
        return json.dumps(value, default=_as_plain)
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise UsageError(
            f"{name} may hold only numbers, text, lists and dicts, but is {value!r:.80}."
        ) from None


def _as_plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value.tolist()


def _as_text(name: str, value: Any) -> str:
    if isinstance(value, Mapping):
        return as_json(name, dict(value))
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
