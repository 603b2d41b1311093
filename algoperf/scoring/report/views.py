"""Works out the report's charts and tables as data, for both the page and the figures."""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from algoperf.records.discovery import printable
from algoperf.records.evals import Curve
from algoperf.rules.target import Target
from algoperf.scoring import profiles
from algoperf.scoring.board import Board
from algoperf.scoring.outcomes import TrialOutcome, by_workload
from algoperf.scoring.report.charts import Axis, Chart, Dot, Series
from algoperf.scoring.standings import format_hits, format_time
from algoperf.scoring.times import Cell

_MAX_POINTS = 150
MAX_ENTRIES_WITH_ALL_STUDIES = 4
_MAX_HYPERPARAMETERS = 24
MEASURES = {"time": "submission time (s)", "steps": "steps"}
# Each account of a trial's wall time has a label and a colour. The blue and green accounts make up
# the submission time. The reference records only their sum, which is shown as "training".
ACCOUNTS = {
    "submission": ("training", "#14568a"),
    "update": ("update", "#1f77b4"),
    "first_step": ("first step", "#4d5fc1"),
    "input_wait": ("input wait", "#12866b"),
    "prepare_for_eval": ("prepare for eval", "#5c8a1f"),
    "eval": ("eval", "#c45a10"),
    "setup": ("setup", "#a8487f"),
    "logging": ("logging", "#96722b"),
    "checkpoint": ("checkpoint", "#b23a3a"),
    "other": ("other", "#6d7883"),
}
# Each category of goodput has a label and a colour too.
GOODPUT = {
    "productive": ("steps that were kept", "#1f77b4"),
    "program_startup": ("compiling", "#4d5fc1"),
    "data_loading_sync": ("input wait", "#12866b"),
    "evaluation": ("eval", "#c45a10"),
    "device_initialization": ("starting the devices", "#7a4fa3"),
    "training_prep": ("setup", "#a8487f"),
    "checkpoint_save": ("saving", "#b23a3a"),
    "checkpoint_restore": ("restoring", "#96722b"),
    "wasted_progress": ("steps done again", "#5c8a1f"),
    "infrastructure_recovery": ("waiting for a restart", "#3d4650"),
    "other": ACCOUNTS["other"],
}


def profile(board: Board) -> Chart:
    """Returns the chart of each entry's performance profile, drawn as exact steps."""
    series = []
    for number, (entry, ratios) in enumerate(board.ratios.items()):
        finite = sorted(r for r in ratios.values() if r <= profiles.MAX_RATIO)
        x = np.repeat([1, *finite, profiles.MAX_RATIO], 2)[1:-1]
        y = np.repeat(np.arange(len(finite) + 1) / len(ratios), 2)
        start = 2 * finite.count(1)
        series.append(Series(entry=number, label=entry, x=x[start:], y=y[start:]))
    x_axis = Axis(f"τ: {board.options.by} to target, divided by the best", 1, profiles.MAX_RATIO)
    y_axis = Axis("share of workloads within τ of the best", -0.02, 1.02)
    return Chart(title="", x=x_axis, y=y_axis, series=series[::-1])


@dataclass(frozen=True, kw_only=True)
class HeatCell:
    """One coloured cell in the table of times to target."""

    text: str
    hits: str
    heat: float | None  # 1 for the best time, falling to 0 at four times that; None for no time.
    is_eliminated: bool  # The target was reached, but the rules count this time as a miss.


def heat_table(board: Board, workloads: list[str]) -> dict[str, list[HeatCell]]:
    """Returns each entry's row in the coloured table of times to target."""
    best = {w: min(c.time for (_, name), c in board.cells.items() if name == w) for w in workloads}

    def heat_cell(entry: str, workload: str) -> HeatCell:
        if (cell := board.cells.get((entry, workload))) is None:
            return HeatCell(text="not run", hits="", heat=None, is_eliminated=False)
        heat = None
        if cell.time < math.inf:
            ratio = cell.time / best[workload] if best[workload] else 1
            heat = max(0.0, 1 - math.log(ratio, profiles.MAX_RATIO))
        return HeatCell(
            text=format_time(cell.time),
            hits=format_hits(cell),
            heat=heat,
            is_eliminated=workload in board.eliminated[entry],
        )

    return {entry: [heat_cell(entry, workload) for workload in workloads] for entry in board.scores}


