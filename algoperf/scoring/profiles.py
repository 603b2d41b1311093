"""Turns times to target into ratios, performance profiles and scores.

An array's name ends in its axes: S is the entries, W the scored workloads, B the base workloads
and T the values of tau. A miss is an infinite time. Any axes in front of S, such as a bootstrap's
replicates, are carried through.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

MAX_RATIO = 4.0
TAUS = np.linspace(1, MAX_RATIO, 100)


@dataclass(frozen=True, kw_only=True)
class Scorer:
    """Computes scores from an array of times, whose last axis follows `workloads`."""

    workloads: Sequence[str]
    held_out: Mapping[str, str]  # Maps each held-out variant to its base workload.
    exact: bool = False  # Whether to integrate exactly, and not by the trapezoid rule.

    @property
    def base(self) -> list[str]:
        return [name for name in self.workloads if name not in self.held_out]

    def counted_times(self, times_SW: np.ndarray) -> np.ndarray:
        """Returns the times with a miss in place of each one that the rules eliminate.

        That is a time over four times the best, or one whose base workload or held-out variant is
        a miss.
        """
        t_SW, at = times_SW.copy(), self.workloads.index
        pairs = [(at(variant), at(base)) for variant, base in self.held_out.items()]
        for v, b in pairs:  # An entry that failed the base must not set the pace on its variant.
            t_SW[..., v] = np.where(np.isinf(t_SW[..., b]), np.inf, t_SW[..., v])
        t_SW[t_SW > MAX_RATIO * t_SW.min(-2, keepdims=True)] = np.inf
        for v, b in pairs:
            t_SW[..., b] = np.where(np.isinf(t_SW[..., v]), np.inf, t_SW[..., b])
        return t_SW

    def ratios(self, times_SW: np.ndarray) -> np.ndarray:
        """Returns each counted time on a base workload divided by the best, in the shape [S, B]."""
        t_SB = self.counted_times(times_SW)[..., list(map(self.workloads.index, self.base))]
        best_B = t_SB.min(-2, keepdims=True)
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.where(np.isinf(t_SB), np.inf, np.where(t_SB == best_B, 1, t_SB / best_B))

    def scores(self, times_SW: np.ndarray) -> np.ndarray:
        return self.area(self.ratios(times_SW))

    def area(self, ratios_SB: np.ndarray) -> np.ndarray:
        """Returns the scores: the average of each entry's profile over tau from 1 to 4."""
        if self.exact:
            credit_SB = np.maximum(0, (MAX_RATIO - ratios_SB) / (MAX_RATIO - 1))
            return np.sort(credit_SB).mean(-1)
        # The trapezoid rule, counted in half intervals so that equal scores are exactly equal.
        whole = 2 * (len(TAUS) - 1)
        halves_SB = np.clip(whole + 1 - 2 * np.searchsorted(TAUS, ratios_SB), 0, whole)
        return halves_SB.sum(-1) / (whole * ratios_SB.shape[-1])


def profile(ratios_SB: np.ndarray) -> np.ndarray:
    """Returns the share of workloads whose ratio is at most tau, with the shape [S, T]."""
    return (ratios_SB[..., None] <= TAUS).mean(-2)


def ranks(scores_S: np.ndarray) -> np.ndarray:
    """Returns each score's rank, which is one more than the number of higher scores."""
    higher = (scores_S[..., [s]] > scores_S for s in range(scores_S.shape[-1]))
    return sum(higher, start=np.ones(scores_S.shape, int))
