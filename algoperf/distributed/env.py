"""Reads from the environment how this process was started: alone, or as one rank of several."""

import contextlib
import functools
import os
import re
import subprocess
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace

from algoperf.errors import UsageError

LOOPBACK = "127.0.0.1"
_TPU_PORT = 8479
_RANK_VARIABLE = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(TORCHELASTIC|SLURM_STEP)_.*"
)


@dataclass(frozen=True, kw_only=True)
class Launch:
    """This process's place among the ranks of a run. The defaults describe a single process."""

    launcher: str | None = None  # "torchrun", "srun", "TPU", or "variables" if set by hand.
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    host: str = LOOPBACK  # The host and port are rank 0's.
    port: int = 0
    job_id: str | None = None  # Stays the same when a launcher restarts the command.
    restarted: bool = False

    @property
    def bind_host(self) -> str:
        """Returns the address on which rank 0 listens: loopback, or "" for all interfaces.

        A host's own name often resolves to loopback, so listening on it would shut out other hosts.
        """
        return self.host if self.host.startswith("127.") else ""

    def export(self) -> None:
        """Sets the environment variables that torchrun would set, because submissions read them."""
        if self.launcher is None:
            return
        variables = {"RANK": self.rank, "WORLD_SIZE": self.size, "LOCAL_RANK": self.local_rank}
        variables["LOCAL_WORLD_SIZE"] = self.local_size
        os.environ.update({name: str(value) for name, value in variables.items()})
        os.environ.setdefault("MASTER_ADDR", self.host)
        os.environ.setdefault("MASTER_PORT", str(self.port))
        if self.local_size > 1:
            os.environ.setdefault("OMP_NUM_THREADS", "1")


def read_launch() -> Launch:
    """Returns the launch that the variables of torchrun, srun or a TPU pod describe, if any."""
    tasks, tpu_hosts = _int_variable("SLURM_STEP_NUM_TASKS", 1), _tpu_host_count()
    size = _int_variable("WORLD_SIZE", 0)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        launch = _from_variables("torchrun")
    elif tasks > 1 and size in (0, tasks):
        launch = _from_srun(tasks)
    elif tpu_hosts > 1 and not size:
        launch = _from_tpu_pod(tpu_hosts)
    elif size > 1 or "LOCAL_RANK" in os.environ:
        launch = _from_variables("variables")
    else:
        launch = Launch()
    if not 0 <= launch.rank < launch.size:
        raise UsageError(f"RANK is {launch.rank}, but must be below WORLD_SIZE, {launch.size}.")
    host = os.environ.get("MASTER_ADDR") or launch.host
    run_id = os.environ.get("TORCHELASTIC_RUN_ID", "none")
    return replace(
        launch,
        host=LOOPBACK if launch.local_size == launch.size or host == "localhost" else host,
        port=_int_variable("MASTER_PORT", launch.port),
        job_id=os.environ.get("SLURM_JOB_ID") or (None if run_id == "none" else run_id),
        restarted=_int_variable("TORCHELASTIC_RESTART_COUNT", 0)
        + _int_variable("SLURM_RESTART_COUNT", 0)
        > 0,
    )


def without_rank_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns an environment in which a child does not take itself for a rank of this launch."""
    return {name: value for name, value in variables.items() if not _RANK_VARIABLE.fullmatch(name)}


def _int_variable(name: str, default: int) -> int:
    """Returns an environment variable as a whole number, or `default` if it is unset or empty."""
    text = os.environ.get(name) or str(default)
    if not text.strip().isdecimal():
        raise UsageError(f"The environment variable {name} is {text!r}, not a whole number.")
    return int(text)


def _from_variables(launcher: str) -> Launch:
    """Reads RANK, WORLD_SIZE and the related variables, which torchrun or the user has set."""
    size = _int_variable("WORLD_SIZE", 1)
    required_names = ("RANK", "MASTER_ADDR", "MASTER_PORT")
    if size > 1 and (unset_names := [name for name in required_names if not os.environ.get(name)]):
        raise UsageError(
            f"WORLD_SIZE is {size}, so {', '.join(unset_names)} must be set too. Start the ranks "
            "with torchrun or srun, or unset WORLD_SIZE to run one process."
        )
    return Launch(
        launcher=launcher,
        rank=_int_variable("RANK", 0),
        size=size,
        local_rank=_int_variable("LOCAL_RANK", 0),
        local_size=_int_variable("LOCAL_WORLD_SIZE", 1),
    )


def _from_srun(tasks: int) -> Launch:
    """Reads Slurm's variables for a job step. Rank 0 is on the step's first node."""
    # Slurm writes "4(x2),3" for two nodes with 4 tasks each and one node with 3.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    per_node = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))] or [tasks]
    # A node list looks like "gpu[007-009,012],login1", whose first node is gpu007.
    first_nodes = re.split(r",(?![^\[]*\])", os.environ.get("SLURM_STEP_NODELIST", LOOPBACK))[0]
    host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", first_nodes)
    if len(per_node) > 1 and "SLURMD_NODENAME" in os.environ and not os.environ.get("MASTER_ADDR"):
        host = _slurm_node_address(host)
    step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
    return Launch(
        launcher="srun",
        rank=_int_variable("SLURM_PROCID", 0),
        size=tasks,
        local_rank=_int_variable("SLURM_LOCALID", 0),
        local_size=per_node[_int_variable("SLURM_NODEID", 0) % len(per_node)],
        host=host,
        # Every rank derives the same port, which is below the range of ephemeral ports.
        port=20000 + zlib.crc32(step.encode()) % 10000,
    )


@functools.cache
def _slurm_node_address(node: str) -> str:
    """Returns the address at which Slurm reaches a node, whose name need not be a host name.

    If scontrol does not tell, as in a container that lacks it, the name has to serve.
    """
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = ["scontrol", "show", "node", node]
        output = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
        if match := re.search(r"\bNodeAddr=(\S+)", output):
            return match[1]
    return node


def _tpu_host_count() -> int:
    """Returns the number of TPU hosts that each run a process. Under Pathways there is only one."""
    if "proxy" in os.environ.get("JAX_PLATFORMS", ""):
        return 1
    per_slice = os.environ.get("TPU_WORKER_HOSTNAMES", "").count(",") + 1
    return per_slice * _int_variable("MEGASCALE_NUM_SLICES", 1)


def _from_tpu_pod(hosts: int) -> Launch:
    """Reads the variables that GKE, and therefore XPK, sets on each host of a TPU pod."""
    names = os.environ.get("TPU_WORKER_HOSTNAMES", "").split(",")
    coordinator = os.environ.get("MEGASCALE_COORDINATOR_ADDRESS") or names[0]
    return Launch(
        launcher="TPU",
        rank=_int_variable("MEGASCALE_SLICE_ID", 0) * len(names)
        + _int_variable("TPU_WORKER_ID", 0),
        size=hosts,
        host=coordinator.partition(":")[0],
        port=_TPU_PORT,
    )
