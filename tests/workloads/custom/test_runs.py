"""Runs whole trials of workloads from `make_workload`, from files and from objects."""

import json
import os
import shutil
import sys
import types

import cloudpickle
import pytest
import torch

import algoperf
from algoperf import algorithms
from algoperf.cli import progress
from algoperf.cli.rank_log import RankLog
from algoperf.errors import UsageError
from algoperf.runner.loading.workload import WorkloadChoice, name_of
from algoperf.runner.settings import Settings
from algoperf.runner.study import Study
from tests import support
from tests.support import write

pytestmark = pytest.mark.slow

EXAMPLES = support.ROOT / "examples"
SOURCE = """
import os, random, types
import numpy as np, torch
from torch import nn
import algoperf

class Points(torch.utils.data.Dataset):
    def __init__(self, count, seed):
        self.x = np.random.default_rng(seed).normal(size=(count, 4))
    def __len__(self):
        return len(self.x)
    def __getitem__(self, i):
        noise = random.random() + np.random.rand() + torch.rand(4)
        return torch.tensor(self.x[i]) + 0.01 * noise, int(self.x[i, :3].argmax())

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 16), {layers}, nn.Linear(16, 3))
        self.unused, self.frozen = nn.Linear(2, 2), nn.Linear(4, 4).requires_grad_(False)
    def forward(self, x):
        return types.SimpleNamespace(logits=self.body(x + self.frozen(x)))

workload = algoperf.make_workload(
    name="{name}", model=Net, loss="cross_entropy",
    train=Points(200, int(os.environ.get("DATA_SEED", 0))), validation=Points(37, 1), {more}
)
"""


def source(name="points", more="", layers="nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1)"):
    return SOURCE.format(name=name, more=more, layers=layers)


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "own.py", source())


def test_five_arguments_give_a_run_of_fixed_steps_with_no_hit(run, file, capsys):
    result = run(workload=file, max_global_steps=20, hparams=support.POINT)
    summary, meta_data = result.json(), result.json("meta_data_0.json")
    assert result.trial().parent.name == "points_pytorch"
    assert [row["global_step"] for row in result.rows()] == [1, *range(2, 21, 2)]
    losses = [row["validation/loss"] for row in result.rows()]
    assert summary["best_validation_value"] == min(losses) < 0.8 * losses[0]
    absent = ("validation_target_value", "budget_sec", "time_to_target_sec", "steps_to_target")
    assert [summary[key] for key in absent] == [None] * 4
    assert (summary["status"], summary["unofficial"]) == ("step_limit", [])
    assert (meta_data["global_batch_size"], meta_data["workload.step_hint"]) == (64, 20)
    assert "points (pytorch): no target, no time budget" in result.out
    assert "No target is known" in support.command(capsys, "score", run.root, expect=2).err


def test_without_any_limit_the_step_hint_is_the_budget(run, tmp_path):
    file = write(tmp_path / "own.py", source(more="step_hint=2"))
    summary = run(workload=file, max_global_steps=None).json()
    assert (summary["status"], summary["global_step"]) == ("budget_spent", 2)
    assert run(workload=file, max_global_steps=None, resume_last_run=True).json() == summary


def test_a_built_in_name_brings_neither_its_target_nor_its_batch_size(run, tmp_path, capsys):
    file = write(tmp_path / "own.py", source("mnist", "batch_size=8"))
    assert run(workload=file, max_global_steps=1).json("meta_data_0.json")["global_batch_size"] == 8
    assert "No target is known" in support.command(capsys, "score", run.root, expect=2).err


def test_a_target_ends_the_trial_and_a_submission_may_choose_the_batch_size(run, tmp_path):
    more = "target_metric_name='accuracy', validation_target_value=0.01, test=Points(5, 2)"
    file = write(tmp_path / "own.py", source(more=more))
    result = run(
        workload=file, submission_path=support.submission(tmp_path / "s.py"), tuning_ruleset="self"
    )
    assert (result.json()["status"], result.json()["steps_to_target"]) == ("target_reached", 1)
    assert result.json("meta_data_0.json")["global_batch_size"] == 16
    assert result.rows()[0]["test/num_examples"] == 5


def test_a_resume_has_the_same_bits_and_refuses_other_data(run, tmp_path, monkeypatch):
    flags = {"workload": write(tmp_path / "own.py", source(more="step_hint=50"))}
    unbroken = run(**flags, max_global_steps=6, experiment_name="unbroken").json()
    run(**flags, max_global_steps=3)
    flags |= {"max_global_steps": 6, "resume_last_run": True}
    with monkeypatch.context() as patch:
        patch.setenv("DATA_SEED", "5")
        support.forget_users_modules()
        assert "the data set's train split was" in run(**flags, expect=2).err
    support.forget_users_modules()
    assert run(**flags).json()["params_sha256"] == unbroken["params_sha256"]


