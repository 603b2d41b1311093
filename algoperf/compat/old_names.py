"""Makes `algorithmic_efficiency`, and the reference's paths of the workload classes, importable.

An import of one of the reference's modules that algoperf lacks says what to use in its place.
"""

import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

OLD_PACKAGE = "algorithmic_efficiency"

_FOLDERS = {
    **{name: name for name in ("mnist", "cifar", "criteo1tb", "fastmri", "ogbg", "wmt")},
    **{name: name for name in ("digits", "fashion_mnist", "finewebedu_lm")},
    **dict.fromkeys(("imagenet_resnet", "imagenet_vit"), "imagenet"),
    **dict.fromkeys(("librispeech_conformer", "librispeech_deepspeech"), "librispeech"),
}
_WORKLOAD_PATH = re.compile(r"algoperf\.workloads\.(\w+)(?:\.(\w+)_(jax|pytorch))?(\.workload)?")
# What to use in place of each of the reference's modules that algoperf lacks.
_UNSUPPORTED = {
    "logger_utils": "Log with workload.metrics_logger.append_scalar_metrics",
    "checkpoint_utils": "A run saves the optimizer state itself, and --resume_last_run restores it",
    "data_utils": "Batches arrive padded and on the device. For your own data, subclass Task",
    "init_utils": "Initialise layers with torch.nn.init",
    "interop_utils": "Convert arrays with torch.from_dlpack and jax.numpy.from_dlpack",
    "profiler": "Pass --profile or --trace_steps to the run",
    "jax_utils": "For dropout at a traced rate, pass dropout_rate= to workload.model_fn",
}


def install() -> None:
    """Adds the finder of the old names to Python's import system, unless it is there already."""
    if not any(isinstance(finder, _OldNameFinder) for finder in sys.meta_path):
        # It must come first. Otherwise an old name would be found in the new package's folder, and
        # the module would be loaded a second time.
        sys.meta_path.insert(0, _OldNameFinder())


class _OldNameFinder:
    """Finds and loads modules under their old names.

    `algorithmic_efficiency.x` becomes the same module as `algoperf.x`. The reference's path of a
    workload becomes an empty module that looks up the workload classes on demand.
    """

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, submodule = name.partition(".")
        if package in ("algoperf", OLD_PACKAGE) and submodule in _UNSUPPORTED:
            # If the error had a `name`, `from algoperf import x` would replace its message.
            raise ModuleNotFoundError(
                f"The reference's module {name} is not supported. {_UNSUPPORTED[submodule]}."
            )
        if package == OLD_PACKAGE:
            new_name = name.replace(OLD_PACKAGE, "algoperf", 1)
            exists = new_name in sys.modules or importlib.util.find_spec(new_name)
            return ModuleSpec(name, self, loader_state=new_name) if exists else None  # type: ignore[arg-type]
        if (match := _WORKLOAD_PATH.fullmatch(name)) and match[1] in _FOLDERS:
            is_real = not (match[2] or match[4]) and PathFinder.find_spec(name, path)
            if not is_real and match[2] in (None, _FOLDERS[match[1]]):
                return ModuleSpec(name, self, loader_state=match, is_package=not match[4])  # type: ignore[arg-type]
        return None

    def create_module(self, module_spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        state = module.__spec__ and module.__spec__.loader_state
        if isinstance(state, str):
            sys.modules[module.__name__] = importlib.import_module(state)
        elif isinstance(state, re.Match) and state[4]:
            vars(module)["__getattr__"] = _class_getter(state[1], state[3])


def _class_getter(base: str, framework: str | None) -> Callable[[str], Any]:
    """Returns a module's `__getattr__`, which finds the reference's workload classes by name."""

    def find(class_name: str) -> Any:
        from algoperf.workloads import workloads

        if "Workload" not in class_name:
            raise AttributeError(class_name)
        return workloads.reference_class(base, class_name, framework)

    return find
