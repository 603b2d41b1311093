"""Measures preparing Criteo, and loading Criteo, fastMRI and OGBG from their prepared form.

Run it with `python -m benchmarks.prepared_input`. The raw files are synthetic, with examples of the
real size. Times are CPU time on one thread.
"""

import gzip
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pandas as pd

from algoperf import spec
from algoperf.data.options import DataOptions, InputOptions
from algoperf.workloads import registry
from algoperf.workloads.dataset import Dataset, open_dataset
from benchmarks.measure import at_most, check, time_rounds

ROWS, CRITEO_BATCH = 100_000, 262_144
COPY_ROUNDS, STEP_ROUNDS, BATCHES_PER_ROUND = 25, 5, 64
COPY_LIMIT = at_most(7)
MEMORY_LIMIT = at_most(1.07)
# These batches are smaller than the rules', and criteo1tb_test has a smaller embedding table.
BATCH_SIZES = {"criteo1tb_test": 4096, "fastmri": 2, "ogbg": 128}
STEP_LIMITS = {
    "criteo1tb_test": at_most(0.001),
    "fastmri": at_most(0.0026),
    "ogbg": at_most(0.002),
}


def write_criteo(folder: Path, copies: int) -> None:
    """Writes Criteo's raw text, with `copies` times `ROWS` rows to train on."""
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
            f"split/scaffold/{split}": indices
            for split, indices in zip(("train", "valid", "test"), splits, strict=True)
        },
    }
    for name, table in tables.items():
        (path := folder / f"{name}.csv.gz").parent.mkdir(parents=True, exist_ok=True)
        text = pd.DataFrame(table).to_csv(header=False, index=False)
        path.write_bytes(gzip.compress(text.encode(), compresslevel=1))


def prepare(name: str, data_dir: Path) -> tuple[float, float]:
    """Runs `algoperf data prepare`, and returns its peak memory in MiB and its CPU seconds."""
    # A child inherits its parent's peak memory, so a small process starts the command.
    report = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=2); "
        "used = resource.getrusage(resource.RUSAGE_CHILDREN); "
        "print(used.ru_maxrss / 1024, used.ru_utime + used.ru_stime)"
    )
    command = [sys.executable, "-c", report, sys.executable, "-m", "algoperf", "data", "prepare"]
    command += [f"--{name}", f"--data_dir={data_dir}", "--num_decompression_threads=1"]
    memory, seconds = subprocess.run(command, check=True, capture_output=True).stdout.split()
    return float(memory), float(seconds)


def open_prepared(name: str, data_dir: Path) -> Dataset:
    return open_dataset(registry.task_for(name), DataOptions(data_dir=data_dir))


def check_against_copy(data_dir: Path) -> bool:
    """Compares loading a Criteo batch of the rules' size with copying its finished arrays."""
    dataset = open_prepared("criteo1tb", data_dir)
    blocks = dataset.task.train_stream(dataset.sources["train"], CRITEO_BATCH, 0).blocks()
    arrays = list(next(blocks).values())
    copies = [np.empty_like(array) for array in arrays]

    def copy() -> None:
        for target, array in zip(copies, arrays, strict=True):
            np.copyto(target, array)

    load_ms, copy_ms = 1e3 * time_rounds(
        [lambda: next(blocks), copy], COPY_ROUNDS, time.process_time
    )
    title = f"loading {CRITEO_BATCH:,} Criteo rows, against copying them in memory"
    return check(title, load_ms, copy_ms, "ms", COPY_LIMIT)


def check_against_step(name: str, data_dir: Path) -> bool:
    """Compares loading a batch with the model's forward and backward pass on it."""
    dataset, key = open_prepared(name, data_dir), np.zeros(2, np.int32)
    workload = registry.model_class(name, "pytorch")(dataset.task, InputOptions(workers=0))
    workload.use_dataset(dataset)
    model, _ = workload.init_model_fn(key)
    queue = workload._build_input_queue(key, "train", "", BATCH_SIZES[name])
    batch = next(queue)

    def step() -> None:
        logits, _ = workload.model_fn(model, batch, None, spec.ForwardPassMode.TRAIN, key, False)
        workload.loss_fn(batch["targets"], logits, batch.get("weights"))["summed"].backward()

    def load() -> None:
        # One batch is too quick to time, and the queue may load several at once.
        for _ in range(BATCHES_PER_ROUND):
            next(queue)

    load_ms, step_ms = 1e3 * time_rounds([load, step], STEP_ROUNDS, time.process_time)
    title = f"{name}: loading a batch, against its forward and backward pass"
    return check(title, load_ms / BATCHES_PER_ROUND, step_ms, "ms", STEP_LIMITS[name])


def main() -> bool:
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        write_criteo(small / "criteo1tb", 1)
        write_criteo(large / "criteo1tb", 10)
        small_mib, small_sec = prepare("criteo1tb", small)
        large_mib, large_sec = prepare("criteo1tb", large)
        # The difference between the two leaves out the command's start-up.
        print(f"Preparing Criteo does {9 * ROWS / (large_sec - small_sec):,.0f} rows a CPU second.")
        title = f"peak memory to prepare {10 * ROWS:,} Criteo rows, against {ROWS:,}"
        passed = [
            check(title, large_mib, small_mib, "MiB", MEMORY_LIMIT),
            check_against_copy(large),
        ]
        for name, write in {"fastmri": write_fastmri, "ogbg": write_ogbg}.items():
            write(large / name)
            prepare(name, large)
        passed += [check_against_step(name, large) for name in BATCH_SIZES]
    return all(passed)


if __name__ == "__main__":
    sys.exit(not main())
