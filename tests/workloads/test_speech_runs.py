"""Checks training and evaluation of the speech workloads."""

import functools
import importlib

import jax
import numpy as np
import pytest
import torch

from algoperf.spec import ForwardPassMode
from algoperf.workloads import workloads
from tests.data import raw_speech
from tests.data.raw_speech import MODELS, WHOLE
from tests.data.raw_tables import prepare
from tests.support import POINT, key, make_workload, submission, to_numpy
from tests.workloads import promises
from tests.workloads.promises import assert_close, cases, is_same

slow, full = pytest.mark.slow, pytest.mark.full
TRAIN, EVAL = ForwardPassMode.TRAIN, ForwardPassMode.EVAL
CONFORMER, DEEPSPEECH = MODELS
STEADY = WHOLE | {"use_specaug": False, "validation_target_value": 0}  # Nothing in it is random.


def flags_for(name, data_dir, **other_flags):
    flags = {"workload": name, "workload_config": STEADY, "data_dir": data_dir}
    flags |= {"global_batch_size": 4, "eval_batch_size": 4, "max_global_steps": 4}
    return flags | {"hparams": promises.STEADY_POINT} | other_flags


IN_PYTORCH = [(name, "pytorch") for name in MODELS]


def started(name, framework, data_dir, split="train", **config):
    workload = make_workload(name, framework, data_dir, **WHOLE | config)
    return workload, next(workload._build_input_queue(key(1), split, str(data_dir), 4))


@pytest.mark.parametrize("data", ["spoken", pytest.param("real_speech", marks=slow)])
@pytest.mark.parametrize("split", ["train", "validation"])
def test_both_frameworks_get_the_same_pairs_of_floats(split, data, request):
    folder, size = request.getfixturevalue(data), {"max_samples": 320_000, "max_tokens": 256}
    batches = [started(CONFORMER, f, folder, split, **size)[1] for f in ("pytorch", "jax")]
    in_pytorch, in_jax = jax.tree.map(to_numpy, batches)
    np.testing.assert_equal(in_pytorch, in_jax)
    assert {array.dtype.name for array in jax.tree.leaves([in_pytorch, in_jax])} == {"float32"}
    assert in_pytorch.keys() - {"inputs", "targets"} == (set() if split == "train" else {"weights"})
    for values, paddings in (in_pytorch["inputs"], in_pytorch["targets"]):
        assert values.shape == paddings.shape
        assert not values[paddings == 1].any()
        assert (np.diff(paddings) >= 0).all()
    assert in_pytorch["targets"][0][in_pytorch["targets"][1] == 0].all()
    assert (in_pytorch["inputs"][0].shape == (4, 320_000)) == (split == "train")


@pytest.mark.parametrize(("name", "framework"), cases(MODELS, IN_PYTORCH, mark=()))
@pytest.mark.usefixtures("quick_compiles")
def test_neither_cropping_nor_the_batch_size_shows_in_the_metrics(name, framework, spoken):
    def metrics(batch_size, buckets):
        sizes = {"eval_length_buckets": buckets, "vocab_size": 32}
        workload = make_workload(name, framework, spoken, **WHOLE | sizes)
        model = workload.init_model_fn(key(0))
        return workload.eval_model(batch_size, *model, key(0), "", None, 0, validation_only=True)

    plain = metrics(14, 1)
    assert plain["validation/wer"] != plain["validation/textbook_wer"]
    for batch_size in (1, 4) if framework == "pytorch" else (4,):
        assert metrics(batch_size, 40) == pytest.approx(plain, rel=1e-6)


def test_an_eval_batch_keeps_one_output_of_padding_and_under_a_bucket_more(spoken):
    workload = make_workload(CONFORMER, "pytorch", spoken, **WHOLE | {"eval_length_buckets": 20})
    queue = workload._build_input_queue(key(0), "validation", "", 2)
    for _ in range(9):
        paddings = next(queue)["inputs"][1]
        assert 640 <= paddings.sum(1).min() < 640 + 1280


