"""Bounds the scores when each time is known only to lie between a low and a high end.

Arrays are named as in `profiles`.
"""

from dataclasses import dataclass, replace

import numpy as np

from algoperf.scoring.profiles import Scorer


@dataclass(frozen=True)
class ScoreRange:
    """The lowest and the highest score that an entry of an unfinished suite can end with."""

    low: float
    high: float


def score_bounds(scorer: Scorer, low_SW: np.ndarray, high_SW: np.ndarray) -> list[ScoreRange]:
    """Returns a range for each entry that holds its score for all times within the ends.

    Without held-out variants, each bound can be reached: an entry does best if it is as fast as it
    can be and its rivals are as slow, and worst the other way round. With them, a fast rival can
    also help, by eliminating the entry that set the pace. So a rival lowers the upper bound only
    if it is sure to pass its variant, and lowers the lower bound if it may pass.
    """
    lows = _scores_against(scorer, own_SW=high_SW, rivals_SW=low_SW)
    highs = _scores_against(scorer, own_SW=low_SW, rivals_SW=high_SW)
    return list(map(ScoreRange, lows, highs))


def _scores_against(scorer: Scorer, own_SW: np.ndarray, rivals_SW: np.ndarray) -> list[float]:
    """Returns each entry's score with its times at one end, and its rivals' at the other."""
    at = scorer.workloads.index
    pace_SW, rival_counts_SW = rivals_SW.copy(), _counts(scorer, rivals_SW, own_SW)
    for variant, base in scorer.held_out.items():
        pace_SW[~rival_counts_SW[:, at(variant)], at(base)] = np.inf
    counted_SW = np.where(_counts(scorer, own_SW, rivals_SW), own_SW, np.inf)
    base_columns = list(map(at, scorer.base))
    base_scorer = replace(scorer, workloads=scorer.base, held_out={})
    return [
        float(base_scorer.scores(_with_row(pace_SW, counted_SW, entry)[:, base_columns])[entry])
        for entry in range(len(own_SW))
    ]


def _counts(scorer: Scorer, own_SW: np.ndarray, rivals_SW: np.ndarray) -> np.ndarray:
    """Returns whether each of an entry's own times escapes elimination by its rivals' times."""
    entries = range(len(own_SW))
    return np.isfinite([scorer.counted_times(_with_row(rivals_SW, own_SW, e))[e] for e in entries])


def _with_row(times_SW: np.ndarray, other_SW: np.ndarray, entry: int) -> np.ndarray:
    """Returns the times with one entry's row taken from the other array."""
    return np.where(np.arange(len(times_SW))[:, None] == entry, other_SW, times_SW)
