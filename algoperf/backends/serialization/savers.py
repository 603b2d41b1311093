"""Chooses the `ModelSaver` for a back end. It imports only the framework that is in use."""

from algoperf import spec
from algoperf.backends.base import Backend
from algoperf.backends.serialization.model import ModelSaver


def saver_for(backend: Backend, params: spec.ParameterContainer) -> ModelSaver:
    """Returns the saver of a model that `Backend.prepare_model` has just made."""
    if backend.framework == "jax":
        from algoperf.backends.jax import JaxBackend
        from algoperf.backends.serialization.jax import JaxSaver

        assert isinstance(backend, JaxBackend)
        return JaxSaver(backend.layout)

    from algoperf.backends.pytorch import PyTorchBackend
    from algoperf.backends.serialization.pytorch import PyTorchSaver

    assert isinstance(backend, PyTorchBackend)
    if backend.device.type == "xla":
        from algoperf.backends.serialization.xla import XlaSaver

        return XlaSaver(params, backend.device)
    return PyTorchSaver(params, backend.device)
