"""Runs one launch: checks its flags, loads the submission and workload, and runs each trial."""

import contextlib
import functools
import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from absl import logging

from algoperf import backends
from algoperf.distributed.group import ControlGroup
from algoperf.errors import UsageError, require_packages
from algoperf.records import accelerators
from algoperf.records.summary import Status, Summary
from algoperf.runner import clock
from algoperf.runner.fairness.suspension import SuspensionWatch
from algoperf.runner.loading.context import RunContext, backend_options, load_context
from algoperf.runner.loading.sources import SourceFiles
from algoperf.runner.loading.submission import find_submission
from algoperf.runner.loading.workload import WorkloadChoice
from algoperf.runner.loading.workload_name import WorkloadObject
from algoperf.runner.resume.experiment_dir import ExperimentDir
from algoperf.runner.resume.fingerprint import Fingerprint
from algoperf.runner.resume.source_check import require_same_sources
from algoperf.runner.settings import Settings
from algoperf.runner.signals import StopRequest
from algoperf.runner.supervisor import Display, supervise
from algoperf.runner.telemetry import profile
from algoperf.runner.telemetry.goodput import GoodputTracker
from algoperf.runner.trial import Trial
from algoperf.runner.tuning import Point, read_search


@dataclass(frozen=True, kw_only=True)
class StudyResult:
    """Says how a launch has ended: where its results are, and how each of its trials stands."""

    place: str  # The folder or URL of the trials.
    summaries: list[Summary]
    interrupted: bool  # Whether a signal has left any trial unfinished.


