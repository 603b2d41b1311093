"""Tests the trial loop and its clock.

A scripted step takes 1 s, evals are 5 s apart, and the budget is 20 s.
"""

import math
import random
import types
from pathlib import Path

import numpy as np
import pytest
import torch

from algoperf import spec
from algoperf.backends.monitors.pytorch import PyTorchMonitor
from algoperf.cli import run as run_command
from algoperf.data.pipeline import global_generators
from algoperf.runner import clock
from algoperf.runner.evaluation import EvalAbandonedError
from algoperf.runner.loading import user_code
from algoperf.runner.study import Study
from algoperf.runner.telemetry import goodput
from tests import support

SCRIPTED = Path(__file__).with_name("scripted.py")


@pytest.fixture
def script(monkeypatch):
    script = user_code.import_file(SCRIPTED).script
    monkeypatch.setattr(PyTorchMonitor, "take_compilations", script.take_compilations)
    monkeypatch.setattr(
        run_command, "Study", lambda *arguments: Study(*arguments, lambda: script.now)
    )
    return script


@pytest.fixture
def play(run, script):
    defaults = {"workload": SCRIPTED, "submission_path": SCRIPTED, "max_global_steps": None}
    return lambda **flags: run(**defaults | {"hparams": "{}", "overwrite": True} | flags)


def column(result, name):
    return [row[name] for row in result.rows()]


def ending(result, number=1):
    summary = result.json(number=number)
    return summary["status"], summary["global_step"]


def test_the_accounts_are_exact_and_add_up_to_the_wall_time(play, script):
    script.prepare_sec = 0.5
    started = script.now
    result = play(max_global_steps=8)
    assert result.json()["seconds"] == {
        "setup": 7,
        "first_step": 1,
        "input_wait": 7 * 0.25,
        "update": 7 * 0.75,
        "prepare_for_eval": 3 * 0.5,
        "eval": 3 * 3,
        "logging": 0,
        "checkpoint": 0,
    }
    assert result.json()["wall_sec"] == script.now - started
    assert column(result, "global_step") == [1, 6, 8]
    assert column(result, "score") == column(result, "accumulated_submission_time") == [1.5, 7, 9.5]
    assert column(result, "accumulated_eval_time") == [3, 6, 9]
    assert column(result, "total_duration") == [4.5, 13, 18.5]


def test_a_resume_continues_the_clock_and_goodput_accounts_for_all_the_rest(
    play, script, monkeypatch
):
    monkeypatch.setattr(goodput, "time", types.SimpleNamespace(time=lambda: script.now))
    observations = []

    def step(global_step, train_state, batch, eval_results, **_):
        observations.append(
            (train_state["accumulated_submission_time"], batch["inputs"], len(eval_results))
        )
        if len(observations) == 9:
            raise RuntimeError("preempted")
        if len(observations) in (1, 10):
            script.compile("step", 30 * (len(observations) == 10))

    script.on_update, script.validation, script.test = step, {11: 0.1}, {1: 0.1}
    started = script.now
    play(expect=1)
    script.now += 100
    result = play(overwrite=False, resume_last_run=True)
    assert observations[9:] == [(step, step, 2) for step in range(6, 11)]
    assert (ending(result), result.json()["time_to_target_sec"]) == (("target_reached", 11), 11)
    assert column(result, "score") == [1, 6, 11]
    figures = result.json()["goodput"]
    assert {name: sec for name, sec in figures["seconds"].items() if sec > 0.5} == pytest.approx(
        {
            "productive": 7.5,
            "data_loading_sync": 2.5,
            "program_startup": 1 + 30,
            "training_prep": 2 * 7,
            "evaluation": 3 * 3,
            "wasted_progress": 3,
            "infrastructure_recovery": 100,
        },
        abs=0.1,
    )
    assert figures["wall_sec"] == pytest.approx(script.now - started, abs=0.1)
    assert figures["fraction"] == pytest.approx(7.5 / 167, abs=0.001)


