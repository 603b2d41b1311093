"""A logged row costs the same in a long file as in a new one: `python -m benchmarks.logged_row`."""

import sys
import tempfile
import time
from pathlib import Path

from algoperf.records.trial_writer import Provenance, TrialWriter
from benchmarks.common import compare, low

ROUNDS = 200
LIMIT = 1.1  # The same, give or take the noise.


def log(writer: TrialWriter, rows: int) -> float:
    """Microseconds for each row, which goes to the CSV file and to TensorBoard's."""
    start = time.perf_counter()
    for step in range(rows):
        writer.append_scalar_metrics({"loss": 1 / 3, "grad_norm": 2 / 3}, step)
    return 1e6 * (time.perf_counter() - start) / rows


def writer_with(rows: int, folder: Path) -> TrialWriter:
    writer = TrialWriter(
        folder, Provenance(flags={}, meta_data={}, hyperparameters=None, sources={})
    )
    log(writer, rows)
    return writer


def main() -> bool:
    early, late = [], []
    with tempfile.TemporaryDirectory() as name:
        long = writer_with(100_000, Path(name) / "long")
        for number in range(ROUNDS):
            short = writer_with(9, Path(name) / str(number))
            early.append(log(short, 10))
            late.append(log(long, 10))
            short.close()
        long.close()
    return compare("a logged row: row 100,000 against row 10", low(late), low(early), "us", LIMIT)


if __name__ == "__main__":
    sys.exit(not main())
