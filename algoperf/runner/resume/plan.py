"""What a launch does about trials that are already in its folder. Only rank 0 looks."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from absl import logging

from algoperf.distributed.env import Launch
from algoperf.errors import UsageError
from algoperf.records.checkpoints import Checkpoint, Checkpoints, DamagedError
from algoperf.records.folders import HPARAMS_FILE
from algoperf.records.local_store import LocalStore
from algoperf.records.summary import Summary, read_summary
from algoperf.runner.resume.fingerprint import Fingerprint, checkpoint_stamp
from algoperf.runner.settings import Settings
from algoperf.runner.tuning import Point, Search, read_point


class ResumePlan:
    """Making one only looks, so that a launch which is then refused has changed nothing."""

    def __init__(
        self,
        settings: Settings,
        launch: Launch,
        home: LocalStore,
        search: Search,
        fingerprint: Fingerprint,
    ) -> None:
        self._settings, self._launch, self._home = settings, launch, home
        self._folder = folder = home.folder
        self._numbers = search.numbers
        launches = {n: folder.launch_of(n) for n in search.numbers if folder.has_records(n)}
        self._resumed = {n: its for n, its in launches.items() if self._resumes(its)}
        self._require_room([number for number in launches if number not in self._resumed])

        seeds = (settings.rng_seed, *(its.get("rng_seed") for its in self._resumed.values()))
        self.rng_seed: int = next((s for s in seeds if type(s) is int), secrets.randbits(32))
        self.finished: dict[int, Summary] = {}
        self.points: list[Point] = []
        for point in search.points(self.rng_seed):
            if point.number in self._resumed:
                point = self._take_up(point, fingerprint)
            elif not settings.overwrite:
                point = self._with_stored_values(point)
            self.points.append(point)

    def make_room(self) -> None:
        settings, folder = self._settings, self._folder
        if self._launch.restarted and self._resumed:
            ignored = ", and --overwrite is ignored" if settings.overwrite else ""
            logging.info("The launcher has restarted this command, so it resumes%s.", ignored)
            if self._launch.job_id and not all(its.get("job") for its in self._resumed.values()):
                logging.warning(
                    "%s has trials that this job did not start. They are kept; if they were to be "
                    "replaced, submit the job again.",
                    self._home.place,
                )
        for point in self.points:
            if point.number in self.finished:
                logging.info("Trial %d has finished already, and is kept.", point.number)
            elif settings.overwrite and point.number not in self._resumed:
                folder.remove_trial(point.number)
            elif point.values != point.drawn:
                path = f"{self._home.name_of(point.number)}/{HPARAMS_FILE}"
                logging.warning("%s overrides point %d of the search.", path, point.number)
        is_slice = (settings.hparam_start_index, settings.hparam_end_index) != (None, None)
        others = [folder.trial(n).name for n in folder.trial_numbers() if n not in self._numbers]
        if settings.overwrite and others and not is_slice:
            logging.warning(
                "%s also has %s, which this launch does not replace. Remove them, or they will be "
                "scored together with the new trials.",
                *(self._home.place, ", ".join(others)),
            )

    def checkpoint_for(self, point: Point) -> Checkpoint | None:
        """The newest that is whole. What stands in the way of going on from it is moved aside."""
        if point.number not in self._resumed:
            return None
        checkpoints = Checkpoints(self._folder.trial(point.number), self._home.fetch)
        name = self._home.name_of(point.number)
        for step in checkpoints.steps():
            try:
                checkpoint = checkpoints.open(step)
                if lost := checkpoint.progress["lost"]:
                    raise DamagedError(f"it lacks {', '.join(lost)}")
                self._require_fit(point, checkpoint)
                checkpoints.verify(checkpoint)
            except DamagedError as error:
                message = "%s/checkpoint_%d is damaged or incomplete, and is not used: %s."
                logging.warning(message, name, step, error)
                checkpoints.set_aside(step)
                continue
            logging.info("Trial %d resumes from step %d.", point.number, step)
            return checkpoint
        logging.warning(
            "Trial %d did not finish and has no checkpoint to go on from, so it starts again from "
            "its first step. Its records move to %s/%s.",
            *(point.number, name, self._folder.set_aside(point.number).name),
        )
        return None

    def _resumes(self, earlier: Mapping[str, Any]) -> bool:
        settings, job_id = self._settings, self._launch.job_id
        # Not another job's trial, which the first attempt died too early to overwrite.
        if self._launch.restarted and (job_id is None or earlier.get("job") in (None, job_id)):
            return True
        return bool(settings.resume_last_run) and not settings.overwrite

    def _require_room(self, occupied: list[int]) -> None:
        if occupied and not self._settings.overwrite:
            raise UsageError(
                f"{self._home.name_of(occupied[0])} already holds results. Pass --overwrite to "
                "replace them, --resume_last_run to go on from them, or --append_timestamp or "
                "another --experiment_name to start beside them."
            )
        for number in (n for n in self._numbers if not self._folder.has_records(n)):
            if names := self._folder.strangers(number):
                raise UsageError(
                    f"{self._home.name_of(number)} is not a trial's folder: it holds {names[0]}. "
                    "Move it away, or choose another --experiment_name."
                )

    def _take_up(self, point: Point, fingerprint: Fingerprint) -> Point:
        folder, earlier = self._folder.trial(point.number), self._resumed[point.number]
        summary = read_summary(folder)
        is_from_this_harness = summary is not None or "version.algoperf" in earlier
        if not is_from_this_harness and self._folder.has_csv_files(point.number):
            raise self._refusal(point, "it has results but no summary.json")
        point = self._with_stored_values(point)
        if summary is not None:  # Slices that drew their seeds each have their own.
            point = replace(point, seed=summary.seed)
        stored = Fingerprint.from_records(earlier, summary)
        if changes := fingerprint.with_point(point).changes_since(stored):
            raise self._refusal(point, ", and ".join(changes))

        checkpoints, newest = Checkpoints(folder), None
        for step in checkpoints.steps():
            try:
                newest = checkpoints.open(step)
                break
            except DamagedError:
                continue
        limit = self._settings.max_global_steps
        # Without a checkpoint, a higher limit cannot open it again.
        if summary and (summary.is_complete(limit) if newest else summary.status.is_result):
            self.finished[point.number] = summary
        elif newest and not newest.progress["lost"]:
            self._require_fit(point, newest)
        return point

    def _require_fit(self, point: Point, checkpoint: Checkpoint) -> None:
        progress, limit = checkpoint.progress, self._settings.max_global_steps
        name, step = checkpoint.folder.name, progress["state"]["global_step"]
        if progress["trial"] != checkpoint_stamp(point):
            raise self._refusal(point, f"{name} is from another seed or point")
        if limit and limit < step:
            raise self._refusal(point, f"--max_global_steps={limit} is before its {name}")
        positions = progress["positions"]
        differs = progress["differs_by_rank"] or ["the position in the data"] * (
            len(set(positions)) > 1
        )
        if len(positions) != self._launch.size and differs:
            raise self._refusal(
                point,
                f"it ran on {len(positions)} processes, not {self._launch.size}, and each rank has "
                f"its own {', '.join(differs)}",
            )

    def _refusal(self, point: Point, reason: str) -> UsageError:
        return UsageError(
            f"{self._home.name_of(point.number)} cannot be resumed: {reason}. Repeat the command "
            "that began it, choose another --experiment_name, or pass --overwrite."
        )

    def _with_stored_values(self, point: Point) -> Point:
        path = self._folder.hparams_file(point.number)
        if point.values is None or not path.exists():
            return point
        return replace(point, values=read_point(path))
