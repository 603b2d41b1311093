"""Gives a kernel damaged images and records: `python -m tests.data.images.fuzz LIBRARY ROUNDS`.

test_kernel.py runs it under AddressSanitizer. What the kernel accepts, Python must read alike.
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from algoperf import wire
from algoperf.data.formats import tfrecord
from algoperf.data.images import encoded
from algoperf.data.images.kernel import Kernel
from tests.data.images import odd_images


def damaged(content, generator):
    data = bytearray(content)
    for _ in range(generator.choice([1, 1, 2, 8])):
        at = generator.randrange(min(len(data), generator.choice([24, 200, 700, len(data)])) or 1)
        change = generator.choice(["byte", "byte", "edge", "cut", "drop", "repeat"])
        if change in ("byte", "edge"):
            data[at : at + 1] = [
                generator.randrange(256) if change == "byte" else generator.choice([0, 1, 127, 255])
            ]
        elif change == "cut":
            data[at:] = generator.choice([b"", b"\xff\xd9"])
        else:
            data[at : at + 9] = data[at : at + 9] * (2 if change == "repeat" else 0)
    return bytes(data)


def main(library, rounds):
    kernel, generator, accepted = Kernel(library), random.Random(0), 0
    images = [
        odd_images.saved(*size, mode, **options)
        for size in ((1, 1), (33, 18), (130, 90))
        for mode in ("RGB", "L")
        for options in (
            {},
            {"quality": 100, "optimize": True},
            {"progressive": True},
            {"subsampling": 0, "restart_marker_rows": 1},
        )
    ]
    for number in range(rounds):
        transform = odd_images.transform(
            generator.choice([1, 2, 7, 32, 45]), scale=generator.choice([(1e-4, 0.1), (0.08, 1)])
        )
        draws, image = (
            generator.choice([odd_images.uniforms(1, number), None]),
            generator.choice(images),
        )
        # Whole, it must be exact. Damaged, it must only be survived.
        points = kernel.seek_points(image)
        pixels, labels = odd_images.with_kernel(
            kernel,
            [generator.choice([odd_images.in_memory(image), odd_images.in_record(image, points)])],
            transform,
            draws,
        )
        assert labels[0] == 0
        np.testing.assert_equal(pixels, odd_images.with_pillow(image, transform, draws))
        broken = damaged(image, generator)
        plain, plain_label = odd_images.with_kernel(
            kernel, [odd_images.in_memory(broken)], transform, draws
        )
        accepted += plain_label[0] == 0

        # If a damaged image gets seek points, they must not change what becomes of it.
        example = odd_images.in_record(broken, kernel.seek_points(broken))
        np.testing.assert_equal(
            odd_images.with_kernel(kernel, [example], transform, draws), (plain, plain_label)
        )
        # Points with the right header and size are believed, wherever they point.
        body = damaged(points[16:], generator).ljust(len(points), b"\x07")
        example = odd_images.in_record(image, (points[:16] + body)[: len(points)])
        odd_images.with_kernel(kernel, [example], transform, draws)

        record = tfrecord.encode({"label": number, "image": images[0], "file_name": b"x"})
        # With fresh checksums, the damage gets as far as the protobuf.
        record = generator.choice(
            [damaged(record, generator), wire.record(damaged(record[12:-4], generator))]
        )
        _, (label,) = odd_images.with_kernel(
            kernel, [odd_images.in_memory(record, encoded.IN_RECORD)], transform, draws
        )
        try:
            parsed = tfrecord.image_and_label(record)[1]
        except ValueError:
            parsed = None
        assert label in (-1, parsed), record

    # The tables of a new size are made by whichever threads come first, all at once.
    with ThreadPoolExecutor(4) as threads:
        examples, draws = [odd_images.in_memory(images[-1])] * 8, odd_images.uniforms(8)
        for transform in map(odd_images.transform, range(200, 210)):
            started = [
                threads.submit(odd_images.with_kernel, kernel, examples, transform, draws)
                for _ in range(4)
            ]
            for future in started:
                np.testing.assert_equal(
                    future.result()[0], odd_images.with_pillow(images[-1], transform, draws)
                )
    print(f"{rounds} rounds; it decoded {accepted} of the damaged images")
    assert 0 < accepted < rounds


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
