"""Runs each launch in a fork of a process that has imported a library, but never used it.

So a launch costs a fraction of a second, and still knows nothing of the one before it.
"""

import gc
import os
import signal
import sys
import tempfile
import traceback
from pathlib import Path

import torch

from algoperf.cli.main import main
from algoperf.runner.trial import Trial
from tests import optimizer_libraries, support


def prepare(library):
    """Imports the library, and whatever the harness imports only once it runs."""
    optimizer_libraries.load(library)
    sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
    with tempfile.TemporaryDirectory() as folder:
        runner = support.Runner(Path(folder), None)
        idle = support.submission(runner.root.with_name("idle.py"))
        assert main(["run", *runner.arguments(submission_path=idle, hparams="{}")]) == 0
    gc.freeze()


def launch(arguments, kill_at_step=None):
    """Returns the status and the output of `algoperf run`, which may be killed after a step."""
    with tempfile.TemporaryFile("a+") as console:
        if not (pid := os.fork()):
            os.dup2(console.fileno(), 2)
            try:
                os._exit(_run(arguments, kill_at_step))
            finally:
                traceback.print_exc()
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        console.seek(0)
        return status, console.read()


def _run(arguments, kill_at_step):
    # Forks allocate alike. This moves the tensors, so that a stale address cannot pass by chance.
    _padding = [torch.empty(size) for size in os.urandom(500)]
    take_step = Trial._step

    def step_and_die(trial):
        take_step(trial)
        if trial.state.global_step == kill_at_step:
            os.kill(os.getpid(), signal.SIGKILL)

    Trial._step = step_and_die
    return main(["run", *arguments])
