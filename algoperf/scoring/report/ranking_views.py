"""Works out the charts of whether the ranking holds with other targets and with fewer trials."""

from collections.abc import Sequence

import numpy as np

from algoperf.scoring.report.charts import Axis, Chart, Series
from algoperf.scoring.report.content import Content
from algoperf.scoring.robustness import BudgetRanking, TargetRanking


def charts(content: Content) -> dict[str, Chart]:
    """Returns the charts that the results allow, under the names of their tables."""
    analysis = content.standings.analysis
    sweeps: dict[str, tuple[str, list[float], Sequence[TargetRanking | BudgetRanking]]] = {
        "scores_by_target": (
            "targets eased by (%)",
            [100 * ranking.relaxation for ranking in analysis.by_target],
            analysis.by_target,
        ),
        "scores_by_tuning_budget": (
            "trials in each study",
            [ranking.trials for ranking in analysis.by_tuning_budget],
            analysis.by_tuning_budget,
        ),
    }
    return {
        name: _chart(content, *sweep, " ".join(content.sections[name].lines))
        for name, sweep in sweeps.items()
        if name in content.sections
    }


def _chart(
    content: Content,
    label: str,
    x: list[float],
    rankings: Sequence[TargetRanking | BudgetRanking],
    remark: str,
) -> Chart:
    series = [
        Series(
            entry=place,
            label=entry,
            x=np.array(x, float),
            y=np.array([ranking.scores[entry] for ranking in rankings]),
            has_points=True,
        )
        for entry, place in content.places.items()
    ]
    return Chart(
        title="",
        x=Axis.around(label, x, is_count=True),
        y=Axis.around("score", (score for line in series for score in line.y.tolist())),
        series=series,
        remark=remark,
    )
