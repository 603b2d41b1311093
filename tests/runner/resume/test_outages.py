# ruff: noqa: F811
"""Tests that training goes on, and no result is lost, while an experiment's bucket is down."""

import contextlib
import json
import os
import signal
import threading

import pytest

import algoperf
from algoperf.cli.flags import parse
from algoperf.errors import UsageError
from algoperf.records import lease, snapshot, uploader, working_folder
from algoperf.records.bucket_store import open_store
from algoperf.records.local_store import LocalStore
from algoperf.records.snapshot import Snapshot
from algoperf.runner.fairness import late_uploads
from algoperf.runner.resume.source_check import require_code_of_other_trials
from algoperf.runner.settings import Settings
from algoperf.storage import retries
from algoperf.storage.files import write_json
from tests.runner.resume.common import checkpoint_steps, outcome
from tests.runner.resume.test_buckets import bucket, flags, store  # noqa: F401 - fixtures
from tests.runner.resume.test_signals import SIGNALLED
from tests.storage import servers
from tests.support import POINT, Result, submission, wait_until, write

pytestmark = pytest.mark.slow


@pytest.fixture
def proxy(store, bucket, monkeypatch):
    with servers.Proxy(store[1]) as proxy:
        for name, value in proxy.variables().items():
            monkeypatch.setenv(name, value)
        yield proxy


def with_outage(tmp_path, first_step, last_step=None):
    """Returns a submission that keeps a file in place between two steps, and that file."""
    sign = tmp_path / "outage"
    source = f"""{SIGNALLED}
    import pathlib, threading
    def update_params(step=update_params, sign=pathlib.Path({str(sign)!r}), **arguments):
        if arguments["global_step"] == {first_step}:
            for thread in threading.enumerate():  # On a busy machine, any upload can be late.
                if thread.name == "algoperf-uploader":
                    thread.join()
            sign.touch()
        if arguments["global_step"] == {last_step}:
            sign.unlink()
        return step(**arguments)
    """
    return write(tmp_path / "outage.py", source), sign


def test_an_outage_is_restartable_at_the_start_and_training_goes_on_through_a_later_one(
    run, bucket, proxy, flags, tmp_path, monkeypatch
):
    monkeypatch.setattr(lease, "BEAT_SEC", 5)
    flags["submission_path"], sign = with_outage(tmp_path, 5)
    expected = outcome(run(experiment_name="local", **flags))
    flags |= {"experiment_dir": bucket.url, "bucket_timeout_sec": 1, "cache_dir": tmp_path / "c"}
    proxy.outage = lambda request: "silent" if sign.exists() else None
    assert "When the bucket is back, run again" in run(expect=143, **flags).err

    sign.unlink()
    stopped = run(expect=143, **flags)
    assert "is late, so training goes on" in stopped.err
    (unsent,) = (tmp_path / "c" / "experiments").iterdir()
    assert f"What was not sent is in {unsent}" in stopped.err
    assert outcome(Result(0, "", "", unsent)) == expected

    proxy.outage = lambda request: None
    monkeypatch.setattr(lease, "BEAT_SEC", 0.2)  # So that the lease that was left soon expires.
    assert "resumes from step 4" in run(**flags | {"bucket_timeout_sec": 20}).err
    assert outcome(bucket.result()) == expected


