"""Tests submissions as people write them and lay them out."""

import json

import pytest

from tests import support
from tests.support import POINT, submission, write


def test_helpers_are_found_in_every_way_and_recorded_with_the_source(run, tmp_path, monkeypatch):
    folder = tmp_path / "repo" / "entries" / "v0.5 it's mine"
    for helper in ["utils.py", "optimizers/fast.py", "../common.py", "../../rooted/tools.py"]:
        write((folder / helper).resolve(), "VALUE = 1")
    imports = """
        from .utils import VALUE as a
        from optimizers.fast import VALUE as b
        from ..common import VALUE as c
        from rooted.tools import VALUE as d
    """
    submission(folder / "my.submission.py", imports, update="assert a + b + c + d == 4")
    monkeypatch.chdir(tmp_path / "repo")
    result = run(submission_path="./entries/v0.5 it's mine/my.submission.py", hparams="{}")
    copies = {path.name for path in (result.trial() / "source").rglob("*.py")}
    assert copies == {"my.submission.py", "utils.py", "fast.py", "common.py", "tools.py"}


@pytest.mark.parametrize("working_folder", ["repo", "repo/algorithms", "other", support.ROOT])
def test_a_submissions_own_algorithms_package_is_found_from_any_folder(
    run, tmp_path, monkeypatch, working_folder
):
    for root, size in (("repo", 24), ("other", 8)):
        write(
            tmp_path / root / "algorithms/baselines/sizes.py", f"get_batch_size = lambda _: {size}"
        )
    path = submission(
        tmp_path / "repo/algorithms/baselines/submission.py",
        "from algorithms.baselines.sizes import get_batch_size",
    )
    monkeypatch.chdir(tmp_path / working_folder)
    monkeypatch.syspath_prepend(tmp_path / working_folder)
    result = run(submission_path=path, tuning_ruleset="self")
    assert result.json("meta_data_0.json")["global_batch_size"] == 24
    assert "24" in (result.trial() / "source/sizes.py").read_text()


@pytest.mark.parametrize("working_folder", ["repo", "clone", support.ROOT])
@pytest.mark.parametrize("module", ["algorithms", "algorithms.sizes"])
def test_a_submissions_own_package_runs_its_init_and_hides_another_clones(
    run, tmp_path, monkeypatch, working_folder, module
):
    for root, size in (("repo", 24), ("clone", 8)):
        write(tmp_path / root / "algorithms/__init__.py", f"SIZE = {size}")
        write(tmp_path / root / "algorithms/sizes.py", "from . import SIZE")
    body = f"from {module} import SIZE\nget_batch_size = lambda _: SIZE"
    path = submission(tmp_path / "repo/algorithms/mine/submission.py", body)
    monkeypatch.chdir(tmp_path / working_folder)
    monkeypatch.syspath_prepend(tmp_path / working_folder)
    result = run(submission_path=path, tuning_ruleset="self")
    assert result.json("meta_data_0.json")["global_batch_size"] == 24
    assert (result.trial() / "source/__init__.py").read_text() == "SIZE = 24"


def test_a_submissions_folder_does_not_hide_the_library_that_it_is_named_after(
    run, tmp_path, monkeypatch
):
    write(tmp_path / "vendored/__init__.py", "SIZE = 24")
    write(tmp_path / "entries/vendored/__init__.py", "")
    body = "from vendored import SIZE\nget_batch_size = lambda _: SIZE"
    path = submission(tmp_path / "entries/vendored/submission.py", body)
    monkeypatch.chdir(tmp_path)
    result = run(submission_path=path, tuning_ruleset="self")
    assert result.json("meta_data_0.json")["global_batch_size"] == 24


def test_the_baselines_path_works_outside_a_checkout(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = "algorithms/baselines/external_tuning"
    result = run(
        submission_path=f"{folder}/pytorch_nadamw_full_budget.py",
        tuning_search_space=f"{folder}/tuning_search_space.json",
    )
    assert result.json()["global_step"] == 3


@pytest.mark.parametrize(
    ("workload", "asked"),
    [
        ("imagenet_vit_glu", ["imagenet_vit_glu", "imagenet_vit"]),
        ("fashion_mnist", ["fashion_mnist", "mnist"]),
        ("digits", ["digits", "mnist"]),
    ],
)
def test_get_batch_size_is_asked_again_under_a_name_that_it_knows(run, tmp_path, workload, asked):
    body = """
        asked = []
        def get_batch_size(name):
            asked.append(name)
            if name not in ("mnist", "imagenet_vit"):
                raise ValueError(name)
            return 6
    """
    check = f"assert (asked, len(batch['inputs'])) == ({asked}, 6)"
    path = submission(tmp_path / "s.py", body, update=check)
    result = run(
        submission_path=path,
        workload=workload,
        hparams="{}",
        fake_data=True,
        workload_config="tiny",
    )
    assert result.json()["status"] == "step_limit"


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("del update_params", "does not define update_params()"),
        ("import a_missing_library", "s.py, line 12: ModuleNotFoundError"),
        ("def oops(:", "not valid Python"),
        ("def get_batch_size(name): raise ValueError", "no answer for 'digits' or 'mnist'"),
        ("def get_batch_size(name): return 1.5", "not a whole number"),
    ],
)
def test_a_broken_submission_is_refused_and_nothing_is_overwritten(run, tmp_path, body, complaint):
    earlier = write(run.root / "study/digits_pytorch/trial_1/measurements.csv", "precious")
    path = submission(tmp_path / "s.py", body)
    result = run(expect=2, submission_path=path, hparams="{}", overwrite=True)
    assert complaint in result.err
    assert earlier.read_text() == "precious"


