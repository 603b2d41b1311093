"""Converts LibriSpeech: from its archives, from their folders, or from the reference's layout."""

import functools
import itertools
import math
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias, TypeVar

import numpy as np
from absl import logging

from algoperf.data.datasets import librispeech
from algoperf.data.formats.tokenizer import SPLIT as TOKENIZER_SPLIT
from algoperf.data.formats.tokenizer import UNKNOWN, Tokenizer, train
from algoperf.data.prepare import archives, librispeech_files
from algoperf.data.prepare.common import Advance
from algoperf.data.prepare.librispeech_files import Utterance
from algoperf.data.prepare.tables import Entries, NewPart, Unit
from algoperf.errors import UsageError
from algoperf.storage.paths import names_in

SUBSETS = {
    **dict.fromkeys(("train-clean-100", "train-clean-360", "train-other-500"), "train"),
    **dict.fromkeys(("dev-clean", "dev-other"), "validation"),
    "test-clean": "test",
}
TOKENIZER_FILE = "spm_model.vocab"

T = TypeVar("T")
_Files: TypeAlias = Iterator[tuple[str, bytes, object]]  # Each file's name, content and origin.

_TRANSCRIPT = re.compile(r"\d+-\d+\.trans\.txt", re.ASCII)
_RAW_FILE = re.compile(rf"{_TRANSCRIPT.pattern}|{librispeech_files.NAME}\.flac", re.ASCII)
_MAX_CHARACTERS, _TOKENIZER_CHARACTERS = 256, 10**7
_MAX_FILE_BYTES, _MAX_WAITING_BYTES = 64 << 20, 1 << 30
_UTTERANCES_PER_PART = 512  # This makes a part about 200 MB.


def find(folder: Path) -> list[Unit]:
    """Returns the units of work for the subsets in a folder, or [] if it has none."""
    sources = {name: source for name in SUBSETS if (source := _find_subset(folder, name))}
    for split in librispeech.UTTERANCES:
        names = [name for name in SUBSETS if SUBSETS[name] == split]
        if sources and sources.keys().isdisjoint(names):
            raise UsageError(
                f"{folder} has {', '.join(sources)}, but nothing for the {split} split. Put "
                f"{' or '.join(names)} there, as a .tar.gz or unpacked."
            )
    return _units(sources, folder / TOKENIZER_FILE) if sources else []


def from_archives(paths: Sequence[Path]) -> list[Unit]:
    """Returns the units of work for the published archives, given in the order of SUBSETS."""
    return _units(dict(zip(SUBSETS, paths, strict=True)), paths[0].with_name(TOKENIZER_FILE))


def check(splits: Entries) -> None:
    """Refuses a split that is empty once the utterances that are too long have been dropped."""
    for split in librispeech.UTTERANCES:
        if split not in splits:
            raise UsageError(
                f"The {split} split has no utterance of at most 20 s and {_MAX_CHARACTERS} "
                "characters. Check the raw files."
            )


def _find_subset(folder: Path, name: str) -> Path | None:
    """Returns the reference's list of a subset, or else its folder, or else its archive."""
    if (id_list := folder / f"{name}.csv").is_file():
        return id_list
    for source in (folder / "LibriSpeech" / name, folder / name):
        if any(source.glob("*/*/*.flac")):
            return source
    archive = folder / f"{name}.tar.gz"
    return archive if archive.is_file() else None


