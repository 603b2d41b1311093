"""Formats a board as the tables that the terminal, the page, Markdown and LaTeX all show."""

import collections
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from algoperf.scoring import profiles
from algoperf.scoring.board import Board
from algoperf.scoring.caveats import SERIOUS, Caveat
from algoperf.scoring.notes import Notes
from algoperf.scoring.speedups import Speedup
from algoperf.scoring.times import Cell
from algoperf.scoring.uncertainty import DEFAULT_REPLICATES, Bootstrap

CAVEATS_COLUMN = "Caveats"
HELD_OUT_MARK = "†"
_MAX_ENTRIES, _MAX_REASONS = 12, 4  # A caption lists so many, and counts the others.


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are already formatted as text."""

    columns: list[str]
    rows: list[list[str]]


@dataclass(frozen=True, kw_only=True)
class Standing:
    """One entry's row of the leaderboard."""

    submission: str
    rank: int
    score: float
    bootstrap: Bootstrap | None
    ranks_without_a_workload: tuple[int, int] | None
    speedup: Speedup
    caveats: list[str]

    def as_record(self) -> dict[str, Any]:
        """Returns the row as a flat mapping of unrounded values, for CSV and JSON."""
        bootstrap, no_interval = self.bootstrap, (None, None)
        intervals = {
            "score": bootstrap.score_interval if bootstrap else no_interval,
            "rank": bootstrap.rank_interval if bootstrap else no_interval,
            "rank_without_a_workload": self.ranks_without_a_workload or no_interval,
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
            "p_first": bootstrap and bootstrap.p_first,
            "p_beats_next": bootstrap and bootstrap.p_beats_next,
            "time_ratio_to_base": self.speedup.time_ratio,
            "intervals_omit_tuning": bootstrap and bootstrap.omits_tuning,
            "caveats": ", ".join(self.caveats),
        }


