"""Compares the CPU time that an ImageNet training image takes with that of other libraries.

Run it with `.venv-peers/bin/python -m benchmarks.input_speed`.
"""

import collections
import ctypes
import itertools
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
from PIL import Image

from algoperf.data.images import kernel
from algoperf.data.images.transforms import ImageTransform
from algoperf.data.options import DataOptions, InputOptions
from algoperf.data.pipeline import rng
from algoperf.data.pipeline.samplers import TrainSampler
from algoperf.data.pipeline.stream import Stream
from algoperf.data.pipeline.worker_pool import WorkerPool
from algoperf.data.prepare.imagenet_pack import pack
from benchmarks.input import peers, sample
from benchmarks.measure import at_least, at_most, check, time_rounds

IMAGES, ROUNDS, GIL_ROUNDS = 400, 7, 3
# Each limit is on a peer's CPU time over the kernel's.
FASTEST_LIMITS = {
    "folders": {"imagenet_resnet": at_least(1.8), "imagenet_vit": at_least(3.6)},
    "shards": {"imagenet_resnet": at_least(2, goal=3), "imagenet_vit": at_least(4.3)},
}
USUAL_LIMITS = {
    "folders": {"imagenet_resnet": at_least(2), "imagenet_vit": at_least(3.5)},
    "shards": {"imagenet_resnet": at_least(2.4, goal=3), "imagenet_vit": at_least(4.3)},
}
FLOAT_LIMITS = {"imagenet_resnet": at_least(4.9), "imagenet_vit": at_least(4.5)}
SEEK_LIMITS = {"imagenet_resnet": at_least(1.08, goal=1.2), "imagenet_vit": at_least(1.06)}
# These are on the share of the CPU time that holds the GIL.
GIL_LIMITS = {"folders": at_most(0.025, goal=0.02), "shards": at_most(0.027, goal=0.02)}


def cpu_sec() -> float:
    """Returns the CPU time that this process and its living children have used."""
    return time.process_time() + sum(sum(p.cpu_times()[:2]) for p in psutil.Process().children())


def algoperf_pass(
    workload: str, folder: Path, decoder: str, batch: int = peers.BATCH, images: int = IMAGES
) -> peers.Pass:
    """Returns a function that loads `images` training images with our pipeline."""
    options = InputOptions(decoder=decoder, cache_dir=folder.parent / "cache")
    dataset, loaders = sample.open_imagenet(workload, folder, options), WorkerPool(peers.THREADS)
    source, seeds = dataset.sources["train"], itertools.count()

    def one_pass() -> int:
        order = TrainSampler(
            len(source), batch, next(seeds), dataset.task.train_mixup_alpha, source.shard_ends
        )
        return sum(
            1 for _ in Stream(source=source, sampler=order, stop=images // batch).blocks(loaders)
        )

    return one_pass


def entropy_floor(folder: Path) -> peers.Pass:
    """Returns a function that does only libjpeg's entropy decoding, down to each crop's last row.

    No pipeline that leaves entropy decoding to libjpeg can do less work than that.
    """
    source, library = Path(peers.__file__).with_name("floor.c"), folder.parent / "floor.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-ljpeg", "-o", library], check=True)
    decode = ctypes.CDLL(str(library)).entropy_decode
    decode.argtypes = ctypes.c_char_p, ctypes.c_ulong, ctypes.c_uint
    crops = ImageTransform(
        crop_size=224,
        resize_size=256,
        scale_range=(0.08, 1),
        aspect_range=(0.75, 4 / 3),
        use_randaugment=False,
    )
    paths = sorted(folder.glob("train/*/*"))
    uniforms = rng.uniforms(rng.hashes(0, np.arange(len(paths))), crops.DRAWS).tolist()
    jobs = [
        (path.read_bytes(), crops.random_box(*Image.open(path).size, draw)[3])
        for path, draw in zip(paths, uniforms, strict=True)
    ]
    return lambda: [decode(file, len(file), last_row) for file, last_row in jobs]


