"""Finds each workload's targets: in the rules, in a targets file, or in the trials' records."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from algoperf.errors import UsageError
from algoperf.records.evals import Curve
from algoperf.records.json_types import as_usable_number
from algoperf.rules import Rules
from algoperf.rules.target import Target
from algoperf.scoring.caveats import Caveat
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.notes import Notes
from algoperf.user_files import read_json


@dataclass(frozen=True, kw_only=True)
class WorkloadTargets:
    """What a workload asks of a trial: its targets, and the time allowed to reach them."""

    validation: Target
    test: Target | None = None  # It appears in the summaries, but does not affect a score.
    budget_sec: float | None = None  # Under external tuning. Self-tuning gets a multiple of it.
    step_hint: float | None = None

    @classmethod
    def from_values(
        cls,
        *,
        metric: str,
        higher_is_better: bool,
        target: float,
        test_target: float | None,
        budget_sec: float | None,
        step_hint: float | None,
    ) -> "WorkloadTargets":
        """Builds both splits' targets, which share one metric and one direction."""
        validation = Target(metric=metric, value=target, higher_is_better=higher_is_better)
        test = None if test_target is None else replace(validation, value=test_target)
        return cls(validation=validation, test=test, budget_sec=budget_sec, step_hint=step_hint)

    @property
    def metric(self) -> str:
        return self.validation.metric

    @property
    def test_value(self) -> float | None:
        return None if self.test is None else self.test.value

    def first_hit(self, curve: Curve) -> int | None:
        """Returns the row of a trial's first eval that reaches the validation target, or None."""
        target, values = self.validation, curve.validation
        candidates = (target.sign * values >= target.sign * target.value).nonzero()[0]
        return next((int(row) for row in candidates if target.is_hit(values[row])), None)


def from_rules(rules: Rules) -> dict[str, WorkloadTargets]:
    """Returns the targets of every workload that the rules know."""
    return {
        name: WorkloadTargets.from_values(
            metric=settings["target_metric_name"],
            higher_is_better=rules.higher_is_better[settings["target_metric_name"]],
            target=settings["validation_target_value"],
            test_target=settings.get("test_target_value"),
            budget_sec=settings.get("max_allowed_runtime_sec"),
            step_hint=settings.get("step_hint"),
        )
        for name, settings in rules.workloads.items()
    }


def from_records(
    name: str, trials: Sequence[TrialLog], rules: Rules, notes: Notes, needs_target: bool
) -> WorkloadTargets | None:
    """Returns the hardest targets that a workload's trials recorded, or None if none did.

    All trials are scored against the same target, since times to different ones do not compare.
    Unless `needs_target`, a workload with a metric but no target gets NaN, which nothing reaches.
    """
    may_lack_target = not needs_target and all(trial.facts.target is None for trial in trials)
    recorded = [
        WorkloadTargets.from_values(
            metric=facts.metric,
            higher_is_better=direction,
            target=math.nan if facts.target is None else facts.target,
            test_target=facts.test_target,
            budget_sec=facts.budget_sec,
            step_hint=facts.step_hint,
        )
        for facts in (trial.facts for trial in trials if trial.facts.has_evals)
        if facts.metric
        and (facts.target is not None or may_lack_target)
        and (direction := _direction(facts.metric, facts.higher_is_better, rules)) is not None
    ]
    metrics = {(targets.metric, targets.validation.higher_is_better) for targets in recorded}
    if len(metrics) > 1:
        descriptions = (
            f"{metric} ({'higher' if higher_is_better else 'lower'} is better)"
            for metric, higher_is_better in sorted(metrics)
        )
        raise UsageError(
            f"The trials of {name} record different metrics: {', '.join(descriptions)}. Choose "
            "one with --workload_targets, or leave some trials out with --exclude_submissions."
        )
    if not recorded:
        return None
    hardest = max(recorded, key=_hardness)
    if len(values := sorted({targets.validation.value for targets in recorded})) > 1:
        notes.add(
            f"The trials of {name} record different targets: {', '.join(map(str, values))}. All "
            f"are scored against the hardest, {hardest.validation.value}, so a trial that stopped "
            "at an easier target may count as a miss.",
            Caveat.NOT_COMPARABLE,
        )
    return hardest


