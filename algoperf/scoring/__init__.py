"""Scores folders of trials, whether algoperf or MLCommons' reference harness wrote them.

`score` reads the trials and returns a `Board`, and `write_report` turns a board into a web page.
`Analysis` explains a board. None needs PyTorch or JAX. docs/scoring.md says how a score is made.

The modules follow the steps: `logs` reads the trials, `benchmark` decides which workloads count,
`times` finds each time to target, `profiles` turns times into scores, `uncertainty` adds error
bars, and `audit` writes the notes, whose `caveats` go with the scores into every output.
`unfinished` and `bounds` give the range that each score of an unfinished suite can still take.
"""

import contextlib
import dataclasses
import gc
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from algoperf.errors import UsageError, did_you_mean
from algoperf.fields import as_names
from algoperf.records import bucket_store
from algoperf.scoring import audit, benchmark, logs, published, relaxation, times, unfinished
from algoperf.scoring.analysis import Analysis
from algoperf.scoring.board import Board
from algoperf.scoring.caveats import Caveat
from algoperf.scoring.notes import Notes
from algoperf.scoring.options import ScoringOptions
from algoperf.scoring.standings import standings_of
from algoperf.storage import client

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["Analysis", "Board", "make_figures", "score", "write_report"]


def score(source: str | os.PathLike[str], **options: Any) -> Board:
    r"""Scores the trials in a folder, and returns their leaderboard.

    Args:
        source: A folder of results at any level from one trial up, its gs:// or s3:// URL, or a
            file that `algoperf score --save_results_to_filename` wrote.
        **options: Flags of `algoperf score`, without their dashes: `rules`, `procedure`, `by`,
            `integral`, `workloads`, `held_out`, `workload_targets`, `target_relaxations`,
            `include_submissions`, `exclude_submissions`, `self_tuning_ruleset`, `against` and
            `strict`.

    Raises:
        algoperf.errors.UsageError: If an option is bad, or the logs cannot be scored.

    Example:
        Two submissions reach the target accuracy on `digits`, one in half the time of the other.
        In a log, the column `score` is the submission time in seconds.

        >>> import pathlib, tempfile
        >>> from algoperf import scoring
        >>> with tempfile.TemporaryDirectory() as results:
        ...     for name, seconds in (("fast", 2), ("slow", 4)):
        ...         trial = pathlib.Path(results, name, "study_0/digits_jax/trial_1")
        ...         trial.mkdir(parents=True)
        ...         log = f"global_step,score,validation/accuracy\n100,{seconds},0.985\n"
        ...         _ = (trial / "eval_measurements.csv").write_text(log)
        ...     board = scoring.score(results)
        >>> board.times
        {'fast': {'digits': 2.0}, 'slow': {'digits': 4.0}}
        >>> {entry: round(score, 2) for entry, score in board.scores.items()}
        {'fast': 1.0, 'slow': 0.67}
    """
    known_names = [field.name for field in dataclasses.fields(ScoringOptions)]
    if name := next((name for name in options if name not in known_names), None):
        hint = did_you_mean(name, known_names) or f" The options are {', '.join(known_names)}."
        raise UsageError(f"score has no option {name!r}.{hint}")
    scoring_options, notes = ScoringOptions(**options), Notes()
    with bucket_store.on_disk(source) as folder, _gc_paused():
        trials = logs.gather(folder, scoring_options, notes)
        scored_benchmark = benchmark.choose(trials, scoring_options, notes)
        fractions = relaxation.fractions_by_workload(scoring_options.relaxations, scored_benchmark)
        untargeted = [t for t in trials if t.place.workload not in scored_benchmark.targets]
        trials = [
            trial.with_curve(scored_benchmark.targets[trial.place.workload].metric)
            for trial in trials
            if trial.place.workload in scored_benchmark.targets
        ]
        if client.is_url(source):  # The downloaded files are about to be removed.
            trials = [replace(trial, training=trial.training_curves()) for trial in trials]
    cells = times.times_to_target(trials, scored_benchmark, scoring_options)
    if scoring_options.against:
        own_entries, excluded = (
            times.studies_of(trials),
            as_names(scoring_options.exclude_submissions),
        )
        cells |= published.published_cells(scored_benchmark, own_entries, excluded, notes)
    board = Board(
        options=scoring_options, benchmark=scored_benchmark, trials=trials, cells=cells, notes=notes
    )
    experiment_dir = str(source) if client.is_url(source) else folder
    board = unfinished.with_score_ranges(board, untargeted, experiment_dir)
    audit.audit(board)
    return (
        replace(board, relaxed=_relaxed(board, fractions)) if board.options.relaxations else board
    )