class Study:
    """Runs the trials of one submission on one workload, one after another.

    Making a study checks all that needs no framework, so that a mistake is refused quickly. Nothing
    is written or deleted before `run`.
    """

    def __init__(
        self,
        settings: Settings,
        group: ControlGroup | None = None,
        stop: StopRequest | None = None,
        now: Callable[[], float] = time.monotonic,
        *,
        workload: WorkloadObject | None = None,
        listing: Path | None = None,
    ) -> None:
        """`workload` takes the place of --workload, and `listing` is a file that describes it."""
        self._listing = listing
        self._group, self._stop, self._now = group or ControlGroup(), stop or StopRequest(), now
        self._start_up_began = now()
        self._submission_path = find_submission(settings)
        require_same_sources(settings)
        search = read_search(settings)
        self._choice = choice = WorkloadChoice(settings, workload=workload)
        if settings.use_wandb:
            require_packages("--use_wandb", "wandb")
        self._settings = replace(
            settings,
            input_workers=choice.inputs.workers,
            prefetch_batches=choice.inputs.prefetch_batches,
            transfer_threads=choice.inputs.transfer_threads,
        )
        sources = SourceFiles(self._submission_path)
        self._fingerprint = Fingerprint.from_settings(self._settings, sources)
        self._require_ranks_to_agree()
        self._experiment_dir = ExperimentDir(
            self._settings, self._group, search, choice, self._fingerprint
        )
        # Goodput also counts the time before a trial's clock is made.
        self._start_up_sec = {"device_start": 0.0}
        self._profile = profile.Profile() if settings.profile else None

    def run(self, display: Display) -> StudyResult:
        """Starts the framework, and runs each trial that has not finished, until a signal comes."""
        summaries: list[Summary] = []
        self._stop.defers_signals = True
        with (
            self._stop.listening(),
            contextlib.closing(self._experiment_dir),
            self._loaded_context() as context,
        ):
            # An edit may have come while the framework loaded.
            require_same_sources(self._settings)
            self._fingerprint = self._fingerprint.with_context(context)
            self._require_ranks_to_agree()
            rng_seed, points, finished = self._experiment_dir.claim_trials(self._fingerprint)
            context = replace(context, settings=replace(context.settings, rng_seed=rng_seed))
            self._log_start(context, len(points) - len(finished))
            for point in points:
                was_interrupted = any(summary.status is Status.INTERRUPTED for summary in summaries)
                if any(
                    self._group.gather("the next trial", self._stop.is_requested or was_interrupted)
                ):
                    break
                if summaries:
                    gc.collect()  # The last trial's model must not share the device with the next.
                summaries.append(
                    finished.get(point.number) or self._run_trial(context, point, display)
                )
            if self._profile is not None:
                logging.info("Profile:\n%s", self._profile.table())
        is_unfinished = len(summaries) < len(points) or any(
            summary.status is Status.INTERRUPTED for summary in summaries
        )
        summaries.sort(key=lambda summary: summary.trial)
        return StudyResult(
            place=self._experiment_dir.place, summaries=summaries, interrupted=is_unfinished
        )

    def _require_ranks_to_agree(self) -> None:
        """Refuses the launch unless all ranks have the same flags, code and data."""
        all_fields = self._group.gather("the settings", vars(self._fingerprint))
        rank_zero, *others = (Fingerprint(**fields) for fields in all_fields)
        for rank, other in enumerate(others, 1):
            if differences := rank_zero.disagreements_with(other):
                raise UsageError(
                    f"The ranks of a launch must run the same thing, but on rank {rank} "
                    f"{', and '.join(differences)}. For tasks that are independent, set "
                    "WORLD_SIZE=1."
                )

    @contextlib.contextmanager
    def _loaded_context(self) -> Iterator[RunContext]:
        """Starts the back end and loads the user's code, and undoes both afterwards."""
        settings = self._settings
        options = backend_options(settings, self._choice)
        with contextlib.ExitStack() as stack:
            started = self._now()
            backend = backends.start(settings.framework, options, self._group)
            self._start_up_sec["device_start"] = self._now() - started
            stack.push(lambda error_type, *_: backends.stop(is_orderly=error_type is None))
            context = load_context(
                settings, backend, self._choice, self._submission_path, stack, self._listing
            )
            if close := getattr(context.workload, "close", None):
                stack.callback(close)
            yield context

    def _log_start(self, context: RunContext, trial_count: int) -> None:
        """Logs what is about to be timed, and warns of whatever would spoil the timing."""
        settings = context.settings
        logging.info(
            "Timing %s on %s: %s on %s, batch size %d, budget %g s, rules %s, rng_seed %d.",
            *(settings.submission_path, context.workload_name),
            *(settings.framework, context.hardware),
            *(context.batch_size, context.budget_sec, settings.rules, settings.rng_seed),
        )
        if facts := context.input_facts:
            message = "Reading %s in %s, with %d worker(s)%s."
            decoder = f" and the {facts['decoder']} decoder" if "decoder" in facts else ""
            logging.info(message, facts["layout"], facts["folder"], settings.input_workers, decoder)
        if reasons := context.unofficial_now():
            logging.warning("This run is unofficial: %s.", "; ".join(reasons))
        if trial_count > 1 and context.backend.warm_cache_description:
            logging.warning(
                "%s, so the trials after this launch's first start sooner, and are unofficial. "
                "`algoperf suite run` gives each trial a process of its own, and so do "
                "--hparam_start_index and --hparam_end_index.",
                context.backend.warm_cache_description,
            )
        if context.backend.platform == "cpu" and settings.device != "cpu":
            accelerators.warn_if_unused(settings.framework)

    def _run_trial(self, context: RunContext, point: Point, display: Display) -> Summary:
        """Opens a trial's files, makes its clock, and runs it to its end."""

        def wait_for_all() -> None:
            context.backend.wait()
            self._group.gather("the edge of submission time")

        with contextlib.ExitStack() as stack:
            files = stack.enter_context(
                self._experiment_dir.open_trial(context, point, self._fingerprint)
            )
            if context.settings.capture_jax_trace and context.settings.framework == "jax":
                stack.enter_context(context.backend.monitor.trace(files.traces))
            start_up_sec = self._start_up_sec | {"restore": files.resume.search_sec}
            elapsed_sec = self._now() - self._start_up_began
            start_up_sec["setup"] = max(0.0, elapsed_sec - sum(start_up_sec.values()))
            on_span = self._profile.add if self._profile else None
            suspensions = SuspensionWatch()
            stack.enter_context(suspensions.watching())
            trial_clock = clock.Clock(wait_for_all, self._now, on_span, suspensions.take)
            goodput = GoodputTracker(files.resume.launches, trial_clock, start_up_sec)
            rival_hits = functools.partial(self._experiment_dir.rival_hits, point)
            trial = Trial(context, point, files, trial_clock, goodput, self._stop, rival_hits)
            summary = supervise(trial, display)
        self._start_up_began, self._start_up_sec = self._now(), {}
        if self._profile is not None:
            self._profile.add(profile.WHOLE, summary.wall_sec - sum(trial_clock.carried.values()))
        return summary
