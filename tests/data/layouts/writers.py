"""Writes a data set of class folders again, in each layout in which people have ImageNet."""

import io
import json
import random
import tarfile
from typing import NamedTuple

from algoperf.data.formats import tfrecord
from tests import support


class Sample(NamedTuple):
    name: str
    synset: str
    label: int
    content: bytes


def samples(folder):
    """Returns each split's images, shuffled. An empty train folder counts as a class."""
    synsets = sorted(path.name for path in (folder / "train").iterdir())
    splits = {
        split: [
            Sample(path.name, path.parent.name, synsets.index(path.parent.name), path.read_bytes())
            for path in sorted((folder / name).glob("*/*.JPEG"))
        ]
        for split, name in (("train", "train"), ("validation", "val"))
    }
    for images in splits.values():
        random.Random(0).shuffle(images)
    return splits


def class_folders(root, synsets, empty=()):
    """Writes 3 train and 2 validation images of each class, under ImageNet's own kind of name."""
    for number in range(5 * len(synsets)):
        synset = synsets[number % len(synsets)]
        path = f"train/{synset}/{synset}_{10 ** (number // len(synsets))}.JPEG"
        if number >= 3 * len(synsets):
            path = f"val/{synset}/ILSVRC2012_val_{99 - number:08}.JPEG"
        support.photo(number).save(put(root / path, b""), "JPEG")
    for synset in empty:
        (root / "train" / synset).mkdir(exist_ok=True)
    return root


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def stem(image):
    return image.name.removesuffix(".JPEG")


def shards(images, count=3):
    return [(number, images[number::count]) for number in range(count)]


def kaggle(root, splits):
    top = root / "ILSVRC/Data/CLS-LOC"
    for image in splits["train"]:
        put(top / "train" / image.synset / image.name, image.content)
    for image in splits["validation"]:
        put(top / "val" / image.name, image.content)
        put(root / f"ILSVRC/Annotations/CLS-LOC/val/{stem(image)}.xml", "<annotation/>")
    put(top / "test/ILSVRC2012_test_00000001.JPEG", image.content)
    for name, images in (("val", splits["validation"]), ("train", splits["train"][:2])):
        rows = (f"{stem(i)},{i.synset} 1 2 30 40 {i.synset} 5 6 70 80 \n" for i in images)
        put(root / f"LOC_{name}_solution.csv", "ImageId,PredictionString\n" + "".join(rows))
        numbered = (f"{stem(image)} {number}\n" for number, image in enumerate(images, 1))
        put(root / f"ILSVRC/ImageSets/CLS-LOC/{name}.txt", "".join(numbered))
    put(root / "LOC_synset_mapping.txt", "n01440764 tench, Tinca tinca\n")


def validation_subfolder(root, splits):
    for image in splits["train"]:
        put(root / "train" / image.synset / image.name, image.content)
    for image in splits["validation"]:
        put(root / "val/ILSVRC2012_img_val" / image.name, image.content)
    lines = (f"{image.synset}\n" for image in sorted(splits["validation"]))
    put(root / "validation_labels.txt", "".join(lines))


def sorted_validation_subfolder(root, splits):
    for folder, images in zip(("train", "val/ILSVRC2012_img_val"), splits.values(), strict=True):
        for image in images:
            put(root / folder / image.synset / image.name, image.content)


def hugging_face_name(image):
    return f"{stem(image)}_{image.synset}.JPEG"


def unpacked_tars(root, splits, folders=("train", "val")):
    for folder, images in zip(folders, splits.values(), strict=True):
        for image in images:
            put(root / folder / hugging_face_name(image), image.content)
    put(root / "ILSVRC2012_test_00000001.JPEG", image.content)


def unpacked_in_one_folder(root, splits):
    unpacked_tars(root, splits, (".", "."))


def write_tar(path, members, mode="w"):
    with tarfile.open(put(path, b""), mode) as archive:
        for name, content in members:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def hugging_face_tars(root, splits):
    archives = {f"train_images_{n}": images for n, images in shards(splits["train"])}
    for name, images in (archives | {"val_images": splits["validation"]}).items():
        members = ((hugging_face_name(image), image.content) for image in images)
        write_tar(root / f"data/{name}.tar.gz", members, "w:gz")
    write_tar(root / "data/test_images.tar.gz", [("ILSVRC2012_test_1.JPEG", b"")], "w:gz")


