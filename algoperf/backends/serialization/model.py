"""Defines `ModelSaver`: what saving a state needs from a framework."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from algoperf import spec
from algoperf.backends.serialization.handlers import (
    Parts,
    TypeHandler,
    attributes,
    checksum_on_host,
)


class ModelSaver(abc.ABC):
    """Saves and restores one trial's model.

    The model's arrays go into a file of their own, by name, so that any program can load them.

    Attributes:
        handlers: The handlers for the framework's types.
        packages: The framework's packages.
        stateless_packages: Packages whose objects, such as a device mesh, hold no training state.
        trusted_classes: Classes of which a checkpoint may ask for blank instances.
        allows_new_arrays: Whether a saved model may have arrays that a fresh model does not.
    """

    handlers: Sequence[TypeHandler]
    packages: tuple[str, ...]
    stateless_packages: tuple[str, ...]
    trusted_classes: tuple[type, ...] = ()
    allows_new_arrays = False

    @abc.abstractmethod
    def tensors(
        self, params: spec.ParameterContainer, model_state: spec.ModelAuxiliaryState
    ) -> dict[str, spec.Tensor]:
        """Returns the model's arrays by name. Other methods refer to those of the latest call."""

    @abc.abstractmethod
    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Restores the model from the saved values of `tensors`."""

    def warm_up_ddp_buckets(self, compute_loss: Callable[[], spec.Tensor]) -> None:
        """Runs a backward pass before a restore, if DDP needs one to sum as it did before."""
        return

    def checksum(self, tensor: spec.Tensor) -> int:
        """Returns a number that differs between replicas whose tensors differ."""
        return checksum_on_host(np.asarray(tensor))

    def externals(self) -> dict[str, Any]:
        """Returns the model's objects by name, so that a state can refer to them without a copy."""
        return {}

    def extra_state(self) -> Parts:
        """Returns what else a submission can leave on the model, such as gradients."""
        return {}

    def set_extra_state(self, parts: Parts) -> None:
        """Puts that extra state back on the model."""
        assert not parts

    def generators(self) -> Parts:
        """Returns the states of the framework's global random generators."""
        return {}

    def set_generators(self, parts: Parts) -> None:
        """Restores the framework's global random generators."""
        assert not parts

    def attributes(self, value: Any) -> Parts:
        """Returns those attributes of an object that have to be saved."""
        return attributes(value)
