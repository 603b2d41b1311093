"""Samplers decide which examples go in each global batch, and with which random seeds."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from algoperf.data.pipeline import rng
from algoperf.data.source import Arrays

PADDING = -1  # The index that stands for no example.
MIXUP_SCALE = 65536  # A mixup weight is a whole number out of this many.
LANES = 32  # Training reads up to this many shards side by side.


@dataclass(frozen=True)
class Rows:
    """A sampler's choices for consecutive global batches. Each array is [batches, batch size]."""

    indices: np.ndarray  # Padding comes last. If each row is a pack, there is a third axis.
    seeds: np.ndarray | None  # The seed of each example's augmentation, or None if it has none.
    extras: Arrays  # Entries of the batch that do not come from the examples.


class Sampler(Protocol):
    """Chooses the examples of any batch from that batch's number alone."""

    batch_size: int  # The number of rows in a global batch. A row is one example, or one pack.

    def rows(self, first_batch: int, batches: int) -> Rows:
        """Returns the choices for `batches` batches, starting with number `first_batch`."""


def shuffled(seed: int, examples: int, shard_ends: np.ndarray | None) -> np.ndarray:
    """Returns the examples' indices in a random order.

    With `shard_ends`, it shuffles the shards and then the examples within each, so that the
    examples of a shard stay together.
    """
    if shard_ends is None:
        return rng.permutation(seed, examples)
    keys, starts = rng.hashes(seed, np.arange(examples)), [0, *shard_ends]
    shards = rng.permutation(rng.derive_seed(seed, "shards"), len(shard_ends))
    return np.concatenate([starts[s] + np.argsort(keys[starts[s] : starts[s + 1]]) for s in shards])


def epoch_length(examples: int, batch_size: int) -> int:
    """Returns how many examples an epoch has once its last, partial batch is dropped.

    A data set that is smaller than one batch drops nothing, and a batch then spans several epochs.
    """
    return examples // batch_size * batch_size or examples


class Epoch(Protocol):
    """The examples' indices in one pass over the data. They may be computed slice by slice."""

    def __getitem__(self, positions: slice, /) -> np.ndarray: ...


class Epochs:
    """An endless sequence of indices, made of one epoch after another.

    `make_epoch` is called with each epoch's own seed, and its result is cut to `length`.
    """

    def __init__(self, make_epoch: Callable[[int], Epoch], length: int, seed: int) -> None:
        self._make_epoch, self._length, self._seed = make_epoch, length, seed
        self._latest: dict[int, Epoch] = {}

    def __getitem__(self, positions: slice) -> np.ndarray:
        numbers = range(positions.start // self._length, (positions.stop - 1) // self._length + 1)
        self._latest = {n: self._epoch(n) for n in numbers}
        pieces = []
        for number, epoch in self._latest.items():
            start, stop = (
                edge - number * self._length for edge in (positions.start, positions.stop)
            )
            pieces.append(epoch[max(start, 0) : min(stop, self._length)])
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _epoch(self, number: int) -> Epoch:
        if number in self._latest:
            return self._latest[number]
        return self._make_epoch(rng.derive_seed(self._seed, "epoch", number))


class TrainSampler:
    """Shuffles the examples anew for each epoch, and drops the last, partial batch.

    With `shard_ends`, the shuffled epoch is cut into up to `LANES` consecutive stretches, called
    lanes. Each lane fills its own contiguous part of every batch. So a batch mixes many shards, but
    each shard is needed only briefly, and by one process.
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
        self._epochs = Epochs(self._permutation, self._epoch_length, seed)

    def rows(self, first_batch: int, batches: int) -> Rows:
        numbers = np.arange(first_batch, first_batch + batches)
        positions = numbers[:, None] * self.batch_size + np.arange(self.batch_size)
        span = slice(first_batch * self.batch_size, (first_batch + batches) * self.batch_size)
        indices = self._epochs[span].reshape(positions.shape)
        seeds = rng.hashes(rng.derive_seed(self._seed, "augment"), positions)
        return Rows(indices, seeds, self._mixup(numbers) if self._mixup_alpha else {})

    def _permutation(self, seed: int) -> Epoch:
        """Returns one epoch's indices, in the order in which the batches take them."""
        order = shuffled(seed, self._examples, self._shard_ends)
        if self._shard_ends is None:
            return order
        lanes = math.gcd(self.batch_size, LANES)
        by_lane = order[: self._epoch_length].reshape(lanes, -1, self.batch_size // lanes)
        return by_lane.transpose(1, 0, 2).ravel()

    def _mixup(self, numbers: np.ndarray) -> Arrays:
        """Returns each batch's mixup weight, out of `MIXUP_SCALE`, repeated on all of its rows."""
        seeds = rng.hashes(rng.derive_seed(self._seed, "mixup"), numbers)
        weights = np.round(MIXUP_SCALE * rng.symmetric_beta(seeds, self._mixup_alpha))
        return {"mixup": np.repeat(weights[:, None], self.batch_size, axis=1).astype(np.float32)}


class AnySizeTrainSampler(TrainSampler):
    """Shuffles like `TrainSampler`, even if a list of all the indices would not fit in memory."""

    def _permutation(self, seed: int) -> Epoch:
        return rng.order(seed, self._examples)


class EvalSampler:
    """Takes each example once per pass, in order. The last batch is padded with weight 0."""

    def __init__(self, examples: int, batch_size: int) -> None:
        self.batch_size = batch_size
        self.batches_per_pass = -(-examples // batch_size)
        self._examples = examples

    def rows(self, first_batch: int, batches: int) -> Rows:
        numbers = np.arange(first_batch, first_batch + batches) % self.batches_per_pass
        indices = numbers[:, None] * self.batch_size + np.arange(self.batch_size)
        is_real = indices < self._examples
        return Rows(
            np.where(is_real, indices, PADDING), None, {"weights": is_real.astype(np.float32)}
        )
