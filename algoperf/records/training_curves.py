"""Reads what a submission logged while it trained, such as its loss, from measurements.csv.

Nothing is scored from that file, so it is used as far as it can be read, and may be absent.
"""

import contextlib
import csv
import os
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from algoperf.records.csv_reader import long_cells_allowed
from algoperf.records.discovery import printable
from algoperf.records.evals import is_timed

FILE_NAME = "measurements.csv"

_LEADING_COLUMNS = ("loss", "grad_norm", "learning_rate")
_TAIL_BYTES = 2048


class TrainingCurve(NamedTuple):
    """Holds the values that a trial logged under one name, with the step of each."""

    steps: np.ndarray
    values: np.ndarray  # These are NaN or infinite where the trial logged such a value.

    @property
    def diverged_at_step(self) -> int | None:
        """Returns the step from which no value is finite, or None if the last one is."""
        first = np.flatnonzero(np.isfinite(self.values)).max(initial=-1) + 1
        return int(self.steps[first]) if first < len(self.steps) else None


def read_training_curves(folder: str, last_bytes: int | None = None) -> dict[str, TrainingCurve]:
    """Returns a trial's `loss`, `grad_norm`, `learning_rate` and other norms, if it logged them.

    With `last_bytes`, only the rows in that many bytes at the end of the file are read.
    """
    path = os.path.join(folder, FILE_NAME)
    if not os.path.isfile(path):
        return {}
    with contextlib.suppress(OSError, csv.Error), long_cells_allowed(), open(path, "rb") as file:
        header = next(csv.reader([file.readline().decode("utf-8-sig", "replace")]), [])
        if last_bytes and (start := os.path.getsize(path) - last_bytes) > file.tell():
            file.seek(start)
            file.readline()
        lines = (line.decode(errors="replace") for line in file if line.endswith(b"\n"))
        return _curves(header, csv.reader(lines)) if "global_step" in header else {}
    return {}


def step_of_nan_loss(folder: str) -> int | None:
    """Returns the step from which a trial's loss is NaN or infinite, or None if it ends finite."""
    last_losses = read_training_curves(folder, _TAIL_BYTES).get("loss")
    if last_losses is None or last_losses.diverged_at_step is None:
        return None
    return read_training_curves(folder).get("loss", last_losses).diverged_at_step


def norm_by_group(name: str) -> str | None:
    """Returns "grad_norm" for "grad_norm/layer1", and None unless it is a layer group's norm."""
    norm, _, group = name.partition("/")
    return norm if group and "norm" in norm else None


def _curves(header: list[str], rows: Iterable[list[str]]) -> dict[str, TrainingCurve]:
    """Returns a curve for each column of interest that has numbers, and nothing else, in it."""
    names = [name for name in _LEADING_COLUMNS if name in header]
    names += [name for name in header if "norm" in name and name not in names]
    step_column, columns = header.index("global_step"), list(map(header.index, names))
    table = [
        # The reference writes NaN as an empty cell, which leaves a row with only its step.
        [
            row[step_column],
            *(row[c] if row.count("") < len(row) - 1 else "nan" for c in columns),
        ]
        for row in rows
        if len(row) == len(header) and row[step_column]
    ]
    curves = {}
    for place, name in enumerate(names, 1):
        with contextlib.suppress(ValueError):
            pairs = [(float(row[0]), float(row[place])) for row in table if row[place]]
            steps, values = np.reshape(pairs, (-1, 2)).T
            # The last steps before a divergence are written after the rows that precede them.
            order = np.argsort(steps, kind="stable")
            if len(order := order[is_timed(steps, steps)[order]]):
                curves[printable(name)] = TrainingCurve(steps[order], values[order])
    return curves
