"""Formats times, values and lists in the way that all of scoring's tables and sentences share."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are already formatted as text."""

    columns: list[str]
    rows: list[list[str]]


def format_time(value: float) -> str:
    """Formats a time or a step count, and writes an infinite one as "miss"."""
    if value == math.inf:
        return "miss"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_value(value: float) -> str:
    """Formats a value of a metric, and writes NaN as "none"."""
    return "none" if math.isnan(value) else f"{value:.6g}"


def listed(items: list[str], separator: str, limit: int) -> str:
    """Joins the first few items, each cut to a length that suits a caption, and counts the rest."""
    shown = [item if len(item) <= 90 else f"{item[:87]}..." for item in items[:limit]]
    rest = [f"and {len(items) - len(shown)} more"] if items[limit:] else []
    return separator.join(shown + rest)


def counted(number: int, singular: str, plural: str = "") -> str:
    """Returns a number with its noun, as in "1 study" or "3 trials"."""
    return f"{number} {singular if number == 1 else plural or singular + 's'}"
