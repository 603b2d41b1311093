"""Sees on a CPU what a PyTorch step would do to an accelerator."""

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
from algoperf.diagnose.check.instruments import Readings
from algoperf.runner.state import TrialState

_HOST_READS = {"item", "tolist", "numpy", "cpu", "nonzero", "__array__", "__format__"}
_HOST_READS |= {"__bool__", "__float__", "__int__", "__index__"}
_OPS_WITH_STATIC_SCALARS = (
    "aten.pow.Tensor_Scalar",
    "aten.pow_.Scalar",
    "aten.select",
    "aten.slice",
)


def prepare_process() -> None:
    """A submission's own `torch.compile` is traced and counted, but no kernels are built."""
    compile = torch.compile

    def cheaply(*arguments: Any, **keywords: Any) -> Any:
        kept = {name: keywords[name] for name in ("dynamic", "fullgraph") if name in keywords}
        return compile(*arguments, backend="eager", **kept)

    torch.compile = cheaply


def compiles() -> int:
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters["stats"]["unique_graphs"] if utils else 0


class Watcher(TorchDispatchMode):
    """Follows which tensors would be on the device, and which program XLA would make of a step."""

    def __init__(self, readings: Readings) -> None:
        super().__init__()
        self._readings = readings
        self._on_device = WeakIdKeyDictionary()
        self._program: list[str] = []
        self._seen_programs: set[int] = set()

    @contextlib.contextmanager
    def watching(self, params: spec.ParameterContainer, batch: spec.Batch) -> Iterator[None]:
        self._on_device.update(dict.fromkeys(_storages([*params.parameters(), batch])))
        self._program.clear()
        with torch.compiler.set_stance("force_eager"), self, _HostReadMode(self):
            yield
        if (program := hash(tuple(self._program))) not in self._seen_programs:
            self._seen_programs.add(program)
            self._readings.compiling_steps.add(self._readings.step)

    def record_read(self, tensor: Any, how: str) -> None:
        if any(storage in self._on_device for storage in _storages(tensor)):
            self._readings.record_sync(how)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(storage in self._on_device for storage in _storages([args, kwargs])):
            pairs = zip(func._schema.arguments, args, strict=False)
            written = [arg for its, arg in pairs if its.alias_info and its.alias_info.is_write]
            self._on_device.update(dict.fromkeys(_storages([result, written])))
            keeps = str(func).startswith(_OPS_WITH_STATIC_SCALARS)
            shown = (a.shape if isinstance(a, Tensor) else keeps and a for a in tree_leaves(args))
            self._program.append(f"{func}{list(shown)}")
        return result


class _HostReadMode(TorchFunctionMode):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _HOST_READS:
            self._watcher.record_read(args[0], name.strip("_"))
        return func(*args, **kwargs or {})


def _storages(tree: Any) -> Iterator[torch.UntypedStorage]:
    for leaf in tree_leaves(tree):
        if type(leaf) in (Tensor, torch.nn.Parameter) and leaf.layout is torch.strided:
            yield leaf.untyped_storage()


def replicas_differ(state: TrialState) -> bool:
    """One process has one replica. Ranks are compared by the run itself."""
    return False
