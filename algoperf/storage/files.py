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
    """Opens a text file that replaces `path` in one step when the `with` block succeeds.

    Each process writes its own draft, because several launches can share a file such as an index.
    """
    with drafted(path, draft_of(path.with_name(f"{path.name}.{os.getpid()}"))) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        yield text
        text.detach()  # This flushes the text, and leaves the binary file open.


def draft_of(path: Path) -> Path:
    """Returns the hidden name under which a file is written until it is complete."""
    return path.with_name(f".{path.name}.draft")


@contextlib.contextmanager
def drafted(path: Path, draft: Path | None = None) -> Iterator[BinaryIO]:
    """Opens a binary draft file, which is renamed to `path` when the `with` block succeeds.

    By default the draft has a fixed name, so the next attempt replaces any that a kill left behind.
    """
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
    """Flushes a file, or a folder's list of names, so that it would survive a power cut."""
    file = os.open(path, os.O_RDONLY)
    try:
        os.fsync(file)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems have no fsync.
            raise
    finally:
        os.close(file)


def write_json(path: Path, value: Any) -> None:
    """Replaces a file, in one step, with the text that `to_json` gives for `value`."""
    with replacing(path) as file:
        file.write(to_json(value) + "\n")


def to_json(value: Any) -> str:
    """Returns `value` as standard JSON, which any language can read.

    NaN and infinity become null, and a dataclass becomes an object of its fields.
    """
    return json.dumps(_finite(value), indent=2, default=str)


def _finite(value: Any) -> Any:
    """Returns a copy of `value` in plain containers, with None for each NaN or infinity."""
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
