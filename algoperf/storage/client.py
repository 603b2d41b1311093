"""Makes the fsspec client for Google Cloud Storage or S3, and sorts its errors.

gcsfs, s3fs, botocore and aiohttp each repeat failed requests, and their counts would multiply. All
of that is turned off here, and each request goes through a `Retrier`. Some of it has no public
switch, so the tests count the attempts that reach a server.
"""

import functools
import os
from typing import Any

from algoperf.errors import UsageError, require_packages
from algoperf.storage.progress import WatchedSocket
from algoperf.storage.retries import Retrier

PACKAGES = {"gs": "gcsfs", "gcs": "gcsfs", "s3": "s3fs"}

_TRANSIENT_STATUSES = {408, 429, *range(500, 600)} - {501}
_GCS_CHUNK_BYTES = 50 << 20


def is_url(place: object) -> bool:
    """Tells whether a path that the user gave is a URL, such as `gs://bucket/a`."""
    return isinstance(place, str) and "://" in place


def require_scheme(scheme: str) -> None:
    """Raises `UsageError` unless `scheme` names a supported kind of bucket."""
    if scheme not in PACKAGES:
        raise UsageError(
            f"{scheme}:// is not supported; a path can be local, or in gs:// or s3://."
        )


def make_client(scheme: str, retrier: Retrier) -> Any:
    """Returns a new fsspec file system, which takes credentials from the usual places.

    It caches no listings. Settings in the user's fsspec configuration override our defaults.
    """
    package = PACKAGES[scheme]
    require_packages(f"{scheme}://", package)
    # These turn off two probes that gcsfs makes by default: it asks a metadata server where it is
    # running, and asks over gRPC what kind of bucket each one is.
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
    os.environ.setdefault("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    import fsspec

    client_class, defaults = _s3_client() if package == "s3fs" else _gcs_client()
    options = dict(defaults)
    if package == "gcsfs" and os.environ.get("STORAGE_EMULATOR_HOST", "") not in ("", "default"):
        options["token"] = "anon"
    for alias in (name for name in PACKAGES if PACKAGES[name] == package):
        for name, value in fsspec.config.conf.get(alias, {}).items():
            options[name] = options.get(name, {}) | value if isinstance(value, dict) else value
    client = client_class(**options | {"use_listings_cache": False, "skip_instance_cache": True})
    client.retrier = retrier
    return client


def is_transient(scheme: str, error: Exception) -> bool:
    """Tells whether an error may pass. A refusal, such as a 403, is final."""
    import aiohttp

    if isinstance(error, aiohttp.InvalidURL) or "CERTIFICATE_VERIFY_FAILED" in str(error):
        return False
    if isinstance(error, aiohttp.ClientError | TimeoutError | ConnectionError):
        return True
    return _is_transient_in_s3(error) if PACKAGES[scheme] == "s3fs" else _is_transient_in_gcs(error)


def is_wrong_checksum(error: Exception) -> bool:
    """Tells whether botocore, which need not be installed, has found a reply to be damaged."""
    return type(error).__name__ == "FlexibleChecksumError"


def _is_transient_in_s3(error: Exception) -> bool:
    from botocore import exceptions, parsers

    if isinstance(cause := error.__cause__, exceptions.ClientError):
        status = cause.response["ResponseMetadata"]["HTTPStatusCode"]
        # S3 also reports these in a reply whose status is 400, or even 200.
        codes = ("RequestTimeout", "InternalError", "SlowDown", "XAmzContentSHA256Mismatch")
        return status in _TRANSIENT_STATUSES or cause.response["Error"].get("Code") in codes
    lost_connection = exceptions.ConnectionError | exceptions.HTTPClientError
    broken_reply = exceptions.IncompleteReadError | parsers.ResponseParserError
    return isinstance(error, lost_connection | broken_reply)


def _is_transient_in_gcs(error: Exception) -> bool:
    from gcsfs import retry
    from google.auth.exceptions import TransportError

    if isinstance(error, retry.HttpError):
        # When the server that renews tokens is down, gcsfs reports a 401 with that as its cause.
        return error.code in _TRANSIENT_STATUSES or getattr(error.__cause__, "retryable", False)
    return isinstance(error, TransportError) or retry.is_retriable(error)


@functools.cache
def _gcs_client() -> tuple[type, dict[str, Any]]:
    """Returns a class of client for GCS, with its default options."""
    import aiohttp
    from gcsfs import GCSFileSystem

    class Client(GCSFileSystem):
        async def _request(self, *arguments: Any, **options: Any) -> Any:
            send_once = GCSFileSystem._request.__wrapped__
            return await self.retrier.send(lambda: send_once(self, *arguments, **options))

        async def _pipe_file(self, path: str, data: bytes, **options: Any) -> Any:
            # gcsfs frames a small upload with bare line feeds, so a server may take a last carriage
            # return for part of the frame, and drop it. An upload in chunks has no frame.
            if data.endswith(b"\r"):
                options["chunksize"] = min(len(data), _GCS_CHUNK_BYTES)
            return await super()._pipe_file(path, data, **options)

        async def _set_session(self) -> Any:
            return _watched(await super()._set_session())

    return Client, {"requests_timeout": aiohttp.ClientTimeout()}


@functools.cache
def _s3_client() -> tuple[type, dict[str, Any]]:
    """Returns a class of client for S3, with its default options."""
    from aiobotocore.httpsession import AIOHTTPSession
    from s3fs import S3FileSystem

    class Session(AIOHTTPSession):
        async def _get_session(self, *arguments: Any, **options: Any) -> Any:
            return _watched(await super()._get_session(*arguments, **options))

    class Client(S3FileSystem):
        retries = 1  # This counts attempts.

        async def _call_s3(self, *arguments: Any, **options: Any) -> Any:
            send_once = super()._call_s3
            return await self.retrier.send(lambda: send_once(*arguments, **options))

    config = {"http_session_cls": Session, "retries": {"total_max_attempts": 1}}
    config |= {"connect_timeout": None, "read_timeout": None}
    # With more concurrency, s3fs would ask for an object's size before each read.
    return Client, {"config_kwargs": config, "max_concurrency": 1}


def _watched(session: Any) -> Any:
    """Gives an aiohttp session sockets that report their progress, and returns it."""
    session.connector._socket_factory = WatchedSocket.for_address
    # `Bucket` limits the requests under way. One that waited for a connection would look silent.
    session.connector._limit = 0
    session._retry_connection = False
    return session
