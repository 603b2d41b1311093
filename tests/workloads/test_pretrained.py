"""A published ResNet-50, through our eval on real photographs, gives the reference's answers."""

import json
import re

import jax
import numpy as np
import pytest
import torch
from flax.traverse_util import unflatten_dict

from tests.support import key, make_workload, need, to_numpy

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def expected(real_photos):
    return json.loads((real_photos / "predictions.json").read_text())


@pytest.fixture(scope="module")
def weights(expected):
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    try:
        path = hf_hub_download(expected["weights"], "model.safetensors")
    except OSError as error:
        need(False, f"{expected['weights']} from Hugging Face: {error}")
    return {
        name.replace("downsample.0", "downsample.conv").replace("downsample.1", "downsample.bn"): a
        for name, a in load_file(path).items()
    }


@pytest.fixture(scope="module")
def data_dir(real_photos, tmp_path_factory):
    """Returns a data folder with all 1000 classes, so that a class's rank is its true label."""
    root = tmp_path_factory.mktemp("sample")
    (root / "train").mkdir()
    (root / "val").symlink_to(real_photos)
    for synset in (real_photos / "synsets.txt").read_text().split():
        if (real_photos / synset).is_dir():
            (root / "train" / synset).symlink_to(real_photos / synset)
        else:
            (root / "train" / synset).mkdir()
    return root


def as_flax(weights):
    first_block = {"1": 0, "2": 3, "3": 7, "4": 13}
    leaves = {"weight": "scale", "bias": "bias", "running_mean": "mean", "running_var": "var"}
    flat = {
        "params/Dense_0/kernel": weights["fc.weight"].T,
        "params/Dense_0/bias": weights["fc.bias"],
    }
    for name, array in weights.items():
        match = re.fullmatch(r"(?:layer(\d)\.(\d)\.)?(?:downsample\.)?(conv|bn)(\d?)\.(\w+)", name)
        if not match or match[5] not in leaves:
            continue
        stage, block, layer_type, number, leaf = match.groups()
        parent = f"BottleneckResNetBlock_{first_block[stage] + int(block)}/" if stage else ""
        suffix = "init" if not stage else int(number) - 1 if number else "proj"
        if layer_type == "conv":
            flat[f"params/{parent}Conv_{suffix}/kernel"] = array.transpose(2, 3, 1, 0)
        else:
            collection = "batch_stats" if "running" in leaf else "params"
            flat[f"{collection}/{parent}BatchNorm_{suffix}/{leaves[leaf]}"] = array
    state = unflatten_dict(flat, sep="/")
    return state.pop("params"), state


@pytest.mark.full
@pytest.mark.parametrize("framework", ["pytorch", "jax"])
def test_eval_gives_the_published_predictions(framework, weights, expected, data_dir):
    workload = make_workload("imagenet_resnet", framework, data_dir, use_pytorch_padding=True)
    if framework == "jax":
        params, state = as_flax(weights)
    else:
        params, state = workload.init_model_fn(key(0))
        params.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})

    queue = workload._build_input_queue(key(0), "validation", data_dir, 25)
    for first in range(0, 200, 25):
        batch, rows = next(queue), expected["predictions"][first : first + 25]
        inputs = to_numpy(batch["inputs"]).reshape(25, -1).astype(float)
        assert to_numpy(batch["targets"]).tolist() == [row["label"] for row in rows]
        np.testing.assert_allclose(inputs.mean(1), [row["input_mean"] for row in rows], atol=5e-4)
        np.testing.assert_allclose(inputs.std(1), [row["input_std"] for row in rows], atol=5e-4)

    def with_logits(logits, batch, usual=workload._output_metrics):
        if framework == "jax":
            jax.debug.callback(logit_batches.append, logits)
        else:
            logit_batches.append(logits)
        return usual(logits, batch)

    logit_batches, workload._output_metrics = [], with_logits
    metrics = workload.eval_model(
        32, params, state, key(0), data_dir, None, 0, validation_only=True
    )
    jax.effects_barrier()
    logits, rows = np.concatenate([*map(to_numpy, logit_batches)])[:200], expected["predictions"]
    assert logits.argmax(1).tolist() == [row["top1"] for row in rows]
    np.testing.assert_allclose(logits.max(1), [row["top1_logit"] for row in rows], atol=0.05)
    assert metrics["validation/accuracy"] == expected["accuracy"]
    assert metrics["validation/loss"] == pytest.approx(expected["mean_loss"], abs=1e-3)
