"""Replaces whole files in one step, so that a kill leaves the old content or the new."""

import contextlib
import dataclasses
import errno
import functools
import glob
import io
import json
import math
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, TextIO

# A draft that has not been written to for so long is taken to have lost its writer.
_ABANDONED_AFTER_SEC = 3600


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Opens a text file that replaces `path` in one step when the `with` block succeeds."""
    with replacing_bytes(path) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        yield text
        text.detach()  # This flushes the text, and leaves the binary file open.


def replacing_bytes(path: Path) -> contextlib.AbstractContextManager[BinaryIO]:
    """Opens a binary file that replaces `path` in one step when the `with` block succeeds.

    Each process writes its own draft, because several launches can share a file such as an index.
    """
    remove_abandoned(path.parent, draft_of(Path(f"{glob.escape(path.name)}.[0-9]*")).name)
    return drafted(path, draft_of(path.with_name(f"{path.name}.{os.getpid()}")))


@functools.cache
def remove_abandoned(folder: Path, pattern: str) -> None:
    """Deletes the drafts of this pattern that kills have left. A process does so only once.

    Only its age shows that a draft is abandoned, because its writer may be on another host.
    """
    for draft in folder.glob(pattern):
        with contextlib.suppress(OSError):
            if time.time() - draft.lstat().st_mtime > _ABANDONED_AFTER_SEC:
                remove(draft)


def remove(path: Path) -> None:
    """Deletes a file, or a folder with all that it holds. A link is removed, and never followed."""
    if path.is_symlink() or not path.is_dir():
        path.unlink()
    else:
        shutil.rmtree(path)


def is_open_as(descriptor: int, path: Path) -> bool:
    """Tells whether a path still leads to an open file, and not to nothing or to a replacement."""
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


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
