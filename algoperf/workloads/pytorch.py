"""What all PyTorch workloads share."""

import abc
import contextlib
import math
from collections.abc import Iterator
from typing import Any, ClassVar, TypeAlias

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


class DropoutModule(nn.Module):
    """A layer that is called with the dropout rate too."""


class Dropout(DropoutModule):
    def __init__(self, whole_channels: bool = False) -> None:
        super().__init__()
        self.whole_channels = whole_channels

    def forward(self, x: Tensor, rate: DropoutRate = 0.0) -> Tensor:
        if self.whole_channels and (isinstance(rate, Tensor) or rate):
            return x * dropout(x.new_ones(*x.shape[:2], 1, 1), rate)
        return dropout(x, rate)


class SequentialWithDropout(nn.Sequential, DropoutModule):
    """Hands the rate on to the layers that take it."""

    def forward(self, x: Tensor, rate: DropoutRate = 0.0) -> Tensor:
        for layer in self:
            x = layer(x, rate) if isinstance(layer, DropoutModule) else layer(x)
        return x


class HasFastMode(nn.Module):
    """A layer that computes otherwise under --precision=bfloat16, where XLA does not lay it out."""

    is_fast = False

    def for_convolutions(self, x_BCHW: Tensor) -> Tensor:
        """Returns images channels-last in the fast mode, which is how tensor cores take them.

        Every convolution hands that layout on. The parameters keep theirs, since many optimizers
        take views of them.
        """
        return x_BCHW.contiguous(memory_format=torch.channels_last) if self.is_fast else x_BCHW


def masked_losses(loss_B: Tensor, mask_B: Tensor | None) -> dict[str, Tensor]:
    """What `loss_fn` returns."""
    if mask_B is None:
        count = torch.scalar_tensor(loss_B.numel(), device=loss_B.device)
    else:
        loss_B, count = loss_B * mask_B, mask_B.sum()
    return {"summed": loss_B.sum(), "n_valid_examples": count, "per_example": loss_B}


def token_losses(
    label_batch: Tensor,
    logits_batch: Tensor,
    mask_batch: Tensor | None = None,
    label_smoothing: float = 0.0,
) -> dict[str, Tensor]:
    """The `loss_fn` of a model of text: cross-entropy, which counts tokens and not rows."""
    logits, labels = logits_batch.flatten(0, -2), label_batch.flatten().long()
    losses = nn.functional.cross_entropy(
        logits, labels, reduction="none", label_smoothing=label_smoothing
    )
    return masked_losses(losses.view(label_batch.shape), mask_batch)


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
        if self._backend.options.precision == "bfloat16" and not self._backend.is_spmd:
            for layer in model.modules():
                if isinstance(layer, HasFastMode):
                    layer.is_fast = True
        self._param_shapes = param_utils.pytorch_param_shapes(model)
        self._param_types = param_utils.pytorch_param_types(self._param_shapes)
        return self._backend.move(model), None

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        return param_key.startswith(f"{self.output_layer}.")

    def dropout_rates(self, dropout_rate: float | None) -> list[float]:
        """Those that a model which `uses_dropout` is called with, after its inputs."""
        rate = self.task.default_dropout_rate if dropout_rate is None else dropout_rate
        if self.task.default_aux_dropout_rate is None:
            return [rate]
        return [rate, rate if self.aux_dropout_rate is None else self.aux_dropout_rate]

    def model_fn(
        self,
        params: spec.ParameterContainer,
        augmented_and_preprocessed_input_batch: spec.Batch,
        model_state: spec.ModelAuxiliaryState,
        mode: spec.ForwardPassMode,
        rng: spec.RandomState,
        update_batch_norm: bool,
        dropout_rate: float | None = None,
    ) -> tuple[spec.Tensor, None]:
        inputs = self.model_inputs(augmented_and_preprocessed_input_batch)
        device = self._backend.device
        training = mode is spec.ForwardPassMode.TRAIN
        if not _is_in_mode(params, training):
            params.train(training)
        if (
            not training
            and update_batch_norm
            and any(map(_is_torch_batch_norm, _batch_norms(params)))
        ):
            raise ValueError("update_batch_norm must be False in EVAL mode.")

        forward = params.__call__
        if self._backend.options.precision == "bfloat16":
            forward = torch.autocast(device.type, torch.bfloat16)(forward)
        if not training:
            forward = torch.no_grad()(forward)
        elif not update_batch_norm:
            forward = _frozen_running_statistics(params)(forward)
        rates = self.dropout_rates(dropout_rate) if self.uses_dropout else []
        logits = forward(inputs, *self._as_arguments([r if training else 0.0 for r in rates]))
        return _to_float32(logits), None

    def _as_arguments(self, rates: list[float]) -> list[DropoutRate]:
        return [self._as_argument(rate) if rate else 0.0 for rate in rates]

    def _as_argument(self, rate: float) -> DropoutRate:
        """The compiler would take each new value of a number for a new program."""
        if self._backend.compiles:
            return torch.full((), float(rate), device=self._backend.device)
        return rate


def _to_float32(logits: Any) -> Any:
    if isinstance(logits, tuple):
        return tuple(map(_to_float32, logits))
    return logits.float() if logits.dtype == torch.bfloat16 else logits


def _is_in_mode(module: nn.Module | None, training: bool) -> bool:
    """Several times cheaper than `train()`, which shows in the step of a small model."""
    if module is None:
        return True
    children = module._modules.values()
    return module.training == training and all(_is_in_mode(child, training) for child in children)


def _batch_norms(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if vars(layer).get("track_running_stats")]


def _is_torch_batch_norm(batch_norm: nn.Module) -> bool:
    return isinstance(batch_norm, nn.modules.batchnorm._BatchNorm)


@contextlib.contextmanager
def _frozen_running_statistics(model: nn.Module) -> Iterator[None]:
    layers = _batch_norms(model)
    for layer in layers:
        layer.track_running_stats = False
    try:
        yield
    finally:
        for layer in layers:
            layer.track_running_stats = True
