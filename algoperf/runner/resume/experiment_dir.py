"""Rank 0's dealings with the experiment's folder. The other ranks get its answers."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from absl import logging

from algoperf.distributed.group import ControlGroup
from algoperf.records import bucket_store, discovery, machine
from algoperf.records.checkpoints import Checkpoint, Checkpoints
from algoperf.records.folders import WorkloadFolder
from algoperf.records.local_store import LocalStore
from algoperf.records.summary import Summary, read_summary
from algoperf.records.trial_writer import Provenance, TrialWriter, Writer, read_launches
from algoperf.records.wandb_log import WandbLog
from algoperf.runner.loading.context import RunContext
from algoperf.runner.loading.legacy_workload import plain_settings
from algoperf.runner.loading.workload import WorkloadChoice
from algoperf.runner.resume.fingerprint import Fingerprint
from algoperf.runner.resume.plan import ResumePlan
from algoperf.runner.resume.trial_files import ResumeInfo, TrialFiles
from algoperf.runner.settings import Settings
from algoperf.runner.tuning import Point, Search


class ExperimentDir:
    _home: LocalStore
    _earlier: ResumePlan

    def __init__(
        self,
        settings: Settings,
        group: ControlGroup,
        search: Search,
        choice: WorkloadChoice,
        fingerprint: Fingerprint,
    ) -> None:
        self._settings, self._group, self._search = settings, group, search
        self._workload_folder = f"{choice.name}_{settings.framework}"
        self._cache_dir = choice.inputs.cache_dir

        def look() -> list[str]:
            self._experiment = self._choose_experiment()
            with contextlib.ExitStack() as on_refusal:
                self._home = self._open(self._experiment)
                on_refusal.callback(self._home.close)
                self._home.validate()
                ResumePlan(settings, group.launch, self._home, search, fingerprint)
                on_refusal.pop_all()
            return [self._home.place, str(self._home.folder.path)]

        self.place, path = group.run_on_rank_zero("the experiment's folder", look)
        self._folder = WorkloadFolder(Path(path))

    def close(self) -> None:
        if self._group.is_rank_zero:
            self._home.close()

    def plan(self, fingerprint: Fingerprint) -> tuple[int, list[Point], dict[int, Summary]]:
        """Claims the trials. Returns the seed, the points, and the trials that have finished."""

        def claim() -> list[Any]:
            home, launch = self._home, self._group.launch
            home.lock()
            # Again, since another launch may have come and gone while the framework loaded.
            self._earlier = earlier = ResumePlan(
                self._settings, launch, home, self._search, fingerprint
            )
            earlier.make_room()
            home.sync(must=True)
            finished = earlier.finished.values()
            as_json = dataclasses.asdict
            return [earlier.rng_seed, [*map(as_json, earlier.points)], [*map(as_json, finished)]]

        seed, points, finished = self._group.run_on_rank_zero("the plan", claim)
        summaries = {fields["trial"]: Summary.from_json(fields) for fields in finished}
        return seed, [Point(**fields) for fields in points], summaries

    @contextlib.contextmanager
    def opened(
        self, context: RunContext, point: Point, meta_data: Mapping[str, Any]
    ) -> Iterator[TrialFiles]:
        """A trial's start, its earlier launches, and the seconds that finding a checkpoint took."""
        writer, checkpoint, summary, is_rank_zero = Writer(), None, None, self._group.is_rank_zero

        def prepare() -> list[Any]:
            nonlocal writer, checkpoint, summary
            began = time.monotonic()
            checkpoint = self._earlier.checkpoint_for(point)
            seconds = time.monotonic() - began if checkpoint else 0.0
            summary = read_summary(self._folder.trial(point.number))
            writer = self._writer(context, point, meta_data, checkpoint)
            launches = read_launches(self._folder.trial(point.number))
            return [checkpoint and checkpoint.progress, launches, seconds]

        progress, launches, seconds = self._group.run_on_rank_zero("the start of a trial", prepare)
        start = TrialFiles(
            folder=self._folder.trial(point.number),
            traces=self._folder.traces,
            step_traces=self._folder.step_traces(point.number),
            checkpoints=Checkpoints(self._folder.trial(point.number)),
            writer=writer,
            sync=self._home.sync if is_rank_zero else lambda: None,
            resume=ResumeInfo(
                progress=progress,
                launches=launches,
                search_sec=seconds,
                checkpoint=checkpoint,
                summary=summary,
            ),
        )
        try:
            with contextlib.closing(writer):
                yield start
        except BaseException:
            with contextlib.suppress(Exception):
                start.sync()
            raise
        self._group.run_on_rank_zero("the end of a trial", lambda: self._home.sync(must=True))

    def _writer(
        self,
        context: RunContext,
        point: Point,
        meta_data: Mapping[str, Any],
        checkpoint: Checkpoint | None,
    ) -> TrialWriter:
        settings, backend, folder = (
            context.settings,
            context.backend,
            self._folder.trial(point.number),
        )
        flags = dataclasses.asdict(settings)
        if settings.framework == "pytorch" and settings.device != "xla":
            flags["torch_compile"] = backend.compiles
        meta_data = {
            **{
                f"workload.{name}": value
                for name, value in plain_settings(context.workload).items()
            },
            **{f"input.{name}": value for name, value in context.input_facts.items()},
            "rng_seed": settings.rng_seed,
            "rules": settings.rules,
            "global_batch_size": context.batch_size,
            "device_kind": backend.device_kind,
            "device_count": backend.device_count,
            "process_count": self._group.size,
            "job": self._group.launch.job_id,
            "drawn_point": point.drawn,
            **meta_data,
            **machine.describe_machine(),
        }
        provenance = Provenance(
            flags=flags,
            meta_data=meta_data,
            hyperparameters=point.values,
            sources=context.sources.contents,
        )
        writer = TrialWriter(
            folder, provenance, checkpoint.progress["logs"] if checkpoint else None
        )
        if settings.use_wandb:
            name = f"{self._experiment}/{self._workload_folder}/{folder.name}"
            tags = [context.workload_name, settings.framework]
            writer.mirrors.append(WandbLog(folder, name, tags, flags | (point.values or {})))
        return writer

    def _open(self, experiment: PurePosixPath) -> LocalStore:
        root, below = self._settings.experiment_dir, str(experiment / self._workload_folder)
        return bucket_store.open_store(root, below, self._search.numbers, self._cache_dir)

    def _choose_experiment(self) -> PurePosixPath:
        name, launch = PurePosixPath(self._settings.experiment_name), self._group.launch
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
            home.validate()
            numbers, job_id = self._search.numbers, self._group.launch.job_id
            if home.folder.launch_of(numbers[0]).get("job", "unknown") != job_id:
                return False
            # Where the launcher gives no name to a job, one that finished is taken for another's.
            last = read_summary(home.folder.trial(numbers[-1]))
            return job_id is not None or not (last and last.status.is_result)
