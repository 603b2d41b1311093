"""The options that say where a data set is and how to read it."""

import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from algoperf.data.pipeline import resources
from algoperf.errors import UsageError
from algoperf.storage import client
from algoperf.storage.bucket import DEFAULT_TIMEOUT_SEC
from algoperf.storage.disk_cache import DiskCache
from algoperf.storage.paths import BucketPath, Location

GIB = 1 << 30


def default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "algoperf")


def _default_eval_cache_bytes() -> int:
    """Returns a quarter of the memory, up to the 16 GiB that all ImageNet's eval crops take."""
    return min(16 * GIB, resources.usable_memory_bytes() // 4)


@dataclass(frozen=True, kw_only=True)
class InputOptions:
    """Settings that change how fast batches arrive, and never what they hold."""

    workers: int = field(default_factory=resources.default_worker_count)
    prefetch_batches: int = 2
    transfer_threads: int = 1
    decoder: str = "auto"
    eval_cache_bytes: int = field(default_factory=_default_eval_cache_bytes)
    cache_dir: Path = field(default_factory=default_cache_dir)
    disk_cache_bytes: int = 0
    bucket_timeout_sec: float = DEFAULT_TIMEOUT_SEC
    # `algoperf data verify` sets this. No cached index is then trusted, and opening the data skips
    # its own checks, so that each damaged file is reported when it is read.
    verifying: bool = False

    def locate(self, place: Path | str) -> Location:
        """Turns a local path or a bucket's URL into a path that is read with these options."""
        if not client.is_url(place):
            return Path(os.path.expanduser(place))
        cache = DiskCache(self.cache_dir / "objects", self.disk_cache_bytes)
        return BucketPath.from_url(
            str(place),
            timeout_sec=self.bucket_timeout_sec,
            cache=cache if self.disk_cache_bytes else None,
            error_type=UsageError,  # Unreadable data is bad input, in a bucket as on a disk.
            spill_folders=(self.cache_dir, Path(tempfile.gettempdir())),
        )


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Says where a workload's data is, or that it is fake, and which splits are needed."""

    data_dir: Location
    test_dir: Location | None = None  # The folder of ImageNet-v2, if it is kept apart.
    tokenizer_path: str | None = None  # A tokenizer to compare with the prepared data's own.
    fake: bool = False
    need_test: bool = True
    inputs: InputOptions = field(default_factory=InputOptions)
