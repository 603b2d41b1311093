"""Marks a trial whose uploads ran beside its steps for long enough to have changed its time."""

# Sending a megabyte over TLS takes up to about 10 ms of a core. So this is 1% of the time.
_MAX_BYTES_PER_SEC = 1e6
_NEGLIGIBLE_BYTES = 250e6


def reason(late_bytes: int, submission_sec: float) -> str | None:
    """Returns a reason under `unofficial`, or None if the uploads can have cost only little."""
    if late_bytes <= max(_NEGLIGIBLE_BYTES, _MAX_BYTES_PER_SEC * submission_sec):
        return None
    return f"{late_bytes / 1e9:.1f} GB of its results were uploaded while its clock ran"
