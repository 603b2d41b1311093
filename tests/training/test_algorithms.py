"""Tests the built-in algorithms on real workloads, and the train step that they share."""

import json
import runpy
import shlex
import subprocess
import sys

import numpy as np
import pytest

from algoperf import rules
from algoperf.algorithms import BUILT_IN, ROOT
from algoperf.runner.loading.submission import ask_batch_size
from algoperf.workloads import registry
from tests import support
from tests.runner.resume.common import as_if_killed, outcome
from tests.support import POINT, command, write

slow, full = pytest.mark.slow, pytest.mark.full
TINY = {"fake_data": True, "workload_config": "tiny", "global_batch_size": 4}
TINY |= {"validation_only": True}


def losses(result, key="validation/loss"):
    return [row[key] for row in result.rows("measurements.csv") if key in row]


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize(
    "framework", [pytest.param("pytorch", marks=slow), pytest.param("jax", marks=full)]
)
@pytest.mark.usefixtures("quick_compiles")
def test_it_reads_its_whole_search_space_and_resumes_exactly(run, framework, name):
    flags = {"framework": framework, "submission_path": name, **TINY}
    flags |= {"workload": "cifar" if framework == "pytorch" else "mnist"}
    flags |= {"max_global_steps": 6, "checkpoint_every_steps": 2, "eval_every_steps": 6}
    result = run(**flags)
    expected = outcome(result)
    assert result.json()["unread_hyperparameters"] == []
    assert "heckpoints" not in result.err
    as_if_killed(result, 2)
    assert outcome(run(resume_last_run=True, **flags)) == expected


@full
@pytest.mark.parametrize("name", BUILT_IN)
def test_it_passes_the_check(capsys, framework, name):
    printed = command(capsys, "check", name, f"--framework={framework}").out
    assert "0 error(s), 0 warning(s)" in printed


@full
@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("workload", registry.TASKS)
@pytest.mark.usefixtures("quick_compiles")
def test_it_runs_on_every_workload(run, framework, workload, name):
    flags = {"framework": framework, "workload": workload, "submission_path": name, **TINY}
    summary = run(skip_evals=True, save_checkpoints=False, **flags).json()
    assert (summary["status"], summary["diverged_at_step"]) == ("step_limit", None)


@full
@pytest.mark.parametrize("name", BUILT_IN)
def test_one_of_its_points_reaches_the_target_on_digits(run, framework, name):
    flags = {"framework": framework, "submission_path": name, "num_tuning_trials": 10}
    flags |= {"eval_every_steps": 25, "max_global_steps": 2000, "save_checkpoints": False}
    flags |= {"workload_config": {"max_allowed_runtime_sec": 600}, "validation_only": True}
    space = json.loads(BUILT_IN[name].search_space_path.read_text())
    for index in range(len(space) if isinstance(space, list) else 10):
        result = run(hparam_start_index=index, hparam_end_index=index + 1, **flags)
        if result.json(number=index + 1)["status"] == "target_reached":
            return
    pytest.fail("no point reaches it")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name, algorithm in BUILT_IN.items() if algorithm.self_tunes]
)
@pytest.mark.parametrize("framework", ["pytorch", pytest.param("jax", marks=full)])
def test_it_has_its_own_values_under_self_tuning(run, framework, name):
    first, *_, last = losses(
        run(framework=framework, submission_path=name, tuning_ruleset="self", max_global_steps=60)
    )
    assert last < first


def test_the_others_say_that_they_have_none(run):
    assert "no self-tuning form" in run(submission_path="sam", tuning_ruleset="self", expect=2).err


def paper_files():
    for folder in sorted((ROOT / "archived_paper_baselines").glob("[a-z]*")):
        yield folder / "pytorch/submission.py", folder / "tuning_search_space_no_beta1.json"
    development = ROOT / "development_algorithms/mnist"
    yield development / "mnist_pytorch/submission.py", development / "discrete_space.json"


@pytest.mark.slow
@pytest.mark.parametrize(("path", "space"), [*paper_files()], ids=lambda path: path.parent.name)
def test_the_references_paths_run_with_their_other_search_space(run, path, space):
    assert (
        run(submission_path=path, tuning_search_space=space).json()["unread_hyperparameters"] == []
    )
    assert (path.parents[1] / path.parent.name.replace("pytorch", "jax") / path.name).exists()


