"""Decides what a launch does about the trials that are already in its folder."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from absl import logging

from algoperf.distributed.env import Launch
from algoperf.errors import UsageError
from algoperf.records.checkpoints import Checkpoint, DamagedError
from algoperf.records.folders import HPARAMS_FILE
from algoperf.records.local_store import LocalStore
from algoperf.records.summary import Status, Summary, read_summary
from algoperf.runner.loading.submission import find_submission
from algoperf.runner.resume.fingerprint import Fingerprint, checkpoint_stamp
from algoperf.runner.rivals import Rivals
from algoperf.runner.settings import Settings
from algoperf.runner.tuning import Point, Search, read_point


class ResumePlan:
    """Says of each trial whether it is kept, resumed, replaced or new, or refuses the launch.

    `ExperimentDir` makes it on rank 0, and hands it the open store. Making a plan only reads the
    folder, so a launch that is refused has changed nothing.
    """

    def __init__(
        self,
        settings: Settings,
        launch: Launch,
        store: LocalStore,
        search: Search,
        fingerprint: Fingerprint,
        rivals: Rivals,
    ) -> None:
        self._settings, self._launch, self._store, self._rivals = settings, launch, store, rivals
        self._folder = folder = store.folder
        self._numbers = search.numbers
        stored = {n: self._read_launch(n) for n in search.numbers if folder.has_records(n)}
        # The flags and meta data of each trial that this launch keeps or resumes, by its number.
        self._resumed = {n: record for n, record in stored.items() if self._resumes(record)}
        self._require_room([number for number in stored if number not in self._resumed])

        seeds = [settings.rng_seed, *(record.get("rng_seed") for record in self._resumed.values())]
        self.rng_seed: int = next((s for s in seeds if type(s) is int), secrets.randbits(32))
        self.finished: dict[int, Summary] = {}
        self.points: list[Point] = []
        for point in search.points(self.rng_seed):
            if point.number in self._resumed:
                point = self._plan_resume(point, fingerprint)
            elif not settings.overwrite:
                point = self._with_stored_values(point)
            self.points.append(point)

    def make_room(self) -> None:
        """Deletes the trials that --overwrite replaces, and logs what becomes of the others."""
        settings, folder = self._settings, self._folder
        if self._launch.restarted and self._resumed:
            ignored = ", and --overwrite is ignored" if settings.overwrite else ""
            logging.info("The launcher has restarted this command, so it resumes%s.", ignored)
            all_name_a_job = all(record.get("job") for record in self._resumed.values())
            if self._launch.job_id and not all_name_a_job:
                logging.warning(
                    "%s has trials that this job did not start. They are kept; if they were to be "
                    "replaced, submit the job again.",
                    self._store.place,
                )
        for point in self.points:
            if point.number in self.finished:
                logging.info("Trial %d has finished already, and is kept.", point.number)
            elif settings.overwrite and point.number not in self._resumed:
                folder.remove_trial(point.number)
            elif point.values != point.drawn:
                path = f"{self._store.name_of(point.number)}/{HPARAMS_FILE}"
                logging.warning("%s overrides point %d of the search.", path, point.number)
        is_slice = (settings.hparam_start_index, settings.hparam_end_index) != (None, None)
        leftovers = [folder.trial(n).name for n in folder.trial_numbers() if n not in self._numbers]
        if settings.overwrite and leftovers and not is_slice:
            logging.warning(
                "%s also has %s, which this launch does not replace. Remove them, or they will be "
                "scored together with the new trials.",
                *(self._store.place, ", ".join(leftovers)),
            )

    def checkpoint_for(self, point: Point) -> Checkpoint | None:
        """Returns the newest undamaged checkpoint of a trial, or None if the trial starts afresh.

        Damaged checkpoints are moved aside, and so are all the trial's records if none is left.
        """
        if point.number not in self._resumed:
            return None
        checkpoints = self._folder.checkpoints(point.number)
        trial_name = self._store.name_of(point.number)
        for step in checkpoints.steps():
            try:
                checkpoint = checkpoints.open(step)
                if lost := checkpoint.progress["lost"]:
                    raise DamagedError(f"it lacks {', '.join(lost)}")
                self._require_fit(point, checkpoint)
                checkpoint.verify(self._store.fetch)
            except DamagedError as error:
                message = "%s/checkpoint_%d is damaged or incomplete, and is not used: %s."
                logging.warning(message, trial_name, step, error)
                checkpoints.set_aside(step)
                continue
            logging.info("Trial %d resumes from step %d.", point.number, step)
            return checkpoint
        attempt_folder = self._folder.set_aside(point.number)
        logging.warning(
            "Trial %d did not finish and has no checkpoint to go on from, so it starts again from "
            "its first step. Its records move to %s/%s.",
            *(point.number, trial_name, attempt_folder.name),
        )
        return None

    def _read_launch(self, number: int) -> dict[str, Any]:
        """Returns what a trial was launched with, or nothing if every record of it is damaged."""
        if record := self._folder.read_first_launch(number):
            return record
        checkpoint = self._newest_checkpoint(number)
        return checkpoint.progress.get("launch", {}) if checkpoint else {}

    def _resumes(self, record: Mapping[str, Any]) -> bool:
        """Returns whether the launch goes on with the trial that has these flags and meta data."""
        settings, job_id = self._settings, self._launch.job_id
        # A restarted job resumes its own trials, even under --overwrite. Another job's trial can
        # still be here if the first attempt died before it could overwrite it.
        if self._launch.restarted and (job_id is None or record.get("job") in (None, job_id)):
            return True
        return bool(settings.resume_last_run) and not settings.overwrite

    def _require_room(self, occupied: list[int]) -> None:
        """Refuses to write over results without --overwrite, and ever over other people's files."""
        if occupied and not self._settings.overwrite:
            raise UsageError(
                f"{self._store.name_of(occupied[0])} already holds results. Pass --overwrite to "
                "replace them, --resume_last_run to go on from them, or --append_timestamp or "
                "another --experiment_name to start beside them."
            )
        for number in (n for n in self._numbers if not self._folder.has_records(n)):
            if names := self._folder.foreign_files(number):
                raise UsageError(
                    f"{self._store.name_of(number)} is not a trial's folder: it holds {names[0]}. "
                    "Move it away, or choose another --experiment_name."
                )

    def _plan_resume(self, point: Point, fingerprint: Fingerprint) -> Point:
        """Checks that a stored trial is this launch's, and notes whether it has finished.

        Returns the point with the seed and the hyperparameters that the trial began with.
        """
        record = self._resumed[point.number]
        summary = read_summary(self._folder.trial(point.number))
        is_from_this_harness = summary is not None or "submission_sha256" in record
        if not is_from_this_harness and self._folder.has_csv_files(point.number):
            raise self._refusal(point, "it has results but no summary.json")
        checkpoint = self._newest_checkpoint(point.number)
        if not record and (checkpoint or (summary and summary.global_step)):
            raise UsageError(
                f"{self._store.name_of(point.number)} cannot be resumed: flags_0.json or "
                "meta_data_0.json is damaged or missing, so nothing shows what the trial was run "
                "with. Restore the file from a copy, choose another --experiment_name, or pass "
                "--overwrite."
            )
        if checkpoint:  # It adds what the release that began the trial did not record.
            record = checkpoint.progress.get("launch", {}) | record
        point = self._with_stored_values(point)
        if summary is not None:  # Without --rng_seed, each slice of a search has drawn its own.
            point = replace(point, seed=summary.seed)
        changes = fingerprint.with_point(point).changes_since(
            Fingerprint.from_records(record, summary)
        )
        if checkpoint:
            changes += self._changed_late_helpers(checkpoint)
        if changes:
            raise self._refusal(point, ", and ".join(changes))

        if summary and self._has_finished(point, summary, checkpoint):
            self.finished[point.number] = summary
        elif checkpoint and not checkpoint.progress["lost"]:
            self._require_fit(point, checkpoint)
        return point

    def _has_finished(self, point: Point, summary: Summary, checkpoint: Checkpoint | None) -> bool:
        """Returns whether a stored trial is kept as it is, under this launch's flags."""
        settings = self._settings
        if summary.status is Status.BEATEN:
            return settings.stop_beaten_trials and self._rivals.still_beat(point.number, summary)
        # A higher step limit reopens a finished trial only if there is a checkpoint to go on from.
        if checkpoint:
            return summary.is_complete(settings.max_global_steps)
        return summary.status.is_result

    def _changed_late_helpers(self, checkpoint: Checkpoint) -> list[str]:
        """Returns a clause for each changed helper that the trial loaded while it was running."""
        folder = find_submission(self._settings).absolute().parent
        return [
            f"the file {path} was different"
            for path, sha256 in checkpoint.progress.get("late_helpers_sha256", {}).items()
            if os.path.isfile(file := folder / path)
            and hashlib.sha256(file.read_bytes()).hexdigest() != sha256
        ]

    def _newest_checkpoint(self, number: int) -> Checkpoint | None:
        """Returns the newest checkpoint whose manifest can be read. Its arrays are not verified."""
        checkpoints = self._folder.checkpoints(number)
        for step in checkpoints.steps():
            with contextlib.suppress(DamagedError):
                return checkpoints.open(step)
        return None

    def _require_fit(self, point: Point, checkpoint: Checkpoint) -> None:
        """Refuses a checkpoint that does not suit this trial, step limit or number of ranks."""
        progress, limit = checkpoint.progress, self._settings.max_global_steps
        name, step = checkpoint.folder.name, progress["state"]["global_step"]
        if progress["trial"] != checkpoint_stamp(point):
            raise self._refusal(point, f"{name} is from another seed or point")
        if limit and limit < step:
            raise self._refusal(point, f"--max_global_steps={limit} is before its {name}")
        positions, per_rank_state = progress["positions"], progress["differs_by_rank"]
        if not per_rank_state and len(set(positions)) > 1:
            per_rank_state = ["the position in the data"]
        if len(positions) != self._launch.size and per_rank_state:
            raise self._refusal(
                point,
                f"it ran on {len(positions)} processes, not {self._launch.size}, and each rank has "
                f"its own {', '.join(per_rank_state)}",
            )

    def _refusal(self, point: Point, reason: str) -> UsageError:
        return UsageError(
            f"{self._store.name_of(point.number)} cannot be resumed: {reason}. Repeat the command "
            "that began it, choose another --experiment_name, or pass --overwrite."
        )

    def _with_stored_values(self, point: Point) -> Point:
        """Returns the point with the values of the trial's hparams.json, if there is one."""
        path = self._folder.hparams_file(point.number)
        if point.values is None or not path.exists():
            return point
        return replace(point, values=read_point(path))
