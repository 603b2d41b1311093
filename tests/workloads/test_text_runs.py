"""Checks training and evaluation of the text workloads on prepared data."""

import importlib
import math

import jax
import numpy as np
import pytest
import torch

from algoperf.cli.main import main
from algoperf.compat.dropout import add_tuned_dropout, use_tuned_rates
from algoperf.hyperparameters import make_hyperparameters
from algoperf.spec import ForwardPassMode
from algoperf.workloads.wmt_transformer.buckets import Buckets, Ladder
from tests.data import raw_text
from tests.support import POINT, key, make_workload, to_numpy, write
from tests.workloads import promises
from tests.workloads.promises import assert_close, cases, first_batches, is_same

slow, full = pytest.mark.slow, pytest.mark.full
TRAIN, EVAL = ForwardPassMode.TRAIN, ForwardPassMode.EVAL
# The targets are out of reach.
CONFIGS = {
    "wmt": {"tiny": True, "validation_target_value": 101, "num_eval_train_examples": 12},
    "finewebedu_lm": {"tiny": True, "validation_target_value": 0, "num_eval_train_examples": 12},
}
METRICS = {"wmt": {"accuracy", "bleu", "loss"}, "finewebedu_lm": {"loss", "ppl"}}

FROM_SAVED = """
    import numpy as np
    from algoperf.algorithms.archived_paper_baselines.adamw.{framework}.submission import *

    def update_params(current_param_container, global_step, step=update_params, **arguments):
        params, saved = current_param_container, np.load({saved!r})
        if global_step == 0:
            {load}
        return step(current_param_container=params, global_step=global_step, **arguments)
"""
LOAD = {
    "pytorch": "[p.detach().copy_(torch.tensor(saved[name.removeprefix('module.')]))"
    " for name, p in params.named_parameters()]",
    "jax": "from jax import tree, tree_util; params = tree.map_with_path(lambda path, p: 0 * p"
    " + saved['params/' + tree_util.keystr(path, simple=True, separator='/')], params)",
}


def flags_for(name, data_dir, config=(), **other_flags):
    flags = {
        "workload": name,
        "workload_config": CONFIGS[name] | dict(config),
        "data_dir": data_dir,
    }
    flags |= {"global_batch_size": 8, "eval_batch_size": 8, "max_global_steps": 4}
    return flags | {"hparams": promises.STEADY_POINT} | other_flags


def from_half_learnt(run, name, framework, data_dir):
    """Returns flags for a few steps from a model whose translations end and are partly right.

    The model is trained once and loaded. Training it that far in each run would magnify the runs'
    differences in rounding.
    """
    # At these sizes, the search drops rows even with a compiler's coarse buckets.
    config = {"emb_dim": 32, "max_length": 64, "num_eval_train_examples": 70}
    flags = flags_for(name, data_dir, config if name == "wmt" else {}, framework=framework)
    flags |= {"eval_batch_size": 64}
    long = {"hparams": POINT, "max_global_steps": 50, "checkpoint_every_steps": 50}
    earlier = run(experiment_name="earlier", skip_evals=True, **flags | long)
    saved = earlier.trial() / "checkpoint_50" / "model.npz"
    text = FROM_SAVED.format(framework=framework, saved=str(saved), load=LOAD[framework])
    return flags | {"submission_path": write(run.root.with_name("s.py"), text)}


def assert_nearly_same(result, expected, tolerance=1e-4):
    actual_rows, expected_rows = (
        [{k: v for k, v in row.items() if "/" in k} for row in trial.rows()]
        for trial in (result, expected)
    )
    assert actual_rows == [pytest.approx(row, rel=tolerance) for row in expected_rows]


@pytest.mark.parametrize("split", ["train", "validation"])
@pytest.mark.parametrize("data", ["texts", pytest.param("real_texts", marks=slow)])
@pytest.mark.parametrize("name", raw_text.NAMES)
def test_both_frameworks_get_the_same_batches(name, data, split, request):
    folder, by_framework = request.getfixturevalue(data), []
    for framework in ("pytorch", "jax"):
        sizes = {"max_length": 256} if name == "wmt" else {"seq_len": 256}
        workload = make_workload(name, framework, folder, **sizes)
        queue = workload._build_input_queue(key(1), split, str(folder), 16)
        by_framework.append([next(queue) for _ in range(3)])
    np.testing.assert_equal(*jax.tree.map(to_numpy, by_framework))

    in_pytorch, in_jax = (batches[0] for batches in by_framework)
    assert {array.shape for array in in_pytorch.values()} == {(16, 256)}
    assert (in_pytorch["targets"].dtype, in_jax["targets"].dtype) == (torch.int64, np.int32)
    extra_entries = {"wmt": 5 if split == "train" else 1, "finewebedu_lm": split != "train"}[name]
    assert len(in_pytorch) == 2 + extra_entries


