"""Dataclass fields that are also flags. `cli/flags.py` parses them."""

import dataclasses
from typing import Any

from algoperf.errors import UsageError, did_you_mean

REQUIRED: Any = dataclasses.MISSING


def flag(default: Any, help: str, **limits: Any) -> Any:
    """`limits` may hold `choices`, a `minimum`, its name as a `positional`, or `url=True`."""
    return dataclasses.field(default=default, metadata={"help": help, **limits})


def same_flag(settings: type, name: str, default: Any = None) -> Any:
    """Another command's flag, perhaps with another `default`."""
    (field,) = (field for field in dataclasses.fields(settings) if field.name == name)
    return dataclasses.field(default=default or field.default, metadata=field.metadata)


def check_field(field: dataclasses.Field[Any], value: Any) -> None:
    typed = f"--{field.name}={value}"
    if (choices := field.metadata.get("choices")) and value not in choices:
        if str(value) in choices:
            raise UsageError(f"{field.name} must be the text {str(value)!r}, not a number.")
        hint = did_you_mean(str(value).lower(), choices)
        raise UsageError(f"{typed} must be one of {', '.join(choices)}.{hint}")
    if "minimum" in field.metadata and value < field.metadata["minimum"]:
        raise UsageError(f"{typed} must be at least {field.metadata['minimum']}.")


def check_fields(settings: Any) -> None:
    for field in dataclasses.fields(settings):
        if (value := getattr(settings, field.name)) is not None:
            check_field(field, value)