def test_a_resume_from_step_1_is_not_billed_for_compiling_either(play, script):
    calls = []

    def step(**_):
        calls.append(None)
        if len(calls) in (1, 3):
            script.compile("step", 4)
        assert len(calls) != 2

    script.on_update = step
    play(expect=1)
    result = play(overwrite=False, resume_last_run=True, max_global_steps=5)
    assert column(result, "score") == [5, 9]


@pytest.mark.parametrize("stops", [(), (4,), (2, 4, 6), (1, 3, 5, 7)])
def test_kills_do_not_change_what_a_trial_is_charged(play, script, stops):
    """Every second step has more work, and programs are first needed in steps 0 and 4."""
    compiled, stops_left = set(), set(stops)

    def need(program):
        if program not in compiled:
            compiled.add(program)
            script.compile(program, 1)

    def step(global_step, **_):
        if global_step in stops_left:
            stops_left.remove(global_step)
            compiled.clear()
            raise RuntimeError("killed")
        need("step")
        if global_step % 2 == 0:
            script.now += 1
        if global_step in (4, 7):
            need("preconditioner")

    script.on_update, script.on_prepare = step, lambda: need("average")
    flags = {"overwrite": False, "resume_last_run": True, "max_global_steps": 8}
    for kills_left in reversed(range(len(stops) + 1)):
        result = play(expect=min(kills_left, 1), checkpoint_every_steps=1, **flags)
    assert result.json()["submission_sec"] == 8 + 4 + 3


def test_a_resume_is_refunded_every_variant_of_a_program_that_has_settled(play, script):
    compiled = set()

    def step(global_step, **_):
        if global_step % 4 not in compiled:
            compiled.add(global_step % 4)
            script.compile("step", 0.5)

    script.on_update = step
    play(max_global_steps=8)
    compiled.clear()
    result = play(overwrite=False, resume_last_run=True, max_global_steps=14)
    assert result.json()["submission_sec"] == 14 + 4 * 0.5


def test_a_submission_that_compiles_in_every_step_gets_one_refund_for_a_resume(play, script):
    script.on_update = lambda **_: script.compile("step", 0.5)
    play(max_global_steps=6)
    result = play(overwrite=False, resume_last_run=True, max_global_steps=12)
    assert result.json()["submission_sec"] == 12 * 1.5 - 0.5


def test_without_evals_checkpoints_go_by_the_clock(play):
    folder = play(skip_evals=True, checkpoint_period_sec=8).trial()
    assert {path.name[11:] for path in folder.glob("checkpoint_*")} == {"8", "16", "20"}


def test_slower_evals_change_neither_the_eval_steps_nor_the_submission_time(play, script):
    for script.eval_sec in (1, 10):
        result = play()
        assert column(result, "global_step") == column(result, "score") == [1, 6, 11, 16]


def test_a_trial_ends_when_both_targets_have_been_beaten_at_some_eval(play, script):
    script.validation, script.test = {6: 0.4}, {11: 0.4}
    result = play()
    summary = result.json()
    assert ending(result) == ("target_reached", 11)
    assert (summary["time_to_target_sec"], summary["steps_to_target"]) == (6, 6)
    assert (summary["best_validation_value"], summary["higher_is_better"]) == (0.4, False)
    assert "Final scripted score: 6.0" in result.err


def test_equalling_the_target_is_a_hit_but_does_not_end_the_trial(play, script):
    script.validation = script.test = {6: 0.5, 16: 0.1}
    result = play()
    assert ending(result) == ("target_reached", 16)
    assert result.json()["time_to_target_sec"] == 6


