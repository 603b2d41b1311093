"""Draws the report's charts with matplotlib, and saves them as PDF and PNG files."""

import contextlib
import math
import textwrap
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from algoperf.scoring import outcomes
from algoperf.scoring.board import Board
from algoperf.scoring.file_names import file_stems
from algoperf.scoring.report import charts, views
from algoperf.scoring.report.charts import Chart
from algoperf.scoring.standings import Standings

_WIDTH_INCHES = 6.75  # The text width of a two-column paper.
_MAX_NAME = 40
_CAPTION_CHARACTERS_PER_INCH = 17
_CAPTION_LINE_INCHES = 0.12


@contextlib.contextmanager
def _style() -> Iterator[None]:
    """Applies the figures' style, and restores the user's matplotlib settings afterwards."""
    settings = {
        "text.parse_math": False,  # A name may have dollar signs.
        "text.usetex": False,
        "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
        "font.size": 8,
        "axes.titlesize": 8,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "figure.constrained_layout.use": True,
        "grid.color": "#e4e7ea",
        "legend.frameon": False,
        "lines.linewidth": 1.1,
    }
    with matplotlib.rc_context(settings), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", message="Glyph .* missing|Matplotlib currently does not")
        yield


@_style()
def save(figure: Figure, *paths: Path) -> None:
    """Saves a figure to each path. A PDF gets no date, so the same logs give the same file."""
    for path in paths:
        undated = {"CreationDate": None} if path.suffix == ".pdf" else {}
        figure.savefig(path, dpi=200, metadata=undated)
        figure.set_layout_engine("none")  # Layout is half of the work, and need not be redone.


