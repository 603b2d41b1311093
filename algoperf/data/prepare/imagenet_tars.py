"""Finds the images in ImageNet's tar files. Their names are checked before use."""

import contextlib
import gzip
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from algoperf.data.formats import tar
from algoperf.data.images import encoded, listing
from algoperf.data.layouts import label_files
from algoperf.data.layouts.classes import Label
from algoperf.data.prepare.common import Meter
from algoperf.errors import UsageError
from algoperf.storage.files import drafted

_PLAIN_NAME = re.compile(r"\w[\w .,'+()-]{0,200}")
_MAX_EXPANSION = 20  # JPEGs hardly compress, but a tar of a few is mostly padding.


class Member(NamedTuple):
    """One image in a tar file, with the class folder in which it belongs."""

    folder: str
    name: str
    offset: int  # This counts bytes from the start of the outermost tar file.
    size: int


def _entries(file: IO[bytes], archive: Path) -> Iterator[tuple[list[str], int, int]]:
    """Yields the path, offset and size of each file in the tar that starts at `file`'s position.

    It skips the metadata files of macOS, and refuses links and unsafe names.
    """
    try:
        with tar.opened(file, is_plain=True) as listed_archive:
            entries = listed_archive.getmembers()
    except tar.DamagedError as error:
        raise UsageError(
            f"{archive} is not a whole tar file: {error}. Delete it, and get it again."
        ) from None
    for entry in entries:
        parts = entry.name.removeprefix("./").split("/")
        is_litter = any(part.startswith(("._", "__MACOSX", ".DS_")) for part in parts)
        if entry.isdir() or is_litter:
            continue
        if not entry.isreg() or entry.issparse() or not all(map(_PLAIN_NAME.fullmatch, parts)):
            raise UsageError(
                f"{archive} has the entry {entry.name!r}, which is a link or has an unsafe name. "
                "It is not the published archive. Get that one."
            )
        yield parts, entry.offset_data, entry.size


def _images(file: IO[bytes], archive: Path) -> Iterator[Member]:
    for parts, offset, size in _entries(file, archive):
        if listing.is_image(parts[-1]):
            if size > encoded.MAX_BYTES:
                raise UsageError(f"{archive} has {parts[-1]}, which is over the limit of 128 MiB.")
            yield Member(parts[-2] if len(parts) > 1 else "", parts[-1], offset, size)


def _checked(members: list[Member], archive: Path) -> list[Member]:
    """Returns the members in sorted order, and refuses an archive with none or with a duplicate."""
    if not members:
        raise UsageError(
            f"{archive} holds no images in the published layout. Is it the right file?"
        )
    if len({member[:2] for member in members}) < len(members):
        raise UsageError(
            f"{archive} holds an image twice. It is not the published archive. Get that one."
        )
    return sorted(members)


def train_members(archive: Path, meter: Meter) -> list[Member]:
    """Lists the images of the training archive, which holds one inner tar for each class."""
    members = []
    with archive.open("rb") as file:
        classes = [entry for entry in _entries(file, archive) if entry[0][-1].endswith(".tar")]
        advance = meter(f"Listing {archive.name}", len(classes), "classes")
        for parts, offset, _ in classes:
            file.seek(offset)
            synset = parts[-1].removesuffix(".tar")
            members += [member._replace(folder=synset) for member in _images(file, archive)]
            advance(1)
    return _checked(members, archive)


def validation_members(archive: Path, labels_file: Path) -> tuple[list[Member], list[Label]]:
    """Lists the images of the flat validation archive, and the label that the file gives each."""
    with archive.open("rb") as file:
        members = sorted(
            _checked(list(_images(file, archive)), archive), key=lambda member: member.name
        )
    rows, names = label_files.read(labels_file), [member.name for member in members]
    return members, label_files.for_validation(rows, names, labels_file)


def v2_members(archive: Path) -> list[Member]:
    """Lists the images of ImageNet-v2's archive, whose folders are named by label, 0 to 999."""
    with archive.open("rb") as file:
        members = [
            member
            for member in _images(file, archive)
            if re.fullmatch(r"0|[1-9]\d{0,2}", member.folder)
        ]
    return _checked(members, archive)


@contextlib.contextmanager
def unzipped(archive: Path, scratch: Path) -> Iterator[Path]:
    """Yields the archive as a plain tar, which is a temporary copy if the archive is gzipped.

    The content decides, because ImageNet-v2's .tar.gz has also been published as a plain tar.
    """
    with archive.open("rb") as file:
        is_plain = file.read(2) != b"\x1f\x8b"
    if is_plain:
        yield archive
        return
    plain_tar = scratch / f"{archive.name}.unzipped"
    limit = _MAX_EXPANSION * archive.stat().st_size + 2**24
    scratch.mkdir(parents=True, exist_ok=True)
    try:
        try:
            with gzip.open(archive) as source, drafted(plain_tar) as copy:
                while block := source.read(1 << 20):
                    copy.write(block)
                    if copy.tell() > limit:
                        raise gzip.BadGzipFile(f"it expands more than {_MAX_EXPANSION}-fold")
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UsageError(
                f"{archive} cannot be unzipped: {error}. Delete it, and get it again."
            ) from None
        yield plain_tar
    finally:
        plain_tar.unlink(missing_ok=True)
