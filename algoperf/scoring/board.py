"""Defines `Board`, the leaderboard that `scoring.score` returns."""

import html
import itertools
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from algoperf.errors import UsageError, did_you_mean
from algoperf.rows import Rows
from algoperf.scoring import best, pooling, profiles, speedups, uncertainty
from algoperf.scoring.benchmark import Benchmark
from algoperf.scoring.bounds import ScoreRange
from algoperf.scoring.caveats import Caveat
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.notes import Notes
from algoperf.scoring.options import ScoringOptions
from algoperf.scoring.times import Cell, CellKey, group_by_study, step_outliers, times_to_target
from algoperf.scoring.tuning.searches import Search, searches_of
from algoperf.scoring.uncertainty import DEFAULT_REPLICATES, MAX_REPLICATES


@dataclass(frozen=True, kw_only=True, repr=False)
class Board:
    r"""A leaderboard: each entry's score, the times behind it, and how certain it is.

    Get one from `scoring.score`. An *entry* is a submission on the leaderboard. Each mapping lists
    the best entry first. Times are in seconds, or in steps under `by="steps"`. A *miss*, which is
    a failure to reach the target, is `math.inf`. Under `by="best"`, the scores come from
    `best_values`, and the times, ratios, profiles and speed-ups are still those of seconds.

    The public members are `entries`, `scores`, `ranks`, `times`, `study_times`, `ratios`,
    `profiles`, `best_values`, `relaxed`, `score_ranges`, `notes`, `caveats`, `bootstrap`,
    `without_each_workload`, `swaps_without_each_entry` and `speedups`.

    Attributes:
        notes: Warnings about the scores, such as missing or unofficial trials. Read them before
            you trust a score. It is a list in which each note has a `text`, and a tuple of
            `details` that name the trials or entries. `notes.as_text()` formats them all.
        relaxed: The board with the eased targets of `target_relaxations`, if that is set.
        score_ranges: While the folder's suite has jobs left, the `low` and the `high` end of the
            score that each entry can end with. It is empty otherwise, and under `by="best"`.

    Example:
        >>> import pathlib, tempfile
        >>> from algoperf import scoring
        >>> with tempfile.TemporaryDirectory() as results:
        ...     for name, seconds in (("baseline", 4), ("mine", 3)):
        ...         trial = pathlib.Path(results, name, "study_0/digits_jax/trial_1")
        ...         trial.mkdir(parents=True)
        ...         log = f"global_step,score,validation/accuracy\n100,{seconds},0.985\n"
        ...         _ = (trial / "eval_measurements.csv").write_text(log)
        ...     board = scoring.score(results)
        >>> board.ranks
        {'mine': 1, 'baseline': 2}
        >>> round(board.speedups(base="baseline")["mine"].time_ratio, 2)
        0.75
        >>> board.best_values["mine"]
        {'digits': 0.985}
        >>> board.notes[-1].details[-1]
        'mine has evals only for trial 1 in study_0 of digits'
    """

    options: ScoringOptions
    benchmark: Benchmark
    trials: list[TrialLog]
    cells: dict[CellKey, Cell]
    notes: Notes = field(default_factory=Notes)
    relaxed: "Board | None" = None
    score_ranges: dict[str, ScoreRange] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Board({self.title}: {self.scores})"

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Yields a row for each entry, so that `pandas.DataFrame(board)` is the leaderboard.

        Each workload's column has the entry's time, or its best value under `by="best"`.
        """
        results = self.best_values if self.options.by == "best" else self.times
        ranks, caveats = self.ranks, self.caveats
        for entry, score in self.scores.items():
            row = {"rank": ranks[entry], "submission": entry, "score": score}
            yield row | results[entry] | {"caveats": "; ".join(caveats[entry])}

    def _repr_html_(self) -> str:
        """Returns the leaderboard and its notes as HTML, for Jupyter to display."""
        title, notes = html.escape(self.title), html.escape(self.notes.as_text())
        details = f"<details><summary>Notes on these scores</summary><pre>{notes}</pre></details>"
        return f"<p>{title}</p>{Rows(self)._repr_html_()}{details if self.notes else ''}"

    @property
    def title(self) -> str:
        """Returns a heading that names the rules, the procedure, the measure and the workloads.

        It ends in "unofficial" if any of the results is.
        """
        is_unofficial = any(note.caveat is Caveat.UNOFFICIAL for note in self.notes)
        count = len(self.benchmark.base)
        workloads = self.benchmark.base[0] if count == 1 else f"{count} workloads"
        measure = "best value" if self.options.by == "best" else self.options.by
        return (
            f"Rules {self.benchmark.rules.version} ({self.options.procedure} procedure), scored "
            f"by {measure} on {workloads}{', unofficial' if is_unofficial else ''}"
        )

    @property
    def caveats(self) -> dict[str, list[str]]:
        """The labels of the caveats on each entry's score, such as "unofficial" or "damaged".

        The notes give the details.
        """
        return {
            entry: [caveat.label for caveat, names in self.marked_entries.items() if entry in names]
            for entry in self.scores
        }

    @cached_property
    def marked_entries(self) -> dict[Caveat, list[str]]:
        """The entries that each caveat applies to, with the most serious caveat first."""
        marked: dict[Caveat | None, set[str]] = {}
        for note in self.notes:
            marked.setdefault(note.caveat, set()).update(note.entries or self.scores)
        return {c: [e for e in self.scores if e in marked[c]] for c in Caveat if c in marked}

    @cached_property
    def scorer(self) -> profiles.Scorer:
        benchmark, exact = self.benchmark, self.options.integral == "exact"
        return profiles.Scorer(workloads=benchmark.scored, held_out=benchmark.held_out, exact=exact)

    @cached_property
    def ranking_scorer(self) -> profiles.Scorer:
        """What turns costs into scores. It is `scorer`, except under --by=best."""
        return best.BestScorer(**vars(self.scorer)) if self.options.by == "best" else self.scorer

    @cached_property
    def scored_trials(self) -> list[TrialLog]:
        """The trials of the scored workloads that have an eval file."""
        scored = set(self.benchmark.scored)
        return [trial for trial in self.trials if trial.curve and trial.place.workload in scored]

    @cached_property
    def study_counts(self) -> dict[str, int]:
        """The most studies with evals that each entry has on a workload, unless it is published."""
        counts = {trial.place.submission: 0 for trial in self.trials}
        for (entry, _), studies in group_by_study(self.scored_trials).items():
            counts[entry] = max(counts[entry], len(studies))
        return counts

    @cached_property
    def searches(self) -> dict[CellKey, Search]:
        return searches_of(self.scored_trials, self.benchmark, self.options)

    @cached_property
    def best_cells(self) -> dict[CellKey, best.BestCell]:
        return best.best_cells(self.scored_trials, self.benchmark, self.cells)

    @cached_property
    def step_outliers(self) -> dict[str, list[str]]:
        """The workloads on which each entry took suspiciously few steps, whatever --by is."""
        by_steps = replace(self.options, by="steps", against=None)
        cells = times_to_target(self.scored_trials, self.benchmark, by_steps)
        return step_outliers(cells, self.benchmark.scored)

    def with_benchmark(self, benchmark: Benchmark) -> "Board":
        """Returns the board of the same trials under other targets, with a copy of the notes."""
        cells = times_to_target(self.trials, benchmark, self.options)
        notes = Notes(self.notes)
        return replace(
            self, benchmark=benchmark, cells=cells, notes=notes, relaxed=None, score_ranges={}
        )

    @cached_property
    def scores(self) -> dict[str, float]:
        """Each entry's score, from 0 to 1."""
        names = sorted(
            {trial.place.submission for trial in self.trials} | {entry for entry, _ in self.cells}
        )
        scores = self.ranking_scorer.scores(self._costs(names)).tolist()
        return dict(sorted(zip(names, scores, strict=True), key=lambda item: -item[1]))

    @property
    def entries(self) -> list[str]:
        """The names of the entries, best first."""
        return list(self.scores)

    @property
    def ranks(self) -> dict[str, int]:
        """Each entry's rank, from 1. Entries with equal scores share a rank."""
        return self._by_entry(profiles.ranks(np.array(list(self.scores.values()))))

    @property
    def times(self) -> dict[str, dict[str, float]]:
        """Each entry's time to target on each workload, as the median over its studies.

        These are the times before the rules eliminate slow ones. A workload that an entry did not
        run is absent.
        """
        return {
            entry: {workload: cell.time for workload, cell in self.cells_of(entry).items()}
            for entry in self.scores
        }

    @property
    def study_times(self) -> dict[str, dict[str, dict[str, float]]]:
        """The time of each study's best trial, by entry, workload and study."""
        return {
            entry: {
                workload: {name: study.time for name, study in cell.studies.items()}
                for workload, cell in self.cells_of(entry).items()
            }
            for entry in self.scores
        }

    @property
    def best_values(self) -> dict[str, dict[str, float]]:
        """Each entry's best validation value within the budget, as the median over its studies.

        It is NaN if there is no such value. A workload that an entry did not run is absent.
        """
        cells, workloads = self.best_cells, self.benchmark.scored
        return {
            e: {w: cells[e, w].median for w in workloads if (e, w) in cells} for e in self.scores
        }

    @cached_property
    def ratios(self) -> dict[str, dict[str, float]]:
        """Each entry's time on each base workload, divided by the best entry's.

        A time that the rules eliminate has an infinite ratio, as a miss has.
        """
        rows = self._by_entry(self.scorer.ratios(self._times(self.entries)))
        return {entry: dict(zip(self.scorer.base, row, strict=True)) for entry, row in rows.items()}

    @cached_property
    def eliminated(self) -> dict[str, list[str]]:
        """The workloads on which each entry has a time that the rules count as a miss."""
        times_SW = self._times(self.entries)
        rows = self._by_entry(self.scorer.counted_times(times_SW) != times_SW)
        return {e: list(itertools.compress(self.scorer.workloads, row)) for e, row in rows.items()}

    @property
    def profiles(self) -> dict[str, list[float]]:
        """Each entry's performance profile, at each τ in `numpy.linspace(1, 4, 100)`.

        The profile at τ is the share of workloads on which the entry's ratio is at most τ.
        """
        return self._by_entry(profiles.profile(self.scorer.ratios(self._times(self.entries))))

    def cells_of(self, entry: str) -> dict[str, Cell]:
        """Returns an entry's results on the scored workloads that it ran."""
        return {w: self.cells[entry, w] for w in self.scorer.workloads if (entry, w) in self.cells}

    def bootstrap(
        self, replicates: int = DEFAULT_REPLICATES, seed: int = 0
    ) -> dict[str, uncertainty.Bootstrap]:
        """Returns each entry's error bars, from scoring resampled studies again and again.

        Each result has `score_interval`, `rank_interval`, `p_first` and `p_beats_next`. Its
        `omits_tuning` is true if the entry's studies all tried the same hyperparameters, so that
        the error bars leave out the luck of tuning. With one study there is nothing to resample, so
        the figures then say nothing about certainty.

        Args:
            replicates: How many times to resample, from 1 to 1,000,000.
            seed: The seed of the resampling.
        """
        if not 0 < replicates <= MAX_REPLICATES:
            raise UsageError(
                f"The bootstrap takes 1 to {MAX_REPLICATES:,} replicates, not {replicates}."
            )
        scorer = self.ranking_scorer
        studies = {e: [self._study_costs(e, w) for w in scorer.workloads] for e in self.scores}
        with_fixed_points = pooling.entries_with_fixed_points(self.scored_trials)
        return uncertainty.bootstrap(studies, scorer, replicates, seed, with_fixed_points)

    def without_each_workload(self) -> dict[str, dict[str, float]]:
        """Returns, for each base workload, the scores with that workload left out."""
        dropped = uncertainty.without_each_workload(self._costs(self.entries), self.ranking_scorer)
        return {workload: self._by_entry(scores) for workload, scores in dropped.items()}

    def swaps_without_each_entry(self) -> list[tuple[str, str, str]]:
        """Returns the pairs of entries whose order depends on a third entry being present.

        Each is a triple of names, `(left out, overtaken, overtaker)`. Such swaps can happen because
        a score is relative to the best time on each workload.
        """
        names = self.entries
        swaps = uncertainty.swaps_without_each_entry(self._costs(names), self.ranking_scorer)
        return [
            (names[left_out], names[overtaken], names[overtaker])
            for left_out, overtaken, overtaker in swaps
        ]

    def baseline(self, name: str | None = None) -> str:
        """Returns the entry that speed-ups are measured against.

        That is `name` if it is given, or else an entry named like a baseline, or else the leader.
        """
        baselines = (baseline for baseline in speedups.USUAL_BASELINES if baseline in self.scores)
        return self.entry(name) if name else next(baselines, self.entries[0])

    def entry(self, name: str) -> str:
        """Returns `name` if it is an entry, and otherwise raises UsageError with a hint."""
        if name not in self.scores:
            hint = did_you_mean(name, self.scores) or f" There are: {', '.join(self.scores)}."
            raise UsageError(f"There is no submission {name!r}.{hint}")
        return name

    def speedups(self, base: str | None = None) -> dict[str, speedups.Speedup]:
        """Returns each entry's speed-up over a base entry.

        Each result has `time_ratio`, the geometric mean of the entry's time divided by the base's,
        `times`, the pair of times on each workload, and `base_caveats`, the base entry's caveats.

        Args:
            base: The entry to compare with. By default it is the one named
                `prize_qualification_baseline`, `baseline` or `nadamw`, or else the leader.
        """
        rulesets = {trial.place.submission: trial.ruleset for trial in self.trials if trial.ruleset}

        def budget_of(entry: str, workload: str) -> float | None:
            in_seconds = self.options.measure == "time"
            return self.benchmark.budget_sec(workload, rulesets.get(entry)) if in_seconds else None

        base, workloads = self.baseline(base), self.benchmark.base
        caveats = self.caveats[base]
        return {
            entry: speedups.speedup(self.cells, (entry, base), workloads, budget_of, caveats)
            for entry in self.scores
        }

    def _times(self, names: list[str]) -> np.ndarray:
        """Returns the times as an array of [entry, workload], with a miss for one not run."""
        cells = ([self.cells.get((name, w)) for w in self.scorer.workloads] for name in names)
        return np.array([[cell.time if cell else math.inf for cell in row] for row in cells])

    def _study_costs(self, entry: str, workload: str) -> list[float]:
        """Returns what each study is ranked by, with lower better: its time, or its best value."""
        if (cell := self.cells.get((entry, workload))) is None:
            return [math.inf]
        if self.options.by == "best":
            return self.best_cells[entry, workload].costs
        return [study.time for study in cell.studies.values()]

    def _costs(self, names: list[str]) -> np.ndarray:
        """Returns the medians of `_study_costs`, as an array of [entry, workload]."""
        rows = ([self._study_costs(name, w) for w in self.scorer.workloads] for name in names)
        return np.array([list(map(statistics.median, row)) for row in rows])

    def _by_entry(self, values: np.ndarray) -> dict[str, Any]:
        """Labels the rows of an array with the entries' names, best first."""
        return dict(zip(self.scores, values.tolist(), strict=True))
