"""Keeps the old names `Objects` and `BucketError` importable from here."""

from algoperf.storage.bucket import BucketError
from algoperf.storage.paths import BucketPath

__all__ = ["BucketError", "Objects"]


class Objects(BucketPath):
    """`Objects(url)` is the old spelling of `BucketPath.from_url(url)`."""

    def __init__(self, url: str) -> None:
        path = BucketPath.from_url(url)
        super().__init__(path.bucket, path.key)
