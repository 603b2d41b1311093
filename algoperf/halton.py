"""Draws the benchmark's quasi-random search points from a scrambled, shifted Halton sequence.

No seed is involved: the sequence depends only on the number of hyperparameters. A longer search
begins with the points of a shorter one.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from algoperf import spec
from algoperf.errors import UsageError, did_you_mean
from algoperf.hyperparameters import make_hyperparameters
from algoperf.user_files import as_number

__all__ = ["generate_search"]

_FIRST_INDEX = 101
_PRIMES = [n for n in range(2, 997) if all(n % d for d in range(2, math.isqrt(n) + 1))]
_RANGE_KEYS = ("min", "max", "scaling")
_LINEAR_SCALINGS = ("linear", "lin", "uniform")
_FORMS = 'Use {"min": 0.1, "max": 1, "scaling": "log"} or {"feasible_points": [0.1, 1]}.'


def generate_search(
    search_space: Mapping[str, Any] | list[Mapping[str, Any]], num_trials: int
) -> list[spec.Hyperparameters]:
    """Returns the first points of a search space, each as a named tuple of hyperparameters.

    Args:
        search_space: Either a list of points, or a mapping from each hyperparameter's name to its
            range. A range has "min", "max" and "scaling" ("log", or "linear", which is also spelt
            "uniform"), or else a list of "feasible_points".
        num_trials: The number of points. A list of points gives no more than it has.

    Raises:
        UsageError: If a range is malformed.

    >>> space = {"learning_rate": {"min": 1e-4, "max": 1e-2, "scaling": "log"}}
    >>> points = generate_search(space, 5)
    >>> all(1e-4 <= point.learning_rate <= 1e-2 for point in points)
    True
    >>> points[:2] == generate_search(space, 2)
    True
    """
    if isinstance(search_space, list):
        return [make_hyperparameters(point) for point in search_space[:num_trials]]
    return [
        make_hyperparameters(
            {
                name: _value(name, search_space[name], u)
                for name, u in zip(search_space, row, strict=True)
            }
        )
        for row in unit_points(len(search_space), num_trials)
    ]


def unit_points(dimensions: int, count: int) -> list[tuple[float, ...]]:
    """Returns the first `count` points of the sequence in the unit cube."""
    if not 0 < dimensions <= len(_PRIMES):
        raise UsageError(
            f"the search space has {dimensions} names of hyperparameters, but must have 1 to "
            f"{len(_PRIMES)}."
        )
    return list(zip(*(_coordinates(base, count) for base in _PRIMES[-dimensions:]), strict=True))


def _coordinates(base: int, count: int) -> list[float]:
    """Returns one coordinate of the first points. The prime `base` also seeds its scrambling."""
    generator = np.random.RandomState(base)
    nonzero_digits = np.arange(1, base)
    generator.shuffle(nonzero_digits)
    scrambled, shift = [0, *nonzero_digits.tolist()], generator.random_sample()

    def radical_inverse(index: int) -> float:
        """Returns the index's scrambled digits, mirrored about the radix point."""
        fraction, denominator = 0.0, base
        while index:
            index, digit = divmod(index, base)
            fraction += scrambled[digit] / denominator
            denominator *= base
        return fraction

    return [(shift + radical_inverse(_FIRST_INDEX + i)) % 1 for i in range(count)]


def _value(name: str, domain: Any, u: float) -> Any:
    """Maps `u` in [0, 1) to a value of one hyperparameter, after checking its range."""
    if not isinstance(domain, Mapping):
        raise UsageError(f"{name} is {domain!r}, which is not a range. {_FORMS}")
    allowed = ("feasible_points",) if "feasible_points" in domain else _RANGE_KEYS
    if unknown := [key for key in domain if key not in allowed]:
        hint = did_you_mean(unknown[0], {"feasible_points", *_RANGE_KEYS} - {unknown[0]})
        raise UsageError(f"{name} cannot have the key {unknown[0]!r}.{hint} {_FORMS}")
    if missing := [key for key in allowed if key not in domain]:
        raise UsageError(f"{name} lacks the key {missing[0]!r}. {_FORMS}")
    if "feasible_points" not in domain:
        return _in_range(name, domain, u)
    points = domain["feasible_points"]
    if not isinstance(points, list | tuple) or not points:
        raise UsageError(f"the feasible_points of {name} must be a list of at least one value.")
    return points[int(u * len(points))]


def _in_range(name: str, domain: Mapping[str, Any], u: float) -> float:
    """Maps `u` in [0, 1) to a number between min and max, on a linear or a log scale."""
    low, high, scaling = as_number(domain["min"]), as_number(domain["max"]), domain["scaling"]
    if low is None or high is None:
        ends = f"{domain['min']!r} and {domain['max']!r}"
        raise UsageError(f"the min and max of {name} must be finite numbers, not {ends}.")
    if low > high:
        raise UsageError(f"the min of {name}, {low}, is above its max, {high}. Swap them.")
    if str(scaling).lower() in _LINEAR_SCALINGS:
        value = low + u * (high - low)
    elif scaling != "log":
        # The reference takes all but "log" as linear, which "Log" or "log_uniform" cannot mean.
        hint = did_you_mean(str(scaling).lower(), ["linear", "log"])
        raise UsageError(
            f"the scaling of {name} must be linear or log, not {scaling!r}.{hint} MLCommons' "
            "implementation reads any scaling but log as linear."
        )
    elif low <= 0:
        raise UsageError(f"{name} has log scaling, so its min must be above 0, not {low}.")
    else:
        value = low * math.exp(u * math.log(high / low))
    if not math.isfinite(value):
        raise UsageError(f"the range of {name}, {low} to {high}, is too wide for a float.")
    return value
