"""Builds ImageNet folders of any size from links to the real sample photographs."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

from algoperf.data.options import DataOptions, InputOptions
from algoperf.workloads import registry
from algoperf.workloads.dataset import Dataset, open_dataset
from benchmarks.common import REAL_DATA, exit_without_data


def photographs() -> list[Path]:
    """Returns the paths of the real sample JPEGs, or ends the benchmark if there are none."""
    paths = sorted((REAL_DATA / "imagenet-sample").absolute().glob("*/*.JPEG"))
    if not paths:
        exit_without_data(REAL_DATA / "imagenet-sample")
    return paths


@contextlib.contextmanager
def class_folders(train: int, validation: int = 200) -> Iterator[Path]:
    """Yields a temporary ImageNet folder with the given number of images in each split."""
    paths = photographs()
    with tempfile.TemporaryDirectory() as name:
        for split, count in (("train", train), ("val", validation)):
            for number, path in zip(range(count), itertools.cycle(paths)):
                link = Path(name, "folders", split, path.parent.name, f"{number}.JPEG")
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)
        yield Path(name, "folders")


def open_imagenet(workload: str, place: Path | str, options: InputOptions) -> Dataset:
    data = DataOptions(data_dir=options.locate(place), inputs=options)
    return open_dataset(registry.TASKS[workload], data)
