"""Loads a job as a run would, and has a framework's tracer measure it."""

import abc
import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from algoperf import spec
from algoperf.backends import active
from algoperf.backends.base import Backend, BackendOptions
from algoperf.errors import UsageError
from algoperf.hyperparameters import make_hyperparameters
from algoperf.rules.hardware import Devices
from algoperf.runner.loading import user_code
from algoperf.runner.loading.context import RunContext, backend_options, load_context
from algoperf.runner.loading.submission import find_submission
from algoperf.runner.loading.workload import WorkloadChoice
from algoperf.runner.rng import TrialKeys
from algoperf.runner.settings import Settings
from algoperf.runner.state import TrainStateView, TrialState
from algoperf.runner.tuning import read_search
from algoperf.workloads.base import Workload

_FLIP_PERIOD = {False: 1000, True: 25}


@dataclass(frozen=True, kw_only=True)
class TraceRequest:
    settings: Settings
    devices: Devices
    state_only: bool = False  # If so, a tracer may leave out the peaks.
    use_gpu_compiler: bool = False
    guess: bool = False  # The answer when the submission branches on an array that has no value.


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
    takes_micro_batches: bool = False  # Whether the step was that of `algoperf.training`.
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
    eval_batch_size: int
    budget_sec: float
    checkpoints: int
    jax_memory_fraction: float


class _NullMetricsLogger:
    """Stands in for `workload.metrics_logger`, which rank 0 has in a run."""

    def append_scalar_metrics(self, *_: Any, **__: Any) -> None:
        """Drops the row."""


class Tracer(abc.ABC):
    """Takes a trial's first steps and an eval batch, with the submission's first point."""

    def __init__(self, context: RunContext, request: TraceRequest) -> None:
        if not isinstance(context.workload, Workload):
            raise UsageError(
                f"{context.workload_name} has no task, so its batches cannot be made up."
            )
        self.context, self.request, self.workload = context, request, context.workload
        self.state, self.usage, self.keys = TrialState(), Usage(), TrialKeys(0, context.backend)
        values = read_search(context.settings).values[0]
        self.hyperparameters = None if values is None else make_hyperparameters(values)
        context.shims.begin_trial(self.workload, self.hyperparameters)
        self.has_guessed_a_value, self.guessed_branches, self._is_in_step = False, 0, False

    @classmethod
    @abc.abstractmethod
    def start_backend(cls, options: BackendOptions, devices: Devices) -> Backend:
        """Prepares this process to stand in for the devices."""

    @abc.abstractmethod
    def measure(self) -> Usage: ...

    def open_queue(self, split: str) -> Any:
        size = self.context.batch_size if split == "train" else self.context.eval_batch_size
        return self.workload._build_input_queue(self.keys.one("data"), split, "", size)

    def init_optimizer_state(self, state: TrialState, rng: spec.RandomState) -> None:
        state.optimizer_state = self.context.submission.init_optimizer_state(
            self.workload, state.params, state.model_state, self.hyperparameters, rng
        )
        self.workload.attach_metrics_logger(_NullMetricsLogger())

    def take_step(self, state: TrialState, queue: Iterator[spec.Batch], rng: Any) -> None:
        context, point = self.context, self.hyperparameters
        held = state.optimizer_state, state.params, state.model_state
        batch = context.submission.data_selection(
            self.workload, queue, *held, point, state.global_step, rng
        )
        del held
        arguments = {"batch": batch, "rng": rng}
        if context.submission.takes_train_state:
            arguments["train_state"] = TrainStateView(state, context.budget_sec)
        self._is_in_step = True
        context.call(context.submission.update_params, state, point, arguments)
        self._is_in_step = False
        state.global_step += 1

    def prepare_for_eval(self, state: TrialState, rng: spec.RandomState) -> None:
        if prepare := self.context.submission.prepare_for_eval:
            self.context.call(prepare, state, self.hyperparameters, {"rng": rng})

    def note_guess(self, what: str = "reads a value that had to be made up") -> bool:
        """Notes a made-up answer if the submission is what asked, and returns whether it is."""
        frame: FrameType | None = sys._getframe(1)
        while frame and not user_code.is_users_file(frame.f_code.co_filename):
            if f"algoperf{os.sep}workloads" in frame.f_code.co_filename:
                return False
            frame = frame.f_back
        if frame is None and not self._is_in_step:
            return False
        place = "The optimizer"
        if frame is not None:
            place = f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno},"
        self.add_caveat(f"{place} {what}. If the work depends on that, the figures may be wrong.")
        self.has_guessed_a_value = True
        return True

    def guess_a_branch(self) -> bool:
        """Returns the request's guess, but now and then the opposite, which ends any loop."""
        if not self.note_guess():
            return False
        self.guessed_branches += 1
        is_due = self.guessed_branches % _FLIP_PERIOD[self.request.guess] == 0
        return self.request.guess != is_due

    def add_caveat(self, caveat: str) -> None:
        if caveat not in self.usage.caveats:
            self.usage.caveats.append(caveat)


@contextlib.contextmanager
def loaded(request: TraceRequest, tracer_class: type[Tracer]) -> Iterator[Tracer]:
    """Yields a tracer for the request's job. A process serves one framework and set of devices."""
    settings = request.settings
    choice = WorkloadChoice(settings, eval_examples=None)
    backend = tracer_class.start_backend(backend_options(settings, choice), request.devices)
    active.set_backend(backend)
    with contextlib.ExitStack() as undo:
        undo.callback(_forget_users_modules, set(sys.modules))
        context = load_context(settings, backend, choice, find_submission(settings), undo)
        tracer = tracer_class(context, request)
        undo.callback(tracer.workload.close)
        yield tracer


def _forget_users_modules(kept: set[str]) -> None:
    """Has the next job import the submission anew, since its globals may hold this job's arrays."""
    for name in sys.modules.keys() - kept:
        if user_code.is_users(sys.modules[name]):
            del sys.modules[name]
