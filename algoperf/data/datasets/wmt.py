"""Reads WMT's sentence pairs in their prepared form, and loads them one to a row or packed."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from algoperf.data.formats import ragged, tokenizer
from algoperf.data.formats.tables import REPAIR_ADVICE, MemoryPart, Part, Table, open_prepared
from algoperf.data.formats.tokenizer import END, UNKNOWN, Vocabulary
from algoperf.data.options import DataOptions
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.samplers import PADDING
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.source import Arrays, Fields, Load, Splits
from algoperf.errors import UsageError

VOCAB_SIZE = 32_000
TRAIN_PAIRS, VALIDATION_PAIRS, TEST_PAIRS = 5_906_184, 3000, 3003
SPLITS = ("train", "validation", "test")
SIDES = ("inputs", "targets")  # The inputs are German, and the targets English.

_ARRAYS = {"lengths", "unknowns", "ids"}
_FIRST_PIECE = END + 1
_FAKE_PAIRS, _FAKE_LONGEST = 4096, 60


class WmtSource(Table):
    """The sentence pairs of one split, which is a single part that is read whole.

    `ids` has the tokens of each pair's two sides in turn. For each side, `lengths` counts its
    tokens and `unknowns` its unknown ones. Ids beyond the model's `vocab_size` are folded into that
    range, so that a small model can run on any data.
    """

    def __init__(
        self, parts: Sequence[Part], vocabulary: Vocabulary, max_length: int, vocab_size: int
    ) -> None:
        super().__init__(parts)
        self.examples_ahead = 0  # The part is fetched here, so there is nothing to read ahead.
        self.vocabulary, self._max_length = vocabulary, max_length
        self.fields = self._fields("")
        arrays = parts[0].request().result()
        self._ids, self._lengths, self._unknowns = (
            arrays[name] for name in ("ids", "lengths", "unknowns")
        )
        if self._lengths.min() < 1 or self._lengths.sum(dtype=np.int64) != len(self._ids):
            mismatch = (
                f"The prepared WMT data lacks the sizes that its index gives. {REPAIR_ADVICE}"
            )
            raise UsageError(parts[0].problem() or mismatch)
        self._firsts = ragged.starts(self._lengths.ravel()).reshape(-1, 2)
        self._folded = np.arange(1 << 16, dtype=np.int32)
        self._folded[vocab_size:] %= vocab_size - _FIRST_PIECE
        self._folded[vocab_size:] += _FIRST_PIECE

    def longest_sides(self) -> np.ndarray:
        """Returns the length of the longer side of each pair."""
        return np.maximum(*self._lengths[self._rows()].T)

    def fitting(self) -> np.ndarray:
        """Returns the indices of the pairs that fit in a row. The benchmark drops the others."""
        longest = self.longest_sides()
        if longest.min() > self._max_length:
            raise UsageError(
                f"A split has no pair whose sides fit in max_length, {self._max_length} ids. Raise "
                f"that in --workload_config to at least {longest.min()}."
            )
        return np.flatnonzero(longest <= self._max_length)

    def packed_sizes(self) -> np.ndarray:
        """Returns how many ids each side of each pair takes up in a pack.

        The benchmark's packer counts only ids above 0. So a sentence with k unknown tokens loses
        its last k tokens, and we do the same.
        """
        return (self._lengths - self._unknowns)[self._rows()]

    def packed(self) -> Self:
        """Returns a source that loads packs, with each token's position and segment number."""
        source = copy.copy(self)
        source.fields = self._fields("", "_position", "_segmentation")
        return source

    def plan(self, indices: np.ndarray, seeds: np.ndarray | None) -> Load:
        return _WmtLoad(self, indices)

    def collate(self, block: Arrays, first_row: int) -> Arrays:
        """Adds `weights`, which is 1 for each target token that is neither padding nor unknown."""
        return block | {"weights": (block["targets"] > 0).astype(np.int32)}

    def _rows(self) -> np.ndarray:
        """Returns each example's row in the part."""
        return ragged.ranges(*self._spans[:, 1:].T)

    def _fields(self, *suffixes: str) -> Fields:
        """Returns a field of `max_length` ids for each side and each suffix of its name."""
        names = (side + suffix for side in SIDES for suffix in suffixes)
        return dict.fromkeys(names, ((self._max_length,), np.dtype(np.int32)))

    def load_pairs(self, indices: np.ndarray, out: Arrays) -> None:
        """Fills each row of `out` with one pair."""
        pairs = self.locate(indices)[1]
        for column, side in enumerate(SIDES):
            ragged.fill(
                out[side], self._ids, self._firsts[pairs, column], self._lengths[pairs, column]
            )
            out[side][:] = self._folded[out[side]]

    def load_packs(self, packs: np.ndarray, out: Arrays) -> None:
        """Fills each row of `out` with the pairs of one pack, one after another."""
        rows, places = np.nonzero(packs != PADDING)
        pairs = self.locate(packs[rows, places])[1]
        for column, side in enumerate(SIDES):
            counts = self._lengths[pairs, column] - self._unknowns[pairs, column]
            starts = ragged.starts(counts)
            offsets = starts - starts[np.arange(len(pairs)) - places]
            cells = rows.repeat(counts), ragged.ranges(offsets, counts)
            ids = self._folded[self._ids[ragged.ranges(self._firsts[pairs, column], counts)]]
            out[side][cells] = ids
            out[f"{side}_position"][cells] = cells[1] - offsets.repeat(counts)
            out[f"{side}_segmentation"][cells] = (places + 1).repeat(counts) * (ids != UNKNOWN)


