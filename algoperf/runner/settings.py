"""Defines a run's settings. Each field is a flag, and docs/flags.md is made from their help."""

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

MAX_PROCESSES = 10_000  # The limit on any count of threads, processes or cores on one machine.
_MAX_BATCH_SIZE = 10**9
_MAX_WAIT_SEC = 10**9  # The system's timers overflow not far above this.


@dataclass(frozen=True, kw_only=True)
class InputSettings:
    """Holds the flags that say where the data is and how to read it.

    Only the two folders can change what is in a batch. The other flags affect speed and memory.
    """

    data_dir: Path | str = flag(
        Path(DEFAULT_DATA_DIR),
        "Read the data set from this folder, or from a gs:// or s3:// URL.",
        url=True,
    )
    imagenet_v2_data_dir: Path | str | None = flag(
        None,
        "Read ImageNet's test split, ImageNet-v2, from this folder or URL. If unset, it is "
        "looked for in --data_dir.",
        url=True,
    )
    preset: str | None = flag(
        None,
        "Take --input_workers, --prefetch_batches and --transfer_threads from a preset: a name "
        "from `algoperf list`, or a JSON file. A flag that you pass overrides the preset.",
    )
    input_workers: int | None = flag(
        None,
        "Load examples on this many threads, or in the training loop itself if 0. When Pillow "
        "decodes images, each thread also gets a worker process. If unset, it is one less than "
        "the CPU cores that this process may use.",
        minimum=0,
        maximum=MAX_PROCESSES,
    )
    prefetch_batches: int | None = flag(
        None,
        "Load this many batches ahead of the training step. If unset, it is 2.",
        minimum=1,
        maximum=10_000,
    )
    transfer_threads: int | None = flag(
        None,
        "Copy batches to the device on this many threads. If unset, it is 1.",
        minimum=1,
        maximum=MAX_PROCESSES,
    )
    decoder: str = flag(
        "auto",
        "Decode images with algoperf's faster C extension (kernel) or with Pillow. Both give the "
        "same bytes, and auto uses the C extension if it is built.",
        choices=("auto", "kernel", "pillow"),
    )
    cache_dir: Path | None = flag(
        None,
        "Keep file listings, decoded eval images and copies of a bucket's files in this folder. "
        "If unset, it is ~/.cache/algoperf.",
    )
    disk_cache_gib: int | None = flag(
        None,
        "Keep up to this many GiB of a bucket's files on the local disk. If unset, the limit is "
        "half of the disk when you pass --cache_dir, and otherwise nothing is kept.",
        minimum=0,
    )
    eval_cache_gib: int | None = flag(
        None,
        "Keep up to this many GiB of decoded eval images in memory, and the rest on disk. If "
        "unset, the limit is a quarter of this process's share of the memory, and at most 16.",
        minimum=0,
    )
    bucket_timeout_sec: int = flag(
        20,
        "Retry a request to a bucket after this many seconds in which no data has moved, and give "
        "up when it has failed for twice as long.",
        minimum=1,
        maximum=_MAX_WAIT_SEC,
    )


@dataclass(frozen=True, kw_only=True)
class DataSettings(InputSettings):
    """Adds the flags that choose a workload, for commands that read its data."""

    workload: str = flag(
        REQUIRED,
        "Use this workload, which is a model with its data set and target. Give a name from "
        "`algoperf list`, or the .py file of your own workload.",
    )
    workload_config: str | None = flag(
        None,
        "Override the workload's settings, such as its model size or time budget, with JSON text "
        "or a JSON file. The word tiny selects a very small model for quick tests.",
    )

    def as_run(self, **overrides: Any) -> "Settings":
        """Returns these flags as a run's full settings, with placeholders for the required ones.

        This lets a command such as `bench input` use part of the runner. `overrides` sets any other
        field.
        """
        placeholders: dict[str, Any] = {
            "framework": "pytorch",
            "submission_path": "nadamw",
            "experiment_dir": Path(),
            "experiment_name": "unused",
        }
        names = {field.name for field in dataclasses.fields(Settings)}
        shared = {name: value for name, value in vars(self).items() if name in names}
        return Settings(**placeholders | shared | overrides)


