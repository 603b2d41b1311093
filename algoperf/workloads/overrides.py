"""Parses --workload_config, and applies its settings to a task."""

import dataclasses
import types
import typing
from collections.abc import Mapping
from typing import Any, TypeVar

from algoperf.errors import UsageError, did_you_mean
from algoperf.user_files import as_number, read_json_or_file
from algoperf.workloads.task import Task

TaskT = TypeVar("TaskT", bound=Task)

_FLAG = "--workload_config"
# These settings only describe what the task's code does. Changing one would not change the code,
# so they cannot be overridden.
_FIXED = ("loss_type", "batch_size_name", "center_fractions", "accelerations")
# Within these limits, sums and ratios of settings overflow neither a float nor an array's index.
_LIMITS = {int: 1e15, float: 1e100}


def read_overrides(text: str | None) -> dict[str, Any]:
    """Parses the value of --workload_config: `tiny`, a JSON object, or a file that holds one."""
    if text is None:
        return {}
    if text == "tiny":
        return {"tiny": True}
    try:
        overrides = read_json_or_file(text, _FLAG)
    except UsageError as error:
        raise UsageError(f"{error}{did_you_mean(text, ['tiny'])}") from None
    if not isinstance(overrides, dict):
        raise UsageError(f'{_FLAG} must be tiny, or a JSON object such as {{"step_hint": 1000}}.')
    return overrides


def with_overrides(task: TaskT, overrides: Mapping[str, Any]) -> TaskT:
    """Returns a copy of the task with the overrides applied to it and to its model's config.

    `"tiny": true` applies the task's `tiny` settings first, and the other keys override those.
    """
    overrides = dict(overrides)
    if convert("tiny", overrides.pop("tiny", False), bool):
        overrides = dict(task.tiny) | overrides
    require_known(overrides, settable_names(task))
    try:
        model = None if task.model is None else _replace(task.model, overrides)
        new_task: TaskT = _replace(task, overrides, model=model)
    except ValueError as error:
        raise UsageError(f"{_FLAG}: {error}.") from None
    return new_task


def settable_names(task: Task) -> list[str]:
    """Returns the names of the task's settings that --workload_config can change."""
    return [name for name in task.settings() if name not in _FIXED]


def require_known(overrides: Mapping[str, Any], known: list[str]) -> None:
    """Raises UsageError if an override names a setting that is not in `known`."""
    for name in overrides:
        if name not in known:
            hint = did_you_mean(name, known) or f" It has: {', '.join(known)}."
            raise UsageError(f"{_FLAG}: this workload has no setting {name!r}.{hint}")


def _replace(config: Any, overrides: Mapping[str, Any], **other_fields: Any) -> Any:
    """Returns a copy of a dataclass, with those of the overrides that name its fields."""
    hints = typing.get_type_hints(type(config))
    values = {k: convert(k, value, hints[k]) for k, value in overrides.items() if k in hints}
    return dataclasses.replace(config, **values, **other_fields)


def convert(name: str, value: Any, hint: Any) -> Any:
    """Converts a JSON value to the type `hint` of the setting `name`, or raises UsageError."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        if value is None and types.NoneType in arguments:
            return None
        member_types = [member for member in arguments if member is not types.NoneType]
        return convert(
            name, value, member_types[-1] if isinstance(value, list | tuple) else member_types[0]
        )
    if origin is tuple:
        member_types = list(arguments)
        if isinstance(value, list | tuple):
            member_types = member_types[:1] * len(value) if ... in member_types else member_types
            if len(member_types) == len(value):
                return tuple(convert(name, *pair) for pair in zip(value, member_types, strict=True))
        expected = "a list" if ... in arguments else f"a list of {len(member_types)}"
    elif hint in (int, float):
        number = as_number(value)
        if number and not 1 / _LIMITS[float] <= abs(number) <= _LIMITS[hint]:
            raise UsageError(
                f"{_FLAG}: {name} is {value}, but unless it is 0 its size must be between "
                f"{1 / _LIMITS[float] if hint is float else 1:g} and {_LIMITS[hint]:g}."
            )
        if number is not None and (hint is float or number == int(number)):
            return number if hint is float else int(number)
        expected = "a number" if hint is float else "a whole number"
    elif hint in (bool, str) and not isinstance(value, hint):
        expected = "true or false" if hint is bool else "text"
    else:
        return value
    raise UsageError(f"{_FLAG}: {name} must be {expected}, not {value!r}.")