@pytest.mark.parametrize(
    "framework", [pytest.param("pytorch", marks=slow), pytest.param("jax", marks=full)]
)
@pytest.mark.parametrize("name", raw_text.NAMES)
@pytest.mark.usefixtures("quick_compiles")
def test_it_trains_on_real_text_and_reports_its_metrics(run, name, framework, real_texts):
    config = {"max_length": 48} if name == "wmt" else {}
    flags = flags_for(name, real_texts, config, framework=framework, max_global_steps=20)
    first, last = run(**flags).rows()
    for split in ("train", "validation", "test")[: 3 if name == "wmt" else 2]:
        metric_names = {
            k.partition("/")[2] for k, v in last.items() if k.startswith(split) and v > -1
        }
        assert metric_names - {"num_examples"} == METRICS[name]
    assert last["validation/loss"] < first["validation/loss"]
    if name == "finewebedu_lm":
        assert last["validation/ppl"] == pytest.approx(math.exp(last["validation/loss"]))


@pytest.mark.parametrize(
    "framework", [pytest.param("pytorch", marks=slow), pytest.param("jax", marks=full)]
)
def test_it_learns_real_pairs_by_heart(run, framework, real_pairs, tmp_path):
    pairs = [pair for pair in real_pairs if 30 < max(map(len, pair)) < 50][:8]
    raw_text.write_pairs(tmp_path / "wmt", train=pairs, validation=pairs, test=pairs)
    assert main(["data", "prepare", "--wmt", f"--data_dir={tmp_path}"]) == 0
    config = {"vocab_size": 256, "emb_dim": 64, "num_heads": 4, "mlp_dim": 64, "max_length": 48}
    config |= {"step_hint": 400, "validation_target_value": 90}
    flags = {
        "hparams": POINT | {"learning_rate": 0.005, "dropout_rate": 0},
        "validation_only": True,
    }
    flags |= {"max_global_steps": 400, "eval_every_steps": 40, "framework": framework}
    result = run(**flags_for("wmt", tmp_path, config, **flags))
    assert result.json()["status"] == "target_reached"
    assert result.rows()[0]["validation/bleu"] < 5 < 90 < result.rows()[-1]["validation/bleu"]


