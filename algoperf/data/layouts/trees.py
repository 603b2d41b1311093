"""Reads any tree of images, which are labelled by files of names and labels, or by their names."""

import collections
import functools
import os
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from absl import logging

from algoperf.data.layouts import classes, label_files, survey
from algoperf.data.layouts.classes import Label, Observation
from algoperf.data.layouts.files import FileLayout, ImageFile, by_class
from algoperf.data.layouts.label_files import Row
from algoperf.data.layouts.survey import Folder, LayoutError
from algoperf.errors import UsageError
from algoperf.storage.paths import Location

_SPLITS = ("train", "validation")


class LabelFile(NamedTuple):
    """A file of names and labels, with the split of those rows that do not show their own."""

    path: Location
    rows: list[Row]
    split: str | None = None


def root_of_named_images(folders: Sequence[Folder]) -> Location | None:
    """Returns the folder that holds all images with a synset at the end of their names, if any."""
    places = [f.parts for f in folders if any(map(classes.synset_suffix, f.images()))]
    if not places:
        return None
    root = folders[0].path
    for names in zip(*places, strict=False):
        if len(set(names)) > 1 or survey.split_of_folders(names[:1]):
            break
        root = root / names[0]
    return root


def find_label_files(folders: Sequence[Folder]) -> list[LabelFile]:
    """Returns the files near the top of a tree that give labels to its images."""
    names = {label_files.stem_of(name) for folder in folders for name in folder.images()}
    files = []
    for folder, path in label_files.candidates(f for f in folders if len(f.parts) <= 2 and names):
        try:
            rows = label_files.read(path)
        except UsageError as error:
            logging.warning("A file that may hold labels is passed over. %s", error)
            continue
        if any(row.name for row in rows):
            files.append(LabelFile(path, rows, survey.split_of_folders(folder.parts)))
    fitting = [
        file.path
        for file in files
        if any(row.name.rpartition("/")[2] in names for row in file.rows)
    ]
    # The sample may have none of val.txt's images, so it is enough that train.txt is beside it.
    homes = {survey.parent_of(path) for path in fitting if survey.split_in(path.name)}
    return [
        file
        for file in files
        if file.path in fitting
        or (survey.split_in(file.path.name) and survey.parent_of(file.path) in homes)
    ]


def read(root: Location, files: Sequence[LabelFile] = ()) -> FileLayout:
    """Returns the splits of a tree. A split that no file lists is labelled by synsets in paths."""
    images = {
        "/".join((*folder.parts, name)): info
        for folder in survey.walk(survey.list_folder(root))
        for name, info in folder.images().items()
    }
    labelled = _listed(root, images, files)
    labelled |= dict(_unlisted(root, images, labelled))
    origin = ", ".join(str(file.path) for file in files) or root
    splits = {
        name: {path: label for path, (split, label) in labelled.items() if split == name}
        for name in _SPLITS
    }
    if empty := [name for name, labels in splits.items() if not labels]:
        raise LayoutError(f"{root} has no labelled images of the {empty[0]} split.")
    train, validation = (
        {Observation(label, classes.synset_in(path)) for path, label in labels.items()}
        for labels in splits.values()
    )
    names, class_of = classes.resolve(train, validation, origin, may_count_from_one=True)
    train_files, validation_files = (
        by_class(root, (ImageFile(class_of[label], p, images[p]) for p, label in labels.items()))
        for labels in splits.values()
    )
    return FileLayout(
        name="labelled files",
        root=root,
        classes=names,
        train=train_files,
        validation=validation_files,
    )


