"""Describes a data set that has one image in each file, wherever those files lie."""

import itertools
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from algoperf.data.images.listing import Entry
from algoperf.data.images.stores import FileStore
from algoperf.data.layouts.classes import original_name
from algoperf.storage.bucket import ObjectInfo
from algoperf.storage.paths import Location


class ImageFile(NamedTuple):
    """One image whose class is known."""

    class_name: str
    path: str  # This is relative to its split's folder.
    info: ObjectInfo | None  # Only a bucket gives this.


@dataclass(frozen=True)
class SplitFiles:
    """The images of one split, by class."""

    folder: Location
    classes: dict[str, Entry]

    def store(self, labels: Mapping[str, int]) -> FileStore:
        return FileStore(self.folder, self.classes, labels)

    def names(self) -> list[bytes]:
        """Returns the path that each image has, or would have, in class folders."""
        entries = self.classes.items()
        return [os.fsencode(f"{name}/{file}") for name, entry in entries for file in entry["files"]]


@dataclass(frozen=True, kw_only=True)
class FileLayout:
    """The train and validation splits of a data set whose images are files."""

    name: str  # This says how the train images are stored, in words for the trial's records.
    root: Location
    classes: list[str]  # These are in the order of their labels.
    train: SplitFiles
    validation: SplitFiles
    unsorted: tuple[str, ...] = ()  # The images that lie unread beside the validation classes.


def by_class(folder: Location, images: Iterable[ImageFile]) -> SplitFiles:
    """Groups images by class, in the order that they would have in class folders."""
    rows = sorted((image.class_name, original_name(image.path), image) for image in images)
    classes = {}
    for class_name, group in itertools.groupby(rows, lambda row: row[0]):
        _, names, members = zip(*group, strict=True)
        classes[class_name] = {
            "files": list(names),
            "paths": [image.path for image in members],
            "sizes": [image.info.size for image in members if image.info],
            "tags": [image.info.tag for image in members if image.info],
        }
    return SplitFiles(folder, classes)
