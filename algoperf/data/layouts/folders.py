"""Reads a train split in class folders, with a validation split that is sorted or flat.

Kaggle's download is of this kind, and so is ImageNet's own validation tar once it is unpacked.
"""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from absl import logging

from algoperf.data.images import listing
from algoperf.data.images.listing import Entry
from algoperf.data.layouts import classes, label_files, survey
from algoperf.data.layouts.classes import SYNSET, Label
from algoperf.data.layouts.files import FileLayout, ImageFile, SplitFiles, by_class
from algoperf.data.layouts.survey import LayoutError
from algoperf.data.options import InputOptions
from algoperf.errors import UsageError
from algoperf.storage.bucket import ObjectInfo
from algoperf.storage.paths import Location

TRAIN_NAMES = ("train", "ILSVRC2012_img_train")
VALIDATION_NAMES = ("val", "validation", "ILSVRC2012_img_val")
_LABEL_FOLDERS = ("meta", "labels", "annotations")
_MAX_CONTAINERS = 3  # A split's images may be wrapped in this many folders, one inside the other.


class UnlabelledError(LayoutError):
    """Says that validation images are outside class folders, and that no file labels them."""

    def __init__(self, folder: Location, images: Sequence[str]) -> None:
        super().__init__(
            f"{folder} is one flat folder of images, in whole or in part, which says nothing of "
            f"their classes. Put Kaggle's {label_files.KAGGLE_FILE} in it, or any .csv or .txt "
            "file with each image's name and synset, or a validation_labels.txt with one synset to "
            "a line in the order of the images' names."
        )
        self.folder = folder
        self.has_published_names = bool(label_files.published_numbers(images))


def read(
    root: Location,
    top: Location,
    inputs: InputOptions | None,
    *,
    val_labels: Path | None = None,
    sort_all: bool = False,
) -> FileLayout | None:
    """Returns the splits in `root`, or None if it has no train folder.

    Unless `val_labels` is given, labels are looked for up to `top`, the folder that the user named.
    With `sort_all`, images that lie beside the validation split's class folders are labelled too.
    A run leaves those out, since they would change the data of an unfinished trial.
    """
    if (train_folder := _first_folder(root, TRAIN_NAMES)) is None:
        return None
    train = _unwrapped(train_folder, inputs, survey.is_container)
    outer_folder = _first_folder(root, VALIDATION_NAMES)
    names = [name for name, entry in train.classes.items() if entry["files"]]
    # Folders with names such as set1 and set2 are classes only if the validation split has one too.
    if all(map(survey.is_container, names)) and not (
        len(names) > 1 and outer_folder and _first_folder(outer_folder, names)
    ):
        raise LayoutError(f"{train_folder} has no class folders with images.")
    train = SplitFiles(train.folder, _only_classes(train.classes))
    if outer_folder is None:
        raise LayoutError(f"{root} has no val/ folder.")

    def is_container(name: str) -> bool:
        is_unlike_classes = not _is_code(name) and all(map(_is_code, train.classes))
        return name not in train.classes and (survey.is_container(name) or is_unlike_classes)

    validation = _unwrapped(outer_folder, inputs, is_container)
    folder = validation.folder
    filled = {name: entry for name, entry in validation.classes.items() if entry["files"]}
    sorted_classes = {name: entry for name, entry in filled.items() if not is_container(name)}
    require_known(folder, sorted_classes, train.classes)
    loose = survey.list_folder(folder).images()
    for name in filled.keys() - sorted_classes.keys():
        loose |= {image.path: image.info for image in _images_of(name, filled[name])}
    if not (sorted_classes or loose):
        raise LayoutError(f"{folder} has no class folders with images.")

    validation, unsorted = SplitFiles(folder, sorted_classes), tuple(loose)
    is_plain = folder == outer_folder and bool(filled) and filled.keys() == sorted_classes.keys()
    if loose and (sort_all or not is_plain):
        validation = _with_loose(validation, loose, list(train.classes), top, val_labels)
        unsorted = ()
    if strays := list(survey.list_folder(train.folder).images()):
        message = "%s loose images in %s, such as %s, are in no class folder and are not read."
        logging.warning(message, f"{len(strays):,}", train.folder, strays[0])
    return FileLayout(
        name="class folders",
        root=root,
        classes=list(train.classes),
        train=train,
        validation=validation,
        unsorted=unsorted,
    )


def class_folders(folder: Location, inputs: InputOptions | None) -> SplitFiles:
    """Returns the classes in one split's folder, or raises an error if it has none."""
    entries = _only_classes(listing.list_classes(folder, inputs))
    if not any(entry["files"] for entry in entries.values()):
        raise UsageError(f"{folder} has no class folders with images. See docs/imagenet.md.")
    return SplitFiles(folder, entries)


def require_known(folder: Location, entries: Mapping[str, Entry], known: Collection[str]) -> None:
    """Refuses a split with images of a class that is not among the train split's."""
    if unknown := [name for name, entry in entries.items() if entry["files"] and name not in known]:
        raise LayoutError(
            f"{folder} has {len(unknown)} classes that the train split lacks, such as "
            f"{unknown[0]}. Labels are ranks among the train split's class folders, so add these "
            "classes there or remove them here."
        )


def _first_folder(root: Location, names: Sequence[str]) -> Location | None:
    return next((root / name for name in names if (root / name).is_dir()), None)


def _is_code(name: str) -> bool:
    return name.isdecimal() or bool(SYNSET.fullmatch(name))


