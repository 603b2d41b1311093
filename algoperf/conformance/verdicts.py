"""Decides whether a trial is inside the bands of the published runs, and says why."""

import contextlib
import enum
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from algoperf import rules
from algoperf.conformance import bands
from algoperf.conformance.bands import SIGNALS, Published, Reference, Windows
from algoperf.conformance.identity import Identity, NotComparableError, identify
from algoperf.errors import UsageError
from algoperf.records import bucket_store, evals
from algoperf.records.discovery import TrialLocation, find_trials
from algoperf.records.facts import TrialRecords, read_records
from algoperf.records.training_curves import FILE_NAME as LOSSES_FILE
from algoperf.records.training_curves import TrainingCurve, read_training_curves
from algoperf.storage import client

Curves = Mapping[str, TrainingCurve]

# A trial that differs by design is outside only if it is beyond its band by this fraction. The one
# such difference that has been measured is 7%: that of WMT's first loss between the frameworks.
ALLOWANCE = 0.1
_MIN_WINDOWS = 3
# Where the check is slow or weak, a trial is inside after this share of the step hint, with a note.
_LONGEST_WAIT = 0.1
_CAUSES = {
    "loss": "wrong or shuffled labels, other data or preprocessing, another batch size, or a "
    "lower precision",
    "grad_norm": "another batch size (a smaller one gives a larger norm), badly shuffled data, "
    "wrong labels, or a lower precision",
    "validation": "wrong labels or other data in the validation split, or, if the training loss "
    "is not inside either, the training data, the batch size or the precision",
}


class Verdict(enum.StrEnum):
    """Says how a trial stands against the published runs."""

    INSIDE = "inside"
    OUTSIDE = "outside"
    UNKNOWN = "unknown"


@dataclass(frozen=True, kw_only=True)
class Standing:
    """Holds a trial's verdict, with its reason and the evidence."""

    verdict: Verdict
    reason: str
    notes: list[str] = field(default_factory=list)
    outside_from_step: int | None = None
    reference: Reference | None = None  # It is None if the trial could not be compared.
    curves: Curves = field(default_factory=dict)
    windows: Mapping[str, Windows] = field(default_factory=dict)

    @property
    def compared_to_step(self) -> int:
        return int(max((w.ends.max(initial=0) for w in self.windows.values()), default=0))

    @property
    def outlasts_bands(self) -> bool:
        """Tells whether the trial has gone well past the last step that the bands cover."""
        last_step = max((curve.steps.max(initial=0) for curve in self.curves.values()), default=0)
        return bool(self.reference and last_step > 1.2 * self.reference.bands["loss"].steps[-1])

    def as_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "reason": self.reason,
            "notes": self.notes,
            "point": self.reference and self.reference.point,
            "bands": self.reference and self.reference.rules,
            "compared_to_step": self.compared_to_step,
            "outside_from_step": self.outside_from_step,
        }


def check_trials(
    experiment_dir: Path | str, assume_baseline: bool = False
) -> tuple[dict[str, Standing], list[str]]:
    """Returns the standing of each trial in a folder or at a URL, by its path below that.

    It also returns a remark on each folder that was passed over.
    """
    standings = {}
    with bucket_store.on_disk(experiment_dir) as top:
        discovery = find_trials(top)
        for place, folder in discovery.trials:
            standing = check_trial(place, folder, assume_baseline)
            if client.is_url(experiment_dir):  # A reason must not name the temporary copy.
                reason = standing.reason.replace(str(top), str(experiment_dir).rstrip("/"))
                standing = replace(standing, reason=reason)
            standings[place.folder] = standing
    return standings, discovery.passed_over


