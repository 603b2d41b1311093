"""Turns the names of entries into file names, for the result files and the figures."""

import hashlib
import re
from collections.abc import Collection

_MAX_STEM_BYTES = 150


def file_stems(names: Collection[str]) -> dict[str, str]:
    """Returns a stem for each name that is valid, and distinct, on any file system."""
    lowered = [name.casefold() for name in names]

    def stem(name: str) -> str:
        safe = re.sub(r'[/\\:*?"<>|]', "_", name).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
        if safe == name and lowered.count(name.casefold()) == 1:
            return name
        return f"{safe}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"

    return {name: stem(name) for name in names}
