"""The C kernel against Pillow, byte for byte."""

import os
import shutil
import struct
import subprocess
import sys

import numpy as np
import pytest

from algoperf.data.images import kernel, randaugment
from algoperf.errors import UsageError
from tests import support
from tests.data.images import odd_images


def assert_agrees(content, transform=None, crops=24):
    transform = transform or odd_images.transform(64, randaugment=False, scale=(0.002, 1))
    built = support.built_kernel()
    forms = odd_images.in_memory(content), odd_images.in_record(content, built.seek_points(content))
    for draws in (odd_images.uniforms(crops, len(content)), None):
        expected = odd_images.with_pillow(content, transform, draws)
        for form in forms:
            images, labels = odd_images.with_kernel(built, [form] * len(expected), transform, draws)
            assert labels.tolist() == [0] * len(expected)
            np.testing.assert_equal(images, expected)


@pytest.mark.slow
def test_every_real_photograph(real_photos):
    paths = sorted(real_photos.glob("*/*.JPEG"))
    assert len(paths) == 200
    for path in paths:
        assert_agrees(path.read_bytes(), odd_images.transform(), crops=4)


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"progressive": True},
        {"restart_marker_blocks": 3},
        {"restart_marker_rows": 1},
        {"restart_marker_rows": 2, "subsampling": 0},
        {"keep_rgb": True},
        {"quality": 3},
        {"quality": 100, "optimize": True},
        {"quality": 100, "subsampling": 0},
    ],
    ids=str,
)
def test_each_way_to_save_a_jpeg(mode, options):
    assert_agrees(odd_images.saved(mode=mode, **options))


@pytest.mark.parametrize("sampling", odd_images.samplings())
def test_every_chroma_sampling(sampling):
    support.need(shutil.which("cjpeg"), "cjpeg, from libjpeg-turbo-progs")
    for options, (width, height) in (
        ([], (131, 107)),
        ([], (5, 40)),
        (["-restart", "1"], (300, 70)),
        (["-progressive"], (67, 49)),
        (["-grayscale"], (67, 49)),
    ):
        assert_agrees(
            odd_images.by_cjpeg("-sample", sampling, *options, width=width, height=height), crops=60
        )


@pytest.mark.parametrize(
    "size", [(1, 1), (2, 3), (4, 4), (17, 20), (3, 700), (700, 3), (64, 64), (73, 73), (5000, 3400)]
)
def test_tiny_thin_and_huge_images(size):
    assert_agrees(odd_images.saved(*size), crops=2 if size[0] > 1000 else 24)


@pytest.mark.parametrize("size", [224, 33, 2])
@pytest.mark.parametrize("picture", [{}, {"mode": "L"}, {"width": 1, "height": 1}], ids=str)
def test_each_randaugment_op_with_each_sign_first_and_second(size, picture):
    content, transform, count = (
        odd_images.saved(**picture),
        odd_images.transform(size),
        len(randaugment.OPS),
    )
    draws = odd_images.uniforms(4 * count)
    for row, (slot, sign, op) in enumerate(np.ndindex(2, 2, count)):
        draws[row, 4 * slot - 8 :][:2] = op / count, sign / 2
    images, _ = odd_images.with_kernel(
        support.built_kernel(), [odd_images.in_memory(content)] * len(draws), transform, draws
    )
    np.testing.assert_equal(images, odd_images.with_pillow(content, transform, draws))


def test_what_the_kernel_declines_comes_from_pillow_in_its_place(tmp_path):
    support.built_kernel()
    folder = support.write_imagenet(tmp_path) / "train" / "n01440764"
    whole = odd_images.saved()
    others = [
        odd_images.saved(mode="CMYK"),
        odd_images.saved(mode="RGBA", form="PNG"),
        odd_images.saved(mode="P", form="PNG"),
    ]
    for number, content in enumerate([*others, whole[:900] + bytes(40) + whole[940:] + b"trailer"]):
        (folder / f"{2 * number}.JPEG").write_bytes(content)
    progressive = odd_images.saved(
        progressive=True
    )  # Without its last scan, it is valid but unrefined.
    (folder / "1.JPEG").write_bytes(progressive[: progressive.rindex(b"\xff\xc4")] + b"\xff\xd9")
    fast, plain = (
        support.opened("imagenet_vit", tmp_path, inputs={"decoder": decoder}).whole["train"]
        for decoder in ("kernel", "pillow")
    )
    for seeds in (None, np.arange(21, dtype=np.uint64)):
        np.testing.assert_equal(support.examples(fast, seeds), support.examples(plain, seeds))


