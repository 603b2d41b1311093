"""A suite's own settings. Each field is a key of a suite file, and a flag that beats it."""

import re
from dataclasses import dataclass
from pathlib import Path

from algoperf.errors import UsageError
from algoperf.fields import flag

# The runner's flags for each way to run a model.
FRAMEWORKS = {
    "pytorch": {"framework": "pytorch"},
    "jax": {"framework": "jax"},
    "xla": {"framework": "pytorch", "device": "xla", "spmd_sharding": "batch"},
    "xla_spatial": {"framework": "pytorch", "device": "xla", "spmd_sharding": "spatial"},
    "xla_mixed": {"framework": "pytorch", "device": "xla", "spmd_sharding": "batch,spatial"},
}

# The runner's flags that a suite sets for each job.
SET_BY_THE_SUITE = {
    "framework": "Use frameworks.",
    "spmd_sharding": "Use frameworks, which has xla, xla_spatial and xla_mixed.",
    "workload": "Use workloads.",
    "submission_path": "Use submissions.",
    "rng_seed": "Use seed.",
    **dict.fromkeys(("num_tuning_trials", "hparam_start_index", "hparam_end_index"), "Use trials."),
    **dict.fromkeys(
        ("experiment_dir", "experiment_name", "append_timestamp", "overwrite", "resume_last_run"),
        "A suite always goes on from what is in --experiment_dir; to start again, name another.",
    ),
    "json": "A job's results are in its summary.json.",
}

DEVICES = ("nodes", "gpus", "ranks", "tpu_type", "num_slices")  # Times depend on these.
PROGRAMS = ("python", "xla_python", "xpk_path")

_UNITS = {"d": 86400, "h": 3600, "m": 60, "min": 60, "s": 1}
_PART = re.compile(r"(\d{1,9}(?:\.\d{1,9})?) ?(d|h|min|m|s) ?")


@dataclass(frozen=True, kw_only=True)
class SuiteOptions:
    submissions: str | None = flag(
        None, "Separated by commas: the suite's entries, built-in algorithms or .py files."
    )
    workloads: str | None = flag(None, "The same for workloads.")
    frameworks: str = flag("pytorch", f"Separated by commas: {', '.join(FRAMEWORKS)}.")
    studies: int = flag(1, "Repeats of the whole search, each with its own seed.", minimum=1)
    trials: int = flag(1, "Points of the search in each study.", minimum=1)
    seed: int = flag(0, "Each study's seed derives from it.")
    time_limit: str | None = flag(
        None, "The wall time that a job may take over all its restarts, such as 90m or 14h."
    )
    max_restarts: int = flag(3, "How often a crashed or preempted job is resumed.", minimum=0)
    baseline: Path | None = flag(None, "A file from --save_baseline, to compare throughput with.")

    executor: str = flag("local", "Where the jobs run.", choices=("local", "slurm", "xpk"))
    parallel: int | None = flag(None, "The most jobs at once. If unset, all that fit.", minimum=1)
    python: str | None = flag(None, "The jobs' interpreter. If unset, this one, or XPK's python.")
    xla_python: str | None = flag(
        None, "That of XLA jobs. If unset, the one in a .venv-xla beside this environment, if any."
    )

    hardware: str | None = flag(None, "Values for the next seven, from `algoperf list`.")
    nodes: int = flag(1, "Slurm nodes for a job.", minimum=1)
    gpus: int | None = flag(
        None,
        "A job's GPUs on each node. If unset, one if this machine runs it and has any.",
        minimum=0,
    )
    cores: int | None = flag(
        None,
        "A job's cores on each node. If unset, one for each process, or its GPUs' share.",
        minimum=1,
    )
    ranks: int | None = flag(
        None, "A PyTorch job's processes on each node. If unset, one for each GPU.", minimum=1
    )
    memory_gib: int | None = flag(None, "What to ask Slurm for on each node.", minimum=1)
    tpu_type: str | None = flag(None, "Such as v4-8. On this machine, jobs then take turns.")
    num_slices: int = flag(1, "TPU slices for a job.", minimum=1)

    slurm_partition: str | None = flag(None, "Where to queue.")
    slurm_time: str | None = flag(
        None,
        "Of one allocation, before whose end a job saves itself and is requeued. If unset, "
        "time_limit, or else 24h.",
    )
    slurm_args: str | None = flag(None, "More for sbatch, as in '--account=lab --qos=high'.")

    cluster: str | None = flag(None, "XPK's cluster.")
    project: str | None = flag(None, "Its project.")
    zone: str | None = flag(None, "Its zone.")
    namespace: str | None = flag(None, "The Kubernetes namespace.")
    docker_image: str | None = flag(None, "The runner's image; see the Dockerfile.")
    priority: str = flag(
        "medium", "In XPK's queue.", choices=("very-low", "low", "medium", "high", "very-high")
    )
    xla_flags: str | None = flag(None, "For libtpu, or for the Pathways proxy.")
    xpk_path: str = flag("xpk", "The program.")
    xpk_args: str | None = flag(None, "More for creating a workload, as in '--spot'.")
    use_pathways: bool = flag(False, "Run under Pathways. If false, the next four do nothing.")
    pathways_runner_image: str | None = flag(None, "If unset, docker_image.")
    pathways_server_image: str | None = flag(None, "If unset, XPK's choice.")
    pathways_proxy_server_image: str | None = flag(None, "If unset, XPK's choice.")
    pathways_gcs_location: str | None = flag(
        None, "Pathways' scratch space. If unset, in a gs:// experiment_dir."
    )

    def __post_init__(self) -> None:
        for name in ("time_limit", "slurm_time"):
            if (text := getattr(self, name)) is not None and not seconds_in(text):
                raise UsageError(f"{name} is {text!r}, but needs units, as in 45s, 90m or 1h30m.")

    @property
    def time_limit_sec(self) -> float | None:
        return seconds_in(self.time_limit or "")


def seconds_in(duration: str) -> float | None:
    text = duration.strip().lower()
    if not text or _PART.sub("", text):
        return None
    return sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))
