"""Tests the parsing of flags, the messages for mistakes, and commands that need no framework."""

import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

from algoperf.cli import flags
from algoperf.cli.main import main
from algoperf.errors import UsageError
from algoperf.runner.inputs import input_options
from algoperf.runner.settings import Settings
from algoperf.workloads import registry
from tests import support

REQUIRED = "--workload=w --framework=jax --submission_path=s --experiment_dir=d --experiment_name=n"
BASELINE = "algorithms/baselines/external_tuning/pytorch_nadamw_full_budget.py"
HEAVY = {"torch", "jax", "flax", "optax", "tensorflow", "torchvision", "sklearn", "wandb"}


def parse(text):
    return flags.parse(Settings, f"{REQUIRED} {text}".split())


def heavy_imports(stderr):
    return HEAVY & set(re.findall(r"^import time:.*\| +(\w+)", stderr, re.MULTILINE))


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ("--rng_seed=-1283159881", "rng_seed", -1283159881),
        ("--rng_seed -12", "rng_seed", -12),
        ("-rng_seed=0", "rng_seed", 0),
        ("--rng_seed=1 --rng_seed=2", "rng_seed", 2),
        ("--overwrite", "overwrite", True),
        ("--overwrite=True", "overwrite", True),
        ("--overwrite=1 --nooverwrite", "overwrite", False),
        ("--save_checkpoints=false", "save_checkpoints", False),
        ("--notorch_compile", "torch_compile", False),
        ("--imagenet_v2_data_dir= --logtostderr", "imagenet_v2_data_dir", None),
        ("--data_dir=~/x", "data_dir", Path.home() / "x"),
        ("", "data_dir", Path.home() / "data"),
    ],
)
def test_every_form_of_absls_syntax_is_understood(text, name, value):
    assert getattr(parse(text), name) == value


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_flag_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    lines = [
        "--rng_seed=5",
        "# note",
        "",
        "  --rules 0.6 \\",
        '--experiment_name="a b"',
        "--fake_data",
    ]
    (tmp_path / "flags").write_bytes("\r\n".join(lines).encode(encoding))
    settings = parse(f"--rng_seed=1 --flagfile {tmp_path}/flags --nofake_data")
    assert (settings.rng_seed, settings.rules) == (5, "0.6")
    assert (settings.experiment_name, settings.fake_data) == ("a b", False)


def test_a_flag_file_that_includes_itself_is_refused(tmp_path):
    path = support.write(tmp_path / "loop", f"--flagfile={tmp_path}/loop")
    with pytest.raises(UsageError, match="include itself"):
        parse(f"--flagfile={path}")


def test_a_flag_beats_the_preset_which_beats_the_default(tmp_path):
    preset = support.write(tmp_path / "p.json", '{"input_workers": 7, "prefetch_batches": 5,}')
    options = input_options(parse(f"--preset={preset} --input_workers=0"))
    assert (options.workers, options.prefetch_batches) == (0, 5)


MISTAKES = [
    ({"max_global_step": 3}, "Did you mean --max_global_steps?"),
    ({"workload": "imagenet_resnt"}, "Did you mean imagenet_resnet?"),
    ({"submission_path": BASELINE.replace("baselines", "baseline")}, f"Did you mean {BASELINE}?"),
    ({"submission_path": "nadam"}, "Did you mean nadamw?"),
    (
        {"tuning_search_space": "algorithms/baselines/external_tuning/tuning_space.json"},
        "tuning_search_space.json?",
    ),
    ({"workload": "imagenet_vit", "data_dir": "algoritms"}, "Did you mean algorithms?"),
    ({"workload": "tests/runner/scripted.pyy"}, "Did you mean tests/runner/scripted.py?"),
    ({"framework": "torch"}, "Did you mean pytorch?"),
    ({"framework": "jax", "submission_path": BASELINE}, "is written for pytorch"),
    ({"framework": None, "workload": None}, "required: --workload, --framework."),
    ({"submission_path": "tests/runner/scripted.py"}, "needs --tuning_search_space"),
    ({"tuning_ruleset": "self", "hparams": "{}"}, "takes no hyperparameters"),
    ({"max_global_steps": "1e3"}, "must be a whole number"),
    ({"global_batch_size": 0}, "must be at least 1"),
    ({"overwrite": "maybe"}, "--overwrite=maybe"),
    ({"experiment_name": "../up"}, "below --experiment_dir"),
    ({"experiment_dir": "README.md/x"}, "README.md is not a folder"),
    ({"experiment_dir": "ftp://bucket/x"}, "ftp:// is not supported"),
    ({"cache_dir": "gs://bucket/x"}, "must be a local path"),
    ({"workload_config": "tinny"}, "Did you mean tiny?"),
    ({"workload_config": {"step_hnt": 3}}, "Did you mean step_hint?"),
    ({"workload_config": {"step_hint": 2.5}}, "step_hint must be a whole number"),
    ({"workload_config": {"hidden_widths": [0]}}, "must be above 0"),
    (
        {"workload": "imagenet_vit", "workload_config": {"width": 100}},
        "multiple of both 4 and num_heads",
    ),
    (
        {"workload": "imagenet_vit", "workload_config": {"center_crop_size": 300}},
        "resize_size (256)",
    ),
    ({"device": "xla", "framework": "jax"}, "JAX finds a TPU with --device=auto"),
    ({"device": "xla", "spmd_sharding": "model"}, "must be batch, spatial or batch,spatial"),
    ({"trace_steps": "5"}, "such as 10:15"),
]


