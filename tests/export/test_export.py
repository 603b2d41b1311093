"""Tests that an export runs on the reference's API alone, and trains as its original does."""

import json
import re
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from algoperf import algorithms
from algoperf.cli.export import Settings
from algoperf.diagnose.check.static_checks import functions_of
from algoperf.export import folder, portability
from algoperf.export.entry_points import Functions
from tests import support
from tests.export import reference_only
from tests.support import command, write

pytestmark = pytest.mark.slow

slow, full = pytest.mark.slow, pytest.mark.full
WRAP = "import torch\nfrom algoperf.training.pytorch import wrap\n"
SGD = WRAP + "submission = wrap(lambda params: torch.optim.SGD(params, 0.1))\n"
POINT = '{"learning_rate": 0.01, "warmup_factor": 0.001, "grad_clip": 1.0, "dropout_rate": 0.1}'


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def exported(tmp_path, **flags):
    """Writes an export in this process, without the command's two trial runs."""
    settings = Settings(**flags).as_run()
    export = folder.Export(settings)
    destination = tmp_path / "clone/entries" / f"{settings.tuning_ruleset}_tuning/entry"
    folder.write(export.files(Functions(**functions_of(export.submission))), destination)
    return destination


@pytest.fixture
def compare(run, tmp_path, monkeypatch):
    """Gives a function that trains with a submission and with its export, and compares the two."""

    def compare(path, framework="pytorch", ruleset="self", hparams=None, **flags):
        flags |= {"framework": framework, "tuning_ruleset": ruleset, "max_global_steps": 4}
        flags |= {"eval_every_steps": 2, "save_checkpoints": False, "global_batch_size": 16}
        original = run(submission_path=path, hparams=hparams, **flags)
        entry = exported(
            tmp_path,
            submission_path=str(path),
            framework=framework,
            tuning_ruleset=ruleset,
            hparams=hparams,
        )
        support.forget_users_modules()
        shutil.rmtree(tmp_path / "project", ignore_errors=True)
        space = entry / algorithms.SPACE
        assert space.exists() == (ruleset == "external")
        copy = run(
            submission_path=reference_only.submission_for(entry, monkeypatch),
            tuning_search_space=space if space.exists() else None,
            experiment_name="exported",
            **flags,
        )
        assert copy.json()["global_step"] == 4
        assert copy.json()["params_sha256"] == original.json()["params_sha256"]
        for file in entry.rglob("*.py"):
            leftovers = re.findall(
                r"algoperf\.training|harness\.options|--[a-z]+", file.read_text()
            )
            assert not leftovers, file
        assert portability.obstacles_in(entry / "submission.py") == []
        return entry

    return compare


def built_ins():
    quick = [("nadamw", "self", "pytorch"), ("schedule_free", "external", "pytorch")]
    for name, algorithm in algorithms.BUILT_IN.items():
        for ruleset in ("external", "self")[: 1 + algorithm.self_tunes]:
            for framework in ("pytorch", "jax"):
                case = name, ruleset, framework
                yield pytest.param(*case, marks=slow if case in quick else full)


@pytest.mark.parametrize(("name", "ruleset", "framework"), list(built_ins()))
def test_a_built_in_algorithm_ends_with_the_same_parameters(compare, name, ruleset, framework):
    compare(name, framework, ruleset)


WRAPPED = {
    "pytorch": WRAP + "submission = wrap(lambda params, h: torch.optim.RAdam(params, 0.01))",
    "jax": "import optax\nfrom algoperf.training.jax import wrap\nsubmission = wrap(optax.lion)",
}


@slow
def test_a_wrapped_optimizer_ends_with_the_same_parameters(compare, tmp_path, framework):
    path = write(tmp_path / "project/mine.py", WRAPPED[framework])
    entry = compare(path, framework, "external", POINT)
    assert json.loads((entry / algorithms.SPACE).read_text()) == [json.loads(POINT)]
    libraries = {"pytorch": ["torch"], "jax": ["jax", "optax"]}[framework]
    assert (entry / "requirements.txt").read_text().split() == [
        f"{name}=={version(name).partition('+')[0]}" for name in libraries
    ]


@full
@pytest.mark.parametrize(
    ("framework", "library", "optimizer"),
    [
        ("pytorch", "schedulefree", "lambda params: schedulefree.AdamWScheduleFree(params)"),
        ("pytorch", "pytorch_optimizer", "lambda params: pytorch_optimizer.AdaHessian(params)"),
        ("pytorch", "torch", "lambda params: torch.optim.LBFGS(params, 0.1, 2)"),
        ("jax", "optax", "optax.contrib.schedule_free_adamw(0.01)"),
    ],
)
def test_closures_graphs_and_fresh_batch_statistics_survive(
    compare, tmp_path, framework, library, optimizer
):
    text = f"import {library}\nfrom algoperf.training.{framework} import wrap\n"
    path = write(tmp_path / "project/mine.py", f"{text}submission = wrap({optimizer})\n")
    entry = compare(path, framework, workload="cifar", workload_config="tiny", fake_data=True)
    assert f"{library}==" in (entry / "requirements.txt").read_text().replace("-", "_")


