"""Finds the range that each score can still take while a suite has jobs left.

An *open* trial is one that the suite lists and that has not run its course. The evals that it has
logged are taken to stand, and it may reach the target at any later eval, or never.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from algoperf.errors import UsageError
from algoperf.records import summary
from algoperf.records.evals import Curve
from algoperf.records.facts import TrialFacts
from algoperf.records.origin import TrialOrigin
from algoperf.records.suite_jobs import SuiteJob, read_suite_jobs
from algoperf.rules.beaten import Hit, beaten_after_sec
from algoperf.scoring import benchmark, logs, times
from algoperf.scoring.board import Board
from algoperf.scoring.bounds import ScoreRange, score_bounds
from algoperf.scoring.caveats import Caveat
from algoperf.scoring.formatting import counted
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.notes import Notes
from algoperf.scoring.times import CellKey, StudyTime

_EMPTY = np.empty(0)
_NO_EVALS = Curve(
    metric="", seconds=_EMPTY, steps=_EMPTY, validation=_EMPTY, test=_EMPTY, accounts={}, flaws=[]
)


def with_score_ranges(
    board: Board, untargeted_trials: list[TrialLog], experiment_dir: Path | str
) -> Board:
    """Returns the board with its `score_ranges` and their note, if its suite has jobs left.

    `untargeted_trials` are those that the board leaves out, since their target is unknown.
    """
    try:
        jobs = read_suite_jobs(experiment_dir)
    except UsageError as error:
        board.notes.add(f"{error}, so it is not known whether the suite has jobs left.")
        return board
    if not jobs or board.options.by == "best":  # Nothing bounds a best value that is yet to come.
        return board
    final_board, open_trials = _with_all_jobs(board, untargeted_trials, jobs)
    if not open_trials:
        return board
    groups, workloads = times.group_by_study(open_trials), final_board.scorer.workloads
    step_limits = {job.place.folder: job.step_limit or math.inf for job in jobs}
    ends_SW2 = np.array(
        [
            [_time_range(final_board, (e, w), groups[e, w], step_limits) for w in workloads]
            for e in final_board.entries
        ]
    )
    bounds = score_bounds(final_board.scorer, ends_SW2[..., 0], ends_SW2[..., 1])
    ranges = dict(zip(final_board.entries, bounds, strict=True))
    board.notes.add_list(
        f"The suite has {counted(len(open_trials), 'job')} left. When it has finished, the scores "
        f"on {counted(len(final_board.benchmark.base), 'workload')} will be within these ranges:",
        (f"{entry}: {describe(entry, ranges)}" for entry in ranges),
        Caveat.UNFINISHED,
        (trial.place.submission for trial in open_trials),
    )
    return replace(board, score_ranges=ranges)


def describe(entry: str, ranges: dict[str, ScoreRange]) -> str:
    """Returns an entry's range, rounded outwards, and says so if it is out of the running."""
    low, high = math.floor(1e4 * ranges[entry].low), math.ceil(1e4 * ranges[entry].high)
    text = f"{low / 1e4:.4f} to {high / 1e4:.4f}"
    is_beaten = any(other.low > ranges[entry].high for other in ranges.values())
    return f"{text}, so it cannot come first" if is_beaten else text


def _with_all_jobs(
    board: Board, untargeted_trials: list[TrialLog], jobs: Sequence[SuiteJob]
) -> tuple[Board, list[TrialLog]]:
    """Returns a board that has a trial for every job, and those of its trials that are open.

    Its entries and workloads are those of the finished suite. Jobs yet to start can add to both.
    """
    trials = {trial.place.folder: trial for trial in (*board.trials, *untargeted_trials)}
    evaluated = {trial.place.workload for trial in trials.values() if trial.facts.has_evals}
    open_folders, studies = set(), times.group_by_study(board.trials)
    for job in jobs:
        trial = trials.get(job.place.folder)
        if not (trial and _is_complete(trial, job, studies)):
            open_folders.add(job.place.folder)
            # A trial that saves no checkpoints loses its evals if it has to start again.
            if not (trial and trial.curve and job.saves_checkpoints):
                trial = _not_begun(job, has_been_evaluated=job.place.workload in evaluated)
        trials[job.place.folder] = replace(trial, place=job.place)
    options = replace(board.options, rules=board.benchmark.rules.version)
    selection = logs.select(list(trials.values()), options, Notes())
    final_benchmark = benchmark.choose(selection, options, Notes())
    selection = [trial for trial in selection if trial.place.workload in final_benchmark.targets]
    cells = times.times_to_target(selection, final_benchmark, options)
    cells |= {key: cell for key, cell in board.cells.items() if cell.is_published}
    final_board = Board(options=options, benchmark=final_benchmark, trials=selection, cells=cells)
    return final_board, [t for t in final_board.scored_trials if t.place.folder in open_folders]


