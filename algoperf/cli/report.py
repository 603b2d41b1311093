"""`algoperf report` does what `algoperf score` does, and also writes a page and figures."""

from dataclasses import dataclass

from algoperf.cli import console, score
from algoperf.errors import DONE
from algoperf.scoring import report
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
    with console.meters() as meter:
        advance = meter("Scoring, and writing the page", 2, "parts")
        standings = score.score_and_save(settings)
        advance(1)
        content = report.prepare(standings, settings, settings.output_dir)
        page = report.write_page(content, settings.output_dir)
        advance(1)
        if settings.figures:
            report.write_figures(content, settings.output_dir, meter)
    score.show(standings, settings, f"The report is {page}")
    return DONE
