"""Provides the few helpers that the train step takes from neither the harness nor a library."""

import collections
from collections.abc import Mapping
from typing import Any


class UsageError(Exception):
    """Reports a mistake in how the submission sets up its optimizer."""


def make_hyperparameters(values: Mapping[str, Any]) -> Any:
    """Returns the values as a named tuple, which is how the harness passes hyperparameters."""
    return collections.namedtuple("Hyperparameters", list(values))(**values)
