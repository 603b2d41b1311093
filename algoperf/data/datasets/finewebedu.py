"""Reads FineWeb-Edu in its prepared form, which is one stream of tokens cut into blocks."""

from collections.abc import Sequence

import numpy as np

from algoperf.data.formats.tables import MemoryPart, Part, RowTable, open_prepared
from algoperf.data.options import DataOptions
from algoperf.data.pipeline import rng
from algoperf.data.source import Arrays, Splits

VOCAB_SIZE, END_OF_TEXT = 50_257, 50_256  # These are from GPT-2's tokenizer.
SEQ_LEN = 1024  # A block has one token more, since the targets are the inputs shifted by one.
TRAIN_BLOCKS, VALIDATION_BLOCKS = 8_749_870, 100_000

_FAKE_BLOCKS = 256


class FineWebEduSource(RowTable):
    """Blocks of tokens, in which each token's target is the next token.

    A model below the benchmark's size gets the start of each block, and ids modulo `vocab_size`.
    """

    def __init__(self, parts: Sequence[Part], seq_len: int, vocab_size: int) -> None:
        super().__init__(parts)
        self._seq_len, self._vocab_size = seq_len, np.int32(vocab_size)
        self.fields = dict.fromkeys(("inputs", "targets"), ((seq_len,), np.dtype(np.int32)))

    def load(self, arrays: Arrays, rows: slice, seeds: np.ndarray | None, out: Arrays) -> None:
        ids = arrays["blocks"][rows, : self._seq_len + 1] % self._vocab_size
        out["inputs"][:], out["targets"][:] = ids[:, :-1], ids[:, 1:]

    def collate(self, block: Arrays, first_row: int) -> Arrays:
        """Repeats an eval's weight of each row for all of that row's tokens."""
        if "weights" not in block:
            return block
        return block | {"weights": block["weights"][..., None].repeat(self._seq_len, axis=-1)}


def open_finewebedu(data: DataOptions, seq_len: int, vocab_size: int, scored_blocks: int) -> Splits:
    """Opens the splits. As in the benchmark, validation is only the first held-out blocks."""
    prepared = open_prepared(data, "finewebedu", {"train": {"blocks"}, "validation": {"blocks"}})
    train, held_out = (
        FineWebEduSource(prepared.splits[split], seq_len, vocab_size)
        for split in ("train", "validation")
    )
    return prepared.as_splits(train, held_out.at_most(scored_blocks), None)


def fake_finewebedu(split: str, count: int, seq_len: int, vocab_size: int) -> FineWebEduSource:
    """Returns a source of `count` blocks of random tokens, for --fake_data."""
    seeds = rng.hashes(rng.derive_seed("fake", split), np.arange(_FAKE_BLOCKS))
    ids = (VOCAB_SIZE * rng.uniforms(seeds, seq_len + 1)).astype(np.uint16)
    part = MemoryPart(_FAKE_BLOCKS, {"blocks": ids})
    return FineWebEduSource([part], seq_len, vocab_size).repeated_to(count)
