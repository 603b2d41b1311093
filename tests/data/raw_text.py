"""Small synthetic raw files of text in the published formats."""

import functools
import io
import json
import tarfile

import numpy as np
import pyarrow
from pyarrow import parquet

from algoperf.data.datasets.finewebedu import END_OF_TEXT
from algoperf.data.prepare.wmt_text import ARCHIVES

NAMES = {"wmt": "wmt", "finewebedu_lm": "finewebedu"}  # Maps each workload to its data set.
GERMAN = ["null", "eins", "zwei", "drei", "vier", "fünf", "sechs", "sieben", "acht", "neun"]
ENGLISH = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def pair(number):
    """Returns a number's digits as German and English words, so that no two pairs are the same."""
    digits = list(map(int, str(number)))
    return tuple(" ".join(words[digit] for digit in digits) for words in (GERMAN, ENGLISH))


def subsets():
    """Returns the pairs of each published subset, by its name."""
    names = [subset.name for in_archive in ARCHIVES.values() for subset in in_archive]
    counts = (150, 100, 30, 20, 11, 9)
    return {
        name: [pair((7 + 6 * line + n) ** 2 // (1 + line % 3 * 5) * 6 + n) for line in range(count)]
        for n, (name, count) in enumerate(zip(names, counts, strict=True))
    }


def members():
    """Returns the files of the archives, by their paths there."""
    contents, pairs = {}, subsets()
    for subset in (subset for in_archive in ARCHIVES.values() for subset in in_archive):
        for member, lines in zip(
            subset.members, zip(*pairs[subset.name], strict=True), strict=True
        ):
            if member.endswith(".sgm"):
                segments = (f'<seg id="{n}">{line}</seg>' for n, line in enumerate(lines, 1))
                lines = ['<doc docid="1">', "<p>", *segments, "</p>", "</doc>"]
            contents[member] = "".join(f"{line}\n" for line in lines).encode()
    return contents


def archives():
    contents, files = {}, members()
    for name, in_archive in ARCHIVES.items():
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
            for member in (member for subset in in_archive for member in subset.members):
                (entry := tarfile.TarInfo(member)).size = len(files[member])
                archive.addfile(entry, io.BytesIO(files[member]))
        contents[name] = packed.getvalue()
    return contents


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def write_pairs(folder, **splits):
    return write_files(
        folder,
        {
            f"{split}.{side}": "".join(f"{pair[n]}\n" for pair in pairs).encode()
            for split, pairs in splits.items()
            for n, side in enumerate(("de", "en"))
        },
    )


@functools.cache
def tokenizer():
    """Returns a tokenizer with GPT-2's size and end of text, in which each word is its own id."""
    end = {"id": END_OF_TEXT, "content": "<|endoftext|>", "special": True}
    end |= dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    vocabulary = {str(n): n for n in range(END_OF_TEXT)} | {end["content"]: END_OF_TEXT}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "0"}
    parts = {"added_tokens": [end], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    return json.dumps({"version": "1.0", **parts}).encode()


def documents(count=140):
    """Returns documents of consecutive ids, in which no id is used twice."""
    lengths = 200 + np.arange(count) * 37 % 300
    return [ids.tolist() for ids in np.split(np.arange(lengths.sum()), lengths.cumsum()[:-1])]


def as_text(ids):
    return " ".join(map(str, ids))


def as_parquet(**columns):
    parquet.write_table(pyarrow.table(columns), written := io.BytesIO())
    return written.getvalue()


def parquet_files():
    texts = list(map(as_text, documents()))
    return {
        f"{n:03}_00000.parquet": as_parquet(text=["", *texts[10 * n : 10 * n + 10], None])
        for n in range(14)
    }


def published():
    """Returns all the published files, by their paths on a mirror."""
    groups = {"wmt": archives(), "finewebedu": parquet_files()}
    groups["gpt2"] = {"tokenizer.json": tokenizer()}
    return {
        f"/{group}/{name}": content
        for group, files in groups.items()
        for name, content in files.items()
    }


def write_miniatures(folder):
    """Writes the raw files from which the two text sets in tests/formats/tables_1 were prepared."""
    pairs = list(map(pair, (12, 345, 6789, 10)))
    write_pairs(folder, train=pairs, validation=pairs[:2], test=pairs[1:])
    lines = "".join(as_text(range(n, n + 1100)) + "\n" for n in (0, 2000))
    return write_files(folder, {"documents.txt": lines.encode(), "tokenizer.json": tokenizer()})
