"""Writes the report: one web page, and its figures and tables as files for a paper.

`content` gathers the results. `curves` and the modules named `views` turn them into
the plain data of `charts`. `page` hands that to Plotly in the browser, and `figures` to matplotlib.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from algoperf.scoring.report import page, styles, tables
from algoperf.scoring.report.content import Content
from algoperf.scoring.report.options import ReportOptions
from algoperf.scoring.standings import Standings
from algoperf.storage.files import replacing

PAGE = "report.html"
FIGURES = "figures"

# Starts a progress bar from a title, a total and a unit, and returns the function that advances it.
Meter: TypeAlias = Callable[[str, int | None, str], Callable[[int], None]]


def prepare(standings: Standings, options: ReportOptions, folder: Path | None = None) -> Content:
    """Returns what a report in `folder` will show, or refuses options that do not fit the logs."""
    content = Content.of(standings, options, styles.read_colours(folder) if folder else {})
    content.metric_names()
    return content


def write(standings: Standings, folder: Path, *, figures: bool, **options: Any) -> Path:
    """Writes the page, the tables and, if asked, the figures, and returns the page's path."""
    content = prepare(standings, ReportOptions(**options), folder)
    path = write_page(content, folder)
    if figures:
        write_figures(content, folder)
    return path


def write_page(content: Content, folder: Path) -> Path:
    """Writes the page, the tables and the entries' colours, and returns the page's path."""
    folder.mkdir(parents=True, exist_ok=True)
    all_tables = tables.tables_of(content)
    for name, text in {
        PAGE: page.render(content, all_tables),
        **tables.as_files(all_tables),
    }.items():
        with replacing(folder / name) as file:
            file.write(text)
    colours = (style.light for style in content.styles)
    styles.write_colours(folder, dict(zip(content.own_names, colours, strict=True)))
    return folder / PAGE


def write_figures(content: Content, folder: Path, meter: Meter | None = None) -> None:
    """Saves each figure as PDF and PNG, in the subfolder `figures`."""
    from algoperf.scoring.report.figures import Figures, save

    figures, subfolder = Figures(content), folder / FIGURES
    advance = meter and meter("Drawing the figures", len(figures), "figures")
    subfolder.mkdir(exist_ok=True)
    for name, figure in figures.items():
        save(figure, subfolder / f"{name}.pdf", subfolder / f"{name}.png")
        if advance:
            advance(1)
