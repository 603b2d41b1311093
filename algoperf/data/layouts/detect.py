"""Finds out which layout a folder has, and says what to do if a run cannot read that layout."""

import functools
import itertools
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from algoperf.data.formats import tfds
from algoperf.data.layouts import folders, label_files, shards, survey, trees
from algoperf.data.layouts.classes import SYNSET
from algoperf.data.layouts.files import FileLayout
from algoperf.data.layouts.folders import UnlabelledError
from algoperf.data.layouts.shards import ShardLayout
from algoperf.data.layouts.survey import Folder, LayoutError
from algoperf.data.layouts.trees import LabelFile
from algoperf.data.options import InputOptions
from algoperf.errors import UsageError
from algoperf.storage.paths import Location

RECORDS = "imagenet2012"
TRAIN_TAR, VAL_TAR = "ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar"
EXPECTED = (
    f"It must hold train/<class>/<image> and val/<class>/<image>, TFDS records in {RECORDS}/, or "
    "another layout of docs/imagenet.md. docs/data.md says how to get each data set."
)

# These folders may lie between the one that the user names and the splits, in this order.
_WRAPPERS = ("imagenet", "imagenet-object-localization-challenge", "ILSVRC", "Data", "CLS-LOC")


class NotImageNetError(LayoutError):
    """Says that a folder has nothing that looks like ImageNet."""


@dataclass(frozen=True)
class TarLayout:
    """The two tar files from image-net.org."""

    root: Location
    name = "ImageNet's own tar files"


Layout: TypeAlias = FileLayout | ShardLayout | TarLayout


def roots(data_dir: Location) -> list[Location]:
    """Returns the folders that may hold the data. `algoperf data prepare` writes the last two."""
    return [data_dir, data_dir / "imagenet/jax", data_dir / "imagenet/pytorch"]


def for_reading(
    data_dir: Location, inputs: InputOptions, *, records: bool = True
) -> FileLayout | tfds.TfdsDataset:
    """Returns the data in --data_dir, or refuses with the command that makes it readable.

    Records are preferred to image files, unless `records` is false.
    """
    failures: dict[Location, LayoutError] = {}
    datasets, usual_roots = [], roots(data_dir)
    # --data_dir comes twice. The first time, only a folder named train/ goes before prepared data.
    for index, root in enumerate(itertools.chain(usual_roots, _levels(data_dir))):
        if records and (dataset := tfds.find(root, RECORDS)):
            if dataset.file_format == "tfrecord":
                return dataset
            datasets.append(dataset)
        if root in failures or (index < len(usual_roots) and not (root / "train").is_dir()):
            continue
        try:
            if layout := folders.read(root, data_dir, inputs):
                return layout
        except LayoutError as error:
            failures[root] = error
    if datasets:
        name = shards.from_tfds(datasets[0], ()).name
        raise UsageError(
            f"{datasets[0].folder} holds {name}, which a run cannot read. Prepare it again as "
            f"tfrecord with TFDS, or convert it. {_conversion(data_dir, datasets[0].folder)}"
        )
    if records and not failures and (data_dir / RECORDS).is_dir():
        raise UsageError(f"{data_dir / RECORDS} has no <version>/{tfds.INFO_FILE}. {EXPECTED}")
    return _in_place_or_refusal(data_dir, failures)


def _in_place_or_refusal(data_dir: Location, failures: dict[Location, LayoutError]) -> FileLayout:
    """Returns images that their own names label, or else raises the most helpful error."""
    sample = survey.sample(data_dir)
    root, failure = next(iter(failures.items()), (data_dir, None))
    if isinstance(failure, UnlabelledError) and not _tree_labels(sample):
        download = f" Or have the published labels downloaded. {_conversion(data_dir, root)}"
        raise UsageError(
            f"{failure} A run then reads it as it is."
            f"{download if failure.has_published_names else ''}"
        )
    if tree_root := trees.root_of_named_images(sample):
        try:
            return trees.read(tree_root)
        except LayoutError as error:
            failure = error
    outputs = [root for root in roots(data_dir)[1:] if root.is_dir()]
    for place, folders_there in [(data_dir, sample), *((o, survey.sample(o)) for o in outputs)]:
        if layout := _packed(folders_there):
            root, name = layout.root, layout.name
        elif files := _tree_labels(folders_there):
            root, name = place, f"a tree of images with their labels in {files[0].path.name}"
        else:
            continue
        raise UsageError(
            f"{root} holds {name}, which a run cannot read. {_conversion(data_dir, root)}"
        )
    raise _described("--data_dir", sample, failure)


