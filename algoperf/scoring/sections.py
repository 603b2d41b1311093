"""Formats the analysis of a leaderboard as tables, each with its title and the lines under it."""

from collections.abc import Mapping
from typing import NamedTuple

from algoperf.scoring import robustness
from algoperf.scoring.caveats import UNDERSTATED
from algoperf.scoring.endings import stopped_at_target
from algoperf.scoring.formatting import TextTable, counted, format_value, listed
from algoperf.scoring.standings import Standings
from algoperf.scoring.tuning.effects import SIGNIFICANCE

PROSE_COLUMNS = ("Why", "What matters", "At an edge")

_Rankings = Mapping[str, robustness.TargetRanking | robustness.BudgetRanking]


class Section(NamedTuple):
    """One table of the analysis. The board's caveats apply to it."""

    title: str
    table: TextTable
    lines: list[str]


def sections_of(standings: Standings) -> dict[str, Section]:
    """Returns each table that has something to show, under the name of its CSV file."""
    sections = {
        "misses": _misses(standings),
        "tuning": _tuning(standings),
        "best_of_k": _best_of_k(standings),
        "scores_by_tuning_budget": _by_tuning_budget(standings),
        "scores_by_target": _by_target(standings),
    }
    return {name: section for name, section in sections.items() if section and section.table.rows}


def _misses(standings: Standings) -> Section:
    workloads_run = standings.workloads_run()
    rows = [
        [entry, workload, miss.text]
        for (entry, workload), miss in standings.analysis.misses.items()
        if workload in workloads_run
    ]
    return Section(
        "Why targets were missed", TextTable(["Submission", "Workload", "Why"], rows), []
    )


def _tuning(standings: Standings) -> Section:
    rows = [
        [
            *(search.entry, search.workload, str(search.point_count), str(len(search.ranges))),
            "; ".join(f"{e.name} {e.text}" for e in search.effects.values() if e.matters)
            or "cannot tell",
            ", ".join(f"{edge.name} ({edge.side})" for edge in search.edges),
        ]
        for search in standings.analysis.searches.values()
        if search.ranges
    ]
    columns = ["Submission", "Workload", "Points", "Tuned", "What matters", "At an edge"]
    legend = [
        "Points: the distinct sets of hyperparameters tried. Tuned: how many hyperparameters vary.",
        f"What matters: the effects that chance would give in at most {SIGNIFICANCE:.0%} of "
        "searches. Few points can show few effects, so one that is not listed may still be large.",
        "At an edge: where the best points are the lowest or highest tried. The notes give a wider "
        "range to try.",
    ]
    return Section("What the searches show", TextTable(columns, rows), legend)


def _best_of_k(standings: Standings) -> Section:
    cells = {
        key: {
            b.trials: f"{format_value(b.expected_best)} ({b.p_hit:.0%})" for b in search.best_of_k
        }
        for key, search in standings.analysis.searches.items()
        if len(search.best_of_k) > 1
    }
    budgets = sorted({k for row in cells.values() for k in row})
    rows = [[*key, *(row.get(k, "") for k in budgets)] for key, row in cells.items()]
    board, lines = (
        standings.board,
        ["In brackets is the chance that one of those trials reaches the target."],
    )
    if any(stopped_at_target(trial, board.benchmark) for trial in board.scored_trials):
        lines.append(UNDERSTATED)
    return Section(
        "Expected best validation value of a study with fewer trials",
        TextTable(["Submission", "Workload", *(counted(k, "trial") for k in budgets)], rows),
        lines,
    )


def _by_tuning_budget(standings: Standings) -> Section | None:
    rankings = {counted(r.trials, "trial"): r for r in standings.analysis.by_tuning_budget}
    if not rankings:
        return None
    method = (
        f"Each score is the mean over {robustness.DRAWS:,} random draws of that many trials from "
        "each study. A study that has fewer uses all of them."
    )
    return Section(
        "Score and rank with fewer trials in each study",
        _ranking_table(standings, rankings),
        [_first_places(rankings, "tuning budget"), method],
    )


def _by_target(standings: Standings) -> Section | None:
    rankings = {target_label(r.relaxation): r for r in standings.analysis.by_target}
    if not rankings:
        return None
    lines = [
        _first_places(rankings, "target"),
        "Each target is moved by that share of itself, so those columns are not benchmark scores.",
    ]
    if trivial := [label for label, ranking in rankings.items() if ranking.trivial]:
        workloads = sorted({name for ranking in rankings.values() for name in ranking.trivial})
        lines.append(
            f'From "{trivial[0]}" on, an untrained model meets some targets '
            f"({listed(workloads, ', ', 4)}), so those times say nothing about training."
        )
    return Section("Score and rank at other targets", _ranking_table(standings, rankings), lines)


def target_label(relaxation: float) -> str:
    """Names one of the range of targets, as in "5% easier"."""
    if not relaxation:
        return "As set"
    return f"{abs(relaxation):.0%} {'easier' if relaxation > 0 else 'harder'}"


def _ranking_table(standings: Standings, rankings: _Rankings) -> TextTable:
    return standings.by_entry(rankings, lambda e, r: f"{r.scores[e]:.4f} (#{r.ranks[e]})")


def _first_places(rankings: _Rankings, subject: str) -> str:
    """Returns a sentence on who is first in each ranking. With a score of 0, nobody is."""
    labels: dict[str, list[str]] = {}
    for label, ranking in rankings.items():
        leaders = [e for e, rank in ranking.ranks.items() if rank == 1 and ranking.scores[e]]
        labels.setdefault(listed(leaders, " and ", 3) or "nobody", []).append(label.lower())
    if len(labels) == 1:
        return f"First place goes to {next(iter(labels))} at every {subject}."
    places = "; ".join(f"{leaders} ({', '.join(names)})" for leaders, names in labels.items())
    return f"First place depends on the {subject}: {places}."
