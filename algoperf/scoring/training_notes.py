"""Writes the notes on how the trials trained and were tuned, and on the measure that ranks them."""

import collections

from algoperf.scoring.board import Board
from algoperf.scoring.caveats import Caveat
from algoperf.scoring.endings import stopped_at_target
from algoperf.scoring.formatting import counted


def note_divergences(board: Board) -> None:
    """Notes each trial that diverged. That is a result like any other, so it brings no caveat."""
    details = [
        f"{trial.place.folder} diverged at step {trial.diverged_at_step:,}"
        for trial in board.scored_trials
        if trial.diverged_at_step is not None
    ]
    board.notes.add_list(
        f"{len(details)} of {counted(len(board.scored_trials), 'trial')} diverged: a loss or an "
        "eval became NaN or infinite. It may have begun before the step at which it was seen:",
        details,
    )


def note_edges(board: Board) -> None:
    """Notes each search whose best points lie at an edge, with a wider range to try."""
    if not any(trial.facts.hyperparameters for trial in board.scored_trials):
        return
    board.notes.add_findings(
        "The best points of these searches lie at an edge, so the entries may be under-tuned, and "
        "a speed-up over them may be too good:",
        (
            (entry, f"{entry} on {workload}: {edge.text}")
            for (entry, workload), search in board.searches.items()
            for edge in search.edges
        ),
        Caveat.SEARCH_EDGE,
    )


def note_steps(board: Board) -> None:
    """Notes that steps are unofficial, and names entries with suspiciously few of them."""
    board.notes.add(
        "These scores count steps, so they are unofficial: the benchmark counts seconds. A step "
        "is one call of update_params, whatever its batch size or cost.",
        Caveat.UNOFFICIAL,
    )
    board.notes.add_findings(
        "These entries took at most a tenth of the other entries' median steps. They may do many "
        "updates in each step, which would make their scores too good. Compare them by time, or "
        "leave them out with --exclude_submissions:",
        (
            (entry, f"{entry} on {', '.join(workloads)}")
            for entry, workloads in board.step_outliers.items()
        ),
        Caveat.OUTLYING_STEPS,
    )


def note_best(board: Board) -> None:
    """Notes that best values are unofficial, and names the entries whose trials stopped early."""
    board.notes.add(
        "These scores compare the best validation values within the budget, so they are "
        "unofficial: the benchmark counts the seconds to a target.",
        Caveat.UNOFFICIAL,
    )
    stopped = collections.defaultdict(set)
    for trial in board.scored_trials:
        if stopped_at_target(trial, board.benchmark):
            stopped[trial.place.submission].add(trial.place.workload)
    board.notes.add_findings(
        "Some trials stopped when they reached the target, so their best values understate what "
        "the budget allows. For a fair table, run them with --nostop_at_target:",
        ((entry, f"{entry} on {', '.join(sorted(names))}") for entry, names in stopped.items()),
        Caveat.STOPPED_AT_TARGET,
    )
