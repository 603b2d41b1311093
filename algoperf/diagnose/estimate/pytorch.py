"""Runs a PyTorch job on fake tensors, and counts the memory that they would take."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry
from torch.utils.weak import WeakIdKeyDictionary

from algoperf.backends.base import Backend, BackendOptions
from algoperf.backends.pytorch import PyTorchBackend, bare_module
from algoperf.backends.saving import encode
from algoperf.backends.saving.inventory import Inventory
from algoperf.compat import removed
from algoperf.diagnose.estimate.stand_ins import pytorch as stand_ins
from algoperf.diagnose.estimate.stand_ins.pytorch import LIKELY_VALUES
from algoperf.diagnose.estimate.tracing import Tracer, Usage
from algoperf.rules.hardware import Devices
from algoperf.runner import modules

aten = torch.ops.aten

_BLOCK_BYTES = 512  # CUDA's allocator rounds each tensor up to a multiple of this.
_PATIENCE = 1000  # After so many guesses of False in a row, a loop may be waiting for True.
_FACTORIES = (aten.zeros, aten.ones, aten.full, aten.scalar_tensor)
_LIKELY_ANSWERS = {aten.isnan: False, aten.isinf: False, aten.isfinite: True}
_KEEP_THE_ANSWER = (aten.all, aten.any, aten.stack, aten._to_copy)
_NEGATE_THE_ANSWER = (aten.logical_not, aten.bitwise_not)


class _Backend(PyTorchBackend):
    def move(self, module: nn.Module) -> nn.Module:
        return self.replicated(module)

    def replicated(self, module: nn.Module) -> nn.Module:
        is_wanted = self.uses_ddp and module is bare_module(module)
        return stand_ins.Replica(module) if is_wanted else module

    def setup(self) -> tuple[bool, int, torch.device, int]:
        return self.uses_ddp, 0, self.device, self.device_count


class Meter(TorchDispatchMode):
    """Follows each tensor from its birth to its death, and answers reads with a likely value."""

    def __init__(self, device: torch.device, on_guess: Callable[..., None]) -> None:
        super().__init__()
        self.live = self.peak = self.flops = 0
        self._device, self._on_guess, self._denials = device, on_guess, 0
        self._counted = WeakIdKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operation = kwargs or {}, func.overloadpacket
        if operation in (aten._local_scalar_dense, aten.equal, aten.allclose):
            if isinstance(args[0], FakeTensor) and args[0].constant is None:
                return self.guess(args[0]) if len(args) == 1 else self._deny()
        elif operation in _FACTORIES and (operation is aten.scalar_tensor or args[0] in ([], [1])):
            # A step counter keeps its true value, as long as only constants go into it.
            with unset_fake_temporarily():
                real = func(*args, **kwargs | {"device": "cpu"})
            return aten.lift_fresh(real).to(kwargs.get("device") or "cpu")
        result = self._with_largest_shape(operation, *args) or [func(*args, **kwargs)]
        self._note_answer(operation, args, result[0])
        if operation in flop_registry:
            self.flops += flop_registry[operation](*args, **kwargs, out_val=result[0])
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.device.type == self._device.type:
                self._count(tensor.untyped_storage())
        return result[0]

    def guess(self, tensor: Tensor) -> float:
        """Returns what a healthy run might find in the tensor."""
        self._on_guess()
        if (likely := LIKELY_VALUES.get(tensor.untyped_storage())) is not None:
            return likely
        if tensor.dtype is torch.bool:
            return self._deny()
        return 1.0 if tensor.is_floating_point() else 1

    def _deny(self) -> bool:
        self._on_guess()
        self._denials += 1
        return self._denials % _PATIENCE == 0

    def _with_largest_shape(self, operation: Any, *args: Any) -> list[Tensor] | None:
        """Returns the result of an operation whose shape depends on a mask, as if all were set."""
        if operation is aten.nonzero:
            result = args[0].new_empty(args[0].numel(), args[0].ndim, dtype=torch.int64)
        elif operation is aten.masked_select:
            result = args[0].new_empty(args[0].numel())
        elif operation is aten.index and len(args[1]) == 1 and args[1][0].dtype is torch.bool:
            result = args[0].new_empty(args[1][0].numel(), *args[0].shape[args[1][0].ndim :])
        else:
            return None
        self._on_guess("selects by a mask")
        return [result]

    def _note_answer(self, operation: Any, args: Any, result: Any) -> None:
        """Has a test for NaN or infinity find none, however its result is then reduced."""
        if not (isinstance(result, FakeTensor) and result.dtype is torch.bool):
            return
        tensors = [arg for arg in tree_leaves(args) if isinstance(arg, Tensor)]
        given = [LIKELY_VALUES.get(tensor.untyped_storage()) for tensor in tensors]
        answer = _LIKELY_ANSWERS.get(operation)
        if operation is aten.eq and args[0] is args[1]:  # `isfinite` begins with x == x.
            answer = True
        elif operation in (*_KEEP_THE_ANSWER, aten.mul, aten.bitwise_and) and given:
            answer = given[0]
        elif operation in _NEGATE_THE_ANSWER and given[0] is not None:
            answer = not given[0]
        if answer is not None:
            LIKELY_VALUES[result.untyped_storage()] = answer

    def _count(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._counted:
            self._counted[storage] = size = -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES
            self.live += size
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._release, size)

    def _release(self, size: int) -> None:
        self.live -= size


class PyTorchTracer(Tracer):
    @classmethod
    def start_backend(cls, options: BackendOptions, devices: Devices) -> Backend:
        stand_ins.install()
        return _Backend(options, stand_ins.FirstRank(devices.count))

    def measure(self) -> Usage:
        usage, state = self.usage, self.state
        with self.on_fake_tensors() as meter:
            queue = self.set_up()
            usage.batch = sum(tensor.nbytes for tensor in _tensors(queue.peek()))
            # The first step creates the optimizer's state, and the second has it from the start.
            for _ in range(1 if self.request.state_only else 2):
                meter.flops = 0
                self.take_step(state, queue, self.keys.one("step"))
            usage.step_peak, usage.flops = meter.peak, meter.flops * self.request.devices.count
            self._measure_state()
            if not self.request.state_only:
                meter.peak = meter.live
                self.evaluate()
                usage.eval_peak = meter.peak
        usage.method = "fake tensors"
        return usage

    @contextlib.contextmanager
    def on_fake_tensors(self) -> Iterator[Meter]:
        backend = self.job.backend
        assert isinstance(backend, PyTorchBackend)
        meter = Meter(backend.device, self.note_guess)

        def as_array(tensor: Tensor, *_: Any, **__: Any) -> np.ndarray:
            return np.full(tensor.shape, meter.guess(tensor))

        with contextlib.ExitStack() as stack:
            removed.put(FakeTensor, "numpy", as_array, stack)
            removed.put(FakeTensor, "tolist", lambda tensor: as_array(tensor).tolist(), stack)
            removed.put(FakeTensor, "__format__", lambda t, how: format(meter.guess(t), how), stack)
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            if backend.device.type == "cpu":
                stack.enter_context(stand_ins.CudaIsTheCpu())
            yield stack.enter_context(meter)

    def set_up(self) -> Any:
        """Builds the model and the optimizer's state, and returns the training queue."""
        state, model = self.state, self.workload.init_model_fn(self.keys.one("model"))
        state.params, state.model_state = self.job.backend.prepare_model(model)
        self.init_optimizer_state(state, self.keys.one("optimizer"))
        return self.open_queue("train")

    def evaluate(self) -> None:
        state, rng = self.state, self.keys.one("eval")
        self.prepare_for_eval(state, rng)
        batch = next(self.open_queue("validation"))
        self.workload._heaviest_eval_work(state.params, state.model_state, batch, rng)

    def _measure_state(self) -> None:
        usage, model = self.usage, self.state.params
        parameters = list(model.parameters())
        usage.parameters = sum(p.nbytes for p in parameters)
        usage.gradients = sum(p.nbytes for p in parameters if p.requires_grad)
        usage.gradients *= 1 + isinstance(model, stand_ins.Replica)
        saver = self.job.backend.saver(model)
        inventory = Inventory(saver, {"the workload": self.workload}, modules.is_users)
        values = encode.take_inventory(inventory, {"": self.state.optimizer_state})
        held = (value for value in values if isinstance(value, torch.UntypedStorage))
        usage.optimizer_state = sum(storage.nbytes() for storage in held)
        kept_gradients = sum(p.grad.nbytes for p in parameters if p.grad is not None)
        usage.checkpoint = usage.parameters + kept_gradients + usage.optimizer_state


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


TRACER = PyTorchTracer
