"""Our commands in the real xpk's offline dry run, and our reading of the tables that it prints."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import yaml

from algoperf.suites.executors.base import JobState
from algoperf.suites.executors.xpk import Xpk, workload_name
from algoperf.suites.options import SuiteOptions
from algoperf.suites.plan import plan_jobs
from algoperf.suites.results import read_results
from algoperf.suites.suite import load_suite
from tests import support
from tests.runner.resume.test_buckets import bucket, store  # noqa: F401 - fixtures
from tests.suites import kueue
from tests.suites.common import AWKWARD_NAME
from tests.suites.test_beaten import racing  # noqa: F401 - a fixture

PLACE = {"cluster": "c", "project": "p", "zone": "us-central2-b", "docker_image": "gcr.io/p/runner"}
XPK = ["--executor=xpk", "--hardware=v4-8", *(f"--{k}={v}" for k, v in PLACE.items())]
JAX = ["--submissions=nadamw", "--frameworks=jax", "--trials=1", "--max_global_steps=2"]
PATHWAYS = [
    "--pathways_server_image=gcr.io/p/server",
    "--pathways_runner_image=gcr.io/p/head",
    "--pathways_gcs_location=gs://b/scratch",
]
RACING = """
    import time
    import optax
    from algoperf.training.jax import wrap

    submission = wrap(lambda rate, h: optax.adam(rate))

    def update_params(**arguments):
        time.sleep(0.05 * (arguments["hyperparameters"].learning_rate < 1e-4))
        return submission.update_params(**arguments)
