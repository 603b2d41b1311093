"""Lists class folders, and keeps an index so that a million files are listed only once."""

import contextlib
import hashlib
import json
import os
import random
import time
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from absl import logging

from algoperf.data.options import InputOptions
from algoperf.errors import UsageError
from algoperf.storage.files import replacing_bytes
from algoperf.storage.paths import BucketPath, Location

FORMAT_VERSION = 1

# The index's entry for one class folder. It has the names of the "files", and a "stamp" that shows
# whether the entry is still current. In a bucket, it also has the files' "sizes" and "tags".
# The entry of a class whose images are not in a folder of their own has their "paths" too.
Entry: TypeAlias = dict[str, Any]

_SUFFIXES = (".jpeg", ".jpg", ".png", ".bmp", ".webp")
_IGNORED_PREFIXES = (".", "__MACOSX", "@eaDir", "lost+found")
# A bucket's folders have no modification time, so its index is checked on a sample, and expires.
SAMPLED_CLASSES = 32
BUCKET_INDEX_SEC = 7 * 24 * 3600


def is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not name.startswith(".")


def is_litter(name: str) -> bool:
    """Tells whether a file or a folder is hidden, or is one that an operating system leaves."""
    return name.startswith(_IGNORED_PREFIXES)


def paths_of(name: str, entry: Entry) -> list[str]:
    """Returns the paths of a class's images, from the folder of their split."""
    return entry.get("paths") or [f"{name}/{file}" for file in entry["files"]]


def list_classes(folder: Location, options: InputOptions | None) -> dict[str, Entry]:
    """Returns the entry of each class folder, with the classes and their files sorted by name.

    Entries that are still current come from the index in the cache folder, which is then updated.
    Without `options`, no index is read or written.
    """
    if options is None:
        return _list(folder, {})
    name = hashlib.sha256(os.fsencode(str(folder.absolute()))).hexdigest()[:32]
    path = options.cache_dir / "indexes" / f"{name}.json"
    indexed = {} if options.verifying else _read_index(path)
    classes = _list(folder, indexed)
    if classes != indexed:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            index = {"format_version": FORMAT_VERSION, "folder": str(folder), "classes": classes}
            fields = json.dumps(index).encode().removeprefix(b"{")
            with replacing_bytes(path) as file:
                file.write(_checksum_line(fields) + fields)
        except OSError as error:
            message = (
                "The list of files in %s cannot be cached (%s), so the next run will list them "
                "again. --cache_dir chooses another folder for the cache."
            )
            logging.info(message, folder, error)
    return classes


def _list(folder: Location, indexed: dict[str, Entry]) -> dict[str, Entry]:
    if isinstance(folder, BucketPath):
        return _list_in_bucket(folder, indexed)
    return _list_on_disk(folder, indexed)


def _read_index(path: Path) -> dict[str, Entry]:
    """Returns the entries in an index, or none if it is missing, damaged or of another version."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        first_line, fields = file.readline(), file.read()
        if first_line == _checksum_line(fields):
            index = json.loads(first_line + fields)
            return index["classes"] if index["format_version"] == FORMAT_VERSION else {}
    return {}


def _checksum_line(fields: bytes) -> bytes:
    """Returns an index's first line, which opens its JSON with a checksum of all the rest."""
    return b'{"crc32": %d,\n' % zlib.crc32(fields)


def _list_on_disk(folder: Path, indexed: Mapping[str, Entry]) -> dict[str, Entry]:
    """Returns each class's entry, and lists only the folders that changed since being indexed."""
    classes = {}
    try:
        with os.scandir(folder) as entries:
            names = [
                entry.name for entry in entries if not is_litter(entry.name) and entry.is_dir()
            ]
        for name in sorted(names):
            stamp = _stamp(folder / name)
            if stamp and name in indexed and indexed[name]["stamp"] == stamp:
                classes[name] = indexed[name]
            else:
                files = sorted(filter(is_image, os.listdir(folder / name)))
                classes[name] = {"stamp": stamp, "files": files}
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be listed: {error.strerror}.") from None
    return classes


def _stamp(folder: Path) -> list[int] | None:
    """Returns a folder's inode and times, which change when a file is added or removed.

    It returns None if the folder changed so recently that another change could get the same time.
    """
    status = folder.stat()
    tick_ns = 20_000_000 if status.st_ctime_ns % 10**9 else 2 * 10**9
    is_settled = time.time_ns() - status.st_ctime_ns > tick_ns
    return [status.st_ino, status.st_mtime_ns, status.st_ctime_ns] if is_settled else None


def _list_in_bucket(folder: BucketPath, indexed: dict[str, Entry]) -> dict[str, Entry]:
    """Returns the index if it is recent and a random sample of it is right, or else lists anew."""
    children = folder.listing()
    names = sorted(name for name, info in children.items() if info is None and not is_litter(name))
    if len(names) > SAMPLED_CLASSES and names == list(indexed):
        listed_at = min(entry["stamp"] for entry in indexed.values())
        sample = _list_class_folders(folder, random.SystemRandom().sample(names, SAMPLED_CLASSES))
        is_unchanged = all(
            entry | {"stamp": 0} == indexed[name] | {"stamp": 0} for name, entry in sample.items()
        )
        if is_unchanged and time.time() - listed_at < BUCKET_INDEX_SEC:
            message = "Using the index of %s from %s. `algoperf data verify` renews it."
            logging.info(message, folder, time.ctime(listed_at))
            return indexed
    return _list_class_folders(folder, names)


def _list_class_folders(folder: BucketPath, names: Sequence[str]) -> dict[str, Entry]:
    """Lists these class folders of a bucket, all at once, and returns their entries."""
    classes = {}
    listings = folder.bucket.listings((folder / name).key for name in names)
    for name, listing in zip(names, listings, strict=True):
        objects = {file: info for file, info in sorted(listing.items()) if info and is_image(file)}
        classes[name] = {
            "stamp": time.time(),
            "files": list(objects),
            "sizes": [info.size for info in objects.values()],
            "tags": [info.tag for info in objects.values()],
        }
    return classes