@pytest.mark.parametrize("is_costly", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_late_upload_catches_up_with_the_newest_checkpoints(
    run, bucket, proxy, flags, tmp_path, monkeypatch, is_costly
):
    monkeypatch.setattr(lease, "BEAT_SEC", 5)
    monkeypatch.setattr(working_folder, "_MAX_UNSENT_COUNT", 2)
    if is_costly:
        monkeypatch.setattr(late_uploads, "_NEGLIGIBLE_BYTES", 0)
        monkeypatch.setattr(late_uploads, "_MAX_BYTES_PER_SEC", 0)
    flags["submission_path"], sign = with_outage(tmp_path, 3, 11)
    flags["checkpoint_every_steps"] = 2
    local = run(experiment_name="local", **flags)
    proxy.outage = lambda request: 503 if sign.exists() else None
    result = run(experiment_dir=bucket.url, bucket_timeout_sec=1, **flags)
    assert "is late, so training goes on" in result.err
    stored = bucket.result()
    assert outcome(stored) == outcome(local)
    assert checkpoint_steps(stored.root) == [2, 10, 12]
    summary = stored.json()
    new_reasons = [text for text in summary["unofficial"] if text not in local.json()["unofficial"]]
    assert ["uploaded while its clock ran" in text for text in new_reasons] == [True] * is_costly
    assert summary["seconds"]["checkpoint"] >= 1  # The wait before it was late is not charged.


@contextlib.contextmanager
def late_store(bucket, proxy, tmp_path, monkeypatch, fault):
    """Yields a store in which step 1 is uploaded, and the arrays of step 2 have met a fault."""
    with contextlib.closing(open_store(bucket.url, "trials", range(1, 2), tmp_path)) as store:
        store.lock()
        save(store, 1)
        monkeypatch.setattr(uploader, "_PATIENCE_SEC", 0.1)
        proxy.outage = lambda request: fault() if request.size > 1e6 else None
        proxy.requests.clear()
        save(store, 2)
        wait_until(lambda: any(request.size > 1e6 for request in proxy.requests))
        yield store


def save(store, step):
    """Writes a checkpoint in place of the earlier ones, with a summary that names its step."""
    checkpoints = store.folder.checkpoints(1)
    write(store.folder.trial(1) / "summary.json", str(step))
    with checkpoints.writing(step) as draft:
        draft.add("model.npz", bytes(2_000_000), "")
    for older_step in checkpoints.steps()[1:]:
        checkpoints.remove(older_step)
    store.sync()


def test_the_bucket_always_has_a_whole_checkpoint_while_newer_ones_replace_a_late_one(
    bucket, proxy, tmp_path, monkeypatch
):
    release, states = threading.Event(), []

    def look():
        release.wait(60)
        summary = bucket.client.cat_file(f"{bucket.key}/trials/trial_1/summary.json")
        files = [name.split("/", 2)[2] for name in bucket.names() if "/checkpoint_" in name]
        states.append((json.loads(summary), sorted(files)))

    with late_store(bucket, proxy, tmp_path, monkeypatch, look) as store:
        save(store, 3)
        save(store, 4)
        release.set()
        store.sync(must=True)
    look()
    assert states == [
        (step, [f"checkpoint_{step}/checkpoint.json", f"checkpoint_{step}/model.npz"])
        for step in (1, 2, 4)
    ]


def test_a_late_upload_is_not_repeated_once_a_rival_has_the_lease(
    bucket, proxy, tmp_path, monkeypatch
):
    monkeypatch.setattr(retries, "_HURRIED_DEADLINE_SEC", 1)
    release = threading.Event()
    with late_store(
        bucket, proxy, tmp_path, monkeypatch, lambda: release.wait(60) and 503
    ) as store:
        for name in (name for name in bucket.names() if name.endswith(".held")):
            bucket.client.rm_file(f"{bucket.key}/{name}")  # A rival does so when it takes over.
        wait_until(lambda: store._lease.has_ended)
        proxy.outage = lambda request: None
        release.set()
        with pytest.raises(UsageError, match="Another launch has taken over"):
            store.sync(must=True)
    assert not [name for name in bucket.names() if "checkpoint_2" in name]


def test_a_second_ctrl_c_keeps_what_was_not_sent(bucket, proxy, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(retries, "_HURRIED_DEADLINE_SEC", 0.3)
    with late_store(bucket, proxy, tmp_path, monkeypatch, lambda: "silent") as store:
        monkeypatch.setattr(uploader.Uploader, "wait", interrupt)
        with pytest.raises(KeyboardInterrupt):
            store.sync(must=True)
    assert [path.read_text() for path in tmp_path.glob("**/unsent_*/*/summary.json")] == ["2"]


def test_what_was_not_sent_is_kept_when_another_ranks_failure_ends_the_process(
    bucket, proxy, tmp_path, monkeypatch
):
    monkeypatch.setattr(retries, "_HURRIED_DEADLINE_SEC", 0.3)
    with late_store(bucket, proxy, tmp_path, monkeypatch, lambda: 503) as store:
        store.sync_in_a_hurry()  # The process would now exit, and never close the store.
        assert [path.read_text() for path in tmp_path.glob("**/unsent_*/*/summary.json")] == ["2"]


def test_bytes_count_as_late_while_their_upload_is_still_under_way(
    bucket, proxy, tmp_path, monkeypatch
):
    monkeypatch.setattr(uploader, "_MIN_BYTES_PER_SEC", 1e9)
    monkeypatch.setattr(retries, "_HURRIED_DEADLINE_SEC", 0.3)
    with late_store(bucket, proxy, tmp_path, monkeypatch, lambda: 503) as store:
        wait_until(lambda: store.late_bytes > 1e6, 10)


def test_late_bytes_add_up_over_a_trials_launches(run, flags, monkeypatch):
    monkeypatch.setattr(late_uploads, "_MAX_BYTES_PER_SEC", 0)
    sent_bytes = []
    monkeypatch.setattr(LocalStore, "late_bytes", property(lambda _: sum(sent_bytes)))
    monkeypatch.setattr(LocalStore, "sync", lambda _, must=False: sent_bytes.append(60_000_000))
    monkeypatch.setenv("SIGNAL", f"5 {signal.SIGTERM.value}")
    run(expect=143, **flags)
    monkeypatch.delenv("SIGNAL")
    reason = "0.3 GB of its results were uploaded while its clock ran"
    assert reason in run(**flags).json()["unofficial"]


def test_a_file_that_is_replaced_while_it_is_captured_stays_whole(tmp_path, monkeypatch):
    def stamp_and_replace(path, stamp_of=snapshot.stamp_of):
        stamp = stamp_of(path)
        write_json(path, "a longer text")
        return stamp

    write_json(tmp_path / "launches.json", "short")
    monkeypatch.setattr(snapshot, "stamp_of", stamp_and_replace)
    (size, _), file = Snapshot(tmp_path, {}).changed["launches.json"]
    assert json.loads(file.read(size)) == "a longer text"


@pytest.mark.full
def test_a_suites_job_and_the_python_api_keep_to_the_timeout_that_was_given(
    run, bucket, proxy, monkeypatch
):
    timeouts, make_retrier = set(), retries.Retrier

    def note_timeout(timeout_sec, is_transient):
        timeouts.add(timeout_sec)
        return make_retrier(timeout_sec, is_transient)

    monkeypatch.setattr(retries, "Retrier", note_timeout)
    options = {"experiment_dir": bucket.url, "bucket_timeout_sec": 77, "max_global_steps": 1}
    algoperf.run("nadamw", "digits", **options)
    bucket.client.pipe_file(f"{bucket.key}/a/study_0/digits_pytorch/trial_1/hparams.json", b"{}")
    settings = parse(Settings, run.arguments(experiment_name="a/study_1", **options))
    require_code_of_other_trials(settings)
    assert timeouts == {77}


def test_sigterm_ends_a_wait_for_an_upload(run, bucket, proxy, flags, tmp_path, monkeypatch):
    monkeypatch.setattr(retries, "_HURRIED_DEADLINE_SEC", 0.5)
    flags["submission_path"], sign = with_outage(tmp_path, 1)
    signals = [signal.SIGTERM]

    def fall_silent(request):
        if sign.exists() and signals:
            os.kill(os.getpid(), signals.pop())
        return "silent" if sign.exists() else None

    proxy.outage = fall_silent
    flags |= {"experiment_dir": bucket.url, "cache_dir": tmp_path / "c"}
    assert "out of reach" in run(bucket_timeout_sec=3600, expect=143, **flags).err


@pytest.mark.full
def test_all_ranks_end_with_the_restartable_status(run, bucket, proxy, flags, tmp_path):
    flags["submission_path"], sign = with_outage(tmp_path, 5)
    flags |= {"experiment_dir": bucket.url, "bucket_timeout_sec": 2, "cache_dir": tmp_path / "c"}
    proxy.outage = lambda request: 503 if sign.exists() else None
    for _ in ("in the middle", "at the start"):
        assert "out of reach" in run.as_ranks(2, expect=143, **flags).err
    proxy.outage = lambda request: None
    assert "resumes from step 4" in run.as_ranks(2, **flags).err


@pytest.mark.full
def test_ranks_that_lose_their_data_wait_for_rank_zeros_last_upload(run, bucket, proxy, tmp_path):
    sign = tmp_path / "outage"
    source = "import pathlib\nfrom algoperf.errors import OutageError"
    update = f"if global_step == 2: pathlib.Path({str(sign)!r}).touch(); raise OutageError('No.')"
    proxy.outage = lambda request: 503 if sign.exists() else None
    flags = {"submission_path": submission(tmp_path / "s.py", source, update=update)}
    flags |= {"hparams": POINT, "experiment_dir": bucket.url, "cache_dir": tmp_path / "c"}
    stopped = run.as_ranks(2, expect=143, **flags)
    (kept,) = (tmp_path / "c" / "experiments").iterdir()
    assert f"What was not sent is in {kept}" in stopped.err
