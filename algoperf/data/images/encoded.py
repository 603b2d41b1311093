"""Reads an image's stored bytes, from a file or from a record in a shard, and opens them."""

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

# A file's content, not its name, decides which of these it is. Pillow's other formats are turned
# off, because it would hand an EPS file to an external interpreter.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP")
READ_ERRORS = (OSError, ValueError, SyntaxError, struct.error, Image.DecompressionBombError)


class ExcerptPath(bytes):
    """The path of a file of which only an excerpt is in memory. Errors count from `start`."""

    start: int

    @classmethod
    def of(cls, path: bytes, start: int) -> "ExcerptPath":
        excerpt_path = cls(path)
        excerpt_path.start = start
        return excerpt_path


class EncodedImage(NamedTuple):
    """Says where the bytes of one image are. The C kernel reads the same fields, in this order."""

    path: bytes  # The file to read. If `content` is set, the path is used only in errors.
    content: bytes | None  # The file, the shard or an excerpt of it, if that is in memory.
    offset: int
    size: int  # The number of bytes from `offset` on, or WHOLE_FILE.
    label: int  # IN_RECORD means that the bytes are a TFRecord with the image and its label.
    copy_of: bytes | None = None  # The object's URL, if `path` is its copy in the disk cache.

    @property
    def name(self) -> str:
        path = os.fsdecode(self.path)
        return f"{os.fsdecode(self.copy_of)} (or its cached copy, {path})" if self.copy_of else path

    def read(self) -> tuple[bytes, int]:
        """Returns the image's encoded bytes and its label."""
        if self.content is not None:
            data = self.content[self.offset : self.offset + self.size]
        else:
            data = _read_file(self.path, self.offset, self.size)
        return tfrecord.image_and_label(data) if self.label == IN_RECORD else (data, self.label)

    def error(self, reason: object) -> UsageError:
        """Returns an error that names this image and says why it cannot be read."""
        name = self.name
        if self.label == IN_RECORD:
            offset = self.offset + (self.path.start if isinstance(self.path, ExcerptPath) else 0)
            return UsageError(
                f"The record at byte {offset} of {name} cannot be read: {reason}. Restore "
                "that shard."
            )
        if isinstance(reason, Image.UnidentifiedImageError):
            reason = "it is empty, or not a JPEG, PNG, BMP or WebP"
        return UsageError(f"The image {name} cannot be read: {reason}. Restore or remove the file.")


def _read_file(path: bytes, offset: int, size: int) -> bytes:
    file = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A named pipe must fail, and not hang.
    try:
        size = os.fstat(file).st_size if size == WHOLE_FILE else size
        if size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
        return os.pread(file, size, offset)
    finally:
        os.close(file)


def open_image(data: bytes) -> Image.Image:
    """Opens an image in RGB or greyscale.

    As in the benchmark, EXIF orientation and colour profiles are ignored.
    """
    image = _read_header(data)
    return image if image.mode in ("RGB", "L") else image.convert("RGB")


def check_whole(data: bytes) -> None:
    """Raises one of `READ_ERRORS` if an image is truncated or has an unreadable header.

    For speed, a JPEG that ends with its end marker is not decoded, so damage inside it is missed.
    """
    image = _read_header(data)
    if not (image.format == "JPEG" and data.endswith(b"\xff\xd9")):
        image.load()


def _read_header(data: bytes) -> Image.Image:
    """Opens an image without decoding its pixels, and refuses one that is too large."""
    image = Image.open(io.BytesIO(data), formats=_FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(
            f"it has {image.width} x {image.height} pixels; the limit is {MAX_PIXELS:,}"
        )
    return image
