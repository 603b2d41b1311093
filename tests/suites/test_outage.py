"""Tests a suite whose results go to a bucket that is out of reach for a while."""

import json
import time

import pytest

from algoperf.storage.bucket import DEFAULT_TIMEOUT_SEC
from tests.storage import servers
from tests.suites.common import TRIALS


@pytest.mark.full
def test_a_suite_waits_for_its_bucket_and_restarts_the_job_that_gave_up(bench, tmp_path):
    expected = bench.unbroken_hashes()
    bench.root, output = "gs://data/results", tmp_path / "output"
    bench.file("hold").touch()

    def has_given_up():
        return any("When the bucket is back" in log.read_text() for log in output.rglob("*.log"))

    with servers.store("gs", tmp_path) as (port, client), servers.Proxy(port) as proxy:
        flags = f"--output_dir={output}", f"--cache_dir={tmp_path}", "--bucket_timeout_sec=3"
        with bench.start(*flags, "--parallel=1", env=proxy.variables()) as suite:
            suite.wait_until(bench.file("held").exists)
            proxy.outage = lambda request: 503
            bench.file("hold").unlink()
            suite.wait_until(has_given_up)
            time.sleep(2 * DEFAULT_TIMEOUT_SEC)  # So that the suite's own request gives up too.
            proxy.outage = lambda request: None
            statuses, _, err = suite.finish()
        assert statuses == [0], err
        assert "the suite waits for the bucket" in err
        assert "Restart 1 of" in err
        summaries = [client.cat_file(f"data/results/{name}/summary.json") for name in TRIALS]
    assert [json.loads(summary)["params_sha256"] for summary in summaries] == expected
