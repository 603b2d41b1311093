"""Formats a board as the tables that the terminal, the page, Markdown and LaTeX all show."""

import collections
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from algoperf.scoring import exports, legends
from algoperf.scoring.analysis import Analysis
from algoperf.scoring.board import Board
from algoperf.scoring.caveats import SERIOUS, Caveat
from algoperf.scoring.formatting import TextTable, format_time, format_value, listed
from algoperf.scoring.lead import Lead, lead_of
from algoperf.scoring.leaderboard_rows import Standing, rows_of
from algoperf.scoring.notes import Notes
from algoperf.scoring.times import Cell
from algoperf.scoring.uncertainty import DEFAULT_REPLICATES

__all__ = ["Standing", "Standings", "TextTable", "format_hits", "format_time", "standings_of"]

CAVEATS_COLUMN = "Caveats"
HELD_OUT_MARK = "†"
OUTLIER_MARK = "*"
UNKNOWN = "-"  # It stands for a figure that one study cannot give.
_MAX_ENTRIES, _MAX_REASONS = 12, 4  # A caption lists so many, and counts the others.


@dataclass(frozen=True, kw_only=True)
class Standings:
    """A board together with its error bars and speed-ups, ready to be shown."""

    board: Board
    rows: list[Standing]
    base: str  # The entry that speed-ups are measured against.
    replicates: int
    seed: int
    notes: Notes
    lead: Lead | None  # None if there is only one entry.

    @cached_property
    def analysis(self) -> Analysis:
        return Analysis(self.board)

    @cached_property
    def relaxed(self) -> "Standings | None":
        """The standings under the eased targets of --target_relaxations, if that is set."""
        board = self.board.relaxed
        return standings_of(board, self.base, self.replicates, self.seed) if board else None

    def leaderboard(self) -> TextTable:
        """Returns the table of scores, without any column that is empty for all entries."""
        rows = [self._format_row(row) for row in self.rows]
        columns = [name for name in rows[0] if any(row[name] for row in rows)]
        return TextTable(columns, [[row[name] for name in columns] for row in rows])

    def _format_row(self, row: Standing) -> dict[str, str]:
        """Returns a row's cells by column name. A lone entry gets no cell that compares it."""
        has_rivals = len(self.rows) > 1
        ratio = row.speedup.time_ratio if has_rivals and self.board.options.by != "best" else None
        error_bars = dict.fromkeys(("95% interval", "Ranks", "P(first)", "P(> next)"), "")
        if row.bootstrap:
            form = ".4f" if self.board.options.by == "best" else ".2f"  # Those scores lie close.
            error_bars["95% interval"] = _format_interval(row.bootstrap.score_interval, form)
        if row.bootstrap and has_rivals:
            error_bars["Ranks"] = _format_interval(row.bootstrap.rank_interval)
            error_bars["P(first)"] = _format_share(row.p_first)
            error_bars["P(> next)"] = (
                "" if row is self.rows[-1] else _format_share(row.p_beats_next)
            )
        if row.has_one_study:
            error_bars = {name: cell and UNKNOWN for name, cell in error_bars.items()}
        return {
            "#": str(row.rank),
            "Submission": row.submission,
            "Score": f"{row.score:.4f}",
            **error_bars,
            "Drop one": _format_interval(row.ranks_without_a_workload if has_rivals else None),
            legends.saved_column(self.board): ""
            if ratio is None
            else f"{round(100 * (1 - ratio))}%",
            "Diverged": f"{row.diverged_trials}/{row.trials}" if row.diverged_trials else "",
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
                + (f" ({listed(reasons, '; ', _MAX_REASONS)})." if reasons else ".")
            )
        return lines

    def _unofficial_reasons(self) -> list[str]:
        """Returns why results are unofficial, starting with the reason that most trials give."""
        counts = collections.Counter(
            r for t in self.board.scored_trials for r in t.facts.unofficial
        )
        measures = {"steps": "they count steps, not seconds", "best": "they rank best values"}
        reasons = [measures.get(self.board.options.by), *(r for r, _ in counts.most_common())]
        return list(filter(None, reasons))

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
        return "" if len(entries) == len(self.rows) else f" ({listed(entries, ', ', _MAX_ENTRIES)})"

    def meanings(self) -> dict[str, str]:
        """Returns an explanation of each column that the leaderboard shows, by column."""
        meanings = legends.column_meanings(self.board, self.base, self.replicates, self.seed)
        return {name: meanings[name] for name in self.leaderboard().columns if name in meanings}

    def legend(self) -> list[str]:
        """Returns a line for each column that the leaderboard shows, and for its gaps."""
        lines = [f"{name}: {meaning}" for name, meaning in self.meanings().items()]
        if any(row.bootstrap and row.has_one_study for row in self.rows):
            lines.append("A dash stands for a figure that takes more than one study to estimate.")
        return lines + self.tuning_lines()

    def times(self) -> TextTable:
        """Returns the table of times to target, with entries as rows and workloads as columns."""
        return self.by_entry(
            {self.marked_name(w): w for w in self.workloads_run()}, self._time_cell
        )

    def best_values(self) -> TextTable:
        """Returns the table of best validation values, which `legends.BEST_TITLE` describes."""
        targets = self.board.benchmark.targets
        columns = {f"{self.marked_name(w)} ({targets[w].metric})": w for w in self.workloads_run()}
        return self.by_entry(columns, self._best_cell)

    def by_entry(self, columns: Mapping[str, Any], cell_of: Callable[[str, Any], str]) -> TextTable:
        """Returns a table with a row for each entry, and with the entries' caveats if any has one.

        `columns` maps each heading to the key that `cell_of` gets after the entry's name.
        """
        entries = self.board.entries
        rows = [[entry, *(cell_of(entry, key) for key in columns.values())] for entry in entries]
        if not any(caveats := list(map(self._caveats_cell, entries))):
            return TextTable(["Submission", *columns], rows)
        rows = [[*row, cell] for row, cell in zip(rows, caveats, strict=True)]
        return TextTable(["Submission", *columns, CAVEATS_COLUMN], rows)

    def marked_name(self, workload: str) -> str:
        """Returns a workload's name, with a mark if it is held out."""
        return workload + HELD_OUT_MARK if workload in self.board.benchmark.held_out else workload

    def _time_cell(self, entry: str, workload: str) -> str:
        if (cell := self.board.cells.get((entry, workload))) is None:
            return "not run"
        time = format_time(cell.time)
        time = f"({time})" if workload in self.board.eliminated[entry] else time
        time += OUTLIER_MARK if workload in self._outliers.get(entry, ()) else ""
        return f"{time} {format_hits(cell)}".strip()

    def _best_cell(self, entry: str, workload: str) -> str:
        if (cell := self.board.best_cells.get((entry, workload))) is None:
            return "not run"
        return format_value(cell.median) + ("" if math.isnan(cell.std) else f" ± {cell.std:.2g}")

    @property
    def _outliers(self) -> dict[str, list[str]]:
        return self.board.step_outliers if self.board.options.by == "steps" else {}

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
        if self._outliers:
            lines.append(
                f"{OUTLIER_MARK} marks at most a tenth of the other entries' median steps."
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
        return exports.board_as_json(self.board) | {
            "base": self.base,
            "replicates": self.replicates,
            "seed": self.seed,
            "leaderboard": [row.as_record() for row in self.rows],
            "lead": self.lead and vars(self.lead),
            "caveats": self.caveat_lines() + self.tuning_lines(),
            "notes": [{"text": note.text, "details": note.details} for note in self.notes],
            "relaxed": self.relaxed and self.relaxed.as_json(),
        }


def standings_of(
    board: Board, base: str | None = None, replicates: int = DEFAULT_REPLICATES, seed: int = 0
) -> Standings:
    """Computes a board's error bars and speed-ups. `replicates=0` skips the bootstrap."""
    bootstraps = board.bootstrap(replicates, seed) if replicates else {}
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
        rows=rows_of(board, base, bootstraps),
        base=board.baseline(base),
        replicates=replicates,
        seed=seed,
        notes=notes,
        lead=lead_of(board, bootstraps),
    )


def format_hits(cell: Cell) -> str:
    """Returns "2/3" if two of three studies reached the target, or "" for a published time."""
    return "" if cell.is_published else f"{cell.hits}/{len(cell.studies)}"


def _format_share(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.2f}"


def _format_interval(interval: tuple[float, float] | None, form: str = "") -> str:
    """Formats an interval as "1-3", or as one number if both ends look the same."""
    return "-".join(dict.fromkeys(format(end, form) for end in interval or ()))
