"""Saves the attributes of a model's layers that hold data, such as a batch norm's momentum.

Attributes that hold code, and hooks, come from the fresh model. A change to them is only noticed.
"""

from typing import Any

from torch import Tensor, nn, optim

from algoperf.backends.serialization.handlers import Parts, is_constant, is_data

_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


class LayerAttributes:
    """Saves and restores the attributes of a model's layers. It is made while they are fresh."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._constants = {
            name: {key: value for key, value in _attributes(layer).items() if is_constant(value)}
            for name, layer in model.named_modules()
        }

    def state(self) -> Parts:
        """Returns each attribute with data that may have changed, by its dotted name."""
        return {
            f"{name}.{key}": value
            for name, layer in self._model.named_modules()
            for key, value in _attributes(layer).items()
            if is_data(value) and self._constants.get(name, {}).get(key, ...) is not value
        }

    def fill(self, state: Parts) -> None:
        """Sets the attributes that `state` returned, on the layers that a fresh model has."""
        layers = dict(self._model.named_modules())
        for dotted_name, value in state.items():
            name, _, key = dotted_name.rpartition(".")
            if name in layers:
                vars(layers[name])[key] = value

    def unsaved_versions(self) -> dict[str, Any]:
        """Returns for each layer a token that changes with its hooks and its other attributes."""
        return {
            f"the code or the hooks of the layer {name!r}": (
                [type(child) for child in layer.children()],
                [len(hooks_of(owner)) for owner in (layer, *layer.parameters(recurse=False))],
                {k: id(v) for k, v in vars(layer).items() if k[0] != "_" and not is_data(v)},
                [key for key in self._constants.get(name, ()) if key not in vars(layer)],
            )
            for name, layer in self._model.named_modules()
        }


def hooks_of(owner: object) -> list[Any]:
    """Returns the hooks of a module, an optimizer or a tensor. Other objects have none."""
    tables = []
    if isinstance(owner, Tensor):
        tables = [getattr(owner, name) for name in _TENSOR_HOOKS]
    elif isinstance(owner, nn.Module | optim.Optimizer):
        tables = [table for name, table in vars(owner).items() if name.endswith("_hooks")]
    return [hook for table in tables if isinstance(table, dict) for hook in table.values()]


def _attributes(layer: nn.Module) -> Parts:
    return {key: value for key, value in vars(layer).items() if key not in _MODULE_INTERNALS}