def _units(sources: dict[str, Path], tokenizer_file: Path) -> list[Unit]:
    """Returns a unit that stores the tokenizer, and the units that convert each subset.

    The tokenizer is read from `tokenizer_file` if that exists, and is trained otherwise. The
    reference's layout must come with its tokenizer, since its text is already tokenised.
    """
    tokenizer_source = next(iter(sources.values()))
    if tokenizer_file.exists() or any(source.suffix == ".csv" for source in sources.values()):
        tokenizer = librispeech.read_tokenizer(tokenizer_file, "The tokenizer")
        tokenizer_source = tokenizer_file
    else:
        tokenizer = _train_tokenizer(tokenizer_source)

    def keep_tokenizer(advance: Advance) -> Iterator[NewPart]:
        yield NewPart(TOKENIZER_SPLIT, "pieces", tokenizer.as_arrays())
        advance(tokenizer_source.stat().st_size)

    # The units' names include this checksum, so a second try never keeps another tokenizer's ids.
    tokenizer_crc = f"{zlib.crc32(tokenizer.model):08x}"
    units = [
        Unit(
            name=f"tokenizer-{tokenizer_crc}",
            files=[tokenizer_source],
            growth=0,
            convert=keep_tokenizer,
        )
    ]
    for subset, source in sources.items():
        for number, (files, growth, read) in enumerate(_portions(source, tokenizer)):
            name = f"{subset}-{number:04}"
            convert = functools.partial(_parts, SUBSETS[subset], name, read)
            units.append(
                Unit(name=f"{name}-{tokenizer_crc}", files=files, growth=growth, convert=convert)
            )
    return units


def _train_tokenizer(source: Path) -> Tokenizer:
    """Trains a tokenizer on the first ten million characters of a subset's transcripts."""
    logging.info("Training the tokenizer on the transcripts in %s.", source)
    if source.is_dir():
        files = _on_disk(
            path for chapter in _chapters(source) for path in chapter if path.suffix == ".txt"
        )
    else:
        files = archives.stream(source, _TRANSCRIPT, _MAX_FILE_BYTES, lambda _: None)
    chapters = (librispeech_files.read_transcript(content, origin) for _, content, origin in files)
    lines = [text for _, text in sorted(pair for texts in chapters for pair in texts.items())]
    if not lines:
        raise UsageError(
            f"{source} has no transcripts, in files like 19-198.trans.txt. Get it again."
        )
    count = np.searchsorted(
        np.cumsum([len(line) for line in lines]), _TOKENIZER_CHARACTERS, "right"
    )
    return train(lines[:count], librispeech.VOCAB_SIZE)


