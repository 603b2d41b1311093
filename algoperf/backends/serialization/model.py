"""What saving a state needs from a framework."""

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
    """For one trial's model. Its arrays are kept apart, by name, so that anyone can load them."""

    handlers: Sequence[TypeHandler]
    packages: tuple[str, ...]  # Its own.
    stateless_packages: tuple[
        str, ...
    ]  # Whose objects, such as a device mesh, hold no training state.
    trusted_classes: tuple[type, ...] = ()  # A checkpoint may ask for blank instances of these.
    takes_new_names = False  # Whether a model can have arrays that a fresh one has not.

    @abc.abstractmethod
    def tensors(
        self, params: spec.ParameterContainer, model_state: spec.ModelAuxiliaryState
    ) -> dict[str, spec.Tensor]:
        """The model's arrays by name. Other methods refer to those of the latest call."""

    @abc.abstractmethod
    def load(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Takes the saved values of `tensors`."""

    def warm_up_ddp_buckets(self, compute_loss: Callable[[], spec.Tensor]) -> None:
        """Before a restore, brings the framework to where a first step would have left it."""
        return

    def checksum(self, tensor: spec.Tensor) -> int:
        """Returns a number that differs between replicas whose tensors differ."""
        return checksum_on_host(np.asarray(tensor))

    def externals(self) -> dict[str, Any]:
        """Objects of the model that a state may refer to."""
        return {}

    def surroundings(self) -> Parts:
        """What else a submission can leave on the model from step to step."""
        return {}

    def set_surroundings(self, parts: Parts) -> None:
        assert not parts

    def generators(self) -> Parts:
        return {}

    def set_generators(self, parts: Parts) -> None:
        assert not parts

    def attributes(self, value: Any) -> Parts:
        """Those of an object that hold its state."""
        return attributes(value)
