"""Reads the files of a tar archive, with any compression, in one pass and without unpacking it.

A name from an archive is never used as a path, so an archive cannot write outside a folder.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from algoperf.data.formats import tar
from algoperf.data.prepare.common import Advance
from algoperf.errors import UsageError


def stream(
    path: Path, name_pattern: re.Pattern[str], max_bytes: int, advance: Advance
) -> Iterator[tuple[str, bytes, str]]:
    """Yields the base name, content and origin of each file whose base name fits the pattern.

    The origin names the file and the archive, for error messages.
    """
    names_read: dict[str, None] = {}
    try:
        with path.open("rb") as file, tar.opened(file) as archive:
            bytes_read = 0
            for entry in archive:
                name = entry.name.rpartition("/")[2]
                if entry.isreg() and name_pattern.fullmatch(name):
                    if name in names_read or entry.size > max_bytes:
                        raise UsageError(
                            f"{path} has {name} twice, or at over {max_bytes >> 20:,} MiB, so it "
                            "is not the published archive. Get the published one."
                        )
                    yield name, tar.read(archive, entry), f"{name} in {path}"
                    names_read[name] = None
                advance(file.tell() - bytes_read)
                bytes_read = file.tell()
    except tar.DamagedError as error:
        place = f"after {next(reversed(names_read))}" if names_read else "before its first file"
        raise UsageError(
            f"{path} is cut off or damaged {place}: {error}. Delete it, and get it again."
        ) from None
    if not names_read:
        raise UsageError(f"{path} holds none of the data set's files. Is it the right archive?")
