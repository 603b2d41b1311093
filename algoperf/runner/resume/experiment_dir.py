"""Rank 0's dealings with the experiment's folder. The other ranks get its answers."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from absl import logging

from algoperf.distributed.group import Team
from algoperf.records import bucket_store, discovery, machine
from algoperf.records.checkpoints import Checkpoint
from algoperf.records.folders import WorkloadFolder
from algoperf.records.local_store import Home
from algoperf.records.summary import Summary, read_summary
from algoperf.records.trial_writer import Provenance, TrialWriter, Writer, read_launches
from algoperf.records.wandb_log import WandbLog
from algoperf.runner.loading.context import Job
from algoperf.runner.loading.legacy_workload import plain_settings
from algoperf.runner.loading.workload import WorkloadChoice
from algoperf.runner.resume.plan import EarlierTrials
from algoperf.runner.resume.recorder import Start
from algoperf.runner.settings import Settings
from algoperf.runner.tuning import Point, Search


class Desk:
    _home: Home
    _earlier: EarlierTrials

    def __init__(
        self,
        settings: Settings,
        team: Team,
        search: Search,
        choice: WorkloadChoice,
        facts: Mapping[str, Any],
    ) -> None:
        self._settings, self._team, self._search = settings, team, search
        self._workload_folder = f"{choice.name}_{settings.framework}"
        self._cache_dir = choice.inputs.cache_dir

        def look() -> list[str]:
            self._experiment = self._choose_experiment()
            with contextlib.ExitStack() as on_refusal:
                self._home = self._open(self._experiment)
                on_refusal.callback(self._home.close)
                self._home.look()
                EarlierTrials(settings, team.launch, self._home, search, facts)
                on_refusal.pop_all()
            return [self._home.place, str(self._home.folder.path)]

        self.place, path = team.by_leader("the experiment's folder", look)
        self._folder = WorkloadFolder(Path(path))

    def close(self) -> None:
        if self._team.leads:
            self._home.close()

    def plan(self, facts: Mapping[str, Any]) -> tuple[int, list[Point], dict[int, Summary]]:
        """Claims the trials. Returns the seed, the points, and the trials that have finished."""

        def claim() -> list[Any]:
            home, launch = self._home, self._team.launch
            home.claim()
            # Again, since another launch may have come and gone while the framework loaded.
            self._earlier = earlier = EarlierTrials(
                self._settings, launch, home, self._search, facts
            )
            earlier.make_room()
            home.push(must=True)
            finished = earlier.finished.values()
            as_json = dataclasses.asdict
            return [earlier.rng_seed, [*map(as_json, earlier.points)], [*map(as_json, finished)]]

        seed, points, finished = self._team.by_leader("the plan", claim)
        summaries = {fields["trial"]: Summary.from_json(fields) for fields in finished}
        return seed, [Point(**fields) for fields in points], summaries

    @contextlib.contextmanager
    def opened(
        self, job: Job, point: Point, meta_data: Mapping[str, Any]
    ) -> Iterator[tuple[Start, list[dict[str, Any]], float]]:
        """A trial's start, its earlier launches, and the seconds that finding a checkpoint took."""
        writer, checkpoint, summary, leads = Writer(), None, None, self._team.leads

        def prepare() -> list[Any]:
            nonlocal writer, checkpoint, summary
            began = time.monotonic()
            checkpoint = self._earlier.checkpoint_for(point)
            seconds = time.monotonic() - began if checkpoint else 0.0
            summary = read_summary(self._folder.trial(point.number))
            writer = self._writer(job, point, meta_data, checkpoint)
            launches = read_launches(self._folder.trial(point.number))
            return [checkpoint and checkpoint.progress, launches, seconds]

        progress, launches, seconds = self._team.by_leader("the start of a trial", prepare)
        start = Start(
            point=point,
            folder=self._folder,
            writer=writer,
            push=self._home.push if leads else lambda: None,
            progress=progress,
            checkpoint=checkpoint,
            earlier_summary=summary,
        )
        try:
            with contextlib.closing(writer):
                yield start, launches, seconds
        except BaseException:
            with contextlib.suppress(Exception):
                start.push()
            raise
        self._team.by_leader("the end of a trial", lambda: self._home.push(must=True))

    def _writer(
        self, job: Job, point: Point, meta_data: Mapping[str, Any], checkpoint: Checkpoint | None
    ) -> TrialWriter:
        settings, backend, folder = job.settings, job.backend, self._folder.trial(point.number)
        flags = dataclasses.asdict(settings)
        if settings.framework == "pytorch" and settings.device != "xla":
            flags["torch_compile"] = backend.compiles
        meta_data = {
            **{f"workload.{name}": value for name, value in plain_settings(job.workload).items()},
            **{f"input.{name}": value for name, value in job.input_facts.items()},
            "rng_seed": settings.rng_seed,
            "rules": settings.rules,
            "global_batch_size": job.batch_size,
            "device_kind": backend.device_kind,
            "device_count": backend.device_count,
            "process_count": self._team.size,
            "job": self._team.launch.job,
            "drawn_point": point.drawn,
            **meta_data,
            **machine.describe_machine(),
        }
        provenance = Provenance(
            flags=flags, meta_data=meta_data, hyperparameters=point.values, sources=job.sources
        )
        writer = TrialWriter(
            folder, provenance, checkpoint.progress["logs"] if checkpoint else None
        )
        if settings.use_wandb:
            name = f"{self._experiment}/{self._workload_folder}/{folder.name}"
            tags = [job.workload_name, settings.framework]
            writer.mirrors.append(WandbLog(folder, name, tags, flags | (point.values or {})))
        return writer

    def _open(self, experiment: PurePosixPath) -> Home:
        root, below = self._settings.experiment_dir, str(experiment / self._workload_folder)
        return bucket_store.open_home(root, below, self._search.numbers, self._cache_dir)

    def _choose_experiment(self) -> PurePosixPath:
        name, launch = PurePosixPath(self._settings.experiment_name), self._team.launch
        if not self._settings.append_timestamp:
            return name
        if launch.restarted:  # It has probably stamped a folder already.
            names = bucket_store.names_in(self._settings.experiment_dir, str(name.parent))
            for stamped in (name.parent / n for n in sorted(names, reverse=True) if n != name.name):
                if discovery.unstamped(stamped.name) == name.name and self._is_this_jobs(stamped):
                    return stamped
        elif self._settings.resume_last_run:
            logging.warning(
                "--append_timestamp starts a new folder, so there is nothing to resume. To go on "
                "with a stamped one, give its whole name as --experiment_name."
            )
        return PurePosixPath(f"{name}{time.strftime('-%Y-%m-%d-%H-%M-%S')}")

    def _is_this_jobs(self, experiment: PurePosixPath) -> bool:
        with contextlib.closing(self._open(experiment)) as home:
            home.look()
            numbers, job = self._search.numbers, self._team.launch.job
            if home.folder.launch_of(numbers[0]).get("job", "unknown") != job:
                return False
            # Where the launcher gives no name to a job, one that finished is taken for another's.
            last = read_summary(home.folder.trial(numbers[-1]))
            return job is not None or not (last and last.status.is_result)
