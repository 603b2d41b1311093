"""Tests `algoperf estimate` against sizes that can be worked out by hand."""

import json

import pytest

from algoperf.diagnose.estimate.forecast import Forecaster
from tests import support
from tests.compat.old_styles import PMAP
from tests.diagnose.common import request
from tests.support import command, write

slow, full = pytest.mark.slow, pytest.mark.full
GIB = 1 << 30


def estimate(capsys, *arguments, expect=0):
    printed = command(capsys, "estimate", *arguments, "--json", expect=expect)
    return json.loads(printed.out)["workloads"]


@slow
def test_the_figures_of_a_small_model_are_those_worked_out_by_hand(capsys, framework):
    flags = f"--framework={framework}", "--workloads=mnist", "--global_batch_size=64"
    mnist = estimate(capsys, "nadamw", "--hardware=8xV100", *flags)["mnist"]
    first, second = 784 * 128, 128 * 10
    size = 4 * (first + 128 + second + 10) / GIB
    assert mnist["parameters_gib"] == pytest.approx(size)
    assert mnist["optimizer_state_gib"] == pytest.approx(2 * size, rel=1e-4)
    models = {"pytorch": 4, "jax": 3}[framework]
    assert mnist["checkpoint_gib"] == pytest.approx(models * size, rel=1e-4)
    assert mnist["disk_gib_per_trial"] == pytest.approx((60 / 10 + 1) * mnist["checkpoint_gib"])
    # The first layer needs no gradient for its inputs.
    assert mnist["flops_per_step"] == 2 * 64 * (2 * first + 3 * second)
    assert mnist["device_hours_per_trial"] == pytest.approx(8 * 60 / 3600)
    assert 4 * size < mnist["step_gib"] <= mnist["peak_gib"] < 0.1
    assert (mnist["fits"], mnist["device_gib"], mnist["caveats"]) == (True, 15.77, [])


@slow
def test_what_does_not_fit_gets_the_micro_batches_that_do(capsys):
    flags = "nadamw", "--workloads=fastmri", "--device_gib=3"
    fastmri = estimate(capsys, *flags, expect=1)["fastmri"]
    assert (fastmri["fits"], fastmri["device_gib"]) == (False, 3)
    assert fastmri["advice"].startswith("--micro_batches=2 would fit")
    assert "--eval_batch_size=128 or less" in fastmri["advice"]


@full
def test_the_advice_for_resnet_on_one_a100_is_what_those_flags_then_give(capsys):
    flags = "nadamw", "--workloads=imagenet_resnet", "--hardware=1xA100"
    resnet = estimate(capsys, *flags, expect=1)["imagenet_resnet"]
    assert (resnet["fits"], resnet["peak_gib"]) == (False, pytest.approx(83, rel=0.03))
    assert resnet["flops_per_step"] == pytest.approx(3 * 2 * 4.09e9 * 1024, rel=0.02)
    assert resnet["advice"].startswith("--micro_batches=4 would fit")
    in_parts = estimate(capsys, *flags, "--micro_batches=4")["imagenet_resnet"]
    assert f"with {in_parts['step_gib']:.1f} GiB" in resnet["advice"]


@slow
def test_a_state_that_is_too_large_is_named_and_others_are_still_estimated(capsys, tmp_path):
    path = write(
        tmp_path / "hoarder.py",
        """
        import torch
        from algoperf.training.pytorch import wrap

        class Hoarder(torch.optim.SGD):
            def step(self, closure=None):
                for p in self.param_groups[0]["params"]:
                    if "past" not in self.state[p]:
                        self.state[p]["past"] = torch.zeros(20, *p.shape, device="cuda")
                    if not p.grad.isfinite().all() or p.grad.isnan().any():
                        raise FloatingPointError
                    assert p.shape != (32, 1, 3, 3), "no U-Nets"
                super().step()

        submission = wrap(lambda params: Hoarder(params))
        """,
    )
    printed = command(capsys, "estimate", path, "--workloads=fastmri,criteo1tb,mnist", expect=1).out
    assert "criteo1tb does not fit. The state alone is too large" in printed
    assert (
        "fastmri could not be traced: AssertionError: no U-Nets (at hoarder.py, line 12)" in printed
    )
    assert "criteo1tb, mnist: hoarder.py, line 10, reads a value that had to be made up" in printed
    rows = {line.split()[0]: line.split() for line in reversed(printed.splitlines()) if line}
    assert [rows[name][-1] for name in ("fastmri", "criteo1tb", "mnist")] == [
        "unknown",
        "NO",
        "yes",
    ]
    assert float(rows["criteo1tb"][2]) == pytest.approx(20 * 2.01, rel=0.01)


