"""Makes the fsspec client for Google Cloud Storage or S3."""

import logging
import os
from typing import Any

from algoperf.errors import UsageError, require_packages

PACKAGES = {"gs": "gcsfs", "gcs": "gcsfs", "s3": "s3fs"}
CONNECTIONS = 96


def is_url(place: object) -> bool:
    """Tells whether a path that the user gave is a URL, such as `gs://bucket/a`."""
    return isinstance(place, str) and "://" in place


def require_scheme(scheme: str) -> None:
    """Raises `UsageError` unless `scheme` names a supported kind of bucket."""
    if scheme not in PACKAGES:
        raise UsageError(
            f"{scheme}:// is not supported; a path can be local, or in gs:// or s3://."
        )


def make_client(scheme: str, timeout_sec: float) -> Any:
    """Returns a new fsspec file system, which takes credentials from the usual places.

    It caches no listings, and gives up on a connection that is silent for `timeout_sec`. Settings
    in the user's fsspec configuration override our defaults.
    """
    package = PACKAGES[scheme]
    require_packages(f"{scheme}://", package)
    # These turn off two probes that gcsfs makes by default: it asks a metadata server where it is
    # running, and asks over gRPC what kind of bucket each one is.
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs a traceback for each retry.
    import aiohttp
    import fsspec

    options = dict[str, Any]()
    if package == "s3fs":
        options["config_kwargs"] = {
            "read_timeout": timeout_sec,
            "max_pool_connections": CONNECTIONS,
        }
    else:
        options["requests_timeout"] = aiohttp.ClientTimeout(
            sock_connect=timeout_sec, sock_read=timeout_sec
        )
        if os.environ.get("STORAGE_EMULATOR_HOST", "") not in ("", "default"):
            options["token"] = "anon"
    for alias in (name for name in PACKAGES if PACKAGES[name] == package):
        for name, value in fsspec.config.conf.get(alias, {}).items():
            options[name] = options.get(name, {}) | value if isinstance(value, dict) else value
    fresh = {"use_listings_cache": False, "skip_instance_cache": True}
    return fsspec.filesystem(scheme, **options | fresh)
