"""Implements `algoperf.run`, which is `algoperf run` for a notebook or a script."""

import contextlib
import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from algoperf.api import keywords
from algoperf.api.isolation import process_restored
from algoperf.api.listing import listing_of
from algoperf.api.results import Trial, Trials
from algoperf.backends import global_settings
from algoperf.cli import console, progress
from algoperf.cli.rank_log import RankLog
from algoperf.cli.submission_flags import SubmissionFlags
from algoperf.data.pipeline import global_generators
from algoperf.distributed.env import read_launch
from algoperf.distributed.group import ControlGroup
from algoperf.errors import UsageError
from algoperf.records import bucket_store
from algoperf.runner import failures
from algoperf.runner.loading import submission as submissions
from algoperf.runner.loading import user_code
from algoperf.runner.loading.workload_name import name_of, without_framework
from algoperf.runner.settings import Settings
from algoperf.runner.signals import StopRequest
from algoperf.runner.study import Study, StudyResult
from algoperf.training.common import Wrapped
from algoperf.workloads.custom.definition import WorkloadDefinition

OnEval = Callable[[dict[str, float]], object]


def run(submission: Any, workload: Any, *, on_eval: OnEval | None = None, **flags: Any) -> Trials:
    """Times a submission on a workload, and returns the trials. See docs/python.md.

    Args:
        submission: A built-in algorithm's name, the path of a file or folder, the result of `wrap`,
            or a module or any other object that has a submission's functions.
        workload: A built-in workload's name, the path of a file, the result of `make_workload`,
            or a workload's class.
        on_eval: A function that gets each eval's row, with the trial's number under "trial". If it
            returns True, that trial ends with the status `pruned`. If it raises an exception, the
            trial ends in the same way, and `run` raises that exception.
        **flags: The flags of `algoperf run`, without their dashes. `hparams`, `workload_config`
            and `tuning_search_space` may be dicts, and the last also a list of points. Unless they
            are given, `framework` is that of the submission or the workload, `experiment_dir` is
            "experiments", and `experiment_name` is a name that is not yet in use there.

    Returns:
        A list of trials, each with a `summary`, its `evals` and its `path`. A trial that raised an
        error has the status `failed`.

    Raises:
        algoperf.errors.UsageError: If an argument is bad.
        algoperf.errors.OutageError: If a bucket stays out of reach. `resume_last_run` goes on.
        KeyboardInterrupt: If a signal has stopped the run, once the checkpoint is written.

    Example:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     (trial,) = run("nadamw", "digits", max_global_steps=5, experiment_dir=folder)
        >>> trial.summary["status"], [row["global_step"] for row in trial.evals]
        ('step_limit', [1, 5])
    """
    if "submission_path" in flags:
        raise UsageError("Give the submission as the first argument, and not as submission_path.")
    if not (on_eval is None or callable(on_eval)):
        raise UsageError(f"on_eval must be a function that takes an eval's row, not {on_eval!r}.")
    with process_restored(), _scratch_folder() as scratch:
        launch = _Launch(submission, workload, scratch)
        settings = launch.settings(flags)
        with global_settings.restored(settings.framework):
            result = launch.run(settings, on_eval)
    name, timeout_sec = launch.experiment_name, settings.bucket_timeout_sec
    return Trials(
        Trial(summary, result.place, f"trial_{summary.trial}", name, timeout_sec)
        for summary in result.summaries
    )


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """Yields a temporary folder, and leaves its path out of the message of a UsageError."""
    with tempfile.TemporaryDirectory(prefix="algoperf_") as parent:
        # A run looks for a search space in the folder above its submission's too.
        (folder := Path(parent, "objects")).mkdir()
        try:
            yield folder
        except UsageError as error:
            error.args = (str(error).replace(f"{folder}{os.sep}", ""),)
            raise


