"""Checks the forms that the models take for an accelerator's sake against their plain forms."""

import contextlib

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from algoperf import spec
from algoperf.backends.base import BackendOptions
from algoperf.data.options import DataOptions
from algoperf.workloads.common.attention.pytorch import attend
from algoperf.workloads.dataset import open_dataset
from tests.support import key, make_workload, submission

TRAIN, EVAL = spec.ForwardPassMode.TRAIN, spec.ForwardPassMode.EVAL


def with_a_batch(name, framework, size=4, precision="float32"):
    workload = make_workload(name, framework, tiny=True)
    workload._backend.options = BackendOptions(precision=precision)
    workload.use_dataset(open_dataset(workload.task, DataOptions(data_dir=None, fake=True)))
    with contextlib.closing(workload._build_input_queue(key(0), "train", "", size)) as queue:
        return workload, next(queue)


@pytest.fixture
def fused_calls(monkeypatch):
    calls = []

    def recording(*arguments, usual=F.scaled_dot_product_attention, **keywords):
        calls.append(arguments)
        return usual(*arguments, **keywords)

    monkeypatch.setattr(F, "scaled_dot_product_attention", recording)
    return calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_query_that_sees_no_key_attends_to_all_with_no_row_of_hidden_scores(fused_calls, dtype):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 3, 8, dtype=dtype, requires_grad=True) for _ in range(3))
    visible = torch.tensor([[[1, 0, 0], [1, 1, 0], [0, 0, 0]]], dtype=torch.bool)
    y = attend(q, k, v, 2, visible_BLM=visible)
    torch.testing.assert_close(y[0, 0], v[0, 0])
    torch.testing.assert_close(y[0, 2], v[0].mean(0), atol=0.01, rtol=0.01)
    # CUDA's backward pass takes the exponential of a rounding error in each row's largest score.
    assert fused_calls[0][3].amax(-1).unique().tolist() == [0]
    y[0, 2].sum().backward()
    torch.testing.assert_close(v.grad, torch.full_like(v, 1 / 3), atol=0.01, rtol=0)


def test_compiled_wmt_fuses_attention_at_a_trials_first_rate(fused_calls):
    workload, batch = with_a_batch("wmt", "pytorch")
    workload._backend.compiles = True
    model, _ = workload.init_model_fn(key(0))
    for rate in (0.07, 0.07, 0.2, 0.07):
        workload.model_fn(model, batch, None, TRAIN, None, True, rate)
    assert [arguments[4] for arguments in fused_calls] == [0.07] * 3 * 3


def test_a_resumed_trial_remembers_that_rate(run, tmp_path):
    path = submission(
        tmp_path / "s.py",
        "import torch",
        init="workload._backend.compiles = True",
        update="""
        arguments = batch, None, spec.ForwardPassMode.TRAIN, rng, True, 0.1 + global_step / 10
        workload.model_fn(current_param_container, *arguments)
        print("Constant", workload._backend.constant_attention_rate)
        """,
    )
    flags = {"workload": "wmt", "workload_config": "tiny", "fake_data": True, "skip_evals": True}
    flags |= {"submission_path": path, "tuning_ruleset": "self", "resume_last_run": True}
    run(max_global_steps=1, **flags)
    assert "Constant 0.1\n" in run(max_global_steps=2, **flags).out


