"""`algoperf conformance` says inside, outside or unknown, and only with cause."""

import json
import shutil

import numpy as np
import pytest
from absl import logging
from PIL import Image

from algoperf import rules
from algoperf.conformance import bands, figures
from algoperf.conformance.live import LiveCheck
from algoperf.conformance.verdicts import check_trials
from algoperf.suites import built_in
from tests import support
from tests.conformance import logs
from tests.conformance.logs import POINTS


@pytest.fixture
def check(capsys):
    """Returns a function that checks a folder's one trial, and that it gets this verdict."""

    def check(folder, verdict, *flags):
        status = int(verdict == "outside")
        printed = support.command(capsys, "conformance", folder, "--json", *flags, expect=status)
        (trial,) = json.loads(printed.out)["trials"]
        assert trial["verdict"] == verdict, trial
        return trial | {"text": " ".join([trial["reason"], *trial["notes"]])}

    return check


def from_step(first, factor, last=np.inf):
    return lambda steps: np.where((steps >= first) & (steps < last), factor, 1)


@pytest.mark.parametrize(
    "steps",
    [range(0, 20_001, 100), [*range(100), *range(100, 20_101, 500)], range(0, 20_000, 7)],
    ids=["jax", "pytorch", "odd"],
)
def test_a_true_run_is_inside_however_often_it_logs(check, tmp_path, steps):
    logs.reference_trial(tmp_path, point=4, steps=steps)
    trial = check(tmp_path, "inside")
    assert (trial["path"], trial["point"], trial["bands"]) == ("study_0/wmt_jax/trial_1", 4, "0.6")


@pytest.mark.parametrize(
    ("signal", "factor", "words"),
    [
        ("loss", 1.5, "training loss is too high from step 6,000, where it is 1.5 times"),
        ("grad_norm", 0.1, "gradient norm is too low from step 6,000, where it is 0.1 times"),
        ("validation", 0, "validation metric is too low from step 7,500"),
        ("loss", np.nan, "step 6,000"),
    ],
)
def test_a_departure_is_outside_from_its_step(check, tmp_path, signal, factor, words):
    logs.reference_trial(tmp_path, **{signal: from_step(6000, factor)})
    trial = check(tmp_path, "outside")
    assert words in trial["reason"]
    assert trial["outside_from_step"] == (7500 if signal == "validation" else 6000)
    assert "precision" in trial["notes"][0]


def test_a_spike_decides_nothing_but_nan_does_at_once(check, tmp_path):
    logs.reference_trial(tmp_path, loss=from_step(6000, 3, last=7500))
    check(tmp_path, "inside")
    logs.reference_trial(tmp_path, steps=[0, 100], evals=(), loss=from_step(100, np.nan))
    assert check(tmp_path, "outside")["outside_from_step"] == 100


@pytest.mark.parametrize(
    ("curves", "verdict"),
    [
        ({"loss": from_step(19_000, np.inf)}, "outside"),
        ({"loss": from_step(20_000, np.inf)}, "inside"),  # One batch that CTC cannot align.
        ({"validation": from_step(20_000, np.nan), "steps": ()}, "outside"),
    ],
)
def test_a_divergence_is_outside_even_beyond_the_bands(check, tmp_path, curves, verdict):
    logs.reference_trial(tmp_path, "criteo1tb", evals=range(500, 20_001, 500), **curves)
    assert ("is not finite" in check(tmp_path, verdict)["reason"]) is (verdict == "outside")


@pytest.mark.parametrize("steps", [(), [0], [0, 100, 200], range(0, 901, 100), [0, 5000, 9000]])
def test_too_little_evidence_is_never_inside(check, tmp_path, steps):
    logs.reference_trial(tmp_path, "imagenet_resnet", steps=steps, evals=[1])
    assert "too little" in check(tmp_path, "unknown")["reason"]


def test_a_known_difference_makes_a_small_departure_unknown(check, tmp_path):
    folder = logs.reference_trial(tmp_path, "imagenet_resnet", loss=from_step(6000, 0.9)).parent
    check(tmp_path, "outside")
    folder = folder.rename(folder.with_name("imagenet_resnet_pytorch"))
    assert "images are cropped" in check(tmp_path, "unknown")["text"]
    logs.write_curves(folder / "trial_1", "imagenet_resnet", loss=from_step(6000, 0.7))
    check(tmp_path, "outside")


def test_inside_says_what_it_does_not_cover(check, tmp_path):
    logs.reference_trial(tmp_path / "a", "criteo1tb", evals=())
    text = check(tmp_path / "a", "inside")["text"]
    for words in ("check is weak", "validation metric has too few", "beyond the end of the bands"):
        assert words in text
    logs.reference_trial(tmp_path / "b", "imagenet_vit")
    assert "rescaled from rules 0.5" in check(tmp_path / "b", "inside")["text"]


