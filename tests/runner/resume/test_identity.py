"""Tests that a trial goes on only with the code and the libraries that began it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import algoperf.training
from algoperf import code_identity
from algoperf.records import machine
from algoperf.runner.loading import sources
from tests import support
from tests.runner.resume.common import outcome
from tests.support import submission, write

pytestmark = pytest.mark.slow


def begin(run, path, **flags):
    """Runs two steps, and returns a function that resumes the trial."""
    flags = {"submission_path": path, "tuning_ruleset": "self", **flags}
    support.forget_users_modules()
    run(max_global_steps=2, **flags)

    def resume(**more):
        support.forget_users_modules()
        return run(resume_last_run=True, **flags | more)

    return resume


def test_the_train_step_is_listed_as_it_is_now(framework):
    """If an edit changes no result, add its hash to the list. Otherwise start the list anew."""
    revisions = json.loads(code_identity.TABLE.read_text())[f"algoperf.training.{framework}"]
    assert sources.train_step_hash(framework) in revisions


@pytest.mark.parametrize(("edit", "status"), [("# A comment.", 0), ("CLIP = 2", 2)])
def test_an_edit_to_the_train_step_is_refused(run, tmp_path, monkeypatch, edit, status):
    resume = begin(run, "nadamw")
    copy = shutil.copytree(Path(algoperf.training.__file__).parent, tmp_path / "training")
    with (copy / "common.py").open("a") as file:
        print(edit, file=file)
    monkeypatch.setattr(algoperf.training, "__file__", str(copy / "__init__.py"))
    monkeypatch.setattr(sources, "train_step_hash", sources.train_step_hash.__wrapped__)
    refusal = "the train step in algoperf.training.pytorch was different"
    assert (refusal if status else "resumes from step 2") in resume(expect=status).err


BY_PATH = (
    "s = importlib.util.spec_from_file_location('h', FOLDER / ('rule' + '.py')); "
    "s.loader.exec_module(importlib.util.module_from_spec(s))"
)


@pytest.mark.parametrize(
    "load",
    [BY_PATH, "importlib.import_module('rule')", "runpy.run_path(str(FOLDER / 'rule.py'))"],
    ids=["by path", "by name", "runpy"],
)
@pytest.mark.parametrize("place", ["body", "update"])
def test_an_edit_to_a_helper_is_refused_however_and_whenever_it_is_loaded(
    run, tmp_path, load, place
):
    helper = write(tmp_path / "rule.py", "RATE = 1")
    bodies = {"body": "", "update": "pass", place: load}
    head = "import importlib.util, pathlib, runpy\nFOLDER = pathlib.Path(__file__).parent\n"
    resume = begin(
        run, submission(tmp_path / "s.py", head + bodies["body"], update=bodies["update"])
    )
    assert "resumes from step 2" in resume().err
    write(helper, "RATE = 20")
    assert "the file rule.py was different" in resume(expect=2, max_global_steps=4).err


# A global of this library fails when it is asked anything, as a lazy import of transformers can.
LIBRARY = """
    class Lazy:
        def __getattribute__(self, name):
            raise SystemExit(f"asked for {name}")
    lazy, RATE = Lazy(), 1
