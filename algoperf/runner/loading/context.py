"""Loads and checks all that the trials of one launch share."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoperf import code_identity, rules, spec
from algoperf.backends.base import Backend, BackendOptions
from algoperf.backends.compile_cache import warm_cache_reason
from algoperf.compat.shims import LegacyShims
from algoperf.compat.source_scan import scan_sources
from algoperf.errors import UsageError
from algoperf.records import machine
from algoperf.runner.loading import libraries, user_code
from algoperf.runner.loading.sources import SourceFiles
from algoperf.runner.loading.submission import Submission, ask_batch_size, check_divisible
from algoperf.runner.loading.workload import LoadedWorkload, WorkloadChoice
from algoperf.runner.settings import Settings
from algoperf.runner.state import TrialState
from algoperf.workloads.base import Workload


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """Holds what the trials of a launch share: the settings, back end, workload and submission."""

    settings: Settings
    backend: Backend
    workload_name: str
    workload: spec.Workload
    submission: Submission
    shims: LegacyShims
    sources: SourceFiles
    loaded_files: Mapping[Path, str]  # The SHA-256 of each of the user's files, as it is loaded.
    batch_size: int
    eval_batch_size: int
    budget_sec: float
    input_facts: Mapping[str, str]  # Where the data is, its layout and its decoder.
    data_identity: Mapping[str, str]  # What identifies each split of the data.
    workload_settings: Mapping[str, Any]  # The workload's settings that a resume must repeat.
    unofficial: list[str]  # Each way in which the launch departs from the rules.

    @property
    def hardware(self) -> str:
        """Describes the devices in words that checkpoints store, such as "1 x cpu"."""
        processes = (
            f" in {self.backend.group.size} processes" if self.backend.group.size > 1 else ""
        )
        return f"{self.backend.device_count} x {self.backend.device_kind}{processes}"

    @functools.cached_property
    def framework_versions(self) -> dict[str, str | None]:
        """Gives the version of each package that the run's arithmetic comes from."""
        packages = libraries.FRAMEWORK_PACKAGES[self.settings.framework]
        return {name: machine.version_of(name) for name in packages}

    @property
    def step_limit(self) -> int | None:
        """Returns --max_global_steps, or else the step hint of a workload with no time budget."""
        if self.settings.max_global_steps or math.isfinite(self.budget_sec):
            return self.settings.max_global_steps
        return self.workload.step_hint

    @property
    def eval_period_steps(self) -> int | None:
        """Returns the number of steps between evals, or None if evals follow the clock."""
        if self.settings.eval_every_steps or math.isfinite(self.workload.eval_period_time_sec):
            return self.settings.eval_every_steps
        return math.ceil(self.workload.step_hint / 10)

    def unofficial_now(self) -> list[str]:
        """Returns the reasons why a trial that starts now is unofficial.

        They can grow within a launch, since an earlier trial may have warmed a compile cache.
        """
        reason = warm_cache_reason(self.backend)
        return [*self.unofficial, reason] if reason else list(self.unofficial)

    def late_helpers_sha256(self) -> dict[str, str]:
        """Returns the hashes of the user's files that were loaded after the submission's import.

        Their keys are their paths from the submission's folder.
        """
        folder = self.sources.submission.absolute().parent
        return {
            os.path.relpath(file, folder): sha256
            for file, sha256 in list(self.loaded_files.items())
            if file not in self.sources.paths and not code_identity.is_built_in(file)
        }

    def is_submissions_file(self, file: str) -> bool:
        """Returns whether a Python file is the submission's, or a library's that it imports."""
        workload_module = sys.modules.get(type(self.workload).__module__)
        if file == getattr(workload_module, "__file__", None):
            return Path(file) == self.sources.submission.absolute()
        if Path(file) in self.loaded_files or Path(file) in self.sources.paths:
            return True
        return libraries.package_on_import_path(file) in self.sources.library_packages

    def call(
        self,
        function: spec.UpdateParamsFn,
        state: TrialState,
        hyperparameters: spec.Hyperparameters,
        arguments: Mapping[str, Any],
    ) -> None:
        """Calls `update_params` or `prepare_for_eval`, and keeps what it returns in `state`."""
        result: object = function(
            workload=self.workload,
            current_param_container=state.params,
            current_params_types=self.workload.model_params_types,
            model_state=state.model_state,
            hyperparameters=hyperparameters,
            loss_type=self.workload.loss_type,
            optimizer_state=state.optimizer_state,
            eval_results=state.eval_results,
            global_step=state.global_step,
            **arguments,
        )
        are_params = self.backend.are_params
        if not (isinstance(result, tuple | list) and len(result) == 3 and are_params(result[1])):
            raise TypeError(
                f"{getattr(function, '__name__', function)} must return (optimizer_state, params, "
                f"model_state), but returned {result!r:.80}."
            )
        state.optimizer_state, state.params, state.model_state = result


def backend_options(settings: Settings, choice: WorkloadChoice) -> BackendOptions:
    """Returns what the back end needs to know of the flags, the rules and the workload."""
    return BackendOptions(
        device=settings.device,
        precision=settings.precision,
        deterministic=settings.deterministic,
        torch_compile=settings.torch_compile,
        tf32_matmuls=rules.load(settings.rules).tf32_matmuls,
        limit_cuda_split_size=settings.set_pytorch_max_split_size,
        expand_cuda_segments=choice.expands_cuda_segments,
        jax_memory_fraction=choice.jax_memory_fraction,
        spmd_sharding=settings.sharding,
        micro_batches=settings.micro_batches,
        log_norms=settings.log_norms,
        log_every_steps=settings.log_every_steps,
    )


