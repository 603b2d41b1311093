"""A place that holds data: a local path, or one in a bucket."""

import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeAlias

from algoperf import errors
from algoperf.errors import UsageError
from algoperf.storage.bucket import Bucket, ObjectInfo


@dataclass(frozen=True)
class BucketPath:
    """The part of `pathlib.Path` that reading a data set needs."""

    bucket: Bucket
    key: str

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
        return self.bucket.listings([self.key])[0]

    def is_dir(self) -> bool:
        return any(self.listing())

    def is_file(self) -> bool:
        return "" in self.listing()

    def iterdir(self) -> Iterator["BucketPath"]:
        return (self / name for name in self.listing() if name)

    def open(self, mode: str = "rb") -> BinaryIO:
        """Downloads all of it."""
        if mode != "rb" or (blob := self.listing().get("")) is None:
            raise FileNotFoundError(f"{self} is no object that can be opened with {mode!r}")
        download = self.bucket.download(self.key, blob)
        content = download.future.result()
        return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)


Location: TypeAlias = Path | BucketPath


def names_in(folder: Location) -> list[str]:
    """Sorted. None if it is not a folder."""
    if isinstance(folder, BucketPath):
        return sorted(filter(None, folder.listing()))
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise UsageError(f"{folder} cannot be listed: {error.strerror}.") from None


def require_folder(folder: Location, what: str, advice: str = "") -> None:
    if isinstance(folder, Path):
        errors.require_folder(folder, what, advice)
    elif not folder.is_dir():
        raise UsageError(f"{what} {folder} has no objects below it. {advice}".rstrip())