@dataclass
class _WmtLoad(Load):
    """Loads one sentence pair into each row, or one pack of pairs if the indices have two axes."""

    source: WmtSource
    indices: np.ndarray

    def __call__(self, out: Arrays, pool: WorkerPool) -> None:
        if self.indices.ndim == 2:
            self.source.load_packs(self.indices, out)
        else:
            self.source.load_pairs(self.indices, out)


def as_arrays(sentences: Sequence[Sequence[int]]) -> Arrays:
    """Returns the arrays of a part. `sentences` has the ids of each pair's two sides in turn."""
    lengths, ids = ragged.joined(sentences, np.uint16)
    unknowns = np.add.reduceat(ids == UNKNOWN, ragged.starts(lengths), dtype=np.int32)
    return {"lengths": lengths.reshape(-1, 2), "unknowns": unknowns.reshape(-1, 2), "ids": ids}


def open_wmt(data: DataOptions, max_length: int, vocab_size: int) -> Splits:
    """Opens the train, validation and test splits, with the tokenizer that made their ids."""
    prepared = open_prepared(data, "wmt", dict.fromkeys(SPLITS, _ARRAYS) | tokenizer.IN_TABLES)
    vocabulary = tokenizer.from_tables(prepared)
    train, validation, test = (
        WmtSource(prepared.splits[split], vocabulary, max_length, vocab_size) for split in SPLITS
    )
    remarks = []
    if len(vocabulary) != VOCAB_SIZE:
        remarks.append(f"the tokenizer has {len(vocabulary):,} pieces, not {VOCAB_SIZE:,}")
    return prepared.as_splits(train, validation, test, *remarks)


def fake_wmt(split: str, count: int, max_length: int, vocab_size: int) -> WmtSource:
    """Returns a source of `count` pairs of random ids, for --fake_data."""
    integers = functools.partial(rng.fake_integers, split)
    distinct = min(count, _FAKE_PAIRS)
    lengths = integers("lengths", 1, min(max_length, _FAKE_LONGEST) + 1, 2 * distinct)
    ids = integers("ids", _FIRST_PIECE, min(vocab_size, 1 << 16), lengths.sum())
    ids[np.cumsum(lengths) - 1] = END
    lengths = lengths.reshape(-1, 2)
    part = MemoryPart(distinct, {"lengths": lengths, "unknowns": 0 * lengths, "ids": ids})
    vocabulary = tokenizer.FakeTokenizer(vocab_size)
    return WmtSource([part], vocabulary, max_length, vocab_size).repeated_to(count)
