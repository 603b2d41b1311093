"""Finds each hyperparameter's scale and bounds: as the trials recorded them, or from the points."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from algoperf.records.discovery import printable
from algoperf.records.json_types import as_usable_number

_MIN_LOG_RATIO = 3  # Over a narrower span, the two scales look much the same.
_MAX_MAGNITUDE = 1e100  # Arithmetic on larger values might overflow.


@dataclass(frozen=True, kw_only=True)
class SearchRange:
    """The values over which one hyperparameter was searched."""

    name: str
    scale: Literal["log", "linear", "choice"]  # A choice is among values that are not numbers.
    low: float | None  # A choice has no bounds.
    high: float | None
    choices: tuple[str, ...] = ()  # The labels of a choice's values.
    is_inferred: bool  # The trials recorded no range, so this one comes from their points.

    @property
    def text(self) -> str:
        """Returns the range in words, as in "0.001 to 0.1, log scale"."""
        if self.scale == "choice":
            return f"one of {', '.join(self.choices)}"
        origin = ", inferred from the points" if self.is_inferred else ""
        return f"{self.low:.6g} to {self.high:.6g}, {self.scale} scale{origin}"


def label_of(value: Any) -> str:
    """Returns a hyperparameter's value as text, with all its digits."""
    return printable(value if isinstance(value, str) else json.dumps(value, sort_keys=True))


def varies(values: Sequence[Any]) -> bool:
    """Returns whether a hyperparameter took more than one value. NaN is the same as itself."""
    return any(value != values[0] and label_of(value) != label_of(values[0]) for value in values)


def range_of(name: str, values: Sequence[Any], recorded: Any) -> SearchRange:
    """Returns the range of a hyperparameter that took `values`.

    `recorded` is its entry in the search space. It is not used if some value lies outside it, as
    when an hparams.json has overridden the search.
    """
    recorded = recorded if isinstance(recorded, dict) else {}
    feasible = recorded.get("feasible_points")
    is_listed = isinstance(feasible, list) and all(value in feasible for value in values)
    values = recorded["feasible_points"] if is_listed else values
    if not all(map(_is_number, values)):
        choices = tuple(sorted(set(map(label_of, values))))
        return SearchRange(
            name=name,
            scale="choice",
            low=None,
            high=None,
            choices=choices,
            is_inferred=not is_listed,
        )
    low, high = (as_usable_number(recorded.get(end)) for end in ("min", "max"))
    if (
        low is not None
        and high is not None
        and -_MAX_MAGNITUDE < low <= min(values) <= max(values) <= high < _MAX_MAGNITUDE
    ):
        is_log = recorded.get("scaling") == "log" and low > 0
        is_inferred = False
    else:
        low, high, is_log, is_inferred = min(values), max(values), _looks_log(values), not is_listed
    return SearchRange(
        name=name, scale="log" if is_log else "linear", low=low, high=high, is_inferred=is_inferred
    )


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < _MAX_MAGNITUDE


def _looks_log(values: Sequence[float]) -> bool:
    """Returns whether the values are likelier as draws on a log scale than on a linear one."""
    points = np.unique(np.array(values, float))
    low, high = points[0], points[-1]
    if not 0 < _MIN_LOG_RATIO * low <= high:
        return False
    # The two densities are 1 / (x log(high / low)) and 1 / (high - low).
    logs = np.log(points)
    return bool(np.exp(logs.mean()) * (logs[-1] - logs[0]) < high - low)