def _is_complete(trial: TrialLog, job: SuiteJob, studies: times.TrialsByStudy) -> bool:
    """Returns whether the suite will leave the trial as it is."""
    if not all(key in trial.summary for key in summary.REQUIRED_KEYS):
        return False
    if not (trial.was_beaten and trial.curve):
        return summary.Summary.from_json(trial.summary).is_complete(job.step_limit)
    study = studies[trial.place.submission, trial.place.workload][trial.place.study]
    hits = list(filter(None, map(_recorded_hit, study)))
    limit_sec = beaten_after_sec(len(trial.curve.steps), _recorded_hit(trial), hits)
    return job.stops_if_beaten and trial.summary["submission_sec"] > limit_sec


def _recorded_hit(trial: TrialLog) -> Hit | None:
    """Returns the hit of the target that the trial ran with, which may not be the scored one."""
    assert trial.curve is not None
    rows = np.flatnonzero(trial.curve.steps == trial.summary.get("steps_to_target"))
    return Hit(int(rows[0]), float(trial.curve.seconds[rows[0]])) if len(rows) else None


def _not_begun(job: SuiteJob, *, has_been_evaluated: bool) -> TrialLog:
    """Returns a trial with no evals.

    A user's workload is scored only once a trial has recorded its target. Until then any target
    will do, since there is no eval to compare with it.
    """
    facts = TrialFacts(has_evals=True)
    if not has_been_evaluated:
        facts = replace(facts, metric="loss", target=0.0)
    return TrialLog(place=job.place, facts=facts, origin=TrialOrigin(), curve=_NO_EVALS)


def _time_range(
    board: Board,
    key: CellKey,
    open_studies: Mapping[str, list[TrialLog]],
    step_limits: Mapping[str, float],
) -> tuple[float, float]:
    """Returns the lowest and the highest median that an entry's studies of a workload can have."""
    if (cell := board.cells.get(key)) is None:
        return math.inf, math.inf
    ranges = [
        _study_range(board, study, open_studies.get(name, []), step_limits)
        for name, study in cell.studies.items()
    ]
    lows, highs = zip(*ranges, strict=True)
    return statistics.median(lows), statistics.median(highs)


def _study_range(
    board: Board, study: StudyTime, open_trials: list[TrialLog], step_limits: Mapping[str, float]
) -> tuple[float, float]:
    """Returns the lowest and the highest time that a study can end with.

    The published procedure takes the trial that hit the target in the fewest evals. So there, a
    trial that has had many evals is out, and one that has had few may yet win with a longer time.
    """
    low = high = study.time
    best_row = None
    if study.best_trial and board.options.procedure == "published":
        best_row = times.counted_hit(study.best_trial, board.benchmark, "published")
    for trial in open_trials:
        assert trial.curve is not None
        next_row = len(trial.curve.steps)
        has_hit = times.counted_hit(trial, board.benchmark, "published") is not None
        if has_hit or (best_row is not None and next_row > best_row):
            continue
        low = min(low, times.time_at(trial, -1, board.options.by) if next_row else 0)
        if study.best_trial and best_row is not None and next_row < best_row:
            # No eval comes after the budget, which a study's trials share, or the step limit.
            budget_sec = study.best_trial.summary.get("budget_sec") or math.inf
            by_time = board.options.by == "time"
            high = max(high, budget_sec if by_time else step_limits[trial.place.folder])
    return low, high
