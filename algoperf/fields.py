"""Declares dataclass fields that are also command-line flags, and checks their values.

A command's settings are a dataclass of such fields, which `cli/flags.py` fills from its arguments.
"""

import dataclasses
import os
import typing
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from absl import flags

from algoperf.errors import UsageError, did_you_mean, require_few_digits

REQUIRED: Any = dataclasses.MISSING
_MAX_NUMBER = 2**63 - 1  # The largest integer of the frameworks.

_PARSERS: dict[type, tuple[flags.ArgumentParser[Any], str]] = {
    int: (flags.IntegerParser(), "a whole number"),
    float: (flags.FloatParser(), "a number"),
    bool: (flags.BooleanParser(), "true or false"),
}


def flag(default: Any, help: str, **limits: Any) -> Any:
    """Declares a field that is also a flag.

    `limits` may hold `choices` (the allowed values), `minimum`, `maximum`, `positional` (the flag's
    name when it is given as a positional argument), `url=True` (a path that may also be a URL), or
    `is_seed=True` (an integer that need not fit in 64 bits).
    """
    return dataclasses.field(default=default, metadata={"help": help, **limits})


def copy_flag(settings: type, name: str, default: Any = None) -> Any:
    """Declares a copy of a flag of another command's `settings`, optionally with a new default."""
    (field,) = (field for field in dataclasses.fields(settings) if field.name == name)
    return dataclasses.field(default=default or field.default, metadata=field.metadata)


def forwarded_flags(settings: type, refused: Mapping[str, str] | None = None) -> Any:
    """Declares a field that collects flags of `settings`, to be passed on to that other command.

    It maps names to values, and holds only the flags that the user gave, with no defaults.
    `refused` maps each flag that must not be passed on to advice on what to do instead.
    """
    return dataclasses.field(default_factory=dict, metadata={"of": settings, "refused": refused})


def as_names(listed: str | Sequence[str] | None) -> list[str]:
    """Returns the names in a list or in comma-separated text, without blanks or repeats."""
    names = listed.split(",") if isinstance(listed, str) else listed or []
    return list(dict.fromkeys(filter(None, (name.strip() for name in names))))


def types_of(settings: type) -> dict[str, type]:
    """Returns each field's type by name, without any `| None`."""
    hints = typing.get_type_hints(settings)
    return {name: (*typing.get_args(hint), hint)[0] for name, hint in hints.items()}


def from_text(field: dataclasses.Field[Any], field_type: type, value: Any) -> Any:
    """Converts a flag's text to the field's type, and checks it against the field's limits."""
    argument = f"--{field.name}={value}"
    if field_type is Path:
        if "://" in value and field.metadata.get("url"):
            return value
        if "://" in value:
            raise UsageError(f"{argument} is a URL, but must be a local path.")
        return Path(os.path.expanduser(value))
    if field_type in _PARSERS:
        parser, expected = _PARSERS[field_type]
        require_few_digits(str(value), f"--{field.name}")
        try:
            value = parser.parse(value)
        except ValueError:
            raise UsageError(f"{argument} must be {expected}.") from None
    check_field(field, value)
    return value


def check_field(field: dataclasses.Field[Any], value: Any) -> None:
    """Refuses a value that is not among the field's choices, or is outside its limits."""
    argument = f"--{field.name}={value}"
    if (choices := field.metadata.get("choices")) and value not in choices:
        if str(value) in choices:
            raise UsageError(f"{field.name} must be the text {str(value)!r}, not a number.")
        hint = did_you_mean(str(value).lower(), choices)
        raise UsageError(f"{argument} must be one of {', '.join(choices)}.{hint}")
    if "minimum" in field.metadata and value < field.metadata["minimum"]:
        raise UsageError(f"{argument} must be at least {field.metadata['minimum']}.")
    if isinstance(value, int | float) and not field.metadata.get("is_seed"):
        maximum = field.metadata.get("maximum", _MAX_NUMBER)
        if not abs(value) <= maximum:  # This also refuses NaN.
            raise UsageError(f"{argument} is outside the limit of {maximum:,}.")


def check_fields(settings: Any) -> None:
    """Checks every field of a settings object that is not None against its limits."""
    for field in dataclasses.fields(settings):
        if (value := getattr(settings, field.name)) is not None:
            check_field(field, value)
