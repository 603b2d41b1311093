"""A leaderboard, and all that can be asked of it."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from algoperf.errors import UsageError, did_you_mean
from algoperf.scoring import profiles, speedups, uncertainty
from algoperf.scoring.benchmark import Benchmark
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.notes import Notes
from algoperf.scoring.options import ScoringOptions
from algoperf.scoring.times import Cell, CellKey
from algoperf.scoring.uncertainty import DEFAULT_REPLICATES, MAX_REPLICATES


@dataclass(frozen=True, kw_only=True, repr=False)
class Board:
    """docs/scoring.md lists its public members. Each mapping has the entries best first."""

    options: ScoringOptions
    benchmark: Benchmark
    trials: list[TrialLog]
    cells: dict[CellKey, Cell]
    notes: Notes = field(default_factory=Notes)

    def __repr__(self) -> str:
        return f"Board({self.title}: {self.scores})"

    @property
    def title(self) -> str:
        count = len(self.benchmark.base)
        workloads = self.benchmark.base[0] if count == 1 else f"{count} workloads"
        return (
            f"Rules {self.benchmark.rules.version} ({self.options.procedure} procedure), scored "
            f"by {self.options.by} on {workloads}"
        )

    @cached_property
    def scorer(self) -> profiles.Scorer:
        benchmark, exact = self.benchmark, self.options.integral == "exact"
        return profiles.Scorer(workloads=benchmark.scored, held_out=benchmark.held_out, exact=exact)

    @cached_property
    def scores(self) -> dict[str, float]:
        names = sorted(
            {trial.place.submission for trial in self.trials} | {entry for entry, _ in self.cells}
        )
        scores = self.scorer.scores(self._times(names)).tolist()
        return dict(sorted(zip(names, scores, strict=True), key=lambda item: -item[1]))

    @property
    def entries(self) -> list[str]:
        return list(self.scores)

    @property
    def ranks(self) -> dict[str, int]:
        return self._by_entry(profiles.ranks(np.array(list(self.scores.values()))))

    @property
    def times(self) -> dict[str, dict[str, float]]:
        """Medians over studies, before any elimination. A workload that was not run is absent."""
        return {
            entry: {workload: cell.time for workload, cell in self.cells_of(entry).items()}
            for entry in self.scores
        }

    @property
    def study_times(self) -> dict[str, dict[str, dict[str, float]]]:
        return {
            entry: {
                workload: {name: study.time for name, study in cell.studies.items()}
                for workload, cell in self.cells_of(entry).items()
            }
            for entry in self.scores
        }

    @cached_property
    def ratios(self) -> dict[str, dict[str, float]]:
        """To the best time on each base workload, after the eliminations."""
        rows = self._by_entry(self.scorer.ratios(self._times(self.entries)))
        return {entry: dict(zip(self.scorer.base, row, strict=True)) for entry, row in rows.items()}

    @property
    def profiles(self) -> dict[str, list[float]]:
        """At each of `profiles.TAUS`."""
        return self._by_entry(profiles.profile(self.scorer.ratios(self._times(self.entries))))

    def cells_of(self, entry: str) -> dict[str, Cell]:
        return {w: self.cells[entry, w] for w in self.scorer.workloads if (entry, w) in self.cells}

    def bootstrap(
        self, replicates: int = DEFAULT_REPLICATES, seed: int = 0
    ) -> dict[str, uncertainty.Bootstrap]:
        if not 0 < replicates <= MAX_REPLICATES:
            raise UsageError(
                f"The bootstrap takes 1 to {MAX_REPLICATES:,} replicates, not {replicates}."
            )
        studies = {
            entry: [list(times.get(w, {}).values()) for w in self.scorer.workloads]
            for entry, times in self.study_times.items()
        }
        return uncertainty.bootstrap(studies, self.scorer, replicates, seed)

    def without_each_workload(self) -> dict[str, dict[str, float]]:
        """The scores with each base workload left out."""
        dropped = uncertainty.without_each_workload(self._times(self.entries), self.scorer)
        return {workload: self._by_entry(scores) for workload, scores in dropped.items()}

    def swaps_without_each_entry(self) -> list[tuple[str, str, str]]:
        """(left out, overtaken, overtaker), since a score depends on who else has entered."""
        names = self.entries
        swaps = uncertainty.swaps_without_each_entry(self._times(names), self.scorer)
        return [
            (names[left_out], names[overtaken], names[overtaker])
            for left_out, overtaken, overtaker in swaps
        ]

    def baseline(self, name: str | None = None) -> str:
        """The named entry, or else one that is named like a baseline, or else the leader."""
        baselines = (baseline for baseline in speedups.USUAL_BASELINES if baseline in self.scores)
        return self.entry(name) if name else next(baselines, self.entries[0])

    def entry(self, name: str) -> str:
        if name not in self.scores:
            hint = did_you_mean(name, self.scores) or f" There are: {', '.join(self.scores)}."
            raise UsageError(f"There is no submission {name!r}.{hint}")
        return name

    def speedups(self, base: str | None = None) -> dict[str, speedups.Speedup]:
        rulesets = {trial.place.submission: trial.ruleset for trial in self.trials if trial.ruleset}

        def budget_of(entry: str, workload: str) -> float | None:
            in_seconds = self.options.by == "time"
            return self.benchmark.budget_sec(workload, rulesets.get(entry)) if in_seconds else None

        base = self.baseline(base)
        return {
            entry: speedups.speedup(self.cells, (entry, base), self.benchmark.base, budget_of)
            for entry in self.scores
        }

    def _times(self, names: list[str]) -> np.ndarray:
        cells = ([self.cells.get((name, w)) for w in self.scorer.workloads] for name in names)
        return np.array([[cell.time if cell else math.inf for cell in row] for row in cells])

    def _by_entry(self, values: np.ndarray) -> dict[str, Any]:
        return dict(zip(self.scores, values.tolist(), strict=True))