def _portions(
    source: Path, tokenizer: Tokenizer
) -> Iterator[tuple[list[Path], float, Callable[[Advance], Iterator[Utterance]]]]:
    """Divides a subset into units, and yields each one's files, growth and reading function."""
    if source.is_dir():
        group: list[Path] = []
        for chapter in [*_chapters(source), []]:
            group = group + chapter
            if group and (len(group) >= _UTTERANCES_PER_PART // 2 or not chapter):
                yield (
                    group,
                    1.7,
                    functools.partial(
                        _pair_audio_with_text, functools.partial(_on_disk, group), tokenizer
                    ),
                )
                group = []
    elif source.suffix == ".csv":
        folder = source.with_suffix("")
        for names in _groups(librispeech_files.read_names(source)):
            files = [path for name in names for path in librispeech_files.array_files(folder, name)]
            for path in files:
                if not path.is_file():
                    raise UsageError(f"{path} is missing, though {source} lists it. Restore it.")
            yield files, 0.25, functools.partial(_from_arrays, folder, names, tokenizer)
    else:
        stream = functools.partial(archives.stream, source, _RAW_FILE, _MAX_FILE_BYTES)
        yield [source], 1.7, functools.partial(_pair_audio_with_text, stream, tokenizer)


def _chapters(subset: Path) -> Iterator[list[Path]]:
    """Yields the audio files and the transcript of each chapter of an unpacked subset."""
    for speaker in (subset / name for name in names_in(subset)):
        for chapter in (speaker / name for name in names_in(speaker)):
            if names := list(filter(_RAW_FILE.fullmatch, names_in(chapter))):
                yield [chapter / name for name in names]


def _on_disk(paths: Iterable[Path], advance: Advance = lambda _: None) -> _Files:
    """Yields the name, content and origin of each file, just as `archives.stream` does."""
    for path in paths:
        try:
            with path.open("rb") as file:
                content = file.read(min(path.stat().st_size, _MAX_FILE_BYTES))
        except OSError as error:
            raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
        yield path.name, content, path
        advance(len(content))


def _pair_audio_with_text(
    files: Callable[[Advance], _Files], tokenizer: Tokenizer, advance: Advance
) -> Iterator[Utterance]:
    """Yields an utterance as soon as both its audio and its transcript have been read.

    They may come in either order. As in the benchmark, utterances that are too long are dropped.
    """
    texts: dict[str, tuple[str, object]] = {}
    audio: dict[str, tuple[bytes, object]] = {}
    for file, content, origin in files(advance):
        if file.endswith(".flac"):
            audio[file.removesuffix(".flac")] = content, origin
        else:
            transcript = librispeech_files.read_transcript(content, origin)
            texts |= {name: (text, origin) for name, text in transcript.items()}
        for name in sorted(texts.keys() & audio.keys()):
            text, samples = texts.pop(name)[0], librispeech_files.read_flac(*audio.pop(name))
            if len(text) <= _MAX_CHARACTERS and len(samples) <= librispeech.MAX_SAMPLES:
                yield Utterance(name, samples, np.array(tokenizer.encode([text])[0], np.int32))
        if sum(len(content) for content, _ in audio.values()) > _MAX_WAITING_BYTES:
            break
    if audio:
        _, origin = next(iter(audio.values()))
        raise UsageError(f"{origin} has no line in the .trans.txt beside it. Restore the line.")
    if texts:
        name, (_, origin) = next(iter(texts.items()))
        raise UsageError(f"{origin} has a line for {name}.flac, which is missing. Restore it.")


def _from_arrays(
    folder: Path, names: Sequence[str], tokenizer: Tokenizer, advance: Advance
) -> Iterator[Utterance]:
    """Yields utterances from the reference's arrays, and checks that the tokenizer fits them."""
    mismatches = 0
    for name in names:
        yield (utterance := librispeech_files.read_arrays(folder, name, tokenizer))
        ids = utterance.ids.tolist()
        mismatches += tokenizer.encode([tokenizer.decode(ids)]) != [ids]
        advance(sum(path.stat().st_size for path in librispeech_files.array_files(folder, name)))
    if 2 * mismatches > len(names):
        raise UsageError(
            f"{folder.with_name(TOKENIZER_FILE)} did not make the ids in {folder}: it cuts their "
            "text into other pieces. Put the right one there, or prepare from the archives."
        )


def _parts(
    split: str,
    name: str,
    read: Callable[[Advance], Iterator[Utterance]],
    advance: Advance,
) -> Iterator[NewPart]:
    """Yields the utterances from `read` as parts, and refuses a clip that CTC cannot align."""
    for number, group in enumerate(_groups(read(advance))):
        if misspelt_names := [clip.name for clip in group if UNKNOWN in clip.ids]:
            message = "The tokenizer lacks a character of %s, which CTC will take for a blank."
            logging.warning(message, misspelt_names[0])
        for clip in group:
            if _is_too_short(clip):
                raise UsageError(
                    f"The clip {clip.name} has {len(clip.samples):,} samples, too few to spell its "
                    "text in, so its CTC loss would be infinite. Restore the clip, or remove its "
                    "line."
                )
        arrays: list[tuple[str, np.ndarray]] = [
            ("names", np.array([clip.name.split("-") for clip in group]).astype(np.int32)),
            ("counts", np.array([(len(clip.samples), len(clip.ids)) for clip in group], np.int32)),
            *(("ids", clip.ids.astype(np.uint16)) for clip in group),
            *(("samples", clip.samples) for clip in group),
        ]
        yield NewPart(split, f"{name}-{number:04}", arrays)


def _is_too_short(utterance: Utterance) -> bool:
    """Returns whether the model would have too few outputs for CTC to spell the text.

    Each token takes one output, and two equal tokens in a row need a blank between them.
    """
    outputs_needed = len(utterance.ids) + int(np.count_nonzero(np.diff(utterance.ids) == 0))
    return math.ceil(len(utterance.samples) / librispeech.SAMPLES_PER_OUTPUT) < outputs_needed


def _groups(items: Iterable[T]) -> Iterator[list[T]]:
    """Yields the items in lists of at most the number of utterances in a part."""
    iterator = iter(items)
    while group := list(itertools.islice(iterator, _UTTERANCES_PER_PART)):
        yield group
