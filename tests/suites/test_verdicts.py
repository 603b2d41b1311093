"""What a suite makes of trials that have finished."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from tests import support
from tests.suites.common import SUITE, TRIALS

pytestmark = pytest.mark.slow


@pytest.fixture
def finished(bench):
    bench.run_by_hand()
    return bench


def junit(bench):
    cases = ElementTree.parse(bench.root / "_suite/junit.xml").iter("testcase")
    return {(case.get("classname"), case.get("name")): case[0].tag for case in cases}


def test_each_unmet_expectation_fails_by_name_and_a_met_one_passes(finished):
    bench, search = finished, TRIALS[0].rpartition("/")[0]
    logs = (support.read_rows(bench.root / name / "eval_measurements.csv") for name in TRIALS)
    last = max(rows[-1]["validation/accuracy"] for rows in logs)
    baseline = bench.folder / "baseline.json"
    expect = "[expect]\nfinite = true\naccuracy = {}\ngoodput = {}\nthroughput = {}"

    support.write(bench.path, SUITE + expect.format(last, 0.0001, 1))
    printed = bench.run(f"--save_baseline={baseline}").out
    assert "0 of 3 jobs are to run" in printed
    assert "The report is" in printed
    assert junit(bench)[TRIALS[0], "throughput"] == "skipped"

    support.write(bench.path, SUITE + expect.format(last + 0.001, 0.9999, 1))
    saved = json.loads(baseline.read_text())
    saved["jobs"][TRIALS[1]]["examples_per_sec"] *= 1.01
    saved["jobs"][TRIALS[2]]["device_count"] = 8
    assert saved["jobs"][TRIALS[0]].pop("precision") == "float32"  # A baseline may lack it.
    baseline.write_text(json.dumps(saved))
    printed = bench.run(f"--baseline={baseline}", expect=1).out
    failed = {case for case, tag in junit(bench).items() if tag == "failure"}
    assert failed == {
        (search, "accuracy"),
        *((name, "goodput") for name in TRIALS),
        *((name, "throughput") for name in TRIALS[1:]),
    }
    assert all(f"FAILED {subject}: {check}:" in printed for subject, check in failed)


def test_trials_of_another_suite_are_refused_by_name_and_more_steps_continue_them(finished):
    bench, before = finished, support.contents(finished.root)
    for flag, message in {
        "--seed=5": "--rng_seed was",
        "--max_global_steps=200": "ended at step 300",
        "--deterministic": "--deterministic was False",
        "--workload_config=tiny": "--workload_config was",
        '--hparams={"rate": 1}': "rate was 0.01, not 1",
    }.items():
        assert message in bench.run(flag, expect=2).err
    assert list(bench.commands("--max_global_steps=400")) == TRIALS
    assert list(bench.commands("--studies=2")) == [n.replace("y_0", "y_1") for n in TRIALS]
    bench.submission.write_text(bench.submission.read_text().replace("0.9", "0.8"))
    assert "the submission's file was different" in bench.run(expect=2).err
    assert support.contents(bench.root) == before


def test_an_edited_helper_is_noticed_wherever_the_others_lie(bench, monkeypatch):
    helpers = [bench.file("near.py"), bench.folder / "library/far.py", bench.folder / "above.py"]
    support.write(bench.file("above.py"), "# Nothing imports this one.")
    for path in helpers:
        support.write(path, "SCALE = 1")
    monkeypatch.syspath_prepend(bench.folder / "library")
    imports = "import near, far\nfrom .. import above"
    bench.submission.write_text(f"{imports}\n{bench.submission.read_text()}")
    bench.run_by_hand("--trials=1")
    assert not bench.commands("--trials=1")
    for path in helpers:
        support.write(path, "SCALE = 2")
        assert f"{path.name} was different" in bench.run("--trials=1", expect=2).err


def test_only_its_own_trials_are_scored_and_only_on_one_kind_of_machine(finished):
    bench = finished
    shutil.copytree(bench.root / "sgd/study_0", bench.root / "sgd/study_7")
    assert "study_7" not in bench.run("--json").out
    assert not any(b"study_7" in text for text in support.contents(bench.root / "_suite").values())
    assert "ranks was None, not 2" in bench.run("--ranks=2", "--dry_run", expect=2).err
    bench.run("--seed=5", expect=2)
    assert not (bench.root / "_suite/junit.xml").exists()


def test_the_stored_formats_open(bench):
    shutil.copytree(support.ROOT / "tests/formats/suite_1", bench.folder, dirs_exist_ok=True)
    assert bench.states() == ["stopped"]
    (flags,) = bench.flags(f"--baseline={bench.folder / 'baseline.json'}").values()
    recorded = json.loads((bench.root / "_suite/suite.json").read_text())["jobs"]
    assert [int(flags["rng_seed"])] == [job["flags"]["rng_seed"] for job in recorded.values()]