def test_a_target_setter_takes_the_workloads_own_point_if_that_is_one_for_it(run):
    flags = {"workload": "imagenet_vit", "skip_evals": True, "overwrite": True, **TINY}
    points = {
        name: run(submission_path=f"target_setting_{name}", **flags).json()["hyperparameters"]
        for name in ("nadamw", "nesterov")
    }
    assert points["nadamw"]["learning_rate"] == 0.0008445074561975979
    assert points["nesterov"]["learning_rate"] == 0.028609


@pytest.mark.parametrize("name", ["nadamw", *(n for n in BUILT_IN if n.startswith("target_"))])
def test_only_these_variants_have_another_batch_size_than_their_base(framework, name):
    path = BUILT_IN[name].submission_path("external", framework)
    get_batch_size = runpy.run_path(str(path))["get_batch_size"]
    halved = ["imagenet_resnet_silu", "imagenet_resnet_gelu"]
    if name != "nadamw":
        halved.append("imagenet_vit_glu")
    sizes = {
        variant: size
        for base in rules.load("0.6").base_workloads
        for variant in registry.TASKS
        if variant.startswith(base)
        and (size := ask_batch_size(get_batch_size, [variant, base])) != get_batch_size(base)
    }
    assert sizes == dict.fromkeys(halved, 512)


@slow
@pytest.mark.usefixtures("quick_compiles")
def test_micro_batches_give_the_steps_of_the_whole_batch(run, framework):
    flags = {"framework": framework, "submission_path": "sam", "log_norms": True}
    flags |= {"hparams": POINT | {"rho": 0.5}, "max_global_steps": 5, "eval_every_steps": 5}
    whole, parts = (run(micro_batches=n, experiment_name=str(n), **flags) for n in (1, 4))
    for key in ("loss", "grad_norm", "update_norm", "param_norm", "validation/loss"):
        assert losses(parts, key) == pytest.approx(losses(whole, key), rel=1e-4)
    # Adam's first step moves each weight by the rate, unless its gradient is 0.
    weights = sum(map(np.size, np.load(whole.trial() / "checkpoint_1/model.npz").values()))
    assert 0.8 < losses(whole, "update_norm")[0] / 0.01 / weights**0.5 < 1.01


def test_flags_of_the_shared_step_are_refused_where_they_cannot_work(run, tmp_path):
    assert "does not divide the 16 examples" in run(micro_batches=3, expect=2).err
    own = support.submission(tmp_path / "s.py")
    assert "has its own" in run(submission_path=own, hparams="{}", log_norms=True, expect=2).err


SHAMPOO = POINT | {"root_period": 12, "block_size": 8, "learning_rate": 0.003}


@slow
@pytest.mark.parametrize("framework", ["pytorch", pytest.param("jax", marks=full)])
def test_shampoo_divides_its_blocks_and_takes_the_same_steps(run, framework):
    flags = {"framework": framework, "submission_path": "shampoo", "hparams": SHAMPOO}
    flags["workload_config"] = {"hidden_widths": [8], "max_allowed_runtime_sec": 600}
    flags["max_global_steps"] = 16
    flags |= {"checkpoint_every_steps": 13, "eval_every_steps": 16, "micro_batches": 2}
    result = run.as_ranks(3 if framework == "pytorch" else 2, global_batch_size=24, **flags)
    alone = run(experiment_name="alone", global_batch_size=24, **flags)
    assert losses(result) == pytest.approx(losses(alone), abs=2e-3)
    assert not [reason for reason in result.json()["unofficial"] if "differ" in reason]
    if framework == "pytorch":
        sizes = [p.stat().st_size for p in (result.trial() / "checkpoint_13").glob("state*")]
        assert len(sizes) == 3
        assert max(sizes) < 0.6 * (alone.trial() / "checkpoint_13/state.npz").stat().st_size


@full
@pytest.mark.parametrize("name", BUILT_IN)
def test_it_takes_the_same_steps_on_xla_without_recompiling(run, name):
    flags = {"submission_path": name, "max_global_steps": 9, "workload_config": {"step_hint": 40}}
    flags["eval_every_steps"] = 9
    result = run.in_new_process(device="xla", env={"CPU_NUM_DEVICES": "2"}, **flags)
    assert "recompiling" not in result.err
    expected = losses(run(experiment_name="plain", **flags))
    assert losses(result) == pytest.approx(expected, abs=5e-3 if name == "muon" else 1e-4)


