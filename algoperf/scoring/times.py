"""Finds each entry's time to target on each workload, from its trials' evals.

Under --by=steps, every "time" here is a number of steps.
"""

import collections
import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from algoperf.records.discovery import unstamped
from algoperf.scoring.benchmark import Benchmark
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.options import ScoringOptions

# An entry that needs this many times fewer steps than the others may do many updates in each.
_SUSPECT_STEP_RATIO = 10

CellKey: TypeAlias = tuple[str, str]  # An entry and a workload.
TrialsByStudy: TypeAlias = dict[CellKey, dict[str, list[TrialLog]]]


class StudyTime(NamedTuple):
    """The time to target of one study, which is that of its best trial."""

    time: float  # Infinite for a miss.
    best_trial: TrialLog | None  # None for a miss, and for a published time.


@dataclass(frozen=True)
class Cell:
    """The result of one entry on one workload: one cell of the table of times."""

    studies: dict[str, StudyTime]
    is_published: bool = False  # A published cell has one "study": the median of five.

    @property
    def time(self) -> float:
        """Returns the median of the studies' times, which is the time that is scored."""
        return statistics.median(study.time for study in self.studies.values())

    @property
    def hits(self) -> int:
        """Returns the number of studies that reached the target."""
        return sum(study.time < math.inf for study in self.studies.values())


def studies_of(trials: Iterable[TrialLog]) -> dict[str, set[str]]:
    """Returns the names of each entry's studies, including those that have no evals."""
    studies = collections.defaultdict(set)
    for trial in trials:
        studies[trial.place.submission].add(trial.place.study)
    return dict(studies)


def group_by_study(trials: Iterable[TrialLog]) -> TrialsByStudy:
    """Groups the trials that have an eval file by entry and workload, and then by study."""
    groups: TrialsByStudy = collections.defaultdict(dict)
    for trial in (trial for trial in trials if trial.curve is not None):
        place = trial.place
        groups[place.submission, place.workload].setdefault(place.study, []).append(trial)
    return groups


def missing_studies(all_studies: Iterable[str], studies_with_evals: Iterable[str]) -> list[str]:
    """Returns the names in `all_studies` that have no evals, ignoring time stamps.

    Each workload is a launch of its own, so one study's folders can have different time stamps.
    """
    return sorted(set(map(unstamped, all_studies)) - set(map(unstamped, studies_with_evals)))


def times_to_target(
    trials: list[TrialLog], benchmark: Benchmark, options: ScoringOptions
) -> dict[CellKey, Cell]:
    """Returns a cell for each entry and workload that has at least one eval file."""
    all_studies, cells, miss = studies_of(trials), {}, StudyTime(math.inf, None)
    for key, groups in group_by_study(trials).items():
        studies = {
            name: next(iter(ranked_hits(group, benchmark, options)), miss)
            for name, group in groups.items()
        }
        if options.procedure == "written":
            # A missing study is a miss, so that deleting a failed one cannot raise the score.
            missing_names = missing_studies(all_studies[key[0]], studies)
            shortfall = benchmark.rules.studies - len(studies) - len(missing_names)
            missing_names += [f"missing/{n + 1}" for n in range(shortfall)]
            studies = dict.fromkeys(missing_names, miss) | studies
        cells[key] = Cell(studies)
    return cells


def ranked_hits(
    trials: list[TrialLog], benchmark: Benchmark, options: ScoringOptions
) -> list[StudyTime]:
    """Returns the times of those trials of a study that reached the target, the best first."""
    hits = sorted(preferences(trials, benchmark, options), key=lambda hit: hit[0])
    return [StudyTime(time, trial) for (_, time), trial in hits]


def preferences(
    trials: list[TrialLog], benchmark: Benchmark, options: ScoringOptions
) -> list[tuple[tuple[int, float], TrialLog]]:
    """Returns each trial that reached the target, after the `preference` of its hit."""
    return [
        (preference(row, time_at(trial, row, options.by), options.procedure), trial)
        for trial in trials
        if (row := counted_hit(trial, benchmark, options.procedure)) is not None
    ]


def preference(row: int, time: float, procedure: str) -> tuple[int, float]:
    """Returns the key by which a study chooses among its hits. The lowest one counts.

    The written rules take the fastest trial. The published leaderboards took the trial that reached
    the target in the fewest evals.
    """
    return 0 if procedure == "written" else row, time


def counted_hit(trial: TrialLog, benchmark: Benchmark, procedure: str) -> int | None:
    """Returns the row of the eval at which a trial reached the target, or None if it did not.

    The written rules count only a hit within the budget. The published leaderboards counted any.
    """
    assert trial.curve is not None
    row = benchmark.targets[trial.place.workload].first_hit(trial.curve)
    if row is None or procedure != "written":
        return row
    budget = benchmark.budget_sec(trial.place.workload, trial.ruleset)
    return None if budget and trial.curve.seconds[row] > budget else row


def time_at(trial: TrialLog, row: int, by: str) -> float:
    assert trial.curve is not None
    return float((trial.curve.steps if by == "steps" else trial.curve.seconds)[row])


def hits_at_once(trial: TrialLog, benchmark: Benchmark) -> bool:
    """Returns whether a trial met the target by step 1, before it had really trained."""
    assert trial.curve is not None
    row = benchmark.targets[trial.place.workload].first_hit(trial.curve)
    return row is not None and bool(trial.curve.steps[row] <= 1)


def step_outliers(cells: Mapping[CellKey, Cell], workloads: list[str]) -> dict[str, list[str]]:
    """Returns the workloads on which an entry took at most a tenth of the others' median steps."""
    outliers = collections.defaultdict(list)
    for workload in workloads:
        steps = {e: c.time for (e, w), c in cells.items() if w == workload and c.time < math.inf}
        for entry, count in steps.items():
            other_counts = [other_count for other, other_count in steps.items() if other != entry]
            if other_counts and count * _SUSPECT_STEP_RATIO <= statistics.median(other_counts):
                outliers[entry].append(workload)
    return dict(outliers)
