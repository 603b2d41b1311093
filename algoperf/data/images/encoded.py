"""An image as it is stored: a file, or a record in a shard, on disk or in memory."""

import io
import os
import struct
from typing import NamedTuple

from PIL import Image

from algoperf.data.formats import tfrecord
from algoperf.errors import UsageError

MAX_BYTES = tfrecord.MAX_BYTES
MAX_PIXELS = 80_000_000
WHOLE_FILE = IN_RECORD = -1

# Content decides among these, not the name. Others stay off: Pillow hands EPS to an interpreter.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP")
READ_ERRORS = (OSError, ValueError, SyntaxError, struct.error, Image.DecompressionBombError)


class EncodedImage(NamedTuple):
    path: bytes  # If there is `content`, this only names it.
    content: bytes | None
    offset: int
    size: int  # Or WHOLE_FILE.
    label: int  # Or IN_RECORD.
    copy_of: bytes | None = None  # The URL, if `path` is in the disk cache.

    @property
    def name(self) -> str:
        path = os.fsdecode(self.path)
        return f"{os.fsdecode(self.copy_of)} (or its cached copy, {path})" if self.copy_of else path

    def read(self) -> tuple[bytes, int]:
        """The image's bytes, and its label."""
        if self.content is not None:
            data = self.content[self.offset : self.offset + self.size]
        else:
            data = _read_file(self.path, self.offset, self.size)
        return tfrecord.image_and_label(data) if self.label == IN_RECORD else (data, self.label)

    def error(self, reason: object) -> UsageError:
        name = self.name
        if self.label == IN_RECORD:
            return UsageError(
                f"The record at byte {self.offset} of {name} cannot be read: {reason}. Restore "
                "that shard."
            )
        if isinstance(reason, Image.UnidentifiedImageError):
            reason = "it is empty, or not a JPEG, PNG, BMP or WebP"
        return UsageError(f"The image {name} cannot be read: {reason}. Restore or remove the file.")


def _read_file(path: bytes, offset: int, size: int) -> bytes:
    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe must fail, not hang.
    try:
        size = os.fstat(file).st_size if size == WHOLE_FILE else size
        if size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
        return os.pread(file, size, offset)
    finally:
        os.close(file)


def open_image(data: bytes) -> Image.Image:
    """In RGB or grey. EXIF orientation and colour profiles are ignored, as in the benchmark."""
    image = _read_header(data)
    return image if image.mode in ("RGB", "L") else image.convert("RGB")


def check_whole(data: bytes) -> None:
    """Quickly, for a JPEG that ends as it should. Only decoding would show other damage."""
    image = _read_header(data)
    if not (image.format == "JPEG" and data.endswith(b"\xff\xd9")):
        image.load()


def _read_header(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(
            f"it has {image.width} x {image.height} pixels; the limit is {MAX_PIXELS:,}"
        )
    return image
