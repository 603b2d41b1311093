"""Provides the train step of the built-in PyTorch algorithms, which fits any optimizer.

`wrap` makes a whole submission from an optimizer. For more control, return `optimizer_state(...)`
from your `init_optimizer_state`, and use this module's `update_params`.

This example takes one step of SGD on the loss p^2, with a stand-in for the workload:

>>> from types import SimpleNamespace
>>> import torch
>>> workload = SimpleNamespace(
...     model_fn=lambda model, *_: (model[0], None),
...     loss_fn=lambda _, logits, *__: {"summed": logits**2, "n_valid_examples": 1},
...     metrics_logger=None,
... )
>>> model, batch = torch.nn.ParameterList([torch.tensor(1.0)]), {"targets": None}
>>> state = optimizer_state(torch.optim.SGD(model.parameters()), lambda step: 0.25)
>>> state, model, _ = update_params(workload, model, None, None, batch, state, 0, None)
>>> model[0].item()
0.5
"""

from algoperf.training.passes.pytorch import Passes, ranks
from algoperf.training.rules.pytorch import Rule, Tensors, adam_denominator, in_groups
from algoperf.training.step.pytorch import optimizer_state, update_params
from algoperf.training.wrapping.pytorch import wrap

__all__ = [
    "Passes",
    "Rule",
    "Tensors",
    "adam_denominator",
    "in_groups",
    "optimizer_state",
    "ranks",
    "update_params",
    "wrap",
]