def _hardness(targets: WorkloadTargets) -> tuple[float, float, str]:
    """Returns a sort key that grows with a harder target, and then with a shorter budget."""
    target = targets.validation
    # Any fixed order will do for what is left, so that the order of the trials cannot matter.
    tie_break = repr((targets.test_value, targets.budget_sec, targets.step_hint))
    return np.nan_to_num(target.sign * target.value), -(targets.budget_sec or np.inf), tie_break


def _direction(metric: str, declared_direction: bool | None, rules: Rules) -> bool | None:
    """Returns whether higher is better: as declared, or else as the rules say, or else None."""
    return rules.higher_is_better.get(metric) if declared_direction is None else declared_direction


@dataclass(frozen=True, kw_only=True)
class TargetsFile:
    """The workloads and targets that a --workload_targets file asks for."""

    base: list[str]
    held_out: list[str]
    targets: dict[str, WorkloadTargets]


def is_for_rules_05(targets_file: Path | None) -> bool:
    """Returns whether a targets file says that it is for rules 0.5.

    No other label identifies a version: the reference labels the files of both 0.6 and 1.0 as 0.6.
    """
    content = targets_file and read_json(targets_file, "--workload_targets")
    return isinstance(content, dict) and str(content.get("benchmark_version")).lstrip("v") == "0.5"


def read_targets_file(path: Path, rules: Rules) -> TargetsFile:
    """Reads a --workload_targets file, which is in the reference's format.

    The format has no budgets, so those still come from the rules.
    """
    content, origin = read_json(path, "--workload_targets"), f"--workload_targets {path}"
    if not isinstance(content, dict) or not isinstance(content.get("workloads"), dict):
        raise UsageError(f'{origin} must hold an object with "workloads"; see docs/scoring.md.')
    allowed_keys = {"benchmark_version", "base_workloads", "held_out_workloads", "workloads"}
    for key in content:
        if key not in allowed_keys and not key.startswith("_"):
            raise UsageError(
                f"{origin} has the key {key!r}, but may have only {sorted(allowed_keys)}."
            )
    targets = from_rules(rules)
    for name, settings in content["workloads"].items():
        targets[name] = _targets_in_file(settings, targets.get(name), rules, f"{origin}: {name}")
    held_out = content.get("held_out_workloads", [])
    base = content.get("base_workloads", list(content["workloads"]))
    for key, names in (("base_workloads", base), ("held_out_workloads", held_out)):
        if not isinstance(names, list) or not all(
            isinstance(name, str) and name in targets for name in names
        ):
            raise UsageError(f'{origin}: {key} must be a list of names from "workloads".')
    base = [name for name in dict.fromkeys(base) if name not in held_out]
    if not base:
        raise UsageError(f"{origin} has no base workload. List at least one that is not held out.")
    return TargetsFile(base=base, held_out=held_out, targets=targets)


def _targets_in_file(
    settings: Any, default: WorkloadTargets | None, rules: Rules, origin: str
) -> WorkloadTargets:
    """Checks one workload's entry in a targets file, and fills its gaps from `default`."""
    settings = settings if isinstance(settings, Mapping) else {}
    metric, declared = settings.get("target_metric_name"), settings.get("higher_is_better")
    target = as_usable_number(settings.get("validation_target_value"))
    if not isinstance(metric, str) or target is None:
        raise UsageError(
            f"{origin} needs a target_metric_name, and a number as its validation_target_value."
        )
    if not isinstance(direction := _direction(metric, declared, rules), bool):
        raise UsageError(f'{origin} needs "higher_is_better": true or false for {metric}.')
    return WorkloadTargets.from_values(
        metric=metric,
        higher_is_better=direction,
        target=target,
        test_target=default.test_value if default and default.metric == metric else None,
        budget_sec=default.budget_sec if default else None,
        step_hint=as_usable_number(settings.get("step_hint"))
        or (default.step_hint if default else None),
    )
