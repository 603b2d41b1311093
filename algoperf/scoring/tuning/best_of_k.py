"""Works out what the best of k trials would be, if k of a study's trials were drawn at random.

The trials are drawn without replacement, and the results are exact.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_EVERY_BUDGET_UP_TO = 10


@dataclass(frozen=True, kw_only=True)
class BestOfK:
    """What a study of `trials` trials can be expected to find, as a mean over the real studies."""

    trials: int
    expected_best: float  # The expected best validation value.
    p_hit: float  # The chance that at least one of the trials reaches the target.


def tuning_budgets(most_trials: int) -> list[int]:
    """Returns the numbers of trials to look at: each up to 10, then doublings, then the most."""
    doublings = (_EVERY_BUDGET_UP_TO << shift for shift in range(most_trials.bit_length()))
    budgets = (*range(1, _EVERY_BUDGET_UP_TO), *doublings)
    return [budget for budget in budgets if budget < most_trials] + [most_trials]


def chances_of_being_best(count: int, k: int) -> np.ndarray:
    """Returns for each of `count` trials, best first, its chance of being the best of k drawn.

    For the ith trial that is C(count - i, k - 1) / C(count, k). A k above `count` draws them all.
    """
    left = np.arange(count, 0, -1)
    chances_of_being_drawn = np.minimum(1, k / left)  # If no better trial was.
    none_better = np.cumprod([1, *(1 - chances_of_being_drawn[:-1])])
    return none_better * chances_of_being_drawn


def best_of_k(values: Sequence[Sequence[float]], hits: Sequence[int]) -> list[BestOfK]:
    """Returns the expectations at each tuning budget.

    `values` has the best values of each study's trials, best first, and `hits` has the number of
    each study's trials that reached the target.
    """
    results = []
    for k in tuning_budgets(max(map(len, values))):
        chances = [chances_of_being_best(len(study), k) for study in values]
        results.append(
            BestOfK(
                trials=k,
                expected_best=statistics.fmean(map(np.dot, chances, values)),
                p_hit=statistics.fmean(p[:n].sum() for p, n in zip(chances, hits, strict=True)),
            )
        )
    return results
