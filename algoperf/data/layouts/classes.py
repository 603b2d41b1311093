"""Decides which class each label stands for, so that all layouts get the class folders' labels.

In class folders, a label is the position of its class among the train split's sorted names. So a
layout that stores numbers needs class names that sort into exactly those positions.
"""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from absl import logging

from algoperf.data.images import listing
from algoperf.errors import UsageError

SYNSET = re.compile(r"n\d{8}")
Label: TypeAlias = int | str  # A layout stores either a class's number or its name.

_SYNSET_IN_PATH = re.compile(r"(?<![^\W_])n\d{8}(?![^\W_])")
_SYNSET_SUFFIX = re.compile(r"_(n\d{8})(?=\.\w+$)")
_MAX_NAME_BYTES = 200


class Observation(NamedTuple):
    """An image's label, with the synset that its name or its record gives, if any."""

    label: Label
    synset: str | None


@functools.cache
def imagenet_synsets() -> list[str]:
    """Returns ImageNet's 1,000 synsets in the order of their labels, which is the sorted order."""
    return Path(__file__).with_name("synsets.txt").read_text().split()


def synset_in(path: str) -> str | None:
    """Returns the last synset in an image's path, as in `n01440764/n01440764_18.JPEG`."""
    return next(reversed(_SYNSET_IN_PATH.findall(path)), None)


def synset_suffix(name: str) -> str | None:
    """Returns the synset that Hugging Face adds to a name, as in `..._n01751748.JPEG`."""
    return suffix[1] if (suffix := _SYNSET_SUFFIX.search(name)) else None


def original_name(path: str) -> str:
    """Returns the name that an image has in class folders, which decides its place among them."""
    return _SYNSET_SUFFIX.sub("", path.rpartition("/")[2])


def resolve(
    train: Collection[Observation],
    validation: Collection[Observation],
    origin: object,
    *,
    stored_names: Sequence[str] = (),
    may_count_from_one: bool = False,
) -> tuple[list[str], dict[Label, str]]:
    """Returns the classes in the order of their labels, and the class of each stored label.

    `stored_names` is the layout's own list of its classes, if it has one. `may_count_from_one`
    is for a format that does not say where its numbers start. `origin` names the data in errors.
    """
    train_labels, validation_labels = ({label for label, _ in s} for s in (train, validation))
    names = sorted(label for label in train_labels if isinstance(label, str))
    if not names:
        classes, class_of = _name_numbers(
            train, validation, origin, stored_names, may_count_from_one
        )
    elif len(names) == len(train_labels):
        classes, class_of = names, {name: _as_folder_name(name, origin) for name in names}
    else:
        raise UsageError(
            f"{origin} labels some train images by number, and others by a name such as "
            f"{names[0]!r:.40}. Use one kind of label."
        )
    return classes, class_of | match(validation_labels - class_of.keys(), classes, origin)


def match(labels: Collection[Label], classes: Sequence[str], origin: object) -> dict[Label, str]:
    """Returns the class of each validation label, given the train split's classes.

    A number may be a class's position, ImageNet's own label for it, or its name. The reading that
    gives every number a class is taken.
    """
    numbers = sorted(label for label in labels if isinstance(label, int))
    known = set(classes)
    if unknown := sorted(
        label for label in labels if isinstance(label, str) and label not in known
    ):
        raise UsageError(
            f"{origin} has the label {unknown[0]!r:.40}, which is no class of the train split. "
            f"Its classes have names such as {classes[0]}."
        )
    if all(map(str.isdecimal, classes)):
        readings = [{int(name): name for name in classes}]
    else:
        readings = [dict(enumerate(classes)), dict(enumerate(imagenet_synsets()))]
    fits = {
        tuple(reading[number] for number in numbers)
        for reading in readings
        if all(reading.get(number) in known for number in numbers)
    }
    if len(fits) != 1:
        raise UsageError(
            f"{origin} has validation labels from {numbers[0]} to {numbers[-1]}, which do not say "
            f"which of the train split's {len(classes):,} classes each image is in. Numbers must "
            "count from 0 in the sorted order of the classes, unlike those of ImageNet's devkit. "
            f"Give names such as {classes[0]} instead."
        )
    class_of: dict[Label, str] = dict(zip(numbers, fits.pop(), strict=True))
    return class_of | {label: label for label in labels if isinstance(label, str)}


