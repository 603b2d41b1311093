"""`algoperf report` does what `algoperf score` does, and also writes a page and figures."""

from algoperf.cli.score import Settings, score_and_save, show
from algoperf.errors import DONE

__all__ = ["Settings", "main"]


def main(settings: Settings) -> int:
    standings = score_and_save(settings)
    from algoperf.scoring import report

    page = report.write(standings, settings.output_dir, figures=settings.figures)
    show(standings, settings, f"The report is {page}")
    return DONE
