"""Reads WMT's sentence pairs from each raw form, in the order of tensorflow-datasets."""

import hashlib
import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from algoperf.data.formats import tar, tfrecord
from algoperf.data.pipeline import shuffling
from algoperf.data.prepare.common import parse_shards
from algoperf.errors import UsageError

Pair: TypeAlias = tuple[str, str]  # A German sentence and its English translation.
Read: TypeAlias = Callable[[str], tuple[bytes, object]]  # Returns a member's content and origin.

_TRAIN_SHARDS, _BLOCK = 16, 16
_SEGMENT = re.compile(r'<seg id="\d+">(.*)</seg>')
_MAX_MEMBER_BYTES = 2 << 30


class Subset(NamedTuple):
    """One corpus of a split, with the paths of its German and its English file."""

    split: str
    name: str
    members: tuple[str, str]


def make_subset(split: str, name: str, stem: str) -> Subset:
    """Returns a subset whose two files are named `stem`.de and `stem`.en."""
    return Subset(split, name, (f"{stem}.de", f"{stem}.en"))


ARCHIVES = {
    "training-parallel-europarl-v7.tgz": [
        make_subset("train", "europarl_v7", "training/europarl-v7.de-en")
    ],
    "training-parallel-commoncrawl.tgz": [make_subset("train", "commoncrawl", "commoncrawl.de-en")],
    "training-parallel-nc-v12.tgz": [
        make_subset("train", "newscommentary_v12", "training/news-commentary-v12.de-en")
    ],
    "rapid2016.tgz": [make_subset("train", "rapid_2016", "rapid2016.de-en")],
    "dev.tgz": [
        make_subset("validation", "newstest2013", "dev/newstest2013"),
        Subset(
            "test",
            "newstest2014",
            ("dev/newstest2014-deen-src.de.sgm", "dev/newstest2014-deen-ref.en.sgm"),
        ),
    ],
}
PUBLISHED = [subset for subsets in ARCHIVES.values() for subset in subsets]


def in_folder(folder: Path) -> Read:
    """Returns a function that reads members that have been unpacked into a folder."""
    return lambda member: ((folder / member).read_bytes(), folder / member)


def in_archives(archives: Sequence[Path]) -> Read:
    """Returns a function that reads members from the archives, given in the order of ARCHIVES.

    Each archive is read once, and nothing is unpacked to disk.
    """
    unclaimed_members: dict[str, tuple[bytes, object]] = {}

    def read(member: str) -> tuple[bytes, object]:
        for archive, subsets in zip(archives, ARCHIVES.values(), strict=True):
            members = [name for subset in subsets for name in subset.members]
            if member in members and member not in unclaimed_members:
                unclaimed_members.update(_members(archive, members))
        return unclaimed_members.pop(member)

    return read


def _members(archive: Path, names: Sequence[str]) -> dict[str, tuple[bytes, object]]:
    """Returns the content and origin of each named member, from one pass over the archive."""
    contents: dict[str, tuple[bytes, object]] = {}
    try:
        with archive.open("rb") as file, tar.opened(file) as entries:
            for entry in entries:
                name = entry.name.removeprefix("./")
                if name in names and entry.isreg():
                    if entry.size > _MAX_MEMBER_BYTES:
                        raise tar.DamagedError(f"{name} is over the limit of 2 GiB")
                    contents[name] = tar.read(entries, entry), f"{name} in {archive}"
    except (tar.DamagedError, OSError) as error:
        raise UsageError(
            f"{archive} is cut off or damaged: {error}. Delete it, and get it again."
        ) from None
    for name in names:
        if name not in contents:
            raise UsageError(f"{archive} lacks {name}. Get the published archive.")
    return contents


def from_texts(split: str, subsets: Sequence[Subset], read: Read) -> list[Pair]:
    """Returns a split's pairs from text files, in the order that tensorflow-datasets gives them.

    TFDS sorts examples by the MD5 of their keys, cuts them into shards, and reads the shards in
    turns. A pair with an empty side is dropped.
    """
    pairs: list[Pair] = []
    hashes = bytearray()
    for subset in (subset for subset in subsets if subset.split == split):
        sides, origins, earlier_count = [], [], len(pairs)
        for member in subset.members:
            content, origin = read(member)
            sides.append(_sentences(content, origin, member.endswith(".sgm")))
            origins.append(origin)
        german, english = sides
        if any(german[len(english) :]) or any(english[len(german) :]):
            raise UsageError(
                f"{origins[0]} has {len(german):,} sentences, but {origins[1]} has "
                f"{len(english):,}. Each must be the translation of the other, line by line."
            )
        for line, pair in enumerate(zip(german, english, strict=False)):
            if all(pair):
                pairs.append(pair)
                key = f"{split}{subset.name}/0/{line}".encode()
                hashes += hashlib.md5(key, usedforsecurity=False).digest()
        if len(pairs) == earlier_count or not all(any(map(str.strip, side)) for side in sides):
            raise UsageError(f"{origins[0]} and {origins[1]} hold no pair. Get them again.")
    stored_order = np.argsort(np.frombuffer(hashes, "S16"))
    shards = shuffling.equal_files(len(pairs), _TRAIN_SHARDS if split == "train" else 1)
    return [pairs[n] for n in stored_order[shuffling.in_turns(shards, _BLOCK)].tolist()]


def _sentences(content: bytes, origin: object, is_sgm: bool) -> list[str]:
    """Returns the sentences of a file: its lines, or the text of its segments if it is SGML."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{origin}, line {line:,}: it is not UTF-8. Save it as UTF-8.") from None
    # The published files have stray carriage returns, which end no line.
    newline_count = text.count("\n")
    newline = "\r" if not newline_count else "\r\n" if text.count("\r\n") == newline_count else "\n"
    lines = text.removesuffix(newline).split(newline) if text else []
    return [match[1] for match in map(_SEGMENT.search, lines) if match] if is_sgm else lines


def from_records(shards: Mapping[Path, int]) -> list[Pair]:
    """Returns the pairs of TFDS shards, taking the shards in turns as tensorflow-datasets does."""
    pairs = parse_shards(shards, _pair)
    edges = itertools.pairwise(itertools.accumulate(shards.values(), initial=0))
    order = shuffling.in_turns([np.arange(*bounds) for bounds in edges], _BLOCK)
    return [pairs[n] for n in order.tolist()]


def _pair(example: tfrecord.Example) -> Pair:
    german, english = example.strings("de"), example.strings("en")
    if len(german) != 1 or len(english) != 1:
        raise ValueError("it must have one text in 'de', and one in 'en'")
    return str(german[0], "utf-8"), str(english[0], "utf-8")