@pytest.mark.full
def test_worker_processes_read_a_data_set_whose_class_is_in_the_file(run, file):
    result = run(workload=file, input_workers=1, experiment_name="workers")
    assert "cannot read" not in result.err
    assert result.json()["params_sha256"] == run(workload=file).json()["params_sha256"]


def test_a_mistake_in_the_file_is_refused_before_anything_is_written(run, file):
    assert "Pass --framework=pytorch" in run(workload=file, framework="jax", expect=2).err
    assert not run.root.exists()


@pytest.mark.parametrize(
    ("code", "variable", "name"),
    [
        ("w = algoperf.make_workload(name='a')", "", "a"),
        ("NAME = 'a'\nw = make_workload(name=NAME)", "", "a"),
        ("v = make_workload(name='a')\nw = make_workload(name='b')", ":w", "b"),
        ("w = make_workload(name=f'a{width}')", "", "own"),
        ("w = make_workload(name='../a')", "", "own"),
    ],
)
def test_a_file_has_the_name_that_it_spells_out(tmp_path, code, variable, name):
    assert name_of(f"{write(tmp_path / 'own.py', code)}{variable}") == name


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.full)])
def test_objects_from_a_notebook_train_as_their_file_does(run, file, monkeypatch, workers, caplog):
    expected = run(workload=file, experiment_name="file").json()["params_sha256"]
    monkeypatch.setitem(sys.modules, "__main__", cell := types.ModuleType("__main__"))
    exec(source(), vars(cell))
    flags = {"framework": "pytorch", "workload": "points", "submission_path": "nadamw"}
    flags |= {"experiment_dir": run.root, "rng_seed": 1, "max_global_steps": 3}
    for name in ("first", "second"):
        settings = Settings(**flags, experiment_name=name, input_workers=workers)
        display = progress.PlainDisplay(RankLog(0, False))
        (summary,) = Study(settings, workload=cell.workload).run(display).summaries
        assert (summary.workload, summary.params_sha256) == ("points", expected)
    assert "cannot read" not in caplog.text
    workload_class = cell.workload.workload_class("pytorch")
    assert (
        WorkloadChoice(settings, workload=workload_class).load().workload.num_train_examples == 200
    )
    with pytest.raises(UsageError, match="The workload is a Net"):
        WorkloadChoice(settings, workload=cell.Net())


@pytest.mark.full
def test_two_ranks_train_as_one_does_despite_unused_parameters(run, tmp_path):
    flags = {"workload": write(tmp_path / "own.py", source(layers="nn.ReLU()"))}
    one, two = run(**flags), run.as_ranks(2, **flags, experiment_name="two")
    assert one.rows()[-1]["validation/loss"] != one.rows()[0]["validation/loss"]
    for metric in ("validation/loss", "train/loss"):
        assert two.rows()[-1][metric] == pytest.approx(one.rows()[-1][metric], rel=1e-5)