"""


@pytest.fixture
def xpk(tmp_path, monkeypatch):
    path = support.ROOT / ".venv-xpk/bin/xpk"
    support.need(path.exists(), "xpk, from `make .venv-xpk/installed`")
    monkeypatch.setenv("TELEMETRY_ENABLED", "false")
    monkeypatch.setenv("DEPENDENCY_AUTO_DOWNLOAD", "false")
    monkeypatch.setenv("HOME", str(tmp_path))
    return path


def containers(value):
    if isinstance(value, dict):
        yield from value.get("containers", [])
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict | list):
            yield from containers(item)


def manifest_of(bench, command):
    manifest = bench.folder / "manifest.yaml"
    dry = f"{command} --dry-run --output-manifest-file={manifest}"
    process = subprocess.run(["bash", "-c", dry], cwd=bench.folder, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return manifest.read_text()


def job_set_in(manifest):
    """Returns a manifest's JobSet, and the pod in which the runner is."""
    (job_set,) = (part["spec"] for part in yaml.safe_load_all(manifest) if part)
    return job_set, job_set["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]


@pytest.mark.slow
@pytest.mark.parametrize("pathways", [False, True])
def test_xpk_accepts_the_command_and_the_one_in_its_manifest_runs(bench, xpk, pathways):
    bench.root = bench.folder / f"{AWKWARD_NAME} \\"
    more = (
        f"--xpk_path={xpk}",
        f"--python={sys.executable}",
        "--xla_flags=--xla_a=1\n --xla_b=2",
        "--time_limit=1h",
    )
    ((name, command),) = bench.commands(
        *XPK, *JAX, *PATHWAYS, *more, f"--use_pathways={pathways}"
    ).items()
    text = manifest_of(bench, command)
    assert ("gcr.io/p/server" in text, "gs://b/scratch" in text) == (pathways, pathways)
    assert "--xla_b=2" in text
    # docs/suites.md states these limits, so it is out of date if a new xpk changes them.
    job_set, pod = job_set_in(text)
    limits = pod.get("terminationGracePeriodSeconds"), job_set["failurePolicy"].get("maxRestarts")
    assert limits == ((None, None) if pathways else (300, 3))
    image = "gcr.io/p/head" if pathways else "gcr.io/p/runner"
    (runner,) = (c for c in containers(list(yaml.safe_load_all(text))) if c["image"] == image)
    assert not re.search(r"\$\$|\$\(touch", runner["command"][-1])  # Kubernetes would expand them.
    subprocess.run(runner["command"], cwd=bench.folder, check=True, capture_output=True)
    assert bench.summary(name)["global_step"] == 2
    assert not (bench.folder / "x").exists()


@pytest.mark.full
def test_the_pathways_head_saves_within_its_grace_and_goes_on_from_there(bench, xpk):
    more = f"--xpk_path={xpk}", f"--python={sys.executable}", "--use_pathways", "--time_limit=1h"
    more += "--max_global_steps=1000000", "--checkpoint_every_steps=1000000"
    ((name, command),) = bench.commands(*XPK, *JAX, *PATHWAYS, *more).items()
    _, head = job_set_in(manifest_of(bench, command))
    summary, steps = bench.root / name / "summary.json", [0]
    for _ in range(2):
        with support.Processes([head["containers"][0]["command"]]) as pod:
            pod.wait_until(
                lambda: summary.exists() and bench.summary(name)["global_step"] > steps[-1]
            )
            pod[0].terminate()
            statuses, _, err = pod.finish(timeout_sec=30)
        assert (statuses, bench.summary(name)["status"]) == ([143], "interrupted")
        steps.append(bench.summary(name)["global_step"])
    assert f"resumes from step {steps[1]}." in err


def test_pathways_options_change_nothing_when_it_is_off(bench):
    assert bench.commands(*XPK, *JAX, *PATHWAYS) == bench.commands(*XPK, *JAX)


def test_names_are_valid_distinct_stable_and_short(bench):
    names = ["9" + "Long_näme " * 9 + end for end in "ab"]
    entries = ", ".join(f'{{name = "{name}", path = "nadamw"}}' for name in names)
    support.write(bench.path, f'submissions = [{entries}]\nworkloads = ["imagenet_resnet_silu"]')

    def workloads(*more):
        commands = bench.commands(*XPK, "--frameworks=jax,xla", "--trials=2", *more).values()
        return [shlex.split(command)[6].removeprefix("--workload=") for command in commands]

    workload_names = workloads()
    assert len(set(workload_names)) == 8
    assert all(re.fullmatch(r"[a-z][-a-z0-9]{0,26}[a-z0-9]", name) for name in workload_names)
    assert workloads("--studies=2")[:8] == workload_names
    assert not set(workloads("--experiment_dir=gs://b/other")) & set(workload_names)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--executor=xpk", *JAX],
            "needs --cluster, --project, --zone, --tpu_type, --docker_image",
        ),
        ([*XPK, "--frameworks=xla", "--use_pathways"], "Pathways runs only JAX"),
        ([*XPK, *JAX, "--use_pathways"], "--pathways_gcs_location"),
        ([*XPK, *JAX, "--cluster=a;b"], "takes only letters"),
        ([*XPK, *JAX, "--xpk_path=true"], "must be a gs:// URL"),
    ],
)
def test_what_cannot_work_is_refused(bench, flags, message):
    assert message in bench.run(*flags, expect=2).err