def _name_numbers(
    train: Collection[Observation],
    validation: Collection[Observation],
    origin: object,
    stored_names: Sequence[str],
    may_count_from_one: bool,
) -> tuple[list[str], dict[Label, str]]:
    """Names numbered classes. A number changes only if the data's own synsets contradict it."""
    pairs = {(label, synset) for label, synset in (*train, *validation) if isinstance(label, int)}
    numbers, official = sorted({number for number, _ in pairs}), imagenet_synsets()
    if numbers[-1] < len(stored_names) and all(map(SYNSET.fullmatch, stored_names)):
        return sorted(set(stored_names)), {number: stored_names[number] for number in numbers}

    named_pairs = {(number, synset) for number, synset in pairs if synset}
    is_official = bool(named_pairs) and named_pairs <= set(enumerate(official))
    has_gaps = numbers[-1] - numbers[0] >= len(numbers)
    is_complete = numbers[0] == 0 and not has_gaps
    counts_from_one = numbers[0] == 1 and (
        numbers[-1] == len(official) or (may_count_from_one and not has_gaps)
    )
    synsets = dict(sorted(named_pairs))
    is_each_named = len(named_pairs) == len(synsets) == len(set(synsets.values())) == len(numbers)
    if named_pairs and not is_official:
        if is_each_named and (is_complete or counts_from_one or _is_misnumbered(synsets)):
            return _by_synset(synsets, has_gaps, origin)
        message = "The labels in %s are kept, but are not ImageNet's own for the synsets there."
        logging.warning(message, origin)
    if counts_from_one and not is_official:
        raise UsageError(
            f"The labels in {origin} run from 1 to {numbers[-1]}, so they seem to count from 1. "
            "Number the classes from 0 in the sorted order of their synsets, or give synsets such "
            f"as {official[0]} instead."
        )
    is_all_trained = len({label for label, _ in train}) == len(numbers)
    if is_complete and is_all_trained and not is_official and len(numbers) != len(official):
        # These may be any of ImageNet's classes, so a synset would claim more than is known.
        classes = [f"{number:0{len(str(numbers[-1]))}}" for number in numbers]
    elif numbers[-1] < len(official):
        classes = official[: len(numbers)] if is_complete else official
    else:
        raise UsageError(
            f"{origin} has the label {numbers[-1]}, but ImageNet's are from 0 to 999. Other labels "
            "must count from 0, with a train image for each."
        )
    return classes, {number: classes[number] for number in numbers}


def _is_misnumbered(synsets: Mapping[int, str]) -> bool:
    """Tells whether numbers put ImageNet's synsets out of order, or count them from 1."""
    names, official = list(synsets.values()), imagenet_synsets()
    return set(names) <= set(official) and (
        names != sorted(names)
        or list(synsets) == list(range(1, len(names) + 1))
        or set(synsets.items()) <= set(enumerate(official, 1))
    )


def _by_synset(
    synsets: Mapping[int, str], has_gaps: bool, origin: object
) -> tuple[list[str], dict[Label, str]]:
    """Takes the data's own synsets as the classes, and warns if that changes a number."""
    is_sparse_imagenet = has_gaps and set(synsets.values()) <= set(imagenet_synsets())
    classes = imagenet_synsets() if is_sparse_imagenet else sorted(synsets.values())
    if not set(synsets.items()) <= set(enumerate(classes)):
        message = (
            "The labels in %s do not count from 0 in the sorted order of the synsets, so each "
            "image gets the label of the synset that it names."
        )
        logging.warning(message, origin)
    return classes, dict[Label, str](synsets.items())


def _as_folder_name(name: str, origin: object) -> str:
    """Returns a class's name, or refuses one that a class folder could not have."""
    is_plain = name.isprintable() and "/" not in name and not listing.is_litter(name)
    if not is_plain or not 0 < len(name.encode()) <= _MAX_NAME_BYTES:
        raise UsageError(
            f"{origin} has the label {name!r:.40}, which cannot be a folder's name. Give synsets "
            "such as n01440764, or numbers."
        )
    return name
