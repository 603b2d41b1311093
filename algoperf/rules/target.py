"""The one definition of reaching a target, which the runner, suites and scoring all use."""

import math
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Target:
    """The value that a metric must reach for a trial to count."""

    metric: str
    value: float
    higher_is_better: bool

    @property
    def sign(self) -> int:
        """Returns 1 or -1: a value times this is higher when the value is better."""
        return 1 if self.higher_is_better else -1

    def is_beaten(self, measured: float) -> bool:
        """Returns whether `measured` is strictly better. Only such an eval ends a trial."""
        # Both comparisons are false for NaN.
        return measured > self.value if self.higher_is_better else measured < self.value

    def is_hit(self, measured: float, *, is_beaten: bool | None = None) -> bool:
        """Returns whether `measured` counts for a score: it is finite, and equal or better.

        A workload can decide for itself what beats its target. `is_beaten` passes on its answer.
        """
        if is_beaten is None:
            is_beaten = self.is_beaten(measured)
        return math.isfinite(measured) and (is_beaten or measured == self.value)

    def first_hit(self, values: Iterable[float]) -> int | None:
        """Returns the index of the first value that is a hit, or None."""
        return next((index for index, value in enumerate(values) if self.is_hit(value)), None)

    def best(self, values: Iterable[float]) -> float:
        """Returns the best of the values, in this metric's direction."""
        return max(values) if self.higher_is_better else min(values)
