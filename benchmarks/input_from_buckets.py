"""A bucket with 50 ms of latency against the disk: `python -m benchmarks.input_from_buckets`."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

from algoperf.data.options import DataOptions, InputOptions
from algoperf.data.prepare.imagenet_pack import pack
from algoperf.diagnose.input_speed import measure
from benchmarks.common import ROOT, at_least
from benchmarks.input import sample

# Several times what is read ahead, so that the images measured are really downloaded.
IMAGES, SHARDS = 12_800, 256
LATENCY_SEC, BATCH, SECONDS, ROUNDS = 0.05, 128, 8, 5
LIMITS = {"shards": 0.9, "folders": 0.7}


def rate(place: Path | str, cache: Path) -> float:
    options = InputOptions(cache_dir=cache, disk_cache_bytes=0)
    return measure(
        sample.opened("imagenet_resnet", place, options), options, BATCH, SECONDS
    ).images_per_sec


def main(root: Path) -> bool:
    pack(DataOptions(data_dir=root / "folders"), root / "shards", SHARDS, lambda *_: lambda _: None)
    command = [sys.executable, "-m", "benchmarks.input.slow_store", str(root), str(LATENCY_SEC)]
    results = []
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            os.environ["STORAGE_EMULATOR_HOST"] = (
                f"http://127.0.0.1:{int(server.stdout.readline())}"
            )
            os.environ |= {"NO_GCE_CHECK": "true", "GCSFS_NO_TELEMETRY": "1"}
            for layout, limit in LIMITS.items():
                places: tuple[Path | str, ...] = (f"gs://data/{layout}", root / layout)
                rounds = [[rate(place, root / "cache") for place in places] for _ in range(ROUNDS)]
                remote, local = map(statistics.median, zip(*rounds, strict=True))
                results.append(
                    at_least(f"{layout} from a bucket, images/s", remote, local, "", limit)
                )
        finally:
            server.kill()
    return all(results)


if __name__ == "__main__":
    with sample.class_folders(IMAGES) as folders:
        sys.exit(not main(folders.parent))
