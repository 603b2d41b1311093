"""Says how each trial ended, and why an entry missed a workload's target."""

import collections
import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass

from algoperf.records.summary import Status
from algoperf.scoring.benchmark import Benchmark
from algoperf.scoring.best import best_value
from algoperf.scoring.formatting import counted, format_value
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.options import ScoringOptions
from algoperf.scoring.times import Cell, CellKey, counted_hit

# A miss that ends before this share of its budget was cut short. The usual gap between a trial's
# last eval and its budget is one eval period, which is far less than the remaining quarter.
EARLY_END_SHARE = 0.75


class Reason(enum.StrEnum):
    """Says in a word or two how a trial ended, or why there is no trial."""

    REACHED = "reached"
    DIVERGED = "diverged"
    BUDGET_SPENT = "budget spent"
    STEP_LIMIT = "step limit"
    BEATEN = "beaten"  # It was stopped because another trial of its study had won.
    ENDED_EARLY = "ended early"  # It stopped short of its budget, and recorded no error.
    FAILED = "failed"
    UNFINISHED = "unfinished"
    NOT_RUN = "not run"
    PUBLISHED = "published"  # A published entry comes with its times, and no trials.


_REASON_OF_STATUS: dict[str, Reason] = {
    Status.BUDGET_SPENT: Reason.BUDGET_SPENT,
    Status.STEP_LIMIT: Reason.STEP_LIMIT,
    Status.BEATEN: Reason.BEATEN,
    Status.FAILED: Reason.FAILED,
    Status.RUNNING: Reason.UNFINISHED,
    Status.INTERRUPTED: Reason.UNFINISHED,
}
_AFTER_A_COUNT = {
    Reason.REACHED: "reached the target",
    Reason.BUDGET_SPENT: "spent the budget",
    Reason.STEP_LIMIT: "ended at the step limit",
    Reason.BEATEN: "stopped as beaten",
    Reason.UNFINISHED: "did not finish",
}


@dataclass(frozen=True, kw_only=True)
class Ending:
    """How one trial ended, and how close it came to the target."""

    reason: Reason
    diverged_at_step: int | None  # A trial can diverge after it has reached the target, too.
    best: float  # Its best validation value among the evals that count, or NaN.
    distance: float  # How far that is short of the target. It is not above 0 for a hit.

    @property
    def text(self) -> str:
        """Returns the ending for a table's cell, as in "diverged at step 150"."""
        if self.diverged_at_step is not None:
            prefix = "reached, then " if self.reason is Reason.REACHED else ""
            return f"{prefix}diverged at step {self.diverged_at_step:,}"
        is_short = self.distance > 0 and self.reason is not Reason.BEATEN
        return f"{self.reason}, {self.distance:.3g} short" if is_short else self.reason


@dataclass(frozen=True, kw_only=True)
class Miss:
    """Why an entry has no time on a workload."""

    reason: Reason  # The most common one among the trials that missed.
    trials: dict[Reason, int]  # How many trials ended in each way.
    best: float  # The best validation value of any trial that missed, or NaN.
    distance: float  # How far that is short of the target.
    text: str  # All of that in whole sentences.


def ending_of(trial: TrialLog, benchmark: Benchmark, options: ScoringOptions) -> Ending:
    """Returns a trial's ending. An eval after the budget counts only where a late hit would."""
    target, best = benchmark.targets[trial.place.workload].validation, math.nan
    if trial.curve is not None:
        is_lenient = options.procedure == "published" and options.by != "best"
        best = best_value(trial, benchmark, counts_late_evals=is_lenient)
    return Ending(
        reason=_reason(trial, benchmark, options.procedure),
        diverged_at_step=trial.diverged_at_step,
        best=best,
        distance=target.sign * (target.value - best),
    )


def _reason(trial: TrialLog, benchmark: Benchmark, procedure: str) -> Reason:
    curve, status = trial.curve, trial.facts.status or ""
    if curve is None or not len(curve.seconds):
        return _REASON_OF_STATUS.get(status, Reason.FAILED)
    if counted_hit(trial, benchmark, procedure) is not None:
        return Reason.REACHED
    if trial.diverged_at_step is not None:
        return Reason.DIVERGED
    if status:
        return _REASON_OF_STATUS.get(status, Reason.ENDED_EARLY)
    budget = benchmark.budget_sec(trial.place.workload, trial.ruleset) or 0
    is_early = curve.seconds[-1] < EARLY_END_SHARE * budget
    return Reason.ENDED_EARLY if is_early else Reason.BUDGET_SPENT


def stopped_at_target(trial: TrialLog, benchmark: Benchmark) -> bool:
    """Returns whether a trial was ended for reaching its target, with some of its budget left."""
    if trial.facts.status or trial.curve is None:
        return trial.facts.status == Status.TARGET_REACHED
    budget = benchmark.budget_sec(trial.place.workload, trial.ruleset) or math.inf
    has_hit = benchmark.targets[trial.place.workload].first_hit(trial.curve) is not None
    return has_hit and bool(trial.curve.seconds[-1] < budget)


def misses_of(
    entries: list[str],
    trials: list[TrialLog],
    cells: Mapping[CellKey, Cell],
    benchmark: Benchmark,
    options: ScoringOptions,
) -> dict[CellKey, Miss]:
    """Returns the reason for each entry and scored workload that has no time to target."""
    groups = collections.defaultdict(list)
    for trial in trials:
        groups[trial.place.submission, trial.place.workload].append(trial)
    return {
        key: _miss([ending_of(t, benchmark, options) for t in groups[key]], cells.get(key))
        for key in ((entry, workload) for entry in entries for workload in benchmark.scored)
        if key not in cells or cells[key].time == math.inf
    }


def _miss(endings: list[Ending], cell: Cell | None) -> Miss:
    """Sums up the endings of one entry's trials on one workload."""
    counts = dict(collections.Counter(ending.reason for ending in endings).most_common())
    # A beaten trial is in a study that has a hit, so it explains a miss only if nothing else does.
    reasons = sorted(counts, key=lambda reason: reason is Reason.BEATEN)
    reason = next((reason for reason in reasons if reason is not Reason.REACHED), Reason.NOT_RUN)
    misses = (e for e in endings if e.distance > 0 and e.reason is not Reason.BEATEN)
    closest = min(misses, key=lambda e: e.distance, default=None)
    sentences = []
    if cell and cell.is_published:
        reason, sentences = Reason.PUBLISHED, ["The published results give no reason."]
    elif not endings:
        sentences.append("It was not run.")
    else:
        if cell and cell.hits:
            sentences.append(
                f"Only {cell.hits} of {len(cell.studies)} studies reached the target, so their "
                "median is a miss."
            )
        tally = ", ".join(f"{count} {_AFTER_A_COUNT.get(r, r)}" for r, count in counts.items())
        sentences.append(f"Of {counted(len(endings), 'trial')}, {tally}.")
    if steps := [e.diverged_at_step for e in endings if e.diverged_at_step is not None]:
        sentences.append(f"The earliest divergence was at step {min(steps):,}.")
    if closest:
        sentences.append(
            f"The closest miss got to {format_value(closest.best)}, which is "
            f"{closest.distance:.3g} short of the target."
        )
    return Miss(
        reason=reason,
        trials=counts,
        best=closest.best if closest else math.nan,
        distance=closest.distance if closest else math.nan,
        text=" ".join(sentences),
    )
