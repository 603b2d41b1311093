"""Keeps an experiment in a bucket, by writing to a local folder and mirroring that folder."""

import contextlib
import io
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from absl import logging

from algoperf.errors import OutageError, UsageError
from algoperf.records import lease, working_folder
from algoperf.records.folders import LAUNCHES_FILE
from algoperf.records.local_store import LocalStore
from algoperf.records.snapshot import Snapshot, Stamp, capture, stamp_of, upload_order
from algoperf.records.uploader import Uploader
from algoperf.storage import client, paths
from algoperf.storage.bucket import DEFAULT_TIMEOUT_SEC, BucketError
from algoperf.storage.paths import BucketPath
from algoperf.storage.retries import Operation, stop_requested

_SCORED_FILES = re.compile(
    r"(.*/)?((eval_)?measurements\.csv|(summary|hparams|flags_\d+|meta_data_\d+)\.json)"
)


def open_store(
    root: Path | str,
    below: str,
    trials: range,
    cache_dir: Path,
    timeout_sec: float = DEFAULT_TIMEOUT_SEC,
) -> LocalStore:
    """Returns the store for the folder `below` in `root`, which is a local path or a URL."""
    if client.is_url(root):
        return BucketStore(
            BucketPath.from_url(f"{root}/{below}", timeout_sec=timeout_sec),
            trials,
            cache_dir / "experiments",
        )
    return LocalStore(Path(root, below), trials)


def names_in(root: Path | str, below: str, timeout_sec: float = DEFAULT_TIMEOUT_SEC) -> list[str]:
    """Returns the names in the folder `below` in `root`, or an empty list if it is missing."""
    if client.is_url(root):
        return paths.names_in(BucketPath.from_url(str(root), timeout_sec=timeout_sec) / below)
    return os.listdir(folder) if (folder := Path(root, below)).is_dir() else []


@contextlib.contextmanager
def on_disk(
    place: str | os.PathLike[str], timeout_sec: float = DEFAULT_TIMEOUT_SEC
) -> Iterator[Path]:
    """Yields a local folder from which the results at a path or a URL can be scored.

    For a URL, the few files that scoring reads are downloaded to a temporary folder. Its path ends
    with the same names as the URL, because scoring takes names from the folders above a trial.
    """
    if not client.is_url(place):
        yield Path(os.path.expanduser(place))
        return
    url = str(place).removesuffix("/eval_measurements.csv")
    remote = BucketPath.from_url(url, timeout_sec=timeout_sec)
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root, *(part for part in remote.key.split("/") if part != ".."))
        folder.mkdir(parents=True)
        try:
            remote.copy_to_disk(
                list(filter(_SCORED_FILES.fullmatch, remote.object_names())), folder
            )
            yield folder
        except (UsageError, BucketError) as error:
            raise UsageError(str(error).replace(str(folder), str(remote))) from None


