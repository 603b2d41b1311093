"""Finds WMT's raw files, and tokenises their sentence pairs."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from absl import logging

from algoperf.data.datasets import wmt
from algoperf.data.datasets.wmt import SPLITS
from algoperf.data.formats import tfds, tokenizer
from algoperf.data.prepare import wmt_text
from algoperf.data.prepare.common import Advance, shard_files
from algoperf.data.prepare.tables import NewPart, Unit
from algoperf.data.prepare.wmt_text import ARCHIVES, PUBLISHED, Pair
from algoperf.errors import UsageError

TOKENIZER_FILE = "wmt_sentencepiece_model"  # The reference saves its tokenizer under this name.
ROWS = {"train": wmt.TRAIN_PAIRS, "validation": wmt.VALIDATION_PAIRS, "test": wmt.TEST_PAIRS}

_TOKENIZER_TEXT_BYTES = 10**7
_PAIRS_AT_ONCE = 50_000
_PLAIN_SUBSETS = [wmt_text.make_subset(split, split, split) for split in SPLITS]
_RECORDS = dict(zip(SPLITS, ("wmt17_translate", "wmt14_translate", "wmt14_translate"), strict=True))


def find(folder: Path) -> list[Unit]:
    """Returns one unit of work for the first raw form that a folder has, or else [].

    The forms are the reference's TFDS records, the published archives, those archives unpacked, and
    plain files named `train.de`, `train.en` and so on.
    """
    records = {split: tfds.find(folder, f"{name}/de-en") for split, name in _RECORDS.items()}
    if any(records.values()):
        shards = {}
        for split, dataset in records.items():
            if dataset is None:
                raise UsageError(
                    f"{folder} lacks {_RECORDS[split]}/de-en, which holds the {split} split."
                )
            shards[split] = shard_files(dataset, split)
        files = [path for split_shards in shards.values() for path in split_shards]
        return [_unit(folder, files, 0.4, lambda split: wmt_text.from_records(shards[split]))]
    if archives := _all_or_none(folder, list(ARCHIVES)):
        return from_archives(archives)
    for subsets in (PUBLISHED, _PLAIN_SUBSETS):
        if files := _all_or_none(folder, [name for subset in subsets for name in subset.members]):
            read = functools.partial(
                wmt_text.from_texts, subsets=subsets, read=wmt_text.in_folder(folder)
            )
            return [_unit(folder, files, 0.6, read)]
    return []


def from_archives(paths: Sequence[Path]) -> list[Unit]:
    """Returns the unit of work for the published archives, given in the order of ARCHIVES."""
    read = functools.partial(
        wmt_text.from_texts, subsets=PUBLISHED, read=wmt_text.in_archives(paths)
    )
    return [_unit(paths[0].parent, paths, 0.6, read)]


def _all_or_none(folder: Path, names: Sequence[str]) -> list[Path]:
    """Returns the paths of these files, or [] if none is there, and refuses if only some are."""
    present_names = [name for name in names if (folder / name).is_file()]
    if present_names and (absent_names := [name for name in names if name not in present_names]):
        raise UsageError(
            f"{folder} has {present_names[0]}, but lacks {', '.join(absent_names)}. Add what is "
            "missing."
        )
    return [folder / name for name in present_names]


def _unit(
    folder: Path, files: Sequence[Path], growth: float, read: Callable[[str], list[Pair]]
) -> Unit:
    """Returns the unit of work that tokenises the pairs from `read(split)`.

    It uses the reference's tokenizer if the folder has it, and trains one otherwise.
    """
    model_file = folder / TOKENIZER_FILE
    has_model = model_file.is_file()
    if has_model:
        files = [*files, model_file]

    def convert(advance: Advance) -> Iterator[NewPart]:
        vocabulary = tokenizer.Tokenizer(model_file.read_bytes(), model_file) if has_model else None
        texts = {split: read(split) for split in SPLITS}
        if vocabulary is None:
            vocabulary = tokenizer.train(_tokenizer_text(texts["train"]), wmt.VOCAB_SIZE)
        else:
            logging.info("The tokenizer is %s.", model_file)
        yield NewPart(tokenizer.SPLIT, "model", vocabulary.as_arrays())
        bytes_per_pair = sum(path.stat().st_size for path in files) / sum(map(len, texts.values()))
        for split, pairs in texts.items():
            chunks = []
            for start in range(0, len(pairs), _PAIRS_AT_ONCE):
                chunk = pairs[start : start + _PAIRS_AT_ONCE]
                chunks.append(
                    wmt.as_arrays(vocabulary.encode([text for pair in chunk for text in pair]))
                )
                advance(int(bytes_per_pair * len(chunk)))
            yield NewPart(
                split, "pairs", [(key, arrays[key]) for key in chunks[0] for arrays in chunks]
            )

    return Unit(name="pairs", files=files, growth=growth, convert=convert)


def _tokenizer_text(train: Sequence[Pair]) -> Iterator[str]:
    """Yields the text that the tokenizer learns from: the first 10 MB of the training pairs."""
    byte_count = 0
    for pair in train:
        if byte_count >= _TOKENIZER_TEXT_BYTES:
            return
        yield from pair
        byte_count += sum(len(line.encode()) + 1 for line in pair)
