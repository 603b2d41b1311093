"""The exit statuses, the error for mistakes that the user can mend, and checks that raise it."""

import difflib
import importlib.util
import os
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

DONE, FAILED, BAD_USAGE, STOPPED = 0, 1, 2, 143


class UsageError(Exception):
    """Bad usage or input. Commands print the message with no traceback, and exit with 2."""


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that names the closest known word, with a space in front, or ''."""
    closest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {prefix}{closest[0]}?" if closest else ""


def did_you_mean_path(path: Path) -> str:
    """Like `did_you_mean`, for a path with a typing mistake in any of its parts."""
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
    """For packages that are imported by the name under which they are installed."""
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        raise UsageError(f"{who} needs {', '.join(missing)}: `pip install {' '.join(missing)}`.")


def import_optional(who: str, name: str) -> ModuleType:
    require_packages(who, name)
    return importlib.import_module(name)


def require_format(what: object, version: float, newest: int) -> None:
    if version > newest:
        raise UsageError(f"{what} was written by a newer algoperf; upgrade to read it.")


def require_file(path: Path | str, what: str) -> None:
    if os.path.isdir(path):
        raise UsageError(f"{what} {path} is a folder; give the path of a file.")
    if not os.path.exists(path):
        raise UsageError(f"{what} {path} does not exist.{did_you_mean_path(Path(path))}")


def require_writable(path: Path, flag: str) -> None:
    """That a folder is, or could be made, one that takes new files."""
    existing = next(p for p in (path, *path.parents) if os.path.lexists(p))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise UsageError(
            f"Results cannot go in {path}, because {existing} is not a folder that you can write "
            f"to. Choose another {flag}."
        )


def require_folder(path: Path, what: str, advice: str = "") -> None:
    if not os.path.isdir(path):
        problem = "is not a folder" if os.path.exists(path) else "does not exist"
        raise UsageError(f"{what} {path} {problem}.{did_you_mean_path(path)} {advice}".rstrip())
