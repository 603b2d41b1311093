"""Holds the loop that steps a submission and evaluates it. The loop knows no framework."""

import contextlib
import math
from collections.abc import Callable

from algoperf import spec
from algoperf.hyperparameters import make_hyperparameters
from algoperf.records.summary import Status
from algoperf.rules.beaten import Hit, beaten_after_sec
from algoperf.runner import clock
from algoperf.runner.clock_sync import ClockSync
from algoperf.runner.evaluation import EvalAbandonedError, Evaluator
from algoperf.runner.fairness import late_uploads
from algoperf.runner.fairness.background_work import BackgroundWork
from algoperf.runner.fairness.compile_bill import CompileBill
from algoperf.runner.loading.context import RunContext
from algoperf.runner.queues import open_queue
from algoperf.runner.resume.checkpoint_manager import CheckpointManager
from algoperf.runner.resume.recorder import TrialRecorder
from algoperf.runner.resume.trial_files import TrialFiles
from algoperf.runner.rng import TrialKeys, seed_global_generators
from algoperf.runner.signals import StopRequest
from algoperf.runner.state import TrainStateView, TrialState
from algoperf.runner.telemetry.goodput import GoodputTracker
from algoperf.runner.telemetry.step_watch import StepWatch
from algoperf.runner.telemetry.tracing import StepTrace
from algoperf.runner.tuning import Point
from algoperf.workloads.base import Workload