@pytest.mark.parametrize(("name", "framework"), cases(MODELS, IN_PYTORCH, mark=()))
@pytest.mark.usefixtures("quick_compiles")
def test_dropout_and_spec_augment_act_in_training_alone(name, framework, spoken):
    def logits(mode, aux=None, use_specaug=False, **rate):
        workload, batch = started(name, framework, spoken, use_specaug=use_specaug)
        params, state = workload.init_model_fn(key(0))  # It seeds PyTorch's generator too.
        workload.aux_dropout_rate = aux
        (values, _), _ = workload.model_fn(params, batch, state, mode, key(2), False, **rate)
        return to_numpy(values)

    plain = logits(TRAIN, dropout_rate=0.0)
    assert is_same(logits(EVAL, 0.5, True, dropout_rate=0.5), logits(EVAL, dropout_rate=0.0))
    assert is_same(logits(TRAIN), logits(TRAIN, dropout_rate=0.1))
    assert is_same(logits(TRAIN, aux=0.0, dropout_rate=0.0), plain)
    assert not is_same(logits(TRAIN, use_specaug=True, dropout_rate=0.0), plain)
    assert not is_same(logits(TRAIN, aux=0.5, dropout_rate=0.0), plain)
    assert not is_same(logits(TRAIN, aux=0.0, dropout_rate=0.5), plain)


@pytest.mark.parametrize(
    ("framework", "aux", "dropout_rate", "expected"),
    [
        ("pytorch", None, 0.3, [0.3] * 5),
        ("pytorch", 0.2, 0.3, [0.2, 0.3, 0.3, 0.3, 0.3]),
        ("pytorch", 0.2, None, [0.2, 0.1, 0.1, 0.1]),
        pytest.param("jax", None, 0.3, [0.3] * 7, marks=full),
        pytest.param("jax", 0.2, 0.3, [0.2, 0.3, 0.3, 0.3], marks=full),
    ],
)
@pytest.mark.usefixtures("quick_compiles")
def test_the_conformer_has_each_versions_dropout(
    framework, aux, dropout_rate, expected, spoken, monkeypatch
):
    def dropout(*arguments):
        rates.append(arguments[-1])
        return arguments[-2]

    rates, (workload, batch) = [], started(CONFORMER, framework, spoken)
    monkeypatch.setattr(f"algoperf.workloads.librispeech_conformer.{framework}.dropout", dropout)
    params, state = workload.init_model_fn(key(0))
    workload.aux_dropout_rate = aux
    workload.model_fn(params, batch, state, TRAIN, key(0), True, dropout_rate=dropout_rate)
    assert list(filter(None, rates)) == expected


def test_under_v05_the_second_rate_is_a_hyperparameter(run, tmp_path):
    path = submission(tmp_path / "s.py", update="print(workload.dropout_rates(None)[1])")
    flags = {"workload": DEEPSPEECH, "workload_config": "tiny", "fake_data": True, "rules": "0.5"}
    flags |= {"submission_path": path, "hparams": {"aux_dropout_rate": 0.25}, "skip_evals": True}
    assert run(**flags).out.startswith("0.25\n")


@pytest.mark.parametrize(("name", "framework"), cases(MODELS, IN_PYTORCH, mark=()))
@pytest.mark.usefixtures("quick_compiles")
def test_running_statistics_move_only_when_asked(name, framework, spoken):
    workload, batch = started(name, framework, spoken, use_specaug=False)
    params, state = workload.init_model_fn(key(0))

    def forward(update):
        logits, new = workload.model_fn(params, batch, state, TRAIN, key(0), update, dropout_rate=0)
        statistics = jax.tree.leaves(new) if framework == "jax" else params.buffers()
        return to_numpy(logits[0]), [to_numpy(array).tolist() for array in statistics]

    (logits, before), (_, unmoved), (same_logits, moved) = map(forward, (False, False, True))
    np.testing.assert_equal(logits, same_logits)
    assert before == unmoved != moved
    assert framework == "pytorch" or before == [x.tolist() for x in jax.tree.leaves(state)]


