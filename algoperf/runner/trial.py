"""One trial: the loop that steps a submission and evaluates it. It knows no framework."""

import contextlib
from collections.abc import Callable

from algoperf import spec
from algoperf.records.summary import Status
from algoperf.runner import clock
from algoperf.runner.clock_sync import Agreement
from algoperf.runner.evaluation import AbandonedError, Evaluator
from algoperf.runner.loading.context import Job
from algoperf.runner.queues import open_queue
from algoperf.runner.resume.recorder import Keeper
from algoperf.runner.rng import Keys, seed_global_generators
from algoperf.runner.signals import StopRequest
from algoperf.runner.state import TrainStateView
from algoperf.runner.telemetry.step_watch import StepWatch
from algoperf.runner.telemetry.tracing import StepTrace


class Trial:
    def __init__(self, job: Job, keeper: Keeper, stop: StopRequest) -> None:
        self.job, self.keeper = job, keeper
        self.point, self.clock, self.state = keeper.point, keeper.clock, keeper.state
        self._stop = stop
        self._keys = Keys(self.point.seed, job.backend)
        self._agreement = Agreement(job.backend.team)
        self.evaluator = Evaluator(job, keeper, self._keys, stop)
        self._watch = StepWatch(self.clock.now)
        self._optional_arguments: dict[str, object] = {}
        if job.submission.takes_train_state:
            view = TrainStateView(self.state, job.budget_sec)
            self._optional_arguments["train_state"] = view
        # Steps after a restore that have to compile what the trial has paid for once already.
        self._warm_up_steps = 2 if self.state.global_step else 0

    def run(self, on_eval: Callable[[dict[str, float]], None]) -> Status:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._watch.close)
            self._set_up(cleanup)
            trace = StepTrace(self.job, self.keeper.traces, self.clock, cleanup)
            self._agree_now()
            self.state.last_step_unix_time = self._agreement.unix_time
            while not (status := self._between_steps(on_eval)):
                if self.state.global_step in trace.edges:
                    trace.follow(self.state.global_step)
                self._step()
            self.clock.switch_to(clock.LOG)
            self._agree_now()
        return status

    def _set_up(self, cleanup: contextlib.ExitStack) -> None:
        job, keeper, state, workload = self.job, self.keeper, self.state, self.job.workload
        seed_global_generators(self.point.seed)
        job.backend.begin_trial(self.point.seed)
        job.backend.has_begun_a_trial = True
        job.adaptation.begin_trial(keeper.hyperparameters)
        workload._eval_iters = {}

        rng, data_dir = self._keys.one("data"), str(job.settings.data_dir)
        self._queue = open_queue(workload, rng, data_dir, job.batch_size, keeper.position)
        if close := getattr(self._queue, "close", None):
            cleanup.callback(close)
        self._keys.for_step(state.global_step)  # Whatever this compiles is the harness's cost.

        self.clock.switch_to(clock.INIT_MODEL)
        model = workload.init_model_fn(self._keys.one("model"))
        state.params, state.model_state = job.backend.prepare_model(model)

        self.clock.switch_to(clock.INIT_OPTIMIZER)
        rng = self._keys.one("optimizer")
        fresh = job.submission.init_optimizer_state(
            workload, state.params, state.model_state, keeper.hyperparameters, rng
        )
        state.optimizer_state = job.backend.prepare_optimizer_state(fresh)
        del model, fresh
        # Under SPMD every process has to run the same operations, those for logging included.
        has_logger = job.backend.team.leads or job.backend.is_spmd
        workload.attach_metrics_logger(keeper.writer if has_logger else None)
        cleanup.callback(workload.attach_metrics_logger, None)
        keeper.begin(self._queue, self._any_loss)

    def _between_steps(self, on_eval: Callable[[dict[str, float]], None]) -> Status | None:
        """All that it decides follows from the state, so that a restored trial can enter here."""
        state, has_evaluated = self.state, False
        if state.global_step == 1:
            self.keeper.inspect()
        if self._eval_is_due():
            self._prepare_for_eval()
            if self._eval_is_due() and (state.training_complete or not self._agreement.stop):
                with contextlib.suppress(AbandonedError):
                    on_eval(self.evaluator.evaluate())
                    has_evaluated = True
                self._agree_now()
        status = self._ending()
        if status or self.keeper.is_due(has_evaluated):
            self.keeper.save(self._queue.position)
        elif has_evaluated:
            self.keeper.push()
        return status

    def _ending(self) -> Status | None:
        state, settings = self.state, self.job.settings
        if state.submission_sec >= self.job.budget_sec:
            return Status.BUDGET_SPENT
        if settings.stop_at_target and state.validation_goal_reached and state.test_goal_reached:
            return Status.TARGET_REACHED
        if settings.stop_on_divergence and state.diverged_at_step is not None:
            return Status.DIVERGED
        if state.training_complete and not self._eval_is_due():
            return Status.SUBMISSION_STOPPED if state.submission_stopped else Status.STEP_LIMIT
        return Status.INTERRUPTED if self._agreement.stop else None

    def _step(self) -> None:
        job, state, backend = self.job, self.state, self.job.backend
        select, update = clock.STEP if state.global_step else clock.FIRST_STEP
        if self._warm_up_steps:
            select = update = clock.WARM_UP
        self.clock.switch_to(select)
        backend.begin_step(state.global_step)
        selection_rng, update_rng = self._keys.for_step(state.global_step)
        try:
            batch = job.submission.data_selection(
                job.workload,
                self._queue,
                state.optimizer_state,
                state.params,
                state.model_state,
                self.keeper.hyperparameters,
                state.global_step,
                selection_rng,
            )
            if select is clock.SELECT:
                self.clock.end_selection(self._watch.busy_until())
            elif update is not select:
                self.clock.switch_to(update)
            arguments = {"batch": batch, "rng": update_rng, **self._optional_arguments}
            job.call(job.submission.update_params, state, self.keeper.hyperparameters, arguments)
        except spec.TrainingCompleteError:
            state.submission_stopped = True
        self._watch.follow(backend.end_step(state.params))
        if state.submission_stopped:
            self._agreement.confirm_completion(state.global_step)
        if self._warm_up_steps:
            self._warm_up_steps -= 1
            self.clock.end_warm_up_step(state.global_step + 1)
        state.global_step += 1
        at_limit = state.global_step == job.settings.max_global_steps
        state.training_complete = state.submission_stopped or at_limit
        self._agreement.after_step(self.clock.submission_sec(), self._stop.made)
        state.submission_sec = self._agreement.seconds
        state.last_step_unix_time = self._agreement.unix_time

    def _agree_now(self) -> None:
        self.clock.settle(self.state.global_step)
        self._agreement.now(self.clock.submission_sec(), self._stop.made)
        self.state.submission_sec = self._agreement.seconds

    def _eval_is_due(self) -> bool:
        job, state = self.job, self.state
        if job.settings.skip_evals or state.global_step == state.last_eval_step:
            return False
        if state.submission_sec >= job.budget_sec:
            return False
        if state.last_eval_sec is None or state.training_complete:
            return True
        if period := job.settings.eval_every_steps:
            return state.global_step % period == 0
        return state.submission_sec - state.last_eval_sec >= job.workload.eval_period_time_sec

    def _prepare_for_eval(self) -> None:
        """Ends with the submission's clock stopped, and all of its work billed."""
        state, prepare = self.state, self.job.submission.prepare_for_eval
        if prepare and state.prepared_at_step != state.global_step:
            rng = self._keys.one("prepare_for_eval", state.global_step)
            self.job.backend.wait()  # So that the last steps are not put down to this function.
            self.clock.switch_to(clock.PREPARE)
            self.job.backend.begin_step(-state.global_step)
            self.job.call(prepare, state, self.keeper.hyperparameters, {"rng": rng})
            state.prepared_at_step = state.global_step
        self.clock.switch_to(clock.EVALUATE)
        self._agree_now()

    def _any_loss(self) -> spec.Tensor:
        state, workload, batch = self.state, self.job.workload, self._queue.peek()
        rng, mode = self._keys.one("rehearsal"), spec.ForwardPassMode.TRAIN
        logits, _ = workload.model_fn(state.params, batch, state.model_state, mode, rng, True)
        return workload.loss_fn(batch["targets"], logits, batch.get("weights"))["summed"]
