"""Tests that `algoperf check` finds planted mistakes, and nothing in a sound submission."""

import json

import pytest

from algoperf.cli.main import main
from algoperf.diagnose.check import preflight
from tests.compat.old_styles import JIT, PMAP, PYTORCH, changed
from tests.support import command, submission, write

slow, full = pytest.mark.slow, pytest.mark.full
STEP = '    optimizer_state["optimizer"].step()\n'
INIT = '    return {"optimizer"'
JAX_STEP = "    state, update = optimizer_state\n"
NOISE = "    next(model.parameters()).data += 0.001 * %s\n"


def case(name, text, *pairs, expected, marks=full, space='[{"rate": 0.1}]'):
    """Returns a test case: a submission changed by pairs of old and new text, and its findings."""
    return pytest.param(changed(text, *pairs), space, expected, id=name, marks=marks)


CASES = [
    case("sound pytorch", PYTORCH, expected={}),
    case("sound pmap", PMAP, expected={}),
    case("sound jit", JIT, expected={}),
    case(
        "six at once",
        PYTORCH,
        *(INIT, "    workload._param_shapes\n" + INIT),
        *("USE_DDP, RANK", "CALLS = []\nUSE_DDP, RANK"),
        *(STEP, STEP + "    CALLS.append(1)\n" + NOISE % "len(CALLS)"),
        *(STEP, STEP + NOISE % "batch['inputs'].mean().abs().pow(1 + global_step / 99)"),
        *(STEP, STEP + "    if loss > 99:\n        pass\n"),
        space='[{"rate": 0.1, "wieght_decay": 0}]',
        expected={
            "private_member": "line 10, uses workload._param_shapes",
            "unread_hyperparameter": "wieght_decay is never read",
            "checkpoint": "ends with other parameters",
            "drift": "drift apart",
            "host_sync": "(bool), the host waits",
            "recompile": "On XLA",
        },
        marks=slow,
    ),
    case(
        "a thread that works during the evals",
        PYTORCH,
        *("USE_DDP, RANK", "import threading, time\nUSE_DDP, RANK"),
        *(STEP, STEP + "    threading.Thread(target=time.sleep, args=[0.2]).start()\n"),
        expected={"background_work": "a thread of the submission worked"},
    ),
    case(
        "three in pmap",
        PMAP,
        *("total, count, grads = jax.lax.psum((total, count, grads)", "_ = jax.lax.psum((total,)"),
        *(JAX_STEP, JAX_STEP + "    update = functools.partial(update)\n"),
        *("if global_step <= 100:", "if float(loss[0]) < 0:"),
        expected={
            "drift": "drift apart",
            "recompile": "Each step is compiled anew",
            "host_sync": "(float), the host waits",
            "checkpoint": "optimizer_state[1] (a partial",
        },
    ),
    case(
        "a new function in each step",
        JIT,
        *("jax.jit(step,", "jax.jit(lambda *arguments: step(*arguments),"),
        *("if global_step <= 100:", "if True:"),
        expected={"recompile": "Each step is compiled anew", "host_sync": "(item), the host waits"},
    ),
    case("signature", PYTORCH, "loss_type, ", "", expected={"signature": "'loss_type'"}),
    case(
        "order",
        PYTORCH,
        "hyperparameters, rng):",
        "rng):",
        expected={"signature": "init_optimizer"},
    ),
    case(
        "missing",
        PYTORCH,
        "s.rate",
        "s.rates",
        expected={"missing_hyperparameter": "mean rate?"},
        marks=slow,
    ),
    case(
        "nan",
        PYTORCH,
        STEP,
        STEP + NOISE % "torch.tensor(-1).sqrt()",
        expected={"non_finite": "NaN"},
    ),
    case(
        "crash", PYTORCH, STEP, "    1 / 0\n", expected={"crash": "by zero, at submission.py, line"}
    ),
    case(
        "exit", PYTORCH, STEP, "    import os; os._exit(7)\n", expected={"crash": "with status 7"}
    ),
    case(
        "import",
        PYTORCH,
        "import torch\n",
        "import torch, absent\n",
        expected={"loading": "absent"},
    ),
    case(
        "batch size",
        PYTORCH,
        "return 8",
        "return 12",
        expected={"batch_size": "12 does not divide"},
    ),
    case(
        "an iterator",
        PYTORCH,
        *(INIT, '    return {"rates": iter([1]), "optimizer"'),
        expected={"checkpoint": "['rates'] (a list_iterator)"},
    ),
    case(
        "search space",
        PYTORCH,
        space='{"rate": {"min": 0, "max": 1, "scaling": "log"}}',
        expected={"search_space": "rate"},
        marks=(),
    ),
]


