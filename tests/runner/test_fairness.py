"""Tests that real compilers, signals and threads cannot make a trial's time wrong in silence."""

import ctypes
import os
import signal
import threading
import time

import psutil
import pytest

from algoperf.runner.fairness import suspension
from tests import support
from tests.support import submission

SELF_TUNED = {"tuning_ruleset": "self"}

# Compiling sleeps, so that it takes long on any machine.
SLOW_TO_COMPILE = {
    "jax": """
        import time, jax
        def slow_to_compile(name):
            def function(x):
                time.sleep(0.3)
                return x + 1
            function.__name__ = name
            return jax.jit(function)
        step, average, x = slow_to_compile("step"), slow_to_compile("average"), 1.0
    """,
    "pytorch": """
        import time, torch
        def slow_compiler(graph, inputs):
            time.sleep(0.3)
            return graph
        @torch.compile(backend=slow_compiler)
        def step(x):
            return x + 1
        @torch.compile(backend=slow_compiler)
        def average(x):
            return x / 2
        x = torch.ones(1)
    """,
}
PREPARE = """
def prepare_for_eval(optimizer_state, current_param_container, model_state, **_):
    {}
    return optimizer_state, current_param_container, model_state
"""


def write_submission(tmp_path, body, prepare="pass", **functions):
    path = submission(tmp_path / "submission.py", body, **functions)
    path.write_text(path.read_text() + PREPARE.format(prepare))
    return path


@pytest.mark.slow
def test_a_resume_is_refunded_what_the_framework_compiles_again_and_nothing_else(
    run, tmp_path, framework
):
    update = "step(x); time.sleep(0.25 * (global_step == 2))"
    path = write_submission(tmp_path, SLOW_TO_COMPILE[framework], "average(x)", update=update)
    flags = {"framework": framework, "submission_path": path, **SELF_TUNED}
    before = run(max_global_steps=2, **flags).json()["seconds"]
    after = run(max_global_steps=4, resume_last_run=True, **flags).json()["seconds"]
    assert min(before["first_step"], before["prepare_for_eval"]) >= 0.3
    assert after["warm_up"] >= 0.6
    assert after["update"] - before["update"] >= 0.25


@pytest.mark.slow
@pytest.mark.parametrize("place", ["init", pytest.param("body", marks=pytest.mark.full)])
@pytest.mark.usefixtures("new_interpreters")
def test_a_cache_that_a_submission_turns_on_is_marked_once_it_is_warm(run, tmp_path, place):
    code = (
        f"import jax; jax.config.update('jax_compilation_cache_dir', '{tmp_path}/cache'); "
        "jax.config.update('jax_persistent_cache_min_compile_time_secs', 0)"
    )
    bodies = {"body": "import jax", "init": "", place: code}
    path = submission(
        tmp_path / "submission.py",
        bodies["body"],
        init=f"{bodies['init']}\nreturn {{}}",
        update="jax.jit(lambda x: x * 3)(1.0)",
    )
    flags = {"framework": "jax", "submission_path": path, "max_global_steps": 1, **SELF_TUNED}
    cold, warm = (
        " ".join(run.in_new_process(overwrite=True, skip_evals=True, **flags).json()["unofficial"])
        for _ in range(2)
    )
    assert "compile cache" not in cold
    assert warm.count("warm compile cache") == 1


@pytest.mark.full
@pytest.mark.usefixtures("new_interpreters")
def test_inductors_cache_is_marked_when_a_submission_turns_it_back_on(run, tmp_path):
    body = f"""
        import os, torch
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = "{tmp_path}/cache"
        torch.compiler.config.force_disable_caches = False
    """
    update = "torch.compile(lambda x: x.sin() * 3)(torch.ones(8))"
    path = submission(tmp_path / "submission.py", body, update=update)
    flags = {"submission_path": path, "max_global_steps": 1, "overwrite": True, **SELF_TUNED}
    cold, warm = (run.in_new_process(**flags).json()["unofficial"] for _ in range(2))
    assert (cold, warm) == ([], ["it took compiled programs from a warm compile cache"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "stopped"), [(1, [0]), (2, [1]), pytest.param(2, [0, 1], marks=pytest.mark.full)]
)
def test_a_suspension_is_not_charged_on_any_rank(run, tmp_path, ranks, stopped):
    update = f"""
        if global_step == 3 and int(os.environ.get("RANK", 0)) in {stopped}:
            os.kill(os.getpid(), signal.SIGSTOP)
    """
    path = submission(tmp_path / "submission.py", "import os, signal", update=update)
    command = run.command(submission_path=path, max_global_steps=10, **SELF_TUNED)
    with support.Processes([command] * ranks, support.rank_variables(ranks)) as processes:
        sleepers = [psutil.Process(processes[rank].pid) for rank in stopped]
        processes.wait_until(lambda: all(p.status() == "stopped" for p in sleepers))
        time.sleep(1.5)
        for process in sleepers:
            os.kill(process.pid, signal.SIGCONT)
        result = run.result_of(processes)
    summary = result.json()
    assert summary["seconds"]["suspended"] > 1.2
    assert result.rows()[-1]["score"] == pytest.approx(summary["submission_sec"], abs=0.5)
    assert result.rows()[-1]["score"] < summary["wall_sec"] - 1.2
    assert "The trial was suspended for" in result.err
    assert summary["unofficial"] == []


