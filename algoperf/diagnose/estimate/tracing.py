"""Loads a job as a run would, and has a framework's tracer measure it."""

import abc
import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from algoperf import backends, spec
from algoperf.backends.base import Backend, BackendOptions
from algoperf.errors import UsageError
from algoperf.hyperparameters import make_hyperparameters
from algoperf.rules.hardware import Devices
from algoperf.runner import disk_space, modules
from algoperf.runner.job import Job, backend_options, load_job
from algoperf.runner.keys import Keys
from algoperf.runner.settings import Settings
from algoperf.runner.state import TrainStateView, TrialState
from algoperf.runner.submission import find_submission
from algoperf.runner.tuning import read_search
from algoperf.runner.workload_choice import WorkloadChoice
from algoperf.workloads.base import Workload


@dataclass(frozen=True, kw_only=True)
class Request:
    settings: Settings
    devices: Devices
    state_only: bool = False  # If so, a tracer may leave out the peaks.
    use_gpu_compiler: bool = False


@dataclass(kw_only=True)
class Usage:
    """What a tracer has measured. Sizes are in bytes on one device."""

    parameters: int = 0
    optimizer_state: int = 0
    gradients: int = 0  # With DDP's buckets, which hold a second copy.
    batch: int = 0
    step_peak: int = 0
    eval_peak: int = 0
    checkpoint: int = 0  # On the disk.
    flops: int = 0  # Of a step's matrix products and convolutions, on all devices.
    method: str = ""
    caveats: list[str] = field(default_factory=list)

    @property
    def persistent(self) -> int:
        """The bytes that a step needs whatever its batch."""
        return self.parameters + self.optimizer_state + self.gradients


@dataclass(frozen=True, kw_only=True)
class Trace:
    usage: Usage
    batch_size: int
    divisible_rows: int  # Into how many parts a device's share of a batch can be cut.
    takes_micro_batches: bool
    eval_batch_size: int
    budget_sec: float
    checkpoints: int
    jax_memory_fraction: float


class Tracer(abc.ABC):
    """Takes a trial's first steps and an eval batch, with the submission's first point."""

    def __init__(self, job: Job, request: Request) -> None:
        if not isinstance(job.workload, Workload):
            raise UsageError(f"{job.workload_name} has no task, so its batches cannot be made up.")
        self.job, self.request, self.workload = job, request, job.workload
        self.state, self.usage, self.keys = TrialState(), Usage(), Keys(0, job.backend)
        values = read_search(job.settings).values[0]
        self.hyperparameters = None if values is None else make_hyperparameters(values)
        job.adaptation.begin_trial(self.hyperparameters)

    @classmethod
    @abc.abstractmethod
    def start_backend(cls, options: BackendOptions, devices: Devices) -> Backend:
        """Prepares this process to stand in for the devices."""

    @abc.abstractmethod
    def measure(self) -> Usage: ...

    def open_queue(self, split: str) -> Any:
        size = self.job.batch_size if split == "train" else self.job.eval_batch_size
        return self.workload._build_input_queue(self.keys.one("data"), split, "", size)

    def init_optimizer_state(self, state: TrialState, rng: spec.RandomState) -> None:
        state.optimizer_state = self.job.submission.init_optimizer_state(
            self.workload, state.params, state.model_state, self.hyperparameters, rng
        )

    def take_step(self, state: TrialState, queue: Iterator[spec.Batch], rng: Any) -> None:
        job, point = self.job, self.hyperparameters
        held = state.optimizer_state, state.params, state.model_state
        batch = job.submission.data_selection(
            self.workload, queue, *held, point, state.global_step, rng
        )
        del held
        arguments = {"batch": batch, "rng": rng}
        if job.submission.takes_train_state:
            arguments["train_state"] = TrainStateView(state, job.budget_sec)
        job.call(job.submission.update_params, state, point, arguments)
        state.global_step += 1

    def prepare_for_eval(self, state: TrialState, rng: spec.RandomState) -> None:
        if prepare := self.job.submission.prepare_for_eval:
            self.job.call(prepare, state, self.hyperparameters, {"rng": rng})

    def note_guess(self, what: str = "reads a value") -> None:
        """Notes that the submission has been given a made-up answer, if it was what asked."""
        frame: FrameType | None = sys._getframe(1)
        while frame and not modules.is_users_file(frame.f_code.co_filename):
            if f"algoperf{os.sep}workloads" in frame.f_code.co_filename:
                return
            frame = frame.f_back
        if frame:
            place = f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno}"
            self.note(f"{place}, {what}, which was guessed. Another could lead to other work.")

    def note(self, caveat: str) -> None:
        if caveat not in self.usage.caveats:
            self.usage.caveats.append(caveat)


@contextlib.contextmanager
def loaded(request: Request, tracer_class: type[Tracer]) -> Iterator[Tracer]:
    """Yields a tracer for the request's job. A process serves one framework and set of devices."""
    settings = request.settings
    choice = WorkloadChoice(settings, eval_examples=None)
    backend = tracer_class.start_backend(backend_options(settings, choice), request.devices)
    backends.make_current(backend)
    with contextlib.ExitStack() as undo:
        job = load_job(settings, backend, choice, find_submission(settings), undo)
        tracer = tracer_class(job, request)
        undo.callback(tracer.workload.close)
        yield tracer


def trace(request: Request) -> Trace:
    framework = request.settings.framework
    with loaded(request, importlib.import_module(f"{__package__}.{framework}").TRACER) as tracer:
        job, workload = tracer.job, tracer.workload
        return Trace(
            usage=tracer.measure(),
            batch_size=job.batch_size,
            divisible_rows=workload.rows_in_a_batch(job.batch_size, "") // request.devices.count,
            takes_micro_batches=f"algoperf.training.{framework}" in sys.modules,
            eval_batch_size=job.eval_batch_size,
            budget_sec=job.budget_sec,
            checkpoints=disk_space.checkpoints_kept(job),
            jax_memory_fraction=workload.task.jax_memory_fraction,
        )