def test_a_mislabelled_run_is_outside_and_its_true_point_is_named(check, tmp_path):
    logs.write_json(logs.reference_trial(tmp_path, point=5), hparams=POINTS[2])
    assert "inside the bands of point 5" in check(tmp_path, "outside")["text"]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"hparams": POINTS[0] | {"learning_rate": 0.002}}, "none of the baseline's"),
        ({"hparams": POINTS[0] | {"grad_clip": 0.5}}, "none of the baseline's"),
        ({"hparams": POINTS[0] | {"beta2": "high"}}, "none of the baseline's"),
        ({"hparams": POINTS[0] | {"beta2": 10**400}}, "none of the baseline's"),
        ({"hparams": [1]}, "file that is not used"),
        ({"flags_0": {"submission_path": "jax_nadamw_target_setting.py"}}, "--assume_baseline"),
        (
            {"flags_0": {"submission_path": logs.BASELINE_FILE, "workload": "wmt_post_ln"}},
            "says that the workload is wmt_post_ln",
        ),
        ({"meta_data_0": {"workload.step_hint": 1000}}, "step hint is 1,000"),
        ({"meta_data_0": {"global_batch_size": 64}}, "batch size is 64, not 128"),
    ],
)
def test_another_experiment_is_unknown(check, tmp_path, files, words):
    logs.write_json(logs.reference_trial(tmp_path), **files)
    assert words in check(tmp_path, "unknown")["reason"]


@pytest.mark.parametrize("workload", ["finewebedu_lm", "wmt_post_ln", "mnist"])
def test_a_workload_without_published_runs_is_unknown(check, tmp_path, workload):
    logs.reference_trial(tmp_path).parent.rename(tmp_path / "study_0" / f"{workload}_jax")
    assert "No curves" in check(tmp_path, "unknown")["reason"]


@pytest.mark.parametrize("version", ["0.5", "0.6"])
def test_bare_logs_are_known_by_their_folders(check, tmp_path, version):
    place = "study_3/ogbg_jax/trial_2"
    logs.write_curves(tmp_path / "baseline" / place, "ogbg", 2, version)
    trial = check(tmp_path / "baseline" / place, "inside")
    assert (trial["point"], trial["bands"]) == (2, version)
    assert "from the trial's number" in trial["text"]

    (tmp_path / "baseline").rename(tmp_path / "shampoo")
    check(tmp_path, "unknown")
    check(tmp_path, "inside", "--assume_baseline")


def test_bare_logs_get_the_bands_that_reach_their_end(check, tmp_path):
    folder = tmp_path / "baseline/study_0/librispeech_conformer_jax/trial_1"
    logs.write_curves(folder, "librispeech_conformer", 1, "0.5", (), range(1800, 70_000, 1800))
    assert check(tmp_path, "inside")["compared_to_step"] > 60_000


def test_the_self_tuning_baseline_has_point_5(check, tmp_path):
    logs.write_curves(tmp_path / "self_tuning/baseline/study_0/wmt_jax/trial_1", point=5)
    assert check(tmp_path, "inside")["point"] == 5


def test_damaged_files_cost_only_their_own_signal(check, tmp_path):
    folder = logs.reference_trial(tmp_path)
    (folder / "eval_measurements.csv").write_bytes(b"\0\xff")
    with (folder / "measurements.csv").open("a") as file:
        file.write("20100,")
    assert "validation metric has too few" in check(tmp_path, "inside")["text"]
    (folder / "measurements.csv").write_bytes(b"\0\xff")
    check(tmp_path, "unknown")


@pytest.mark.parametrize("line", ["20100,oops,1\n", "global_step,loss,grad_norm\n"])
def test_a_loss_that_cannot_be_read_is_never_inside(check, tmp_path, line):
    folder = logs.reference_trial(tmp_path, loss=from_step(0, 5))
    with (folder / "measurements.csv").open("a") as file:
        file.write(line)
    assert "no training loss that can be read" in check(tmp_path, "unknown")["reason"]


def test_an_output_folder_with_too_long_a_name_is_refused(capsys, tmp_path):
    logs.reference_trial(tmp_path)
    flag = f"--output_dir={tmp_path / 'new' / ('x' * 300)}"
    assert "is too long" in support.command(capsys, "conformance", tmp_path, flag, expect=2).err


def test_a_folder_without_trials_is_refused(capsys, tmp_path):
    assert "holds no trials" in support.command(capsys, "conformance", tmp_path, expect=2).err


