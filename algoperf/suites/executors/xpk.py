"""Runs jobs on a TPU cluster through the xpk program, with or without Pathways.

XPK calls each job a "workload". In this module the word mostly has that meaning.
"""

import hashlib
import os
import re
import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from algoperf.errors import UsageError
from algoperf.records.suite_folder import SuiteFolder
from algoperf.storage import client
from algoperf.suites.executors.base import (
    Executor,
    JobState,
    StartedJobs,
    output_of,
    quote,
    require_program,
    with_variables,
)
from algoperf.suites.options import SuiteOptions
from algoperf.suites.plan import Job

# XPK allows 40 characters, but Pathways and super-slicing add to a name, and leave 28.
MAX_NAME = 28
# A preempted job gets this long to write its checkpoint. Under Pathways, XPK gives it only to the
# workers. The head pod, where the runner is, keeps Kubernetes' default of 30 seconds.
_GRACE_SEC = 300
_UNLISTED_SEC = 180  # A new workload may take this long to appear in XPK's list.
_REQUIRED_OPTIONS = ("cluster", "project", "zone", "tpu_type")
_FINISHED_MESSAGE = re.compile(r"(?i)(^| )finished(?![-\w])|\bjob(set)? (completed|failed)")
_UNADMITTED_MESSAGE = re.compile(r"has no reservation|not all checks ready")


def workload_name(job: Job) -> str:
    """Returns a short, valid and stable name for a job's XPK workload.

    The name ends in a hash of the job's whole path, so that two experiments can share a cluster.
    """
    folder = f"{str(job.flags['experiment_dir']).rstrip('/')}/{job.name}"
    suffix = hashlib.sha256(os.fsencode(folder)).hexdigest()[:10]
    words = "-".join(re.findall(r"[a-z0-9]+", f"{job.submission[:7]} {job.workload}".lower()))
    head = words if words[:1].isalpha() else f"a{words}"
    return f"{head[: MAX_NAME - len(suffix) - 1].rstrip('-')}-{suffix}"


def _state_in_row(status: str, message: str, admitted_vms: str, *, is_flex: bool) -> JobState:
    """Returns a workload's state from the cells of its row in `xpk workload list`.

    The status there is only the type of the Kueue condition that changed last, even if it changed
    to false. Of several that changed in the same second, it is the first. So `QuotaReserved` is
    shown for a workload that waits, for one that runs, and under Kueue 0.15.0 to 0.15.2 also for
    one that has finished. The message and the count of admitted VMs tell them apart.
    """
    is_about_admission = status in ("QuotaReserved", "Admitted")
    if status == "Finished" or (is_about_admission and _FINISHED_MESSAGE.search(message)):
        return JobState.ENDED
    if status == "QuotaReserved" and is_flex:
        return JobState.QUEUED  # It waits for its machines, and `Admitted` comes later.
    if _UNADMITTED_MESSAGE.search(message):
        return JobState.QUEUED
    has_quota = message.startswith("Quota reserved") or admitted_vms not in ("<none>", "0")
    return JobState.RUNNING if has_quota or status == "Admitted" else JobState.QUEUED