def load_context(
    settings: Settings,
    backend: Backend,
    choice: WorkloadChoice,
    submission_path: Path,
    undo: contextlib.ExitStack,
    workload_listing: Path | None = None,
) -> RunContext:
    """Imports the submission and the workload, and checks that they can run together.

    Whatever it patches for an older submission is taken back when `undo` closes. A
    `workload_listing` counts among the source files, in place of a workload that has no file.
    """
    scan = scan_sources(submission_path)
    shims = LegacyShims(scan, backend, settings.jax_convention, settings.rules, undo)
    imported = user_code.record_imports(undo)
    submission = Submission.load(submission_path)
    loaded = choice.load()
    workload = loaded.workload

    batch_size, eval_batch_size = _batch_sizes(settings, submission, loaded, backend.device_count)
    unofficial = _departures_from_rules(settings, backend, workload, batch_size, eval_batch_size)
    sources = SourceFiles.after_import(
        submission_path, scan, [*imported, *filter(None, [workload_listing])]
    )
    _check_train_step_flags(settings, sources, workload, batch_size, backend.device_count)
    shims.adapt(workload)
    backend.prepare_loss(workload)
    budget_factor = rules.load(settings.rules).budget_factor(settings.tuning_ruleset)
    return RunContext(
        settings=settings,
        backend=backend,
        workload_name=choice.name,
        workload=workload,
        submission=submission,
        shims=shims,
        sources=sources,
        loaded_files=imported,
        batch_size=batch_size,
        eval_batch_size=eval_batch_size,
        budget_sec=budget_factor * workload.max_allowed_runtime_sec,
        input_facts=loaded.input_facts,
        data_identity=loaded.data_identity,
        workload_settings=loaded.settings,
        unofficial=unofficial + loaded.unofficial,
    )


def _batch_sizes(
    settings: Settings, submission: Submission, loaded: LoadedWorkload, device_count: int
) -> tuple[int, int]:
    """Returns the global batch sizes of training and of evals. A flag beats the submission."""
    names, default = loaded.batch_size_names, loaded.default_batch_size
    batch_size = settings.global_batch_size or ask_batch_size(
        submission.get_batch_size, names, default
    )
    eval_batch_size = settings.eval_batch_size or loaded.workload.eval_batch_size
    if submission.get_eval_batch_size and not settings.eval_batch_size:
        eval_default = eval_batch_size if default else None
        eval_batch_size = ask_batch_size(submission.get_eval_batch_size, names, eval_default)
    check_divisible("Batch size", batch_size, device_count)
    check_divisible("Eval batch size", eval_batch_size, device_count)
    return batch_size, eval_batch_size


def _departures_from_rules(
    settings: Settings,
    backend: Backend,
    workload: spec.Workload,
    batch_size: int,
    eval_batch_size: int,
) -> list[str]:
    """Returns each reason for which the flags or the device make a run unofficial."""
    departures = {
        "the data is fake": settings.fake_data,
        f"--global_batch_size={batch_size} overrides the submission's": settings.global_batch_size,
        f"the eval batch size is {eval_batch_size}, not {workload.eval_batch_size}": (
            eval_batch_size != workload.eval_batch_size
        ),
        "--eval_every_steps sets the evals, not the clock": settings.eval_every_steps,
        "--skip_evals turns the evals off": settings.skip_evals,
        "--validation_only leaves out the train and test evals": settings.validation_only,
        "--stop_on_divergence can end a trial early": settings.stop_on_divergence,
        f"the precision is {settings.precision}": settings.precision != "float32",
        "a TPU multiplies float32 matrices in bfloat16": (
            backend.platform == "tpu" and settings.precision == "float32"
        ),
        "--deterministic replaces CUDA's CTC loss with a slower loop": (
            (settings.framework, backend.platform) == ("pytorch", "gpu")
            and settings.deterministic
            and workload.loss_type is spec.LossType.CTC_LOSS
        ),
    }
    return [reason for reason, applies in departures.items() if applies]


def _check_train_step_flags(
    settings: Settings,
    sources: SourceFiles,
    workload: spec.Workload,
    batch_size: int,
    device_count: int,
) -> None:
    """Refuses the flags of the shared train step where they could not be followed."""
    rows = batch_size
    if isinstance(workload, Workload):
        rows = workload.rows_in_a_batch(batch_size, str(settings.data_dir))
    rows_per_device, unit = rows // device_count, "examples" if rows == batch_size else "shards"
    has_step_flags = settings.micro_batches > 1 or settings.log_norms or settings.log_every_steps
    if has_step_flags and not sources.train_step(settings.framework):
        raise UsageError(
            "--micro_batches, --log_norms and --log_every_steps are for the train step of "
            "algoperf.training, and this submission has its own. Drop them."
        )
    if rows_per_device % settings.micro_batches:
        raise UsageError(
            f"--micro_batches={settings.micro_batches} does not divide the {rows_per_device} "
            f"{unit} that a device has of each batch. Choose a number that does."
        )
