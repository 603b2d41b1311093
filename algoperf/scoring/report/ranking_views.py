"""Shows whether the ranking holds with other targets and fewer trials, as charts and tables."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from algoperf.scoring.formatting import TextTable, counted, listed
from algoperf.scoring.report.charts import Axis, Chart, Series
from algoperf.scoring.report.content import Content
from algoperf.scoring.robustness import DRAWS, BudgetRanking, TargetRanking
from algoperf.scoring.standings import Standings


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The leaderboard at each value of one setting."""

    name: str
    axis: Axis
    x: list[float]
    headings: list[str]
    rankings: Sequence[TargetRanking | BudgetRanking]
    key: list[str]  # Sentences that explain it.

    def table(self, standings: Standings) -> TextTable:
        columns = dict(zip(self.headings, self.rankings, strict=True))
        return standings.by_entry(columns, lambda e, r: f"{r.scores[e]:.3f} ({r.ranks[e]})")

    def chart(self, content: Content) -> Chart:
        series = [
            Series(
                entry=place,
                label=entry,
                x=np.array(self.x, float),
                y=np.array([ranking.scores[entry] for ranking in self.rankings]),
                has_points=True,
            )
            for entry, place in content.places.items()
        ]
        y_axis = Axis.around("score", (score for line in series for score in line.y.tolist()))
        return Chart(title="", x=self.axis, y=y_axis, series=series, remark=" ".join(self.key))


def rankings(content: Content) -> dict[str, Sweep]:
    """Returns the sweeps that the results allow, by the stem of their files. One entry has none."""
    if len(content.places) == 1:
        return {}
    analysis, sweeps = content.standings.analysis, {}
    if analysis.by_target:
        sweeps["ranking_by_target"] = _by_target(analysis.by_target)
    if analysis.by_tuning_budget:
        sweeps["ranking_by_tuning_budget"] = _by_tuning_budget(analysis.by_tuning_budget)
    return sweeps


def charts(content: Content) -> dict[str, Chart]:
    return {stem: sweep.chart(content) for stem, sweep in rankings(content).items()}


def _by_target(by_target: list[TargetRanking]) -> Sweep:
    percents = [round(100 * ranking.relaxation, 6) for ranking in by_target]
    key = ["Each target is eased by a share of itself. Only the scores at 0% use the real targets."]
    if trivial := next((ranking for ranking in by_target if ranking.trivial), None):
        key.append(
            f"From {trivial.relaxation:.0%} on, an untrained model meets the target of "
            f"{listed(trivial.trivial, ', ', 4)}."
        )
    return Sweep(
        name="Ranking across targets",
        axis=Axis.around("targets eased by (%)", percents),
        x=percents,
        headings=[f"{percent:g}%" for percent in percents],
        rankings=by_target,
        key=key,
    )


def _by_tuning_budget(by_budget: list[BudgetRanking]) -> Sweep:
    counts = [ranking.trials for ranking in by_budget]
    return Sweep(
        name="Ranking by tuning budget",
        axis=Axis.around("trials in each study", counts, is_count=True),
        x=list(counts),
        headings=[counted(count, "trial") for count in counts],
        rankings=by_budget,
        key=[f"Each score is the mean over {DRAWS:,} random draws of so many trials of each study."],
    )