def test_the_references_classes_take_their_arguments(spoken, tmp_path):
    path = "algoperf.workloads.librispeech_deepspeech.librispeech_pytorch.workload"
    module = importlib.import_module(path)
    tanh = module.LibriSpeechDeepSpeechTanhWorkload(
        tokenizer_vocab_path=str(tmp_path / "absent"), use_specaug=False
    )
    assert isinstance(tanh, module.LibriSpeechDeepSpeechWorkload)
    assert (tanh.use_tanh, tanh.use_specaug, tanh.num_eval_train_examples) == (True, False, 5376)
    with pytest.raises(Exception, match="absent does not exist"):
        tanh._build_input_queue(key(0), "train", str(spoken), 2)
    entry = workloads.WORKLOADS["librispeech_conformer_gelu"]
    assert entry["workload_path"] == "librispeech_conformer/librispeech"


@pytest.mark.parametrize(("name", "framework"), cases(MODELS, IN_PYTORCH))
@pytest.mark.usefixtures("quick_compiles")
def test_it_trains_and_reports_its_metrics(run, name, framework, spoken):
    flags = flags_for(name, spoken, framework=framework, eval_batch_size=32, hparams=POINT)
    first, last = run(**flags | {"workload_config": WHOLE, "validation_only": True}).rows()
    metric_names = {name.removeprefix("validation/") for name in last if "/" in name}
    assert metric_names == {"ctc_loss", "wer", "textbook_wer", "num_examples"}
    assert last["validation/ctc_loss"] < first["validation/ctc_loss"]


@pytest.mark.parametrize(("name", "framework"), cases(MODELS))
def test_it_learns_real_clips_by_heart(run, name, framework, tmp_path, monkeypatch):
    # At the benchmark's momentum, the running statistics would need thousands of steps more.
    monkeypatch.setattr(
        f"algoperf.workloads.common.speech.layers.{framework}.BATCH_NORM_MOMENTUM", 0.1
    )
    folder = prepare("librispeech", raw_speech.write_real(tmp_path / "raw", "3752"), tmp_path)
    config = STEADY | {"max_samples": 80_000, "max_tokens": 32, "encoder_dim": 32}
    config |= {"step_hint": 1000, "validation_target_value": 0.05}
    flags = {"workload_config": config, "global_batch_size": 3, "max_global_steps": 1000}
    flags |= {
        "hparams": POINT | {"dropout_rate": 0, "warmup_factor": 0.01},
        "eval_every_steps": 50,
    }
    rows = run(**flags_for(name, folder, framework=framework, validation_only=True, **flags)).rows()
    assert max(rows[-1]["validation/wer"], rows[-1]["validation/textbook_wer"]) < 0.1
    assert rows[0]["validation/textbook_wer"] > 0.9


@pytest.mark.parametrize(
    ("name", "framework"),
    [
        case
        for case in cases(MODELS, [(DEEPSPEECH, "pytorch")])
        if case.values != (CONFORMER, "pytorch")
    ],
)
def test_two_ranks_have_the_losses_and_metrics_of_one(run, name, framework, spoken):
    flags = flags_for(name, spoken, framework=framework)
    assert_close(run.as_ranks(2, **flags), run(experiment_name="one", **flags), 1e-3)


@full
def test_each_rank_of_the_conformer_normalises_alone_and_keeps_the_mean(run, spoken, tmp_path):
    update = """
        layer = current_param_container.module.conformers[0].conv.bn
        seen, before = [], layer.running_mean.clone()
        hook = layer.register_forward_hook(lambda _, inputs, y: seen.extend([*inputs, y]))
        with torch.no_grad():
            mode = spec.ForwardPassMode.TRAIN
            workload.model_fn(current_param_container, batch, None, mode, rng, True)
        hook.remove()
        x, valid, y = seen
        assert y.sum((0, 1)).abs().max() < 1e-3
        torch.distributed.all_reduce(means := (x * valid).sum((0, 1)) / valid.sum())
        expected = 0.999 * before + 0.001 * means / 2
        torch.testing.assert_close(layer.running_mean, expected, rtol=1e-4, atol=1e-8)
    """
    path = submission(tmp_path / "s.py", "import torch", update=update)
    result = run.as_ranks(2, **flags_for(CONFORMER, spoken, submission_path=path, hparams={}))
    assert result.json()["status"] == "step_limit"


