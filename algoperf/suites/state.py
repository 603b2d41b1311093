"""Defines the content of _suite/suite.json: what a suite asked for, and where each job is."""

import json
import re
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from algoperf.errors import UsageError, did_you_mean_path, require_format
from algoperf.fields import check_fields
from algoperf.records.suite_folder import SuiteFolder
from algoperf.storage import client
from algoperf.storage.files import to_json
from algoperf.suites.executors import make_executor
from algoperf.suites.executors.base import Executor, JobState
from algoperf.suites.options import SuiteOptions

FORMAT_VERSION = 1

# Nothing reads these options back, and earlier releases would refuse their keys.
_UNSTORED_OPTIONS = ("points", "by", "score_only")
_JOB_NAME = re.compile(r"[^/\0]{1,255}/study_\d{1,9}/[^/\0]{1,255}/trial_[1-9]\d{0,8}", re.ASCII)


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
            if not (version := fields["format_version"]) > FORMAT_VERSION:
                suite_state._fill(fields)
        except (
            ValueError,
            KeyError,
            TypeError,
            AttributeError,
            RecursionError,
            UsageError,
        ) as error:
            raise UsageError(
                f"{path} is damaged ({error!r}). Wait until no job is running, and then delete "
                "it. It holds no results."
            ) from None
        require_format(path, version, FORMAT_VERSION)
        return suite_state

    def _fill(self, fields: Mapping[str, Any]) -> None:
        """Takes the parsed content of suite.json, or raises an error for a value that is wrong."""
        _require_types(fields, {"suite": str, "options": dict, "jobs": dict})
        _require_types(fields["options"], typing.get_type_hints(SuiteOptions))
        self.suite, self.options = fields["suite"], SuiteOptions(**fields["options"])
        check_fields(self.options)
        handle_pattern = make_executor(self.options, Path()).handle_pattern
        record_types = typing.get_type_hints(JobRecord)
        for name, record_fields in fields["jobs"].items():
            _require_types(record_fields, record_types)
            self.jobs[name] = record = JobRecord(**record_fields)
            _require_types(record.flags, {"max_global_steps": int | None})
            if not _JOB_NAME.fullmatch(name):
                raise ValueError(f"{name!r:.60} is not the name of a job")
            if record.handle and not re.fullmatch(handle_pattern, record.handle, re.ASCII):
                raise ValueError(f"{record.handle!r:.60} is not the handle of a job")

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
            "options": {k: v for k, v in vars(self.options).items() if k not in _UNSTORED_OPTIONS},
            "jobs": self.jobs,
        }
        self.folder.write_state(to_json(fields))


def _require_types(values: Mapping[str, Any], hints: Mapping[str, Any]) -> None:
    """Raises TypeError unless each of the values that has a type hint is of that type."""
    for name in values.keys() & hints.keys():
        hint, value = hints[name], values[name]
        members = typing.get_args(hint) if isinstance(hint, types.UnionType) else [hint]
        allowed = {
            str if member is Path else typing.get_origin(member) or member for member in members
        }
        if type(value) not in allowed or (isinstance(value, str) and "\0" in value):
            raise TypeError(f"{name} cannot be {value!r:.60}")
