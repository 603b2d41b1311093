"""Compares the workloads, studies and trials in the logs with those that the rules ask for."""

import re

from algoperf.records.discovery import is_study_name, unstamped
from algoperf.scoring import times
from algoperf.scoring.board import Board
from algoperf.scoring.caveats import Caveat
from algoperf.scoring.formatting import counted
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.notes import Notes


def note_gaps(board: Board, evaluated: list[TrialLog]) -> None:
    """Notes the workloads, studies and trials that are missing or extra."""
    groups = times.group_by_study(evaluated)
    _note_missing_workloads(board, board.notes)
    _note_study_counts(board, groups, board.notes)
    _note_trial_counts(board, groups, board.notes)


def _note_missing_workloads(board: Board, gaps: Notes) -> None:
    scored = board.benchmark.scored
    missing_by_entry = {
        entry: [workload for workload in scored if (entry, workload) not in board.cells]
        for entry in times.studies_of(board.trials)
    }
    run_by_nobody = [
        workload
        for workload in scored
        if all(workload in missing for missing in missing_by_entry.values())
    ]
    if run_by_nobody:
        gaps.add(
            f"These logs have no evals of {', '.join(run_by_nobody)}. A workload that was not "
            "run counts as a miss, which lowers the scores. To score only some workloads, name "
            "them in --workloads.",
            Caveat.INCOMPLETE,
        )
    findings = []
    for entry, missing in missing_by_entry.items():
        if run_by_others := [workload for workload in missing if workload not in run_by_nobody]:
            findings.append((entry, f"{entry} did not run {', '.join(run_by_others)}"))
    gaps.add_findings(
        "Some entries lack workloads that others ran. Each of those counts as a miss, which "
        "lowers the entry's score:",
        findings,
        Caveat.INCOMPLETE,
    )
    ran_a_base_without_its_variant = any(
        variant in missing and base not in missing
        for missing in missing_by_entry.values()
        for variant, base in board.benchmark.held_out.items()
    )
    if ran_a_base_without_its_variant:
        gaps.add(
            "An entry that ran a base workload but not its held-out variant gets a miss on the "
            "base workload too. Pass --noheld_out to score without the variants."
        )


def _note_study_counts(board: Board, groups: times.TrialsByStudy, gaps: Notes) -> None:
    required, all_studies = board.benchmark.rules.studies, times.studies_of(board.trials)
    findings = []
    for (entry, workload), studies in groups.items():
        sentence = f"{entry} has evals in {counted(len(studies), 'study', 'studies')} of {workload}"
        if missing := times.missing_studies(all_studies[entry], studies):
            findings.append((entry, f"{sentence}, and none in {', '.join(missing)}"))
        elif len(studies) != required:
            findings.append((entry, sentence))
    if board.options.procedure == "published":
        effect = "is left out of the median, so these times may be too good"
    else:
        effect = "counts as a miss, so these times may be too poor"
    gaps.add_findings(
        f"The rules ask for {required} studies of each workload, and take the median of their "
        "times. The entries below have more or fewer studies with results. A missing study "
        f"{effect}:",
        findings,
        Caveat.INCOMPLETE,
    )


def _note_trial_counts(board: Board, groups: times.TrialsByStudy, gaps: Notes) -> None:
    too_many, too_few = [], []
    for (entry, workload), studies in groups.items():
        for study, trials in studies.items():
            is_self_tuning = trials[0].ruleset == "self"
            required = 1 if is_self_tuning else board.benchmark.rules.trials_per_study
            if len(trials) > required:
                detail = (
                    f"{entry} ran {len(trials)} trials in {study} of {workload}, where the rules "
                    f"allow {required}"
                )
                too_many.append((entry, detail))
            elif len(trials) < required:
                numbers = ", ".join(map(str, sorted(trial.place.number for trial in trials)))
                noun = "trial" if len(trials) == 1 else "trials"
                detail = f"{entry} has evals only for {noun} {numbers} in {study} of {workload}"
                too_few.append((entry, detail))
    gaps.add_findings(
        "Some studies have more trials than the rules allow. A study takes its best trial, so "
        "their times may be too good:",
        too_many,
        Caveat.INCOMPLETE,
    )
    gaps.add_findings(
        f"Some studies have fewer than the {board.benchmark.rules.trials_per_study} trials that "
        "the rules ask for. A study takes its best trial, so their times may be too poor. If "
        "these are self-tuning trials, which need only one, pass --self_tuning_ruleset:",
        too_few,
        Caveat.INCOMPLETE,
    )


def note_ambiguous_folders(board: Board) -> None:
    """Notes folders that could be either studies or submissions, and how they were read.

    Paths alone cannot tell one submission's studies from a group of submissions.
    """
    studies = times.studies_of(board.trials)
    board.notes.add_list(
        "These folders are read as studies of one submission, so they share one score. If they "
        "are separate submissions, score the folder that directly holds them:",
        (
            f"{', '.join(sorted(names))} in {entry}"
            for entry, names in studies.items()
            if len(set(map(unstamped, names))) > 1 and not any(map(is_study_name, names))
        ),
    )
    differ_only_by_number = len({re.sub(r"\d+$", "", entry) for entry in studies}) == 1
    if len(studies) > 1 and differ_only_by_number:
        board.notes.add_list(
            "These folders are read as separate submissions, so each gets its own score. If they "
            "are studies of one submission, score the parent of the folder that you named:",
            (entry for entry, names in studies.items() if names == {entry}),
        )
