"""Reads LibriSpeech in its prepared form. Utterances are read one by one, in any order."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from algoperf.data.formats import ragged, tokenizer
from algoperf.data.formats.tables import REPAIR_ADVICE, MemoryPart, Part, Table, open_prepared
from algoperf.data.options import DataOptions
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.batches import ArrayOps
from algoperf.data.pipeline.request import Request
from algoperf.data.pipeline.samplers import EvalSampler, Rows
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.source import Arrays, Load, Splits
from algoperf.errors import UsageError, require_file
from algoperf.spec import Batch

SAMPLE_RATE, MAX_SAMPLES, MAX_TOKENS, VOCAB_SIZE = 16_000, 320_000, 256, 1024
SAMPLES_PER_OUTPUT = 640  # One output of the models covers four hops of their features.
UTTERANCES = {"train": 263_840, "validation": 5348, "test": 2472}

# A part has these arrays besides the audio in `samples`. For each utterance, `names` has its
# speaker, chapter and number, and `counts` has how many samples and token ids it has.
_SMALL_ARRAYS = ("names", "counts", "ids")
_UTTERANCES_AHEAD = 1024
_FAKE_UTTERANCES, _FAKE_SAMPLES_PER_TOKEN = 16, 3200
_MAX_TOKENIZER_BYTES = 16 << 20


class Limits(NamedTuple):
    """The numbers of audio samples and token ids to which each utterance is padded.

    Longer utterances are cut off, which happens only for a model below the benchmark's size.
    """

    samples: int
    ids: int


class _Catalogue:
    """Holds everything about a split's utterances except their audio, in the stored order."""

    def __init__(self, parts: Sequence[Part]) -> None:
        # All the requests are made before the first wait, so that they download side by side.
        requests = {name: [part.request_rows(name) for part in parts] for name in _SMALL_ARRAYS}
        pool = WorkerPool(0)
        names, counts, ids = (
            [request.wait(pool) for request in requests[name]] for name in _SMALL_ARRAYS
        )
        for part, part_counts in zip(parts, counts, strict=True):
            totals = [*part.shapes["samples"], *part.shapes["ids"]]
            if part_counts.min() < 1 or part_counts.sum(0).tolist() != totals:
                mismatch = "The prepared LibriSpeech data does not have the sizes in its index."
                raise UsageError(part.problem() or f"{mismatch} {REPAIR_ADVICE}")
        self.names, self.counts, self.ids = map(np.concatenate, (names, counts, ids))
        self.first_samples = np.concatenate(
            [ragged.starts(part_counts[:, 0]) for part_counts in counts]
        )
        self.first_ids = ragged.starts(self.counts[:, 1])


class _LazyCatalogue:
    """Reads a split's catalogue when it is first needed. The split's selections all share it."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts

    @functools.cached_property
    def value(self) -> _Catalogue:
        return _Catalogue(self._parts)


class LibriSpeechSource(Table):
    """Utterances, each as padded audio samples, padded token ids, and the counts of both."""

    def __init__(
        self, parts: Sequence[Part], vocabulary: tokenizer.Vocabulary, limits: Limits
    ) -> None:
        super().__init__(parts)
        self.vocabulary, self._limits = vocabulary, limits
        self.examples_ahead = _UTTERANCES_AHEAD if parts[0].is_remote else 0
        self.fields = {
            "samples": ((limits.samples,), np.dtype(np.int16)),
            "ids": ((limits.ids,), np.dtype(np.int32)),
            "counts": ((2,), np.dtype(np.int32)),
        }
        self._first_rows = ragged.starts(np.array([part.rows for part in parts]))
        self._catalogue = _LazyCatalogue(parts)

    def by_name(self) -> Self:
        """Returns the utterances sorted by speaker, chapter and number.

        Batches then do not depend on the format or the order of the raw files.
        """
        return self.select(np.lexsort(self._catalogue.value.names[self._catalogue_rows()].T[::-1]))

    def lengths(self) -> np.ndarray:
        """Returns the number of audio samples in each utterance, up to the limit."""
        return np.minimum(
            self._catalogue.value.counts[self._catalogue_rows(), 0], self._limits.samples
        )

    def plan(self, indices: np.ndarray, seeds: np.ndarray | None) -> Load:
        catalogue, catalogue_rows = self._catalogue.value, self._catalogue_rows(indices)
        counts = np.minimum(catalogue.counts[catalogue_rows], self._limits)
        places = zip(
            self.locate(indices)[0], catalogue.first_samples[catalogue_rows].tolist(), strict=True
        )
        clips = [
            self.parts[number].request_rows("samples", range(first, first + count))
            for (number, first), count in zip(places, counts[:, 0].tolist(), strict=True)
        ]
        return _UtteranceLoad(catalogue, clips, catalogue_rows, counts)

    def collate(self, block: Arrays, first_row: int) -> Arrays:
        """Crops the audio to the width that a `CroppedSampler` has chosen, if there is one."""
        if (widths := block.pop("widths", None)) is None:
            return block
        return block | {"samples": np.ascontiguousarray(block["samples"][..., : widths.max()])}

    def _catalogue_rows(self, indices: np.ndarray | None = None) -> np.ndarray:
        """Returns the row in the catalogue of each of these examples, or of all examples."""
        numbers, rows = self.locate(np.arange(len(self)) if indices is None else indices)
        return self._first_rows[numbers] + rows


@dataclass
class _UtteranceLoad(Load):
    """Copies each utterance's audio and token ids to the start of its row."""

    catalogue: _Catalogue
    clips: Sequence[Request[np.ndarray]]
    catalogue_rows: np.ndarray  # Each utterance's row in the catalogue.
    counts: np.ndarray  # Each utterance's numbers of samples and of ids, cut to the limits.

    def __call__(self, out: Arrays, pool: WorkerPool) -> None:
        for row, clip, count in zip(out["samples"], self.clips, self.counts[:, 0], strict=True):
            row[:count] = clip.wait(pool)
        first_ids = self.catalogue.first_ids[self.catalogue_rows]
        ragged.fill(out["ids"], self.catalogue.ids, first_ids, self.counts[:, 1])
        out["counts"][:] = self.counts


