"""Checks training and evaluation of Criteo, fastMRI and ogbg on prepared data."""

import importlib
import sys

import jax
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

from algoperf.data.pipeline.batches import micro_batches
from algoperf.spec import ForwardPassMode
from algoperf.workloads import registry
from tests.data import raw_tables
from tests.support import POINT, key, submission, to_numpy
from tests.workloads import promises
from tests.workloads.promises import assert_close, cases, first_batches, is_same

slow, full = pytest.mark.slow, pytest.mark.full
TRAIN, EVAL = ForwardPassMode.TRAIN, ForwardPassMode.EVAL
# The targets are out of reach, and ogbg's scored subset leaves some graphs out.
CONFIGS = {
    "criteo1tb": {"tiny": True, "validation_target_value": 0},
    "fastmri": {"tiny": True, "validation_target_value": 1},
    "ogbg": {"tiny": True, "validation_target_value": 1, "scored_batch_size": 16},
}


def flags_for(name, data_dir, **other_flags):
    flags = {"workload": name, "workload_config": CONFIGS[name], "data_dir": data_dir}
    flags |= {"global_batch_size": 16, "eval_batch_size": 8, "max_global_steps": 4}
    return flags | {"hparams": promises.STEADY_POINT} | other_flags


@pytest.mark.parametrize("split", ["train", "validation"])
@pytest.mark.parametrize(
    ("name", "data"),
    [*((name, "prepared") for name in raw_tables.NAMES), ("criteo1tb", "real"), ("ogbg", "real")],
)
def test_both_frameworks_get_the_same_batches(name, data, split, request):
    folder = request.getfixturevalue(data)
    in_pytorch, in_jax = (first_batches(name, f, folder, split)[1] for f in ("pytorch", "jax"))
    np.testing.assert_equal(jax.tree.map(to_numpy, in_pytorch), jax.tree.map(to_numpy, in_jax))
    if name == "ogbg":
        assert (in_pytorch[0]["weights"].dtype, in_jax[0]["weights"].dtype) == (
            torch.bool,
            np.float32,
        )
        assert in_pytorch[0]["inputs"].senders.dtype == torch.int64


@slow
@pytest.mark.parametrize("name", raw_tables.NAMES)
@pytest.mark.usefixtures("quick_compiles")
def test_it_trains_and_reports_its_metrics(run, name, framework, prepared):
    first, last = run(framework=framework, **flags_for(name, prepared)).rows()
    metrics = {"fastmri": {"ssim"}, "ogbg": {"accuracy", "mean_average_precision"}}.get(name, set())
    for split in ("train", "validation", "test"):
        metric_names = {
            k.partition("/")[2] for k, v in last.items() if k.startswith(split) and v > -1
        }
        assert metric_names - {"num_examples"} == {"loss", *metrics}
    assert last["train/loss"] < first["train/loss"]


@full
def test_it_learns_real_clicks_by_heart(run, framework, real):
    flags = {"hparams": POINT, "max_global_steps": 300, "eval_every_steps": 300}
    flags["global_batch_size"] = 20  # It leaves no remainder, which would never be seen.
    last = run(framework=framework, **flags_for("criteo1tb", real, **flags)).rows()[-1]
    assert last["train/loss"] < 0.1 < last["validation/loss"]


@full
def test_real_molecules_are_learnt_to_well_above_chance(run, framework, real):
    config = {"latent_dim": 32, "hidden_dims": [32], "num_message_passing_steps": 2}
    config |= {"step_hint": 1500, "validation_target_value": 1}
    flags = {"workload_config": config, "global_batch_size": 64, "eval_batch_size": 256}
    flags |= {"max_global_steps": 1500, "eval_every_steps": 1500}
    flags["hparams"] = POINT | {"learning_rate": 0.005, "warmup_factor": 0.05, "dropout_rate": 0}
    last = run(framework=framework, **flags_for("ogbg", real, **flags)).rows()[-1]
    # By chance it would be the share of positives: 0.40 in train, and 0.53 in test.
    assert last["train/mean_average_precision"] > 0.7
    assert last["test/mean_average_precision"] > 0.68


@pytest.mark.parametrize("framework", ["pytorch", pytest.param("jax", marks=full)])
@pytest.mark.parametrize("name", [*raw_tables.NAMES, "criteo1tb_resnet"])
@pytest.mark.usefixtures("quick_compiles")
def test_dropout_acts_in_training_alone_and_has_its_default(name, framework, prepared):
    workload, (batch,) = first_batches(name, framework, prepared, count=1)
    params, _ = workload.init_model_fn(key(0))

    def logits(mode, **rate):
        def forward(rate):
            return workload.model_fn(params, batch, None, mode, key(2), False, **rate)[0]

        torch.manual_seed(0)
        return to_numpy((jax.jit(forward) if framework == "jax" else forward)(rate))

    assert is_same(logits(EVAL, dropout_rate=0.5), plain := logits(TRAIN, dropout_rate=0.0))
    assert not is_same(logits(TRAIN, dropout_rate=0.5), plain)
    assert is_same(logits(TRAIN), logits(TRAIN, dropout_rate=0.1 if name == "ogbg" else 0.0))


