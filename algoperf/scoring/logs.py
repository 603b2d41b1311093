"""Reads the trials to score, from folders or a saved file, and assigns each to an entry."""

import collections
import dataclasses
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from algoperf.errors import UsageError, did_you_mean, require_format
from algoperf.fields import as_names
from algoperf.records import discovery, evals, json_types
from algoperf.records.cross_check import read_checked_curve
from algoperf.records.discovery import TrialLocation
from algoperf.records.evals import Curve
from algoperf.records.facts import TrialFacts, read_records
from algoperf.records.origin import TrialOrigin
from algoperf.records.summary import Status
from algoperf.records.training_curves import TrainingCurve, read_training_curves, step_of_nan_loss
from algoperf.scoring.notes import Notes
from algoperf.scoring.options import ScoringOptions
from algoperf.storage.files import replacing

FORMAT_VERSION = 1
_MAX_SAVED_BYTES = 2 << 30
_SERIES = ("seconds", "steps", "validation", "test")
_END_OF_A_TRIAL = ("submission_sec", "global_step")  # These are keys of summary.json.


@dataclass(frozen=True, kw_only=True, slots=True)
class TrialLog:
    """One trial as scoring sees it: where it belongs, how it was run, and its evals."""

    place: TrialLocation
    facts: TrialFacts
    origin: TrialOrigin
    summary: dict[str, Any] = field(default_factory=dict)  # The evals are held against it.
    path: str | None = None  # The trial's folder, or None if it came from a saved file.
    curve: Curve | None = None  # None until it is read, and for a trial with no eval file.
    training: dict[str, TrainingCurve] | None = None  # Set only if the folder will not last.

    @property
    def ruleset(self) -> str | None:
        """Returns the tuning ruleset that the trial recorded, or else one that its path names."""
        return self.facts.ruleset or self.place.ruleset

    @property
    def was_beaten(self) -> bool:
        """Returns whether --stop_beaten_trials has ended the trial."""
        return self.facts.status == Status.BEATEN

    @property
    def stopped_at(self) -> tuple[float, float]:
        """Returns the submission time and the step at which the trial ended, or 0 if unknown."""
        seconds, step = (self.summary.get(name, 0) for name in _END_OF_A_TRIAL)
        return seconds, step

    @property
    def diverged_at_step(self) -> int | None:
        """Returns the first step at which the trial is known to have diverged, or None."""
        return self.curve.diverged_at_step if self.curve else None

    def training_curves(self) -> dict[str, TrainingCurve]:
        """Reads the loss, the learning rate and the norms that the trial logged, by name.

        A trial from a file of saved results has none.
        """
        if self.training is not None:
            return self.training
        return read_training_curves(self.path) if self.path else {}

    def with_curve(self, metric: str) -> "TrialLog":
        """Returns this trial with its evals of `metric` read into `curve`."""
        if self.path and self.facts.has_evals:
            curve = read_checked_curve(self.path, metric, self.summary)
            # Losses are logged more often than evals, so they may show an earlier step.
            summary_step = self.summary.get("diverged_at_step")
            is_known_sound = bool(self.summary) and summary_step is None
            loss_step = None if is_known_sound else step_of_nan_loss(self.path)
            steps = [summary_step, loss_step, curve.diverged_at_step]
            step = min((step for step in steps if step is not None), default=None)
            return replace(self, curve=replace(curve, diverged_at_step=step))
        if self.facts.has_evals and (self.curve is None or self.curve.metric != metric):
            raise UsageError(
                f"The saved results do not have the column validation/{metric} for "
                f"{self.place.folder}. Score the original folder of logs instead."
            )
        return self


