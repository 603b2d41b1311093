"""Tests whole launches: their seeds, their failures, and each workload from end to end."""

import json
import math

import psutil
import pytest

from algoperf.workloads import registry
from algoperf.workloads.common.classification.small import FashionMnistTask
from tests import support
from tests.support import POINT, write

slow, full = pytest.mark.slow, pytest.mark.full


def sha(result, number=1):
    return result.json(number=number)["params_sha256"]


@slow
def test_one_seed_gives_the_same_parameters_in_a_new_process_with_other_workers(
    run, framework, imagenet, request
):
    flags = {"framework": framework, "workload": "imagenet_vit", "data_dir": imagenet}
    flags |= {"workload_config": "tiny", "global_batch_size": 8, "max_global_steps": 6}
    flags |= {"hparams": POINT | {"dropout_rate": 0.1}}
    first = run.in_new_process(
        rng_seed=-5, input_workers=3, decoder="pillow", experiment_name="a", **flags
    )
    other = run.in_new_process(rng_seed=0, skip_evals=True, experiment_name="c", **flags)
    request.getfixturevalue("new_interpreters")  # It has other hashes of strings, and no cache.
    again = run.in_new_process(rng_seed=-5, eval_every_steps=2, experiment_name="b", **flags)
    assert sha(first) == sha(again) != sha(other)


def test_a_trial_is_the_same_alone_as_after_another_and_its_seed_is_its_own(run, tmp_path):
    space = write(tmp_path / "space.json", json.dumps([POINT, POINT]))
    flags = {"tuning_search_space": space, "num_tuning_trials": 2}
    both = run(experiment_name="both", **flags)
    alone = run(experiment_name="alone", hparam_start_index=1, **flags)
    assert sha(alone, 2) == sha(both, 2) != sha(both, 1)


def test_a_drawn_seed_is_recorded_and_repeats_the_run(run):
    drawn = run(rng_seed=None, experiment_name="drawn")
    assert sha(run(rng_seed=drawn.json("flags_0.json")["rng_seed"])) == sha(drawn)


def test_a_diverged_trial_is_noticed_and_the_next_one_runs(run, tmp_path):
    space = write(tmp_path / "space.json", json.dumps([POINT | {"learning_rate": 1e30}, POINT]))
    result = run(tuning_search_space=space, num_tuning_trials=2, stop_on_divergence=True)
    assert [result.json(number=n)["status"] for n in (1, 2)] == ["diverged", "step_limit"]
    assert math.isnan(result.rows()[-1]["validation/accuracy"])

    unwatched = run(hparams=POINT | {"learning_rate": 1e30}, skip_evals=True, overwrite=True)
    assert unwatched.json()["diverged_at_step"] == 3


def test_an_unset_shell_variable_cannot_turn_a_slice_into_the_whole_search(run):
    first = run(num_tuning_trials=2)
    run(hparam_start_index="", hparam_end_index="", overwrite=True, expect=2)
    assert first.json(number=2)["status"] == "step_limit"


def test_a_prepared_hparams_file_overrides_the_drawn_point(run):
    write(run.root / "study/digits_pytorch/trial_1/hparams.json", json.dumps(POINT))
    result = run()
    assert result.json()["hyperparameters"] == POINT
    assert "overrides point 1" in result.err


def test_a_bad_image_ends_the_launch_by_name(run, tmp_path):
    (support.write_imagenet(tmp_path) / "val/n01443537/3.JPEG").write_bytes(b"\xff\xd8")
    flags = {"workload": "imagenet_resnet", "workload_config": "tiny", "global_batch_size": 4}
    result = run(expect=2, data_dir=tmp_path, input_workers=2, decoder="pillow", **flags)
    assert "n01443537/3.JPEG" in result.err.splitlines()[-1]
    assert result.json()["status"] == "failed"
    assert not [
        p
        for p in psutil.Process().children()
        if "algoperf.data.pipeline.worker_process" in p.cmdline()
    ]


@slow
def test_a_jax_trace_is_written_beside_the_trials_and_a_warm_cache_is_marked(run, tmp_path):
    cache = write(tmp_path / "cache" / "entry", "").parent
    result = run.in_new_process(
        framework="jax",
        tuning_ruleset="self",
        capture_jax_trace=True,
        env={"JAX_COMPILATION_CACHE_DIR": str(cache)},
    )
    assert list(result.trial().with_name("traces").rglob("*.xplane.pb"))
    assert result.json()["unofficial"] == ["JAX_COMPILATION_CACHE_DIR is a warm compile cache"]


