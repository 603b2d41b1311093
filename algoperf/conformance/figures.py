"""Draws trials over the bands that they were held against."""

import collections
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from algoperf.conformance import bands
from algoperf.conformance.bands import SIGNALS, Band
from algoperf.conformance.verdicts import Standing, Verdict

_COLOURS = {Verdict.INSIDE: "#0072b2", Verdict.OUTSIDE: "#d55e00", Verdict.UNKNOWN: "#444444"}
_BAND_COLOUR = "#d9dde1"
_REACH = 3  # The lower panels show distances of up to this many widths of the band.


def draw(standings: Iterable[Standing], folder: Path) -> list[Path]:
    """Writes a figure for each workload, version and point that has a trial, and lists them."""
    groups = collections.defaultdict(list)
    for standing in standings:
        if (reference := standing.reference) and standing.compared_to_step:
            name = f"{reference.workload}_rules_{reference.rules}_point_{reference.point}.png"
            groups[folder / name].append(standing)
    for path, group in groups.items():
        folder.mkdir(parents=True, exist_ok=True)
        _figure(group).savefig(path, dpi=110)
    return list(groups)


def _figure(standings: Sequence[Standing]) -> Figure:
    reference = standings[0].reference
    assert reference
    figure = Figure(figsize=(12, 6.5), layout="constrained")
    figure.suptitle(
        f"NAdamW on {reference.workload}, point {reference.point}, against the published runs "
        f"(bands for rules {reference.rules})"
    )
    panels = figure.subplots(2, len(SIGNALS), sharex=True, height_ratios=(3, 2))
    last_step = 1.5 * max(standing.compared_to_step for standing in standings)
    for (signal, title), (upper, lower) in zip(SIGNALS.items(), panels.T, strict=True):
        trials = [standing for standing in standings if signal in standing.windows]
        _draw_values(upper, signal, reference.bands[signal], trials, last_step)
        _draw_scores(lower, signal, trials)
        upper.set(title=title.capitalize(), xscale="log", xlim=(90, last_step))
    panels[1, 0].set_ylabel("Standard deviations from the centre")
    counts = collections.Counter(standing.verdict for standing in standings)
    handles = [Line2D([], [], color=_COLOURS[v], label=f"{v} ({n})") for v, n in counts.items()]
    band = Patch(color=_BAND_COLOUR, label="Band: for one value (above), for a window (below)")
    figure.legend(handles=[band, *handles], loc="outside lower center", ncols=4, frameon=False)
    return figure


def _draw_values(
    axes: Axes, signal: str, band: Band, standings: Sequence[Standing], last_step: float
) -> None:
    """Draws each logged value, over the range in which a single value may lie."""
    is_shown = band.steps <= last_step
    margin = bands.load().width * np.hypot(band.run_spread, band.row_spread)
    lows, centres, highs = (np.exp(band.centre + side * margin)[is_shown] for side in (-1, 0, 1))
    axes.fill_between(band.steps[is_shown], lows, highs, color=_BAND_COLOUR, linewidth=0)
    shown_values = [centres]
    for standing in standings:
        steps, values = standing.curves[signal]
        is_drawn = (steps >= bands.PUBLISHED_PERIOD) & (steps <= last_step) & np.isfinite(values)
        marker = "." if is_drawn.sum() < 60 else ""
        colour = _COLOURS[standing.verdict]
        axes.plot(steps[is_drawn], values[is_drawn], color=colour, marker=marker, linewidth=0.7)
        shown_values.append(values[is_drawn])
    axes.plot(band.steps[is_shown], centres, color="black", linestyle="--", linewidth=0.8)
    if signal != "validation":
        axes.set_yscale("log")
    elif len(values := np.concatenate(shown_values)):
        # A metric's first evals have so wide a band that it would flatten the curves.
        padding = 0.2 * np.ptp(values) + 1e-3
        axes.set_ylim(values.min() - padding, values.max() + padding)


def _draw_scores(axes: Axes, signal: str, standings: Sequence[Standing]) -> None:
    """Draws the distance of each window, which is what the verdict rests on."""
    width = bands.load().width
    axes.axhspan(-width, width, color=_BAND_COLOUR, linewidth=0)
    for standing in standings:
        windows, colour = standing.windows[signal], _COLOURS[standing.verdict]
        scores = np.clip(windows.scores, -_REACH * width, _REACH * width)
        axes.plot(windows.starts, scores, color=colour, marker=".", linewidth=0.7)
        if standing.outside_from_step:
            axes.axvline(standing.outside_from_step, color=colour, linestyle=":")
    axes.set(xlabel="Step", ylim=1.05 * _REACH * width * np.array([-1, 1]))