WRAPPED = {
    "pytorch": """
        import torch
        from algoperf.training.pytorch import wrap
        submission = wrap(lambda params, h: torch.optim.AdamW(
            params, h.learning_rate, (0.9, h.beta2), weight_decay=h.weight_decay))
    """,
    "jax": """
        import optax
        from algoperf.training.jax import wrap
        submission = wrap(
            lambda rate, h: optax.adamw(rate, 0.9, h.beta2, weight_decay=h.weight_decay))
    """,
}


@slow
def test_a_wrapped_optimizer_is_the_built_in_one(run, framework, tmp_path):
    flags = {"framework": framework, "hparams": POINT | {"warmup_factor": 0.2}}
    flags |= {"workload_config": {"step_hint": 10}, "max_global_steps": 12, "eval_every_steps": 3}
    wrapped = run(submission_path=write(tmp_path / "s.py", WRAPPED[framework]), **flags)
    built_in = run(submission_path="adamw", experiment_name="built_in", **flags)
    assert losses(wrapped) == pytest.approx(losses(built_in), rel=1e-5)


@slow
@pytest.mark.usefixtures("quick_compiles")
def test_a_wrapped_schedule_free_optimizer_is_judged_by_its_average_and_trains_on(run, tmp_path):
    text = "import optax\nfrom algoperf.training.jax import wrap\nsubmission = wrap(optax.%s)"
    path = write(tmp_path / "s.py", text % "contrib.schedule_free_sgd(0.5)")
    flags = {"framework": "jax", "submission_path": path, "tuning_ruleset": "self"}
    flags |= {"max_global_steps": 6}
    often, seldom = (run(eval_every_steps=n, experiment_name=str(n), **flags) for n in (2, 6))
    assert outcome(often)["params_sha256"] == outcome(seldom)["params_sha256"]
    unjudged = run(skip_evals=True, experiment_name="y", **flags)
    assert unjudged.json()["params_sha256"] != often.json()["params_sha256"]
    searching = write(tmp_path / "t.py", text % "lbfgs()")
    first, *_, last = losses(
        run(**flags | {"submission_path": searching, "global_batch_size": 512})
    )
    assert last < first


def test_a_wrapped_optimizer_may_need_a_closure_or_have_modes(run, tmp_path):
    text = """
        import torch
        from algoperf.training.pytorch import wrap
        class Modal(torch.optim.LBFGS):
            train, eval = lambda self: print("train"), lambda self: print("eval")
        submission = wrap(Modal)
        def get_batch_size(name):
            return 1000
    """
    result = run(
        submission_path=write(tmp_path / "s.py", text), tuning_ruleset="self", max_global_steps=2
    )
    assert result.out.split()[:4] == ["train", "eval", "train", "eval"]
    assert result.rows()[-1]["validation/accuracy"] > 0.8
    misnamed = write(tmp_path / "t.py", text.replace("submission =", "entry ="))
    assert (
        "Name it submission"
        in run(submission_path=misnamed, hparams="{}", expect=2, overwrite=True).err
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shampoo", "target_setting_nadamw"])
def test_new_writes_a_folder_that_runs_as_it_says(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    printed = command(capsys, "new", "my idea", f"--like={name}").out
    _, *arguments = shlex.split(printed.splitlines()[-1])
    assert "step_limit" in command(capsys, *arguments, "--max_global_steps=2").out
    assert "exists already" in command(capsys, "new", "my idea", expect=2).err


def test_the_layout_checker_names_what_is_missing(tmp_path):
    def check():
        script = ROOT / "submission_checker.py"
        return subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True)

    for name in ("self_tuning/a/submission.py", "external_tuning/b/submission.py", "other/x"):
        write(tmp_path / name, "")
    process = check()
    assert process.returncode == 1
    assert "b/tuning_search_space.json is missing" in process.stderr
    assert "other is no ruleset" in process.stderr
    (tmp_path / "other/x").rename(tmp_path / "external_tuning/b/tuning_search_space.json")
    (tmp_path / "other").rmdir()
    assert check().returncode == 0
