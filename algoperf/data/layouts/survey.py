"""Looks through a folder whose layout is not known, and describes what it holds."""

import collections
import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from algoperf.data.images import listing
from algoperf.errors import UsageError
from algoperf.storage.bucket import ObjectInfo
from algoperf.storage.paths import BucketPath, Location

MAX_DEPTH = 12

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    "test": "test",
}
# These words say nothing of a class, so a folder that is named with only these is not one.
_FILLER_WORDS = {"ilsvrc", "imagenet", "k", "img", "imgs", "images", "data", "set", "split"}
_SAMPLED_FOLDERS, _SAMPLED_SUBFOLDERS = 200, 4
_DESCRIBED_FOLDERS, _DESCRIBED_KINDS = 10, 4


class LayoutError(UsageError):
    """Says that a folder is not in the layout that was tried, so another may still fit."""


@dataclass(frozen=True)
class Folder:
    """What one folder holds, apart from hidden files and other litter."""

    path: Location
    parts: tuple[str, ...]  # The names that lead to it from the folder where the search began.
    files: dict[str, ObjectInfo | None]  # These are sorted by name. Only a bucket gives details.
    subfolders: list[str]

    def images(self) -> dict[str, ObjectInfo | None]:
        return {name: info for name, info in self.files.items() if listing.is_image(name)}

    def subfolder(self, name: str) -> "Folder":
        return list_folder(self.path / name, (*self.parts, name))


def list_folder(path: Location, parts: tuple[str, ...] = ()) -> Folder:
    details: dict[str, ObjectInfo | None] = {}
    if isinstance(path, BucketPath):
        details = path.listing()
        is_folder = {name: info is None for name, info in details.items()}
    else:
        try:
            with os.scandir(path) as entries:
                is_folder = {entry.name: entry.is_dir() for entry in entries}
        except OSError as error:
            raise UsageError(f"{path} cannot be listed: {error.strerror}.") from None
    names = sorted(name for name in is_folder if name and not listing.is_litter(name))
    files = {name: details.get(name) for name in names if not is_folder[name]}
    return Folder(path, parts, files, [name for name in names if is_folder[name]])


def parent_of(path: Location) -> Location:
    """Returns the folder above a path. The top of a disk or a bucket is its own parent."""
    if isinstance(path, Path):
        return path.parent
    return replace(path, key=path.key.rpartition("/")[0] or path.key)


def walk(folder: Folder) -> Iterator[Folder]:
    """Yields a folder and all those below it that may hold the train or the validation split."""
    if len(folder.parts) > MAX_DEPTH:
        raise UsageError(
            f"{folder.path} is deeper than the limit of {MAX_DEPTH} folders. Check for a link "
            "that leads in a circle."
        )
    yield folder
    for name in _worth_entering(folder):
        yield from walk(folder.subfolder(name))


def sample(root: Location) -> list[Folder]:
    """Returns a folder and a limited number of those below it, the shallowest first.

    Of many subfolders that are named alike, as classes are, only the first few are listed.
    """
    folders = [list_folder(root)]
    for folder in folders:
        namesakes = collections.Counter[str]()
        for name in _worth_entering(folder):
            pattern = re.sub(r"\d+", "0", name)
            namesakes[pattern] += 1
            is_wanted = namesakes[pattern] <= _SAMPLED_SUBFOLDERS or is_container(name)
            if is_wanted and len(folders) < _SAMPLED_FOLDERS and len(folder.parts) < MAX_DEPTH:
                # Somebody else's folder that we may not read is no reason to stop looking.
                with contextlib.suppress(UsageError):
                    folders.append(folder.subfolder(name))
    return folders


def _worth_entering(folder: Folder) -> list[str]:
    """Returns the subfolders, but for ImageNet-v2's and those that `data prepare` writes."""
    is_output = folder.parts[-1:] == ("imagenet",)
    return [
        name
        for name in folder.subfolders
        if not re.match(r"imagenet_?v2", name, re.IGNORECASE)
        and not (is_output and name in ("pytorch", "jax"))
    ]


def words_in(name: str) -> list[str]:
    return re.findall(r"[a-z]+", name.lower())


def split_in(name: str) -> str | None:
    """Returns the split that a file's name mentions, if it mentions exactly one."""
    splits = {_SPLITS[word] for word in words_in(name) if word in _SPLITS}
    return splits.pop() if len(splits) == 1 else None


def is_container(name: str) -> bool:
    """Tells whether a folder is named like `images` or `ILSVRC2012_img_val`, and not by class."""
    words = words_in(name)
    return bool(words) and all(word in _SPLITS or word in _FILLER_WORDS for word in words)


def split_of_folders(names: Sequence[str]) -> str | None:
    """Returns the split of the outermost folder that is named for one. `bullet_train` is not."""
    return next(filter(None, map(split_in, filter(is_container, names))), None)


def describe(folders: Sequence[Folder]) -> str:
    """Returns indented lines that say what the first few folders hold."""
    lines, patterns = [], set()
    for folder in folders:
        pattern = re.sub(r"\d+", "0", "/".join(folder.parts))
        if pattern not in patterns:
            patterns.add(pattern)
            lines.append(f"  {_shown(str(folder.path))}: {_contents(folder)}")
    return "\n".join(lines[:_DESCRIBED_FOLDERS] + ["  ..."][: len(lines) > _DESCRIBED_FOLDERS])


def _contents(folder: Folder) -> str:
    kinds = collections.defaultdict(list)
    for name in folder.files:
        kinds[os.path.splitext(name)[1].lower().rstrip("-_0123456789")].append(name)
    commonest = sorted(kinds.values(), key=len, reverse=True)
    phrases = [_counted(names, "files") for names in commonest[:_DESCRIBED_KINDS]]
    if other_count := sum(map(len, commonest[_DESCRIBED_KINDS:])):
        phrases.append(f"{other_count:,} more")
    if folder.subfolders:
        phrases.append(_counted([f"{name}/" for name in folder.subfolders], "folders"))
    return "; ".join(phrases) or "nothing"


def _counted(names: Sequence[str], noun: str) -> str:
    if len(names) <= 3:
        return ", ".join(map(_shown, names))
    return f"{len(names):,} {noun} such as {_shown(names[0])}"


def _shown(name: str) -> str:
    return name if name.isprintable() else repr(name)
