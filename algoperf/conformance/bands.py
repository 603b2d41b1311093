"""Loads the bands of the published runs, and measures how far a trial's curves are from them.

A *signal* is `loss`, `grad_norm` or `validation`, the target metric. All arithmetic is on the
logarithms of its values. benchmarks/conformance/ writes bands.json.
"""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from algoperf.records.training_curves import TrainingCurve

FILE = Path(__file__).with_name("bands.json")
SIGNALS = {"loss": "training loss", "grad_norm": "gradient norm", "validation": "validation metric"}
PUBLISHED_PERIOD = 100  # The published runs logged the loss every so many steps.
STORED_UNIT = 1e-4  # The file has logarithms as whole multiples of this.

_SMALLEST, _LARGEST = 1e-6, 1e30


class Windows(NamedTuple):
    """Holds a trial's distance from a band, in each window of steps in which it logged a value."""

    starts: np.ndarray
    ends: np.ndarray
    rows: np.ndarray  # How many values count in the window.
    offsets: np.ndarray  # The median of the log of the trial's value over the band's centre.
    spreads: np.ndarray  # The standard deviation of that offset, for a true run.

    @property
    def scores(self) -> np.ndarray:
        """Returns each window's offset in standard deviations."""
        return self.offsets / self.spreads

    def lasting_scores(self, allowance: float = 0) -> np.ndarray:
        """Returns for each window how far out both it and the next are, on the same side.

        One window alone decides nothing, because true runs have spikes too. The `allowance` is a
        fraction by which a value may be off before its distance begins to count.
        """
        margin = np.log1p(allowance)
        scores = (self.offsets - np.clip(self.offsets, -margin, margin)) / self.spreads
        first, second = scores[:-1], scores[1:]
        return np.minimum(abs(first), abs(second)) * (first * second > 0)


class Band(NamedTuple):
    """Describes one signal of the published runs at a list of steps, which bound its windows."""

    steps: np.ndarray
    centre: np.ndarray
    run_spread: np.ndarray  # The standard deviation among runs, which no averaging removes.
    row_spread: np.ndarray  # The standard deviation of one logged value within a run.

    def at(self, values: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Interpolates one of the band's arrays at other steps."""
        return np.interp(np.log(steps), np.log(self.steps), values)

    def compare(self, curve: TrainingCurve) -> Windows:
        """Returns the curve's distance in each window that it has completed.

        Later rows change no completed window, so a trial that is outside stays outside.
        """
        edges = self.steps[self.steps <= curve.steps.max(initial=0)]
        window = np.searchsorted(edges, curve.steps, side="right")
        is_used = (window > 0) & (window < len(edges))
        window, steps = window[is_used], curve.steps[is_used]
        offsets = log_of(curve.values[is_used]) - self.at(self.centre, steps)
        used_windows, counts = np.unique(window, return_counts=True)
        starts, ends = edges[used_windows - 1], edges[used_windows]
        # Values of neighbouring steps move together, so logging more often does not narrow a band.
        rows = np.minimum(counts, np.ceil((ends - starts) / PUBLISHED_PERIOD))
        middles = medians(window, steps)
        spreads = np.hypot(
            self.at(self.run_spread, middles), self.at(self.row_spread, middles) / np.sqrt(rows)
        )
        return Windows(starts, ends, rows, medians(window, offsets), spreads)


@dataclass(frozen=True, kw_only=True)
class Reference:
    """Holds the bands of one workload and one point, under one version of the rules."""

    workload: str
    rules: str
    point: int  # Its place in the baseline's list, counted from 1.
    is_borrowed: bool  # Whether it is made from the runs of another version, for want of its own.
    bands: Mapping[str, Band]

    def compare(self, curves: Mapping[str, TrainingCurve]) -> dict[str, Windows]:
        """Returns the windows of each signal that both the trial and the published runs have."""
        return {
            name: band.compare(curves[name]) for name, band in self.bands.items() if name in curves
        }


@dataclass(frozen=True, kw_only=True)
class Published:
    """Holds all that is kept of the published runs."""

    width: float  # A band reaches this many standard deviations to each side.
    points: list[dict[str, float]]
    batch_sizes: Mapping[str, int]
    # By workload and kind of log, the steps that it takes to catch most runs of another learning
    # rate, or None if they are never caught.
    detection_steps: Mapping[str, Mapping[str, int | None]]
    references: list[Reference]


def log_of(values: np.ndarray) -> np.ndarray:
    """Returns finite logarithms: a value of 0 counts as very small, and NaN as very large."""
    return np.log(np.clip(np.nan_to_num(values, nan=_LARGEST), _SMALLEST, _LARGEST))


def medians(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns the median of the values in each group, in the order of the groups' numbers."""
    order = np.lexsort((values, groups))
    _, firsts, counts = np.unique(groups[order], return_index=True, return_counts=True)
    return (values[order][firsts + (counts - 1) // 2] + values[order][firsts + counts // 2]) / 2


@functools.cache
def load() -> Published:
    """Returns the bands that come with the package."""
    document = json.loads(FILE.read_bytes())
    del document["source"]
    for entry in document["references"]:
        entry["bands"] = {
            signal: Band(np.array(steps, float), *np.multiply(arrays, STORED_UNIT))
            for signal, (steps, *arrays) in entry["bands"].items()
        }
    return Published(**document | {"references": [Reference(**e) for e in document["references"]]})