@slow
@pytest.mark.parametrize("name", registry.TASKS)
@pytest.mark.parametrize("framework", ["pytorch", pytest.param("jax", marks=full)])
@pytest.mark.usefixtures("quick_compiles")
def test_every_workload_has_a_tiny_size_and_fake_data(run, name, framework):
    result = run(
        framework=framework,
        workload=name,
        workload_config="tiny",
        fake_data=True,
        global_batch_size=4,
    )
    assert all(map(math.isfinite, result.rows()[-1].values()))
    assert "the data is fake" in result.json()["unofficial"]


@pytest.mark.full
@pytest.mark.parametrize("name", ["imagenet_vit_map", pytest.param("imagenet_resnet", marks=full)])
@pytest.mark.usefixtures("quick_compiles")
def test_bfloat16_is_close_to_float32_but_not_the_same(run, name, framework):
    flags = {"framework": framework, "workload": name, "workload_config": "tiny", "fake_data": True}
    flags |= {"global_batch_size": 4, "hparams": POINT | {"learning_rate": 0.001}}
    exact, rough = (run(precision=p, experiment_name=p, **flags) for p in ("float32", "bfloat16"))
    assert rough.rows()[-1]["train/loss"] == pytest.approx(exact.rows()[-1]["train/loss"], rel=0.01)
    assert sha(rough) != sha(exact)
    assert "the precision is bfloat16" in rough.json()["unofficial"]


@full
def test_the_real_compiler_gives_the_eager_losses(run):
    flags = {"workload": "imagenet_vit", "workload_config": "tiny", "fake_data": True}
    flags |= {"global_batch_size": 4, "hparams": POINT}
    compiled = run.in_new_process(torch_compile=True, experiment_name="compiled", **flags)
    assert compiled.rows()[-1]["train/loss"] == pytest.approx(
        run(**flags).rows()[-1]["train/loss"], rel=1e-3
    )


def baseline(framework):
    folder = "algorithms/baselines/external_tuning"
    return {
        "framework": framework,
        "submission_path": f"{folder}/{framework}_nadamw_full_budget.py",
        "tuning_search_space": f"{folder}/tuning_search_space.json",
    }


@slow
@pytest.mark.parametrize(
    ("framework", "name", "period"),
    [
        ("pytorch", "digits", 50),
        ("jax", "digits", 50),
        pytest.param("pytorch", "fashion_mnist", 1000, marks=full),
        pytest.param("jax", "fashion_mnist", 1000, marks=full),
    ],
)
def test_the_baseline_reaches_the_target(run, framework, name, period):
    if name == "fashion_mnist":
        support.need(FashionMnistTask.system_folder.is_dir(), "Debian's dataset-fashion-mnist")
    # By steps, with time to spare, so that a slow machine gets the same result.
    result = run(
        workload=name,
        eval_every_steps=period,
        max_global_steps=registry.TASKS[name].step_hint,
        workload_config={"max_allowed_runtime_sec": 3600},
        **baseline(framework),
    )
    assert result.json()["status"] == "target_reached"
    assert result.json()["best_validation_value"] > registry.TASKS[name].validation_target_value


@pytest.mark.full
@pytest.mark.parametrize(
    "size", [pytest.param("tiny", marks=slow), pytest.param("full", marks=full)]
)
@pytest.mark.parametrize("name", ["imagenet_resnet", "imagenet_vit"])
def test_the_loss_falls_on_a_few_real_photographs(
    run, framework, name, size, real_photos, tmp_path
):
    for split in ("train", "val"):
        (tmp_path / split).mkdir()
        for folder in sorted(real_photos.glob("n*"))[:4]:
            (tmp_path / split / folder.name).symlink_to(folder)
    steps = {"tiny": 150, "full": 12}[size]
    result = run.in_new_process(
        workload=name,
        data_dir=tmp_path,
        workload_config={"tiny": size == "tiny", "step_hint": steps},
        global_batch_size=4,
        max_global_steps=steps,
        input_workers=1,
        **baseline(framework),
    )
    first, *_, last = result.rows()
    assert last["train/loss"] < first["train/loss"] - 0.5
    assert "there is no test set" in result.json()["unofficial"]