class CroppedSampler(EvalSampler):
    """An eval sampler that has the audio of batch n cropped to `widths[n]`, in every process."""

    def __init__(self, examples: int, batch_size: int, widths: np.ndarray) -> None:
        super().__init__(examples, batch_size)
        self._widths = widths

    def rows(self, first_batch: int, batches: int) -> Rows:
        rows = super().rows(first_batch, batches)
        widths = self._widths.take(np.arange(first_batch, first_batch + batches), mode="wrap")
        widths = np.broadcast_to(widths[:, None], rows.indices.shape)
        return Rows(rows.indices, None, rows.extras | {"widths": widths})


def with_paddings(ops: ArrayOps, block: Batch) -> Batch:
    """Turns samples and ids into float values with padding masks, as submissions expect them.

    It runs on the device, so that only a quarter of the bytes have to be sent there.
    """
    block = dict(block)
    counts = block.pop("counts")
    for column, (name, stored_name) in enumerate((("inputs", "samples"), ("targets", "ids"))):
        values = block[f"{name}/values"] = ops.floats(block.pop(stored_name))
        block[f"{name}/paddings"] = ops.floats(ops.positions(values) >= counts[..., column, None])
    return block


def open_librispeech(data: DataOptions, limits: Limits, vocab_size: int) -> Splits:
    """Opens the splits, and checks that their tokenizer fits the model and the flags."""
    arrays = {split: {*_SMALL_ARRAYS, "samples"} for split in UTTERANCES}
    prepared = open_prepared(data, "librispeech", arrays | tokenizer.IN_TABLES)
    vocabulary = tokenizer.from_tables(prepared)
    if len(vocabulary) > vocab_size:
        raise UsageError(
            f"The tokenizer in {prepared.folder} has {len(vocabulary):,} pieces, and the model "
            f"only {vocab_size:,} outputs. Raise vocab_size in --workload_config."
        )
    if data.tokenizer_path:
        path, flag = (
            Path(os.path.expanduser(data.tokenizer_path)),
            "--librispeech_tokenizer_vocab_path",
        )
        if read_tokenizer(path, flag).model != vocabulary.model:
            raise UsageError(
                f"{flag} {path} is not the tokenizer that made the ids in {prepared.folder}, and "
                "would decode them wrongly. Drop the flag: that folder holds the right one."
            )
    sources = [
        LibriSpeechSource(prepared.splits[split], vocabulary, limits) for split in UTTERANCES
    ]
    train, validation, test = (
        sources if data.inputs.verifying else (source.by_name() for source in sources)
    )
    remarks = []
    if len(vocabulary) != VOCAB_SIZE:
        remarks.append(f"the tokenizer has {len(vocabulary):,} pieces")
    return prepared.as_splits(train, validation, test, *remarks)


def read_tokenizer(path: Path, what: str) -> tokenizer.Tokenizer:
    """Loads a SentencePiece model from a file. `what` names the file in errors."""
    require_file(path, what)
    try:
        with path.open("rb") as file:
            return tokenizer.Tokenizer(file.read(_MAX_TOKENIZER_BYTES), f"{what} {path}")
    except OSError as error:
        raise UsageError(f"{what} {path} cannot be read: {error.strerror}.") from None


def fake_utterances(split: str, count: int, limits: Limits, vocab_size: int) -> LibriSpeechSource:
    """Returns a source of `count` utterances of noise, for --fake_data.

    Each is between half of the limit and the limit long, with few enough tokens for CTC to align.
    """
    integers = functools.partial(rng.fake_integers, split)
    lengths = integers("lengths", limits.samples // 2, limits.samples + 1, _FAKE_UTTERANCES)
    tokens = np.clip(lengths // _FAKE_SAMPLES_PER_TOKEN, 1, limits.ids)
    arrays = {
        "names": np.zeros((_FAKE_UTTERANCES, 3), np.int32),
        "counts": np.stack([lengths, tokens], axis=1),
        "ids": integers("ids", tokenizer.END + 1, vocab_size, tokens.sum()),
        "samples": integers("samples", -1000, 1000, lengths.sum()).astype(np.int16),
    }
    part = MemoryPart(_FAKE_UTTERANCES, arrays)
    return LibriSpeechSource([part], tokenizer.FakeTokenizer(vocab_size), limits).repeated_to(count)