@full
def test_the_conformer_is_judged_alike_on_one_rank_and_on_two(run, spoken, tmp_path):
    flags = flags_for(CONFORMER, spoken, submission_path=submission(tmp_path / "s.py"), hparams={})
    assert_close(run.as_ranks(2, **flags), run(experiment_name="one", **flags))


@full
def test_under_pmap_deepspeech_normalises_over_all_devices(run, spoken):
    flags = flags_for(DEEPSPEECH, spoken, validation_only=True)
    assert_close(*promises.under_pmap_on_two_devices_and_one(run, flags, 0.001), 1e-3)


@pytest.mark.parametrize(("name", "framework"), cases(MODELS, frameworks=["pytorch"]))
def test_xla_has_plain_pytorchs_losses_and_metrics(run, name, framework, spoken):
    config = STEADY | {"max_samples": 12_800, "max_tokens": 6}
    flags = flags_for(name, spoken, workload_config=config, max_global_steps=8)
    result, plain = promises.on_xla_and_plain(run, flags, devices=2)
    assert_close(result, plain, 1e-3)
    assert "keeps recompiling" not in result.err


@pytest.mark.parametrize(("name", "framework"), cases(MODELS, frameworks=["pytorch"]))
def test_a_compiled_model_has_the_plain_ones_losses(run, name, framework, spoken):
    flags = flags_for(name, spoken, validation_only=True)
    compiled = run.in_new_process(torch_compile=True, **flags)
    assert_close(compiled, run(experiment_name="plain", **flags), 1e-3)


@full
def test_torch_compile_sees_the_conformer_as_one_graph(spoken):
    workload, batch = started(CONFORMER, "pytorch", spoken)
    model = torch.compile(workload.init_model_fn(key(0))[0], fullgraph=True, backend="aot_eager")
    logits, _ = model(batch["inputs"], *torch.tensor([0.1, 0.2, 0.3]))
    assert logits.isfinite().all()


@pytest.mark.parametrize(
    ("name", "framework"), cases(MODELS, [(CONFORMER, "pytorch")], ["pytorch"])
)
def test_a_resumed_trial_is_the_unbroken_one(run, name, framework, spoken):
    flags = flags_for(name, spoken, hparams=POINT, workload_config=WHOLE)
    promises.assert_resumes_exactly(run, flags, at=7, steps=9)


@pytest.mark.parametrize(("name", "framework"), cases(MODELS))
def test_a_killed_trial_resumes_exactly(run, name, framework, spoken):
    flags = {"hparams": POINT, "workload_config": "tiny", "stop_at_target": False}
    promises.assert_survives_a_kill(run, flags_for(name, spoken, framework=framework, **flags))


@full
def test_two_ranks_of_the_conformer_resume_exactly(run, spoken):
    flags = flags_for(CONFORMER, spoken, hparams=POINT, workload_config=WHOLE)
    promises.assert_resumes_exactly(functools.partial(run.as_ranks, 2), flags, at=4, steps=9)


@pytest.mark.parametrize(
    "framework", [pytest.param("pytorch", marks=slow), pytest.param("jax", marks=full)]
)
def test_micro_batches_have_the_whole_batchs_losses(run, framework, spoken):
    name = "librispeech_deepspeech_norm_and_spec_aug"  # It has no batch norm.
    flags = flags_for(name, spoken, framework=framework, validation_only=True, eval_batch_size=16)
    assert_close(run(micro_batches=2, **flags), run(experiment_name="whole", **flags), 1e-3)


@pytest.mark.parametrize(("name", "framework"), cases(MODELS))
@pytest.mark.usefixtures("quick_compiles")
def test_bfloat16_is_close_to_float32(run, name, framework, spoken):
    flags = flags_for(name, spoken, framework=framework, eval_batch_size=16)
    in_float32, in_bfloat16 = promises.in_both_precisions(run, flags, "validation/ctc_loss")
    assert 0 < abs(in_float32 / in_bfloat16 - 1) < 0.01
