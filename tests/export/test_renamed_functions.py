"""Tests that a function which an export has renamed is not taken for a misspelt one."""

from algoperf.runner.loading.submission import Submission
from tests.support import submission


def test_the_original_of_a_wrapped_function_brings_no_warning(tmp_path, caplog):
    Submission.load(submission(tmp_path / "exported.py", "_get_batch_size = get_batch_size"))
    assert "the harness looks for" not in caplog.text
    Submission.load(submission(tmp_path / "misspelt.py", "get_eval_batchsize = get_batch_size"))
    assert "the harness looks for" in caplog.text
