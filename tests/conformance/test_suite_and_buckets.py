"""A suite can expect conformance, and trials are checked in a bucket as on a disk."""

import json

import pytest

from tests import support
from tests.conformance import logs
from tests.conformance.test_verdicts import from_step
from tests.runner.resume.test_buckets import bucket, store  # noqa: F401 - fixtures


@pytest.mark.full
def test_the_built_in_suite_fails_if_a_trial_is_outside(capsys, tmp_path):
    """A real job on fake data is not comparable, until its records are made those of a true one."""

    def run_suite(expect):
        flags = "--fake_data", "--workload_config=tiny", "--global_batch_size=16", "--hardware=cpu"
        more = "--workloads=ogbg", "--max_global_steps=1", "--experiment_dir=first", "--json"
        printed = support.command(
            capsys, "suite", "run", "conformance", *flags, *more, expect=expect
        )
        (check,) = (c for c in json.loads(printed.out)["checks"] if c["check"] == "conformance")
        return check["outcome"], check["message"]

    assert run_suite(0) == (
        "skipped",
        "The data or the model is not the benchmark's: the data is fake",
    )
    trial = tmp_path / "first/nadamw/study_0/ogbg_pytorch/trial_1"
    summary, meta_data = (
        json.loads((trial / f"{name}.json").read_text()) for name in ("summary", "meta_data_0")
    )
    logs.write_json(
        logs.write_curves(trial, "ogbg"),
        summary=summary | {"unofficial": []},
        meta_data_0=meta_data | {"global_batch_size": 512, "workload.step_hint": 52_000},
    )
    assert run_suite(0)[0] == "passed"
    logs.write_curves(trial, "ogbg", loss=from_step(0, 3))
    outcome, message = run_suite(1)
    assert outcome == "failed"
    assert "The training loss is too high" in message


@pytest.mark.full
def test_trials_in_a_bucket_get_the_verdicts_that_they_get_on_a_disk(bucket, capsys, tmp_path):  # noqa: F811
    root = tmp_path / "logs"
    logs.reference_trial(root / "good")
    logs.reference_trial(root / "bad", loss=from_step(6000, 2))
    logs.write_curves(root / "baseline/study_0/wmt_jax/trial_2", point=2)
    logs.write_json(logs.reference_trial(root / "damaged"), hparams=[1])
    for path in root.rglob("*.*"):
        bucket.client.pipe_file(f"{bucket.key}/{path.relative_to(root)}", path.read_bytes())

    def check(place, expect):
        arguments = "conformance", place, "--json", "--output_dir=figures"
        return json.loads(support.command(capsys, *arguments, expect=expect).out)["trials"]

    trials = check(bucket.url, 1)
    assert len(list((tmp_path / "figures").iterdir())) == 2
    assert [trial["verdict"] for trial in trials] == ["outside", "inside", "unknown", "inside"]
    assert json.dumps(trials).replace(bucket.url, str(root)) == json.dumps(check(root, 1))
    assert check(f"{bucket.url}/baseline/study_0/wmt_jax/trial_2/", 0)[0]["verdict"] == "inside"
    refusal = support.command(capsys, "conformance", f"{bucket.url}/none", expect=2).err
    assert f"{bucket.url}/none" in refusal
