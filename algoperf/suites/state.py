"""Defines the content of _suite/suite.json: what a suite asked for, and where each job is."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from algoperf.errors import UsageError, did_you_mean_path, require_format
from algoperf.records.suite_folder import SuiteFolder
from algoperf.storage import client
from algoperf.storage.files import to_json
from algoperf.suites.executors import make_executor
from algoperf.suites.executors.base import Executor, JobState
from algoperf.suites.options import SuiteOptions

FORMAT_VERSION = 1


@dataclass(kw_only=True)
class JobRecord:
    """What a suite remembers about one job from one invocation to the next."""

    flags: dict[str, Any]  # The flags of its `algoperf run`, including the seed.
    command: str
    setup: dict[str, Any]  # Its devices, cores and environment variables.
    handle: str | None = None  # The executor's name for it, from its start until it is seen to end.
    launches: int = 0
    log: str | None = None
    failure: str | None = None


@dataclass(kw_only=True)
class SuiteState:
    """The content of suite.json, which `suite run`, `status` and `cancel` share."""

    experiment_dir: Path | str
    suite: str = ""
    options: SuiteOptions = field(default_factory=SuiteOptions)
    jobs: dict[str, JobRecord] = field(default_factory=dict)

    @classmethod
    def read(cls, experiment_dir: Path | str, *, must_exist: bool = False) -> "SuiteState":
        """Reads an experiment's suite.json, or returns an empty state if there is none."""
        suite_state = cls(experiment_dir=experiment_dir)
        if (content := suite_state.folder.read_state()) is None:
            if must_exist:
                is_url = client.is_url(experiment_dir)
                hint = "" if is_url else did_you_mean_path(Path(experiment_dir))
                raise UsageError(f"No suite has been started in {experiment_dir}.{hint}")
            return suite_state
        path = suite_state.folder.state_path
        try:
            fields = json.loads(content)
            require_format(path, fields["format_version"], FORMAT_VERSION)
            suite_state.suite, suite_state.options = (
                fields["suite"],
                SuiteOptions(**fields["options"]),
            )
            suite_state.jobs = {
                name: JobRecord(**record) for name, record in fields["jobs"].items()
            }
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UsageError(
                f"{path} is damaged ({error!r}). Wait until no job is running, and then delete "
                "it. It holds no results."
            ) from None
        return suite_state

    @property
    def folder(self) -> SuiteFolder:
        return SuiteFolder(self.experiment_dir)

    @property
    def handles(self) -> dict[str, str]:
        """Returns the handle of each job that was started and has not been seen to end."""
        return {name: record.handle for name, record in self.jobs.items() if record.handle}

    def states(self, executor: Executor | None = None) -> dict[str, JobState]:
        """Asks an executor for the state of each job that has a handle.

        By default it asks the executor that the jobs were sent to.
        """
        if not (handles := self.handles):
            return {}
        states = (executor or make_executor(self.options, Path())).states([*handles.values()])
        return {name: states[handle] for name, handle in handles.items()}

    def write(self) -> None:
        fields = {
            "format_version": FORMAT_VERSION,
            "suite": self.suite,
            "options": self.options,
            "jobs": self.jobs,
        }
        self.folder.write_state(to_json(fields))
