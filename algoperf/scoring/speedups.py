"""Measures how much sooner one entry reaches the targets than another.

Unlike a score, a speed-up also counts times that are over four times the best.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from algoperf.scoring.times import Cell, CellKey

USUAL_BASELINES = ("prize_qualification_baseline", "baseline", "nadamw")


@dataclass(frozen=True)
class Speedup:
    """One entry's times beside those of a base entry."""

    times: dict[str, tuple[float, float]]  # The entry's time and the base's, by workload.
    base_caveats: list[str]  # Those of the base entry, such as "search edge", apply to it too.

    @property
    def time_ratio(self) -> float | None:
        """Returns g, the geometric mean of the entry's time divided by the base entry's.

        MLCommons' announcements quote 1 - g, and the written rules define 1 / g. It is None if the
        two have no workload to compare.
        """
        ratios = [time / base_time for time, base_time in self.times.values()]
        return statistics.geometric_mean(ratios) if ratios else None


def speedup(
    cells: Mapping[CellKey, Cell],
    pair: tuple[str, str],
    workloads: Sequence[str],
    budget_of: Callable[[str, str], float | None],
    base_caveats: list[str],
) -> Speedup:
    """Compares the first entry of `pair` with the second, on the workloads that either ran.

    A miss counts as the budget plus one second. If there is no budget, as when scoring by steps, a
    miss drops its workload from the comparison.
    """

    def time(entry: str, workload: str) -> float:
        cell, budget = cells.get((entry, workload)), budget_of(entry, workload)
        if cell is not None and cell.time < math.inf:
            return cell.time
        return math.inf if budget is None else budget + 1

    workloads_run = [w for w in workloads if any((entry, w) in cells for entry in pair)]
    times = {
        workload: (time(pair[0], workload), time(pair[1], workload)) for workload in workloads_run
    }
    return Speedup(
        {
            w: time_pair
            for w, time_pair in times.items()
            if 0 < min(time_pair) <= max(time_pair) < math.inf
        },
        base_caveats,
    )