PROJECT = {
    "shared/rates.py": "RATE = 0.05\n",
    "team/up.py": "DECAY = 0.01\n",
    "team/mine/near.py": "from pathlib import Path\nimport train_step\n"
    "MOMENTUM = float((Path(__file__).parent / 'data/momentum.txt').read_text())\n",
    "team/mine/data/momentum.txt": "0.5",
    "team/mine/train_step.py": "from algoperf.training import common\n",
    "team/mine/unused.py": "",
    "team/mine/rules/__init__.py": "from .sgd import sgd\n",
    "team/mine/rules/sgd.py": "import torch\nfrom near import *\n"
    "def sgd(params, **more):\n    return torch.optim.SGD(params, momentum=MOMENTUM, **more)\n",
    "team/mine/submission.py": """\
import math, near, shared.rates
import algoperf.training.pytorch
from algoperf import spec
from algoperf.algorithms.leaders.muon.pytorch.submission import orthogonalised
from algoperf.training.pytorch import update_params
from rules import sgd
from ..up import DECAY

get_batch_size = lambda name: near.train_step.common.get_batch_size(name)  # Stays: "é".

def data_selection(w, queue, *_) -> spec.Batch:
    return next(queue)

def init_optimizer_state(w, model, state, h, rng):
    from train_step import common
    for spec in model.parameters():
        spec.data = orthogonalised(spec.data) if spec.ndim == 2 else spec.data * math.e
    schedule = common.cosine_after(shared.rates.RATE, 1, w.step_hint)
    optimizer = sgd(model.parameters(), weight_decay=DECAY)
    return algoperf.training.pytorch.optimizer_state(optimizer, schedule)
""",
}


@slow
def test_helpers_are_found_however_they_were_imported(compare, tmp_path, monkeypatch):
    for name, text in PROJECT.items():
        write(tmp_path / "project" / name, text)
    monkeypatch.chdir(tmp_path / "project")
    entry = compare(tmp_path / "project/team/mine")
    assert '# Stays: "é".' in (entry / "submission.py").read_text()
    assert not (entry / "unused.py").exists()
    assert "def orthogonalised" in (muon := (entry / "muon.py").read_text())
    assert "class Muon" not in muon


def test_the_stand_in_for_the_reference_lacks_our_extensions(run, tmp_path, monkeypatch):
    uses = {
        "import algoperf.training.common": "has no module algoperf.training.common",
        "spec.Batch": "no attribute 'Batch'",
    }
    for number, (line, message) in enumerate(uses.items()):
        entry = tmp_path / f"clone{number}/entries/self_tuning/entry"
        support.submission(entry / "submission.py", line)
        path = reference_only.submission_for(entry, monkeypatch)
        assert message in run(submission_path=path, tuning_ruleset="self", expect=2).err
    workload = support.make_workload("digits", "pytorch")
    assert workload.task
    assert not hasattr(reference_only.Workload(workload), "task")


def test_only_what_is_used_is_copied(tmp_path):
    entry = exported(tmp_path, submission_path="nadamw", framework="pytorch")
    text = "".join(file.read_text() for file in entry.rglob("*.py"))
    assert "# With root = sqrt(1 - b2^t)" in text
    for absent in ("def wrap", "class Rule", "backward_with_graph", "on_xla", "import jax", ">>>"):
        assert absent not in text


def test_functions_with_the_reference_s_signatures_stay_as_they_are(tmp_path):
    template = algorithms.ROOT / "template/submission.py"
    entry = exported(tmp_path, submission_path=str(template))
    expected = template.read_text().replace("spec.Batch", "dict[str, spec.Tensor]")
    expected = expected.replace("spec.EvalResults", "list[tuple[int, dict[str, float]]]")
    assert (entry / "submission.py").read_text() == expected


