"""Loads a workload and a submission for tracing, and defines what the two tracers share."""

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

# For each guess, how many branches it takes until the opposite answer is given once.
_FLIP_PERIOD = {False: 1000, True: 25}


@dataclass(frozen=True, kw_only=True)
class TraceRequest:
    """Says which run to trace, for which devices, and how."""

    settings: Settings
    devices: Devices
    state_only: bool = False  # If true, a tracer need not measure the peaks.
    use_gpu_compiler: bool = False
    guess: bool = False  # The answer when the submission branches on an array that has no value.


@dataclass(kw_only=True)
class Usage:
    """Holds what a tracer has measured. Sizes are in bytes on one device."""

    parameters: int = 0
    optimizer_state: int = 0
    gradients: int = 0  # This includes DDP's buckets, which hold a second copy.
    batch: int = 0
    step_peak: int = 0
    eval_peak: int = 0
    checkpoint: int = 0  # This is the size on disk.
    flops: int = 0  # This counts a step's matrix products and convolutions, on all devices.
    takes_micro_batches: bool = False  # It does if it uses the step of `algoperf.training`.
    method: str = ""
    caveats: list[str] = field(default_factory=list)

    @property
    def persistent(self) -> int:
        """Returns the bytes that a step needs at any batch size."""
        return self.parameters + self.optimizer_state + self.gradients


@dataclass(frozen=True, kw_only=True)
class Trace:
    """Holds a tracer's measurements, with the facts about the run that a forecast needs."""

    usage: Usage
    batch_size: int
    divisible_rows: int  # The number of micro-batches has to divide this.
    eval_batch_size: int
    budget_sec: float
    checkpoints: int  # How many checkpoints a trial keeps.
    jax_memory_fraction: float


class _NullMetricsLogger:
    """Discards the metrics that a submission logs through `workload.metrics_logger`."""

    def append_scalar_metrics(self, *_: Any, **__: Any) -> None:
        """Drops the row."""


class Tracer(abc.ABC):
    """Measures a trial's first steps and one eval batch, on arrays that have no values.

    It uses the first set of hyperparameters in the search space. When the submission reads an
    array's value, the tracer makes one up and adds a caveat.
    """

    def __init__(self, context: RunContext, request: TraceRequest) -> None:
        if not isinstance(context.workload, Workload):
            raise UsageError(
                f"{context.workload_name} cannot be estimated, because it is not built on "
                "algoperf's Task class, which supplies the fake batches."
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
        """Returns a back end that makes this process behave as if it had the devices."""

    @abc.abstractmethod
    def measure(self) -> Usage:
        """Traces the run, and returns the memory and the FLOPs that it takes."""

    def open_queue(self, split: str) -> Any:
        """Returns an input queue of fake batches for the split."""
        size = self.context.batch_size if split == "train" else self.context.eval_batch_size
        return self.workload._build_input_queue(self.keys.for_purpose("data"), split, "", size)

    def init_optimizer_state(self, state: TrialState, rng: spec.RandomState) -> None:
        state.optimizer_state = self.context.submission.init_optimizer_state(
            self.workload, state.params, state.model_state, self.hyperparameters, rng
        )
        self.workload.attach_metrics_logger(_NullMetricsLogger())

    def take_step(self, state: TrialState, queue: Iterator[spec.Batch], rng: Any) -> None:
        """Calls the submission's `data_selection` and `update_params`, as the trial loop does."""
        context, hyperparameters = self.context, self.hyperparameters
        training_state = state.optimizer_state, state.params, state.model_state
        batch = context.submission.data_selection(
            self.workload, queue, *training_state, hyperparameters, state.global_step, rng
        )
        del training_state  # This reference would keep the old arrays alive during the update.
        arguments = {"batch": batch, "rng": rng}
        if context.submission.takes_train_state:
            arguments["train_state"] = TrainStateView(state, context.budget_sec)
        self._is_in_step = True
        context.call(context.submission.update_params, state, hyperparameters, arguments)
        self._is_in_step = False
        state.global_step += 1

    def prepare_for_eval(self, state: TrialState, rng: spec.RandomState) -> None:
        if prepare := self.context.submission.prepare_for_eval:
            self.context.call(prepare, state, self.hyperparameters, {"rng": rng})

    def note_guess(self, action: str = "reads a value that had to be made up") -> bool:
        """Adds a caveat that names the line which needed a made-up value, and returns True.

        If the workload or the harness asked for the value and not the submission, it adds nothing
        and returns False.
        """
        frame: FrameType | None = sys._getframe(1)
        while frame and not user_code.is_users_file(frame.f_code.co_filename):
            if f"algoperf{os.sep}workloads" in frame.f_code.co_filename:
                return False
            frame = frame.f_back
        if frame is None and not self._is_in_step:
            return False
        culprit = "The optimizer"
        if frame is not None:
            culprit = f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno},"
        self.add_caveat(
            f"{culprit} {action}. If its memory use depends on the real values, the figures may "
            "be wrong."
        )
        self.has_guessed_a_value = True
        return True

    def guess_a_branch(self) -> bool:
        """Returns a made-up truth value for an array on which the submission branches.

        That is the request's guess, but now and then its opposite, so that every `while` loop ends.
        """
        if not self.note_guess():
            return False
        self.guessed_branches += 1
        flips = self.guessed_branches % _FLIP_PERIOD[self.request.guess] == 0
        return self.request.guess != flips

    def add_caveat(self, caveat: str) -> None:
        if caveat not in self.usage.caveats:
            self.usage.caveats.append(caveat)


@contextlib.contextmanager
def loaded(request: TraceRequest, tracer_class: type[Tracer]) -> Iterator[Tracer]:
    """Loads the request's workload and submission as a run does, and yields a tracer for them.

    All requests in one process must have the same framework and devices.
    """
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


def _forget_users_modules(loaded_before: set[str]) -> None:
    """Unloads the user's modules, whose globals may hold arrays of the trace that has ended."""
    for name in sys.modules.keys() - loaded_before:
        if user_code.is_users_module(sys.modules[name]):
            del sys.modules[name]
