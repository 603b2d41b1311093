"""Tests commands whose output loses its reader: a pipe into `head`, or a terminal that closes."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from tests import support

pytestmark = pytest.mark.slow


def pipe_without_reader():
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "wb")


def summary_of(run):
    summary = json.loads(next(run.root.rglob("summary.json")).read_text())
    return summary["status"], summary["global_step"]


def start(command, stdout, stderr):
    streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
    return subprocess.Popen(command, env=dict(os.environ), **streams)


@pytest.mark.parametrize(
    "printing", ["print('x' * 9999, flush=True)", "sys.stdout.buffer.write(b'x' * 99999)"]
)
def test_training_goes_on_when_no_one_reads_its_output(run, tmp_path, printing):
    path = support.submission(tmp_path / "s.py", "import sys", update=printing)
    with pipe_without_reader() as pipe:
        assert start(run.command(submission_path=path, hparams="{}"), pipe, pipe).wait(300) == 0
    assert summary_of(run) == ("step_limit", 3)
    assert "Final digits score" in next(run.root.rglob("rank_0.log")).read_text()


def test_training_goes_on_when_its_terminal_is_closed(run, tmp_path):
    go = tmp_path / "go"
    update = f"while global_step and not os.path.exists({str(go)!r}): time.sleep(0.05)\nprint(1)"
    path = support.submission(tmp_path / "s.py", "import os, time", update=update)
    window, device = pty.openpty()
    with open(device, "wb") as terminal:
        process = start(run.command(submission_path=path, hparams="{}"), terminal, terminal)
    os.set_blocking(window, False)
    with open(window, "rb", buffering=0) as screen:
        support.wait_until(lambda: not screen.read() and any(run.root.rglob("checkpoint_1")))
    process.send_signal(signal.SIGHUP)
    go.touch()
    assert process.wait(300) == 0
    assert summary_of(run) == ("step_limit", 3)


@pytest.mark.parametrize("arguments", [["--version"], ["list"]])
def test_other_commands_end_quietly(arguments):
    command = [sys.executable, "-m", "algoperf", *arguments]
    with pipe_without_reader() as pipe:
        process = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert (process.returncode, process.stderr) == (0, b"")