@pytest.mark.parametrize("skip_evals", [False, True])
@pytest.mark.parametrize(
    ("ruleset", "rules", "steps"),
    [("external", "1.0", 20), ("self", "1.0", 30), ("self", "0.5", 60)],
)
def test_the_budget_ends_a_trial_at_once(play, script, ruleset, rules, steps, skip_evals):
    point = None if ruleset == "self" else "{}"
    result = play(tuning_ruleset=ruleset, rules=rules, skip_evals=skip_evals, hparams=point)
    assert ending(result) == ("budget_spent", steps)
    assert result.json()["time_to_target_sec"] is None
    assert bool(script.calls) != skip_evals
    assert "Timing: inf" in result.err


@pytest.mark.parametrize("slow_part", ["update_sec", "prepare_sec"])
def test_work_that_ends_past_the_budget_gets_no_eval(play, script, slow_part):
    script.validation = script.test = {6: 0.1}
    script.on_update = lambda global_step, **_: global_step == 4 and setattr(script, slow_part, 50)
    result = play(max_global_steps=6)
    assert ending(result) == ("budget_spent", 6)
    assert column(result, "global_step") == [1]
    assert result.json()["time_to_target_sec"] is None


def test_the_step_limit_ends_a_trial_with_a_last_eval(play):
    result = play(max_global_steps=3)
    assert ending(result) == ("step_limit", 3)
    assert column(result, "global_step") == [1, 3]
    closing_row = result.rows("measurements.csv")[-1]
    assert closing_row == {"score": 3, "global_step": 3, "preemption_count": 0}


def test_a_submission_can_end_its_trial_and_that_step_counts(play, script):
    def stop(global_step, **_):
        if global_step == 2:
            raise spec.TrainingCompleteError

    script.on_update = stop
    result = play()
    assert ending(result) == ("submission_stopped", 3)
    assert column(result, "global_step") == [1, 3]


def test_evals_can_go_by_steps(play):
    assert column(play(eval_every_steps=4, max_global_steps=9), "global_step") == [1, 4, 8, 9]


def test_validation_only_stops_at_that_target_and_says_so(play, script):
    script.validation = {6: 0.4}
    result = play(validation_only=True)
    assert ending(result) == ("target_reached", 6)
    assert {split for split, *_ in script.calls} == {"validation"}
    assert any("--validation_only" in reason for reason in result.json()["unofficial"])


@pytest.mark.parametrize(
    ("stop", "expected"), [(False, ("budget_spent", 20)), (True, ("diverged", 6))]
)
def test_divergence_is_recorded_never_hits_and_stops_only_on_request(play, script, stop, expected):
    script.validation = script.test = {6: -math.inf, 11: math.nan}
    result = play(stop_on_divergence=stop)
    assert ending(result) == expected
    assert (result.json()["diverged_at_step"], result.json()["time_to_target_sec"]) == (6, None)
    assert result.err.count("has diverged") == 1


def test_the_target_metric_alone_decides_a_hit_here_as_in_a_score(play, script):
    script.validation, script.test, script.others = {6: 0.1}, {6: 0.1}, {"loss": math.inf}
    result = play()
    assert ending(result) == ("target_reached", 6)
    assert (result.json()["steps_to_target"], result.json()["diverged_at_step"]) == (6, 1)


def test_an_eval_that_is_abandoned_leaves_the_global_generators_as_they_were():
    def abandoned_eval():
        with global_generators.untouched():
            raise EvalAbandonedError(random.random(), np.random.rand())  # noqa: NPY002

    draws = []
    for _ in range(2):
        with pytest.raises(EvalAbandonedError) as error:
            abandoned_eval()
        draws.append(error.value.args)
    assert draws[0] == draws[1]


def test_what_prepare_for_eval_returns_is_evaluated_and_then_trained_on(play, script):
    trained_on = []
    script.on_update = lambda model_state, **_: trained_on.append(model_state)
    play(max_global_steps=3)
    assert trained_on == ["initial", "prepared at 1", "updated"]
    assert script.calls[-1] == ("test", 3, "prepared at 3")


