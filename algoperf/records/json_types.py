"""Checks the values in a stored JSON file against the annotations of the class that holds them."""

import enum
import functools
import math
import types
import typing
from collections.abc import Mapping
from typing import Any

from algoperf.user_files import as_number

_MAX_INTEGER = 2**64  # No count or seed is larger, and far larger ones overflow a float.

annotations_of = functools.cache(typing.get_type_hints)


def fits(value: Any, annotation: Any) -> bool:
    """Returns whether a parsed value has the annotated type, with numbers of a usable size."""
    if annotation in (int, float):
        if type(value) is int:
            return abs(value) <= _MAX_INTEGER
        return annotation is float and isinstance(value, float) and math.isfinite(value)
    container, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if container in (types.UnionType, typing.Union):
        return any(fits(value, argument) for argument in arguments)
    if container is list:
        return isinstance(value, list) and all(fits(item, arguments[0]) for item in value)
    if container is dict:
        return isinstance(value, dict) and all(fits(item, arguments[1]) for item in value.values())
    if typing.is_typeddict(annotation):
        required = annotations_of(annotation)
        return isinstance(value, dict) and not misfits(dict.fromkeys(required) | value, required)
    if isinstance(annotation, enum.EnumMeta):
        return value in list(annotation)
    return annotation is Any or isinstance(value, annotation)


def as_usable_number(value: Any) -> float | None:
    """Returns the value as a number, or None if it is no number or has too many digits."""
    number = as_number(value)
    return number if fits(number, float) else None


def misfits(fields: Mapping[str, Any], annotations: Mapping[str, Any]) -> list[str]:
    """Returns the names of the fields that are present and do not fit their annotations."""
    return [
        name
        for name, annotation in annotations.items()
        if name in fields and not fits(fields[name], annotation)
    ]


def require_fit(fields: Mapping[str, Any], annotations: Mapping[str, Any]) -> None:
    """Raises a ValueError that names the first field which does not fit its annotation."""
    if names := misfits(fields, annotations):
        raise ValueError(f"{names[0]} cannot be {fields[names[0]]!r:.40}")