def gather(source: Path, options: ScoringOptions, notes: Notes) -> list[TrialLog]:
    """Returns the trials that the options select, without reading their eval files yet.

    Each trial's `place.submission` is the name of its entry on the leaderboard.
    """
    if source.is_file() and source.name != evals.FILE_NAME:
        trials = _load(source)
    else:
        search = discovery.find_trials(source.parent if source.is_file() else source)
        notes.add_list(
            "These folders were skipped, so nothing in them is scored:", search.passed_over
        )
        trials = [
            TrialLog(place=place, path=path, **read_records(place, path)._asdict())
            for place, path in search.trials
        ]
    if not any(trial.facts.has_evals for trial in trials):
        reasons = Notes(notes)
        reasons.add_list(
            "These trials are damaged:",
            (f"{trial.place.folder} {flaw}" for trial in trials for flaw in trial.facts.flaws),
        )
        raise UsageError(
            f"{source} holds no evals. Scoring reads <submission>/<study>/<workload>_<framework>/"
            f"trial_<n>/{evals.FILE_NAME}, and you can name any folder on that path.\n"
            f"{reasons.as_text(5)}".rstrip()
        )
    return select(trials, options, notes)


def select(trials: list[TrialLog], options: ScoringOptions, notes: Notes) -> list[TrialLog]:
    """Keeps the trials that the options select, and labels each with the name of its entry."""
    return _apply_selection(_of_one_ruleset(trials, options, notes), options, notes)


def _of_one_ruleset(
    trials: list[TrialLog], options: ScoringOptions, notes: Notes
) -> list[TrialLog]:
    """Keeps the trials of the ruleset that --self_tuning_ruleset chooses, if it is set."""
    if options.self_tuning_ruleset is None:
        return trials
    ruleset = "self" if options.self_tuning_ruleset else "external"
    left_out = [t.place.submission for t in trials if t.ruleset not in (None, ruleset)]
    if len(left_out) == len(trials):
        raise UsageError(
            f"--self_tuning_ruleset selects the {ruleset}-tuning ruleset, but no trial ran under "
            "it. Drop the flag."
        )
    notes.add_list(
        f"Only trials of the {ruleset}-tuning ruleset are scored. These submissions have trials "
        "of the other ruleset, which are left out:",
        left_out,
    )
    kept_trials = (trial for trial in trials if trial.ruleset in (None, ruleset))
    return [replace(t, place=replace(t.place, ruleset=ruleset)) for t in kept_trials]


def _apply_selection(
    trials: list[TrialLog], options: ScoringOptions, notes: Notes
) -> list[TrialLog]:
    """Keeps the included submissions' trials, and labels each with the name of its entry.

    The flags may name a submission by its folder, or one entry as the leaderboard shows it.
    """
    entries = _entry_names(trials, notes)
    names = [{trial.place.submission, entry} for trial, entry in zip(trials, entries, strict=True)]
    known_names = set().union(*names)
    include, exclude = map(as_names, (options.include_submissions, options.exclude_submissions))
    for name in (*include, *exclude):
        if name in known_names:
            continue
        hint = did_you_mean(name, known_names) or f" There are: {', '.join(sorted(known_names))}."
        if name in include:
            raise UsageError(f"--include_submissions: there is no submission {name!r}.{hint}")
        if not options.against:  # With --against, the name may be that of a published entry.
            notes.add(
                f"--exclude_submissions names {name!r}, but there is no such submission, so that "
                f"name excludes nothing.{hint}"
            )
    selection = [
        (trial, entry)
        for trial, entry, aliases in zip(trials, entries, names, strict=True)
        if aliases.isdisjoint(exclude) and not (include and aliases.isdisjoint(include))
    ]
    if not selection:
        raise UsageError("--include_submissions and --exclude_submissions leave nothing to score.")
    return [
        trial
        if entry == trial.place.submission
        else replace(trial, place=replace(trial.place, submission=entry))
        for trial, entry in selection
    ]


