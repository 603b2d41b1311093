"""Tells why a job ended with no result, and whether a restart might end differently."""

import re
from dataclasses import dataclass
from pathlib import Path

from algoperf.records.discovery import printable
from algoperf.records.summary import Status, Summary

_EXCEPTION = re.compile(r"[\w.]+(Error|Exception): ")
_ADDRESS = re.compile(r"0x[0-9a-f]+")
# A job reports a lost rank, loader or bucket as an error too. These words mark such an error,
# which may be gone at the next launch however often it has come.
_PASSING_CAUSE = re.compile(
    r"(?i)killed|preempt|connection|timed? ?out|://|did not join|could not reach|has restarted"
)


@dataclass(frozen=True)
class JobFailure:
    """Describes how one launch of a job ended with no result. Equal failures compare equal."""

    reason: str
    # Whether the job ended itself with an error that lies in its code, data or flags. A kill or a
    # preemption is never such an error.
    is_own_error: bool = False
    step: int | None = None  # The step at which it failed, if its trial had begun.


def read_failure(summary: Summary | None, log: str | None) -> JobFailure:
    """Returns why a launch ended, from its log and from the summary that it wrote, if any."""
    last_line, step = _last_line(log), summary.global_step if summary else None
    if last_line.startswith("error: "):
        reason, is_error = last_line.removeprefix("error: "), True
    elif summary and summary.status is Status.FAILED and summary.error:
        reason, is_error = summary.error.splitlines()[0], True
    elif summary and summary.status in (Status.RUNNING, Status.INTERRUPTED):
        was_killed = summary.status is Status.RUNNING
        reason, is_error = "the job was killed" if was_killed else "the job was told to stop", False
    else:
        output = f"its last output was: {last_line}" if last_line else "printed nothing"
        reason = f"the job ended with no result, and {output}"
        is_error = bool(_EXCEPTION.match(last_line))
    # An object's address differs in each process, and would make the same error look new.
    reason = printable(_ADDRESS.sub("0x...", reason)).rstrip(".")
    return JobFailure(reason, is_error and not _PASSING_CAUSE.search(reason), step)


def _last_line(log: str | None) -> str:
    """Returns the line of a log that best explains why its job ended.

    That is the last `error: ` line near the end, since a launcher such as torchrun may print more
    after it. If there is none, it is the last line.
    """
    if not (log and Path(log).is_file()):
        return ""
    with open(log, "rb") as file:
        file.seek(max(0, Path(log).stat().st_size - 8192))
        lines = file.read().decode(errors="replace").strip().splitlines() or [""]
    return next((line for line in reversed(lines) if line.startswith("error: ")), lines[-1])[:600]
