"""Turns an exception into a message for the user and for the other ranks."""

import errno
import traceback
from pathlib import Path

from algoperf.distributed.failure_monitor import Failure
from algoperf.errors import BAD_USAGE, STOPPED, OutageError, UsageError
from algoperf.records.local_store import RecordsLostError
from algoperf.storage.bucket import BucketError


def is_disk_full(error: BaseException) -> bool:
    """Returns whether the error comes from a full disk, a quota or a limit on a file's size."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def ends_the_launch(error: BaseException) -> bool:
    """Returns whether the error would fail every trial alike, as bad data or a full disk would."""
    kinds = UsageError | BucketError | OutageError | RecordsLostError
    return isinstance(error, kinds) or is_disk_full(error)


def describe(error: BaseException, rank: int, step: int = 0, advice: str | None = None) -> Failure:
    """Returns the failure that this rank reports for an exception.

    Its `place` says where the exception arose, so that the ranks can tell whether all of them have
    failed in the same way. Only an unexpected error gets a traceback, followed by any `advice`.
    """
    if isinstance(error, KeyboardInterrupt):
        return Failure(rank, "It was interrupted.", place="a signal", exit_status=STOPPED)
    if isinstance(error, OutageError):
        headline = f"{error} When the bucket is back, run again with --resume_last_run."
        return Failure(rank, headline, place="an outage", exit_status=STOPPED)
    line_numbers = [line for _, line in traceback.walk_tb(error.__traceback__)]
    place = f"{type(error).__name__} in step {step} at {line_numbers}"
    if isinstance(error, UsageError):
        return Failure(rank, str(error), place=str(error), exit_status=BAD_USAGE)
    if isinstance(error, OSError) and ends_the_launch(error):
        return Failure(rank, str(_with_disk_advice(error)), place=place)
    # The traceback starts with the first frame outside the runner.
    runner_folder, frames = str(Path(__file__).parent), error.__traceback__
    while (
        frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(runner_folder)
    ):
        frames = frames.tb_next
    details = "".join(traceback.format_exception(type(error), error, frames)) + (advice or "")
    headline = f"{type(error).__name__}: {error} {advice or ''}"
    return Failure(rank, headline.rstrip(), details.rstrip(), place)


def _with_disk_advice(error: OSError) -> OSError:
    """Returns an error that says what to do about a full disk. Any other is returned as it is."""
    if not is_disk_full(error):
        return error
    return OSError(
        f"The disk is full ({error}). The last checkpoint, if there was one, is whole: free some "
        "space, and run again with --resume_last_run. --save_intermediate_checkpoints=false keeps "
        "only the newest."
    )
