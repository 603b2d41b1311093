"""The objects below one prefix of a bucket, as whole files."""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from algoperf.storage import client
from algoperf.storage.files import draft_of

_AT_ONCE = 16


class BucketError(OSError):
    pass


class Objects:
    """Names are relative, with slashes."""

    def __init__(self, url: str) -> None:
        scheme, _, path = url.partition("://")
        self.prefix = "/".join(filter(None, path.split("/")))
        self.url = f"{scheme}://{self.prefix}"
        self._client = client.client(scheme)

    def names(self, folder: str = "") -> list[str]:
        """Of all objects below it, but for those that would be no plain path on a disk."""
        top = f"{self.prefix}/{folder}".rstrip("/")
        with self._named(folder, "listed"), contextlib.suppress(FileNotFoundError):
            keys = (key for key in self._client.find(top) if key.startswith(f"{top}/"))
            names = (key.removeprefix(f"{self.prefix}/") for key in keys)
            return [name for name in names if {"", ".", ".."}.isdisjoint(name.split("/"))]
        return []

    def children(self) -> list[str]:
        with self._named("", "listed"), contextlib.suppress(FileNotFoundError):
            return [
                key.rstrip("/").rpartition("/")[2] for key in self._client.ls(self.prefix, False)
            ]
        return []

    def read(self, name: str) -> bytes | None:
        with self._named(name, "read"), contextlib.suppress(FileNotFoundError):
            return self._client.cat_file(f"{self.prefix}/{name}")
        return None

    def download(self, names: Sequence[str], folder: Path) -> None:
        """One that has gone since it was listed is left out."""

        def one(name: str) -> None:
            if (content := self.read(name)) is not None:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                draft_of(folder / name).write_bytes(content)
                draft_of(folder / name).replace(folder / name)

        with ThreadPoolExecutor(_AT_ONCE) as threads:
            list(threads.map(one, names))

    def write(self, name: str, content: bytes) -> None:
        with self._named(name, "written"):
            self._client.pipe_file(f"{self.prefix}/{name}", content)

    def remove(self, name: str) -> None:
        with self._named(name, "removed"), contextlib.suppress(FileNotFoundError):
            self._client.rm_file(f"{self.prefix}/{name}")

    @contextlib.contextmanager
    def _named(self, name: str, action: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # The clients have no common base class.
            reason = f"{type(error).__name__}: {error}".rstrip(". ")
            raise BucketError(
                f"{self.url}/{name} cannot be {action}: {reason}. Check that the bucket exists, "
                "your credentials and the network."
            ) from None
