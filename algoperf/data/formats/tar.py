"""Opens tar archives so that damage of any kind raises one error, and does so quickly.

`tarfile` believes the sizes in a header: it would allocate 4 GB for a name that claims as much, or
step backwards for ever over a negative size.
"""

import contextlib
import io
import lzma
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

_MAX_EXTENDED_HEADER_BYTES = 64 << 10
_MAX_ENTRY_BYTES = 1 << 40
_EXTENDED_HEADERS = (
    *(tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK),
    *(tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE),
)


class DamagedError(Exception):
    """Says in a phrase why an archive cannot be read. The caller adds which one it is."""


@contextlib.contextmanager
def opened(file: IO[bytes], *, is_plain: bool = False) -> Iterator[tarfile.TarFile]:
    """Yields the archive that starts at the file's position, and afterwards checks its end.

    The block must go through all entries. Unless the archive `is_plain`, it may have any
    compression, and the rest of the file is read, since only then is the checksum compared.
    """
    try:
        with tarfile.open(None, "r:" if is_plain else "r:*", file, tarinfo=_Entry) as archive:
            yield archive
            # tarfile mistakes a cut between two entries for the end of the archive.
            stream: Any = archive.fileobj
            stream.seek(archive.offset)
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise DamagedError("it is cut short, with no end mark")
            while not is_plain and stream.read(1 << 20):
                pass
    except (tarfile.TarError, EOFError, lzma.LZMAError, zlib.error, OSError) as error:
        # gzip and bz2 report damage as an OSError.
        raise DamagedError(str(error).partition("\n")[0].rstrip(":")) from None


def read(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> bytes:
    """Returns a regular file's content, and takes memory only for the bytes that are there."""
    file, content = archive.extractfile(entry), io.BytesIO()
    assert file is not None
    shutil.copyfileobj(file, content)
    return content.getvalue()


class _Entry(tarfile.TarInfo):
    """An entry of an archive, whose sizes are checked before they are used."""

    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        """Reads what follows a header. `tarfile` offers this method to be overridden."""
        _require_size(self)
        try:
            entry = super()._proc_member(archive)  # type: ignore[misc]
        except (ValueError, IndexError, RecursionError):
            raise DamagedError(f"the header at byte {self.offset:,} cannot be parsed") from None
        _require_size(entry)  # An extended header may have given it another size.
        if archive.offset <= self.offset:
            raise DamagedError(f"the header at byte {self.offset:,} claims a negative size")
        return entry


def _require_size(entry: tarfile.TarInfo) -> None:
    limit = _MAX_EXTENDED_HEADER_BYTES if entry.type in _EXTENDED_HEADERS else _MAX_ENTRY_BYTES
    if not 0 <= entry.size <= limit:
        raise DamagedError(
            f"the header at byte {entry.offset:,} claims a size of {entry.size:,} bytes, which is "
            f"not from 0 to {limit:,}"
        )
