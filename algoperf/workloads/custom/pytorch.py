"""Builds and calls the PyTorch model of a workload from `make_workload`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from algoperf import param_utils, spec
from algoperf.data.indexed.data_sets import as_numpy
from algoperf.data.pipeline.batches import nested
from algoperf.data.source import Arrays
from algoperf.errors import UsageError
from algoperf.workloads.custom.arguments import ModelArguments, parameters_of
from algoperf.workloads.custom.base import CustomWorkload, model_error
from algoperf.workloads.custom.definition import require_module
from algoperf.workloads.custom.losses import Operations
from algoperf.workloads.custom.outputs import as_tree
from algoperf.workloads.pytorch import PyTorchWorkload, masked_losses, token_losses


class Workload(CustomWorkload, PyTorchWorkload):
    """Trains any `nn.Module` that a user's factory returns."""

    _ops = Operations(
        arrays=torch,
        as_float=Tensor.float,
        log_softmax=torch.log_softmax,
        token_losses=token_losses,
        masked_losses=masked_losses,
        tree_map=lambda function, tree: tree_map_only(Tensor, function, tree),
        vmap=torch.vmap,
        to_numpy=as_numpy,
    )
    _arguments: ModelArguments
    _decoder_inputs: Callable[[Tensor], Tensor] | None

    def build_model(self) -> nn.Module:
        model = self._from_factory()
        if any(map(nn.parameter.is_lazy, model.parameters())):  # A first pass gives them shapes.
            self._predict(model, self._sample)
        if self._backend.uses_ddp and not isinstance(model, torch.jit.ScriptModule):
            # DDP tells which parameters were used from the tensors that it finds in the output.
            model.register_forward_hook(_output_as_tree)
        return model.train()

    def _from_factory(self) -> nn.Module:
        model: nn.Module = self.definition.model()
        require_module(model, self.framework)
        self._arguments = ModelArguments(parameters_of(getattr(model, "_orig_mod", model).forward))
        self._decoder_inputs = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        return model

    def model_inputs(self, batch: spec.Batch) -> Any:
        """Returns the inputs, with those that a Hugging Face decoder makes from its labels."""
        inputs = super().model_inputs(batch)
        if self._decoder_inputs is None or isinstance(inputs, tuple):
            return inputs
        inputs = inputs if isinstance(inputs, Mapping) else {self._arguments.names[0]: inputs}
        return {"decoder_input_ids": self._decoder_inputs(batch["targets"]), **inputs}

    def _call_model(
        self, forward: Callable[..., Any], inputs: Any, training: bool, dropout_rate: float | None
    ) -> Any:
        # Without `use_cache`, a Hugging Face model would keep its keys and values for decoding.
        options: dict[str, Any] = {"use_cache": False}
        if dropout_rate is not None or not training:
            options["dropout_rate"] = dropout_rate if training else 0.0
        arguments, keywords = self._arguments.for_inputs(inputs, **options)
        outputs = self._kept_outputs(forward(*arguments, **keywords))
        return _widened(outputs) if isinstance(outputs, Tensor) else tree_map(_widened, outputs)

    def _untrained_model(self) -> Callable[[Arrays], tuple[Any, Any]]:
        self._backend.may_have_unused_parameters = True
        torch.manual_seed(0)
        model = self.build_model()
        trained = {p for p in model.parameters() if p.requires_grad}
        if not trained:
            raise UsageError("The model has no parameters to train.")
        if not trained.isdisjoint(self._from_factory().parameters()):
            raise UsageError(
                "model() returns the same layers each time, so a trial would begin where the last "
                "one ended. Build the layers inside the function."
            )
        # Some models run only on a GPU. Under XLA, this pass would compile programs of its own.
        model.to(self._backend.device if torch.cuda.is_available() else "cpu")
        with _recording_calls(model) as called_layers:
            self._predict(model, self._sample)
        last_parameters = set(called_layers[-1].parameters(recurse=False) if called_layers else ())
        self._output_names = frozenset(
            name
            for name, p in model.named_parameters(remove_duplicate=False)
            if p in last_parameters
        )
        self._param_shapes = param_utils.pytorch_param_shapes(model)
        return lambda arrays: self._predict(model, arrays)

    def _predict(self, model: nn.Module, arrays: Arrays) -> tuple[Any, Any]:
        """Returns the outputs and targets of a host batch, and leaves the generator as it was."""
        device = next(model.parameters()).device
        batch = nested({name: torch.tensor(array, device=device) for name, array in arrays.items()})
        # A lazy layer draws its initial values in this pass, so only later passes are isolated.
        is_lazy = any(map(nn.parameter.is_lazy, model.parameters()))
        devices = [device] if device.type == "cuda" else []
        try:
            with torch.random.fork_rng(devices, enabled=not is_lazy):
                outputs, _ = self.model_fn(
                    model, batch, None, spec.ForwardPassMode.EVAL, None, False
                )
        except Exception as error:
            raise model_error(error, arrays) from error
        return outputs, batch["targets"]


def _output_as_tree(model: nn.Module, inputs: Any, outputs: Any) -> Any:
    return as_tree(outputs)


def _widened(value: Any) -> Any:
    is_narrow = isinstance(value, Tensor) and value.dtype in (torch.bfloat16, torch.float16)
    return value.float() if is_narrow else value


@contextlib.contextmanager
def _recording_calls(model: nn.Module) -> Iterator[list[nn.Module]]:
    """Yields a list, to which each layer that has parameters of its own is added when it starts."""
    layers: list[nn.Module] = []
    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            has_parameters = next(layer.parameters(recurse=False), None) is not None
            if has_parameters and not isinstance(layer, torch.jit.ScriptModule):
                hook = layer.register_forward_pre_hook(lambda layer, _: layers.append(layer))
                hooks.enter_context(hook)
        yield layers