def test_the_template_says_what_is_left_to_fill_in(run):
    result = run(
        expect=2, submission_path=support.ROOT / "algorithms/template/submission.py", hparams="{}"
    )
    assert "Fill in get_batch_size" in result.err


def test_forgetting_to_return_the_triple_is_named(run, tmp_path):
    result = run(
        expect=1, submission_path=submission(tmp_path / "s.py", update="return"), hparams="{}"
    )
    assert "update_params must return (optimizer_state, params, model_state)" in result.err


def test_train_state_goes_only_to_a_function_that_names_it(run, tmp_path):
    body = """
        def update_params(**arguments):
            assert "train_state" not in arguments
            return arguments["optimizer_state"], arguments["current_param_container"], None
        def get_eval_batch_size(name):
            return 7
    """
    result = run(submission_path=submission(tmp_path / "s.py", body), hparams="{}")
    assert result.json()["unofficial"] == ["the eval batch size is 7, not 300"]


def test_keys_are_the_frameworks_own_kind(run, tmp_path, framework):
    check = {
        "pytorch": "assert (type(rng), rng.dtype, rng.shape) == (np.ndarray, np.int32, (2,))",
        "jax": "import jax; assert isinstance(rng, jax.Array) and rng.dtype == np.uint32",
    }[framework]
    check += "; assert random_utils.split(random_utils.fold_in(rng, 1), 3).shape == (3, 2)"
    imports = "import numpy as np\nfrom algoperf import random_utils"
    path = submission(tmp_path / "s.py", imports, update=check)
    result = run(
        submission_path=path,
        hparams="{}",
        framework=framework,
        workload_config="tiny",
        skip_evals=True,
    )
    assert result.json()["global_step"] == 3


def test_a_misspelt_hyperparameter_is_pointed_out(run):
    result = run(hparams=POINT | {"label_smothing": 0.1})
    assert result.json()["unread_hyperparameters"] == ["label_smothing"]
    assert "not read these hyperparameters so far: label_smothing" in result.err

    renamed = {name.replace("beta2", "beta_2"): value for name, value in POINT.items()}
    assert "Did you mean beta_2?" in run(expect=1, hparams=renamed, overwrite=True).json()["error"]


@pytest.mark.slow
def test_a_jitted_submission_can_donate_its_state_and_trace_its_settings(run, tmp_path):
    body = """
        import functools, jax
        from algoperf import jax_sharding_utils as sharding
        whole, split = sharding.get_replicate_sharding(), sharding.get_batch_dim_sharding()

        @functools.partial(jax.jit, static_argnums=0, donate_argnums=(1, 2),
                           in_shardings=(whole, whole, split, whole, whole), out_shardings=whole)
        def step(workload, params, state, batch, rng, h):
            def loss(params):
                logits, new = workload.model_fn(params, batch, state, spec.ForwardPassMode.TRAIN,
                                                rng, update_batch_norm=True, dropout_rate=h.rate)
                return workload.loss_fn(batch["targets"], logits, None, h.rate)["summed"], new
            grads, new = jax.grad(loss, has_aux=True)(params)
            return jax.tree.map(lambda p, g: p - 0.001 * g, params, grads), new
    """
    update = """
        current_param_container, model_state = step(
            workload, current_param_container, model_state, batch, rng, hyperparameters)
    """
    path = submission(tmp_path / "s.py", body, update=update)
    flags = {"framework": "jax", "workload": "cifar", "fake_data": True, "workload_config": "tiny"}
    result = run(submission_path=path, hparams={"rate": 0.1}, max_global_steps=9, **flags)
    assert (result.json()["global_step"], result.json()["unread_hyperparameters"]) == (9, [])


