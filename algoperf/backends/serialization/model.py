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
        stateful_packages: The parts of those packages whose objects do hold such state.
        trusted_classes: Classes of which a checkpoint may ask for blank instances.
        allows_new_arrays: Whether a saved model may have arrays that a fresh model does not.
        note_inexact: Is called with a reason if a restored state proves to lack something.
    """

    handlers: Sequence[TypeHandler]
    packages: tuple[str, ...]
    stateless_packages: tuple[str, ...]
    stateful_packages: tuple[str, ...] = ()
    trusted_classes: tuple[type, ...] = ()
    allows_new_arrays = False
    note_inexact: Callable[[str], None]

    @abc.abstractmethod
    def tensors(
        self, params: spec.ParameterContainer, model_state: spec.ModelAuxiliaryState
    ) -> dict[str, spec.Tensor]:
        """Returns the model's arrays by name. Other methods refer to those of the latest call."""

    @abc.abstractmethod
    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Restores the model from the saved values of `tensors`."""

    def bucket_order(self) -> tuple[int, ...]:
        """Returns the order of the gradients in DDP's buckets, if that can change a result."""
        return ()

    def arrange_buckets(
        self, order: Sequence[int] | None, compute_loss: Callable[[], spec.Tensor]
    ) -> None:
        """Gives DDP's buckets a saved order. It must come before the rest of a restore.

        A checkpoint of an earlier release has None. The order then comes from `compute_loss`.
        """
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

    def layer_state(self) -> Parts:
        """Returns what a submission can leave on the model's layers and on its wrapper."""
        return {}

    def set_layer_state(self, parts: Parts) -> None:
        """Puts that state back on the layers and the wrapper."""
        assert not parts

    def hooks(self, owner: Any) -> list[Any]:
        """Returns the hooks that the framework keeps for an object."""
        return []

    def unsaved_versions(self) -> dict[str, Any]:
        """Describes each part of the model that is not saved, with a token that changes with it."""
        return {}

    def generators(self) -> Parts:
        """Returns the states of the framework's global random generators."""
        return {}

    def set_generators(self, parts: Parts) -> None:
        """Restores the framework's global random generators."""
        assert not parts

    def attributes(self, value: Any) -> Parts:
        """Returns those attributes of an object that have to be saved."""
        return attributes(value)
