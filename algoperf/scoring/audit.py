"""Finds what is missing from the logs, what does not belong together, and what could mislead."""

import collections
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from algoperf import rules
from algoperf.errors import UsageError
from algoperf.records.summary import Status
from algoperf.scoring import times
from algoperf.scoring.benchmark import versions_of
from algoperf.scoring.board import Board
from algoperf.scoring.gaps import gaps_of, note_ambiguous_folders
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.notes import Notes

_UNFINISHED = [status.value for status in Status if not status.is_result]
_SUSPECT_STEP_RATIO = 10
_EARLY_END_SHARE = 0.75  # Of the budget. No eval period is near a quarter of one.


def audit(board: Board) -> None:
    """Adds to the board's notes, the gravest first."""
    scored = set(board.benchmark.scored)
    trials = [trial for trial in board.trials if trial.place.workload in scored]
    evaluated = [trial for trial in trials if trial.curve is not None]
    note_ambiguous_folders(board)
    _note_other_rules(board, evaluated)
    _note_mixtures(evaluated, board.notes)
    _note_doubtful_trials(board, trials)
    _note_other_procedure(board)
    if board.options.against and any(trial.ruleset == "self" for trial in evaluated):
        board.notes.add("The rulesets are mixed: the published entries were tuned externally.")
    if board.options.by == "steps":
        _note_steps(board)
    gaps = gaps_of(board, evaluated)
    if gaps and board.options.strict:
        raise UsageError(f"--strict is set, and the logs are not whole.\n{gaps.as_text(5)}".strip())
    board.notes.extend(gaps)
    if len(board.scores) == 1:
        board.notes.add(
            "Scores are relative to the field, so a lone entry gets the share of workloads that it "
            "reached. --against=published gives it a field on the benchmark's workloads."
        )


def _entries_by_value(
    trials: Iterable[TrialLog], values_of: Callable[[TrialLog], Iterable[object]]
) -> list[str]:
    """A line for each value that occurs, with the entries that have it."""
    entries = collections.defaultdict(set)
    for trial in trials:
        for value in filter(None, values_of(trial)):
            entries[value].add(trial.place.submission)
    return [f"{value}: {', '.join(sorted(names))}" for value, names in entries.items()]


def _note_other_rules(board: Board, trials: list[TrialLog]) -> None:
    benchmark, version = board.benchmark, board.benchmark.rules.version
    old_variants = set(rules.load("0.5").held_out_workloads)
    workloads_run = {trial.place.workload for trial in board.trials}
    if not board.options.rules and version != "0.5" and len(old_variants & workloads_run) > 1:
        board.notes.add(
            f"These logs have held-out variants of rules 0.5, but are scored under {version}. "
            "You may want --rules=0.5."
        )
    if not board.options.rules and "finewebedu_lm" in set(benchmark.base) - workloads_run:
        board.notes.add("Rules 1.0 count finewebedu_lm. For logs from before it, set --rules.")

    def other_versions(trial: TrialLog) -> Iterator[str]:
        if version not in (versions := versions_of(trial)):
            yield f"rules {' or '.join(versions)}" if versions else "a budget of no known rules"

    def other_target(trial: TrialLog) -> Iterator[str]:
        workload, recorded_value = trial.place.workload, trial.facts.target
        target = benchmark.targets[workload].validation.value
        if recorded_value is not None and not math.isclose(recorded_value, target):
            yield f"{workload} to {recorded_value}, not {target}"

    board.notes.add_list(
        f"Scored under rules {version}, but some trials ran under others:",
        _entries_by_value(trials, other_versions),
    )
    board.notes.add_list(
        "Some trials ran to another target than the one that is scored:",
        _entries_by_value(trials, other_target),
    )


def _note_mixtures(trials: list[TrialLog], notes: Notes) -> None:
    told = {trial.place.submission for trial in trials if trial.facts.hardware}
    unknown = {t.place.submission: "not recorded" for t in trials if t.place.submission not in told}
    for text, lines in {
        "The hardware may be mixed, and then seconds do not compare, though --by=steps does:": (
            _entries_by_value(
                trials, lambda trial: [trial.facts.hardware or unknown.get(trial.place.submission)]
            )
        ),
        "The harnesses are mixed, and they bill different overheads to a submission:": (
            _entries_by_value(trials, lambda trial: [trial.facts.harness])
        ),
        "The rulesets are mixed, but the rules score them apart: set --self_tuning_ruleset.": (
            _entries_by_value(trials, lambda trial: [trial.ruleset])
        ),
    }.items():
        if len(lines) > 1:
            notes.add_list(text, lines)
    notes.add_list(
        "Some trials are unofficial:", _entries_by_value(trials, lambda t: t.facts.unofficial)
    )


