"""Criteo, fastMRI and OGBG from their prepared form: `python -m benchmarks.prepared_input`.

The raw files are synthetic, with examples of the real size. Times are CPU time on one thread.
"""

import gzip
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from algoperf import spec
from algoperf.data.options import DataOptions, InputOptions
from algoperf.workloads import registry
from algoperf.workloads.dataset import Dataset, open_dataset
from benchmarks.common import at_least, compare, interleaved

RATE_LIMIT, MEMORY_LIMIT, STEP_LIMIT = 20, 1.1, 0.1
ROWS, BATCH = 100_000, 262_144
# Smaller than the rules' batches, and Criteo's table too. Both favour the step over the input.
STEPS = {"criteo1tb_test": 4096, "fastmri": 2, "ogbg": 128}


def write_criteo(folder: Path, copies: int) -> None:
    generator = np.random.default_rng(0)
    numbers = generator.geometric(0.02, (1000, 14)).astype(str)
    numbers[:, 0] = generator.integers(0, 2, 1000)
    fields = np.hstack([numbers, np.char.mod("%08x", generator.integers(0, 2**32, (1000, 26)))])
    fields[:, 1:][generator.random((1000, 39)) < 0.1] = ""
    lines = "".join("\t".join(row) + "\n" for row in fields.tolist())
    folder.mkdir(parents=True)
    (folder / "day_23").write_text(lines)
    with (folder / "day_0").open("w") as file:
        file.writelines([lines] * (copies * ROWS // 1000))


def write_fastmri(folder: Path) -> None:
    generator = np.random.default_rng(0)
    for split in ("train", "val"):
        (place := folder / f"singlecoil_{split}").mkdir(parents=True)
        with h5py.File(place / "file.h5", "w") as volume:
            volume["kspace"] = generator.random((8, 640, 2 * 368), np.float32).view(np.complex64)
            volume["reconstruction_esc"] = generator.random((8, 320, 320), np.float32)


def write_ogbg(folder: Path, count: int = 10_000) -> None:
    generator = np.random.default_rng(0)
    atoms = generator.integers(16, 37, count)
    bonds = atoms + 2
    ends = generator.integers(0, atoms.repeat(bonds)[:, None], (bonds.sum(), 2))
    splits = np.split(np.arange(count), [count - 200, count - 100])
    tables = {
        "raw/num-node-list": atoms,
        "raw/num-edge-list": bonds,
        "raw/node-feat": generator.integers(0, 8, (atoms.sum(), 9)),
        "raw/edge-feat": generator.integers(0, 4, (bonds.sum(), 3)),
        "raw/edge": ends,
        "raw/graph-label": generator.integers(0, 2, (count, 128)),
        **{
            f"split/scaffold/{n}": s
            for n, s in zip(("train", "valid", "test"), splits, strict=True)
        },
    }
    for name, table in tables.items():
        (path := folder / f"{name}.csv.gz").parent.mkdir(parents=True, exist_ok=True)
        text = pd.DataFrame(table).to_csv(header=False, index=False)
        path.write_bytes(gzip.compress(text.encode(), compresslevel=1))


def prepare(name: str, data_dir: Path) -> tuple[float, float]:
    """The command's peak memory in MiB, and its CPU seconds."""
    # A child starts with its parent's peak, so a small process stands between.
    report = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=2); "
        "used = resource.getrusage(resource.RUSAGE_CHILDREN); "
        "print(used.ru_maxrss / 1024, used.ru_utime + used.ru_stime)"
    )
    command = [sys.executable, "-c", report, sys.executable, "-m", "algoperf", "data", "prepare"]
    command += [f"--{name}", f"--data_dir={data_dir}", "--num_decompression_threads=1"]
    memory, seconds = subprocess.run(command, check=True, capture_output=True).stdout.split()
    return float(memory), float(seconds)


def opened(name: str, data_dir: Path) -> Dataset:
    return open_dataset(registry.task_for(name), DataOptions(data_dir=data_dir))


def against_pandas(data_dir: Path, text: Path) -> bool:
    dataset = opened("criteo1tb", data_dir)
    blocks = dataset.task.train_stream(dataset.sources["train"], BATCH, 0).blocks()
    sides = [lambda: next(blocks), lambda: pd.read_csv(text, sep="\t", header=None)]
    ours, peer = interleaved(sides, rounds=5, clock=time.process_time)
    title = "Criteo's batches against pandas.read_csv"
    return at_least(title, BATCH / ours / 1e6, ROWS / peer / 1e6, "M/s", RATE_LIMIT)


def against_the_step(name: str, data_dir: Path) -> bool:
    dataset, key = opened(name, data_dir), np.zeros(2, np.int32)
    workload = registry.model_class(name, "pytorch")(dataset.task, InputOptions(workers=0))
    workload.use_dataset(dataset)
    model, _ = workload.init_model_fn(key)
    queue = workload._build_input_queue(key, "train", "", STEPS[name])
    batch = next(queue)

    def step() -> None:
        logits, _ = workload.model_fn(model, batch, None, spec.ForwardPassMode.TRAIN, key, False)
        workload.loss_fn(batch["targets"], logits, batch.get("weights"))["summed"].backward()

    sides: list[Callable[[], object]] = [lambda: next(queue), step]
    ours, peer = (1000 * sec for sec in interleaved(sides, rounds=3, clock=time.process_time))
    return compare(f"{name}: a batch against its two passes", ours, peer, "ms", STEP_LIMIT)


def main() -> bool:
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        write_criteo(small / "criteo1tb", 1)
        write_criteo(large / "criteo1tb", 10)
        (less, start_up), (more, seconds) = (prepare("criteo1tb", its) for its in (small, large))
        print(f"Preparing Criteo takes {9 * ROWS / (seconds - start_up):,.0f} rows a CPU second.")
        met = [
            compare("peak memory of preparing ten times the rows", more, less, "MiB", MEMORY_LIMIT)
        ]
        met.append(against_pandas(large, small / "criteo1tb" / "day_0"))
        for name, write in {"fastmri": write_fastmri, "ogbg": write_ogbg}.items():
            write(large / name)
            prepare(name, large)
        return all([*met, *(against_the_step(name, large) for name in STEPS)])


if __name__ == "__main__":
    sys.exit(not main())
