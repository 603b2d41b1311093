"""Pins the files of a Hugging Face repository to one revision, and to the hub's checksums.

`huggingface_hub` resolves the revision, and gives each file's address and SHA-256. The bytes then
come as for any other download. Over plain HTTP, that library's own `hf_hub_download` checks only a
file's size, and starts an interrupted file again.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from absl import logging

from algoperf.data.prepare.common import Meter, published_files
from algoperf.data.prepare.download import File
from algoperf.data.prepare.links import TIMEOUT_SEC, Link, RequestError
from algoperf.errors import UsageError, require_format, require_packages
from algoperf.storage.files import write_json

FORMAT_VERSION = 1

_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_SHA_256 = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """Some files of a repository at one commit."""

    repository: str
    revision: str
    checksums: Mapping[str, str]  # Maps the name of each file to its SHA-256, or to "".


@dataclass(frozen=True, kw_only=True)
class HubFile(File):
    """A file of a snapshot. The snapshot is saved first, so a later try keeps its revision."""

    snapshot: Snapshot
    record: Path

    @property
    def link(self) -> Link:
        return replace(super().link, token=_token())

    def get(self, meter: Meter) -> None:
        if not self.record.exists():
            self.record.parent.mkdir(parents=True, exist_ok=True)
            write_json(self.record, {"format_version": FORMAT_VERSION} | vars(self.snapshot))
        super().get(meter)


def pin(files: Sequence[File], temp_dir: Path) -> list[File]:
    """Returns the files, with those whose address is the hub's pinned to one revision.

    Files that are all on disk already, with no record of their revision, need no network.
    """
    pinned_files: dict[File, File] = {}
    for group, published in published_files().items():
        if "repository" not in published:
            continue
        members = [file for file in files if file.url == published["url"] + file.path.name]
        record = _record_of(temp_dir, group)
        if members and record.exists():
            snapshot = _read_record(record, published["files"])
            message = "%s stays at revision %s. To take its latest, delete %s."
            logging.info(message, snapshot.repository, snapshot.revision, record)
        elif not all(file.path.exists() for file in members):
            snapshot = _resolve(published)
            logging.info("%s is at revision %s.", snapshot.repository, snapshot.revision)
        else:
            continue
        for file in members:
            changes: dict[str, Any] = {
                "url": _url(published, file.path.name, snapshot.revision),
                "checksum": file.checksum or snapshot.checksums[file.path.name],
                "must_match": True,
            }
            pinned_files[file] = HubFile(**vars(file) | changes, snapshot=snapshot, record=record)
    return [pinned_files.get(file, file) for file in files]


def snapshots(files: Iterable[File]) -> list[Snapshot]:
    """Returns the snapshots that the files came from, each once."""
    by_record = {file.record: file.snapshot for file in files if isinstance(file, HubFile)}
    return list(by_record.values())


def holds(temp_dir: Path, group: str, path: Path) -> bool:
    """Returns whether a file is among the pinned downloads of a group in files.toml."""
    is_pinned = path.parent == temp_dir and _record_of(temp_dir, group).exists()
    return is_pinned and path.name in published_files()[group]["files"]


def _record_of(temp_dir: Path, group: str) -> Path:
    return temp_dir / f"{group}.revision.json"


def _resolve(published: Mapping[str, Any]) -> Snapshot:
    """Asks the hub for its latest commit, and for the checksum of each file at that commit."""
    revision, checksums = "main", {}
    for name, figures in published["files"].items():
        link = Link(name, _url(published, name, revision))
        metadata = _metadata(link)
        if not _COMMIT.fullmatch(revision := metadata.commit_hash or ""):
            raise link.refusal("the server names no revision, so it is not a Hugging Face hub")
        # A large file's ETag is its SHA-256. A small one has Git's hash, and a checksum of ours.
        etag = metadata.etag or ""
        checksums[name] = figures["checksum"] or (etag if _SHA_256.fullmatch(etag) else "")
        if not checksums[name]:
            logging.warning("The hub gives no SHA-256 for %s, so it cannot be verified.", name)
    return Snapshot(repository=published["repository"], revision=revision, checksums=checksums)


def _metadata(link: Link) -> Any:
    """Returns what the hub tells of a file, with the same retries as a download has."""
    from huggingface_hub import constants, errors, get_hf_file_metadata

    # Otherwise it describes this machine in each request, and writes a cache in the home folder.
    constants.HF_HUB_DISABLE_TELEMETRY = True

    def attempt() -> Any:
        try:
            return get_hf_file_metadata(link.url, token=_token() or False, timeout=TIMEOUT_SEC)
        except errors.HfHubHTTPError as error:
            status, headers = error.response.status_code, error.response.headers
            raise RequestError.of_status(status, headers.get("Retry-After")) from None
        except errors.OfflineModeIsEnabled:
            raise link.refusal("the hub is set to be offline", "Unset HF_HUB_OFFLINE") from None
        except Exception as error:  # Its HTTP client, and so its errors, differ between releases.
            raise RequestError(f"the connection failed ({error})") from None

    return link.retrying(attempt)


def _url(published: Mapping[str, Any], name: str, revision: str) -> str:
    require_packages("Downloading from Hugging Face", "huggingface_hub")
    from huggingface_hub import hf_hub_url

    return hf_hub_url(
        published["repository"],
        name,
        subfolder=published.get("subfolder"),
        repo_type=published["repository_type"],
        revision=revision,
        endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None,
    )


def _token() -> str | None:
    """Returns the user's token, if it is set. A saved login is not used: the library renews it."""
    return os.environ.get("HF_TOKEN", "").strip() or None


def _read_record(path: Path, names: Iterable[str]) -> Snapshot:
    try:
        record = json.loads(path.read_bytes())
        require_format(path, record["format_version"], FORMAT_VERSION)
        if not _COMMIT.fullmatch(record["revision"]):
            raise ValueError("its revision is no commit")
        checksums = {name: str(record["checksums"][name]) for name in names}
        return Snapshot(
            repository=record["repository"], revision=record["revision"], checksums=checksums
        )
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{path} is damaged ({error!r:.200}). Delete it, and run the command again."
        ) from None