def _relaxed(board: Board, fractions: dict[str, float]) -> Board:
    """Returns the board with its targets eased, and with the caveats that this brings."""
    relaxed = board.with_benchmark(relaxation.relaxed(board.benchmark, fractions))
    relaxed.notes.add(
        "With --target_relaxations, the targets are eased, so these are not benchmark scores.",
        Caveat.OTHER_WORKLOADS,
    )
    audit.note_trivial_targets(relaxed)
    return relaxed


def write_report(
    board: Board, folder: str | os.PathLike[str], *, figures: bool = True, **options: Any
) -> Path:
    r"""Writes a board's report, and returns the path of its page, report.html.

    Beside the page go the leaderboard and the times to target, as Markdown and LaTeX tables.

    Args:
        board: A leaderboard from `score`.
        folder: The folder to write to. It is created if it does not exist.
        figures: Whether to also save each chart as PDF and PNG, in the subfolder `figures`.
        **options: Flags of `algoperf report`, without their dashes: `display_names`, `colors`,
            `metric`, `curves`, `x_range`, `y_range` and `log_axes`. Names and colours may be
            mappings, and a range may be a pair or a mapping from workloads to pairs.

    Example:
        >>> import pathlib, tempfile
        >>> from algoperf import scoring
        >>> with tempfile.TemporaryDirectory() as results:
        ...     trial = pathlib.Path(results, "adamw/study_0/digits_jax/trial_1")
        ...     trial.mkdir(parents=True)
        ...     log = "global_step,score,validation/accuracy\n100,2,0.985\n"
        ...     _ = (trial / "eval_measurements.csv").write_text(log)
        ...     board = scoring.score(results)
        ...     page = scoring.write_report(board, f"{results}/report", figures=False)
        ...     page.name, page.with_name("leaderboard.tex").exists()
        ('report.html', True)
    """
    from algoperf.scoring import report

    return report.write(
        standings_of(board), Path(os.path.expanduser(folder)), figures=figures, **options
    )


def make_figures(board: Board, **options: Any) -> Mapping[str, "Figure"]:
    r"""Returns a board's figures by name. Each look-up draws a new matplotlib `Figure`.

    Args:
        board: A leaderboard from `score`.
        **options: The options of `write_report`.

    Example:
        >>> import pathlib, tempfile
        >>> from algoperf import scoring
        >>> with tempfile.TemporaryDirectory() as results:
        ...     trial = pathlib.Path(results, "adamw/study_0/digits_jax/trial_1")
        ...     trial.mkdir(parents=True)
        ...     log = "global_step,score,validation/accuracy\n100,2,0.985\n"
        ...     _ = (trial / "eval_measurements.csv").write_text(log)
        ...     figures = scoring.make_figures(scoring.score(results), y_range=(0.9, 1))
        >>> figures["workload_digits"].axes[0].get_yticklabels()[0].get_text()
        '0.9'
    """
    from algoperf.scoring import report
    from algoperf.scoring.report.figures import Figures

    return Figures(report.prepare(standings_of(board), report.ReportOptions(**options)))


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """Turns Python's garbage collector off while the logs are read.

    Reading creates no reference cycles, and the collector would walk all trials again and again, so
    that the time would grow faster than their number.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