class Trial:
    """Trains with one point of hyperparameters, until a target, the budget or a limit is reached.

    The trial owns its state. Its evaluator, recorder and checkpoint manager are handed that state,
    which starts from the checkpoint in `files` if there is one. `rival_hits` reads the hits of the
    study's other trials, and gives every rank the same answer.
    """

    def __init__(
        self,
        context: RunContext,
        point: Point,
        files: TrialFiles,
        trial_clock: clock.Clock,
        goodput: GoodputTracker,
        stop: StopRequest,
        rival_hits: Callable[[], list[Hit]],
    ) -> None:
        self.context, self.point, self.files, self.clock = context, point, files, trial_clock
        self.state = TrialState()
        if progress := files.resume.progress:
            self.state = TrialState.from_progress(progress, context.step_limit)
            self.clock.resume_from(progress["seconds"])
        self._hyperparameters = None if point.values is None else make_hyperparameters(point.values)
        self.recorder = TrialRecorder(
            context, point, self._hyperparameters, self.state, self.clock, files, goodput
        )
        compiled_programs = progress.get("compiled_programs") if progress else {}
        self._compile_bill = CompileBill(context.backend.monitor, self.clock, compiled_programs)
        self._checkpoints = CheckpointManager(
            context, point, self.state, self.clock, files, self.recorder, self._compile_bill
        )
        # A workload with an input queue of its own may load its batches in child processes.
        self._background_work = BackgroundWork(
            context.is_submissions_file, watches_processes=isinstance(context.workload, Workload)
        )
        self._stop = stop
        self.is_pruned = False  # `on_eval` may set this, on all ranks alike, to end the trial.
        self._rival_hits, self._beaten_after_sec = rival_hits, math.inf
        self._keys = TrialKeys(point.seed, context.backend)
        self._clock_sync = ClockSync(
            context.backend.group, self.clock, self.recorder.note_unofficial
        )
        self.evaluator = Evaluator(context, self.state, self.clock, self.recorder, self._keys, stop)
        self._step_watch = StepWatch(self.clock.now)
        self._optional_arguments: dict[str, object] = {}
        if context.submission.takes_train_state:
            view = TrainStateView(self.state, context.budget_sec)
            self._optional_arguments["train_state"] = view

    def run(self, on_eval: Callable[[dict[str, float]], None]) -> Status:
        """Trains until the trial ends, and returns why it did. `on_eval` gets each eval's row."""
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._step_watch.close)
            cleanup.enter_context(self.context.backend.monitor.watching_compilations())
            self._set_up(cleanup)
            trace = StepTrace(self.context, self.files.step_traces, self.clock, cleanup)
            self._look_at_rivals()
            self._synchronize_clocks()
            self.state.last_step_unix_time = self._clock_sync.unix_time
            while not (status := self._between_steps(on_eval)):
                if self.state.global_step in trace.boundaries:
                    trace.start_or_stop(self.state.global_step)
                self._step()
            self.clock.switch_to(clock.LOG)
        return status

    def _set_up(self, cleanup: contextlib.ExitStack) -> None:
        """Opens the input queue, makes the model and optimizer, and restores any checkpoint."""
        context, state, workload = self.context, self.state, self.context.workload
        seed_global_generators(self.point.seed)
        context.backend.begin_trial(self.point.seed)
        type(context.backend).has_begun_a_trial = True
        context.shims.begin_trial(context.workload, self._hyperparameters)
        workload._eval_iters = {}

        rng, data_dir = self._keys.for_purpose("data"), str(context.settings.data_dir)
        position = self._checkpoints.start_position()
        self._queue = open_queue(workload, rng, data_dir, context.batch_size, position)
        if close := getattr(self._queue, "close", None):
            cleanup.callback(close)
        self._keys.for_step(state.global_step)  # Whatever this compiles is the harness's cost.

        self.clock.switch_to(clock.INIT_MODEL)
        model = workload.init_model_fn(self._keys.for_purpose("model"))
        state.params, state.model_state = context.backend.prepare_model(model)

        self.clock.switch_to(clock.INIT_OPTIMIZER)
        rng = self._keys.for_purpose("optimizer")
        optimizer_state = context.submission.init_optimizer_state(
            workload, state.params, state.model_state, self._hyperparameters, rng
        )
        state.optimizer_state = context.backend.prepare_optimizer_state(optimizer_state)
        del model, optimizer_state
        # Under SPMD every process has to run the same operations, those for logging included.
        has_logger = context.backend.group.is_rank_zero or context.backend.is_spmd
        workload.attach_metrics_logger(self.files.writer if has_logger else None)
        cleanup.callback(workload.attach_metrics_logger, None)
        self._checkpoints.begin(self._queue, self._hyperparameters, self._loss_on_any_batch)

    def _between_steps(self, on_eval: Callable[[dict[str, float]], None]) -> Status | None:
        """Evaluates and saves a checkpoint when due, and returns a status if the trial ends.

        All that it decides follows from the state, so a restored trial can enter the loop here.
        """
        state, has_evaluated = self.state, False
        if state.global_step == 1:
            self._checkpoints.warn_of_unsaved_state()
        if self._eval_is_due():
            self._prepare_for_eval()
            if self._eval_is_due() and (state.training_complete or not self._clock_sync.stop):
                with contextlib.suppress(EvalAbandonedError):
                    on_eval(self.evaluator.evaluate())
                    has_evaluated = True
                self._look_at_rivals()
                self._synchronize_clocks()
        status = self._final_status()
        if status or self._checkpoints.is_due(has_evaluated):
            self._stop_clock(clock.LOG)
            reason = late_uploads.reason(self.files.late_bytes(), state.submission_sec)
            if reason and status not in (None, Status.INTERRUPTED):
                self.recorder.note_unofficial(reason)
            self._checkpoints.save(self._queue.position)
            if not status:
                self._look_at_rivals()
        elif has_evaluated:
            self.files.sync()
        return status

    def _final_status(self) -> Status | None:
        """Returns why the trial ends now, or None if it goes on."""
        state, settings = self.state, self.context.settings
        if state.submission_sec >= self.context.budget_sec:
            return Status.BUDGET_SPENT
        if settings.stop_at_target and state.validation_goal_reached and state.test_goal_reached:
            return Status.TARGET_REACHED
        if settings.stop_on_divergence and state.diverged_at_step is not None:
            return Status.DIVERGED
        if state.training_complete and not self._eval_is_due():
            if state.submission_stopped:
                return Status.SUBMISSION_STOPPED
            # For a workload that has no budget of time, the step hint is the budget.
            return Status.STEP_LIMIT if settings.max_global_steps else Status.BUDGET_SPENT
        if self.is_pruned:
            return Status.PRUNED
        if state.submission_sec > self._beaten_after_sec and self._is_still_beaten():
            return Status.BEATEN
        return Status.INTERRUPTED if self._clock_sync.stop else None

    def _look_at_rivals(self) -> None:
        """Works out from when on the trial is beaten. The submission's clock must be stopped."""
        if not self.context.settings.stop_beaten_trials:
            return
        self.clock.switch_to(clock.LOG)
        state, own_hit = self.state, None
        if state.time_to_target_sec is not None:
            steps = [row["global_step"] for row in state.eval_rows]
            own_hit = Hit(steps.index(state.steps_to_target), state.time_to_target_sec)
        self._beaten_after_sec = beaten_after_sec(len(state.eval_rows), own_hit, self._rival_hits())

    def _is_still_beaten(self) -> bool:
        """Stops the clock and decides again, since the winner may have been replaced meanwhile."""
        self._stop_clock(clock.LOG)
        self._look_at_rivals()
        return self.state.submission_sec > self._beaten_after_sec

    def _step(self) -> None:
        """Takes one step on the submission's clock: `data_selection`, then `update_params`."""
        context, state, backend = self.context, self.state, self.context.backend
        select, update = clock.STEP if state.global_step else clock.FIRST_STEP
        self._start_clock(select)
        backend.begin_step(state.global_step)
        selection_rng, update_rng = self._keys.for_step(state.global_step)
        try:
            batch = context.submission.data_selection(
                context.workload,
                self._queue,
                state.optimizer_state,
                state.params,
                state.model_state,
                self._hyperparameters,
                state.global_step,
                selection_rng,
            )
            if select is clock.SELECT:
                self.clock.end_selection(self._step_watch.busy_until())
            else:
                self.clock.switch_to(update)
            arguments = {"batch": batch, "rng": update_rng, **self._optional_arguments}
            context.call(context.submission.update_params, state, self._hyperparameters, arguments)
        except spec.TrainingCompleteError:
            state.submission_stopped = True
        self._step_watch.follow(backend.end_step(state.params))
        if state.submission_stopped:
            self._clock_sync.confirm_completion(state.global_step)
        self._compile_bill.settle()
        state.global_step += 1
        at_limit = state.global_step == context.step_limit
        state.training_complete = state.submission_stopped or at_limit
        self._clock_sync.after_step(self._stop.is_requested)
        state.submission_sec = self._clock_sync.seconds
        state.last_step_unix_time = self._clock_sync.unix_time

    def _start_clock(self, phase: clock.Phase) -> None:
        """Begins a phase of submission time."""
        if not self.clock.is_charging:
            self._compile_bill.note_uncharged()
        self.clock.switch_to(phase)

    def _stop_clock(self, phase: clock.Phase) -> None:
        """Begins an uncharged phase, and marks the trial if any rank has had work done for free."""
        was_charging = self.clock.is_charging
        self.clock.switch_to(phase)
        reasons = []
        if was_charging and (reason := self._background_work.find()):
            reasons.append(reason)
        # A resumed trial may find in a cache what it has itself paid to compile.
        is_known = any("warm compile cache" in reason for reason in self.recorder.unofficial)
        if self._compile_bill.has_used_cache and not (self.files.resume.progress or is_known):
            reasons.append("it took compiled programs from a warm compile cache")
        for rank_reasons in self.context.backend.group.gather("unpaid work", reasons):
            for reason in rank_reasons:
                self.recorder.note_unofficial(reason)
        self._synchronize_clocks()

    def _synchronize_clocks(self) -> None:
        """Waits for all ranks, and sets the state's submission time to the one they agree on."""
        self._clock_sync.synchronize(self._stop.is_requested)
        self.state.submission_sec = self._clock_sync.seconds

    def _eval_is_due(self) -> bool:
        """Returns whether to evaluate now: after step 1, after each period, and at the end.

        No eval comes once the budget is spent.
        """
        context, state = self.context, self.state
        if context.settings.skip_evals or state.global_step == state.last_eval_step:
            return False
        if state.submission_sec >= context.budget_sec:
            return False
        if state.last_eval_sec is None or state.training_complete:
            return True
        if period := context.eval_period_steps:
            return state.global_step % period == 0
        return state.submission_sec - state.last_eval_sec >= context.workload.eval_period_time_sec

    def _prepare_for_eval(self) -> None:
        """Calls any `prepare_for_eval` on the submission's clock, and then stops that clock."""
        state, prepare = self.state, self.context.submission.prepare_for_eval
        if prepare and state.prepared_at_step != state.global_step:
            rng = self._keys.for_purpose("prepare_for_eval", state.global_step)
            self.context.backend.wait()  # Or the queued steps would be billed to this function.
            self._start_clock(clock.PREPARE)
            self.context.backend.begin_step(-state.global_step)
            self.context.call(prepare, state, self._hyperparameters, {"rng": rng})
            self.context.backend.flush()
            self._compile_bill.settle()
            state.prepared_at_step = state.global_step
        self._stop_clock(clock.EVALUATE)

    def _loss_on_any_batch(self) -> spec.Tensor:
        """Returns a training loss whose value is of no interest, and draws no batch for it.

        A restore runs one backward pass on it, so that DDP arranges its buckets as it had them.
        """
        state, workload, batch = self.state, self.context.workload, self._queue.peek()
        rng, mode = self._keys.for_purpose("rehearsal"), spec.ForwardPassMode.TRAIN
        logits, _ = workload.model_fn(state.params, batch, state.model_state, mode, rng, True)
        return workload.loss_fn(batch["targets"], logits, batch.get("weights"))["summed"]