class _Launch:
    """Runs one call of `run`. Each object among its arguments gets a file in `scratch`."""

    def __init__(self, submission: Any, workload: Any, scratch: Path) -> None:
        self._scratch = scratch
        self._submission_path, self.experiment_name = self._place_submission(submission)
        self._workload_object, self._workload_listing = None, None
        if isinstance(workload, str | os.PathLike):
            self._workload_flag = os.fspath(workload)
        else:
            self._workload_flag = f"{name_of(workload)} (defined in Python)"
            self._workload_object = workload
            self._workload_listing = self._write(
                "workload.py", listing_of("workload", _code_of(workload))
            )

    def settings(self, flags: Mapping[str, Any]) -> Settings:
        """Returns the settings of the launch. A name that it chooses has no number yet."""
        flags = {name: value for name, value in flags.items() if value is not None}
        space = keywords.as_plain("tuning_search_space", flags.get("tuning_search_space"))
        if isinstance(space, dict | list):
            flags["tuning_search_space"] = self._write("tuning_search_space", json.dumps(space))
        self._picks_name = "experiment_name" not in flags
        defaults = {
            "framework": flags.get("framework") or self._framework(),
            "experiment_dir": "experiments",
            "experiment_name": self.experiment_name,
            "submission_path": self._submission_path,
            "workload": self._workload_flag,
        }
        return keywords.parse(Settings, defaults | flags)

    def run(self, settings: Settings, on_eval: OnEval | None) -> StudyResult:
        """Runs the trials on this rank, and raises whatever has ended them early."""
        launch = read_launch()
        launch.export()
        console.set_up_logging(in_python=True)
        log, stop = RankLog(launch.rank, has_live_display=launch.rank == 0), StopRequest()
        display = _CallbackDisplay(log, on_eval, stop)
        with stop.listening(), contextlib.closing(ControlGroup(launch)) as group, log.capturing():
            group.failure_hooks.append(log.announce)
            try:
                if self._picks_name:
                    name = group.run_on_rank_zero("a name", lambda: self._numbered_name(settings))
                    settings = replace(settings, experiment_name=name)
                self.experiment_name = settings.experiment_name
                workload, listing = self._workload_object, self._workload_listing
                study = Study(settings, group, stop, workload=workload, listing=listing)
                result = study.run(display)
            except BaseException as error:
                group.report(failures.describe(error, group.rank))
                raise
        if settings.append_timestamp:
            stamped_name = Path(result.place).parent.name
            self.experiment_name = str(Path(self.experiment_name).with_name(stamped_name))
        if display.error:
            raise display.error
        if result.interrupted:
            raise KeyboardInterrupt(
                f"To go on, pass resume_last_run=True and experiment_name={self.experiment_name!r}."
            )
        return result

    def _place_submission(self, submission: Any) -> tuple[str, str]:
        """Returns a submission's --submission_path, and a name for its experiment."""
        if isinstance(submission, str | os.PathLike):
            path = Path(os.path.abspath(submission))
            name = path.parent.name if path.stem == "submission" else path.name.removesuffix(".py")
            return os.fspath(submission), name
        members = {name: getattr(submission, name, None) for name in submissions.FUNCTION_NAMES}
        if isinstance(wrapped := getattr(submission, "submission", None), Wrapped):
            members = {name: members[name] or getattr(wrapped, name, None) for name in members}
        members = {name: member for name, member in members.items() if member}
        if "update_params" not in members:
            raise UsageError(
                f"The submission is {submission!r:.80}, but must be a name, a path, or an object "
                "with a submission's functions. To make one from an optimizer, use `wrap` of "
                "algoperf.training.pytorch or algoperf.training.jax."
            )
        path = self._write("submission.py", listing_of("submission", members))
        user_code.stand_in_for(path, members)
        name = getattr(submission, "__name__", "submission").rpartition(".")[2]
        return str(path), name

    def _numbered_name(self, settings: Settings) -> str:
        """Returns the first unused one of NAME, NAME_2 and so on, or the last used one to resume.

        A file's or built-in algorithm's runs on different workloads share a name, and so are scored
        as one entry. Objects have no name by which to tell that they are the same.
        """
        name, root = settings.experiment_name, settings.experiment_dir
        workload_name = name_of(self._workload_object or self._workload_flag)
        is_object = Path(self._submission_path).parent == self._scratch

        def is_used(candidate: str) -> bool:
            folders = bucket_store.names_in(root, candidate, settings.bucket_timeout_sec)
            return any(is_object or without_framework(f) == workload_name for f in folders)

        numbered_names = (f"{name}_{number}" for number in itertools.count(2))
        if settings.overwrite or not is_used(name):
            return name
        if settings.resume_last_run:
            return [name, *itertools.takewhile(is_used, numbered_names)][-1]
        return next(itertools.filterfalse(is_used, numbered_names))

    def _framework(self) -> str:
        """Returns the framework of the workload or of the submission, as `check` finds it."""
        if isinstance(self._workload_object, WorkloadDefinition):
            return self._workload_object.framework()
        if framework := getattr(self._workload_object, "framework", None):
            return framework
        return SubmissionFlags(submission_path=self._submission_path).as_run().framework

    def _write(self, name: str, text: str) -> Path:
        (path := self._scratch / name).write_text(text, "utf-8", "backslashreplace")
        return path


def _code_of(workload: Any) -> object:
    """Returns the parts of a workload that are code. Its data and settings are compared apart."""
    if not isinstance(workload, WorkloadDefinition):
        return workload
    return {"model": workload.model, "loss": workload.loss, "metrics": workload.metrics}


@dataclass
class _CallbackDisplay(progress.LiveDisplay):
    """Shows the trials, and hands each eval to the caller's function, which may prune its trial."""

    on_eval: OnEval | None
    stop: StopRequest
    error: Exception | None = None  # What the function has raised.

    def evaluated(self, row: dict[str, float]) -> None:
        super().evaluated(row)
        if self.on_eval is None:
            return
        backend, prunes = self.trial.context.backend, True
        try:
            with backend.isolated_randomness(), global_generators.untouched():
                answer = self.on_eval({"trial": self.trial.point.number} | row)
            # A function that only logs may return a count or a plot, which is no request to stop.
            prunes = answer is True or answer is np.True_
        except Exception as error:
            self.error, self.stop.is_requested = error, True
        self.trial.is_pruned = any(backend.group.gather("pruning", prunes))
