"""Expands a suite into its jobs. A job is one trial, run by one `algoperf run` command."""

import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from algoperf import algorithms, rules
from algoperf.data.pipeline.rng import derive_seed
from algoperf.errors import UsageError
from algoperf.runner.loading.submission import find_submission, frameworks_of, resolve_built_in_path
from algoperf.runner.price import PlannedTrial
from algoperf.runner.resume.source_check import source_hash
from algoperf.runner.settings import Settings
from algoperf.runner.tuning import read_search, read_space
from algoperf.suites.options import FRAMEWORKS, SuiteOptions
from algoperf.suites.suite import Entry, Suite
from algoperf.user_files import as_number

MAX_JOBS = 10_000
NO_BUDGET_SEC = 10**7  # A budget this long means that only the step limit ends a job.

_BUDGET_AND_STEP_HINT = ("max_allowed_runtime_sec", "step_hint")


@dataclass(frozen=True, kw_only=True)
class Job:
    """One trial of a suite, with all that is needed to start it and to check its result."""

    submission: str
    framework: str  # A key of FRAMEWORKS.
    workload: str
    study: int
    trial: int
    # The hyperparameters of the trials of all studies, which are None under self-tuning.
    search: Sequence[Mapping[str, Any] | None]
    has_ranges: bool  # Whether they were drawn from ranges, and not listed.
    is_dealt: bool  # Whether each study has other points of the search.
    flags: Mapping[str, Any]  # Every flag of the job's `algoperf run` command.
    env: Mapping[str, str]
    expect: Mapping[str, float]

    @property
    def entry(self) -> str:
        """Returns the name of this job's submission folder, which is its name on a leaderboard.

        XLA jobs get a folder of their own, since scoring would otherwise pool them with PyTorch's.
        """
        return f"{self.submission}_{self.framework}" if self.is_xla else self.submission

    @property
    def point(self) -> Mapping[str, Any] | None:
        """Returns the trial's hyperparameters, or None under self-tuning."""
        skipped: int = self.flags.get("skip_points", 0)
        return self.search[skipped + self.trial - 1]

    @property
    def is_xla(self) -> bool:
        return self.framework.startswith("xla")

    @property
    def study_folder(self) -> str:
        """Returns the folder of this job's study and workload, relative to --experiment_dir."""
        return f"{self.entry}/study_{self.study}/{self.workload}_{self.flags['framework']}"

    @property
    def name(self) -> str:
        """Returns the job's name, which is its trial's folder relative to --experiment_dir."""
        return f"{self.study_folder}/trial_{self.trial}"

    @property
    def settings(self) -> Settings:
        return Settings(**self.flags)

    @property
    def arguments(self) -> list[str]:
        """Returns the arguments that make a Python interpreter run this job."""
        texts = {k: json.dumps(v) if isinstance(v, bool) else v for k, v in self.flags.items()}
        return ["-m", "algoperf", "run", *(f"--{name}={text}" for name, text in texts.items())]

    def workload_setting(self, name: str) -> float | None:
        """Returns a numeric setting of the workload, from --workload_config or the rules.

        It is None if only the user's own workload file has it, since planning loads no user code.
        """
        settings = self.settings
        defaults = rules.load(settings.rules).workloads.get(settings.workload, {})
        return as_number({**defaults, **json.loads(settings.workload_config or "{}")}.get(name))

    @property
    def budget_sec(self) -> float | None:
        """Returns the submission time that the job may use, or None if no limit is known."""
        settings, budget = self.settings, self.workload_setting("max_allowed_runtime_sec")
        factor = rules.load(settings.rules).budget_factor(settings.tuning_ruleset)
        return factor * budget if budget and budget < NO_BUDGET_SEC else None

    @property
    def step_sec(self) -> float | None:
        """Returns the time that the workload's budget allows for a step, or None if it is unknown.

        Changing only the budget or only the step hint makes no step faster or slower. So the rules'
        figures apply unless --workload_config sets both, as calibration does.
        """
        settings = self.settings
        built_in_settings = rules.load(settings.rules).workloads.get(settings.workload, {})
        for source in (json.loads(settings.workload_config or "{}"), built_in_settings):
            budget, steps = (as_number(source.get(n)) for n in _BUDGET_AND_STEP_HINT)
            if budget and steps and budget < NO_BUDGET_SEC:
                return budget / steps
        return None

    def as_planned_trial(self, *, on_rules_hardware: bool = False) -> PlannedTrial:
        """Returns what the job's price depends on."""
        return PlannedTrial(
            settings=self.settings,
            budget_sec=self.budget_sec,
            step_sec=self.step_sec,
            on_rules_hardware=on_rules_hardware,
        )


def plan_jobs(suite: Suite, experiment_dir: Path | str) -> list[Job]:
    """Returns the suite's jobs, in the order in which they should start."""
    first_study_jobs = [
        job
        for workload, submission in itertools.product(suite.workloads, suite.submissions)
        if workload.name in (submission.workloads or [workload.name])
        for job in _first_study(suite, submission, workload, experiment_dir)
    ]
    if not first_study_jobs:
        raise UsageError(
            f"No submission and workload of {suite.name} run in {' or '.join(suite.frameworks)}. "
            "Pass other --frameworks."
        )
    if len(first_study_jobs) * suite.options.studies > MAX_JOBS:
        raise UsageError(f"{suite.name} has more than the limit of {MAX_JOBS:,} jobs. Split it.")
    names = [job.name for job in first_study_jobs]
    if len(set(names)) < len(names):
        raise UsageError(
            f"{suite.name}: two jobs would share a folder. XLA jobs are stored as "
            "<submission>_<framework>, such as adamw_xla, and another submission has that name. "
            "Rename that submission."
        )
    studies = range(suite.options.studies)
    jobs = [_in_study(job, study, suite.options) for study in studies for job in first_study_jobs]
    return _cheap_and_telling_first(jobs)


