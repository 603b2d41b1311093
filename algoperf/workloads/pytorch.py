"""What all PyTorch workloads share."""

import abc
import contextlib
import math
from collections.abc import Iterator
from typing import ClassVar, TypeAlias

import torch
from torch import Tensor, nn

from algoperf import param_utils, spec
from algoperf.backends.pytorch import PyTorchBackend
from algoperf.workloads.base import Workload

# The standard deviation of a unit normal that is cut off at ±2.
_TRUNCATED_STDDEV = 0.87962566103423978


DropoutRate: TypeAlias = float | Tensor


def dropout(x: Tensor, rate: DropoutRate) -> Tensor:
    """Unlike PyTorch's, it takes a tensor as the rate."""
    if isinstance(rate, Tensor):
        return torch.where(torch.rand(x.shape, device=x.device) < rate, 0, x / (1 - rate))
    return nn.functional.dropout(x, rate) if rate else x


def lecun_normal_(weight: Tensor) -> None:
    """JAX's default: a truncated normal whose variance is 1 / fan_in.

    `nn.init.trunc_normal_` gives other values in torch 2.9, which torch_xla pins, than in 2.13.
    """
    stddev = math.sqrt(1 / weight[0].numel()) / _TRUNCATED_STDDEV
    values = torch.full_like(weight, math.inf)
    while (outside := values.abs() > 2 * stddev).any():
        values = torch.where(outside, torch.empty_like(values).normal_(0, stddev), values)
    weight.data.copy_(values)


class PyTorchWorkload(Workload):
    framework = "pytorch"
    _backend: PyTorchBackend
    output_layer: ClassVar[str]  # The name of that submodule.
    uses_dropout: ClassVar[bool] = False  # If so, the model also gets a rate for `dropout`.

    @abc.abstractmethod
    def build_model(self) -> nn.Module:
        """A freshly initialised model on the CPU. The global generator has been seeded."""

    def init_model_fn(self, rng: spec.RandomState) -> spec.ModelInitState:
        torch.manual_seed(int(rng[0]))
        model = self.build_model()
        self._param_shapes = param_utils.pytorch_param_shapes(model)
        self._param_types = param_utils.pytorch_param_types(self._param_shapes)
        return self._backend.move(model), None

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        return param_key.startswith(f"{self.output_layer}.")

    def model_fn(
        self,
        params: spec.ParameterContainer,
        augmented_and_preprocessed_input_batch: spec.Batch,
        model_state: spec.ModelAuxiliaryState,
        mode: spec.ForwardPassMode,
        rng: spec.RandomState,
        update_batch_norm: bool,
        dropout_rate: float = 0.0,
    ) -> tuple[Tensor, None]:
        inputs = augmented_and_preprocessed_input_batch["inputs"]
        training = mode is spec.ForwardPassMode.TRAIN
        if not _is_in_mode(params, training):
            params.train(training)
        if not training and update_batch_norm and _batch_norms(params):
            raise ValueError("update_batch_norm must be False in EVAL mode.")

        forward = params.__call__
        if self._backend.options.precision == "bfloat16":
            forward = torch.autocast(inputs.device.type, torch.bfloat16)(forward)
        if not training:
            forward = torch.no_grad()(forward)
        elif not update_batch_norm:
            forward = _running_statistics_untouched(params)(forward)
        rate: DropoutRate = dropout_rate if training and dropout_rate else 0.0
        if self.uses_dropout and rate and self._backend.compiles:
            # The compiler would take each new value of a number for a new program.
            rate = torch.full((), float(rate), device=inputs.device)
        logits = forward(inputs, rate) if self.uses_dropout else forward(inputs)
        return (logits.float() if logits.dtype == torch.bfloat16 else logits), None


def _is_in_mode(module: nn.Module | None, training: bool) -> bool:
    """Several times cheaper than `train()`, which shows in the step of a small model."""
    if module is None:
        return True
    children = module._modules.values()
    return module.training == training and all(_is_in_mode(c, training) for c in children)


def _batch_norms(model: nn.Module) -> list[nn.modules.batchnorm._BatchNorm]:
    kind = nn.modules.batchnorm._BatchNorm
    return [m for m in model.modules() if isinstance(m, kind) and m.track_running_stats]


@contextlib.contextmanager
def _running_statistics_untouched(model: nn.Module) -> Iterator[None]:
    layers = _batch_norms(model)
    for layer in layers:
        layer.track_running_stats = False
    try:
        yield
    finally:
        for layer in layers:
            layer.track_running_stats = True
