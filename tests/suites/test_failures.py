"""Which endings of a job count as its own error, which a restart would only repeat."""

import pytest

from algoperf.suites.failures import read_failure
from tests import support


@pytest.mark.parametrize(
    ("last_line", "is_own_error"),
    [
        ("error: Importing mine.py failed at mine.py, line 3: NameError: x", True),
        ("ModuleNotFoundError: No module named 'optax'", True),
        ("error: Slurm has restarted this job 4 times, which is more than it allows.", False),
        ("error: Rank 1: It was killed, or crashed, or its host went away.", False),
        ("error: Of 2 ranks, these did not join in 600 s: 1.", False),
        ("error: gs://bucket/data cannot be read.", False),
        ("RuntimeError: Connection closed by peer", False),
        ("slurmstepd: error: *** JOB 7 CANCELLED DUE TO NODE FAILURE ***", False),
        ("Timing mine.py on digits", False),
        ("", False),
    ],
)
def test_a_lost_machine_is_not_the_jobs_own_error(tmp_path, last_line, is_own_error):
    log = support.write(tmp_path / "job.log", last_line)
    assert read_failure(None, str(log)).is_own_error is is_own_error