class BucketStore(LocalStore):
    """Stores one workload's trials in a bucket, through a local working folder.

    The bucket holds the only lasting copy. Each launch starts with a new local folder, and removes
    it at the end.
    """

    def __init__(self, remote: BucketPath, trials: range, scratch: Path) -> None:
        self._remote, self._retrier = remote, remote.bucket.retrier
        path, self._in_use = working_folder.create(scratch)
        super().__init__(path, trials)
        self.place = str(self._remote)
        self._lease = lease.Lease(self._remote, trials, self._upload_launches)
        self._retrier.may_repeat = self._may_repeat
        self._uploader = Uploader(self.place, self._retrier, self._upload)
        self._is_locked = self._is_ending = self._is_out_of_reach = False
        self._unsent_folder: Path | None = None
        # For each object in the bucket, the stamp of the local file that it was last equal to.
        # None means that this launch has had no copy of it.
        self._mirrored: dict[str, Stamp | None] = {}
        self._upload_lock = threading.Lock()

    def validate(self) -> None:
        """Downloads this launch's trials, except for checkpoints' arrays and earlier attempts."""
        root = self.folder.path
        for number in self.folder.trial_numbers():
            shutil.rmtree(self.folder.trial(number))
        try:
            names = [name for name in self._remote.object_names() if re.match(r"trial_\d+/", name)]
            for name in names:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
            own_trials = {f"trial_{number}" for number in self._trials}
            names = [name for name in names if name.partition("/")[0] in own_trials]
            self._remote.copy_to_disk([name for name in names if not _stays_remote(name)], root)
        except BucketError as error:
            raise UsageError(f"--experiment_dir: {error}") from None
        self._mirrored = {name: stamp_of(root / name) for name in names}

    def lock(self) -> None:
        """Takes the lease on this launch's trials, and then downloads their latest state."""
        self._is_locked = True
        try:
            if not self._lease.take():
                raise self._already_locked_error()
        except BucketError as error:
            raise UsageError(f"--experiment_dir: {error}") from None
        except OutageError:
            self._is_out_of_reach = True
            raise
        self.validate()

    def renew_lock(self) -> bool:
        """Restores the working folder if it was removed. Returns False, as the lease was kept."""
        # The lock is taken only if need be, since a late upload holds it.
        if not (self.folder.path / working_folder.IN_USE_FILE).exists():
            with self._upload_lock:
                self._restore_working_folder()
        return False

    def fetch(self, path: Path) -> None:
        """Downloads a checkpoint's file, unless it is already on the local disk."""
        if not path.exists():
            self._remote.fetch(name := self._object_name(path), self.folder.path)
            self._mirrored[name] = stamp_of(path)

    @property
    def late_bytes(self) -> int:
        return self._uploader.late_bytes

    def sync(self, *, must: bool = False) -> None:
        """Makes the bucket match the local folder.

        It does not wait for an upload that is late, and a failure only warns, unless `must` is set.
        """
        if must:
            self._sync_or_keep_folder()
            return
        if self._lease.has_ended:
            raise self._taken_over_error()
        try:
            self.renew_lock()
        except (BucketError, OutageError) as error:
            _warn_of_failed_upload(error)
            return
        for number in self._trials:
            working_folder.drop_backlog(self.folder.checkpoints(number), self._is_uploaded)
        self._uploader.start(Snapshot(self.folder.path, self._mirrored))
        self._uploader.wait_unless_late()
        if not isinstance(failure := self._uploader.error, BucketError | OutageError | None):
            raise failure

    def sync_in_a_hurry(self) -> None:
        self._retrier.is_hurried = True
        try:
            self._sync_or_keep_folder()
        except (BucketError, OutageError) as error:
            logging.warning("%s", error)
            self.close()  # This keeps what was not sent, even if another rank now ends the process.

    def close(self) -> None:
        self._uploader.drop_waiting()
        self._retrier.is_hurried = True
        if self._is_locked:
            self._lease.give_up(is_reachable=not self._is_out_of_reach)
        if self._unsent_folder:
            with contextlib.suppress(OSError):
                self.folder.path.rename(self._unsent_folder)
        else:
            shutil.rmtree(self.folder.path, ignore_errors=True)
        self._in_use.close()

    def _sync_or_keep_folder(self) -> None:
        """Uploads all that is left. If that fails, the working folder will outlast the launch."""
        self._is_ending, self._is_out_of_reach, self._unsent_folder = True, False, None
        try:
            self._finish_late_upload()
            self.renew_lock()
            self._forget_removed_objects()
            self._uploader.start(Snapshot(self.folder.path, self._mirrored))
            self._uploader.wait()
            if self._uploader.error:
                raise self._uploader.error
        except (BucketError, OutageError) as error:
            self._is_out_of_reach = isinstance(error, OutageError)
            if not self._keep_folder_if_unsent():
                raise
            raise type(error)(f"{error} What was not sent is in {self._unsent_folder}.") from None
        except KeyboardInterrupt:
            if self._keep_folder_if_unsent():
                logging.warning(
                    "What was not sent to %s is in %s.", self.place, self._unsent_folder
                )
            raise
        finally:
            self._is_ending = False

    def _keep_folder_if_unsent(self) -> bool:
        """Returns whether the bucket lacks a file. If so, `close` keeps the working folder."""
        with contextlib.closing(Snapshot(self.folder.path, self._mirrored)) as unsent:
            if unsent.changed:
                self._unsent_folder = self.folder.path.with_name(f"unsent_{self.folder.path.name}")
            return bool(unsent.changed)

    def _finish_late_upload(self) -> None:
        """Waits for an upload that is under way, but not for its retries: a new one follows it."""
        was_hurried, self._retrier.is_hurried = self._retrier.is_hurried, True
        self._uploader.drop_waiting()
        self._uploader.wait()
        self._retrier.is_hurried = was_hurried

    def _restore_working_folder(self) -> None:
        """Downloads the launch's files again if someone has emptied the cache folder.

        Otherwise the next `sync` would take them for deleted, and remove them from the bucket.
        """
        root = self.folder.path
        if (root / working_folder.IN_USE_FILE).exists():
            return
        for name in self._mirrored:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
        missing = [name for name in self._mirrored if not (root / name).exists()]
        self._remote.copy_to_disk([name for name in missing if not _stays_remote(name)], root)
        self._mirrored |= {name: stamp_of(root / name) for name in missing}
        self._in_use.close()
        self._in_use = working_folder.mark_in_use(root)

    def _forget_removed_objects(self) -> None:
        """Has the next upload send again what someone else has removed from the bucket."""
        names = set(self._remote.object_names())
        self._mirrored = {name: stamp for name, stamp in self._mirrored.items() if name in names}

    def _upload(self, snapshot: Snapshot) -> None:
        """Makes the bucket match a snapshot. It runs in the uploader's thread."""
        try:
            with self._upload_lock:
                if not self._lease.is_held():
                    raise self._taken_over_error()
                for name, (stamp, file) in snapshot.changed.items():
                    if stamp != self._mirrored.get(name):
                        self._upload_file(name, stamp, file)
                    file.close()
                self._remove_what_is_gone(snapshot)
        except (BucketError, OutageError) as error:
            if not (self._is_ending or stop_requested.is_set()):
                _warn_of_failed_upload(error)
            raise

    def _upload_file(self, name: str, stamp: Stamp, file: BinaryIO) -> None:
        """Uploads one file. A checkpoint's arrays are then deleted to free the disk."""
        self._require_lease()
        if _is_checkpoint_data(name) and not isinstance(file, io.BytesIO):
            self._remote.upload(name, file)
        else:
            self._remote.write(name, file.read(stamp[0]))  # A log may have grown since.
        self._mirrored[name] = stamp
        if _is_checkpoint_data(name):
            (self.folder.path / name).unlink(missing_ok=True)

    def _remove_what_is_gone(self, snapshot: Snapshot) -> None:
        """Removes each object whose local file has been deleted.

        An object that is kept only in the bucket is removed once its local folder is gone.
        """
        for name in sorted(self._mirrored, key=upload_order, reverse=True):
            if (name.rpartition("/")[0] if _stays_remote(name) else name) not in snapshot.names:
                self._require_lease()
                self._remote.remove(name)
                del self._mirrored[name]

    def _upload_launches(self) -> None:
        """Uploads the records of launches at a heartbeat, unless an upload is under way.

        After a kill, they show how long the launch really ran, and not only the time up to its last
        checkpoint.
        """
        if self._upload_lock.acquire(blocking=False):
            try:
                for name in [name for name in list(self._mirrored) if name.endswith(LAUNCHES_FILE)]:
                    path = self.folder.path / name
                    if stamp_of(path) not in (None, self._mirrored.get(name)):
                        self._upload_file(name, *capture(path))
            finally:
                self._upload_lock.release()

    def _require_lease(self) -> None:
        """Raises an error if the lease is lost. A slow upload may outlast the last look at it."""
        if not (self._lease.is_surely_held() or self._lease.is_held()):
            raise self._taken_over_error()

    def _may_repeat(self, operation: Operation) -> bool:
        """Holds back a failed write until the lease is seen again, since a rival may have it."""
        if operation.action in ("read", "listed"):
            return True
        if f"/{lease.FOLDER}/" in operation.url:
            # A heartbeat after the lease's end would turn the next launch away.
            return operation.action == "removed" or not self._lease.has_ended
        return self._lease.is_surely_held()

    def _is_uploaded(self, path: Path) -> bool:
        return self._object_name(path) in self._mirrored

    def _object_name(self, path: Path) -> str:
        return path.relative_to(self.folder.path).as_posix()

    def _taken_over_error(self) -> UsageError:
        return UsageError(
            f"Another launch has taken over the trials in {self.place} while this one was silent. "
            "This one stops, and writes no more."
        )


def _warn_of_failed_upload(error: Exception) -> None:
    logging.warning("%s The run goes on, and will try the upload again.", error)


def _is_checkpoint_data(name: str) -> bool:
    return name.endswith(".npz") and "checkpoint_" in name


def _stays_remote(name: str) -> bool:
    """Tells whether an object is left in the bucket when a launch starts."""
    return _is_checkpoint_data(name) or "/attempt_" in name
