"""Gathers each entry's trials on each workload as a search, and says what the search shows."""

import collections
import math
import statistics
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from algoperf.records.discovery import printable
from algoperf.rules.target import Target
from algoperf.scoring import times
from algoperf.scoring.benchmark import Benchmark
from algoperf.scoring.best import cost_of
from algoperf.scoring.endings import Ending, Reason, ending_of
from algoperf.scoring.formatting import counted
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.options import ScoringOptions
from algoperf.scoring.tuning.best_of_k import BestOfK, best_of_k
from algoperf.scoring.tuning.edges import Edge, edge_of, is_learning_rate
from algoperf.scoring.tuning.effects import Effect, effect_of
from algoperf.scoring.tuning.ranges import SearchRange, label_of, range_of, varies

_TIE = 1.01  # Times within this factor of each other differ by no more than the clock's noise.


@dataclass(frozen=True, kw_only=True)
class TrialResult:
    """One trial of a search: its hyperparameters, and how it did."""

    trial: TrialLog
    hyperparameters: dict[str, Any]
    time: float  # Its seconds to the target, or its steps under --by=steps. Infinite for a miss.
    ending: Ending  # This has its best validation value.


class _Point(NamedTuple):
    """One distinct set of hyperparameters, which several studies may have tried."""

    values: dict[str, Any]
    rank: float  # The mean rank of its trials among all of the search's. Lower is better.
    has_diverged: bool


