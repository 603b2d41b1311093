"""Checks that logging a row costs the same in a long file as in a new one.

Run it with `python -m benchmarks.logged_row`.
"""

import sys
import tempfile
import time
from pathlib import Path

from algoperf.records.trial_writer import Provenance, TrialWriter
from benchmarks.measure import at_most, check

ROUNDS = 200
LIMIT = at_most(1.1)


def log(writer: TrialWriter, rows: int) -> float:
    """Logs rows to the CSV file and to TensorBoard's, and returns the microseconds for each."""
    start = time.perf_counter()
    for step in range(rows):
        writer.append_scalar_metrics({"loss": 1 / 3, "grad_norm": 2 / 3}, step)
    return 1e6 * (time.perf_counter() - start) / rows


def writer_with_rows(rows: int, folder: Path) -> TrialWriter:
    writer = TrialWriter(
        folder, Provenance(flags={}, meta_data={}, hyperparameters=None, sources={})
    )
    log(writer, rows)
    return writer


def main() -> bool:
    early_us, late_us = [], []
    with tempfile.TemporaryDirectory() as name:
        long_log = writer_with_rows(100_000, Path(name) / "long")
        for number in range(ROUNDS):
            short_log = writer_with_rows(9, Path(name) / str(number))
            early_us.append(log(short_log, 10))
            late_us.append(log(long_log, 10))
            short_log.close()
        long_log.close()
    return check("logging row 100,000, against row 10", late_us, early_us, "us", LIMIT)


if __name__ == "__main__":
    sys.exit(not main())
