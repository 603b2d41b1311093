"""Submissions for the reference's earlier versions run as they are."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch

from tests.compat.old_styles import JIT, PMAP, PYTORCH, changed
from tests.runner.resume.common import as_if_killed, outcome
from tests.support import submission, write

slow, full = pytest.mark.slow, pytest.mark.full
FLAGS = {"hparams": {"rate": 0.1}, "max_global_steps": 6, "eval_every_steps": 3}
FLAGS |= {"checkpoint_every_steps": 2}
TINY = {"fake_data": True, "workload_config": "tiny", "validation_only": True}


def close_to(result):
    return [pytest.approx(row, abs=1e-5) for row in outcome(result)["rows"]]


@slow
@pytest.mark.parametrize(
    "text", [PYTORCH, PMAP, pytest.param(JIT, marks=full)], ids=["pytorch", "pmap", "jit"]
)
def test_it_takes_the_same_steps_on_one_device_and_on_four_and_resumes(run, tmp_path, text):
    flags = {"submission_path": write(tmp_path / "s.py", text), **FLAGS}
    flags["framework"] = "pytorch" if text is PYTORCH else "jax"

    def on_four(**more):
        ranks = 4 if text is PYTORCH else 1
        return run.as_ranks(ranks, env={"JAX_NUM_CPU_DEVICES": "4"}, **flags, **more)

    alone, result = run(experiment_name="alone", **flags), on_four()
    expected = outcome(result)
    assert expected["rows"] == close_to(alone)
    assert ("runs under pmap" in result.err) == (text is PMAP)
    assert not hasattr(jax, "tree_map")
    if text is PMAP:
        assert np.load(result.trial() / "checkpoint_2/model.npz")["params/Dense_1/bias"].ndim == 1
        as_if_killed(result, 2)
        refusal = run(resume_last_run=True, expect=2, **flags).err
        assert "the layout was pmap on 4, not pmap on 1" in refusal
        assert outcome(on_four(resume_last_run=True)) == expected


@full
def test_under_pmap_batch_statistics_are_per_device_and_an_eval_has_their_mean(run, tmp_path):
    printing = """    means = model_state["batch_stats"]["BatchNorm_init"]["mean"]
    print("means", *means[:, 0].tolist())
    return (state"""
    path = write(tmp_path / "s.py", changed(PMAP, "    return (state", printing))
    flags = {"framework": "jax", "workload": "cifar", "submission_path": path, **FLAGS, **TINY}
    result = run.in_new_process(env={"JAX_NUM_CPU_DEVICES": "4"}, **flags)
    means = [float(word) for word in result.out.splitlines()[5].split()[1:]]
    saved = np.load(result.trial() / "checkpoint_6/model.npz")
    assert len(set(means)) == 4
    assert saved["model_state/batch_stats/BatchNorm_init/mean"][0] == pytest.approx(np.mean(means))
    expected = outcome(result)
    as_if_killed(result, 4)
    env = {"JAX_NUM_CPU_DEVICES": "4"}
    assert outcome(run.in_new_process(env=env, resume_last_run=True, **flags)) == expected


@slow
@pytest.mark.parametrize(
    ("body", "convention", "axes"),
    [
        ("", "auto", 4),
        ("", "pmap", 5),
        ("from helper import step as used", "auto", 5),
        ("from helper import step as used", "jit", 4),
        ("from helper import step", "auto", 4),
        ("import helper\nused = helper.step, dict(in_shardings=None)", "auto", 4),
        ("from jax import tree_map", "auto", 4),
    ],
)
def test_the_convention_is_read_from_the_files_or_forced(run, tmp_path, body, convention, axes):
    write(tmp_path / "helper.py", "import jax\nstep = jax.pmap(abs)")
    update = f"assert batch['inputs'].ndim == {axes}; used"
    path = submission(tmp_path / "s.py", f"import jax\nused = None\n{body}", update=update)
    flags = {"hparams": "{}", "skip_evals": True, "max_global_steps": 1, "save_checkpoints": False}
    result = run(framework="jax", submission_path=path, jax_convention=convention, **flags)
    assert result.json()["status"] == "step_limit"


@pytest.mark.parametrize(
    ("framework", "text"),
    [("pytorch", PYTORCH), pytest.param("jax", PMAP, marks=full)],
    ids=["pytorch", "jax"],
)
def test_a_tuned_dropout_rate_is_what_passing_it_gives(run, tmp_path, framework, text):
    def hashes(name, text):
        space = write(tmp_path / "space.json", f"[{POINT % 0.5}, {POINT % 0.0}]")
        flags = {"framework": framework, "workload": "imagenet_vit", "skip_evals": True, **TINY}
        flags |= {"tuning_search_space": space, "num_tuning_trials": 2, "experiment_name": name}
        result = run(submission_path=write(tmp_path / f"{name}.py", text), **flags)
        assert result.json()["unread_hyperparameters"] == []
        return [result.json(number=n)["params_sha256"] for n in (1, 2)]

    POINT = '{"rate": 0.1, "dropout_rate": %s}'
    old, half = hashes("old", text), "update_batch_norm=True, dropout_rate=0.5"
    passed = hashes("half", changed(text, "update_batch_norm=True", half))
    assert (old[0] == passed[0], old[1] == passed[1]) == (True, False)


def test_a_new_submission_that_forgets_the_rate_is_told_and_an_old_one_can_reset_it(run, tmp_path):
    flags = {"hparams": {"rate": 0.1, "dropout_rate": 0.5}, "workload": "imagenet_vit", **TINY}
    new = write(tmp_path / "new.py", changed(PYTORCH, "algorithmic_efficiency", "algoperf"))
    result = run(submission_path=new, **flags)
    without = result.json()
    assert without["unread_hyperparameters"] == ["dropout_rate"]
    assert ("pass --rules=0.5" in result.err, "misspelt" in result.err) == (True, False)
    applied = run(submission_path=new, rules="0.5", overwrite=True, **flags).json()
    assert applied["unread_hyperparameters"] == []
    assert applied["params_sha256"] != without["params_sha256"]
    again = "    torch.manual_seed(0); workload.init_model_fn(rng, 0.0, aux_dropout_rate=None)\n"
    old = write(tmp_path / "old.py", changed(PYTORCH, "    return {", again + "    return {"))
    assert (
        run(submission_path=old, overwrite=True, **flags).json()["params_sha256"]
        == without["params_sha256"]
    )


@pytest.mark.parametrize(
    "line",
    [
        "from submissions.self_tuning.entry.parts.rule import VALUE",
        "from submissions_algorithms.submissions.self_tuning.entry.parts.rule import VALUE",
        "from submissions.submissions_algorithms_v0_5.group.old_name.parts.rule import VALUE",
        "from submissions.self_tuning.entry.parts import rule; VALUE = rule.VALUE",
        "import board.submissions.self_tuning.entry.parts.rule as rule; VALUE = rule.VALUE",
    ],
)
@pytest.mark.parametrize("from_the_root", [False, True])
def test_helpers_are_found_from_any_root(run, tmp_path, monkeypatch, line, from_the_root):
    folder = tmp_path / "board/submissions/self_tuning/entry"
    write(folder / "parts/rule.py", "from submissions.gone.entry.deeper import VALUE")
    write(folder / "deeper.py", "VALUE = open(__file__[:-3] + '.txt').read()")
    write(folder / "deeper.txt", "data")
    if from_the_root:
        monkeypatch.chdir(tmp_path / "board")
    path = submission(folder / "submission.py", line, update="assert VALUE == 'data'")
    result = run(submission_path=path, tuning_ruleset="self")
    assert {p.name for p in result.trial().glob("source/**/*.py")} == {
        "submission.py",
        "rule.py",
        "deeper.py",
    }


def test_a_library_finds_removed_names_though_the_submission_is_new(
    run, tmp_path, monkeypatch, framework
):
    library = {
        "pytorch": """
            import numpy, torch
            from torch.optim import SGD, lr_scheduler
            from torch.optim.optimizer import _dispatch_sqrt, params_t
            class Own(lr_scheduler.LRScheduler):
                get_lr = lambda self: [numpy.product([0.5])]
            Own(SGD([torch.ones(1)]), -1, False)
            lr_scheduler.CosineAnnealingLR(SGD([torch.ones(1)]), 5, verbose=False)
        """,
        "jax": """
            import jax, numpy, optax
            from jax.config import config
            from jax.experimental import pjit
            from jax.lib import xla_bridge
            from optax._src import clipping, utils
            pjit.with_sharding_constraint, optax.additive_weight_decay, utils.cast_tree
            assert jax.numpy.reshape(jax.numpy.ones(4), newshape=(2, 2)).ndim == 2 < numpy.Inf
            assert config is jax.config
            assert jax.tree_map(lambda x: jax.numpy.clip(x, a_min=1, a_max=2), [0, 3]) == [1, 2]
        """,
    }[framework]
    monkeypatch.syspath_prepend(write(tmp_path / "site-packages/aged.py", library).parent)
    path = submission(tmp_path / "s.py", "import aged")
    run(framework=framework, submission_path=path, hparams="{}", skip_evals=True)
    assert not hasattr(np, "product")


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("from algoperf import logger_utils", "metrics_logger"),
        ("import algoperf.checkpoint_utils", "--resume_last_run"),
        ("from algoperf.data_utils import shard_and_maybe_pad_np", "padded"),
        ("from algorithmic_efficiency import init_utils", "torch.nn.init"),
        ("import algorithmic_efficiency.interop_utils", "from_dlpack"),
        ("from algorithmic_efficiency.profiler import Profiler", "--profile"),
        ("from algoperf import spec, jax_utils", "dropout_rate="),
    ],
)
def test_a_module_that_we_lack_names_its_replacement(run, tmp_path, statement, advice):
    path = submission(tmp_path / "s.py", statement)
    refusal = run(submission_path=path, hparams="{}", expect=2).err
    assert advice in refusal.partition("is not supported. ")[2]


def test_a_script_that_imports_only_such_a_module_is_told_too():
    command = [sys.executable, "-c", "from algoperf import profiler"]
    assert "Pass --profile" in subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=full)])
def test_on_a_cpu_each_rank_counts_as_a_gpu(run, tmp_path, ranks):
    path = write(tmp_path / "s.py", changed(PYTORCH, "return 8", "return 8 * GPUS"))
    flags = {"submission_path": path, **FLAGS}
    result = run.as_ranks(ranks, **flags) if ranks > 1 else run(**flags)
    assert result.json("meta_data_0.json")["global_batch_size"] == 8 * ranks


def test_a_missing_library_is_not_mistaken_for_a_helper(run, tmp_path):
    write(tmp_path / "utils.py", "")
    path = submission(tmp_path / "s.py", "import a_missing_library.utils")
    assert "'a_missing_library'" in run(submission_path=path, hparams="{}", expect=2).err


def test_a_helper_that_only_a_step_imports_may_not_change_either(run, tmp_path):
    helper = write(tmp_path / "late.py", "RATE = 1")
    flags = {
        "submission_path": submission(tmp_path / "s.py", update="import late"),
        "hparams": "{}",
    }
    run(**flags)
    write(helper, "RATE = 2")
    assert "the file late.py was different" in run(resume_last_run=True, expect=2, **flags).err


def test_workload_classes_are_at_their_old_paths_and_tell_which_one_runs(run, tmp_path):
    imports = """
        from algorithmic_efficiency.workloads.mnist.mnist_pytorch.workload import MnistWorkload
        from algorithmic_efficiency.workloads.wmt.wmt_pytorch.workload import WmtWorkload
        from algoperf.workloads.imagenet_vit.imagenet_pytorch import workload as vit
        from algoperf.workloads.imagenet_vit.workload import BaseImagenetVitWorkload as Base
    """
    classes = (
        "MnistWorkload, WmtWorkload, Base, vit.ImagenetVitWorkload, vit.ImagenetVitGluWorkload"
    )
    update = f"print(type(workload).__name__, *(isinstance(workload, k) for k in ({classes})))"
    path = submission(tmp_path / "s.py", imports, update=update)
    result = run(submission_path=path, hparams="{}", workload="imagenet_vit_glu", **TINY)
    assert result.out.startswith("ImagenetVitGluWorkload False False True True True")


def test_the_old_names_work_outside_a_run_and_load_no_second_copy():
    code = """
import algorithmic_efficiency.spec, algoperf.spec, sys
assert algorithmic_efficiency.spec is algoperf.spec and algoperf.spec.__name__ == "algoperf.spec"
import algoperf.workloads.librispeech_conformer.librispeech_jax.workload
assert not {"jax", "torch"} & sys.modules.keys()
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("init", "is_ddp"),
    [
        ("torch.distributed.new_group([torch.distributed.get_rank()])", False),
        ("torch.distributed.all_reduce(torch.ones(1))", False),
        ("assert torch.distributed.new_subgroups(group_size=1)[0].size() == 1", False),
        ("assert int(os.getenv('WORLD_SIZE')) == 1", False),
        ("assert os.environ['RANK'] + os.environ['WORLD_SIZE'] == '01'", False),
        ("params.register_comm_hook(None, default_hooks.allreduce_hook)", True),
    ],
)
def test_one_process_has_what_torchrun_would_give_if_the_submission_needs_it(
    run, tmp_path, init, is_ddp
):
    body = """
        import os, torch
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
        from algoperf.pytorch_utils import pytorch_setup
    """
    update = f"assert pytorch_setup()[0] == hasattr(current_param_container, 'module') == {is_ddp}"
    result = run(
        submission_path=submission(tmp_path / "s.py", body, init=init, update=update), hparams="{}"
    )
    assert result.json()["status"] == "step_limit"
    assert not torch.distributed.is_initialized()
    assert "RANK" not in os.environ
