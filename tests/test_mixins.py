"""The mixins reach any workload, however its class is put together."""

import inspect

import pytest
import torch

from algoperf import spec
from algoperf.backends.base import BackendOptions
from algoperf.backends.pytorch import PyTorchBackend
from algoperf.compat import dropout
from algoperf.distributed.group import ControlGroup
from algoperf.hyperparameters import make_hyperparameters
from algoperf.workloads import registry
from tests import support

DigitsWorkload = registry.model_class("digits", "pytorch")


class ReportsItsRate:
    """A plain class, so that a workload's first base has another layout than `spec.Workload`."""

    def model_fn(self, params, batch, model_state, mode, rng, update_batch_norm, dropout_rate=0.0):
        return dropout_rate


class Inherits(ReportsItsRate, DigitsWorkload):
    pass


class Assigns(DigitsWorkload):
    def __init__(self, task):
        super().__init__(task)
        self.model_fn = ReportsItsRate().model_fn


@pytest.mark.parametrize("cls", [Inherits, Assigns])
def test_the_tuned_dropout_rate_is_the_default_of_model_fn(cls):
    workload = cls(registry.task_for("digits"))
    dropout.add_tuned_dropout(workload)
    dropout.use_tuned_rates(workload, make_hyperparameters({"dropout_rate": 0.3}))

    arguments = None, None, None, spec.ForwardPassMode.TRAIN, None, False
    assert workload.model_fn(*arguments) == 0.3
    assert workload.model_fn(*arguments, 0.1) == 0.1
    assert workload.model_fn(*arguments, dropout_rate=0.2) == 0.2
    assert "dropout_rate" in inspect.signature(workload.model_fn).parameters
    assert isinstance(workload, cls)
    assert type(workload).__name__ == cls.__name__


def test_training_gets_the_compiled_loss_and_a_speech_eval_the_eager_one(monkeypatch):
    compiled_calls = []

    def compile_and_count(function):
        return lambda *arguments: compiled_calls.append(1) or function(*arguments)

    monkeypatch.setattr(torch, "compile", compile_and_count)
    workload = support.make_workload("librispeech_deepspeech", "pytorch", tiny=True)
    model, _ = workload.init_model_fn(support.key(0))
    PyTorchBackend(BackendOptions(torch_compile=True), ControlGroup()).prepare_loss(workload)
    batch = {
        "inputs": (torch.randn(2, 4000), torch.zeros(2, 4000)),
        "targets": (torch.ones(2, 2, dtype=torch.int64), torch.zeros(2, 2)),
    }

    eval_losses = workload.example_metrics(model, None, batch, support.key(0))["loss"]
    assert compiled_calls == []
    outputs, _ = workload.model_fn(model, batch, None, spec.ForwardPassMode.EVAL, None, False)
    losses = workload.loss_fn(batch["targets"], outputs)["per_example"]
    assert compiled_calls == [1]
    assert torch.equal(losses, eval_losses)
