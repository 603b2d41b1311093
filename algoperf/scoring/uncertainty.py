"""Measures how much a leaderboard depends on chance, and on its workloads and entries.

Arrays name their axes as in profiles.py, and R is the bootstrap's replicates.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from algoperf.scoring import profiles
from algoperf.scoring.profiles import Scorer

DEFAULT_REPLICATES = 20_000
MAX_REPLICATES = 1_000_000
_REPLICATES_AT_ONCE = 2000


@dataclass(frozen=True, kw_only=True)
class Bootstrap:
    """One entry's error bars. Each interval runs from the 2.5th to the 97.5th percentile."""

    score_interval: tuple[float, float]
    rank_interval: tuple[int, int]
    p_first: float  # The share of resamplings in which the entry is first, alone or tied.
    p_alone_first: float  # The share in which it is first with no tie.
    p_beats_next: float | None  # The share in which it beats the next entry. None for the last.
    omits_tuning: bool  # Its studies tried the same points, so the luck of tuning is left out.


def bootstrap(
    studies: Mapping[str, Sequence[Sequence[float]]],
    scorer: Scorer,
    replicates: int,
    seed: int,
    with_fixed_points: Collection[str],
) -> dict[str, Bootstrap]:
    """Resamples each entry's studies on each workload, rescores, and returns the error bars.

    `studies` has each entry's study times on each workload, with the best entry first.
    `with_fixed_points` names the entries whose studies all tried the same hyperparameters.
    """
    generator = np.random.default_rng([abs(seed), seed < 0])
    sorted_times = [[sorted(times) for times in cells] for cells in studies.values()]
    # Entries draw in the order of their times, so that names and file order cannot change a result.
    draw_order = sorted(range(len(sorted_times)), key=sorted_times.__getitem__)
    scores_RS = np.empty((replicates, len(sorted_times)))
    for first in range(0, replicates, _REPLICATES_AT_ONCE):
        count = min(_REPLICATES_AT_ONCE, replicates - first)
        times_RSW = np.empty((count, len(sorted_times), len(scorer.workloads)))
        for s in draw_order:
            for w, times in enumerate(sorted_times[s]):
                times_RSW[:, s, w] = _resampled_medians(times, count, generator)
        scores_RS[first : first + count] = scorer.scores(times_RSW)

    ranks_RS = profiles.ranks(scores_RS)
    score_2S, rank_2S = (
        np.percentile(values, [2.5, 97.5], axis=0, method="inverted_cdf")
        for values in (scores_RS, ranks_RS)
    )
    is_first_RS = (ranks_RS == 1) & (scores_RS > 0)  # If all miss, nobody is first.
    is_alone_first_RS = is_first_RS & (is_first_RS.sum(-1, keepdims=True) == 1)
    beats_next = [*(scores_RS[:, :-1] > scores_RS[:, 1:]).mean(0).tolist(), None]
    return {
        name: Bootstrap(
            score_interval=(float(score_2S[0, s]), float(score_2S[1, s])),
            rank_interval=(int(rank_2S[0, s]), int(rank_2S[1, s])),
            p_first=float(is_first_RS[:, s].mean()),
            p_alone_first=float(is_alone_first_RS[:, s].mean()),
            p_beats_next=beats_next[s],
            omits_tuning=name in with_fixed_points,
        )
        for s, name in enumerate(studies)
    }


def _resampled_medians(
    times: Sequence[float], count: int, generator: np.random.Generator
) -> np.ndarray | float:
    """Returns the medians of `count` resamplings of sorted times, or one if all agree."""
    if not times or times[0] == times[-1]:
        return times[0] if times else np.inf
    n = len(times)
    drawn = np.array(times)[np.sort(generator.integers(n, size=(count, n)))]
    return (drawn[:, (n - 1) // 2] + drawn[:, n // 2]) / 2


def without_each_workload(times_SW: np.ndarray, scorer: Scorer) -> dict[str, np.ndarray]:
    """Returns the scores, of shape [S], with each base workload and its variant left out."""
    ratios_SB, base = scorer.ratios(times_SW), scorer.base
    if len(base) < 2:
        return {}
    return {name: scorer.area(np.delete(ratios_SB, b, axis=1)) for b, name in enumerate(base)}


def swaps_without_each_entry(times_SW: np.ndarray, scorer: Scorer) -> list[tuple[int, int, int]]:
    """Returns each `(dropped, a, b)` where entry a leads b, but trails it without `dropped`."""
    if len(times_SW) < 3:
        return []
    scores_S, swaps = scorer.scores(times_SW), []
    ahead_SS = scores_S[:, None] > scores_S
    for dropped in range(len(times_SW)):
        after_S = np.insert(scorer.scores(np.delete(times_SW, dropped, axis=0)), dropped, np.nan)
        pairs = np.argwhere(ahead_SS & (after_S[:, None] < after_S)).tolist()
        swaps += [(dropped, a, b) for a, b in pairs]
    return swaps
