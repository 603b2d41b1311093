"""Works out the charts of each entry's search, and of what fewer trials would have found."""

import math
from collections.abc import Iterator

import numpy as np

from algoperf.scoring.caveats import UNDERSTATED
from algoperf.scoring.endings import Reason, stopped_at_target
from algoperf.scoring.formatting import format_time, format_value
from algoperf.scoring.report.charts import Axis, Chart, Dot, DotKind, Series, drawable
from algoperf.scoring.report.content import Content
from algoperf.scoring.report.curves import label_of
from algoperf.scoring.tuning import ranges
from algoperf.scoring.tuning.searches import Search, TrialResult

KEY = (
    "A filled dot is a trial that reached the target, an open one missed it, and a cross diverged. "
    "A mark at the edge has no value on the axis. Vertical lines are the bounds of the search, if "
    "the trials recorded them."
)
_MAX_HYPERPARAMETERS = 24
_MAX_CHOICE_CHARACTERS = 16
_KINDS = {Reason.REACHED: DotKind.HIT, Reason.DIVERGED: DotKind.DIVERGED}


def results_of(content: Content, entry: str, workload: str) -> list[str]:
    """Returns what a search's trials can be compared by, the more telling first: "best" or "time".

    Trials that stop at the target all have about the same best value, so where most reach it, only
    their times tell them apart.
    """
    if (search := content.board.searches.get((entry, workload))) is None:
        return []
    hits = sum(result.time < math.inf for result in search.results)
    if 2 * hits >= len(search.results) and not search.ranks_by_best:
        return ["time", "best"]
    return ["best", "time"] if hits else ["best"]


def sensitivities(
    content: Content, entry: str, workload: str, result: str | None = None
) -> Iterator[Chart]:
    """Yields a chart of the trials' results against each hyperparameter that varies."""
    search = content.board.searches.get((entry, workload))
    if search is None or not search.ranges:
        return
    by_time = (result or results_of(content, entry, workload)[0]) == "time"
    unit = "steps" if content.measure == "steps" else "seconds"
    heights = [trial.time if by_time else trial.ending.best for trial in search.results]
    y_axis = _axis_of_times(unit, heights) if by_time else _axis_of_values(search, heights)
    for name, effect in list(search.effects.items())[:_MAX_HYPERPARAMETERS]:
        search_range = search.ranges[name]
        dots = [
            Dot(
                entry=content.places[entry],
                label=label_of(trial.trial),
                remark=_remark(trial, name, search, unit),
                x=x,
                y=height if math.isfinite(height) else math.nan,
                kind=_KINDS.get(trial.ending.reason, DotKind.MISS),
            )
            for trial, height in zip(search.results, heights, strict=True)
            if (x := _place(trial, search_range)) is not None
        ]
        bounds = [end for end in (search_range.low, search_range.high) if end is not None]
        yield Chart(
            title=name,
            x=_axis_of_range(search_range, bounds),
            y=y_axis,
            dots=dots,
            target=None if by_time else search.target.value,
            bounds=() if search_range.is_inferred else bounds,
            higher_is_better=search.target.higher_is_better and not by_time,
            remark=f"Effect: {effect.text}. Range: {search_range.text}.",
        )


def _axis_of_times(unit: str, times: list[float]) -> Axis:
    """Returns an axis with room at the top for the marks of the misses."""
    axis = Axis.around(f"{unit} to target", times)
    return Axis(axis.label, axis.low, axis.value_at(1.1)) if math.inf in times else axis


def _axis_of_values(search: Search, values: list[float]) -> Axis:
    """Returns an axis for best values that a few very bad trials cannot squeeze flat."""
    target = search.target
    gaps = [abs(value - target.value) for value in values if math.isfinite(value)]
    reach = 15 * float(np.quantile(gaps or [0], 0.75, method="lower")) or math.inf
    near_values = [value for value in values if not abs(value - target.value) > reach]
    return Axis.around(f"best {target.metric}", [target.value, *near_values])


def _axis_of_range(search_range: ranges.SearchRange, bounds: list[float]) -> Axis:
    if search_range.scale != "choice":
        return Axis.around(search_range.name, bounds, log=search_range.scale == "log")
    names = tuple(
        choice if len(choice) <= _MAX_CHOICE_CHARACTERS else f"{choice[:_MAX_CHOICE_CHARACTERS]}…"
        for choice in search_range.choices
    )
    return Axis(search_range.name, -0.5, len(names) - 0.5, names=names)


def _place(trial: TrialResult, search_range: ranges.SearchRange) -> float | None:
    """Returns where a trial lies on a hyperparameter's axis, or None if it has no place there."""
    if search_range.name not in trial.hyperparameters:
        return None
    value, choices = trial.hyperparameters[search_range.name], search_range.choices
    if search_range.scale == "choice":
        return choices.index(label) if (label := ranges.label_of(value)) in choices else None
    is_number = isinstance(value, int | float)
    return value if is_number and search_range.low <= value <= search_range.high else None


def _remark(trial: TrialResult, name: str, search: Search, unit: str) -> str:
    time = f" in {format_time(trial.time)} {unit}" if trial.time < math.inf else ""
    value = ranges.label_of(trial.hyperparameters[name])[:200]
    best = f"best {search.target.metric} {format_value(trial.ending.best)}"
    return f"{name} {value}, {best}, {trial.ending.text}{time}"


def best_of_k(content: Content, result: str) -> dict[str, Chart]:
    """Returns a chart for each base workload of what a study would find with fewer trials.

    `result` is "best" for the expected best value, or "hit" for the chance of reaching the target.
    """
    charts = {}
    for workload in content.board.benchmark.base:
        keys = ((entry, workload) for entry in content.places)
        searches = [content.board.searches[key] for key in keys if key in content.board.searches]
        most_trials = max((search.best_of_k[-1].trials for search in searches), default=1)
        if most_trials == 1:
            continue
        series = [_best_of_k_line(content, search, result) for search in searches]
        target = searches[0].target
        y_axis = Axis("chance of reaching the target", -0.03, 1.03)
        if result == "best":
            values = np.concatenate([line.y for line in series]).tolist()
            y_axis = _axis_of_values(searches[0], values)
        trials = (trial.trial for search in searches for trial in search.results)
        is_understated = result == "best" and any(
            stopped_at_target(trial, content.board.benchmark) for trial in trials
        )
        charts[f"best_of_k/{workload}/{result}"] = Chart(
            title=workload,
            x=Axis.around("trials in a study", [1, most_trials], is_count=True),
            y=Axis(y_axis.label.replace("best", "expected best", 1), y_axis.low, y_axis.high),
            series=series,
            target=target.value if result == "best" else None,
            higher_is_better=target.higher_is_better or result == "hit",
            remark=UNDERSTATED if is_understated else "",
        )
    return charts


def _best_of_k_line(content: Content, search: Search, result: str) -> Series:
    values = [k.expected_best if result == "best" else k.p_hit for k in search.best_of_k]
    return Series(
        entry=content.places[search.entry],
        label=search.entry,
        x=np.array([k.trials for k in search.best_of_k], float),
        y=drawable(np.array(values)),
        has_points=True,
    )