@pytest.mark.parametrize("framework", ["pytorch", pytest.param("jax", marks=full)])
def test_the_unet_drops_whole_channels(framework):
    module = importlib.import_module(f"algoperf.workloads.fastmri_unet.{framework}")
    config, noise = (
        registry.TASKS["fastmri"].model,
        np.random.default_rng(0).normal(size=(8, 1, 6, 6)),
    )
    if framework == "pytorch":
        outputs = to_numpy(module.ConvBlock(config, 1, 32)(torch.tensor(noise).float(), 0.5))
    else:
        arguments = noise.transpose(0, 2, 3, 1), module.Pass(dropout_rate=0.5)
        outputs = module.ConvBlock(config, 32).init_with_output(key(0), *arguments)[0]
        outputs = np.transpose(outputs, (0, 3, 1, 2))
    dropped = (outputs == 0).mean((2, 3))
    assert set(np.unique(dropped).tolist()) == {0, 1}
    assert 0.3 < dropped.mean() < 0.7


@full
@pytest.mark.parametrize("name", [*raw_tables.NAMES, "criteo1tb_resnet"])
def test_torch_compile_sees_one_graph_with_dropout_and_the_loss(name, prepared):
    promises.assert_compiles_to_one_graph(name, prepared)


def test_micro_batches_of_graphs_give_the_whole_batchs_logits(prepared):
    workload, (batch,) = first_batches("ogbg", "pytorch", prepared, count=1)
    model, parts = workload.init_model_fn(key(0))[0], micro_batches(batch, 2, tree_map)
    part_logits = [model(tree_map(lambda stack, n=n: stack[n], parts)["inputs"]) for n in (0, 1)]
    torch.testing.assert_close(torch.cat(part_logits), model(batch["inputs"]))


def test_micro_batches_must_be_whole_shards(run, prepared):
    refusal = run(micro_batches=8, expect=2, **flags_for("ogbg", prepared)).err
    assert "does not divide the 4 shards" in refusal


@slow
@pytest.mark.usefixtures("quick_compiles")
def test_a_submission_that_uses_jraph_gets_its_tuple(run, prepared, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "jraph", raising=False)
    update = """
        import jraph
        assert isinstance(graphs := batch["inputs"], jraph.GraphsTuple)
        assert sum(len(graph.nodes) for graph in jraph.unbatch_np(graphs)) == len(graphs.nodes)
    """
    flags = {"submission_path": submission(tmp_path / "s.py", update=update), "hparams": {}}
    result = run(framework="jax", skip_evals=True, **flags_for("ogbg", prepared, **flags))
    assert result.json()["status"] == "step_limit"


@full
def test_a_pmap_submission_trains_on_graphs_as_on_one_device(run, prepared):
    assert_close(*promises.under_pmap_on_two_devices_and_one(run, flags_for("ogbg", prepared), 0.1))


@pytest.mark.parametrize(("name", "framework"), cases(raw_tables.NAMES, [("ogbg", "pytorch")]))
def test_two_ranks_have_the_losses_and_metrics_of_one(run, name, framework, prepared):
    flags = flags_for(name, prepared, framework=framework)
    one_rank = run(experiment_name="one", **flags)
    assert_close(run.as_ranks(2, **flags), one_rank)
    assert (
        one_rank.rows()[0]["validation/num_examples"]
        == {"criteo1tb": 22, "fastmri": 10, "ogbg": 12}[name]
    )


@pytest.mark.parametrize(("name", "framework"), cases(raw_tables.NAMES, frameworks=["pytorch"]))
def test_xla_has_plain_pytorchs_losses_and_metrics(run, name, framework, prepared):
    assert_close(*promises.on_xla_and_plain(run, flags_for(name, prepared), devices=4), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", raw_tables.NAMES)
def test_a_resumed_trial_is_the_unbroken_one(run, name, prepared):
    flags = flags_for(name, prepared, hparams=POINT | {"dropout_rate": 0.1})
    promises.assert_resumes_exactly(run, flags, at=7, steps=9)


@pytest.mark.parametrize(("name", "framework"), cases(raw_tables.NAMES))
def test_a_killed_trial_resumes_exactly(run, name, framework, prepared):
    flags = {"hparams": promises.STEADY_POINT | {"dropout_rate": 0.1}, "framework": framework}
    promises.assert_survives_a_kill(run, flags_for(name, prepared, **flags))


@pytest.mark.parametrize(("name", "framework"), cases(raw_tables.NAMES))
@pytest.mark.usefixtures("quick_compiles")
def test_bfloat16_is_close_to_float32(run, name, framework, prepared):
    in_float32, in_bfloat16 = promises.in_both_precisions(
        run, flags_for(name, prepared, framework=framework)
    )
    assert 0 < abs(in_float32 - in_bfloat16) < 0.05