@pytest.mark.parametrize(("text", "space", "expected"), CASES)
def test_each_mistake_gets_its_finding(tmp_path, capsys, text, space, expected):
    write(tmp_path / "submission.py", text)
    write(tmp_path / "tuning_search_space.json", space)
    status = main(["check", str(tmp_path), "--workloads=mnist", "--json"])
    findings = json.loads(capsys.readouterr().out)["findings"]
    findings = [f for f in findings if f["severity"] != "note" and "no answer" not in f["problem"]]
    assert {finding["kind"] for finding in findings} == expected.keys(), findings
    for kind, words in expected.items():
        assert any(words in f["problem"] for f in findings if f["kind"] == kind), findings
    assert all(finding["fix"] or finding["kind"] == "loading" for finding in findings)
    assert status == bool(expected)


@full
def test_what_only_a_late_step_would_read_is_a_warning(tmp_path, capsys):
    late = (
        STEP + "    if global_step > 5000:\n        hyperparameters.decay, hyperparameters.tpyo\n"
    )
    path = write(tmp_path / "s.py", changed(PYTORCH, STEP, late))
    point = '--hparams={"rate": 0.1, "decay": 1}'
    printed = command(capsys, "check", path, point, "--workloads=mnist").out
    assert "warning: The hyperparameter decay is not read in the first" in printed
    assert "warning: The submission uses hyperparameters.tpyo, which" in printed


def findings_of(capsys, *arguments, expect):
    return json.loads(command(capsys, "check", *arguments, "--json", expect=expect).out)["findings"]


@full
def test_an_unread_name_is_an_error_only_if_the_search_varies_it(tmp_path, capsys):
    write(tmp_path / "submission.py", changed(PYTORCH, "algorithmic_efficiency", "algoperf"))
    # The decay changes only after the points that the check trains with.
    points = [{"rate": 0.1, "tag": "v2", "dropout_rate": 0.1, "decay": n // 5} for n in range(6)]
    write(tmp_path / "tuning_search_space.json", json.dumps(points))
    findings = findings_of(capsys, tmp_path, "--workloads=wmt", expect=1)
    unread = {f["problem"].split()[2]: f for f in findings if f["kind"] == "unread_hyperparameter"}
    severities = {name: finding["severity"] for name, finding in unread.items()}
    assert severities == {"decay": "error", "tag": "warning", "dropout_rate": "warning"}
    assert "pass --rules=0.5" in unread["dropout_rate"]["fix"]
    # The submission never calls `train()`. That gets a note, and the resumed run still agrees.
    others = {(f["kind"], f["severity"]) for f in findings if f["workloads"] == ["wmt"]}
    assert others - {("memory", "note")} == {("dropout", "note")}


@full
def test_a_target_that_the_untrained_model_meets_hides_no_later_crash(tmp_path, capsys):
    crash = "    assert global_step < 7 or workload.target_metric_name == 'accuracy', 'late'\n"
    path = write(tmp_path / "s.py", changed(PYTORCH, STEP, STEP + crash))
    findings = findings_of(capsys, path, '--hparams={"rate": 0.1}', "--workloads=ogbg", expect=1)
    (error,) = (finding for finding in findings if finding["severity"] == "error")
    assert (error["workloads"], "AssertionError: late" in error["problem"]) == (["ogbg"], True)


@pytest.mark.full
def test_the_default_set_passes_and_reports_the_states_full_size(capsys):
    printed = command(capsys, "check", "nadamw").out
    assert "[imagenet_resnet]: At full size the optimizer state takes 195 MiB, 2.0 times" in printed
    assert printed.endswith("Passed: 0 error(s), 0 warning(s).\n")


def test_a_wrong_command_is_refused_at_once(capsys):
    assert (
        "Did you mean mnist?"
        in command(capsys, "check", "adamw", "--workloads=mnits", expect=2).err
    )
    assert "does not exist" in command(capsys, "check", "nowhere/s.py", expect=2).err


@pytest.mark.parametrize(
    ("line", "problems", "text"),
    [
        ("", [], "Portable: its source uses only"),
        (
            "from algoperf.training import common",
            ["imports algoperf.training.common, which MLCommons' harness lacks"],
            "`algoperf export` writes a copy that it can run. Passed",
        ),
        (
            "import helper",
            ["imports the helper helper by a name that is not found there"],
            "`algoperf export` writes a copy that it can run. Passed",
        ),
        (
            "def name(workload): return workload.task",
            ["uses workload.task, which is not in MLCommons' API"],
            "s.py, line 12, uses workload.task",
        ),
    ],
)
def test_portability_is_reported_and_is_no_error(
    tmp_path, monkeypatch, capsys, line, problems, text
):
    monkeypatch.setattr(preflight, "check", lambda *_: [])  # Its training runs take seconds.
    write(tmp_path / "helper.py", "")
    path = submission(tmp_path / "s.py", line)
    report = json.loads(command(capsys, "check", path, "--json").out)
    assert (report["passed"], report["portable"]) == (True, not problems)
    assert [obstacle["problem"] for obstacle in report["obstacles"]] == problems
    assert text in " ".join(command(capsys, "check", path).out.split())
