"""Defines the settings of a suite as a whole, as opposed to the flags of its jobs."""

import re
from dataclasses import dataclass
from pathlib import Path

from algoperf.errors import UsageError
from algoperf.fields import flag
from algoperf.runner.settings import MAX_PROCESSES

# Each name that `frameworks` can hold stands for these flags of `algoperf run`.
FRAMEWORKS = {
    "pytorch": {"framework": "pytorch"},
    "jax": {"framework": "jax"},
    "xla": {"framework": "pytorch", "device": "xla", "spmd_sharding": "batch"},
    "xla_spatial": {"framework": "pytorch", "device": "xla", "spmd_sharding": "spatial"},
    "xla_mixed": {"framework": "pytorch", "device": "xla", "spmd_sharding": "batch,spatial"},
}

# A user cannot give a suite these flags of `algoperf run`. Each maps to advice for the error.
SET_BY_THE_SUITE = {
    "framework": "Use frameworks instead.",
    "spmd_sharding": "Use frameworks instead, with xla, xla_spatial or xla_mixed.",
    "workload": "Use workloads instead.",
    "submission_path": "Use submissions instead.",
    "rng_seed": "Use seed instead.",
    **dict.fromkeys(
        ("num_tuning_trials", "hparam_start_index", "hparam_end_index"), "Use trials instead."
    ),
    "skip_points": "Use points instead.",
    "source_hash": "The suite computes it from the job's files.",
    **dict.fromkeys(
        ("experiment_dir", "experiment_name", "append_timestamp", "overwrite", "resume_last_run"),
        "A suite names its own folders, and always resumes what is in --experiment_dir. To start "
        "afresh, pass another --experiment_dir.",
    ),
    "json": "A job's results are in its summary.json.",
}

# Times compare only between jobs that agree on these options.
DEVICE_OPTIONS = ("nodes", "gpus", "ranks", "tpu_type", "num_slices")
# These options name programs. In a suite file, a path in one is relative to the file.
PROGRAMS = ("python", "xla_python", "xpk_path")

_UNITS = {"d": 86400, "h": 3600, "m": 60, "min": 60, "s": 1}
_PART = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?(d|h|min|m|s) ?")


