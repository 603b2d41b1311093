"""Tests that `wmt` in PyTorch stays in eval mode until the submission calls `train()`."""

import pytest
import torch

from algoperf.spec import ForwardPassMode
from algoperf.workloads.wmt_transformer.train_mode import TrainMode
from tests.compat.old_styles import PYTORCH, changed
from tests.runner.resume.common import as_if_killed, outcome
from tests.support import POINT, key, write
from tests.workloads.promises import first_batches

slow, full = pytest.mark.slow, pytest.mark.full
TRAIN, EVAL = ForwardPassMode.TRAIN, ForwardPassMode.EVAL
WARNING = "trains without dropout"
FLAGS = {"workload": "wmt", "workload_config": "tiny", "fake_data": True, "validation_only": True}
FLAGS |= {"global_batch_size": 6, "max_global_steps": 5, "stop_at_target": False}
FLAGS |= {"eval_every_steps": 4, "checkpoint_every_steps": 1, "hparams": POINT | {"rate": 0.1}}
WRAPPED = """
    import torch
    from algoperf.training.pytorch import wrap
    submission = wrap(torch.optim.AdamW)
"""


def calling_train(tmp_path, condition):
    """Returns a submission whose step calls `model.train()` only under a condition."""
    start = "    model = current_param_container\n"
    text = changed(PYTORCH, start, f"{start}    if {condition}:\n        model.train()\n")
    return write(tmp_path / "s.py", "import os\n" + text)


@pytest.mark.parametrize(("name", "drops_again"), [("wmt", False), ("ogbg", True)])
def test_only_wmt_needs_a_call_of_train_after_an_eval(name, drops_again, request):
    data_dir = request.getfixturevalue("texts" if name == "wmt" else "prepared")
    workload, (batch,) = first_batches(name, "pytorch", data_dir, count=1)
    model, _ = workload.init_model_fn(key(0))

    def logits(mode):
        return workload.model_fn(model, batch, None, mode, key(0), False)[0]

    before, plain, after = logits(TRAIN), logits(EVAL), logits(TRAIN)
    assert not torch.allclose(before, plain, atol=1e-5)
    assert torch.allclose(after, plain, atol=1e-5) != drops_again
    assert after.requires_grad
    model.train()
    assert not torch.allclose(logits(TRAIN), plain, atol=1e-5)


@slow
@pytest.mark.parametrize("name", ["schedule_free", "nadamw", "wrapped"])
def test_of_our_algorithms_only_schedule_free_loses_its_dropout(run, tmp_path, name):
    path = write(tmp_path / "s.py", WRAPPED) if name == "wrapped" else name
    flags = FLAGS | {"submission_path": path, "tuning_ruleset": "self", "hparams": None}
    evaluated = run(**flags)
    never_evaluated = run(
        experiment_name="other", skip_evals=True, **flags | {"eval_every_steps": None}
    )
    loses_dropout = evaluated.json()["params_sha256"] != never_evaluated.json()["params_sha256"]
    assert loses_dropout == evaluated.err.count(WARNING) == (name == "schedule_free")
    assert WARNING not in never_evaluated.err


def test_nothing_is_said_if_no_dropout_was_asked_for(run, tmp_path):
    point = {"rate": 0.1, "dropout_rate": 0, "aux_dropout_rate": 0}
    result = run(submission_path=calling_train(tmp_path, False), **FLAGS | {"hparams": point})
    assert WARNING not in result.err


@pytest.mark.parametrize(
    ("ranks", "compiles"),
    [
        pytest.param(1, False, marks=slow),
        pytest.param(3, False, marks=full),
        pytest.param(1, True, marks=full),
    ],
)
def test_a_resumed_model_is_in_the_mode_that_it_was_in(run, tmp_path, ranks, compiles):
    """The evals follow steps 1 and 4, so the model is in eval mode at 2 and in train mode at 3."""
    path = calling_train(tmp_path, "global_step == 2 and not model.training")
    flags = FLAGS | {"submission_path": path, "torch_compile": compiles, "eval_batch_size": 126}

    def launch(**more):
        return run.as_ranks(ranks, **flags, **more) if ranks > 1 else run(**flags, **more)

    expected = outcome(result := launch())
    for step in (3, 2):
        as_if_killed(result, step)
        assert outcome(launch(resume_last_run=True)) == expected


@slow
@pytest.mark.parametrize("calls_train", [False, True])
def test_a_trial_of_an_earlier_release_keeps_its_dropout(run, tmp_path, monkeypatch, calls_train):
    path = calling_train(tmp_path, f"{calls_train} or os.getenv('AS_IN_AN_EARLIER_RELEASE')")
    with monkeypatch.context() as earlier_release:
        earlier_release.setenv("AS_IN_AN_EARLIER_RELEASE", "1")
        earlier_release.setattr(TrainMode, "progress", lambda self: {})
        expected = outcome(result := run(submission_path=path, **FLAGS))
    for step in (2, 4):  # The second resume is from a checkpoint that the first has written.
        as_if_killed(result, step)
        resumed = run(submission_path=path, resume_last_run=True, **FLAGS)
        assert outcome(resumed) == expected
        reasons = [reason for reason in resumed.json()["unofficial"] if "earlier release" in reason]
        assert (len(reasons), WARNING in resumed.err) == (0 if calls_train else 1, False)