class _ImageIndex:
    """Finds the images that a row may mean, although it may give more or less of their paths."""

    def __init__(self, paths: Collection[str]) -> None:
        self._paths = paths
        self._by_ending = functools.cache(self._index)

    def matches(self, name: str) -> list[str]:
        parts = _parts(name)
        if paths := self._by_ending(len(parts)).get("/".join(parts)):
            return paths
        for count in range(min(len(parts) - 1, survey.MAX_DEPTH + 1), 0, -1):
            paths = self._by_ending(count).get("/".join(parts[-count:]), [])
            if whole_paths := [path for path in paths if path.count("/") == count - 1]:
                return whole_paths
        return []

    def _index(self, count: int) -> dict[str, list[str]]:
        """Returns the images by the last `count` parts of their paths."""
        index = collections.defaultdict(list)
        for path in self._paths:
            if len(parts := _parts(label_files.stem_of(path))) >= count:
                index["/".join(parts[-count:])].append(path)
        return index


def _parts(path: str) -> list[str]:
    """Splits a path, with its accents composed. macOS stores them apart from their letters."""
    return unicodedata.normalize("NFC", path).split("/")


def _split_of(path: str) -> str | None:
    """Returns the split that an image's folders show, or else its name."""
    folder, _, name = path.rpartition("/")
    if split := _split_of_folder(folder):
        return split
    if classes.SYNSET.match(name):  # Only a train image's name starts so, whatever words follow.
        return "train"
    split, stem = survey.split_in(name), label_files.stem_of(classes.original_name(name))
    if split == "test" and not survey.is_container(stem):
        split = None  # Test images are left out, and `test_tube_1` must not be.
    return split or ("train" if classes.synset_suffix(name) else None)


@functools.lru_cache(maxsize=4096)
def _split_of_folder(folder: str) -> str | None:
    return survey.split_of_folders(folder.split("/"))


def _listed(
    root: Location, images: Collection[str], files: Sequence[LabelFile]
) -> dict[str, tuple[str, Label]]:
    """Returns the split and the label of each image that a file lists."""
    index, labelled = _ImageIndex(images), dict[str, tuple[str, Label]]()
    rows = ((file, row) for file in files for row in file.rows)
    for file, row in rows:
        place, split = f"{file.path}, line {row.line}", row.split or file.split
        paths = index.matches(row.name)
        if len(paths) > 1:
            paths = [path for path in paths if _split_of(path) == split] or paths
        if not paths and (split or _split_of(row.name)) == "test":
            continue
        if not paths:
            raise UsageError(
                f"{place}: {root} has no image {row.name!r:.200}. Restore it, or remove the line."
            )
        if len(paths) > 1:
            raise UsageError(
                f"{place}: {row.name} may be {paths[0]} or {paths[1]}. Write the path from {root}."
            )
        (path,) = paths
        if not (split := split or _split_of(path)):
            raise UsageError(
                f"{place}: nothing says which split {path} is in. Write train or val in a column "
                "`split`, or use two files that are named like train.txt and val.txt."
            )
        if split != "test" and label_files.is_unlabelled(row.label):
            raise UsageError(f"{place}: {path} has no label. Give it a synset, or a number from 0.")
        if labelled.setdefault(path, (split, row.label)) != (split, row.label):
            raise UsageError(f"{place}: {path} already has another label or split. Keep only one.")
    return labelled


def _unlisted(
    root: Location, images: Collection[str], listed: Mapping[str, tuple[str, Label]]
) -> Iterator[tuple[str, tuple[str, Label]]]:
    """Yields the other images with the synsets in their paths, and refuses any that needs a line.

    Test images are left out, and so are pictures in a folder that has nothing to do with a split.
    """
    listed_splits = {split for split, _ in listed.values()}
    listed_folders = {os.path.dirname(path) for path in listed}
    strays = []
    for path in (path for path in images if path not in listed):
        split, synset = _split_of(path), classes.synset_in(path)
        if split in _SPLITS and split not in listed_splits and synset:
            yield path, (split, synset)
        elif split in _SPLITS or (not split and os.path.dirname(path) in listed_folders):
            raise LayoutError(
                f"{root / path} has no label. Add it to a file of names and labels, or remove it."
            )
        elif not split:
            strays.append(path)
    if strays:
        message = "%s images in %s belong to no split, and are left out. One is %s."
        logging.warning(message, f"{len(strays):,}", root, strays[0])
