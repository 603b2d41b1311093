"""Draws charts with matplotlib, in a style for print."""

import contextlib
import itertools
import math
import re
import textwrap
import warnings
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from algoperf.scoring.report.charts import Axis, Chart, Dot, DotKind, Role, Series
from algoperf.scoring.report.styles import Style

WIDTH_INCHES = 6.75  # The text width of a two-column paper.
COLUMNS = 3
_MAX_NAME = 40
_MAX_IN_LEGEND = 24
_CAPTION_CHARACTERS_PER_INCH = 20
_CAPTION_LINE_INCHES = 0.1
_DIGITS_PER_INCH = 14
_INSET = 0.03  # A mark for something off the axis stands this share of the axis inside it.


@contextlib.contextmanager
def style() -> Iterator[None]:
    """Applies the figures' style, and restores the user's matplotlib settings afterwards."""
    settings = {
        "text.parse_math": False,  # A name may have dollar signs.
        "text.usetex": False,
        "text.hinting": "no_hinting",  # It costs time, and adds nothing at 200 dots to the inch.
        "pdf.fonttype": 42,  # Publishers refuse Type 3 fonts.
        "font.size": 8,
        "axes.titlesize": 7.5,
        "axes.titley": 1.0,  # Finding a place for each title would take a third of the time.
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.axisbelow": True,
        "figure.autolayout": False,  # Each figure asks for its layout, so that `save` can end it.
        "figure.constrained_layout.use": False,
        "grid.color": "#e9ecef",
        "legend.frameon": False,
        "legend.handlelength": 2.6,
        "lines.linewidth": 1.1,
    }
    with matplotlib.rc_context(settings), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", message="Glyph .* missing|Matplotlib currently does not")
        yield


@style()
def save(figure: Figure, *paths: Path) -> None:
    """Saves a figure to each path. A PDF gets no date, so the same logs give the same file."""
    figure.set_dpi(200)
    if engine := figure.get_layout_engine():  # Left to savefig, the layout costs a second drawing.
        engine.execute(figure)
        figure.set_layout_engine(None)
    for path in paths:
        undated = {"CreationDate": None} if path.suffix == ".pdf" else {}
        figure.savefig(path, metadata=undated)


def add_caption(figure: Figure, sentences: Sequence[str]) -> None:
    """Writes sentences above a figure, which grows to make room for them."""
    width = int(_CAPTION_CHARACTERS_PER_INCH * figure.get_figwidth())
    lines = [
        line
        for sentence in sentences
        for line in textwrap.wrap(sentence, width, subsequent_indent="   ", break_on_hyphens=False)
    ]
    figure.set_figheight(figure.get_figheight() + _CAPTION_LINE_INCHES * len(lines))
    figure.suptitle("\n".join(lines), x=0.01, ha="left", size=6)


def shorten(name: str, limit: int = _MAX_NAME) -> str:
    """Cuts the middle out of a name that is too long for a figure."""
    half = limit // 2
    return name if len(name) <= limit else f"{name[:half]}…{name[1 - half :]}"


def broken(text: str, width: int) -> str:
    """Breaks text into lines of at most `width` characters, at spaces or after underscores."""
    lines = re.findall(rf".{{1,{width}}}(?:(?<=_)|(?= |$))|.{{{width}}}", text)
    return "\n".join(line.strip() for line in lines)


def labels(names: Collection[str]) -> list[str]:
    """Shortens names for a figure, and numbers those that would then look the same."""
    short = list(map(shorten, names))
    return [f"{s} #{n}" if short.count(s) > 1 else s for n, s in enumerate(short, 1)]


def with_rows(
    names: Collection[str], inches: float, width: float = WIDTH_INCHES
) -> tuple[Figure, Axes]:
    """Returns an empty figure with a labelled row, `inches` high, for each name."""
    figure = Figure((width, 0.6 + inches * len(names)), layout="constrained")
    axes = figure.add_subplot()
    axes.set_yticks(range(len(names)), labels(names))
    axes.set_ylim(len(names) - 0.5, -0.5)
    return figure, axes


