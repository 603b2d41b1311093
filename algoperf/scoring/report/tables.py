"""Lists the report's tables, and formats them as Markdown and LaTeX with names kept as text."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass

from algoperf.scoring import legends
from algoperf.scoring.board import Board
from algoperf.scoring.caveats import UNDERSTATED
from algoperf.scoring.endings import stopped_at_target
from algoperf.scoring.formatting import TextTable
from algoperf.scoring.report.content import Content
from algoperf.scoring.sections import PROSE_COLUMNS
from algoperf.scoring.standings import CAVEATS_COLUMN, HELD_OUT_MARK, Standings

# pdfLaTeX has Greek letters, which many optimizers have in their names, only as mathematics.
_GREEK = {
    letter: rf"\ensuremath{{\{name if letter.islower() else name.title()}}}"
    for letter in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
    for name in [unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")]
}
_LATEX = {character: f"\\{character}" for character in "#$%&_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After a row's \\, these two would be read as its arguments.
    "*": "{*}",
    HELD_OUT_MARK: r"\dag{}",
    "±": r"\ensuremath{\pm}",
    **_GREEK,
}
_TEXT_COLUMNS = ("Submission", "Workload", *PROSE_COLUMNS, CAVEATS_COLUMN)
_SECTIONS = {
    "scores_by_target": "Ranking across targets",
    "scores_by_tuning_budget": "Ranking by tuning budget",
    "tuning": "Hyperparameter searches",
}


@dataclass(frozen=True, kw_only=True)
class Table:
    """One table of the report, with the words that go with it."""

    cells: TextTable
    name: str  # A few words, for a list of tables.
    caption: str  # One sentence.
    caveats: list[str]  # These go wherever the table goes, and start with the board's title.
    key: list[str]  # These explain its columns and marks.

    @property
    def notes(self) -> str:
        return " ".join([*self.caveats, *self.key])


def tables_of(content: Content) -> dict[str, Table]:
    """Returns each table that the results call for, by the stem of its files."""
    standings, caveats = content.standings, _caveats(content.standings)
    tables = _scores_and_times(standings)
    tables["best_values"] = Table(
        cells=standings.best_values(),
        name="Best validation values",
        caption=f"{legends.BEST_TITLE}.",
        caveats=caveats,
        key=_key_to_best_values(standings.board),
    )
    for stem, name in _SECTIONS.items():
        if section := content.sections.get(stem):
            title, cells, key = section
            tables[stem] = Table(
                cells=cells, name=name, caption=f"{title}.", caveats=caveats, key=key
            )
    if relaxed := standings.relaxed:
        for stem, table in _scores_and_times(relaxed, " with eased targets").items():
            table.key.append(legends.relaxed_targets(standings.board, relaxed.board))
            tables[f"{stem}_relaxed"] = table
    return tables


def _key_to_best_values(board: Board) -> list[str]:
    lines = [f"{HELD_OUT_MARK} marks a held-out variant."] if board.benchmark.held_out else []
    # Under --by=best, a caveat says so already.
    if board.options.by != "best" and any(
        stopped_at_target(trial, board.benchmark) for trial in board.scored_trials
    ):
        lines.append(UNDERSTATED)
    return lines


def _caveats(standings: Standings) -> list[str]:
    return [f"{standings.board.title}.", *standings.caveat_lines()]


def _scores_and_times(standings: Standings, condition: str = "") -> dict[str, Table]:
    lead = [standings.lead.text] if standings.lead else []
    return {
        "leaderboard": Table(
            cells=standings.leaderboard(),
            name=f"Leaderboard{condition}",
            caption=" ".join([f"Leaderboard{condition}.", *lead]),
            caveats=_caveats(standings),
            key=standings.legend(),
        ),
        "time_to_targets": Table(
            cells=standings.times(),
            name=f"{standings.board.options.measure.capitalize()} to target{condition}",
            caption=f"{standings.times_title}{condition and ','}{condition}.",
            caveats=_caveats(standings),
            key=standings.times_legend(),
        ),
    }


def as_files(tables: Mapping[str, Table]) -> dict[str, str]:
    """Returns the text of each table in each format, by file name."""
    return {
        name: text
        for stem, table in tables.items()
        for name, text in ((f"{stem}.md", _markdown(table)), (f"{stem}.tex", _latex(table, stem)))
    }


def _markdown(table: Table) -> str:
    def text(cell: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", cell)

    def line(cells: list[str]) -> str:
        return f"| {' | '.join(cells)} |\n"

    columns = table.cells.columns
    rule = ["---" if name in _TEXT_COLUMNS else "---:" for name in columns]
    header, *rows = (list(map(text, row)) for row in (columns, *table.cells.rows))
    words = f"\n{text(table.caption)}\n\n{text(table.notes)}\n"
    return "".join(map(line, [header, rule, *rows])) + words


def _latex(table: Table, stem: str) -> str:
    def text(cell: str) -> str:
        escaped = "".join(_LATEX.get(character, character) for character in cell)
        return escaped.replace("--", "-{}-")  # Or a flag's two hyphens would become a dash.

    columns = table.cells.columns
    header, *rows = (" & ".join(map(text, row)) + r" \\" for row in (columns, *table.cells.rows))
    alignment = "".join("l" if name in _TEXT_COLUMNS else "r" for name in columns)
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs,graphicx}.",
            r"\begin{table}",
            r"\centering",
            rf"\caption[{text(table.name)}]{{{text(table.caption)}}}",
            rf"\label{{tab:{stem.replace('_', '-')}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            rf"\par\smallskip{{\scriptsize\raggedright {text(table.notes)}\par}}",
            "\\end{table}\n",
        ]
    )
