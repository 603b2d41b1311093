"""Compares two sides fairly on a noisy machine, and starts the harness."""

import gzip
import os
import struct
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
REAL_DATA = Path(os.environ.get("ALGOPERF_TEST_DATA", ROOT.parent / "shared" / "data"))


def low(samples: Sequence[float]) -> float:
    """The 10th percentile. Other jobs on the machine only ever add time."""
    return float(np.percentile(samples, 10))


def interleaved(
    sides: Sequence[Callable[[], object]],
    rounds: int,
    clock: Callable[[], float] = time.perf_counter,
) -> list[float]:
    """The low time of each side in seconds, after a round of warm-up."""
    samples: list[list[float]] = [[] for _ in sides]
    for _ in range(rounds + 1):
        for side, times in zip(sides, samples, strict=True):
            start = clock()
            side()
            times.append(clock() - start)
    return [low(times[1:]) for times in samples]


def compare(title: str, ours: float, peer: float, unit: str, limit: float) -> bool:
    return _report(title, ours, peer, unit, f"limit {limit}", ours <= limit * peer)


def at_least(title: str, ours: float, peer: float, unit: str, limit: float) -> bool:
    """Like `compare`, where more is better."""
    return _report(title, ours, peer, unit, f"at least {limit}", ours >= limit * peer)


def _report(title: str, ours: float, peer: float, unit: str, limit: str, met: bool) -> bool:
    verdict = f"{ours / peer:.3g} x ({limit}) {'ok' if met else 'MISSED'}"
    print(f"{title:52}{ours:9.2f} against {peer:8.2f} {unit:4}{verdict}", flush=True)
    return met


def write_mnist(folder: Path) -> None:
    """Files of MNIST's size and format, which like it are about four fifths zeros."""
    generator = np.random.default_rng(0)
    for prefix, count in (("train", 60_000), ("t10k", 10_000)):
        images = np.zeros((count, 28, 28), np.uint8)
        images[:, 4:24, 10:18] = generator.integers(0, 256, (count, 20, 8), np.uint8)
        labels = generator.integers(0, 10, count, np.uint8)
        for name, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            content = gzip.compress(header + array.tobytes(), compresslevel=1)
            (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(content)


def harness_command(framework: str, folder: Path, update_params: str, *flags: str) -> list[str]:
    """Runs AdamW on the MNIST in `folder`, with this expression as its `update_params`."""
    (folder / "submission.py").write_text(
        f"from benchmarks.mnist import probes\nfrom benchmarks.mnist.adamw_{framework} import *\n"
        f"update_params = {update_params}\n"
    )
    return [
        *(sys.executable, str(ROOT / "submission_runner.py"), "--workload=mnist"),
        *(f"--framework={framework}", f"--submission_path={folder / 'submission.py'}"),
        *(f"--data_dir={folder}", f"--experiment_dir={folder}", "--experiment_name=benchmark"),
        *("--hparams={}", "--overwrite", "--rng_seed=0", "--device=cpu", *flags),
    ]
