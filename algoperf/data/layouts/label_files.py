"""Reads a text file of image names and labels, such as Kaggle's CSV or Caffe's val.txt."""

import csv
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from algoperf.data.images import listing
from algoperf.data.layouts import survey
from algoperf.data.layouts.classes import SYNSET, Label, imagenet_synsets
from algoperf.data.layouts.survey import Folder
from algoperf.errors import UsageError
from algoperf.storage.bucket import ObjectInfo
from algoperf.storage.paths import Location
from algoperf.user_files import read_text

KAGGLE_FILE = "LOC_val_solution.csv"
MAX_BYTES = 256 << 20

_SUFFIXES = (".csv", ".tsv", ".txt")
_MAX_CANDIDATES = 32
_SAMPLED_LINES = 50
_TELLTALE = re.compile(r"(?i)\.(jpe?g|png|bmp|webp)|ilsvrc|n\d{8}|label|class")
_PUBLISHED_NAME, _PUBLISHED_COUNT = re.compile(r"ILSVRC2012_val_(\d{8})"), 50_000
_NUMBER = re.compile(r"(-?\d{1,9})(\.0*)?", re.ASCII)
_WORD_OR_QUOTED = re.compile(r"""".*?"|'.*?'(?!\S)|\S+""")
_UP_TO_IMAGE = re.compile(r"""([^"'].*?\.(?:jpe?g|png|bmp|webp))\s+(.*)""", re.IGNORECASE)
# These are the headings of each column, in lower case and with only their letters, the best first.
_HEADINGS = {
    "name": "path filepath imagepath file filename imagename imageid image img name id",
    "label": "synset wnid predictionstring label labels classid class target category classname",
    "split": "split subset set",
}


class Row(NamedTuple):
    """One image's line in a file of labels."""

    name: str  # The image's path with no suffix. It is empty in a file that lists only labels.
    label: Label
    split: str | None  # This comes from a column, the image's folders or the file's own name.
    line: int


def candidates(folders: Iterable[Folder]) -> list[tuple[Folder, Location]]:
    """Returns the first few files in these folders that may hold labels, each after its folder."""
    paths = (
        (folder, folder.path / name)
        for folder in folders
        for name, info in folder.files.items()
        if name.lower().endswith(_SUFFIXES) and _is_plausible(folder.path / name, info)
    )
    return list(itertools.islice(paths, _MAX_CANDIDATES))


def _is_plausible(path: Location, info: ObjectInfo | None) -> bool:
    """Tells from a file's name or its start whether it is worth parsing, which may take seconds."""
    if not isinstance(path, Path):
        return info is not None and info.size <= MAX_BYTES
    if not (os.path.isfile(path) and os.access(path, os.R_OK)) or path.stat().st_size > MAX_BYTES:
        return False
    return bool(survey.split_in(path.name) or _TELLTALE.search(path.name + _text(path)[:4096]))


def stem_of(path: str) -> str:
    """Returns a path with no image suffix, since a file of labels may leave that out."""
    return path.rpartition(".")[0] if listing.is_image(path.rpartition("/")[2]) else path


def read(path: Location) -> list[Row]:
    """Returns the rows of a file, in which each line has a label, or a name and a label."""
    table = list(_cells(path))
    if all(len(cells) == 1 for _, cells in table):
        return [
            Row("", _label(cells[0]), None, line)
            for line, cells in table
            if _heading(cells[0]) not in _HEADINGS["label"].split()
        ]
    start, columns = _columns([cells for _, cells in table[:_SAMPLED_LINES]], path)
    file_split, rows = survey.split_in(path.name), []
    for line, cells in table[start:]:
        values = {key: cells[column] for key, column in columns.items() if column < len(cells)}
        if not values.get("name"):
            raise UsageError(f"{path}, line {line}: write an image's name, and its label.")
        parts = [part for part in re.split(r"[/\\]", values["name"]) if part not in ("", ".")]
        split_cell = values.get("split", "")
        split = survey.split_in(split_cell) if split_cell else survey.split_of_folders(parts[:-1])
        if split_cell and not split:
            raise UsageError(
                f"{path}, line {line}: the split {split_cell!r:.40} is not train, val or test. "
                "Write one of those."
            )
        label = _label(values.get("label", ""))
        rows.append(Row(stem_of("/".join(parts)), label, split or file_split, line))
    return rows


def is_unlabelled(label: Label) -> bool:
    return label < 0 if isinstance(label, int) else not label


def require_counting_from_zero(rows: Sequence[Row], path: Location) -> None:
    """Refuses numbers like the devkit's. The whole file decides, as a part of it may seem right."""
    numbers = [row.label for row in rows if isinstance(row.label, int)]
    if numbers and min(numbers) > 0 and max(numbers) >= len(imagenet_synsets()):
        raise UsageError(
            f"{path} has numbers from {min(numbers)} to {max(numbers)}. Labels must count from 0 "
            "in the sorted order of the synsets, unlike those of ImageNet's devkit. Give synsets "
            "such as n01440764 instead."
        )


