"""Every optimizer of the public libraries ends with the same bits, however often it is killed."""

import concurrent.futures
import contextlib
import importlib.util
import multiprocessing
import signal
from pathlib import Path

import pytest

from tests import optimizer_libraries, support
from tests.runner.resume.common import outcome
from tests.runner.resume.libraries import launcher

FOLDER = Path(launcher.__file__).parent
# No optimizer's period is over 6 steps, so its occasional work falls into each of the three
# launches. The second checkpoint follows an eval, and finds schedule-free ones in their eval mode.
MAX_PERIOD = 6
FLAGS = {"max_global_steps": 22, "checkpoint_every_steps": 7, "eval_every_steps": 14}
KILLS = {9: 7, 16: 14}  # From the step of each kill, to that of the checkpoint before it.
# These fail in any loop on this machine, with these words.
CANNOT_RUN = {"CPUOffloadOptimizer": "CUDA"}
if not importlib.util.find_spec("einops"):
    CANNOT_RUN["DeMo"] = "einops"


@contextlib.contextmanager
def launches_with(library):
    """Yields a function like `launcher.launch`, which runs in a process that has the library."""
    context = multiprocessing.get_context("forkserver")
    with concurrent.futures.ProcessPoolExecutor(1, context, launcher.prepare, (library,)) as pool:
        yield lambda *arguments: pool.submit(launcher.launch, *arguments).result()


def check_resumes_exactly(launch, folder, library, name, compiled=False):
    framework = "jax" if library in optimizer_libraries.JAX_LIBRARIES else "pytorch"
    run = support.Runner(folder / name, None)
    flags = FLAGS | {
        "framework": framework,
        "workload": FOLDER / f"tiny_{framework}.py",
        "submission_path": FOLDER / f"submission_{framework}.py",
        "hparams": {
            "library": library,
            "name": name,
            "compiled": compiled,
            "max_period": MAX_PERIOD,
        },
    }
    status, printed = launch(
        run.arguments(experiment_name="whole", save_checkpoints=False, **flags)
    )
    if name in CANNOT_RUN:
        assert (status, CANNOT_RUN[name] in printed) == (1, True), printed
        return
    assert status == 0, printed
    unbroken = support.Result(status, "", printed, run.root / "whole")
    *_, second_last_eval, last_eval = unbroken.rows()
    assert second_last_eval["validation/loss"] != last_eval["validation/loss"]

    arguments, printed = run.arguments(resume_last_run=True, **flags), ""
    for kill_at_step in (*KILLS, None):
        status, output = launch(arguments, kill_at_step)
        assert status == (-signal.SIGKILL if kill_at_step else 0), output
        printed += output
    assert "heckpoints " not in printed, printed
    assert all(f"resumes from step {step}." in printed for step in KILLS.values()), printed
    resumed = support.Result(status, "", printed, run.root / "study")
    assert outcome(resumed) == outcome(unbroken)
    assert resumed.json()["unofficial"] == unbroken.json()["unofficial"]


@pytest.mark.full
@pytest.mark.parametrize("library", optimizer_libraries.LIBRARIES)
def test_every_optimizer_resumes_exactly(tmp_path, subtests, library):
    names = optimizer_libraries.optimizer_names(library)
    assert len(names) > 10
    with launches_with(library) as launch:
        for name in names:
            with subtests.test(name):
                check_resumes_exactly(launch, tmp_path, library, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "names"),
    [
        # One keeps views of the parameters, and the other looks up its state by their addresses.
        ("heavyball", ["SOAP", "SFAdamW"]),
        # One makes objects of its own in step 1, and the other leaves a graph on the gradients.
        ("pytorch_optimizer", ["ScalableShampoo", "SophiaH"]),
    ],
)
def test_the_strangest_optimizers_resume_exactly(tmp_path, library, names):
    with launches_with(library) as launch:
        for name in names:
            check_resumes_exactly(launch, tmp_path, library, name)


@pytest.mark.full
def test_heavyball_resumes_exactly_with_its_compiled_kernels(tmp_path):
    with launches_with("heavyball") as launch:
        check_resumes_exactly(launch, tmp_path, "heavyball", "SGD", compiled=True)
