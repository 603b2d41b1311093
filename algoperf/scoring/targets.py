"""The target of each workload: from the rules, from a targets file, or from the trials' records."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from algoperf.errors import UsageError
from algoperf.rules import Rules
from algoperf.rules.target import Target
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.notes import Notes
from algoperf.user_files import as_number, read_json


@dataclass(frozen=True, kw_only=True)
class Goal:
    metric: str
    higher_is_better: bool
    target: float
    test_target: float | None = None
    budget_sec: float | None = None  # Of external tuning.
    step_hint: float | None = None

    def first_hit(self, values: np.ndarray, target: float | None) -> int | None:
        """The first row that equals or beats the target. NaN and infinity never do."""
        if target is None:
            return None
        wanted = Target(metric=self.metric, value=target, higher_is_better=self.higher_is_better)
        return wanted.first_hit(values.tolist())

    def best_row(self, values: np.ndarray) -> int | None:
        rows = np.flatnonzero(np.isfinite(values))
        best = np.argmax if self.higher_is_better else np.argmin
        return int(rows[best(values[rows])]) if len(rows) else None


def of_rules(rules: Rules) -> dict[str, Goal]:
    return {
        name: Goal(
            metric=figures["target_metric_name"],
            higher_is_better=rules.higher_is_better[figures["target_metric_name"]],
            target=figures["validation_target_value"],
            test_target=figures.get("test_target_value"),
            budget_sec=figures.get("max_allowed_runtime_sec"),
            step_hint=figures.get("step_hint"),
        )
        for name, figures in rules.workloads.items()
    }


def of_records(name: str, trials: Sequence[TrialLog], rules: Rules, notes: Notes) -> Goal | None:
    """One target for all of a workload's trials, since times to different ones do not compare."""
    goals = [
        Goal(
            metric=facts.metric,
            higher_is_better=direction,
            target=facts.target,
            test_target=facts.test_target,
            budget_sec=facts.budget_sec,
            step_hint=facts.step_hint,
        )
        for facts in (trial.facts for trial in trials if trial.facts.has_evals)
        if facts.metric
        and facts.target is not None
        and (direction := _direction(facts.metric, facts.higher_is_better, rules)) is not None
    ]
    if len(kinds := {(goal.metric, goal.higher_is_better) for goal in goals}) > 1:
        raise UsageError(
            f"The trials of {name} aim at different metrics: {sorted(kinds)}. Choose one with "
            "--workload_targets, or leave some out with --exclude_submissions."
        )
    if not goals:
        return None
    hardest = max(goals, key=_hardness)
    if len(targets := sorted({goal.target for goal in goals})) > 1:
        notes.say(
            f"The trials of {name} record different targets, {targets}, and all are held to "
            f"{hardest.target}. One that stopped at an easier target may count as a miss."
        )
    return hardest


def _hardness(goal: Goal) -> tuple[float, float, str]:
    sign = 1 if goal.higher_is_better else -1
    return sign * goal.target, -(goal.budget_sec or np.inf), repr(goal)


def _direction(metric: str, declared: bool | None, rules: Rules) -> bool | None:
    return rules.higher_is_better.get(metric) if declared is None else declared


@dataclass(frozen=True, kw_only=True)
class TargetsFile:
    base: list[str]
    held_out: list[str]
    goals: dict[str, Goal]


def is_for_rules_05(targets_file: Path | None) -> bool:
    """The reference labels the targets of both later versions 0.6, so only this label tells."""
    content = targets_file and read_json(targets_file, "--workload_targets")
    return isinstance(content, dict) and str(content.get("benchmark_version")).lstrip("v") == "0.5"


def read_targets_file(path: Path, rules: Rules) -> TargetsFile:
    """The reference's format. It has no budgets, so those stay the rules' own."""
    content, origin = read_json(path, "--workload_targets"), f"--workload_targets {path}"
    if not isinstance(content, dict) or not isinstance(content.get("workloads"), dict):
        raise UsageError(f'{origin} must hold an object with "workloads"; see docs/scoring.md.')
    known = {"benchmark_version", "base_workloads", "held_out_workloads", "workloads"}
    if stray := [key for key in content if key not in known and not key.startswith("_")]:
        raise UsageError(f"{origin} has the key {stray[0]!r}, but may have only {sorted(known)}.")
    goals = of_rules(rules)
    for name, figures in content["workloads"].items():
        goals[name] = _goal_in_file(figures, goals.get(name), rules, f"{origin}: {name}")
    held_out = content.get("held_out_workloads", [])
    base = content.get("base_workloads", list(content["workloads"]))
    for key, names in (("base_workloads", base), ("held_out_workloads", held_out)):
        if not isinstance(names, list) or not all(isinstance(n, str) and n in goals for n in names):
            raise UsageError(f'{origin}: {key} must be a list of names from "workloads".')
    base = [name for name in dict.fromkeys(base) if name not in held_out]
    if not base:
        raise UsageError(f"{origin} has no base workload.")
    return TargetsFile(base=base, held_out=held_out, goals=goals)


def _goal_in_file(figures: Any, usual: Goal | None, rules: Rules, origin: str) -> Goal:
    figures = figures if isinstance(figures, Mapping) else {}
    metric, declared = figures.get("target_metric_name"), figures.get("higher_is_better")
    target = as_number(figures.get("validation_target_value"))
    if not isinstance(metric, str) or target is None:
        raise UsageError(
            f"{origin} needs a target_metric_name, and a number as its validation_target_value."
        )
    if not isinstance(direction := _direction(metric, declared, rules), bool):
        raise UsageError(f'{origin} needs "higher_is_better": true or false for {metric}.')
    return Goal(
        metric=metric,
        higher_is_better=direction,
        target=target,
        test_target=usual.test_target if usual and usual.metric == metric else None,
        budget_sec=usual.budget_sec if usual else None,
        step_hint=as_number(figures.get("step_hint")) or (usual.step_hint if usual else None),
    )
