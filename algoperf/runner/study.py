"""One launch: check the inputs, load the job, and run its trials one after another."""

import contextlib
import dataclasses
import gc
import hashlib
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from absl import logging

from algoperf import backends, rules
from algoperf.backends.base import BackendOptions
from algoperf.errors import UsageError
from algoperf.records import machine
from algoperf.records.folders import WorkloadFolder
from algoperf.records.summary import Status, Summary
from algoperf.records.trial_writer import Provenance, TrialWriter
from algoperf.records.wandb_log import WandbLog
from algoperf.runner import clock, profile
from algoperf.runner.earlier_trials import EarlierTrials
from algoperf.runner.job import Job, load_job
from algoperf.runner.settings import Settings
from algoperf.runner.signals import StopRequest
from algoperf.runner.submission import find_submission
from algoperf.runner.trial import Trial
from algoperf.runner.tuning import Point, read_search
from algoperf.runner.workload_choice import WorkloadChoice, plain_settings


class Display(Protocol):
    def showing(self, trial: Trial) -> contextlib.AbstractContextManager[None]:
        """Follows a trial. It reads the trial from a thread, so that a step pays nothing for it."""

    def evaluated(self, row: dict[str, float]) -> None: ...

    def ended(self, trial: Trial, summary: Summary) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Outcome:
    folder: Path
    summaries: list[Summary]
    interrupted: bool


