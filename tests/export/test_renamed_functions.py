"""Tests that a function which an export has renamed is not taken for a misspelt one."""

from tests.support import submission


def test_the_original_of_a_wrapped_function_brings_no_warning(run, tmp_path):
    def log_of(name, body):
        path = submission(tmp_path / f"{name}.py", body)
        return run(submission_path=path, experiment_name=name, tuning_ruleset="self").err

    assert "the harness looks for" not in log_of("exported", "_get_batch_size = get_batch_size")
    assert "the harness looks for" in log_of("misspelt", "get_eval_batchsize = get_batch_size")
