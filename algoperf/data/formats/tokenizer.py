"""Trains and loads SentencePiece tokenizers. Prepared data stores one as a split of its own."""

import io
import string
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from algoperf.data.formats.tables import Prepared
from algoperf.errors import UsageError, import_optional

UNKNOWN, START, END = 0, 1, 2  # UNKNOWN is also the id of padding.
SPLIT = "tokenizer"
IN_TABLES = {SPLIT: {"model"}}  # The tokenizer's split and its array, for `open_prepared`.


class Vocabulary(Protocol):
    """The part of a tokenizer that an eval needs: its size, and turning ids into text."""

    def __len__(self) -> int: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class Tokenizer:
    """A SentencePiece model. `model` is its file's content, and `origin` names it in errors."""

    def __init__(self, model: bytes, origin: object) -> None:
        self.model = model
        self._processor = import_optional("The tokenizer", "sentencepiece").SentencePieceProcessor()
        try:
            self._processor.LoadFromSerializedProto(model)
        except RuntimeError:
            raise UsageError(
                f"{origin} is no SentencePiece model. Restore it, or move it away so that "
                "`algoperf data prepare` trains a new one."
            ) from None
        special = self._processor.unk_id(), self._processor.bos_id(), self._processor.eos_id()
        if special != (UNKNOWN, START, END) or len(self) > 1 << 16:
            raise UsageError(
                f"{origin} has {len(self):,} pieces, and the ids {special} for unknown, start and "
                "end. A tokenizer may have at most 65,536 pieces, and those ids must be (0, 1, 2). "
                "Move it away, so that `algoperf data prepare` trains a new one."
            )

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    def encode(self, texts: Sequence[str], threads: int = 1) -> list[list[int]]:
        """Returns the ids of each text, which end with END and have no START."""
        return self._processor.encode(list(texts), add_eos=True, num_threads=threads)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text for these ids, leaving out START and END.

        A model can have more outputs than the tokenizer has pieces. Such ids count as UNKNOWN.
        """
        size = len(self)
        return self._processor.decode([int(n) if n < size else UNKNOWN for n in ids])

    def as_arrays(self) -> list[tuple[str, np.ndarray]]:
        """Returns the model as the arrays of the single part in the tokenizer's split."""
        return [("model", np.frombuffer(self.model, np.uint8))]


def train(lines: Iterable[str], vocab_size: int) -> Tokenizer:
    """Trains a tokenizer with the benchmark's settings.

    If the text is too short for `vocab_size` pieces, the tokenizer has fewer instead of failing.
    """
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
    """Returns a prepared data set's tokenizer. It is small, so every run tests its checksum."""
    part = prepared.splits[SPLIT][0]
    if problem := part.problem():
        raise UsageError(problem)
    return Tokenizer(
        part.request().result()["model"].tobytes(), f"The tokenizer in {prepared.folder}"
    )


class FakeTokenizer:
    """Stands in for a tokenizer with fake data, by spelling each id as a word of its own."""

    def __init__(self, size: int) -> None:
        self._size = size

    def __len__(self) -> int:
        return self._size

    def decode(self, ids: Sequence[int]) -> str:
        letters = str.maketrans(string.digits, string.ascii_lowercase[:10])
        return " ".join(str(n).translate(letters) for n in ids if n not in (START, END))
