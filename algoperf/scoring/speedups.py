"""How much sooner one entry reaches the targets than another, with no eliminations."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from algoperf.scoring.times import Cell, CellKey

USUAL_BASELINES = ("prize_qualification_baseline", "baseline", "nadamw")


@dataclass(frozen=True)
class Speedup:
    times: dict[str, tuple[float, float]]  # By workload: the entry's and the base's.

    @property
    def time_ratio(self) -> float | None:
        """g, a geometric mean. Announcements quote 1 - g, and the written rules 1 / g."""
        ratios = [time / base_time for time, base_time in self.times.values()]
        return statistics.geometric_mean(ratios) if ratios else None


def speedup(
    cells: Mapping[CellKey, Cell],
    pair: tuple[str, str],
    workloads: Sequence[str],
    budget_of: Callable[[str, str], float | None],
) -> Speedup:
    """A miss takes the budget and a second. With no budget, as in steps, it drops the workload."""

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
        }
    )
