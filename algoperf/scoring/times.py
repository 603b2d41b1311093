"""From evals to a time to target for each entry and workload. Under --by=steps, times are steps."""

import collections
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from algoperf.records.discovery import unstamped
from algoperf.scoring.benchmark import Benchmark
from algoperf.scoring.logs import TrialLog

CellKey: TypeAlias = tuple[str, str]  # Entry and workload.
TrialsByStudy: TypeAlias = dict[CellKey, dict[str, list[TrialLog]]]  # And then by study.


class StudyTime(NamedTuple):
    time: float  # Infinite for a miss.
    best_trial: TrialLog | None  # The one that set the time.


@dataclass(frozen=True)
class Cell:
    """One entry on one workload."""

    studies: dict[str, StudyTime]
    is_published: bool = False  # If so, its one study stands for the median of five.

    @property
    def time(self) -> float:
        return statistics.median(study.time for study in self.studies.values())

    @property
    def hits(self) -> int:
        return sum(study.time < math.inf for study in self.studies.values())


def studies_of(trials: Iterable[TrialLog]) -> dict[str, set[str]]:
    """Each entry's studies, even those in which nothing was evaluated."""
    studies = collections.defaultdict(set)
    for trial in trials:
        studies[trial.place.submission].add(trial.place.study)
    return dict(studies)


def group_by_study(trials: Iterable[TrialLog]) -> TrialsByStudy:
    """Those that have an eval file."""
    groups: TrialsByStudy = collections.defaultdict(dict)
    for trial in (trial for trial in trials if trial.curve is not None):
        place = trial.place
        groups[place.submission, place.workload].setdefault(place.study, []).append(trial)
    return groups


def missing_studies(all_studies: Iterable[str], studies_with_evals: Iterable[str]) -> list[str]:
    """Each workload is a launch of its own, so one study can have many time stamps."""
    return sorted(set(map(unstamped, all_studies)) - set(map(unstamped, studies_with_evals)))


def times_to_target(
    trials: list[TrialLog], benchmark: Benchmark, by: str, procedure: str
) -> dict[CellKey, Cell]:
    """A workload on which an entry has no eval file has no cell."""
    as_written, all_studies, cells = procedure == "written", studies_of(trials), {}
    for key, groups in group_by_study(trials).items():
        studies = {
            name: _study_time(group, benchmark, by, as_written) for name, group in groups.items()
        }
        if as_written:  # Otherwise, deleting a study that failed would raise the score.
            absent = missing_studies(all_studies[key[0]], studies)
            shortfall = benchmark.rules.studies - len(studies) - len(absent)
            absent += [f"missing/{n + 1}" for n in range(shortfall)]
            studies = dict.fromkeys(absent, StudyTime(math.inf, None)) | studies
        cells[key] = Cell(studies)
    return cells


def _study_time(
    trials: list[TrialLog], benchmark: Benchmark, by: str, as_written: bool
) -> StudyTime:
    """The rules say the fastest trial. The leaderboards took the one that hit in fewest evals."""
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