class Study:
    """Making one checks all that needs no framework. Nothing is written or deleted before `run`."""

    def __init__(self, settings: Settings, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._submission_path = find_submission(settings)
        search = read_search(settings)
        self._choice = choice = WorkloadChoice(settings)
        if settings.use_wandb and machine.version_of("wandb") is None:
            raise UsageError("--use_wandb needs the wandb package: `pip install wandb`.")
        stamp = time.strftime("-%Y-%m-%d-%H-%M-%S") if settings.append_timestamp else ""
        experiment = settings.experiment_dir / f"{Path(settings.experiment_name)}{stamp}"
        self._folder = WorkloadFolder(experiment / f"{choice.name}_{settings.framework}")
        self._submission_sha256 = hashlib.sha256(self._submission_path.read_bytes()).hexdigest()
        self._earlier = EarlierTrials(settings, self._folder, search, self._submission_sha256)
        self._settings = replace(
            settings,
            rng_seed=self._earlier.rng_seed,
            input_workers=choice.inputs.workers,
            prefetch_batches=choice.inputs.prefetch_batches,
            transfer_threads=choice.inputs.transfer_threads,
        )
        self._stop = StopRequest()
        self._profile = profile.Profile() if settings.profile else None

    def run(self, display: Display) -> Outcome:
        summaries: list[Summary] = []
        with self._loaded_job() as job, self._stop.listening():
            self._announce(job)
            provenance = self._provenance(job)
            self._earlier.make_room()
            for point in self._earlier.points:
                if self._stop.made:
                    break
                if summaries:
                    gc.collect()  # The last trial's model must not share the device with the next.
                kept = self._earlier.finished.get(point.number)
                summaries.append(kept or self._run_trial(job, point, provenance, display))
        if self._profile is not None:
            logging.info("Profile:\n%s", self._profile.table())
        unfinished = len(summaries) < len(self._earlier.points) or any(
            summary.status is Status.INTERRUPTED for summary in summaries
        )
        return Outcome(folder=self._folder.path, summaries=summaries, interrupted=unfinished)

    @contextlib.contextmanager
    def _loaded_job(self) -> Iterator[Job]:
        settings = self._settings
        options = BackendOptions(
            device=settings.device,
            precision=settings.precision,
            deterministic=settings.deterministic,
            torch_compile=settings.torch_compile,
            tf32_matmuls=rules.load(settings.rules).tf32_matmuls,
            limit_cuda_split_size=settings.set_pytorch_max_split_size,
            jax_memory_fraction=self._choice.jax_memory_fraction,
        )
        with contextlib.ExitStack() as stack:
            backend = backends.start(settings.framework, options)
            stack.callback(backends.stop)
            job = load_job(settings, backend, self._choice, self._submission_path)
            if close := getattr(job.workload, "close", None):
                stack.callback(close)
            yield job

    def _announce(self, job: Job) -> None:
        settings, backend = self._settings, job.backend
        logging.info(
            "Timing %s on %s: %s on %d x %s, batch size %d, budget %g s, rules %s, rng_seed %d.",
            *(settings.submission_path, job.workload_name, settings.framework),
            *(backend.device_count, backend.device_kind, job.batch_size, job.budget_sec),
            *(settings.rules, settings.rng_seed),
        )
        if facts := job.input_facts:
            message = "Reading %s in %s, with %d worker(s) and the %s decoder."
            logging.info(
                message, facts["layout"], facts["folder"], settings.input_workers, facts["decoder"]
            )
        if reasons := job.unofficial_now():
            logging.warning("This run is unofficial: %s.", "; ".join(reasons))
        if settings.save_checkpoints or settings.checkpoint_every_steps:
            logging.info("No checkpoints are written: a trial that is stopped must start again.")

    def _provenance(self, job: Job) -> Provenance:
        flags = dataclasses.asdict(self._settings)
        if self._settings.framework == "pytorch":
            flags["torch_compile"] = job.backend.compiles
        meta_data = {
            **{f"workload.{name}": value for name, value in plain_settings(job.workload).items()},
            **{f"input.{name}": value for name, value in job.input_facts.items()},
            "rng_seed": self._settings.rng_seed,
            "rules": self._settings.rules,
            "global_batch_size": job.batch_size,
            "device_kind": job.backend.device_kind,
            "device_count": job.backend.device_count,
            "submission_file": str(self._submission_path.absolute()),
            "submission_sha256": self._submission_sha256,
        }
        return Provenance(
            flags=flags, meta_data=meta_data, hyperparameters=None, sources=job.sources
        )

    def _run_trial(self, job: Job, point: Point, shared: Provenance, display: Display) -> Summary:
        settings, folder = self._settings, self._folder.trial(point.number)
        meta_data = {**shared.meta_data, **machine.describe_machine()}
        provenance = replace(shared, hyperparameters=point.values, meta_data=meta_data)
        with contextlib.ExitStack() as stack:
            writer = stack.enter_context(contextlib.closing(TrialWriter(folder, provenance)))
            if settings.use_wandb:
                name = str(folder.relative_to(settings.experiment_dir))
                config = {**provenance.flags, **(point.values or {})}
                tags = [job.workload_name, settings.framework]
                writer.mirrors.append(WandbLog(folder, name, tags, config))
            if settings.capture_jax_trace and settings.framework == "jax":
                stack.enter_context(job.backend.trace(self._folder.traces))
            on_span = self._profile.add if self._profile else None
            timer = clock.Clock(job.backend.wait, self._now, on_span)
            trial = Trial(job, point, writer, timer, self._stop)
            with display.showing(trial):
                summary = self._finish(trial, display, writer)
            display.ended(trial, summary)
        if self._profile is not None:
            self._profile.add(profile.WHOLE, summary.wall_sec)
        return summary

    def _finish(self, trial: Trial, display: Display, writer: TrialWriter) -> Summary:
        """However the trial ends, its summary says so. Bad data would fail every trial alike."""
        status, reason = Status.FAILED, None
        try:
            status = trial.run(display.evaluated)
        except KeyboardInterrupt:
            status, self._stop.made = Status.INTERRUPTED, True
        except UsageError as error:
            reason = str(error)
            raise
        except (Exception, SystemExit) as error:
            reason = _report_failure(trial, error)
        finally:
            trial.clock.switch_to(clock.LOG, wait=False)  # A broken device would only raise again.
            summary = trial.summary(status, reason)
            writer.write_summary(summary)
        return summary


def _report_failure(trial: Trial, error: BaseException) -> str:
    """Logs the traceback from the first frame outside the runner, and returns its last line."""
    runner = str(Path(__file__).parent)
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(runner):
        frames = frames.tb_next
    in_eval = trial.clock.phase == clock.EVALUATE
    advice = trial.job.backend.advice_on(error, in_eval) if isinstance(error, Exception) else None
    text = "".join(traceback.format_exception(type(error), error, frames)) + (advice or "")
    number, step = trial.point.number, trial.state.global_step
    logging.error("Trial %d failed after %d steps.\n%s", number, step, text.rstrip())
    return f"{type(error).__name__}: {error} {advice or ''}".rstrip()
