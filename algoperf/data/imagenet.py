"""Finds the splits of ImageNet, or of any data set of its shape, in class folders."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from algoperf.data.photos import PhotoSource
from algoperf.data.source import Splits
from algoperf.data.transforms import PhotoTransform
from algoperf.errors import UsageError, require_folder

_LAYOUT = "It must hold train/<class>/<image> and val/<class>/<image>; see docs/data.md."
_V2_FOLDER = "imagenetv2-matched-frequency-format-val"
_SUFFIXES = (".jpeg", ".jpg", ".png", ".bmp", ".webp")
_LITTER = (".", "__MACOSX", "@eaDir", "lost+found")
_SYNSET = re.compile(r"n\d{8}")


def open_imagenet(
    data_dir: Path, test_dir: Path | None, transform: PhotoTransform, num_classes: int
) -> Splits:
    require_folder(data_dir, "--data_dir", _LAYOUT)
    if test_dir is not None:
        require_folder(test_dir, "--imagenet_v2_data_dir")
    train_folder = _split_folder(data_dir, "train")
    validation_folder = _split_folder(data_dir, "val", "validation")
    validation, train = _list_classes(validation_folder), _list_classes(train_folder)
    if len(train) > num_classes:
        raise UsageError(
            f"{train_folder} has {len(train)} class folders, but the model has {num_classes} "
            "outputs. Remove the folders that are not classes, or set num_classes in "
            "--workload_config."
        )
    labels = {name: rank for rank, name in enumerate(train)}
    test, remarks = _open_test(test_dir or data_dir, labels, transform)
    for split, classes in (("train", train), ("validation", validation)):
        if (found := sum(map(bool, classes.values()))) != num_classes:
            remarks.append(f"the {split} split has images of {found} of {num_classes} classes")
    return Splits(
        train=_source(train_folder, train, labels, transform),
        validation=_source(validation_folder, validation, labels, transform),
        test=test,
        unofficial=tuple(remarks),
    )


def _first_folder(candidates: Iterable[Path]) -> Path | None:
    return next((folder for folder in candidates if folder.is_dir()), None)


def _split_folder(data_dir: Path, *names: str) -> Path:
    if folder := _first_folder(data_dir / name for name in names):
        return folder
    if (data_dir / "imagenet2012").is_dir():
        raise UsageError(f"--data_dir {data_dir} holds TFDS records, which are not read. {_LAYOUT}")
    raise UsageError(f"--data_dir {data_dir} has no {names[0]}/ folder. {_LAYOUT}")


def _is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not name.startswith(".")


def _list_classes(folder: Path) -> dict[str, list[str]]:
    """The image names in each class folder, all sorted."""
    try:
        entries = sorted(os.listdir(folder))
        listed = {
            name: sorted(filter(_is_image, os.listdir(folder / name)))
            for name in entries
            if not name.startswith(_LITTER) and (folder / name).is_dir()
        }
    except OSError as error:
        raise UsageError(f"{error.filename} cannot be listed: {error.strerror}.") from None
    if any(listed.values()):
        # An empty synset folder is still a class: without it, every later label would shift.
        return {name: files for name, files in listed.items() if files or _SYNSET.fullmatch(name)}
    if any(map(_is_image, entries)):
        raise UsageError(
            f"{folder} is one flat folder of images, which says nothing of their classes. With a "
            "file `labels` that has the synset of each image, one to a line in the order of their "
            "names, sort them by running this in that folder:\n"
            "  find . -maxdepth 1 -name '*.JPEG' | LC_ALL=C sort | paste - labels | "
            'while read -r image class; do mkdir -p "$class" && mv "$image" "$class"; done'
        )
    raise UsageError(f"{folder} has no class folders with images. {_LAYOUT}")


def _source(
    folder: Path,
    classes: Mapping[str, list[str]],
    labels: Mapping[str, int],
    transform: PhotoTransform,
) -> PhotoSource:
    if unknown := [name for name, files in classes.items() if files and name not in labels]:
        raise UsageError(
            f"{folder} has {len(unknown)} classes that the train split lacks, such as "
            f"{unknown[0]}. Labels are ranks among the train split's class folders, so add these "
            "classes there or remove them here."
        )
    names = [f"{name}/{file}" for name, files in classes.items() for file in files]
    targets = [labels[name] for name, files in classes.items() for _ in files]
    return PhotoSource(str(folder.absolute()), names, targets, transform)


def _open_test(
    root: Path, labels: Mapping[str, int], transform: PhotoTransform
) -> tuple[PhotoSource | None, list[str]]:
    """ImageNet-v2, whose folders are named by label, or else a test/ folder named by class."""
    candidates = [root / _V2_FOLDER, root / "imagenet_v2" / _V2_FOLDER]
    if folder := _first_folder([*candidates, root] if (root / "0").is_dir() else candidates):
        classes = _list_classes(folder)
        numbered = {str(rank): rank for rank in labels.values()}
        if classes.keys() <= numbered.keys():
            return _source(folder, classes, numbered, transform), []
        return None, [f"{folder} is not used, as it has labels that the train split lacks"]
    folder = root / "test"
    # The competition's own test/ is flat and unlabelled, and so of no use.
    if folder.is_dir() and any((folder / name).is_dir() for name in labels):
        source = _source(folder, _list_classes(folder), labels, transform)
        return source, [f"the test split is {folder}, not ImageNet-v2"]
    if (root / "imagenet_v2" / "matched-frequency").is_dir():
        return None, [f"ImageNet-v2 in {root} is TFDS records, which are not read"]
    return None, []
