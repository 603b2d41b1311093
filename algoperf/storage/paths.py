"""Paths that name a file or a folder, on a local disk or in a bucket."""

import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeAlias

from algoperf import errors
from algoperf.errors import UsageError
from algoperf.storage.bucket import Bucket, Download, ObjectInfo


@dataclass(frozen=True)
class BucketPath:
    """An object or a folder in a bucket.

    It has the methods of `pathlib.Path` that the readers of data sets use, so they work with both.
    The methods from `object_names` on treat it as a folder of whole files, such as an experiment.
    """

    bucket: Bucket
    key: str  # The bucket's name and the path within it, as in `bucket/a/b`.

    @classmethod
    def from_url(cls, url: str, **bucket_options: Any) -> Self:
        """Parses a URL such as `gs://bucket/a/b`. The options are those of `Bucket`."""
        scheme, _, path = url.partition("://")
        return cls(Bucket(scheme, **bucket_options), "/".join(filter(None, path.split("/"))))

    def __str__(self) -> str:
        return f"{self.bucket.scheme}://{self.key}"

    def __truediv__(self, name: str) -> "BucketPath":
        return self if name == "." else BucketPath(self.bucket, f"{self.key}/{name}")

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    def absolute(self) -> "BucketPath":
        return self

    def listing(self) -> dict[str, ObjectInfo | None]:
        """Returns what this folder holds, by name, with None for each subfolder.

        If the path is an object, the listing has that object under the empty name.
        """
        return self.bucket.listings([self.key])[0]

    def is_dir(self) -> bool:
        return any(self.listing())

    def is_file(self) -> bool:
        return "" in self.listing()

    def iterdir(self) -> Iterator["BucketPath"]:
        return (self / name for name in self.listing() if name)

    def open(self, mode: str = "rb") -> BinaryIO:
        """Downloads the whole object, and opens it for reading."""
        if mode != "rb" or (info := self.listing().get("")) is None:
            raise FileNotFoundError(f"{self} is not an object that can be opened in mode {mode!r}")
        content = self.start_download(info).result()
        return content.open("rb") if isinstance(content, Path) else io.BytesIO(content[:])

    def start_download(self, info: ObjectInfo, span: range | None = None) -> Download:
        """Starts to download this object in the background, or only the bytes in `span`."""
        return self.bucket.start_download(self.key, info, span)

    def object_names(self, subfolder: str = ".") -> list[str]:
        """Returns the names of all objects at any depth of `subfolder`, relative to this folder.

        Names with an empty part, `.` or `..` are left out, as they are not safe paths on a disk.
        """
        top = (self / subfolder).key
        keys = (key for key in self.bucket.find(top) if key.startswith(f"{top}/"))
        names = (key.removeprefix(f"{self.key}/") for key in keys)
        return [name for name in names if {"", ".", ".."}.isdisjoint(name.split("/"))]

    def read(self, name: str) -> bytes | None:
        """Returns the content of an object in this folder, or None if it is missing."""
        return self.bucket.read((self / name).key)

    def write(self, name: str, content: bytes) -> None:
        """Creates or replaces an object in this folder."""
        self.bucket.write((self / name).key, content)

    def upload(self, name: str, file: BinaryIO) -> None:
        """Creates or replaces an object in this folder, with all of an open file on the disk."""
        self.bucket.upload((self / name).key, file)

    def remove(self, name: str) -> None:
        """Removes an object from this folder, if it exists."""
        self.bucket.remove((self / name).key)

    def copy_to_disk(self, names: Sequence[str], folder: Path) -> None:
        """Copies these objects into a local folder, skipping any that no longer exist."""
        self.bucket.copy_to_disk({(self / name).key: folder / name for name in names})

    def fetch(self, name: str, folder: Path) -> None:
        """Copies one object, which may be large, into a local folder, if the object exists."""
        if info := (self / name).listing().get(""):
            self.bucket.fetch((self / name).key, info, folder / name)


Location: TypeAlias = Path | BucketPath


def names_in(folder: Location) -> list[str]:
    """Returns the sorted names in a folder, or an empty list if it is not a folder."""
    if isinstance(folder, BucketPath):
        return sorted(filter(None, folder.listing()))
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise UsageError(f"{folder} cannot be listed: {error.strerror}.") from None


def require_folder(folder: Location, what: str, advice: str = "") -> None:
    """Raises `UsageError` unless the folder exists. `what` names it, and is usually a flag."""
    if isinstance(folder, Path):
        errors.require_folder(folder, what, advice)
    elif not folder.is_dir():
        raise UsageError(f"{what} {folder} has no objects below it. {advice}".rstrip())
