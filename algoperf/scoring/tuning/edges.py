"""Finds out whether the best points of a search lie at an edge, and proposes a wider range."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from algoperf.scoring.tuning.ranges import SearchRange

_MIN_VALUES = 3  # Of two values, the better one is always at an edge.
_EDGE_SHARE = 0.1  # A point is at an edge if no more than this share of the values lie beyond it.
_MIN_LOG_WIDENING, _MAX_LOG_WIDENING = 3, 100
_LEARNING_RATE = re.compile(r"(?i)(base_|peak_|max_|init_|initial_)?(learning_?rate|lr|step_?size)")
_FRACTION = re.compile(r"(?i)beta|^b\d$|momentum|dropout|smoothing|warmup|ema_decay")


@dataclass(frozen=True, kw_only=True)
class Edge:
    """A hyperparameter whose best value lies at an edge of the values that were tried."""

    search_range: SearchRange
    side: Literal["low", "high"]
    best_value: float
    wider: tuple[float, float] | None  # None if most of the range on that side is still untried.

    @property
    def name(self) -> str:
        return self.search_range.name

    @property
    def text(self) -> str:
        """Returns the finding and the advice, to follow the names of the entry and workload."""
        finding = (
            f"the best {self.name}, {self.best_value:.4g}, is at the {self.side} edge of the "
            f"values tried (range: {self.search_range.text})"
        )
        if self.wider is None:
            return f"{finding}. The range goes well beyond it, so run more trials"
        return f"{finding}. Try {self.wider[0]:.6g} to {self.wider[1]:.6g}"


def is_learning_rate(name: str) -> bool:
    return _LEARNING_RATE.fullmatch(name) is not None


def edge_of(
    search_range: SearchRange,
    values: Sequence[float],
    ranks: Sequence[float],
    diverged: Sequence[bool],
) -> Edge | None:
    """Returns the edge at which all the best points lie, unless nothing can lie beyond it.

    The sequences have an item for each distinct point of the search. A lower rank is better.
    """
    distinct_values, best_rank = set(values), min(ranks)
    if len(distinct_values) < _MIN_VALUES:
        return None
    best_values = [value for value, rank in zip(values, ranks, strict=True) if rank == best_rank]
    failures = {value for value, has_diverged in zip(values, diverged, strict=True) if has_diverged}
    for sign in (1, -1):
        best_value = sign * min(sign * value for value in best_values)
        beyond = {value for value in distinct_values if sign * value > sign * best_value}
        # A divergence beyond the best point shows that the search went far enough.
        if len(beyond) > _EDGE_SHARE * len(distinct_values) or beyond & failures:
            continue
        are_whole = all(isinstance(value, int) for value in values)
        return _edge(search_range, sign, best_value, are_whole)
    return None


def _edge(search_range: SearchRange, sign: int, best_value: float, are_whole: bool) -> Edge | None:
    """Returns the edge on the side of `sign` with its advice, or None at a limit such as 0."""
    low, high = search_range.low, search_range.high
    assert low is not None
    assert high is not None
    is_log, bound = search_range.scale == "log", high if sign > 0 else low
    middle = math.sqrt(low) * math.sqrt(high) if is_log else (low + high) / 2
    if is_log:
        half_span = math.sqrt(high) / math.sqrt(low)
        new_bound = bound * min(max(half_span, _MIN_LOG_WIDENING), _MAX_LOG_WIDENING) ** sign
    else:
        new_bound = bound + sign * (high - low) / 2
    new_bound = _within_limits(search_range.name, bound, new_bound)
    if are_whole:
        new_bound = math.ceil(new_bound) if sign > 0 else max(math.floor(new_bound), min(bound, 1))
    if new_bound == bound:
        return None
    wider = (low, new_bound) if sign > 0 else (new_bound, high)
    return Edge(
        search_range=search_range,
        side="high" if sign > 0 else "low",
        best_value=best_value,
        wider=wider if sign * best_value >= sign * middle else None,
    )


def _within_limits(name: str, bound: float, new_bound: float) -> float:
    """Returns a new bound that is rounded, keeps its sign, and stays below 1 for a fraction."""
    if bound >= 0 >= new_bound:
        return float(f"{bound / 10:.2g}")
    if _FRACTION.search(name) and bound <= 1 <= new_bound:
        return 1 - float(f"{(1 - bound) / 10:.1g}")
    digits = 1 - math.floor(math.log10(min(abs(new_bound - bound), abs(new_bound)) or 1))
    return round(new_bound, digits)
