"""The workloads, studies and trials that the rules ask for and the logs lack."""

import re

from algoperf.records.discovery import is_study_name, unstamped
from algoperf.scoring import times
from algoperf.scoring.board import Board
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.notes import Notes


def gaps_of(board: Board, evaluated: list[TrialLog]) -> Notes:
    groups, gaps = times.grouped(evaluated), Notes()
    _workloads(board, gaps)
    _studies(board, groups, gaps)
    _trials(board, groups, gaps)
    return gaps


def _workloads(board: Board, gaps: Notes) -> None:
    scored, entries = board.benchmark.scored, times.studies_of(board.trials)
    absent = {entry: [w for w in scored if (entry, w) not in board.cells] for entry in entries}
    by_nobody = [w for w in scored if all(w in workloads for workloads in absent.values())]
    if by_nobody:
        gaps.say(
            f"Not run, so counted as misses: {', '.join(by_nobody)}. --workloads scores a subset."
        )
    others = {entry: [w for w in its if w not in by_nobody] for entry, its in absent.items()}
    gaps.about(
        "These workloads are missing, and count as misses:",
        (f"{entry}: {', '.join(workloads)}" for entry, workloads in others.items() if workloads),
    )
    held_out = board.benchmark.held_out.items()
    if any(v in its and base not in its for its in absent.values() for v, base in held_out):
        gaps.say(
            "A missing held-out variant voids its base workload, unless you pass --noheld_out."
        )


def _studies(board: Board, groups: times.Groups, gaps: Notes) -> None:
    wanted, studies, lines = board.benchmark.rules.studies, times.studies_of(board.trials), []
    for (entry, workload), found in groups.items():
        lacking = ", ".join(times.lacking(studies[entry], found))
        if len(found) != wanted or lacking:
            lines.append(
                f"{entry} on {workload} has {len(found)}{lacking and ', without '}{lacking}"
            )
    is_published = board.options.procedure == "published"
    effect = "is left out of the median, which can flatter" if is_published else "is a miss"
    gaps.about(f"The rules ask for {wanted} studies. One with no evals {effect}:", lines)


def _trials(board: Board, groups: times.Groups, gaps: Notes) -> None:
    usual, lines = board.benchmark.rules.trials_per_study, []
    for (entry, workload), found in groups.items():
        for study, group in found.items():
            wanted, place = (
                1 if group[0].ruleset == "self" else usual,
                f"{entry}, {study}, {workload}",
            )
            if len(group) > wanted:
                lines.append(f"{place} has {len(group)}, an advantage")
            elif len(group) < wanted:
                numbers = sorted(trial.place.number for trial in group)
                lines.append(f"{place} has only trial {', '.join(map(str, numbers))}")
    gaps.about(
        f"The rules ask for {usual} evaluated trials in a study, or 1 under --self_tuning_ruleset:",
        lines,
    )


def doubtful_levels(board: Board) -> None:
    """Folders alone cannot tell a submission's studies from a group of submissions."""
    studies = times.studies_of(board.trials)
    board.notes.about(
        "These folders are taken as studies. If they are submissions, score the folder above them:",
        (
            f"{', '.join(sorted(names))} in {entry}"
            for entry, names in studies.items()
            if len(set(map(unstamped, names))) > 1 and not any(map(is_study_name, names))
        ),
    )
    if len(studies) > 1 and len({re.sub(r"\d+$", "", entry) for entry in studies}) == 1:
        board.notes.about(
            "These folders are taken as submissions. If they are studies, score DIR's parent:",
            (entry for entry, names in studies.items() if names == {entry}),
        )
