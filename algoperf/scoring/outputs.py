"""Writes the result files of `algoperf score`.

The files that the reference's scorer also writes keep its names and columns. Only a serious caveat,
such as an unofficial trial, adds a last column to them.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from algoperf.records.csv_writer import write_csv
from algoperf.records.discovery import printable
from algoperf.scoring import outcomes, profiles
from algoperf.scoring.board import Board
from algoperf.scoring.caveats import SERIOUS
from algoperf.scoring.file_names import file_stems
from algoperf.scoring.standings import Standing, Standings
from algoperf.storage.files import replacing

NOTES_FILE = "notes.txt"


def write_all(standings: Standings, folder: Path, *, with_scores: bool, with_figure: bool) -> None:
    """Writes the trials' summaries and the notes, and if asked, the scores and their figure."""
    board = standings.board
    standings.notes.add_list(
        f"{folder} still has these files from an earlier scoring. They were not rewritten, so "
        "they do not belong to these results:",
        _stale_files(board, folder, with_scores),
    )
    _write_summaries(board, folder)
    with replacing(folder / NOTES_FILE) as file:
        file.write(f"{board.title}\n\n{standings.notes.as_text()}")
    if with_scores:
        _write_scores(standings, folder)
    if with_scores and with_figure:
        from algoperf.scoring.report import figures

        name = f"performance_profile_by_{_time_column(board)}.pdf"
        figures.save(figures.profile(standings), folder / name)


def _stale_files(board: Board, folder: Path, with_scores: bool) -> list[str]:
    """Returns the result files in `folder` that this scoring will not overwrite."""
    entries = {trial.place.submission for trial in board.trials if trial.curve is not None}
    new_names = {f"{stem}_summary.csv" for stem in file_stems(entries).values()}
    paths = [*folder.glob("*_summary.csv"), *([] if with_scores else folder.glob("scores.csv"))]
    return [printable(path.name) for path in paths if path.name not in new_names]


def _write_summaries(board: Board, folder: Path) -> None:
    """Writes `<entry>_summary.csv` for each entry, with a row for each trial."""
    trials, caveats = outcomes.outcomes_of(board), _caveat_cells(board)
    for entry, stem in file_stems(trials).items():
        rows = [
            _summary_row(outcome, step_time, with_test=board.benchmark.rules.summarises_test)
            for group in outcomes.by_workload(trials[entry]).values()
            for step_time in [outcomes.step_time_sec(group)]
            for outcome in group
        ]
        _write(
            folder / f"{stem}_summary.csv",
            [{"": n} | row | caveats[entry] for n, row in enumerate(rows)],
        )


def _caveat_cells(board: Board) -> dict[str, dict[str, str]]:
    """Returns what each entry's rows gain in the reference's files: its caveats, or nothing."""
    needs_column = any(caveat in SERIOUS for caveat in board.marked_entries)
    return {
        entry: {"caveats": ", ".join(labels)} if needs_column else {}
        for entry, labels in board.caveats.items()
    }


def _summary_row(
    outcome: outcomes.TrialOutcome, step_time: float, with_test: bool
) -> dict[str, Any]:
    place, targets = outcome.trial.place, outcome.targets

    def split(name: str, progress: outcomes.SplitOutcome, target: float | None) -> dict[str, Any]:
        prefix = "validation" if name == "val" else name
        return {
            f"{name} target metric name": f"{prefix}/{targets.metric}",
            f"{name} target metric value": target,
            f"{name} target reached": progress.reached,
            f"best metric value on {name}": progress.best,
            f"time to best eval on {name} (s)": progress.seconds_to_best,
            f"time to target on {name} (s)": progress.seconds_to_target,
        }

    return {
        "workload": "_".join(filter(None, (place.workload, place.framework))),
        "trial": f"trial_{place.number}",
        **split("val", outcome.validation, targets.validation.value),
        **(split("test", outcome.test, targets.test_value) if with_test else {}),
        "step_time (s)": step_time,
        "step_hint": targets.step_hint,
        "study": place.study,
        "steps to target on val": outcome.validation.steps_to_target,
    }


def _write_scores(standings: Standings, folder: Path) -> None:
    """Writes the CSV files of scores, times, profiles, error bars and speed-ups."""
    board, caveats = standings.board, _caveat_cells(standings.board)

    def by_entry(name: str, rows: Mapping[str, Mapping[Any, Any]], columns: Iterable[Any]) -> None:
        table = [
            {"submission": e} | {c: row.get(c) for c in columns} | caveats[e]
            for e, row in rows.items()
        ]
        _write(folder / name, table)

    by_entry("scores.csv", {e: {"score": score} for e, score in board.scores.items()}, ["score"])
    by_entry("time_to_targets.csv", board.times, board.benchmark.scored)
    taus = profiles.TAUS.tolist()
    curves = {e: dict(zip(taus, shares, strict=True)) for e, shares in board.profiles.items()}
    by_entry(f"performance_profile_{_time_column(board)}.csv", curves, taus)
    records = [
        row.as_record() | {"eliminated_on": ", ".join(board.eliminated[row.submission])}
        for row in standings.rows
    ]
    _write(folder / "leaderboard.csv", records)
    _write(folder / "speedups.csv", [_speedup_row(row, standings.base) for row in standings.rows])


def _speedup_row(row: Standing, base: str) -> dict[str, Any]:
    g = row.speedup.time_ratio
    return {
        "submission": row.submission,
        "base": base,
        "workloads": len(row.speedup.times),
        "g": g,
        "1 - g": g and 1 - g,
        "1 / g": g and 1 / g,
        "caveats": ", ".join(row.caveats),
    }


def _time_column(board: Board) -> str:
    """Returns the reference's name for the measure, which appears in the names of its files."""
    return "global_step" if board.options.by == "steps" else "score"


def _write(path: Path, rows: list[dict[Any, Any]]) -> None:
    """Writes rows as CSV, with the keys of the first row as the header."""
    write_csv(path, [list(rows[0]), *(list(row.values()) for row in rows)])
