"""Holds a build of the kernel to Pillow: `python -m tests.data.images.compare LIBRARY FOLDER`.

It needs few packages, so that it can run under an emulator, and prints what it found as JSON.
"""

import json
import sys
import zlib
from pathlib import Path

import numpy as np

from algoperf.data.formats import tfrecord
from algoperf.data.images import encoded
from algoperf.data.images.kernel import Kernel, agrees_with_pillow
from algoperf.data.images.transforms import ImageTransform
from algoperf.data.pipeline import rng

CROPS = 40


def main(library, folder):
    kernel, checksum = Kernel(library), 0
    transform = ImageTransform(
        crop_size=48,
        resize_size=54,
        scale_range=(0.002, 1),
        aspect_range=(3 / 4, 4 / 3),
        use_randaugment=True,
    )
    wrong, declined, with_seek_points = set(), set(), 0
    for number, path in enumerate(sorted(Path(folder).iterdir())):
        content = path.read_bytes()
        image, seek_points = encoded.open_image(content), kernel.seek_points(content)
        draws = rng.uniforms(rng.hashes(number, np.arange(CROPS)), transform.DRAWS)
        expected = np.array([transform.for_training(image, row) for row in draws.tolist()])
        checksum = zlib.crc32(expected.tobytes() + seek_points, checksum)
        with_seek_points += bool(seek_points)
        for points in {b"", seek_points}:
            record = tfrecord.encode({"image": content, "label": 0, "seek_points": points})
            example = encoded.EncodedImage(b"", record, 0, len(record), encoded.IN_RECORD)
            crops = np.zeros_like(expected)
            accepted = kernel.load([example] * CROPS, transform, draws, crops) == 0
            if not accepted.all():
                declined.add(path.name)
            if not np.array_equal(crops[accepted], expected[accepted]):
                wrong.add(path.name)
    findings = {
        "version": kernel.libjpeg_version,
        "has_own_decoder": kernel.has_own_decoder,
        "passes_self_check": agrees_with_pillow(kernel),
        "wrong": sorted(wrong),
        "declined": sorted(declined),
        "with_seek_points": with_seek_points,
        "checksum": checksum,
    }
    print(json.dumps(findings))


if __name__ == "__main__":
    main(*sys.argv[1:])
