"""What the harness adds to a step on two ranks: `python -m benchmarks.ranks_cost`."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import ROOT, compare, harness_command, low, write_mnist

LIMIT = 1.1
TORCHRUN = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1")
MEETING = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")


def main() -> bool:
    with tempfile.TemporaryDirectory() as name:
        write_mnist(folder := Path(name))
        probe = "probes.beside_bare_loop(update_params, wait, 'pytorch')"
        flags = "--skip_evals", '--workload_config={"max_allowed_runtime_sec": 3600}'
        python, *run = harness_command("pytorch", folder, probe, "--global_batch_size=32", *flags)
        command = [python, *TORCHRUN, *MEETING, *run]
        # The probe ends rank 0 abruptly, so the status says nothing.
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if not (figures := [line for line in done.stdout.splitlines() if line.startswith("[[")]):
        sys.exit(done.stderr)
    ours, bare = (1e6 * low(side) for side in json.loads(figures[0]))
    return compare("pytorch: a step on 2 ranks, against bare DDP", ours, bare, "us", LIMIT)


if __name__ == "__main__":
    sys.exit(not main())
