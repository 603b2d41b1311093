"""A built-in algorithm can be edited without stranding the trials that it began."""

import json
import shutil

import pytest

from algoperf import algorithms, code_identity
from algoperf.training.rules import pytorch
from tests import support

BASELINE = "baselines/external_tuning/pytorch_nadamw_full_budget.py"


def test_each_built_in_file_is_listed_as_it_is_now():
    """After an edit, add the new hash to the file's list if it changes no result.

    If it does, replace the list, and know that the trials which the file began cannot be resumed.
    """
    table = json.loads(code_identity.TABLE.read_text())
    files = set(algorithms.ROOT.rglob("*.py")) - {algorithms.ROOT / "submission_checker.py"}
    hashes = {str(f.relative_to(algorithms.ROOT)): code_identity.code_hash(f) for f in files}
    assert {name: now for name, now in hashes.items() if now not in table.get(name, [])} == {}


def test_a_trial_that_the_first_release_began_resumes(run):
    """Its submission imports the baseline's file, which has been edited since."""
    shutil.copytree(support.ROOT / "tests/formats/built_in_1", run.root / "study")
    flags = {"tuning_ruleset": "self", "workload_config": "tiny", "max_global_steps": 4}
    assert "Trial 1 resumes from step 2" in run(resume_last_run=True, **flags).err


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [("saves a pass.", "is quicker.", 0), ("Dozat, 2016", "Dozat", 0), ("1e-8", "1e-7", 2)],
)
def test_only_an_edit_to_the_code_is_refused(run, tmp_path, monkeypatch, old, new, status):
    monkeypatch.setattr(algorithms, "ROOT", shutil.copytree(algorithms.ROOT, tmp_path / "copy"))
    run(max_global_steps=2)
    path = algorithms.ROOT / BASELINE
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    printed = run(resume_last_run=True, expect=status).err
    assert ("file was different" if status else "resumes from step 2") in printed


@pytest.mark.parametrize(
    "name", ["nadamw", "lamb", "adafactor", "ademamix", "muon", "schedule_free"]
)
def test_updating_in_groups_changes_no_bit(run, monkeypatch, name):
    flags = {"submission_path": name, "skip_evals": True, "save_checkpoints": False}
    at_once = run(experiment_name="at_once", **flags).json()["params_sha256"]
    monkeypatch.setattr(pytorch, "_GROUP_BYTES", 1)
    assert run(**flags).json()["params_sha256"] == at_once
