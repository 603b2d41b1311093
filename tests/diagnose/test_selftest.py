"""Tests `algoperf selftest` and `doctor` on a CPU, where their checks use small models."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from algoperf.diagnose.selftest import schedule
from tests import support
from tests.support import command, write

slow, full = pytest.mark.slow, pytest.mark.full


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


def selftest(capsys, *arguments, expect=0):
    return json.loads(command(capsys, "selftest", *arguments, "--json", expect=expect).out)


@pytest.fixture
def in_every_process(tmp_path, monkeypatch):
    """Returns a function that makes every new Python process run some code first."""

    def install(code):
        monkeypatch.syspath_prepend(write(tmp_path / "site" / "sitecustomize.py", code).parent)

    return install


@pytest.mark.full
def test_a_bare_checkout_without_crc32c_or_the_kernel_passes(tmp_path):
    for name in ("algoperf", "algorithms"):
        shutil.copytree(support.ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    write(tmp_path / "sitecustomize.py", "import sys; sys.modules['google_crc32c'] = None")
    flags = "--minutes=20", "--frameworks=pytorch", "--only=a run,clock", "--output=out/self.json"
    done = subprocess.run(
        [sys.executable, "-m", "algoperf", "selftest", *flags],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "out" / "self.json").read_text())
    assert (report["finished"], report["machine"]["decoder"]) == (True, "Pillow")
    assert list(statuses(report).values()) == ["passed"] * 6
    assert "passed  pytorch: a run resumes\n" in done.stdout


@slow
def test_a_failure_hides_no_later_check_and_results_are_written_as_they_come(
    capsys, tmp_path, in_every_process
):
    output = tmp_path / "selftest.json"
    in_every_process(
        f"""
        import os, shutil
        from algoperf.diagnose.selftest import trials
        original = trials.run
        def run(target, settings, *more):
            if settings.precision == "float32":
                shutil.copy({str(output)!r}, {str(tmp_path / "so_far.json")!r})
                os.abort()
            return original(target, settings, *more)
        trials.run = run
        """
    )
    flags = "--frameworks=jax", "--only=criteo1tb", f"--output={tmp_path}", "--minutes=20"
    report = selftest(capsys, *flags, expect=1)
    assert statuses(report) == {
        "jax: kernels": "passed",
        "jax: criteo1tb, float32": "failed",
        "jax: criteo1tb, bfloat16": "passed",
        "jax: criteo1tb, float32, forecast": "skipped",
    }
    assert "died with status -6" in report["checks"][1]["detail"]
    assert json.loads(output.read_text()) == report
    so_far = json.loads((tmp_path / "so_far.json").read_text())
    assert (so_far["finished"], statuses(so_far)) == (False, {"jax: kernels": "passed"})


FAULTS = {
    "kernels": "import torch; original = torch.conv2d\n"
    "torch.nn.functional.conv2d = lambda *arguments: original(*arguments).flip(-1)",
    "fastmri, bfloat16": "import torch; from algoperf.workloads import pytorch\n"
    "pytorch._to_float32 = lambda x: x.float() * (2 if x.dtype == torch.bfloat16 else 1)",
    "clock": "import time; from algoperf.runner import clock; original = clock.Clock.__init__\n"
    "fast = lambda: 50 * time.monotonic()\n"
    "clock.Clock.__init__ = lambda self, wait, _, *rest: original(self, wait, fast, *rest)",
    "a run learns": "from algoperf.training import common\n"
    "common.warmup_cosine = lambda *_: lambda step: 0.0",
    "a run repeats": "import os; from algoperf.training import common\n"
    "common.warmup_cosine = lambda *_: lambda step: 0.01 + os.getpid() * 1e-9",
    "a run resumes": "from algoperf.runner import trial; original = trial.open_queue\n"
    "trial.open_queue = lambda *arguments: original(*arguments[:-1], 0)",
    "input": "import time; from algoperf.training import common\n"
    "common.data_selection = lambda _, queue, *rest: time.sleep(0.5) or next(queue)",
    "several devices": "from algoperf.backends.pytorch import PyTorchBackend\n"
    "PyTorchBackend.replicated = lambda self, module: module",
}


@full
@pytest.mark.parametrize("check", FAULTS)
def test_a_planted_fault_fails_its_check(capsys, monkeypatch, in_every_process, check):
    monkeypatch.setenv("CXX", "absent")
    in_every_process(FAULTS[check])
    only = check.partition(",")[0]
    report = selftest(capsys, "--frameworks=pytorch", f"--only={only}", "--minutes=30", expect=1)
    failed = [name for name, status in statuses(report).items() if status == "failed"]
    assert failed[0].endswith(check)


@full
def test_every_check_that_needs_no_compiler_passes(capsys, monkeypatch):
    monkeypatch.setenv("CXX", "absent")
    report = selftest(capsys, "--minutes=120")
    for name, status in statuses(report).items():
        is_for_a_gpu = any(word in name for word in ("compiled", "forecast", "timm"))
        assert status == ("skipped" if is_for_a_gpu else "passed"), report


@full
def test_torch_xla_is_tested_where_it_is_installed():
    flags = "--frameworks=xla", "--only=a run,several,clock", "--minutes=30", "--json"
    done = subprocess.run(
        [support.xla_python(), "-m", "algoperf", "selftest", *flags], capture_output=True
    )
    assert list(statuses(json.loads(done.stdout)).values()) == ["passed"] * 7, done.stderr


def test_what_the_time_does_not_allow_is_listed_as_skipped(capsys):
    report = selftest(capsys, "--minutes=0.01")
    assert {check["detail"] for check in report["checks"]} == {schedule.TIME_WAS_UP}
    names = list(statuses(report))
    assert names[:2] == ["pytorch: kernels", "jax: kernels"]
    for mode in ("float32", "bfloat16", "float32, compiled", "bfloat16, compiled"):
        assert sum(name.startswith("pytorch") and name.endswith(mode) for name in names) == 9


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--minutes=0", "must be above 0"),
        ("--minutes=soon", "must be a number"),
        ("--frameworks=tensorflow", "there is only pytorch, jax"),
        ("--only=imagenet_resnte", "is in no check's name"),
        (f"--output={__file__}/out.json", "Choose another --output"),
    ],
)
def test_a_wrong_command_is_refused(capsys, flag, words):
    assert words in command(capsys, "selftest", flag, expect=2).err


@slow
def test_doctor_finds_a_build_that_starts_and_cannot_run_a_kernel(capsys, in_every_process):
    in_every_process(
        """
        import torch
        def conv2d(*_):
            raise RuntimeError("CUDA error: no kernel image is available")
        torch.nn.functional.conv2d = conv2d
        """
    )
    findings = {
        f["topic"]: f for f in json.loads(command(capsys, "doctor", "--json", expect=1).out)
    }
    assert (findings["pytorch"]["state"], findings["jax"]["state"]) == ("problem", "ok")
    assert "no kernel image" in findings["pytorch"]["detail"]
