"""Warns when a trial spends too long waiting for its input, and says what to try."""

from collections.abc import Mapping

from algoperf.data.pipeline import resources
from algoperf.runner.loading.context import RunContext

MAX_WAIT_SHARE = 0.05
_MIN_WAIT_SEC = 0.1  # Less is not worth anyone's attention, whatever its share.


def input_bound_warning(context: RunContext, seconds: Mapping[str, float]) -> str | None:
    """Returns a warning if the steps waited for input for too much of their time, or else None.

    Step 1 is left out, since its compilation would hide the waiting of a short run.
    """
    wait_sec = seconds["input_wait"]
    steps_sec = wait_sec + seconds["update"]
    if wait_sec < _MIN_WAIT_SEC or wait_sec <= MAX_WAIT_SHARE * steps_sec:
        return None
    share = wait_sec / steps_sec
    return f"Waiting for input took {share:.0%} of the steps' time. {advice(context)}"


def advice(context: RunContext) -> str:
    """Returns a sentence that lists the ways to speed up this run's input."""
    facts, workers = context.input_facts, context.settings.input_workers or 0
    if "folder" not in facts:
        return (
            "Check what data_selection does. For data in memory, a larger batch lowers the share."
        )
    in_bucket, cores = "://" in facts["folder"], resources.usable_cores()
    remedies = {
        "the C kernel (see `algoperf doctor`)": facts.get("decoder") == "pillow",
        "shards from `algoperf data pack`": in_bucket
        and facts["layout"] in ("class folders", "labelled files"),
        "--cache_dir on a local disk": in_bucket,
        f"--input_workers={cores}": workers < cores,
        "more cores": workers >= cores,
        "`algoperf bench input --tune`": True,
    }
    return f"Try {', or '.join(remedy for remedy, applies in remedies.items() if applies)}."
