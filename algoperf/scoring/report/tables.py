"""Formats tables as Markdown and LaTeX, escaping names so that none is read as markup."""

import re

from algoperf.scoring.standings import CAVEATS_COLUMN, HELD_OUT_MARK, Standings, TextTable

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
}
_TEXT_COLUMNS = ("Submission", CAVEATS_COLUMN)


def render_all(standings: Standings) -> dict[str, str]:
    """Returns the text of each table in each format, by file name."""
    heading = [f"{standings.board.title}.", *standings.caveat_lines()]
    times_caption = [f"{standings.times_title}.", *standings.times_legend(), *heading]
    tables = {
        "leaderboard": (standings.leaderboard(), " ".join([*heading, *standings.legend()])),
        "time_to_targets": (standings.times(), " ".join(times_caption)),
    }
    return {
        f"{name}.{suffix}": form(table, caption)
        for name, (table, caption) in tables.items()
        for suffix, form in (("md", markdown), ("tex", latex))
    }


def markdown(table: TextTable, caption: str) -> str:
    def text(cell: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", cell)

    def line(cells: list[str]) -> str:
        return f"| {' | '.join(cells)} |\n"

    rule = ["---" if name in _TEXT_COLUMNS else "---:" for name in table.columns]
    header, *rows = (list(map(text, row)) for row in (table.columns, *table.rows))
    return "".join(map(line, [header, rule, *rows])) + f"\n{text(caption)}\n"


def latex(table: TextTable, caption: str) -> str:
    def text(cell: str) -> str:
        escaped = "".join(_LATEX.get(character, character) for character in cell)
        return escaped.replace("--", "-{}-")  # Or a flag's two hyphens would become a dash.

    header, *rows = (" & ".join(map(text, row)) + r" \\" for row in (table.columns, *table.rows))
    alignment = "".join("l" if name in _TEXT_COLUMNS else "r" for name in table.columns)
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs,graphicx}.",
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{text(caption)}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            "\\end{table}\n",
        ]
    )
