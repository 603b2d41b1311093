"""Tests torch_xla on four CPU devices, in an environment of its own."""

import json

import pytest

from tests import support
from tests.support import POINT, submission, write

pytestmark = pytest.mark.slow
FOUR = {"CPU_NUM_DEVICES": "4"}

WATCHED = """
    import json, torch
    from algoperf.algorithms.baselines.external_tuning import pytorch_nadamw_full_budget as base
    from algoperf.algorithms.baselines.external_tuning.pytorch_nadamw_full_budget import *
    from algoperf.pytorch_utils import pytorch_setup
    import torch_xla, torch_xla.debug.metrics as met
    assert pytorch_setup()[:3] == (False, 0, torch_xla.device())

    def init_optimizer_state(workload, model, *more):
        assert not hasattr(model, "module")
        model_fn = workload.model_fn
        def watched(params, batch, state, mode, *more, **options):
            spec_of = torch_xla._XLAC._get_xla_sharding_spec
            print("layout", json.dumps([mode.name, {k: spec_of(v) for k, v in batch.items()}]))
            return model_fn(params, batch, state, mode, *more, **options)
        workload.model_fn = watched
        return base.init_optimizer_state(workload, model, *more)

    def update_params(**arguments):
        print("compiles", met.counter_value("UncachedCompile") or 0)
        return base.update_params(**arguments)
"""
TILES = {"batch": "[4,1,1,1]", "spatial": "[1,1,2,2]", "batch,spatial": "[2,1,2,1]"}


def printed(result, word):
    lines = (line.partition(" ") for line in result.out.splitlines())
    return [json.loads(rest) for first, _, rest in lines if first == word]


@pytest.mark.parametrize(
    ("workload", "sharding"),
    [
        ("imagenet_resnet", "batch,spatial"),
        *(
            pytest.param(*case, marks=pytest.mark.full)
            for case in [
                ("imagenet_vit", "batch"),
                ("imagenet_vit", "spatial"),
                ("imagenet_vit", "batch,spatial"),
                ("imagenet_resnet", "batch"),
                ("imagenet_resnet", "spatial"),
            ]
        ),
    ],
)
def test_it_has_plain_pytorchs_losses_and_stops_compiling(
    run, imagenet, tmp_path, workload, sharding
):
    flags = {"workload": workload, "workload_config": {"tiny": True, "step_hint": 12}}
    flags |= {"data_dir": imagenet, "global_batch_size": 8, "eval_batch_size": 8}
    flags |= {"hparams": POINT | {"learning_rate": 0.001, "warmup_factor": 0.5}}
    flags |= {"max_global_steps": 9, "eval_every_steps": 4, "validation_only": True}
    plain = run(experiment_name="plain", **flags)
    result = run.in_new_process(
        submission_path=write(tmp_path / "watched.py", WATCHED),
        env=FOUR,
        **{"device": "xla", "spmd_sharding": sharding, "input_workers": 2, "transfer_threads": 4},
        **flags,
    )
    for key in ("loss", "validation/loss", "validation/accuracy"):
        actual, expected = (
            [row[key] for row in launch.rows("measurements.csv") if key in row]
            for launch in (result, plain)
        )
        assert len(actual) >= 4
        # torch_xla's running variance is the biased one, which shows in a batch of 8 x 1 x 1.
        has_batch_norm = (workload, key) == ("imagenet_resnet", "validation/loss")
        assert actual == pytest.approx(expected, abs=1e-3 if has_batch_norm else 2e-5)

    assert set(printed(result, "compiles")[3:]) == {result.json()["compiles"]}
    assert result.json()["host_fallbacks"] == {}
    assert "recompiling" not in result.err
    layouts = printed(result, "layout")
    assert [mode for mode, _ in layouts].count("EVAL") == 4 * 3  # The third of each is padded.
    for mode, batch in layouts:
        assert batch.pop("inputs").startswith(f"{{devices={TILES[sharding]}")
        assert ("weights" in batch) == (mode == "EVAL")
        assert all(layout.startswith("{devices=[4") for layout in batch.values())


def test_a_plain_submission_that_recompiles_and_falls_back_is_told(run, tmp_path):
    update = """
        model, mode = current_param_container, spec.ForwardPassMode.TRAIN
        logits, _ = workload.model_fn(model, batch, None, mode, rng, True)
        model.zero_grad()
        loss = torch.compile(workload.loss_fn)(batch["targets"], logits)["summed"]
        loss = loss.pow(1 + global_step / 10)
        loss.backward()
        optimizer_state.step()
        loss.item()
    """
    init = "return torch.optim.SGD(params.parameters(), 0.001)"
    flags = {"hparams": "{}", "max_global_steps": 8, "skip_evals": True, "precision": "bfloat16"}
    flags["workload_config"] = {"max_allowed_runtime_sec": 600}
    result = run.in_new_process(
        submission_path=submission(tmp_path / "s.py", "import torch", init=init, update=update),
        env=FOUR,
        **{"device": "xla", "xla_metrics_report": True, "trace_steps": "6:8", **flags},
    )
    assert result.err.count("The submission keeps recompiling") == 1
    assert result.json()["compiles"] >= 8
    assert result.json()["host_fallbacks"] == {"aten::_local_scalar_dense": 8}
    assert "8 x aten::_local_scalar_dense" in result.out
    assert "Metric: CompileTime" in (result.trial() / "logs/rank_0.log").read_text()
    assert list(result.trial().with_name("traces").rglob("*.xplane.pb"))


def test_a_launch_that_the_runtime_does_not_know_of_is_refused(run):
    refusal = run.as_ranks(2, expect=2, device="xla").err
    assert refusal.count("The launch has 2 process(es), but torch_xla finds 1.") == 1
    assert not run.root.exists()


@pytest.mark.full
@pytest.mark.parametrize(
    ("devices", "flags", "expected"),
    [
        (4, {"global_batch_size": 10}, "Batch size 10 does not divide among 4 devices"),
        (2, {"spmd_sharding": "spatial,batch"}, "needs a multiple of 4 devices, and there are 2"),
    ],
)
def test_what_does_not_divide_is_refused(run, devices, flags, expected):
    env = {"CPU_NUM_DEVICES": str(devices)}
    assert expected in run.in_new_process(expect=2, device="xla", env=env, **flags).err


@pytest.mark.full
def test_tied_weights_stay_tied_and_a_later_trial_is_marked_for_its_warm_cache(run, tmp_path):
    workload = write(
        tmp_path / "tied.py",
        """
        from algoperf.workloads import registry
        from algoperf.workloads.mlp import pytorch
        class Tied(pytorch.Workload):
            task = registry.TASKS["digits"]
            def build_model(self):
                model = super().build_model()
                model.twin = model.net.layer1.weight
                return model
        """,
    )
    path = submission(tmp_path / "s.py", init="assert params.twin is params.net.layer1.weight")
    space = support.write(tmp_path / "space.json", "[{}, {}]")
    flags = {"tuning_search_space": space, "num_tuning_trials": 2, "skip_evals": True}
    result = run.in_new_process(device="xla", workload=workload, submission_path=path, **flags)
    reasons = [" ".join(result.json(number=n)["unofficial"]) for n in (1, 2)]
    assert ["XLA keeps what it compiled" in text for text in reasons] == [False, True]
