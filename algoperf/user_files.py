"""Reads the small text and JSON files that people type, however their editor saved them.

In every function, `what` or `origin` names the input in error messages, as in "The search space".
"""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from algoperf.errors import MAX_DIGITS, UsageError, require_few_digits, require_file

MAX_BYTES = 1 << 20
MAX_DEPTH = 16

# Latin-1 takes any bytes, so a comment in some other encoding does not spoil a file.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]

# Each pattern matches strings first, so that nothing inside a string is taken for syntax. Closing
# marks are optional, so that an unclosed string or comment is still scanned only once.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_COMMENT_OR_ODD_SPACE = re.compile(
    rf"({_STRING})|//[^\n]*|#[^\n]*|/\*(?:[\s\S]*?\*/|(?P<unclosed>[\s\S]*))|[\xa0\u200b\ufeff\x1a]"
)
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")
_BRACKET = re.compile(rf"{_STRING}|([\[\]{{}}])")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def read_text(
    path: Path | str, what: str, max_bytes: int = MAX_BYTES, *, newlines: bool = True
) -> str:
    """Returns the text of a UTF-8, UTF-16 or Windows-1252 file.

    With `newlines`, the line endings of Windows and of old Macs become plain newlines.
    """
    require_file(path, what)
    try:
        with open(path, "rb") as file:
            # `read` allocates as much as it is asked for, so a file is read by its size. A pipe has
            # no size, and is read up to the limit.
            raw = file.read(min(os.fstat(file.fileno()).st_size or max_bytes, max_bytes) + 1)
    except OSError as error:
        raise UsageError(f"{what} {path} cannot be read: {error.strerror}.") from None
    if len(raw) > max_bytes:
        raise UsageError(
            f"{what} {path} is larger than the limit of {max_bytes >> 20} MiB. Check that it is "
            "the right file."
        )
    import charset_normalizer

    # With no sample to judge (chunk_size=0), a byte order mark decides, and then the first encoding
    # that fits. Judging by how natural the text looks would misread short files.
    decoded = charset_normalizer.from_bytes(
        raw, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    text = str(decoded)
    return re.sub(r"\r\n?", "\n", text) if newlines else text


def read_json(path: Path, what: str) -> Any:
    return parse_json(read_text(path, what), f"{what} {path}")


def read_json_or_file(text: str, what: str) -> Any:
    """Returns the value of a flag that takes either JSON text or the path of a JSON file."""
    if text.lstrip().startswith(("{", "[")):
        return parse_json(text, what)
    return read_json(Path(os.path.expanduser(text)), what)


def parse_json(text: str, origin: str) -> Any:
    """Parses JSON that may have comments and trailing commas, and refuses a repeated key.

    Comments and trailing commas are blanked out, and the standard parser reads the rest. A JSON5
    parser would refuse `#` comments, and Hjson would silently read `True` as text.
    """

    def blank_out(match: re.Match[str]) -> str:
        is_string = bool(match[1])
        if is_string or match.lastgroup == "unclosed":  # The parser reports an unclosed comment.
            return match[0]
        # Spaces of the same length keep the line and column numbers of errors true.
        return re.sub(r"[^\n]", " ", match[0])

    def without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                raise UsageError(f"{origin} has the key {key!r} twice; remove one.")
            mapping[key] = value
        return mapping

    def parse_int(digits: str) -> int:
        require_few_digits(digits, origin)
        return int(digits)

    text = _TRAILING_COMMA.sub(blank_out, _COMMENT_OR_ODD_SPACE.sub(blank_out, text))
    if not text.strip():
        raise UsageError(f"{origin} is empty; it must hold JSON.")
    _check_depth(text, origin)
    try:
        return json.loads(text, object_pairs_hook=without_duplicates, parse_int=parse_int)
    except ValueError as error:
        raise UsageError(
            f"{origin} is not valid JSON: {error}. Names and text take straight double quotes, "
            "and true, false and null are in lower case."
        ) from None


def _check_depth(text: str, origin: str) -> None:
    """Refuses JSON text that nests too deeply, before the parser can run out of stack on it."""
    depth = 0
    for bracket in filter(None, _BRACKET.findall(text)):
        depth += 1 if bracket in "[{" else -1
        if depth > MAX_DEPTH:
            raise UsageError(f"{origin} nests deeper than the limit of {MAX_DEPTH} levels.")


def as_number(value: Any) -> int | float | None:
    """Returns the value as a finite number, even if it was typed in quotes, or else None."""
    if isinstance(value, str) and len(value) <= MAX_DIGITS and _NUMBER.fullmatch(value.strip()):
        value = int(value) if value.strip().lstrip("+-").isdigit() else float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return value if abs(value) <= sys.float_info.max else None