def _entry_names(trials: list[TrialLog], notes: Notes) -> list[str]:
    """Returns the name of each trial's entry, such as `adamw` or `adamw (jax)`.

    A submission is split if it ran one workload in two frameworks, or ran under two rulesets.
    Pooling those would give it twice the trials.
    """
    frameworks: dict[tuple[str, str], set[str | None]] = collections.defaultdict(set)
    rulesets: dict[str, set[str | None]] = collections.defaultdict(set)
    for trial in trials:
        if not trial.facts.has_evals:
            continue
        place = trial.place
        frameworks[place.submission, place.workload] |= {place.framework} - {None}
        rulesets[place.submission] |= {trial.ruleset} - {None}
    clashes = [key for key, values in frameworks.items() if len(values) > 1]
    split_by_framework = {submission for submission, _ in clashes}
    notes.add_list(
        "These submissions get a separate entry for each framework or ruleset, since pooling "
        "their trials would give them an advantage:",
        [f"{submission} ran {workload} in both frameworks" for submission, workload in clashes]
        + [
            f"{name} ran under both rulesets"
            for name, values in rulesets.items()
            if len(values) > 1
        ],
    )

    def name(trial: TrialLog) -> str:
        submission = trial.place.submission
        labels = (
            trial.place.framework if submission in split_by_framework else None,
            trial.ruleset if len(rulesets[submission]) > 1 else None,
        )
        return submission + "".join(f" ({label})" for label in labels if label)

    return [name(trial) for trial in trials]


def save(trials: list[TrialLog], path: Path) -> None:
    """Writes the trials as JSON Lines: a header, and then one trial on each line."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        print(json.dumps({"format_version": FORMAT_VERSION, "trials": len(trials)}), file=file)
        for trial in trials:
            fields = dataclasses.asdict(replace(trial, path=None, training=None))
            del fields["summary"], fields["training"]  # What the first revealed is among the flaws.
            if trial.curve:  # Earlier releases pass over an unknown key here, but not in the curve.
                fields["diverged_at_step"] = fields["curve"].pop("diverged_at_step")
            if trial.was_beaten:
                fields |= dict(zip(_END_OF_A_TRIAL, trial.stopped_at, strict=True))
            print(json.dumps(fields, default=_as_list), file=file)


def _as_list(series: np.ndarray) -> list[float | None]:
    """Returns a series as a list for JSON, with None for each value that is not finite."""
    return np.where(np.isfinite(series), series, None).tolist()  # type: ignore[call-overload]


def _load(path: Path) -> list[TrialLog]:
    """Reads the trials from a file that `save` wrote."""
    try:
        if path.stat().st_size > _MAX_SAVED_BYTES:
            raise ValueError("it is over the limit of 2 GiB")
        with path.open("rb") as file:
            if file.peek(1).startswith(b"\x80"):
                raise ValueError("it is a pickle, and loading one could run code")
            header = json.loads(file.readline())
            require_format(path, header["format_version"], FORMAT_VERSION)
            trials = [_saved_trial(json.loads(line)) for line in file if line.strip()]
        if len(trials) != header["trials"]:
            raise ValueError(f"it has {len(trials)} of its {header['trials']} trials")
    except (ValueError, KeyError, TypeError, RecursionError, OverflowError) as error:
        raise UsageError(
            f"{path} is not a file from --save_results_to_filename: {error}. "
            "Name the folder of logs, and save them again."
        ) from None
    return trials


def _saved_trial(fields: dict[str, Any]) -> TrialLog:
    """Rebuilds a trial from one line of a saved file."""
    if curve := fields["curve"]:
        series = np.array([curve[name] for name in _SERIES], float)
        if series.ndim != 2 or not evals.is_timed(*series[:2]).all():
            raise ValueError("a trial has an eval with no time or step")
        curve |= dict(zip(_SERIES, series, strict=True))
        step = TrainingCurve(curve["steps"], curve["validation"]).diverged_at_step
        curve = _checked(Curve, curve | {"diverged_at_step": fields.get("diverged_at_step", step)})
    json_types.require_fit(fields, dict.fromkeys(_END_OF_A_TRIAL, float))
    return TrialLog(
        summary={name: fields[name] for name in _END_OF_A_TRIAL if name in fields},
        place=_checked(TrialLocation, fields["place"]),
        facts=_checked(TrialFacts, fields["facts"]),
        origin=_checked(TrialOrigin, fields.get("origin", {})),
        curve=curve or None,
    )


def _checked(record_type: type, fields: dict[str, Any]) -> Any:
    """Returns a dataclass made from saved fields, once their types have been checked."""
    json_types.require_fit(fields, json_types.annotations_of(record_type))
    return record_type(**fields)
