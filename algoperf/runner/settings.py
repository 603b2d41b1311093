"""The settings of a run. Each field is a flag, and docs/flags.md is made from this file."""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoperf import rules
from algoperf.backends import FRAMEWORKS
from algoperf.errors import UsageError
from algoperf.fields import REQUIRED, flag
from algoperf.workloads.task import DEFAULT_DATA_DIR


@dataclass(frozen=True, kw_only=True)
class PlaceSettings:
    """Where the data is, and how to read it. None of these but the first two can change a batch."""

    data_dir: Path | str = flag(
        Path(DEFAULT_DATA_DIR), "The data set: a folder, or a gs:// or s3:// URL.", url=True
    )
    imagenet_v2_data_dir: Path | str | None = flag(
        None, "Where the test split is, if not in data_dir.", url=True
    )
    preset: str | None = flag(
        None, "Values for the next three flags: a name from `algoperf list`, or a JSON file."
    )
    input_workers: int | None = flag(
        None,
        "Threads that load images, each with a process if Pillow decodes. If unset, this rank's "
        "cores less one. 0 loads in the training loop.",
        minimum=0,
    )
    prefetch_batches: int | None = flag(None, "Batches to load ahead. If unset, 2.", minimum=1)
    transfer_threads: int | None = flag(
        None, "Threads that send batches to the device. If unset, 1.", minimum=1
    )
    decoder: str = flag(
        "auto",
        "auto takes the C kernel if it is built. Both give the same bytes.",
        choices=("auto", "kernel", "pillow"),
    )
    cache_dir: Path | None = flag(
        None, "For indexes, eval crops and a bucket's objects. If unset, ~/.cache/algoperf."
    )
    disk_cache_gib: int | None = flag(
        None,
        "The most that is kept of buckets' objects. If unset, half of the disk when cache_dir is "
        "given, and else 0.",
        minimum=0,
    )
    eval_cache_gib: int | None = flag(
        None,
        "Memory for decoded eval crops; the rest go to disk. If unset, a quarter of this rank's "
        "memory, up to 16.",
        minimum=0,
    )
    bucket_timeout_sec: int = flag(20, "A read that is silent for so long is repeated.", minimum=1)


@dataclass(frozen=True, kw_only=True)
class DataSettings(PlaceSettings):
    workload: str = flag(
        REQUIRED, "A name from `algoperf list`, or a workload of your own as path/to/file.py."
    )
    workload_config: str | None = flag(
        None, "tiny, or JSON text or a file that overrides the workload's settings."
    )

    def as_run(self, **more: Any) -> "Settings":
        """For a command that uses part of the runner, and has some of its flags."""
        unused = {"framework": "pytorch", "submission_path": "nadamw", "experiment_name": "unused"}
        names = {field.name for field in dataclasses.fields(Settings)}
        ours = {name: value for name, value in vars(self).items() if name in names}
        return Settings(**{"experiment_dir": Path(), **unused, **ours, **more})


