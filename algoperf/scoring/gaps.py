"""The workloads, studies and trials that the rules ask for and the logs lack."""

import re

from algoperf.records.discovery import is_study_name, unstamped
from algoperf.scoring import times
from algoperf.scoring.board import Board
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.notes import Notes


def gaps_of(board: Board, evaluated: list[TrialLog]) -> Notes:
    groups, gaps = times.group_by_study(evaluated), Notes()
    _note_missing_workloads(board, gaps)
    _note_study_counts(board, groups, gaps)
    _note_trial_counts(board, groups, gaps)
    return gaps


def _note_missing_workloads(board: Board, gaps: Notes) -> None:
    scored, entries = board.benchmark.scored, times.studies_of(board.trials)
    absent = {entry: [w for w in scored if (entry, w) not in board.cells] for entry in entries}
    run_by_nobody = [w for w in scored if all(w in workloads for workloads in absent.values())]
    if run_by_nobody:
        gaps.add(
            f"Not run, so counted as misses: {', '.join(run_by_nobody)}. --workloads scores a "
            "subset."
        )
    run_by_others = {
        entry: [w for w in workloads if w not in run_by_nobody]
        for entry, workloads in absent.items()
    }
    gaps.add_list(
        "These workloads are missing, and count as misses:",
        (
            f"{entry}: {', '.join(workloads)}"
            for entry, workloads in run_by_others.items()
            if workloads
        ),
    )
    held_out = board.benchmark.held_out.items()
    if any(
        v in workloads and base not in workloads
        for workloads in absent.values()
        for v, base in held_out
    ):
        gaps.add(
            "A missing held-out variant voids its base workload, unless you pass --noheld_out."
        )


def _note_study_counts(board: Board, groups: times.TrialsByStudy, gaps: Notes) -> None:
    required, studies, lines = board.benchmark.rules.studies, times.studies_of(board.trials), []
    for (entry, workload), studies_with_evals in groups.items():
        lacking = ", ".join(times.missing_studies(studies[entry], studies_with_evals))
        if len(studies_with_evals) != required or lacking:
            lines.append(
                f"{entry} on {workload} has "
                f"{len(studies_with_evals)}{lacking and ', without '}{lacking}"
            )
    is_published = board.options.procedure == "published"
    effect = "is left out of the median, which can flatter" if is_published else "is a miss"
    gaps.add_list(f"The rules ask for {required} studies. One with no evals {effect}:", lines)


def _note_trial_counts(board: Board, groups: times.TrialsByStudy, gaps: Notes) -> None:
    usual, lines = board.benchmark.rules.trials_per_study, []
    for (entry, workload), studies in groups.items():
        for study, group in studies.items():
            required, place = (
                1 if group[0].ruleset == "self" else usual,
                f"{entry}, {study}, {workload}",
            )
            if len(group) > required:
                lines.append(f"{place} has {len(group)}, an advantage")
            elif len(group) < required:
                numbers = sorted(trial.place.number for trial in group)
                lines.append(f"{place} has only trial {', '.join(map(str, numbers))}")
    gaps.add_list(
        f"The rules ask for {usual} evaluated trials in a study, or 1 under --self_tuning_ruleset:",
        lines,
    )


def note_ambiguous_folders(board: Board) -> None:
    """Folders alone cannot tell a submission's studies from a group of submissions."""
    studies = times.studies_of(board.trials)
    board.notes.add_list(
        "These folders are taken as studies. If they are submissions, score the folder above them:",
        (
            f"{', '.join(sorted(names))} in {entry}"
            for entry, names in studies.items()
            if len(set(map(unstamped, names))) > 1 and not any(map(is_study_name, names))
        ),
    )
    if len(studies) > 1 and len({re.sub(r"\d+$", "", entry) for entry in studies}) == 1:
        board.notes.add_list(
            "These folders are taken as submissions. If they are studies, score DIR's parent:",
            (entry for entry, names in studies.items() if names == {entry}),
        )
