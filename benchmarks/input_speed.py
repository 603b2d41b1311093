"""CPU time for an image against the peers: `.venv-peers/bin/python -m benchmarks.input_speed`."""

import collections
import ctypes
import itertools
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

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
from benchmarks.common import at_least, compare, interleaved
from benchmarks.input import peers, sample

IMAGES, ROUNDS = 400, 9
LIMITS = {"imagenet_resnet": 1.5, "imagenet_vit": 3.0}
FLOAT_LIMIT, GIL_LIMIT = 3.5, 0.02


def cpu_sec() -> float:
    return time.process_time() + sum(sum(p.cpu_times()[:2]) for p in psutil.Process().children())


def ours(
    workload: str, folder: Path, decoder: str, batch: int = peers.BATCH, images: int = IMAGES
) -> peers.Pass:
    options = InputOptions(decoder=decoder, cache_dir=folder.parent / "cache")
    dataset, loaders = sample.opened(workload, folder, options), WorkerPool(peers.THREADS)
    source, seeds = dataset.sources["train"], itertools.count()

    def one_pass() -> int:
        order = TrainSampler(
            len(source), batch, next(seeds), dataset.task.train_mixup_alpha, source.shard_ends
        )
        return sum(
            1 for _ in Stream(source=source, order=order, stop=images // batch).blocks(loaders)
        )

    return one_pass


def entropy_floor(folder: Path) -> peers.Pass:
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
        (p.read_bytes(), crops.random_box(*Image.open(p).size, u)[3])
        for p, u in zip(paths, uniforms, strict=True)
    ]
    return lambda: [decode(file, len(file), last_row) for file, last_row in jobs]


def gil_share(title: str, one_pass: peers.Pass) -> bool:
    """All CPU time outside the kernel's call counts as holding it, so this is an upper bound."""
    library: Any = kernel.find()._library  # type: ignore[union-attr]
    load, released = library.load, collections.deque[float]()

    def timed(*arguments: Any) -> None:
        start = time.thread_time()
        load(*arguments)
        released.append(time.thread_time() - start)

    one_pass()
    library.load, start = timed, time.process_time()
    one_pass()
    total, library.load = time.process_time() - start, load
    return compare(f"{title}: CPU time with the GIL", total - sum(released), total, "s", GIL_LIMIT)


def main(folder: Path) -> bool:
    # DataLoader forks, which it must do before any other library has started threads.
    floats = {name: peers.pillow_to_float(folder / "train", "vit" in name) for name in LIMITS}
    results = [bool(first_pass()) for first_pass in floats.values()]
    for name, limit in LIMITS.items():
        rivals = (peers.tf_data, peers.dali, peers.torchvision_v2)
        sides = {
            "kernel": ours(name, folder, "kernel"),
            "pillow": ours(name, folder, "pillow"),
            "floor": entropy_floor(folder),
            "pillow_to_float": floats[name],
            **{
                make.__name__: make(folder / "train", "vit" in name)
                for make in (*rivals, peers.tf_data_aliased)
            },
        }
        seconds = interleaved(list(sides.values()), ROUNDS, cpu_sec)
        ms = {side: 1000 * sec / IMAGES for side, sec in zip(sides, seconds, strict=True)}
        print(f"{name}, CPU ms per image:", ", ".join(f"{side} {t:.2f}" for side, t in ms.items()))
        best = min((make.__name__ for make in rivals), key=ms.__getitem__)
        results += [
            at_least(f"{name}: the best peer, {best}", ms[best], ms["kernel"], "ms", limit),
            at_least(
                f"{name}: Pillow and DataLoader",
                ms["pillow_to_float"],
                ms["kernel"],
                "ms",
                FLOAT_LIMIT,
            ),
        ]
    packed = folder.parent / "packed"
    pack(DataOptions(data_dir=folder), packed, 4, lambda *_: lambda _: None)
    for title, place in (("folders", folder), ("shards", packed)):
        results.append(gil_share(title, ours("imagenet_resnet", place, "kernel", 256, 4096)))
    return all(results)


if __name__ == "__main__":
    with sample.class_folders(IMAGES) as sample_folder:
        sys.exit(not main(sample_folder))
