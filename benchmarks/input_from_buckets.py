"""Compares ImageNet input from a bucket that has 50 ms of latency with input from the disk.

It also measures the memory that reading shards of ImageNet's real size takes.
Run it with `python -m benchmarks.input_from_buckets`. The bucket is a server on this machine.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from algoperf.data.options import DataOptions, InputOptions
from algoperf.data.pipeline.samplers import LANES
from algoperf.data.prepare.imagenet_pack import pack
from algoperf.diagnose.input_speed import measure
from benchmarks.common import ROOT
from benchmarks.input import bucket_memory, sample
from benchmarks.measure import at_least, at_most, check

# There are several times more images than are read ahead, so those timed are really downloaded.
IMAGES, SHARDS = 12_800, 256
LATENCY_SEC, BATCH, SECONDS, ROUNDS = 0.05, 128, 8, 5
LIMITS = {"shards": at_least(0.51, goal=0.9), "folders": at_least(0.62, goal=0.7)}
# A third of the 64 shards that training keeps at hand is 3 GB.
MEMORY_LIMIT = at_most(0.33)


def images_per_sec(place: Path | str, cache: Path) -> float:
    options = InputOptions(cache_dir=cache, disk_cache_bytes=0)
    dataset = sample.open_imagenet("imagenet_resnet", place, options)
    return measure(dataset, options, BATCH, SECONDS).images_per_sec


def check_memory(root: Path) -> bool:
    """Holds a fresh process's peak memory against the size of the shards that it reads ahead."""
    shard_bytes = bucket_memory.write_full_size(root / "shards", root / "full_size")
    command = [sys.executable, "-m", bucket_memory.__name__, "gs://data/full_size", str(root)]
    peak_bytes = int(subprocess.check_output(command, cwd=ROOT).split()[-1])
    title = "peak memory from a bucket, against the shards that are read ahead"
    return check(title, peak_bytes / 1e9, 2 * LANES * shard_bytes / 1e9, "GB", MEMORY_LIMIT)


def main(root: Path) -> bool:
    pack(DataOptions(data_dir=root / "folders"), root / "shards", SHARDS, lambda *_: lambda _: None)
    command = [sys.executable, "-m", "benchmarks.input.slow_store", str(root), str(LATENCY_SEC)]
    passed = []
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            os.environ["STORAGE_EMULATOR_HOST"] = (
                f"http://127.0.0.1:{int(server.stdout.readline())}"
            )
            os.environ |= {"NO_GCE_CHECK": "true", "GCSFS_NO_TELEMETRY": "1"}
            for layout, limit in LIMITS.items():
                places: tuple[Path | str, ...] = (f"gs://data/{layout}", root / layout)
                rounds = [
                    [images_per_sec(place, root / "cache") for place in places]
                    for _ in range(ROUNDS)
                ]
                bucket_rate, disk_rate = np.transpose(rounds)
                title = f"{layout} from a bucket, against the disk"
                passed.append(check(title, bucket_rate, disk_rate, "images/s", limit))
            passed.append(check_memory(root))
        finally:
            server.kill()
    return all(passed)


if __name__ == "__main__":
    with sample.class_folders(IMAGES) as folders:
        sys.exit(not main(folders.parent))