@dataclass(frozen=True, kw_only=True)
class Settings(DataSettings):
    framework: str = flag(REQUIRED, "The submission's framework.", choices=tuple(FRAMEWORKS))
    submission_path: str = flag(
        REQUIRED, "A .py file, a folder with a submission.py, or a built-in algorithm."
    )
    experiment_dir: Path | str = flag(
        REQUIRED, "The root of the results: a folder, or a gs:// or s3:// URL.", url=True
    )
    experiment_name: str = flag(REQUIRED, "A folder under that root, such as nadamw/study_0.")

    # Tuning.
    tuning_ruleset: str = flag(
        "external",
        "Tune over a search space, or run once with no hyperparameters and a larger budget.",
        choices=("external", "self"),
    )
    tuning_search_space: Path | None = flag(
        None, "A JSON file of points or ranges. A built-in algorithm brings its own."
    )
    hparams: str | None = flag(
        None, "One point, as JSON text or a file, in place of a search space."
    )
    num_tuning_trials: int = flag(1, "How many points to draw.", minimum=1)
    hparam_start_index: int | None = flag(None, "The first point to run, from 0.", minimum=0)
    hparam_end_index: int | None = flag(None, "The point before which to stop.", minimum=0)
    rng_seed: int | None = flag(None, "Any integer. If unset, one is drawn and recorded.")
    rules: str = flag(rules.DEFAULT_VERSION, "The version of the rules.", choices=rules.VERSIONS)

    # The submission.
    micro_batches: int = flag(
        1,
        "Built-in and wrapped algorithms take each batch in so many parts, to save memory.",
        minimum=1,
    )
    log_norms: bool = flag(False, "They also log the norms of the update and the parameters.")
    jax_convention: str = flag(
        "auto",
        "How a JAX submission gets its arrays: for jit as in v0.6, or for pmap as in v0.5. auto "
        "reads its files.",
        choices=("auto", "jit", "pmap"),
    )

    # Departures from the rules, and other ways to end sooner.
    fake_data: bool = flag(False, "Use noise of the right shapes, and no data set.")
    global_batch_size: int | None = flag(None, "Overrides the submission's batch size.", minimum=1)
    eval_batch_size: int | None = flag(None, "Overrides the eval batch size.", minimum=1)
    max_global_steps: int | None = flag(
        None, "Stop after this many steps, with a last eval.", minimum=1
    )
    eval_every_steps: int | None = flag(
        None, "Evaluate after step 1 and each multiple of this, not by the clock.", minimum=1
    )
    skip_evals: bool = flag(False, "Never evaluate, nor call prepare_for_eval.")
    validation_only: bool = flag(
        False, "Evaluate only the validation split, and stop at its target."
    )
    stop_at_target: bool = flag(True, "If false, train on after the targets have been reached.")
    stop_on_divergence: bool = flag(False, "End a trial at an eval that is NaN or infinite.")

    # The device.
    device: str = flag(
        "auto",
        "auto takes a GPU, or for JAX a TPU, if there is one. xla is PyTorch through torch_xla.",
        choices=("auto", "cpu", "cuda", "xla"),
    )
    spmd_sharding: str | None = flag(
        None,
        "How --device=xla splits a batch among the devices: batch, spatial or batch,spatial. If "
        "unset, batch.",
    )
    precision: str = flag(
        "float32",
        "Of the model's arithmetic. Parameters and logits are always float32.",
        choices=("float32", "bfloat16"),
    )
    deterministic: bool = flag(False, "Use only accelerator kernels that repeat bit for bit.")
    torch_compile: bool | None = flag(
        None, "Compile the PyTorch model and loss. If unset, on for CUDA and off for a CPU."
    )
    set_pytorch_max_split_size: bool = flag(
        False, "Set PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:256, unless you have set it."
    )

    # Checkpoints.
    save_checkpoints: bool = flag(True, "Write them: after each eval, on a signal and at the end.")
    save_intermediate_checkpoints: bool = flag(True, "If false, keep only the newest.")
    checkpoint_period_sec: int = flag(
        600, "Also write one after so much submission time without one.", minimum=1
    )
    checkpoint_every_steps: int | None = flag(
        None, "Write one at each multiple of this, not after evals or by the clock.", minimum=1
    )
    resume_last_run: bool | None = flag(
        None, "Keep the trials that finished, and go on with the others from their checkpoints."
    )
    watchdog_sec: int = flag(
        600, "Log every thread's stack after so long without progress. 0 is never.", minimum=0
    )

    # Output.
    overwrite: bool = flag(False, "First delete the records of the trials that this launch runs.")
    append_timestamp: bool = flag(False, "Add the date and time to the experiment name.")
    use_wandb: bool = flag(False, "Mirror all scalars to Weights & Biases.")
    profile: bool = flag(False, "Log a table of the time in each part of the loop, at the end.")
    capture_jax_trace: bool = flag(
        False, "Write a JAX profiler trace to traces/, beside the trials."
    )
    trace_steps: str | None = flag(
        None, "Trace these steps, such as 10:15, with the framework's profiler, to traces/."
    )
    xla_metrics_report: bool = flag(False, "Log torch_xla's metrics on each rank after a trial.")
    json: bool = flag(False, "Print the trials' summaries as JSON, in place of the closing table.")

    # Accepted so that existing command lines run.
    pytorch_eval_num_workers: int = flag(0, "No effect: evals use input_workers.", minimum=0)
    librispeech_tokenizer_vocab_path: str = flag(
        "",
        "Not needed: prepared LibriSpeech holds its tokenizer, and another is refused. A workload "
        "of your own gets it as tokenizer_vocab_path.",
    )

    def __post_init__(self) -> None:
        for is_wrong, message in self._conflicts():
            if is_wrong:
                raise UsageError(message)

    @property
    def self_tuning(self) -> bool:
        return self.tuning_ruleset == "self"

    @property
    def sharding(self) -> frozenset[str]:
        return frozenset(word.strip() for word in (self.spmd_sharding or "batch").split(","))

    @property
    def traced_steps(self) -> range:
        match = re.fullmatch(r"(\d{1,18})\s*[:,-]\s*(\d{1,18})", self.trace_steps or "")
        return range(int(match[1]), int(match[2])) if match else range(0)

    def _conflicts(self) -> list[tuple[object, str]]:
        name = Path(self.experiment_name)
        return [
            (
                name.is_absolute() or ".." in name.parts,
                f"--experiment_name={name} must be a path below --experiment_dir, with no '..'.",
            ),
            (
                self.self_tuning and (self.tuning_search_space or self.hparams),
                "--tuning_ruleset=self takes no hyperparameters. Drop --tuning_search_space and "
                "--hparams, or use --tuning_ruleset=external.",
            ),
            (
                self.tuning_search_space and self.hparams,
                "--hparams takes the place of --tuning_search_space; give only one of them.",
            ),
            (
                self.skip_evals and self.stop_on_divergence,
                "--stop_on_divergence acts on evals, so it cannot be used with --skip_evals.",
            ),
            (
                self.device == "xla" and self.framework != "pytorch",
                "--device=xla is PyTorch through torch_xla. JAX finds a TPU with --device=auto.",
            ),
            (
                self.device == "xla" and not self.sharding <= {"batch", "spatial"},
                f"--spmd_sharding={self.spmd_sharding} must be batch, spatial or batch,spatial.",
            ),
            (
                self.trace_steps and not self.traced_steps,
                f"--trace_steps={self.trace_steps} must be the first step and the one before which "
                "to stop, counted from 0, such as 10:15.",
            ),
            (
                self.trace_steps and self.capture_jax_trace and self.framework == "jax",
                "--capture_jax_trace traces every step; drop it, or --trace_steps.",
            ),
        ]
