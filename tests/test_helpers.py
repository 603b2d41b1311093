"""Tests the helpers that submissions import."""

import jax
import numpy as np
import pytest
import torch

from algoperf import jax_sharding_utils, param_utils, pytorch_utils, random_utils, spec
from algoperf.workloads import workloads


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("embed_tokens.weight", "EMBEDDING"),
        ("attn.in_proj.weight", "ATTENTION_QKV"),
        ("attn.kv_proj.weight", "ATTENTION_KV"),
        ("attn.v_proj.weight", "ATTENTION_V"),
        ("attn.in_proj.bias", "ATTENTION_BIAS"),
        ("attention.ln.scale", "LAYER_NORM_SCALE"),
        # The reference refuses these.
        ("h.0.attn.c_attn.weight", "ATTENTION_QKV"),
        ("h.0.attn.c_proj.weight", "ATTENTION_OUT"),
        ("layers.0.self_attn.o_proj.weight", "ATTENTION_OUT"),
        ("layers.0.attention.wq.weight", "ATTENTION_Q"),
        ("attn.temperature", "WEIGHT"),
        ("norm.gamma", "LAYER_NORM_SCALE"),
        ("bn1.beta", "BATCH_NORM_BIAS"),
    ],
)
def test_parameter_types_follow_from_names(name, expected):
    assert param_utils.pytorch_param_types({name: None})[name].name == expected


def test_jax_embeddings_are_typed_and_an_unknown_norm_parameter_is_guessed():
    shape = spec.ShapeTuple((3,))
    types = param_utils.jax_param_types({"Embedding_0": {"kernel": shape, "bias": shape}})
    assert [role.name for role in types["Embedding_0"].values()] == ["EMBEDDING", "BIAS"]
    types = param_utils.jax_param_types({"LayerNorm_0": {"gain": shape}})
    assert types["LayerNorm_0"]["gain"].name == "LAYER_NORM_SCALE"


def test_batch_norm_momentum_is_zeroed_and_put_back():
    layer = torch.nn.BatchNorm1d(2, momentum=0.3)
    momenta = []
    for update in (True, False, False, True):
        pytorch_utils.update_batch_norm_fn(layer, update)
        momenta.append(layer.momentum)
    assert momenta == [0.3, 0, 0, 0.3]


def test_numpy_keys_follow_the_references_definition():
    expected = np.random.RandomState(-7 % (2**31 - 1)).randint(0, 2**31 - 1, [2, 2], np.int32)
    np.testing.assert_equal(random_utils.split(-7), expected)
    np.testing.assert_equal(random_utils.PRNGKey(-7), expected[0])
    assert random_utils.fold_in(-7, 9) == [expected[0, 0], 9]


def test_sharding_helpers_add_no_axis(capsys):
    whole = jax_sharding_utils.replicate({"a": np.ones((4, 2))})["a"]
    split = jax_sharding_utils.shard_along_batch_dim(np.ones((4, 2)))
    assert whole.shape == split.shape == (4, 2)
    assert (whole.sharding.spec, split.sharding.spec) == (jax.P(), jax.P("batch"))
    jax_sharding_utils.display_shard_info(split)
    assert "replica 0" in capsys.readouterr().out


def test_workloads_are_found_under_the_references_names(framework):
    entry = workloads.WORKLOADS["imagenet_resnet_silu"]
    path = f"{workloads.BASE_WORKLOADS_DIR}{entry['workload_path']}_{framework}/workload.py"
    workload = workloads.import_workload(path, entry["workload_class_name"])
    assert (type(workload).__name__, workload.framework) == (
        "ImagenetResNetSiLUWorkload",
        framework,
    )
    assert (workload.use_silu, workload.validation_target_value) == (True, 0.75445)
    assert workloads.get_base_workload_name("imagenet_resnet_silu") == "imagenet_resnet"
    assert workloads.WORKLOADS.keys() == workloads.registry.TASKS.keys()