def test_a_submission_sees_the_live_clock_and_the_evals_so_far(play, script):
    observations = []

    def look(train_state, eval_results, **_):
        observations.append(
            (dict(train_state), [(step, row["test/error"]) for step, row in eval_results])
        )
        with pytest.raises(TypeError):
            train_state["accumulated_submission_time"] = 0

    script.on_update, script.validation = look, {6: 0.1}
    play(max_global_steps=8)
    assert [state["accumulated_submission_time"] for state, _ in observations] == list(range(8))
    (first, no_evals), (last, evals) = observations[0], observations[-1]
    assert (no_evals, evals) == ([], [(1, 0.9), (6, 0.9)])
    assert (first["last_eval_time"], first["validation_goal_reached"]) == (0, False)
    assert (last["accumulated_eval_time"], last["validation_goal_reached"]) == (6, True)
    assert last["last_step_end_time"] >= last["last_eval_time"] > 1e9


def test_keys_differ_by_step_and_evals_use_up_no_training_randomness(play, script):
    def draws(**flags):
        observations = []
        script.on_update = lambda rng, **_: observations.append(
            (*rng.tolist(), torch.rand(()).item(), np.random.rand(), random.random())  # noqa: NPY002
        )
        play(max_global_steps=70, workload_config={"max_allowed_runtime_sec": 99}, **flags)
        return observations

    script.on_eval = lambda step: (torch.rand(3), np.random.rand(), random.random())  # noqa: NPY002
    expected = draws(skip_evals=True)
    assert draws(eval_every_steps=7) == expected
    assert len({row[:2] for row in expected}) == 70


def test_a_failed_eval_fails_its_trial_and_the_next_one_runs(play, script, tmp_path):
    def fail_once(step):
        script.on_eval = None
        raise RuntimeError("out of memory")

    script.on_eval = fail_once
    space = support.write(tmp_path / "space.json", "[{}, {}]")
    result = play(expect=1, hparams=None, tuning_search_space=space, num_tuning_trials=2)
    assert (ending(result, 1), ending(result, 2)) == (("failed", 1), ("budget_spent", 20))
    assert result.json()["error"] == "RuntimeError: out of memory"
    assert "in fail_once" in result.err


def test_the_clock_waits_for_the_device_only_at_the_edges_of_submission_time():
    now, queued, waits = [0.0], [], []

    def wait():
        waits.append(timer.phase.account)
        while queued:
            now[0] += queued.pop()

    timer = clock.Clock(wait, lambda: now[0])
    for phase, device_sec in [(clock.INIT_MODEL, 100), (clock.SELECT, 1), (clock.UPDATE, 2),
                              (clock.SELECT, 1), (clock.UPDATE, 2), (clock.EVALUATE, 50),
                              (clock.LOG, 0), (clock.SELECT, 0)]:  # fmt: skip
        timer.switch_to(phase)
        queued.append(device_sec)
    assert waits == ["setup", "update", "logging"]
    assert timer.submission_sec() == 6


SLOW_DEVICE_WORK = """
    import time, jax, jax.numpy as jnp
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 60, lambda _, x: jnp.tanh(x @ x), x))
    x = jnp.ones((512, 512))
    slow(x).block_until_ready()
    kept = []
"""


@pytest.mark.slow
def test_queued_jax_work_is_finished_on_the_submissions_clock(run, tmp_path, monkeypatch):
    path = support.submission(tmp_path / "lazy.py", SLOW_DEVICE_WORK, update="kept.append(slow(x))")
    kept, pending = user_code.import_file(path).kept, {"update": [], "eval": []}
    switch_to = clock.Clock.switch_to

    def note_pending(self, phase, **options):
        switch_to(self, phase, **options)
        pending.get(phase.account, []).append(sum(not array.is_ready() for array in kept))

    monkeypatch.setattr(clock.Clock, "switch_to", note_pending)
    run(
        framework="jax",
        submission_path=path,
        hparams="{}",
        max_global_steps=12,
        eval_every_steps=12,
    )
    assert pending["eval"] == [0, 0]
    assert 1 <= max(pending["update"]) <= 4  # The host runs ahead, but only by a few steps.
