"""Provides the base class of PyTorch workloads, and the layers and losses that they share.

In the names of tensors, B is the batch, C the channels, H the height and W the width.
"""

import abc
import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeAlias

import torch
from torch import Tensor, nn

from algoperf import param_utils, spec
from algoperf.backends.pytorch import PyTorchBackend
from algoperf.workloads.base import Workload

__all__ = ["PyTorchWorkload", "dropout"]

# The standard deviation of a unit normal that is cut off at ±2.
_TRUNCATED_STDDEV = 0.87962566103423978


DropoutRate: TypeAlias = float | Tensor


def dropout(x: Tensor, rate: DropoutRate) -> Tensor:
    """Zeroes each element with probability `rate`, and scales up the rest to keep the mean.

    Unlike PyTorch's dropout, it accepts a tensor as the rate, so that a compiled model need not be
    compiled again when the rate changes. It has no `training` argument, because a model is given a
    rate of 0 outside training.

    Args:
        x: The activations.
        rate: The rate that the model was called with, a number or a scalar tensor.

    Example:
        >>> dropout(torch.ones(1000), 0.5).unique()
        tensor([0., 2.])
        >>> dropout(torch.ones(3), 0.0)
        tensor([1., 1., 1.])
    """
    if isinstance(rate, Tensor):
        return torch.where(torch.rand(x.shape, device=x.device) < rate, 0, x / (1 - rate))
    return nn.functional.dropout(x, rate) if rate else x


class DropoutModule(nn.Module):
    """Marks a layer whose `forward` takes the dropout rate after its input."""


class Dropout(DropoutModule):
    """Applies dropout at the rate that it is called with, to elements or to whole channels."""

    def __init__(self, whole_channels: bool = False) -> None:
        super().__init__()
        self.whole_channels = whole_channels

    def forward(self, x: Tensor, rate: DropoutRate = 0.0) -> Tensor:
        if self.whole_channels and (isinstance(rate, Tensor) or rate):
            return x * dropout(x.new_ones(*x.shape[:2], 1, 1), rate)
        return dropout(x, rate)


class SequentialWithDropout(nn.Sequential, DropoutModule):
    """Runs layers in order, and passes the dropout rate to each `DropoutModule` among them."""

    def forward(self, x: Tensor, rate: DropoutRate = 0.0) -> Tensor:
        for layer in self:
            x = layer(x, rate) if isinstance(layer, DropoutModule) else layer(x)
        return x


class HasFastMode(nn.Module):
    """Marks a layer that has a faster form for GPUs, which it uses when `is_fast` is set.

    The workload sets it under --precision=bfloat16, except with XLA, which chooses layouts itself.
    """

    is_fast = False

    def for_convolutions(self, x_BCHW: Tensor) -> Tensor:
        """Returns the images, in the fast mode with the channels-last layout of tensor cores.

        Every convolution passes that layout on to its output. The parameters keep their own layout,
        because many optimizers take views of them.
        """
        return x_BCHW.contiguous(memory_format=torch.channels_last) if self.is_fast else x_BCHW


def masked_losses(loss_B: Tensor, mask_B: Tensor | None) -> dict[str, Tensor]:
    """Returns the result of a `loss_fn`, given each example's loss and an optional mask."""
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
    """Returns each token's cross-entropy, as the `loss_fn` of a text model.

    Its `n_valid_examples` counts tokens, not rows.
    """
    logits, labels = logits_batch.flatten(0, -2), label_batch.flatten().long()
    losses = nn.functional.cross_entropy(
        logits, labels, reduction="none", label_smoothing=label_smoothing
    )
    return masked_losses(losses.view(label_batch.shape), mask_batch)


def lecun_normal_(weight: Tensor) -> None:
    """Fills `weight` from a truncated normal of variance 1 / fan_in, which is Flax's default.

    It avoids `nn.init.trunc_normal_`, which gives other values in torch 2.9, the version that
    torch_xla pins, than in 2.13.
    """
    stddev = math.sqrt(1 / weight[0].numel()) / _TRUNCATED_STDDEV
    values = torch.full_like(weight, math.inf)
    while (outside := values.abs() > 2 * stddev).any():
        values = torch.where(outside, torch.empty_like(values).normal_(0, stddev), values)
    weight.data.copy_(values)


