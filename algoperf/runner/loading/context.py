"""Loads and checks all that the trials of one launch share."""

import contextlib
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoperf import rules, spec
from algoperf.backends.base import Backend, BackendOptions
from algoperf.backends.compile_cache import warm_cache_reason
from algoperf.compat.shims import LegacyShims
from algoperf.compat.source_scan import scan_sources
from algoperf.errors import UsageError
from algoperf.runner.loading import user_code
from algoperf.runner.loading.sources import SourceFiles
from algoperf.runner.loading.submission import Submission, ask_batch_size, check_divisible
from algoperf.runner.loading.workload import WorkloadChoice
from algoperf.runner.settings import Settings
from algoperf.runner.state import TrialState
from algoperf.workloads.base import Workload


@dataclass(frozen=True, kw_only=True)
class RunContext:
    settings: Settings
    backend: Backend
    workload_name: str
    workload: spec.Workload
    submission: Submission
    shims: LegacyShims
    sources: SourceFiles
    batch_size: int
    eval_batch_size: int
    budget_sec: float
    input_facts: Mapping[str, str]
    data_identity: Mapping[str, str]  # What identifies each split of the data.
    workload_settings: Mapping[str, Any]  # The workload's settings that a resume must repeat.
    unofficial: list[str]

    @property
    def hardware(self) -> str:
        processes = f" in {self.backend.group.size} processes" * (self.backend.group.size > 1)
        return f"{self.backend.device_count} x {self.backend.device_kind}{processes}"

    def unofficial_now(self) -> list[str]:
        """For a trial that starts now: an earlier one may have warmed the cache."""
        return [*self.unofficial, *filter(None, [warm_cache_reason(self.backend)])]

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
    )


def load_context(
    settings: Settings,
    backend: Backend,
    choice: WorkloadChoice,
    submission_path: Path,
    undo: contextlib.ExitStack,
) -> RunContext:
    found = scan_sources(submission_path)
    shims = LegacyShims(found, backend, settings.jax_convention, settings.rules, undo)
    already_imported = user_code.imported_user_files()
    submission = Submission.load(submission_path)
    chosen = choice.load()
    imported = user_code.imported_user_files() - already_imported
    workload, names = chosen.workload, chosen.batch_size_names

    batch_size = settings.global_batch_size or ask_batch_size(submission.get_batch_size, names)
    eval_batch_size = settings.eval_batch_size or workload.eval_batch_size
    if submission.get_eval_batch_size and not settings.eval_batch_size:
        eval_batch_size = ask_batch_size(submission.get_eval_batch_size, names)
    check_divisible("Batch size", batch_size, backend.device_count)
    check_divisible("Eval batch size", eval_batch_size, backend.device_count)

    factor = rules.load(settings.rules).budget_factor(settings.tuning_ruleset)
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
    rows = batch_size
    if isinstance(workload, Workload):
        rows = workload.rows_in_a_batch(batch_size, str(settings.data_dir))
    unit = "examples" if rows == batch_size else "shards"
    _check_train_step_flags(settings, rows // backend.device_count, unit)
    shims.adapt(workload)
    backend.prepare_loss(workload)
    sources = SourceFiles.after_import(submission_path, found, imported)
    return RunContext(
        data_identity=chosen.data_identity,
        workload_settings=chosen.settings,
        shims=shims,
        settings=settings,
        backend=backend,
        workload_name=choice.name,
        workload=workload,
        submission=submission,
        sources=sources,
        batch_size=batch_size,
        eval_batch_size=eval_batch_size,
        input_facts=chosen.input_facts,
        budget_sec=factor * workload.max_allowed_runtime_sec,
        unofficial=[reason for reason, applies in departures.items() if applies]
        + chosen.unofficial,
    )


def _check_train_step_flags(settings: Settings, rows_per_device: int, unit: str) -> None:
    parts = settings.micro_batches
    if (
        parts > 1 or settings.log_norms
    ) and f"algoperf.training.{settings.framework}" not in sys.modules:
        raise UsageError(
            "--micro_batches and --log_norms are for the train step of algoperf.training, and this "
            "submission has its own. Drop them."
        )
    if rows_per_device % parts:
        raise UsageError(
            f"--micro_batches={parts} does not divide the {rows_per_device} {unit} that a "
            "device has of each batch."
        )
