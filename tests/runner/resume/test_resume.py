"""Tests what --resume_last_run keeps, what it replaces and what it refuses."""

import json
import shutil

import numpy as np
import pytest

from algoperf.data.images import source
from algoperf.records import csv_writer
from algoperf.runner.supervisor import hash_params
from tests import support
from tests.runner.resume.common import as_if_killed, checkpoint_steps, outcome
from tests.support import POINT, submission, write

slow, full = pytest.mark.slow, pytest.mark.full
STEPPED = {"max_global_steps": 10, "eval_every_steps": 3, "checkpoint_every_steps": 4}


def test_one_command_starts_a_study_and_continues_it_with_the_seed_that_it_drew(run):
    flags = {"resume_last_run": True, "rng_seed": None, **STEPPED}
    first = run(num_tuning_trials=2, **flags)
    first_trial_files, expected = support.contents(first.trial(1)), outcome(first, 2)
    early_rows = first.rows(number=2)[:2]
    as_if_killed(first, 4, number=2)
    resumed = run(num_tuning_trials=3, **flags)
    assert support.contents(resumed.trial(1)) == first_trial_files
    assert outcome(resumed, 2) == expected
    assert resumed.rows(number=2)[:2] == early_rows
    assert [row["preemption_count"] for row in resumed.rows(number=2)] == [0, 0, 1, 1, 1]
    for name in ("score", "total_duration", "accumulated_eval_time"):
        values = [row[name] for row in resumed.rows(number=2)]
        assert values == sorted(values)
    seeds = [resumed.json(*at)["rng_seed"] for at in [("flags_1.json", 2), ("flags_0.json", 3)]]
    assert seeds == [first.json("flags_0.json")["rng_seed"]] * 2


def test_tensorboard_sees_each_step_once(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    as_if_killed(run(**STEPPED), 4)
    folder = run(resume_last_run=True, **STEPPED).trial()
    events = EventAccumulator(str(folder), purge_orphaned_data=False).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(10))


def test_a_log_that_gained_a_column_after_the_mark_loses_it_again(tmp_path):
    log = csv_writer.CsvLog(path := tmp_path / "log.csv")
    log.append({"=a": "two\nlines"})
    mark, before = log.mark(), path.read_bytes()
    log.append({"b": 2})
    log.close()
    (log := csv_writer.CsvLog(path)).rewind(mark)
    log.append({"=a": 3})
    log.close()
    assert path.read_bytes() == before + b"3\n"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"eval_every_steps": 4}, [1, 4, 8, 10]),
        (STEPPED, [4, 8, 10]),
        (STEPPED | {"save_intermediate_checkpoints": False}, [10]),
        (STEPPED | {"save_checkpoints": False}, []),
    ],
)
def test_checkpoints_follow_the_evals_or_the_steps(run, flags, expected):
    assert checkpoint_steps(run(**{"max_global_steps": 10} | flags).root) == expected


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.npz", flip_a_bit),
        ("state.npz", lambda path: path.write_bytes(path.read_bytes()[:100])),
        ("generators.npz", lambda path: path.unlink()),
        ("checkpoint.json", flip_a_bit),
        ("checkpoint.json", lambda path: path.write_text("[]")),
        ("checkpoint.json", lambda path: path.unlink()),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(run, name, damage):
    result = run(**STEPPED)
    expected = outcome(result)
    as_if_killed(result, 8)
    damage(result.trial() / "checkpoint_8" / name)
    result = run(resume_last_run=True, **STEPPED)
    assert f"checkpoint_8 is damaged or incomplete, and is not used: {name}" in result.err
    assert "resumes from step 4" in result.err
    assert outcome(result) == expected


def test_with_no_checkpoint_a_trial_starts_again_and_its_records_are_kept_apart(run):
    result = run(save_checkpoints=False, **STEPPED)
    expected = outcome(result)
    as_if_killed(result, 0)
    result = run(resume_last_run=True, **STEPPED)
    assert outcome(result) == expected
    assert (result.trial() / "attempt_1" / "eval_measurements.csv").exists()
    assert result.json()["goodput"]["seconds"]["wasted_progress"] > 0