def crops_with(content, seek_points):
    transform, draws = odd_images.transform(32, randaugment=False), odd_images.uniforms(8)
    examples = [odd_images.in_record(content, seek_points)] * len(draws)
    images, _ = odd_images.with_kernel(support.built_kernel(), examples, transform, draws)
    return images, odd_images.with_pillow(content, transform, draws)


@pytest.mark.parametrize("options", [{}, {"mode": "L"}, {"restart_marker_rows": 1}], ids=str)
def test_seek_points_are_really_used(options):
    content = odd_images.saved(200, 150, **options)
    points = support.built_kernel().seek_points(content)
    header, misleading_points = points[:16], bytes(len(points) - 16)
    assert not np.array_equal(*crops_with(content, header + misleading_points))


def test_seek_points_of_another_image_or_version_are_ignored():
    content, built = odd_images.saved(200, 150), support.built_kernel()
    points = built.seek_points(content)
    stale_points = built.seek_points(odd_images.saved(200, 150, quality=60))
    assert len(stale_points) == len(points) > 0
    later_version = b"\x02" + points[1:16] + bytes(len(points) - 16)
    for unusable_points in (stale_points, later_version, points[:-1], b"\x01"):
        np.testing.assert_equal(*crops_with(content, unusable_points))


def test_only_a_whole_jpeg_of_the_usual_kind_gets_seek_points():
    whole = odd_images.saved(200, 150)
    for content in (
        odd_images.saved(progressive=True),
        odd_images.saved(restart_marker_blocks=3),
        odd_images.saved(mode="CMYK"),
        odd_images.saved(form="PNG"),
        whole[:-900] + b"\xff\xd9",
        b"",
    ):
        assert support.built_kernel().seek_points(content) == b""


@pytest.mark.parametrize("change", ["moved", "renumbered", "dropped", "padded"])
def test_a_misplaced_restart_marker_leaves_the_image_to_pillow(change):
    head, _, tail = odd_images.saved(restart_marker_rows=1).partition(b"\xff\xd1")
    content = {
        "moved": head[:-9] + b"\xff\xd1" + head[-9:] + tail,
        "renumbered": head + b"\xff\xd5" + tail,
        "dropped": head + tail,
        "padded": head + bytes(20) + b"\xff\xd1" + tail,
    }[change]
    examples, transform = [odd_images.in_memory(content)], odd_images.transform(32)
    assert odd_images.with_kernel(support.built_kernel(), examples, transform, None)[1] == [-1]


def with_size(content, width, height):
    at = content.index(b"\xff\xc0") + 5
    return content[:at] + struct.pack(">HH", height, width) + content[at + 4 :]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("decoder", ["auto", "pillow"])
@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda content: content[:-200], "truncated"),  # Only below the eval crop.
        (lambda content: b"", "empty"),
        (lambda content: with_size(content, 65000, 65000), "limit"),
        (lambda content: with_size(content, 10000, 9000), "the limit is 80,000,000"),
    ],
)
def test_a_cut_or_absurd_file_is_an_error_with_its_path(tmp_path, decoder, damage, complaint):
    path = support.write_imagenet(tmp_path) / "val" / "n01440764" / "0.JPEG"
    path.write_bytes(damage(odd_images.saved(60, 400)))
    dataset = support.opened("imagenet_resnet", tmp_path, inputs={"decoder": decoder})
    with pytest.raises(UsageError, match=f"{path} cannot be read: .*{complaint}"):
        support.examples(dataset.sources["validation"])


def test_a_kernel_that_disagrees_with_pillow_is_not_used(monkeypatch):
    support.built_kernel()
    monkeypatch.setattr(randaugment, "_ENHANCE", 1.8)
    assert kernel.find.__wrapped__() == "its pixels differ from this Pillow's"


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [1000, pytest.param(20_000, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "build", [[], pytest.param(["-DPORTABLE"], marks=pytest.mark.full)], ids=["native", "portable"]
)
def test_fuzzing_under_the_sanitizers(tmp_path, build, rounds):
    support.built_kernel()
    library, sources = (
        tmp_path / "kernel.so",
        (support.ROOT / "algoperf/data/images/kernel").glob("*.c"),
    )
    flags = "-shared -fPIC -g -O2 -ffp-contract=off -Wall -Wextra -Werror -fno-sanitize-recover=all"
    sanitizers = "-fsanitize=address,undefined,float-cast-overflow"
    subprocess.run(
        ["gcc", *flags.split(), sanitizers, *build, *sources, "-ljpeg", "-lm", "-o", library],
        check=True,
    )
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    settings = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.data.images.fuzz", library, str(rounds)],
        cwd=support.ROOT,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
