"""What a launch does about trials that are already in its folder."""

import secrets
from dataclasses import replace
from typing import Any

from absl import logging

from algoperf.errors import UsageError, require_writable
from algoperf.records.folders import HPARAMS_FILE, WorkloadFolder
from algoperf.records.summary import Summary, read_summary
from algoperf.runner.settings import Settings
from algoperf.runner.tuning import Point, Search, read_point

# The flags that say what a trial measures. A study that is resumed must keep them.
_DEFINING_FLAGS = (
    *("rng_seed", "rules", "tuning_ruleset", "fake_data", "workload_config", "precision"),
    *("global_batch_size", "eval_every_steps", "skip_evals", "validation_only"),
)


class EarlierTrials:
    """Making one only looks, so that a launch which is then refused has changed nothing."""

    def __init__(
        self, settings: Settings, folder: WorkloadFolder, search: Search, submission_sha256: str
    ) -> None:
        self._settings = settings
        self._folder = folder
        require_writable(folder.path, "--experiment_dir")
        self._started = [number for number in search.numbers if folder.has_records(number)]
        resumed = self._started if settings.resume_last_run and not settings.overwrite else []
        launches = {number: folder.launch_of(number) for number in resumed}
        seeds = (settings.rng_seed, *(launch.get("rng_seed") for launch in launches.values()))
        self.rng_seed: int = next((s for s in seeds if type(s) is int), secrets.randbits(32))
        for number, launch in launches.items():
            self._require_same_launch(number, launch, submission_sha256)
        self.finished: dict[int, Summary] = {}
        self.points = points = search.points(self.rng_seed)
        if settings.overwrite:
            return
        if self._started and not settings.resume_last_run:
            raise UsageError(
                f"{folder.trial(self._started[0])} already holds results. Pass --overwrite to "
                "replace them, --resume_last_run to keep the finished trials and run the rest, or "
                "--append_timestamp or another --experiment_name to start beside them."
            )
        for number in self._started:
            summary = read_summary(folder.trial(number))
            if summary is None and (folder.trial(number) / "eval_measurements.csv").exists():
                raise UsageError(
                    f"{folder.trial(number)} has results but no summary.json, so it cannot be "
                    "resumed. Choose another --experiment_name, or pass --overwrite."
                )
            if summary is not None and summary.status.is_result:
                self.finished[number] = summary
        self.points = [self._with_stored_values(point) for point in points]

    def make_room(self) -> None:
        settings, folder = self._settings, self._folder
        if settings.overwrite:
            # Trials left from a longer search would be scored with this one, so they go too. A
            # slice leaves them, since they belong to the launches that run beside it.
            is_slice = (settings.hparam_start_index, settings.hparam_end_index) != (None, None)
            ours = [point.number for point in self.points]
            for number in ours if is_slice else folder.trial_numbers():
                folder.remove_trial(number)
            return
        for number in self._started:
            if number in self.finished:
                logging.info("Trial %d has finished already, and is kept.", number)
            else:
                logging.warning(
                    "Trial %d did not finish, and starts again from its first step. Its records "
                    "move to %s.",
                    number,
                    folder.set_aside(number),
                )

    def _require_same_launch(self, number: int, launch: dict[str, Any], sha256: str) -> None:
        given = {name: getattr(self._settings, name) for name in _DEFINING_FLAGS}
        if given["rng_seed"] is None:  # Slices that drew their seeds each have their own.
            del given["rng_seed"]
        changes = [
            f"--{name} was {launch[name]}, not {value}"
            for name, value in given.items()
            if launch.get(name, value) != value
        ]
        if launch.get("submission_sha256", sha256) != sha256:
            changes.append("the submission's file was different")
        if changes:
            raise UsageError(
                f"{self._folder.trial(number)} cannot be resumed: {', and '.join(changes)}. "
                "Repeat that command, choose another --experiment_name, or pass --overwrite."
            )

    def _with_stored_values(self, point: Point) -> Point:
        path = self._folder.trial(point.number) / HPARAMS_FILE
        if point.values is None or not path.exists():
            return point
        stored = read_point(path)
        if stored != point.values:
            logging.warning("%s overrides point %d of the search.", path, point.number)
        return replace(point, values=stored)
