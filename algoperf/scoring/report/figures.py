"""Lists the report's figures, and draws each as a matplotlib `Figure` when it is asked for."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias, TypeVar

import numpy as np
from matplotlib.figure import Figure

from algoperf.errors import did_you_mean
from algoperf.scoring.file_names import file_stems
from algoperf.scoring.report import curves, drawing, metrics, ranking_views, tuning_views, views
from algoperf.scoring.report.charts import VIEWS, Chart, DotKind, describe_view
from algoperf.scoring.report.content import Content
from algoperf.scoring.report.drawing import save
from algoperf.scoring.report.options import ReportOptions
from algoperf.scoring.standings import HELD_OUT_MARK, Standing, Standings

__all__ = ["Figures", "profile", "save"]

# A figure with more than these would not fit on a page, and goes on in another.
_MAX_PANELS, _MAX_ROWS, _MAX_HEAT_ROWS, _MAX_HEAT_COLUMNS = 15, 32, 22, 14
_TRAINING = ("loss", "grad_norm", "learning_rate")

_Item = TypeVar("_Item")
_Recipes: TypeAlias = Iterator[tuple[str, Callable[[], Figure]]]


class Figures(Mapping[str, Figure]):
    """A report's figures, by the stems of their files. Each look-up draws a new `Figure`."""

    def __init__(self, content: Content) -> None:
        self._recipes = dict(_recipes(content))

    def __getitem__(self, name: str) -> Figure:
        if name not in self._recipes:
            raise KeyError(f"There is no figure {name}.{did_you_mean(str(name), self._recipes)}")
        with drawing.style():
            return self._recipes[name]()

    def __contains__(self, name: object) -> bool:
        return name in self._recipes

    def __iter__(self) -> Iterator[str]:
        return iter(self._recipes)

    def __len__(self) -> int:
        return len(self._recipes)

    def __repr__(self) -> str:
        return f"Figures({', '.join(self)})"


@drawing.style()
def profile(standings: Standings) -> Figure:
    """Draws the performance profiles, for `algoperf score`."""
    content = Content.of(standings, ReportOptions(), {})
    return _panels(content, [views.profile(content)])


def _recipes(content: Content) -> _Recipes:
    """Yields each figure's name with the function that draws it."""
    panels, entries = partial(_panels, content), list(content.places)
    rows = content.standings.rows
    yield from _paged("leaderboard", partial(_leaderboard, content), _parts(rows, _MAX_ROWS))
    yield "performance_profile", partial(panels, [views.profile(content)])
    blocks = [
        (some_entries, workloads)
        for some_entries in _parts(entries, _MAX_HEAT_ROWS)
        for workloads in _parts(content.standings.workloads_run(), _MAX_HEAT_COLUMNS)
    ]
    yield from _paged("time_to_target", lambda block: _heat_table(content, *block), blocks)
    yield from _curve_recipes(content)
    spent = [(entry, views.time_spent(group)) for entry, group in content.trials.items()]
    bars = _parts([(entry, seconds) for entry, seconds in spent if seconds], _MAX_ROWS)
    yield from _paged("where_the_time_went", partial(_time_spent, content), bars)
    for name, chart in ranking_views.charts(content).items():
        yield name, partial(panels, [chart])
    best_of_k = list(tuning_views.best_of_k(content, "best").values())
    yield from _paged(
        "best_of_k_trials", partial(_marked_panels, content), _parts(best_of_k, _MAX_PANELS)
    )
    stems = file_stems(content.own_names).values()
    for entry, stem in zip(entries, stems, strict=True):
        charts = [
            replace(chart, title=f"{entry} on {workload}", remark=tuning_views.KEY)
            for workload in content.board.benchmark.base
            for chart in tuning_views.sensitivities(content, entry, workload)
        ]
        yield from _paged(f"hyperparameters_{stem}", panels, _parts(charts, _MAX_PANELS))


def _curve_recipes(content: Content) -> _Recipes:
    """Yields the figures of all workloads' curves, and a figure for each workload."""
    roles, _ = VIEWS[content.view]
    workloads = [name for name in content.groups if name in content.board.benchmark.scored]
    draw = partial(_marked_panels, content, remarks=[describe_view(content.view)])

    def charts_of(workload: str, metric: str) -> dict[str, Chart]:
        return curves.charts_of(content, workload, metric, roles)

    by_workload = {workload: charts_of(workload, content.options.metric) for workload in workloads}
    for measure in metrics.MEASURES:
        charts = [charts[measure] for charts in by_workload.values() if measure in charts]
        yield from _paged(f"curves_by_{measure}", draw, _parts(charts, _MAX_PANELS))
    for workload, stem in file_stems(workloads).items():
        if by_measure := by_workload[workload]:
            chart = by_measure.get(content.measure, by_measure["steps"])
            yield f"workload_{stem}", partial(draw, [chart])
        if charts := [chart for name in _TRAINING for chart in charts_of(workload, name).values()]:
            yield f"training_{stem}", partial(draw, charts)