def save_all(standings: Standings, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, figure in _figures(standings):
        save(figure, folder / f"{name}.pdf", folder / f"{name}.png")


def _figures(standings: Standings) -> Iterator[tuple[str, Figure]]:
    """Yields each figure of the report, with the stem of its file name."""
    board, trials = standings.board, outcomes.outcomes_of(standings.board)
    yield "leaderboard", _leaderboard(standings)
    yield "performance_profile", profile(standings)
    yield "time_to_target", _heat_table(standings)
    for measure in views.MEASURES:
        curves = views.curves(board, trials, measure)
        if curves := [chart for chart in curves if chart.title in board.benchmark.scored]:
            yield f"curves_by_{measure}", _captioned(_grid(curves, board, trials), standings)
    if spent := {
        entry: seconds for entry, group in trials.items() if (seconds := views.time_spent(group))
    }:
        yield "where_the_time_went", _captioned(_time_spent(spent), standings)
    for entry, stem in file_stems(trials).items():
        panels = [
            replace(chart, title=workload)
            for workload, group in outcomes.by_workload(trials[entry]).items()
            if workload in board.benchmark.base
            for chart in views.sensitivities(board.entries.index(entry), group)
        ]
        if panels:
            yield f"hyperparameters_{stem}", _captioned(_grid(panels, board, ()), standings)


def profile(standings: Standings) -> Figure:
    """Draws the performance profiles of all entries."""
    board = standings.board
    return _captioned(_grid([views.profile(board)], board, board.scores), standings)


@_style()
def _captioned(figure: Figure, standings: Standings, remarks: Sequence[str] = ()) -> Figure:
    """Writes the board's title, its caveats and any remarks above a figure, and returns it.

    A figure is copied into papers and slides without the notes, so it has to carry its caveats.
    """
    width = int(_CAPTION_CHARACTERS_PER_INCH * figure.get_figwidth())
    sentences = [standings.board.title, *standings.caveat_lines(), *remarks]
    lines = [
        line
        for sentence in sentences
        for line in textwrap.wrap(sentence, width, subsequent_indent="   ", break_on_hyphens=False)
    ]
    figure.set_figheight(figure.get_figheight() + _CAPTION_LINE_INCHES * len(lines))
    figure.suptitle("\n".join(lines), x=0.01, ha="left", size=7)
    return figure


def _shorten(name: str) -> str:
    """Cuts the middle out of a name that is too long for a figure."""
    half = _MAX_NAME // 2
    return name if len(name) <= _MAX_NAME else f"{name[:half]}…{name[1 - half :]}"


def _labels(names: Collection[str]) -> list[str]:
    """Shortens names for a figure, and numbers those that would then look the same."""
    short = list(map(_shorten, names))
    return [f"{s} #{n}" if short.count(s) > 1 else s for n, s in enumerate(short, 1)]


def _line_style(number: int) -> dict[str, Any]:
    return {"color": charts.colour(number), "dashes": charts.dashes(number) or (None, None)}


@_style()
def _grid(panels: Sequence[Chart], board: Board, in_legend: Collection[str]) -> Figure:
    """Draws charts three to a row, above a legend of the entries in `in_legend`."""
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    labels = zip(board.entries, _labels(board.entries), strict=True)
    legend_places = {label: n for n, (entry, label) in enumerate(labels) if entry in in_legend}
    legend_columns = max(1, min(4, 90 // max(map(len, legend_places), default=1)))
    height = rows * (2.9 if columns == 1 else 1.8) + 0.18 * math.ceil(
        len(legend_places) / legend_columns
    )
    figure = Figure((_WIDTH_INCHES, height))
    for position, chart in enumerate(panels, 1):
        _draw(chart, figure.add_subplot(rows, columns, position))
    if legend_places:
        lines = [Line2D([], [], **_line_style(number)) for number in legend_places.values()]
        figure.legend(lines, list(legend_places), loc="outside lower center", ncols=legend_columns)
    return figure


def _draw(chart: Chart, axes: Axes) -> None:
    axes.set_title(_shorten(chart.title), loc="right" if len(chart.title) > 24 else "center")
    axes.set(xlabel=_shorten(chart.x.label), ylabel=_shorten(chart.y.label))
    axes.set_xscale("log" if chart.x.log else "linear")
    for axis, chart_axis in ((axes.xaxis, chart.x), (axes.yaxis, chart.y)):
        ticks = dict(chart_axis.ticks())
        axis.set_ticks(list(ticks), list(ticks.values()))
    axes.set(xlim=(chart.x.low, chart.x.high), ylim=(chart.y.low, chart.y.high), axisbelow=True)
    axes.minorticks_off()
    axes.grid()
    if chart.target is not None:
        axes.axhline(chart.target, color="black", linewidth=0.7, dashes=(5, 4))
    # Values far outside the axis are clipped, since a diverged loss would overflow the renderer.
    reach = 1000 * (chart.y.high - chart.y.low)
    for line in chart.series:
        style = _line_style(line.entry)
        style.update({"linewidth": 0.6, "alpha": 0.35} if line.faint else {})
        y = np.clip(line.y, chart.y.low - reach, chart.y.high + reach)
        axes.plot(line.x, y, marker="." if len(y) == 1 else "", **style)
    if dots := chart.dots:
        edges = [charts.colour(dot.entry) for dot in dots]
        faces = [edge if dot.filled else "white" for dot, edge in zip(dots, edges, strict=True)]
        axes.scatter(
            [d.x for d in dots], [d.y for d in dots], 12, faces, edgecolors=edges, zorder=3
        )


def _figure_with_rows(
    names: Collection[str], inches: float, width: float = _WIDTH_INCHES
) -> tuple[Figure, Axes]:
    """Returns an empty figure with a labelled row, `inches` high, for each name."""
    figure = Figure((width, 1.1 + inches * len(names)))
    axes = figure.add_subplot()
    axes.set_yticks(range(len(names)), _labels(names))
    axes.set_ylim(len(names) - 0.5, -0.5)
    return figure, axes


@_style()
def _leaderboard(standings: Standings) -> Figure:
    """Draws each entry's score as a dot, on a bar for its 95% interval."""
    figure, axes = _figure_with_rows(standings.board.scores, 0.22)
    for place, row in enumerate(standings.rows):
        colour = charts.colour(place)
        if row.bootstrap:
            axes.hlines(place, *row.bootstrap.score_interval, colour, linewidth=5, alpha=0.4)
        axes.plot(row.score, place, "o", color=colour, markersize=5, clip_on=False)
        axes.text(1.02, place, f"{row.score:.4f}", va="center")
    label = "score, with its 95% interval" if standings.replicates else "score"
    axes.set(xlim=(0, 1), xlabel=label, axisbelow=True)
    axes.grid(axis="x")
    return _captioned(figure, standings, standings.tuning_lines())


@_style()
def _heat_table(standings: Standings) -> Figure:
    """Draws the table of times to target, with a stronger colour for a better time."""
    workloads = standings.workloads_run()
    table = views.heat_table(standings.board, workloads)
    figure, axes = _figure_with_rows(table, 0.32, width=max(5, 1.8 + 0.62 * len(workloads)))
    heat = [
        [math.nan if cell.heat is None else cell.heat for cell in row] for row in table.values()
    ]
    edges = (np.arange(count + 1) - 0.5 for count in (len(workloads), len(table)))
    axes.pcolormesh(*edges, heat, cmap="Blues", vmin=-0.2, vmax=1.9)
    for y, row in enumerate(table.values()):
        for x, cell in enumerate(row):
            text = f"({cell.text})" if cell.is_eliminated else cell.text
            axes.text(x, y, f"{text}\n{cell.hits}".strip(), ha="center", va="center", size=6.5)
    marked_names = map(standings.marked_name, workloads)
    names = (textwrap.fill(_shorten(name).replace("_", " "), 11) for name in marked_names)
    axes.set_xticks(range(len(workloads)), list(names), size=6.5)
    figure.supxlabel(standings.times_title, size=7)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    return _captioned(figure, standings, standings.times_legend())


@_style()
def _time_spent(spent: dict[str, dict[str, float]]) -> Figure:
    """Draws a bar for each entry that splits its wall time by activity."""
    figure, axes = _figure_with_rows(spent, 0.22)
    left = np.zeros(len(spent))
    for account, (name, colour) in views.ACCOUNTS.items():
        shares = np.array(
            [100 * seconds.get(account, 0) / sum(seconds.values()) for seconds in spent.values()]
        )
        if shares.any():
            axes.barh(range(len(spent)), shares, left=left, color=colour, label=name)
            left += shares
    axes.set(xlim=(0, 100), xlabel="% of wall time")
    figure.legend(loc="outside lower center", ncols=5)
    return figure
