"""Runs the real PyTorch back end on fake CUDA tensors, in a worker that has loaded absent_gpu."""

import contextlib
import dataclasses
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from algoperf.backends.pytorch import PyTorchBackend
from algoperf.backends.serialization import encode
from algoperf.backends.serialization.pytorch import PyTorchSaver
from algoperf.diagnose.estimate import tracing
from algoperf.diagnose.estimate.pytorch import PyTorchTracer
from algoperf.diagnose.estimate.stand_ins import pytorch as stand_ins
from algoperf.records.checkpoints import Checkpoints
from algoperf.runner.resume.state_saver import StateSaver

GPU = torch.device("cuda", 0)


class CudaBackend(PyTorchBackend):
    """Puts everything on a fake GPU, and stands in for DDP."""

    def _choose_device(self):
        return GPU

    def move(self, module):
        """Moves what Module.to would, which cannot swap fake parameters."""
        gpu_parameters = {
            parameter: torch.nn.Parameter(parameter.detach().to(GPU))
            for parameter in module.parameters()
        }
        for layer in module.modules():
            for name, parameter in list(layer.named_parameters(recurse=False)):
                setattr(layer, name, gpu_parameters[parameter])
            for name, buffer in list(layer.named_buffers(recurse=False)):
                setattr(layer, name, buffer.to(GPU))
        return self.replicated(module)

    def replicated(self, module):
        needs_wrapping = self.uses_ddp and not isinstance(module, stand_ins.FakeDDP)
        return stand_ins.FakeDDP(module) if needs_wrapping else module


class Crossings(TorchDispatchMode):
    """Notes each function that copies between the host and the device, or waits for a value."""

    def __init__(self):
        super().__init__()
        self.functions, self.largest = set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf)]
        is_copy = func.overloadpacket in (torch.ops.aten._to_copy, torch.ops.aten.copy_)
        is_read = func is torch.ops.aten._local_scalar_dense.default and args[0].is_cuda
        if is_read or (is_copy and len({tensor.device for tensor in tensors}) > 1):
            self.note()
            self.largest = max(self.largest, tensors[0].nbytes)
        return result

    def note(self):
        foreign = ("-packages/", "/diagnose/", __file__)
        frames = traceback.extract_stack()
        self.functions.add(
            [f for f in frames if not any(w in f.filename for w in foreign)][-1].name
        )


class CudaTracer(PyTorchTracer):
    """Traces a job on fake CUDA tensors, and can watch it for crossings to the host."""

    crossings = None

    @classmethod
    def start_backend(cls, options, devices):
        stand_ins.install()
        torch.autograd.set_multithreading_enabled(False)
        for name in ("Stream", "stream", "current_stream", "device", "get_device_name"):
            setattr(torch.cuda, name, mock.MagicMock())
        torch.Tensor.record_stream = lambda *_: None
        torch.Tensor.pin_memory = lambda tensor: tensor
        options = dataclasses.replace(options, torch_compile=False)
        return CudaBackend(options, stand_ins.FakeControlGroup(devices.count))

    def note_guess(self, what=None):
        """Sees `tolist` and selections by a mask, which wait for the device too."""
        if self.crossings:
            self.crossings.note()
        return False

    @contextlib.contextmanager
    def watching(self):
        with Crossings() as self.crossings:
            yield self.crossings
        self.crossings = None


def measure(request):
    """Returns the usage, and the functions that cross to the host in the second step."""
    with tracing.loaded(request, CudaTracer) as tracer:
        submission, crossings_by_step = tracer.context.submission, []

        def update_params(**arguments):
            with tracer.watching() as crossings:
                crossings_by_step.append(crossings)
                return submission.update_params(**arguments)

        watched_submission = dataclasses.replace(submission, update_params=update_params)
        tracer.context = dataclasses.replace(tracer.context, submission=watched_submission)
        return tracer.measure(), crossings_by_step[1].functions


def translate(request):
    """Returns the names of the metrics of a batch of WMT, after its whole beam search."""
    with tracing.loaded(request, CudaTracer) as tracer, tracer.on_fake_tensors():
        tracer.set_up()
        batch = next(tracer.open_queue("validation"))
        with mock.patch.object(
            tracer.workload, "decode_step", wraps=tracer.workload.decode_step
        ) as step:
            metrics = tracer.workload.example_metrics(tracer.state.params, None, batch, None)
        return sorted(metrics), step.call_count


def _without_fake_attributes(tensor):
    return {"requires_grad": tensor.requires_grad, "grad": tensor.grad}


def checkpoint(request):
    """Saves a state and restores it into a fresh one, which then takes a step.

    Returns the most bytes that comparing states copies at once, and the restored state's devices.
    """
    with (
        tracing.loaded(request, CudaTracer) as tracer,
        tracer.on_fake_tensors(),
        tempfile.TemporaryDirectory() as folder,
        # A fake tensor's storage says that it is on the meta device.
        mock.patch.object(torch.UntypedStorage, "device", GPU, create=True),
        mock.patch(
            "algoperf.backends.serialization.pytorch._tensor_state", _without_fake_attributes
        ),
        # The generators have real tensors, on the host.
        mock.patch.multiple(PyTorchSaver, generators=dict, set_generators=mock.DEFAULT),
        mock.patch(
            "algoperf.backends.serialization.pytorch._DENSE_TYPES", (FakeTensor, torch.Tensor)
        ),
    ):
        state, checkpoints = tracer.state, Checkpoints(Path(folder))

        def fresh():
            queue = tracer.set_up()
            return queue, StateSaver(
                tracer.context.backend, state, {"the workload": tracer.workload}
            )

        queue, saver = fresh()
        tracer.take_step(state, queue, tracer.keys.for_purpose("step"))
        with tracer.watching() as crossings:
            encode.encode(saver._registry, saver._roots()).fingerprint()
        assert saver.save(checkpoints, lambda: {"positions": [1]})

        queue, saver = fresh()
        stored_checkpoint = checkpoints.open(1)
        # Only DDP on more than two ranks would ask for a loss.
        saver.restore(stored_checkpoint, stored_checkpoint.progress, compute_loss=None)
        restored_tensors = tree_leaves(list(state.optimizer_state["optimizer"].state.values()))
        devices = [
            str(t.device) for t in (*restored_tensors, *(p.grad for p in state.params.parameters()))
        ]
        tracer.take_step(state, queue, tracer.keys.for_purpose("step"))
        return crossings.largest, devices
