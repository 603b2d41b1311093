"""Writes the report: one web page, and its figures and tables as files for a paper."""

from pathlib import Path

from algoperf.scoring.report import page, tables
from algoperf.scoring.standings import Standings
from algoperf.storage.files import replacing

PAGE = "report.html"


def write(standings: Standings, folder: Path, *, figures: bool) -> Path:
    """Writes the page, the tables and, if asked, the figures, and returns the page's path."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in {PAGE: page.render(standings), **tables.render_all(standings)}.items():
        with replacing(folder / name) as file:
            file.write(text)
    if figures:
        from algoperf.scoring.report.figures import save_all

        save_all(standings, folder / "figures")
    return folder / PAGE
