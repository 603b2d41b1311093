"""Reads LibriSpeech's files: transcripts, FLAC audio, and the reference's prepared arrays."""

import io
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from absl import logging

from algoperf.data.datasets.librispeech import MAX_SAMPLES, MAX_TOKENS, SAMPLE_RATE
from algoperf.data.formats.tokenizer import Tokenizer
from algoperf.errors import UsageError, import_optional
from algoperf.user_files import read_text

NAME = r"\d{1,9}-\d{1,9}-\d{1,9}"

_LINE = re.compile(rf"({NAME}) ([A-Z' ]+)", re.ASCII)
_ID = re.compile(rf"\b{NAME}\b", re.ASCII)
_NO_ROW = re.compile(r"\W*|.*\bid\b.*", re.IGNORECASE)  # Matches a blank row or the header.
_MAX_LIST_BYTES = 64 << 20
# NumPy reads a header with `ast`, which in some Python 3.11s fails when two threads are in it.
_HEADER_LOCK = threading.Lock()


class Utterance(NamedTuple):
    """One clip: its name, such as 19-198-0001, its audio samples, and the token ids of its text."""

    name: str
    samples: np.ndarray
    ids: np.ndarray


def read_transcript(content: bytes, origin: object) -> dict[str, str]:
    """Returns the text of each utterance of a chapter, by name."""
    texts = {}
    if content[-1:].isalpha():
        logging.warning("%s has no final newline. Check that it was not cut off.", origin)
    for number, line in _lines(content.decode("utf-8-sig", "replace")):
        if not (match := _LINE.fullmatch(" ".join(line.split()))):
            raise UsageError(
                f"{origin}, line {number}: {line!r:.100} is not an id such as 19-198-0001, and "
                "then words of A to Z and '. Mend the line, and save the file as UTF-8."
            )
        if match[1] in texts:
            raise UsageError(f"{origin}, line {number}: {match[1]} is there twice. Remove one.")
        texts[match[1]] = match[2]
    return texts


def read_flac(content: bytes, origin: object) -> np.ndarray:
    """Returns a clip's 16-bit samples.

    It stops one sample beyond the benchmark's limit, which is enough to show that a clip is too
    long.
    """
    soundfile = import_optional("Reading FLAC", "soundfile")
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as sound:
            form = sound.samplerate, sound.channels, sound.subtype
            if form != (SAMPLE_RATE, 1, "PCM_16"):
                raise UsageError(
                    f"{origin} is {form[2]} at {form[0]} Hz in {form[1]} channel(s). Convert it "
                    f"to 16 bits at {SAMPLE_RATE} Hz in one channel."
                )
            samples = sound.read(sample_count := min(sound.frames, MAX_SAMPLES + 1), dtype="int16")
    except soundfile.LibsndfileError as error:
        problem = error.error_string.removeprefix("Error : ").rstrip(".")
    else:
        if 0 < len(samples) == sample_count:
            return samples
        problem = f"it has {len(samples):,} of its {sample_count:,} samples"
    raise UsageError(f"{origin} cannot be read as audio: {problem}. Get it again.")


def read_names(path: Path) -> list[str]:
    """Returns the utterances in the reference's list, whose lines have a row number and a name."""
    names: dict[str, int] = {}
    for number, line in _lines(read_text(path, "The list", _MAX_LIST_BYTES)):
        if not (line_ids := _ID.findall(line)) and _NO_ROW.fullmatch(line):
            continue
        if len(line_ids) != 1:
            raise UsageError(f"{path}, line {number}: write {line!r:.100} like '0,19-198-0001'.")
        if names.setdefault(line_ids[0], number) != number:
            raise UsageError(f"{path}, line {number}: {line_ids[0]} is there twice. Remove one.")
    if not names:
        raise UsageError(f"{path} lists no utterance. Restore it.")
    return list(names)


def array_files(folder: Path, name: str) -> list[Path]:
    """Returns the two files in which the reference keeps an utterance's audio and token ids."""
    return [folder / f"{name}_audio.npy", folder / f"{name}_targets.npy"]


def read_arrays(folder: Path, name: str, tokenizer: Tokenizer) -> Utterance:
    """Reads an utterance from the reference's two array files."""
    audio, targets = array_files(folder, name)
    samples = _whole_numbers(audio, MAX_SAMPLES, -(2**15), 2**15 - 1)
    ids = _whole_numbers(targets, MAX_TOKENS + 2, 0, len(tokenizer) - 1)
    return Utterance(name, samples.astype(np.int16), ids.astype(np.int32))


def _whole_numbers(path: Path, max_length: int, low: int, high: int) -> np.ndarray:
    """Reads a .npy file that must hold 1 to `max_length` integers from `low` to `high`."""
    # Memory-mapping never unpickles, and never allocates more than the file holds.
    try:
        with _HEADER_LOCK:
            array = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError, OverflowError) as error:
        raise UsageError(f"{path} is no array of numbers: {error}. Restore it.") from None
    fits = array.dtype.kind in "iu" and array.ndim == 1 and 0 < len(array) <= max_length
    if not (fits and low <= array.min() and array.max() <= high):
        raise UsageError(
            f"{path} has {array.dtype} {array.shape}, but must have 1 to {max_length:,} whole "
            f"numbers from {low:,} to {high:,}. Restore it."
        )
    return np.array(array)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields each line that is not blank, with its line number."""
    return ((number, line) for number, line in enumerate(text.splitlines(), 1) if line.strip())