@pytest.mark.slow
def test_torchrun_with_one_process_gives_ddp_and_the_same_parameters(run, tmp_path):
    path = write(
        tmp_path / "s.py",
        """
        import torch
        from algoperf.algorithms.baselines.self_tuning.pytorch_nadamw_full_budget import *
        from algoperf.pytorch_utils import pytorch_setup, sync_ddp_time
        use_ddp, rank, device, gpus = pytorch_setup()
        def data_selection(workload, queue, state, model, *_):
            assert use_ddp == isinstance(model, torch.nn.parallel.DistributedDataParallel)
            print("setup:", use_ddp, rank, device, gpus, sync_ddp_time(1.5, device))
            return next(queue)
        """,
    )
    flags = {"submission_path": path, "tuning_ruleset": "self"}
    launched = run.in_new_process(launcher=support.torchrun(1), experiment_name="torchrun", **flags)
    assert "setup: True 0 cpu 1 1.5" in launched.out
    assert launched.json()["params_sha256"] == run(**flags).json()["params_sha256"]


@pytest.mark.slow
def test_a_failure_of_the_compiler_names_the_flag_that_turns_it_off(run):
    result = run.in_new_process(expect=1, torch_compile=True, env={"CXX": "no-such-compiler"})
    assert "--torch_compile=false" in result.json()["error"]


@pytest.mark.slow
def test_each_trial_compiles_afresh_and_a_dropout_schedule_compiles_once(run, tmp_path):
    path = submission(
        tmp_path / "s.py",
        """
        import torch
        graphs = []
        def counting(graph, inputs):
            graphs.append(graph)
            return graph
        compile = torch.compile
        torch.compile = lambda function: compile(function, backend=counting)
        """,
        init="""
        assert torch.compiler.config.force_disable_caches
        graphs.clear()
        """,
        update="""
        mode, rate = spec.ForwardPassMode.TRAIN, 0.1 + global_step / 100
        workload.model_fn(current_param_container, batch, None, mode, rng, True, rate)
        assert len(graphs) == 1
        """,
    )
    flags = {"workload": "imagenet_vit", "workload_config": "tiny", "fake_data": True}
    flags |= {"tuning_search_space": write(tmp_path / "space.json", '[{"a": 1}, {"a": 2}]')}
    flags |= {"num_tuning_trials": 2, "max_global_steps": 12, "skip_evals": True}
    result = run.in_new_process(submission_path=path, torch_compile=True, **flags)
    assert not [reason for reason in result.json(number=2)["unofficial"] if "cache" in reason]


def test_a_jax_state_made_from_shapes_does_not_have_the_step_traced_twice(run, tmp_path):
    path = submission(
        tmp_path / "s.py",
        """
        import jax
        traces = []
        @jax.jit
        def step(state, params):
            traces.append(1)
            return jax.tree.map(jax.numpy.add, state, params)
        """,
        init="""
        return jax.tree.map(lambda s: jax.numpy.zeros(s.shape_tuple), workload.param_shapes), step
        """,
        update="""
        optimizer_state = step(optimizer_state[0], current_param_container), step
        assert len(traces) == 1
        """,
    )
    assert run(framework="jax", submission_path=path, hparams={}).json()["global_step"] == 3


@pytest.mark.parametrize(
    ("update", "complaint"),
    [
        ("workload.step_hint = 5", "workload.step_hint is read-only"),
        ("return current_param_container, optimizer_state, None", "must return (optimizer_state,"),
        ("import torch; raise torch.OutOfMemoryError", "--global_batch_size"),
    ],
)
def test_a_mistake_in_a_step_is_explained(run, tmp_path, update, complaint):
    path = submission(tmp_path / "s.py", update=update)
    assert complaint in run(submission_path=path, hparams={}, expect=1).json()["error"]


def test_ordinary_habits_do_no_harm_and_a_misspelt_function_is_named(run, tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "helper.py", "raise SystemExit").parent)
    write(tmp_path / "mine" / "helper.py", "")
    path = submission(
        tmp_path / "mine" / "s.py",
        "import copy, helper\ndef prepare_for_evaluation(): ...",
        init="print(copy.deepcopy(hyperparameters).rate)",
        select="return next(input_queue), next(input_queue)",
        update="""
        model = current_param_container
        sum(model(part["inputs"].mul_(2)).sum() for part in batch).backward()
        """,
    )
    result = run(submission_path=path, hparams={"rate": 1}, json=True)
    assert json.loads(result.out)[0]["unread_hyperparameters"] == []
    assert "the harness looks for prepare_for_eval()" in result.err


def test_a_pytorch_submission_that_imports_only_wrap_and_optax_is_not_taken_for_jax(run, tmp_path):
    path = write(tmp_path / "s.py", "import optax\nfrom algoperf.training import pytorch")
    assert "does not define" in run(submission_path=path, hparams="{}", expect=2).err
