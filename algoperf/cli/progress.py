"""Shows a trial while it runs: live on a terminal, and as plain lines anywhere else."""

import contextlib
import math
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from absl import logging

from algoperf.cli.console import duration
from algoperf.cli.rank_log import RankLog
from algoperf.records.summary import Summary
from algoperf.runner.trial import Trial

if TYPE_CHECKING:
    from rich.console import RenderableType

_PLAIN_PERIOD_SEC = 60
_LIVE_REFRESHES_PER_SEC = 2  # Drawing holds the GIL, and so takes time from the submission.


def time_or_inf(summary: Summary) -> float:
    """Returns a trial's time to target, or infinity if it has not reached the target."""
    return math.inf if summary.time_to_target_sec is None else summary.time_to_target_sec


def _eval_line(row: dict[str, float]) -> str:
    """Formats an eval as the reference's logs do."""
    return f"Time since start: {row['total_duration']:.2f}s, \tStep: {row['global_step']}, \t{row}"


def _progress_text(trial: Trial) -> str:
    """Describes how far a trial is: its step, its share of the budget and its speed."""
    context, state = trial.context, trial.state
    spent_sec = trial.clock.submission_sec()
    text = f"step {state.global_step:,}, {duration(spent_sec)}"
    if math.isfinite(context.budget_sec):
        text += f" of {duration(context.budget_sec)}"
    if (
        state.global_step > 1
        and (steady_sec := spent_sec - trial.clock.seconds()["first_step"]) > 0
    ):
        text += f", {(state.global_step - 1) / steady_sec:,.1f} steps/s"
    return text


@dataclass
class PlainDisplay:
    """Logs a trial as plain lines, including those that tools look for in the reference's logs."""

    log: RankLog

    @contextlib.contextmanager
    def showing(self, trial: Trial) -> Iterator[None]:
        self.log.move_to(trial.files.folder)
        logging.info("--- Tuning run %d/%d ---", trial.point.number, trial.point.search_size)
        logging.info("Hyperparameters: %s", trial.point.values)
        finished = threading.Event()

        def report() -> None:
            while not finished.wait(_PLAIN_PERIOD_SEC):
                logging.info("%s: %s", trial.clock.phase.title, _progress_text(trial))

        reporter = threading.Thread(target=report, daemon=True)
        reporter.start()
        try:
            yield
        finally:
            finished.set()
            reporter.join()

    def evaluated(self, row: dict[str, float]) -> None:
        self.log.mend()
        logging.info("%s", _eval_line(row))

    def ended(self, trial: Trial, summary: Summary) -> None:
        self.log.mend()
        results = [(row["global_step"], row) for row in trial.state.eval_rows]
        metrics = {"eval_results": results, "global_step": summary.global_step}
        logging.info("Metrics: %s", metrics)
        logging.info("Timing: %s", time_or_inf(summary))


@dataclass
class LiveDisplay:
    """Shows a trial on a terminal, as a panel that redraws itself."""

    log: RankLog
    trial: Trial = field(init=False)  # The one that is being shown.

    @contextlib.contextmanager
    def showing(self, trial: Trial) -> Iterator[None]:
        from rich.console import Console
        from rich.live import Live

        self.trial = trial
        self.log.move_to(trial.files.folder)
        if not sys.stderr.isatty():  # The Python API uses this display in a notebook too.
            yield
            return
        with Live(
            get_renderable=lambda: _panel(trial),
            console=Console(stderr=True),
            refresh_per_second=_LIVE_REFRESHES_PER_SEC,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        ):
            yield

    def evaluated(self, row: dict[str, float]) -> None:
        """Shows the eval in one short line, and writes all of it to the log file."""
        self.log.mend()
        self.log.write(f"{_eval_line(row)}\n")
        names = dict.fromkeys([self.trial.context.workload.target_metric_name, "loss"])
        values = (
            f"{name} {row[key]:.4f}" for name in names if (key := f"validation/{name}") in row
        )
        step, time = f"{row['global_step']:,}", duration(row["score"])
        logging.info("step %7s  %9s  validation %s", step, time, ", ".join(values))

    def ended(self, trial: Trial, summary: Summary) -> None:
        self.log.mend()
        point = trial.point
        logging.info(
            "Trial %d/%d: %s, %s",
            point.number,
            point.search_size,
            summary.status,
            _progress_text(trial),
        )


def _panel(trial: Trial) -> "RenderableType":
    """Draws the trial's activity, a progress bar, and its latest and best validation metric."""
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    context, state, point = trial.context, trial.state, trial.point
    fraction_done = trial.clock.submission_sec() / context.budget_sec
    if limit := context.step_limit:
        fraction_done = max(fraction_done, state.global_step / limit)
    name = f"validation/{context.workload.target_metric_name}"
    target: float | None = context.workload.validation_target_value
    metric = f"{name}: no target" if target is None else f"{name}: target {target:g}"
    if state.eval_rows and state.best_validation_value is not None:
        metric += (
            f", latest {state.eval_rows[-1][name]:.4f}, best {state.best_validation_value:.4f}"
        )
    phase = trial.clock.phase
    activities = {"input_wait": "Training", "update": "Training", "first_step": "First step"}
    activity = activities.get(phase.account, phase.title)
    title = f"Trial {point.number}/{point.search_size}: {activity}"
    return Group(
        Text(title, style="bold"),
        ProgressBar(1, fraction_done, width=60),
        Text(""),
        Text(_progress_text(trial)),
        Text(metric),
    )