def test_a_kill_after_the_last_checkpoint_takes_no_more_steps_and_a_higher_limit_does(run):
    result = run(**STEPPED | {"max_global_steps": 6})
    expected = outcome(result)
    as_if_killed(result, 6)
    assert outcome(run(resume_last_run=True, **STEPPED | {"max_global_steps": 6})) == expected
    longer = run(resume_last_run=True, **STEPPED)
    assert outcome(longer) == outcome(run(experiment_name="unbroken", **STEPPED))


def test_a_changed_experiment_is_refused_by_name_and_nothing_is_touched(run, tmp_path):
    helper = write(tmp_path / "helper_of_s.py", "SIZE = 16")
    body = "import os, helper_of_s\nget_batch_size = lambda name: int(os.environ.get('SIZE', 16))"
    path = submission(tmp_path / "s.py", body)
    config = write(tmp_path / "config.json", '{"step_hint": 10}')
    support.write_idx(tmp_path / "data", "train", 60)
    flags = {"submission_path": path, "workload": "mnist", "data_dir": tmp_path / "data"}
    flags |= {"hparams": POINT, "workload_config": config, "resume_last_run": True, **STEPPED}
    as_if_killed(result := run(**flags), 8)
    before = support.contents(result.root)

    def refusal(file=None, content=None, **changes):
        original = file and file.read_bytes()
        if file:
            file.write_bytes(content)
        support.forget_users_modules()
        err = run(expect=2, **flags | changes).err
        if file:
            file.write_bytes(original)
        assert support.contents(result.root) == before
        return err

    assert "the submission's file was different" in refusal(path, path.read_bytes() + b"#")
    assert "the file helper_of_s.py was different" in refusal(helper, b"SIZE = 8")
    assert "the hyperparameter beta2 was 0.99, not 0.9" in refusal(hparams=POINT | {"beta2": 0.9})
    edited = json.dumps(POINT | {"beta2": 0.5}).encode()
    assert "beta2 was 0.99, not 0.5" in refusal(result.trial() / "hparams.json", edited)
    assert "--global_batch_size was None, not 8" in refusal(global_batch_size=8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SIZE", "4")
        assert "the batch size was 16, not 4" in refusal()
    assert "the workload's step_hint was 10, not 11" in refusal(config, b'{"step_hint": 11}')
    assert "--rng_seed was 1, not 2" in refusal(rng_seed=2)
    assert "--max_global_steps=5 is before its checkpoint_8" in refusal(max_global_steps=5)
    manifest = result.trial() / "checkpoint_8/checkpoint.json"
    assert "by a newer algoperf" in refusal(manifest, b'{"format_version": 99}')

    support.write_idx(tmp_path / "other", "train", 60, compress=False)
    flip_a_bit(tmp_path / "other/train-images-idx3-ubyte")
    assert "the data set's train split was" in refusal(data_dir=tmp_path / "other")
    shutil.move(tmp_path / "data", tmp_path / "moved")
    support.forget_users_modules()
    assert "resumes from step 8" in run(**flags | {"data_dir": tmp_path / "moved"}).err


@pytest.mark.parametrize("packs", [False, True])
def test_other_photographs_under_the_same_names_are_refused(run, tmp_path, capsys, packs):
    folders = [support.write_imagenet(tmp_path / name) for name in ("first", "second")]
    support.photo(99).save(folders[1] / "train/n01443537/3.JPEG")
    for folder in folders * packs:
        places = f"--data_dir={folder}", f"--output_dir={folder}_packed"
        support.command(capsys, "data", "pack", *places, "--num_shards=2")
    first, second = (f"{folder}{'_packed' * packs}" for folder in folders)
    flags = {"workload": "imagenet_resnet", "workload_config": "tiny", "global_batch_size": 4}
    flags |= {"skip_evals": True, "resume_last_run": True}
    run(data_dir=first, **flags)
    assert "the data set's train split was" in run(data_dir=second, expect=2, **flags).err


def test_the_first_batch_is_the_next_unseen_one_and_no_earlier_example_is_decoded(
    run, tmp_path, imagenet, monkeypatch
):
    select = """
        for _ in range(step % 3):
            state["batch"] = next(input_queue)
            print("drew", state["batch"]["inputs"].sum().item())
        return state.get("batch")
    """
    flags = {"submission_path": submission(tmp_path / "s.py", select=select), "hparams": "{}"}
    flags |= {"workload": "imagenet_resnet", "workload_config": "tiny", "data_dir": imagenet}
    flags |= {"global_batch_size": 2, "skip_evals": True, "max_global_steps": 33}
    unbroken = run(checkpoint_every_steps=30, input_workers=2, prefetch_batches=8, **flags)
    as_if_killed(unbroken, 30)
    load, decoded = source.ImageSource.decode, []

    def counted(self, fetch, seeds, out, pool):
        decoded.extend(seeds)
        load(self, fetch, seeds, out, pool)

    monkeypatch.setattr(source.ImageSource, "decode", counted)
    resumed = run(resume_last_run=True, **flags)
    draws = [[ln for ln in r.out.splitlines() if ln[:4] == "drew"] for r in (unbroken, resumed)]
    assert (len(draws[0]), draws[1]) == (33, draws[0][30:])
    assert len(decoded) == 3 * 2


@slow
def test_the_documented_lines_load_the_weights(run, framework, tmp_path, monkeypatch):
    name = {"pytorch": "cifar", "jax": "mnist"}[framework]
    result = run(framework=framework, workload=name, workload_config="tiny", fake_data=True)
    page = support.code_blocks(support.ROOT / "docs" / "resume.md")
    (code,) = (code for _, code in page if {"pytorch": "torch.", "jax": "flax."}[framework] in code)
    workload = support.make_workload(name, framework, tiny=True)
    names = {"model": workload.init_model_fn(support.key(5))[0]}
    (tmp_path / "checkpoint_18666").symlink_to(result.trial() / "checkpoint_3")
    monkeypatch.chdir(tmp_path)
    exec(code, names)
    params = names["model" if framework == "pytorch" else "params"]
    assert hash_params(workload._backend, params)[0] == result.json()["params_sha256"]


@slow
def test_the_thread_count_of_the_first_launch_is_kept(run, tmp_path):
    path = submission(tmp_path / "s.py", "import torch", update="print(torch.get_num_threads())")
    flags = {"submission_path": path, "hparams": "{}", "checkpoint_every_steps": 2}
    as_if_killed(run(**flags), 2)
    resumed = run.in_new_process(resume_last_run=True, env={"OMP_NUM_THREADS": "2"}, **flags)
    assert resumed.out.startswith("1\n")


PER_RANK = """
    import os
    from algoperf.algorithms.baselines.external_tuning import pytorch_nadamw_full_budget as base
    from algoperf.algorithms.baselines.external_tuning.pytorch_nadamw_full_budget import *
    def update_params(optimizer_state, batch, **arguments):
        if arguments["global_step"] == 2:  # It starts again, with a new model.
            model, _ = arguments["workload"].init_model_fn(arguments["rng"])
            point = arguments["hyperparameters"]
            optimizer_state = init_optimizer_state(arguments["workload"], model, None, point, None)
            arguments["current_param_container"] = model
        optimizer_state["running"] = 0.5 * optimizer_state.get("running", 0) + batch["inputs"]
        batch = batch | {"inputs": optimizer_state["running"]}
        return base.update_params(optimizer_state=optimizer_state, batch=batch, **arguments)
"""
CHEAP_COMPILER = """
    import functools, torch
    torch.compile = functools.partial(torch.compile, backend="aot_eager")
"""


@pytest.mark.parametrize(
    "compiled", [pytest.param(False, marks=slow), pytest.param(True, marks=full)]
)
def test_every_rank_gets_its_own_state_back_and_another_count_is_refused_by_name(
    run, tmp_path, compiled
):
    path = write(tmp_path / "s.py", CHEAP_COMPILER + PER_RANK)
    flags = {"submission_path": path, "hparams": POINT, "torch_compile": compiled, **STEPPED}
    result = run.in_new_process(launcher=support.torchrun(2), **flags)
    expected = outcome(result)
    assert not [reason for reason in result.json()["unofficial"] if "differ" in reason]
    as_if_killed(result, 4)
    refusal = run(resume_last_run=True, expect=2, **flags).err
    assert (
        "it ran on 2 processes, not 1, and each rank has its own optimizer_state['running']"
        in refusal
    )
    result = run.in_new_process(launcher=support.torchrun(2), resume_last_run=True, **flags)
    assert "resumes from step 4" in result.err
    assert outcome(result) == expected


@slow
@pytest.mark.parametrize(
    ("framework", "before", "after"),
    [
        ("pytorch", 2, 1),
        pytest.param("pytorch", 1, 4, marks=full),
        pytest.param("jax", 2, 1, marks=full),
    ],
)
def test_another_process_count_goes_on_with_the_same_global_batches(run, framework, before, after):
    flags = {"framework": framework, "hparams": POINT, "eval_batch_size": 300, **STEPPED}
    result = run.as_ranks(before, **flags)
    expected = outcome(result)["rows"]
    as_if_killed(result, 4)
    result = run.as_ranks(after, resume_last_run=True, **flags)
    assert outcome(result)["rows"] == [pytest.approx(row, abs=1e-5) for row in expected]
    assert result.json()["unofficial"][-1].endswith("at step 4")


@slow
def test_a_state_that_holds_the_process_count_is_refused_for_another(run, tmp_path):
    init = "import os\nreturn {'share': 1 / int(os.environ.get('WORLD_SIZE', 1))}"
    flags = {
        "submission_path": submission(tmp_path / "s.py", init=init),
        "hparams": "{}",
        **STEPPED,
    }
    as_if_killed(run(**flags), 4)
    refusal = run.as_ranks(2, expect=2, resume_last_run=True, **flags).err
    assert "optimizer_state['share'] is not the same on 2" in refusal


FORMATS = support.ROOT / "tests" / "formats"
AS_STORED = {"hparams": "{}", "max_global_steps": 4, "eval_every_steps": 2}
AS_STORED |= {"workload_config": '{"hidden_widths":[2]}'}


def test_a_stored_trial_with_no_checkpoint_is_kept_as_finished(run):
    shutil.copytree(FORMATS / "trials_1", run.root / "study")
    path = FORMATS / "checkpoint_1/submission.py"
    result = run(resume_last_run=True, submission_path=path, **AS_STORED)
    assert "Trial 1 has finished already" in result.err
    assert support.contents(result.trial()) == support.contents(
        FORMATS / "trials_1/digits_pytorch/trial_1"
    )


@pytest.mark.slow
def test_a_stored_trial_of_format_1_resumes(run, framework):
    stored = FORMATS / {"pytorch": "checkpoint_1", "jax": "checkpoint_1_jax"}[framework]
    shutil.copytree(stored / f"digits_{framework}", run.root / f"study/digits_{framework}")
    flags = {"submission_path": stored / "submission.py", "framework": framework, **AS_STORED}
    resumed, unbroken = run(resume_last_run=True, **flags), run(experiment_name="new", **flags)
    assert "resumes from step 2" in resumed.err
    weights, expected = (np.load(r.trial() / "checkpoint_4/model.npz") for r in (resumed, unbroken))
    for name, values in expected.items():
        np.testing.assert_allclose(weights[name], values, atol=1e-6)
