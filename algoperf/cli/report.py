"""`algoperf report` does what `algoperf score` does, and also writes a page and figures."""

import gc
import shutil
from dataclasses import dataclass, replace

from algoperf.cli import console, score
from algoperf.errors import DONE
from algoperf.scoring import outputs, report
from algoperf.scoring.options import ScoringOptions
from algoperf.scoring.report.options import ReportOptions

__all__ = ["Settings", "main"]


@dataclass(frozen=True, kw_only=True)
class Settings(ReportOptions, score.Settings):
    """The flags of `algoperf report`: those of `algoperf score`, and how the report looks."""

    def __post_init__(self) -> None:
        ScoringOptions.__post_init__(self)
        ReportOptions.__post_init__(self)


def main(settings: Settings) -> int:
    console.set_up_logging()
    folder = settings.output_dir
    with console.meters() as meter:
        advance = meter("Scoring, and writing the page", 2, "parts")
        standings = score.standings_for(settings)
        gc.freeze()  # The logs stay to the end, so the collector need not walk them again.
        content = report.prepare(standings, settings, folder)  # It refuses unknown names.
        score.save(standings, replace(settings, figures=False))
        advance(1)
        page = report.write_page(content, folder)
        advance(1)
        if settings.figures:
            report.write_figures(content, folder, meter)
            name = outputs.profile_figure_name(standings.board)
            if name and settings.compute_performance_profiles:
                shutil.copyfile(folder / report.FIGURES / "performance_profile.pdf", folder / name)
    score.show(standings, settings, f"The report is {page}")
    return DONE
