"""Writes class folders again with a publisher's own library, in the environment that has it."""

import sys
from pathlib import Path

library, folders, raw = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
synsets = sorted(path.name for path in (folders / "train").iterdir())
splits = {
    split: [(path, synsets.index(path.parent.name)) for path in (folders / name).glob("*/*.JPEG")]
    for split, name in (("train", "train"), ("validation", "val"))
}


def with_datasets():
    import datasets

    labels = datasets.ClassLabel(names=[f"class {synset}" for synset in synsets])
    features = datasets.Features({"image": datasets.Image(), "label": labels})
    (raw / "data").mkdir(parents=True)
    for split, rows in (splits | {"test": [(splits["train"][0][0], -1)] * 2}).items():
        images = [{"bytes": path.read_bytes(), "path": None} for path, _ in rows]
        columns = {"image": images, "label": [label for _, label in rows]}
        table = datasets.Dataset.from_dict(columns, features)
        for number in range(2):
            table.shard(2, number).to_parquet(raw / f"data/{split}-{number:05}-of-00002.parquet")


def with_tensorflow():
    import tensorflow as tf

    def feature(value):
        if isinstance(value, int):
            return tf.train.Feature(int64_list=tf.train.Int64List(value=[value]))
        return tf.train.Feature(bytes_list=tf.train.BytesList(value=[value]))

    for split, rows in splits.items():
        (raw / split).mkdir(parents=True)
        for number in range(2):
            with tf.io.TFRecordWriter(str(raw / split / f"{split}-{number:05}-of-00002")) as writer:
                for path, label in rows[number::2]:
                    values = {"encoded": path.read_bytes(), "class/label": label + 1}
                    values |= {"format": b"JPEG", "channels": 3, "filename": path.name.encode()}
                    features = {f"image/{key}": feature(value) for key, value in values.items()}
                    example = tf.train.Example(features=tf.train.Features(feature=features))
                    writer.write(example.SerializeToString())


def with_tfds():
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True
    features = {
        "image": tfds.features.Image(encoding_format="jpeg"),
        "label": tfds.features.ClassLabel(names=synsets),
        "file_name": tfds.features.Text(),
    }
    examples = {
        split: [(p.name, {"image": p, "label": label, "file_name": p.name}) for p, label in rows]
        for split, rows in splits.items()
    }
    builder = tfds.dataset_builders.AdhocBuilder(
        name="imagenet2012",
        version="5.1.0",
        data_dir=raw,
        features=tfds.features.FeaturesDict(features),
        split_datasets=examples,
        file_format="array_record",
    )
    settings = tfds.download.DownloadConfig(try_download_gcs=False, num_shards=2)
    builder.download_and_prepare(download_config=settings)


{"datasets": with_datasets, "tensorflow": with_tensorflow, "tfds": with_tfds}[library]()
