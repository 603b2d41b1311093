"""Times our code beside a peer, and checks the ratio of the two against a limit.

A shared machine changes speed from one second to the next. So each round measures both sides back
to back, and the result is the median of the rounds' ratios. docs/performance.md gives the rule by
which each limit is set.
"""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True, kw_only=True)
class Limit:
    """The worst ratio that passes, and the ratio that the project aims for, if there is one.

    A ratio past `bound` is a regression and fails. One that only misses `goal` is reported.
    """

    bound: float
    goal: float | None
    higher_is_better: bool

    def is_within(self, ratio: float, threshold: float) -> bool:
        return ratio >= threshold if self.higher_is_better else ratio <= threshold

    def verdict(self, ratio: float) -> str:
        """Says in words how the ratio stands to the bound and the goal."""
        limit = f"at {'least' if self.higher_is_better else 'most'} {self.bound:g}"
        if not self.is_within(ratio, self.bound):
            return f"FAILED (must be {limit})"
        if self.goal is not None and not self.is_within(ratio, self.goal):
            return f"ok ({limit}), but misses the goal of {self.goal:g}"
        return f"ok ({limit})"


def at_most(bound: float, goal: float | None = None) -> Limit:
    return Limit(bound=bound, goal=goal, higher_is_better=False)


def at_least(bound: float, goal: float | None = None) -> Limit:
    return Limit(bound=bound, goal=goal, higher_is_better=True)


def time_rounds(
    sides: Sequence[Callable[[], object]],
    rounds: int,
    clock: Callable[[], float] = time.perf_counter,
) -> np.ndarray:
    """Calls the sides in turn, and returns their seconds with a row for each side.

    There is a column for each round. One more round comes first as a warm-up, and is left out.
    """
    seconds = np.empty((len(sides), 1 + rounds))
    for round_number in range(1 + rounds):
        for side_number, side in enumerate(sides):
            start = clock()
            side()
            seconds[side_number, round_number] = clock() - start
    return seconds[:, 1:]


def spread(ratios: np.ndarray) -> float:
    """Returns half the width of the median's 95% bootstrap interval, as a share of the median."""
    resamples = np.random.default_rng(0).choice(ratios, (2000, len(ratios)))
    low, high = np.percentile(np.median(resamples, axis=1), [2.5, 97.5])
    return float((high - low) / 2 / np.median(ratios))


def check(title: str, measured: ArrayLike, baseline: ArrayLike, unit: str, limit: Limit) -> bool:
    """Prints the median ratio of `measured` to `baseline`, and returns whether it passes.

    Each side has one positive value for each round. Anything else means that nothing was measured,
    and ends the benchmark with an error.
    """
    sides = np.array([measured, baseline], float).reshape(2, -1)
    if not (sides.size and np.isfinite(sides).all() and (sides > 0).all()):
        sys.exit(f"{title}: nothing was measured. The two sides gave {sides.tolist()}.")
    ratios = sides[0] / sides[1]
    ratio = float(np.median(ratios))
    rounds = f"+-{spread(ratios):.1%} in {len(ratios)} rounds" if len(ratios) > 1 else "in 1 round"
    medians = " against ".join(f"{np.median(side):.4g}" for side in sides)
    print(title)
    print(f"    {medians} {unit}, ratio {ratio:.3g} {rounds}: {limit.verdict(ratio)}", flush=True)
    return limit.is_within(ratio, limit.bound)
