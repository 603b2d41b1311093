"""Makes random numbers as a pure function of a seed and a counter, with SplitMix64.

There is no generator state, so any number can be drawn in any process and in any order. The values
come from integer arithmetic, so unlike those of NumPy's generators they cannot change with a
library's version.
"""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_MAX_STORED_ORDER = 1 << 21
_FEISTEL_ROUNDS = 4


def derive_seed(*parts: int | str) -> int:
    """Returns a 64-bit seed for one purpose, by hashing any integers and names."""
    digest = hashlib.sha256("/".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8], "little")


def hashes(seeds: ArrayLike, counters: ArrayLike) -> np.ndarray:
    """Returns, as uint64, output number `counter` of the sequence that `seed` starts.

    The seeds and the counters broadcast against each other.
    """
    steps = np.array(counters, np.uint64, ndmin=1) + np.uint64(1)
    z = np.array(seeds, np.uint64, ndmin=1) + steps * _GOLDEN_GAMMA
    z = (z ^ z >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> np.uint64(31)


def uniforms(seeds: np.ndarray, count: int) -> np.ndarray:
    """Returns `count` numbers in [0, 1) for each seed, on a new last axis."""
    return (hashes(seeds[..., None], np.arange(count)) >> np.uint64(11)) * 2.0**-53


def fake_integers(split: str, name: str, low: int, high: int, *shape: int) -> np.ndarray:
    """Returns fixed random integers in [low, high), for the array `name` of --fake_data."""
    noise = hashes(derive_seed("fake", split, name), np.arange(np.prod(shape)))
    return low + (noise % np.uint64(high - low)).astype(np.int32).reshape(shape)


def permutation(seed: int, count: int) -> np.ndarray:
    """Returns the numbers from 0 to `count` - 1 in a random order."""
    # The hash is a bijection, so there are no ties and every sorting method gives one order.
    return np.argsort(hashes(seed, np.arange(count)))


@dataclass(frozen=True)
class ComputedOrder:
    """A random order of the numbers below `count`, of which any slice is computed without the rest.

    A Feistel network permutes all numbers of some even count of bits. It is applied again to any
    result that is too large, which keeps the mapping one to one.
    """

    seed: int
    count: int

    def __getitem__(self, positions: slice) -> np.ndarray:
        numbers = self._permuted(np.arange(*positions.indices(self.count), dtype=np.uint64))
        while (is_too_large := numbers >= self.count).any():
            numbers[is_too_large] = self._permuted(numbers[is_too_large])
        return numbers.astype(np.int64)

    def _permuted(self, numbers: np.ndarray) -> np.ndarray:
        half_bits = ((self.count - 1).bit_length() + 1) // 2
        mask = (1 << half_bits) - 1
        left, right = numbers >> half_bits, numbers & mask
        for key in hashes(self.seed, np.arange(_FEISTEL_ROUNDS)):
            left, right = right, left ^ hashes(key, right) & mask
        return left << half_bits | right


def order(seed: int, count: int) -> np.ndarray | ComputedOrder:
    """Returns a random order of the numbers below `count`, in little memory at any size."""
    return permutation(seed, count) if count <= _MAX_STORED_ORDER else ComputedOrder(seed, count)


def symmetric_beta(seeds: np.ndarray, alpha: float) -> np.ndarray:
    """Returns a draw from Beta(alpha, alpha) for each seed, by Jöhnk's rejection method.

    `alpha` must be at most 1.
    """
    tries = 48  # At least half of all tries are accepted.
    x, y = np.split((1 - uniforms(seeds, 2 * tries)) ** (1 / alpha), 2, axis=-1)
    first = np.argmax(x + y <= 1, axis=-1)[..., None]
    x, y = np.take_along_axis(x, first, -1), np.take_along_axis(y, first, -1)
    return (x / (x + y))[..., 0]
