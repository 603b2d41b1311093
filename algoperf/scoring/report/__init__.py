"""The report: one page, and its figures and tables in forms that a paper can take."""

from pathlib import Path

from algoperf.scoring.report import page, tables
from algoperf.scoring.standings import Standings
from algoperf.storage.files import replacing

PAGE = "report.html"


def write(standings: Standings, folder: Path, *, figures: bool) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in {PAGE: page.render(standings), **tables.render_all(standings)}.items():
        with replacing(folder / name) as file:
            file.write(text)
    if figures:
        from algoperf.scoring.report.figures import save_all

        save_all(standings, folder / "figures")
    return folder / PAGE
