"""Writes the notes on a board: what its logs lack, what they mix, and what could mislead."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from algoperf import rules
from algoperf.errors import UsageError
from algoperf.records.summary import Status
from algoperf.scoring import times, training_notes
from algoperf.scoring.beaten import note_beaten_trials
from algoperf.scoring.benchmark import versions_of
from algoperf.scoring.board import Board
from algoperf.scoring.caveats import REFUSED_IF_STRICT, Caveat
from algoperf.scoring.endings import EARLY_END_SHARE
from algoperf.scoring.gaps import note_ambiguous_folders, note_gaps
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.notes import Notes
from algoperf.scoring.pooling import note_pooling

_UNFINISHED = [status.value for status in Status if not status.is_result]


def audit(board: Board) -> None:
    """Adds all notes about the logs to the board, the most serious first.

    Under --strict, it raises UsageError if a note has a caveat that is in `REFUSED_IF_STRICT`.
    """
    scored = set(board.benchmark.scored)
    trials = [trial for trial in board.trials if trial.place.workload in scored]
    evaluated = board.scored_trials
    note_ambiguous_folders(board)
    _note_other_rules(board, evaluated)
    _note_mixtures(evaluated, board.notes)
    note_pooling(evaluated, board.notes)
    _note_doubtful_trials(board, trials)
    note_beaten_trials(board)
    training_notes.note_divergences(board)
    training_notes.note_edges(board)
    if board.options.by != "best":
        note_trivial_targets(board)
    _note_other_procedure(board)
    if board.options.against and any(trial.ruleset == "self" for trial in evaluated):
        board.notes.add(
            "The tuning rulesets are mixed: some of your trials are self-tuning, and the "
            "published entries were tuned externally. The rules never rank the two kinds together.",
            Caveat.NOT_COMPARABLE,
        )
    if board.options.by == "steps":
        training_notes.note_steps(board)
    if board.options.by == "best":
        training_notes.note_best(board)
    note_gaps(board, evaluated)
    faults = Notes(note for note in board.notes if note.caveat in REFUSED_IF_STRICT)
    if faults and board.options.strict:
        raise UsageError(
            "--strict is set, and the logs are not the whole and sound set of trials that the "
            "rules ask for. Complete them, or drop --strict.\n" + faults.as_text(5).rstrip()
        )
    if len(board.scores) == 1 and board.options.by != "best":
        board.notes.add(
            f"{board.entries[0]} is the only entry. A score compares entries with each other, so "
            "this one is just the share of workloads on which it reached the target. On the "
            "benchmark's workloads, --against=published adds entries to compare with."
        )


def _sentences_by_fact(
    trials: Iterable[TrialLog], facts_of: Callable[[TrialLog], Iterable[str]]
) -> list[str]:
    """Returns a sentence for each distinct fact, which names the entries that it is true of.

    `facts_of` words a trial's facts as the ends of sentences, such as "ran under rules 0.6".
    """
    entries = collections.defaultdict(set)
    for trial in trials:
        for fact in facts_of(trial):
            entries[fact].add(trial.place.submission)
    return [f"{', '.join(sorted(names))} {fact}" for fact, names in entries.items()]


def _note_other_rules(board: Board, trials: list[TrialLog]) -> None:
    """Notes signs that the trials ran under other rules or targets than those scored."""
    benchmark, version = board.benchmark, board.benchmark.rules.version
    old_variants = set(rules.load("0.5").held_out_workloads)
    workloads_run = {trial.place.workload for trial in board.trials}
    if not board.options.rules and version != "0.5" and len(old_variants & workloads_run) > 1:
        board.notes.add(
            "These logs include held-out workloads of rules 0.5, but are scored under rules "
            f"{version}, which have none. Pass --rules=0.5 to make them count."
        )
    if not board.options.rules and "finewebedu_lm" in set(benchmark.base) - workloads_run:
        board.notes.add(
            "No entry ran finewebedu_lm, which rules 1.0 added, so it counts as a miss for all. "
            "If the logs are from before it was added, pass --rules=0.6 or --rules=0.5."
        )

    def other_versions(trial: TrialLog) -> Iterator[str]:
        if not (versions := versions_of(trial)):
            yield "ran with a time budget that no version of the rules has"
        elif version not in versions:
            yield f"ran under rules {' or '.join(versions)}"

    def other_target(trial: TrialLog) -> Iterator[str]:
        workload, recorded_value = trial.place.workload, trial.facts.target
        target = benchmark.targets[workload].validation.value
        if recorded_value is not None and not math.isclose(recorded_value, target):
            yield f"ran {workload} to a target of {recorded_value}, but {target} is scored"

    board.notes.add_list(
        f"The scores follow rules {version}, but some trials ran under other rules. Budgets and "
        "hardware differ between versions, so their times may not compare:",
        _sentences_by_fact(trials, other_versions),
        Caveat.NOT_COMPARABLE,
    )
    board.notes.add_list(
        "Some trials ran with a different target from the one that is scored. A trial that "
        "stopped at an easier target may count as a miss:",
        _sentences_by_fact(trials, other_target),
        Caveat.NOT_COMPARABLE,
    )


def _note_mixtures(trials: list[TrialLog], notes: Notes) -> None:
    """Notes trials whose hardware, harness or ruleset differ, and trials that are unofficial."""
    entries_with_hardware = {trial.place.submission for trial in trials if trial.facts.hardware}

    def hardware(trial: TrialLog) -> Iterator[str]:
        if trial.facts.hardware:
            yield f"ran on {trial.facts.hardware}"
        elif trial.place.submission not in entries_with_hardware:
            yield "recorded no hardware"

    def harness(trial: TrialLog) -> Iterator[str]:
        if trial.facts.harness:
            yield f"ran in the {trial.facts.harness} harness"

    def ruleset(trial: TrialLog) -> Iterator[str]:
        if trial.ruleset:
            yield f"ran under the {trial.ruleset}-tuning ruleset"

    def unofficial(trial: TrialLog) -> Iterator[str]:
        return (f"ran unofficially: {reason}" for reason in trial.facts.unofficial if reason)

    if len(sentences := _sentences_by_fact(trials, hardware)) > 1:
        notes.add_list(
            "The hardware may be mixed. Seconds on different hardware do not compare, so consider "
            "scoring with --by=steps:",
            sentences,
            Caveat.NOT_COMPARABLE,
        )
    if len(sentences := _sentences_by_fact(trials, harness)) > 1:
        notes.add_list(
            "The harnesses are mixed. Each adds different overheads to a submission's time, so "
            "their times may not compare:",
            sentences,
            Caveat.NOT_COMPARABLE,
        )
    if len(sentences := _sentences_by_fact(trials, ruleset)) > 1:
        notes.add_list(
            "The tuning rulesets are mixed, but the rules rank each one separately. Pass "
            "--self_tuning_ruleset=true or false to score only one:",
            sentences,
            Caveat.NOT_COMPARABLE,
        )
    notes.add_list(
        "Some trials are unofficial, so scores that use them are not benchmark results:",
        _sentences_by_fact(trials, unofficial),
        Caveat.UNOFFICIAL,
        (trial.place.submission for trial in trials if any(trial.facts.unofficial)),
    )


def _note_doubtful_trials(board: Board, trials: list[TrialLog]) -> None:
    """Notes trials that are unfinished or damaged, or whose hit or miss is in doubt."""
    notes = board.notes
    findings_by_doubt = collections.defaultdict(list)
    for trial in trials:
        for text in _doubts(board, trial):
            findings_by_doubt[text].append((trial.place.submission, trial.place.folder))
    for text, findings in sorted(findings_by_doubt.items()):
        notes.add_findings(text, findings, Caveat.DOUBTFUL)
    notes.add_findings(
        "These trials have not finished. They are scored on the evals that they have so far, so a "
        "miss may yet become a hit:",
        (
            (trial.place.submission, f"{trial.place.folder} has the status '{trial.facts.status}'")
            for trial in trials
            if trial.facts.status in _UNFINISHED
        ),
        Caveat.UNFINISHED,
    )
    notes.add_findings(
        "These trials have damaged or unusual logs. They are scored on the evals that could be "
        "read, so their times may be wrong. Restore the files, or run the trials again:",
        (
            (trial.place.submission, f"{trial.place.folder} {flaw}")
            for trial in trials
            for flaw in (*trial.facts.flaws, *(trial.curve.flaws if trial.curve else ()))
        ),
        Caveat.DAMAGED,
    )


def note_trivial_targets(board: Board) -> None:
    """Notes the workloads on which a trial met the target before it had really trained."""

    def hits_at_once(trial: TrialLog) -> Iterator[str]:
        target = board.benchmark.targets[trial.place.workload].validation
        if times.hits_at_once(trial, board.benchmark):
            yield f"met the target of {trial.place.workload}, {target.value:g}, at step 1"

    # The entries without such a hit are ranked against it, so the caveat is the whole board's.
    board.notes.add_list(
        "Some targets were met at the first eval, by a model that was all but untrained. Such a "
        "time is that of one step, so the ranking on that workload says nothing about training. "
        "Set a harder target:",
        _sentences_by_fact(board.scored_trials, hits_at_once),
        Caveat.TRIVIAL_TARGET,
    )


def _doubts(board: Board, trial: TrialLog) -> Iterator[str]:
    """Yields the heading of a note for each reason to doubt this trial's hit or miss."""
    if (curve := trial.curve) is None or not len(curve.seconds):
        return
    targets = board.benchmark.targets[trial.place.workload]
    target = targets.validation
    budget = board.benchmark.budget_sec(trial.place.workload, trial.ruleset) or 0
    hit = targets.first_hit(curve)
    if hit is None and trial.facts.status is None and curve.seconds[-1] < EARLY_END_SHARE * budget:
        yield (
            "These trials count as misses, but their logs end well before the time budget. They "
            "may be running still, or may have crashed:"
        )
    if trial.facts.status is None and np.isnan(curve.validation).all():
        yield (
            "These trials count as misses, but have no validation value in any row. They may have "
            "diverged at once, or the column may have been emptied:"
        )
    if hit is None and _was_cut_short(board, trial):
        study = board.cells[trial.place.submission, trial.place.workload].studies[trial.place.study]
        if (curve.steps if board.options.by == "steps" else curve.seconds)[-1] < study.time:
            yield (
                "These trials count as misses, but --max_global_steps ended them early. With more "
                "steps, they might have improved their study's time:"
            )
    if hit is not None and budget and curve.seconds[hit] > budget + 1:
        yield (
            "These trials reached the target only after the budget had run out. The published "
            "procedure counts their times, and the written rules count a miss. In a speed-up, "
            "such a time is worse than a miss. Check that --rules and --self_tuning_ruleset fit "
            "these logs:"
        )
    # Rounding a huge value from a diverged trial could overflow, so those are left out.
    values = curve.validation[np.abs(curve.validation) < 1e9]
    decimals = len(repr(target.value).partition(".")[2])
    if decimals > 1 and (values.round(decimals - 1) == values).all():
        kept_decimals = next(k for k in range(1, decimals) if (values.round(k) == values).all())
        if (np.abs(values - target.value) <= 0.5 * 10.0**-kept_decimals).any():
            yield (
                "The validation values of these trials were rounded to fewer digits than the "
                "target has. A hit cannot be told from a near miss, so their times may be wrong:"
            )
    elif hit and not target.higher_is_better:
        # Losing its last digits lowers a value, which here can turn a miss into a hit.
        value = float(curve.validation[hit])
        if target.value != value == round(value, 2):
            yield (
                "In these trials, the value that reached the target has far fewer digits than the "
                "other rows. It may have been cut off, in which case the hit may be false:"
            )


