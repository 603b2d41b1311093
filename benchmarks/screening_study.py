"""Measures how well each cheap part of the benchmark predicts the ranking of the whole.

A *candidate* is a set of base workloads, with a number of studies and of trials in each. Its
*agreement* on two entries is 1 if it orders them as the full ranking does, -1 if it swaps them,
and 0 if it ties them, averaged over every way to draw its studies and trials from the logs.
Kendall's tau is the mean agreement over pairs.

An array's name ends in its axes: E is the entries, W the base workloads, S the studies, T the
trials, D the draws, C the candidates and R the resamplings of the entries.
"""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from algoperf.scoring import Board, profiles, times

STUDY_COUNTS, TRIAL_COUNTS = (1, 2, 3), (1, 2, 3, 4, 5)
_RESAMPLINGS = 2000


class Candidate(NamedTuple):
    """A part of the benchmark that could serve as a screening suite."""

    workloads: tuple[str, ...]
    studies: int
    trials: int


class Tau(NamedTuple):
    """Kendall's tau, with its 95% interval under resampling of the entries."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True)
class ScreeningStudy:
    """Compares every candidate with the ranking of `board`, whose studies are study_0 and on."""

    board: Board

    @cached_property
    def candidates(self) -> list[Candidate]:
        counts = itertools.product(STUDY_COUNTS, TRIAL_COUNTS)
        return [Candidate(names, *pair) for pair in counts for names in self._workload_sets]

    def cost_shares(self, seconds: dict[str, float]) -> np.ndarray:
        """Returns each candidate's share of the cost, given the seconds spent on each workload."""
        rules = self.board.benchmark.rules
        whole_sec = sum(seconds.values()) * rules.studies * rules.trials_per_study
        return np.array(
            [
                studies * trials * sum(seconds[name] for name in workloads) / whole_sec
                for workloads, studies, trials in self.candidates
            ]
        )

    @cached_property
    def taus(self) -> np.ndarray:
        """Each candidate's tau on all entries. The highest ones are partly luck."""
        return _tau(self._agreements_of_all, np.ones((1, len(self.board.entries))))[0]

    def best(self, is_allowed_C: np.ndarray) -> Candidate:
        """Returns the allowed candidate with the highest tau on all entries."""
        return self.candidates[np.where(is_allowed_C, self.taus, -math.inf).argmax()]

    def tau_of(self, candidate: Candidate) -> Tau:
        """Returns the tau of a fixed candidate."""
        agreements_CEE = self._agreements_of_all[[self.candidates.index(candidate)]]
        return _with_interval(_tau(agreements_CEE, self._weights)[:, 0])

    def score_error(self, candidate: Candidate) -> float:
        """Returns the mean distance of an entry's score under a candidate from its full score."""
        everyone = list(range(len(self.board.entries)))
        scores_DCE = self._scores(everyone, candidate.studies, candidate.trials)
        scores_DE = scores_DCE[:, self._workload_sets.index(candidate.workloads)]
        return float(np.abs(scores_DE - list(self.board.scores.values())).mean())

    def held_out(self, is_allowed_C: np.ndarray) -> tuple[Tau, list[Candidate]]:
        """Returns the tau on entries that had no part in the choice, and each entry's choice.

        For each entry, the allowed candidate with the best tau on the others is chosen. It is then
        judged only on the pairs with that entry. Each resampling repeats the choice.
        """
        allowed, weights_RE = np.flatnonzero(is_allowed_C), self._weights
        sums_R, choices = np.zeros(len(weights_RE)), []
        for entry, agreements_CEE in enumerate(self._agreements_without_each):
            taus_RC = _tau(agreements_CEE[allowed], np.delete(weights_RE, entry, axis=1))
            best_R = allowed[taus_RC.argmax(-1)]
            own_pairs_RE = self._agreements_of_all[best_R, entry]
            sums_R += weights_RE[:, entry] * (own_pairs_RE * weights_RE).sum(-1)
            choices.append(self.candidates[best_R[0]])
        return _with_interval(sums_R / _pair_counts(weights_RE)), choices

    @cached_property
    def _workload_sets(self) -> list[tuple[str, ...]]:
        base = self.board.benchmark.base
        return [names for n in range(len(base)) for names in itertools.combinations(base, n + 1)]

    @cached_property
    def _weights(self) -> np.ndarray:
        """How often each resampling draws each entry, as [R, E]. Row 0 draws each once."""
        count = len(self.board.entries)
        draws = np.random.default_rng(0).multinomial(count, [1 / count] * count, _RESAMPLINGS)
        return np.vstack([np.ones(count), draws])

    @cached_property
    def _agreements_of_all(self) -> np.ndarray:
        return self._agreements(list(range(len(self.board.entries))))

    @cached_property
    def _agreements_without_each(self) -> list[np.ndarray]:
        everyone = range(len(self.board.entries))
        return [self._agreements([e for e in everyone if e != absent]) for absent in everyone]

    def _agreements(self, entries: list[int]) -> np.ndarray:
        """Returns each candidate's agreement on each pair, on a leaderboard of only `entries`."""
        board = self.board
        rows = [board.times[board.entries[entry]] for entry in entries]
        full_times = [[row.get(name, math.inf) for name in board.scorer.workloads] for row in rows]
        full_order_EE = _order(board.scorer.scores(np.array(full_times)))
        counts = itertools.product(STUDY_COUNTS, TRIAL_COUNTS)
        orders = [_order(self._scores(entries, *pair)).mean(0) for pair in counts]
        return np.concatenate(orders) * full_order_EE

    def _scores(self, entries: list[int], studies: int, trials: int) -> np.ndarray:
        """Returns the entries' scores on each set of workloads, in the shape [D, C, E]."""
        base, study_times_DEWS = self.board.benchmark.base, self._study_times[trials][:, entries]
        draws = itertools.combinations(range(self.board.benchmark.rules.studies), studies)
        times_DEW = np.concatenate([np.median(study_times_DEWS[..., d], -1) for d in draws])
        scorer = profiles.Scorer(workloads=base, held_out={})
        scores_DWE = scorer.area(scorer.ratios(times_DEW)[..., None]).swapaxes(1, 2)
        members_CW = np.array([[name in names for name in base] for names in self._workload_sets])
        # Rounding keeps a tie from being broken by the order of a sum.
        return (members_CW @ scores_DWE / members_CW.sum(-1, keepdims=True)).round(9)

    @cached_property
    def _study_times(self) -> dict[int, np.ndarray]:
        """For each number of trials, the studies' times in the shape [D, E, W, S]."""
        board, rules = self.board, self.board.benchmark.rules
        groups = times.group_by_study(board.scored_trials)
        keys = itertools.product(board.entries, board.benchmark.base, range(rules.studies))
        rankings = [
            times.ranked_hits(groups[e, w].get(f"study_{s}", []), board.benchmark, board.options)
            for e, w, s in keys
        ]

        def study_times(numbers: tuple[int, ...]) -> np.ndarray:
            best_times = [
                next((t for t, trial in hits if trial and trial.place.number in numbers), math.inf)
                for hits in rankings
            ]
            return np.reshape(best_times, (len(board.entries), -1, rules.studies))

        numbers = range(1, rules.trials_per_study + 1)
        return {
            count: np.array([study_times(draw) for draw in itertools.combinations(numbers, count)])
            for count in TRIAL_COUNTS
        }


def _order(scores_E: np.ndarray) -> np.ndarray:
    """Returns 1, 0 or -1 for each pair of entries, as the first is ahead, level or behind."""
    return np.sign(scores_E[..., :, None] - scores_E[..., None, :])


def _pair_counts(weights_RE: np.ndarray) -> np.ndarray:
    """Returns the number of ordered pairs of different entries in each resampling."""
    return np.maximum(1, weights_RE.sum(-1) ** 2 - (weights_RE**2).sum(-1))


def _tau(agreements_CEE: np.ndarray, weights_RE: np.ndarray) -> np.ndarray:
    """Returns each candidate's mean agreement in each resampling, in the shape [R, C]."""
    pairs_REE = weights_RE[:, :, None] * weights_RE[:, None, :]
    sums_RC = np.tensordot(pairs_REE, agreements_CEE, axes=([1, 2], [1, 2]))
    return sums_RC / _pair_counts(weights_RE)[:, None]


def _with_interval(taus_R: np.ndarray) -> Tau:
    return Tau(float(taus_R[0]), *np.percentile(taus_R[1:], [2.5, 97.5]).tolist())