@dataclass(frozen=True, kw_only=True)
class Search:
    """One entry's trials on one workload, over all its studies, and what they say of its tuning."""

    entry: str
    workload: str
    target: Target
    results: list[TrialResult]
    ranks_by_best: bool  # Whether trials compare by their best value alone, as under --by=best.

    @cached_property
    def ranges(self) -> dict[str, SearchRange]:
        """The range of each hyperparameter that varies. Constants are left out."""
        if not self._points:
            return {}
        spaces = [result.trial.origin.search_ranges for result in self.results]
        recorded = spaces[0] if all(space == spaces[0] for space in spaces) else {}
        columns = {
            name: self._values_of(name)
            for name in self._points[0].values
            if all(name in point.values for point in self._points)
        }
        return {
            name: range_of(name, values, recorded.get(name))
            for name, values in columns.items()
            if varies(values)
        }

    @cached_property
    def effects(self) -> dict[str, Effect]:
        """How closely the results follow each hyperparameter that varies, the closest first."""
        effects = sorted(map(self._effect_of, self.ranges), key=lambda effect: -effect.explained)
        return {effect.name: effect for effect in effects}

    @cached_property
    def edges(self) -> list[Edge]:
        """The hyperparameters whose best value lies at an edge, where that is no mere chance.

        The best of five random points has the highest or lowest value of two in five
        hyperparameters. So an edge counts only for the learning rate, which always matters, for a
        hyperparameter that is the only one to vary, or if the results clearly improve towards it.
        """
        ranks, diverged = [p.rank for p in self._points], [p.has_diverged for p in self._points]
        edges = (
            edge_of(search_range, self._values_of(name), ranks, diverged)
            for name, search_range in self.ranges.items()
            if search_range.scale != "choice"
        )
        return [edge for edge in edges if edge and self._is_telling(edge)]

    @cached_property
    def best_of_k(self) -> list[BestOfK]:
        """What a study would find with 1, 2 and more of its trials.

        A trial with no value counts as the worst value of the search.
        """
        endings = collections.defaultdict(list)
        for result in self.results:
            endings[result.trial.place.study].append(result.ending)
        costs = [[cost_of(e.best, self.target) for e in study] for study in endings.values()]
        worst = max((c for study in costs for c in study if c < math.inf), default=math.nan)
        values = [[-self.target.sign * min(worst, c) for c in sorted(study)] for study in costs]
        hits = [sum(e.reason is Reason.REACHED for e in study) for study in endings.values()]
        return best_of_k(values, hits)

    @property
    def point_count(self) -> int:
        """Returns the number of distinct points that have a result."""
        return len(self._points)

    @property
    def verdict(self) -> str:
        """Returns sentences on which hyperparameters matter, as far as the points can show."""
        if not self.ranges:
            return "No hyperparameter varies among these trials, or none was recorded."
        points = counted(self.point_count, "point")
        findings = [f"{e.name} {e.text}" for e in self.effects.values() if e.matters]
        if not findings:
            return (
                f"With {points}, no hyperparameter's effect can be told from chance. That does "
                "not mean that none matters."
            )
        others = " They cannot tell for the others." if len(findings) < len(self.ranges) else ""
        return f"The {points} show that {', and that '.join(findings)}.{others}"

    def edge_of(self, name: str) -> Edge | None:
        return next((edge for edge in self.edges if edge.name == name), None)

    def _is_telling(self, edge: Edge) -> bool:
        if is_learning_rate(edge.name) or len(self.ranges) == 1:
            return True
        effect = self._effect_of(edge.name)
        return effect.matters and effect.direction == (1 if edge.side == "high" else -1)

    def _effect_of(self, name: str) -> Effect:
        ranks = [point.rank for point in self._points]
        return effect_of(self.ranges[name], self._values_of(name), ranks, len(self.ranges))

    def _values_of(self, name: str) -> list[Any]:
        return [point.values[name] for point in self._points]

    @cached_property
    def _points(self) -> list[_Point]:
        """The distinct points. A failed or unfinished trial says nothing about its point."""
        results = [
            result
            for result in self.results
            if result.hyperparameters
            and result.ending.reason not in (Reason.FAILED, Reason.UNFINISHED)
        ]
        groups = collections.defaultdict(list)
        for rank, result in self._ranked(results):
            groups[label_of(result.hyperparameters)].append((rank, result))
        return [
            _Point(
                values=group[0][1].hyperparameters,
                rank=statistics.fmean(rank for rank, _ in group),
                has_diverged=any(result.ending.reason is Reason.DIVERGED for _, result in group),
            )
            for _, group in sorted(groups.items())
        ]

    def _ranked(self, results: list[TrialResult]) -> list[tuple[int, TrialResult]]:
        """Returns the results with their ranks, best first. Equally good ones share a rank.

        Hits come first, by their time, since a trial that stops at the target has no telling best
        value. Then come misses by their best value, and last the diverged, by how long they lasted.
        """

        def badness(result: TrialResult) -> tuple[int, float]:
            ending = result.ending
            if not self.ranks_by_best and ending.reason is Reason.REACHED:
                return 0, result.time
            if not self.ranks_by_best and ending.diverged_at_step is not None:
                return 2, -ending.diverged_at_step
            return 1, cost_of(ending.best, self.target)

        ranked: list[tuple[int, TrialResult]] = []
        rank, limit = 0, (-1, 0.0)
        for result in sorted(results, key=badness):
            if (key := badness(result)) > limit:
                rank, limit = len(ranked), (0, _TIE * key[1]) if key[0] == 0 else key
            ranked.append((rank, result))
        return ranked


def searches_of(
    trials: list[TrialLog], benchmark: Benchmark, options: ScoringOptions
) -> dict[times.CellKey, Search]:
    """Returns a search for each entry and workload that has at least one eval file.

    One with a beaten trial is left out whole, since its other trials are no fair sample of it.
    """

    def result_of(trial: TrialLog) -> TrialResult:
        row = times.counted_hit(trial, benchmark, options.procedure)
        return TrialResult(
            trial=trial,
            hyperparameters={printable(k): v for k, v in trial.facts.hyperparameters.items()},
            time=math.inf if row is None else times.time_at(trial, row, options.by),
            ending=ending_of(trial, benchmark, options),
        )

    return {
        (entry, workload): Search(
            entry=entry,
            workload=workload,
            target=benchmark.targets[workload].validation,
            results=[result_of(trial) for study in studies.values() for trial in study],
            ranks_by_best=options.by == "best",
        )
        for (entry, workload), studies in times.group_by_study(trials).items()
        if not any(trial.was_beaten for study in studies.values() for trial in study)
    }
