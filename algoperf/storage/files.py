"""Replaces whole files in one step, so that a kill leaves the old content or the new."""

import contextlib
import dataclasses
import errno
import io
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TextIO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Each process has its own draft, since launches can share a file such as an index."""
    with drafted(path, draft_of(path.with_name(f"{path.name}.{os.getpid()}"))) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        yield text
        text.detach()  # Flushes it, and leaves the file open.


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.draft")


@contextlib.contextmanager
def drafted(path: Path, draft: Path | None = None) -> Iterator[BinaryIO]:
    """By default the draft has a fixed name, so that the next try replaces one left by a kill."""
    draft = draft or draft_of(path)
    draft.unlink(missing_ok=True)
    try:
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Returns when a file, or a folder's list of names, would outlast a power cut."""
    file = os.open(path, os.O_RDONLY)
    try:
        os.fsync(file)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot.
            raise
    finally:
        os.close(file)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(to_json(value) + "\n")


def to_json(value: Any) -> str:
    """Standard JSON, which any language can read: NaN and infinity become null.

    A dataclass becomes an object of its fields.
    """
    return json.dumps(_finite(value), indent=2, default=str)


def _finite(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