@pytest.mark.slow
def test_a_suspension_while_a_resume_compiles_is_refunded_once(run, tmp_path):
    body = """
        import os, subprocess, time, jax
        @jax.jit
        def step(x):
            pause = "kill -STOP $PPID; sleep 1.5; kill -CONT $PPID"
            subprocess.run(os.environ.get("PAUSES") and pause or "true", shell=True)
            return x + 1
    """
    path = submission(
        tmp_path / "s.py", body, update="step(1.0); time.sleep(2 * (not global_step))"
    )
    flags = {"framework": "jax", "submission_path": path, "resume_last_run": True, **SELF_TUNED}
    before = run(max_global_steps=1, **flags).json()
    after = run.in_new_process(max_global_steps=2, env={"PAUSES": 1}, **flags).json()
    assert after["seconds"]["suspended"] > 1.2
    assert after["submission_sec"] >= before["submission_sec"] - 0.1


@pytest.mark.slow
def test_a_standstill_without_sigcont_stays_charged_and_is_marked(run, tmp_path, monkeypatch):
    monkeypatch.setattr(suspension, "_SHORTEST_UNCONFIRMED_SEC", 0.5)
    update = "ctypes.PyDLL(None).sleep(int(global_step == 1))"  # It holds the GIL.
    path = submission(tmp_path / "submission.py", "import ctypes", update=update)
    summary = run(submission_path=path, **SELF_TUNED).json()
    assert summary["submission_sec"] >= 1
    assert "its process stood still" in summary["unofficial"][0]


def stand_still():
    ctypes.PyDLL(None).usleep(700_000)  # It holds the GIL, and uses no processor.


def test_a_suspension_counts_although_its_sigcont_is_handled_late(monkeypatch):
    monkeypatch.setattr(suspension, "_PATIENCE_SHARE", 10)  # The test's machine may be busy.
    watch = suspension.SuspensionWatch()
    late_signal = threading.Timer(0.005, signal.raise_signal, [signal.SIGCONT])
    with watch.watching():
        stand_still()
        late_signal.start()
        suspensions = watch.take()
        late_signal.join()
    assert [each.is_confirmed for each in suspensions] == [True]


def test_an_earlier_sigcont_does_not_make_a_slow_read_a_suspension():
    watch = suspension.SuspensionWatch()
    with watch.watching():
        signal.raise_signal(signal.SIGCONT)
        watch._beat()
        stand_still()
        assert watch.take() == []


WORKERS = """
    import multiprocessing, queue, threading, time
    from concurrent.futures import ThreadPoolExecutor
    pool, tasks, jobs = ThreadPoolExecutor(1), queue.Queue(), []
    def work():
        time.sleep(0.2)
    def spin():
        end = time.monotonic() + 0.3
        while time.monotonic() < end:
            pass
    def spin_then_idle():
        spin()
        tasks.get()
    def poll():
        while True:
            time.sleep(5)
    def serve():
        while tasks.get():
            work()
    def start(job):
        job.start()
        jobs.append(job)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prepare", "worker"),
    [
        ("start(threading.Thread(target=work))", "thread"),
        ("pool.submit(work)", "thread"),
        ("pool.submit(time.sleep, 0.2)", "thread"),
        ("threading.Thread(target=serve).start(); tasks.put(1); tasks.put(0)", "thread"),
        ("start(multiprocessing.get_context('fork').Process(target=spin))", "process"),
        ("start(threading.Thread(target=work, daemon=True))", "thread"),
        ("threading.Thread(target=spin_then_idle, daemon=True).start()", "thread"),
        ("threading.Thread(target=poll, daemon=True).start()", None),
        ("threading.Thread(target=queue.SimpleQueue().get, daemon=True).start()", None),
        ("pool.submit(work).result()", None),
        ("threading.Thread(target=serve, daemon=True).start()", None),
    ],
)
@pytest.mark.filterwarnings("ignore:os.fork")
def test_work_that_outlasts_the_submissions_clock_is_marked(run, tmp_path, prepare, worker):
    path = write_submission(tmp_path, WORKERS, prepare, update="while jobs: jobs.pop().join()")
    summary = run(submission_path=path, max_global_steps=2, **SELF_TUNED).json()
    reason = f"a {worker} of the submission worked while its clock was stopped"
    assert summary["unofficial"] == ([reason] if worker else [])


def test_a_thread_is_not_the_submissions_because_a_folder_is_named_like_its_helper(run, tmp_path):
    def work():  # This file is in tests/runner, as the harness's loaders are in algoperf/data.
        while not finished.is_set():
            time.sleep(0.01)

    support.write(tmp_path / "runner.py", "")
    path = submission(tmp_path / "submission.py", "import runner")
    finished = threading.Event()
    threading.Thread(target=work).start()
    try:
        assert run(submission_path=path, **SELF_TUNED).json()["unofficial"] == []
    finally:
        finished.set()
