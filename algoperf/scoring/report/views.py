"""Works out the profiles, the table of times and the split of wall time, for page and figures."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from algoperf.scoring import profiles
from algoperf.scoring.board import Board
from algoperf.scoring.formatting import format_time
from algoperf.scoring.outcomes import TrialOutcome
from algoperf.scoring.report.charts import Axis, Chart, Series
from algoperf.scoring.report.content import Content
from algoperf.scoring.standings import OUTLIER_MARK, format_hits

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


def profile(content: Content) -> Chart:
    """Returns the chart of each entry's performance profile, drawn as exact steps."""
    board, series = content.board, []
    for entry, number in content.places.items():
        ratios = board.ratios[entry]
        finite = sorted(r for r in ratios.values() if r <= profiles.MAX_RATIO)
        x = np.repeat([1, *finite, profiles.MAX_RATIO], 2)[1:-1]
        y = np.repeat(np.arange(len(finite) + 1) / len(ratios), 2)
        start = 2 * finite.count(1)
        series.append(Series(entry=number, label=entry, x=x[start:], y=y[start:]))
    x_axis = Axis(f"τ: {content.measure} to target, divided by the best", 1, profiles.MAX_RATIO)
    y_axis = Axis("share of workloads within τ of the best", -0.02, 1.02)
    remark = "These profiles are of seconds, and do not make the scores by best value."
    remark = remark if board.options.by == "best" else ""
    return Chart(title="", x=x_axis, y=y_axis, series=series, remark=remark)


@dataclass(frozen=True, kw_only=True)
class HeatCell:
    """One coloured cell in the table of times to target."""

    text: str
    hits: str
    heat: float | None  # 1 for the best time, falling to 0 at four times that; None for no time.
    is_eliminated: bool  # The target was reached, but the rules count this time as a miss.


def heat_table(board: Board, workloads: Sequence[str]) -> dict[str, list[HeatCell]]:
    """Returns each entry's row in the coloured table of times to target."""
    best = {w: min(c.time for (_, name), c in board.cells.items() if name == w) for w in workloads}
    outliers = board.step_outliers if board.options.by == "steps" else {}

    def heat_cell(entry: str, workload: str) -> HeatCell:
        if (cell := board.cells.get((entry, workload))) is None:
            return HeatCell(text="not run", hits="", heat=None, is_eliminated=False)
        heat, is_outlier = None, workload in outliers.get(entry, ())
        if cell.time < math.inf:
            ratio = cell.time / best[workload] if best[workload] else 1
            heat = max(0.0, 1 - math.log(ratio, profiles.MAX_RATIO))
        return HeatCell(
            text=format_time(cell.time) + (OUTLIER_MARK if is_outlier else ""),
            hits=format_hits(cell),
            heat=heat,
            is_eliminated=workload in board.eliminated[entry],
        )

    return {entry: [heat_cell(entry, workload) for workload in workloads] for entry in board.scores}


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
