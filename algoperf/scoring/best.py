"""Finds the best validation values within the budget, and scores them for --by=best.

A *cost* is a result turned so that lower is better, with infinity for none. A time to target is one
already. Costs let the medians and the resampling treat times and best values alike.
"""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from algoperf.rules.target import Target
from algoperf.scoring.benchmark import Benchmark
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.profiles import Scorer
from algoperf.scoring.times import Cell, CellKey, group_by_study

_MAX_VALUE = 1e100  # A larger value is as good as infinite, and sums of such might overflow.


@dataclass(frozen=True)
class BestCell:
    """One entry's best validation values on one workload: one cell of the table of best values."""

    target: Target
    studies: dict[str, float]  # The best of each study's trials, or NaN if none has a value.

    @property
    def costs(self) -> list[float]:
        return [cost_of(value, self.target) for value in self.studies.values()]

    @property
    def median(self) -> float:
        """Returns the median over the studies, in which a study with no value is the worst."""
        cost = statistics.median(self.costs)
        return -self.target.sign * cost if math.isfinite(cost) else math.nan

    @property
    def mean(self) -> float:
        """Returns the mean over the studies, which is NaN if any of them has no value."""
        return sum(self.studies.values()) / len(self.studies)

    @property
    def std(self) -> float:
        """Returns the sample standard deviation over the studies, which is NaN for one study."""
        if len(self.studies) == 1:
            return math.nan
        deviations = (value - self.mean for value in self.studies.values())
        return math.hypot(*deviations) / math.sqrt(len(self.studies) - 1)


def cost_of(value: float, target: Target) -> float:
    return math.inf if math.isnan(value) else -target.sign * value


def best_value(trial: TrialLog, benchmark: Benchmark, *, counts_late_evals: bool = False) -> float:
    """Returns a trial's best finite validation value within its budget, or NaN if it has none."""
    assert trial.curve is not None
    workload, values = trial.place.workload, trial.curve.validation
    budget = benchmark.budget_sec(workload, trial.ruleset) or math.inf
    values = values[
        (np.abs(values) < _MAX_VALUE) & (counts_late_evals | (trial.curve.seconds <= budget))
    ]
    sign = benchmark.targets[workload].validation.sign
    return sign * float((sign * values).max()) if len(values) else math.nan


def best_cells(
    trials: list[TrialLog], benchmark: Benchmark, cells: Mapping[CellKey, Cell]
) -> dict[CellKey, BestCell]:
    """Returns the best values of each entry on each workload, for the studies that `cells` has."""
    best = {}
    for key, groups in group_by_study(trials).items():
        target, studies = benchmark.targets[key[1]].validation, {}
        for name in cells[key].studies:
            values = (best_value(trial, benchmark) for trial in groups.get(name, ()))
            studies[name] = target.best([v for v in values if not math.isnan(v)] or [math.nan])
        best[key] = BestCell(target, studies)
    return best


class BestScorer(Scorer):
    """Scores the costs of best values, in place of times. Held-out variants do not count.

    An entry gets 1 / (1 + d) on a workload, where d is its distance from the best entry's value as
    a fraction of that value. Unlike a plain ratio, this keeps the order of values of any sign.
    """

    def ratios(self, times_SW: np.ndarray) -> np.ndarray:
        costs_SB = times_SW[..., list(map(self.workloads.index, self.base))]
        best_B = costs_SB.min(-2, keepdims=True)
        with np.errstate(invalid="ignore", over="ignore"):
            distances_SB = (costs_SB - best_B) / np.where(best_B == 0, 1, np.abs(best_B))
        return np.where(np.isinf(costs_SB), np.inf, 1 + distances_SB)

    def area(self, ratios_SB: np.ndarray) -> np.ndarray:
        return np.sort(1 / ratios_SB).mean(-1)
