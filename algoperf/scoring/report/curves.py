"""Works out the charts of a metric over the course of training, with one chart for a workload."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np

from algoperf.records.discovery import printable
from algoperf.scoring.best import cost_of
from algoperf.scoring.formatting import counted, format_time, listed
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.outcomes import TrialOutcome
from algoperf.scoring.report import metrics
from algoperf.scoring.report.charts import Axis, Chart, Dot, DotKind, Role, Series
from algoperf.scoring.report.content import Content
from algoperf.scoring.report.metrics import MAX_POINTS, MEASURES, Values

_ROOM_FOR_DIVERGENCE = 100  # An axis reaches so many times above the trials that did not diverge.


@dataclass(frozen=True, kw_only=True, slots=True)
class _Line:
    """The values of one trial, with whose they are."""

    entry: int
    outcome: TrialOutcome
    role: Role
    values: Values


def label_of(trial: TrialLog) -> str:
    place = trial.place
    return f"{place.submission}, {place.study}, trial {place.number}"


def roles_of(content: Content, entry: str, workload: str) -> list[Role]:
    """Returns the role of each of an entry's trials on a workload.

    A study's best trial is the one that set its time, or else the one that came closest. Under
    --by=best, it is the one with the best value.
    """
    group, cell = content.groups[workload][entry], content.board.cells[entry, workload]
    by_time = content.board.options.by != "best"

    def badness(outcome: TrialOutcome) -> tuple[float, float]:
        study, best = cell.studies[outcome.trial.place.study], outcome.ending.best
        time = study.time if by_time and study.best_trial is outcome.trial else math.inf
        return time, cost_of(best, outcome.targets.validation)

    best_of_study: dict[str, int] = {}
    for number in sorted(range(len(group)), key=lambda number: badness(group[number])):
        if len(group[number].curve.seconds):
            best_of_study.setdefault(group[number].trial.place.study, number)
    roles, best_trials = [Role.OTHER] * len(group), list(best_of_study.values())
    for rank, number in enumerate(best_trials):
        roles[number] = Role.MEDIAN if rank == len(best_trials) // 2 else Role.BEST
    return roles


def charts_of(
    content: Content,
    workload: str,
    metric: str,
    roles: Collection[Role] = tuple(Role),
    max_points: int = MAX_POINTS,
) -> dict[str, Chart]:
    """Returns a metric's chart against each measure that it has, with the curves of these roles."""
    lines = [
        _Line(entry=content.places[entry], outcome=outcome, role=role, values=values)
        for entry, group in content.groups[workload].items()
        for outcome, role in zip(group, roles_of(content, entry, workload), strict=True)
        if (role in roles or role is not Role.OTHER)
        and (values := content.values(outcome).get(metric))
    ]
    if not lines:
        return {}
    outcome = lines[0].outcome
    target = outcome.targets.validation
    column, has_target = metrics.column_of(metric, outcome), metrics.has_target(metric, outcome)
    sign = target.sign if column.endswith(f"/{target.metric}") else -1
    if lines[0].values.is_of_evals:
        y_axis = _axis_of_evals(printable(column), lines, sign, [target.value] * has_target)
    else:
        y_axis = _axis_of_training(column, lines)
    hits = [line.outcome.targets.first_hit(line.outcome.curve) for line in lines]
    lines = [
        replace(line, values=metrics.thinned(line.values, max_points, hit if has_target else None))
        for line, hit in zip(lines, hits, strict=True)
    ]
    charts = {}
    for measure in (m for m in MEASURES if all(m in line.values.x for line in lines)):
        series = [_series(line, measure) for line in lines if line.role in roles]
        series += _bands(lines, measure, sign) if Role.BAND in roles else []
        dots = [
            dot
            for line, hit in zip(lines, hits, strict=True)
            if line.role in roles
            for dot in _dots(line, measure, hit if has_target else None)
        ]
        longest = float(max([*(line.x.max() for line in series), *(d.x for d in dots)], default=0))
        chart = Chart(
            title=content.standings.marked_name(workload),
            x=Axis(
                MEASURES[measure],
                0,
                1.02 * longest or 1,
                is_count=measure == "steps",
                is_open_ended=True,
            ),
            y=y_axis,
            series=series,
            dots=dots,
            target=target.value if has_target else None,
            higher_is_better=sign > 0,
            remark=_remark_on_steps(content, workload) if measure == "steps" else "",
        )
        charts[measure] = _as_chosen(chart, content, workload, metric, measure)
    return charts


def _remark_on_steps(content: Content, workload: str) -> str:
    """Returns the same warning for every workload that an entry with outlying steps ran."""
    entries = list(content.board.step_outliers)
    if content.groups[workload].keys().isdisjoint(entries):
        return ""
    return f"A step of {listed(entries, ', ', 4)} may be many updates, so steps may not compare."


def _series(line: _Line, measure: str) -> Series:
    x, y = line.values.x[measure], line.values.y
    return Series(entry=line.entry, label=label_of(line.outcome.trial), x=x, y=y, role=line.role)


