"""The shipped bands are those of the published runs, and err no more often than the docs say."""

import collections
import json

import numpy as np
import pytest

from algoperf.conformance import bands
from algoperf.conformance.verdicts import Verdict, judge
from algoperf.records.training_curves import TrainingCurve
from benchmarks.conformance import errors, runs
from tests import support


@pytest.fixture(scope="module")
def validation(published):
    return errors.cross_validate(runs.read_runs(published))


@pytest.mark.full
def test_the_published_runs_of_a_study_are_inside(published, capsys):
    printed = support.command(capsys, "conformance", published / "v06/baseline/study_1", "--json")
    trials = json.loads(printed.out)["trials"]
    # The runs of ViT ended after their first step.
    verdicts = collections.Counter(("vit" in trial["path"], trial["verdict"]) for trial in trials)
    assert verdicts == {(False, "inside"): 35, (True, "unknown"): 5}


@pytest.mark.full
def test_the_script_makes_the_shipped_bands(validation):
    assert runs.as_text(validation.published) == bands.FILE.read_text()


@pytest.mark.full
@pytest.mark.parametrize("kind", runs.KINDS)
def test_runs_that_were_left_out_are_inside(validation, kind):
    assert np.mean(validation.inside(validation.true_cases, kind)) >= 0.95


@pytest.mark.full
@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_runs_of_another_learning_rate_are_caught(validation, kind):
    assert np.isfinite(validation.caught_steps(validation.false_cases, kind)).mean() >= 0.75


@pytest.mark.full
def test_a_running_trial_is_outside_exactly_from_the_step_that_catches_it(validation):
    for case in [*validation.true_cases, *validation.false_cases[::5]]:
        run, reference = case
        caught_step = errors.caught_at(case, "dense", validation.published.width)
        for last in (300, 1000, 3000, 10_000, 30_000):
            curves = {
                signal: TrainingCurve(steps[steps <= last], values[steps <= last])
                for signal, (steps, values) in run.curves.items()
            }
            verdict = judge(curves, reference, validation.published).verdict
            # The evals may complete a window a little later than the loss does.
            if verdict is Verdict.OUTSIDE or caught_step <= curves["validation"].steps[-1]:
                assert (verdict is Verdict.OUTSIDE, caught_step <= last) == (True, True)
