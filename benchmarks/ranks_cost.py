"""Measures what the harness adds to a PyTorch step on two ranks.

Run it with `python -m benchmarks.ranks_cost`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import ROOT, STEPS_ONLY, harness_command, write_mnist
from benchmarks.measure import at_most, check

LIMIT = at_most(1.19, goal=1.1)
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1")
RENDEZVOUS = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")


def main() -> bool:
    with tempfile.TemporaryDirectory() as name:
        write_mnist(folder := Path(name))
        probe = "probes.beside_bare_loop(update_params, wait, 'pytorch')"
        flags = "--global_batch_size=32", *STEPS_ONLY
        python, *arguments = harness_command("pytorch", folder, probe, *flags)
        command = [python, *TORCHRUN, *RENDEZVOUS, *arguments]
        # The probe ends rank 0 abruptly, so the exit status is an error even when all went well.
        process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    reports = [line for line in process.stdout.splitlines() if line.startswith("[[")]
    if not reports:
        sys.exit(f"Nothing was measured, because the run failed:\n{process.stderr}")
    harness_us, bare_us = 1e6 * np.array(json.loads(reports[0]))
    return check("a step on 2 ranks, against a bare DDP loop", harness_us, bare_us, "us", LIMIT)


if __name__ == "__main__":
    sys.exit(not main())
