"""Finds the real sample data, and sets up runs of the harness on a synthetic MNIST."""

import contextlib
import gzip
import os
import struct
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import numpy as np

ROOT = Path(__file__).parents[1]
REAL_DATA = Path(os.environ.get("ALGOPERF_TEST_DATA", ROOT.parent / "shared" / "data"))

# The flags of a run that only takes steps: it has no evals, and a budget that will not end it.
STEPS_ONLY = ("--skip_evals", '--workload_config={"max_allowed_runtime_sec": 3600}')


def exit_without_data(path: Path) -> NoReturn:
    """Ends the benchmark with an error, because the real data that it needs is absent."""
    sys.exit(
        f"Nothing was measured, because {path} is missing or empty. Set ALGOPERF_TEST_DATA to the "
        "folder of real sample data that docs/development.md describes."
    )


@contextlib.contextmanager
def published_logs() -> Iterator[Path]:
    """Yields the v0.5 competition's logs, from the archive that the command names or the sample."""
    default = REAL_DATA / "leaderboard-logs" / "v05-external.tar.xz"
    if not (archive := Path(sys.argv[1]) if sys.argv[1:] else default).is_file():
        exit_without_data(archive)
    with tempfile.TemporaryDirectory() as name:
        with tarfile.open(archive) as packed:
            packed.extractall(name, filter="data")
        yield Path(name, "external_tuning")


def write_mnist(folder: Path) -> None:
    """Writes random files of MNIST's size and format. As in MNIST, four pixels in five are 0."""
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
    """Writes an AdamW submission, and returns the command that runs it on the MNIST in `folder`.

    `update_params` is the Python expression that becomes the submission's function of that name.
    """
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