OWN_STEP = """
    model, optimizer = current_param_container, optimizer_state["optimizer"]
    optimizer.zero_grad()
    mode = spec.ForwardPassMode.TRAIN
    logits, _ = workload.model_fn(model, batch, None, mode, rng, True)
    loss = workload.loss_fn(batch["targets"], logits)["summed"]
    loss.backward()
"""
ADAM = "torch.optim.Adam(params.parameters())"
# Each style has the code that makes the optimizer, the code for other state that is kept, the
# update, and the expected size of all that state as a multiple of the parameters'.
STYLES = {
    "a branch": (ADAM, "None", "if loss < 100: optimizer.step()", 2),
    "a guard": (ADAM, "None", "assert not loss > 100; optimizer.step()", 2),
    "a scaler": (
        ADAM,
        "torch.amp.GradScaler('cpu')",
        "kept.scale(loss); kept.step(optimizer); kept.update()",
        2,
    ),
    "an average": (ADAM, "copy.deepcopy(params.module)", "optimizer.step()", 3),
    "a copy of DDP": (
        ADAM,
        "copy.deepcopy(params)",
        "optimizer.step(); torch.cuda.synchronize()",
        4,
    ),
    "prodigy": ("prodigyopt.Prodigy(params.parameters())", "None", "optimizer.step()", 4),
}


@pytest.fixture(scope="module")
def forecaster():
    with Forecaster(request("pytorch", "mnist").devices) as forecaster:
        yield forecaster


def forecast_of(forecaster, folder, optimizer, kept, update):
    path = support.submission(
        folder / "s.py",
        "import copy, prodigyopt, torch",
        init=f'return {{"optimizer": {optimizer}, "kept": {kept}}}',
        update=f'{OWN_STEP}    kept = optimizer_state["kept"]\n    {update}',
    )
    trace_request = request("pytorch", "mnist", submission=path, tuning_ruleset="self")
    return forecaster.forecast(trace_request.settings)


@slow
@pytest.mark.parametrize("style", STYLES)
def test_a_value_that_had_to_be_made_up_hides_no_state(forecaster, tmp_path, style):
    *code, multiple = STYLES[style]
    forecast = forecast_of(forecaster, tmp_path, *code)
    assert forecast.error is None
    assert forecast.optimizer_state_gib == pytest.approx(
        multiple * forecast.parameters_gib, rel=0.01
    )


@slow
def test_a_step_that_a_made_up_value_leaves_without_an_update_gets_no_figure(forecaster, tmp_path):
    update = "if loss.item() > 2: optimizer.step()"
    forecast = forecast_of(forecaster, tmp_path, ADAM, "None", update)
    assert (forecast.fits, forecast.peak_gib) == (None, None)
    assert forecast.error.startswith("The step updated no parameter. s.py, line")


@full
def test_a_jax_update_outside_jit_is_not_taken_for_a_fused_one(capsys, tmp_path):
    path = support.submission(
        tmp_path / "s.py",
        "import jax",
        init="return jax.numpy.zeros(2**28)",
        update="optimizer_state = (optimizer_state + 1) * jax.numpy.sqrt(optimizer_state)",
    )
    mnist = estimate(capsys, path, "--workloads=mnist")["mnist"]
    assert mnist["step_gib"] == pytest.approx(4, rel=0.01)  # The old, two temporaries and the new.
    assert "not jitted as a whole" in mnist["caveats"][0]


