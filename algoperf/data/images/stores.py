"""Finds a split's encoded images, which are in files or in shards, on disk or in a bucket."""

import abc
import functools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from algoperf.data.formats import tfrecord
from algoperf.data.images.encoded import IN_RECORD, WHOLE_FILE, EncodedImage, ExcerptPath
from algoperf.data.images.listing import Entry, paths_of
from algoperf.data.pipeline.request import Ready, Request
from algoperf.data.pipeline.samplers import LANES
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.source import checksum_of
from algoperf.errors import UsageError
from algoperf.storage.bucket import Download, ObjectInfo
from algoperf.storage.paths import BucketPath, Location
from algoperf.storage.spill import SpillFile

_FILES_AHEAD = 512
_FILES_MEASURED = 256


class ImageStore(abc.ABC):
    """The encoded images of one split, by index. `Source` explains the last two attributes."""

    layout: str  # How the images are stored, in words for the trial's records.
    folder: Location
    examples_ahead = 0
    shard_ends: np.ndarray | None = None

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def checksum(self) -> int:
        """Returns a checksum of how the examples are laid out, and of some of the files' sizes."""

    @abc.abstractmethod
    def request(self, indices: np.ndarray) -> Request[list[EncodedImage]]:
        """Asks for these images. In a bucket, this starts their downloads."""


