"""Opens the experiment folder for a launch. The rest of the runner is handed what it needs."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from absl import logging

from algoperf.distributed.group import ControlGroup
from algoperf.records import bucket_store, discovery, eval_history
from algoperf.records.checkpoints import Checkpoints, DamagedError
from algoperf.records.folders import WorkloadFolder
from algoperf.records.local_store import LocalStore, RecordsLostError
from algoperf.records.summary import Status, Summary, read_summary
from algoperf.records.trial_writer import Provenance, TrialWriter, read_launches
from algoperf.records.wandb_log import WandbLog
from algoperf.rules.beaten import Hit
from algoperf.runner.loading.context import RunContext
from algoperf.runner.loading.workload import WorkloadChoice
from algoperf.runner.resume.fingerprint import Fingerprint, checkpoint_stamp
from algoperf.runner.resume.plan import ResumePlan
from algoperf.runner.resume.provenance import describe_trial
from algoperf.runner.resume.trial_files import TrialFiles
from algoperf.runner.rivals import Rivals
from algoperf.runner.run_order import Wins
from algoperf.runner.settings import Settings
from algoperf.runner.tuning import Point, Search
from algoperf.storage import client
from algoperf.storage.paths import BucketPath, Location


class ExperimentDir:
    """Stands for the folder, on a disk or in a bucket, that holds the trials of one launch.

    A launch uses it in three stages. Making it checks the folder and changes nothing.
    `claim_trials` locks the trials and makes room for them. `open_trial` gives each its files.

    Every rank makes the same calls, but only rank 0 touches the folder. Its part of each stage is
    a method whose name ends in `_on_rank_zero`, and whose result reaches the other ranks as JSON.
    """

    # Only rank 0 has these four.
    _experiment_name: PurePosixPath
    _store: LocalStore
    _plan: ResumePlan
    _rivals: Rivals

    def __init__(
        self,
        settings: Settings,
        group: ControlGroup,
        search: Search,
        choice: WorkloadChoice,
        fingerprint: Fingerprint,
    ) -> None:
        self._settings, self._group, self._search = settings, group, search
        self._workload_name = choice.name
        self._folder_name = f"{choice.name}_{settings.framework}"
        self._cache_dir, self._timeout_sec = choice.inputs.cache_dir, settings.bucket_timeout_sec
        self.place, local_path = group.run_on_rank_zero(
            "the experiment's folder", lambda: self._check_on_rank_zero(fingerprint)
        )
        self._folder = WorkloadFolder(Path(local_path))

    def claim_trials(self, fingerprint: Fingerprint) -> tuple[int, list[Point], dict[int, Summary]]:
        """Locks the launch's trials, and deletes those that --overwrite replaces.

        Returns the launch's seed, the points of its trials in the order in which to run them, and
        by their numbers the summaries of those that have finished already.
        """
        seed, points, finished = self._group.run_on_rank_zero(
            "the plan", lambda: self._claim_on_rank_zero(fingerprint)
        )
        summaries = {fields["trial"]: Summary.from_json(fields) for fields in finished}
        return seed, [Point(**fields) for fields in points], summaries

    @contextlib.contextmanager
    def open_trial(
        self, context: RunContext, point: Point, fingerprint: Fingerprint
    ) -> Iterator[TrialFiles]:
        """Yields a trial's files. Afterwards it closes them, and uploads them to any bucket."""
        files = TrialFiles(
            folder=self._folder.trial(point.number),
            traces=self._folder.traces,
            step_traces=self._folder.step_traces(point.number),
            checkpoints=self._folder.checkpoints(point.number),
        )
        resume = files.resume
        resume.progress, resume.launches, resume.search_sec = self._group.run_on_rank_zero(
            "the start of a trial",
            lambda: self._open_trial_on_rank_zero(files, context, point, fingerprint),
        )
        try:
            with contextlib.closing(files.writer):
                yield files
        except BaseException:
            # The other ranks have nothing to upload, and would end this process in the middle.
            uploading = threading.Lock()

            def wait_for_upload(_: object) -> None:
                uploading.acquire()

            with uploading, contextlib.suppress(Exception):  # The first error is the one to report.
                self._group.failure_hooks.append(wait_for_upload)
                files.sync_in_a_hurry()
            raise
        self._group.run_on_rank_zero("the end of a trial", lambda: self._end_on_rank_zero(point))

    def rival_hits(self, point: Point) -> list[Hit]:
        """Returns the hits of the study's other trials, whichever launch has run them."""
        hits = self._group.run_on_rank_zero(
            "the other trials' hits", lambda: self._rivals.hits_against(point.number)
        )
        return [Hit(*fields) for fields in hits]

    def close(self) -> None:
        """Releases the trials for other launches."""
        if self._group.is_rank_zero:
            self._store.close()

    def _check_on_rank_zero(self, fingerprint: Fingerprint) -> list[str]:
        """Refuses a folder that cannot be used. Returns the user's name for it, and its path."""
        self._experiment_name = self._choose_experiment_name()
        with contextlib.ExitStack() as on_refusal:
            self._store = self._open_store(self._experiment_name)
            on_refusal.callback(self._store.close)
            self._store.validate()
            self._make_plan(fingerprint)  # This refuses now what `claim_trials` would refuse later.
            on_refusal.pop_all()
        return [self._store.place, str(self._store.folder.path)]

    def _claim_on_rank_zero(self, fingerprint: Fingerprint) -> list[Any]:
        self._store.lock()
        # The plan is made again, since another launch may have run while the framework loaded.
        self._plan = plan = self._make_plan(fingerprint)
        plan.make_room()
        for point in plan.points:
            self._folder.remove_drafts(point.number)
            if summary := plan.finished.get(point.number):
                self._mend_evals(point, summary)
        self._store.sync(must=True)
        if self._settings.stop_beaten_trials and len(plan.points) - len(plan.finished) > 1:
            wins = Wins.read(self._location(self._experiment_name.parent))
            plan.points.sort(key=lambda point: wins.rank(self._workload_name, point.values))
        points = [dataclasses.asdict(point) for point in plan.points]
        finished = [dataclasses.asdict(summary) for summary in plan.finished.values()]
        return [plan.rng_seed, points, finished]

    def _open_trial_on_rank_zero(
        self, files: TrialFiles, context: RunContext, point: Point, fingerprint: Fingerprint
    ) -> list[Any]:
        """Fills in the fields of `files` that only rank 0 has, and returns those that all need."""
        self._store.renew_lock()
        began = time.monotonic()
        files.resume.checkpoint = checkpoint = self._plan.checkpoint_for(point)
        search_sec = time.monotonic() - began if checkpoint else 0.0
        progress = checkpoint.progress if checkpoint else None
        files.resume.summary = read_summary(files.folder)
        provenance = describe_trial(context, self._search, point, fingerprint)
        marks = progress["logs"] if progress else None
        writer = TrialWriter(files.folder, provenance, marks, self._store.renew_lock)
        if self._settings.use_wandb:
            writer.mirrors.append(self._start_wandb(files.folder, provenance))
        files.writer, files.sync = writer, self._store.sync
        files.sync_in_a_hurry = self._store.sync_in_a_hurry
        # The store counts for all of this launch's trials, and the checkpoint for earlier launches.
        offset_bytes = (progress or {}).get("late_bytes", 0) - self._store.late_bytes
        files.late_bytes = lambda: self._store.late_bytes + offset_bytes
        files.checkpoints = Checkpoints(files.folder, writer.mend)
        return [progress, read_launches(files.folder), search_sec]

    def _end_on_rank_zero(self, point: Point) -> None:
        """Uploads a trial. After the launch's last, it also checks that the others are whole."""
        plan = self._plan
        numbers = [other.number for other in plan.points if other.number not in plan.finished]
        others = [other for other in plan.points if other.number != point.number]
        lost_trials = []
        for other in others if point.number == numbers[-1] else ():
            if summary := read_summary(self._folder.trial(other.number)):
                self._mend_evals(other, summary)
            else:
                lost_trials.append(self._folder.trial(other.number).name)
        self._store.sync(must=True)
        if lost_trials:
            raise RecordsLostError(
                f"The results of {', '.join(lost_trials)} were removed from {self.place} while "
                "later trials ran. Put them back, or add --resume_last_run to run them again."
            )

    def _mend_evals(self, point: Point, summary: Summary) -> None:
        """Restores a finished trial's eval_measurements.csv, if a checkpoint has all its evals."""
        try:
            progress = self._folder.checkpoints(point.number).open(summary.global_step).progress
        except DamagedError:
            return
        # A signal can put a step's checkpoint before its eval, but none comes after the budget.
        has_last_eval = progress["state"]["last_eval_step"] == summary.global_step
        has_all_evals = has_last_eval or summary.status is Status.BUDGET_SPENT
        if has_all_evals and progress["trial"] == checkpoint_stamp(point):
            eval_history.mend_csv(self._folder.trial(point.number), progress["logs"]["evals"])

    def _make_plan(self, fingerprint: Fingerprint) -> ResumePlan:
        search, launch = self._search, self._group.launch
        study = self._location(self._experiment_name / self._folder_name)
        if isinstance(study, BucketPath):
            study.bucket.retrier.is_hurried = True  # Training waits for each look at the rivals.
        self._rivals = Rivals(study, search, fingerprint)
        return ResumePlan(self._settings, launch, self._store, search, fingerprint, self._rivals)

    def _location(self, below: PurePosixPath) -> Location:
        """Returns a folder in --experiment_dir itself, and not in a bucket's working copy."""
        if not client.is_url(root := self._settings.experiment_dir):
            return Path(root, below)
        return BucketPath.from_url(str(root), timeout_sec=self._timeout_sec) / str(below)

    def _start_wandb(self, trial_folder: Path, provenance: Provenance) -> WandbLog:
        name = f"{self._experiment_name}/{self._folder_name}/{trial_folder.name}"
        tags = [self._workload_name, self._settings.framework]
        config = {**provenance.flags, **(provenance.hyperparameters or {})}
        return WandbLog(trial_folder, name, tags, config)

    def _open_store(self, experiment_name: PurePosixPath) -> LocalStore:
        root, subfolder = self._settings.experiment_dir, str(experiment_name / self._folder_name)
        return bucket_store.open_store(
            root, subfolder, self._search.numbers, self._cache_dir, self._timeout_sec
        )

    def _choose_experiment_name(self) -> PurePosixPath:
        """Returns --experiment_name, with the timestamp that --append_timestamp asks for.

        A job that its launcher has restarted goes back to the folder that it stamped before.
        """
        name = PurePosixPath(self._settings.experiment_name)
        if not self._settings.append_timestamp:
            return name
        if self._group.launch.restarted:
            siblings = bucket_store.names_in(
                self._settings.experiment_dir, str(name.parent), self._timeout_sec
            )
            for sibling in sorted(siblings, reverse=True):
                is_stamped = sibling != name.name and discovery.unstamped(sibling) == name.name
                if is_stamped and self._was_started_by_this_job(name.parent / sibling):
                    return name.parent / sibling
        elif self._settings.resume_last_run:
            logging.warning(
                "--append_timestamp starts a new folder, so there is nothing to resume. To go on "
                "with a stamped one, give its whole name as --experiment_name."
            )
        return PurePosixPath(f"{name}{time.strftime('-%Y-%m-%d-%H-%M-%S')}")

    def _was_started_by_this_job(self, experiment_name: PurePosixPath) -> bool:
        with contextlib.closing(self._open_store(experiment_name)) as store:
            store.validate()
            numbers, job_id = self._search.numbers, self._group.launch.job_id
            # Under --stop_beaten_trials, any of the trials may be the first or the last to run.
            launches = map(store.folder.read_first_launch, numbers)
            if all(launch.get("job", "unknown") != job_id for launch in launches):
                return False
            # If the launcher gives its jobs no id, a finished experiment is taken as another job's.
            last_numbers = numbers if self._settings.stop_beaten_trials else numbers[-1:]
            summaries = (read_summary(store.folder.trial(number)) for number in last_numbers)
            return job_id is not None or not all(s and s.status.is_result for s in summaries)
