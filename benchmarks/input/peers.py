"""Builds other libraries' ImageNet pipelines, each as a function that reads every file once."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

Pass: TypeAlias = Callable[[], object]

BATCH, THREADS = 50, 2


def _data_loader(folder: Path, transform: Any, workers: int, **options: Any) -> Pass:
    import torch
    from torchvision.datasets import ImageFolder

    torch.set_num_threads(1)
    images = ImageFolder(folder, transform, **options)
    loader = torch.utils.data.DataLoader(
        images, BATCH, shuffle=True, num_workers=workers, persistent_workers=workers > 0
    )
    return lambda: sum(len(batch) for batch, _ in loader)


def pillow_to_float(folder: Path, randaugment: bool) -> Pass:
    """Loads with Pillow in `DataLoader` workers, and ends in normalised floats."""
    from torchvision import transforms as t

    steps = [
        t.RandomResizedCrop(224),
        t.RandomHorizontalFlip(),
        *[t.RandAugment(2, 10)] * randaugment,
    ]
    return _data_loader(
        folder, t.Compose([*steps, t.ToTensor(), t.Normalize([0.45] * 3, [0.22] * 3)]), THREADS
    )


def torchvision_v2(folder: Path, randaugment: bool) -> Pass:
    """Loads with `transforms.v2` in this process, so that no batch moves between processes."""
    from torchvision import io
    from torchvision.transforms import v2 as t

    def decode(path: str) -> Any:
        return io.decode_jpeg(io.read_file(path), io.ImageReadMode.RGB)

    steps = [
        t.RandomResizedCrop(224),
        t.RandomHorizontalFlip(),
        *[t.RandAugment(2, 10)] * randaugment,
    ]
    return _data_loader(folder, t.Compose(steps), 0, loader=decode)


def dali(folder: Path, randaugment: bool) -> Pass:
    """Loads with DALI on the CPU, with no work ahead that would fall outside the timed pass."""
    from nvidia.dali import fn, pipeline_def
    from nvidia.dali.auto_aug.rand_augment import rand_augment

    synchronous = {"exec_async": False, "exec_pipelined": False, "exec_dynamic": False}

    @pipeline_def(
        batch_size=BATCH,
        num_threads=THREADS,
        device_id=None,
        enable_conditionals=randaugment,
        **synchronous,
    )
    def define() -> Any:
        files, labels = fn.readers.file(file_root=str(folder), random_shuffle=True, initial_fill=1)
        images = fn.decoders.image_random_crop(files, random_area=[0.08, 1.0])
        images = fn.resize(images, resize_x=224, resize_y=224)
        images = fn.flip(images, horizontal=fn.random.coin_flip())
        return (rand_augment(images, n=2, m=10) if randaugment else images), labels

    pipeline, batches = define(), len(list(folder.glob("*/*"))) // BATCH
    return lambda: sum(len(pipeline.run()[0]) for _ in range(batches))


def tf_data(folder: Path, randaugment: bool, method: str) -> Pass:
    """Loads with tf.data and the given resize method. The reference's pipeline uses bicubic.

    The folder holds class folders, or else shards.
    """
    import tensorflow as tf

    shards = [str(path) for path in folder.glob("imagenet2012/*/*-train.tfrecord-*")]
    image_feature = {"image": tf.io.FixedLenFeature((), tf.string)}

    def load(item: Any) -> Any:
        file = (
            tf.io.parse_single_example(item, image_feature)["image"]
            if shards
            else tf.io.read_file(item)
        )
        begin, size, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(file),
            [[[0.0, 0.0, 1.0, 1.0]]],
            area_range=(0.08, 1),
            max_attempts=10,
        )
        image = tf.image.decode_and_crop_jpeg(file, tf.concat([begin[:2], size[:2]], 0), channels=3)
        image = tf.image.random_flip_left_right(
            tf.saturate_cast(tf.image.resize(image, (224, 224), method), tf.uint8)
        )
        return _random_tf_op(tf, _random_tf_op(tf, image)) if randaugment else image

    items = (
        tf.data.TFRecordDataset(shards)
        if shards
        else tf.data.Dataset.from_tensor_slices([str(path) for path in folder.glob("*/*")])
    )
    batches = items.map(load, num_parallel_calls=THREADS).batch(BATCH)
    return lambda: sum(len(batch) for batch in batches)


def _random_tf_op(tf: Any, x: Any) -> Any:
    """Applies one of our 16 RandAugment ops to the image `x`. tf.data has none of its own."""

    def affine(*matrix: float) -> Any:
        return tf.raw_ops.ImageProjectiveTransformV3(
            images=x[None],
            transforms=[[*matrix, 0, 0]],
            output_shape=[224, 224],
            fill_value=128,
            interpolation="NEAREST",
        )[0]

    def real(image: Any) -> Any:
        return tf.cast(image, tf.float32)

    def blend(base: Any) -> Any:
        return tf.saturate_cast(base + 1.9 * (real(x) - base), tf.uint8)

    def sharpness() -> Any:
        weights = tf.tile(
            tf.constant([[1.0, 1, 1], [1, 5, 1], [1, 1, 1]])[..., None, None] / 13, [1, 1, 3, 1]
        )
        return blend(tf.nn.depthwise_conv2d(real(x)[None], weights, [1] * 4, "SAME")[0])

    def autocontrast() -> Any:
        low, high = real(tf.reduce_min(x, [0, 1])), real(tf.reduce_max(x, [0, 1]))
        return tf.saturate_cast((real(x) - low) * (255 / tf.maximum(high - low, 1)), tf.uint8)

    def equalized(channel: Any) -> Any:
        below = tf.cumsum(tf.math.bincount(channel, minlength=256), exclusive=True)
        return tf.gather(tf.saturate_cast(below // 196, tf.uint8), channel)

    ops = [
        lambda: affine(1, 0.3, 0, 0, 1, 0),
        lambda: affine(1, 0, 0, 0.3, 1, 0),
        lambda: affine(1, 0, 100, 0, 1, 0),
        lambda: affine(1, 0, 0, 0, 1, 100),
        lambda: affine(0.866, -0.5, 71, 0.5, 0.866, -41),
        lambda: blend(0.0),
        lambda: blend(real(tf.image.rgb_to_grayscale(x))),
        lambda: blend(tf.reduce_mean(real(tf.image.rgb_to_grayscale(x)))),
        sharpness,
        lambda: tf.bitwise.bitwise_and(x, 0xF0),
        lambda: 255 - x,
        lambda: x,
        lambda: tf.where(x < 128, x + 110, x),
        autocontrast,
        lambda: tf.stack([equalized(c) for c in tf.unstack(tf.cast(x, tf.int32), 3, -1)], -1),
        lambda: tf.where(
            tf.pad(tf.ones((81, 81, 1), tf.bool), [[43, 100], [100, 43], [0, 0]]),
            tf.uint8.as_numpy_dtype(128),
            x,
        ),
    ]
    return tf.ensure_shape(
        tf.switch_case(tf.random.uniform((), 0, 16, tf.int32), ops), (224, 224, 3)
    )