@pytest.mark.full
def test_states_are_read_from_the_table_that_xpk_prints(xpk, tmp_path, monkeypatch):
    """No cluster can be started here, so scripts answer for kubectl and gcloud."""
    conditions = {"new": [], "busy": ["Admitted"], "pushed-out": ["Evicted"], "over": ["Finished"]}
    items = [
        {
            "metadata": {"ownerReferences": [{"name": name}]},
            "status": {
                "conditions": [{"type": t, "status": "True", "message": "a  b"} for t in types]
            },
        }
        for name, types in conditions.items()
    ]
    answer = support.write(tmp_path / "answer.json", json.dumps({"items": items}))
    for name, body in {"kubectl": f"cat {answer}", "gcloud": "echo us-central2"}.items():
        support.write(tmp_path / "bin" / name, f"#!/bin/sh\n{body}\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    executor = Xpk(SuiteOptions(xpk_path=str(xpk), **PLACE), tmp_path)
    states = executor.states([f"{name} 0" for name in (*conditions, "deleted")])
    assert list(states.values()) == [
        JobState(s) for s in ["queued", "running", "queued", "ended", "ended"]
    ]
    executor.stop(["busy 0"])


@pytest.mark.slow
def test_each_stage_of_a_workload_is_read_from_xpks_table(bench, xpk):
    workloads = [kueue.workload(stage, stage) for stage in kueue.STAGES]
    workloads += [kueue.workload("twice", stage) for stage in ("admitted-at-once", "failed")]
    table = support.write(bench.folder / "table", *kueue.tables(xpk, workloads))
    options = {"xpk_path": str(bench.program("xpk", f"cat {table}")), **PLACE}
    expected = {f"{stage} 0": state for stage, (_, _, state) in kueue.STAGES.items()}
    expected["twice 0"] = "running"
    assert Xpk(SuiteOptions(**options), bench.root).states(list(expected)) == expected

    # With flex-start, a workload holds its quota while it waits for machines.
    executor = Xpk(SuiteOptions(**options, xpk_args="--flex"), bench.root)
    states = executor.states(["admitted-at-once 0", "admitted-later 0"])
    assert list(states.values()) == ["queued", "running"]


@pytest.fixture
def stand_in(bench, xpk, monkeypatch):
    """Returns a function that makes a script to stand in for a cluster, and returns its flags.

    The script holds one workload at a time. It calls `on_create`, and then lists it at `stage`.
    """

    def make(stage, on_create=""):
        monkeypatch.setattr(Xpk, "poll_sec", 0.1)
        support.write(bench.submission, RACING)
        points = [{"learning_rate": rate} for rate in (0.01, 1e-6, 0.02)]
        support.write(bench.file("tuning_search_space.json"), json.dumps(points))
        jobs = plan_jobs(load_suite(str(bench.path), {"frameworks": "jax"}, {}), bench.root)
        names = list(map(workload_name, jobs))
        tables = kueue.tables(xpk, [], *([kueue.workload(name, stage)] for name in names))
        for name, table in zip(["empty", *names], tables, strict=True):
            support.write(bench.folder / "tables" / name, table)
        body = f"""
            cd {bench.folder}/tables; echo $2 >>calls
            for word; do
                case $word in --workload=*) name=${{word#*=}};; --command=*) job=${{word#*=}};; esac
            done
            case $2 in
                list) cat current 2>/dev/null || cat empty;;
                create) {on_create or ":"}; cp $name current;;
                delete) rm current;;
            esac"""
        program = bench.program("xpk", body)
        flags = f"--xpk_path={program}", "--xpk_args=--storage=disk", "--parallel=1"
        return *XPK, *flags, "--frameworks=jax"

    return make


def changes(bench):
    return [verb for verb in (bench.folder / "tables/calls").read_text().split() if verb != "list"]


@pytest.mark.slow
def test_a_running_job_is_held_to_its_time_limit(bench, stand_in):
    printed = bench.run(*stand_in("admitted-at-once"), "--trials=1", "--time_limit=0.3s", expect=1)
    assert "exceeded its time limit" in printed.err
    assert changes(bench) == ["create", "delete"]


@pytest.mark.slow
def test_the_driver_restarts_a_failed_job_and_outlasts_an_outage(bench, stand_in):
    outage = "[ -e down ] || { touch down; echo Unable to connect to the server; exit 1; }"
    flags = stand_in("failed-in-0-15", outage)
    assert "Restart 1 of 1" in bench.run(*flags, "--trials=1", "--max_restarts=1", expect=1).err
    assert changes(bench) == ["create", "create", "delete", "create"]


@pytest.mark.slow
def test_a_running_job_is_not_created_again_in_another_namespace(bench, stand_in):
    flags = *stand_in("admitted-at-once", "kill -INT $PPID"), "--trials=1", "--time_limit=1s"
    bench.run(*flags, expect=143)
    assert "namespace was unset" in bench.run(*flags, "--namespace=other", expect=2).err


@pytest.mark.full
def test_a_job_is_stopped_as_beaten_by_a_hit_in_the_bucket(racing, stand_in, bucket):  # noqa: F811
    racing.root = bucket.url
    support.write(racing.path, racing.path.read_text().replace("accuracy = 0.999", ""))
    flags = stand_in("succeeded-in-0-15", 'bash -c "$job"')
    racing.run(*flags, f"--python={sys.executable}", f"--output_dir={racing.folder / 'output'}")
    names = [f"sgd/study_0/digits_jax/trial_{number}" for number in (1, 2)]
    winner, loser = (result.summary for result in read_results(racing.root, names).values())
    assert loser.status == "beaten"
    assert loser.submission_sec > winner.time_to_target_sec
    assert changes(racing) == ["create", "create"]