@dataclass(frozen=True, kw_only=True)
class Standings:
    """A board together with its error bars and speed-ups, ready to be shown."""

    board: Board
    rows: list[Standing]
    base: str  # The entry that speed-ups are measured against.
    replicates: int
    seed: int
    notes: Notes

    def leaderboard(self) -> TextTable:
        """Returns the table of scores, without any column that is empty for all entries."""
        rows = [self._format_row(row) for row in self.rows]
        columns = [name for name in rows[0] if any(row[name] for row in rows)]
        return TextTable(columns, [[row[name] for name in columns] for row in rows])

    def _format_row(self, row: Standing) -> dict[str, str]:
        """Returns a row's cells by column name. A lone entry gets no cell that compares it."""
        has_rivals = len(self.rows) > 1
        bootstrap = row.bootstrap if has_rivals else None
        ratio = row.speedup.time_ratio if has_rivals else None
        beats_next = bootstrap and bootstrap.p_beats_next
        score_interval = row.bootstrap.score_interval if row.bootstrap else None
        return {
            "#": str(row.rank),
            "Submission": row.submission,
            "Score": f"{row.score:.4f}",
            "95% interval": _format_interval(score_interval, ".2f"),
            "Ranks": _format_interval(bootstrap.rank_interval) if bootstrap else "",
            "P(first)": f"{bootstrap.p_first:.2f}" if bootstrap else "",
            "P(> next)": "" if beats_next is None else f"{beats_next:.2f}",
            "Drop one": _format_interval(row.ranks_without_a_workload if has_rivals else None),
            self._saved_column: "" if ratio is None else f"{round(100 * (1 - ratio))}%",
            CAVEATS_COLUMN: self._caveats_cell(row.submission),
        }

    def _caveats_cell(self, entry: str) -> str:
        """Returns an entry's caveats. A minor one that all entries share is left to the caption."""
        return ", ".join(
            caveat.label
            for caveat, entries in self.board.marked_entries.items()
            if entry in entries and (caveat in SERIOUS or len(entries) < len(self.rows))
        )

    def caveat_lines(self) -> list[str]:
        """Returns a sentence for each caveat, for the caption of any table or figure."""
        board, lines = self.board, []
        for caveat, entries in board.marked_entries.items():
            reasons = self._unofficial_reasons() if caveat is Caveat.UNOFFICIAL else []
            lines.append(
                f"{caveat.label.capitalize()}{self._in_brackets(entries)}: {caveat.meaning}"
                + (f" ({_listed(reasons, '; ', _MAX_REASONS)})." if reasons else ".")
            )
        return lines

    def _unofficial_reasons(self) -> list[str]:
        """Returns why results are unofficial, starting with the reason that most trials give."""
        scored = set(self.board.benchmark.scored)
        trials = (trial for trial in self.board.trials if trial.place.workload in scored)
        counts = collections.Counter(r for t in trials if t.curve for r in t.facts.unofficial if r)
        by_steps = ["they count steps, not seconds"] if self.board.options.by == "steps" else []
        return by_steps + [reason for reason, _ in counts.most_common()]

    def tuning_lines(self) -> list[str]:
        """Returns the sentence that goes with the intervals if they leave out tuning, or none."""
        entries = [
            row.submission for row in self.rows if row.bootstrap and row.bootstrap.omits_tuning
        ]
        if not entries:
            return []
        return [
            f"Every study tried the same hyperparameters{self._in_brackets(entries)}, so the "
            "intervals leave out the luck of tuning."
        ]

    def _in_brackets(self, entries: list[str]) -> str:
        """Returns the entries that a sentence is about, or nothing if it is about all of them."""
        return (
            "" if len(entries) == len(self.rows) else f" ({_listed(entries, ', ', _MAX_ENTRIES)})"
        )

    @property
    def _saved_column(self) -> str:
        return f"{self.board.options.by.capitalize()} saved"

    def legend(self) -> list[str]:
        """Returns a line of explanation for each column that the leaderboard shows."""
        measure = self.board.options.by
        if measure == "steps":
            misses = "Only workloads on which both reached the target count."
        else:
            misses = "A miss counts as the whole time budget."
        meanings = {
            "Score": (
                "from 0 to 1, relative to the other entries. An entry scores 1 if it is the "
                "fastest on every workload."
            ),
            "95% interval": (
                f"the range of the score when the studies are resampled {self.replicates:,} "
                f"times, with seed {self.seed}. It is rough with few studies, and has no width "
                "with only one."
            ),
            "Ranks": "the 95% interval of the rank, from the same resamplings.",
            "P(first)": "the share of resamplings in which the entry is first, alone or tied.",
            "P(> next)": "the share of resamplings in which the entry beats the one below it.",
            "Drop one": "the entry's best and worst rank when any one workload is left out.",
            self._saved_column: (
                f"the share of {measure} to target that the entry saves compared with "
                f"{self.base}, from the geometric mean of their ratios on each workload. {misses}"
            ),
        }
        columns = self.leaderboard().columns
        lines = [f"{name}: {meaning}" for name, meaning in meanings.items() if name in columns]
        return lines + self.tuning_lines()

    def times(self) -> TextTable:
        """Returns the table of times to target, with entries as rows and workloads as columns."""
        workloads, entries = self.workloads_run(), self.board.entries
        columns = ["Submission", *map(self.marked_name, workloads)]
        rows = [[entry, *(self._time_cell(entry, w) for w in workloads)] for entry in entries]
        if not any(caveats := list(map(self._caveats_cell, entries))):
            return TextTable(columns, rows)
        rows = [[*row, cell] for row, cell in zip(rows, caveats, strict=True)]
        return TextTable([*columns, CAVEATS_COLUMN], rows)

    def marked_name(self, workload: str) -> str:
        """Returns a workload's name, with a mark if it is held out."""
        return workload + HELD_OUT_MARK if workload in self.board.benchmark.held_out else workload

    def _time_cell(self, entry: str, workload: str) -> str:
        if (cell := self.board.cells.get((entry, workload))) is None:
            return "not run"
        time = format_time(cell.time)
        time = f"({time})" if workload in self.board.eliminated[entry] else time
        return f"{time} {format_hits(cell)}".strip()

    def times_legend(self) -> list[str]:
        """Returns a sentence for each mark that the table of times has."""
        held_out, lines = self.board.benchmark.held_out, []
        if any(self.board.eliminated.values()):
            partner = ", or because its base workload or held-out variant counts as one"
            lines.append(
                "A figure in brackets counts as a miss, because it is over four times the best"
                f"{partner if held_out else ''}."
            )
        if held_out.keys() & self.workloads_run():
            lines.append(
                f"{HELD_OUT_MARK} marks a held-out variant, which only decides whether its base "
                "workload counts."
            )
        return lines

    @property
    def times_title(self) -> str:
        unit = "Steps" if self.board.options.by == "steps" else "Seconds"
        return f"{unit} to target (median over studies; 2/3 means that 2 of 3 studies reached it)"

    def workloads_run(self) -> list[str]:
        """Returns the scored workloads that at least one entry ran."""
        workloads = {workload for _, workload in self.board.cells}
        return [workload for workload in self.board.benchmark.scored if workload in workloads]

    def as_json(self) -> dict[str, Any]:
        """Returns what `algoperf score --json` prints."""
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
            "eliminated": [
                {"submission": entry, "workload": workload}
                for entry, workloads in board.eliminated.items()
                for workload in workloads
            ],
            "caveats": self.caveat_lines() + self.tuning_lines(),
            "notes": [{"text": note.text, "details": note.details} for note in self.notes],
        }


