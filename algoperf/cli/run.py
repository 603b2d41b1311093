"""Implements `algoperf run`, which times a submission on one workload."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

from absl import logging

from algoperf.cli import console, progress
from algoperf.cli.rank_log import RankLog
from algoperf.distributed.env import Launch, read_launch
from algoperf.distributed.group import ControlGroup
from algoperf.errors import DONE, FAILED, STOPPED
from algoperf.records.summary import Status, Summary
from algoperf.runner import failures
from algoperf.runner.settings import Settings
from algoperf.runner.signals import StopRequest
from algoperf.runner.study import Study, StudyResult
from algoperf.storage.files import to_json

__all__ = ["Settings", "main"]


def main(settings: Settings) -> int:
    """Runs the launch on this rank, prints its results, and returns the exit status."""
    launch = read_launch()
    launch.export()
    is_terminal = sys.stderr.isatty() and launch.rank == 0
    console.set_up_logging(may_be_terminal=is_terminal)
    log, stop = RankLog(launch.rank, is_terminal), StopRequest()
    display = (progress.LiveDisplay if is_terminal else progress.PlainDisplay)(log)
    with (
        stop.listening(),
        _surviving_hangups(launch),
        contextlib.closing(ControlGroup(launch)) as group,
    ):
        group.failure_hooks.append(log.announce)
        # Under --json, what a submission prints must not get into the JSON.
        with (
            contextlib.redirect_stdout(sys.stderr if settings.json else sys.stdout),
            log.capturing(),
        ):
            try:
                result = Study(settings, group, stop).run(display)
            except BaseException as error:
                return _report_failure(error, group)
            _log_ending(result, settings)
        if group.is_rank_zero and settings.json:
            print(to_json(result.summaries))
        elif group.is_rank_zero and result.summaries:
            _print_closing_tables(result)
        sys.stdout.flush()
    if result.interrupted:
        return STOPPED
    return FAILED if any(summary.status is Status.FAILED for summary in result.summaries) else DONE


@contextlib.contextmanager
def _surviving_hangups(launch: Launch) -> Iterator[None]:
    """Lets training go on after SIGHUP, which a terminal sends when it is closed.

    torchrun passes that signal on and kills its ranks soon after, so there it is a request to stop.
    """

    def on_hangup(*_: object) -> None:
        if launch.launcher == "torchrun":
            signal.raise_signal(signal.SIGTERM)

    with contextlib.ExitStack() as stack:
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
            stack.callback(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, on_hangup))
        yield


def _report_failure(error: BaseException, group: ControlGroup) -> int:
    """Tells the other ranks and the user of an error, and returns the exit status.

    The ranks meet first, because a launcher kills rank 0 as soon as another rank exits.
    """
    failure = failures.describe(error, group.rank)
    group.report(failure)
    if group.size == 1 and failure.details:
        raise error
    if not isinstance(error, KeyboardInterrupt):
        print(f"error: {failure.details or failure.headline}", file=sys.stderr, flush=True)
    return failure.exit_status


def _log_ending(result: StudyResult, settings: Settings) -> None:
    """Logs the best time to target, and how to go on if a signal has stopped the launch."""
    if summaries := result.summaries:
        score = min(map(progress.time_or_inf, summaries))
        logging.info("Final %s score: %s", summaries[0].workload, score)
    if result.interrupted:
        instead = " in place of --overwrite" if settings.overwrite else ""
        logging.warning("Stopped by a signal. To go on, add --resume_last_run%s.", instead)


def _print_closing_tables(result: StudyResult) -> None:
    """Prints each trial's result, its hyperparameters, and where its time went."""
    summaries, first = result.summaries, result.summaries[0]
    metric, value, budget_sec = (
        first.target_metric_name,
        first.validation_target_value,
        first.budget_sec,
    )
    target = "no target" if value is None else f"validation {metric} target {value:g}"
    budget = "no time budget" if budget_sec is None else f"budget {console.duration(budget_sec)}"
    print()
    console.print_table(
        f"{first.workload} ({first.framework}): {target}, {budget}",
        ["Trial", "Status", "Steps", f"Best {metric}", "Time to target", "Steps to target"],
        map(_result_row, summaries),
    )
    if first.hyperparameters:
        points = (
            [str(summary.trial), _point_text(summary.hyperparameters or {})]
            for summary in summaries
        )
        console.print_table("Points", ["Trial", "Hyperparameters"], points, ["Hyperparameters"])
    accounts = list(
        dict.fromkeys(
            name for summary in summaries for name, seconds in summary.seconds.items() if seconds
        )
    )
    console.print_table(
        "Where the time went, in seconds (* is on the submission's clock)",
        ["Trial", *map(_account_title, accounts), "wall"],
        (
            [
                str(summary.trial),
                *(_seconds_text(summary.seconds.get(account, 0)) for account in accounts),
                _seconds_text(summary.wall_sec),
            ]
            for summary in summaries
        ),
    )
    console.print_text(*_remarks(summaries))
    print(f"Results are in {result.place}")


def _result_row(summary: Summary) -> list[str]:
    best, seconds = summary.best_validation_value, summary.time_to_target_sec
    return [
        str(summary.trial),
        summary.status,
        f"{summary.global_step:,}",
        "-" if best is None else f"{best:.4f}",
        "-" if seconds is None else console.duration(seconds),
        "-" if summary.steps_to_target is None else f"{summary.steps_to_target:,}",
    ]


def _point_text(values: dict[str, Any]) -> str:
    return " ".join(
        f"{k}={v:.4g}" if isinstance(v, float) else f"{k}={v}" for k, v in values.items()
    )


def _account_title(account: str) -> str:
    """Returns the heading of an account's column, with a star if it is submission time."""
    titles = {"first_step": "step 1*", "input_wait": "input*", "prepare_for_eval": "prepare*"}
    return (titles | {"update": "update*"}).get(account, account)


def _seconds_text(seconds: float) -> str:
    return f"{seconds:.2f}" if seconds < 100 else f"{seconds:.0f}"


def _remarks(summaries: Sequence[Summary]) -> list[str]:
    """Returns a sentence for each thing about the trials that the tables do not show."""
    lines = []
    for summary in summaries:
        if summary.error:
            lines.append(f"Trial {summary.trial} failed: {summary.error.splitlines()[0]}")
        if summary.diverged_at_step is not None:
            lines.append(
                f"Trial {summary.trial} had diverged by step {summary.diverged_at_step:,}."
            )
        if summary.goodput and (restarts := summary.goodput["restarts"]):
            share, wall = summary.goodput["fraction"], console.duration(summary.goodput["wall_sec"])
            lines.append(
                f"Trial {summary.trial} had {restarts} restart(s): goodput {share:.1%} of {wall}."
            )
        if summary.compiles is not None:
            fallbacks = ", ".join(
                f"{n} x {name}" for name, n in (summary.host_fallbacks or {}).items()
            )
            lines.append(
                f"Trial {summary.trial} compiled {summary.compiles} XLA programs; run on the host: "
                f"{fallbacks or 'nothing'}."
            )
        if summary.unread_hyperparameters:
            lines.append(
                f"Trial {summary.trial} never read {', '.join(summary.unread_hyperparameters)}."
            )
    if reasons := dict.fromkeys(reason for summary in summaries for reason in summary.unofficial):
        lines.append(f"Unofficial: {'; '.join(reasons)}.")
    return lines
