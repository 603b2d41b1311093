"""Reads ImageNet's shards at the moments that take the most memory, and prints the peak so far.

`benchmarks.input_from_buckets` runs it as `python -m benchmarks.input.bucket_memory URL CACHE_DIR`.
The shards have their real size and number, but are all links to one file.
"""

import collections
import contextlib
import itertools
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

from algoperf.data.formats import tfds
from algoperf.data.options import InputOptions
from algoperf.data.pipeline.samplers import EvalSampler
from algoperf.data.pipeline.stream import Stream
from algoperf.data.pipeline.worker_pool import WorkerPool
from benchmarks.input import sample

SHARD_BYTES, BATCH, BATCHES = 140_000_000, 1024, 12
SHARDS = {"train": 1024, "validation": 64}


def write_full_size(small_root: Path, root: Path) -> int:
    """Makes a full-size data set from the records of a small one, and returns a shard's size."""
    (info_file,) = small_root.glob(f"imagenet2012/*/{tfds.INFO_FILE}")
    info, folder = (
        json.loads(info_file.read_text()),
        root / info_file.parent.relative_to(small_root),
    )
    folder.mkdir(parents=True)
    train = next(split for split in info["splits"] if split["name"] == "train")
    small_shards = sorted(info_file.parent.glob("*-train.*"))
    records = 0
    with (root / "shard").open("wb") as shard:
        for path, length in itertools.cycle(zip(small_shards, train["shardLengths"], strict=True)):
            shard.write(path.read_bytes())
            records += int(length)
            if shard.tell() >= SHARD_BYTES:
                break
    for split in info["splits"]:
        count = SHARDS[split["name"]]
        split["shardLengths"] = [str(records)] * count
        for number in range(count):
            name = f"imagenet2012-{split['name']}.tfrecord-{number:05}-of-{count:05}"
            (folder / name).symlink_to(root / "shard")
    (folder / tfds.INFO_FILE).write_text(json.dumps(info))
    return (root / "shard").stat().st_size


def report(moment: str) -> None:
    """Prints the peak of resident memory in bytes. `getrusage` would include the parent's peak."""
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert peak is not None
    print(f"{moment}: {1024 * int(peak[1])}", flush=True)


def main(url: str, cache_dir: Path) -> None:
    # Decoded eval images have a budget of their own, which is the same from a disk.
    options = InputOptions(cache_dir=cache_dir, eval_cache_bytes=0)
    dataset = sample.open_imagenet("imagenet_resnet", url, options)
    source = dataset.sources["train"]
    stream = dataset.task.train_stream(source, BATCH, seed=0)
    with contextlib.closing(WorkerPool(options.workers)) as pool:
        for moment, start in (("training", 0), ("an epoch's end", len(source) // BATCH - 8)):
            training = replace(stream, start=start).blocks(pool)
            collections.deque(itertools.islice(training, BATCHES), maxlen=0)
            report(moment)
        for split in ("eval_train", "validation"):  # Training stays open, as it does in a run.
            source = dataset.sources[split]
            evaluation = Stream(
                source=source, sampler=EvalSampler(len(source), BATCH), stop=BATCHES
            )
            collections.deque(evaluation.blocks(pool), maxlen=0)
        report("the first eval")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