@pytest.mark.slow
def test_the_table_and_the_figure_show_each_verdict(capsys, tmp_path):
    logs.reference_trial(tmp_path / "logs" / "good")
    logs.reference_trial(tmp_path / "logs" / "bad", loss=from_step(6000, np.nan), evals=())
    printed = support.command(capsys, "conformance", tmp_path / "logs", expect=1)
    assert printed.out.endswith("1 inside, 1 outside, 0 unknown.\n")
    assert printed.out.count("The batch size is not recorded") == 1
    with Image.open(tmp_path / "conformance_results" / "wmt_rules_0.6_point_1.png") as figure:
        colours = {colour for _, colour in figure.convert("RGB").getcolors(2**24)}
    assert {(0x00, 0x72, 0xB2), (0xD5, 0x5E, 0x00)} <= colours


@pytest.mark.slow
def test_a_metrics_curve_fills_its_panel_however_wide_its_band_begins(tmp_path):
    logs.reference_trial(tmp_path, version="0.5")
    (standing,) = check_trials(tmp_path)[0].values()
    bottom, top = figures._figure([standing]).axes[2].get_ylim()
    assert np.ptp(standing.curves["validation"].values) > 0.5 * (top - bottom)


@pytest.mark.parametrize(
    "entry", built_in.suites()["conformance"]["workloads"], ids=lambda e: e["name"]
)
def test_the_suite_runs_long_enough_to_check_every_signal(check, tmp_path, entry):
    last, period = entry["flags"]["max_global_steps"], entry["flags"]["eval_every_steps"]
    evals = [1, *range(period, last, period), last]
    logs.reference_trial(tmp_path, entry["name"], steps=range(0, last, 100), evals=evals)
    assert "too few" not in check(tmp_path, "inside")["text"]
    assert last < 0.15 * rules.load().workloads[entry["name"]]["step_hint"]


def test_there_are_bands_for_every_schedule_of_every_version():
    def step_hint(workload, version):
        return rules.load(version).workloads[workload]["step_hint"]

    covered = {
        (r.workload, step_hint(r.workload, r.rules), r.point) for r in bands.load().references
    }
    assert covered == {
        (workload, step_hint(workload, version), point)
        for workload in rules.load("0.6").base_workloads
        for version in rules.VERSIONS
        for point in range(1, 6)
    }


def test_a_running_trial_is_told_its_standing_until_it_is_outside(tmp_path, monkeypatch):
    lines = []
    for level in ("info", "warning"):
        monkeypatch.setattr(logging, level, lambda text, *values: lines.append(text % values))
    live_check = LiveCheck(logs.reference_trial(tmp_path, evals=[1]))
    for last in (200, 3000, 12_000, 20_000):
        logs.reference_trial(
            tmp_path, steps=range(0, last, 100), evals=[1], loss=from_step(6000, 2)
        )
        live_check.report()
    assert [line.split(".")[0] for line in lines] == [
        f"Conformance: {verdict}" for verdict in ("unknown", "inside", "outside")
    ]
    assert "".join(lines).count("The batch size is not recorded") == 1


@pytest.mark.slow
def test_our_trials_are_compared_only_if_they_are_the_real_baseline(run, check, tmp_path):
    flags = {"workload": "ogbg", "fake_data": True, "workload_config": "tiny"}
    result = run(max_global_steps=1, global_batch_size=16, save_checkpoints=False, **flags)
    assert "Conformance" not in result.err
    assert "the data is fake" in check(result.root, "unknown")["reason"]
    summary, meta_data = result.json(), result.json("meta_data_0.json")
    meta_data |= {"global_batch_size": 512, "workload.step_hint": 52_000}

    def edited(*unofficial, **changes):
        folder = shutil.copytree(
            result.trial(), tmp_path / "ogbg_pytorch/trial_1", dirs_exist_ok=True
        )
        logs.write_json(
            folder, summary=summary | {"unofficial": unofficial}, meta_data_0=meta_data | changes
        )
        return logs.write_curves(folder, "ogbg")

    harmless = "--workload_config sets max_allowed_runtime_sec=9, eval_batch_size=8"
    text = check(edited(harmless, "the precision is bfloat16"), "inside")["text"]
    assert "the precision is bfloat16" in text
    assert "The bands are from JAX" in text
    check(edited("--workload_config sets tiny"), "unknown")
    check(edited(f"{harmless}, latent_dim=8"), "unknown")
    check(edited("the train split has 1,210 examples, not 350,343"), "unknown")
    check(edited(global_batch_size=64), "unknown")
    check(edited(submission_sha256="0" * 64), "unknown")


@pytest.mark.slow
def test_the_runner_reports_after_each_eval_off_the_clock(run, monkeypatch):
    from algoperf.runner.clock import Clock

    clocks, reports, switch_to = [], [], Clock.switch_to
    monkeypatch.setattr(
        Clock, "switch_to", lambda self, *a, **k: clocks.append(self) or switch_to(self, *a, **k)
    )
    monkeypatch.setattr(LiveCheck, "report", lambda self: reports.append(clocks[-1].is_charging))
    result = run(max_global_steps=4, eval_every_steps=2)
    assert reports == [False] * len(result.rows()) == [False] * 3
