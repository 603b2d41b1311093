"""Computes each entry's row of the leaderboard, with its error bars and its speed-up."""

import collections
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from algoperf.scoring import profiles
from algoperf.scoring.board import Board
from algoperf.scoring.speedups import Speedup
from algoperf.scoring.uncertainty import Bootstrap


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
    has_one_study: bool  # If so, its bootstrap had nothing to resample.
    p_first: float | None  # These are the bootstrap's, or None where one study makes them empty.
    p_beats_next: float | None
    trials: int
    diverged_trials: int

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
            "p_first": self.p_first,
            "p_beats_next": self.p_beats_next,
            "time_ratio_to_base": self.speedup.time_ratio,
            "intervals_omit_tuning": bootstrap and bootstrap.omits_tuning,
            "has_one_study": self.has_one_study,
            "trials": self.trials,
            "diverged_trials": self.diverged_trials,
            "base_caveats": ", ".join(self.speedup.base_caveats),
            "caveats": ", ".join(self.caveats),
        }


def rows_of(board: Board, base: str | None, bootstraps: Mapping[str, Bootstrap]) -> list[Standing]:
    """Returns the rows, best first. `bootstraps` is empty if the studies were not resampled."""
    speedups, ranks, caveats = board.speedups(base), board.ranks, board.caveats
    scores_without_each = [
        list(scores.values()) for scores in board.without_each_workload().values()
    ]
    spans = [(min(r), max(r)) for r in profiles.ranks(np.array(scores_without_each)).T.tolist()]
    # Published entries have no studies here, so they share the fate of the others.
    single = {entry for entry, count in board.study_counts.items() if count <= 1}
    single = set(board.entries) if len(single) == len(board.study_counts) else single
    trials = collections.Counter(trial.place.submission for trial in board.scored_trials)
    diverged = collections.Counter(
        t.place.submission for t in board.scored_trials if t.diverged_at_step is not None
    )
    rows = []
    for place, (entry, score) in enumerate(board.scores.items()):
        resampled = None if entry in single else bootstraps.get(entry)
        has_resampled_next = single.isdisjoint(board.entries[place + 1 : place + 2])
        rows.append(
            Standing(
                submission=entry,
                rank=ranks[entry],
                score=score,
                bootstrap=bootstraps.get(entry),
                ranks_without_a_workload=spans[place] if spans else None,
                speedup=speedups[entry],
                caveats=caveats[entry],
                has_one_study=entry in single,
                p_first=resampled.p_first if resampled else None,
                p_beats_next=resampled.p_beats_next if resampled and has_resampled_next else None,
                trials=trials[entry],
                diverged_trials=diverged[entry],
            )
        )
    return rows
