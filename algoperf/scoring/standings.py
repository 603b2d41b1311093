"""The leaderboard as it is shown: one table, for the terminal, the page, Markdown and LaTeX."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from algoperf.scoring import profiles
from algoperf.scoring.board import Board
from algoperf.scoring.notes import Notes
from algoperf.scoring.speedups import Speedup
from algoperf.scoring.times import Cell
from algoperf.scoring.uncertainty import DEFAULT_REPLICATES, Bootstrap


@dataclass(frozen=True)
class TextTable:
    columns: list[str]
    rows: list[list[str]]


@dataclass(frozen=True, kw_only=True)
class Standing:
    submission: str
    rank: int
    score: float
    bootstrap: Bootstrap | None
    ranks_without_a_workload: tuple[int, int] | None
    speedup: Speedup

    def as_record(self) -> dict[str, Any]:
        """Flat and unrounded, for CSV and JSON."""
        noise, unknown = self.bootstrap, (None, None)
        intervals = {
            "score": noise.score_interval if noise else unknown,
            "rank": noise.rank_interval if noise else unknown,
            "rank_without_a_workload": self.ranks_without_a_workload or unknown,
        }
        ends = {
            f"{name}_{end}": value
            for name, interval in intervals.items()
            for end, value in zip(("low", "high"), interval, strict=True)
        }
        return {
            "submission": self.submission,
            "rank": self.rank,
            "score": self.score,
            **ends,
            "p_first": noise and noise.p_first,
            "p_beats_next": noise and noise.p_beats_next,
            "time_ratio_to_base": self.speedup.time_ratio,
        }


@dataclass(frozen=True, kw_only=True)
class Standings:
    board: Board
    rows: list[Standing]
    base: str
    replicates: int
    seed: int
    notes: Notes

    def leaderboard(self) -> TextTable:
        """A column that nobody has a value for is left out."""
        rows = [self._shown(row) for row in self.rows]
        columns = [name for name in rows[0] if any(row[name] for row in rows)]
        return TextTable(columns, [[row[name] for name in columns] for row in rows])

    def _shown(self, row: Standing) -> dict[str, str]:
        noise = row.bootstrap if len(self.rows) > 1 else None
        ratio = row.speedup.time_ratio if len(self.rows) > 1 else None
        beats_next = noise and noise.p_beats_next
        return {
            "#": str(row.rank),
            "Submission": row.submission,
            "Score": f"{row.score:.4f}",
            "95% interval": _span(row.bootstrap.score_interval, ".2f") if row.bootstrap else "",
            "Ranks": _span(noise.rank_interval) if noise else "",
            "P(first)": f"{noise.p_first:.2f}" if noise else "",
            "P(> next)": "" if beats_next is None else f"{beats_next:.2f}",
            "Drop one": _span(row.ranks_without_a_workload if len(self.rows) > 1 else None),
            self._saved: "" if ratio is None else f"{round(100 * (1 - ratio))}%",
        }

    @property
    def _saved(self) -> str:
        return f"{self.board.options.by.capitalize()} saved"

    def legend(self) -> list[str]:
        """What the leaderboard's columns mean."""
        meanings = {
            "95% interval": f"from {self.replicates:,} resamplings of the studies, with seed "
            f"{self.seed}. With few studies it is rough, and with one it has no width.",
            "Ranks": "the same interval, for the rank.",
            "P(> next)": "how often the entry beats the one below it in those resamplings.",
            "Drop one": "the range of ranks with any one workload left out.",
            self._saved: f"1 - g, where g is the geometric mean of {self.board.options.by} to "
            f"target over that of {self.base}. "
            + (
                "Only workloads that both reached count."
                if self.board.options.by == "steps"
                else "A miss counts as the budget."
            ),
        }
        shown = self.leaderboard().columns
        return [f"{name}: {meaning}" for name, meaning in meanings.items() if name in shown]

    def times(self) -> TextTable:
        """Entries by workloads."""
        workloads, cells = self.workloads_run(), self.board.cells
        rows = [[e, *(_time_cell(cells.get((e, w))) for w in workloads)] for e in self.board.scores]
        return TextTable(["Submission", *workloads], rows)

    @property
    def times_title(self) -> str:
        unit = "Steps" if self.board.options.by == "steps" else "Seconds"
        return f"{unit} to target: the median over studies, with hits/studies"

    def workloads_run(self) -> list[str]:
        run = {workload for _, workload in self.board.cells}
        return [workload for workload in self.board.benchmark.scored if workload in run]

    def as_json(self) -> dict[str, Any]:
        board = self.board
        return {
            "rules": board.benchmark.rules.version,
            "procedure": board.options.procedure,
            "by": board.options.by,
            "base_workloads": board.benchmark.base,
            "held_out_workloads": board.benchmark.held_out,
            "base": self.base,
            "replicates": self.replicates,
            "seed": self.seed,
            "scores": board.scores,
            "leaderboard": [row.as_record() for row in self.rows],
            "times": board.times,
            "study_times": board.study_times,
            "ratios": board.ratios,
            "without_each_workload": board.without_each_workload(),
            "notes": [dataclasses.asdict(note) for note in self.notes],
        }


def standings_of(
    board: Board, base: str | None = None, replicates: int = DEFAULT_REPLICATES, seed: int = 0
) -> Standings:
    speedups, ranks = board.speedups(base), board.ranks
    noise = board.bootstrap(replicates, seed) if replicates else {}
    without = [list(scores.values()) for scores in board.without_each_workload().values()]
    spans = [(min(r), max(r)) for r in profiles.ranks(np.array(without)).T.tolist()]
    rows = [
        Standing(
            submission=entry,
            rank=ranks[entry],
            score=score,
            bootstrap=noise.get(entry),
            ranks_without_a_workload=spans[s] if spans else None,
            speedup=speedups[entry],
        )
        for s, (entry, score) in enumerate(board.scores.items())
    ]
    notes = Notes(board.notes)
    notes.about(
        "Scores are relative to the field, and this order depends on who else has entered:",
        (f"without {gone}, {b} passes {a}" for gone, a, b in board.swaps_without_each_entry()),
    )
    return Standings(
        board=board,
        rows=rows,
        base=board.baseline(base),
        replicates=replicates,
        seed=seed,
        notes=notes,
    )


def amount(value: float) -> str:
    """A time or a step count."""
    if value == math.inf:
        return "miss"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def tally(cell: Cell) -> str:
    return "" if cell.is_published else f"{cell.hits}/{len(cell.studies)}"


def _time_cell(cell: Cell | None) -> str:
    return "not run" if cell is None else f"{amount(cell.time)} {tally(cell)}".strip()


def _span(interval: tuple[float, float] | None, form: str = "") -> str:
    return "-".join(dict.fromkeys(format(end, form) for end in interval or ()))