"""


def pip_install(tmp_path, version, *options):
    project = tmp_path / "project"
    write(project / "src" / "fancy" / "__init__.py", f"{LIBRARY}\n    # {version}")
    write(
        project / "pyproject.toml", f'project = {{name = "fancy-optimizer", version = "{version}"}}'
    )
    command = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index"]
    subprocess.run([*command, "-qU", f"--target={tmp_path}/libs", *options, project], check=True)
    return project


def copied_files(run):
    return [path.name for path in run.root.rglob("source/**/*.py")]


def test_a_library_in_any_folder_is_known_by_its_version_and_not_copied(run, tmp_path, monkeypatch):
    pip_install(tmp_path, "1.0")
    write(tmp_path / "libs" / "own_helper.py", "")
    monkeypatch.syspath_prepend(tmp_path / "libs")
    resume = begin(run, submission(tmp_path / "work" / "s.py", "import fancy, own_helper"))
    assert sorted(copied_files(run)) == ["own_helper.py", "s.py"]
    pip_install(tmp_path, "1.1")  # This leaves the metadata of 1.0 in the folder.
    assert "the version of fancy-optimizer was 1.0, not 1.1" in resume(expect=2).err
    pip_install(tmp_path, "1.0")
    assert "resumes from step 2" in resume().err


def install_by_hand(folder, package, version, commit=None):
    write(folder / f"{package}.py", "")
    write(folder / f"{package}.dist-info/METADATA", f"Name: {package}\nVersion: {version}")
    write(folder / f"{package}.dist-info/RECORD", f"{package}.py,,")
    origin = {"url": "", "vcs_info": {"commit_id": commit}} if commit else {}
    write(folder / f"{package}.dist-info/direct_url.json", json.dumps(origin))


@pytest.mark.parametrize(
    "body", ["import fancy", "import importlib; importlib.import_module('fancy')"]
)
def test_another_commit_of_a_library_is_refused(run, tmp_path, monkeypatch, body):
    install_by_hand(tmp_path / "libs", "fancy", "1.0", "abc")
    monkeypatch.syspath_prepend(tmp_path / "libs")
    resume = begin(run, submission(tmp_path / "work" / "s.py", body))
    install_by_hand(tmp_path / "libs", "fancy", "1.0", "def")
    assert "the version of fancy was 1.0 at abc, not 1.0 at def" in resume(expect=2).err


def test_another_version_of_a_logging_library_is_no_reason_to_refuse(run, tmp_path, monkeypatch):
    resume = begin(run, submission(tmp_path / "work" / "s.py", "from absl import logging"))
    install_by_hand(tmp_path / "libs", "absl", "99")
    write(tmp_path / "libs/absl.dist-info/METADATA", "Name: absl-py\nVersion: 99")
    monkeypatch.syspath_prepend(tmp_path / "libs")
    assert "resumes from step 2" in resume().err


def test_a_module_may_be_generated_in_a_temporary_folder(run, tmp_path):
    body = f"""
        import importlib.util, pathlib, tempfile
        with tempfile.TemporaryDirectory() as name:
            (FOLDER := pathlib.Path(name)).joinpath("rule.py").write_text("RATE = 1")
            {BY_PATH}
    """
    assert "resumes from step 2" in begin(run, submission(tmp_path / "s.py", body))().err


def test_an_editable_library_is_known_by_its_files_and_not_copied(run, tmp_path, monkeypatch):
    project = pip_install(tmp_path, "1.0", "--editable")
    monkeypatch.syspath_prepend(tmp_path / "libs")
    monkeypatch.syspath_prepend(project / "src")  # As the install's .pth file would.
    resume = begin(run, submission(tmp_path / "work" / "s.py", "import fancy"))
    assert copied_files(run) == ["s.py"]
    write(project / "src" / "fancy" / "__init__.py", LIBRARY.replace("1", "20"))
    assert "fancy/__init__.py was different" in resume(expect=2).err

    begin(run, submission(project / "s.py", "import fancy"), experiment_name="inside")
    assert sorted(copied_files(run)) == ["__init__.py", "s.py", "s.py"]


@pytest.mark.full
def test_transformers_from_a_target_folder_is_left_alone(run, tmp_path):
    support.need((libraries := support.ROOT / ".venv-hf").is_dir(), "`make .venv-hf/installed`")
    path = submission(tmp_path / "s.py", "from transformers.optimization import Adafactor")
    flags = {"submission_path": path, "tuning_ruleset": "self"}
    result = run.in_new_process(env={"PYTHONPATH": libraries}, **flags)
    assert copied_files(run) == ["s.py"]
    assert list(result.json("meta_data_0.json")["libraries"]) == ["transformers"]


def test_another_version_of_the_framework_makes_the_trial_unofficial(run, monkeypatch):
    resume, version_of = begin(run, "nadamw"), machine.version_of
    monkeypatch.setattr(machine, "version_of", lambda n: "9.9" if n == "torch" else version_of(n))
    reason = f"it moved from torch {version_of('torch')} to 9.9 at step 2"
    assert reason in resume().json()["unofficial"]


DAMAGE = [b"", b'{"rng_seed": 1, "fra', b"{}", b"[1]", None]


def damage_file(path, content):
    if content is None:
        path.unlink()
    else:
        path.write_bytes(content)


@pytest.mark.parametrize("name", ["flags_0.json", "meta_data_0.json"])
@pytest.mark.parametrize("content", DAMAGE)
def test_a_damaged_record_is_made_up_for_by_the_checkpoint(run, tmp_path, name, content):
    path = submission(tmp_path / "s.py")
    resume, text = begin(run, path), path.read_text()
    damage_file(next(run.root.rglob(name)), content)
    assert "--rng_seed was 1, not 2" in resume(expect=2, rng_seed=2).err
    path.write_text(text + "RATE = 2")
    assert "cannot be resumed: the submission's file was different." in resume(expect=2).err
    path.write_text(text)
    newest_flags = max(resume(rng_seed=None).trial().glob("flags_*.json"))
    assert json.loads(newest_flags.read_text())["rng_seed"] == 1


@pytest.mark.parametrize("name", ["flags_0.json", "meta_data_0.json"])
def test_a_damaged_record_of_the_first_release_is_named(run, name):
    shutil.copytree(support.ROOT / "tests/formats/built_in_1", run.root / "study")
    damage_file(next(run.root.rglob(name)), DAMAGE[1])
    result = run(resume_last_run=True, tuning_ruleset="self", workload_config="tiny", expect=2)
    assert "flags_0.json or meta_data_0.json is damaged or missing" in result.err


@pytest.mark.parametrize(
    "change", ["eval_results.pop()", "eval_results[-1][1]['seen'] = torch.tensor(global_step)"]
)
def test_what_a_submission_does_to_the_eval_results_survives_a_resume(run, tmp_path, change):
    update = f"""
        amount = sum(len(row) for _, row in eval_results)
        next(current_param_container.parameters()).data += amount / 1000
        if eval_results:
            {change}
    """
    path = submission(tmp_path / "s.py", "import torch", update=update)
    flags = {"submission_path": path, "tuning_ruleset": "self", "eval_every_steps": 2}
    unbroken = outcome(run(max_global_steps=8, experiment_name="unbroken", **flags))
    run(max_global_steps=4, **flags)
    assert outcome(run(max_global_steps=8, resume_last_run=True, **flags)) == unbroken


def test_a_trial_of_the_first_release_keeps_the_train_step_of_its_first_resume(run, monkeypatch):
    shutil.copytree(support.ROOT / "tests/formats/built_in_1", run.root / "study")
    flags = {"resume_last_run": True, "tuning_ruleset": "self", "workload_config": "tiny"}
    run(**flags)
    monkeypatch.setattr(sources, "train_step_hash", lambda framework: "edited")
    assert "the train step in" in run(expect=2, max_global_steps=4, **flags).err
