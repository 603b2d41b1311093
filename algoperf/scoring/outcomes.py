"""Summarises what each trial achieved, whether or not the trial affects a score."""

import collections
import math
from dataclasses import dataclass

import numpy as np

from algoperf.records.evals import Curve
from algoperf.rules.target import Target
from algoperf.scoring.board import Board
from algoperf.scoring.endings import Ending, ending_of
from algoperf.scoring.formatting import TextTable, format_time, format_value
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.targets import WorkloadTargets


@dataclass(frozen=True, kw_only=True)
class SplitOutcome:
    """A trial's best value on one split, and when it reached that value and the target.

    The time of something that never happened is infinite.
    """

    best: float
    seconds_to_best: float
    seconds_to_target: float
    steps_to_target: float

    @property
    def reached(self) -> bool:
        return self.seconds_to_target < math.inf


@dataclass(frozen=True, kw_only=True)
class TrialOutcome:
    """One trial, with what it achieved on the validation and the test split."""

    trial: TrialLog
    curve: Curve
    targets: WorkloadTargets
    validation: SplitOutcome
    test: SplitOutcome
    ending: Ending


def outcomes_of(board: Board) -> dict[str, list[TrialOutcome]]:
    """Returns the outcomes of each entry's trials, sorted by workload, study and number.

    Trials with no eval file are left out, and so is an entry that has no others.
    """
    outcomes: dict[str, list[TrialOutcome]] = {entry: [] for entry in board.scores}
    for trial in sorted(board.trials, key=_sort_key):
        if (curve := trial.curve) is not None:
            targets = board.benchmark.targets[trial.place.workload]
            outcome = TrialOutcome(
                trial=trial,
                curve=curve,
                targets=targets,
                validation=_split_outcome(curve, curve.validation, targets, targets.validation),
                test=_split_outcome(curve, curve.test, targets, targets.test),
                ending=ending_of(trial, board.benchmark, board.options),
            )
            outcomes[trial.place.submission].append(outcome)
    return {entry: group for entry, group in outcomes.items() if group}


def _sort_key(trial: TrialLog) -> tuple[str, int, str, int]:
    """Orders trials by workload, study and number, with study_2 before study_10."""
    place = trial.place
    return place.workload, len(place.study), place.study, place.number


def _split_outcome(
    curve: Curve, values: np.ndarray, targets: WorkloadTargets, target: Target | None
) -> SplitOutcome:
    """Summarises one split's `values`. A split with no target still has a best value."""
    best = _best_row(values, targets.validation)
    hit = None if target is None else target.first_hit(values.tolist())
    return SplitOutcome(
        best=math.nan if best is None else float(values[best]),
        seconds_to_best=math.inf if best is None else float(curve.seconds[best]),
        seconds_to_target=math.inf if hit is None else float(curve.seconds[hit]),
        steps_to_target=math.inf if hit is None else float(curve.steps[hit]),
    )


def _best_row(values: np.ndarray, target: Target) -> int | None:
    """Returns the first row that has the best finite value, or None if no value is finite."""
    rows = np.flatnonzero(np.isfinite(values))
    return int(rows[np.argmax(target.sign * values[rows])]) if len(rows) else None


def by_workload(outcomes: list[TrialOutcome]) -> dict[str, list[TrialOutcome]]:
    groups = collections.defaultdict(list)
    for outcome in outcomes:
        groups[outcome.trial.place.workload].append(outcome)
    return dict(groups)


def step_time_sec(outcomes: list[TrialOutcome]) -> float:
    """Returns the median time of a step, over all the intervals between these trials' evals.

    A trial's first interval starts at step 0 and time 0.
    """
    seconds = np.concatenate([np.diff(outcome.curve.seconds, prepend=0) for outcome in outcomes])
    steps = np.concatenate([np.diff(outcome.curve.steps, prepend=0) for outcome in outcomes])
    rates = seconds[steps > 0] / steps[steps > 0]
    return float(np.median(rates)) if len(rates) else math.nan


def trials_table(outcomes: list[TrialOutcome]) -> TextTable:
    """Returns a table with a row for each trial of one entry on one workload."""
    columns = ["Study", "Trial", f"Best {outcomes[0].targets.metric}", "Seconds", "Steps", "Ending"]
    rows = [
        [
            *(outcome.trial.place.study, str(outcome.trial.place.number)),
            format_value(outcome.ending.best),
            *map(format_time, (progress.seconds_to_target, progress.steps_to_target)),
            outcome.ending.text,
        ]
        for outcome in outcomes
        for progress in [outcome.validation]
    ]
    return TextTable(columns, rows)
