"""Tests experiments that are kept in a bucket, using the GCS emulator and moto."""

import contextlib
import signal
import threading

import psutil
import pytest

from algoperf import scoring
from algoperf.records import lease
from algoperf.records.bucket_store import open_store
from algoperf.records.snapshot import Snapshot
from algoperf.storage.paths import BucketPath
from tests.runner.resume.common import outcome
from tests.runner.resume.test_signals import SIGNALLED
from tests.storage import servers
from tests.support import POINT, Processes, Result, command, submission, write

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[pytest.param("gs", marks=pytest.mark.full), "s3"])
def store(request, tmp_path_factory):
    with servers.store(request.param, tmp_path_factory.mktemp("server")) as (port, client):
        yield request.param, port, client


class Bucket:
    """Gives a test its own prefix in an emulated bucket, and reads back what a run wrote there."""

    def __init__(self, scheme, client, folder):
        self.key, self.client, self._folder = f"data/{folder.name}", client, folder
        self.url = f"{scheme}://{self.key}"

    def names(self):
        return [name.removeprefix(f"{self.key}/") for name in self.client.find(f"{self.key}/")]

    def result(self):
        for name in self.names():
            (path := self._folder / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.client.cat_file(f"{self.key}/{name}"))
        return Result(0, "", "", self._folder / "copy")