def _sample(files: int) -> slice:
    """Returns a slice that picks at most `_FILES_MEASURED` evenly spaced files."""
    return np.s_[:: 1 + files // _FILES_MEASURED]


def _file_size(path: bytes) -> int:
    """Returns a file's size, or 0 if that fails. Reading the file will report the problem."""
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


def _downloaded(file: EncodedImage, download: Download | None, pool: WorkerPool) -> EncodedImage:
    """Waits for a file's download, if it has one, and returns where its bytes now are."""
    if download is None:
        return file
    content = pool.wait(download)
    if isinstance(content, Path):
        return file._replace(path=os.fsencode(content), copy_of=file.path)
    return file._replace(content=content[:], size=len(content))


class FileStore(ImageStore):
    """Images that are stored one to a file, usually in a folder for each class."""

    layout = "class folders"

    def __init__(
        self, folder: Location, classes: Mapping[str, Entry], labels: Mapping[str, int]
    ) -> None:
        self.folder = folder.absolute()
        self._prefix = os.fsencode(f"{self.folder}/")
        nonempty = {name: entry for name, entry in classes.items() if entry["files"]}
        # The names are in an array, since the garbage collector would walk a list of a million.
        self.names = np.concatenate(
            [
                np.array([os.fsencode(path) for path in paths_of(name, entry)])
                for name, entry in nonempty.items()
            ]
        )
        counts = [len(entry["files"]) for entry in nonempty.values()]
        self._labels = np.repeat([labels[name] for name in nonempty], counts).astype(np.int32)
        if isinstance(folder, BucketPath):
            self.examples_ahead = _FILES_AHEAD
            self._sizes = np.concatenate([entry["sizes"] for entry in nonempty.values()])
            self._tags = np.concatenate(
                [np.array(entry["tags"], bytes) for entry in nonempty.values()]
            )

    def __len__(self) -> int:
        return len(self._labels)

    def sizes(self) -> np.ndarray:
        return self._sizes_of(np.s_[:])

    def checksum(self) -> int:
        return checksum_of(self.names, self._labels, self._sizes_of(_sample(len(self))))

    def _sizes_of(self, files: slice) -> np.ndarray:
        if isinstance(self.folder, BucketPath):
            return self._sizes[files].astype(np.int64)
        return np.array(
            [_file_size(self._prefix + name) for name in self.names[files].tolist()], np.int64
        )

    def request(self, indices: np.ndarray) -> Request[list[EncodedImage]]:
        pairs = zip(self.names[indices].tolist(), self._labels[indices].tolist(), strict=True)
        examples = [
            EncodedImage(self._prefix + name, None, 0, WHOLE_FILE, label) for name, label in pairs
        ]
        if not isinstance(folder := self.folder, BucketPath):
            return Ready(examples)
        downloads = [
            folder.bucket.start_download(
                f"{folder.key}/{os.fsdecode(self.names[i])}",
                ObjectInfo(int(self._sizes[i]), self._tags[i].decode()),
            )
            for i in indices.tolist()
        ]
        return _FileRequest(examples, downloads)


@dataclass
class _FileRequest(Request[list[EncodedImage]]):
    """Image files in a bucket, each of which has a download of its own."""

    files: list[EncodedImage]
    downloads: list[Download]

    def wait(self, pool: WorkerPool) -> list[EncodedImage]:
        pairs = zip(self.files, self.downloads, strict=True)
        return [_downloaded(file, download, pool) for file, download in pairs]


class ShardStore(ImageStore):
    """Images that are stored as records in TFRecord shards.

    `lengths` counts each shard's records, and `seek_bytes` the bytes that its seek points take.
    """

    layout = "TFDS records"

    def __init__(
        self,
        folder: Location,
        names: Sequence[str],
        lengths: Sequence[int],
        seek_bytes: Mapping[str, int],
    ) -> None:
        self.folder = folder.absolute()
        self._names = names
        paths = (os.fsencode(str(self.folder / name)) for name in names)
        self._files = [EncodedImage(path, None, 0, WHOLE_FILE, IN_RECORD) for path in paths]
        self._lengths = lengths
        self._seek_bytes = np.array([seek_bytes.get(name, 0) for name in names], np.int64)
        self._starts = np.cumsum([0, *lengths])
        self._boundaries: dict[int, np.ndarray] = {}
        self.shard_ends = self._starts[1:]
        if isinstance(folder, BucketPath):
            self._listing = folder.listing()
            # `TrainSampler` reads LANES shards side by side. They all end at about the same time,
            # so all of their successors must be downloading by then.
            self.examples_ahead = max(_FILES_AHEAD, int(0.9 * LANES * len(self) / len(names)))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def checksum(self) -> int:
        sample = _sample(len(self._names))
        if isinstance(self.folder, BucketPath):
            sizes = [
                info.size if (info := self._listing.get(name)) else 0
                for name in self._names[sample]
            ]
        else:
            sizes = [_file_size(file.path) for file in self._files[sample]]
        return checksum_of(self._starts, np.array(sizes, np.int64) - self._seek_bytes[sample])

    def request(self, indices: np.ndarray) -> Request[list[EncodedImage]]:
        shards = np.searchsorted(self._starts, indices, "right") - 1
        downloads = {shard: self._download(shard) for shard in dict.fromkeys(shards.tolist())}
        return _RecordRequest(self, shards, indices - self._starts[shards], downloads)

    def _download(self, shard: int) -> Download | None:
        if not isinstance(self.folder, BucketPath):
            return None
        # A shard that is not listed is requested anyway, so that the read reports it as missing.
        placeholder = ObjectInfo(1, "")
        info = self._listing.get(self._names[shard]) or placeholder
        return (self.folder / self._names[shard]).start_download(info)

    def open_shard(
        self, shard: int, download: Download | None, pool: WorkerPool
    ) -> tuple[EncodedImage, SpillFile | None, np.ndarray]:
        """Waits for a shard, and returns it with the byte offsets between its records.

        Between the two comes the temporary file that has the shard's bytes, if there is one.
        """
        file, content = self._files[shard], download and pool.wait(download)
        spill_file = content if isinstance(content, SpillFile) else None
        if spill_file is None:
            file = _downloaded(file, download, pool)
        if shard not in self._boundaries:
            self._boundaries[shard] = _record_boundaries(file, spill_file, self._lengths[shard])
        return file, spill_file, self._boundaries[shard]


@dataclass
class _RecordRequest(Request[list[EncodedImage]]):
    """Records in shards. In a bucket, each shard that holds any of them is downloaded whole."""

    store: ShardStore
    shards: np.ndarray  # The shard of each example.
    records: np.ndarray  # The position of each example within its shard.
    downloads: dict[int, Download | None]  # By shard, with None for a shard on a local disk.

    def wait(self, pool: WorkerPool) -> list[EncodedImage]:
        open_shards = {
            shard: self.store.open_shard(shard, download, pool)
            for shard, download in self.downloads.items()
        }
        examples = []
        for shard, record in zip(self.shards.tolist(), self.records.tolist(), strict=True):
            (path, content, _, _, _, copy_of), spill_file, boundaries = open_shards[shard]
            start, end = boundaries[record : record + 2].tolist()
            size = end - start
            if spill_file is not None:  # It has no path by which a decoder could open it.
                path, content, start = ExcerptPath.of(path, start), spill_file[start:end], 0
            examples.append(EncodedImage(path, content, start, size, IN_RECORD, copy_of))
        return examples


def _record_boundaries(
    shard: EncodedImage, spill_file: SpillFile | None, expected: int
) -> np.ndarray:
    """Returns the byte offsets between a shard's records, of which there must be `expected`."""
    try:
        if (content := spill_file or shard.content) is not None:
            return tfrecord.boundaries(
                lambda count, at: content[at : at + count], len(content), expected
            )
        with open(os.open(shard.path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file:
            read, size = functools.partial(os.pread, file.fileno()), os.fstat(file.fileno()).st_size
            return tfrecord.boundaries(read, size, expected)
    except (OSError, ValueError) as error:
        raise UsageError(f"The shard {shard.name} cannot be read: {error}. Restore it.") from None
