"""Data sets of any size, made of links to the real photographs."""

import contextlib
import itertools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from algoperf.data.options import DataOptions, InputOptions
from algoperf.workloads import registry
from algoperf.workloads.dataset import Dataset, open_dataset
from benchmarks.common import REAL_DATA


def photographs() -> list[Path]:
    paths = sorted((REAL_DATA / "imagenet-sample").absolute().glob("*/*.JPEG"))
    if not paths:
        print(f"input: skipped, as {REAL_DATA} has no imagenet-sample; see docs/development.md")
        sys.exit()
    return paths


@contextlib.contextmanager
def class_folders(train: int, validation: int = 200) -> Iterator[Path]:
    paths = photographs()
    with tempfile.TemporaryDirectory() as name:
        for split, count in (("train", train), ("val", validation)):
            for number, path in zip(range(count), itertools.cycle(paths)):
                link = Path(name, "folders", split, path.parent.name, f"{number}.JPEG")
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(path)
        yield Path(name, "folders")


def opened(workload: str, place: Path | str, options: InputOptions) -> Dataset:
    data = DataOptions(data_dir=options.locate(place), inputs=options)
    return open_dataset(registry.TASKS[workload], data)
