"""Fits bands to the published runs of one workload under one version of the rules.

Three runs say little about their own spread, so each estimate of a spread is averaged over
neighbouring steps, and is raised to the median of the five points' if it is below that.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from algoperf.conformance.bands import PUBLISHED_PERIOD, SIGNALS, Band, log_of, medians
from algoperf.conformance.verdicts import Curves
from algoperf.records.training_curves import TrainingCurve
from algoperf.training.common import warmup_cosine

_WINDOW_GROWTH = 0.25  # A window is this fraction of the steps before it,
_LONGEST_WINDOW = 0.025  # but at most this fraction of the step hint.
_NEIGHBOURS = 2  # A spread is averaged over so many windows on each side.
# The next two are judgements, for what runs on one kind of machine cannot show. A true run may be
# ahead or behind by this fraction of its steps, and may be off by this fraction of a signal.
_LAG_SPREAD = 0.02
_LEAST_SPREAD = {"loss": 0.003, "grad_norm": 0.03, "validation": 0.0005}
_BORROWED_SHARE = 0.2  # Of the step hint. Later, two schedules differ by more than a shift.


def fit(runs: Mapping[int, Sequence[Curves]], step_hint: int) -> dict[int, dict[str, Band]]:
    """Returns the bands of each point, given its runs."""
    edges = _window_edges(step_hint)
    bands: dict[int, dict[str, Band]] = {point: {} for point in runs}
    for signal in SIGNALS:
        raw_bands = {point: _raw_band([r[signal] for r in runs[point]], edges) for point in runs}
        for point, band in raw_bands.items():
            spreads = [
                [other.at(other.run_spread, band.steps), other.at(other.row_spread, band.steps)]
                for other in raw_bands.values()
            ]
            run_spread, row_spread = np.maximum(band[2:], np.median(spreads, axis=0))
            lag_spread = _LAG_SPREAD * np.gradient(band.centre, np.log(band.steps))
            run_spread = np.sqrt(run_spread**2 + lag_spread**2 + _LEAST_SPREAD[signal] ** 2)
            bands[point][signal] = Band(band.steps, band.centre, run_spread, row_spread)
    return bands


def rescaled(run: Curves, point: Mapping[str, float], own_hint: int, step_hint: int) -> Curves:
    """Returns the start of a run, as it might have gone under another step hint.

    Each step moves to where the other schedule has the same sum of learning rates so far.
    """
    steps = range(int(_BORROWED_SHARE * step_hint))
    own_sums, sums = (
        np.cumsum([*map(warmup_cosine(1, point["warmup_factor"], hint), steps)])
        for hint in (own_hint, step_hint)
    )
    curves = {}
    for signal, curve in run.items():
        is_early = curve.steps < len(steps)
        moved_steps = np.interp(own_sums[curve.steps[is_early].astype(int)], sums, steps, right=-1)
        is_kept = moved_steps >= 0
        curves[signal] = TrainingCurve(moved_steps[is_kept], curve.values[is_early][is_kept])
    return curves


def _window_edges(step_hint: int) -> np.ndarray:
    edges = [PUBLISHED_PERIOD]
    while edges[-1] < step_hint:
        length = min(_WINDOW_GROWTH * edges[-1], _LONGEST_WINDOW * step_hint)
        edges.append(edges[-1] + PUBLISHED_PERIOD * max(1, round(length / PUBLISHED_PERIOD)))
    return np.minimum(edges, step_hint)


def _raw_band(curves: Sequence[TrainingCurve], edges: np.ndarray) -> Band:
    """Returns the mean and the spreads of some runs, over the steps that two of them cover."""
    # Nothing can be interpolated between step 0 or 1 and the next value, so those are left out.
    runs = [(c.steps[c.steps > 1], log_of(c.values[c.steps > 1])) for c in curves]
    windows = [np.searchsorted(edges, steps, side="right") for steps, _ in runs]
    smooth_runs = [
        (medians(window, steps), medians(window, values))
        for window, (steps, values) in zip(windows, runs, strict=True)
    ]
    first = np.ceil(sorted(steps[0] for steps, _ in smooth_runs)[1])
    last = np.floor(min(sorted(steps[-1] for steps, _ in smooth_runs)[-2], edges[-1]))
    first = max(first, edges[0])
    knots = np.array([first, *edges[(edges > first) & (edges < last)], last])
    levels = [
        np.interp(np.log(knots), np.log(steps), values, left=np.nan, right=np.nan)
        for steps, values in smooth_runs
    ]
    kernel = np.ones(2 * _NEIGHBOURS + 1)
    variance = np.pad(np.nanvar(levels, axis=0, ddof=1), _NEIGHBOURS, mode="reflect")
    run_spread = np.sqrt(np.convolve(variance, kernel / len(kernel), "valid"))
    row_variance = np.mean([_row_variance(*run, knots) for run in runs], axis=0)
    return Band(knots, np.nanmean(levels, axis=0), run_spread, np.sqrt(row_variance))


def _row_variance(steps: np.ndarray, values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Returns the variance of one value near each knot, from how its two neighbours predict it.

    That includes the error of interpolating, which a trial that logs at other steps is subject to.
    """
    positions = np.log(steps)
    share = (positions[1:-1] - positions[:-2]) / (positions[2:] - positions[:-2])
    errors = values[1:-1] - (1 - share) * values[:-2] - share * values[2:]
    variances = errors**2 / (1 + share**2 + (1 - share) ** 2)
    distances = abs(positions[1:-1] - np.log(knots)[:, None])
    third_nearest = np.sort(distances)[:, :3].max(axis=1, keepdims=True)
    is_near = distances <= np.maximum(third_nearest, _WINDOW_GROWTH)
    return is_near @ variances / is_near.sum(axis=1)
