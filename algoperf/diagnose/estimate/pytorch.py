"""Runs a PyTorch submission on fake tensors, and counts the memory that real ones would take."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from algoperf import spec
from algoperf.backends.base import Backend, BackendOptions
from algoperf.backends.pytorch import PyTorchBackend, unwrap_module
from algoperf.compat import patching
from algoperf.diagnose.estimate.meter.pytorch import AllocationMeter, tensors_in
from algoperf.diagnose.estimate.stand_ins import pytorch as stand_ins
from algoperf.diagnose.estimate.tracing import Tracer, Usage
from algoperf.diagnose.worker import CallError
from algoperf.rules.hardware import Devices


class _FakeTensorBackend(PyTorchBackend):
    """Acts as rank 0's back end, but moves no model, and uses a stand-in for DDP."""

    def move(self, module: nn.Module) -> nn.Module:
        return self.replicated(module)

    def replicated(self, module: nn.Module) -> nn.Module:
        needs_wrapping = self.uses_ddp and module is unwrap_module(module)
        return stand_ins.FakeDDP(module) if needs_wrapping else module

    def setup(self) -> tuple[bool, int, torch.device, int]:
        return self.uses_ddp, 0, self.device, self.device_count


class PyTorchTracer(Tracer):
    """Measures a PyTorch run by executing it on fake tensors, which have shapes but no values."""

    meter: AllocationMeter

    @classmethod
    def start_backend(cls, options: BackendOptions, devices: Devices) -> Backend:
        stand_ins.install()
        return _FakeTensorBackend(options, stand_ins.FakeControlGroup(devices.count))

    def measure(self) -> Usage:
        usage, state = self.usage, self.state
        with self.on_fake_tensors():
            queue, meter = self.set_up(), self.meter
            weights = [p.untyped_storage() for p in state.params.parameters()]
            meter.written.clear()
            # The first step creates the optimizer's state, and the second has it from the start.
            for _ in range(1 if self.request.state_only else 2):
                meter.flops = 0
                self.take_step(state, queue, self.keys.for_purpose("step"))
            usage.step_peak, usage.flops = meter.peak, meter.flops * self.request.devices.count
            self._require_an_update(weights)
            del weights
            self._measure_state()
            if not self.request.state_only:
                meter.peak = meter.live
                self.evaluate()
                usage.eval_peak = meter.peak
        usage.method = "fake tensors"
        if getattr(state.params, "has_comm_hook", False):
            self.add_caveat(
                "The submission's DDP communication hook was not run, so its memory is not counted."
            )
        if self.context.settings.precision == "bfloat16" and self.request.devices.model == "V100":
            self.add_caveat(
                "A V100 has no fused attention in bfloat16, so a real run may need more memory."
            )
        return usage

    @contextlib.contextmanager
    def on_fake_tensors(self) -> Iterator[None]:
        """Makes new tensors fake, counts their memory, and makes up any value that is read."""
        backend = self.context.backend
        assert isinstance(backend, PyTorchBackend)
        self.meter = meter = AllocationMeter(backend.device, self)

        def as_array(tensor: Tensor, *_: Any, **__: Any) -> np.ndarray:
            dtype = str(tensor.dtype).removeprefix("torch.").replace("bfloat16", "float32")
            return np.full(tensor.shape, meter.guess(tensor), dtype)

        reads = {
            "numpy": as_array,
            "tolist": lambda tensor: as_array(tensor).tolist(),
            "__format__": lambda tensor, format_spec: format(meter.guess(tensor), format_spec),
        }
        with contextlib.ExitStack() as stack:
            for name, read in reads.items():
                patching.patch(FakeTensor, name, read, stack)
            stack.enter_context(FakeTensorMode(allow_non_fake_inputs=True))
            if backend.device.type == "cpu":
                stack.enter_context(stand_ins.RedirectCudaToCpu(self.add_caveat))
            stack.enter_context(meter)
            yield

    def set_up(self) -> Iterator[spec.Batch]:
        """Builds the model and the optimizer's state, and returns the training queue."""
        state, model = self.state, self.workload.init_model_fn(self.keys.for_purpose("model"))
        state.params, state.model_state = self.context.backend.prepare_model(model)
        self.init_optimizer_state(state, self.keys.for_purpose("optimizer"))
        return self._training_batches()

    def evaluate(self) -> None:
        """Runs `prepare_for_eval` and the part of an eval that takes the most memory."""
        state, rng = self.state, self.keys.for_purpose("eval")
        self.prepare_for_eval(state, rng)
        batch = next(self.open_queue("validation"))
        self.workload._heaviest_eval_work(state.params, state.model_state, batch, rng)

    def _training_batches(self) -> Iterator[spec.Batch]:
        """Yields training batches, marked as input so that they do not count as optimizer state."""
        queue = None
        while True:
            self.meter.is_loading = True
            queue = queue or self.open_queue("train")
            self.usage.batch = sum(tensor.nbytes for tensor in tensors_in(queue.peek()))
            self.meter.is_loading = False
            yield next(queue)

    def _require_an_update(self, weights: list[torch.UntypedStorage]) -> None:
        """Raises a CallError if a made-up value caused the submission to skip its update.

        Such a trace would miss the optimizer's memory. `weights` has the parameters' storages from
        before the steps.
        """
        new_weights = (p.untyped_storage() for p in self.state.params.parameters())
        pairs = zip(weights, new_weights, strict=False)
        has_updated = any(new is not old or old in self.meter.written for old, new in pairs)
        if self.has_guessed_a_value and self.meter.flops and not has_updated:
            raise CallError(f"The step updated no parameter. {self.usage.caveats[0]}")

    def _measure_state(self) -> None:
        """Measures the parameters, the gradients, the optimizer state and a checkpoint.

        Every tensor that outlives a step counts as optimizer state, unless it belongs to the model
        or to a batch.
        """
        usage, model = self.usage, self.state.params
        parameters, buckets = list(model.parameters()), getattr(model, "buckets", [])
        gradients = [p.grad for p in parameters if p.grad is not None]
        usage.parameters = sum(p.nbytes for p in parameters)
        usage.gradients = sum(p.nbytes for p in parameters if p.requires_grad)
        usage.gradients += sum(bucket.nbytes for bucket in buckets)
        model_tensors = (*parameters, *gradients, *buckets, *model.buffers())
        model_storages = {id(tensor.untyped_storage()) for tensor in model_tensors}
        gc.collect()
        usage.optimizer_state = sum(
            storage.nbytes()
            for storage, is_input in self.meter.storages.items()
            if not is_input and id(storage) not in model_storages
        )
        kept_gradients = sum(gradient.nbytes for gradient in gradients)
        usage.checkpoint = usage.parameters + kept_gradients + usage.optimizer_state
