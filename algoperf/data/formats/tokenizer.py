"""A SentencePiece tokenizer, which is kept in the prepared tables as a split of its own."""

import io
import string
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from algoperf.data.formats.tables import Prepared
from algoperf.errors import UsageError, import_optional

UNKNOWN, START, END = 0, 1, 2  # The first doubles as padding.
SPLIT = "tokenizer"
IN_TABLES = {SPLIT: {"model"}}  # For `open_prepared`.


class Vocabulary(Protocol):
    """All that an eval needs of a tokenizer."""

    def __len__(self) -> int: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class Tokenizer:
    def __init__(self, model: bytes, origin: object) -> None:
        """`model` is the content of a model file, and `origin` names it in errors."""
        self.model = model
        self._processor = import_optional("The tokenizer", "sentencepiece").SentencePieceProcessor()
        try:
            self._processor.LoadFromSerializedProto(model)
        except RuntimeError:
            raise UsageError(
                f"{origin} is no SentencePiece model. Restore it, or move it away to have one made."
            ) from None
        special = self._processor.unk_id(), self._processor.bos_id(), self._processor.eos_id()
        if special != (UNKNOWN, START, END) or len(self) > 1 << 16:
            raise UsageError(
                f"{origin} has {len(self):,} pieces, and the ids {special} for unknown, start and "
                "end. It may have 65,536, and needs (0, 1, 2). Move it away, to have one made."
            )

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    def encode(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        """Each ends with END, and has no START."""
        return self._processor.encode(list(texts), add_eos=True, num_threads=threads)

    def decode(self, ids: Sequence[int]) -> str:
        """START and END vanish. A model's ids beyond a small tokenizer's count as unknown."""
        size = len(self)
        return self._processor.decode([int(n) if n < size else UNKNOWN for n in ids])

    def as_arrays(self) -> list[tuple[str, np.ndarray]]:
        """For the one part of SPLIT."""
        return [("model", np.frombuffer(self.model, np.uint8))]


def train(lines: Iterable[str], vocab_size: int) -> Tokenizer:
    """With the benchmark's settings. Too little text gives fewer pieces, where it would fail."""
    trainer = import_optional("The tokenizer", "sentencepiece").SentencePieceTrainer
    try:
        trainer.train(
            sentence_iterator=iter(lines),
            model_writer=(model := io.BytesIO()),
            model_type="unigram",
            vocab_size=vocab_size,
            character_coverage=1.0,
            hard_vocab_limit=False,
            minloglevel=2,
        )
    except RuntimeError as error:
        raise UsageError(f"No tokenizer can be trained on this text: {error}") from None
    return Tokenizer(model.getvalue(), "The new tokenizer")


def from_tables(prepared: Prepared) -> Tokenizer:
    """It is small, so each run compares it with its checksum."""
    part = prepared.splits[SPLIT][0]
    if problem := part.problem():
        raise UsageError(problem)
    return Tokenizer(
        part.request().result()["model"].tobytes(), f"The tokenizer in {prepared.folder}"
    )


class FakeTokenizer:
    """For fake data, which has no tokenizer. Each id is a word of its own."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size

    def decode(self, ids: Sequence[int]) -> str:
        letters = str.maketrans(string.digits, string.ascii_lowercase[:10])
        return " ".join(str(n).translate(letters) for n in ids if n not in (START, END))