@pytest.fixture(scope="module")
def translator(texts):
    """Returns a PyTorch workload, and a model that has half learnt to translate."""
    sizes = {"emb_dim": 32, "max_length": 32}
    workload = make_workload("wmt", "pytorch", texts, tiny=True, **sizes)
    model, queue = (
        workload.init_model_fn(key(0))[0],
        workload._build_input_queue(key(0), "train", "", 8),
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for batch in (next(queue) for _ in range(100)):
        optimizer.zero_grad()
        workload.loss_fn(batch["targets"], model(batch), batch["weights"])["summed"].backward()
        optimizer.step()
    return workload, model


@slow
def test_neither_the_eval_batch_size_nor_cropping_shows_in_bleu(translator, monkeypatch):
    workload, model = translator

    def metrics(batch_size):
        return workload._eval_model_on_split("eval_train", 30, batch_size, model, None, key(0), "")

    results = [metrics(size) for size in (1, 7, 64)]
    monkeypatch.setattr(workload, "buckets", Buckets(rows=Ladder(1, 1), lengths=Ladder(1, 1)))
    assert results == [pytest.approx(expected := metrics(16), rel=1e-6)] * 3
    assert 5 < expected["bleu"] < 95


@pytest.mark.parametrize("framework", ["pytorch", pytest.param("jax", marks=full)])
def test_perplexity_is_that_of_all_tokens_for_any_eval_batch_size(framework, texts):
    workload, (batch,) = first_batches("finewebedu_lm", framework, texts, "eval_train", 1)
    params = workload.init_model_fn(key(0))[0]
    logits = to_numpy(workload.model_fn(params, batch, None, EVAL, key(0), False)[0])[:11]
    chances = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    right = np.take_along_axis(chances, to_numpy(batch["targets"])[:11, :, None], -1)
    for size in (1, 4, 64):
        metrics = workload._eval_model_on_split("eval_train", 11, size, params, None, key(0), "")
        assert metrics["ppl"] == pytest.approx(np.exp(-np.log(right).mean()), rel=1e-5)


@pytest.mark.parametrize("framework", ["pytorch", pytest.param("jax", marks=full)])
def test_dropout_acts_in_training_alone_and_on_attention_as_each_version_has_it(framework, texts):
    workload, (batch,) = first_batches("wmt", framework, texts, count=1)
    params, _ = workload.init_model_fn(key(0))

    def logits(mode, **rate):
        if framework == "pytorch":
            params.train()
        torch.manual_seed(0)
        return to_numpy(workload.model_fn(params, batch, None, mode, key(2), False, **rate)[0])

    assert is_same(logits(EVAL, dropout_rate=0.5), plain := logits(TRAIN, dropout_rate=0.0))
    assert is_same(usual := logits(TRAIN), logits(TRAIN, dropout_rate=0.1))
    assert not is_same(usual, plain)

    def as_in_v05(mode, **point):
        use_tuned_rates(workload, make_hyperparameters(point))
        return logits(mode)

    add_tuned_dropout(workload)
    assert is_same(as_in_v05(TRAIN, dropout_rate=0.0, aux_dropout_rate=0.0), plain)
    assert is_same(as_in_v05(EVAL, aux_dropout_rate=0.5), plain)
    assert not is_same(as_in_v05(TRAIN, dropout_rate=0.0), plain)
    # Since v0.6, only PyTorch drops attention weights.
    assert is_same(as_in_v05(TRAIN, aux_dropout_rate=0.1 * (framework == "pytorch")), usual)


@pytest.mark.parametrize(
    ("path", "name", "setting", "value"),
    [
        ("wmt.wmt_pytorch", "WmtWorkloadGLUTanH", "activation", "tanh"),
        ("wmt.wmt_jax", "WmtWorkloadPostLN", "pre_ln", False),
        ("wmt.wmt_jax", "WmtWorkloadAttentionTemp", "attention_temp", 4),
        ("finewebedu_lm.finewebedu_lm_pytorch", "LmWorkload", "num_train_examples", 8_749_870),
    ],
)
def test_the_references_paths_lead_to_the_classes(path, name, setting, value):
    module = importlib.import_module(f"algoperf.workloads.{path}.workload")
    assert getattr(getattr(module, name)(), setting) == value


@full
@pytest.mark.parametrize("name", [*raw_text.NAMES, "wmt_glu_tanh"])
def test_torch_compile_sees_one_graph_with_dropout_and_the_loss(name, texts):
    promises.assert_compiles_to_one_graph(name, texts)


@slow
@pytest.mark.parametrize("framework", ["pytorch", pytest.param("jax", marks=full)])
def test_micro_batches_weigh_each_token_alike(run, framework, texts):
    flags = flags_for("wmt", texts, framework=framework, validation_only=True)
    assert_close(run(micro_batches=4, **flags), run(experiment_name="whole", **flags), 1e-4)


@pytest.mark.parametrize(("name", "framework"), cases(raw_text.NAMES, [("wmt", "pytorch")]))
def test_two_ranks_have_the_metrics_of_one(run, name, framework, texts):
    flags = from_half_learnt(run, name, framework, texts)
    one_rank = run(experiment_name="one", **flags)
    assert_nearly_same(run.as_ranks(2, **flags), one_rank)
    assert 5 < one_rank.rows()[-1].get("validation/bleu", 50) < 99


@full
@pytest.mark.parametrize("name", raw_text.NAMES)
def test_xla_has_plain_pytorchs_metrics_from_a_few_programs(run, name, texts):
    flags = from_half_learnt(run, name, "pytorch", texts)
    result, plain = promises.on_xla_and_plain(run, flags, devices=4)
    assert_nearly_same(result, plain, 1e-3)
    assert result.json()["compiles"] < 25  # Those of wmt take far more steps of decoding.


@full
@pytest.mark.parametrize("name", raw_text.NAMES)
def test_a_pmap_submission_trains_as_on_one_device(run, name, texts):
    flags = flags_for(name, texts)
    assert_nearly_same(*promises.under_pmap_on_two_devices_and_one(run, flags, 0.1))


@pytest.mark.parametrize("name", raw_text.NAMES)
def test_a_resumed_trial_is_the_unbroken_one(run, name, texts):
    flags = flags_for(name, texts, hparams=POINT, validation_only=True)
    promises.assert_resumes_exactly(run, flags, at=13, steps=16)


@pytest.mark.parametrize(("name", "framework"), cases(raw_text.NAMES))
def test_a_killed_trial_resumes_exactly(run, name, framework, texts):
    flags = {"hparams": POINT | {"learning_rate": 0.001}, "framework": framework}
    promises.assert_survives_a_kill(run, flags_for(name, texts, **flags))


@pytest.mark.parametrize(("name", "framework"), cases(raw_text.NAMES))
@pytest.mark.usefixtures("quick_compiles")
def test_bfloat16_is_close_to_float32(run, name, framework, texts):
    in_float32, in_bfloat16 = promises.in_both_precisions(
        run, flags_for(name, texts, framework=framework)
    )
    assert 0 < abs(in_float32 - in_bfloat16) < 0.05