@pytest.mark.parametrize("framework", ["pytorch", pytest.param("jax", marks=pytest.mark.full)])
def test_the_command_that_new_prints_runs(framework, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    printed = support.command(capsys, "new", "mine", "--like=workload", f"--framework={framework}")
    support.command(capsys, *printed.out.splitlines()[-1].split()[1:], "--max_global_steps=2")
    assert list(tmp_path.glob(f"experiments/**/mine_{framework}/trial_1/summary.json"))


@pytest.mark.full
@pytest.mark.parametrize("algorithm", algorithms.BUILT_IN)
def test_every_built_in_algorithm_trains_it(run, tmp_path, framework, algorithm):
    file = write(tmp_path / "own.py", source(layers="nn.ReLU()"))
    workload = file if framework == "pytorch" else EXAMPLES / "flax_digits.py"
    flags = {"framework": framework, "submission_path": algorithm, "eval_every_steps": 100}
    first, last = run(workload=workload, **flags, max_global_steps=12).rows()
    assert last["train/loss"] < first["train/loss"]


@pytest.mark.full
def test_calibrate_gives_it_a_target_and_check_passes_it(file, tmp_path, capsys):
    def command(*arguments):
        return support.command(capsys, *arguments).out

    few = "--submissions=adamw", "--trials=1", "--studies=1", "--input_workers=0"
    command(
        "calibrate",
        f"--workload={file}",
        "--max_global_steps=20",
        *few,
        f"--experiment_dir={tmp_path}/c",
    )
    command("suite", "run", tmp_path / "c/calibrated.yaml", *few, f"--experiment_dir={tmp_path}/s")
    (path,) = tmp_path.glob("s/**/points_pytorch/trial_1/summary.json")
    assert json.loads(path.read_text())["validation_target_value"] > 0
    assert "Passed" in command("check", "nadamw", "--framework=pytorch", f"--workloads={file}")


def with_hugging_face():
    folder = support.ROOT / ".venv-hf"
    support.need((folder / "transformers").exists(), "transformers, from `make .venv-hf/installed`")
    return {"PYTHONPATH": f"{support.ROOT}{os.pathsep}{folder}", "HF_HUB_OFFLINE": "1"}


LLAMA = """
import datasets, transformers
import algoperf

text = open("input.txt", "rb").read()
rows = [list(text[i : i + 9 + i % 7]) for i in range(0, 2000, 20)]
columns = {
    "input_ids": [row + [0] * (16 - len(row)) for row in rows],
    "attention_mask": [[1] * len(row) + [0] * (16 - len(row)) for row in rows],
}
splits = datasets.Dataset.from_dict(columns).train_test_split(0.2, seed=0)
sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2)
workload = algoperf.make_workload(
    name="llama",
    model=lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes)),
    train=splits["train"], validation=splits["test"], loss="cross_entropy",
)
"""


@pytest.mark.parametrize(
    "model",
    [pytest.param("gpt2", marks=pytest.mark.slow), pytest.param("llama", marks=pytest.mark.full)],
)
def test_a_hugging_face_language_model_learns_a_text(run, tmp_path, model, new_interpreters):
    write(tmp_path / "input.txt", "the quick brown fox jumps over the lazy dog. " * 50)
    path = (
        EXAMPLES / "language_model.py" if model == "gpt2" else write(tmp_path / "llama.py", LLAMA)
    )
    flags = {"hparams": support.POINT, "max_global_steps": 4, "eval_every_steps": 4}
    flags |= {"global_batch_size": 4, "input_workers": 1, "save_checkpoints": False}
    result = run.in_new_process(workload=path, **flags, env=with_hugging_face(), cwd=tmp_path)
    first, last = (row["validation/loss"] for row in result.rows())
    assert 2 < last < first < 5.6  # An even guess among 256 bytes has the loss 5.55.
    assert "cannot read" not in result.err


@pytest.mark.full
def test_the_example_of_a_timm_model_on_folders_of_photos_runs(run, tmp_path, imagenet):
    python = support.ROOT / ".venv-peers" / "bin" / "python"
    support.need(python.exists(), "timm, from `make .venv-peers/installed`")
    shutil.copytree(imagenet, tmp_path / "photos")
    shutil.copytree(cloudpickle.__path__[0], tmp_path / "cloudpickle")  # That Python may lack it.
    flags = {
        "workload": EXAMPLES / "image_classifier.py",
        "global_batch_size": 8,
        "input_workers": 1,
    }
    command = [python, "-m", "algoperf", "run", *run.arguments(**flags, save_checkpoints=False)]
    with support.Processes([command], [{"PYTHONPATH": support.ROOT}], tmp_path) as process:
        result = run.result_of(process)
    assert (result.json()["global_step"], result.rows()[-1]["validation/num_examples"]) == (3, 21)
    assert "cannot read" not in result.err


@pytest.mark.full
def test_a_flax_trial_resumes_to_the_same_bits(run):
    flags = {"framework": "jax", "workload": EXAMPLES / "flax_digits.py"}
    flags |= {"workload_config": {"step_hint": 50}}
    unbroken = run(**flags, max_global_steps=6, experiment_name="unbroken").json()
    run(**flags, max_global_steps=3)
    resumed = run(**flags, max_global_steps=6, resume_last_run=True).json()
    assert resumed["params_sha256"] == unbroken["params_sha256"]


def test_data_that_a_file_draws_at_random_is_the_same_in_every_launch(tmp_path):
    code = source().replace('int(os.environ.get("DATA_SEED", 0))', "torch.randint(99, ()).item()")
    flags = {"experiment_dir": tmp_path, "resume_last_run": True, "input_workers": 0}
    path = write(tmp_path / "own.py", code.replace("validation=", "step_hint=2, validation="))
    for steps in (1, 2):
        with torch.random.fork_rng():
            torch.manual_seed(steps)
            (trial,) = algoperf.run("nadamw", path, max_global_steps=steps, **flags)
    assert (trial["global_step"], trial.summary["goodput"]["restarts"]) == (2, 1)