@dataclass(frozen=True, kw_only=True)
class SuiteOptions:
    """What a suite runs and where. Each field is a key of a suite file, and also a flag.

    A flag takes precedence over the file.
    """

    submissions: str | None = flag(
        None,
        "The submissions to run, separated by commas. Each is an entry of the suite, a built-in "
        "algorithm or a .py file.",
    )
    workloads: str | None = flag(
        None,
        "The workloads to run, separated by commas. Each is an entry of the suite, a built-in "
        "workload or a .py file.",
    )
    frameworks: str = flag(
        "pytorch", f"The frameworks to run in, separated by commas, from {', '.join(FRAMEWORKS)}."
    )
    studies: int = flag(
        1,
        "How many times to repeat the whole hyperparameter search, each time with a new seed.",
        minimum=1,
    )
    trials: int = flag(1, "How many sets of hyperparameters to try in each study.", minimum=1)
    points: str = flag(
        "same",
        "Whether each study tries the same sets of hyperparameters from a search space of ranges, "
        "or is dealt different ones, as the benchmark's rules are written. Every study tries the "
        "same sets from a search space that is a list.",
        choices=("same", "dealt"),
    )
    seed: int = flag(0, "The seed from which each study's own seed is derived.", is_seed=True)
    by: str = flag(
        "time",
        "What the suite's leaderboard ranks by, as in `algoperf score`: the seconds or the steps "
        "to the target, or the best validation value.",
        choices=("time", "steps", "best"),
    )
    score_only: bool = flag(
        False,
        "Do only the work that a score by time needs. This sets --stop_beaten_trials, "
        "--validation_only and --nosave_intermediate_checkpoints for each job, unless the suite or "
        "a flag says otherwise. Such results are unofficial, since they have no train or test "
        "evals.",
    )
    time_limit: str | None = flag(
        None, "The wall time that a job may take over all its restarts, such as 90m or 14h."
    )
    max_restarts: int = flag(
        3,
        "How many times a crashed or preempted job is resumed before it counts as failed. A job "
        "that ends with the same error twice is not resumed again.",
        minimum=0,
    )
    baseline: Path | None = flag(
        None,
        "A file that --save_baseline wrote. A `throughput` expectation compares each job with it.",
    )

    executor: str = flag(
        "local",
        "Where the jobs run: on this machine, on a Slurm cluster, or on TPUs through XPK.",
        choices=("local", "slurm", "xpk"),
    )
    parallel: int | None = flag(
        None, "The most jobs to run at once. If unset, as many as fit.", minimum=1
    )
    python: str | None = flag(
        None,
        "The Python interpreter that runs the jobs. If unset, the current one, or under XPK the "
        "image's `python`.",
    )
    xla_python: str | None = flag(
        None,
        "The Python interpreter for torch_xla jobs. If unset, --python, or else the one in a "
        ".venv-xla folder beside the current environment, if there is one.",
    )

    hardware: str | None = flag(
        None,
        "A preset, such as 4xA100 or v4-8, that sets --gpus or --tpu_type for each job. `algoperf "
        "list` shows the presets.",
    )
    nodes: int = flag(1, "The number of Slurm nodes for each job.", minimum=1)
    gpus: int | None = flag(
        None,
        "The number of GPUs that a job gets on each node. If unset, a local job gets one if this "
        "machine has any, and a Slurm job gets none.",
        minimum=0,
        maximum=MAX_PROCESSES,
    )
    cores: int | None = flag(
        None,
        "The number of cores that a job gets on each node. If unset, one for each process. A job "
        "with GPUs then gets an equal share of this machine's cores, or on Slurm 8 for each GPU.",
        minimum=1,
        maximum=MAX_PROCESSES,
    )
    ranks: int | None = flag(
        None,
        "The number of processes that a PyTorch job starts on each node. If unset, one for each "
        "GPU.",
        minimum=1,
        maximum=MAX_PROCESSES,
    )
    memory_gib: int | None = flag(
        None, "The memory, in GiB, to request from Slurm on each node of a job.", minimum=1
    )
    tpu_type: str | None = flag(
        None,
        "The type of TPU for each job, such as v4-8. If it is set, local jobs run one at a time.",
    )
    num_slices: int = flag(1, "The number of TPU slices for each job.", minimum=1)

    slurm_partition: str | None = flag(None, "The Slurm partition to submit the jobs to.")
    slurm_time: str | None = flag(
        None,
        "The length of one Slurm allocation, such as 12h. Shortly before it ends, a job writes a "
        "checkpoint and is requeued. If unset, --time_limit, or else 24h.",
    )
    slurm_args: str | None = flag(
        None, "Extra arguments for sbatch, as in '--account=lab --qos=high'."
    )

    cluster: str | None = flag(None, "The Kubernetes cluster that XPK submits the jobs to.")
    project: str | None = flag(None, "The Google Cloud project of the XPK cluster.")
    zone: str | None = flag(None, "The Google Cloud zone of the XPK cluster.")
    namespace: str | None = flag(None, "The Kubernetes namespace for XPK's jobs.")
    docker_image: str | None = flag(
        None, "The container image in which XPK runs each job. Build it from algoperf's Dockerfile."
    )
    priority: str = flag(
        "medium",
        "The priority of the jobs in XPK's queue.",
        choices=("very-low", "low", "medium", "high", "very-high"),
    )
    xla_flags: str | None = flag(
        None,
        "XLA flags for XPK's jobs, separated by spaces. They go to libtpu, or under Pathways to "
        "its proxy server.",
    )
    xpk_path: str = flag("xpk", "The name or path of the xpk program.")
    xpk_args: str | None = flag(None, "Extra arguments for `xpk workload create`, as in '--spot'.")
    use_pathways: bool = flag(
        False,
        "Run XPK's jobs under Pathways, which needs JAX. If false, the --pathways_* flags have no "
        "effect.",
    )
    pathways_runner_image: str | None = flag(
        None, "The container image that runs a job under Pathways. If unset, --docker_image."
    )
    pathways_server_image: str | None = flag(
        None, "The container image of the Pathways server. If unset, XPK chooses one."
    )
    pathways_proxy_server_image: str | None = flag(
        None, "The container image of the Pathways proxy server. If unset, XPK chooses one."
    )
    pathways_gcs_location: str | None = flag(
        None,
        "A gs:// URL for Pathways' scratch files. If unset, _suite/pathways in --experiment_dir, "
        "which must then be a gs:// URL.",
    )

    def __post_init__(self) -> None:
        for name in ("time_limit", "slurm_time"):
            if (text := getattr(self, name)) is not None and not seconds_in(text):
                raise UsageError(f"{name} is {text!r}, but needs units, as in 45s, 90m or 1h30m.")

    @property
    def time_limit_sec(self) -> float | None:
        return seconds_in(self.time_limit or "")


def seconds_in(duration: str) -> float | None:
    """Returns the seconds in a duration such as "1h30m", or None if it is not one."""
    text = duration.strip().lower()
    if not text or _PART.sub("", text):
        return None
    return sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))
