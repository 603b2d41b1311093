"""Compares the kernel with Pillow on a few small images, each time that the kernel is loaded.

They might differ: each links its own build of libjpeg, the system's may have been replaced since
the kernel was built, and compilers can round floats differently.
"""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from algoperf.data.formats import tfrecord
from algoperf.data.images import randaugment
from algoperf.data.images.encoded import IN_RECORD, EncodedImage
from algoperf.data.images.kernel.library import Kernel
from algoperf.data.images.transforms import ImageTransform
from algoperf.data.pipeline import rng

_SIDE = 93  # It takes a row past its second seek point, and ends inside a block.
_CROPS = 4
_TRANSFORM = ImageTransform(
    crop_size=24,
    resize_size=28,
    scale_range=(0.03, 0.4),
    aspect_range=(0.75, 4 / 3),
    use_randaugment=False,
)


def agrees_with_pillow(kernel: Kernel) -> bool:
    """Tells whether the kernel gives Pillow's pixels for each kind of JPEG, and under every op."""
    count = len(randaugment.OPS)
    uniforms = rng.uniforms(np.arange(count), _TRANSFORM.DRAWS)
    uniforms[:, -4] = np.arange(count) / count  # This makes crop n use op n.
    uniforms[:_CROPS, :2] = (0, 0), (0.99, 0.99), (0.99, 0.3), (0.4, 0.6)  # Where each one starts.
    usual_jpeg, augmenting = _jpeg(subsampling="4:2:0"), replace(_TRANSFORM, use_randaugment=True)
    return _agrees(kernel, usual_jpeg, augmenting, uniforms) and all(
        _agrees(kernel, jpeg, _TRANSFORM, uniforms[:_CROPS], may_decline=True)
        for jpeg in _other_jpegs()
    )


def _other_jpegs() -> Iterator[bytes]:
    """Yields a JPEG for each other path through libjpeg and through the kernel."""
    yield _jpeg(subsampling="4:4:4", optimize=True)
    yield _jpeg(subsampling="4:2:0", restart_marker_rows=1)
    yield _jpeg(subsampling="4:2:0", progressive=True)
    yield _jpeg("L")
    yield _jpeg("L", subsampling="4:2:0")
    yield (wide_chroma := _jpeg(subsampling="4:2:2"))
    # Pillow cannot write 4:4:0. In a square image it has as many blocks as 4:2:2, so it is enough
    # to swap the luma's two sampling factors in the frame header.
    factors_at = wide_chroma.index(b"\xff\xc0") + 11
    yield wide_chroma[:factors_at] + b"\x12" + wide_chroma[factors_at + 1 :]


def _jpeg(mode: str = "RGB", **options: Any) -> bytes:
    noise = rng.hashes(0, np.arange(_SIDE * _SIDE * 3)).astype(np.uint8).reshape(_SIDE, _SIDE, 3)
    Image.fromarray(noise).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def _agrees(
    kernel: Kernel,
    jpeg: bytes,
    transform: ImageTransform,
    uniforms: np.ndarray,
    *,
    may_decline: bool = False,
) -> bool:
    """Tells whether the crops of one JPEG are right, both with its seek points and without."""
    image = Image.open(io.BytesIO(jpeg))
    expected = np.array([transform.for_training(image, row) for row in uniforms.tolist()])
    for seek_points in (b"", kernel.seek_points(jpeg)):
        record = tfrecord.encode({"image": jpeg, "label": 0, "seek_points": seek_points})
        examples = [EncodedImage(b"", record, 0, len(record), IN_RECORD)] * len(uniforms)
        crops = np.zeros_like(expected)
        is_declined = kernel.load(examples, transform, uniforms, crops) < 0
        if not (may_decline and is_declined.all()) and not np.array_equal(crops, expected):
            return False
    return True
