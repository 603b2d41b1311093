"""Makes the table that --profile logs."""

import collections
import math
from dataclasses import dataclass

WHOLE = "Train"  # The title of the row for whole trials, of which the others are shares.


@dataclass
class _Spans:
    """Keeps the sums from which the mean and the spread of one phase's lengths follow."""

    calls: int = 0
    total: float = 0.0
    squares: float = 0.0


class Profile:
    """Collects how often each phase of the clock ran, and for how long."""

    def __init__(self) -> None:
        self._spans: dict[str, _Spans] = collections.defaultdict(_Spans)

    def add(self, title: str, seconds: float) -> None:
        spans = self._spans[title]
        spans.calls += 1
        spans.total += seconds
        spans.squares += seconds**2

    def table(self) -> str:
        """Returns a row of text for each phase, the longest first."""
        lines = [f"{'':24}{'mean (s)':>12}{'std (s)':>12}{'calls':>10}{'total (s)':>12}{'%':>7}"]
        for title, spans in sorted(self._spans.items(), key=lambda item: -item[1].total):
            mean = spans.total / spans.calls
            std = math.sqrt(max(0, spans.squares / spans.calls - mean**2))
            share = 100 * spans.total / self._spans[WHOLE].total
            figures = f"{mean:12.6f}{std:12.6f}{spans.calls:10}{spans.total:12.3f}{share:7.1f}"
            lines.append(f"{title:24}{figures}")
        return "\n".join(lines)