def check_gil_share(layout: str, one_pass: peers.Pass) -> bool:
    """Checks the share of the CPU time that holds the GIL.

    All time outside the kernel's call counts as holding it, so the figure is an upper bound.
    """
    library: Any = kernel.find()._library  # type: ignore[union-attr]
    load, released = library.load, collections.deque[float]()

    def timed_load(*arguments: Any) -> None:
        start = time.thread_time()
        load(*arguments)
        released.append(time.thread_time() - start)

    one_pass()
    total_sec, held_sec = [], []
    with mock.patch.object(library, "load", timed_load):
        for _ in range(GIL_ROUNDS):
            released.clear()
            start = time.process_time()
            one_pass()
            total_sec.append(time.process_time() - start)
            held_sec.append(total_sec[-1] - sum(released))
    title = f"{layout}: CPU time that holds the GIL, against all CPU time"
    return check(title, held_sec, total_sec, "s", GIL_LIMITS[layout])


def check_against_peers(workload: str, folder: Path, float_pass: peers.Pass) -> Iterator[bool]:
    """Compares the kernel with the fastest peer, the best usual peer, and Pillow's DataLoader.

    Each peer counts with the layout that suits it best, whichever one the kernel reads.
    """
    train, randaugment = folder / "train", "vit" in workload
    shards, plain_shards = folder.with_name("shards"), folder.with_name("plain_shards")
    usual_peers = {
        "bicubic tf.data": peers.tf_data(train, randaugment, "bicubic"),
        "bicubic tf.data, shards": peers.tf_data(plain_shards, randaugment, "bicubic"),
        "DALI": peers.dali(train, randaugment),
        "torchvision": peers.torchvision_v2(train, randaugment),
    }
    # Bilinear is tf.data's cheapest resize, though neither of the reference's pipelines uses it.
    all_peers = {
        "bilinear tf.data": peers.tf_data(train, randaugment, "bilinear"),
        "bilinear tf.data, shards": peers.tf_data(plain_shards, randaugment, "bilinear"),
        **usual_peers,
    }
    sides = {
        "entropy decoding alone": entropy_floor(folder),
        "algoperf with Pillow": algoperf_pass(workload, folder, "pillow"),
        "Pillow and DataLoader": float_pass,
        "kernel, folders": algoperf_pass(workload, folder, "kernel"),
        "kernel, no seek points": algoperf_pass(workload, plain_shards, "kernel"),
        "kernel, shards": algoperf_pass(workload, shards, "kernel"),
        **all_peers,
    }
    seconds = time_rounds(list(sides.values()), ROUNDS, cpu_sec)
    image_ms = dict(zip(sides, 1000 * seconds / IMAGES, strict=True))
    median_ms = {side: float(np.median(rounds)) for side, rounds in image_ms.items()}
    print(f"{workload}: CPU ms for an image")
    for side, milliseconds in median_ms.items():
        print(f"    {side:28}{milliseconds:6.2f}")
    fastest, usual = (min(group, key=median_ms.__getitem__) for group in (all_peers, usual_peers))
    comparisons = [
        ("the float pipeline", "Pillow and DataLoader", "folders", FLOAT_LIMITS),
        ("older shards", "kernel, no seek points", "shards", SEEK_LIMITS),
    ]
    for layout in ("folders", "shards"):
        comparisons.append(("the fastest peer", fastest, layout, FASTEST_LIMITS[layout]))
        comparisons.append(("the best usual peer", usual, layout, USUAL_LIMITS[layout]))
    for role, peer, layout, limits in comparisons:
        title = f"{workload}: {role} ({peer}), against the kernel on {layout}"
        yield check(title, image_ms[peer], image_ms[f"kernel, {layout}"], "ms", limits[workload])


def main(folder: Path) -> bool:
    float_passes = {
        workload: peers.pillow_to_float(folder / "train", "vit" in workload)
        for workload in FLOAT_LIMITS
    }
    # DataLoader forks in its first pass, which must come before any other library starts threads.
    passed = [bool(float_pass()) for float_pass in float_passes.values()]
    for name, decoder in (("shards", "kernel"), ("plain_shards", "pillow")):
        data = DataOptions(data_dir=folder, inputs=InputOptions(decoder=decoder))
        pack(data, folder.with_name(name), 4, lambda *_: lambda _: None)
    for workload, float_pass in float_passes.items():
        passed += check_against_peers(workload, folder, float_pass)
    for layout, place in (("folders", folder), ("shards", folder.with_name("shards"))):
        one_pass = algoperf_pass("imagenet_resnet", place, "kernel", batch=256, images=4096)
        passed.append(check_gil_share(layout, one_pass))
    return all(passed)


if __name__ == "__main__":
    with sample.class_folders(IMAGES) as sample_folder:
        sys.exit(not main(sample_folder))
