"""Holds everything that differs by framework or by kind of device, behind the class `Backend`.

A framework is imported only when its back end is first asked for.
"""

import importlib.util
import os

from algoperf.backends import active
from algoperf.backends.base import Backend, BackendOptions
from algoperf.distributed.group import ControlGroup
from algoperf.errors import UsageError, require_packages

FRAMEWORKS = {"pytorch": ("torch",), "jax": ("jax", "flax", "optax")}


def missing_packages(framework: str) -> list[str]:
    """Returns the packages that the framework needs and that are not installed."""
    return [name for name in FRAMEWORKS[framework] if importlib.util.find_spec(name) is None]


def start(framework: str, options: BackendOptions, group: ControlGroup) -> Backend:
    """Applies a run's process-wide settings, and makes its back end the current one."""
    require_packages(f"--framework={framework}", *FRAMEWORKS[framework])
    if options.device == "xla" and importlib.util.find_spec("torch_xla") is None:
        raise UsageError(
            "--device=xla needs torch_xla. It pins its own torch, so give it an environment of its "
            "own, and install algoperf there with the extra [xla]."
        )
    if options.device == "xla":  # torch_xla would warn of its own deprecations at each compile.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    cls = backend_class("xla" if options.device == "xla" else framework)
    cls.configure_process(options, group)
    active.set_backend(backend := cls(options, group))
    return backend


def stop(*, is_orderly: bool = True) -> None:
    """Closes the run's back end. After an error it does not wait for the other processes."""
    backend = active.get_backend()
    if backend is not None and (is_orderly or backend.group.size == 1):
        backend.close()
    active.set_backend(None)


def current(framework: str) -> Backend:
    """Returns the run's back end, or outside a run one that changes no process-wide setting."""
    backend = active.get_backend()
    if backend is not None and backend.framework == framework:
        return backend
    return backend_class(framework)(BackendOptions(), ControlGroup())


def backend_class(name: str) -> type[Backend]:
    """Imports and returns the class of the back end pytorch, jax or xla."""
    if name == "jax":
        from algoperf.backends.jax import JaxBackend

        return JaxBackend
    if name == "xla":
        from algoperf.backends.xla import XlaBackend

        return XlaBackend
    from algoperf.backends.pytorch import PyTorchBackend

    return PyTorchBackend
