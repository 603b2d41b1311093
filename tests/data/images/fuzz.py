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
from tests.data.images import odd_images as odd


def damaged(content, chance):
    data = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 8])):
        at = chance.randrange(min(len(data), chance.choice([24, 200, 700, len(data)])) or 1)
        change = chance.choice(["byte", "byte", "edge", "cut", "drop", "repeat"])
        if change in ("byte", "edge"):
            data[at : at + 1] = [
                chance.randrange(256) if change == "byte" else chance.choice([0, 1, 127, 255])
            ]
        elif change == "cut":
            data[at:] = chance.choice([b"", b"\xff\xd9"])
        else:
            data[at : at + 9] = data[at : at + 9] * (2 if change == "repeat" else 0)
    return bytes(data)


def main(library, rounds):
    kernel, chance, accepted = Kernel(library), random.Random(0), 0
    images = [
        odd.saved(*size, mode, **options)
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
        its = odd.transform(
            chance.choice([1, 2, 7, 32, 45]), scale=chance.choice([(1e-4, 0.1), (0.08, 1)])
        )
        draws, image = chance.choice([odd.uniforms(1, number), None]), chance.choice(images)
        # Whole, it must be exact. Damaged, it must only be survived.
        pixels, labels = odd.with_kernel(kernel, [odd.in_memory(image)], its, draws)
        assert labels[0] == 0
        np.testing.assert_equal(pixels, odd.with_pillow(image, its, draws))
        accepted += (
            odd.with_kernel(kernel, [odd.in_memory(damaged(image, chance))], its, draws)[1][0] == 0
        )

        record = tfrecord.encode({"label": number, "image": images[0], "file_name": b"x"})
        # With fresh checksums, the damage gets as far as the protobuf.
        record = chance.choice(
            [damaged(record, chance), wire.record(damaged(record[12:-4], chance))]
        )
        _, (label,) = odd.with_kernel(
            kernel, [odd.in_memory(record, encoded.IN_RECORD)], its, draws
        )
        try:
            parsed = tfrecord.image_and_label(record)[1]
        except ValueError:
            parsed = None
        assert label in (-1, parsed), record

    # The tables of a new size are made by whichever threads come first, all at once.
    with ThreadPoolExecutor(4) as threads:
        examples, draws = [odd.in_memory(images[-1])] * 8, odd.uniforms(8)
        for its in map(odd.transform, range(200, 210)):
            started = [
                threads.submit(odd.with_kernel, kernel, examples, its, draws) for _ in range(4)
            ]
            for future in started:
                np.testing.assert_equal(future.result()[0], odd.with_pillow(images[-1], its, draws))
    print(f"{rounds} rounds; it decoded {accepted} of the damaged images")
    assert 0 < accepted < rounds


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
