"""Checks that each trial which --stop_beaten_trials has ended cannot matter to the scores.

The runner has decided that for a score by time, with the target and the trials that it knew. A
board may have another measure or target, and the winning trial may since have been removed.
"""

import collections
from collections.abc import Iterator

from algoperf.scoring import times
from algoperf.scoring.board import Board
from algoperf.scoring.caveats import Caveat
from algoperf.scoring.formatting import counted
from algoperf.scoring.logs import TrialLog


def note_beaten_trials(board: Board) -> None:
    """Notes the beaten trials that could change a score, and the analyses that are left out."""
    stopped = collections.defaultdict(list)
    for trial in board.scored_trials:
        if trial.was_beaten:
            stopped[trial.place.submission].append(trial.place.workload)
    if not stopped:
        return
    reason = {
        "time": "no trial that is scored here beats them to this target",
        "steps": "they may not be beaten in steps",
        "best": "their best values might have come later",
    }[board.options.by]
    board.notes.add_findings(
        f"These trials were stopped as beaten in time, but {reason}. So the scores may be too "
        "poor. To finish them, repeat their command with --nostop_beaten_trials, and for "
        "`algoperf run` also with --resume_last_run:",
        ((trial.place.submission, trial.place.folder) for trial in _undecided_trials(board)),
        Caveat.UNFINISHED,
    )
    board.notes.add_list(
        "Some trials were stopped as beaten, so their curves and best values end early. Their "
        "searches are left out of the tuning analysis and of its check for edges, and there is no "
        "ranking with fewer trials or harder targets:",
        (
            f"{entry} has {counted(len(names), 'beaten trial')}, on {', '.join(sorted(set(names)))}"
            for entry, names in stopped.items()
        ),
    )


def _undecided_trials(board: Board) -> Iterator[TrialLog]:
    """Yields each beaten trial that might have become its study's best on this board."""
    for studies in times.group_by_study(board.scored_trials).values():
        for study in studies.values():
            for trial in study:
                if trial.was_beaten and (
                    board.options.by == "best" or _may_win(trial, study, board)
                ):
                    yield trial


def _may_win(trial: TrialLog, study: list[TrialLog], board: Board) -> bool:
    """Returns whether a hit at the trial's very next eval would have been its study's best."""
    assert trial.curve is not None
    benchmark, options, workload = board.benchmark, board.options, trial.place.workload
    if benchmark.targets[workload].first_hit(trial.curve) is not None:
        return False  # Only its first hit counts, and that is in its log.
    seconds, steps = trial.stopped_at
    seconds = max(seconds, trial.curve.seconds.max(initial=0))
    steps = max(steps, trial.curve.steps.max(initial=0) + 1)
    budget = benchmark.budget_sec(workload, trial.ruleset)
    if options.procedure == "written" and budget and seconds > budget:
        return False
    next_eval = times.preference(
        len(trial.curve.seconds), steps if options.by == "steps" else seconds, options.procedure
    )
    return all(next_eval < key for key, _ in times.preferences(study, benchmark, options))