def _note_doubtful_trials(board: Board, trials: list[TrialLog]) -> None:
    notes = board.notes
    folders_by_doubt = collections.defaultdict(list)
    for trial in trials:
        for text in _doubts(board, trial):
            folders_by_doubt[text].append(trial.place.folder)
    for text, folders in sorted(folders_by_doubt.items()):
        notes.add_list(text, folders)
    notes.add_list(
        "These trials have not finished, and count as far as they got:",
        (
            f"{trial.place.folder}: {trial.facts.status}"
            for trial in trials
            if trial.facts.status in _UNFINISHED
        ),
    )
    notes.add_list(
        "These logs are damaged or odd:",
        (
            f"{trial.place.folder} {flaw}"
            for trial in trials
            for flaw in (*trial.facts.flaws, *(trial.curve.flaws if trial.curve else ()))
        ),
    )


def _doubts(board: Board, trial: TrialLog) -> Iterator[str]:
    if (curve := trial.curve) is None or not len(curve.seconds):
        return
    targets = board.benchmark.targets[trial.place.workload]
    target = targets.validation
    budget = board.benchmark.budget_sec(trial.place.workload, trial.ruleset) or 0
    hit = targets.first_hit(curve)
    if hit is None and trial.facts.status is None and curve.seconds[-1] < _EARLY_END_SHARE * budget:
        yield "These misses end well before the budget, so they may be running or have crashed:"
    if hit is None and trial.facts.status == Status.STEP_LIMIT:
        study = board.cells[trial.place.submission, trial.place.workload].studies[trial.place.study]
        if (curve.steps if board.options.by == "steps" else curve.seconds)[-1] < study.time:
            yield "These misses were ended by --max_global_steps, and might still have counted:"
    if hit is not None and budget and curve.seconds[hit] > budget + 1:
        yield (
            "These hits come after the budget, and so look slower than a miss in a speed-up. "
            "Check --rules and --self_tuning_ruleset:"
        )
    values = curve.validation[np.abs(curve.validation) < 1e9]
    decimals = len(repr(target.value).partition(".")[2])
    if decimals > 1 and (values.round(decimals - 1) == values).all():
        kept_decimals = next(k for k in range(1, decimals) if (values.round(k) == values).all())
        if (np.abs(values - target.value) <= 0.5 * 10.0**-kept_decimals).any():
            yield "These logs were rounded, so a hit cannot be told from a near miss:"
    elif hit and not target.higher_is_better:
        value = float(curve.validation[hit])  # If it lost its last digits, it is lower: better.
        if target.value != value == round(value, 2):
            yield "These hits have far fewer digits than the other rows, and may have been cut:"


def _note_other_procedure(board: Board) -> None:
    procedure = "written" if board.options.procedure == "published" else "published"
    cells = times.times_to_target(board.trials, board.benchmark, board.options.by, procedure)
    other_board = replace(board, cells=board.cells | cells)
    differences = [
        f"{entry} scores {other_board.scores[entry]:.4f}, not {score:.4f}"
        for entry, score in board.scores.items()
        if other_board.scores[entry] != score
    ]
    other_times = other_board.times
    differences += [
        f"{entry} takes {other_times[entry][workload]:.6g} on {workload}, not {time:.6g}"
        for entry, row in board.times.items()
        for workload, time in row.items()
        if other_times[entry][workload] != time
    ]
    name = (
        "The written rules differ" if procedure == "written" else "The published procedure differs"
    )
    board.notes.add_list(f"{name} here (--procedure={procedure}):", differences)


def _note_steps(board: Board) -> None:
    board.notes.add(
        "Scoring by steps is unofficial. A step is one call of update_params, at any batch size."
    )
    steps, suspects = board.times, collections.defaultdict(list)
    for workload in board.benchmark.scored:
        hits = {
            entry: row[workload]
            for entry, row in steps.items()
            if row.get(workload, math.inf) < math.inf
        }
        for entry, count in hits.items():
            other_counts = [other_count for other, other_count in hits.items() if other != entry]
            if other_counts and count * _SUSPECT_STEP_RATIO <= statistics.median(other_counts):
                suspects[entry].append(workload)
    board.notes.add_list(
        "These take under a tenth of the field's steps, and may do many updates in each:",
        (f"{entry} on {', '.join(workloads)}" for entry, workloads in suspects.items()),
    )