@pytest.fixture
def bucket(store, monkeypatch, tmp_path):
    scheme, port, client = store
    for name in ("STORAGE_EMULATOR_HOST", "AWS_ENDPOINT_URL"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{port}")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    monkeypatch.setattr(lease, "BEAT_SEC", 0.2)
    return Bucket(scheme, client, tmp_path)


@pytest.fixture
def flags(tmp_path):
    flags = {"submission_path": write(tmp_path / "s.py", SIGNALLED), "hparams": POINT}
    return flags | {"max_global_steps": 12, "eval_every_steps": 4, "resume_last_run": True}


def test_a_killed_run_resumes_on_an_empty_disk_and_is_scored(run, bucket, flags, tmp_path, capsys):
    expected = outcome(run(experiment_name="local", **flags))
    flags |= {"experiment_dir": bucket.url, "experiment_name": "mine/study_0"}
    kill = {"SIGNAL": f"9 {signal.SIGKILL.value}"}
    run.in_new_process(expect=-9, env=kill, cache_dir=tmp_path / "lost", **flags)
    trial = "mine/study_0/digits_pytorch/trial_1"
    bucket.client.pipe_file(f"{bucket.key}/{trial}/checkpoint_8/model.npz", b"damaged")

    resumed = run(cache_dir=tmp_path / "empty", save_intermediate_checkpoints=False, **flags)
    assert "resumes from step 4" in resumed.err
    assert f"Results are in {bucket.url}/mine/study_0/digits_pytorch" in resumed.out
    assert outcome(bucket.result()) == expected
    folders = {name.split("/")[4] for name in bucket.names() if name.endswith(".npz")}
    assert folders == {"checkpoint_12", "unusable_checkpoint_8"}
    assert not [name for name in bucket.names() if "/." in name]
    assert not list((tmp_path / "empty" / "experiments").iterdir())
    assert "has finished already" in run(**flags).err

    board = scoring.score(bucket.url)
    assert list(board.scores) == ["mine"]
    assert "loss" in board.trials[0].training_curves()  # The downloaded files are gone by now.
    output = f"--output_dir={tmp_path / 'report'}", "--figures=false"
    command(capsys, "report", f"{bucket.url}/mine/", *output)
    assert "1 restart(s)" in (tmp_path / "report" / "report.html").read_text()
    assert (
        f"{bucket.url}/typo holds no evals"
        in command(capsys, "score", f"{bucket.url}/typo", *output, expect=2).err
    )


def test_overwrite_replaces_only_its_own_objects(run, bucket, flags):
    flags |= {"experiment_dir": bucket.url, "resume_last_run": False}
    run(**flags)
    bucket.client.pipe_file(f"{bucket.key}/study/digits_pytorch/trial_1/notes.txt", b"mine")
    assert f"{bucket.url}/study/digits_pytorch/trial_1 already holds" in run(expect=2, **flags).err
    run(overwrite=True, **flags | {"max_global_steps": 1})
    names = {name.split("/")[3] for name in bucket.names()}
    assert {name for name in names if name.startswith(("checkpoint", "notes"))} == {
        "checkpoint_1",
        "notes.txt",
    }


def test_emptying_the_cache_folder_during_a_run_takes_nothing_from_the_bucket(
    run, bucket, tmp_path
):
    cache = tmp_path / "cache"
    update = f"if global_step == 2 and hyperparameters.clears: shutil.rmtree({str(cache)!r})"
    run(
        submission_path=submission(tmp_path / "s.py", "import shutil", update=update),
        tuning_search_space=write(tmp_path / "space.json", '[{"clears": 0}, {"clears": 1}]'),
        num_tuning_trials=2,
        eval_every_steps=1,
        experiment_dir=bucket.url,
        cache_dir=cache,
    )
    stored = bucket.result()
    for number in (1, 2):
        assert [row["global_step"] for row in stored.rows(number=number)] == [1, 2, 3]
        assert len(list(stored.trial(number).glob("checkpoint_*/model.npz"))) == 3


def test_an_object_that_is_removed_during_a_run_is_uploaded_again(bucket, tmp_path):
    with contextlib.closing(open_store(bucket.url, "trials", range(1, 2), tmp_path)) as store:
        store.lock()
        write(store.folder.trial(1) / "flags_0.json", "{}")
        store.sync()
        bucket.client.rm_file(f"{bucket.key}/trials/trial_1/flags_0.json")
        store.sync(must=True)
    assert bucket.names() == ["trials/trial_1/flags_0.json"]


def test_a_live_launch_keeps_others_out_and_a_suspended_one_stops_writing(
    run, bucket, flags, tmp_path
):
    flags["experiment_dir"] = bucket.url
    site = write(
        tmp_path / "site/sitecustomize.py", "import algoperf.records.lease as l; l.BEAT_SEC = 0.1"
    )
    env = {"SIGNAL": f"5 {signal.SIGSTOP.value}", "PYTHONPATH": site.parent}
    with Processes([run.command(**flags)], [env]) as first:
        first.wait_until(lambda: psutil.Process(first[0].pid).status() == "stopped")
        assert "resumes from step 4" in run(**flags).err
        summary = bucket.result().json()
        first[0].send_signal(signal.SIGCONT)
        assert "Another launch has taken over" in run.result_of(first, expect=2).err
    assert bucket.result().json() == summary

    rival = lease.Lease(
        BucketPath.from_url(f"{bucket.url}/study/digits_pytorch"), range(1, 3), lambda: None
    )
    assert rival.take()
    assert "Another launch is running" in run(expect=2, overwrite=True, **flags).err
    assert rival.is_held()
    rival.give_up()
    assert bucket.result().json() == summary


def test_a_beat_that_arrives_late_does_not_bring_back_a_lost_lease(bucket):
    held_up, go_on, arrived, uploaded = (threading.Event() for _ in range(4))

    class Delayed(BucketPath):
        def write(self, name, content):
            if threading.current_thread() is threading.main_thread():
                super().write(name, content)
                return
            held_up.set()
            go_on.wait(60)
            super().write(name, content)
            arrived.set()

    first = lease.Lease(Delayed.from_url(bucket.url), range(1, 2), uploaded.set)
    assert first.take()
    assert held_up.wait(60)
    second = lease.Lease(BucketPath.from_url(bucket.url), range(1, 2), lambda: None)
    assert second.take()
    second.give_up()
    go_on.set()
    assert arrived.wait(60)
    assert not first.is_held()
    first.give_up()
    assert not uploaded.is_set()
    assert not bucket.names()


def test_only_wandbs_id_and_offline_runs_are_uploaded(tmp_path):
    kept = [
        "wandb/offline-run-1-a/files/config.yaml",
        "wandb/offline-run-1-a/run-a.wandb",
        "wandb/run_id",
    ]
    for name in (*kept, "wandb/offline-run-1-a/logs/debug.log", "wandb/run-2-a/run-a.wandb"):
        write(tmp_path / name, "")
    assert sorted(Snapshot(tmp_path, {}).changed) == kept


@pytest.mark.full
def test_an_offline_wandb_run_is_kept_and_a_resume_continues_it(run, bucket, flags, tmp_path):
    env = dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), tmp_path)
    flags |= {"experiment_dir": bucket.url, "use_wandb": True, "cache_dir": tmp_path / "c"}
    run.in_new_process(expect=143, env=env | {"SIGNAL": f"1 {signal.SIGTERM.value}"}, **flags)
    run.in_new_process(env=env, **flags)
    first, second = bucket.result().trial().glob("wandb/offline-run-*/*.wandb")
    assert first.name == second.name
    assert all(b"validation/accuracy" in log.read_bytes() for log in (first, second))
