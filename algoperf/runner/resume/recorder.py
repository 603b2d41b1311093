"""Keeps a trial's summary up to date, with its launches and the reasons why it is unofficial."""

import math
from collections.abc import Mapping
from typing import Any

from absl import logging

from algoperf import spec
from algoperf.hyperparameters import unread_names
from algoperf.records.summary import Status, Summary
from algoperf.runner.clock import Clock
from algoperf.runner.loading.context import RunContext
from algoperf.runner.resume.trial_files import TrialFiles
from algoperf.runner.state import TrialState
from algoperf.runner.telemetry.goodput import GoodputTracker
from algoperf.runner.tuning import Point
from algoperf.workloads.wmt_transformer.train_mode import TrainMode


class TrialRecorder:
    """Turns the state of a trial into its summary.json and launches.json. It changes no state."""

    def __init__(
        self,
        context: RunContext,
        point: Point,
        hyperparameters: spec.Hyperparameters,
        state: TrialState,
        clock: Clock,
        files: TrialFiles,
        goodput: GoodputTracker,
    ) -> None:
        self._context, self._point, self._hyperparameters = context, point, hyperparameters
        self._state, self._clock, self._files, self._goodput = state, clock, files, goodput
        self.writer = files.writer
        self.params_sha256: str | None = None  # It is set when the trial has ended.
        self.unofficial = context.unofficial_now()
        self.train_mode = TrainMode.begin_trial(context.workload, files.resume.progress)
        self._unread_by_earlier_launches = list(point.values or ())
        if files.resume.progress:
            self._continue_from(files.resume.progress)

    def write_launches(self) -> None:
        self.writer.write_launches(self._goodput.launches())

    def write_summary(self, status: Status = Status.RUNNING, error: str | None = None) -> Summary:
        """Writes the summary as it stands, and returns it. Any status but RUNNING is final."""
        self.train_mode.report(self.note_unofficial)
        summary = self._summary(status, error)
        self.writer.write_summary(summary, is_last=status is not Status.RUNNING)
        self.write_launches()
        return summary

    def restore_earlier_summary(self) -> bool:
        """Writes back the summary that this launch found, and returns whether it could.

        This is for a resume that is refused only while it restores. The old summary is still true
        if it is of the checkpoint's step, because then no row of the logs has been dropped.
        """
        earlier_summary = self._files.resume.summary
        if earlier_summary is None or earlier_summary.global_step != self._state.global_step:
            return False
        self.writer.write_summary(earlier_summary, is_last=True)
        return True

    def note_unofficial(self, reason: str) -> None:
        """Adds a reason why the trial is unofficial, and warns of it unless it is known."""
        if reason not in self.unofficial:
            self.unofficial = [*self.unofficial, reason]
            logging.warning("The trial is unofficial: %s.", reason)

    def unread_hyperparameters(self) -> list[str]:
        """Returns the hyperparameters that the submission has not read in any launch so far."""
        unread = [] if self._hyperparameters is None else unread_names(self._hyperparameters)
        return [name for name in unread if name in self._unread_by_earlier_launches]

    def _continue_from(self, progress: Mapping[str, Any]) -> None:
        """Takes over a checkpoint's notes, and adds any that resuming gives cause for."""
        context, step = self._context, self._state.global_step
        self._unread_by_earlier_launches = progress["unread_hyperparameters"]
        self.unofficial = list(dict.fromkeys([*progress["unofficial"], *context.unofficial]))
        if progress["state"]["training_complete"] and not self._state.training_complete:
            self.note_unofficial(f"it was reopened after its closing eval at step {step}")
        if (hardware := progress["hardware"]) != context.hardware:
            self.note_unofficial(f"it moved from {hardware} to {context.hardware} at step {step}")
        for package, version in progress.get("frameworks", {}).items():
            if version != (new_version := context.framework_versions.get(package, version)):
                self.note_unofficial(
                    f"it moved from {package} {version} to {new_version} at step {step}"
                )

    def _summary(self, status: Status, error: str | None) -> Summary:
        context, state, seconds = self._context, self._state, self._clock.seconds()
        peak_bytes = context.backend.monitor.peak_memory_bytes()
        return Summary(
            workload=context.workload_name,
            framework=context.settings.framework,
            rules=context.settings.rules,
            tuning_ruleset=context.settings.tuning_ruleset,
            trial=self._point.number,
            seed=self._point.seed,
            hyperparameters=self._point.values,
            status=status,
            global_step=state.global_step,
            target_metric_name=context.workload.target_metric_name,
            validation_target_value=context.workload.validation_target_value,
            higher_is_better=state.higher_is_better,
            best_validation_value=state.best_validation_value,
            time_to_target_sec=state.time_to_target_sec,
            steps_to_target=state.steps_to_target,
            budget_sec=context.budget_sec if math.isfinite(context.budget_sec) else None,
            submission_sec=max(self._clock.submission_sec(), state.submission_sec),
            seconds=seconds,
            wall_sec=sum(seconds.values()),
            params_sha256=self.params_sha256,
            diverged_at_step=state.diverged_at_step,
            unread_hyperparameters=self.unread_hyperparameters() if state.global_step else [],
            error=error,
            unofficial=self.unofficial,
            process_count=context.backend.group.size,
            goodput=self._goodput.goodput(),
            peak_device_memory_gib=peak_bytes and peak_bytes / 2**30,
            **context.backend.monitor.compile_counts(),
        )
