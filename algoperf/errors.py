"""Defines the exit statuses, the error for mistakes that a user can fix, and common checks."""

import difflib
import importlib.util
import os
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

__all__ = ["OutageError", "UsageError"]

DONE, FAILED, BAD_USAGE, STOPPED = 0, 1, 2, 143
MAX_DIGITS = 100  # Of any number that a user gives. A few hundred digits would overflow a float.
_MAX_NAME_BYTES, _MAX_PATH_BYTES = 255, 4095  # These are Linux's limits.


class UsageError(Exception):
    """Reports bad usage or bad input. A command prints only the message, and exits with status 2.

    Args:
        *args: The message, which should name the thing, its value and the way out.

    >>> str(UsageError("Batch size 100 does not divide among 8 devices; use 96 or 104."))
    'Batch size 100 does not divide among 8 devices; use 96 or 104.'
    """


class OutageError(Exception):
    """Says that a bucket is out of reach. A command exits with status 143, and can be repeated.

    It is not an `OSError`, so that no reader of files takes it for a sign of a damaged file.
    """


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Returns " Did you mean X?" for the closest known word, or "" if none is close."""
    closest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {prefix}{closest[0]}?" if closest else ""


def did_you_mean_path(path: Path) -> str:
    """Returns " Did you mean X?" for a similar path that exists, or "" if there is none."""
    corrected = Path(path.anchor)
    for part in path.relative_to(path.anchor).parts:
        if not os.path.exists(corrected / part):
            try:
                part = difflib.get_close_matches(part, os.listdir(corrected), n=1)[0]
            except (OSError, IndexError):
                return ""
        corrected /= part
    return f" Did you mean {corrected}?" if corrected != path else ""


def require_packages(who: str, *names: str) -> None:
    """Raises a UsageError which says that `who` needs the packages, if any is not installed.

    Each package must be imported by the same name that pip installs it by.
    """
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        raise UsageError(f"{who} needs {', '.join(missing)}: `pip install {' '.join(missing)}`.")


def import_optional(who: str, name: str) -> ModuleType:
    """Imports an optional package, or raises a UsageError which says that `who` needs it."""
    require_packages(who, name)
    return importlib.import_module(name)


def require_format(what: object, version: float, newest: int) -> None:
    """Raises a UsageError if a stored file's format version is newer than we can read."""
    if version > newest:
        raise UsageError(f"{what} was written by a newer algoperf; upgrade to read it.")


def require_few_digits(number: str, origin: str) -> None:
    """Raises a UsageError, which begins with `origin`, if the text of a number is too long."""
    if sum(map(str.isalnum, number)) > MAX_DIGITS:  # Hexadecimal digits count too.
        raise UsageError(f"{origin} has a number of more than the limit of {MAX_DIGITS} digits.")


def require_file(path: Path | str, what: str) -> None:
    """Raises a UsageError, which begins with `what`, unless the path is an existing file."""
    if os.path.isdir(path):
        raise UsageError(f"{what} {path} is a folder; give the path of a file.")
    if not os.path.exists(path):
        raise UsageError(f"{what} {path} does not exist.{did_you_mean_path(Path(path))}")


def require_writable(path: Path, flag: str) -> None:
    """Raises a UsageError unless the path is a writable folder, or could be created as one."""
    existing = next(p for p in (path, *path.parents) if os.path.lexists(p))
    longest_name = max((len(os.fsencode(part)) for part in path.parts), default=0)
    if longest_name > _MAX_NAME_BYTES or len(os.fsencode(path)) > _MAX_PATH_BYTES:
        raise UsageError(
            f"{flag} is too long. A path may have {_MAX_PATH_BYTES:,} bytes, and each name in it "
            f"{_MAX_NAME_BYTES}."
        )
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise UsageError(
            f"Results cannot go in {path}, because {existing} is not a folder that you can write "
            f"to. Choose another {flag}."
        )


def require_folder(path: Path, what: str, advice: str = "") -> None:
    """Raises a UsageError, which begins with `what`, unless the path is an existing folder."""
    if not os.path.isdir(path):
        problem = "is not a folder" if os.path.exists(path) else "does not exist"
        raise UsageError(f"{what} {path} {problem}.{did_you_mean_path(path)} {advice}".rstrip())
