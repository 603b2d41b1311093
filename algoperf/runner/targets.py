"""Checks an eval against the workload's targets."""

import math
from collections.abc import Mapping

from algoperf import spec
from algoperf.rules.target import Target
from algoperf.runner.state import TrialState
from algoperf.workloads.base import Workload


def check_targets(row: Mapping[str, float], workload: spec.Workload, state: TrialState) -> None:
    """Notes in `state` what a row of eval_measurements.csv achieves.

    That is the best validation value so far, the time to target, and which targets are beaten.
    """
    column = f"validation/{workload.target_metric_name}"
    if column not in row:
        raise KeyError(
            f"The eval gave no {column}, only {', '.join(key for key in row if '/' in key)}."
        )
    target = _validation_target(workload, {**row, column: math.inf})
    state.higher_is_better = target.higher_is_better

    if math.isfinite(value := row[column]):  # As in a score, only this metric counts.
        best = state.best_validation_value
        state.best_validation_value = value if best is None else target.best([best, value])
        is_beaten = bool(workload.has_reached_validation_target(row))
        state.validation_goal_reached |= is_beaten
        # Equalling the target counts for the score, as published, but does not end the trial.
        if state.time_to_target_sec is None and target.is_hit(value, is_beaten=is_beaten):
            state.time_to_target_sec, state.steps_to_target = row["score"], state.global_step

    if not any(key.startswith("test/") for key in row):
        state.test_goal_reached = True
    elif math.isfinite(row.get(f"test/{workload.target_metric_name}", 0)):
        state.test_goal_reached |= bool(workload.has_reached_test_target(row))


def _validation_target(workload: spec.Workload, infinite_row: Mapping[str, float]) -> Target:
    """Returns the workload's target. If it has none, the value is NaN, which nothing reaches."""
    metric = workload.target_metric_name
    if isinstance(workload, Workload) and workload.task.validation_target_value is None:
        return Target(
            metric=metric, value=math.nan, higher_is_better=workload.task.higher_is_better
        )
    # Higher is better if infinity would reach the target, so no workload has to declare it.
    return Target(
        metric=metric,
        value=workload.validation_target_value,
        higher_is_better=bool(workload.has_reached_validation_target(infinite_row)),
    )