def _cheap_and_telling_first(jobs: list[Job]) -> list[Job]:
    """Puts the jobs of the screening suite first, and then the cheapest workloads.

    A workload's studies stay together, because its median says little until most have ended. The
    jobs of one study of a workload keep their order, so that all submissions advance together.
    """
    first_jobs = {job.workload: job for job in reversed(jobs)}
    hours = {
        name: job.as_planned_trial().price.training_hours or math.inf
        for name, job in first_jobs.items()
    }
    screening_set = rules.load(jobs[0].settings.rules).screening_set

    def place(job: Job) -> tuple[bool, float]:
        is_screening = job.study == 0 and job.workload in screening_set
        return not is_screening, hours[job.workload]

    return sorted(jobs, key=place)


def _in_study(job: Job, study: int, options: SuiteOptions) -> Job:
    """Returns the job as it runs in one study, with that study's folder, seed and point.

    The seed does not depend on the submission, so all get the same seeds, and adding entries to the
    suite changes none. Points are dealt in consecutive runs, so adding studies changes none either.
    """
    flags = {
        "experiment_name": f"{job.entry}/study_{study}",
        "rng_seed": derive_seed("suite", options.seed, job.workload, study) % 2**31,
    }
    if job.is_dealt and study:
        flags["skip_points"] = study * options.trials
    return replace(job, study=study, flags={**job.flags, **flags})


def _first_study(
    suite: Suite, submission: Entry, workload: Entry, experiment_dir: Path | str
) -> Iterator[Job]:
    """Yields one study's jobs for a submission and a workload: each trial in each framework."""
    overrides = suite.overrides_for(submission, workload)
    if overrides.flags.get("device") == "xla":
        raise UsageError("A suite cannot set device=xla. To use torch_xla, list xla in frameworks.")
    for name in _frameworks_for(suite, submission, workload):
        if name == "pytorch" and suite.options.tpu_type:
            raise UsageError("On TPUs, PyTorch runs through XLA. Pass --frameworks=xla or jax.")
        framework = FRAMEWORKS[name]["framework"]
        flags: dict[str, Any] = {
            "workload": workload.path.replace("{framework}", framework),
            "submission_path": submission.path.replace("{framework}", framework),
            **{k: _as_flag(v) for k, v in overrides.flags.items()},
            **FRAMEWORKS[name],
            "experiment_dir": experiment_dir,
            "experiment_name": submission.name,
            "resume_last_run": True,
        }
        try:
            settings = _with_search(flags, suite.options.trials)
            flags["source_hash"] = source_hash(settings)
            search = read_search(settings).values
            trials = len(search)
            has_ranges = not settings.self_tuning and isinstance(read_space(settings)[0], dict)
            if is_dealt := has_ranges and suite.options.points == "dealt":
                count = min(trials * suite.options.studies, MAX_JOBS)  # More are refused later.
                search = read_search(replace(settings, num_tuning_trials=count)).values
        except UsageError as error:
            raise UsageError(f"{submission.name} on {workload.name}: {error}") from None
        for index in range(trials):
            slice_flags = {"hparam_start_index": index, "hparam_end_index": index + 1}
            yield Job(
                submission=submission.name,
                framework=name,
                workload=workload.name,
                study=0,
                trial=index + 1,
                search=search,
                has_ranges=has_ranges,
                is_dealt=is_dealt,
                flags=flags | (slice_flags if trials > 1 else {}),
                env=overrides.env,
                expect=overrides.expect,
            )


def _as_flag(value: Any) -> Any:
    return json.dumps(value, sort_keys=True) if isinstance(value, dict | list) else value


def _frameworks_for(suite: Suite, submission: Entry, workload: Entry) -> list[str]:
    """Returns those of the suite's frameworks in which this pair can run."""
    names = [
        name
        for name in suite.frameworks
        if all(name in entry.frameworks for entry in (submission, workload) if entry.frameworks)
    ]
    path = resolve_built_in_path(Path(submission.path))
    if submission.path in algorithms.BUILT_IN or not os.path.isfile(path):
        return names
    # A file runs only in the frameworks that it imports. If that leaves none, all are kept, so that
    # the runner reports the mismatch.
    written_for = frameworks_of(path)
    return [name for name in names if FRAMEWORKS[name]["framework"] in written_for] or names


def _with_search(flags: dict[str, Any], trials: int) -> Settings:
    """Adds the hyperparameter search's flags to `flags`, and returns them all as settings."""
    settings = Settings(**flags)
    path = find_submission(settings)
    if not (settings.self_tuning or settings.hparams):
        flags["num_tuning_trials"] = trials
        beside = path.with_name(algorithms.SPACE)
        if beside.is_file() and settings.submission_path not in algorithms.BUILT_IN:
            flags.setdefault("tuning_search_space", beside)
    return Settings(**flags)