def grid(panels: Sequence[Chart], names: Sequence[str], styles: Sequence[Style]) -> Figure:
    """Draws charts three to a row, above a legend of the entries that have lines in them."""
    columns = 2 if len(panels) == 4 else min(len(panels), COLUMNS)
    rows = math.ceil(len(panels) / columns)
    entries = sorted({line.entry for chart in panels for line in chart.series})
    handles = [Line2D([], [], **_line_style(styles[entry])) for entry in entries[:_MAX_IN_LEGEND]]
    texts = labels([names[entry] for entry in entries[:_MAX_IN_LEGEND]])
    if unlisted := len(entries) - len(texts):
        handles.append(Line2D([], [], linewidth=0))
        texts.append(f"and {unlisted} more")
    legend_columns = max(1, min(4, 105 // (9 + max(map(len, texts), default=0))))
    legend_inches = 0.18 * math.ceil(len(texts) / legend_columns)
    figure = Figure(
        (WIDTH_INCHES, rows * (2.9 if columns == 1 else 1.8) + legend_inches), layout="constrained"
    )
    for position, chart in enumerate(panels, 1):
        _draw(chart, figure.add_subplot(rows, columns, position), styles, WIDTH_INCHES / columns)
    if texts:
        figure.legend(handles, texts, loc="outside lower center", ncols=legend_columns)
    return figure


def _line_style(entry_style: Style) -> dict[str, Any]:
    return {"color": entry_style.light, "dashes": entry_style.dashes or (None, None)}


def _draw(chart: Chart, axes: Axes, styles: Sequence[Style], inches: float) -> None:
    _draw_axes(chart, axes, inches)
    rule: dict[str, Any] = {"linewidth": 0.6, "dashes": (3, 3), "zorder": 1.5}
    if chart.target is not None and chart.y.low <= chart.target <= chart.y.high:
        axes.axhline(chart.target, color="black", **rule)
    for bound in chart.bounds:
        axes.axvline(bound, color="#6d7883", **rule)
    for line in sorted(chart.series, key=lambda line: (not _is_faint(line), -line.entry)):
        _draw_line(line, axes, chart.y, styles[line.entry])
    _draw_dots([*reversed(chart.dots), *marks_of_strays(chart)], axes, chart, styles)


def _draw_axes(chart: Chart, axes: Axes, inches: float) -> None:
    """Sets the title, labels, scales and ticks of a panel that is `inches` wide with its labels."""
    y_ticks = chart.y.ticks()
    y_digits = max((len(label) for _, label in y_ticks), default=0)
    x_ticks = chart.x.ticks(_DIGITS_PER_INCH * (inches - 0.5) - max(y_digits, 7))
    title_width = int(_DIGITS_PER_INCH * inches) - 4
    title = [broken(shorten(chart.title, 3 * title_width), title_width)]
    title += [] if chart.target is None else [f"target {chart.target:.10g}"]
    axes.set_title((", " if inches == WIDTH_INCHES else "\n").join(title))
    axes.set_xlabel(broken(shorten(chart.x.label, 2 * title_width), title_width))
    axes.set_ylabel(broken(shorten(chart.y.label, 60), 24 if inches < WIDTH_INCHES else 44))
    axes.set(xscale="log" if chart.x.log else "linear", yscale="log" if chart.y.log else "linear")
    for axis, ticks in ((axes.xaxis, dict(x_ticks)), (axes.yaxis, dict(y_ticks))):
        axis.set_ticks(list(ticks), list(ticks.values()))
    axes.set(xlim=(chart.x.low, chart.x.high), ylim=(chart.y.low, chart.y.high))
    axes.minorticks_off()
    axes.grid()


def _is_faint(line: Series) -> bool:
    return line.role in (Role.BEST, Role.OTHER)


def _draw_line(line: Series, axes: Axes, y_axis: Axis, entry_style: Style) -> None:
    def near(values: np.ndarray) -> np.ndarray:
        """Brings values closer that are so far off the axis that they would overflow a PDF."""
        reach = 1000 * (y_axis.high - y_axis.low)
        return np.clip(values, y_axis.low - reach, y_axis.high + reach)

    if line.band:
        low, high = map(near, line.band)
        axes.fill_between(line.x, low, high, color=entry_style.light, alpha=0.17, linewidth=0)
    weight: dict[str, Any] = {"linewidth": 0.6, "alpha": 0.4} if _is_faint(line) else {}
    marker = "." if line.has_points or np.isfinite(line.y).sum() == 1 else ""
    axes.plot(line.x, near(line.y), marker=marker, ms=4, **_line_style(entry_style), **weight)


def marks_of_strays(chart: Chart) -> list[Dot]:
    """Returns a dot for each line that lies wholly off the axis, in a row from the right."""
    low, high = chart.y.low, chart.y.high
    strays = [line for line in chart.series if not ((low <= line.y) & (line.y <= high)).any()]
    return [
        Dot(
            entry=line.entry,
            label=line.label,
            remark="",
            x=chart.x.value_at(1 - _INSET - number * min(0.06, 0.9 / len(strays))),
            y=line.y[np.nan_to_num(abs(line.y - low), nan=math.inf).argmin()],
            kind=DotKind.MISS,
        )
        for number, line in enumerate(strays)
    ]


def _draw_dots(dots: Sequence[Dot], axes: Axes, chart: Chart, styles: Sequence[Style]) -> None:
    """Draws dots, with a triangle at the edge for one that is off the axis."""

    def marker_and_height(dot: Dot) -> tuple[str, float]:
        marker, height = "o", dot.y
        if not chart.y.low <= dot.y <= chart.y.high:
            is_above = not chart.higher_is_better if math.isnan(dot.y) else dot.y > chart.y.high
            marker, share = ("^", 1 - _INSET) if is_above else ("v", _INSET)
            height = chart.y.value_at(share)
        return "X" if dot.kind is DotKind.DIVERGED else marker, height

    placed = sorted(((*marker_and_height(dot), dot) for dot in dots), key=lambda item: item[0])
    for marker, group in itertools.groupby(placed, key=lambda item: item[0]):
        _, heights, members = zip(*group, strict=True)
        edges = [styles[dot.entry].light for dot in members]
        faces = [
            "white" if marker == "o" and dot.kind is DotKind.MISS else edge
            for dot, edge in zip(members, edges, strict=True)
        ]
        xs, size = [dot.x for dot in members], 12 if marker == "o" else 20
        axes.scatter(xs, heights, size, faces, marker=marker, edgecolors=edges, lw=0.7, zorder=3)
