"""Shuffles FineWeb-Edu's tokenised documents, splits them, and cuts each split into blocks."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from algoperf.data.datasets import finewebedu
from algoperf.data.formats import ragged
from algoperf.data.formats.tables import FilePart
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.prepare.common import Advance
from algoperf.data.prepare.tables import NewPart, Unit
from algoperf.errors import UsageError

BLOCK = finewebedu.SEQ_LEN + 1
BLOCKS_PER_PART = 16_384

_TRAIN_SHARE = 0.9


def into_blocks(documents: Sequence[FilePart]) -> list[Unit]:
    def convert(advance: Advance) -> Iterator[NewPart]:
        return _parts([part.request()(WorkerPool(0)) for part in documents], advance)

    files = [Path(str(part.path)) for part in documents]
    return [Unit(name="blocks", files=files, growth=1, convert=convert)]


def split_ranges(ends: np.ndarray) -> dict[str, range]:
    """Where each split's blocks start in the stream of all documents, which end at `ends`.

    No document is in both. Another shuffle than the benchmark's gives a slightly different number
    of blocks, so for the whole data set the cut is moved to where it gives the published one.
    """
    cut = int(ends[max(int(_TRAIN_SHARE * len(ends)), 1) - 1])
    if abs(cut / (published := finewebedu.TRAIN_BLOCKS * BLOCK) - 1) < 0.01:
        cut = published
    held_out = int(ends[np.searchsorted(ends, cut)])
    found = {
        "train": range(0, cut - BLOCK + 1, BLOCK),
        "validation": range(held_out, int(ends[-1]) - BLOCK + 1, BLOCK),
    }
    if not all(found.values()):
        raise UsageError(
            f"The raw files have {len(ends):,} documents of {ends[-1]:,} tokens. A tenth of the "
            f"documents is held out, and each split needs {BLOCK:,} tokens. Give more text, with "
            "a document on each line or row."
        )
    return found


def _parts(documents: Sequence[dict[str, np.ndarray]], advance: Advance) -> Iterator[NewPart]:
    lengths = np.concatenate([part["lengths"] for part in documents])
    order = rng.permutation(rng.derive_seed("finewebedu"), len(lengths))
    owners = np.arange(len(documents)).repeat([len(part["lengths"]) for part in documents])
    firsts = np.concatenate([ragged.starts(part["lengths"]) for part in documents])
    places = np.stack([owners, firsts, firsts + lengths], axis=1)[order]
    ends = np.cumsum(lengths[order], dtype=np.int64)

    def tokens(start: int, count: int) -> np.ndarray:
        first, last = np.searchsorted(ends, [start, start + count - 1], side="right")
        whole = [documents[n]["ids"][a:b] for n, a, b in places[first : last + 1].tolist()]
        return np.concatenate(whole)[start - (ends[first] - len(whole[0])) :][:count]

    for split, starts in split_ranges(ends).items():
        for number, at in enumerate(range(0, len(starts), BLOCKS_PER_PART)):
            ids = tokens(starts[at], BLOCK * len(starts[at : at + BLOCKS_PER_PART]))
            yield NewPart(split, f"{number:04}", [("blocks", ids.reshape(-1, BLOCK))])
            advance(ids.nbytes)
