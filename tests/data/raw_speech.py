"""A miniature LibriSpeech in each of its raw forms."""

import io
import shutil
import tarfile
import zlib

import numpy as np
import soundfile

from algoperf.data.formats.tokenizer import train
from algoperf.data.prepare.librispeech import SUBSETS
from tests import real_data, support

MODELS = ("librispeech_conformer", "librispeech_deepspeech")
# Large enough that nothing of the miniature is cut off.
WHOLE = {"tiny": True, "max_samples": 25_600, "max_tokens": 16, "eval_length_buckets": 4}
WORDS = ["A", "CAT", "DON'T", "SEE", "THE", "SEA"]


def flac(samples, rate=16_000):
    soundfile.write(file := io.BytesIO(), samples, rate, format="FLAC")
    return file.getvalue()


def samples_of(name):
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    return generator.integers(-3000, 3000, generator.integers(9000, 25_000), np.int16)


def texts(subset):
    """Returns the text of a subset's seven utterances, which are in two chapters, by name."""
    generator = np.random.default_rng(speaker := 9 + list(SUBSETS).index(subset))
    names = [f"{speaker}-{98 + 2 * (n // 4)}-{n % 4:04}" for n in range(7)]
    lines = ([WORDS[n % 6], *generator.choice(WORDS, n % 2)] for n in range(7))
    return dict(zip(names, map(" ".join, lines), strict=True))


def chapter_of(folder, subset, name):
    return folder.joinpath("LibriSpeech", subset, *name.split("-")[:2])


def add(folder, subset, name, text, samples):
    (chapter := chapter_of(folder, subset, name)).mkdir(parents=True, exist_ok=True)
    (chapter / f"{name}.flac").write_bytes(flac(samples))
    with (chapter / f"{name.rpartition('-')[0]}.trans.txt").open("a") as file:
        print(name, text, file=file)


def write_folders(folder):
    for subset in SUBSETS:
        for name, text in texts(subset).items():
            add(folder, subset, name, text, samples_of(name))
    return folder


def archives(folder):
    """Returns each subset's archive, with files in reverse order so that transcripts come first."""
    contents = {}
    for subset in SUBSETS:
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
            for path in sorted((folder / "LibriSpeech" / subset).rglob("*"), reverse=True):
                archive.add(path, path.relative_to(folder), recursive=False)
        contents[f"{subset}.tar.gz"] = packed.getvalue()
    return contents


def write_references_layout(folder, tokenizer):
    for subset in SUBSETS:
        rows = (f"{number},{name}\n" for number, name in enumerate(reversed(texts(subset))))
        support.write(folder / f"{subset}.csv", ",id\n" + "".join(rows))
        (folder / subset).mkdir()
        for name, text in texts(subset).items():
            np.save(folder / subset / f"{name}_audio.npy", samples_of(name).astype(np.int64))
            np.save(folder / subset / f"{name}_targets.npy", np.int32(tokenizer.encode([text])[0]))
    (folder / "spm_model.vocab").write_bytes(tokenizer.model)
    return folder


def write_real(folder, speaker="*"):
    """Writes the real clips as all three splits, with a tokenizer from 1,089 real transcripts."""
    sample = real_data.real_sample("librispeech-sample")
    for subset in ("train-clean-100", "dev-clean", "test-clean"):
        for clips in (sample / "LibriSpeech" / "dev-clean").glob(speaker):
            shutil.copytree(clips, folder / subset / clips.name)
    lines = (sample / "transcripts.txt").read_text().splitlines()
    (folder / "spm_model.vocab").write_bytes(train(lines, 1024).model)
    return folder
