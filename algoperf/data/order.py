"""The plan of a stream: which examples go in which global batch, and with which random draws."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from algoperf.data import draws
from algoperf.data.source import Arrays

PADDING = -1
MIXUP_SCALE = 65536
LANES = 32


@dataclass(frozen=True)
class Rows:
    """Consecutive global batches. Every array is [batches, batch size]."""

    indices: np.ndarray  # Padding comes last. Where a row is a pack, they have a third axis.
    seeds: np.ndarray | None
    extras: Arrays  # Entries of the batch that do not come from the examples.


class Order(Protocol):
    batch_size: int  # In rows.

    def rows(self, first_batch: int, batches: int) -> Rows: ...


def shuffled(seed: int, examples: int, shard_ends: np.ndarray | None) -> np.ndarray:
    """A permutation. With shards, it is of the shards and then of the examples within each."""
    if shard_ends is None:
        return draws.permutation(seed, examples)
    keys, starts = draws.hashes(seed, np.arange(examples)), [0, *shard_ends]
    shards = draws.permutation(draws.derive_seed(seed, "shards"), len(shard_ends))
    return np.concatenate([starts[s] + np.argsort(keys[starts[s] : starts[s + 1]]) for s in shards])


def epoch_length(examples: int, batch_size: int) -> int:
    """Less the remainder. A data set smaller than a batch drops nothing: a batch spans epochs."""
    return examples // batch_size * batch_size or examples


class TrainOrder:
    """A new permutation for each epoch, with the remainder dropped.

    An epoch of shards is cut into lanes, and each lane fills its own contiguous part of every
    batch. So a batch mixes many shards, but each is needed only briefly, and by one process.
    """

    def __init__(
        self,
        examples: int,
        batch_size: int,
        seed: int,
        mixup_alpha: float = 0,
        shard_ends: np.ndarray | None = None,
    ) -> None:
        self._shard_ends = shard_ends if examples >= batch_size else None
        self.batch_size = batch_size
        self._examples = examples
        self._seed = seed
        self._mixup_alpha = mixup_alpha
        self._epoch_length = epoch_length(examples, batch_size)
        self._latest: tuple[int, np.ndarray] | None = None

    def rows(self, first_batch: int, batches: int) -> Rows:
        numbers = np.arange(first_batch, first_batch + batches)
        positions = numbers[:, None] * self.batch_size + np.arange(self.batch_size)
        epochs, offsets = np.divmod(positions, self._epoch_length)
        indices = np.empty_like(positions)
        for epoch in range(epochs[0, 0], epochs[-1, -1] + 1):
            within = epochs == epoch
            indices[within] = self._permutation(epoch)[offsets[within]]
        seeds = draws.hashes(draws.derive_seed(self._seed, "augment"), positions)
        return Rows(indices, seeds, self._mixup(numbers) if self._mixup_alpha else {})

    def _permutation(self, epoch: int) -> np.ndarray:
        if self._latest is None or self._latest[0] != epoch:
            seed = draws.derive_seed(self._seed, "epoch", epoch)
            order = shuffled(seed, self._examples, self._shard_ends)
            if self._shard_ends is not None:
                lanes = math.gcd(self.batch_size, LANES)
                by_lane = order[: self._epoch_length].reshape(lanes, -1, self.batch_size // lanes)
                order = by_lane.transpose(1, 0, 2).ravel()
            self._latest = epoch, order
        return self._latest[1]

    def _mixup(self, numbers: np.ndarray) -> Arrays:
        """One weight for each global batch, in whole 65536ths, repeated on each of its rows."""
        seeds = draws.hashes(draws.derive_seed(self._seed, "mixup"), numbers)
        weights = np.round(MIXUP_SCALE * draws.symmetric_beta(seeds, self._mixup_alpha))
        return {"mixup": np.repeat(weights[:, None], self.batch_size, axis=1).astype(np.float32)}


class EvalOrder:
    """Each example once per pass, in order. The last batch is padded, with weight 0."""

    def __init__(self, examples: int, batch_size: int) -> None:
        self.batch_size = batch_size
        self.batches_per_pass = -(-examples // batch_size)
        self._examples = examples

    def rows(self, first_batch: int, batches: int) -> Rows:
        numbers = np.arange(first_batch, first_batch + batches) % self.batches_per_pass
        indices = numbers[:, None] * self.batch_size + np.arange(self.batch_size)
        real = indices < self._examples
        return Rows(np.where(real, indices, PADDING), None, {"weights": real.astype(np.float32)})
