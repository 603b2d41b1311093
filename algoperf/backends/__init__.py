"""All that differs by framework or device. A framework is imported when it is first asked for."""

import importlib
import importlib.util
import os

from algoperf.backends.base import Backend, BackendOptions
from algoperf.distributed.group import ControlGroup
from algoperf.errors import UsageError, require_packages

FRAMEWORKS = {"pytorch": ("torch",), "jax": ("jax", "flax", "optax")}

# Submissions call helpers such as `pytorch_setup()` with no arguments, so the process has to
# remember its back end.
_running: Backend | None = None


def missing_packages(framework: str) -> list[str]:
    return [name for name in FRAMEWORKS[framework] if importlib.util.find_spec(name) is None]


def start(framework: str, options: BackendOptions, group: ControlGroup) -> Backend:
    """Applies a run's process-wide settings, and makes its back end the current one."""
    require_packages(f"--framework={framework}", *FRAMEWORKS[framework])
    if options.device == "xla" and importlib.util.find_spec("torch_xla") is None:
        raise UsageError(
            "--device=xla needs torch_xla. It pins its own torch, so give it an environment of its "
            "own, and install algoperf there with the extra [xla]."
        )
    if options.device == "xla":  # Or it warns of its own deprecations at each compile.
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    chosen = backend_class("xla" if options.device == "xla" else framework)
    chosen.configure_process(options, group)
    return make_current(chosen(options, group))


def make_current(backend: Backend) -> Backend:
    """Makes this the back end that workloads and the submissions' helpers use, and returns it."""
    global _running
    _running = backend
    return backend


def stop(*, is_orderly: bool = True) -> None:
    """After an error the other processes may never come, so they are not waited for."""
    global _running
    if _running is not None and (is_orderly or _running.group.size == 1):
        _running.close()
    _running = None


def running() -> Backend | None:
    return _running


def current(framework: str) -> Backend:
    """The run's back end. Outside a run, one with default options that changes no setting."""
    if _running is not None and _running.framework == framework:
        return _running
    return backend_class(framework)(BackendOptions(), ControlGroup())


def backend_class(name: str) -> type[Backend]:
    """Imports and returns the class of the back end pytorch, jax or xla."""
    chosen: type[Backend] = importlib.import_module(f"{__name__}.{name}").BACKEND
    return chosen