def curves(board: Board, outcomes: dict[str, list[TrialOutcome]], measure: str) -> list[Chart]:
    """Returns a chart of validation curves for each workload, against time or steps.

    It shows the best trial of each entry's median study. If there are few entries, it also shows
    the best trials of their other studies, faintly.
    """
    drawn_trials: dict[str, list[tuple[int, TrialOutcome, bool]]] = collections.defaultdict(list)
    for entry, entry_outcomes in outcomes.items():
        for workload, group in by_workload(entry_outcomes).items():
            best_trials = _best_trial_of_each_study(group, board.cells[entry, workload])
            median = best_trials[len(best_trials) // 2] if best_trials else None
            drawn_trials[workload] += [
                (board.entries.index(entry), outcome, outcome is not median)
                for outcome in best_trials
                if outcome is median or len(outcomes) <= MAX_ENTRIES_WITH_ALL_STUDIES
            ]
    workloads = sorted(drawn_trials, key=lambda name: (name not in board.benchmark.scored, name))
    return [
        _curve_chart(name, drawn_trials[name], measure) for name in workloads if drawn_trials[name]
    ]


def _best_trial_of_each_study(group: list[TrialOutcome], cell: Cell) -> list[TrialOutcome]:
    """Returns the trial that set each study's time, or else came closest, best study first."""

    def badness(outcome: TrialOutcome) -> tuple[float, float]:
        study, best = cell.studies[outcome.trial.place.study], outcome.validation.best
        shortfall = -outcome.targets.validation.sign * best
        time = study.time if study.best_trial is outcome.trial else math.inf
        return time, math.inf if math.isnan(best) else shortfall

    best_trials: dict[str, TrialOutcome] = {}
    for outcome in sorted((o for o in group if len(o.curve.seconds)), key=badness):
        best_trials.setdefault(outcome.trial.place.study, outcome)
    return list(best_trials.values())


def _curve_chart(
    workload: str, drawn_trials: list[tuple[int, TrialOutcome, bool]], measure: str
) -> Chart:
    """Returns one workload's chart, from triples of (entry's place, trial, whether faint)."""
    target, series, dots = drawn_trials[0][1].targets.validation, [], []
    for number, outcome, faint in drawn_trials:
        curve, label = outcome.curve, _label(outcome)
        x, y = curve.steps if measure == "steps" else curve.seconds, curve.validation
        hit = outcome.targets.first_hit(curve)
        rows = np.linspace(0, len(x) - 1, _MAX_POINTS).round().astype(int)
        rows = np.union1d(rows, [hit or 0])
        values = np.where(np.isfinite(y), y, np.nan)[rows]
        series.append(Series(entry=number, label=label, x=x[rows], y=values, faint=faint))
        if hit is not None and not faint:
            label = f"{label}: reached the target at {format_time(x[hit])}"
            dots.append(Dot(entry=number, label=label, x=x[hit], y=y[hit]))
    longest = max(float(line.x.max()) for line in series)
    y_range = _near_the_target(target, [outcome.curve for _, outcome, _ in drawn_trials])
    return Chart(
        title=workload,
        x=Axis(MEASURES[measure], 0, 1.02 * longest or 1),
        y=Axis.around(target.metric, [*y_range, *(dot.y for dot in dots)]),
        series=sorted(series, key=lambda line: (not line.faint, -line.entry)),
        dots=dots[::-1],
        target=target.value,
    )


def _near_the_target(target: Target, drawn_curves: list[Curve]) -> list[float]:
    """Returns the values that the vertical axis must include to show the range near the target.

    Early evals and diverged trials lie far from the target, and would squeeze the rest flat.
    """
    sign = target.sign
    signed_values = [
        sign * curve.validation[np.isfinite(curve.validation)] for curve in drawn_curves
    ]
    signed_values = [values for values in signed_values if len(values)]
    if not signed_values:
        return [target.value]
    floor = np.median([np.quantile(values, 0.1, method="higher") for values in signed_values])
    return [target.value, sign * float(floor), sign * float(max(map(np.max, signed_values)))]


def _label(outcome: TrialOutcome) -> str:
    place = outcome.trial.place
    return f"{place.submission}, {place.study}, trial {place.number}"


def hyperparameter_names(group: list[TrialOutcome]) -> list[str]:
    """Returns the names of these trials' hyperparameters, up to as many as the report shows."""
    names = dict.fromkeys(name for o in group for name in o.trial.facts.hyperparameters)
    return list(names)[:_MAX_HYPERPARAMETERS]


def sensitivities(entry: int, group: list[TrialOutcome]) -> Iterator[Chart]:
    """Yields a chart of the trials' best values against each numeric hyperparameter that varies."""
    target = group[0].targets.validation
    for name in hyperparameter_names(group):
        dots = [
            Dot(
                entry=entry,
                label=f"{_label(outcome)}: {value:.4g} gave {outcome.validation.best:.4g}",
                x=float(value),
                y=outcome.validation.best,
                filled=outcome.validation.reached,
            )
            for outcome in group
            if isinstance(value := outcome.trial.facts.hyperparameters.get(name), int | float)
            and abs(value) < 1e100
            and abs(outcome.validation.best) < 1e100
        ]
        if len(values := {dot.x for dot in dots}) > 1:
            yield Chart(
                title="",
                x=Axis.around(printable(name), values, log=0 < 10 * min(values) <= max(values)),
                y=Axis.around(f"best {target.metric}", [target.value, *(dot.y for dot in dots)]),
                dots=dots,
                target=target.value,
            )


def time_spent(group: list[TrialOutcome]) -> dict[str, float]:
    """Returns the seconds in each of `ACCOUNTS`, summed over the trials that record them."""
    return _totals((o.trial.facts.accounts or o.curve.accounts for o in group), ACCOUNTS)


def goodput(group: list[TrialOutcome]) -> dict[str, float]:
    """Returns the seconds in each category of `GOODPUT`, summed over the trials."""
    return _totals((outcome.trial.facts.goodput for outcome in group), GOODPUT)


def _totals(trials: Iterable[Mapping[str, float]], names: Iterable[str]) -> dict[str, float]:
    """Sums seconds by name, counts an unknown name as "other", and drops totals of zero."""
    totals = dict.fromkeys(names, 0.0)
    for name, seconds in (item for trial in trials for item in trial.items()):
        totals[name if name in totals else "other"] += seconds
    return {name: seconds for name, seconds in totals.items() if seconds > 0}
