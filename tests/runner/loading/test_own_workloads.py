"""Tests a user's workload, by file and by entry point. The sine wave is the manual's example."""

import json
import shutil

import pytest

from algoperf.cli.main import main
from tests import support
from tests.suites.common import flags_in
from tests.support import write


@pytest.fixture
def sine(tmp_path):
    folder = tmp_path / "my workloads"
    for _, code in support.code_blocks(support.ROOT / "docs" / "writing-a-workload.md"):
        support.save_if_named(code, folder)
    return folder


@pytest.mark.slow
def test_a_file_trains_to_its_own_target_and_is_recorded(run, sine, framework):
    path = sine / f"sine_{framework}.py"
    result = run(framework=framework, workload=path, max_global_steps=3000, eval_every_steps=100)
    summary = result.json()
    assert result.trial().parent.name == f"sine_{framework}"
    assert (summary["status"], summary["higher_is_better"]) == ("target_reached", False)
    assert result.rows()[-1]["validation/loss"] < 0.01 < result.rows()[-2]["validation/loss"]
    copied_names = {file.name for file in (result.trial() / "source").rglob("*.py")}
    assert {"sine_task.py", path.name} <= copied_names


def test_its_settings_and_tiny_size_can_be_overridden(run, sine):
    config = {"tiny": True, "step_hint": 7}
    meta = run(workload=sine / "sine_pytorch.py", workload_config=config).json("meta_data_0.json")
    assert (meta["workload.width"], meta["workload.step_hint"]) == (8, 7)


def test_one_of_several_classes_is_chosen_by_name(run, sine):
    path = sine / "sine_pytorch.py"
    path.write_text(path.read_text() + "\nclass Other(Sine):\n    colour = 'red'\n")
    assert f"--workload={path}:Sine" in run(workload=path, expect=2).err
    assert run(workload=f"{path}:Other").json("meta_data_0.json")["workload.colour"] == "red"


@pytest.mark.parametrize(
    ("edit", "flags", "complaint"),
    [
        ("", {"framework": "jax"}, "defines no jax workload"),
        ("", {"fake_data": True}, "fake_splits"),
        ("1 / 0", {}, "sine_pytorch.py, line 13: ZeroDivisionError"),
        ("class Sine(PyTorchWorkload): task = Regression.task", {}, "build_model"),
        ("class Sine(PyTorchWorkload): pass", {}, "task"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(run, sine, edit, flags, complaint):
    path = sine / "sine_pytorch.py"
    path.write_text(path.read_text() + edit)
    assert complaint in run(workload=path, expect=2, **flags).err
    assert not run.root.exists()


@pytest.mark.slow
def test_a_copy_elsewhere_goes_on_with_a_trial_unless_it_differs(run, sine, tmp_path, capsys):
    def suite(folder, expect=0):
        flags = f"--workloads={folder / 'sine_pytorch.py'}", "--max_global_steps=3", "--json"
        arguments = "suite", "run", path, f"--experiment_dir={run.root}", "--dry_run", *flags
        return support.command(capsys, *arguments, expect=expect)

    path = write(tmp_path / "suite.toml", 'submissions = ["nadamw"]')
    (command,) = json.loads(suite(sine).out)["commands"].values()
    flags = flags_in(command)
    run(**flags)
    copy = shutil.copytree(sine, tmp_path / "copy")
    assert json.loads(suite(copy).out)["commands"] == {}

    task = copy / "sine_task.py"
    task.write_text(task.read_text().replace("np.sin", "np.cos"))
    assert "sine_task.py was different" in suite(copy, expect=2).err
    flags["workload"] = copy / "sine_pytorch.py"
    assert "is not as it was when the suite started" in run(expect=2, **flags).err
    support.forget_users_modules()
    refusal = run.in_new_process(expect=2, **flags | {"source_hash": None})
    assert "sine_task.py was different" in refusal.err


def test_a_file_with_a_built_in_name_is_not_taken_for_that_workload(run, sine):
    path = (sine / "sine_pytorch.py").rename(sine / "mnist.py")
    assert "not the built-in mnist" in run(workload=path).json()["unofficial"][0]


def test_an_installed_entry_point_is_listed_and_runs(run, sine, monkeypatch, capsys):
    write(sine / "sine-1.0.dist-info/METADATA", "Name: sine\nVersion: 1.0\n")
    write(
        sine / "sine-1.0.dist-info/entry_points.txt",
        "[algoperf.workloads]\nwave.pytorch = sine_pytorch:Sine\n",
    )
    monkeypatch.syspath_prepend(sine)
    main(["list", "--json"])
    assert "wave.pytorch" in json.loads(capsys.readouterr().out)["installed_workloads"]
    assert run(workload="wave").json()["workload"] == "wave"
    assert "not installed for jax" in run(workload="wave", framework="jax", expect=2).err
    assert "Did you mean wave?" in run(workload="wavy", expect=2).err