def for_converting(raw_dir: Location, labels: Path | None, val_labels: Path | None) -> Layout:
    """Returns the data in --raw_dir. The two files of labels are those that the user named."""
    sample = survey.sample(raw_dir)
    named_files = [
        LabelFile(path, label_files.read(path), split)
        for path, split in ((labels, None), (val_labels, "validation"))
        if path
    ]
    if labels:
        return trees.read(raw_dir, named_files)
    failure, tree_labels = None, functools.cache(lambda: _tree_labels(sample))
    for root in _levels(raw_dir):
        if dataset := tfds.find(root, RECORDS):
            return shards.from_tfds(dataset, ("train", "validation"))
        try:
            layout = folders.read(root, raw_dir, None, val_labels=val_labels, sort_all=True)
        except LayoutError as error:
            failure = failure or error
            continue
        # Folders with other names may be no classes, so a file of labels has the last word.
        if layout and (all(map(SYNSET.fullmatch, layout.classes)) or not tree_labels()):
            return layout
    if files := tree_labels():
        others = [file for file in files if not val_labels or _lists_train_images(file)]
        return trees.read(raw_dir, [*others, *named_files])
    if tree_root := trees.root_of_named_images(sample):
        try:
            return trees.read(tree_root, named_files)
        except LayoutError as error:
            failure = error
    if packed := _packed(sample):
        return packed
    if isinstance(failure, UnlabelledError):
        raise failure
    if val_labels and not failure and any(folder.images() for folder in sample):
        return trees.read(raw_dir, named_files)
    raise _described("--raw_dir", sample, failure)


def _levels(top: Location) -> Iterator[Location]:
    """Yields a folder, and then each level of Kaggle's download that lies below it."""
    yield top
    for name in _WRAPPERS:
        if (top / name).is_dir():
            yield (top := top / name)


def _tree_labels(sample: Sequence[Folder]) -> list[LabelFile]:
    """Returns the files of labels in a tree, unless its train images are in folders by synset."""
    is_sorted = any(
        survey.split_of_folders(folder.parts[-1:]) == "train"
        and any(map(SYNSET.fullmatch, folder.subfolders))
        for folder in sample
    )
    has_validation = any(survey.split_of_folders(folder.parts) == "validation" for folder in sample)
    return [] if is_sorted and has_validation else trees.find_label_files(sample)


def _lists_train_images(file: LabelFile) -> bool:
    return any((row.split or file.split) != "validation" for row in file.rows)


def _packed(sample: Sequence[Folder]) -> ShardLayout | TarLayout | None:
    """Returns the layout of any shards or tar files of ImageNet in the sampled folders."""
    usual = shards.usual_folders(sample)
    archives = (TarLayout(folder.path) for folder in usual if TRAIN_TAR in folder.files)
    return shards.find(usual) or next(archives, None)


def _described(flag: str, sample: Sequence[Folder], failure: LayoutError | None) -> LayoutError:
    """Returns the error for a folder in no known layout, which lists what is there."""
    has_images = any(folder.images() for folder in sample)
    problem = failure or f"{flag} {sample[0].path} has no train/ folder."
    advice = (
        " Any other tree of images can be converted with a file of their names and labels: "
        "`algoperf data prepare --imagenet --raw_dir=FOLDER --imagenet_labels=FILE`."
    )
    text = f"{problem} {EXPECTED}{advice if has_images else ''} This is what it holds:"
    return (LayoutError if failure else NotImageNetError)(f"{text}\n{survey.describe(sample)}")


def _conversion(data_dir: Location, root: Location) -> str:
    """Returns a sentence, and on a line of its own the command that converts the data in `root`.

    If it can, the command writes below --data_dir, where the same run then finds the result.
    """
    output = data_dir / "imagenet/pytorch"
    is_in_output = any(f"{root}/".startswith(f"{folder}/") for folder in roots(data_dir)[1:])
    flags = {"raw_dir": (root if is_in_output else data_dir).absolute()}
    sentence = "This command converts it with the images unchanged, and prints the new --data_dir"
    if isinstance(data_dir, Path) and os.access(data_dir, os.W_OK):
        flags["data_dir"] = data_dir.absolute()
        sentence = "This command converts it with the images unchanged, for the same --data_dir"
    words = [f"--{name}={shlex.quote(str(path))}" for name, path in flags.items()]
    if f"{root}/".startswith(f"{output}/"):
        words.append("--framework=jax")  # Class folders would go where the raw files are.
    return f"{sentence}:\n  algoperf data prepare --imagenet {' '.join(words)}"
