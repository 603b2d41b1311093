"""Tests the figures that `algoperf suite status` shows for a job that is under way."""

import dataclasses

import pytest

from algoperf.suites.results import read_result


@pytest.mark.parametrize(
    ("step_limit", "progress", "seconds_left"), [(None, 0.3, 105), (202, 0.5, 30.3), (101, 1, 0)]
)
def test_a_job_has_a_loss_a_progress_and_a_time_left(run, step_limit, progress, seconds_left):
    """After 10 s to compile, a step takes 0.2 s on the clock and 0.1 s off it."""
    trial = run()
    result = read_result(trial.root, "digits_pytorch/trial_1")
    assert (
        result.latest_loss == [r["loss"] for r in trial.rows("measurements.csv") if "loss" in r][-1]
    )
    seconds = {"setup": 50, "first_step": 10, "eval": 7, "logging": 1, "checkpoint": 2}
    summary = dataclasses.replace(
        result.summary, global_step=101, submission_sec=30, budget_sec=100, seconds=seconds
    )
    result = dataclasses.replace(result, summary=summary)
    assert result.progress(step_limit) == pytest.approx(progress)
    assert result.seconds_left(step_limit) == pytest.approx(seconds_left)
