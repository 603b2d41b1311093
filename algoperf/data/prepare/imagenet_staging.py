"""Reads ImageNet's raw shards once, so that their images can then be fetched in any order.

Each shard gets a folder in a scratch folder, with a file for each image and, written last, a list
of them. A later try reads only the shards that have no such list, or that have changed.
"""

import contextlib
import hashlib
import json
import os
import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import UnidentifiedImageError

from algoperf.data.images import encoded
from algoperf.data.images.encoded import EncodedImage
from algoperf.data.layouts import classes
from algoperf.data.layouts.classes import Label
from algoperf.data.layouts.shards import ShardLayout
from algoperf.data.prepare.common import Meter
from algoperf.data.prepare.imagenet_readers import READERS, Place, RawImage
from algoperf.data.prepare.imagenet_shards import Images
from algoperf.errors import UsageError
from algoperf.storage.files import write_json
from algoperf.storage.paths import Location

FORMAT_VERSION = 1


@dataclass(frozen=True)
class StagedShard:
    """The images of one raw shard, and the folder with those that were copied out of it."""

    path: Location
    folder: Path
    images: list[RawImage]

    def locate(self, place: Place, label: int) -> EncodedImage:
        path = self.path if place.offset is not None else f"{self.folder}/{place.number}"
        return EncodedImage(os.fsencode(str(path)), None, place.offset or 0, place.size, label)


def stamp_of(path: Location) -> tuple[int, int | str]:
    """Returns a shard's size, and a value that changes whenever the shard does."""
    if isinstance(path, Path):
        status = path.stat()
        return status.st_size, status.st_mtime_ns
    info = path.listing().get("")
    return (info.size, info.tag) if info else (0, "")


@dataclass(frozen=True, kw_only=True)
class Staging:
    """Stages the shards of one layout."""

    layout: ShardLayout
    scratch: Path
    copies_all: bool  # If false, an image that lies unchanged in a local shard is left there.
    _has_ended: threading.Event = field(default_factory=threading.Event)

    def run(self, threads: int, meter: Meter) -> dict[str, list[StagedShard]]:
        """Stages all shards in parallel. When one fails, the others stop at their next image."""
        count = sum(map(len, self.layout.splits.values()))
        advance = meter(f"Reading {self.layout.name}", count, "files")
        with ThreadPoolExecutor(threads) as pool:
            try:
                futures = {
                    split: [pool.submit(self._stage, path) for path in paths]
                    for split, paths in self.layout.splits.items()
                }
                for future in as_completed(f for group in futures.values() for f in group):
                    future.result()
                    advance(1)
            finally:
                self._has_ended.set()
                pool.shutdown(cancel_futures=True)
        return {split: [future.result() for future in group] for split, group in futures.items()}

    def _stage(self, path: Location) -> StagedShard:
        folder = self.scratch / hashlib.sha256(os.fsencode(str(path.absolute()))).hexdigest()[:16]
        index, stamp = folder / "images.json", [FORMAT_VERSION, *stamp_of(path)]
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(index.read_bytes())
            images = [RawImage(*row[:3], Place(*row[3])) for row in stored["images"]]  # type: ignore[call-arg]
            copies = (image.place for image in images if image.place.offset is None)
            if stored["stamp"] == stamp and all(
                os.path.getsize(folder / str(place.number)) == place.size for place in copies
            ):
                return StagedShard(path, folder, images)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        if isinstance(path, Path):
            images = self._read(path, path, folder)
        else:
            with path.open("rb") as remote, (folder / "shard").open("wb") as copy:
                shutil.copyfileobj(remote, copy)
            images = self._read(path, folder / "shard", folder)
            (folder / "shard").unlink()
        write_json(index, {"stamp": stamp, "images": images})
        return StagedShard(path, folder, images)

    def _read(self, path: Location, local_path: Path, folder: Path) -> list[RawImage]:
        """Reads a shard from `local_path`, and checks its images and its labels."""
        count = 0

        def keep(name: str, content: bytes, offset: int | None) -> Place:
            nonlocal count
            if self._has_ended.is_set():
                raise CancelledError
            try:
                if len(content) > encoded.MAX_BYTES:
                    raise ValueError(f"it is over the limit of {encoded.MAX_BYTES >> 20} MiB")
                encoded.check_whole(content)
            except encoded.READ_ERRORS as error:
                reason = (
                    "it is not an image" if isinstance(error, UnidentifiedImageError) else error
                )
                raise ValueError(f"its image {name or count!r:.200} is damaged: {reason}") from None
            place = Place(None if self.copies_all else offset, len(content), count)
            count += 1
            if place.offset is None:
                _write(folder / str(place.number), content)
            return place

        try:
            images = list(READERS[self.layout.format].read(local_path, keep))
            if (expected := self.layout.lengths.get(path.name, count)) != count:
                raise ValueError(f"its index gives it {expected:,} images, but it has {count:,}")
            if unlabelled := next((image for image in images if not _is_label(image.label)), None):
                name = unlabelled.name or unlabelled.place.number
                raise ValueError(f"its image {name!r:.200} has no valid label: {unlabelled.label}")
        except (OSError, ValueError) as error:
            raise UsageError(
                f"{path} cannot be converted: {error}. Restore it, and run the command again: it "
                "goes on where it stopped."
            ) from None
        return images


def _is_label(value: object) -> bool:
    return value >= 0 if type(value) is int else isinstance(value, str)


def _write(path: Path, content: bytes) -> None:
    """Writes a file. A failure is no `OSError`, which a reader would blame on its shard."""
    try:
        path.write_bytes(content)
    except OSError as error:
        raise UsageError(
            f"{path} cannot be written: {error.strerror}. Mend that, and run the command again: it "
            "goes on where it stopped."
        ) from None


def images_of(
    shards: Sequence[StagedShard], class_of: Callable[[Label], str], labels: Mapping[str, int]
) -> Images:
    """Returns a split's images in the order that class folders give them."""
    rows = [
        (
            class_of(image.label),
            classes.original_name(image.name) or f"{number:05}_{image.place.number:07}.JPEG",
            number,
            image.place.number,
            image.place,
        )
        for number, shard in enumerate(shards)
        for image in shard.images
    ]
    rows.sort()

    def fetch(indices: np.ndarray) -> list[EncodedImage]:
        chosen = (rows[index] for index in indices)
        return [shards[shard].locate(place, labels[name]) for name, _, shard, _, place in chosen]

    return Images(
        names=[os.fsencode(f"{row[0]}/{row[1]}") for row in rows],
        fetch=fetch,
        sizes=np.array([row[-1].size for row in rows], np.int64),
    )
