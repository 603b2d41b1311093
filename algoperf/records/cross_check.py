"""Holds a trial's eval_measurements.csv against the trial's other records.

A score is computed from that one file, which may have been cut, edited or replaced. summary.json
says when the trial hit its target and where it ended, and measurements.csv has a copy of each eval.
"""

import contextlib
import csv
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from algoperf.records import evals
from algoperf.records.csv_reader import long_cells_allowed
from algoperf.records.evals import Curve
from algoperf.records.summary import Status

_COPY_NAME = "measurements.csv"
# A trial that ends in one of these ways has evaluated its last step.
_ENDS_WITH_AN_EVAL = (
    *(Status.TARGET_REACHED, Status.STEP_LIMIT),
    *(Status.SUBMISSION_STOPPED, Status.DIVERGED),
)
_TOLERANCE = 1e-6  # A spreadsheet drops the last digits when it saves a file.


def read_checked_curve(folder: str, metric: str, summary: Mapping[str, Any]) -> Curve:
    """Returns a trial's evals, with a flaw for each way in which its other records contradict them.

    `summary` has the valid fields of summary.json. The reference writes none, and gets no check.
    """
    # A running trial writes an eval to eval_measurements.csv first, so that file is read last.
    copies = _copied_evals(os.path.join(folder, _COPY_NAME), metric) if summary else []
    curve = evals.read_curve(folder, metric)
    flaws = [*_against_summary(curve, summary), *_against_copies(curve, copies)]
    return replace(curve, flaws=curve.flaws + flaws) if flaws else curve


def _against_summary(curve: Curve, summary: Mapping[str, Any]) -> Iterator[str]:
    """Yields a flaw for each of the summary's figures that the evals do not bear out."""
    hit_sec, hit_step = summary.get("time_to_target_sec"), summary.get("steps_to_target")
    has_hit = hit_sec is not None and hit_step is not None
    if has_hit and not (_is_close(curve.seconds, hit_sec) & (curve.steps == hit_step)).any():
        yield (
            f"reached its target after {hit_sec:.6g} s, at step {hit_step}, says its "
            f"summary.json, but {evals.FILE_NAME} has no such eval"
        )
        return
    # The summary of an unfinished trial can be one eval behind.
    if "status" not in summary or not Status(summary["status"]).is_result or not len(curve.steps):
        return
    last_step, final_step = curve.steps.max(), summary.get("global_step", math.nan)
    if last_step > final_step or (
        last_step < final_step and summary["status"] in _ENDS_WITH_AN_EVAL
    ):
        yield (
            f"ended at step {final_step}, says its summary.json, but the last eval in "
            f"{evals.FILE_NAME} is at step {last_step:.0f}"
        )
    elif summary.get("target_metric_name") == curve.metric:
        yield from _against_summarised_values(curve, summary)


def _against_summarised_values(curve: Curve, summary: Mapping[str, Any]) -> Iterator[str]:
    """Yields a flaw if the first hit or the best value is not the one that the summary has."""
    if summary.get("higher_is_better") is None:
        return
    sign = 1 if summary["higher_is_better"] else -1
    merits = np.where(np.isfinite(curve.validation), sign * curve.validation, -math.inf)
    target = summary.get("validation_target_value")
    if target is not None and "steps_to_target" in summary:
        first_hit = next(iter(curve.steps[merits >= sign * target]), None)
        if first_hit != summary["steps_to_target"]:
            yield (
                f"{_describe_hit(summary['steps_to_target'])}, says its summary.json, but by "
                f"{evals.FILE_NAME} it {_describe_hit(first_hit)}"
            )
            return
    best = summary.get("best_validation_value")
    if best is not None and not _is_close(merits.max(), sign * best):
        yield (
            f"has a best {curve.metric} of {best:.7g} in its summary.json, but of "
            f"{sign * merits.max():.7g} in {evals.FILE_NAME}"
        )


def _describe_hit(step: float | None) -> str:
    return "missed its target" if step is None else f"first hit its target at step {step:.0f}"


def _copied_evals(path: str, metric: str) -> list[list[float]]:
    """Returns the step, time and validation value of each eval that measurements.csv has.

    Nothing is scored from that file, so it is used as far as it can be read, and may be absent.
    """
    if not os.path.isfile(path):
        return []
    copies: dict[tuple[float, str], list[float]] = {}
    with (
        contextlib.suppress(OSError, ValueError, csv.Error),
        long_cells_allowed(),
        open(path, encoding="utf-8", errors="replace", newline="") as file,
    ):
        rows = csv.reader(line for line in file if line.endswith("\n"))
        header = next(rows, [])
        columns = [header.index(name) for name in ("global_step", "score", f"validation/{metric}")]
        duration_column = header.index("total_duration")
        for row in rows:
            if len(row) == len(header) and row[duration_column]:
                step, seconds, value = (float(row[column]) for column in columns)
                # A submission may log an eval's results again, at a later step.
                copies.setdefault((seconds, row[duration_column]), [step, seconds, value])
    return list(copies.values())


def _against_copies(curve: Curve, copies: list[list[float]]) -> Iterator[str]:
    """Yields a flaw if an eval in measurements.csv is missing or different, or one was inserted."""
    if not copies:
        return
    copy_at_step = {copy[0]: copy for copy in copies}
    rows = np.column_stack([curve.steps, curve.seconds, curve.validation])
    rows = rows[curve.steps <= max(copy_at_step)]
    expected_rows = np.reshape([copy_at_step.get(step, [-1] * 3) for step in rows[:, 0]], (-1, 3))
    steps = {
        "lacks": copy_at_step.keys() - set(rows[:, 0]),
        "differs in": set(rows[~_is_close(rows, expected_rows).all(axis=1), 0]),
    }
    for verb, bad_steps in steps.items():
        if bad_steps:
            yield (
                f"has an {evals.FILE_NAME} that {verb} {len(bad_steps)} of the evals in "
                f"{_COPY_NAME}, the first at step {min(bad_steps):.0f}"
            )


def _is_close(values: Any, expected: Any) -> Any:
    return np.isclose(values, expected, rtol=_TOLERANCE, atol=1e-9, equal_nan=True)
