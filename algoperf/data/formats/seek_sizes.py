"""Reads the file that says how many bytes of each packed shard are seek points.

A trial knows its data partly by the sizes of the shards. Seek points change no batch, and only the
C kernel can write them, so they are left out of those sizes. The same images then count as the same
data, whichever machine or release packed them.
"""

import json
from collections.abc import Mapping

from algoperf.errors import UsageError, require_format
from algoperf.storage.files import to_json
from algoperf.storage.paths import Location

FILE = "seek_points.json"
FORMAT_VERSION = 1

_MAX_BYTES = 16 << 20


def to_text(sizes: Mapping[str, int]) -> str:
    return to_json({"format_version": FORMAT_VERSION, "bytes": sizes}) + "\n"


def read(folder: Location) -> dict[str, int]:
    """Returns the bytes that seek points take in the shards that have any, by shard name."""
    if not (path := folder / FILE).is_file():
        return {}
    with path.open("rb") as file:
        text = file.read(_MAX_BYTES)
    try:
        content = json.loads(text)
        require_format(path, content["format_version"], FORMAT_VERSION)
        return {name: int(size) for name, size in content["bytes"].items()}
    except (
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        RecursionError,
        OverflowError,
    ) as error:
        raise UsageError(f"{path} is damaged ({error!r:.200}). Restore it.") from None
