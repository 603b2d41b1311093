"""Ranks the entries again with other targets and with fewer trials, to see if the ranking holds.

Arrays name their axes as in profiles.py, and R is the random draws.
"""

import math
from dataclasses import dataclass

import numpy as np

from algoperf.scoring import profiles, relaxation, times
from algoperf.scoring.best import best_value, cost_of
from algoperf.scoring.board import Board
from algoperf.scoring.endings import stopped_at_target
from algoperf.scoring.logs import TrialLog
from algoperf.scoring.tuning.best_of_k import chances_of_being_best, tuning_budgets

_EASIER = (0.0, 0.01, 0.02, 0.05, 0.1, 0.2)
_HARDER = (-0.02, -0.01)
DRAWS = 2000


@dataclass(frozen=True, kw_only=True)
class TargetRanking:
    """The leaderboard with every target eased by one fraction of itself."""

    relaxation: float  # It is 0 for the targets as they are, and below 0 for harder ones.
    targets: dict[str, float]  # By workload.
    scores: dict[str, float]  # By entry, in the order of the main leaderboard.
    ranks: dict[str, int]
    trivial: list[str]  # The workloads on which an untrained model meets this target.


@dataclass(frozen=True, kw_only=True)
class BudgetRanking:
    """The leaderboard if each study had run only some of its trials, drawn at random."""

    trials: int  # A study that has fewer uses all of them.
    scores: dict[str, float]  # The mean over the draws, in the order of the main leaderboard.
    ranks: dict[str, int]


def rankings_by_target(board: Board) -> list[TargetRanking]:
    """Returns the ranking at a range of targets, the hardest first.

    Harder targets are included only if no trial stopped at its target or as beaten. There is no
    such ranking under --by=best, which uses no target, or with published entries, which have no
    evals.
    """
    if board.options.by == "best" or board.options.against:
        return []
    benchmark, rankings = board.benchmark, []
    trials = board.scored_trials
    ran_on = not any(trial.was_beaten or stopped_at_target(trial, benchmark) for trial in trials)
    for fraction in (*_HARDER, *_EASIER) if ran_on else _EASIER:
        eased = relaxation.relaxed(benchmark, dict.fromkeys(benchmark.scored, fraction))
        other_board = board.with_benchmark(eased)
        scores, ranks = other_board.scores, other_board.ranks
        rankings.append(
            TargetRanking(
                relaxation=fraction,
                targets={name: eased.targets[name].validation.value for name in eased.scored},
                scores={entry: scores[entry] for entry in board.entries},
                ranks={entry: ranks[entry] for entry in board.entries},
                trivial=sorted({t.place.workload for t in trials if times.hits_at_once(t, eased)}),
            )
        )
    return rankings


def rankings_by_tuning_budget(board: Board) -> list[BudgetRanking]:
    """Returns the ranking with 1, 2 and more trials in each study. The last is the board's own.

    There is none if every study has one trial, or with published entries, which have no trials.
    Nor is there with a beaten trial, whose time is unknown and would count in a draw without the
    winner.
    """
    groups, scorer = times.group_by_study(board.scored_trials), board.ranking_scorer
    most_trials = max(len(study) for studies in groups.values() for study in studies.values())
    if most_trials == 1 or board.options.against or any(t.was_beaten for t in board.scored_trials):
        return []
    costs = [
        [
            sorted(_costs(board, groups[entry, workload].get(study, [])) for study in cell.studies)
            if (cell := board.cells.get((entry, workload)))
            else [[math.inf]]
            for workload in scorer.workloads
        ]
        for entry in board.entries
    ]
    rankings = []
    for k in tuning_budgets(most_trials):
        costs_RSW = np.array([[_drawn_medians(cell, k) for cell in row] for row in costs])
        scores_S = scorer.scores(costs_RSW.transpose(2, 0, 1)).mean(0).round(12)
        rankings.append(
            BudgetRanking(
                trials=k,
                scores=dict(zip(board.entries, scores_S.tolist(), strict=True)),
                ranks=dict(zip(board.entries, profiles.ranks(scores_S).tolist(), strict=True)),
            )
        )
    return rankings


def _costs(board: Board, study: list[TrialLog]) -> list[float]:
    """Returns the costs of a study's trials, in the order in which the study prefers them."""
    benchmark, options = board.benchmark, board.options
    if options.by == "best":
        costs = sorted(
            cost_of(best_value(t, benchmark), benchmark.targets[t.place.workload].validation)
            for t in study
        )
    else:
        costs = [hit.time for hit in times.ranked_hits(study, benchmark, options)]
    return costs + [math.inf] * (max(len(study), 1) - len(costs))


def _drawn_medians(studies: list[list[float]], k: int) -> np.ndarray:
    """Returns for each draw the median over the studies of the best of k of their trials."""
    # The seed comes from the costs, so that names and file order cannot change a result.
    generator = np.random.default_rng(np.concatenate(studies).view(np.uint32))
    bests = [
        generator.choice(costs, DRAWS, p=chances_of_being_best(len(costs), k)) for costs in studies
    ]
    return np.median(bests, axis=0)
