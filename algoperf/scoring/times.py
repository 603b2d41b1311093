"""Finds each entry's time to target on each workload, from its trials' evals.

Under --by=steps, every "time" here is a number of steps.
"""

import collections
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from algoperf.records.discovery import unstamped
from algoperf.scoring.benchmark import Benchmark
from algoperf.scoring.logs import TrialLog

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
    trials: list[TrialLog], benchmark: Benchmark, by: str, procedure: str
) -> dict[CellKey, Cell]:
    """Returns a cell for each entry and workload that has at least one eval file."""
    as_written, all_studies, cells = procedure == "written", studies_of(trials), {}
    for key, groups in group_by_study(trials).items():
        studies = {
            name: _study_time(group, benchmark, by, as_written) for name, group in groups.items()
        }
        if as_written:
            # A missing study is a miss, so that deleting a failed one cannot raise the score.
            missing_names = missing_studies(all_studies[key[0]], studies)
            shortfall = benchmark.rules.studies - len(studies) - len(missing_names)
            missing_names += [f"missing/{n + 1}" for n in range(shortfall)]
            studies = dict.fromkeys(missing_names, StudyTime(math.inf, None)) | studies
        cells[key] = Cell(studies)
    return cells


def _study_time(
    trials: list[TrialLog], benchmark: Benchmark, by: str, as_written: bool
) -> StudyTime:
    """Picks a study's best trial, and returns its time to target.

    The written rules take the fastest trial that reached the target within its budget. The
    published leaderboards took the trial that reached it in the fewest evals, whatever the budget.
    """
    hits = []
    for trial in trials:
        assert trial.curve is not None
        row = benchmark.targets[trial.place.workload].first_hit(trial.curve)
        budget = benchmark.budget_sec(trial.place.workload, trial.ruleset)
        if row is None or (as_written and budget and trial.curve.seconds[row] > budget):
            continue
        time = float((trial.curve.steps if by == "steps" else trial.curve.seconds)[row])
        hits.append((0 if as_written else row, time, trial))
    if not hits:
        return StudyTime(math.inf, None)
    return StudyTime(*min(hits, key=lambda hit: hit[:2])[1:])
