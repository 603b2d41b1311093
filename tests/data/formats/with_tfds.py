"""Runs in .venv-peers. Checks our shards with the real tensorflow-datasets, and writes its own."""

import sys
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

gcs_utils._is_gcs_disabled = True
folders, packed_dir, tfds_dir = map(Path, sys.argv[1:])
V2 = "imagenetv2-matched-frequency-format-val"


def examples_in(split):
    for label, folder in enumerate(sorted((folders / split).iterdir())):
        for path in folder.iterdir():
            yield {"image": path, "label": label, "file_name": path.name}


for dataset, split, folder in [
    ("imagenet2012/5.1.0", "train", "train"),
    ("imagenet2012/5.1.0", "validation", "val"),
    ("imagenet_v2/matched-frequency/3.0.0", "test", V2),
]:
    builder = tfds.builder_from_directory(packed_dir / dataset)
    raw = builder.as_dataset(split=split, decoders={"image": tfds.decode.SkipDecoding()})
    read = sorted(
        (int(e["label"]), e["file_name"].decode(), e["image"]) for e in tfds.as_numpy(raw)
    )
    assert read == sorted(
        (e["label"], e["file_name"], e["image"].read_bytes()) for e in examples_in(folder)
    )
    assert next(iter(builder.as_dataset(split=split)))["image"].shape[-1] == 3


def write(name, version, image, splits, config=None):
    features = {"image": image, "label": tfds.features.ClassLabel(num_classes=10)}
    builder = tfds.dataset_builders.AdhocBuilder(
        name=name,
        version=version,
        config=config,
        data_dir=tfds_dir,
        features=tfds.features.FeaturesDict(features | {"file_name": tfds.features.Text()}),
        split_datasets={split: list(enumerate(examples)) for split, examples in splits.items()},
    )
    settings = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
    builder.download_and_prepare(download_config=settings)


jpeg = tfds.features.Image(encoding_format="jpeg")
write(
    "imagenet2012", "5.1.0", jpeg, {"train": examples_in("train"), "validation": examples_in("val")}
)
write("imagenet_v2", "3.0.0", jpeg, {"test": examples_in(V2)}, "matched-frequency")
for name, version, shape in (("mnist", "3.0.1", (28, 28, 1)), ("cifar10", "3.0.2", (32, 32, 3))):
    flat = [
        {"image": np.full(shape, 20 * n, np.uint8), "label": n, "file_name": ""} for n in range(10)
    ]
    write(name, version, tfds.features.Image(shape=shape), {"train": flat, "test": flat})
