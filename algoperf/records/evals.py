"""Reads a trial's eval_measurements.csv, for scoring."""

import os
import re
from dataclasses import dataclass

import numpy as np

from algoperf.records.csv_reader import read_sheet
from algoperf.records.discovery import EVALS_FILE, printable
from algoperf.user_files import read_text

FILE_NAME = EVALS_FILE
MAX_BYTES = 64 << 20

_MAX_TIME = 1e18  # No trial takes so many seconds or steps.
_TOTALS = ("total_duration", "accumulated_eval_time", "accumulated_logging_time")
_LOSS = re.compile(r"(train|validation)/(\w+_)?loss")


@dataclass(frozen=True, kw_only=True, slots=True)
class Curve:
    """Holds a trial's evals of one metric, in the order of the file. An empty cell is NaN."""

    metric: str
    seconds: np.ndarray  # Submission time.
    steps: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    accounts: dict[str, float]  # Where the time had gone by the last row, if the file says.
    flaws: list[str]  # Each completes a sentence about the trial, such as "has no eval".
    diverged_at_step: int | None = None  # From here on, the metric or a loss is NaN or infinite.


def is_timed(seconds: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Returns for each eval whether it has a time and a step that a trial could have."""
    return (np.minimum(seconds, steps) >= 0) & (np.maximum(seconds, steps) < _MAX_TIME)


def read_curve(folder: str, metric: str) -> Curve:
    """Returns the evals in a trial's folder, and notes whatever is wrong with the file."""
    path = os.path.join(folder, FILE_NAME)
    required_columns = ("score", "global_step", f"validation/{metric}")
    text = read_text(path, "The log", MAX_BYTES, newlines=False)
    sheet = read_sheet(text, printable(path), required_columns)
    seconds, steps, validation, test = sheet.numbers([*required_columns, f"test/{metric}"])
    flaws = list(sheet.flaws)

    has_time = is_timed(seconds, steps)
    watched = (n for n in sheet.header if _LOSS.fullmatch(n) or n == required_columns[-1].lower())
    gap_start = len(steps) - max(map(sheet.final_gap, watched), default=0)
    diverged_steps = steps[gap_start:][has_time[gap_start:]]
    if not has_time.all():
        flaws.append(f"has {np.count_nonzero(~has_time)} row(s) with no time or step, left out")
        seconds, steps, validation, test = (
            column[has_time] for column in (seconds, steps, validation, test)
        )
    if ((seconds[1:] < seconds[:-1]) | (steps[1:] <= steps[:-1])).any():
        flaws.append("repeats steps or goes back in time; its first hit in file order counts")
    if not len(seconds):
        flaws.append("has no eval, and counts as a miss")

    accounts = {}
    if len(seconds) and all(name in sheet.header for name in _TOTALS):
        total_sec, eval_sec, logging_sec = sheet.numbers(_TOTALS, last_row_only=True)[:, 0].tolist()
        known_accounts = {
            "submission": float(seconds[-1]),
            "eval": eval_sec,
            "logging": logging_sec,
        }
        if np.isfinite(other_sec := total_sec - sum(known_accounts.values())):
            accounts = known_accounts | {"other": max(other_sec, 0.0)}
    return Curve(
        metric=metric,
        seconds=seconds,
        steps=steps,
        validation=validation,
        test=test,
        accounts=accounts,
        flaws=flaws,
        diverged_at_step=int(diverged_steps[0]) if len(diverged_steps) else None,
    )
