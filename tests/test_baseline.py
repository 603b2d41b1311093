"""The built-in algorithms against their rules in NumPy, and the helpers that submissions import."""

import json
import math
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch

from algoperf import jax_sharding_utils, param_utils, pytorch_utils, random_utils, spec
from algoperf.algorithms import BUILT_IN
from algoperf.hyperparameters import make_hyperparameters
from algoperf.runner.submission import Submission
from algoperf.training.common import warmup_cosine
from algoperf.workloads import workloads
from tests.support import key, to_framework, to_numpy

NADAMW = BUILT_IN["nadamw"]
POINTS = json.loads(NADAMW.search_space_path.read_text())
CURVATURE = np.array([0.01, 1, 30, 0], np.float32)
START = np.array([1, -2, 0.5, 3], np.float32)


def trained(framework, ruleset, point, steps=20, name="nadamw"):
    """The parameters after some steps on the loss sum(CURVATURE * p^2) / 2."""

    def model_fn(params, batch, state, mode, rng, update_batch_norm, dropout_rate=0):
        return batch["inputs"] * params["p"] ** 2, None

    def loss_fn(labels, logits, mask, label_smoothing):
        return {"summed": logits.sum(), "n_valid_examples": 2}

    workload = SimpleNamespace(
        step_hint=100, metrics_logger=None, model_fn=model_fn, loss_fn=loss_fn
    )
    params = {"p": to_framework(START.copy(), framework)}
    params = torch.nn.ParameterDict(params) if framework == "pytorch" else params
    algorithm = Submission.load(BUILT_IN[name].submission_path(ruleset, framework))
    point = point and make_hyperparameters(point)
    state = algorithm.init_optimizer_state(workload, params, None, point, key(0))
    for step in range(steps):
        state, params, _ = algorithm.update_params(
            workload=workload,
            current_param_container=params,
            model_state=None,
            hyperparameters=point,
            batch={"inputs": to_framework(CURVATURE, framework), "targets": None},
            optimizer_state=state,
            global_step=step,
            rng=key(0),
        )
    return to_numpy(params["p"])


def by_the_rule(h, steps=20, lookahead=True):
    p, m, v = START.astype(float), 0, 0
    b1, b2, warmup = 1 - h["one_minus_beta1"], h["beta2"], int(100 * h["warmup_factor"])
    for k in range(steps):
        g = CURVATURE * p
        g = g * min(1, h.get("grad_clip", math.inf) / (np.linalg.norm(g) + 1e-6))
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        shape = (
            k / warmup
            if k < warmup
            else (1 + math.cos(math.pi * (k - warmup) / (100 - warmup))) / 2
        )
        d = np.sqrt(v / (1 - b2 ** (k + 1))) + 1e-8
        direction = (b1 * m + (1 - b1) * g if lookahead else m) / ((1 - b1 ** (k + 1)) * d)
        p = p - h["learning_rate"] * shape * (direction + h["weight_decay"] * p)
    return p


@pytest.mark.parametrize("change", [{}, {"one_minus_beta1": 1.0}, {"grad_clip": 2.0}])
def test_nadamw_follows_its_rule(framework, change):
    point = POINTS[1] | {"learning_rate": 0.1} | change
    np.testing.assert_allclose(trained(framework, "external", point), by_the_rule(point), atol=5e-5)


def test_adamw_follows_its_rule(framework):
    point = POINTS[1] | {"learning_rate": 0.1}
    ours = trained(framework, "external", point, name="adamw")
    np.testing.assert_allclose(ours, by_the_rule(point, lookahead=False), atol=5e-5)


@pytest.mark.parametrize("b1", [0.9, 0.0])
def test_nesterov_follows_its_rule_through_the_decay_and_past_it(framework, b1):
    point = {"learning_rate": 0.02, "one_minus_beta1": 1 - b1, "weight_decay": 0.1}
    point |= {"warmup_factor": 0.05, "decay_steps_factor": 0.11, "end_factor": 0.25}
    p, b = START.astype(float), 0
    for k in range(20):
        g = (CURVATURE + 0.1) * p
        b = b1 * b + g
        p = p - 0.02 * np.interp(k, [0, 5, 15], [0, 1, 0.25]) * (g + b1 * b)
    np.testing.assert_allclose(trained(framework, "external", point, name="nesterov"), p, atol=1e-5)


@pytest.mark.parametrize("name", ["adamw", "nesterov"])
def test_a_paper_baseline_runs_by_name_and_reads_its_whole_search_space(run, framework, name):
    assert run(framework=framework, submission_path=name).json()["unread_hyperparameters"] == []
    assert "no self-tuning form" in run(submission_path=name, tuning_ruleset="self", expect=2).err


def test_the_self_tuning_baseline_is_the_fifth_point(framework):
    np.testing.assert_equal(
        trained(framework, "self", None), trained(framework, "external", POINTS[4])
    )


def test_the_rate_stays_at_zero_after_the_horizon():
    rate = warmup_cosine(2.0, 0.105, 100)
    assert [rate(step) for step in (0, 5, 10, 55, 100, 150)] == pytest.approx([0, 1, 2, 1, 0, 0])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("embed_tokens.weight", "EMBEDDING"),
        ("attn.in_proj.weight", "ATTENTION_QKV"),
        ("attn.kv_proj.weight", "ATTENTION_KV"),
        ("attn.v_proj.weight", "ATTENTION_V"),
        ("attn.in_proj.bias", "ATTENTION_BIAS"),
        ("attention.ln.scale", "LAYER_NORM_SCALE"),
    ],
)
def test_parameter_types_follow_from_names(name, kind):
    assert param_utils.pytorch_param_types({name: None})[name].name == kind


def test_jax_embeddings_are_typed_and_an_unknown_norm_parameter_is_refused():
    shape = spec.ShapeTuple((3,))
    types = param_utils.jax_param_types({"Embedding_0": {"kernel": shape, "bias": shape}})
    assert [kind.name for kind in types["Embedding_0"].values()] == ["EMBEDDING", "BIAS"]
    with pytest.raises(ValueError, match="'gain'"):
        param_utils.jax_param_types({"LayerNorm_0": {"gain": shape}})


def test_batch_norm_momentum_is_zeroed_and_put_back():
    layer = torch.nn.BatchNorm1d(2, momentum=0.3)
    seen = []
    for update in (True, False, False, True):
        pytorch_utils.update_batch_norm_fn(layer, update)
        seen.append(layer.momentum)
    assert seen == [0.3, 0, 0, 0.3]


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