@pytest.mark.parametrize("name", ["imagenet_resnet", "imagenet_vit"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_only_the_fast_mode_convolves_channels_last_and_parameters_keep_their_layout(
    name, precision
):
    workload, batch = with_a_batch(name, "pytorch", precision=precision)
    model, _ = workload.init_model_fn(key(0))
    layouts = set()
    for layer in (layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d)):
        layer.register_forward_hook(
            lambda _, inputs, y: layouts.add(y.is_contiguous(memory_format=torch.channels_last))
        )
    workload.model_fn(model, batch, None, TRAIN, None, True)[0].sum().backward()
    assert layouts == {precision == "bfloat16"}
    assert all(p.is_contiguous() and p.grad.is_contiguous() for p in model.parameters())


def test_the_vits_joint_projection_is_the_three_separate_ones():
    workload, _ = with_a_batch("imagenet_vit", "pytorch", precision="bfloat16")
    attention = workload.init_model_fn(key(0))[0].encoder.net[0].self_attention1
    for layer in (attention.query, attention.key, attention.value):
        torch.nn.init.normal_(layer.bias)
    tokens = torch.randn(2, 5, 32)
    joint, calls = attention(tokens), []
    attention.key.register_forward_hook(lambda *_: calls.append("key"))
    torch.testing.assert_close(joint, attention(tokens))
    assert (attention.is_fast, calls) == (True, ["key"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param("imagenet_vit", marks=pytest.mark.full), "finewebedu_lm"]
)
def test_jaxs_fused_attention_is_the_plain_one_and_lowers_to_cudnn(name, monkeypatch):
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    workload, batch = with_a_batch(name, "jax", precision="bfloat16")
    params, _ = workload.init_model_fn(jax.random.PRNGKey(0))
    params = jax.tree.map(lambda p: p + 0.1 * np.sin(np.arange(p.size)).reshape(p.shape), params)

    def traced(function=lambda f: f):
        def logits(params):
            return workload.model_fn(params, batch, None, EVAL, None, False)[0]

        return jax.jit(function(logits)).trace(params)

    plain = traced().lower().compile()(params)
    workload._backend.fuses_attention = True
    with monkeypatch.context() as on_an_a100:
        on_an_a100.setattr(cudnn, "check_cudnn_version", lambda: 91000)
        on_an_a100.setattr(cudnn, "check_compute_capability", lambda version: float(version) <= 8)
        on_an_a100.setattr(cudnn, "is_cuda_compute_capability_equal", lambda v: v == "8.0")
        gradient = traced(lambda f: jax.grad(lambda params: f(params).sum()))
        program = gradient.lower(lowering_platforms=("cuda",)).as_text()
    assert "__cudnn$fmhaSoftmaxBackward" in program

    def without_cudnn(*arguments, usual=jax.nn.dot_product_attention, **keywords):
        return usual(*arguments, **keywords | {"implementation": "xla"})

    monkeypatch.setattr(jax.nn, "dot_product_attention", without_cudnn)
    fused = traced().lower().compile()(params)
    assert np.linalg.norm(fused - plain) < 0.02 * np.linalg.norm(plain)


def test_graphs_are_whole_wherever_a_hosts_shards_come_to_lie(framework):
    workload, _ = with_a_batch("ogbg", framework, size=16)
    stream = workload._train_stream(workload._source("train", ""), 16, 5)
    block, device_transfer = next(stream.blocks()), workload._train_transfer
    nodes = block["inputs/nodes"].shape[1]
    ends = ("inputs/senders", "inputs/receivers")
    misplaced = block | {name: (block[name] + nodes // 4) % nodes for name in ends}
    (batch,) = device_transfer.finish(device_transfer.send(misplaced))
    for name in ends:
        np.testing.assert_array_equal(batch[name], block[name][0])


@pytest.mark.slow
def test_jaxs_graph_network_gives_the_same_by_shards_as_on_one_list(monkeypatch):
    from algoperf.workloads.ogbg_gnn import jax as gnn

    workload, batch = with_a_batch("ogbg", "jax", size=16)
    params, _ = workload.init_model_fn(jax.random.PRNGKey(0))
    graphs = batch["inputs"]
    assert gnn.shard_count(*map(len, (graphs.nodes, graphs.edges, graphs.n_node))) == 4
    by_shards = jax.jit(lambda: workload._eval_logits(params, None, batch, None))()
    monkeypatch.setattr(gnn, "shard_count", lambda *_: 1)
    whole = jax.jit(lambda: workload._eval_logits(params, None, batch, None))()
    np.testing.assert_allclose(by_shards, whole, atol=1e-5)


def test_criteos_eval_finds_the_rows_that_training_does():
    workload, batch = with_a_batch("criteo1tb", "pytorch", size=64)
    model, _ = workload.init_model_fn(key(0))
    in_training = model(batch["inputs"])
    with torch.no_grad():
        assert torch.equal(model(batch["inputs"]), in_training)