def _dots(line: _Line, measure: str, hit: int | None) -> Iterator[Dot]:
    """Yields a dot for the eval at which a trial reached the target, and one where it diverged."""
    curve, step = line.outcome.curve, line.outcome.trial.diverged_at_step
    if step is not None:
        # A norm that was logged many steps earlier says nothing about its size at the divergence.
        steps, earliest = line.values.x["steps"], 0 if line.values.is_of_evals else step - 1
        is_just_before = (earliest <= steps) & (steps <= step) & ~np.isnan(line.values.y)
        values_before = line.values.y[is_just_before]
        yield Dot(
            entry=line.entry,
            label=label_of(line.outcome.trial),
            remark=f"diverged at step {step:,}",
            x=step if measure == "steps" else float(np.interp(step, curve.steps, curve.seconds)),
            y=values_before[-1] if len(values_before) else math.nan,
            kind=DotKind.DIVERGED,
            role=line.role,
        )
    if hit is not None:
        seconds, steps = curve.seconds[hit], curve.steps[hit]
        yield Dot(
            entry=line.entry,
            label=label_of(line.outcome.trial),
            remark=f"reached the target at step {steps:,.0f}, after {format_time(seconds)} s",
            x=steps if measure == "steps" else seconds,
            y=curve.validation[hit],
            kind=DotKind.HIT,
            role=line.role,
        )


def _bands(lines: list[_Line], measure: str, sign: int) -> Iterator[Series]:
    """Yields each entry's median and range over its studies, for as long as its median study ran.

    A trial that has ended keeps its last value. A value that is not finite counts as the worst for
    the median, since leaving it out would flatter an entry that diverges.
    """
    for median_line in (line for line in lines if line.role is Role.MEDIAN):
        x = median_line.values.x[measure]
        studies = [
            metrics.values_at(line.values, measure, x)
            for line in lines
            if line.entry == median_line.entry and line.role is not Role.OTHER
        ]
        median = np.median(np.where(np.isnan(studies), -sign * math.inf, studies), axis=0)
        count = counted(len(studies), "study", "studies")
        yield Series(
            entry=median_line.entry,
            label=f"{median_line.outcome.trial.place.submission}, median of {count}",
            x=x,
            y=np.where(np.isfinite(median), median, np.nan),
            band=(np.fmin.reduce(studies), np.fmax.reduce(studies)),
            role=Role.BAND,
        )


def _axis_of_evals(label: str, lines: list[_Line], sign: int, targets: list[float]) -> Axis:
    """Returns an axis for the range in which the studies' best trials end.

    Early evals and diverged trials lie far from there, and would squeeze the rest flat.
    """
    curves = [line.values.y for line in lines if line.role is not Role.OTHER]
    signed = [np.sort(sign * y[np.isfinite(y)]) for y in curves if np.isfinite(y).any()]
    if not signed:
        return Axis.around(label, targets)
    # The worst tenth of each curve is left out, unless the curve has hardly any values.
    floor = np.median([y[math.ceil((len(y) - 1) / 10) if len(y) > 3 else 0] for y in signed])
    best = max(values[-1] for values in signed)
    return Axis.around(label, [*targets, sign * float(floor), sign * float(best)])


def _axis_of_training(label: str, lines: list[_Line]) -> Axis:
    """Returns an axis for a loss, a norm or a rate, which is logarithmic if they span decades."""
    values = np.concatenate([line.values.y for line in lines])
    if not len(values := values[~np.isnan(values)]):
        return Axis.around(label, [])
    sound_lines = (line for line in lines if line.outcome.trial.diverged_at_step is None)
    ceiling = max((np.fmax.reduce(line.values.y, initial=0) for line in sound_lines), default=0)
    low, high = values.min(), min(values.max(), _ROOM_FOR_DIVERGENCE * ceiling or math.inf)
    least_positive = values[values > 0].min(initial=high)
    if low >= 0 and high > 20 * least_positive:
        return Axis.around(label, [max(least_positive, 1e-7 * (ceiling or low)), high], log=True)
    return Axis.around(label, [low, high])


def _as_chosen(chart: Chart, content: Content, workload: str, metric: str, measure: str) -> Chart:
    """Applies --log_axes, --x_range and --y_range to a chart, as far as they are about it."""
    options, is_chosen_metric = content.options, metric == content.options.metric

    def chosen(name: str, axis: Axis, has_range: bool) -> Axis:
        if is_chosen_metric and options.is_log(name):
            values = np.concatenate([getattr(line, name) for line in chart.series] or [[]])
            positive = values[values > 0]
            low = axis.low if axis.low > 0 else positive.min(initial=axis.high)
            axis = Axis.around(axis.label, [low, axis.high], log=True)
        if has_range and (ends := options.range_of(name, workload)):
            axis = Axis(axis.label, *ends, axis.log and ends[0] > 0, axis.is_count)
        return axis

    return replace(
        chart,
        x=chosen("x", chart.x, measure == content.measure),
        y=chosen("y", chart.y, is_chosen_metric),
    )