def parquet(root, splits, name=hugging_face_name):
    import pyarrow
    from pyarrow import parquet

    test = [image._replace(label=-1) for image in splits["validation"]]
    for split, images in (splits | {"test": test}).items():
        for number, part in shards(images):
            rows = [
                {"image": {"bytes": i.content, "path": name(i)}, "label": i.label} for i in part
            ]
            path = put(root / f"data/{split}-{number:05}-of-00003.parquet", b"")
            parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=2)


def nameless_parquet(root, splits):
    parquet(root, splits, lambda image: None)


def webdataset(root, splits):
    from webdataset import TarWriter

    info = {}
    for (split, images), digits in zip(splits.items(), (4, 2), strict=True):
        parts = {f"imagenet1k-{split}-{n:0{digits}}.tar": part for n, part in shards(images)}
        info[split] = {"filenames": list(parts), "shard_lengths": list(map(len, parts.values()))}
        for name, part in parts.items():
            with put(root / name, b"").open("wb") as file, TarWriter(file) as writer:
                for image in part:
                    details = {"label": image.label, "filename": image.name}
                    members = {"jpg": image.content, "cls": image.label, "json": details}
                    writer.write({"__key__": stem(image), **members})
    put(root / "_info.json", json.dumps({"name": "imagenet1k", "splits": info}))


def scattered_webdataset(root, splits):
    """The members are in no order, and each shard uses the same keys."""
    for split, images in splits.items():
        for number, part in shards(images):
            members = [(f"./{key}.jpg", image.content) for key, image in enumerate(part)]
            members += [(f"./{key}.cls", b"%d\n" % image.label) for key, image in enumerate(part)]
            random.Random(number).shuffle(members)
            write_tar(root / split / f"{number:06}.tar", members)


def cloud_tpu(root, splits, subfolder="{}"):
    for split, images in splits.items():
        for number, part in shards(images):
            records = (
                tfrecord.encode(
                    {"image/encoded": i.content, "image/class/label": i.label + 1}
                    | {"image/filename": i.name.encode(), "image/class/synset": i.synset.encode()}
                )
                for i in part
            )
            put(root / subfolder.format(split) / f"{split}-{number:05}-of-00003", b"".join(records))


def flat_cloud_tpu(root, splits):
    cloud_tpu(root, splits, ".")


def array_record(root, splits, dataset="imagenet2012/5.1.0"):
    from array_record.python.array_record_module import ArrayRecordWriter

    name, described = dataset.partition("/")[0], []
    for split, images in splits.items():
        for number, part in shards(images):
            path = put(root / dataset / f"{name}-{split}.array_record-{number:05}-of-00003", b"")
            writer = ArrayRecordWriter(str(path), "group_size:1")
            for i in part:
                features = {"image": i.content, "label": i.label, "file_name": i.name.encode()}
                writer.write(tfrecord.encode(features)[12:-4])
            writer.close()
        described.append({"name": split, "shardLengths": [len(p) for _, p in shards(images)]})
    info = {"name": name, "fileFormat": "array_record", "splits": described}
    put(root / dataset / "dataset_info.json", json.dumps(info))


def tree(root, splits):
    rows = ["split,file,label"]
    for split, images in splits.items():
        for number, image in enumerate(images):
            put(root / (path := f"photos/box {number % 2}/{image.name}"), image.content)
            rows.append(f"{split},{path},{image.synset}")
    put(root / "index.csv", "\n".join(rows))


def caffe_lists(root, splits):
    """Both splits are flat and have the same file names, and the labels are numbers."""
    for name, images in zip(("train", "val"), splits.values(), strict=True):
        for number, image in enumerate(images):
            put(root / name / f"{number}.jpg", image.content)
        lines = (f"{number}.jpg {image.label}\n" for number, image in enumerate(images))
        put(root / f"meta/{name}.txt", "".join(lines))


IN_PLACE = [
    *(kaggle, validation_subfolder, sorted_validation_subfolder),
    *(unpacked_tars, unpacked_in_one_folder),
]
# Each of these comes with the words by which a refusal names it.
CONVERTED = {
    parquet: "parquet",
    nameless_parquet: "parquet",
    hugging_face_tars: "Hugging Face's tar files",
    webdataset: "WebDataset",
    scattered_webdataset: "WebDataset",
    cloud_tpu: "Cloud TPU",
    flat_cloud_tpu: "Cloud TPU",
    array_record: "ArrayRecord",
    tree: "labels in index.csv",
    caffe_lists: "labels in train.txt",
}
ALL = [*IN_PLACE, *CONVERTED]