@pytest.mark.parametrize(("mistake", "advice"), MISTAKES)
@pytest.mark.slow
def test_a_mistake_gets_its_fix_before_any_framework_is_imported(run, mistake, advice):
    result = run.in_new_process(expect=2, launcher=["-X", "importtime"], **mistake)
    assert advice in result.err.splitlines()[-1]
    assert "Traceback" not in result.err
    assert not heavy_imports(result.err)
    assert not run.root.exists()


def test_a_value_after_a_switch_is_not_silently_dropped():
    with pytest.raises(UsageError, match="'false' is not a flag"):
        parse("--overwrite false")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(["--help"], "doctor"), (["run", "-h"], "--rng_seed"), (["list"], "nadamw")],
)
def test_help_and_list_need_no_framework(arguments, expected):
    command = [sys.executable, "-X", "importtime", "-m", "algoperf", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert expected in process.stdout
    assert not heavy_imports(process.stderr)


@pytest.mark.slow
def test_a_run_imports_only_its_own_framework_and_keeps_the_users_environment(
    run, framework, imagenet, tmp_path
):
    users_flags = "--xla_cpu_enable_fast_math=false"
    report = "import os; print('flags:', os.environ['XLA_FLAGS'])"
    reexport = (
        f"from algoperf.algorithms.baselines.self_tuning.{framework}_nadamw_full_budget import *"
    )
    result = run.in_new_process(
        launcher=["-X", "importtime"],
        env={"XLA_FLAGS": users_flags},
        submission_path=support.write(tmp_path / "s.py", f"{reexport}\n{report}"),
        tuning_ruleset="self",
        framework=framework,
        workload="imagenet_vit",
        workload_config="tiny",
        data_dir=imagenet,
        global_batch_size=4,
        input_workers=1,
    )
    assert (
        heavy_imports(result.err)
        == {"pytorch": {"torch"}, "jax": {"jax", "flax", "optax"}}[framework]
    )
    assert f"flags: {users_flags}\n" in result.out


def test_list_gives_each_workloads_figures_as_json(capsys):
    assert main(["list", "--json", "--rules=0.5"]) == 0
    workloads = json.loads(capsys.readouterr().out)["workloads"]
    assert workloads.keys() == registry.TASKS.keys()
    assert workloads["imagenet_vit_glu"]["max_allowed_runtime_sec"] == 77520


@pytest.mark.slow
def test_doctor_reports_a_framework_that_does_not_start(capsys, monkeypatch, tmp_path):
    support.write(tmp_path / "jax" / "__init__.py", "raise ImportError('libcudart is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["doctor", "--json"]) == 1
    findings = {finding["topic"]: finding for finding in json.loads(capsys.readouterr().out)}
    assert (findings["pytorch"]["state"], findings["jax"]["state"]) == ("ok", "problem")
    assert "libcudart is missing" in findings["jax"]["detail"]


def test_a_log_has_the_references_lines_and_ends_with_the_tables(run):
    result = run(num_tuning_trials=2, profile=True, workload_config={"eval_period_time_sec": 99})
    for line in (
        r" --- Tuning run 2/2 ---$",
        r" Time since start: \d+\.\d\ds, \tStep: 3, \t\{'train/accuracy': 0\.\d+, ",
        r" Metrics: \{'eval_results': \[\(1, \{.*\}\)\], 'global_step': 3\}$",
        r" Timing: inf$",
        r" Final digits score: inf$",
        r"^Update parameters +[\d.]+ +[\d.]+ +6 ",
    ):
        assert re.search(line, result.err, re.MULTILINE), line
    assert re.search(r"^2 +step_limit +3 +0\.\d{4} +- +-$", result.out, re.MULTILINE)
    assert "learning_rate=0.0008445" in result.out
    assert "Where the time went" in result.out
    assert result.err.count("unofficial") == 1
    assert "\x1b" not in result.out + result.err


def test_json_output_is_the_summaries(run):
    result = run(json=True)
    assert json.loads(result.out) == [result.json()]


@pytest.mark.slow
def test_a_terminal_gets_a_live_display_in_which_text_stays_text(run):
    reader, terminal = pty.openpty()
    point = support.POINT | {"note": "[red]x[/bold]"}
    command = run.command(hparams=point, max_global_steps=2000)
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment) as process:
        os.close(terminal)
        output = b""
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012 - how a terminal ends
            while True:
                output += os.read(reader, 65536)
    os.close(reader)
    assert process.returncode == 0
    assert b"validation/accuracy: target 0.97, latest" in output
    assert b"note=[red]x[/bold]" in output
    assert b"Time since start" not in output


def test_a_flag_file_may_have_comments_and_commas_at_the_ends_of_its_lines(tmp_path):
    text = """
        --rng_seed=5, # lucky
        --experiment_name="a #1"  // a comment
        --data_dir=gs://bucket/x#y,
    """
    settings = parse(f"--flagfile={support.write(tmp_path / 'flags', text)}")
    assert (settings.rng_seed, settings.experiment_name) == (5, "a #1")
    assert settings.data_dir == "gs://bucket/x#y"
