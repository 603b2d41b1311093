"""Metrics count each example once, whatever the batch size, the workers or the devices."""

import contextlib
import math

import jax
import numpy as np
import pytest

from algoperf.spec import ForwardPassMode
from tests.support import POINT, V2, key, make_workload, to_numpy, write_imagenet


def small(framework, imagenet, workers=0):
    settings = {"tiny": True, "stage_sizes": [1], "num_classes": 3}
    return make_workload("imagenet_resnet", framework, imagenet, workers, **settings)


def evaluate(workload, model, batch_size):
    return workload.eval_model(batch_size, *model, key(0), "", None, 0)


def test_21_examples_give_one_result_for_any_batch_size(framework, imagenet):
    workload = small(framework, imagenet)
    params, state = model = workload.init_model_fn(key(0))
    batch = next(workload._build_input_queue(key(0), "validation", "", 21))
    logits, _ = workload.model_fn(params, batch, state, ForwardPassMode.EVAL, key(0), False)
    logits, labels = to_numpy(logits).astype(float), np.repeat([0, 1, 2], 7)
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(21), labels]

    results = [evaluate(workload, model, size) for size in (4, 8, 32)]
    assert results[0]["validation/accuracy"] == np.mean(logits.argmax(1) == labels)
    assert results[0]["validation/loss"] == pytest.approx(losses.mean(), rel=1e-6)
    assert (results[0]["validation/num_examples"], results[0]["test/num_examples"]) == (21, 6)
    assert results[1] == pytest.approx(results[0], rel=1e-6)
    assert results[2] == pytest.approx(results[0], rel=1e-6)


def test_a_script_may_name_the_test_set_after_it_has_built_its_queue(tmp_path):
    folder = write_imagenet(tmp_path / "imagenet")
    v2 = (folder / V2).rename(tmp_path / "v2")
    workload = small("pytorch", None)
    workload._build_input_queue(key(0), "train", str(folder), 4)
    model = workload.init_model_fn(key(0))
    assert workload.eval_model(8, *model, key(0), str(folder), str(v2), 0)["test/num_examples"] == 6


def test_metrics_are_identical_for_any_workers_on_the_first_eval_and_the_third(imagenet):
    results = []
    for workers in (0, 1, 4):
        with contextlib.closing(small("pytorch", imagenet, workers)) as workload:
            model = workload.init_model_fn(key(0))
            results += [evaluate(workload, model, 8) for _ in range(3)]
    assert results == [results[0]] * 9
    assert {name.split("/")[0] for name in results[0]} == {"train", "validation", "test"}


def test_outputs_that_are_not_finite_have_no_accuracy(framework, tmp_path):
    workload = make_workload("digits", framework, tmp_path, tiny=True, validation_target_value=0.01)
    params, state = workload.init_model_fn(key(0))
    if framework == "jax":
        params = jax.tree.map(lambda p: p * math.nan, params)
    else:
        params.net.layer2.bias.data[3] = math.inf
    metrics = evaluate(workload, (params, state), 128)
    assert math.isnan(metrics["validation/accuracy"])
    assert not workload.has_reached_validation_target(metrics)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_compiles")
def test_four_jax_devices_give_the_results_of_one_even_with_two_test_examples(run, imagenet):
    config = {"tiny": True, "num_test_examples": 2}
    flags = {"framework": "jax", "workload": "imagenet_vit", "data_dir": imagenet}
    flags |= {"workload_config": config, "global_batch_size": 8, "eval_batch_size": 8}
    four_devices = {"JAX_NUM_CPU_DEVICES": "4"}
    spread = run.in_new_process(env=four_devices, experiment_name="four", hparams=POINT, **flags)
    single = run(hparams=POINT, **flags)
    assert spread.json("meta_data_0.json")["device_count"] == 4
    for name in ("train/loss", "validation/loss", "test/loss"):
        assert spread.rows()[-1][name] == pytest.approx(single.rows()[-1][name], rel=1e-4)

    refused = run.in_new_process(
        env=four_devices, expect=2, experiment_name="odd", **flags | {"global_batch_size": 10}
    )
    assert "Batch size 10 does not divide among 4 devices; use 8 or 12." in refused.err
