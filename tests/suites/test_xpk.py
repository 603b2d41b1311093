"""Our commands, as the real xpk takes them in its offline dry run."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import yaml

from algoperf.suites.executors.base import JobState
from algoperf.suites.executors.xpk import Xpk
from algoperf.suites.options import SuiteOptions
from tests import support

PLACE = {"cluster": "c", "project": "p", "zone": "us-central2-b", "docker_image": "gcr.io/p/runner"}
XPK = ["--executor=xpk", "--hardware=v4-8", *(f"--{k}={v}" for k, v in PLACE.items())]
JAX = ["--submissions=nadamw", "--frameworks=jax", "--trials=1", "--max_global_steps=2"]
PATHWAYS = [
    "--pathways_server_image=gcr.io/p/server",
    "--pathways_runner_image=gcr.io/p/head",
    "--pathways_gcs_location=gs://b/scratch",
]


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


@pytest.mark.slow
@pytest.mark.parametrize("pathways", [False, True])
def test_xpk_accepts_the_command_and_the_one_in_its_manifest_runs(bench, xpk, pathways):
    bench.root = bench.folder / "a 'b\" $(touch x) $$ {c} \\ é\n: #d"
    more = (
        f"--xpk_path={xpk}",
        f"--python={sys.executable}",
        "--xla_flags=--xla_a=1\n --xla_b=2",
        "--time_limit=1h",
    )
    ((name, command),) = bench.commands(
        *XPK, *JAX, *PATHWAYS, *more, f"--use_pathways={pathways}"
    ).items()
    manifest = bench.folder / "manifest.yaml"
    dry = f"{command} --dry-run --output-manifest-file={manifest}"
    process = subprocess.run(["bash", "-c", dry], cwd=bench.folder, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr

    text = manifest.read_text()
    assert ("gcr.io/p/server" in text, "gs://b/scratch" in text) == (pathways, pathways)
    assert "--xla_b=2" in text
    image = "gcr.io/p/head" if pathways else "gcr.io/p/runner"
    (runner,) = (c for c in containers(list(yaml.safe_load_all(text))) if c["image"] == image)
    assert not re.search(r"\$\$|\$\(touch", runner["command"][-1])  # Kubernetes would expand them.
    subprocess.run(runner["command"], cwd=bench.folder, check=True, capture_output=True)
    assert bench.summary(name)["global_step"] == 2
    assert not (bench.folder / "x").exists()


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