def for_validation(rows: Sequence[Row], images: Sequence[str], path: Location) -> list[Label]:
    """Returns the label of each validation image. Rows for other images are ignored.

    Labels without names are in the order of `images`, or are those of all the published images.
    """
    require_counting_from_zero(rows, path)
    if not any(row.name for row in rows):
        if len(rows) == _PUBLISHED_COUNT and (numbers := published_numbers(images)):
            return [rows[number - 1].label for number in numbers]
        if len(rows) != len(images):
            raise UsageError(
                f"{path} has labels for {len(rows):,} images, but the validation split has "
                f"{len(images):,}. Give a file with each image's name and its label."
            )
        return [row.label for row in rows]
    names = [stem_of(image).rpartition("/")[2] for image in images]
    if len(set(names)) < len(names):
        raise survey.LayoutError(
            f"{path} cannot label the validation images, as two of them have the same name."
        )
    labels: dict[str, Label] = {}
    for name, row in validation_rows(rows):
        if labels.setdefault(name, row.label) != row.label:
            raise UsageError(f"{path}, line {row.line}: {name} already has another label.")
    pairs = zip(images, names, strict=True)
    if missing := [image for image, name in pairs if is_unlabelled(labels.get(name, ""))]:
        raise UsageError(
            f"{path} has labels for {len(images) - len(missing):,} of the {len(images):,} "
            f"validation images, and none for {missing[0]}. Restore that file, or remove the "
            "images that it lacks."
        )
    return [labels[name] for name in names]


def published_numbers(images: Iterable[str]) -> list[int]:
    """Returns the images' numbers if all are named like ILSVRC2012_val_00000001, or else none."""
    matches = (_PUBLISHED_NAME.fullmatch(stem_of(image).rpartition("/")[2]) for image in images)
    numbers = [int(match[1]) if match else 0 for match in matches]
    return numbers if all(0 < number <= _PUBLISHED_COUNT for number in numbers) else []


def validation_rows(rows: Iterable[Row]) -> Iterator[tuple[str, Row]]:
    """Yields the rows that may be of the validation split, each after its image's base name."""
    return ((row.name.rpartition("/")[2], row) for row in rows if row.split in (None, "validation"))


def _text(path: Location) -> str:
    if isinstance(path, Path):
        return read_text(path, "The labels file", MAX_BYTES)
    with path.open("rb") as file, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.flush()
        return read_text(copy.name, f"The labels file {path}, copied to", MAX_BYTES)


def _cells(path: Location) -> Iterator[tuple[int, list[str]]]:
    """Yields the number and the cells of each line that is neither blank nor a comment."""
    lines = [
        (number, line)
        for number, line in enumerate(_text(path).split("\n"), 1)
        if line.strip(" \t,;|\"'\xa0\x1a") and not line.lstrip().startswith("#")
    ]
    last_lines = [line for _, line in lines[-_SAMPLED_LINES:]]
    counts = {mark: sum(mark in line for line in last_lines) for mark in "\t;|,"}
    delimiter = next((mark for mark in counts if 2 * counts[mark] > len(last_lines)), None)
    for number, line in lines:
        if delimiter:
            try:
                (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            except csv.Error as error:
                raise UsageError(f"{path}, line {number}: {error}. Is it the right file?") from None
        elif match := _UP_TO_IMAGE.match(line.strip()):  # An image's name may have spaces in it.
            cells = [match[1], *_WORD_OR_QUOTED.findall(match[2])]
        else:
            cells = _WORD_OR_QUOTED.findall(line)
        cells = [cell.strip().strip("\"'") for cell in cells]
        while len(cells) > 1 and not cells[-1]:
            cells.pop()
        yield number, cells


def _columns(rows: Sequence[list[str]], path: Location) -> tuple[int, dict[str, int]]:
    """Returns where the data starts, and which columns have the name, the label and the split.

    A header decides. Without one that we know, the first row that looks like data does.
    """
    for index, cells in enumerate(rows):
        headings = list(map(_heading, cells))
        columns = {
            key: headings.index(matches[0])
            for key, choices in _HEADINGS.items()
            if (matches := [choice for choice in choices.split() if choice in headings])
        }
        if {"name", "label"} <= columns.keys():
            return index + 1, columns
        images = [column for column, cell in enumerate(cells) if stem_of(cell) != cell]
        if len(cells) < 2 or not (images or any(map(_is_synset_or_number, cells[1:]))):
            continue
        columns = {"name": images[0] if images else 0}
        others = [column for column in range(len(cells)) if column != columns["name"]]
        if splits := [column for column in others if survey.split_of_folders([cells[column]])]:
            columns["split"] = splits[0]
            others.remove(splits[0])
        synsets = [column for column in others if SYNSET.fullmatch(str(_label(cells[column])))]
        if synsets or len(others) == 1:
            return index, columns | {"label": (synsets or others)[0]}
        break
    raise UsageError(
        f"{path} does not show which columns have the images' names and their labels. Begin it "
        "with a line of headings, in which those two are `path` and `label`."
    )


def _heading(cell: str) -> str:
    return "".join(survey.words_in(cell))


def _is_synset_or_number(cell: str) -> bool:
    label = _label(cell)
    return isinstance(label, int) or bool(SYNSET.fullmatch(label))


def _label(cell: str) -> Label:
    """Returns a cell's number or name. Kaggle follows the synset with the objects' boxes."""
    if match := _NUMBER.fullmatch(cell):
        return int(match[1])
    first_word = next(iter(cell.split()), "")
    return first_word if SYNSET.fullmatch(first_word) else cell
