"""Turns a board and its analysis into flat records of unrounded values, for CSV and JSON."""

from typing import Any, TypeAlias

from algoperf.scoring.analysis import Analysis
from algoperf.scoring.board import Board
from algoperf.scoring.tuning.searches import Search

Record: TypeAlias = dict[str, Any]

# Each table of the analysis has one name: that of its CSV file, and its key in --json.
ANALYSIS_NAMES = ("misses", "tuning", "best_of_k", "scores_by_tuning_budget", "scores_by_target")


def board_as_json(board: Board) -> Record:
    """Returns the part of --json that says what was scored, and what each entry achieved."""
    return {
        "rules": board.benchmark.rules.version,
        "procedure": board.options.procedure,
        "by": board.options.by,
        "base_workloads": board.benchmark.base,
        "held_out_workloads": board.benchmark.held_out,
        "targets": {w: board.benchmark.targets[w].validation.value for w in board.benchmark.scored},
        "scores": board.scores,
        "score_ranges": [
            {"submission": entry} | vars(ends) for entry, ends in board.score_ranges.items()
        ],
        "times": board.times,
        "study_times": board.study_times,
        "best_values": board.best_values,
        "ratios": board.ratios,
        "without_each_workload": board.without_each_workload(),
        "eliminated": [
            {"submission": entry, "workload": workload}
            for entry, workloads in board.eliminated.items()
            for workload in workloads
        ],
        "diverged": [
            {
                "submission": trial.place.submission,
                "workload": trial.place.workload,
                "study": trial.place.study,
                "trial": trial.place.number,
                "step": trial.diverged_at_step,
            }
            for trial in board.scored_trials
            if trial.diverged_at_step is not None
        ],
    }


def best_values(board: Board) -> list[Record]:
    """Returns a record of the best validation values for each entry and workload that it ran."""
    records = [
        {
            "submission": entry,
            "workload": workload,
            "metric": cell.target.metric,
            "median": cell.median,
            "mean": cell.mean,
            "std": cell.std,
            "studies": len(cell.studies),
        }
        for entry in board.entries
        for workload in board.benchmark.scored
        if (cell := board.best_cells.get((entry, workload)))
    ]
    return _with_caveats(records, board)


def analysis_records(analysis: Analysis) -> dict[str, list[Record]]:
    """Returns each table of the analysis, under its name in `ANALYSIS_NAMES`."""
    searches = analysis.searches.values()
    tables = {
        "misses": [
            {"submission": entry, "workload": workload, "reason": miss.reason.value}
            | {"best": miss.best, "distance": miss.distance, "text": miss.text}
            for (entry, workload), miss in analysis.misses.items()
        ],
        "tuning": [_tuning(search, name) for search in searches for name in search.effects],
        "best_of_k": [
            {"submission": search.entry, "workload": search.workload} | vars(budget)
            for search in searches
            for budget in search.best_of_k
        ],
        "scores_by_tuning_budget": [
            {"submission": e, "trials": ranking.trials, "score": score, "rank": ranking.ranks[e]}
            for ranking in analysis.by_tuning_budget
            for e, score in ranking.scores.items()
        ],
        "scores_by_target": [
            {"submission": entry, "relaxation": ranking.relaxation, "score": score}
            | {"rank": ranking.ranks[entry], "trivial_on": ", ".join(ranking.trivial)}
            for ranking in analysis.by_target
            for entry, score in ranking.scores.items()
        ],
    }
    return {name: _with_caveats(records, analysis.board) for name, records in tables.items()}


def _tuning(search: Search, name: str) -> Record:
    """Returns one hyperparameter's range, effect and edge."""
    search_range, effect, edge = search.ranges[name], search.effects[name], search.edge_of(name)
    wider_low, wider_high = (edge and edge.wider) or (None, None)
    return {
        "submission": search.entry,
        "workload": search.workload,
        "hyperparameter": name,
        "scale": search_range.scale,
        "low": search_range.low,
        "high": search_range.high,
        "is_inferred": search_range.is_inferred,
        "correlation": effect.correlation,
        "p_value": effect.p_value,
        "effect": effect.text,
        "edge": edge and edge.side,
        "wider_low": wider_low,
        "wider_high": wider_high,
    }


def _with_caveats(records: list[Record], board: Board) -> list[Record]:
    caveats = board.caveats
    return [record | {"caveats": ", ".join(caveats[record["submission"]])} for record in records]
