"""Finds the values of a metric in a trial's logs, and thins them to what a chart needs."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from algoperf.errors import UsageError, did_you_mean
from algoperf.records import evals
from algoperf.records.csv_reader import read_sheet
from algoperf.records.discovery import printable
from algoperf.scoring.outcomes import TrialOutcome
from algoperf.scoring.report.charts import drawable
from algoperf.user_files import read_text

MAX_POINTS = 400  # A chart has no room for more in one curve.
VALIDATION, TEST = "validation", "test"  # These stand for the target metric of any workload.
MEASURES = {"time": "submission time (s)", "steps": "steps"}


class Values(NamedTuple):
    """One metric of one trial."""

    x: dict[str, np.ndarray]  # The places of the values, by each measure that the log has.
    y: np.ndarray

    @property
    def is_of_evals(self) -> bool:
        """Returns whether the values come from evals. Those of training steps have no time."""
        return "time" in self.x


def column_of(metric: str, outcome: TrialOutcome) -> str:
    """Returns the name that a metric has in a trial's log, such as validation/accuracy."""
    return f"{metric}/{outcome.targets.metric}" if metric in (VALIDATION, TEST) else metric


def has_target(metric: str, outcome: TrialOutcome) -> bool:
    """Returns whether a metric is the one that decides when the trial reaches its target."""
    return column_of(metric, outcome) == column_of(VALIDATION, outcome)


def logged_by(outcome: TrialOutcome, chosen_metric: str) -> dict[str, Values]:
    """Returns a trial's target metric on both splits, its training curves, and --metric."""
    curve = outcome.curve
    columns = {VALIDATION: curve.validation, TEST: curve.test}
    training = outcome.trial.training_curves()
    if chosen_metric not in (*columns, *training):
        columns[chosen_metric] = _eval_column(outcome, chosen_metric)
    x = {"time": curve.seconds, "steps": curve.steps}
    return {
        name: Values(x, drawable(y))
        for name, y in columns.items()
        if len(y) and (name == VALIDATION or not np.isnan(y).all())
    } | {
        name: thinned(Values({"steps": steps}, drawable(y)), MAX_POINTS)
        for name, (steps, y) in training.items()
    }


def _eval_column(outcome: TrialOutcome, name: str) -> np.ndarray:
    """Returns any column of a trial's evals, which is empty if their file is no longer at hand."""
    curve = outcome.curve
    for split, values in ((VALIDATION, curve.validation), (TEST, curve.test)):
        if name == column_of(split, outcome):
            return values
    path = os.path.join(outcome.trial.path or os.devnull, evals.FILE_NAME)
    if not os.path.isfile(path):
        return np.empty(0)
    text, clocks = read_text(path, "The log", evals.MAX_BYTES), ["score", "global_step"]
    seconds, steps, values = read_sheet(text, printable(path), clocks).numbers([*clocks, name])
    # A trial that is still running may have logged more since it was scored.
    values = values[evals.is_timed(seconds, steps)][: len(curve.steps)]
    return values if len(values) == len(curve.steps) else np.empty(0)


def names_in(logs: Iterable[Mapping[str, Values]], chosen_metric: str) -> list[str]:
    """Returns the metrics that any trial has, and refuses a --metric that is not among them."""
    names = list(dict.fromkeys([VALIDATION, *(name for log in logs for name in log)]))
    if chosen_metric not in names:
        raise UsageError(
            f"--metric: no trial has values of {chosen_metric!r}."
            f"{did_you_mean(chosen_metric, names)} Choose {', '.join(names[:8])}, or another "
            f"column of {evals.FILE_NAME} if the logs are in a local folder."
        )
    return names


def thinned(values: Values, limit: int, kept_row: int | None = None) -> Values:
    """Returns about `limit` of the values: the extremes of each stretch, and the last few.

    So a spike stays visible, and so do a gap and the steps before a divergence.
    """
    if (count := len(values.y)) <= limit:
        return values
    tail = limit // 8 + 1
    width = math.ceil(2 * count / (limit - tail))
    stretches = np.pad(values.y, (0, -count % width), "edge").reshape(-1, width)
    starts = width * np.arange(len(stretches))
    ends = [0, kept_row or 0, *range(count - tail, count)]
    extremes = [starts + stretches.argmin(1), starts + stretches.argmax(1)]
    rows = np.unique(np.concatenate([*extremes, ends]))
    return Values({measure: x[rows] for measure, x in values.x.items()}, values.y[rows])


def values_at(values: Values, measure: str, x: np.ndarray) -> np.ndarray:
    """Returns a trial's values at other places, by linear interpolation."""
    order = np.argsort(values.x[measure], kind="stable")
    return np.interp(x, values.x[measure][order], values.y[order])
