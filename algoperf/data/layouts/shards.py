"""Recognises ImageNet in files that each hold many images, and checks that none is missing."""

import collections
import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from algoperf.data.formats import tfds
from algoperf.data.layouts import survey
from algoperf.data.layouts.survey import Folder
from algoperf.errors import UsageError
from algoperf.storage.paths import Location

# Each format has a pattern for its files' names, and a description for the user.
_FORMATS = {
    "parquet": (r".*\.parquet", "Hugging Face's parquet files"),
    "named_tar": (r"[a-z]+_images(_\d+)?\.tar(\.gz)?", "Hugging Face's tar files"),
    "webdataset": (r"(.*[-_.])?\d+\.(tar|tar\.gz|tgz)", "WebDataset shards"),
    "cloud_tpu": (r"[\w-]+-\d+-of-\d+(\.tfrecords?)?", "the Cloud TPU guide's TFRecord files"),
}
_TFDS_FORMATS = {"tfrecord": "TFDS records", "array_record": "TFDS's ArrayRecord files"}
# The search for shards enters only folders with such names, to keep out of other data sets.
_USUAL_FOLDER = re.compile(
    r"(?i).*(imagenet|ilsvrc|records?|wds|webdataset|parquet|shards).*|"
    r"default|snapshots|main|[0-9a-f]{40}|\d+\.\d+\.\d+"
)
_NUMBERED = re.compile(r"(.*?)(\d+)(?:-of-(\d+).*|\.\D+)")
_TIMM_INFO_FILE, _MAX_INFO_BYTES = "_info.json", 16 << 20


@dataclass(frozen=True, kw_only=True)
class ShardLayout:
    """A data set whose files each hold many images."""

    name: str
    format: str  # A key of `READERS` in data/prepare/imagenet_readers.py.
    root: Location
    splits: dict[str, list[Location]]
    lengths: Mapping[str, int] = field(default_factory=dict)  # Images in each file, if known.
    class_names: Sequence[str] = ()

    def require_whole(self) -> None:
        """Refuses a data set of which a split or a shard is missing."""
        for split, paths in self.splits.items():
            if not paths:
                raise UsageError(f"{self.root} has {self.name}, but none of the {split} split.")
            missing = [path.name for path in paths if not path.is_file()]
            if missing := missing or _missing_numbers([path.name for path in paths], self.root):
                examples = ", ".join(missing[:20]) + (", ..." if len(missing) > 20 else "")
                raise UsageError(
                    f"{self.root} lacks {len(missing):,} of its {split} shards: {examples}. "
                    "Restore them."
                )


def from_tfds(dataset: tfds.TfdsDataset, splits: Sequence[str]) -> ShardLayout:
    """Returns the layout of these splits of a TFDS data set."""
    if dataset.file_format not in _TFDS_FORMATS:
        dataset.require_tfrecord()
    shards = {split: dataset.splits.get(split, ([], [])) for split in splits}
    return ShardLayout(
        name=_TFDS_FORMATS[dataset.file_format],
        format=dataset.file_format,
        root=dataset.folder,
        splits={split: [dataset.folder / n for n in names] for split, (names, _) in shards.items()},
        lengths={n: count for pair in shards.values() for n, count in zip(*pair, strict=True)},
        class_names=dataset.class_names(),
    )


def usual_folders(folders: Sequence[Folder]) -> list[Folder]:
    """Returns the sampled folders that may be ImageNet's, to judge by the names on their paths."""
    usual = {folders[0].parts: folders[0]}
    for folder in folders[1:]:
        name, parent = folder.parts[-1], usual.get(folder.parts[:-1])
        if parent and (_USUAL_FOLDER.fullmatch(name) or survey.is_container(name)):
            usual[folder.parts] = folder
    return list(usual.values())


def find(folders: Sequence[Folder]) -> ShardLayout | None:
    """Returns the one set of shards in these folders, or None. Its test split is of no use."""
    sets: dict[tuple[str, Location], dict[str, list[Location]]] = collections.defaultdict(
        lambda: {"train": [], "validation": []}
    )
    for folder in folders:
        folder_split = survey.split_of_folders(folder.parts[-1:])
        home = survey.parent_of(folder.path) if folder_split else folder.path
        for name in folder.files:
            formats = (key for key, (pattern, _) in _FORMATS.items() if re.fullmatch(pattern, name))
            if key := next(formats, None):
                split = survey.split_in(name) or folder_split
                if split in ("train", "validation"):
                    sets[key, home][split].append(folder.path / name)
    whole_sets = [key for key, splits in sets.items() if all(splits.values())]
    if len(whole_sets) > 1:
        places = " and ".join(f"{_FORMATS[key][1]} in {home}" for key, home in whole_sets[:2])
        raise UsageError(f"There are both {places}. Name a folder that holds only one of them.")
    if not sets:
        return None
    key, home = (whole_sets or list(sets))[0]
    splits, lengths = sets[key, home], _timm_lengths(home) if key == "webdataset" else {}
    for split, paths in splits.items():
        # A shard that timm's index lists is expected, so that a missing last one is noticed too.
        names = {path.name for path in paths}
        listed = [name for name in lengths if survey.split_in(name) == split]
        if names.intersection(listed):
            paths += [survey.parent_of(paths[0]) / name for name in listed if name not in names]
    return ShardLayout(name=_FORMATS[key][1], format=key, root=home, splits=splits, lengths=lengths)


def _timm_lengths(folder: Location) -> dict[str, int]:
    """Returns the number of images in each shard, if the folder has an index in timm's form."""
    errors = (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError)
    with contextlib.suppress(*errors), (folder / _TIMM_INFO_FILE).open("rb") as file:
        return {
            name.rpartition("/")[2]: int(length)
            for split in json.loads(file.read(_MAX_INFO_BYTES))["splits"].values()
            for name, length in zip(split["filenames"], split["shard_lengths"], strict=True)
        }
    return {}


def _missing_numbers(names: Sequence[str], root: Location) -> list[str]:
    """Returns the shards that the others' numbers show to be missing, and refuses a mixed set."""
    matches = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if not matches:
        return []
    first, numbers = matches[0], dict[int, str]()
    for match in matches:
        is_repeat = numbers.setdefault(int(match[2]), match[0]) != match[0]
        if is_repeat or match.group(1, 3) != first.group(1, 3):
            other = numbers[int(match[2])] if is_repeat else first[0]
            raise UsageError(
                f"{root} has both {other} and {match[0]}, which are of two sets of shards. Move "
                "one set away."
            )
    count = int(first[3] or 0)
    if max(count, *numbers) > tfds.MAX_SHARDS:
        raise UsageError(f"{root} has a split of over the limit of {tfds.MAX_SHARDS:,} shards.")
    # All the published sets count from 0, but a whole set that counts from 1 is taken too.
    start = int(0 not in numbers and max(numbers) == count)
    return [
        f"{first[1]}{number:0{len(first[2])}}" + (f"-of-{first[3]}" if count else "")
        for number in range(start, max(count, max(numbers)))
        if number not in numbers
    ]
