"""One trial: the loop that steps a submission and evaluates it. It knows no framework."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

from absl import logging

from algoperf import hyperparameters, spec
from algoperf.records.summary import Status, Summary
from algoperf.records.trial_writer import TrialWriter
from algoperf.runner import clock, starvation, targets
from algoperf.runner.job import Job
from algoperf.runner.keys import Keys, global_generators_untouched, seed_global_generators
from algoperf.runner.signals import StopRequest
from algoperf.runner.state import TrainStateView, TrialState
from algoperf.runner.tuning import Point

_SETTLED_SEC = 60  # From then on, a long trial is not left to starve until it ends.


class Trial:
    _queue: Iterator[spec.Batch]

    def __init__(
        self, job: Job, point: Point, writer: TrialWriter, timer: clock.Clock, stop: StopRequest
    ) -> None:
        self.job = job
        self.point = point
        self.clock = timer
        self.state = TrialState()
        self._writer = writer
        self._stop = stop
        self._keys = Keys(point.seed, job.backend)
        self._unofficial = job.unofficial_now()
        self._starved = False
        self._params_sha256: str | None = None
        self._hyperparameters = None
        if point.values is not None:
            self._hyperparameters = hyperparameters.make_hyperparameters(point.values)
        self._optional_arguments = {}
        if job.submission.takes_train_state:
            view = TrainStateView(self.state, timer, job.budget_sec)
            self._optional_arguments["train_state"] = view

    def run(self, on_eval: Callable[[dict[str, float]], None]) -> Status:
        with contextlib.ExitStack() as cleanup:
            self._set_up(cleanup)
            status = self._train(on_eval)
            self.clock.switch_to(clock.LOG)
        self._warn_if_starved()
        self._params_sha256, finite = self.job.backend.fingerprint(self.state.params)
        if not finite:
            self._note_divergence("The parameters are")
        closing_row = {"score": self.clock.submission_sec()}
        self._writer.append_scalar_metrics(closing_row, self.state.global_step, preemption_count=0)
        return status

    def _set_up(self, cleanup: contextlib.ExitStack) -> None:
        job, state, workload = self.job, self.state, self.job.workload
        self._writer.write_summary(self.summary(Status.RUNNING))
        seed_global_generators(self.point.seed)
        job.backend.begin_trial(self.point.seed)
        workload._eval_iters = {}

        data_dir = str(job.settings.data_dir)
        self._queue = workload._build_input_queue(
            self._keys.one("data"), "train", data_dir, job.batch_size
        )
        if close := getattr(self._queue, "close", None):
            cleanup.callback(close)
        self._keys.for_step(state.global_step)  # Whatever this compiles is the harness's cost.

        self.clock.switch_to(clock.INIT_MODEL)
        model = workload.init_model_fn(self._keys.one("model"))
        state.params, state.model_state = job.backend.prepare_model(model)

        self.clock.switch_to(clock.INIT_OPTIMIZER)
        rng = self._keys.one("optimizer")
        fresh = job.submission.init_optimizer_state(
            workload, state.params, state.model_state, self._hyperparameters, rng
        )
        state.optimizer_state = job.backend.prepare_optimizer_state(fresh)
        workload.attach_metrics_logger(self._writer)
        cleanup.callback(workload.attach_metrics_logger, None)

    def _train(self, on_eval: Callable[[dict[str, float]], None]) -> Status:
        job, state = self.job, self.state
        while True:
            ending = self._step()
            interrupted = self._agree()
            if state.submission_sec >= job.budget_sec:
                return Status.BUDGET_SPENT
            if interrupted and ending is None:
                return Status.INTERRUPTED
            if not job.settings.skip_evals and (ending or self._eval_is_due()):
                self._prepare_for_eval()
                if state.submission_sec >= job.budget_sec:
                    return Status.BUDGET_SPENT
                on_eval(self._evaluate())
                if state.validation_goal_reached and state.test_goal_reached:
                    return Status.TARGET_REACHED
                if job.settings.stop_on_divergence and state.diverged_at_step is not None:
                    return Status.DIVERGED
            if ending:
                return ending

    def _step(self) -> Status | None:
        """Takes one step, and says why it was the last if it was."""
        job, state, first = self.job, self.state, self.state.global_step == 0
        ending = None
        self.clock.switch_to(clock.FIRST_SELECT if first else clock.SELECT)
        selection_rng, update_rng = self._keys.for_step(state.global_step)
        try:
            batch = job.submission.data_selection(
                job.workload,
                self._queue,
                state.optimizer_state,
                state.params,
                state.model_state,
                self._hyperparameters,
                state.global_step,
                selection_rng,
            )
            self.clock.switch_to(clock.FIRST_UPDATE if first else clock.UPDATE)
            update = job.submission.update_params
            self._call(update, batch=batch, rng=update_rng, **self._optional_arguments)
        except spec.TrainingCompleteError:
            ending = Status.SUBMISSION_STOPPED
        job.backend.end_step(state.params)
        state.global_step += 1
        state.last_step_unix_time = time.time()
        if ending is None and state.global_step == job.settings.max_global_steps:
            ending = Status.STEP_LIMIT
        state.training_complete = ending is not None
        return ending

    def _call(self, function: spec.UpdateParamsFn, **arguments: Any) -> None:
        """Calls `update_params` or `prepare_for_eval`, and keeps what it returns."""
        state, workload = self.state, self.job.workload
        result: object = function(
            workload=workload,
            current_param_container=state.params,
            current_params_types=workload.model_params_types,
            model_state=state.model_state,
            hyperparameters=self._hyperparameters,
            loss_type=workload.loss_type,
            optimizer_state=state.optimizer_state,
            eval_results=state.eval_results,
            global_step=state.global_step,
            **arguments,
        )
        are_params = self.job.backend.are_params
        if not (isinstance(result, tuple | list) and len(result) == 3 and are_params(result[1])):
            raise TypeError(
                f"{getattr(function, '__name__', function)} must return (optimizer_state, params, "
                f"model_state), but returned {result!r:.80}."
            )
        state.optimizer_state, state.params, state.model_state = result

    def _agree(self) -> bool:
        """Updates the submission time, and says whether a signal has asked for a stop."""
        self.state.submission_sec, interrupted = self.job.backend.agree(
            self.clock.submission_sec(), self._stop.made
        )
        return interrupted

    def _eval_is_due(self) -> bool:
        state = self.state
        if state.last_eval_sec is None:
            return True
        if period := self.job.settings.eval_every_steps:
            return state.global_step % period == 0
        return state.submission_sec - state.last_eval_sec >= self.job.workload.eval_period_time_sec

    def _prepare_for_eval(self) -> None:
        """Ends with the submission's clock stopped, and all of its work billed."""
        if prepare := self.job.submission.prepare_for_eval:
            self.job.backend.wait()  # So that the last steps are not put down to this function.
            self.clock.switch_to(clock.PREPARE)
            self._call(prepare, rng=self._keys.one("prepare_for_eval", self.state.global_step))
        self.clock.switch_to(clock.EVALUATE)
        self._agree()

    def _evaluate(self) -> dict[str, float]:
        job, state, settings = self.job, self.state, self.job.settings
        with job.backend.isolated_randomness(), global_generators_untouched():
            metrics = job.workload.eval_model(
                job.eval_batch_size,
                state.params,
                state.model_state,
                self._keys.one("eval", state.global_step),
                str(settings.data_dir),
                str(settings.imagenet_v2_data_dir) if settings.imagenet_v2_data_dir else None,
                state.global_step,
                **({"validation_only": True} if settings.validation_only else {}),
            )
        row = {name: v if type(v) is int else float(v) for name, v in metrics.items()}
        self.clock.switch_to(clock.LOG)
        seconds = self.clock.seconds()
        row |= {
            "score": state.submission_sec,
            "total_duration": sum(seconds.values()) - seconds["setup"],
            "accumulated_submission_time": state.submission_sec,
            "accumulated_eval_time": seconds["eval"],
            "accumulated_logging_time": seconds["logging"],
            "global_step": state.global_step,
            "preemption_count": 0,
        }
        self._record(row)
        return row

    def _record(self, row: dict[str, float]) -> None:
        state = self.state
        self._writer.append_eval(row, state.global_step)
        targets.judge(row, self.job.workload, state)
        if not targets.is_finite(row):
            self._note_divergence("The eval is")
        if state.last_eval_sec is None and (unread := self._unread()):
            logging.warning(
                "The submission has not read these hyperparameters so far: %s. A misspelt name has "
                "no effect.",
                ", ".join(unread),
            )
        state.eval_results.append((state.global_step, dict(row)))
        state.last_eval_sec = state.submission_sec
        self._writer.write_summary(self.summary(Status.RUNNING))
        if state.submission_sec > _SETTLED_SEC:
            self._warn_if_starved()
        state.last_eval_unix_time = time.time()

    def _warn_if_starved(self) -> None:
        if not self._starved and (text := starvation.complaint(self.job, self.clock.seconds())):
            self._starved = True
            logging.warning("%s", text)

    def _note_divergence(self, subject: str) -> None:
        if self.state.diverged_at_step is None:
            self.state.diverged_at_step = step = self.state.global_step
            logging.warning("%s NaN or infinite at step %d: the trial has diverged.", subject, step)

    def _unread(self) -> list[str]:
        point = self._hyperparameters
        return [] if point is None else hyperparameters.unread_names(point)

    def summary(self, status: Status, error: str | None = None) -> Summary:
        job, state, seconds = self.job, self.state, self.clock.seconds()
        return Summary(
            workload=job.workload_name,
            framework=job.settings.framework,
            rules=job.settings.rules,
            tuning_ruleset=job.settings.tuning_ruleset,
            trial=self.point.number,
            seed=self.point.seed,
            hyperparameters=self.point.values,
            status=status,
            global_step=state.global_step,
            target_metric_name=job.workload.target_metric_name,
            validation_target_value=job.workload.validation_target_value,
            higher_is_better=state.higher_is_better,
            best_validation_value=state.best_validation_value,
            time_to_target_sec=state.time_to_target_sec,
            steps_to_target=state.steps_to_target,
            budget_sec=job.budget_sec,
            submission_sec=self.clock.submission_sec(),
            seconds=seconds,
            wall_sec=sum(seconds.values()),
            params_sha256=self._params_sha256,
            diverged_at_step=state.diverged_at_step,
            unread_hyperparameters=self._unread() if state.global_step else [],
            error=error,
            unofficial=self._unofficial,
        )
