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
    chosen, notes = ScoringOptions(**options), Notes()
    with bucket_store.on_disk(source) as folder, _collector_paused():
        trials = logs.gather(folder, chosen, notes)
        setting = benchmark.choose(trials, chosen, notes)
        trials = [
            trial.with_curve(setting.targets[trial.place.workload].metric)
            for trial in trials
            if trial.place.workload in setting.targets
        ]
    cells = times.times_to_target(trials, setting, chosen.by, chosen.procedure)
    if chosen.against:
        taken, excluded = times.studies_of(trials), as_names(chosen.exclude_submissions)
        cells |= published.published_cells(setting, taken, excluded, notes)
    board = Board(options=chosen, benchmark=setting, trials=trials, cells=cells, notes=notes)
    audit.audit(board)
    return board


def write_report(board: Board, folder: str | os.PathLike[str], *, figures: bool = True) -> Path:
    """Writes the report, its figures and its tables, and returns the path of the page."""
    from algoperf.scoring import report

    return report.write(standings_of(board), Path(folder).expanduser(), figures=figures)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Reading makes no cycles, and walking all trials again and again is worse than linear."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