def standings_of(
    board: Board, base: str | None = None, replicates: int = DEFAULT_REPLICATES, seed: int = 0
) -> Standings:
    """Computes a board's error bars and speed-ups. `replicates=0` skips the bootstrap."""
    speedups, ranks, caveats = board.speedups(base), board.ranks, board.caveats
    bootstraps = board.bootstrap(replicates, seed) if replicates else {}
    scores_without_each = [
        list(scores.values()) for scores in board.without_each_workload().values()
    ]
    spans = [(min(r), max(r)) for r in profiles.ranks(np.array(scores_without_each)).T.tolist()]
    rows = [
        Standing(
            submission=entry,
            rank=ranks[entry],
            score=score,
            bootstrap=bootstraps.get(entry),
            ranks_without_a_workload=spans[place] if spans else None,
            speedup=speedups[entry],
            caveats=caveats[entry],
        )
        for place, (entry, score) in enumerate(board.scores.items())
    ]
    notes = Notes(board.notes)
    notes.add_list(
        "Each score is relative to the other entries, so the order of some pairs depends on who "
        "else is on the leaderboard:",
        (
            f"without {left_out}, {overtaker} would rank above {overtaken}"
            for left_out, overtaken, overtaker in board.swaps_without_each_entry()
        ),
    )
    return Standings(
        board=board,
        rows=rows,
        base=board.baseline(base),
        replicates=replicates,
        seed=seed,
        notes=notes,
    )


def format_time(value: float) -> str:
    """Formats a time or a step count, and writes an infinite one as "miss"."""
    if value == math.inf:
        return "miss"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_hits(cell: Cell) -> str:
    """Returns "2/3" if two of three studies reached the target, or "" for a published time."""
    return "" if cell.is_published else f"{cell.hits}/{len(cell.studies)}"


def _listed(items: list[str], separator: str, limit: int) -> str:
    """Joins the first few items, each cut to a length that suits a caption, and counts the rest."""
    shown = [item if len(item) <= 90 else f"{item[:87]}..." for item in items[:limit]]
    rest = [f"and {len(items) - len(shown)} more"] if items[limit:] else []
    return separator.join(shown + rest)


def _format_interval(interval: tuple[float, float] | None, form: str = "") -> str:
    """Formats an interval as "1-3", or as one number if both ends look the same."""
    return "-".join(dict.fromkeys(format(end, form) for end in interval or ()))
