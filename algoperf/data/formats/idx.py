"""Reads the IDX files in which MNIST and Fashion-MNIST are published."""

import gzip
import math
import struct
import zlib
from collections.abc import Sequence

import numpy as np

from algoperf.data.source import Arrays
from algoperf.errors import UsageError
from algoperf.storage.paths import Location

_MAX_BYTES = 1 << 30


def find_folder(candidates: Sequence[Location]) -> Location | None:
    """Returns the first of the folders that holds the training images, or None."""
    return next((folder for folder in candidates if _find(folder, "train-images-idx3")), None)


def read_examples(folder: Location, prefix: str) -> Arrays:
    """Returns the images, as [N, H, W, 1] uint8, and their labels. `prefix` is train or t10k."""
    images = _read(folder, f"{prefix}-images-idx3", rank=3)
    labels = _read(folder, f"{prefix}-labels-idx1", rank=1)
    if len(images) != len(labels):
        raise UsageError(
            f"{folder} has {len(images)} {prefix} images but {len(labels)} labels. "
            "Download both files again."
        )
    return {"inputs": images[..., None], "targets": labels.astype(np.int32)}


def has_examples(folder: Location, prefix: str) -> bool:
    return _find(folder, f"{prefix}-images-idx3") is not None


def _find(folder: Location, stem: str) -> Location | None:
    """Returns the file with this stem, compressed or not, or None if it is missing."""
    # Some unpacking tools turn the last dash before "idx" into a dot.
    stems = (stem, stem.replace("-idx", ".idx"))
    paths = (folder / f"{name}-ubyte{suffix}" for suffix in ("", ".gz") for name in stems)
    return next((path for path in paths if path.is_file()), None)


def _read(folder: Location, stem: str, rank: int) -> np.ndarray:
    """Returns the array in an IDX file, which must hold bytes and have `rank` axes."""
    path = _find(folder, stem)
    if path is None:
        raise UsageError(f"{folder} lacks {stem}-ubyte.gz; docs/data.md says where to get it.")
    try:
        with path.open("rb") as raw:
            # Browsers may unpack a download and keep its .gz name, so we look at the content.
            is_packed = raw.read(2) == b"\x1f\x8b"
            raw.seek(0)
            file = gzip.GzipFile(fileobj=raw) if is_packed else raw
            magic, *shape = struct.unpack(f">{1 + rank}I", file.read(4 + 4 * rank))
            if magic != 0x800 + rank:
                raise ValueError("it is not an IDX file of bytes")
            if not 0 < (size := math.prod(shape)) <= _MAX_BYTES:
                raise ValueError(f"its shape, {shape}, is empty or over the limit of 1 GiB")
            if len(content := file.read(size + 1)) != size:
                raise ValueError(f"its length does not fit its shape, {shape}")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UsageError(f"{path} cannot be read: {error}. Download it again.") from None
    return np.frombuffer(content, np.uint8).reshape(shape)
