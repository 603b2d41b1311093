"""Tests which hyperparameters matter, claiming no more than the points of a search can show.

The test works on ranks, so a diverged trial is just the worst. It asks how often shuffled results
would follow a hyperparameter as closely as the real ones do.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from algoperf.scoring.tuning.ranges import SearchRange, label_of

SIGNIFICANCE = 0.05
_MAX_SHUFFLES = math.factorial(7)  # With up to seven points, every order is tried.
_MAX_SHUFFLED_VALUES = 5_000_000
_POINTS_FOR_A_CURVE = 10  # With fewer points, only a steady rise or fall is looked for.


@dataclass(frozen=True, kw_only=True)
class Effect:
    """How closely the results of a search follow one hyperparameter."""

    name: str
    explained: float  # The share of the variance in the points' ranks that it accounts for.
    correlation: float | None  # Spearman's, above 0 if higher is better. None for a choice.
    p_value: float  # It is multiplied by the number of hyperparameters tested, up to 1.

    @property
    def matters(self) -> bool:
        """Returns whether chance is an unlikely explanation. False does not mean "no effect"."""
        return self.p_value <= SIGNIFICANCE

    @property
    def direction(self) -> int:
        """Returns 1 if higher is better, -1 if lower is, and 0 if there is no steady trend."""
        if self.correlation is None or 2 * self.correlation**2 <= self.explained:
            return 0
        return 1 if self.correlation > 0 else -1

    @property
    def text(self) -> str:
        """Returns the verdict for a table's cell, as in "matters: higher is better"."""
        if not self.matters:
            return "cannot tell"
        return "matters" + {1: ": higher is better", -1: ": lower is better", 0: ""}[self.direction]


def effect_of(
    search_range: SearchRange, values: Sequence[Any], ranks: Sequence[float], tests: int
) -> Effect:
    """Returns the effect of a hyperparameter, from its value and the rank at each distinct point.

    A lower rank is better. `tests` is the number of hyperparameters that vary.
    """
    merits, correlation = -_centred_ranks(ranks), None
    if search_range.scale == "choice":
        labels = np.array(list(map(label_of, values)))
        features = (labels[:, None] == np.unique(labels)[1:]).astype(float)
    else:
        positions = _centred_ranks(values)
        is_curved = len(values) >= _POINTS_FOR_A_CURVE and len(set(values)) > 2
        features = positions[:, None] ** np.arange(1, 3 if is_curved else 2)
        correlation = round(float(positions @ merits), 12)
    basis = np.linalg.qr(features - features.mean(0)).Q
    explained_by_order = ((merits[_orders(len(merits))] @ basis) ** 2).sum(-1)
    explained = float(explained_by_order[0])
    p_value = float((explained_by_order >= explained - 1e-9).mean())
    return Effect(
        name=search_range.name,
        explained=explained,
        correlation=correlation,
        p_value=min(1.0, tests * p_value),
    )


def _centred_ranks(values: Sequence[float]) -> np.ndarray:
    """Returns the values' ranks, with ties averaged, scaled to a mean of 0 and a norm of 1."""
    _, places, counts = np.unique(np.array(values, float), return_inverse=True, return_counts=True)
    ranks = (counts.cumsum() - counts / 2)[places] - len(values) / 2
    return ranks / (np.linalg.norm(ranks) or 1)


@functools.lru_cache(maxsize=8)
def _orders(count: int) -> np.ndarray:
    """Returns orders of `count` points as rows, the real one first: all, or else a fixed sample."""
    if math.factorial(count) <= _MAX_SHUFFLES:
        return np.array(list(itertools.permutations(range(count))))
    orders = np.tile(np.arange(count), (min(_MAX_SHUFFLES, _MAX_SHUFFLED_VALUES // count), 1))
    orders[1:] = np.random.default_rng(0).permuted(orders[1:], axis=1)
    return orders
