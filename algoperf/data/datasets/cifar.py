"""Reads CIFAR-10 as it is published: the Python or the binary version, unpacked or not."""

import io
import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from algoperf.data.formats import tar
from algoperf.data.source import Arrays
from algoperf.errors import UsageError
from algoperf.storage.paths import Location

_BATCH_NAME = re.compile(r"(data_batch_[1-5]|test_batch)(\.bin)?")
_LOCATIONS = (
    "cifar-10-batches-bin",
    "cifar-10-batches-py",
    ".",
    "cifar-10-binary.tar.gz",
    "cifar-10-python.tar.gz",
)
_MAX_BATCH_BYTES = 64 << 20
_IMAGE_BYTES = 3 * 32 * 32


def read_cifar(data_dir: Location) -> tuple[Arrays, Arrays | None]:
    """Returns the train set and the test set, if there is one, in their published order."""
    for place in (root / name for root in (data_dir, data_dir / "cifar10") for name in _LOCATIONS):
        try:
            batches = {name: _parse(place / name, content) for name, content in _files_in(place)}
        except (OSError, tar.DamagedError) as error:
            raise UsageError(f"{place} cannot be read: {error}. Download it again.") from None
        by_stem = {name.removesuffix(".bin"): batches[name] for name in sorted(batches)}
        test = by_stem.pop("test_batch", None)
        if parts := list(by_stem.values()):
            return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}, test
    raise UsageError(
        f"--data_dir {data_dir} holds no CIFAR-10. Run `algoperf data prepare --cifar` (see "
        "docs/data.md), or pass --fake_data."
    )


def _files_in(place: Location) -> Iterator[tuple[str, bytes]]:
    """Yields the name and the content of each batch file in a folder or a tar archive."""
    if place.is_dir():
        for path in place.iterdir():
            if _BATCH_NAME.fullmatch(path.name):
                with path.open("rb") as file:
                    yield path.name, file.read(_MAX_BATCH_BYTES + 1)
    elif place.is_file():
        with place.open("rb") as file, tar.opened(file) as archive:
            for member in archive:
                name = Path(member.name).name
                if _BATCH_NAME.fullmatch(name) and member.isreg():
                    if member.size > _MAX_BATCH_BYTES:
                        raise tar.DamagedError(f"{name} is over the limit of 64 MiB")
                    yield name, tar.read(archive, member)


def _parse(path: Location, content: bytes) -> Arrays:
    """Returns the images and labels in one batch file, of the binary or the Python version."""
    try:
        if len(content) > _MAX_BATCH_BYTES:
            raise ValueError("it is over the limit of 64 MiB")
        if path.name.endswith(".bin"):
            records = np.frombuffer(content, np.uint8).reshape(-1, 1 + _IMAGE_BYTES)
            labels, pixels = records[:, 0], records[:, 1:]
        else:
            labels, pixels = _unpickle(content)
        images = pixels.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1)
        return {"inputs": np.ascontiguousarray(images), "targets": labels.astype(np.int32)}
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise UsageError(f"{path} is not a CIFAR-10 batch: {error}. Download it again.") from None


class _RecordedCall:
    """Replaces whatever a pickle would call, and only records the arguments or state it gets."""

    def __init__(self, *arguments: Any) -> None:
        self.data = arguments

    def __setstate__(self, state: Any) -> None:
        self.data = state


class _DataOnlyUnpickler(pickle.Unpickler):
    """Reads a pickle of NumPy arrays without running any code that the pickle names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" or (module, name) == ("_codecs", "encode"):
            return _RecordedCall
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _as_bytes(value: Any) -> bytes:
    """Returns an unpickled value as bytes. Each pickle protocol stores bytes in its own way."""
    value = value.data[0] if isinstance(value, _RecordedCall) else value
    return value.encode("latin-1") if isinstance(value, str) else memoryview(value).tobytes()


def _unpickle(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Returns the labels and the flat pixels in a batch file of the Python version."""
    raw_batch = _DataOnlyUnpickler(io.BytesIO(content), encoding="latin-1").load()
    batch = {_as_bytes(key): value for key, value in raw_batch.items()}
    # An array's bytes are the last item of its state, or its first argument under protocol 5.
    state = batch[b"data"].data
    pixels = state[-1] if isinstance(state[0], int) else state[0]
    return np.array(batch[b"labels"], np.int32), np.frombuffer(_as_bytes(pixels), np.uint8)
