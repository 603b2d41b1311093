"""Writes the result files of `algoperf score`.

The files that the reference's scorer also writes keep its names and columns. Only a serious caveat,
such as an unofficial trial, adds a last column to them.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from algoperf.records.csv_writer import write_csv
from algoperf.records.discovery import printable
from algoperf.scoring import exports, outcomes, profiles
from algoperf.scoring.board import Board
from algoperf.scoring.caveats import SERIOUS
from algoperf.scoring.file_names import file_stems
from algoperf.scoring.standings import Standing, Standings
from algoperf.scoring.tuning.ranges import label_of
from algoperf.storage.files import replacing

_Rows: TypeAlias = list[dict[Any, Any]]  # The keys of the first row are the header.

NOTES_FILE = "notes.txt"
_RELAXED_FILES = ("scores_relaxed.csv", "time_to_targets_relaxed.csv")


def write_all(
    standings: Standings,
    folder: Path,
    *,
    with_scores: bool,
    with_figure: bool,
    with_analysis: bool = False,
) -> None:
    """Writes the trials' summaries and the notes, and the other files that are asked for."""
    board = standings.board
    tables = _summaries(board) | (_score_tables(standings) if with_scores else {})
    if board.relaxed:
        tables |= zip(_RELAXED_FILES, _scores_and_times(board.relaxed), strict=True)
    if with_analysis:
        records = exports.analysis_records(standings.analysis)
        tables |= {f"{name}.csv": rows for name, rows in records.items() if rows}
    optional_names = ("scores.csv", *_RELAXED_FILES, *(f"{n}.csv" for n in exports.ANALYSIS_NAMES))
    old_paths = (path for name in ("*_summary.csv", *optional_names) for path in folder.glob(name))
    standings.notes.add_list(
        f"{folder} still has these files from an earlier scoring. They were not rewritten, so "
        "they do not belong to these results:",
        (printable(path.name) for path in old_paths if path.name not in tables),
    )
    for name, rows in tables.items():
        write_csv(folder / name, [rows[0], *(row.values() for row in rows)])
    with replacing(folder / NOTES_FILE) as file:
        file.write(f"{board.title}\n\n{standings.notes.as_text()}")
    if with_scores and with_figure and (figure_name := profile_figure_name(board)):
        from algoperf.scoring.report import figures

        figures.save(figures.profile(standings), folder / figure_name)


def profile_figure_name(board: Board) -> str | None:
    """Returns the reference's name for the figure of profiles, or None if they make no scores."""
    if board.options.by == "best":
        return None
    return f"performance_profile_by_{_time_column(board)}.pdf"


def _summaries(board: Board) -> dict[str, _Rows]:
    """Returns `<entry>_summary.csv` for each entry, with a row for each trial."""
    trials, caveats, tables = outcomes.outcomes_of(board), _caveat_cells(board), {}
    for entry, stem in file_stems(trials).items():
        rows = [_summary_row(o, board.benchmark.rules.summarises_test) for o in trials[entry]]
        points = _hyperparameter_cells(trials[entry], {"", "caveats", *rows[0]})
        tables[f"{stem}_summary.csv"] = [
            {"": number} | row | point | caveats[entry]
            for number, (row, point) in enumerate(zip(rows, points, strict=True))
        ]
    return tables


def _hyperparameter_cells(group: list[outcomes.TrialOutcome], taken_names: set[str]) -> _Rows:
    """Returns each trial's hyperparameters with all their digits, under the same columns."""
    points = [outcome.trial.facts.hyperparameters for outcome in group]
    columns = {
        name: printable(f"hyperparameters.{name}" if name in taken_names else name)
        for point in points
        for name in point
    }

    def cell(value: Any) -> Any:
        return value if isinstance(value, int | float | None) else label_of(value)

    return [{column: cell(point.get(name)) for name, column in columns.items()} for point in points]


def _caveat_cells(board: Board) -> dict[str, dict[str, str]]:
    """Returns what each entry's rows gain in the reference's files: its caveats, or nothing."""
    needs_column = any(caveat in SERIOUS for caveat in board.marked_entries)
    return {
        entry: {"caveats": ", ".join(labels)} if needs_column else {}
        for entry, labels in board.caveats.items()
    }


def _summary_row(outcome: outcomes.TrialOutcome, with_test: bool) -> dict[str, Any]:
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
        "step_time (s)": outcomes.step_time_sec([outcome]),
        "step_hint": targets.step_hint,
        "study": place.study,
        "steps to target on val": outcome.validation.steps_to_target,
        "ending": outcome.ending.reason.value,
        "diverged at step": outcome.ending.diverged_at_step,
    }


def _score_tables(standings: Standings) -> dict[str, _Rows]:
    """Returns the CSV files of scores, times, best values, profiles, error bars and speed-ups."""
    board = standings.board
    scores, times = _scores_and_times(board)
    tables = {
        "scores.csv": scores,
        "time_to_targets.csv": times,
        "best_values.csv": exports.best_values(board),
        "leaderboard.csv": [
            row.as_record() | {"eliminated_on": ", ".join(board.eliminated[row.submission])}
            for row in standings.rows
        ],
        "speedups.csv": [_speedup_row(row, standings.base) for row in standings.rows],
    }
    if board.options.by != "best":  # Those scores do not come from the profiles.
        taus = profiles.TAUS.tolist()
        curves = {e: dict(zip(taus, shares, strict=True)) for e, shares in board.profiles.items()}
        tables[f"performance_profile_{_time_column(board)}.csv"] = _by_entry(board, curves, taus)
    return tables


def _scores_and_times(board: Board) -> tuple[_Rows, _Rows]:
    scores = {entry: {"score": score} for entry, score in board.scores.items()}
    return _by_entry(board, scores, ["score"]), _by_entry(
        board, board.times, board.benchmark.scored
    )


def _by_entry(board: Board, rows: Mapping[str, Mapping[Any, Any]], columns: Iterable[Any]) -> _Rows:
    caveats = _caveat_cells(board)
    return [
        {"submission": entry} | {column: row.get(column) for column in columns} | caveats[entry]
        for entry, row in rows.items()
    ]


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
        "base_caveats": ", ".join(row.speedup.base_caveats),
    }


def _time_column(board: Board) -> str:
    """Returns the reference's name for the measure, which appears in the names of its files."""
    return "global_step" if board.options.by == "steps" else "score"
