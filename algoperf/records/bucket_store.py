"""Keeps an experiment in a bucket, by writing to a local folder and mirroring that folder."""

import contextlib
import fcntl
import os
import re
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from absl import logging

from algoperf.errors import UsageError
from algoperf.records import checkpoints, summary
from algoperf.records.folders import FIRST_FILE, LAUNCHES_FILE
from algoperf.records.lease import Lease
from algoperf.records.local_store import LocalStore
from algoperf.storage import client, paths
from algoperf.storage.bucket import BucketError
from algoperf.storage.paths import BucketPath

_IN_USE_FILE = ".in_use"
_SCORED_FILES = re.compile(
    r"(.*/)?((eval_)?measurements\.csv|(summary|hparams|flags_\d+|meta_data_\d+)\.json)"
)


def open_store(root: Path | str, below: str, trials: range, cache_dir: Path) -> LocalStore:
    """Returns the store for the folder `below` in `root`, which is a local path or a URL."""
    if client.is_url(root):
        return BucketStore(f"{root}/{below}", trials, cache_dir / "experiments")
    return LocalStore(Path(root, below), trials)


def names_in(root: Path | str, below: str) -> list[str]:
    """Returns the names in the folder `below` in `root`, or an empty list if it is missing."""
    if client.is_url(root):
        return paths.names_in(BucketPath.from_url(str(root)) / below)
    return os.listdir(folder) if (folder := Path(root, below)).is_dir() else []


