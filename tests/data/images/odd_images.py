"""Generated images of every kind that a data set might hold."""

import io
import itertools
import subprocess

import numpy as np

from algoperf.data.formats import tfrecord
from algoperf.data.images import encoded
from algoperf.data.images.transforms import ImageTransform
from algoperf.data.pipeline import rng
from tests.support import photo


def transform(size=224, randaugment=True, scale=(0.08, 1.0)):
    return ImageTransform(
        crop_size=size,
        resize_size=size * 8 // 7,
        scale_range=scale,
        aspect_range=(3 / 4, 4 / 3),
        use_randaugment=randaugment,
    )


def saved(width=97, height=71, mode="RGB", form="JPEG", **options):
    """Smooth colours with sharp noise on top, so that any slip in the chroma shows."""
    image = photo(width, width, height)
    noise = np.random.default_rng(height).integers(0, 90, (height, width, 3), np.uint8)
    image.frombytes((np.asarray(image) + noise).tobytes())
    image.convert(mode).save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def by_cjpeg(*options, width=97, height=71):
    source = saved(width, height, form="PPM")
    return subprocess.run(["cjpeg", *options], input=source, capture_output=True, check=True).stdout


def samplings():
    """Each that the format allows for the luma, and some where the chroma is the finer."""
    luma = [f"{h}x{v}" for h, v in itertools.product((1, 2, 3, 4), repeat=2) if h * v <= 8]
    return [*luma, "2x2,2x1,1x2", "1x1,2x2,2x2", "2x2,1x2,1x2", "4x1,2x1,1x1", "1x4,1x2,1x1"]


def in_memory(content, label=0):
    return encoded.EncodedImage(b"example", content, 0, len(content), label)


def in_record(content, seek_points):
    record = tfrecord.encode({"image": content, "label": 0, "seek_points": seek_points})
    return in_memory(record, encoded.IN_RECORD)


def uniforms(count, seed=0):
    return rng.uniforms(rng.hashes(seed, np.arange(count)), ImageTransform.DRAWS)


def with_kernel(kernel, examples, image_transform, draws):
    images = np.zeros(
        (len(examples), image_transform.crop_size, image_transform.crop_size, 3), np.uint8
    )
    return images, kernel.load(examples, image_transform, draws, images)


def with_pillow(content, image_transform, draws):
    image = encoded.open_image(content)
    if draws is None:
        return np.asarray(image_transform.for_eval(image))[None]
    return np.array([image_transform.for_training(image, row) for row in draws.tolist()])
