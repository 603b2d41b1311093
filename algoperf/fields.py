"""Dataclass fields that are also flags. `cli/flags.py` parses them."""

import dataclasses
import os
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from algoperf.errors import UsageError, did_you_mean

REQUIRED: Any = dataclasses.MISSING

_PARSERS: dict[type, tuple[flags.ArgumentParser[Any], str]] = {
    int: (flags.IntegerParser(), "a whole number"),
    float: (flags.FloatParser(), "a number"),
    bool: (flags.BooleanParser(), "true or false"),
}


def flag(default: Any, help: str, **limits: Any) -> Any:
    """`limits` may hold `choices`, a `minimum`, its name as a `positional`, or `url=True`."""
    return dataclasses.field(default=default, metadata={"help": help, **limits})


def same_flag(settings: type, name: str, default: Any = None) -> Any:
    """Another command's flag, perhaps with another `default`."""
    (field,) = (field for field in dataclasses.fields(settings) if field.name == name)
    return dataclasses.field(default=default or field.default, metadata=field.metadata)


def passed_on(settings: type, refused: Mapping[str, str] | None = None) -> Any:
    """A mapping of those flags of `settings` that were given, and so no default is in it.

    `refused` says for each of its other flags what to do instead.
    """
    return dataclasses.field(default_factory=dict, metadata={"of": settings, "refused": refused})


def as_names(listed: str | Sequence[str] | None) -> list[str]:
    names = listed.split(",") if isinstance(listed, str) else listed or []
    return list(dict.fromkeys(filter(None, (name.strip() for name in names))))


def types_of(settings: type) -> dict[str, type]:
    """Each field's type, without its `| None`."""
    hints = typing.get_type_hints(settings)
    return {name: (*typing.get_args(hint), hint)[0] for name, hint in hints.items()}


def from_text(field: dataclasses.Field[Any], field_type: type, value: Any) -> Any:
    argument = f"--{field.name}={value}"
    if field_type is Path:
        if "://" in value and field.metadata.get("url"):
            return value
        if "://" in value:
            raise UsageError(f"{argument} is a URL, but must be a local path.")
        return Path(os.path.expanduser(value))
    if field_type in _PARSERS:
        parser, expected = _PARSERS[field_type]
        try:
            value = parser.parse(value)
        except ValueError:
            raise UsageError(f"{argument} must be {expected}.") from None
    check_field(field, value)
    return value


def check_field(field: dataclasses.Field[Any], value: Any) -> None:
    argument = f"--{field.name}={value}"
    if (choices := field.metadata.get("choices")) and value not in choices:
        if str(value) in choices:
            raise UsageError(f"{field.name} must be the text {str(value)!r}, not a number.")
        hint = did_you_mean(str(value).lower(), choices)
        raise UsageError(f"{argument} must be one of {', '.join(choices)}.{hint}")
    if "minimum" in field.metadata and value < field.metadata["minimum"]:
        raise UsageError(f"{argument} must be at least {field.metadata['minimum']}.")


def check_fields(settings: Any) -> None:
    for field in dataclasses.fields(settings):
        if (value := getattr(settings, field.name)) is not None:
            check_field(field, value)