def test_the_search_space_becomes_strict_json(tmp_path):
    space = """{"rate": {"min": "1e-3", "max": 1, "scaling": "uniform"},  // A comment.
        "decay": {"feasible_points": ["1e-2", "off"]},}"""
    write(tmp_path / "mine/tuning_search_space.json", space)
    entry = exported(tmp_path, submission_path=str(write(tmp_path / "mine/submission.py", SGD)))
    assert json.loads((entry / algorithms.SPACE).read_text()) == {
        "rate": {"min": 0.001, "max": 1, "scaling": "linear"},
        "decay": {"feasible_points": [0.01, "off"]},
    }


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def f(workload): return workload.task", "uses workload.task"),
        ("def f(workload): return getattr(workload, '_param_types', 0)", "workload._param_types"),
        ("def update_params(w, **_): return w.task", "uses workload.task"),
        ("def f(p): w = p.workload; return w.task", "uses workload.task"),
        ("def f(workload): workload.metrics_logger.flush()", "uses metrics_logger.flush"),
        ("from algoperf.errors import UsageError", "imports algoperf.errors.UsageError"),
        ("import algoperf; algoperf.make_workload", "uses algoperf.make_workload"),
        ("from algoperf import halton as h; h.unit_points(1, 1)", "algoperf.halton.unit_points"),
        ("from algorithmic_efficiency import spec", "only version 0.5 had. Import algoperf"),
        ("from algoperf.spec import Batch", "Write dict[str, spec.Tensor] in its place"),
        ("from algoperf.training.harness import options", "algoperf.training.harness.options"),
        ("import algoperf.training.common; algoperf.spec", "algoperf.spec without importing it"),
        ("import importlib; importlib.import_module('mine')", "Use an import statement"),
    ],
)
def test_what_cannot_be_made_portable_is_refused_with_its_line(tmp_path, capsys, code, message):
    helper = write(tmp_path / "helper.py", f"\n{code}\n")
    path = write(tmp_path / "mine.py", f"import helper\n{SGD}")
    error = command(capsys, "export", path, f"--output_dir={tmp_path / 'out'}", expect=2).err
    assert f"{helper}, line 2, " in error
    assert message in error
    assert not (tmp_path / "out").exists()


def test_names_that_only_look_like_extensions_are_portable(tmp_path):
    code = """
        from algoperf.workloads.mnist.mnist_pytorch.workload import MnistWorkload
        def size(workload): return 8 if workload.startswith("image") else 16
        def shapes(specs): return [spec.shape for spec in specs]
    """
    assert portability.obstacles_in(support.submission(tmp_path / "mine.py", code)) == []


def test_nothing_is_overwritten_and_a_wrong_command_is_refused_at_once(tmp_path, capsys):
    notes = write(tmp_path / "external_tuning/adamw/notes.txt", "mine")
    for flag, message in {
        "--framework=pytorch": "exists already",
        "--tuning_ruleset=self": "no self-tuning form",
        "--name=../up": "cannot name a Python package",
    }.items():
        arguments = "export", "adamw", f"--output_dir={tmp_path}", flag
        assert message in command(capsys, *arguments, expect=2).err
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [notes]


def check_layout(root):
    script = algorithms.ROOT / "submission_checker.py"
    return subprocess.run([sys.executable, script, root], capture_output=True, text=True)


@slow
def test_the_command_writes_a_folder_that_the_layout_checker_passes(tmp_path, capsys):
    path = write(tmp_path / "by_hand/self_tuning/my sgd.v2/submission.py", SGD)
    refusal = check_layout(tmp_path / "by_hand")
    assert refusal.returncode == 1
    assert f"{path}, line 2, imports algoperf.training.pytorch.wrap" in refusal.stderr
    assert "`algoperf export`" in refusal.stderr

    printed = command(capsys, "export", path.parent, f"--output_dir={tmp_path / 'out'}").out
    assert "the same parameters as the original" in " ".join(printed.split())
    assert (tmp_path / "out/self_tuning/my_sgd_v2/submission.py").is_file()
    assert check_layout(tmp_path / "out").returncode == 0


@pytest.mark.parametrize(
    ("rate", "flags", "status", "message"),
    [
        pytest.param("h.rate", [], 2, "does not train without hyperparameters", marks=slow),
        pytest.param("h.rate", ["--verify=false"], 2, "without hyperparameters", marks=full),
        pytest.param("float(open('rate').read())", [], 2, "but its export does not", marks=full),
        pytest.param("__import__('time').time() % 1", [], 0, "other parameters", marks=full),
        pytest.param("1 / 0", ["--hparams={}"], 2, "pass --verify=false", marks=full),
        pytest.param("1 / 0", ["--verify=false"], 0, "has not been tried out", marks=full),
    ],
)
def test_the_trial_runs_show_what_the_source_does_not(
    tmp_path, monkeypatch, capsys, rate, flags, status, message
):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "rate", "0.1")
    write(tmp_path / "mine.py", SGD.replace("params:", "params, h:").replace("0.1", rate))
    printed = command(capsys, "export", "mine.py", *flags, expect=status)
    assert message in " ".join((printed.out + printed.err).split())
    assert (tmp_path / "exported").exists() == (status == 0)