def check_trial(place: TrialLocation, folder: str, assume_baseline: bool = False) -> Standing:
    """Returns the standing of the trial in a folder, which may still be running."""
    try:
        records = read_records(place, folder)
        identity = identify(place, folder, records, assume_baseline)
    except (NotComparableError, UsageError, OSError) as error:
        return Standing(verdict=Verdict.UNKNOWN, reason=str(error))
    published, notes = bands.load(), list(identity.assumptions)
    curves = read_curves(folder, identity.workload)
    standing = _best_standing(curves, identity, published)
    if standing.verdict is Verdict.OUTSIDE:
        notes += _lookalikes(curves, identity, published)
    has_lost_its_loss = "loss" not in curves and os.path.isfile(Path(folder, LOSSES_FILE))
    if standing.verdict is Verdict.INSIDE and has_lost_its_loss:
        reason = (
            f"{LOSSES_FILE} has no training loss that can be read. Restore the file, or move it "
            "away to compare the evals alone."
        )
        standing = replace(standing, verdict=Verdict.UNKNOWN, reason=reason, notes=[])
    return replace(standing, notes=[*standing.notes, *notes, *_set_up_notes(records)])


def read_curves(folder: str, workload: str) -> dict[str, TrainingCurve]:
    """Returns each signal that can be read from a trial's folder."""
    curves = {name: c for name, c in read_training_curves(folder).items() if name in SIGNALS}
    with contextlib.suppress(UsageError):
        if os.path.isfile(Path(folder, evals.FILE_NAME)):
            curve = evals.read_curve(folder, rules.load().workloads[workload]["target_metric_name"])
            curves["validation"] = TrainingCurve(curve.steps, curve.validation)
    return curves


def judge(
    curves: Curves, reference: Reference, published: Published, differences: Sequence[str] = ()
) -> Standing:
    """Returns the standing of a trial's curves against the bands of one point.

    If the trial has known `differences` from the published runs, a small departure is `unknown`.
    """
    windows = reference.compare(curves)
    standing = Standing(
        verdict=Verdict.UNKNOWN, reason="", reference=reference, curves=curves, windows=windows
    )
    if departures := _departures(curves, windows, published.width):
        step, reason, causes = min(departures)
        notes = [f"The usual causes are {causes}."]
        if differences:
            notes.append(f"Even a correct set-up differs somewhat: {'; '.join(differences)}.")
            if not _departures(curves, windows, published.width, ALLOWANCE):
                reason += " That is close enough to come from a known difference."
                return replace(standing, reason=reason, notes=notes)
        return replace(
            standing, verdict=Verdict.OUTSIDE, reason=reason, notes=notes, outside_from_step=step
        )

    step_hint = rules.load(reference.rules).workloads[reference.workload]["step_hint"]
    detection_steps = published.detection_steps[reference.workload]
    reached = _steps_reached(windows)
    needed = {kind: steps or np.inf for kind, steps in detection_steps.items()}
    patience = {kind: min(steps, int(_LONGEST_WAIT * step_hint)) for kind, steps in needed.items()}
    if not any(step >= patience[kind] for kind, step in reached.items()):
        reason = (
            f"There is too little to judge by. That takes {patience['dense']:,} steps with the "
            f"loss logged every 100, {patience['sparse']:,} with it logged every 500, or "
            f"{patience['evals']:,} with evals alone, and values in {_MIN_WINDOWS} windows."
        )
        return replace(standing, reason=reason)
    notes = _limits(standing, reference, published.width)
    if not any(step >= needed[kind] for kind, step in reached.items()):
        notes.append(
            "The check is weak here: a run with another learning rate is often inside too."
        )
    reason = f"It follows the published runs through step {standing.compared_to_step:,}."
    return replace(standing, verdict=Verdict.INSIDE, reason=reason, notes=notes)