@dataclass(frozen=True, kw_only=True)
class Settings(DataSettings):
    """Holds all the flags of `algoperf run`, and refuses contradictory combinations."""

    framework: str = flag(
        REQUIRED,
        "Name the framework that the submission is written for.",
        choices=tuple(FRAMEWORKS),
    )
    submission_path: str = flag(
        REQUIRED,
        "Train with this submission, which is the algorithm under test. Give a .py file, a "
        "folder with a submission.py, or a built-in algorithm from `algoperf list`.",
    )
    experiment_dir: Path | str = flag(
        REQUIRED, "Write the results below this folder, or below a gs:// or s3:// URL.", url=True
    )
    experiment_name: str = flag(
        REQUIRED,
        "Put this run's results in this subfolder of --experiment_dir, such as nadamw/study_0.",
    )

    # Tuning.
    tuning_ruleset: str = flag(
        "external",
        "Choose how the submission is tuned. With external, each trial gets its hyperparameters "
        "from a search space. With self, there is one trial, with no hyperparameters and a "
        "larger time budget.",
        choices=("external", "self"),
    )
    tuning_search_space: Path | None = flag(
        None,
        "Draw each trial's hyperparameters from this JSON file, which has a list of settings or "
        "a range for each hyperparameter. If unset, a built-in algorithm uses its own search "
        "space, and any other the tuning_search_space.json in its folder or in the one above.",
    )
    hparams: str | None = flag(
        None,
        "Use this one set of hyperparameters, given as JSON text or a JSON file, in place of "
        "--tuning_search_space.",
    )
    num_tuning_trials: int = flag(
        1,
        "Draw this many sets of hyperparameters from the search space, and run a trial for each.",
        minimum=1,
    )
    skip_points: int = flag(
        0,
        "Skip this many points of the search space, so that trial 1 gets the one after them. Use "
        "it to give each study different points.",
        minimum=0,
    )
    hparam_start_index: int | None = flag(
        None,
        "Skip the trials before this index, which counts from 0. Use it with --hparam_end_index "
        "to divide a search among several jobs. If unset, none is skipped.",
        minimum=0,
    )
    hparam_end_index: int | None = flag(
        None,
        "Run only the trials before this index, which counts from 0. If unset, the run continues "
        "to the last trial.",
        minimum=0,
    )
    rng_seed: int | None = flag(
        None,
        "Seed the run's randomness with this integer. If unset, a random seed is drawn and "
        "recorded with the results.",
        is_seed=True,
    )
    rules: str = flag(
        rules.DEFAULT_VERSION,
        "Use the targets and time budgets of this version of the benchmark's rules.",
        choices=rules.VERSIONS,
    )

    # The submission.
    micro_batches: int = flag(
        1,
        "Save memory by splitting each batch into this many parts and accumulating their "
        "gradients. It works for built-in algorithms and for optimizers wrapped with "
        "algoperf.training.",
        minimum=1,
    )
    log_every_steps: int | None = flag(
        None,
        "Log the training loss, the gradient's norm and the learning rate at each multiple of this "
        "many steps. Each row makes the host wait for the device. If unset, JAX logs every 100 "
        "steps, and PyTorch the first 100 and then every 500. It works for built-in algorithms "
        "and for optimizers wrapped with algoperf.training.",
        minimum=1,
    )
    log_norms: bool = flag(
        False,
        "Also log the norms of the update and of the parameters, and all three norms for each "
        "group of layers. It works for built-in algorithms and for optimizers wrapped with "
        "algoperf.training.",
    )
    source_hash: str | None = flag(
        None,
        "Refuse to run unless the submission, the workload's file and the search space still have "
        "this hash. A suite sets it for each job, so that an edit cannot mix two versions of the "
        "code. If unset, nothing is compared.",
    )
    jax_convention: str = flag(
        "auto",
        "Lay out a JAX submission's arrays for jit, as AlgoPerf v0.6 does, or for pmap, as v0.5 "
        "does. With auto, the submission's source code decides.",
        choices=("auto", "jit", "pmap"),
    )

    # Departures from the rules, and when a trial ends.
    fake_data: bool = flag(
        False, "Train on random noise of the right shapes, so that no data set is needed."
    )
    global_batch_size: int | None = flag(
        None,
        "Train on this many examples in each step, summed over all devices. If unset, the "
        "submission's get_batch_size decides, as the rules require.",
        minimum=1,
        maximum=_MAX_BATCH_SIZE,
    )
    eval_batch_size: int | None = flag(
        None,
        "Evaluate this many examples at a time, summed over all devices. If unset, the "
        "submission's get_eval_batch_size or else the workload decides.",
        minimum=1,
        maximum=_MAX_BATCH_SIZE,
    )
    max_global_steps: int | None = flag(
        None,
        "End each trial after this many steps, with a final eval. If unset, there is no limit on "
        "steps, only on time.",
        minimum=1,
    )
    eval_every_steps: int | None = flag(
        None,
        "Evaluate after step 1 and then at each multiple of this many steps. If unset, evals "
        "follow the workload's period in seconds, as the rules require.",
        minimum=1,
    )
    skip_evals: bool = flag(
        False, "Never evaluate the model, and never call the submission's prepare_for_eval."
    )
    validation_only: bool = flag(
        False,
        "Evaluate only the validation split, and stop at its target without waiting for the test "
        "target.",
    )
    stop_at_target: bool = flag(
        True,
        "End a trial once it has reached its validation and test targets. If false, it keeps "
        "training after that.",
    )
    stop_on_divergence: bool = flag(
        False, "End a trial as soon as an eval's result is NaN or infinite."
    )
    stop_beaten_trials: bool = flag(
        False,
        "End a trial once another one of its study has reached the target so soon that this one "
        "cannot be the best, and run likely winners first. The score by time stays the same. To "
        "finish such a trial later, resume it without this flag.",
    )

    # The device.
    device: str = flag(
        "auto",
        "Train on this kind of device. With auto, that is a GPU if there is one, or a TPU under "
        "JAX, and otherwise the CPU. Choose xla to run PyTorch through torch_xla, as a TPU "
        "requires.",
        choices=("auto", "cpu", "cuda", "xla"),
    )
    spmd_sharding: str | None = flag(
        None,
        "Under --device=xla, divide each batch among the devices by example (batch), by image "
        "rows and columns (spatial), or by both (batch,spatial). If unset, it is batch.",
    )
    precision: str = flag(
        "float32",
        "Run the model's arithmetic in this type. Parameters and logits stay in float32 either "
        "way, and bfloat16 departs from the rules.",
        choices=("float32", "bfloat16"),
    )
    deterministic: bool = flag(
        False,
        "Use only deterministic kernels on an accelerator, so that a run repeats bit for bit. "
        "This can be slower.",
    )
    torch_compile: bool | None = flag(
        None,
        "Compile a PyTorch model and its loss with torch.compile. If unset, it is on for CUDA "
        "and off for a CPU.",
    )
    set_pytorch_max_split_size: bool = flag(
        False,
        "Reduce the fragmentation of GPU memory by setting PYTORCH_CUDA_ALLOC_CONF to "
        "max_split_size_mb:256, unless that variable is already set.",
    )

    # Checkpoints.
    save_checkpoints: bool = flag(
        True,
        "Write a checkpoint after each eval, when a signal stops the run, and when a trial ends. "
        "If false, an interrupted trial has to start again from step 0.",
    )
    save_intermediate_checkpoints: bool = flag(
        True, "Keep every checkpoint of a trial. If false, only the newest is kept."
    )
    checkpoint_period_sec: int = flag(
        600,
        "Also write a checkpoint whenever the submission has trained for this many seconds "
        "without one.",
        minimum=1,
    )
    checkpoint_every_steps: int | None = flag(
        None,
        "Write a checkpoint at each multiple of this many steps. If unset, checkpoints follow "
        "the evals and --checkpoint_period_sec.",
        minimum=1,
    )
    resume_last_run: bool | None = flag(
        None,
        "Continue an earlier run in the same folder: keep its finished trials, and resume the "
        "others from their checkpoints. An automatic restart by torchrun or Slurm resumes even "
        "without this flag.",
    )
    watchdog_sec: int = flag(
        600,
        "Log the stack of every thread after this many seconds without progress, to show where a "
        "run hangs. 0 turns this off.",
        minimum=0,
        maximum=_MAX_WAIT_SEC,
    )

    # Output.
    overwrite: bool = flag(
        False,
        "Delete any earlier results of the trials that this command runs. Without this flag or "
        "--resume_last_run, the command refuses to run a trial that already has results.",
    )
    append_timestamp: bool = flag(
        False, "Add the date and time to --experiment_name, so that each run gets a new folder."
    )
    use_wandb: bool = flag(False, "Also send every logged scalar to Weights & Biases.")
    profile: bool = flag(
        False, "At the end, log a table of the time spent in each part of the training loop."
    )
    capture_jax_trace: bool = flag(
        False,
        "Record a JAX run with JAX's profiler, and write the trace to traces/ beside the trials' "
        "folders.",
    )
    trace_steps: str | None = flag(
        None,
        "Record a range of steps with the framework's profiler, and write the trace to traces/. "
        "For example, 10:15 records steps 10 to 14, counted from 0.",
    )
    xla_metrics_report: bool = flag(
        False,
        "Under --device=xla, have each process log torch_xla's metrics report after each trial.",
    )
    json: bool = flag(False, "Print the trials' summaries as JSON, in place of the closing tables.")

    # These are accepted so that command lines written for the reference still run.
    pytorch_eval_num_workers: int = flag(
        0,
        "This flag has no effect, because evals use --input_workers. It is accepted so that "
        "command lines for MLCommons' implementation still run.",
        minimum=0,
    )
    librispeech_tokenizer_vocab_path: str = flag(
        "",
        "Pass this path to a workload of your own as tokenizer_vocab_path. The built-in "
        "LibriSpeech workloads do not need it: their prepared data has its own tokenizer, and "
        "they refuse a different one.",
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
        """Returns the words of --spmd_sharding: "batch", "spatial" or both."""
        return frozenset(word.strip() for word in (self.spmd_sharding or "batch").split(","))

    @property
    def traced_steps(self) -> range:
        """Returns the steps that --trace_steps names, or none if it is unset or malformed."""
        match = re.fullmatch(r"(\d{1,18})\s*[:,-]\s*(\d{1,18})", self.trace_steps or "")
        return range(int(match[1]), int(match[2])) if match else range(0)

    def _conflicts(self) -> list[tuple[object, str]]:
        """Returns pairs of a condition and the error message to give if the condition is true."""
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
                self.skip_points and (self.self_tuning or self.hparams),
                "--skip_points needs a search space, and this run has none. Drop it.",
            ),
            (
                self.skip_evals and self.stop_on_divergence,
                "--stop_on_divergence looks at the results of evals, which --skip_evals turns "
                "off. Drop one of the two.",
            ),
            (
                self.skip_evals and self.stop_beaten_trials,
                "--stop_beaten_trials looks at the results of evals, which --skip_evals turns "
                "off. Drop one of the two.",
            ),
            (
                self.device == "xla" and self.framework != "pytorch",
                "--device=xla is only for PyTorch. JAX finds a TPU with --device=auto.",
            ),
            (
                self.device == "xla" and not self.sharding <= {"batch", "spatial"},
                f"--spmd_sharding={self.spmd_sharding} must be batch, spatial or batch,spatial.",
            ),
            (
                self.trace_steps and not self.traced_steps,
                f"--trace_steps={self.trace_steps} must be START:STOP with START below STOP, such "
                "as 10:15. Steps count from 0, and STOP itself is not traced.",
            ),
            (
                self.trace_steps and self.capture_jax_trace and self.framework == "jax",
                "--capture_jax_trace traces every step, and --trace_steps only some. Drop one of "
                "the two.",
            ),
        ]
