"""Detects, on a CPU, the recompilations and host syncs that would slow a PyTorch step on a GPU."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from algoperf import spec
from algoperf.diagnose.check.observations import StepObservations
from algoperf.runner.state import TrialState

# These methods of a tensor make the host wait until the device has computed its value.
_HOST_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__array__", "__format__"}
_HOST_READS |= {"__bool__", "__float__", "__int__", "__index__"}
# torch_xla compiles the Python numbers that these operations receive into the program.
_OPS_WITH_STATIC_SCALARS = (
    "aten.pow.Tensor_Scalar",
    "aten.pow_.Scalar",
    "aten.select",
    "aten.slice",
)


def prepare_process() -> None:
    """Makes `torch.compile` trace and count graphs without building kernels, which is slow."""
    compile = torch.compile

    def compile_eagerly(*arguments: Any, **keywords: Any) -> Any:
        options = {name: keywords[name] for name in ("dynamic", "fullgraph") if name in keywords}
        return compile(*arguments, backend="eager", **options)

    torch.compile = compile_eagerly


def compile_count() -> int:
    """Returns how many graphs `torch.compile` has traced in this process."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters["stats"]["unique_graphs"] if utils else 0


class Watcher(TorchDispatchMode):
    """Records a step's host syncs, and whether torch_xla would compile the step again.

    On a CPU every tensor is on the host. So a tensor counts as being on the device if it was
    computed from the parameters or the batch. A step counts as a new XLA program if its sequence of
    operations and shapes has not been seen before.
    """

    def __init__(self, readings: StepObservations) -> None:
        super().__init__()
        self._readings = readings
        self._on_device = WeakIdKeyDictionary()
        self._program: list[str] = []
        self._seen_programs: set[int] = set()

    @contextlib.contextmanager
    def watching(self, params: spec.ParameterContainer, batch: spec.Batch) -> Iterator[None]:
        """Watches the operations of one step."""
        self._on_device.update(dict.fromkeys(_storages([*params.parameters(), batch])))
        self._program.clear()
        with torch.compiler.set_stance("force_eager"), self, _HostReadMode(self):
            yield
        if (program := hash(tuple(self._program))) not in self._seen_programs:
            self._seen_programs.add(program)
            self._readings.compiling_steps.add(self._readings.step)

    def record_read(self, tensor: Any, operation: str) -> None:
        """Records a host sync if the tensor would be on the device."""
        if any(storage in self._on_device for storage in _storages(tensor)):
            self._readings.record_sync(operation)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(storage in self._on_device for storage in _storages([args, kwargs])):
            pairs = zip(func._schema.arguments, args, strict=False)
            written = [
                arg for schema, arg in pairs if schema.alias_info and schema.alias_info.is_write
            ]
            self._on_device.update(dict.fromkeys(_storages([result, written])))
            has_static_scalars = str(func).startswith(_OPS_WITH_STATIC_SCALARS)
            signature = (
                leaf.shape if isinstance(leaf, Tensor) else has_static_scalars and leaf
                for leaf in tree_leaves(args)
            )
            self._program.append(f"{func}{list(signature)}")
        return result


class _HostReadMode(TorchFunctionMode):
    """Tells the watcher of calls such as `tolist`, which a dispatch mode does not see."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _HOST_READS:
            self._watcher.record_read(args[0], name.strip("_"))
        return func(*args, **kwargs or {})


def _storages(tree: Any) -> Iterator[torch.UntypedStorage]:
    """Yields the storage of each plain, dense tensor in the tree."""
    for leaf in tree_leaves(tree):
        if type(leaf) in (Tensor, torch.nn.Parameter) and leaf.layout is torch.strided:
            yield leaf.untyped_storage()


def replicas_differ(state: TrialState) -> bool:
    """Returns False, since a process has only one replica. The run itself compares the ranks."""
    return False
