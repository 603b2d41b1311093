"""The image transforms, against their definitions written out in NumPy."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from algoperf.data.images import randaugment
from algoperf.data.images.source import ImageSource, choose_kernel
from algoperf.data.images.stores import FileStore
from algoperf.data.images.transforms import ImageTransform, shift_and_flip
from algoperf.data.pipeline import rng
from algoperf.errors import UsageError
from tests.support import examples, photo

TRANSFORM = ImageTransform(
    crop_size=224,
    resize_size=256,
    scale_range=(0.08, 1.0),
    aspect_range=(3 / 4, 4 / 3),
    use_randaugment=False,
)


def uniforms(count):
    return rng.uniforms(np.arange(count, dtype=np.uint64) * 7919, TRANSFORM.DRAWS).tolist()


def resize_axis(pixels, size, axis):
    count = pixels.shape[axis]
    scale = count / size
    centres = (np.arange(size)[:, None] + 0.5) * scale
    weights = np.maximum(0, 1 - np.abs(np.arange(count) - centres + 0.5) * (1 / max(scale, 1)))
    fixed = np.floor(0.5 + weights / weights.sum(1, keepdims=True) * 2**22)
    sums = np.moveaxis(np.tensordot(fixed, pixels.astype(float), (1, axis)), 0, axis)
    return ((sums + 2**21) // 2**22).astype(np.uint8)


def resize(pixels, width, height):
    return resize_axis(resize_axis(pixels, width, 1), height, 0)


@pytest.mark.parametrize(("width", "height"), [(500, 375), (333, 500), (75, 56), (700, 301)])
def test_eval_crop_is_an_antialiased_resize_even_of_fine_stripes(width, height):
    pixels = np.array(photo(0, width, height))
    pixels[:, ::2, 0], pixels[::2, :, 1] = 0, 255
    w, h = (int(256 * side / min(width, height)) for side in (width, height))
    left, top = round((w - 224) / 2), round((h - 224) / 2)
    expected = resize(pixels, w, h)[top : top + 224, left : left + 224]
    np.testing.assert_array_equal(TRANSFORM.for_eval(Image.fromarray(pixels)), expected)


def test_train_crop_is_resized_as_an_image_of_its_own_and_flipped_half_the_time():
    pixels = np.random.default_rng(0).integers(0, 256, (260, 330, 3), np.uint8)
    flips = []
    for u in uniforms(40):
        left, top, right, bottom = TRANSFORM.random_box(330, 260, u)
        expected = resize(pixels[top:bottom, left:right], 224, 224)
        got = np.asarray(TRANSFORM.for_training(Image.fromarray(pixels), u))
        flips.append(not np.array_equal(got, expected))
        np.testing.assert_array_equal(got, expected[:, ::-1] if flips[-1] else expected)
    assert 10 <= sum(flips) <= 30


def test_crops_cover_the_area_that_the_benchmarks_do():
    boxes = np.array([TRANSFORM.random_box(500, 375, u) for u in uniforms(5000)])
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1) / (500 * 375)
    assert np.percentile(areas, [5, 50, 95]) == pytest.approx([0.11, 0.42, 0.80], abs=0.03)
    assert (boxes[:, :2] + boxes[:, 2:]).mean(0) == pytest.approx([500, 375], rel=0.02)


@settings(derandomize=True, database=None, max_examples=200)
@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(0, 2**32))
def test_a_crop_always_lies_inside_its_image(width, height, seed):
    (u,) = rng.uniforms(np.array([seed]), TRANSFORM.DRAWS).tolist()
    left, top, right, bottom = TRANSFORM.random_box(width, height, u)
    assert 0 <= left < right <= width
    assert 0 <= top < bottom <= height


def test_a_strip_falls_back_to_its_centre():
    assert TRANSFORM.random_box(3000, 30, uniforms(1)[0]) == (1480, 0, 1520, 30)
    assert TRANSFORM.random_box(30, 3000, uniforms(1)[0]) == (0, 1480, 30, 1520)


def blend(base, p):
    base, p = np.float32(base), np.float32(p)
    return np.clip(np.trunc(base + np.float32(1.9) * (p - base)), 0, 255)


def luma(p):
    return (p @ [19595, 38470, 7471] + 32768)[..., None] >> 16


def sharpen(p):
    windows = np.lib.stride_tricks.sliding_window_view(p, (3, 3), (0, 1))
    smooth = p.copy()
    smooth[1:-1, 1:-1] = (windows.sum((-1, -2)) + 4 * p[1:-1, 1:-1] + 6) // 13
    return blend(smooth, p)


def autocontrast(p):
    low, scale = p.min((0, 1)), 255 / np.ptp(p, axis=(0, 1))
    return np.clip((p * scale - low * scale).astype(int), 0, 255)


def equalize(channel):
    counts = np.bincount(channel.ravel())
    step = (channel.size - counts[-1]) // 255
    return np.minimum(255, (step // 2 + np.cumsum(counts) - counts) // step)[channel]


BY_VALUE = {
    "brightness": lambda p: blend(0, p),
    "color": lambda p: blend(luma(p), p),
    "contrast": lambda p: blend(int(luma(p).mean() + 0.5), p),
    "sharpness": sharpen,
    "posterize": lambda p: p & 0xF0,
    "invert": lambda p: 255 - p,
    "solarize": lambda p: p,
    "solarize_add": lambda p: np.where(p < 128, p + 110, p),
    "autocontrast": autocontrast,
    "equalize": lambda p: np.dstack([equalize(p[..., c]) for c in range(3)]),
}


def rotated(u, v, sign):
    z = (u - 112 + 1j * (v - 112)) * np.exp(1j * sign * np.pi / 6)
    return z.real + 112, z.imag + 112


BY_PLACE = {
    "shear_x": lambda u, v, sign: (u + sign * 0.3 * v, v),
    "shear_y": lambda u, v, sign: (u, v + sign * 0.3 * u),
    "translate_x": lambda u, v, sign: (u + sign * 100, v),
    "translate_y": lambda u, v, sign: (u, v + sign * 100),
    "rotate": rotated,
}
PIXELS = np.asarray(photo(1, 224, 224)) // 2 + np.random.default_rng(0).integers(
    9, 90, (224, 224, 3)
)


def apply(op, sign=1, u=0.5):
    image = Image.fromarray(PIXELS.astype(np.uint8))
    return np.asarray(randaugment.OPS[op](image, randaugment.Draw(sign, u, u)))


@pytest.mark.parametrize("op", BY_VALUE)
def test_colour_op_matches_its_definition(op):
    np.testing.assert_array_equal(apply(op), BY_VALUE[op](PIXELS))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("op", BY_PLACE)
def test_geometric_op_reads_the_nearest_pixel_and_fills_with_grey(op, sign):
    v, u = np.mgrid[:224, :224] + 0.5
    x, y = BY_PLACE[op](u, v, sign)
    bordered = np.pad(PIXELS, [(1, 1), (1, 1), (0, 0)], constant_values=128)
    expected = bordered[*(np.clip(np.floor(z).astype(int) + 1, 0, 225) for z in (y, x))]
    # Pillow steps in fixed point, which can tip a position that lies on a pixel's very edge.
    clear = np.minimum(abs(x - np.round(x)), abs(y - np.round(y))) > 0.005
    assert clear.mean() > 0.95
    np.testing.assert_array_equal(apply(op, sign)[clear], expected[clear])


@pytest.mark.parametrize(("u", "start", "stop"), [(0.0, 0, 81), (0.5, 72, 153), (0.999, 183, 224)])
def test_cutout_is_clipped_only_at_the_far_edges(u, start, stop):
    expected = PIXELS.copy()
    expected[start:stop, start:stop] = 128
    np.testing.assert_array_equal(apply("cutout", u=u), expected)


def test_randaugment_draws_two_of_sixteen_ops_evenly(monkeypatch):
    assert randaugment.OPS.keys() == {*BY_VALUE, *BY_PLACE, "cutout"}
    recorders = {op: lambda done, draw, op=op: [*done, (op, draw.sign)] for op in randaugment.OPS}
    monkeypatch.setattr(randaugment, "OPS", recorders)
    pairs = [randaugment.apply([], u) for u in uniforms(8000)]
    _, counts = np.unique(np.array(pairs).reshape(-1, 2), axis=0, return_counts=True)
    assert counts == pytest.approx([500] * 32, rel=0.2)
    assert np.mean([a[0] == b[0] for a, b in pairs]) == pytest.approx(1 / 16, abs=0.01)


def test_cifar_shifts_by_up_to_four_pixels_each_way_and_flips():
    image = np.random.default_rng(0).integers(1, 256, (32, 32, 3), np.uint8)
    padded = np.pad(image, [(4, 4), (4, 4), (0, 0)])
    crops = [padded[top : top + 32, left : left + 32] for top in range(9) for left in range(9)]
    got = shift_and_flip(np.stack([image] * 3000), np.arange(3000, dtype=np.uint64), padding=4)
    assert {crop.tobytes() for crop in got} == {c.tobytes() for x in crops for c in (x, x[:, ::-1])}


def load(path):
    files = FileStore(
        path.parents[1], {path.parent.name: {"files": [path.name]}}, {path.parent.name: 0}
    )
    return examples(ImageSource(files, TRANSFORM, 1, choose_kernel("auto")))["inputs"][0]


def rotated_by_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("CMYK", {"format": "JPEG"}),
        ("L", {"format": "JPEG"}),
        ("RGB", {"format": "JPEG", "progressive": True}),
        ("RGB", {"format": "JPEG", "exif": rotated_by_exif()}),
        ("RGBA", {"format": "PNG"}),
        ("P", {"format": "PNG"}),
    ],
)
def test_odd_files_decode_to_the_rgb_that_pillow_gives(tmp_path, mode, options):
    path = tmp_path / "it's odd é.JPEG"
    photo(0, 300, 256).convert(mode).save(path, **options)
    with Image.open(path) as image:
        np.testing.assert_array_equal(load(path), np.asarray(image.convert("RGB"))[16:240, 38:262])


@pytest.mark.parametrize("kept", [0, 0.01, 0.7])
def test_a_truncated_file_is_an_error_that_names_it(tmp_path, kept):
    whole = io.BytesIO()
    photo(0, 400, 400).save(whole, "JPEG")
    (tmp_path / "cut.JPEG").write_bytes(whole.getvalue()[: int(kept * whole.tell())])
    with pytest.raises(UsageError, match=r"cut\.JPEG cannot be read"):
        load(tmp_path / "cut.JPEG")