def _departures(
    curves: Curves, windows: Mapping[str, Windows], width: float, allowance: float = 0
) -> list[tuple[int, str, str]]:
    """Returns the step, the description and the usual causes of each signal that is outside."""
    departures = []
    for signal, signal_windows in windows.items():
        if len(places := np.flatnonzero(signal_windows.lasting_scores(allowance) > width)):
            first = places[0]
            step, ratio = int(signal_windows.starts[first]), np.exp(signal_windows.offsets[first])
            amount = (
                f"{ratio:.4g} times that of the published runs" if ratio < 1e20 else "not finite"
            )
            reason = (
                f"The {SIGNALS[signal]} is too {'high' if ratio > 1 else 'low'} from step "
                f"{step:,}, where it is {amount}."
            )
            departures.append((step, reason, _CAUSES[signal]))
    for signal in ("loss", "validation"):
        if signal in curves and _has_diverged(curves[signal].values):
            step = curves[signal].diverged_at_step or 0
            reason = (
                f"The {SIGNALS[signal]} is not finite from step {step:,}. No published run "
                "diverged."
            )
            departures.append((step, reason, "a lower precision, damaged data, or a faulty device"))
    return departures


def _has_diverged(values: np.ndarray) -> bool:
    """Returns whether the values end in NaN, or in three infinities.

    Nothing recovers from NaN, but one batch that cannot be aligned makes the CTC loss infinite.
    """
    return bool(np.isnan(values[-1:]).any() or np.isinf(values[-3:]).sum() == 3)


def _steps_reached(windows: Mapping[str, Windows]) -> dict[str, int]:
    """Returns how far each kind of log was compared: a dense or a sparse loss, and the evals."""
    reached = {}
    for signal, signal_windows in windows.items():
        if signal != "grad_norm" and len(signal_windows.ends) >= _MIN_WINDOWS:
            step = int(signal_windows.ends[-1])
            is_dense = signal_windows.rows.sum() > step / bands.PUBLISHED_PERIOD / 2
            reached["evals" if signal == "validation" else "dense" if is_dense else "sparse"] = step
    return reached


def _limits(standing: Standing, reference: Reference, width: float) -> list[str]:
    """Returns a note on each thing that the verdict `inside` does not cover."""
    notes = []
    for signal, title in SIGNALS.items():
        windows = standing.windows.get(signal)
        if windows is None or len(windows.ends) < 2:
            notes.append(f"The {title} has too few values within its band's steps to be checked.")
        elif abs(windows.scores[-1]) > width:
            notes.append(
                f"The {title} is beyond its band in the last window, which may be a spike."
            )
    if standing.outlasts_bands:
        notes.append("The trial goes on beyond the end of the bands, and is not checked there.")
    if reference.is_borrowed:
        notes.append("The bands are rescaled from rules 0.5, as the later runs ended after a step.")
    return notes


def _best_standing(curves: Curves, identity: Identity, published: Published) -> Standing:
    """Returns the most favourable standing among the versions that the trial may have run under."""

    def rank(standing: Standing) -> tuple[int, bool, float]:
        scores = np.concatenate([[0], *(windows.scores for windows in standing.windows.values())])
        order = [Verdict.INSIDE, Verdict.UNKNOWN, Verdict.OUTSIDE]
        return order.index(standing.verdict), standing.outlasts_bands, float(np.mean(abs(scores)))

    references = (
        reference
        for reference in published.references
        if (reference.workload, reference.point) == (identity.workload, identity.point)
        and reference.rules in identity.versions
    )
    standings = (judge(curves, r, published, identity.differences) for r in references)
    return min(standings, key=rank)


def _lookalikes(curves: Curves, identity: Identity, published: Published) -> list[str]:
    """Returns a note for each other point whose bands hold the trial."""
    return [
        f"It is inside the bands of point {point}, so it may be mislabelled."
        for point in range(1, len(published.points) + 1)
        if _best_standing(curves, replace(identity, point=point), published).verdict
        is Verdict.INSIDE
    ]


def _set_up_notes(records: TrialRecords) -> list[str]:
    """Returns a note for each recorded way in which the trial's arithmetic is not as published."""
    notes = [
        f"Unlike in the published runs, {reason}."
        for reason in records.facts.unofficial
        if "bfloat16" in reason
    ]
    if records.origin.settings.get("--micro_batches", "1") != "1":
        notes.append("With --micro_batches, batch norm sees fewer examples at a time.")
    return notes