def _only_classes(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    # An empty synset folder is still a class: without it, every later label would shift.
    return {
        name: entry for name, entry in entries.items() if entry["files"] or SYNSET.fullmatch(name)
    }


def _unwrapped(
    folder: Location, inputs: InputOptions | None, is_container: Callable[[str], bool]
) -> SplitFiles:
    """Lists a split's subfolders, from inside any one folder that merely wraps all its images."""
    entries = listing.list_classes(folder, inputs)
    for _ in range(_MAX_CONTAINERS):
        names = [name for name, entry in entries.items() if entry["files"]]
        names = names or list(filter(is_container, entries))
        if len(names) != 1 or not is_container(names[0]) or survey.list_folder(folder).images():
            break
        folder = folder / names[0]
        entries = listing.list_classes(folder, inputs)
    return SplitFiles(folder, entries)


def _images_of(name: str, entry: Entry) -> Iterator[ImageFile]:
    for index, file in enumerate(entry["files"]):
        info = ObjectInfo(entry["sizes"][index], entry["tags"][index]) if "tags" in entry else None
        yield ImageFile(name, f"{name}/{file}", info)


def _with_loose(
    split: SplitFiles,
    loose: Mapping[str, ObjectInfo | None],
    train_classes: Sequence[str],
    top: Location,
    val_labels: Path | None,
) -> SplitFiles:
    """Returns a validation split with both its sorted and its loose images."""
    images = [image for item in split.classes.items() for image in _images_of(*item)]
    # Some sorting scripts copy the images, and leave the originals.
    sorted_names = {os.path.basename(image.path) for image in images}
    paths = [path for path in loose if os.path.basename(path) not in sorted_names]
    if len(paths) < len(loose):
        message = "%s loose images in %s are left out, since its class folders have their names."
        logging.info(message, f"{len(loose) - len(paths):,}", split.folder)
    synsets = {path: synset for path in paths if (synset := classes.synset_in(path))}
    if len(synsets) == len(paths) and not val_labels:
        class_of = _matched(synsets, train_classes, split.folder)
    else:
        # A list of labels without names covers the sorted images too.
        every_path = sorted([*paths, *(image.path for image in images)], key=os.path.basename)
        class_of = _from_label_files(
            split.folder, paths, every_path, train_classes, top, val_labels
        )
    images += [ImageFile(class_of[path], path, loose[path]) for path in paths]
    return by_class(split.folder, images)


def _matched(labels: Mapping[str, Label], known: Sequence[str], origin: object) -> dict[str, str]:
    class_of = classes.match(set(labels.values()), known, origin)
    return {path: class_of[label] for path, label in labels.items()}


def _from_label_files(
    folder: Location,
    paths: Sequence[str],
    every_path: Sequence[str],
    train_classes: Sequence[str],
    top: Location,
    val_labels: Path | None,
) -> dict[str, str]:
    """Returns the class of each of `paths`, on which all the files that label them must agree."""
    chosen = val_labels or _kaggle_file(folder)
    files = [(chosen, label_files.read(chosen))] if chosen else _nearby_files(folder, paths, top)
    results, errors = {}, []
    for file, rows in files:
        has_names = any(row.name for row in rows)
        images = paths if has_names else every_path
        try:
            if not has_names and len({len(os.path.basename(image)) for image in images}) > 1:
                raise UsageError(
                    f"{file} has labels without names, and the order of names of different "
                    f"lengths, as in {folder}, is in doubt. Add each image's name to its line."
                )
            labels = dict(zip(images, label_files.for_validation(rows, images, file), strict=True))
            class_of = _matched(labels, train_classes, file)
            results[file] = {path: class_of[path] for path in paths}
        except UsageError as error:
            errors.append(error)
    if not results:
        raise errors[0] if errors else UnlabelledError(folder, paths)
    (file, class_of), *others = results.items()
    if rival := next((other for other, result in others if result != class_of), None):
        raise UsageError(
            f"{file} and {rival} give different labels to the images in {folder}. Move the wrong "
            "one away."
        )
    logging.info("The labels of the images in %s are from %s.", folder, file)
    return class_of


def _kaggle_file(folder: Location) -> Location | None:
    """Finds Kaggle's labels above ILSVRC/Data/CLS-LOC/val, even if that is reached by a link."""
    places = [folder]
    if isinstance(folder, Path):
        places = [Path(os.path.abspath(folder)), folder.resolve()]
    for place in places:
        while "/ILSVRC/" in f"{place}/" or "/CLS-LOC/" in f"{place}/":
            if place == (place := survey.parent_of(place)):
                break
            if (place / label_files.KAGGLE_FILE).is_file():
                return place / label_files.KAGGLE_FILE
    return None


def _nearby_files(
    folder: Location, paths: Sequence[str], top: Location
) -> Iterator[tuple[Location, list[label_files.Row]]]:
    """Yields the files from `folder` up to `top` that are about these images, with their rows."""
    places = [folder]
    while places[-1] not in (top, parent := survey.parent_of(places[-1])):
        places.append(parent)
    names = {label_files.stem_of(os.path.basename(path)) for path in paths}
    listed = list(map(survey.list_folder, places))
    listed += [f.subfolder(name) for f in listed for name in f.subfolders if name in _LABEL_FOLDERS]
    for place, file in label_files.candidates(listed):
        split = survey.split_in(file.name) or survey.split_of_folders([place.path.name])
        if survey.split_in(file.name) in ("train", "test"):
            continue
        try:
            rows = label_files.read(file)
            label_files.require_counting_from_zero(rows, file)
        except UsageError as error:
            if survey.split_in(file.name) == "validation":
                logging.warning("A file of labels is passed over. %s", error)
            continue
        # Without names, only its own name tells a list of labels from a list of the classes.
        is_list = file.name == "synset_labels.txt" or (
            split == "validation" and {"labels", "truth"} & set(survey.words_in(file.name))
        )
        if any(name in names if name else is_list for name, _ in label_files.validation_rows(rows)):
            yield file, rows
