"""Scores folders of trials, ours or the reference's. It needs no framework. See docs/scoring.md.

board = scoring.score("experiments", rules="0.5")
board.scores, board.times, board.bootstrap()
scoring.write_report(board, "report")
"""

import contextlib
import gc
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from algoperf.fields import as_names
from algoperf.records import bucket_store
from algoperf.scoring import audit, benchmark, logs, published, times
from algoperf.scoring.board import Board
from algoperf.scoring.notes import Notes
from algoperf.scoring.options import ScoringOptions
from algoperf.scoring.standings import standings_of

__all__ = ["Board", "score", "write_report"]


def score(source: str | os.PathLike[str], **options: Any) -> Board:
    """Scores a folder, a URL or saved results. The keywords are flags of `algoperf score`."""
    scoring_options, notes = ScoringOptions(**options), Notes()
    with bucket_store.on_disk(source) as folder, _gc_paused():
        trials = logs.gather(folder, scoring_options, notes)
        scored_benchmark = benchmark.choose(trials, scoring_options, notes)
        trials = [
            trial.with_curve(scored_benchmark.targets[trial.place.workload].metric)
            for trial in trials
            if trial.place.workload in scored_benchmark.targets
        ]
    cells = times.times_to_target(
        trials, scored_benchmark, scoring_options.by, scoring_options.procedure
    )
    if scoring_options.against:
        own_entries, excluded = (
            times.studies_of(trials),
            as_names(scoring_options.exclude_submissions),
        )
        cells |= published.published_cells(scored_benchmark, own_entries, excluded, notes)
    board = Board(
        options=scoring_options, benchmark=scored_benchmark, trials=trials, cells=cells, notes=notes
    )
    audit.audit(board)
    return board


def write_report(board: Board, folder: str | os.PathLike[str], *, figures: bool = True) -> Path:
    """Writes the report, its figures and its tables, and returns the path of the page."""
    from algoperf.scoring import report

    return report.write(standings_of(board), Path(folder).expanduser(), figures=figures)


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """Reading makes no cycles, and walking all trials again and again is worse than linear."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