@contextlib.contextmanager
def on_disk(place: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a local folder from which the results at a path or a URL can be scored.

    For a URL, the few files that scoring reads are downloaded to a temporary folder. Its path ends
    with the same names as the URL, because scoring takes names from the folders above a trial.
    """
    if not client.is_url(place):
        yield Path(os.path.expanduser(place))
        return
    remote = BucketPath.from_url(str(place).removesuffix("/eval_measurements.csv"))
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

    def __init__(self, url: str, trials: range, scratch: Path) -> None:
        self._remote = BucketPath.from_url(url)
        path, self._in_use = _new_folder(scratch)
        super().__init__(path, trials)
        self.place = str(self._remote)
        self._lease = Lease(self._remote, trials, self._upload_launches)
        self._is_locked = False
        # For each object in the bucket, the `_stamp` of the local file that it was last equal to.
        # None means that the object has no local copy.
        self._mirrored: dict[str, tuple[int, int] | None] = {}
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
        self._mirrored = {name: _stamp(root / name) for name in names}

    def lock(self) -> None:
        """Takes the lease on this launch's trials, and then downloads their latest state."""
        self._is_locked = True
        try:
            if not self._lease.take():
                raise self._already_locked_error()
        except BucketError as error:
            raise UsageError(f"--experiment_dir: {error}") from None
        self.validate()

    def renew_lock(self) -> bool:
        """Restores the working folder if it was removed. Returns False, as the lease was kept."""
        if not (self.folder.path / _IN_USE_FILE).exists():  # Do not wait for an upload otherwise.
            with self._upload_lock:
                self._restore_working_folder()
        return False

    def fetch(self, path: Path) -> None:
        """Downloads a checkpoint's file, unless it is already on the local disk."""
        if not path.exists():
            name = path.relative_to(self.folder.path).as_posix()
            self._remote.copy_to_disk([name], self.folder.path)
            self._mirrored[name] = _stamp(path)

    def sync(self, *, must: bool = False) -> None:
        """Makes the bucket match the local folder. A failure only warns, unless `must` is set."""
        try:
            with self._upload_lock:
                if not self._lease.is_held():
                    raise UsageError(
                        f"Another launch has taken over the trials in {self.place} while this one "
                        "was silent. This one stops, and writes no more."
                    )
                self._restore_working_folder()
                if must:
                    self._forget_removed_objects()
                self._upload()
                self._remove_what_is_gone()
        except BucketError as error:
            if must:
                backup = self.folder.path.with_name(f"unsent_{self.folder.path.name}")
                shutil.copytree(self.folder.path, backup, dirs_exist_ok=True)
                raise BucketError(f"{error} What was not sent is in {backup}.") from None
            logging.warning("%s The run goes on, and will try the upload again.", error)

    def close(self) -> None:
        if self._is_locked:
            self._lease.give_up()
        shutil.rmtree(self.folder.path, ignore_errors=True)
        self._in_use.close()

    def _restore_working_folder(self) -> None:
        """Downloads the launch's files again if someone has emptied the cache folder.

        Otherwise the next `sync` would take them for deleted, and remove them from the bucket.
        """
        root = self.folder.path
        if (root / _IN_USE_FILE).exists():
            return
        for name in self._mirrored:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
        missing = [name for name in self._mirrored if not (root / name).exists()]
        self._remote.copy_to_disk([name for name in missing if not _stays_remote(name)], root)
        self._mirrored |= {name: _stamp(root / name) for name in missing}
        self._in_use.close()
        self._in_use = _mark_in_use(root)

    def _forget_removed_objects(self) -> None:
        """Has the next upload send again what someone else has removed from the bucket."""
        names = set(self._remote.object_names())
        self._mirrored = {name: stamp for name, stamp in self._mirrored.items() if name in names}

    def _upload(self) -> None:
        """Uploads each changed file. A checkpoint's arrays are then deleted to free the disk."""
        root = self.folder.path
        files = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
        names = [file.as_posix() for file in files if not any(map(_is_local_only, file.parts))]
        for name in sorted(names, key=_upload_order):
            if self._upload_if_changed(name) and _is_checkpoint_data(name):
                (root / name).unlink()
                self._mirrored[name] = None

    def _upload_if_changed(self, name: str) -> bool:
        """Uploads a file unless the bucket already has it, and returns whether it did so."""
        path = self.folder.path / name
        if (stamp := _stamp(path)) in (None, self._mirrored.get(name)):
            return False
        self._remote.write(name, path.read_bytes())
        self._mirrored[name] = stamp
        return True

    def _remove_what_is_gone(self) -> None:
        """Removes each object whose local file has been deleted.

        An object that is kept only in the bucket is removed once its local folder is gone.
        """
        for name in sorted(self._mirrored, key=_upload_order, reverse=True):
            path = self.folder.path / name
            if not (path if self._mirrored[name] else path.parent).exists():
                self._remote.remove(name)
                del self._mirrored[name]

    def _upload_launches(self) -> None:
        """Uploads the records of launches at a heartbeat, unless an upload is under way.

        After a kill, they show how long the launch really ran, and not only the time up to its last
        checkpoint.
        """
        if self._upload_lock.acquire(blocking=False):
            try:
                for name in [name for name in self._mirrored if name.endswith(LAUNCHES_FILE)]:
                    self._upload_if_changed(name)
            finally:
                self._upload_lock.release()


def _upload_order(name: str) -> tuple[bool, bool, bool]:
    """Returns a sort key that puts manifests and summaries after the files they describe.

    So a kill in the middle of an upload never leaves a claim that missing files are complete.
    """
    file_name = name.rpartition("/")[2]
    return (
        file_name != FIRST_FILE,
        file_name == summary.FILE_NAME,
        file_name == checkpoints.MANIFEST,
    )


def _is_checkpoint_data(name: str) -> bool:
    return name.endswith(".npz") and "checkpoint_" in name


def _stays_remote(name: str) -> bool:
    """Tells whether an object is left in the bucket when a launch starts."""
    return _is_checkpoint_data(name) or "/attempt_" in name


def _is_local_only(part: str) -> bool:
    """Tells whether a file or folder of this name is never uploaded."""
    return part.startswith(".") or part == "wandb"


def _stamp(path: Path) -> tuple[int, int] | None:
    """Returns a file's size and modification time, or None if it is missing."""
    try:
        return path.stat().st_size, path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


def _new_folder(scratch: Path) -> tuple[Path, contextlib.ExitStack]:
    """Makes a working folder, and returns it with a lock that marks it as in use.

    It first deletes every unlocked working folder, since those were left by killed launches.
    """
    scratch.mkdir(parents=True, exist_ok=True)
    for folder in scratch.glob("launch_*"):
        with contextlib.suppress(OSError), _locked(folder):
            shutil.rmtree(folder)
    folder = Path(tempfile.mkdtemp(prefix=".", dir=scratch))
    lock = _mark_in_use(folder)
    return folder.rename(scratch / f"launch_{folder.name[1:]}"), lock


def _mark_in_use(folder: Path) -> contextlib.ExitStack:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _IN_USE_FILE).touch()
    return _locked(folder)


def _locked(folder: Path) -> contextlib.ExitStack:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context((folder / _IN_USE_FILE).open("r+b"))
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return stack.pop_all()