class PyTorchWorkload(Workload):
    """Serves as the base class of a workload whose model is a PyTorch module.

    A subclass sets `task` and `output_layer`, and defines `build_model` and `loss_fn`.
    docs/writing-a-workload.md has a complete example.

    Args:
        task: The task to train on. The default is the class's own `task`.
        inputs: How the data is read, such as the number of workers and the size of the caches.

    Example:
        >>> from algoperf.workloads import registry
        >>> class LinearMnist(PyTorchWorkload):
        ...     task = registry.task_for("mnist")
        ...     output_layer = "1"
        ...
        ...     def build_model(self):
        ...         return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 10))
        ...
        ...     def loss_fn(self, label_batch, logits_batch, mask_batch=None, label_smoothing=0.0):
        ...         loss = nn.functional.cross_entropy(
        ...             logits_batch, label_batch, reduction="none", label_smoothing=label_smoothing
        ...         )
        ...         mask = torch.ones_like(loss) if mask_batch is None else mask_batch
        ...         loss, count = loss * mask, mask.sum()
        ...         return {"summed": loss.sum(), "n_valid_examples": count, "per_example": loss}
        >>> workload = LinearMnist()
        >>> model, _ = workload.init_model_fn(rng=[0, 0])
        >>> [name for name, _ in model.named_parameters() if workload.is_output_params(name)]
        ['1.weight', '1.bias']
    """

    framework = "pytorch"
    _backend: PyTorchBackend

    output_layer: ClassVar[str]
    """The name of the model's last submodule, whose parameters `is_output_params` picks out."""

    uses_dropout: ClassVar[bool] = False
    """Whether the model is called with a rate after its inputs, to pass on to `dropout`."""

    @abc.abstractmethod
    def build_model(self) -> nn.Module:
        """Returns a newly initialised model on the CPU.

        PyTorch's global generator has been seeded, so the usual initialisers are reproducible.
        """

    def init_model_fn(self, rng: spec.RandomState) -> spec.ModelInitState:
        torch.manual_seed(int(rng[0]))
        model = self.build_model()
        if self._backend.options.precision == "bfloat16" and not self._backend.is_spmd:
            for layer in model.modules():
                if isinstance(layer, HasFastMode):
                    layer.is_fast = True
        self._param_shapes = param_utils.pytorch_param_shapes(model)
        are_names_known = param_utils.reference_knows_pytorch_names(self._param_shapes)
        if self._prefers_reference_types and are_names_known:
            self._param_types = param_utils.pytorch_param_types(self._param_shapes)
        else:
            self._param_types = _guessed_types(model)
        return self._backend.move(model), None

    def _uncompiled_loss_fn(self, *arguments: Any) -> dict[str, Tensor]:
        """Calls `loss_fn` eagerly, even once the back end has added `CompiledLoss`."""
        return self.loss_fn(*arguments)

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        return param_key.startswith(f"{self.output_layer}.")

    def dropout_rates(self, dropout_rate: float | None) -> list[float]:
        """Returns the rates that follow the inputs in a call of a model that `uses_dropout`.

        The first is `dropout_rate`, or the task's default. A second follows if the model had one
        under rules 0.5. Under later rules it equals the first.
        """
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
        drops = self._enter_mode(params, training, dropout_rate)
        if (
            not training
            and update_batch_norm
            and any(map(_is_torch_batch_norm, _batch_norms(params)))
        ):
            raise ValueError(
                "update_batch_norm must be False in EVAL mode, because PyTorch's batch norm "
                "updates its statistics only in TRAIN mode."
            )

        forward = params.__call__
        if self._backend.options.precision == "bfloat16":
            forward = torch.autocast(device.type, torch.bfloat16)(forward)
        if not training:
            forward = torch.no_grad()(forward)
        elif not update_batch_norm:
            forward = _frozen_running_statistics(params)(forward)
        return self._call_model(forward, inputs, drops, dropout_rate), None

    def _call_model(
        self, forward: Callable[..., Any], inputs: Any, training: bool, dropout_rate: float | None
    ) -> Any:
        """Calls the model with its inputs and any dropout rates, and returns float32 logits."""
        rates = self.dropout_rates(dropout_rate) if self.uses_dropout else []
        logits = forward(inputs, *self._as_arguments([r if training else 0.0 for r in rates]))
        return _to_float32(logits)

    def _enter_mode(self, model: nn.Module, training: bool, dropout_rate: float | None) -> bool:
        """Puts the model in train or eval mode, and returns whether the pass applies dropout."""
        if not _is_in_mode(model, training):
            model.train(training)
        return training

    def _as_arguments(self, rates: list[float]) -> list[DropoutRate]:
        """Returns the rates in the form in which the model takes them. A 0 stays a number."""
        return [self._as_argument(rate) if rate else 0.0 for rate in rates]

    def _as_argument(self, rate: float) -> DropoutRate:
        """Returns the rate as a tensor if the model is compiled, and otherwise unchanged.

        A compiler would build a new program for each new value of a Python number.
        """
        if self._backend.compiles:
            return torch.full((), float(rate), device=self._backend.device)
        return rate


def _guessed_types(model: nn.Module) -> spec.ParameterTypeTree:
    """Returns each parameter's type, as its layer's class and its name suggest."""
    classes = {tuple(name.split(".")) if name else (): type(m) for name, m in model.named_modules()}
    # A parametrization, such as weight norm, moves `a.weight` to `a.parametrizations.weight.b`.
    return {
        name: param_utils.guess_type(
            re.sub(r"parametrizations\.(\w+)\..*", r"\1", name).split("."), classes, p.ndim
        )
        for name, p in model.named_parameters()
    }


def _to_float32(logits: Any) -> Any:
    """Converts bfloat16 outputs to float32, also inside a tuple."""
    if isinstance(logits, tuple):
        return tuple(map(_to_float32, logits))
    return logits.float() if logits.dtype == torch.bfloat16 else logits


def _is_in_mode(module: nn.Module | None, training: bool) -> bool:
    """Returns whether the module and all of its submodules have this value of `training`.

    Checking is several times cheaper than calling `train()`, which shows in a small model's step.
    """
    if module is None:
        return True
    children = module._modules.values()
    return module.training == training and all(_is_in_mode(child, training) for child in children)


def _batch_norms(model: nn.Module) -> list[Any]:
    """Returns the layers that keep running statistics, including our own batch norms."""
    # With getattr, a compiled wrapper would also answer for the module inside it.
    return [layer for layer in model.modules() if vars(layer).get("track_running_stats")]


def _is_torch_batch_norm(batch_norm: nn.Module) -> bool:
    return isinstance(batch_norm, nn.modules.batchnorm._BatchNorm)


@contextlib.contextmanager
def _frozen_running_statistics(model: nn.Module) -> Iterator[None]:
    """Keeps the model's batch norms from updating their running statistics inside the block."""
    layers = _batch_norms(model)
    for layer in layers:
        layer.track_running_stats = False
    try:
        yield
    finally:
        for layer in layers:
            layer.track_running_stats = True