@full
def test_a_submission_with_its_own_step_is_told_a_batch_size(capsys, tmp_path):
    path = support.submission(
        tmp_path / "s.py", update='batch["inputs"].new_empty(len(batch["inputs"]), 2**32)'
    )
    mnist = estimate(capsys, path, "--workloads=mnist", expect=1)["mnist"]
    assert mnist["advice"].startswith("A batch size of 8 would fit, with 32.0 GiB")


@full
def test_temporaries_that_no_batch_would_mend_are_named(capsys, tmp_path):
    path = support.submission(tmp_path / "s.py", update='batch["inputs"].new_empty(2**34)')
    mnist = estimate(capsys, path, "--workloads=mnist", expect=1)["mnist"]
    assert mnist["advice"].startswith("No smaller batch would fit")


@full
def test_shampoos_state_is_divided_among_the_ranks(capsys):
    flags = "shampoo", "--workloads=imagenet_vit", "--global_batch_size=8"
    one_rank, eight_ranks = (
        estimate(capsys, *flags, f"--device_count={count}")["imagenet_vit"] for count in (1, 8)
    )
    # The ranks get equal shares of the blocks by size, but a block's factors are not proportional
    # to its size, so the state shrinks by less than 8.
    assert 3 < one_rank["optimizer_state_gib"] / eight_ranks["optimizer_state_gib"] <= 8


@full
def test_jax_counts_a_sharded_state_once_and_a_state_that_is_not_donated_twice(capsys, tmp_path):
    path = support.submission(
        tmp_path / "s.py",
        """
        import jax
        from algoperf.jax_sharding_utils import get_batch_dim_sharding
        step = jax.jit(lambda state: state + 1)
        """,
        init="return jax.device_put(jax.numpy.zeros(2**30), get_batch_dim_sharding())",
        update="optimizer_state = step(optimizer_state); float(optimizer_state[0])",
    )
    mnist = estimate(capsys, path, "--workloads=mnist")["mnist"]
    assert mnist["optimizer_state_gib"] == 1
    assert mnist["step_gib"] == pytest.approx(2, rel=0.01)
    assert mnist["checkpoint_gib"] == pytest.approx(4, rel=0.01)
    assert "reads a value" in mnist["caveats"][0]


@full
def test_a_pmap_submission_holds_one_copy_on_each_device(capsys, tmp_path):
    point = '--hparams={"rate": 0.1, "dropout_rate": 0}'
    mnist = estimate(capsys, write(tmp_path / "s.py", PMAP), point, "--workloads=mnist")["mnist"]
    assert mnist["parameters_gib"] == pytest.approx(4 * 101_770 / GIB)


@full
@pytest.mark.parametrize("preset", ["4xA100", "8xV100"])
def test_the_baseline_fits_the_rules_hardware_with_a_plain_install(capsys, framework, preset):
    forecasts = estimate(capsys, "nadamw", f"--framework={framework}", f"--hardware={preset}")
    assert [f["fits"] for f in forecasts.values()] == [True] * (9 if preset == "4xA100" else 8)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nadamw", "--hardware=4xA10"], "There is no hardware '4xA10'; there are cpu, gpu"),
        (["nadamw", "--hardware=gpu"], "Pass --device_gib too"),
        (["nadamw", "--workloads=wmt,ogbh"], "Did you mean ogbg?"),
        (["nadamw", "--device_count=5000"], "at most 256"),
        (["nowhere/s.py"], "does not exist"),
    ],
)
def test_a_wrong_command_is_refused_before_anything_is_traced(capsys, arguments, words):
    refusal = command(capsys, "estimate", *arguments, expect=2).err
    assert words in refusal
    assert "Tracing" not in refusal