def _was_cut_short(board: Board, trial: TrialLog) -> bool:
    """Returns whether --max_global_steps ended a trial that could have gone on to improve.

    Unless the scores count seconds, a limit at the step hint is a whole budget in steps.
    """
    assert trial.curve is not None
    if trial.facts.status != Status.STEP_LIMIT or trial.diverged_at_step is not None:
        return False
    step_hint = board.benchmark.targets[trial.place.workload].step_hint or math.inf
    return board.options.by == "time" or bool(trial.curve.steps[-1] < step_hint)


def _note_other_procedure(board: Board) -> None:
    """Notes each score and time that the other --procedure would change."""
    procedure = "written" if board.options.procedure == "published" else "published"
    options = replace(board.options, procedure=procedure)
    cells = times.times_to_target(board.trials, board.benchmark, options)
    other_board = replace(board, cells=board.cells | cells)
    differences = [
        f"{entry} would score {other_board.scores[entry]:.4f} instead of {score:.4f}"
        for entry, score in board.scores.items()
        if other_board.scores[entry] != score
    ]
    other_times, unit = other_board.times, "steps" if board.options.by == "steps" else "s"

    def describe(time: float) -> str:
        return "a miss" if time == math.inf else f"{time:.6g} {unit}"

    differences += [
        f"{entry} would get {describe(other_times[entry][workload])} on {workload} instead of "
        f"{describe(time)}"
        for entry, row in board.times.items()
        for workload, time in row.items()
        if other_times[entry][workload] != time
    ]
    board.notes.add_list(
        "The published leaderboards were not scored exactly as the rules are written, and here "
        "that matters. As written, a study's fastest trial counts, and a missing study or a hit "
        f"after the budget is a miss. With --procedure={procedure}, these figures would change:",
        differences,
    )
