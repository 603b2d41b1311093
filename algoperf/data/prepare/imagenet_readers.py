"""Reads the images and labels in one shard of ImageNet, in each format that can be converted.

A reader raises `ValueError` if its shard is damaged. It hands each image's bytes to `keep` at
once, so that a shard need not fit in memory.
"""

import collections
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from algoperf import wire
from algoperf.data.formats import tar, tfrecord
from algoperf.data.images import encoded, listing
from algoperf.data.layouts.classes import SYNSET, Label, synset_in, synset_suffix

_ROWS_AT_ONCE = 64
_MAX_LABEL_BYTES = 64


class Place(NamedTuple):
    """Says where an image's bytes can be read again."""

    offset: int | None  # This is its place in the shard. If it is None, it has a file of its own.
    size: int
    number: int  # This counts the shard's images from 0, and is the name of that file.


class RawImage(NamedTuple):
    """One image of a shard."""

    name: str  # It is empty if the shard does not give one.
    label: Label  # A number counts from 0, whatever the format counts from.
    synset: str | None
    place: Place


# This takes an image's name, its bytes and, if they lie unchanged in the shard, their offset.
Keep: TypeAlias = Callable[[str, bytes, int | None], Place]


def _parquet(path: Path, keep: Keep) -> Iterator[RawImage]:
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path, page_checksum_verification=True) as file:
            schema = file.schema_arrow
            if not {"image", "label"} <= set(schema.names):
                raise ValueError(f"its columns are {schema.names}, and not `image` and `label`")
            synsets = _hugging_face_synsets(schema.metadata or {})
            for batch in file.iter_batches(_ROWS_AT_ONCE, columns=["image", "label"]):
                for row in batch.to_pylist():
                    image = row["image"]
                    image = image if isinstance(image, dict) else {"bytes": image}
                    name, label = str(image.get("path") or ""), row["label"]
                    if not isinstance(image.get("bytes"), bytes):
                        raise ValueError(f"the image {name!r} is not embedded in it")
                    synset = synsets.get(label) if isinstance(label, int) else None
                    place = keep(name, image["bytes"], None)
                    yield RawImage(name, label, synset or synset_in(name), place)
    except pyarrow.ArrowException as error:
        raise ValueError(str(error).rstrip(". ")) from None


def _hugging_face_synsets(metadata: dict[bytes, bytes]) -> dict[int, str]:
    """Returns the synset of each label, if a parquet file's metadata names its classes so."""
    try:
        names = json.loads(metadata[b"huggingface"])["info"]["features"]["label"]["names"]
        return dict(enumerate(names)) if all(map(SYNSET.fullmatch, names)) else {}
    except (KeyError, TypeError, ValueError, RecursionError):
        return {}


def _tar(path: Path, keep: Keep) -> Iterator[RawImage]:
    """Reads a tar in which each image has a .cls member, or else its synset at its name's end.

    WebDataset's own reader is not used, since it needs an image and its label to be neighbours.
    """
    images, labels = collections.defaultdict(list), collections.defaultdict(list)
    try:
        with path.open("rb") as file, tar.opened(file) as archive:
            is_plain = archive.fileobj is file
            for entry in archive:
                key, _, suffix = entry.name.rpartition(".")
                parts = [part for part in entry.name.split("/") if part != "."]
                if entry.isdir() or any(map(listing.is_litter, parts)):
                    continue
                is_label = suffix.lower() == "cls"
                if not (is_label or listing.is_image(parts[-1])):
                    continue
                limit = _MAX_LABEL_BYTES if is_label else encoded.MAX_BYTES
                if not entry.isreg() or entry.issparse() or entry.size > limit:
                    raise ValueError(f"{entry.name!r} is a link, or has over {limit:,} bytes")
                content = tar.read(archive, entry)
                if is_label:
                    text = content.decode(errors="replace").strip()
                    labels[key].append(
                        text if SYNSET.fullmatch(text) else _number(text, entry.name)
                    )
                else:
                    offset = entry.offset_data if is_plain else None
                    images[key].append((entry.name, keep(entry.name, content, offset)))
    except tar.DamagedError as error:
        raise ValueError(str(error)) from None
    for key in images | labels:
        key_labels = labels[key] or [
            synset for name, _ in images[key] if (synset := synset_suffix(name))
        ]
        if len(key_labels) != len(images[key]):
            raise ValueError(f"{key!r} does not have both an image and a .cls member")
        for (name, place), label in zip(images[key], key_labels, strict=True):
            yield RawImage(name, label, synset_in(name), place)


def _number(text: str, name: str) -> int:
    if not text.removeprefix("-").isdecimal():
        raise ValueError(f"{name!r} holds {text!r}, which is not a label")
    return int(text)


def _cloud_tpu(path: Path, keep: Keep) -> Iterator[RawImage]:
    keys = "image/encoded", "image/class/label", "image/filename"
    for image in _records(path, keep, *keys):
        if not isinstance(image.label, int) or image.label < 1:
            raise ValueError(
                f"it has the label {image.label}, but the Cloud TPU guide's labels count from 1"
            )
        yield image._replace(label=image.label - 1)


def _tfrecord(path: Path, keep: Keep) -> Iterator[RawImage]:
    return _records(path, keep, "image", "label", "file_name")


def _records(path: Path, keep: Keep, *keys: str) -> Iterator[RawImage]:
    with path.open("rb") as file:
        for record in tfrecord.stream(file):
            yield _from_record(record, file.tell() - len(record), keep, *keys)


def _array_record(path: Path, keep: Keep) -> Iterator[RawImage]:
    from array_record.python.array_record_module import ArrayRecordReader

    try:
        reader: Any = ArrayRecordReader(str(path))
        count = reader.num_records()
        for start in range(0, count, _ROWS_AT_ONCE):
            for payload in reader.read(list(range(start, min(start + _ROWS_AT_ONCE, count)))):
                yield _from_record(wire.record(payload), None, keep, "image", "label", "file_name")
        reader.close()  # A file that could not be opened reads as empty, and raises only here.
    except RuntimeError as error:
        raise ValueError(str(error).partition("\n")[0]) from None


def _from_record(record: bytes, offset: int | None, keep: Keep, *keys: str) -> RawImage:
    """Parses a record that starts at `offset`. The keys are those of its image, label and name."""
    image_key, label_key, name_key = keys
    example = tfrecord.Example(record)
    images, labels = example.strings(image_key), example.integers(label_key)
    if len(images) != 1 or len(labels) != 1:
        raise ValueError(f"a record must have one {image_key!r} of bytes, and one {label_key!r}")
    name, synset = (
        b"".join(example.strings(key)).decode(errors="replace")
        for key in (name_key, "image/class/synset")
    )
    image = bytes(images[0])
    place = keep(name, image, None if offset is None else offset + record.index(image))
    return RawImage(name, labels[0], synset_in(synset) or synset_in(name), place)


class Reader(NamedTuple):
    """Says how the shards of one format are read."""

    read: Callable[[Path, Keep], Iterator[RawImage]]
    packages: tuple[str, ...] = ()
    has_offsets: bool = False  # Whether its images usually lie unchanged in the shard.


READERS = {
    "parquet": Reader(_parquet, ("pyarrow",)),
    "named_tar": Reader(_tar),
    "webdataset": Reader(_tar, has_offsets=True),
    "cloud_tpu": Reader(_cloud_tpu, has_offsets=True),
    "tfrecord": Reader(_tfrecord, has_offsets=True),
    "array_record": Reader(_array_record, ("array_record",)),
}