def _key_to_marks(charts: Sequence[Chart]) -> list[str]:
    """Returns a sentence that explains the marks in charts of curves, if they have any."""
    kinds = {dot.kind for chart in charts for dot in chart.dots}
    has_strays = any(map(drawing.marks_of_strays, charts))
    marks = {
        "a dot for reaching the target": DotKind.HIT in kinds,
        "a cross for diverging": DotKind.DIVERGED in kinds,
        "a triangle at the edge for a curve that lies off the axis": has_strays,
        f"{HELD_OUT_MARK} for a held-out variant": any(HELD_OUT_MARK in c.title for c in charts),
    }
    phrases = [phrase for phrase, is_drawn in marks.items() if is_drawn]
    return [f"Marks: {', '.join(phrases)}."] if phrases else []


def _parts(items: Sequence[_Item], size: int) -> list[Sequence[_Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _paged(name: str, draw: Callable[[_Item], Figure], parts: Sequence[_Item]) -> _Recipes:
    """Yields a figure for each part: `name`, and then `name.2` and so on."""
    for number, part in enumerate(parts, 1):
        yield name if number == 1 else f"{name}.{number}", partial(draw, part)


def _captioned(figure: Figure, content: Content, remarks: Sequence[str] = ()) -> Figure:
    drawing.add_caption(figure, [*content.caption, *remarks])
    return figure


def _panels(content: Content, charts: Sequence[Chart], remarks: Sequence[str] = ()) -> Figure:
    figure = drawing.grid(charts, list(content.places), content.styles)
    return _captioned(figure, content, [*remarks, *dict.fromkeys(c.remark for c in charts)])


def _marked_panels(
    content: Content, charts: Sequence[Chart], remarks: Sequence[str] = ()
) -> Figure:
    return _panels(content, charts, [*remarks, *_key_to_marks(charts)])


def _leaderboard(content: Content, rows: Sequence[Standing]) -> Figure:
    """Draws each entry's score as a dot, on a bar for its 95% interval."""
    figure, axes = drawing.with_rows([row.submission for row in rows], 0.22)
    for height, row in enumerate(rows):
        colour = content.styles[content.places[row.submission]].light
        if row.bootstrap:
            axes.hlines(height, *row.bootstrap.score_interval, colour, linewidth=5, alpha=0.4)
        axes.plot(row.score, height, "o", color=colour, markersize=5, clip_on=False)
        axes.text(1.02, height, f"{row.score:.4f}", va="center")
    has_intervals = any(row.bootstrap and not row.has_one_study for row in rows)
    axes.set(xlim=(0, 1), xlabel="score, with its 95% interval" if has_intervals else "score")
    axes.grid(axis="x")
    lead, remarks = content.standings.lead, content.standings.tuning_lines()
    return _captioned(figure, content, [lead.text, *remarks] if lead else remarks)


def _heat_table(content: Content, entries: Sequence[str], workloads: Sequence[str]) -> Figure:
    """Draws the table of times to target, with a stronger colour for a better time."""
    standings, whole_table = content.standings, views.heat_table(content.board, workloads)
    table = [whole_table[entry] for entry in entries]
    name_inches = 0.3 + 0.075 * max(map(len, drawing.labels(entries)))
    figure, axes = drawing.with_rows(entries, 0.32, max(5, name_inches + 0.66 * len(workloads)))
    heat = [[math.nan if cell.heat is None else cell.heat for cell in row] for row in table]
    edges = (np.arange(count + 1) - 0.5 for count in (len(workloads), len(table)))
    axes.pcolormesh(*edges, heat, cmap="Blues", vmin=-0.2, vmax=1.9)
    for y, row in enumerate(table):
        for x, cell in enumerate(row):
            text = f"({cell.text})" if cell.is_eliminated else cell.text
            text = f"{text}\n{cell.hits}".strip()
            axes.text(x, y, text, ha="center", va="center", size=6.5, in_layout=False)
    names = [drawing.broken(drawing.shorten(standings.marked_name(w)), 12) for w in workloads]
    axes.set_xticks(range(len(workloads)), names, size=6.5)
    figure.set_figheight(figure.get_figheight() + 0.11 * max(name.count("\n") for name in names))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return _captioned(figure, content, [f"{standings.times_title}.", *standings.times_legend()])


def _time_spent(content: Content, bars: Sequence[tuple[str, dict[str, float]]]) -> Figure:
    """Draws a bar for each entry that splits its wall time by activity."""
    figure, axes = drawing.with_rows([entry for entry, _ in bars], 0.22)
    left = np.zeros(len(bars))
    for account, (name, colour) in views.ACCOUNTS.items():
        shares = np.array(
            [100 * seconds.get(account, 0) / sum(seconds.values()) for _, seconds in bars]
        )
        if shares.any():
            axes.barh(range(len(bars)), shares, left=left, color=colour, label=name)
            left += shares
    axes.set(xlim=(0, 100), xlabel="% of wall time")
    figure.set_figheight(figure.get_figheight() + 0.3)
    figure.legend(loc="outside lower center", ncols=5)
    return _captioned(figure, content)