class Xpk(Executor):
    """Creates an XPK workload for each job. A handle is `<workload> <creation time>`."""

    poll_sec = 30
    handle_pattern = r"[a-z][-a-z0-9]* \d{1,18}"
    shares_file_system = False

    def __init__(self, options: SuiteOptions, logs: Path) -> None:
        super().__init__(options, logs)
        self._listed_handles: set[str] = set()

    def describe(self, jobs: Sequence[Job]) -> str:
        options = self.options
        missing_options = [name for name in _REQUIRED_OPTIONS if not getattr(options, name)]
        if not self._image:
            missing_options.append("docker_image")
        if missing_options:
            raise UsageError(
                f"--executor=xpk needs --{', --'.join(missing_options)}, on the command line or "
                "in the "
                "suite. A preset such as --hardware=v4-8 also sets --tpu_type."
            )
        if options.use_pathways and (other_frameworks := {job.framework for job in jobs} - {"jax"}):
            raise UsageError(
                f"Pathways runs only JAX, not {min(other_frameworks)}. Pass --frameworks=jax."
            )
        self._create(jobs[0])  # Building a command checks the options that go into it.
        how = "under Pathways " if options.use_pathways else ""
        tpus = f"{options.num_slices} x {options.tpu_type}"
        place = f"on {options.cluster} {how}through XPK, each on {tpus}"
        if options.use_pathways:
            return f"{place}. Only this command restarts a job that fails there, so keep it running"
        return place

    def check(self, jobs: Sequence[Job]) -> None:
        require_program(
            self.options.xpk_path,
            "Install xpk in an environment of its own, and pass its path in --xpk_path.",
        )
        is_mounted = "--storage" in (self.options.xpk_args or "") and not self.options.use_pathways
        if not (client.is_url(jobs[0].flags["experiment_dir"]) or is_mounted):
            raise UsageError(
                "A pod's disk is lost when its job ends, so --experiment_dir must be a gs:// URL, "
                "or be mounted both here and there through --xpk_args=--storage=NAME."
            )

    def command(self, job: Job) -> str:
        return shlex.join(self._create(job))

    def submit(self, jobs: Sequence[Job], running: Sequence[str]) -> Iterator[StartedJobs]:
        if not (room := self.room(jobs, running)):
            return
        workloads = self._list_workloads()
        for job in jobs[:room]:
            name = workload_name(job)
            if workloads.get(name) is JobState.ENDED:
                output_of(self._delete(name))
            # A workload that is still queued or running is adopted, and not created again.
            if workloads.get(name, JobState.ENDED) is JobState.ENDED:
                output_of(self._create(job))
            yield [(job, f"{name} {int(time.time())}")]

    def states(self, handles: Sequence[str]) -> dict[str, JobState]:
        workloads, states = self._list_workloads(), {}
        for handle in handles:
            name, created_at = handle.split()
            if name in workloads:
                self._listed_handles.add(handle)
            is_recent = time.time() - int(created_at) < _UNLISTED_SEC
            is_new = is_recent and handle not in self._listed_handles
            states[handle] = workloads.get(name, JobState.QUEUED if is_new else JobState.ENDED)
        return states

    def stop(self, handles: Sequence[str], *, at_once: bool = False) -> None:
        workloads = self._list_workloads() if handles and not at_once else {}
        for name in (handle.split()[0] for handle in handles):
            if name in workloads:
                output_of(self._delete(name))

    def python(self, job: Job) -> str:
        return (job.is_xla and self.options.xla_python) or self.options.python or "python"

    @property
    def _image(self) -> str | None:
        options = self.options
        return (options.use_pathways and options.pathways_runner_image) or options.docker_image

    @property
    def _xla_flags(self) -> str | None:
        """Returns --xla_flags, checked strictly because XPK does not escape it in its manifest."""
        words = (self.options.xla_flags or "").split()
        for word in words:
            if not re.fullmatch(r"--\w+(=[\w.,/=+:-]*\w)?", word, re.ASCII):
                raise UsageError(
                    f"xla_flags has {word!r}, but takes only plain --name=value words."
                )
        return " ".join(words) or None

    def _xpk(self, verb: str, **flags: object) -> list[str]:
        """Returns the command `xpk workload <verb>`, with the cluster's location and `flags`."""
        options = self.options
        location = {
            name: getattr(options, name) for name in ("cluster", "project", "zone", "namespace")
        }
        for name, value in location.items():  # XPK puts these into shell commands as they are.
            if value and not re.fullmatch(r"[\w.:-]+", value, re.ASCII):
                raise UsageError(f"{name} is {value!r}, but takes only letters, digits and .:-_")
        values = {name: value for name, value in (location | flags).items() if value is not None}
        words = (f"--{name.replace('_', '-')}={value}" for name, value in values.items())
        return [options.xpk_path, "workload", verb, *words]

    def _delete(self, name: str) -> list[str]:
        """Returns the command that deletes a workload."""
        return self._xpk("delete", workload=name)

    def _list_workloads(self) -> dict[str, JobState]:
        """Returns the state of each workload on the cluster, from `xpk workload list`."""
        output = output_of(self._xpk("list"))
        rows = [re.split(r"\s{2,}", line.strip()) for line in output.splitlines()]
        header = next((row for row in rows if "Status" in row), None)
        if header is None:
            raise OSError(f"`xpk workload list` printed no table:\n{output[-500:]}")
        column = header.index("Status")
        is_flex = "--flex" in (self.options.xpk_args or "").split()
        workloads: dict[str, JobState] = {}
        for row in (row for row in rows[rows.index(header) + 1 :] if len(row) > column):
            cells = zip(header, row, strict=False)
            admitted_vms = next((cell for title, cell in cells if "Running" in title), "<none>")
            message = " ".join(row[column + 1 :])  # Two spaces in it would have split it.
            # Kueue may still list a finished workload beside a newer one of the same JobSet.
            if workloads.get(row[0], JobState.ENDED) is JobState.ENDED:
                state = _state_in_row(row[column], message, admitted_vms, is_flex=is_flex)
                workloads[row[0]] = state
        return workloads

    def _create(self, job: Job) -> list[str]:
        """Returns the command that creates a job's workload."""
        options, variables = self.options, self.environment(job, None)
        if options.use_pathways:  # XPK would ignore --max-restarts, so the driver restarts it.
            verb, verb_flags = "create-pathways", self._pathways(job)
        else:
            verb, verb_flags = "create", {"max_restarts": options.max_restarts}
            variables = {"LIBTPU_INIT_ARGS": self._xla_flags or ""} | variables
            variables = {name: value for name, value in variables.items() if value}
        limit = options.time_limit_sec
        timeout = ["timeout", "--foreground", f"{limit:.0f}"] if limit else []
        # With exec, the SIGTERM of a preemption reaches the runner.
        container_command = [
            "exec",
            *timeout,
            *with_variables(variables, [self.python(job), *job.arguments]),
        ]
        for image in (
            self._image,
            verb_flags.get("server_image"),
            verb_flags.get("proxy_server_image"),
        ):
            if image and not re.fullmatch(r"[\w.:/@-]+", str(image), re.ASCII):
                raise UsageError(
                    f"{image!r} is not a valid name for a container image. Use only letters, "
                    "digits and .:/@-_"
                )
        try:
            extra_arguments = shlex.split(options.xpk_args or "")
        except ValueError as error:
            raise UsageError(f"xpk_args cannot be split into words: {error}.") from None
        common_flags = {
            "workload": workload_name(job),
            "tpu_type": options.tpu_type,
            "num_slices": options.num_slices,
            "docker_image": self._image,
            "priority": options.priority,
            "termination_grace_period_seconds": _GRACE_SEC,
        }
        return [
            *self._xpk(
                verb, **common_flags, **verb_flags, command=" ".join(map(quote, container_command))
            ),
            *extra_arguments,
        ]

    def _pathways(self, job: Job) -> dict[str, object]:
        """Returns the flags that only `xpk workload create-pathways` takes."""
        options, folder = self.options, SuiteFolder(job.flags["experiment_dir"])
        scratch = options.pathways_gcs_location or folder.pathways_scratch
        if not re.fullmatch(r"gs://[\w./-]+", scratch, re.ASCII):
            raise UsageError("--use_pathways needs a plain gs:// URL as --pathways_gcs_location.")
        return {
            "server_image": options.pathways_server_image,
            "proxy_server_image": options.pathways_proxy_server_image,
            "pathways_gcs_location": scratch,
            "custom_pathways_proxy_server_args": self._xla_flags,
        }
