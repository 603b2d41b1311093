"""Shuffles FineWeb-Edu's tokenised documents, splits them, and cuts each split into blocks."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from algoperf.data.datasets import finewebedu
from algoperf.data.formats import ragged
from algoperf.data.formats.tables import FilePart
from algoperf.data.pipeline import rng
from algoperf.data.prepare.common import Advance
from algoperf.data.prepare.tables import NewPart, Unit
from algoperf.errors import UsageError

BLOCK = finewebedu.SEQ_LEN + 1
BLOCKS_PER_PART = 16_384

_TRAIN_SHARE = 0.9


def into_blocks(documents: Sequence[FilePart]) -> list[Unit]:
    """Returns the one unit of the second stage, which turns the tokenised documents into blocks."""

    def convert(advance: Advance) -> Iterator[NewPart]:
        return _parts([part.request().result() for part in documents], advance)

    files = [Path(str(part.path)) for part in documents]
    return [Unit(name="blocks", files=files, growth=1, convert=convert)]


def split_ranges(ends: np.ndarray) -> dict[str, range]:
    """Returns the token positions at which each split's blocks start, in all documents joined.

    `ends` has the position at which each document ends. No document is in both splits. Our shuffle
    is not the benchmark's, and would give a slightly different number of training blocks. So for
    the whole data set, the cut is moved to where it gives the published number.
    """
    cut = int(ends[max(int(_TRAIN_SHARE * len(ends)), 1) - 1])
    if abs(cut / (published_cut := finewebedu.TRAIN_BLOCKS * BLOCK) - 1) < 0.01:
        cut = published_cut
    validation_start = int(ends[np.searchsorted(ends, cut)])
    ranges = {
        "train": range(0, cut - BLOCK + 1, BLOCK),
        "validation": range(validation_start, int(ends[-1]) - BLOCK + 1, BLOCK),
    }
    if not all(ranges.values()):
        raise UsageError(
            f"The raw files have {len(ends):,} documents of {ends[-1]:,} tokens. A tenth of the "
            f"documents is held out, and each split needs {BLOCK:,} tokens. Give more text, with "
            "a document on each line or row."
        )
    return ranges


def _parts(documents: Sequence[dict[str, np.ndarray]], advance: Advance) -> Iterator[NewPart]:
    """Shuffles the documents, and yields the blocks of each split as parts."""
    lengths = np.concatenate([part["lengths"] for part in documents])
    order = rng.permutation(rng.derive_seed("finewebedu"), len(lengths))
    part_numbers = np.arange(len(documents)).repeat([len(part["lengths"]) for part in documents])
    offsets = np.concatenate([ragged.starts(part["lengths"]) for part in documents])
    spans = np.stack([part_numbers, offsets, offsets + lengths], axis=1)[order]
    ends = np.cumsum(lengths[order], dtype=np.int64)

    def tokens(start: int, count: int) -> np.ndarray:
        """Returns `count` tokens from the position `start` of the shuffled, joined documents."""
        first, last = np.searchsorted(ends, [start, start + count - 1], side="right")
        document_ids = [
            documents[index]["ids"][begin:end]
            for index, begin, end in spans[first : last + 1].tolist()
        ]
        return np.concatenate(document_ids)[start - (ends[first] - len(document_ids[0])) :][:count]

    for split, starts in split_ranges(ends).items():
        for number, first_block in enumerate(range(0, len(starts), BLOCKS_PER_PART)):
            ids = tokens(
                starts[first_block],
                BLOCK * len(starts[first_block : first_block + BLOCKS_PER_PART]),
            )
            yield NewPart(split, f"{number:04}", [("blocks", ids.reshape(-1, BLOCK))])
            advance(ids.nbytes)
